"""Prepare a round for drawing, both in the report and on the page of `eagle serve`."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from eagle.evaluation.answers.schema import Trace
from eagle.evaluation.report.endings import ENDING_NAMES
from eagle.options import drafter_names

_DRAFTER_COLOURS = ("head", "second", "third")  # templates/colours.css defines these names.
# Besides its text, a node needs about this many characters for its probability, frame and line.
_NODE_MARGIN = 10


@dataclass
class Node:
    """A node of a draft tree, in the form that templates/tree.html draws."""

    text: str
    probability: float | None
    accepted: bool
    colour: str = ""
    children: list["Node"] = field(default_factory=list)
    target_token: str | None = None
    """The text of the token that the target chose next. Only the last accepted node has one."""

    @property
    def width(self) -> int:
        """The approximate width, in characters, of the drawing of this node and all below it."""
        branch_widths = [child.width for child in self.children]
        if self.target_token:
            branch_widths.append(len(self.target_token) + _NODE_MARGIN)
        return len(self.text) + _NODE_MARGIN + max(branch_widths, default=0)


def colours(drafter: str) -> dict[str, str]:
    """Map "target", and each drafter in a value of --drafter, to the name of its tokens' colour.

    The lookup drafter always has the same colour. The other drafters take colours in their order.
    """
    names = drafter_names(drafter)
    other_names = [name for name in names if name != "lookup"]
    colour_names = dict(zip(other_names, cycle(_DRAFTER_COLOURS), strict=False))
    if "lookup" in names:
        colour_names["lookup"] = "lookup"
    colour_names["target"] = "target"
    return colour_names


def drawn_tree(trace: Trace, target_text: str, accepted_colours: Sequence[str]) -> Node:
    """Turn a round's trace into linked nodes, and return the root.

    `target_text` is the text of the target's token after the accepted path. It is used only if the
    trace does not record that text itself.
    """
    nodes = []
    for index, text in enumerate(trace.texts):
        is_root = index == 0
        probability = trace.probabilities[index] if trace.probabilities and not is_root else None
        nodes.append(Node(text, probability, accepted=index in trace.path))

    for node, parent in zip(nodes[1:], trace.parents[1:], strict=True):
        # The accepted child goes first, so that the accepted path is the drawing's top line.
        if node.accepted:
            nodes[parent].children.insert(0, node)
        else:
            nodes[parent].children.append(node)

    for index, colour in zip(trace.path[1:], accepted_colours, strict=False):
        nodes[index].colour = colour
    last_accepted = nodes[trace.path[-1]]
    last_accepted.target_token = target_text if trace.next_text is None else trace.next_text
    return nodes[0]


def round_summary(number: int, accepted: int, nodes: int, ending: str | None) -> str:
    """Say in one line how many nodes a round accepted, and why it went no further."""
    if not nodes and ending == "tree_ended":
        return f"Round {number}: nothing was drafted"
    summary = f"Round {number}: {accepted} of {nodes} nodes accepted"
    return f"{summary}; the next token was {ENDING_NAMES[ending]}" if ending else summary


def is_blank(text: str) -> bool:
    """Say whether a round's text may be drawn with no width, leaving nothing to click on."""
    # Unicode's categories M and C are the combining marks and the control characters.
    return all(unicodedata.category(character)[0] in "MC" for character in text)

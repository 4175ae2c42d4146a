"""A round as both pages draw it: its tree, its drafters' colours, and a sentence about it."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from eagle.evaluation.answers.schema import Trace
from eagle.evaluation.report.display import ENDING_NAMES
from eagle.options import drafter_names

_COLOURS = ("head", "second", "third")  # templates/colours.css defines these.
_AROUND_A_LABEL = 10  # The characters that a node's number, frame and line take.


@dataclass
class Node:
    """A node for templates/tree.html."""

    text: str
    probability: float | None
    accepted: bool
    colour: str = ""
    children: list["Node"] = field(default_factory=list)
    own_token: str | None = None  # The target's token after the last accepted node.

    @property
    def width(self) -> int:
        """Return about how many characters wide the tree below this node is drawn."""
        own = len(self.own_token) + _AROUND_A_LABEL if self.own_token else 0
        return len(self.text) + _AROUND_A_LABEL + max([own, *(c.width for c in self.children)])


def colours(drafter: str) -> dict[str, str]:
    """Map the target and each drafter of a --drafter to the name of its tokens' colour."""
    others = [name for name in drafter_names(drafter) if name != "lookup"]
    fixed = {name: name for name in drafter_names(drafter) if name == "lookup"}
    return {**dict(zip(others, cycle(_COLOURS), strict=False)), **fixed, "target": "target"}


def drawn_tree(trace: Trace, own: str, accepted_colours: Sequence[str]) -> Node:
    """Return the root. `own` is the target's token after the path, if the trace lacks it.

    The accepted child comes first, so that the accepted path is the tree's top line.
    """
    nodes = [
        Node(text, trace.probabilities[n] if trace.probabilities and n else None, n in trace.path)
        for n, text in enumerate(trace.texts)
    ]
    for node, parent in zip(nodes[1:], trace.parents[1:], strict=True):
        siblings = nodes[parent].children
        siblings.insert(0 if node.accepted else len(siblings), node)
    for number, colour in zip(trace.path[1:], accepted_colours, strict=False):
        nodes[number].colour = colour
    nodes[trace.path[-1]].own_token = own if trace.next_text is None else trace.next_text
    return nodes[0]


def round_summary(number: int, accepted: int, nodes: int, ending: str | None) -> str:
    if not nodes and ending == "tree_ended":
        return f"Round {number}: nothing was drafted"
    summary = f"Round {number}: {accepted} of {nodes} nodes accepted"
    return f"{summary}; the next token was {ENDING_NAMES[ending]}" if ending else summary


def is_blank(text: str) -> bool:
    """Say whether a round's text may have no width, so that it needs a mark to be clicked."""
    return all(unicodedata.category(char)[0] in "MC" for char in text)

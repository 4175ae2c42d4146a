"""Record one real round, and draw its tree and its mask for docs/explanations/eagle.md.

    python docs/tools/worked_round.py

The script decodes one prompt with the default target and the bundled head. It writes the round to
docs/images/round.json, draws two pictures beside that file, and prints the page's table of nodes.
tests/test_worked_round.py compares the page and the pictures with the recorded round.
"""

import json
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import eagle
from eagle.tree import DynamicTree, RoundResult

IMAGES = Path(__file__).resolve().parents[1] / "images"
PROMPT = "Why is the sea salty?"
MAX_NEW_TOKENS = 24
TREE = {"levels": 3, "nodes": 7, "width": 2}
# In this round the accepted path ends at a second choice, which a chain would have missed.
ROUND_NUMBER = 6

Trace = dict[str, Any]

# The pictures are as wide as a phone's screen, so their text is never scaled down.
WIDTH = 360
NODE_WIDTH = 100
NODE_HEIGHT = 42
LEVEL_HEIGHT = 70
CELL_SIZE = 27
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --line: #6e7781; --plain: #eef1f4; --kept: #bfe8d5;
      --strong: #007a59; font: 14px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #1e2129; --ink: #e6e9ef; --line: #9aa3b0; --plain: #313643; --kept: #17503f;
        --strong: #4fd1a5 }
}
text { fill: var(--ink); text-anchor: middle }
.small { font-size: 13px }
.start { text-anchor: start }
.token { font-weight: 600 }
.paper { fill: var(--paper) }
.rejected { fill: var(--plain); stroke: var(--line) }
.accepted { fill: var(--kept); stroke: var(--strong); stroke-width: 2.5 }
.root { fill: var(--paper); stroke: var(--ink); stroke-width: 1.5 }
.bonus { fill: var(--paper); stroke: var(--strong); stroke-width: 2; stroke-dasharray: 5 3 }
.visible { fill: var(--strong) }
.hidden { fill: var(--plain) }
"""


class RecordingTree(DynamicTree):
    """EAGLE-2's tree, which also copies what happened in each round."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(**TREE)
        self._tokenizer = tokenizer
        self.rounds: list[Trace] = []

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        decode = self._tokenizer.decode
        tree = result.tree
        answer = result.answers[0]
        emitted_count = result.counts[0]
        tokens_before = answer.tokens[:-emitted_count]
        root_position = len(answer.request.prompt) + len(tokens_before) - 1

        assert tree.scores is not None
        nodes = [
            {
                "text": decode(tree.tokens[0, node]),
                "parent": int(tree.parents[0, node]),
                "position": root_position + int(tree.depths[0, node]),
                "probability": round(float(tree.own_scores()[0, node].exp()), 4),
                "path_probability": round(float(tree.scores[0, node].exp()), 4),
                "target_choice": decode(result.logits[0, node].argmax()),
            }
            for node in range(tree.tokens.shape[1])
        ]
        self.rounds.append(
            {
                "text_before": decode(tokens_before),
                "nodes": nodes,
                "mask": tree.mask().visible[0].int().tolist(),
                "path": result.path[0, :emitted_count].tolist(),
                "emitted": [decode(token) for token in answer.tokens[-emitted_count:]],
            }
        )


def record_round() -> Trace:
    """Decode the prompt, and return the chosen round together with the whole answer's counts."""
    model = eagle.load()
    tree = RecordingTree(model.tokenizer)
    (answer,) = model.generate([PROMPT], tree=tree, max_new_tokens=MAX_NEW_TOKENS)
    accept_lengths = [logged_round.accept_length for logged_round in answer.rounds]
    return {"accept_lengths": accept_lengths, **tree.rounds[ROUND_NUMBER - 1]}


def node_table(trace: Trace) -> str:
    """Return the page's Markdown table, which has a row for each node."""
    lines = [
        "| Node | Token | Parent | Draft probability | Path probability | Target's next token |",
        "|---|---|---|---|---|---|",
    ]
    for number, node in enumerate(trace["nodes"]):
        if number == 0:
            draft_cells = ["", "", ""]
        else:
            probabilities = [f"{node[key]:.2f}" for key in ("probability", "path_probability")]
            draft_cells = [str(node["parent"]), *probabilities]
        token = f"`{node['text'].strip()}`"
        target_choice = f"`{node['target_choice'].strip()}`"
        lines.append("| " + " | ".join([str(number), token, *draft_cells, target_choice]) + " |")
    return "\n".join(lines)


def draw_tree(trace: Trace) -> str:
    """Return an SVG picture of the tree, with the accepted path and the target's own token."""
    nodes = trace["nodes"]
    centres = _node_centres(nodes)
    edges = []
    boxes = []
    for number, node in enumerate(nodes):
        label = f"{number}: {node['text'].strip()}"
        if number == 0:
            boxes.append(_box(centres[0], "root", label, "the root"))
            continue
        outcome = "accepted" if number in trace["path"] else "rejected"
        edges.append(_edge(centres[node["parent"]], centres[number], outcome))
        boxes.append(_box(centres[number], outcome, label, f"{node['probability']:.2f}"))

    last_x, last_y = centres[trace["path"][-1]]
    bonus_centre = (last_x, last_y + LEVEL_HEIGHT)
    edges.append(_edge((last_x, last_y), bonus_centre, "bonus"))
    boxes.append(_box(bonus_centre, "bonus", f'"{trace["emitted"][-1].strip()}"', "bonus token"))

    legend_top = max(bonus_centre[1], *(y for _, y in centres)) + NODE_HEIGHT
    legend = _legend(legend_top, {"accepted": "accepted draft", "rejected": "rejected draft"})
    return _svg("The draft tree of one round", legend_top + 30, [*edges, *boxes, *legend])


def draw_mask(trace: Trace) -> str:
    """Return an SVG picture of the attention mask, with a row and a column for each node."""
    text_left = 96
    text_width = 42
    nodes_left = text_left + text_width + 4
    top = 50
    parts = [
        _text(text_left + text_width / 2, top - 24, "earlier", "small"),
        _text(text_left + text_width / 2, top - 8, "text", "small"),
        _text(nodes_left + CELL_SIZE * len(trace["nodes"]) / 2, top - 28, "node", "small"),
    ]
    for number, node in enumerate(trace["nodes"]):
        y = top + number * CELL_SIZE
        parts.append(_text(nodes_left + (number + 0.5) * CELL_SIZE, top - 8, str(number), "token"))
        parts.append(_text(8, y + 18, f"{number}: {node['text'].strip()}", "start token"))
        parts.append(_rectangle(text_left, y, text_width, CELL_SIZE - 2, "visible"))
        for column, is_visible in enumerate(trace["mask"][number]):
            x = nodes_left + column * CELL_SIZE
            style = "visible" if is_visible else "hidden"
            parts.append(_rectangle(x, y, CELL_SIZE - 2, CELL_SIZE - 2, style))

    legend_top = top + CELL_SIZE * len(trace["nodes"]) + 14
    legend = _legend(legend_top, {"visible": "the row sees it", "hidden": "masked out"})
    return _svg("The attention mask of that tree", legend_top + 30, [*parts, *legend])


def _node_centres(nodes: list[Trace]) -> list[tuple[float, float]]:
    """Space the leaves evenly, and put every other node above the middle of its children."""
    children: list[list[int]] = [[] for _ in nodes]
    for number, node in enumerate(nodes[1:], start=1):
        children[node["parent"]].append(number)

    def leaves_below(number: int) -> list[int]:
        if not children[number]:
            return [number]
        return [leaf for child in children[number] for leaf in leaves_below(child)]

    leaves = leaves_below(0)

    def centre_x(number: int) -> float:
        if not children[number]:
            return WIDTH * (leaves.index(number) + 0.5) / len(leaves)
        return sum(map(centre_x, children[number])) / len(children[number])

    centres = []
    for number, node in enumerate(nodes):
        depth = node["position"] - nodes[0]["position"]
        centres.append((centre_x(number), 12 + NODE_HEIGHT / 2 + depth * LEVEL_HEIGHT))
    return centres


def _box(centre: tuple[float, float], style: str, label: str, caption: str) -> str:
    x, y = centre
    frame = _rectangle(x - NODE_WIDTH / 2, y - NODE_HEIGHT / 2, NODE_WIDTH, NODE_HEIGHT, style)
    return frame + _text(x, y - 3, label, "token") + _text(x, y + 14, caption, "small")


def _edge(parent: tuple[float, float], child: tuple[float, float], style: str) -> str:
    start = f'x1="{parent[0]:g}" y1="{parent[1] + NODE_HEIGHT / 2:g}"'
    end = f'x2="{child[0]:g}" y2="{child[1] - NODE_HEIGHT / 2:g}"'
    return f'<line class="{style}" {start} {end}/>'


def _legend(top: float, meanings: dict[str, str]) -> list[str]:
    parts = []
    for index, (style, meaning) in enumerate(meanings.items()):
        left = 30 + index * 165
        parts.append(_rectangle(left, top, 18, 18, style))
        parts.append(_text(left + 26, top + 14, meaning, "start"))
    return parts


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    geometry = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="4"'
    return f'<rect class="{style}" {geometry}/>'


def _text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}">{escape(words)}</text>'


def _svg(title: str, height: float, parts: list[str]) -> str:
    size = f'width="{WIDTH}" height="{height:g}" viewBox="0 0 {WIDTH} {height:g}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        _rectangle(0, 0, WIDTH, height, "paper"),
        *parts,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    trace = record_round()
    (IMAGES / "round.json").write_text(json.dumps(trace, indent=1) + "\n")
    (IMAGES / "round-tree.svg").write_text(draw_tree(trace))
    (IMAGES / "round-mask.svg").write_text(draw_mask(trace))
    print(node_table(trace))


if __name__ == "__main__":
    main()

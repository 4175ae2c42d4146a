"""docs/explanations/eagle.md and its pictures show what the default model really does."""

import json
from statistics import fmean

import pytest

from docs.tools import worked_round
from tests.support import ROOT

TRACE = json.loads((worked_round.IMAGES / "round.json").read_text())
PAGE = (ROOT / "docs/explanations/eagle.md").read_text()


def listed(numbers):
    *first, last = map(str, numbers)
    return f"{', '.join(first)} and {last}"


@pytest.mark.pretrained
def test_the_stored_trace_is_what_the_model_does():
    trace = worked_round.record_round()
    assert trace["nodes"] == [pytest.approx(node, abs=2e-3) for node in TRACE["nodes"]]
    assert trace | {"nodes": None} == TRACE | {"nodes": None}


def test_the_pictures_and_the_table_are_drawn_from_the_trace():
    assert (worked_round.IMAGES / "round-tree.svg").read_text() == worked_round.draw_tree(TRACE)
    assert (worked_round.IMAGES / "round-mask.svg").read_text() == worked_round.draw_mask(TRACE)
    assert worked_round.node_table(TRACE) in PAGE


def test_the_sentences_state_the_numbers_of_the_trace():
    nodes = TRACE["nodes"]
    path = TRACE["path"]
    lengths = TRACE["accept_lengths"]
    levels, node_count, width = worked_round.TREE.values()
    words = [node["text"].strip() for node in nodes]
    choices = [node["target_choice"].strip() for node in nodes]
    last = path[-1]
    position = nodes[last]["position"]
    siblings = [number for number, node in enumerate(nodes) if node["position"] == position]
    seen = [number for number, is_visible in enumerate(TRACE["mask"][last]) if is_visible]

    phrases = [
        f'["{worked_round.PROMPT}"], levels={levels}, nodes={node_count}, width={width}, '
        f"max_new_tokens={worked_round.MAX_NEW_TOKENS}",
        f'"{words[1]}" {nodes[1]["probability"]:.2f}, "{words[2]}" {nodes[2]["probability"]:.2f}',
        f'After {worked_round.ROUND_NUMBER - 1} rounds, the answer reads "{TRACE["text_before"]}"',
        f"{width} children for each of the {width} most promising nodes",
        f"proposed {width + (levels - 1) * width**2} candidates in all, and the {len(nodes) - 1}",
        f"the root and the {len(nodes) - 1} drafted tokens",
        f"Row {last} of the mask belongs to `{words[last]}`, which sees nodes {listed(seen)}",
        f"nodes {listed(siblings)} all have position {position}",
        f"After node {last}, the target chooses `{choices[last]}`. No child",
        f"This round emitted {len(TRACE['emitted'])} tokens",
        f"The {len(lengths)} rounds of this answer emitted {listed(lengths)} tokens",
        f"it is {fmean(lengths):.2f} here",
    ]
    for node in path[1:]:
        parent = nodes[node]["parent"]
        phrases.append(
            f"After node {parent}, the target chooses `{words[node]}`, so node {node} is"
        )
    text = " ".join(PAGE.split())
    assert [phrase for phrase in phrases if phrase not in text] == []

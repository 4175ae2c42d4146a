"""Acceptance by token, along the text, and with hindsight."""

import json
import random
import sys
from functools import cache
from itertools import combinations, product
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle import EagleError
from eagle.evaluation import plots, stats, tables
from eagle.evaluation.analysis.tokens import class_of
from eagle.evaluation.tuning.oracle import fewest_rounds
from tests.support import TOY_FLAGS, eagle, foreign, read_lines, refusal, write_lines


def printed(capsys, *arguments):
    capsys.readouterr()
    assert eagle(*arguments, "--json") == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_token_table_and_every_breakdown_sum_to_the_files_tau(ours):
    run, table = stats("eagle.jsonl", by="all"), tables.tokens("eagle.jsonl")
    rounds = table.groupby(["question_id", "turn"], sort=False)["round"].max().sum()
    assert table["round"].count() / rounds == run["tau"]
    assert (len(table), table["accepted"].sum()) == (run["new_tokens"], sum(run["alpha"]))
    for spans in (run["per_context"], run["per_position"]):
        assert sum(each["rounds"] for each in spans) + run["rounds_near_limit"] == rounds
    endings = run["draft_endings"]
    rejected = endings["not_among_children"] + endings["pruned"] + endings["outside_vocabulary"]
    assert (
        table["rejected"].sum() == sum(e["rejected"] for e in run["per_class"].values()) == rejected
    )
    hits = sum(each["accepted"] * each["drafts"] for each in run["calibration"])
    assert hits == pytest.approx(table["rank"].count()) == table["accepted"].sum()
    makers = plots.by_context, plots.by_position, plots.rejected_tokens, plots.calibration
    assert all(make(run).legends for make in makers)


def test_a_tokens_rank_and_probability_are_those_of_its_trace(ours):
    line = read_lines("eagle.jsonl")[0]
    turn = line["choices"][0]["per_turn"][0]
    turn["token_ids"], turn["token_texts"] = [1, 6, 7, 9], ["a", "b", " 4", "."]
    turn |= {"accept_lengths": [3], "prompt_tokens": 63, "stop_reason": "eos"}
    turn["rounds"] = {name: values[:1] for name, values in turn["rounds"].items()}
    turn["rounds"] |= {"accepted": [2], "ended_by": ["not_among_children"]}
    tree = {"tokens": [1, 5, 6, 7, 8], "parents": [0, 0, 0, 2, 1], "path": [0, 2, 3]}
    turn["trees"] = [tree | {"texts": [*"abcde"], "probabilities": [1, 0.62, 0.25, 0.125, 0.31]}]
    choice = {"turns": ["ab 4."], "new_tokens": [4], "wall_time": [1.0], "per_turn": [turn]}
    file = write_lines("a.jsonl", [line | {"choices": [choice]}])
    rows = tables.tokens(file)[["context", "class", "drafter", "rank", "draft_probability"]]
    assert rows[1:3].to_numpy().tolist() == [
        [64, "continuation", "eagle", 1, 0.25],
        [65, "number", "eagle", 0, 0.5],
    ]
    run = stats(file, by=["context", "token", "confidence"])
    assert [(each["start"], each["end"]) for each in run["per_context"]] == [(64, 128)]
    assert [each["text"] for each in run["most_rejected"]] == ["."]
    assert [(e["probability"], e["accepted"]) for e in run["calibration"]] == [
        (0.25, 1),
        (0.5, 1),
        (0.62, 0),
    ]


def with_rounds(line, question_id, tokens, lengths):
    """A line whose one turn emits `tokens` in rounds of `lengths`, each ended by a rejection."""
    count = len(lengths)
    rounds = {
        "accepted": [length - 1 for length in lengths],
        "offered": lengths,
        "nodes": [8] * count,
        "ended_by": ["not_among_children"] * count,
        "draft_time": [0.1] * count,
        "verify_time": [0.1] * count,
    }
    turn = {"token_ids": tokens, "accept_lengths": lengths, "rounds": rounds, "prefill_time": 0.1}
    turn |= {"prompt_tokens": 0, "stop_reason": "max_new_tokens"}
    choice = {"turns": ["a"], "new_tokens": [len(tokens)], "wall_time": [9.0], "per_turn": [turn]}
    return line | {"question_id": question_id, "choices": [choice]}


def cut_at_limit(line, question_id, lengths, limit):
    kept = []
    for length in lengths:
        if room := limit - 1 - sum(kept):
            kept.append(min(length, room))
    return with_rounds(line, question_id, [5] * limit, kept)


@given(st.integers(1, 5), st.integers(2, 70))
def test_a_token_limit_never_lowers_tau_by_position(recorded, length, limit):
    line = read_lines(recorded / "eagle.jsonl")[0]
    file = write_lines("a.jsonl", [cut_at_limit(line, 1, [length] * limit, limit)])
    run = stats(file, by=["position", "context"])
    assert all(span["tau"] == length for span in run["per_position"] + run["per_context"])
    assert run["rounds_near_limit"] <= 2


def test_leaving_out_rounds_near_the_limit_does_not_favour_short_ones(ours, capsys):
    """Rounds emit 1 or 5 tokens by chance, so tau is 3 everywhere. Only long rounds get cut."""
    line = read_lines("eagle.jsonl")[0]
    chance = random.Random(0)
    lines = [cut_at_limit(line, n, chance.choices([1, 5], k=40), 40) for n in range(300)]
    spans = stats(write_lines("a.jsonl", lines), by="position")["per_position"]
    assert [span["start"] for span in spans] == [0, 16, 32]
    assert [span["tau"] for span in spans] == pytest.approx([3, 3, 3], abs=0.2)
    assert eagle("stats", "a.jsonl", "--by", "position") == 0
    assert "so near the token limit" in capsys.readouterr().out


@pytest.mark.parametrize("other_target", [False, True])
def test_a_token_outside_one_runs_top_twenty_is_plotted_with_its_true_count(ours, other_target):
    line = read_lines("eagle.jsonl")[0]
    rejected = {"a": [90] * 30, "b": [*range(25)] * 3 + [90] * 2}
    runs = []
    for name, tokens in rejected.items():
        answer = with_rounds(line, 1, [1, *tokens], [1] * len(tokens))
        if other_target:
            answer["run"]["options"]["target_fingerprint"] = name
        runs.append(stats(write_lines(name, [answer]), by="token"))
    assert 90 not in [token["token_id"] for token in runs[1]["most_rejected"]]
    axes = plots.rejected_tokens(*runs).axes[0]
    assert axes.get_yticklabels()[0].get_text() == "id 90"
    assert [bars[0].get_width() for bars in axes.containers] == [30, 2]


def test_classes():
    pairs = [(" the", "a"), ("The", "\n"), ("\n\n", ""), ("<|im_end|>", ""), ("?!", "")]
    assert [class_of(*each) for each in pairs] == [
        "word",
        "word",
        "whitespace",
        "special",
        "punctuation",
    ]


def test_the_mean_and_deviation_over_choices_and_seeds(questions, capsys):
    flags = [*TOY_FLAGS, *questions, "--max-new-tokens", 12, "--temperature", 1, "--nodes", 4]
    for seed in (0, 1):
        own = ["--seed", seed, "--num-choices", 3, "--answer-file", f"{seed}.jsonl"]
        assert eagle("eval", *flags, *own) == 0
    runs = printed(capsys, "stats", "0.jsonl", "1.jsonl", "--by", "choice")
    for key, repeats in (("over_choices", runs[0]["per_choice"]), ("over_seeds", runs)):
        taus = [each["tau"] for each in repeats]
        assert runs[0][key]["tau"] == {"mean": fmean(taus), "deviation": stdev(taus)}
    assert sum(each["rounds"] for each in runs[0]["per_choice"]) == runs[0]["rounds"]
    assert eagle("stats", "0.jsonl", "1.jsonl", "--by", "all") == 0
    assert "Over 2 seeds" in capsys.readouterr().out
    assert plots.repeats(*runs).legends


def test_a_file_without_ids_or_traces_says_what_to_run(ours, capsys):
    theirs = foreign("theirs.jsonl", new_tokens=[4, 4])
    assert "`eagle eval`" in refusal(capsys, "stats", theirs, "--by", "context")
    assert "`eagle eval" in refusal(capsys, "oracle", theirs)
    assert "--trace-trees" in refusal(capsys, "stats", "plain.jsonl", "--by", "confidence")
    with pytest.raises(EagleError, match="`eagle eval`"):
        tables.tokens(theirs)
    with pytest.raises(EagleError, match="by='context'"):
        plots.by_context(stats("eagle.jsonl"))


def test_ten_times_the_answers_take_at_most_eleven_times_the_calls(ours):
    def calls(count):
        line, seen = read_lines("eagle.jsonl")[0] | {"reference": "t1"}, []
        file = write_lines("a.jsonl", [line | {"question_id": n} for n in range(count)])
        sys.setprofile(lambda *event: seen.append(None))
        try:
            stats(file, by="all"), tables.tokens(file)
        finally:
            sys.setprofile(None)
        return len(seen)

    calls(2)
    assert calls(200) <= 11 * calls(20)


@cache
def trees_of(nodes):
    """Every tree of up to `nodes` nodes that takes each node's children in order."""
    paths = [
        path for n in (1, 2, 3) for path in product(range(3), repeat=n) if sum(path) + n <= nodes
    ]
    sets = (set(each) for size in range(nodes + 1) for each in combinations(paths, size))
    return [
        s for s in sets if all(((*p[:-1], p[-1] - 1) if p[-1] else p[:-1]) in s | {()} for p in s)
    ]


@given(st.lists(st.lists(st.integers(0, 2), max_size=3).map(tuple), max_size=6), st.integers(1, 4))
def test_the_oracle_equals_a_search_over_every_tree_in_every_round(ranks, nodes):
    def search(root):
        if root >= len(ranks):
            return 0
        path = ranks[root]
        accepted = {
            sum(path[: n + 1] in tree for n in range(len(path))) for tree in trees_of(nodes)
        }
        return 1 + min(search(root + 1 + n) for n in accepted)

    assert fewest_rounds(ranks, nodes, 3).rounds == search(0)


def test_no_live_tree_beats_the_oracle(ours, capsys):
    (oracle,) = printed(capsys, "oracle", "eagle.jsonl", "--nodes", 8)
    assert oracle["tau"] > oracle["run"]["tau"] == stats("eagle.jsonl")["tau"]
    trees = [["--tree", "chain", "--levels", 8], ["--nodes", 8, "--levels", 8, "--width", 3]]
    for number, tree in enumerate([*trees, ["--tree-choices", "[[0],[1],[2],[0,0],[1,0]]"]]):
        own = ["--question-file", "questions.jsonl", "--answer-file", f"{number}.jsonl"]
        assert eagle("eval", *TOY_FLAGS, *tree, *own, "--max-new-tokens", 12) == 0
        assert stats(f"{number}.jsonl")["tau"] <= oracle["tau"]
    assert 1 < stats("0.jsonl")["tau"] <= oracle["chain"]["tau"] < oracle["tau"]
    assert eagle("oracle", "plain.jsonl", *TOY_FLAGS, "--nodes", 8) == 0
    assert f"{oracle['tau']:.2f}" in capsys.readouterr().out

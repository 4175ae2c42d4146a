"""No comparison of speed credits speculation with a prompt that was found in the cache.

In every file here, speculation decodes at 0.9 times the speed of plain decoding, and reading a
prompt's token takes the same time in both. Whatever was cached, no speedup may exceed 1.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle.evaluation import difference, stats
from eagle.evaluation.analysis.summary import stats_of
from eagle.evaluation.report.ranking import rankings
from tests.evaluation.test_report import Page
from tests.support import eagle, write_lines

SECONDS_PER_PROMPT_TOKEN = 0.01
DECODING_SECONDS = {"speculative": 1.0, "plain": 0.9}
OPTIONS = {
    "speculative": {"drafter": "eagle", "tree": {"levels": 1, "width": 1}},
    "plain": {"drafter": "none", "tree": None},
}


def turn_of(method, prompt_tokens, reused_tokens):
    lengths = [2] * 5 if method == "speculative" else [1] * 10
    count = len(lengths)
    drafts = [length - 1 for length in lengths]
    times = [DECODING_SECONDS[method] / count] * count
    rounds = {"accepted": drafts, "offered": drafts, "nodes": drafts}
    rounds |= {"draft_time": [0] * count, "verify_time": times, "round_time": times}
    return {
        "prompt_tokens": prompt_tokens,
        "reused_tokens": reused_tokens,
        "prefill_time": SECONDS_PER_PROMPT_TOKEN * (prompt_tokens - reused_tokens),
        "token_ids": [3] * 11,
        "accept_lengths": lengths,
        "rounds": rounds,
    }


def choice_of(turns):
    seconds = [turn["prefill_time"] + sum(turn["rounds"]["round_time"]) for turn in turns]
    count = len(turns)
    return {
        "turns": ["a"] * count,
        "new_tokens": [11] * count,
        "wall_time": seconds,
        "per_turn": turns,
    }


def chats(name, method, reused_tokens, choices=1):
    """Two chats, each with an empty first prompt and a second one of 300 tokens."""
    choice = choice_of([turn_of(method, 0, 0), turn_of(method, 300, reused_tokens)])
    line = {"run": {"options": OPTIONS[method]}, "choices": [choice] * choices}
    return write_lines(name, [line | {"question_id": number} for number in (1, 2)])


def foreign_chats(name):
    """Plain decoding by a program that reads every prompt whole, and does not time that apart."""
    choice = {"turns": ["a", "a"], "new_tokens": [11, 11], "wall_time": [0.9, 3.9]}
    return write_lines(name, [{"question_id": n, "choices": [choice]} for n in (1, 2)])


def served_log(speculative_reused, plain_reused):
    options = OPTIONS["speculative"] | {"served": True}
    request = {"prompt_ids": [1] * 300, "sampling": {"temperature": 0}}
    lines = [
        {
            "question_id": method,
            "category": "plain" if method == "plain" else None,
            "run": {"options": options},
            "choices": [choice_of([turn_of(method, 300, reused) | request])],
        }
        for method, reused in (("speculative", speculative_reused), ("plain", plain_reused))
    ]
    return write_lines("served.jsonl", lines)


def test_a_served_request_that_alone_reused_its_prompt_gets_no_credit_for_it(capsys):
    file = served_log(speculative_reused=299, plain_reused=0)
    assert stats(file)["plain_requests"]["speedup"] == pytest.approx(0.91 / 1.01)
    assert eagle("stats", file) == 0
    printed = capsys.readouterr().out
    assert "both speeds count that run's prefill; such turns: 1" in printed
    assert "prompt cached" in printed


@given(st.integers(0, 299), st.integers(0, 299), st.integers(1, 2))
def test_every_speedup_is_as_if_both_runs_had_the_better_cache(run_reused, base_reused, choices):
    prefill = SECONDS_PER_PROMPT_TOKEN * (300 - max(run_reused, base_reused))
    served = stats(served_log(run_reused, base_reused))["plain_requests"]
    assert served["speedup"] == pytest.approx((0.9 + prefill) / (1 + prefill))

    run = chats("run.jsonl", "speculative", run_reused, choices)
    base = chats("base.jsonl", "plain", base_reused)
    summary = stats(run, base, by="choice")
    speedups = [
        summary["speedup"],
        summary["spec_bench_speedup"],
        summary["tokens_per_second"] / summary["base_tokens_per_second"],
        summary["per_choice"][-1]["speedup"],
        *summary["intervals"]["speedup"],
        difference(run, base)["speed_ratio"],
    ]
    assert speedups == pytest.approx([(1.8 + prefill) / (2 + prefill)] * len(speedups))
    assert summary["per_turn"][1]["speedup"] == pytest.approx(served["speedup"])
    assert summary["warnings"] == []
    assert any("such turns: 2" in note for note in summary["notes"]) == (run_reused != base_reused)


def test_a_ratio_of_speedups_gives_no_credit_for_the_cache():
    for name, reused_by_baseline in (("fair", 299), ("unfair", 0)):
        chats(f"{name}.jsonl", "speculative", 299)
        chats(f"{name}-baseline.jsonl", "plain", reused_by_baseline)
    assert difference("unfair.jsonl", "fair.jsonl")["speedup_ratio"] == pytest.approx(1)


def test_against_another_program_only_the_speeds_leave_out_the_cached_turns():
    run = chats("run.jsonl", "speculative", 299)
    summary = stats(run, foreign_chats("theirs.jsonl"))
    assert (summary["speedup"], summary["spec_bench_speedup"]) == pytest.approx((0.9, 0.9))
    assert [turn["speedup"] for turn in summary["per_turn"]] == [pytest.approx(0.9), None]
    assert (summary["turns"], summary["rounds"], summary["tau"]) == (4, 20, 2)
    assert any("left out of both speeds; such turns: 2" in note for note in summary["notes"])
    assert difference("theirs.jsonl", run)["speed_ratio"] == pytest.approx(1 / 0.9)

    uncached = chats("uncached.jsonl", "speculative", 0)
    assert stats(uncached, "theirs.jsonl")["speedup"] == pytest.approx(4.8 / 5)


def test_runs_without_baselines_are_not_ranked_by_their_cache():
    files = [chats("cached.jsonl", "speculative", 299), foreign_chats("theirs.jsonl")]
    (ranking,) = rankings(stats_of(files, [None, None], {}))
    assert [run["file"] for run in ranking.runs] == ["theirs.jsonl", "cached.jsonl"]
    assert eagle("report", *files) == 0
    assert "by first turns' tokens/s" in Page().text

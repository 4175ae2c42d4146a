"""The real loop on a clock that only its parts advance, so every figure is known."""

from dataclasses import replace
from pathlib import Path

import pytest

from eagle.builder.method import Method
from eagle.engine.verifier import Verifier
from eagle.evaluation import stats
from eagle.evaluation.analysis.diagnosis import diagnose
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.answers.schema import TreeSizes
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.runner import Run, evaluate
from eagle.options import DraftOptions, SamplingOptions
from tests import support
from tests.support import TOY, eagle, foreign, read_lines, write_lines

PROMPT = [9, 88, 8]


def script(method, text, rank):
    method.speculation = support.scripted(method.new_engine(), [text], rank=rank).speculation


@pytest.fixture
def timed_run(toy, monkeypatch):
    """Decode 30 rounds of a chain of five, or as many tokens plainly. Costs are in ms."""
    text = PROMPT + support.run(support.toy_engine(toy), PROMPT, 200).tokens
    now, costs = [0.0], {}
    monkeypatch.setattr("eagle.engine.stopwatch.Stopwatch._mark", lambda self: now[0])

    def charged(function, cost):
        def call(*arguments):
            now[0] += costs[cost] / 1000
            return function(*arguments)

        return call

    decoder, drafter = type(toy.decoder), support.ScriptedDrafter
    prefill, verify = (charged(decoder.forward, cost) for cost in ("prefill", "verify"))
    monkeypatch.setattr(
        decoder, "forward", lambda self, batch: (prefill if batch.counts else verify)(self, batch)
    )
    monkeypatch.setattr(Verifier, "accept", charged(Verifier.accept, "accept"))
    monkeypatch.setattr(drafter, "guess", charged(drafter.guess, "level"))

    def run(name, tau=3, **given):
        costs.update({"prefill": 0, "verify": 10, "level": 0, "accept": 0} | given)
        draft = DraftOptions(
            "none" if name == "base" else "eagle", str(TOY / "eagle1"), tree="chain"
        )
        method = Method(toy, draft, SamplingOptions(max_new_tokens=1 + 30 * tau))
        if method.policy:
            script(method, text, lambda position: int((position - len(PROMPT)) % tau == 0))
        list(evaluate([Run(method, Path(name), name)], [Question(turns=["t9 t88 t8"], id=1)]))
        return name

    return run


def test_high_acceptance_with_a_slowdown_is_put_down_to_drafting(timed_run, capsys):
    summary = stats(timed_run("run", level=8), timed_run("base"))
    assert (summary["tau"], summary["speedup"]) == pytest.approx((3, 0.6))
    assert summary["break_even_tau"] == pytest.approx(5)
    assert summary["round_shares"] == pytest.approx({"draft": 0.8, "verify": 0.2, "other": 0})
    assert summary["diagnosis"]["round_steps"] == pytest.approx(
        {"draft": 4, "verify": 1, "other": 0}
    )
    assert (summary["diagnosis"]["cause"], summary["warnings"]) == ("drafting", [])
    assert eagle("stats", "run", "--base", "base") == 0
    printed = capsys.readouterr().out
    for words in ("0.60x", "costs 5.00 plain steps", "drafting, 80% of a round", "try --levels 2"):
        assert words in printed


@pytest.mark.parametrize(
    ("costs", "both", "cause", "option"),
    [
        ({"verify": 45, "level": 1}, {}, "verifying", "--levels"),
        ({"accept": 40, "level": 1}, {}, "overhead", "--top-p"),
        ({"level": 1}, {"prefill": 2000}, "prefill", "--max-new-tokens"),
        ({"level": 8}, {"prefill": 2000}, "drafting", "--levels"),
        ({"level": 1}, {"tau": 1}, "acceptance", "eagle check"),
        ({"level": 0.1}, {}, "acceptance", "--ea-model-path"),
    ],
)
def test_the_main_cause_is_named_with_an_option(timed_run, costs, both, cause, option):
    diagnosis = stats(timed_run("run", **costs, **both), timed_run("base", **both))["diagnosis"]
    assert diagnosis["cause"] == cause
    assert option in diagnosis["explanation"]


@pytest.mark.parametrize(
    ("verify", "evidence"), [(12, "20.0 ms for a token"), (90, "prefill takes 2.0 times as long")]
)
def test_a_baseline_slowed_twofold_is_flagged_with_its_speed(timed_run, capsys, verify, evidence):
    files = (
        timed_run("run", verify=verify, prefill=10, level=1),
        timed_run("base", verify=20, prefill=20),
    )
    (warning,) = stats(*files)["warnings"]
    assert "at 50.0 tokens/s, looks slow" in warning
    assert evidence in warning
    assert eagle("stats", "run", "--base", "base") == 0
    assert warning in capsys.readouterr().out
    assert eagle("report", "run", "--base", "base") == 0
    assert "at 50.0 tokens/s, looks slow" in Path("report.html").read_text()


def test_a_baseline_of_another_type_or_machine_is_flagged(ours):
    lines = read_lines("plain.jsonl")
    for line in lines:
        line["run"]["options"]["dtype"], line["run"]["hardware"]["threads"] = "float16", 64
    warnings = stats("eagle.jsonl", write_lines("other.jsonl", lines))["warnings"]
    assert "the baseline's run differs in dtype, threads" in warnings


def test_a_foreign_file_gets_as_much_as_it_allows():
    run = foreign("run", new_tokens=[162, 162], idxs=[49, 49], wall_time=[5, 5])
    summary = stats(run, foreign("base", new_tokens=[162, 162], idxs=[161, 161], wall_time=[3, 3]))
    assert (summary["speedup"], summary["break_even_tau"]) == pytest.approx((0.6, 5.4))
    assert (summary["diagnosis"]["cause"], summary["diagnosis"]["round_steps"]) == (
        "round_cost",
        None,
    )
    slow = foreign("slow", new_tokens=[162, 162], idxs=[161, 161], wall_time=[30, 30])
    assert "looks slow" in stats(run, slow)["warnings"][0]


def test_the_worked_example_gives_every_metric(toy):
    """A chain of three that accepts 3, 0, 1 and 2; in each round one draft at most is wrong."""
    text = PROMPT + support.run(support.toy_engine(toy), PROMPT, 60).tokens
    draft = DraftOptions(ea_model_path=str(TOY / "eagle1"), tree="chain", levels=3)
    method = Method(toy, draft, SamplingOptions(max_new_tokens=30))
    wrong = {len(PROMPT) + n for n in (5, 7, 10)}
    script(method, text, lambda at: int(at in wrong))
    line = next(evaluate([Run(method, Path("all"), "m")], [Question(turns=["t9 t88 t8"], id=1)]))
    (choice,), (turn,) = line["choices"], line["choices"][0]["per_turn"]
    choice["new_tokens"] = [11]
    turn |= {key: turn[key][:11] for key in ("token_ids", "token_texts")}
    turn |= {
        "accept_lengths": turn["accept_lengths"][:4],
        "alpha": [3, 2, 1],
        "alpha_num": [4, 3, 2],
    }
    turn["rounds"] = {key: values[:4] for key, values in turn["rounds"].items()}
    summary = stats(write_lines("four.jsonl", [line]))
    assert (summary["tau"], summary["accept_length_counts"]) == (2.5, [1, 1, 1, 1])
    assert summary["per_position_rate"] == [0.75, 0.5, 0.25]
    assert (summary["draft_acceptance_rate"], summary["system_efficiency"]) == (0.5, 0.625)
    assert summary["draft_acceptance_rate_v0"] == sum(turn["rounds"]["passed"]) / 12 >= 0.5
    assert summary["draft_endings"]["not_among_children"] == 3


@pytest.mark.parametrize(
    ("drafted", "accepted", "cause", "advice"),
    [
        (16, 9, "verifying", "lower --batch-size"),
        (16, 1, "paused", "It verified 16, and kept 1. To measure the drafter alone"),
        (0, 0, "paused", "Drafting was paused"),
        (40, 1, "acceptance", "another target's"),
        (200, 60, "acceptance", "already sized by its cost"),
    ],
)
def test_the_automatic_tree_is_never_told_to_change_its_size(drafted, accepted, cause, advice):
    base = Totals(100, 100.0, 100, 100, prefill_time=0.0, draft_time=0.0, verify_time=100.0)
    tokens = {"new_tokens": 100 + accepted, "round_tokens": 100 + accepted}
    own = replace(base, **tokens, wall_time=130.0, alpha=[accepted], drafted=drafted)
    found = diagnose(own, base, TreeSizes(kind="auto", levels=12), {"drafter": "eagle+lookup"})
    assert found["cause"] == cause
    assert advice in found["explanation"]

import json

import pytest

from eagle import EagleError
from eagle.evaluation import stats
from tests import support
from tests.support import TOY_FLAGS, eagle, read_lines, write_lines


def foreign(name, **choice):
    choice = {"index": 0, "turns": ["a", "b"], "wall_time": [1.0, 3.0], **choice}
    return write_lines(name, [{"question_id": 81, "model_id": "m", "choices": [choice]}])


@pytest.fixture
def ours(questions):
    for name, drafter in (("eagle.jsonl", "eagle"), ("plain.jsonl", "none")):
        flags = ["--drafter", drafter, "--answer-file", name, "--max-new-tokens", 12]
        assert eagle("eval", *TOY_FLAGS, *questions, *flags) == 0


def test_upstreams_idxs_is_one_less_than_its_rounds():
    summary = stats(foreign("ea.jsonl", new_tokens=[10, 20], idxs=[3, 7]))
    assert (summary["tau"], summary["tokens_per_second"]) == (2.5, 7.5)
    assert summary["n_alpha"] is summary["alpha_kind"] is summary["time_shares"] is None


def test_an_old_baseline_has_a_token_for_each_step():
    base = foreign("base.jsonl", new_tokens=[0, 0], idxs=[3, 5])
    summary = stats(foreign("ea.jsonl", new_tokens=[10, 20], idxs=[3, 7]), base)
    assert (summary["base_tokens_per_second"], summary["speedup"]) == (2.5, 3.0)


def test_spec_benchs_accept_lengths_are_split_by_turn():
    file = foreign(
        "sb.jsonl", new_tokens=[5, 5], decoding_steps=[2, 2], accept_lengths=[4, 1, 2, 1]
    )
    assert [turn["tau"] for turn in stats(file)["per_turn"]] == [2.5, 1.5]


def test_upstreams_alpha_is_flagged_as_the_last_turns():
    counts = {"alpha": [3, 2], "alpha_num": [4, 3]}
    summary = stats(foreign("alpha.jsonl", new_tokens=[10, 20], idxs=[3, 7], **counts))
    assert [turn["n_alpha"] for turn in summary["per_turn"]] == [None, [3 / 4, 2 / 3]]
    assert "last turn only" in summary["notes"][0]


def test_real_upstream_logs_give_their_tau_and_speedup():
    name = "data/logs/llama-2-chat-70b-fp16-{}-in-temperature-0.0.jsonl"
    summary = stats(support.shared(name.format("ea")), support.shared(name.format("base")))
    assert (summary["tau"], summary["speedup"]) == pytest.approx((3.62, 2.91), abs=0.005)


def test_a_run_against_itself_is_exactly_one(ours):
    assert stats("eagle.jsonl", "eagle.jsonl")["speedup"] == 1.0
    plain = stats("plain.jsonl", "plain.jsonl")
    assert (plain["tau"], plain["break_even_tau"], plain["n_alpha"]) == (1.0, 1.0, [])


def test_one_changed_token_makes_an_answer_differ(ours):
    assert stats("eagle.jsonl", "plain.jsonl")["identical_questions"] == 3
    lines = read_lines("plain.jsonl")
    lines[2]["choices"][0]["per_turn"][1]["token_ids"][4] += 1
    assert stats("eagle.jsonl", write_lines("other.jsonl", lines))["identical_questions"] == 2


def test_files_pair_by_question_id_and_must_hold_the_same_questions(ours):
    lines = read_lines("plain.jsonl")
    assert stats("eagle.jsonl", write_lines("back.jsonl", lines[::-1]))["identical_questions"] == 3
    with pytest.raises(EagleError, match=r"different questions \(9\)"):
        stats("eagle.jsonl", write_lines("part.jsonl", lines[:2]))


def test_the_command_prints_what_the_function_returns(ours, capsys):
    capsys.readouterr()
    assert eagle("stats", "eagle.jsonl", "--base", "plain.jsonl", "--json") == 0
    assert json.loads(capsys.readouterr().out) == stats("eagle.jsonl", "plain.jsonl")
    assert eagle("stats", "eagle.jsonl", "--base", "plain.jsonl") == 0
    printed = capsys.readouterr().out
    assert "hit rate per level (tree)" in printed
    assert "same output on 3 of 3" in printed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: lines.clear(), "holds no answers"),
        (lambda lines: lines.append(lines[0]), "question_id 7 more than once"),
        (lambda lines: lines[1].update(format_version=99), "line 2.*cannot read format 99"),
        (lambda lines: lines[1]["run"]["options"].update(tree=None), "mixes runs"),
        (lambda lines: lines[0]["choices"][0]["wall_time"].pop(), "1 entries for 2 turns"),
        (lambda lines: lines[0]["choices"][0]["per_turn"][0]["token_ids"].pop(), "disagree"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(ours, damage, cause):
    lines = read_lines("eagle.jsonl")
    damage(lines)
    with pytest.raises(EagleError, match=cause):
        stats(write_lines("damaged.jsonl", lines))

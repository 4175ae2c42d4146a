from pathlib import Path

import pytest

from eagle.builder.method import Method
from eagle.evaluation import gen_baseline_answer, gen_ea_alpha, gen_ea_answer, stats
from eagle.evaluation.run.runner import Run
from eagle.utils.files import exclusive
from tests import support
from tests.support import TOY_FLAGS, TOY_QUESTIONS, eagle, read_lines, refusal


@pytest.fixture
def command(questions):
    return ["eval", *TOY_FLAGS, *questions, "--max-new-tokens", 20]


def answers(command, *flags, file="answers.jsonl"):
    assert eagle(*command, "--answer-file", file, *flags) == 0
    return read_lines(file)


def outputs(lines, field="token_ids"):
    return [[[turn[field] for turn in c["per_turn"]] for c in line["choices"]] for line in lines]


def test_the_file_holds_every_round_of_every_turn(command):
    lines = answers(command, "--tree", "chain", "--levels", 3)
    assert [line["question_id"] for line in lines] == [7, "b", 9]
    for line, question in zip(lines, TOY_QUESTIONS, strict=True):
        (choice,) = line["choices"]
        turns = choice["per_turn"]
        assert len(turns) == len(choice["turns"]) == len(question["turns"])
        assert choice["accept_lengths"] == [n for turn in turns for n in turn["accept_lengths"]]
        for name in ("alpha", "alpha_num"):
            assert choice[name] == [sum(turn[name][level] for turn in turns) for level in range(3)]
        for n, turn in enumerate(turns):
            lengths, rounds = turn["accept_lengths"], turn["rounds"]
            assert choice["new_tokens"][n] == len(turn["token_ids"]) == 1 + sum(lengths) == 20
            assert choice["decoding_steps"][n] == choice["idxs"][n] + 1 == len(lengths) < 19
            assert {len(values) for values in rounds.values()} == {len(lengths)}
            assert turn["mean_accept_length"] == 19 / len(lengths)
            assert turn["alpha"][1] == sum(accepted > 1 for accepted in rounds["accepted"])
            assert choice["wall_time"][n] == pytest.approx(
                turn["prefill_time"] + sum(rounds["round_time"]), abs=1e-5
            )


def test_the_statistics_count_every_turn(command):
    lengths = outputs(answers(command, "--tree", "chain"), "accept_lengths")
    summary = stats("answers.jsonl")
    assert summary["tau"] == 6 * 19 / sum(len(turn) for (turns,) in lengths for turn in turns)
    assert [turn["new_tokens"] for turn in summary["per_turn"]] == [60, 40, 20]
    assert summary["per_turn"][2]["tau"] == 19 / len(lengths[2][0][2])


def test_a_later_turn_sees_the_earlier_answer(command, toy):
    (choice,) = answers(command)[0]["choices"]
    first, second = outputs([{"choices": [choice]}])[0][0]
    assert choice["turns"][0] == " ".join(f"t{token}" for token in first)
    assert second == support.run(support.toy_engine(toy), [9, 88, 8, *first, 3, 4], 20).tokens


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_a_batch_writes_the_same_answers_and_rounds_as_single_runs(command, temperature):
    flags = ["--nodes", 12, "--temperature", temperature, "--num-choices", 2]
    singles = answers(command, *flags, file="singles.jsonl")
    batched = answers(command, *flags, "--batch-size", 5, file="batched.jsonl")
    plain = answers(command, *flags, "--drafter", "none", file="plain.jsonl")
    assert outputs(batched) == outputs(singles) == outputs(plain)
    assert outputs(batched, "accept_lengths") == outputs(singles, "accept_lengths")
    first, second = outputs(singles)[0]
    assert (first == second) == (temperature == 0)


@pytest.mark.parametrize(
    ("script", "flags", "tree", "alpha_kind"),
    [
        (gen_ea_alpha, [], ("chain", 5, 5), "chain"),
        (gen_ea_alpha, ["--levels", 2], ("chain", 2, 2), "chain"),
        (gen_ea_alpha, ["--tree-choices", "mc_sim_7b_63"], ("static", 5, 25), "tree"),
        (gen_ea_answer, ["--total-token", 60, "--depth", 5], ("dynamic", 6, 59), "tree"),
        (gen_baseline_answer, [], None, None),
    ],
)
def test_a_script_logs_its_tree_and_labels_its_rates(command, script, flags, tree, alpha_kind):
    assert script.main([*map(str, command[1:] + flags), "--answer-file", "answers.jsonl"]) == 0
    logged = read_lines("answers.jsonl")[0]["run"]["options"]["tree"]
    assert (logged and (logged["kind"], logged["levels"], logged["nodes"])) == tree
    assert stats("answers.jsonl")["alpha_kind"] == alpha_kind


def test_the_default_file_is_named_after_the_set_and_the_method(command):
    assert eagle(*command, "--tree", "static", "--question-begin", 1, "--question-end", 2) == 0
    (line,) = read_lines("questions/target-eagle-static-temperature-0.0.jsonl")
    assert line["question_id"] == "b"


def test_warm_up_comes_before_the_first_timed_answer(command, monkeypatch):
    calls = []
    monkeypatch.setattr(Method, "warm_up", lambda *_: calls.append("warm"))
    monkeypatch.setattr(Run, "answer", lambda *_, **__: calls.append("answer") or [])
    eagle(*command)
    assert calls == ["warm", "answer", "answer", "answer"]


def test_a_rerun_adds_the_missing_questions_and_keeps_the_rest(command):
    answers(command, "--question-end", 1)
    file = Path("answers.jsonl")
    before = file.read_bytes().rstrip()
    file.write_bytes(before)
    assert outputs(answers(command)) == outputs(answers(command, file="whole.jsonl"))
    assert file.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temperature", 1], "a different temperature"),
        (["--nodes", 9], "a different drafter, model_id, tree"),
        (["--model-id", "other"], "a different model_id"),
        (["--question-file", "other.jsonl"], "has a different text or image for question 7"),
    ],
)
def test_another_runs_file_is_refused_and_untouched(command, capsys, flags, cause):
    answers(command, "--question-end", 1)
    before = Path("answers.jsonl").read_bytes()
    support.write_lines("other.jsonl", [{"question_id": 7, "turns": ["t1"]}])
    assert cause in refusal(capsys, *command, "--answer-file", "answers.jsonl", *flags)
    assert Path("answers.jsonl").read_bytes() == before


def test_a_file_that_holds_no_answers_is_never_appended_to(command, capsys):
    assert "line 1: choices" in refusal(capsys, *command, "--answer-file", "questions.jsonl")
    assert read_lines("questions.jsonl") == TOY_QUESTIONS


def test_two_runs_cannot_share_a_file(command, capsys):
    with exclusive(Path("answers.jsonl")):
        assert "another run" in refusal(capsys, *command, "--answer-file", "answers.jsonl")


def test_a_conversation_that_outgrows_the_context_keeps_its_earlier_turns(command):
    (choice,) = answers(command, "--context-length", 25)[0]["choices"]
    assert choice["new_tokens"] == [20]
    assert "turn 2 of question 7 has 25 tokens" in choice["failed"]
    assert stats("answers.jsonl")["failed_turns"] == 2


def test_a_line_that_a_kill_cut_off_is_answered_again(command):
    whole = answers(command)
    file = Path("answers.jsonl")
    file.write_bytes(file.read_bytes()[:-500])
    assert outputs(answers(command)) == outputs(whole)

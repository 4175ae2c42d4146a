"""Task accuracy, against each question's reference."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle import EagleError
from eagle.evaluation import score, stats, tables
from eagle.evaluation.analysis import scorers
from tests.support import TOY_FLAGS, TOY_QUESTIONS, eagle, read_lines, refusal, shared, write_lines


def answers(name, texts, references):
    choices = ({"turns": [text], "new_tokens": [3], "wall_time": [1.0]} for text in texts)
    lines = enumerate(zip(choices, references, strict=True))
    return write_lines(
        name, [{"question_id": n, "choices": [c], "reference": r} for n, (c, r) in lines]
    )


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("So she pays $1,000 in total.", "400 + 600 = <<400+600=1000>>1000\n#### 1000", 1),
        ("The answer is 17.", ["#### 18"], 0),
        (r"It is \boxed{\frac{1}{2}}.", 0.5, 1),
        ("The answer is 0.5", r"\frac{1}{2}", 1),
        ("<think>Is it 7?</think>I cannot say.", 7, 0),
        ("It is 0.", 0, 1),
        (' "PARIS." ', "Paris", 1),
        ("Lutetia", ["Paris", "Lutetia"], 1),
        ("Not Paris", [["Paris"]], 0),
    ],
)
def test_numbers_are_compared_by_value_and_texts_as_they_are(answer, reference, right):
    assert score(answers("a.jsonl", [answer], [reference]))["accuracy"] == right


@pytest.mark.parametrize(
    "form", ["{}", "${}$", r"\boxed{{{}}}", "answer: 1+{}", r"$\text{{{}}}+1$"]
)
def test_no_code_in_an_answer_is_run(form):
    text = form.format("__import__('pathlib').Path('ran').touch()")
    score(answers("a.jsonl", [text, "1"], ["5", f"#### {text}"]))
    assert not Path("ran").exists()


def test_the_word_error_rate_is_pooled_over_words():
    file = answers("a.jsonl", ["The cat, sat!", "x b c d e f g"], ["the cat sat", "a b c d e f"])
    assert score(file, scorer="wer")["word_error_rate"] == pytest.approx(2 / 9)


@given(*[st.lists(st.sampled_from("abc"), max_size=5)] * 2)
def test_the_edit_distance_is_that_of_its_definition(ours, theirs):
    def slowly(a, b):
        if not (a and b):
            return len(a) + len(b)
        return min(
            slowly(a[1:], b[1:]) + (a[0] != b[0]), 1 + slowly(a[1:], b), 1 + slowly(a, b[1:])
        )

    assert scorers.edit_distance(ours, theirs) == slowly(ours, theirs)


def test_the_difference_is_paired_and_so_has_a_narrow_interval(capsys):
    texts = ["yes", "no"] * 30
    own = answers("a.jsonl", ["no"] * 12 + texts[12:], ["yes"] * 60)
    assert eagle("score", own, "--base", answers("b.jsonl", texts, ["yes"] * 60), "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["accuracy"], found["base_accuracy"]) == (0.4, 0.5)
    low, high = found["intervals"]["accuracy_difference"]
    assert -0.2 < low < found["accuracy_difference"] == pytest.approx(-0.1)
    assert high < 0
    assert found["intervals"]["accuracy"][1] > 0.5


def test_a_run_keeps_its_references_and_shows_accuracy_beside_tau(ours, capsys):
    said = [line["choices"][0]["turns"] for line in read_lines("eagle.jsonl")]
    references = [said[0][0], "t1"], None, said[2][2]
    asked = [q | {"reference": r} for q, r in zip(TOY_QUESTIONS, references, strict=True)]
    flags = ["--question-file", write_lines("q.jsonl", asked)]
    assert "--question-file" in refusal(capsys, "score", "eagle.jsonl")
    assert score("eagle.jsonl", question_file="q.jsonl")["accuracy_difference"] == 0
    assert (
        eagle("eval", *TOY_FLAGS, *flags, "--max-new-tokens", 12, "--answer-file", "a.jsonl") == 0
    )
    assert eagle("score", "a.jsonl") == eagle("report", "a.jsonl") == 0
    assert capsys.readouterr().out.count("0.667") > 1
    assert stats("a.jsonl")["accuracy"] == pytest.approx(2 / 3)
    assert "0.667" in Path("report.html").read_text()
    assert "accuracy" in tables.markdown(stats("a.jsonl"))


def test_a_scorer_of_the_users_own(capsys):
    file = answers("a.jsonl", ["ab", "abcd"], [4, 4])
    Path("mine.py").write_text("def length(answer, reference): return len(answer) / reference")
    assert eagle("score", file, "--scorer", "mine:length", "--json") == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 0.75
    with pytest.raises(EagleError, match="must return a finite number"):
        score(file, scorer=lambda answer, reference: "right")


def test_every_display_of_accuracy_names_the_scorer_and_counts_the_judged_and_the_cut(ours, capsys):
    lines = read_lines("eagle.jsonl")
    for line, stop_reason in zip(lines, ["eos", "max_new_tokens", "max_new_tokens"], strict=True):
        line["choices"][0]["turns"][-1] = "It is 4."
        line["choices"][0]["per_turn"][-1]["stop_reason"] = stop_reason
        line["run"]["base_file"] = None
    lines[0]["reference"] = 4
    lines[1]["reference"] = "C"
    file = write_lines("a.jsonl", lines)
    for result in (score(file), stats(file)):
        assert result["accuracy"] == 0.5
        assert result["scorers"] == {"number": 1, "choice": 1}
        assert [result[key] for key in ("scored_questions", "scored_turns", "cut_turns")] == [
            2,
            2,
            1,
        ]

    sentence = (
        "accuracy covers 2 answers to 2 of the 3 questions, judged by the scorers number (1) and "
        "choice (1); of those answers, the token limit cut off 1"
    )
    for command in (["score"], ["stats"], ["stats", "--markdown"], ["stats", "--latex"]):
        assert eagle(*command, file) == 0
        assert sentence in capsys.readouterr().out
    assert eagle("stats", file, "--csv") == 0
    *_, whole = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [whole[key] for key in ("scorer", "scored_turns", "cut_turns")] == [
        "number + choice",
        "2",
        "1",
    ]
    assert eagle("report", file) == 0
    page = Path("report.html").read_text()
    assert sentence in page
    assert all(text in page for text in ("2 of 3", "of them cut", "number + choice"))


def test_another_programs_file_does_not_claim_that_nothing_was_cut():
    result = score(answers("a.jsonl", ["4"], [4]))
    assert result["cut_turns"] is None
    assert "does not record how many were cut off" in result["notes"][-1]


def test_a_public_sets_prose_is_not_judged_whichever_program_wrote_the_answers(ours):
    references = ["12", "The tallest is Maren."]
    asked = [
        {"question_id": number, "turns": ["t1"], "reference": [reference]}
        for number, reference in enumerate(references)
    ]
    questions = write_lines("q.jsonl", asked)
    upstream = answers("a.jsonl", ["It is 12.", "Maren is the tallest."], [None, None])
    result = score(upstream, bench_name="mt_bench", question_file=questions)
    assert (result["accuracy"], result["scored_turns"]) == (1, 1)
    # The user's own references are all judged, also for a run on a public set.
    line = read_lines("eagle.jsonl")[1]
    line["run"]["bench_name"] = "mt_bench"
    mine = {"question_id": line["question_id"], "turns": line["questions"], "reference": "Maren"}
    result = score(write_lines("b.jsonl", [line]), question_file=write_lines("mine.jsonl", [mine]))
    assert result["scorers"] == {"exact": 1}


def test_upstreams_logs_are_judged_on_mt_benchs_numbers():
    log = shared("data/logs/llama-2-chat-70b-fp16-ea-in-temperature-0.0.jsonl")
    result = stats(log, question_file=shared("data/mt_bench/question.jsonl"))
    assert (result["scored_questions"], result["scorers"]) == (4, {"number": 7})
    assert result["accuracy"] == pytest.approx(3 / 7)


def test_a_reference_never_goes_to_another_question_in_silence(ours):
    asked = [
        {"question_id": line["question_id"], "turns": line["questions"], "reference": 4}
        for line in read_lines("eagle.jsonl")
    ]
    first, second, third = asked
    swapped = [first | {"turns": second["turns"]}, second | {"turns": first["turns"]}, third]
    with pytest.raises(EagleError, match="would get another question's reference"):
        score("eagle.jsonl", question_file=write_lines("q.jsonl", swapped))
    changed = [first, second | {"turns": ["t9 t9"]}, third | {"question_id": "2-Jan"}]
    notes = " ".join(score("eagle.jsonl", question_file=write_lines("q.jsonl", changed))["notes"])
    assert f"their references may not fit: {second['question_id']}" in notes
    assert f"have no references for them: {third['question_id']}" in notes


def test_a_missing_value_that_an_answer_file_stored_is_no_reference():
    result = score(answers("a.jsonl", ["4", "5"], ["4", "n/a"]))
    assert (result["accuracy"], result["scored_turns"]) == (1, 1)


def _accuracy_of(answer, row):
    choice = {"turns": [answer], "new_tokens": [9], "wall_time": [1]}
    write_lines("a.jsonl", [{"question_id": 1, "choices": [choice]}])
    write_lines("q.jsonl", [{"question_id": 1, **row}])
    return score("a.jsonl", question_file="q.jsonl")["accuracy"]


@pytest.mark.parametrize(
    ("answer", "reference", "accuracy"),
    [
        ("1990-1995", "2000-2005", 0),
        ("2000-2005", "2000-2005", 1),
        ("3-1", "2-0", 0),
        ("6:20", "3:10", 0),
        ("The answer is not A.", "A", 0),
        ("It isn't A, so B.", "B", 1),
        ("#### 18\n\nThat makes 2 problems.", "18", 1),
        ("#### 1. Add\n#### 2\nSo she has 18 eggs.", "2", 0),
    ],
)
def test_a_range_a_time_or_a_denial_is_not_taken_for_a_value(answer, reference, accuracy):
    assert _accuracy_of(answer, {"turns": ["Well?"], "reference": reference}) == accuracy


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Sum?", "answer": "9 + 9 = <<9+9=18>>18\n#### 18"},
        {"problem": "Sum?", "solution": "It is 9 + 9.", "answer": "18"},
        {"problem": "Sum?", "solution": "9 + 9 is $\\boxed{18}$, as 2 nines are."},
    ],
)
def test_the_rows_of_gsm8k_and_math_are_questions_as_they_are(row):
    assert [_accuracy_of(answer, row) for answer in ("It is 18.", "It is 9.")] == [1, 0]


def test_a_table_may_name_its_columns_question_and_answer():
    Path("q.csv").write_text("Question,Answer\nSum?,18.0\nSky?,n/a\n")
    choice = {"turns": ["It is 18."], "new_tokens": [9], "wall_time": [1]}
    write_lines("a.jsonl", [{"question_id": number, "choices": [choice]} for number in (1, 2)])
    summary = score("a.jsonl", question_file="q.csv")
    assert (summary["accuracy"], summary["scored_turns"]) == (1, 1)

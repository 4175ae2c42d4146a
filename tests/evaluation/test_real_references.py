"""The reference solutions of GSM8K and MATH, given as answers, are judged right.

These tests need the data sets' own files, as JSON Lines or a JSON array:

    EAGLE_TEST_GSM8K=gsm8k/test.jsonl EAGLE_TEST_MATH=math500/test.jsonl pytest -s THIS_FILE

A row of GSM8K has an `answer`. A row of MATH has a `solution` and an `answer`, as in MATH-500.
"""

import csv
import os
import random
from pathlib import Path

import pytest

from eagle.evaluation import score
from eagle.utils.records import stream_json
from tests.evaluation.test_accuracy import answers

# The paths are resolved now, because each test runs in a folder of its own.
FILES = {
    name: Path(os.environ[name]).absolute()
    for name in ("EAGLE_TEST_GSM8K", "EAGLE_TEST_MATH")
    if os.environ.get(name)
}


@pytest.fixture(params=["EAGLE_TEST_GSM8K", "EAGLE_TEST_MATH"])
def data_set(request):
    """Return the solutions, and the final answer of each."""
    if request.param not in FILES:
        pytest.skip(f"{request.param} does not name a file")
    rows = [row for _, row in stream_json(FILES[request.param])]
    solutions = [row.get("solution", row["answer"]) for row in rows]
    final_answers = [row["answer"].rpartition("####")[2].strip() for row in rows]
    return solutions, final_answers


def accuracy_of(solutions, references, **options):
    result = score(answers("a.jsonl", solutions, references), **options)
    print(f"accuracy {result['accuracy']:.4f} on {result['questions']} questions")
    assert result["questions"] == len(solutions)
    return result["accuracy"]


def test_solutions_match_their_final_answers(data_set):
    solutions, final_answers = data_set
    assert accuracy_of(solutions, final_answers) >= 0.99


def test_a_whole_solution_serves_as_a_reference(data_set):
    solutions, final_answers = data_set
    boxed = [rf"So it is $\boxed{{{final_answer}}}$." for final_answer in final_answers]
    assert accuracy_of(boxed, solutions) >= 0.99


def test_the_final_answers_may_come_from_a_table(data_set):
    solutions, final_answers = data_set
    with Path("q.csv").open("w", newline="") as file:
        rows = [[number, "?", text] for number, text in enumerate(final_answers)]
        csv.writer(file).writerows([["id", "prompt", "reference"], *rows])
    assert accuracy_of(solutions, [None] * len(solutions), question_file="q.csv") >= 0.99


def test_shuffled_references_match_only_by_chance(data_set):
    solutions, final_answers = data_set
    shuffled = random.Random(0).sample(final_answers, len(final_answers))
    pairs = zip(final_answers, shuffled, strict=True)
    by_chance = sum(right == drawn for right, drawn in pairs) / len(shuffled)
    print(f"equal by chance {by_chance:.4f}")
    assert accuracy_of(solutions, shuffled) <= by_chance + 0.005

"""References and ids, as spreadsheets and data frames save them."""

import csv
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import EagleError
from eagle.evaluation import score
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from tests.evaluation.test_accuracy import answers
from tests.support import read_lines, write_lines


def table(cells, delimiter=",", ids=None):
    with Path("q.csv").open("w", newline="", encoding="utf-8") as file:
        rows = zip(ids or range(len(cells)), cells, strict=True)
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["id", "prompt", "reference"])
        writer.writerows([question_id, "How many?", cell] for question_id, cell in rows)
    return "q.csv"


def references_in(name):
    questions = read_questions(QuestionOptions(question_file=Path(name)))
    return [question.reference for question in questions]


def answers_with_ids(ids, texts):
    lines = read_lines(answers("a.jsonl", texts, [None] * len(texts)))
    pairs = zip(lines, ids, strict=True)
    return write_lines("a.jsonl", [line | {"question_id": given} for line, given in pairs])


@pytest.mark.parametrize(
    ("cell", "delimiter", "value"),
    [
        ("18.0", ",", "18"),
        ("1,234", ",", "1234"),
        ("$1,234.50", ",", "1234.5"),
        ("1.234,50 €", ";", "1234.5"),
        ("1\N{NO-BREAK SPACE}234,5", ";", "1234.5"),
        ("1'234.5", ";", "1234.5"),
        ("2,5", ";", "2.5"),
        ("0,125", ";", "0.125"),
        ("50.00%", ",", "50%"),
        ("50.00%", ",", "0.5"),
        ("12,5 %", ";", "12.5%"),
        ("1E-05", ",", "0.00001"),
        ("1,50E+03", ";", "1500"),
        ("\N{MINUS SIGN}3", ",", "-3"),
        ("007", ",", "7"),
        ("7", ",", "007"),
        ('="007"', ",", "007"),
        ("'1/2", ",", "0.5"),
        ("[18]", ",", "18"),
        ("['9', '18']", ",", "18"),
    ],
)
def test_a_number_keeps_its_value(cell, delimiter, value):
    file = answers("a.jsonl", [f"It is {value}.", "It is 41."], [None, None])
    assert score(file, question_file=table([cell, cell], delimiter))["accuracy"] == 0.5


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.decimals(-(10**7), 10**7, places=3).map(Decimal.normalize), min_size=1, max_size=4),
    st.sampled_from(
        [("", ".", ","), (",", ".", ","), ("", ",", ";"), (".", ",", ";"), (" ", ",", ";")]
    ),
)
def test_a_column_of_numbers_is_read_rightly_or_refused_in_any_locale(values, locale):
    thousands, point, delimiter = locale
    marks = str.maketrans({",": thousands, ".": point})
    cells = [f"{value:,f}".translate(marks) for value in values]
    try:
        references = references_in(table(cells, delimiter))
    except EagleError:
        # Only numbers such as 1,234 and 1.234, or those without a mark, leave the locale in doubt.
        assert delimiter == ";"
        assert all(value.as_tuple().exponent not in (-1, -2) for value in values)
    else:
        assert [Decimal(reference.replace(",", "")) for reference in references] == values


@pytest.mark.parametrize("mark", ["n/a", "N/A", "#N/A", "NA", "nan", "NULL", "-"])
def test_a_mark_for_a_missing_value_is_no_reference(mark, caplog):
    file = answers("a.jsonl", ["4", "5"], [None, None])
    result = score(file, question_file=table(["4", mark]))
    assert (result["accuracy"], result["scored_turns"]) == (1, 1)
    assert f"q.csv, line 3: the reference {mark} is read as no reference" in caplog.text


@pytest.mark.parametrize(
    ("cell", "delimiter", "cause"),
    [
        ("2-Jan", ",", "is a date that a spreadsheet made from a fraction"),
        ("Jan-50", ",", "is a date"),
        ("01. Feb", ";", "is a date"),
        ("1月2日", ",", "is a date"),
        ("1/2/2024", ",", "may be a fraction or a ratio that became a date"),
        ("2024-01-02 00:00:00", ",", "may be a fraction"),
        ("03:04:00", ",", "may be a fraction or a ratio"),
        ("#DIV/0!", ",", "is a spreadsheet's error"),
        ("#NAME?", ",", "is a spreadsheet's error"),
        ("=B2*2", ",", "is a formula"),
        ("1.23457E+11", ",", "is a long number that a spreadsheet rounded"),
        ("(5)", ",", "may be a negative number"),
        ("5-", ",", "may be a negative number"),
        ("1.234", ";", "may be 1.234 or 1234"),
        ("1,234", ";", "may be 1234 or 1.234"),
        ("2,5", ",", "may be the number 2.5 or the list 2, 5"),
    ],
)
def test_a_cell_whose_value_is_in_doubt_is_refused_and_the_advice_works(cell, delimiter, cause):
    with pytest.raises(EagleError) as refused:
        references_in(table(["4", cell], delimiter))
    assert f"q.csv, line 3: the reference {cell} {cause}" in str(refused.value)
    advised = str(refused.value).rpartition(": ")[2]
    assert references_in(table(["4", advised], delimiter)) == ["4", [cell]]


@pytest.mark.parametrize(
    ("cells", "delimiter", "references", "warning"),
    [
        (["0,5", "1.234", "1,234"], ";", ["0.5", "1234", "1.234"], "has decimal commas"),
        (["0.5", "2,5"], ",", ["0.5", "2, 5"], "a list, because"),
        (["[2, 5]"], ",", ["[2, 5]"], "an interval"),
        (["Oslo", "2024-01-31"], ",", ["Oslo", "2024-01-31"], "is read as text"),
    ],
)
def test_the_likelier_reading_is_announced(cells, delimiter, references, warning, caplog):
    assert references_in(table(cells, delimiter)) == references
    assert warning in caplog.text


def test_a_clean_column_is_taken_as_it_is_and_draws_no_warning(caplog):
    cells = ["18", "0.5", "1,250", "3/4", "(2,5)", "[2,5)", "12%", "Na", "May 2", "C", "'tis"]
    assert references_in(table(cells)) == cells
    assert not caplog.text


def test_a_data_frames_lists_give_each_turn_its_reference():
    references = [[84, 42], [None, "Oslo"], [["a", "b"], "c"], [float("nan"), 7.0]]
    pd.DataFrame({"turns": [["a", "b"]] * 4, "reference": references}).to_csv("q.csv")
    assert references_in("q.csv") == [*references[:3], [None, 7.0]]


@pytest.mark.parametrize(
    ("stored", "saved"),
    [
        ([1, 2], ["1.0", "2.0"]),
        ([1, 2], ["1,00", "2,00"]),
        (["1.0", "2.0"], [1, 2]),
        (["007", "010"], [7, 10]),
        ([1200, 1201], ["1,200", "1.201"]),
        (["3.10", "3.2"], ["3.1", "3.2"]),
        (["3.10", "3.1"], ["3.10", "3.1"]),
        (["007", "7"], ["007", "7"]),
    ],
)
def test_an_id_finds_its_question_however_it_was_saved(stored, saved):
    file = answers_with_ids(stored, ["4", "5"])
    result = score(file, question_file=table(["4", "5"], ids=saved))
    assert (result["accuracy"], result["scored_turns"]) == (1, 2)

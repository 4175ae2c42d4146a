"""The scorers, and the choice that `auto` makes among them."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from math_verify.errors import TimeoutException

from eagle.evaluation import score
from eagle.evaluation.analysis import mathematics, scorers
from eagle.evaluation.analysis.final_answer import boxes_in
from tests.evaluation.test_accuracy import answers

FORMULAS = [
    r"35^\circ",
    r"12\%",
    "3b-1",
    "(2, 5)",
    "p - q",
    "4 - 7i",
    "x^3+2xyz",
    "1,-3",
    r"(-\infty, 4]",
    r"\$12.40",
    r"20,\!160",
    r"\text{Maren}",
    r"7 \text{ meters}",
    r"\begin{pmatrix} 2 \\ -1/3 \end{pmatrix}",
    r"\{1, 8\}",
]


@pytest.fixture(autouse=True)
def _without_a_time_limit(monkeypatch):
    monkeypatch.setattr(mathematics, "_TIME_LIMIT_SECONDS", 3600)


def accuracy(answer, reference):
    return score(answers("a.jsonl", [answer], [reference]))["accuracy"]


@pytest.mark.parametrize("form", [r"So we get $\boxed{%s}$.", "%s", "The answer is %s."])
def test_an_answer_that_gives_its_reference_is_right_and_any_other_is_wrong(form):
    texts = [form % formula for formula in FORMULAS]
    assert score(answers("right.jsonl", texts, FORMULAS))["accuracy"] == 1
    shifted = [*FORMULAS[1:], FORMULAS[0]]
    assert score(answers("wrong.jsonl", texts, shifted))["accuracy"] == 0


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (r"\boxed{-1 + 3b}", "3b-1", 1),
        (r"\boxed{3}", "3b-1", 0),
        ("The answer is 3b-1", "3", 0),
        (r"\boxed{5}", "(2, 5)", 0),
        (r"\boxed{(5, 2)}", "(2, 5)", 0),
        ("It is 35 degrees.", "35°", 1),
        (r"\boxed{5\pi}", "5pi", 1),
        (r"\boxed{\sqrt{12}}", "2√3", 1),
        ("It is 1.5.", "1 1/2", 1),
        ("It is 1.", "1 1/2", 0),
        (r"\boxed{12.5}", "12.5%", 1),
        ("It is 0.125.", "12.5%", 1),
        ("It is 0.00001.", 1e-05, 1),
        ("It is 1.", 1e-05, 0),
        ("It is 0.", 2e-07, 0),
        ("It is 7.", "007", 1),
        ("It is 1234.", "1 234", 1),
        ("It is 2.5.", "2,5", 1),
        ("It is \N{MINUS SIGN}5.", -5, 1),
        (r"She has \$18 left.", 18, 1),
        ("The answer needs 2 steps: $3 + $4 = $7\n#### 7", "#### 7", 1),
        (r"The roots are $\boxed{1}$ and $\boxed{-3}$.", "-3, 1", 1),
        (r"\boxed{4}" + " We check this in 2 ways." * 200, 4, 1),
        (r"So far we have \boxed{4", 5, 0),
        ("It is 4.", r"Halve 8, which gives $\boxed{4}$ and not 2.", 1),
        (r"\boxed{\text{east}}", "east", 1),
        ("Go north, then turn right.\n#### East", "Right of north is east.\n#### east", 1),
        ("It is 1992.", "2024-01-31", 0),
        ("O2H", "H2O", 0),
        ("f-16", "F-16", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mathematics_is_compared_by_value(answer, reference, expected):
    assert accuracy(answer, reference) == expected


@settings(max_examples=25, derandomize=True)
@given(st.fractions(-50, 50, max_denominator=20), st.integers(2, 5))
def test_a_fraction_is_right_in_any_terms_and_its_neighbour_is_not(value: Fraction, factor):
    answer = (
        rf"Thus $\boxed{{\frac{{{value.numerator * factor}}}{{{value.denominator * factor}}}}}$."
    )
    assert scorers.number(answer, str(value)) == 1
    assert scorers.number(answer, str(value + Fraction(1, 20))) == 0


@given(
    st.recursive(
        st.sampled_from(["x", r"\{", r"\\", "1 + 2"]), lambda inner: inner.map("{%s}".__mod__)
    )
)
def test_a_box_ends_at_its_own_brace(content):
    assert boxes_in(rf"{{a}} \boxed{{{content}}} {{b}} \boxed{{open") == [content]


@pytest.mark.parametrize(
    "answer",
    [
        "C",
        "c.",
        "C. Oslo",
        "(C) Oslo",
        "**C**",
        "Answer: C",
        "**Answer:** (c)",
        r"\boxed{C}",
        r"A is tempting, but $\boxed{\text{(C)}}$",
        r"\boxed{\textbf{C. } \text{Oslo}}",
        '{"answer": "C"}',
        "A capital is asked for. The correct answer is C, because B is in Sweden.",
        "A. Bern is Swiss.\nB. Lund is Swedish.\nSo C is correct.",
        "The answer is B. No, wait: the answer is C.",
        "I think it is option C.",
        "答案是C。",
    ],
)
def test_an_option_is_found_however_it_is_picked(answer):
    assert accuracy(answer, "C") == 1
    assert [scorers.choice(answer, other) for other in "ABDI"] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "answer",
    [
        "A train leaves at noon.",
        "The answer is a city.",
        "The answer is A or C.",
        "A. Bern\nB. Lund\nC. Oslo",
        "It is 20 °C in Washington, D.C.",
        "Let C = 12.",
        "",
    ],
)
def test_an_answer_that_picks_no_single_option_is_wrong(answer):
    assert [scorers.choice(answer, option) for option in "ABCD"] == [0, 0, 0, 0]


@pytest.mark.parametrize("reference", ["c", "(C)", "C)", r"\text{(C)}", "C) Oslo", ["A", "C"]])
def test_an_option_is_a_reference_however_it_is_written(reference):
    assert accuracy("Answer: C", reference) == 1
    assert accuracy("Answer: B", reference) == 0


def test_an_answer_that_outlasts_the_time_limit_is_wrong_and_is_named(monkeypatch):
    def outlast(*arguments):
        raise TimeoutException  # math-verify's alarm raises this inside a comparison.

    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", outlast)
    result = score(answers("a.jsonl", [r"\boxed{9^{9^{9^9}}}"], ["31"]))
    assert result["accuracy"] == 0
    assert "ran out of time on answers to these questions of a.jsonl" in result["notes"][0]

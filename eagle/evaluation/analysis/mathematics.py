r"""Compare a mathematical answer with its reference by value, through math-verify.

math-verify parses LaTeX into SymPy and compares the expressions. It reads a formula only between
delimiters: given a bare `3b-1`, it finds the number 3. So this module wraps each reference in
`\boxed{...}`. It does the same with a model's final answer, if it can single that out. Any other
answer goes to math-verify as prose.
"""

import re
import threading
from decimal import Decimal
from functools import lru_cache
from itertools import product
from typing import Any

from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in

# An unboxed final answer is searched for only in this many characters at the end of the text.
_SEARCHED_CHARACTERS = 4000
_TIME_LIMIT_SECONDS = 20  # Without a limit, evaluating an answer such as 9^{9^{9^9}} never ends.
_COMPARED_DECIMALS = 6  # math-verify rounds to this many decimals by default.

_DIGITS = r"(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(rf"[-+]?(?:\\?\$)?(?:{_DIGITS})(?:/\d+|[eE][-+]?\d+| ?\\?%)?\.?")
_SCIENTIFIC_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_SMALL_DECIMAL = re.compile(r"[-+]?0?\.(0+)[1-9]\d*")
# This matches 2,5, which may mean 2.5 or a list of two numbers. It does not match 2,500.
_DECIMAL_COMMA_OR_PAIR = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_PERCENTAGE = re.compile(rf"([-+]?(?:{_DIGITS})) ?\\?%")
_DATE_OR_VERSION = re.compile(r"\d{4}-\d\d-\d\d.*|\d+/\d+/\d+|\d+(?:\.\d+){2,}")
# Texts such as 1990-1995 and 3:30 are ranges, scores or times, and not differences or quotients.
_RANGE_OR_TIME = re.compile(r"\d+(?:-\d+)+|\d+(?::\d+)+(?: ?[ap]\.?m\.?)?", re.IGNORECASE)
# This matches the line on which GSM8K gives its final answer, such as "#### 72".
_MARKED_NUMBER = re.compile(r"^#### *([-+$]?\d[\d,]*(?:\.\d+)?) *$", re.MULTILINE)
# This matches a formula between any of LaTeX's delimiters for mathematics.
_DELIMITED = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_LATEX_COMMAND = re.compile(r"\\(?:text\w*|mbox|math\w+|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTION_NAME = re.compile(r"sqrt|(?:arc)?(?:sin|cos|tan)|log|exp")
# A text that holds a word is prose, and not a formula.
_WORD = re.compile(
    r"(?<![\da-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z^_])"  # Three or more letters, but not as in 2xyz.
    r"|[a-zA-Z]\d"  # A name such as H2O or B12 is a word.
    r"|[^\W\d_a-zA-Z\u0370-\u03ff]"  # A letter that is neither ASCII nor Greek is part of a word.
)
# A formula has a digit, a LaTeX command, an operator between two terms, or a pair such as (x, y).
_SIGN_OF_MATHEMATICS = re.compile(r"\d|\\[a-zA-Z]|\w\s*[-+*/=<>^]\s*[\w(]|\(\w,\s*\w\)")
_STATED_ANSWER = re.compile(r"answer(?: is:?|:)(.+)", re.IGNORECASE)

# math-verify knows each of these symbols only in its ASCII or LaTeX spelling.
_ASCII_SPELLINGS = str.maketrans(
    {chr(0xFF10 + digit): str(digit) for digit in range(10)}
    | {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
)
_LATEX_SPELLINGS = (
    (r"°", r"^\\circ"),
    (r"²", "^2"),
    (r"³", "^3"),
    (r"√\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    (r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"\*\*", "^"),
    (r"[€£¥₹]", ""),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),  # This rewrites a mixed number, such as 1 1/2.
    (r"(?<=\d) (?=\d{3}\b)", ""),  # This removes a space between groups of thousands.
)


def is_number(reference: str) -> bool:
    """Say whether a reference is one plain number, or a GSM8K solution that ends in one."""
    return bool(_NUMBER.fullmatch(after_hashes(reference) or reference.strip()))


def is_mathematics(reference: str) -> bool:
    """Say whether a reference is a formula, or a solution that marks its final answer."""
    return bool(boxes_in(reference)) or _is_formula(after_hashes(reference) or reference)


@lru_cache(2**12)
def has_the_value(answer: str, reference: str) -> bool | None:
    """Say whether the answer's final value equals the reference's value.

    The result is None if the reference has no mathematical value. `TimeoutError` is raised if
    math-verify runs out of time.
    """
    from math_verify import parse, verify

    # math-verify limits its time with a signal, which only the main thread can receive.
    is_main_thread = threading.current_thread() is threading.main_thread()
    time_limit: Any = _TIME_LIMIT_SECONDS if is_main_thread else None

    def values_in(text: str) -> list[Any]:
        return _unless_it_fails(parse, text, parsing_timeout=time_limit) or []

    expected_values = []
    for reading in _readings_of_reference(reference):
        expected_values += values_in(reading)
    if not expected_values:
        return None

    answer_values = values_in(_final_part_of_answer(answer))
    decimals = _COMPARED_DECIMALS + _leading_zeros(reference)
    for expected, actual in product(expected_values, answer_values):
        if _unless_it_fails(
            verify, expected, actual, float_rounding=decimals, timeout_seconds=time_limit
        ):
            return True
    return False


def _unless_it_fails(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call math-verify's `parse` or `verify`, and return None if SymPy fails."""
    from math_verify.errors import TimeoutException

    try:
        # Without raise_on_error, a timeout could not be told from a wrong answer.
        return function(*arguments, raise_on_error=True, **options)
    except TimeoutException:
        raise TimeoutError from None
    except Exception:  # SymPy raises errors of every kind on a malformed formula.
        return None


def _readings_of_reference(reference: str) -> list[str]:
    """Return each way in which a reference can be read, as a text that math-verify can parse."""
    if boxes_in(reference):
        return [_final_part_of_answer(reference)]
    final_answer = (after_hashes(reference) or reference).translate(_ASCII_SPELLINGS).strip()
    if _RANGE_OR_TIME.fullmatch(final_answer):
        # math-verify would compute 1990-1995 as a difference, and 3:30 as a quotient. Such a
        # reference has no value, so it needs a scorer that compares texts.
        return []
    if not _is_formula(final_answer):
        return [final_answer]

    readings = [_boxed(final_answer)]
    # The reference "2,5" either lists two solutions, or is the number 2.5.
    if _DECIMAL_COMMA_OR_PAIR.fullmatch(final_answer):
        readings.append(_boxed(final_answer.replace(",", ".")))
    # If the question asks "How many percent?", the answer 12.5 matches the reference "12.5%".
    percentage = _PERCENTAGE.fullmatch(final_answer)
    if percentage:
        readings.append(_boxed(percentage[1]))
    return readings


def _final_part_of_answer(answer: str) -> str:
    """Return the text in which math-verify should look for the answer's final value."""
    answer = answer.translate(_ASCII_SPELLINGS)
    ending = answer[-_SEARCHED_CHARACTERS:]
    boxes = boxes_in(answer)
    if len(set(boxes_in(ending))) > 1:
        # There are several different boxes. math-verify decides whether they list several
        # solutions, or whether only the last one counts.
        return ending
    if boxes:
        return _boxed(boxes[-1])

    # GSM8K gives its final answer on a line such as "#### 72". If there is one, the text around it
    # is dropped. Several "####" in one text are taken to be Markdown headings instead.
    marked_number = _MARKED_NUMBER.search(ending)
    if marked_number and ending.count("####") == 1:
        ending = marked_number[0]

    candidate = _stated_answer(ending)
    is_one_formula = "\n" not in candidate and _is_formula(candidate)
    # Texts such as "5 m, so 7" and "2,5" look like formulas but may be prose. They are left
    # unboxed, because math-verify's own search for a number reads them better.
    if is_one_formula and not _may_be_prose(candidate):
        return _boxed(candidate)
    return ending.replace("\\$", "$")


def _stated_answer(text: str) -> str:
    """Return what follows "####" on the last line, else what follows "answer is", else the text.

    Markdown's asterisks and a final full stop are removed.
    """
    stated = after_hashes(text)
    if stated is None:
        last_line = text.rstrip().rpartition("\n")[2]
        statement = _STATED_ANSWER.search(last_line)
        stated = statement[1] if statement else text
    return stated.strip().strip("*").removesuffix(".").strip("* ")


def _is_formula(text: str) -> bool:
    """Say whether a whole text is one formula, and not prose, a date, a range or a time."""
    text = text.translate(_ASCII_SPELLINGS).strip()
    if _DELIMITED.fullmatch(text.removesuffix(".")):
        return True
    if _DATE_OR_VERSION.fullmatch(text) or _RANGE_OR_TIME.fullmatch(text):
        return False
    text = _in_latex(text)
    without_commands = _FUNCTION_NAME.sub(" ", _LATEX_COMMAND.sub(" ", text))
    return bool(_SIGN_OF_MATHEMATICS.search(text)) and not _WORD.search(without_commands)


def _may_be_prose(formula: str) -> bool:
    """Say whether a line without long words may still be ordinary text, such as "It is 5".

    A number such as "2,5" counts too. It may have a decimal comma, but as a formula it is a list.
    """
    # The first alternative finds a word of two letters, as in "is 5" or "So: 5". The second finds a
    # leading label of one letter, as in "A: 5".
    has_short_words = re.search(r"(?<![\w\\])[a-zA-Z]{2}(?::| [\w$\\-])|^[a-zA-Z]:", formula)
    return bool(has_short_words or _DECIMAL_COMMA_OR_PAIR.fullmatch(formula))


def _boxed(formula: str) -> str:
    r"""Return a formula as `\boxed{...}`, without its delimiters and its final full stop."""
    if not formula.endswith("\\right."):  # That full stop is LaTeX's invisible bracket.
        formula = formula.removesuffix(".")
    delimited = _DELIMITED.fullmatch(formula)
    if delimited:
        formula = next(content for content in delimited.groups() if content)
    return f"\\boxed{{{_in_latex(formula)}}}"


def _in_latex(formula: str) -> str:
    """Rewrite a formula's plain-text notation, such as √2 or x**2, in LaTeX."""
    if _SCIENTIFIC_NUMBER.fullmatch(formula):  # In LaTeX, the e of 1e-05 would be Euler's number.
        return f"{Decimal(formula):f}"
    for pattern, spelling in _LATEX_SPELLINGS:
        formula = re.sub(pattern, spelling, formula)
    return formula


def _leading_zeros(reference: str) -> int:
    """Count the zeros that follow the decimal point of a reference between -1 and 1.

    The comparison keeps that many more decimals, because 0.0000002 would otherwise round to 0.
    """
    small_decimal = _SMALL_DECIMAL.fullmatch(_in_latex(reference.strip()))
    return len(small_decimal[1]) if small_decimal else 0

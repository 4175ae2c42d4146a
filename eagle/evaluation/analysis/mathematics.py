r"""Compare a mathematical answer with its reference by value, through math-verify.

math-verify parses LaTeX into SymPy and compares the expressions. It reads a formula only between
delimiters: given a bare `3b-1`, it finds the number 3. So this module puts each reference, and each
final answer that it can single out, into a box. Any other answer goes to math-verify as prose.
"""

import re
import threading
from decimal import Decimal
from functools import lru_cache
from itertools import product
from typing import Any

from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in

_SEARCHED_CHARACTERS = 4000  # An unmarked answer is looked for in this much of the text's end.
_TIME_LIMIT_SECONDS = 20  # An answer such as 9^{9^{9^9}} would never be evaluated.
_COMPARED_DECIMALS = 6  # This is math-verify's default.

_DIGITS = r"(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(rf"[-+]?(?:\\?\$)?(?:{_DIGITS})(?:/\d+|[eE][-+]?\d+| ?\\?%)?\.?")
_SCIENTIFIC_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_SMALL_DECIMAL = re.compile(r"[-+]?0?\.(0+)[1-9]\d*")
_NUMBER_WITH_A_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_PERCENTAGE = re.compile(rf"([-+]?(?:{_DIGITS})) ?\\?%")
_DATE_OR_VERSION = re.compile(r"\d{4}-\d\d-\d\d.*|\d+/\d+/\d+|\d+(?:\.\d+){2,}")
# These are ranges, scores, telephone numbers and times, and not differences or quotients.
_RANGE_OR_TIME = re.compile(r"\d+(?:-\d+)+|\d+(?::\d+)+(?: ?[ap]\.?m\.?)?", re.IGNORECASE)
_MARKED_NUMBER = re.compile(r"^#### *([-+$]?\d[\d,]*(?:\.\d+)?) *$", re.MULTILINE)
_DELIMITED = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_LATEX_COMMAND = re.compile(r"\\(?:text\w*|mbox|math\w+|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTION_NAME = re.compile(r"sqrt|(?:arc)?(?:sin|cos|tan)|log|exp")
_WORD = re.compile(
    r"(?<![\da-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z^_])"  # Three letters, but not those of 2xyz or xyz^2.
    r"|[a-zA-Z]\d"  # A name, such as H2O or B12.
    r"|[^\W\d_a-zA-Z\u0370-\u03ff]"  # A letter that is neither ASCII nor Greek.
)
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
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),  # A mixed number, such as 1 1/2.
    (r"(?<=\d) (?=\d{3}\b)", ""),  # A space between thousands.
)


def is_number(reference: str) -> bool:
    """Say whether a reference is one plain number, or a GSM8K solution that ends in one."""
    return bool(_NUMBER.fullmatch(after_hashes(reference) or reference.strip()))


def is_mathematics(reference: str) -> bool:
    """Say whether a reference is a formula, or a solution that marks its final answer."""
    return bool(boxes_in(reference)) or _is_formula(after_hashes(reference) or reference)


@lru_cache(2**12)
def has_the_value(answer: str, reference: str) -> bool | None:
    """Say whether the answer's final value is the reference's. None means that it has no value.

    This raises `TimeoutError` if math-verify runs out of time.
    """
    from math_verify import parse, verify

    # math-verify limits its time with a signal, which only the main thread can receive.
    is_main_thread = threading.current_thread() is threading.main_thread()
    seconds: Any = _TIME_LIMIT_SECONDS if is_main_thread else None

    def values_in(text: str) -> list[Any]:
        return _unless_it_fails(parse, text, parsing_timeout=seconds) or []

    readings = _readings_of_reference(reference)
    expected_values = [value for text in readings for value in values_in(text)]
    if not expected_values:
        return None
    given_values = values_in(_final_part_of_answer(answer))
    decimals = _COMPARED_DECIMALS + _leading_zeros(reference)
    return any(
        _unless_it_fails(verify, expected, given, float_rounding=decimals, timeout_seconds=seconds)
        for expected, given in product(expected_values, given_values)
    )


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
    """Return a text for math-verify for each value that the reference may stand for."""
    if boxes_in(reference):
        return [_final_part_of_answer(reference)]
    final_answer = (after_hashes(reference) or reference).translate(_ASCII_SPELLINGS).strip()
    if _RANGE_OR_TIME.fullmatch(final_answer):
        return []
    if not _is_formula(final_answer):
        return [final_answer]
    readings = [_boxed(final_answer)]
    if _NUMBER_WITH_A_COMMA.fullmatch(final_answer):  # 2,5 lists two solutions, or it is 2.5.
        readings.append(_boxed(final_answer.replace(",", ".")))
    if percentage := _PERCENTAGE.fullmatch(final_answer):  # "How many percent?" "12.5."
        readings.append(_boxed(percentage[1]))
    return readings


def _final_part_of_answer(answer: str) -> str:
    """Return the text in which math-verify should look for the answer's final value."""
    answer = answer.translate(_ASCII_SPELLINGS)
    ending = answer[-_SEARCHED_CHARACTERS:]
    boxes = boxes_in(answer)
    if len(set(boxes_in(ending))) > 1:
        return ending  # math-verify knows whether these list several solutions, or the last counts.
    if boxes:
        return _boxed(boxes[-1])
    # Other lines may follow GSM8K's mark. If there are several such marks, they are headings.
    if ending.count("####") == 1 and (marked_number := _MARKED_NUMBER.search(ending)):
        ending = marked_number[0]

    last_line = ending.rstrip().rpartition("\n")[2]
    statement = _STATED_ANSWER.search(last_line)
    candidate = after_hashes(ending) or (statement[1] if statement else ending)
    candidate = candidate.strip().strip("*").removesuffix(".").strip("* ")
    is_one_formula = "\n" not in candidate and _is_formula(candidate)
    # In prose, "5 m, so 7" and "2,5" are read better by math-verify's own search for a number.
    if is_one_formula and not _may_be_prose(candidate):
        return _boxed(candidate)
    return ending.replace("\\$", "$")


def _is_formula(text: str) -> bool:
    text = text.translate(_ASCII_SPELLINGS).strip()
    if _DELIMITED.fullmatch(text.removesuffix(".")):
        return True
    if _DATE_OR_VERSION.fullmatch(text) or _RANGE_OR_TIME.fullmatch(text):
        return False
    text = _in_latex(text)
    symbols = _FUNCTION_NAME.sub(" ", _LATEX_COMMAND.sub(" ", text))
    return bool(_SIGN_OF_MATHEMATICS.search(text)) and not _WORD.search(symbols)


def _may_be_prose(formula: str) -> bool:
    """Say whether a line without long words may still be a sentence, such as "It is 5"."""
    has_short_words = re.search(r"(?<![\w\\])[a-zA-Z]{2}(?::| [\w$\\-])|^[a-zA-Z]:", formula)
    return bool(has_short_words or _NUMBER_WITH_A_COMMA.fullmatch(formula))


def _boxed(formula: str) -> str:
    formula = formula.removesuffix(".") if not formula.endswith("\\right.") else formula
    if delimited := _DELIMITED.fullmatch(formula):
        formula = next(filter(None, delimited.groups()))
    return f"\\boxed{{{_in_latex(formula)}}}"


def _in_latex(formula: str) -> str:
    if _SCIENTIFIC_NUMBER.fullmatch(formula):  # In LaTeX, the e of 1e-05 would be Euler's number.
        return f"{Decimal(formula):f}"
    for pattern, spelling in _LATEX_SPELLINGS:
        formula = re.sub(pattern, spelling, formula)
    return formula


def _leading_zeros(reference: str) -> int:
    """Count the zeros after the point. Rounded to six decimals, 0.0000002 would equal 0."""
    small_decimal = _SMALL_DECIMAL.fullmatch(_in_latex(reference.strip()))
    return len(small_decimal[1]) if small_decimal else 0

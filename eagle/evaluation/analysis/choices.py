"""Find the option that an answer to a multiple-choice question picks.

These signs are tried in order, and the first one found decides: a LaTeX box, a statement such as
"Answer: C", a letter that labels a line, and a letter that stands alone. An answer that picks
several options counts as picking none.

The math-verify library can extract letters too, but it mistakes the "A" of "A train leaves" for a
choice.
"""

import re

from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in, without_text_commands

# Markdown and LaTeX put these marks around a letter, as in **C** or \(C\).
_DECORATION = re.compile(r"[*_`$]|\\[()\[\] ]")
# This matches a text that is nothing but a letter, such as "C", "(c)" or "C.".
_ONLY_A_LETTER = re.compile(r"[(\[]?([a-zA-Z])[)\]]?[.:]?")
# This matches a letter that is followed by its option's text, such as "C) Oslo".
_LABELLED_OPTION = re.compile(r"\(?([A-Z])\) .+")

# This lookahead rejects "A" and "I" as English words, as in "A train" or "I'm". Before a word such
# as "is" or "because", they still count as options.
_NOT_A_WORD = r"(?!(?:A|I) (?!(?:is|because|since|as|and|or)\b)[a-z]|I['\u2019])"
# A capital letter stands alone unless it is part of something like "B12", "°C", "C++" or "A = 3".
_LETTER = rf"(?<![a-zA-Z\d°.'\u2019-]){_NOT_A_WORD}[A-Z](?![a-zA-Z\d+#-]|\.[a-zA-Z]| ?=)"
# A letter in lower case names an option only in parentheses or at the end of a line.
_OPTION = rf"[(\[]?(?:{_LETTER}|(?<=\()[a-z](?=\))|[a-z](?=[.)]?[ \t]*(?:\n|$)))[)\]]?"
# A list such as "A, B or C" ends before an option that begins a new clause, as in "A, and B is".
_OPTIONS = rf"{_OPTION}(?:(?:, ?|/|,? (?:and|or) ){_OPTION}(?! (?:is|are|was|would|does)\b))*"
# A statement has the form "The answer is C" or the form "C is correct".
_STATEMENT = re.compile(
    r"(?i:answer|(?:correct|right|best) (?:option|choice)|答案)"
    r"(?i:(?: is| (?:will|would|must) be|是|为)?[-\"',=:\uff1a\s]*(?:option |choice )?)"
    rf"(?<![a-zA-Z])(?P<options>{_OPTIONS})"
    rf"|(?P<letter>{_LETTER})\)? is (?:the )?(?:correct|right)\b"
)
# A denial, such as "not B" or "can't be A or B", rules options out and picks none.
_DENIAL = re.compile(rf"(?:\bnot|n['\u2019]t)(?: be)? (?:option |choice )?{_OPTIONS}")
# This matches a letter that labels a line, such as "C." or "(C)" at the line's start.
_LINE_LABEL = re.compile(r"^[ \t]*\(?([A-Z])(?:\)|[.:](?!\S)|$)", re.MULTILINE)


def option_of_reference(reference: str) -> str | None:
    """Return the capital letter of a reference such as "C", "(c)" or "C) Oslo", or else None."""
    text = _undecorated(reference)
    option = _ONLY_A_LETTER.fullmatch(text) or _LABELLED_OPTION.fullmatch(text)
    return option[1].upper() if option else None


def is_option(reference: str) -> bool:
    """Say whether a reference names an option, and not a variable or a constant such as x or e."""
    option = option_of_reference(reference)
    if option is None:
        return False
    is_bare_lower_case = _undecorated(reference) == option.lower()
    # A bare letter in lower case may be a variable, so only a to d count. Otherwise A to J count.
    last_option = "D" if is_bare_lower_case else "J"
    return option <= last_option


def picked_option(answer: str) -> str | None:
    """Return the capital letter of the one option that the answer picks, or else None."""
    boxes = boxes_in(answer)
    text = _undecorated(boxes[-1] if boxes else answer)
    # The text may be just a letter, such as "C", or may end in a line such as "#### C".
    only_letter = _ONLY_A_LETTER.fullmatch(after_hashes(text) or text)
    if only_letter:
        return only_letter[1].upper()

    statements = list(_STATEMENT.finditer(text))
    line_labels = _LINE_LABEL.findall(text)
    if statements:
        # A statement has the form "The answer is <options>" or "<letter> is correct".
        stated = statements[-1]["options"] or statements[-1]["letter"]
        letters = re.findall(r"\b[a-zA-Z]\b", stated)
    elif line_labels:
        letters = line_labels
    else:
        letters = re.findall(_LETTER, _DENIAL.sub("", text))

    options = {letter.upper() for letter in letters}
    return options.pop() if len(options) == 1 else None


def _undecorated(text: str) -> str:
    """Remove the marks of Markdown and LaTeX that models put around a letter."""
    return _DECORATION.sub("", without_text_commands(text)).strip()

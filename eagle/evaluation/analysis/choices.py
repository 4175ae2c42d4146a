"""Find the option that an answer to a multiple-choice question picks.

The clearest sign decides: a box, then a statement such as "Answer: C", then a letter that labels a
line, and last a letter that stands alone. An answer that picks several options picks none.

math-verify can extract letters too, but it takes the "A" of "A train leaves" for a choice.
"""

import re

from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in, without_text_commands

_DECORATION = re.compile(r"[*_`$]|\\[()\[\] ]")
_ONLY_A_LETTER = re.compile(r"[(\[]?([a-zA-Z])[)\]]?[.:]?")
_LABELLED_OPTION = re.compile(r"\(?([A-Z])\) .+")

# "A" and "I" are also words, and then a word in lower case usually follows them.
_NOT_A_WORD = r"(?!(?:A|I) (?!(?:is|because|since|as|and|or)\b)[a-z]|I['\u2019])"
_LETTER = rf"(?<![a-zA-Z\d°.'\u2019-]){_NOT_A_WORD}[A-Z](?![a-zA-Z\d+#-]|\.[a-zA-Z]| ?=)"
_OPTION = rf"[(\[]?(?:{_LETTER}|(?<=\()[a-z](?=\))|[a-z](?=[.)]?[ \t]*(?:\n|$)))[)\]]?"
_OPTIONS = rf"{_OPTION}(?:(?:, ?|/|,? (?:and|or) ){_OPTION}(?! (?:is|are|was|would|does)\b))*"
_STATEMENT = re.compile(
    r"(?i:answer|(?:correct|right|best) (?:option|choice)|答案)"
    r"(?i:(?: is| (?:will|would|must) be|是|为)?[-\"',=:\uff1a\s]*(?:option |choice )?)"
    rf"(?<![a-zA-Z])(?P<options>{_OPTIONS})"
    rf"|(?P<subject>{_LETTER})\)? is (?:the )?(?:correct|right)\b"
)
_DENIAL = re.compile(rf"(?:\bnot|n['\u2019]t)(?: be)? (?:option |choice )?{_OPTIONS}")
_LINE_LABEL = re.compile(r"^[ \t]*\(?([A-Z])(?:\)|[.:](?!\S)|$)", re.MULTILINE)


def option_of_reference(reference: str) -> str | None:
    """Return the capital letter of a reference such as "C", "(c)" or "C) Oslo", or else None."""
    text = _plain(reference)
    option = _ONLY_A_LETTER.fullmatch(text) or _LABELLED_OPTION.fullmatch(text)
    return option[1].upper() if option else None


def is_option(reference: str) -> bool:
    """Say whether a reference names an option, and not a variable or a constant such as x or e."""
    option = option_of_reference(reference)
    if option is None:
        return False
    last_option = "D" if _plain(reference) == option.lower() else "J"
    return option <= last_option


def picked_option(answer: str) -> str | None:
    """Return the capital letter of the one option that the answer picks, or else None."""
    boxes = boxes_in(answer)
    text = _plain(boxes[-1] if boxes else answer)
    if option := _ONLY_A_LETTER.fullmatch(after_hashes(text) or text):
        return option[1].upper()

    if statements := list(_STATEMENT.finditer(text)):
        stated = statements[-1]["options"] or statements[-1]["subject"]
        letters = re.findall(r"\b[a-zA-Z]\b", stated)
    else:
        letters = _LINE_LABEL.findall(text) or re.findall(_LETTER, _DENIAL.sub("", text))
    options = {letter.upper() for letter in letters}
    return options.pop() if len(options) == 1 else None


def _plain(text: str) -> str:
    """Remove the marks of Markdown and LaTeX that models put around a letter."""
    return _DECORATION.sub("", without_text_commands(text)).strip()

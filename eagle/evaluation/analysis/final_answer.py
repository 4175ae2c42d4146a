r"""Find the final answer that a worked solution marks.

The MATH data set puts the final answer in `\boxed{...}`, and GSM8K writes it after `####` on the
last line. Models have learnt both conventions. A question's reference answer may also be a whole
solution that uses one of them.
"""

import re

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")


def boxes_in(text: str) -> list[str]:
    r"""Return the contents of each `\boxed{...}`, in order, except empty or unclosed ones."""
    contents = []
    position = 0
    while opening := _BOX_OPENING.search(text, position):
        position = _closing_brace(text, opening.end())
        content = text[opening.end() : position].strip()
        is_closed = position < len(text)
        if content and is_closed:
            contents.append(content)
    return contents


def after_hashes(text: str) -> str | None:
    """Return what follows `####` on the text's last line, or None if that line has no such mark."""
    last_line = text.rstrip().rpartition("\n")[2]
    _, mark, final_answer = last_line.rpartition("####")
    final_answer = final_answer.strip()
    return final_answer if mark and final_answer else None


def without_text_commands(latex: str) -> str:
    r"""Replace `\text{Oslo}` and its relatives with `Oslo`."""
    return _TEXT_COMMAND.sub(r"\1", latex)


def _closing_brace(text: str, start: int) -> int:
    """Return the index of the `}` that matches the `{` just before `start`, or else len(text)."""
    depth = 1
    for mark in _BRACE_OR_ESCAPE.finditer(text, start):
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
        if depth == 0:
            return mark.start()
    return len(text)

"""Measure memory use, and print text without its control characters."""

import re
import sys

# This pattern matches every control character except the tab and the newline.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that a terminal does not act on them."""
    with_plain_newlines = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(_escape_sequence, with_plain_newlines)


def _escape_sequence(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def peak_memory_gb() -> float | None:
    """Return the process's peak resident memory in GB, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # Linux reports KiB, and macOS bytes.
    return peak * bytes_per_unit / 1e9

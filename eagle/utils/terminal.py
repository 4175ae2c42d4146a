"""Show progress and memory use, and print text without its control characters."""

import os
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

# This pattern matches every control character except the tab and the newline.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TERMINAL_REFRESH_SECONDS = 0.1
# Each refresh of a bar stays in a log file, so refreshes are rare there.
_LOG_FILE_REFRESH_SECONDS = 15.0


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that a terminal does not act on them."""
    with_plain_newlines = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(_escape_sequence, with_plain_newlines)


def _escape_sequence(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def progress_bar(description: str, total: int | None, unit: str, *, done: int = 0) -> "tqdm[Any]":
    """Return a progress bar that starts at `done`. In a distributed run, only rank 0 shows it."""
    from tqdm.auto import tqdm  # tqdm is slow to import, and `eagle stats` does not need it.

    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=done,
        mininterval=_TERMINAL_REFRESH_SECONDS if is_terminal else _LOG_FILE_REFRESH_SECONDS,
        miniters=0,  # With miniters=0, a call of update(0) refreshes the clock during a long item.
        smoothing=0,
        disable=os.environ.get("RANK", "0") != "0",
    )


def peak_memory_gb() -> float | None:
    """Return the process's peak resident memory in GB, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # Linux reports KiB, and macOS bytes.
    return peak * bytes_per_unit / 1e9

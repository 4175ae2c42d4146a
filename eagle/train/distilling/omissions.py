"""Count and name the turns that `eagle distill` was asked for and could not answer.

The first few are logged as they happen. All of them are listed in a text file beside the output.
"""

import logging
from pathlib import Path
from typing import NamedTuple

from eagle.train.data.skipped import Skipped
from eagle.utils.files import atomic
from eagle.utils.terminal import printable

_SHOWN = 10
_log = logging.getLogger(__name__)


class Counts(NamedTuple):
    written: int  # All the conversations that the file now holds.
    skipped: int  # The rows of the prompts that gave no conversation.
    unfinished: int  # The written conversations that lack their later turns.
    unanswered_turns: int  # The turns that those lack.


class Omissions:
    def __init__(self, *, is_quiet: bool) -> None:
        """Every rank reads all of the prompts, so all ranks but one must be quiet."""
        self._shown = 0 if is_quiet else _SHOWN
        self.skipped = Skipped(self._shown)
        self._unfinished: list[str] = []
        self._unanswered_turns = 0

    def note_turns(self, where: str, *, answered: int, asked: int, cause: str | None) -> None:
        """Take note of a written conversation, if it has fewer answers than its prompt asks for."""
        if answered >= asked:
            return
        row = printable(f"{where}: only {answered} of its {asked} turns were answered: {cause}")
        self._unfinished.append(row)
        self._unanswered_turns += asked - answered
        if len(self._unfinished) <= self._shown:
            _log.warning("%s", row)

    def counts(self, written: int) -> Counts:
        return Counts(
            written=written,
            skipped=len(self.skipped.rows),
            unfinished=len(self._unfinished),
            unanswered_turns=self._unanswered_turns,
        )

    def save_beside(self, output: Path) -> None:
        """Write the whole list, in place of that of an earlier run."""
        path = output.with_name(f"{output.name}.skipped.txt")
        rows = [*self.skipped.rows, *self._unfinished]
        if not rows:
            path.unlink(missing_ok=True)
            return
        with atomic(path) as scratch:
            listing = "".join(f"{row}\n" for row in rows)
            scratch.write_text(listing, encoding="utf-8", errors="backslashreplace")
        _log.warning("%s names every prompt that was not answered in full", path)

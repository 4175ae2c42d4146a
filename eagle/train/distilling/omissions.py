"""Count and name the turns that `eagle distill` was asked for and could not answer.

The first few are logged as they happen. All of them are listed in a text file beside the output.
"""

import logging
from pathlib import Path
from typing import NamedTuple

from eagle.train.data.skipped import MAX_LOGGED_ROWS, Skipped
from eagle.utils.files import atomic
from eagle.utils.terminal import printable

_log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """The summary of an output file after a run."""

    written: int
    """All the conversations that the file holds."""
    skipped: int
    """The rows of --prompts for which no conversation was written."""
    unfinished: int
    """The written conversations that lack their later turns."""
    unanswered_turns: int
    """The turns that the unfinished conversations lack."""


class Omissions:
    """Collects the skipped prompts and the unfinished conversations of one run.

    Every rank reads all of the prompts, so each would log the same omissions. To prevent that, all
    ranks but one set `is_quiet`.
    """

    def __init__(self, *, is_quiet: bool) -> None:
        self._max_logged = 0 if is_quiet else MAX_LOGGED_ROWS
        self.skipped = Skipped(self._max_logged)
        self._unfinished_rows: list[str] = []
        self._unanswered_turns = 0

    def note_turns(
        self, location: str, *, num_answers: int, num_turns: int, cause: str | None
    ) -> None:
        """Record a written conversation as unfinished, if it has fewer answers than turns."""
        if num_answers >= num_turns:
            return
        row = printable(
            f"{location}: only {num_answers} of its {num_turns} turns were answered: {cause}"
        )
        self._unfinished_rows.append(row)
        self._unanswered_turns += num_turns - num_answers
        if len(self._unfinished_rows) <= self._max_logged:
            _log.warning("%s", row)

    def counts(self, num_written: int) -> Counts:
        return Counts(
            written=num_written,
            skipped=len(self.skipped.rows),
            unfinished=len(self._unfinished_rows),
            unanswered_turns=self._unanswered_turns,
        )

    def save_beside(self, output: Path) -> None:
        """Write every omission to OUTPUT.skipped.txt, which replaces the list of an earlier run."""
        path = output.with_name(f"{output.name}.skipped.txt")
        rows = [*self.skipped.rows, *self._unfinished_rows]
        if not rows:
            path.unlink(missing_ok=True)
            return
        listing = "".join(f"{row}\n" for row in rows)
        with atomic(path) as scratch:
            scratch.write_text(listing, encoding="utf-8", errors="backslashreplace")
        _log.warning("%s names every prompt that was not answered in full", path)

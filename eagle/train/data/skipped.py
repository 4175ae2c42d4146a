"""Keep a list of the rows of the data that could not be used."""

import logging

from eagle.train.data.corpus import AnswerBeyondMaxLength
from eagle.utils.terminal import printable

MAX_LOGGED_ROWS = 10

_log = logging.getLogger(__name__)


class Skipped:
    """The skipped rows, of which the first `max_logged` are also logged as warnings."""

    def __init__(self, max_logged: int = MAX_LOGGED_ROWS) -> None:
        self.rows: list[str] = []
        """One line of text for each row, with its location and the cause."""
        self.cut_tokens = 0
        """The number of answer tokens in the rows that were skipped because of --max-length."""
        self._max_logged = max_logged

    def add(self, location: str, cause: object) -> None:
        """Record a row. `cause` is an error or a text.

        If the row's first answer starts past --max-length, add its answer tokens to `cut_tokens`.
        """
        row = printable(f"{location}: {cause}")
        self.rows.append(row)
        if isinstance(cause, AnswerBeyondMaxLength):
            self.cut_tokens += cause.cut_tokens
        if len(self.rows) <= self._max_logged:
            _log.warning("skipping %s", row)

"""The rows of the training data that could not be used, each with its place and cause."""

import logging

from eagle.train.data.corpus import LateAnswer
from eagle.utils.terminal import printable

_SHOWN = 10


class Skipped:
    def __init__(self, shown: int = _SHOWN) -> None:
        self.rows: list[str] = []
        self.cut = 0  # The answers' tokens in the rows that --max-length ruled out.
        self._shown = shown  # This many rows are also logged.

    def add(self, where: str, cause: object) -> None:
        self.rows.append(printable(f"{where}: {cause}"))
        self.cut += cause.cut if isinstance(cause, LateAnswer) else 0
        if len(self.rows) <= self._shown:
            logging.getLogger(__name__).warning("skipping %s", self.rows[-1])

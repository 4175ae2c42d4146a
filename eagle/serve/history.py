"""Track a server's tau (the mean tokens per round) over time, for the plot on its web page.

Each point of the plot pools the same number of consecutive answers. When there are too many points,
they are merged in pairs, so the history stays small however long the server runs.

With --adapt, the head is trained while it serves. Each newly trained head that takes over has a new
*version* number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eagle.core.records import Round

_MAX_POINTS = 60
_FIRST_ANSWERS_PER_POINT = 4


class _Point(NamedTuple):
    """The totals of some consecutive answers."""

    answers: int = 0
    tokens: int = 0
    rounds: int = 0
    head_changed: bool = False  # Another version of the head took over during these answers.
    version: int | None = None  # This is the head's version at the end of these answers.

    def followed_by(self, later: "_Point") -> "_Point":
        """Merge this point with the next point, `later`."""
        return _Point(
            answers=self.answers + later.answers,
            tokens=self.tokens + later.tokens,
            rounds=self.rounds + later.rounds,
            head_changed=self.head_changed or later.head_changed,
            version=later.version,
        )


class History:
    """The points of the plot. The decoding thread adds answers, and any thread may read."""

    def __init__(self) -> None:
        self._answers_per_point = _FIRST_ANSWERS_PER_POINT
        # This list is replaced and never changed in place, so reading it needs no lock.
        self._points: list[_Point] = []
        # This point collects answers until it has `_answers_per_point` of them.
        self._unfinished = _Point()
        self._version: int | None = None

    def add(self, rounds: Sequence[Round]) -> None:
        """Count one answer, which must have at least one round."""
        versions = {record.version for record in rounds}
        versions.add(self._version)  # The head may also have changed since the previous answer.
        versions.discard(None)
        self._version = rounds[-1].version
        answer = _Point(
            answers=1,
            tokens=sum(record.accept_length for record in rounds),
            rounds=len(rounds),
            head_changed=len(versions) > 1,
            version=self._version,
        )
        self._unfinished = self._unfinished.followed_by(answer)
        if self._unfinished.answers < self._answers_per_point:
            return

        points = [*self._points, self._unfinished]
        self._unfinished = _Point()
        if len(points) == _MAX_POINTS:
            pairs = zip(points[::2], points[1::2], strict=True)
            points = [earlier.followed_by(later) for earlier, later in pairs]
            self._answers_per_point *= 2
        self._points = points

    def points(self) -> list[dict[str, Any]]:
        """Return the finished points, as the page reads them."""
        return [
            {
                "answers": point.answers,
                "tau": round(point.tokens / point.rounds, 3),
                "head_changed": point.head_changed,
                "version": point.version,
            }
            for point in self._points
        ]

"""A server's tau since it started, in a bounded number of points."""

_POINTS, _FIRST_SPAN = 60, 4


class History:
    """Each point covers the same number of answers. That doubles when there are too many points."""

    def __init__(self) -> None:
        self._span, self._open = _FIRST_SPAN, [0, 0, 0]  # Answers, tokens and rounds.
        self._points: list[tuple[int, int]] = []  # Any thread may read this.

    def add(self, tokens: int, rounds: int) -> None:
        self._open = [old + new for old, new in zip(self._open, (1, tokens, rounds), strict=True)]
        if self._open[0] == self._span:
            points, self._open = [*self._points, (self._open[1], self._open[2])], [0, 0, 0]
            if len(points) == _POINTS:
                pairs = zip(points[::2], points[1::2], strict=True)
                points, self._span = [(a + c, b + d) for (a, b), (c, d) in pairs], 2 * self._span
            self._points = points

    def taus(self) -> list[float]:
        return [round(tokens / rounds, 3) for tokens, rounds in self._points if rounds]

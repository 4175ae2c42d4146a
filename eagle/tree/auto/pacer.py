"""Stop drafting altogether while it does not pay, so that a round costs what a plain step does.

Even a round that verifies nothing spends time on asking and deciding. The pacer adds up what each
round is expected to gain over a plain step. When that margin runs out, drafting rests for so long
that the attempt's whole loss is a small share of the time.
"""

_SHARE = 0.01  # The share of the time that failed attempts may take.
_FIRST_CREDIT, _CREDIT, _MOST = 3.0, 0.5, 10.0  # Margins, in plain steps.
_LONGEST_REST = 2000  # In rounds.


class Pacer:
    def __init__(self) -> None:
        self._margin, self._loss, self._rest = _FIRST_CREDIT, 0.0, 0

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def rested(self) -> None:
        self._rest -= 1

    def drafted(self, gain: float, reading: float) -> None:
        """Count a round's expected tokens less its steps, and the steps for reading missed tokens.

        That reading is done once, so it lengthens the next rest but is no reason to stop.
        """
        self._margin = min(self._margin + gain, _MOST)
        self._loss = max(self._loss + reading - gain, -_MOST)
        if self._margin < 0:
            self._rest = round(min(max(self._loss, _CREDIT) / _SHARE, _LONGEST_REST))
            self._margin, self._loss = _CREDIT, 0.0

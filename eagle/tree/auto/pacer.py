"""Stop all drafting for a while when it is slower than plain decoding.

Even a round that verifies no draft spends time on asking the drafters and on deciding. A plain step
gives one token for one step, so a round's gain over plain decoding is

    gain = expected tokens - time taken, in plain steps

The pacer adds the gains to a balance. When the balance falls below zero, drafting stops for a
*rest*, and is then *attempted* again. The rest is long enough that the time lost in the failed
attempt is only 0.5% of it. The gain counts expected tokens rather than emitted tokens, so that a
few unlucky rounds do not start a rest.

One stall of the machine can also make an attempt fail, and would then start a very long rest. So
the length of a rest has a limit, which starts low and grows with each failure in a row.
"""

_LOSS_SHARE = 0.005  # The time lost in a failed attempt is this share of the rest that follows it.
_FIRST_REST_LIMIT = 64  # The first rest after a successful attempt has at most this many rounds.
_REST_LIMIT_GROWTH = 4
_MAX_REST_ROUNDS = 2000

# The next three constants are in plain decoding steps.
_FIRST_CREDIT = 3.0  # The first attempt starts with this balance.
_RETRY_CREDIT = 0.5  # An attempt after a rest starts with this balance.
_MAX_BALANCE = 10.0  # The cap keeps a long run of gains from hiding later losses.


class Pacer:
    """Tracks the time that drafting has saved or lost, and decides when drafting rests."""

    def __init__(self) -> None:
        self._balance = _FIRST_CREDIT
        self._loss = 0.0  # The current attempt's net loss will set the length of the next rest.
        self._rest_rounds_left = 0
        self._rest_limit = _FIRST_REST_LIMIT

    @property
    def is_resting(self) -> bool:
        return self._rest_rounds_left > 0

    def record_rest(self) -> None:
        """Count a round of plain decoding towards the current rest."""
        self._rest_rounds_left -= 1

    def record_round(self, *, gain: float, catch_up_steps: float) -> None:
        """Add a round's gain over plain decoding, and start a rest if the balance has run out.

        `catch_up_steps` is the time that the drafters took beyond their usual time, mostly to read
        tokens that they had missed. That cost arises only once after each rest, so it is not taken
        from the balance. It only lengthens the next rest.
        """
        self._balance = min(self._balance + gain, _MAX_BALANCE)
        # `_loss` is the net time lost in this attempt, and sets the length of the next rest. It is
        # negative while drafting gains time. That credit is capped, as the balance is.
        self._loss = max(self._loss + catch_up_steps - gain, -_MAX_BALANCE)
        if self._balance == _MAX_BALANCE:
            self._rest_limit = _FIRST_REST_LIMIT
        elif self._balance < 0:
            self._start_rest()

    def _start_rest(self) -> None:
        # The next attempt may lose its whole `_RETRY_CREDIT`, so at least that loss is assumed.
        rounds = max(self._loss, _RETRY_CREDIT) / _LOSS_SHARE
        self._rest_rounds_left = round(min(rounds, self._rest_limit))
        self._rest_limit = min(_REST_LIMIT_GROWTH * self._rest_limit, _MAX_REST_ROUNDS)
        self._balance = _RETRY_CREDIT
        self._loss = 0.0

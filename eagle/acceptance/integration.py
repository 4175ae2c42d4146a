"""Find the exact distribution of a rule's verdict on one tree, without reading the rule's code.

A rule takes two kinds of random input. It compares a few uniform numbers with thresholds, and it
draws its last token as argmax(log p + Gumbel noise). This file feeds the rule chosen values in
place of both, and searches for the values at which its verdict changes.

1. The uniform numbers are a point in the unit cube. Thresholds cut that cube into boxes, inside
   which the verdict is constant, and a line search finds the boxes' walls. A box's volume is the
   probability of its verdict.
2. Inside a box and without noise, the rule emits the likeliest token b. Another token t wins once
   its noise exceeds log p(b) - log p(t). A line search finds that gap for each t, and a softmax of
   the negated gaps gives p.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

_MAX_UNIFORMS = 6  # A rule may draw this many uniform numbers in a round.
_LARGEST_UNIFORM = 1 - 2**-24  # This is the largest float32 below 1.
_MAX_BOXES = 64  # The search gives up after it has looked at this many boxes.
# The search adds at most this much noise to a token. A token that needs more has p close to 0.
_MAX_LOGIT_GAP = 40.0
_PROBES = 32  # Each box's result is checked at this many random points.

# A line search cuts its interval into 16 parts and keeps one of them, five times over.
_SEARCH_PARTS = 16
_SEARCH_STEPS = 5


class NotEnumerable(Exception):
    """The rule uses its random numbers in a way that the search cannot follow."""


class BoxOutcome(NamedTuple):
    """What a rule does while its uniform numbers lie in one box."""

    probability: float  # This is the box's volume.
    last_node: int
    next_token_probs: Tensor  # [vocab]


class _Box(NamedTuple):
    """A range for each uniform number, given as two opposite corners [_MAX_UNIFORMS]."""

    low: Tensor
    high: Tensor


def outcomes_of(
    rule: AcceptRule, tree: Tree, logits: Tensor, sampler: Sampler
) -> Iterator[BoxOutcome]:
    """Yield all that `rule` can do on a tree of one row. The probabilities add up to 1."""
    return _BoxSearch(rule, tree, logits, sampler).outcomes()


class _ChosenNoise:
    """A stand-in for `Noise` that hands a rule chosen numbers instead of random ones.

    `uniforms` is [rows, _MAX_UNIFORMS], and `gumbel` [rows, vocab] serves every depth. `axes` maps
    each uniform number that the rule has ever asked for to its column of `uniforms`, and grows when
    the rule asks for a new one.
    """

    def __init__(
        self, uniforms: Tensor, gumbel: Tensor, axes: dict[tuple[str, int], int], stream: str = ""
    ) -> None:
        self.vocab = gumbel.shape[1]
        self._uniforms = uniforms
        self._gumbel = gumbel
        # This maps (stream name, index of a number in that stream) to an axis of the unit cube.
        self._axes = axes
        # Each `Noise.independent(purpose)` is a separate *stream* of random numbers. A stream's
        # name is made of the purposes that led to it, such as "/accept".
        self._stream = stream

    def __getattr__(self, name: str) -> None:
        """Give up on a rule that uses any other part of `Noise`."""
        raise NotEnumerable

    def after(self, depth: int) -> Tensor:
        return self._gumbel

    def after_each(self, depths: Tensor, deepest: int) -> Tensor:
        return self._gumbel[:, None]

    def independent(self, purpose: str) -> "_ChosenNoise":
        return _ChosenNoise(self._uniforms, self._gumbel, self._axes, f"{self._stream}/{purpose}")

    def uniform(self, count: int) -> Tensor:
        """Return the chosen values [rows, count] of this random stream's first `count` numbers.

        Each distinct number that the rule asks for gets its own axis of the unit cube, which is a
        column of `self._uniforms`.
        """
        columns = []
        for index in range(count):
            key = (self._stream, index)
            if key not in self._axes:
                self._axes[key] = len(self._axes)
            columns.append(self._axes[key])

        if len(self._axes) > _MAX_UNIFORMS:
            raise NotEnumerable
        return self._uniforms[:, columns]


class _BoxSearch:
    """The search through the unit cube, for one rule on one tree."""

    def __init__(self, rule: AcceptRule, tree: Tree, logits: Tensor, sampler: Sampler) -> None:
        self._rule = rule
        self._tree = tree
        self._logits = logits
        self._sampler = sampler
        self._vocab_size = logits.shape[2]
        # Each uniform number that the rule draws gets an axis of the unit cube. `_ChosenNoise`
        # fills in this map from (name of a random stream, index in that stream) to the axis.
        self._axes: dict[tuple[str, int], int] = {}
        self._generator = torch.Generator().manual_seed(0)

    def outcomes(self) -> Iterator[BoxOutcome]:
        """Split the cube until the verdict is constant on every box, and yield each result."""
        cube = _Box(torch.zeros(_MAX_UNIFORMS), torch.full((_MAX_UNIFORMS,), _LARGEST_UNIFORM))
        self._verdicts(cube.low[None])  # This first call shows which numbers the rule draws.

        pending = [cube]
        for _ in range(_MAX_BOXES):
            box = pending.pop()
            parts = self._split(box)
            if parts:
                pending += parts
            else:
                yield self._outcome(box)
            if not pending:
                return
        raise NotEnumerable

    def _verdicts(self, uniforms: Tensor, gumbel: Tensor | None = None) -> Tensor:
        """Run the rule once for each row of `uniforms`, in one batch. By default it gets no noise.

        Each verdict is returned as one number, last node * vocab size + next token, so that
        verdicts are easy to compare.
        """
        rows = len(uniforms)
        if gumbel is None:
            gumbel = torch.zeros(rows, self._vocab_size)
        noise = cast(Noise, _ChosenNoise(uniforms, gumbel, self._axes))

        repeated_fields = {
            name: value.repeat_interleave(rows, 0)
            for name, value in vars(self._tree).items()
            if isinstance(value, Tensor)
        }
        trees = replace(self._tree, **repeated_fields)  # type: ignore[arg-type]
        logits = self._logits.repeat_interleave(rows, 0)

        verdict = self._rule(trees, logits, self._sampler, noise)
        return verdict.last * self._vocab_size + verdict.next_token

    def _split(self, box: _Box) -> list[_Box]:
        """Cut `box` in two where its verdict changes. Return no parts if all its corners agree."""
        # A point has `_MAX_UNIFORMS` coordinates, but the rule reads only the first `num_axes`.
        num_axes = len(self._axes)
        num_corners = 2**num_axes
        # Corner number c takes `box.high` on axis i if bit i of c is set, and otherwise `box.low`.
        bits = (torch.arange(num_corners)[:, None] >> torch.arange(_MAX_UNIFORMS)) & 1
        corners = torch.where(bits > 0, box.high, box.low)
        verdicts = self._verdicts(corners).tolist()

        for corner, axis in product(range(num_corners), range(num_axes)):
            neighbour = corner | (1 << axis)
            if verdicts[corner] != verdicts[neighbour]:
                return self._split_along(box, corners[corner], axis)
        return []

    def _split_along(self, box: _Box, corner: Tensor, axis: int) -> list[_Box]:
        """Cut `box` where the verdict first changes on the edge from `corner` along `axis`."""
        is_axis = torch.arange(_MAX_UNIFORMS) == axis

        def verdicts_on_edge(values: Tensor) -> Tensor:
            points = torch.where(is_axis, values[:, None], corner)
            return self._verdicts(points)

        before, after = _first_change(verdicts_on_edge, float(box.low[axis]), float(box.high[axis]))
        lower_part = _Box(box.low, box.high.masked_fill(is_axis, before))
        upper_part = _Box(box.low.masked_fill(is_axis, after), box.high)
        return [lower_part, upper_part]

    def _outcome(self, box: _Box) -> BoxOutcome:
        """Find the accepted node and the next token's distribution in a box of constant verdict."""
        centre = (box.low + box.high)[None] / 2
        last_node, likeliest_token = divmod(int(self._verdicts(centre)), self._vocab_size)

        # Search for the least noise that makes each token win. That amount is how far the token's
        # logit lies below the likeliest token's.
        logits = torch.zeros(self._vocab_size)
        for token in range(self._vocab_size):
            if token != likeliest_token:
                verdicts_at = partial(self._verdicts_with_noise_on, token, centre)
                _, winning_noise = _first_change(verdicts_at, 0.0, _MAX_LOGIT_GAP)
                logits[token] = -winning_noise

        self._check_at_random_points(box, last_node, logits)
        volume = float((box.high - box.low).prod())
        return BoxOutcome(volume, last_node, logits.softmax(0))

    def _verdicts_with_noise_on(self, token: int, uniforms: Tensor, amounts: Tensor) -> Tensor:
        """Run the rule at one point of the cube, with each of `amounts` as the noise on `token`."""
        gumbel = torch.zeros(len(amounts), self._vocab_size)
        gumbel[:, token] = amounts
        return self._verdicts(uniforms.expand(len(amounts), -1), gumbel)

    def _check_at_random_points(self, box: _Box, last_node: int, logits: Tensor) -> None:
        """Raise `NotEnumerable` unless the search's result predicts the rule throughout `box`.

        That result is the last accepted node, `last_node`, and the next token's `logits` [vocab].
        """
        fractions = torch.rand(_PROBES, _MAX_UNIFORMS, generator=self._generator)
        points = box.low.lerp(box.high, fractions)
        uniforms_for_noise = torch.rand(_PROBES, self._vocab_size, generator=self._generator)
        gumbel = -torch.log(-torch.log(uniforms_for_noise))

        # The predicted node and token are packed into one integer, as `_verdicts` packs them.
        predicted = last_node * self._vocab_size + (logits + gumbel).argmax(1)
        mismatches = (self._verdicts(points, gumbel) != predicted).sum()
        if mismatches > 1:  # One probe may land within the search's rounding error of a tie.
            raise NotEnumerable


def _first_change(
    function: Callable[[Tensor], Tensor], low: float, high: float
) -> tuple[float, float]:
    """Return two close values between which `function` first changes, going from `low` to `high`.

    If the function never changes, both values are `high`.
    """
    for _ in range(_SEARCH_STEPS):
        values = torch.linspace(low, high, _SEARCH_PARTS + 1)
        results = function(values)
        changed = (results != results[0]).nonzero()
        if len(changed) == 0:
            return high, high

        first_changed = int(changed[0, 0])
        low = values[first_changed - 1].item()
        high = values[first_changed].item()
    return low, high

"""Compute the exact distribution of one round under a rule, on a vocabulary of three tokens.

Every draft is enumerated. The rule is a black box, so its random numbers are integrated by search:
its verdict is constant on boxes of the uniform numbers, whose walls are found by bisection. Within
a box, the Gumbel noise at which its last token flips gives that token's probability.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

# These give each node's parent: a chain of two, and two siblings of which the first has a child.
CHAIN, FORK = (0, 0, 1), (0, 0, 0, 1)
_VOCAB, _TEMPERATURE = 3, 0.8
_UNIFORMS = 6  # A rule may draw this many uniform numbers in a round.
_POINTS, _SEARCHES = 16, 5  # Each search narrows an interval down to one of this many parts.
_MOST_BOXES, _PROBES, _FAR = 64, 32, 40.0
Text = tuple[int, ...]
Box = tuple[Tensor, Tensor]  # Its lowest and its highest corner.


class NotEnumerable(Exception):
    """The rule uses its random numbers in a way that this search cannot follow."""


class Law(NamedTuple):
    distance: float  # The total variation between the output and the target's own text.
    accepted: float  # The mean number of accepted drafts.


def exact_law(rule: AcceptRule, parents: Sequence[int], seed: int = 0) -> Law:
    """The target and the drafter are random tables. The target completes each round's text."""
    if rule.children == "shared_noise":
        raise NotEnumerable
    generator = torch.Generator().manual_seed(seed)
    texts = [text for length in range(3) for text in product(range(_VOCAB), repeat=length)]
    p, q = ({t: torch.randn(_VOCAB, generator=generator).softmax(0) for t in texts} for _ in "pq")
    found, accepted = defaultdict[Text, float](float), 0.0
    for paths, chance in _drafts(parents, q, is_sampled=rule.children == "sampled"):
        targets, drafts = (torch.stack([table[path] for path in paths])[None] for table in (p, q))
        tokens = torch.tensor([[path[-1] if path else 0 for path in paths]])
        tree = Tree.build(tokens, torch.tensor([parents]), tokens >= 0, 2)
        own = tree.of_tokens(drafts).log() * (tree.depths > 0)
        scores = (tree.ancestors * own[:, None]).sum(2)
        tree = replace(tree, scores=scores, q=drafts, is_sampled=rule.children == "sampled")
        for share, last, drawn in _Round(rule, tree, targets.log() * _TEMPERATURE).outcomes():
            accepted += chance * share * len(paths[last])
            for token, probability in enumerate(drawn.tolist()):
                found[(*paths[last], token)] += chance * share * probability

    def completed(text: Text, start: int) -> float:
        return math.prod(float(p[text[:n]][text[n]]) for n in range(start, len(text)))

    differences = (
        sum(found[text[:n]] * completed(text, n) for n in range(1, 4)) - completed(text, 0)
        for text in product(range(_VOCAB), repeat=3)
    )
    return Law(sum(map(abs, differences)) / 2, accepted)


def _drafts(
    parents: Sequence[int], q: dict[Text, Tensor], *, is_sampled: bool
) -> list[tuple[list[Text], float]]:
    """Return each way to fill the tree, as every node's path, with its probability."""
    drafts: list[tuple[list[Text], float]] = [([()], 1.0)]
    for parent in parents[1:]:
        longer = []
        for paths, chance in drafts:
            options = [(*paths[parent], token) for token in range(_VOCAB)]
            left = {path: float(q[path[:-1]][path[-1]]) for path in options if path not in paths}
            left = left if is_sampled else {max(left, key=left.__getitem__): 1.0}
            longer += [
                ([*paths, path], chance * w / sum(left.values())) for path, w in left.items()
            ]
        drafts = longer
    return drafts


class _GivenNoise:
    """It stands for `Noise`. Every depth has the same Gumbel noise."""

    vocab = _VOCAB

    def __init__(
        self, uniform: Tensor, gumbel: Tensor, columns: dict[object, int], key: str = ""
    ) -> None:
        self._uniform, self._gumbel, self._columns, self._key = uniform, gumbel, columns, key

    def __getattr__(self, name: str) -> None:
        raise NotEnumerable

    def after(self, depth: int) -> Tensor:
        return self._gumbel

    def after_each(self, depths: Tensor, deepest: int) -> Tensor:
        return self._gumbel[:, None]

    def independent(self, purpose: str) -> "_GivenNoise":
        return _GivenNoise(self._uniform, self._gumbel, self._columns, f"{self._key}/{purpose}")

    def uniform(self, count: int) -> Tensor:
        own = [self._columns.setdefault((self._key, n), len(self._columns)) for n in range(count)]
        if len(self._columns) > _UNIFORMS:
            raise NotEnumerable
        return self._uniform[:, own]


@dataclass
class _Round:
    rule: AcceptRule
    tree: Tree  # It has one row.
    logits: Tensor

    def __post_init__(self) -> None:
        self._columns: dict[object, int] = {}  # The column of each uniform number that is drawn.
        self._generator = torch.Generator().manual_seed(0)

    def outcomes(self) -> Iterator[tuple[float, int, Tensor]]:
        """Yield each box's volume, its last accepted node, and its next token's distribution."""
        low, high = torch.zeros(_UNIFORMS), torch.full((_UNIFORMS,), 1 - 2**-24)
        self._verdicts(low[None])
        pending = [(low, high)]
        for _ in range(_MOST_BOXES):
            low, high = box = pending.pop()
            if halves := self._split(box):
                pending += halves
            else:
                yield float((high - low).prod()), *self._outcome(box)
            if not pending:
                return
        raise NotEnumerable

    def _verdicts(self, uniform: Tensor, gumbel: Tensor | None = None) -> Tensor:
        """Return last * vocab + next token, for each row of `uniform`."""
        rows = len(uniform)
        tensors = {k: v for k, v in vars(self.tree).items() if isinstance(v, Tensor)}
        many = {k: v.repeat_interleave(rows, 0) for k, v in tensors.items()}
        gumbel = torch.zeros(rows, _VOCAB) if gumbel is None else gumbel
        verdict = self.rule(
            replace(self.tree, **many),  # type: ignore[arg-type]
            self.logits.repeat_interleave(rows, 0),
            Sampler(_TEMPERATURE),
            cast(Noise, _GivenNoise(uniform, gumbel, self._columns)),
        )
        return verdict.last * _VOCAB + verdict.next_token

    def _split(self, box: Box) -> list[Box]:
        """Cut a box along a wall between two of its corners, if their verdicts differ."""
        (low, high), used = box, len(self._columns)
        bits = (torch.arange(2**used)[:, None] >> torch.arange(_UNIFORMS)) & 1
        corners = high.where(bits > 0, low)
        verdicts = self._verdicts(corners).tolist()
        for corner, axis in product(range(2**used), range(used)):
            if verdicts[corner] != verdicts[corner | 1 << axis]:
                is_axis, start = torch.arange(_UNIFORMS) == axis, corners[corner]
                before, after = _wall(
                    lambda values: self._verdicts(values[:, None].where(is_axis, start)),  # noqa: B023
                    float(low[axis]),
                    float(high[axis]),
                )
                return [
                    (low, high.masked_fill(is_axis, before)),
                    (low.masked_fill(is_axis, after), high),
                ]
        return []

    def _outcome(self, box: Box) -> tuple[int, Tensor]:
        centre, tokens = (box[0] + box[1])[None] / 2, torch.arange(_VOCAB)
        last, best = divmod(int(self._verdicts(centre)), _VOCAB)
        logits = torch.zeros(_VOCAB)
        for token in set(range(_VOCAB)) - {best}:

            def raised(gaps: Tensor, token: int = token) -> Tensor:
                return self._verdicts(
                    centre.expand(len(gaps), -1), gaps[:, None] * (tokens == token)
                )

            logits[token] = -_wall(raised, 0.0, _FAR)[1]
        # Random probes check that the rule is what the search has taken it for.
        shares, uniform = (
            torch.rand(_PROBES, n, generator=self._generator) for n in (_UNIFORMS, _VOCAB)
        )
        gumbel = -(-uniform.log()).log()
        seen = self._verdicts(box[0].lerp(box[1], shares), gumbel)
        if (seen != last * _VOCAB + (logits + gumbel).argmax(1)).sum() > 1:
            raise NotEnumerable
        return last, logits.softmax(0)


def _wall(function: Callable[[Tensor], Tensor], low: float, high: float) -> tuple[float, float]:
    """Return two close values between which `function` first changes, or else `high` twice."""
    for _ in range(_SEARCHES):
        values = torch.linspace(low, high, _POINTS + 1)
        results = function(values)
        if not len(changed := (results != results[0]).nonzero()):
            return high, high
        low, high = values[changed[0, 0] - 1].item(), values[changed[0, 0]].item()
    return low, high

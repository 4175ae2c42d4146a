"""Grow the tree that is expected to give the most tokens per second. That may be no tree at all.

Time is measured in plain decoding steps. Recent rounds give a rate in tokens per step, and that
rate converts any time into the tokens that it would otherwise yield. A node is verified if its
chance of acceptance is above the tokens that its verification costs. A drafter is asked for
another level if its expected tokens are above the tokens that the level costs.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.frontier import Frontier, MergedFrontier, TokenPath
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.tree import Candidates, Tree
from eagle.tree.auto.calibration import Calibration
from eagle.tree.auto.costs import Costs, cost_class
from eagle.tree.auto.drafter_estimates import DrafterEstimates
from eagle.tree.auto.openings import Openings
from eagle.tree.auto.pacer import Pacer

_DECAY = 0.98  # The recent tokens and steps are multiplied by this in each round.
_MIN_NODE_COST = 0.01  # In tokens. It applies where the measured cost curve looks flat.
_CHEAP_LEVEL = 0.15  # In steps. A drafter that abstains is always asked if it costs less.
# The estimate covers only each node's best child. Siblings and deeper levels add about 30%.
_GAIN_FACTOR = 1.3
_MOST_DECIDING = 0.5  # In steps.
_NO_DRAFT = NoDraft()


class _Node(NamedTuple):
    chance: float  # The probability that it is accepted.
    path: TokenPath
    parent: int  # An index into the frontier above it.


_ROOT, _PADDING = _Node(1.0, (), 0), _Node(0.0, (0,), 0)
_BY_CHANCE = attrgetter("chance")


class CostSizedTree(TreePolicy):
    def __init__(self, levels: int, nodes: int, width: int, costs: Costs) -> None:
        self.levels, self.nodes, self._width, self._costs = levels, nodes, width, costs
        self._calibration = Calibration()
        self._estimates: dict[str, DrafterEstimates] = {}
        self._tokens = self._steps = 1.0  # Decaying sums over recent rounds, for one row.
        self._verified, self._spent = 0, 0.0  # This round's nodes, and its cost in steps.
        self._expected = 1.0  # The tokens that this round should give.
        self._asking = self._usual = 0.0  # The seconds that its drafters took, and usually take.
        self._pacers: dict[Hashable, Pacer] = defaultdict(Pacer)
        self._openings = Openings()
        self._frontier: MergedFrontier | None = None

    @property
    def expansions(self) -> int:
        return (self.levels - 1) * self._width

    def plan(self, workload: Workload) -> TreePolicy:
        # A batch's last round is never observed. If this round rests, `observe` must not take the
        # frontier of that other batch for its own.
        self._frontier = None
        self._curve, self._clock = self._costs.curve(workload), workload.clock
        self._context, self._pacer = workload.context, self._pacers[cost_class(workload)]
        self._openings.start_round(workload.answers)
        return _NO_DRAFT if self._pacer.is_resting else self

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        self._frontier = merged = frontier.by_drafter()
        for name in merged.drafters:
            self._estimates.setdefault(name, DrafterEstimates(name, self._calibration))
        allowed = [n for n in merged.drafters if self._openings.allow(n, self._curve.step_seconds)]
        on_trial = {
            name
            for name in allowed
            if self._estimates[name].start_round(self._context, self._curve.step_seconds)
        }
        # The cheapest drafter goes first, because its drafts may make the others unnecessary.
        drafters = sorted(allowed, key=lambda n: self._estimates[n].seconds(first=True))
        rate, costs = max(1.0, self._tokens / self._steps), self._curve.steps()[: self.nodes + 1]
        found: list[list[_Node]] = [[] for _ in merged.paths]  # Each row's nodes, likeliest first.
        deepest, self._spent = [[_ROOT] for _ in found], 0.0
        self._asking = self._usual = 0.0
        size, node_cost = _best_size(found, costs, rate)
        for level in range(self.levels):
            drafters = [
                name
                for name in drafters
                if self._ask_if_worthwhile(name, merged, deepest, rate, node_cost, name in on_trial)
            ]
            if not drafters:
                break
            on_trial = set()
            below = [self._children(merged, row, nodes) for row, nodes in enumerate(deepest)]
            # The sort is stable, so a parent stays ahead of its children.
            found = [
                sorted(old + new, key=_BY_CHANCE, reverse=True)
                for old, new in zip(found, below, strict=True)
            ]
            size, node_cost = _best_size(found, costs, rate)
            deepest = [[n for n in row[: self._width] if n.chance > node_cost] for row in below]
            if level + 1 == self.levels or not any(deepest):
                break
            padded = [row + [_PADDING] * (max(map(len, deepest)) - len(row)) for row in deepest]
            merged.move(
                [[node.parent for node in row] for row in padded],
                [[node.path[-1] for node in row] for row in padded],
            )
        self._verified, self._spent = size, self._spent + costs[size]
        self._expected = 1 + sum(node.chance for row in found for node in row[:size]) / len(found)
        return _as_tree(merged.roots, found, size)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        merged, self._frontier = self._frontier, None  # It refers to the drafters' caches.
        if self._pacer.is_resting:
            self._pacer.rested()
            self._curve.observe(0, seconds["verify"] + seconds["other"])
            for estimates in self._estimates.values():
                estimates.rested()
        if merged is None:
            return
        # The time of deciding is clipped, so that one stall of the machine starts no rest.
        step = self._curve.step_seconds
        deciding = min(max(seconds["draft"] - self._asking, 0.0) / step, _MOST_DECIDING)
        reading = (self._asking - self._usual) / step
        self._pacer.drafted(self._expected - self._spent - deciding, reading)
        emitted = [path.tokens for path in result.accepted]
        for row, tokens in enumerate(emitted):
            for depth, token in enumerate(tokens):
                self._calibration.learn(merged.proposals[row].get(tuple(tokens[:depth]), {}), token)
            for name in merged.sources(row, tokens[:-1]):
                self._estimates[name].reward()
        self._curve.observe(self._verified, seconds["verify"] + seconds["other"])
        self._tokens = _DECAY * self._tokens + sum(map(len, emitted)) / len(emitted)
        self._steps = _DECAY * self._steps + self._spent

    def _ask_if_worthwhile(
        self,
        name: str,
        merged: MergedFrontier,
        deepest: list[list[_Node]],
        rate: float,
        node_cost: float,
        on_trial: bool,
    ) -> bool:
        """Ask one drafter for the next level if that is likely to pay. Return whether it was."""
        estimates, first = self._estimates[name], deepest[0] == [_ROOT]
        rows = zip(merged.proposals, deepest, strict=True)
        nodes = [(proposals, node) for proposals, row in rows for node in row]
        # This is the chance that a node is reached, and that no child proposed so far is right.
        open_chances = [
            node.chance * (1 - sum(self._calibration.chances(known.get(node.path, {})).values()))
            for known, node in nodes
        ]
        steps = estimates.seconds(first=first) / self._curve.step_seconds
        # Lookup is right in bursts, so its recent guesses say little about its next one.
        always = on_trial or (merged.drafters[name].abstains and steps < _CHEAP_LEVEL)
        if not always:
            gain = _GAIN_FACTOR * estimates.net_gain(open_chances, node_cost) / len(deepest)
            if gain <= rate * steps:
                return False
        started = self._clock()
        merged.ask(name, min(self._width, 1 + math.ceil(0.3 / node_cost)))
        seconds = self._clock() - started
        known, best = max(nodes, key=lambda pair: pair[1].chance)
        confidence = max((each.get(name, 0.0) for each in known[best.path].values()), default=0.0)
        # Running an encoder says nothing about what a level costs, and has been allowed for.
        has_opened = self._openings.record(name, seconds)
        estimates.record(confidence, None if has_opened else seconds, first=first)
        self._spent += steps
        self._asking += seconds
        self._usual += seconds if has_opened else steps * self._curve.step_seconds
        return True

    def _children(self, merged: MergedFrontier, row: int, nodes: Sequence[_Node]) -> list[_Node]:
        children = (
            _Node(node.chance * chance, (*node.path, token), place)
            for place, node in enumerate(nodes)
            for token, chance in self._calibration.chances(merged.proposals[row][node.path]).items()
        )
        return sorted(children, key=_BY_CHANCE, reverse=True)


def _best_size(
    found: Sequence[Sequence[_Node]], costs: list[float], rate: float
) -> tuple[int, float]:
    """Return how many nodes each row should verify, and the cost in tokens of one more node."""
    size, best, tokens = 0, -rate * costs[0], 0.0
    for count in range(1, min(len(costs), 1 + max(map(len, found)))):
        tokens += sum(row[count - 1].chance for row in found if len(row) >= count) / len(found)
        if tokens - rate * costs[count] > best:
            size, best = count, tokens - rate * costs[count]
    # The slope is taken over three nodes, because a measured curve is not smooth.
    high = min(size + 3, len(costs) - 1)
    low = max(0, high - 3)
    return size, max(_MIN_NODE_COST, rate * (costs[high] - costs[low]) / (high - low))


def _as_tree(roots: Tensor, found: Sequence[Sequence[_Node]], size: int) -> Tree:
    """Make a tree of each row's first `size` nodes. The other nodes are its pruned candidates."""
    if not any(found):
        return Tree.of_roots(roots)
    shape = len(found), 1 + max(map(len, found))
    tokens, parents, depths = np.zeros((3, *shape), np.int64)
    scores = np.full(shape, -np.inf, np.float32)
    ancestors = np.tile(np.eye(size + 1, dtype=bool), (len(found), 1, 1))
    tokens[:, 0], scores[:, 0], parents[:, 1:] = roots.tolist(), 0, -1
    for row, nodes in enumerate(found):
        numbers: dict[TokenPath, int] = {(): 0}
        for number, (chance, path, _) in enumerate(nodes, 1):
            tokens[row, number], parents[row, number] = path[-1], numbers.get(path[:-1], -1)
            scores[row, number] = math.log(chance) if chance else -math.inf
            if number <= size:
                numbers[path] = number
        for number, parent in enumerate(parents[row, 1 : size + 1].clip(0).tolist(), 1):
            ancestors[row, number] |= ancestors[row, parent]
            depths[row, number] = depths[row, parent] + 1
    kept = slice(size + 1)
    levels = max((len(node.path) for row in found for node in row[:size]), default=0)

    def moved(*arrays: np.ndarray) -> list[Tensor]:
        return [
            torch.from_numpy(each.copy()).to(roots.device, non_blocking=True) for each in arrays
        ]

    own = parents[:, kept]
    fields = moved(tokens[:, kept], own.clip(0), own >= 0, depths[:, kept], ancestors)
    (kept_scores,), candidates = moved(scores[:, kept]), moved(tokens[:, 1:], parents[:, 1:])
    return Tree(*fields, levels, kept_scores, Candidates(*candidates))  # type: ignore[arg-type, call-arg]

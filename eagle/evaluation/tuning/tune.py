"""Fit a static tree on most of a file's answers, and judge it on the others."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.core.records import Generation, Request
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.counting import predicted_steps
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.schema import RoundCosts
from eagle.evaluation.replay.costs import measure_costs, verifying_steps
from eagle.evaluation.replay.options import TuneOptions
from eagle.evaluation.replay.recording import Features, Recorded, check_target, in_batches, rebuild
from eagle.evaluation.replay.rounds import features_for, replay_turns
from eagle.evaluation.replay.source import Source
from eagle.evaluation.tuning.ranks import AnswerRanks, RankPath, true_ranks
from eagle.evaluation.tuning.search import best_tree, fastest_tree
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.tree.auto.costs import SIZES
from eagle.tree.rank_paths import EAGLE1_TREE, read_rank_paths
from eagle.utils.files import atomic, cache_folder
from eagle.utils.terminal import progress_bar

_HELD_OUT = 4  # Every fourth question is held out.
_PROBES = 6  # The prompts on which costs are measured.


def tune_with(models: Models, source: Source, options: TuneOptions) -> dict[str, Any]:
    """Run `eagle tune`, and return its report."""
    _check_output(options.output)
    check_target(source, models)
    tuner, count = _Tuner(models, source, options), len(source.questions)
    too_few = f"{source.path} has one question; tuning needs another to judge the tree on"
    require(count > 1, "; ".join([too_few, *source.notes]))
    held_out = range(count - 1, -1, -_HELD_OUT)
    tree = tuner.fit({*range(count)} - {*held_out})
    with atomic(options.output) as scratch:
        scratch.write_text(json.dumps(tree) + "\n")
    with suppress(OSError), atomic(_mark_of(options.output)):
        pass
    reference = [path for path in read_rank_paths(EAGLE1_TREE) if tuner.can_draft(path)]
    own, theirs = tuner.judge([tree, reference], held_out)
    return {
        "file": str(options.output),
        **own,
        "paths": [list(path) for path in tree],
        "fitted_questions": count - len(held_out),
        "held_out": [source.questions[n].question_id for n in reversed(held_out)],
        "approximate": tuner.approximate,
        EAGLE1_TREE: theirs,
        "notes": source.notes,
    }


class _Tuner:
    def __init__(self, models: Models, source: Source, options: TuneOptions) -> None:
        self._models, self._source, self._options = models, source, options
        self._first = self._method([(0,)])  # It keeps the drafters loaded.
        self._deepest = max(loader.levels for loader in self._first.loaders)
        self._widest = max(loader.vocab_size for loader in self._first.loaders)
        self.approximate = False

    def can_draft(self, path: RankPath) -> bool:
        return len(path) <= self._deepest and max(path) < self._widest

    def fit(self, numbers: Collection[int]) -> list[RankPath]:
        options, answers, probes = self._options, list[AnswerRanks](), list[Request]()
        levels, width = min(options.levels, self._deepest), min(options.width, self._widest)
        room = sum(width**depth for depth in range(1, levels + 1))
        require(
            (options.nodes or 1) <= room,
            f"a tree of {levels} levels and {width} children a node has only {room} nodes; "
            "lower --nodes, or raise --levels or --width",
        )
        for _, features in self._batches(numbers, "ranking"):
            answers += true_ranks(self._first, features, levels, width)
            probes = probes or features.typical_requests(_PROBES)
        require(any(answers), f"the answers in {self._source.path} are too short to tune on")
        if options.nodes:
            return best_tree(answers, options.nodes, levels, width)
        # Drafting's cost is taken to grow evenly from a chain of one to the longest chain.
        verifying = verifying_steps(self._first, probes[0], SIZES[-1])
        chain = self._method([(0,) * depth for depth in range(1, levels + 1)])
        first = 2 * measure_costs(self._first, probes).per_level
        last = (levels + 1) * measure_costs(chain, probes).per_level
        further = max(0.0, last - first) / max(1, levels - 1)

        def cost(nodes: int, depth: int) -> float:
            return max(1.0, verifying[nodes] + first + further * (depth - 1))

        return fastest_tree(answers, cost, SIZES[-1], levels, width)

    def judge(
        self, trees: Sequence[Sequence[RankPath]], numbers: Collection[int]
    ) -> list[dict[str, Any]]:
        """Replay each tree on the questions `numbers`, and predict its tau and its speedup."""
        methods, costs = list(map(self._method, trees)), list[RoundCosts]()
        tallies: list[list[Totals]] = [[] for _ in trees]
        for batch, features in self._batches(numbers, "judging"):
            probes = features.typical_requests(_PROBES)
            costs = costs or [measure_costs(method, probes) for method in methods]
            for method, tree, cost, questions in zip(methods, trees, costs, tallies, strict=True):
                replayed = replay_turns(method, features)
                self.approximate |= replayed.approximate
                levels = max(map(len, tree))
                turns = iter(_tally(each, levels, cost) for each in replayed.generations)
                questions += [pool(next(turns) for _ in line.turns) for line in batch]
        require(
            pool(tallies[0]).rounds,
            f"the held-out answers in {self._source.path} are too short to judge the tree on",
        )
        return list(map(_figures, trees, tallies))

    def _method(self, tree: Sequence[RankPath]) -> Method:
        require(self._options.draft.drafter != "none", "--drafter none has no tree to tune")
        draft = DraftOptions(**vars(self._options.draft), tree_choices=json.dumps(tree))
        return Method(self._models, draft, self._source.sampling)

    def _batches(
        self, numbers: Collection[int], doing: str
    ) -> Iterator[tuple[list[Recorded], Features]]:
        source, models = self._source, self._models
        lines = (rebuild(source, models, *each) for n, each in enumerate(source) if n in numbers)
        with progress_bar(doing, len(numbers), "answer") as bar:
            for batch in in_batches((x for x in lines if x.turns), self._options.batch_size):
                turns = [turn for line in batch for turn in line.turns]
                yield batch, features_for([self._first], turns)
                bar.update(len(batch))


def _tally(generation: Generation, levels: int, costs: RoundCosts) -> Totals:
    fresh = len(generation.request.prompt) - generation.reused_tokens
    sizes = [(each.nodes, levels) for each in generation.rounds]
    totals = Totals.of(generation, levels)
    return replace(totals, **predicted_steps(costs, sizes, fresh, totals.round_tokens))


def _figures(tree: Sequence[RankPath], questions: Sequence[Totals]) -> dict[str, Any]:
    whole, (drawn,) = pool(questions), resample(questions)
    bounds = {"tau": interval(drawn.tau), "speedup": interval(drawn.predicted_speedup)}
    return {
        "nodes": len(tree),
        "levels": max(map(len, tree)),
        "tau": whole.tau,
        "speedup": whole.predicted_speedup,
        "intervals": bounds if len(questions) > 1 else dict.fromkeys(bounds),
    }


def _check_output(path: Path) -> None:
    """A tuned tree is a bare list like a hand-written one, so the cache remembers each one."""
    require(
        not path.exists() or (path.is_file() and _mark_of(path).exists()),
        f"{path} exists and is not a tree that `eagle tune` wrote; choose another -o",
    )


def _mark_of(path: Path) -> Path:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(path.resolve())))
    return cache_folder() / "tuned" / digest.hexdigest()

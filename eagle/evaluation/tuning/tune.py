"""Fit a static tree on most of a file's answers, and judge it on the rest, for `eagle tune`."""

import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.core.records import Generation, Request
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.counting import predicted_cost_fields
from eagle.evaluation.analysis.metrics import Amount, Totals, pool
from eagle.evaluation.answers.schema import RoundCosts
from eagle.evaluation.replay.costs import measure_costs, verifying_steps
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.options import TuneOptions
from eagle.evaluation.replay.recording import (
    RecordedLine,
    check_target,
    in_batches,
    rebuild_requests,
    recordings_of,
)
from eagle.evaluation.replay.rounds import features_for, replay_turns
from eagle.evaluation.replay.source import Source
from eagle.evaluation.tuning.ranks import AnswerRanks, RankPath, true_ranks
from eagle.evaluation.tuning.search import CostFunction, best_tree, fastest_tree
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.tree.auto.costs import SIZES
from eagle.tree.rank_paths import EAGLE1_TREE, read_rank_paths
from eagle.utils.files import atomic, cache_folder
from eagle.utils.progress import progress_bar, stage

_HOLD_OUT_EVERY = 4  # Every fourth question is held out, counting back from the last.
_NUM_TIMED_PROMPTS = 6  # The costs of a round are measured on this many prompts.
_MAX_SEARCHED_NODES = SIZES[-1]  # The cost of verifying is measured up to this size of tree.

_log = logging.getLogger(__name__)


def tune_with(models: Models, source: Source, options: TuneOptions) -> dict[str, Any]:
    """Run `eagle tune`: write the fitted tree, and report how it compares with EAGLE-1's tree."""
    _check_output(options.output)
    check_target(source, models)
    require(
        options.nodes or not models.is_hosted,
        "--server measures no speed, so the fastest size of tree is not known; give --nodes",
    )
    tuner = _Tuner(models, source, options)

    num_questions = len(source.questions)
    too_few = f"{source.path} has one question; tuning needs another to judge the tree on"
    require(num_questions > 1, "; ".join([too_few, *source.notes]))
    # Counting back from the last question holds out at least one, even in a very short file.
    last_index = num_questions - 1
    held_out = sorted(range(last_index, -1, -_HOLD_OUT_EVERY))
    fitted = set(range(num_questions)) - set(held_out)

    tree = tuner.fit(fitted)
    _write_tree(tree, options.output)

    eagle1_tree = [path for path in read_rank_paths(EAGLE1_TREE) if tuner.can_draft(path)]
    statistics, eagle1_statistics = tuner.judge([tree, eagle1_tree], set(held_out))
    return {
        "file": str(options.output),
        **statistics,
        "paths": [list(path) for path in tree],
        "fitted_questions": len(fitted),
        "held_out": [source.questions[index].question_id for index in held_out],
        "approximate": tuner.approximate,
        EAGLE1_TREE: eagle1_statistics,
        "notes": source.notes,
    }


class _Tuner:
    """Fits and judges static trees for one drafter. Questions are given by their index."""

    def __init__(self, models: Models, source: Source, options: TuneOptions) -> None:
        self._models = models
        self._source = source
        self._options = options
        # This decoding method has a tree of one node, and mainly serves to hold the drafters.
        # They stay loaded while it exists, so later calls of `_method_with` can reuse them.
        self._one_node_method = self._method_with([(0,)])
        loaders = self._one_node_method.loaders
        self._drafter_levels = max(loader.levels for loader in loaders)
        self._drafter_vocab_size = max(loader.vocab_size for loader in loaders)
        self.approximate = False
        """Whether any replay in `judge` was approximate."""

    def can_draft(self, path: RankPath) -> bool:
        return len(path) <= self._drafter_levels and max(path) < self._drafter_vocab_size

    def fit(self, question_indices: Collection[int]) -> list[RankPath]:
        """Return the best tree of `--nodes` nodes or, without that option, the fastest tree."""
        nodes = self._options.nodes
        levels = min(self._options.levels, self._drafter_levels)
        width = min(self._options.width, self._drafter_vocab_size)
        full_tree_size = sum(width**depth for depth in range(1, levels + 1))
        require(
            (nodes or 1) <= full_tree_size,
            f"a tree of {levels} levels and {width} children a node has only {full_tree_size} "
            "nodes; lower --nodes, or raise --levels or --width",
        )

        answers: list[AnswerRanks] = []
        timed_requests: list[Request] = []
        for _, features in self._batches(question_indices, "ranking"):
            # `true_ranks` takes only the drafter from this method, and ignores its one-node tree.
            answers += true_ranks(self._one_node_method, features, levels, width)
            if not timed_requests:
                timed_requests = features.typical_requests(_NUM_TIMED_PROMPTS)
        require(any(answers), f"the answers in {self._source.path} are too short to tune on")

        cost = None if nodes else self._measure_cost_function(timed_requests, levels)
        with stage("searching for the best tree"):
            if cost is not None:
                return fastest_tree(answers, cost, _MAX_SEARCHED_NODES, levels, width)
            assert nodes is not None
            return best_tree(answers, nodes, levels, width)

    def judge(
        self, trees: Sequence[Sequence[RankPath]], question_indices: Collection[int]
    ) -> list[dict[str, Any]]:
        """Replay some questions with each tree, and return its tau and its predicted speedup."""
        methods = [self._method_with(tree) for tree in trees]
        costs: list[RoundCosts | None] = [None] * len(trees)
        totals_per_tree: list[list[Totals]] = [[] for _ in trees]
        for batch, features in self._batches(question_indices, "judging"):
            if costs[0] is None and not self._models.is_hosted:
                timed_requests = features.typical_requests(_NUM_TIMED_PROMPTS)
                costs = [measure_costs(method, timed_requests) for method in methods]
            for index, tree in enumerate(trees):
                replayed = replay_turns(methods[index], features)
                self.approximate |= replayed.approximate
                totals_per_tree[index] += _totals_per_question(
                    batch, replayed.generations, _depth(tree), costs[index]
                )

        # An answer of one token has no round under any tree, so checking the first tree is enough.
        has_rounds = any(totals.rounds for totals in totals_per_tree[0])
        require(
            has_rounds,
            f"the held-out answers in {self._source.path} are too short to judge the tree on",
        )
        return [
            _statistics(tree, totals) for tree, totals in zip(trees, totals_per_tree, strict=True)
        ]

    def _measure_cost_function(self, requests: Sequence[Request], levels: int) -> CostFunction:
        """Time a few live rounds, and return the function `cost(nodes, depth)` of a round.

        Costs are counted in steps of plain decoding, so no round costs less than 1. The cost of
        verifying depends on the number of nodes. The rest of a round's cost is assumed to be linear
        in the depth. It is measured for a chain of one node and for a chain of `levels` nodes, and
        interpolated between them.
        """
        _log.info("timing a few rounds, to find what each size of tree costs")
        verifying = verifying_steps(self._one_node_method, requests[0], _MAX_SEARCHED_NODES)
        longest_chain = self._method_with([(0,) * depth for depth in range(1, levels + 1)])

        # `per_level` is paid for each level and once more for the root, so depth + 1 times.
        at_depth_one = 2 * measure_costs(self._one_node_method, requests).per_level
        at_full_depth = (levels + 1) * measure_costs(longest_chain, requests).per_level
        per_further_level = max(0.0, at_full_depth - at_depth_one) / max(1, levels - 1)

        def cost(nodes: int, depth: int) -> float:
            return max(1.0, verifying[nodes] + at_depth_one + per_further_level * (depth - 1))

        return cost

    def _method_with(self, tree: Sequence[RankPath]) -> Method:
        require(self._options.draft.drafter != "none", "--drafter none has no tree to tune")
        draft = DraftOptions(**vars(self._options.draft), tree_choices=json.dumps(tree))
        return Method(self._models, self._source.draft_options(draft), self._source.sampling)

    def _batches(
        self, question_indices: Collection[int], description: str
    ) -> Iterator[tuple[list[RecordedLine], Features]]:
        """Yield the stored answers to the given questions in batches, and show a progress bar.

        Each batch comes with the target's hidden states for its texts. Which layers are needed
        depends on the drafter and not on the tree. So the states that are computed for
        `_one_node_method`, whose tree has a single node, serve for every tree.
        """
        # `rebuild_requests` tokenizes the prompts of one line of the answer file again.
        lines = (
            rebuild_requests(self._source, self._models, question, answer)
            for index, (question, answer) in enumerate(self._source)
            if index in question_indices
        )
        answered_lines = (line for line in lines if line.recordings)
        with progress_bar(description, len(question_indices), "answer") as bar:
            for batch in in_batches(answered_lines, self._options.batch_size, self._models):
                yield batch, features_for([self._one_node_method], recordings_of(batch))
                bar.update(len(batch))


def _depth(tree: Sequence[RankPath]) -> int:
    return max(len(path) for path in tree)


def _totals_per_question(
    batch: Sequence[RecordedLine],
    generations: Sequence[Generation],
    levels: int,
    costs: RoundCosts | None,
) -> list[Totals]:
    """Return the totals of each line of a batch, from the replays of all the batch's turns."""
    remaining = iter(generations)
    totals = []
    for line in batch:
        turns = [_predicted_totals(next(remaining), levels, costs) for _ in line.recordings]
        totals.append(pool(turns))
    return totals


def _predicted_totals(generation: Generation, levels: int, costs: RoundCosts | None) -> Totals:
    """Return the totals of a replayed turn, with any cost that `costs` predicts for it."""
    totals = Totals.of(generation, levels)
    if costs is None:
        return totals
    sizes = [(round_.nodes, levels) for round_ in generation.rounds]
    cost_fields = predicted_cost_fields(costs, sizes, totals.prefilled_tokens, totals.round_tokens)
    return replace(totals, **cost_fields)


def _statistics(tree: Sequence[RankPath], questions: Sequence[Totals]) -> dict[str, Any]:
    def tau_and_speedup(totals: Totals) -> dict[str, Amount]:
        return {"tau": totals.tau, "speedup": totals.predicted_speedup}

    rates, intervals = with_intervals(tau_and_speedup, [questions])
    return {"nodes": len(tree), "levels": _depth(tree), **rates, "intervals": intervals}


def _write_tree(tree: Sequence[RankPath], path: Path) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(tree) + "\n")
    # Create the empty marker file that lets a later `eagle tune` overwrite `path`. If that fails,
    # the only harm is that the later command refuses to overwrite it.
    with suppress(OSError), atomic(_marker_of(path)):
        pass


def _check_output(path: Path) -> None:
    """Refuse to overwrite any file but a tree that this command wrote."""
    require(
        not path.exists() or (path.is_file() and _marker_of(path).exists()),
        f"{path} exists and is not a tree that `eagle tune` wrote; choose another -o",
    )


def _marker_of(path: Path) -> Path:
    """Return the empty file in the cache whose existence shows that `eagle tune` wrote `path`.

    The tree's file is a bare JSON list, just like one that a user wrote, so it cannot show its own
    origin. The marker's name is a hash of the tree's path and contents.
    """
    digest = hashlib.sha256(os.fsencode(path.resolve()))
    with path.open("rb") as file:
        hashlib.file_digest(file, lambda: digest)
    return cache_folder() / "tuned" / digest.hexdigest()

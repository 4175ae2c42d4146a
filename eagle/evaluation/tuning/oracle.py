"""Find the fewest rounds that a drafter could have needed, with trees chosen by hindsight.

A tree takes a node's children in the drafter's order, as every built-in tree does. So if the
answer's next token is the drafter's guess of rank r, counting from 0, the tree needs r + 1 nodes at
that level. Accepting as much as possible in each round is not always best, because a shorter round
can leave a better root for the next. So the rounds of an answer are chosen together, by dynamic
programming from the answer's end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eagle.builder.method import Method
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.counting import count_turns
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.replay.options import OracleOptions
from eagle.evaluation.replay.recording import (
    check_target,
    in_batches,
    rebuild_requests,
    recordings_of,
)
from eagle.evaluation.replay.rounds import features_for
from eagle.evaluation.replay.source import Source
from eagle.evaluation.tuning.ranks import AnswerRanks, true_ranks
from eagle.models.loaded import Models
from eagle.options import MAX_LEVELS, DraftOptions
from eagle.utils.progress import progress_bar


class Cost(NamedTuple):
    """The rounds and the drafted nodes that a text takes. Costs are compared by rounds first."""

    rounds: int
    nodes: int


def fewest_rounds(ranks: AnswerRanks, max_nodes: int, width: int) -> Cost:
    """Return the lowest cost at which trees of `max_nodes` nodes can write an answer.

    `ranks[n]` lists the drafter's rank of each true token after token n, one for each tree level.
    The list ends where the drafter missed.

    A node has at most `width` children. The lowest cost has the fewest rounds. A tie in rounds is
    broken by the fewest drafted nodes.
    """
    end = len(ranks)
    # `cost_from[n]` is the lowest cost of the rest of the answer, if token n is a round's root.
    cost_from = [Cost(rounds=0, nodes=0)] * (end + 1)
    for root in reversed(range(end)):
        # `tree_sizes[n]` is the size of the smallest tree that accepts n tokens from this root.
        tree_sizes = [0]
        for rank in ranks[root]:
            size = tree_sizes[-1] + rank + 1
            if rank >= width or size > max_nodes:
                break
            tree_sizes.append(size)

        candidates = []
        for accepted, size in enumerate(tree_sizes):
            remainder = cost_from[min(root + accepted + 1, end)]
            candidates.append(Cost(remainder.rounds + 1, remainder.nodes + size))
        cost_from[root] = min(candidates)
    return cost_from[0]


def oracle_with(models: Models, source: Source, options: OracleOptions) -> dict[str, Any]:
    """Run `eagle oracle`, and return its report."""
    check_target(source, models)
    require(options.draft.drafter != "none", "--drafter none drafts nothing, so it has no oracle")
    # `method` is needed only for its drafter, so the chain here is a placeholder. `true_ranks`
    # replaces the chain with a tree policy that records how the drafter ranks each token of the
    # answers.
    draft = DraftOptions(**vars(options.draft), tree="chain", levels=1)
    method = Method(models, source.draft_options(draft), source.sampling)

    nodes = options.nodes
    drafter_levels = max(loader.levels for loader in method.loaders)
    drafter_vocab_size = max(loader.vocab_size for loader in method.loaders)
    levels = min(nodes, options.levels or MAX_LEVELS, drafter_levels)
    width = min(nodes, options.width or nodes, drafter_vocab_size)

    # Each of these three lists collects one `Totals` per question. The first two are the oracle's.
    # `as_logged` is for comparison, and holds the rounds that the file's own run took.
    best_trees = []
    best_chains = []
    as_logged = []
    source_has_drafter = False
    # Each line of the answer file answers one question, and has a recording for each of its turns.
    lines = (rebuild_requests(source, models, question, answer) for question, answer in source)
    answered_lines = (line for line in lines if line.recordings)
    with progress_bar("ranking", len(source.questions), "answer") as bar:
        for batch in in_batches(answered_lines, options.batch_size, models):
            features = features_for([method], recordings_of(batch))
            remaining_ranks = iter(true_ranks(method, features, levels, width))
            for line in batch:
                ranks_per_turn = [next(remaining_ranks) for _ in line.recordings]
                best_trees.append(_oracle_totals(ranks_per_turn, nodes, width))
                best_chains.append(_oracle_totals(ranks_per_turn, nodes, width=1))
                # A request that a server decoded without its drafter would distort the logged tau.
                if not line.answer.is_plain_request:
                    as_logged.append(_logged_totals(line.answer))
                if line.answer.tree:  # Only a run that drafts records the shape of a tree.
                    source_has_drafter = True
            bar.update(len(batch))
    has_rounds = any(totals.rounds for totals in best_trees)
    require(has_rounds, f"the answers in {source.path} have no rounds")

    logged_statistics = None
    if source_has_drafter and as_logged:
        logged_statistics = _statistics(as_logged) | {"drafter": source.options["drafter"]}
    return {
        "file": str(source.path),
        "drafter": method.drafter,
        "questions": len(best_trees),
        "nodes": nodes,
        "levels": levels,
        "width": width,
        **_statistics(best_trees),
        "chain": _statistics(best_chains),
        "run": logged_statistics,
        "notes": source.notes,
    }


def _oracle_totals(ranks_per_turn: Sequence[AnswerRanks], max_nodes: int, width: int) -> Totals:
    """Return the totals of one question's turns under the best trees."""
    turn_totals = []
    for ranks in ranks_per_turn:
        cost = fewest_rounds(ranks, max_nodes, width)
        turn_totals.append(
            Totals(
                new_tokens=len(ranks) + 1,  # The prefill emits one token before the rounds.
                wall_time=None,
                rounds=cost.rounds,
                round_tokens=len(ranks),
                drafted=cost.nodes,
            )
        )
    return pool(turn_totals)


def _logged_totals(answer: AnswerLine) -> Totals:
    """Return the totals of the rounds that the answer file logs for one question."""
    return pool(
        totals for choice in answer.choices for totals in count_turns(choice, answer).values()
    )


def _statistics(questions: Sequence[Totals]) -> dict[str, Any]:
    rates, intervals = with_intervals(lambda totals: {"tau": totals.tau}, [questions])
    return {**rates, "nodes_per_round": pool(questions).nodes_per_round, "intervals": intervals}

"""The fewest rounds that a drafter could have needed, if each tree were chosen with hindsight.

A tree takes a node's children in the drafter's order, as every built-in tree does. So a token of
rank r costs r + 1 nodes. A shorter round can leave a better root for the next, so the rounds are
chosen together, by dynamic programming.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from eagle.builder.method import Method
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.counting import tally_turns
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.replay.options import OracleOptions
from eagle.evaluation.replay.recording import check_target, in_batches, rebuild
from eagle.evaluation.replay.rounds import features_for
from eagle.evaluation.replay.source import Source
from eagle.evaluation.tuning.ranks import AnswerRanks, true_ranks
from eagle.models.loaded import Models
from eagle.options import MAX_LEVELS, DraftOptions
from eagle.utils.terminal import progress_bar


class Cost(NamedTuple):
    rounds: int
    nodes: int


def fewest_rounds(ranks: AnswerRanks, nodes: int, width: int) -> Cost:
    """Of the ways with the fewest rounds, take the one that drafts the fewest nodes."""
    best = [Cost(0, 0)] * (len(ranks) + 1)  # From each token to the answer's end.
    for root in reversed(range(len(ranks))):
        sizes = accumulate((r + 1 if r < width else nodes + 1 for r in ranks[root]), initial=0)
        after = (
            (best[min(root + 1 + depth, len(ranks))], size)
            for depth, size in enumerate(sizes)
            if size <= nodes
        )
        best[root] = min(Cost(rest.rounds + 1, rest.nodes + size) for rest, size in after)
    return best[0]


def oracle_with(models: Models, source: Source, options: OracleOptions) -> dict[str, Any]:
    """Run `eagle oracle`, and return its report."""
    check_target(source, models)
    require(options.draft.drafter != "none", "--drafter none drafts nothing, so it has no oracle")
    draft = DraftOptions(**vars(options.draft), tree="chain", levels=1)
    method, nodes = Method(models, draft, source.sampling), options.nodes
    deepest = max(loader.levels for loader in method.loaders)
    levels = min(nodes, options.levels or MAX_LEVELS, deepest)
    width = min(nodes, options.width or nodes, max(loader.vocab_size for loader in method.loaders))
    tree, chain, run = list[Totals](), list[Totals](), list[Totals]()
    lines, is_drafted = (rebuild(source, models, *each) for each in source), False
    with progress_bar("ranking", len(source.questions), "answer") as bar:
        for batch in in_batches((line for line in lines if line.turns), options.batch_size):
            turns = [turn for line in batch for turn in line.turns]
            ranks = iter(true_ranks(method, features_for([method], turns), levels, width))
            for line in batch:
                own, answer = [next(ranks) for _ in line.turns], line.answer
                tree.append(pool(_totals(each, nodes, width) for each in own))
                chain.append(pool(_totals(each, nodes, 1) for each in own))
                if not answer.is_plain_request:
                    tallies = (tally_turns(choice, answer).values() for choice in answer.choices)
                    run.append(pool(tally for each in tallies for tally in each))
                is_drafted |= bool(answer.tree)
            bar.update(len(batch))
    require(tree and pool(tree).rounds, f"the answers in {source.path} have no rounds")
    return {
        "file": str(source.path),
        "drafter": method.drafter,
        "questions": len(tree),
        **{"nodes": nodes, "levels": levels, "width": width},
        **_figures(tree),
        "chain": _figures(chain),
        "run": _figures(run) | {"drafter": source.options["drafter"]}
        if is_drafted and run
        else None,
        "notes": source.notes,
    }


def _totals(ranks: AnswerRanks, nodes: int, width: int) -> Totals:
    cost = fewest_rounds(ranks, nodes, width)
    return Totals(len(ranks) + 1, None, cost.rounds, len(ranks), drafted=cost.nodes)


def _figures(questions: Sequence[Totals]) -> dict[str, Any]:
    whole, drawn = pool(questions), resample(questions)[0].tau if len(questions) > 1 else None
    bounds = {"tau": interval(drawn)}
    return {"tau": whole.tau, "nodes_per_round": whole.nodes_per_round, "intervals": bounds}

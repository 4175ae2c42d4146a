"""Write each row's record of a finished round. None of this is timed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from eagle.core.policy import RoundResult
from eagle.core.records import AcceptedPath, Ending, Round, TreeTrace
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.engine.batch import Launched
from eagle.engine.proposer import Proposer
from eagle.engine.scoring import Scores, add_scores, wanted_scores


class Details(NamedTuple):
    """What the log needs of a round's tensors. A GPU copies it before the next round runs."""

    scores: Scores | None
    tree: Tree | None  # It is None unless some row is traced.
    path: Tensor | None
    experts: Tensor | None

    @staticmethod
    def of(round_: Launched, *, traces: bool, scores: bool) -> "Details":
        answers, (_, path, emitted, _) = round_.answers, round_.accepted
        scored = None
        if (likeliest := wanted_scores(answers, scores=scores)) is not None:
            width = max(round_.counts) if round_.counts else path.shape[1]
            scored = Scores.of(
                take(round_.output.logits, path[:, :width]), emitted[:, :width], likeliest
            )
        if not (traces or any(each.request.trace for each in answers)):
            return Details(scored, None, None, round_.output.experts)
        tree = replace(round_.tree, q=None)
        return Details(scored, tree, path, round_.output.experts)


def log_round(
    result: RoundResult,
    details: Details,
    seconds: Mapping[str, float],
    proposer: Proposer,
    *,
    traces: bool,
) -> None:
    """A row that had ended or left before the round was read has a count of 0."""
    speculation, rows = proposer.speculation, sum(map(bool, result.counts))
    experts = None if details.experts is None else float(details.experts)
    for row, answer in enumerate(result.answers):
        if not result.counts[row]:
            continue
        if details.scores:
            add_scores(answer, details.scores, row, result.counts[row])
        path, count = result.accepted[row], result.counts[row]
        accepted, stopped = min(path.accepted, count), answer.stop_reason is not None
        ending = _ending(path, count, stopped, speculation.can_draft)
        is_traced = traces or answer.request.trace
        trace = _trace(details, row, accepted) if is_traced else None
        record = Round(
            accept_length=count,
            accepted=accepted,
            offered=min(path.accepted + path.rejected, count),
            nodes=path.nodes,
            draft_time=seconds["draft"] / rows,
            verify_time=seconds["verify"] / rows,
            round_time=sum(seconds.values()) / rows,
            passed=path.passed,
            ended_by=ending if speculation.drafters else None,
            tree=trace and (_only_path(trace) if speculation.learners else trace),
            version=speculation.version,
            levels=path.levels,
            threshold=speculation.policy.threshold(answer),
            sources=proposer.sources(row, path.tokens[:accepted]),
            experts=experts,
        )
        answer.rounds.append(record)


def _ending(
    path: AcceptedPath, emitted: int, stopped: bool, can_draft: Callable[[int], bool]
) -> Ending:
    if emitted <= path.accepted or (stopped and not path.rejected):
        return "stopped"
    if not path.expanded:
        return "tree_ended"
    if path.pruned:
        return "pruned"
    return "not_among_children" if can_draft(path.tokens[-1]) else "outside_vocabulary"


def _trace(details: Details, row: int, accepted: int) -> TreeTrace:
    assert details.tree is not None
    assert details.path is not None
    tree, path = details.tree, details.path[row, : accepted + 1]
    valid = tree.valid[row]
    numbers = valid.cumsum(0) - 1
    own = None if tree.scores is None else tree.own_scores()[row, valid].double()
    return TreeTrace(
        tokens=tree.tokens[row, valid].tolist(),
        parents=numbers[tree.parents[row, valid]].tolist(),
        probabilities=None if own is None else own.exp().nan_to_num().tolist(),
        path=numbers[path].tolist(),
    )


def _only_path(trace: TreeTrace) -> TreeTrace:
    """A learner's other drafts, and its probabilities, may come from someone else's text."""
    places = list(range(len(trace.path)))
    return TreeTrace([trace.tokens[node] for node in trace.path], [0, *places[:-1]], None, places)

"""Write each row's record of a finished round. None of this is timed."""

from collections.abc import Callable, Mapping

from torch import Tensor

from eagle.core.policy import RoundResult
from eagle.core.records import AcceptedPath, Ending, Round, TreeTrace
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.engine.proposer import Proposer
from eagle.engine.scoring import score_tokens


def log_round(
    result: RoundResult,
    seconds: Mapping[str, float],
    proposer: Proposer,
    experts: float | None,
    *,
    traces: bool,
    scores: bool,
) -> None:
    if scores or any(each.request.logprobs is not None for each in result.answers):
        score_tokens(result.answers, take(result.logits, result.path), result.counts)
    speculation, rows = proposer.speculation, len(result.answers)
    for row, answer in enumerate(result.answers):
        path, count = result.accepted[row], result.counts[row]
        accepted, stopped = min(path.accepted, count), answer.stop_reason is not None
        ending = _ending(path, count, stopped, speculation.can_draft)
        is_traced = traces or answer.request.trace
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
            tree=_trace(result.tree, row, result.path[row, : accepted + 1]) if is_traced else None,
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


def _trace(tree: Tree, row: int, path: Tensor) -> TreeTrace:
    valid = tree.valid[row]
    numbers = valid.cumsum(0) - 1
    own = None if tree.scores is None else tree.own_scores()[row, valid].double()
    return TreeTrace(
        tokens=tree.tokens[row, valid].tolist(),
        parents=numbers[tree.parents[row, valid]].tolist(),
        probabilities=None if own is None else own.exp().nan_to_num().tolist(),
        path=numbers[path].tolist(),
    )

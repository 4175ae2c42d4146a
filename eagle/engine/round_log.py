"""Write each row's `Round` record once the host has read a round. None of this work is timed."""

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
from eagle.engine.scoring import Scores, add_scores, tempered, top_logprobs_wanted


class LoggedTensors(NamedTuple):
    """The tensors of a round that the log needs. The runner copies them to the host."""

    scores: Scores | None
    """The target's log-probabilities of the emitted tokens, if they are recorded."""
    experts: Tensor | None
    """[1] For a mixture-of-experts target, the mean number of experts that a layer used."""
    tree: Tree | None = None
    """This and `path` are set only if some row's tree is traced."""
    path: Tensor | None = None

    @staticmethod
    def of(launched: Launched, *, traces: bool, scores: bool) -> "LoggedTensors":
        """Collect the tensors of `launched` that the log needs.

        `traces` and `scores` are the engine's flags for logging trees and log-probabilities. Even
        if they are off, a single request may ask for either.
        """
        path = launched.accepted.path
        token_scores = None
        top_logprobs = top_logprobs_wanted(launched.answers, scores_every_answer=scores)
        if top_logprobs is not None:
            # `launched.counts` is empty until the host has read the round. In that case the whole
            # padded path is scored.
            width = max(launched.counts, default=path.shape[1])
            logits = tempered(take(launched.output.logits, path[:, :width]), launched.answers)
            token_scores = Scores.of(logits, launched.accepted.emitted[:, :width], top_logprobs)

        experts_per_layer = launched.output.experts
        if traces or any(answer.request.trace for answer in launched.answers):
            # The drafter's distributions `q` are large, and the log does not need them.
            tree = replace(launched.tree, q=None)
            return LoggedTensors(token_scores, experts_per_layer, tree, path)
        return LoggedTensors(token_scores, experts_per_layer)


def log_round(
    result: RoundResult,
    tensors: LoggedTensors,
    seconds: Mapping[str, float],
    proposer: Proposer,
    *,
    traces: bool,
) -> None:
    """Append a `Round` to each answer that emitted tokens. Those answers share the round's time."""
    speculation = proposer.speculation
    # A row has a count of 0 if its answer had already ended when the host read this round.
    active_rows = [row for row, count in enumerate(result.counts) if count]
    # A mixture-of-experts target reports how many experts a layer used, on average.
    experts_per_layer = None if tensors.experts is None else float(tensors.experts)

    for row in active_rows:
        answer = result.answers[row]
        path = result.accepted[row]
        emitted = result.counts[row]
        accepted = min(path.accepted, emitted)
        if tensors.scores:
            add_scores(answer, tensors.scores, row, emitted)

        ending = None
        if speculation.drafters:
            has_stopped = answer.stop_reason is not None
            ending = _ending(path, emitted, has_stopped, speculation.can_draft)

        trace = None
        if traces or answer.request.trace:
            trace = _trace(tensors, row, accepted)
            if speculation.learners:
                # A drafter that learns from answers may draft another user's text, so its rejected
                # drafts are not logged.
                trace = _accepted_path_only(trace)

        # Each accepted draft counts as one level tried. A rejected draft adds one more level.
        levels_tried = min(path.accepted + path.rejected, emitted)
        record = Round(
            accept_length=emitted,
            accepted=accepted,
            offered=levels_tried,
            nodes=path.nodes,
            draft_time=seconds["draft"] / len(active_rows),
            verify_time=seconds["verify"] / len(active_rows),
            round_time=sum(seconds.values()) / len(active_rows),
            passed=path.passed,  # This many drafts would be accepted if each were tested alone.
            ended_by=ending,
            tree=trace,
            version=speculation.version,  # This is set if the head is trained during decoding.
            levels=path.levels,
            threshold=speculation.policy.threshold(answer),
            sources=proposer.sources(row, path.tokens[:accepted]),
            experts=experts_per_layer,
        )
        answer.rounds.append(record)


def _ending(
    path: AcceptedPath, emitted: int, has_stopped: bool, can_draft: Callable[[int], bool]
) -> Ending:
    """Say why the round accepted no further draft. `has_stopped` says that the answer has ended."""
    stopped_at_a_draft = emitted <= path.accepted
    stopped_without_rejecting = has_stopped and not path.rejected
    if stopped_at_a_draft or stopped_without_rejecting:
        return "stopped"
    if not path.expanded:  # The drafter proposed no children for the last accepted node.
        return "tree_ended"
    if path.pruned:  # The drafter proposed the target's token, but the policy left it out.
        return "pruned"
    target_token = path.tokens[-1]
    return "not_among_children" if can_draft(target_token) else "outside_vocabulary"


def _trace(tensors: LoggedTensors, row: int, accepted: int) -> TreeTrace:
    """Return one row's tree without its padding, with the remaining nodes numbered from 0."""
    tree = tensors.tree
    assert tree is not None
    assert tensors.path is not None
    valid = tree.valid[row]
    new_numbers = valid.cumsum(0) - 1

    probabilities = None
    if tree.scores is not None:
        probabilities = tree.own_scores()[row, valid].double().exp().nan_to_num().tolist()
    return TreeTrace(
        tokens=tree.tokens[row, valid].tolist(),
        parents=new_numbers[tree.parents[row, valid]].tolist(),
        probabilities=probabilities,
        path=new_numbers[tensors.path[row, : accepted + 1]].tolist(),
    )


def _accepted_path_only(trace: TreeTrace) -> TreeTrace:
    """Remove the rejected drafts and all the probabilities from a trace.

    A drafter that learns from answers may have taken those drafts from another user's text, so
    logging them could reveal that text.
    """
    nodes = list(range(len(trace.path)))
    return TreeTrace(
        tokens=[trace.tokens[node] for node in trace.path],
        parents=[0, *nodes[:-1]],
        probabilities=None,
        path=nodes,
    )

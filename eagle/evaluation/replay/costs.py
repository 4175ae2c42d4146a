"""Measure what a method's rounds cost, so that a replay can predict its speedup.

All costs are in plain steps. A plain step is the time that plain decoding takes for one token. The
cost of verifying n nodes comes from the curve that `--tree auto` measures. The rest of a round's
cost is measured by really decoding a few rounds. That cost is divided evenly among the tree's
levels and its root:

    the cost of a round = verifying[nodes] + per_level * (levels + 1)
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from statistics import fmean, median
from typing import Any

from eagle.builder.method import Method
from eagle.core.policy import NoDraft, TreePolicy, Workload
from eagle.core.records import Generation, Request
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.evaluation.answers.schema import RoundCosts
from eagle.tree.auto.costs import SIZES, Costs

_TIMED_ROUNDS = 12  # Each prompt is decoded for this many rounds, with the method and without it.


def measure_costs(method: Method, requests: Sequence[Request]) -> RoundCosts:
    """Time a method and plain decoding on each request, and return the median of each cost."""
    policy = method.policy
    assert policy is not None
    method.warm_up(requests[0].token_prompt)
    verifying = verifying_steps(method, requests[0], policy.nodes)

    per_level_costs = []
    prefill_costs = []
    plain_prefill_costs = []
    for request in requests:
        plain = _decode_live(method, request, speculation=None)
        speculative = _decode_live(method, request)
        step_seconds = median(round_.round_time for round_ in plain.rounds)

        cost_beyond_verifying = fmean(
            round_.round_time / step_seconds - verifying[round_.nodes]
            for round_ in speculative.rounds
        )
        mean_levels: float = policy.shape.levels
        if policy.varies_depth:
            mean_levels = fmean(round_.levels for round_ in speculative.rounds)
        per_level_costs.append(cost_beyond_verifying / (mean_levels + 1))
        prefill_costs.append(_prefill_steps_per_token(speculative, step_seconds))
        plain_prefill_costs.append(_prefill_steps_per_token(plain, step_seconds))

    return RoundCosts(
        verifying=[round(steps, 4) for steps in verifying],
        per_level=median(per_level_costs),
        prefill=median(prefill_costs),
        plain_prefill=median(plain_prefill_costs),
    )


def verifying_steps(method: Method, request: Request, max_nodes: int) -> list[float]:
    """Return the cost of verifying each number of nodes from 0 to `max_nodes`.

    For trees larger than any that was measured, the cost is extrapolated in a straight line. The
    line passes through the costs of the middle and the largest of the measured sizes.
    """
    # The costs can be measured only on a running batch. So one round is decoded with a dummy tree
    # policy, which drafts nothing and only stores the measured costs.
    reader = _CurveReader(method.models.costs)
    _decode_live(method, request, rounds=1, speculation=Speculation({}, reader))
    measured = reader.steps

    largest = len(measured) - 1
    middle = largest // 2
    slope = (measured[largest] - measured[middle]) / (largest - middle)
    extrapolated = [
        measured[largest] + slope * (nodes - largest) for nodes in range(largest + 1, max_nodes + 1)
    ]
    return measured[: max_nodes + 1] + extrapolated


class _CurveReader(NoDraft):
    """A tree policy that drafts nothing. It only stores the cost of verifying each size of tree.

    Those costs can be measured only on a running batch. This class is a policy because the engine
    shows its running batch only to policies.
    """

    nodes = SIZES[-1]  # This makes room in the cache for the largest tree that is measured.

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.steps: list[float] = []

    def plan(self, workload: Workload) -> TreePolicy:
        self.steps = self._costs.curve(workload).steps()
        return self


def _prefill_steps_per_token(answer: Generation, step_seconds: float) -> float:
    return answer.prefill_time / step_seconds / len(answer.request.prompt)


def _decode_live(
    method: Method, request: Request, rounds: int = _TIMED_ROUNDS, **engine_settings: Any
) -> Generation:
    """Decode a request for a number of rounds, ignoring EOS and the other stop conditions."""
    max_round_tokens = method.policy.levels + 1 if method.policy else 1
    sampling = replace(
        request.sampling,
        stop=(),
        stop_token_ids=(),
        context_length=None,
        max_new_tokens=(rounds + 1) * max_round_tokens,
    )
    # The prompt may take at most half of the context, so that the rounds have room.
    context_length = method.models.stops.context_length
    prompt = method.models.target.short_prompt(request.token_prompt, context_length // 2)

    engine = method.new_engine(stops=Stops(context_length), **engine_settings)
    with closing(engine.stream([Request.of(prompt, sampling)])) as stream:
        steps = list(islice(stream, 1 + rounds))  # The first step is the prefill.
    (answer,) = steps[-1]
    return answer

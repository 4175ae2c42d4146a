"""Measure a method's costs in plain steps, from which its replayed rounds give a speedup."""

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

_ROUNDS = 12  # Each prompt is decoded for this many rounds, with the method and without.


def measure_costs(method: Method, requests: Sequence[Request]) -> RoundCosts:
    """Verifying costs what --tree auto has measured. Live rounds on `requests` give the rest."""
    policy = method.policy
    assert policy is not None
    method.warm_up(requests[0].token_prompt)
    verifying = verifying_steps(method, requests[0], policy.nodes)
    probes = []
    for request in requests:
        plain, own = _decode(method, request, speculation=None), _decode(method, request)
        step = median(each.round_time for each in plain.rounds)
        beyond = fmean(each.round_time / step - verifying[each.nodes] for each in own.rounds)
        levels = fmean(r.levels if policy.varies_depth else policy.shape.levels for r in own.rounds)
        prefills = (each.prefill_time / step / len(each.request.prompt) for each in (own, plain))
        probes.append((beyond / (levels + 1), *prefills))
    per_level, prefill, plain_prefill = map(median, zip(*probes, strict=True))
    return RoundCosts(
        verifying=[round(each, 4) for each in verifying],
        per_level=per_level,
        prefill=prefill,
        plain_prefill=plain_prefill,
    )


def verifying_steps(method: Method, request: Request, nodes: int) -> list[float]:
    """Return the cost of verifying 0 to `nodes` drafts. A curve is extended along a line."""
    reader = _CurveReader(method.models.costs)
    _decode(method, request, rounds=1, speculation=Speculation({}, reader))
    steps = reader.steps
    last = len(steps) - 1
    slope = (steps[last] - steps[last // 2]) / (last - last // 2)
    return [steps[n] if n <= last else steps[last] + slope * (n - last) for n in range(nodes + 1)]


class _CurveReader(NoDraft):
    nodes = SIZES[-1]  # This makes room in the cache for the largest measured tree.

    def __init__(self, costs: Costs) -> None:
        self._costs, self.steps = costs, list[float]()

    def plan(self, workload: Workload) -> TreePolicy:
        self.steps = self._costs.curve(workload).steps()
        return self


def _decode(method: Method, request: Request, rounds: int = _ROUNDS, **settings: Any) -> Generation:
    """Decode live, without the stops and limits that could end the answer too soon."""
    context = method.models.stops.context_length
    room = (rounds + 1) * (method.policy.levels + 1 if method.policy else 1)
    sampling = replace(
        request.sampling, stop=(), stop_token_ids=(), context_length=None, max_new_tokens=room
    )
    prompt = method.models.target.short_prompt(request.token_prompt, context // 2)
    engine = method.new_engine(stops=Stops(context), **settings)
    with closing(engine.stream([Request.of(prompt, sampling)])) as steps:
        *_, (answer,) = islice(steps, 1 + rounds)  # The first step is the prefill.
    return answer

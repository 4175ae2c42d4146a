"""Measure a head's real acceptance: load its saved files, and decode held-out prompts."""

from pathlib import Path
from typing import NamedTuple

from eagle.builder.method import Method
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.options import PAPER_CHAIN, DraftOptions, SamplingOptions
from eagle.train.setup import Setup

_ROWS = 16
_PROMPTS = 64  # The default of --eval-prompts.


class Acceptance(NamedTuple):
    tau: float | None
    n_alpha: list[float | None]
    rounds: list[int]  # The rounds that each prompt took.


def measure_acceptance(setup: Setup, folder: Path) -> Acceptance:
    settings, head = setup.settings, setup.kind.name
    levels = min(PAPER_CHAIN, setup.config.levels or PAPER_CHAIN)
    draft = DraftOptions(ea_model_path=str(folder), head=head, tree="chain", levels=levels)
    # The head learns the raw logits, so it is judged on them.
    sampling = SamplingOptions(max_new_tokens=settings.eval_tokens, generation_config="none")
    method = Method(setup.models, draft, sampling)
    requests = []
    for sample in setup.held_out.spaced(settings.eval_prompts or _PROMPTS):
        first_answer = 1 + int(sample.answered[1:].nonzero()[0])
        requests.append(method.request(sample.prompt(first_answer)))
    answers = method.new_engine(max_rows=_ROWS).generate(requests)
    totals = pool(Totals.of(answer, PAPER_CHAIN) for answer in answers)
    return Acceptance(totals.tau, totals.n_alpha, [len(answer.rounds) for answer in answers])

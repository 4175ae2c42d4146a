"""Measure the acceptance of a head's saved files, on held-out prompts or conversations."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.builder.method import Method
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.heads.base import Head
from eagle.heads.storage import StoredHead
from eagle.nn.weights import load_frozen
from eagle.options import PAPER_CHAIN, DraftOptions, SamplingOptions
from eagle.train.data.batches import TrainingBatch
from eagle.train.data.corpus import Sample
from eagle.train.drafts import Unroller
from eagle.train.setup import Setup

_ROWS = 16
_BLOCKS = 1024
_PROMPTS = 64  # The default of --eval-prompts.


class Acceptance(NamedTuple):
    tau: float | None
    n_alpha: list[float | None]
    rounds: list[int]  # The rounds that each prompt took.


def measure_acceptance(setup: Setup, folder: Path) -> Acceptance:
    samples = setup.held_out.spaced(setup.settings.eval_prompts or _PROMPTS)
    levels = min(PAPER_CHAIN, setup.config.levels or PAPER_CHAIN)
    measure = _on_decoded_text if setup.settings.eval_text == "decoded" else _on_stored_text
    answers = measure(setup, folder, samples, levels)
    totals = pool(answers)
    return Acceptance(totals.tau, totals.n_alpha, [int(each.rounds or 0) for each in answers])


def _on_decoded_text(
    setup: Setup, folder: Path, samples: list[Sample], levels: int
) -> list[Totals]:
    settings, head = setup.settings, setup.kind.name
    draft = DraftOptions(ea_model_path=str(folder), head=head, tree="chain", levels=levels)
    # The head learns the raw logits, so it is judged on them.
    sampling = SamplingOptions(max_new_tokens=settings.eval_tokens, generation_config="none")
    method = Method(setup.models, draft, sampling)
    requests = []
    for sample in samples:
        first_answer = 1 + int(sample.answered[1:].nonzero()[0])
        requests.append(method.request(sample.prompt(first_answer)))
    answers = method.new_engine(max_rows=_ROWS).generate(requests)
    return [Totals.of(answer, PAPER_CHAIN) for answer in answers]


def _on_stored_text(setup: Setup, folder: Path, samples: list[Sample], levels: int) -> list[Totals]:
    """A draft is accepted if it is the text's own token, as in a replay."""
    head = setup.kind.empty(setup.config)
    weights = StoredHead(str(folder), setup.target.shape, kind=setup.kind.name).weights()
    load_frozen(head, weights.__getitem__, setup.models.placement, pack=False)
    head.read_embeddings(setup.unroller.embeddings.__getitem__)
    answers = []
    for sample in samples:
        batch = setup.batcher.batch([sample], setup.features.read_all([sample]), 1)
        hits = hits_by_start(setup.unroller, head.eval(), batch, levels)
        answers.append(chain_along(hits, sample.answered[1:].tolist(), levels))
    return answers


@torch.no_grad()
def hits_by_start(unroller: Unroller, head: Head, batch: TrainingBatch, levels: int) -> Tensor:
    """Return how many tokens in a row the draft from each column of one text has right."""
    length, lm_heads = len(batch.weights), unroller.output_weights(head, batch)
    parts: list[Tensor | None] = [None]
    if head.draws_anchors:  # All the blocks of a long text would not fit in memory at once.
        pieces = batch.weights.nonzero()[:, 0].split(_BLOCKS)
        parts = [torch.zeros(length).index_fill(0, columns, 1) for columns in pieces]
    hits = torch.zeros(levels, length, dtype=torch.bool)
    for starts in parts:
        drafts = unroller.drafts(head, replace(batch, starts=starts), levels)
        is_best = unroller.score(drafts, lm_heads, batch)[1] & (drafts.weights > 0)
        hits |= drafts.by_start(is_best, length).cpu()
    return hits.cumprod(0).sum(0)


def chain_along(hits: Tensor, answered: list[bool], levels: int) -> Totals:
    """Walk the answers as decoding would. A round starts at a column whose token is an answer's."""
    right, column, tokens = hits.tolist(), 0, 0
    accepted, offered = [], []
    for is_answer, run in groupby(answered):
        end = column + len(list(run))
        last = min(
            end, len(answered) - 1
        )  # The token that closes an answer counts, if there is one.
        while is_answer and column < last:
            accepted.append(min(right[column], last - column))
            offered.append(min(accepted[-1] + 1, levels, last - column))
            emitted = min(accepted[-1] + 1, last - column)
            column, tokens = column + emitted, tokens + emitted
        column = end
    alpha, alpha_num = (
        [sum(n > k for n in own) for k in range(PAPER_CHAIN)] for own in (accepted, offered)
    )
    return Totals(tokens, None, len(accepted), tokens, alpha, alpha_num)

"""Measure how often the drafts of a saved head are accepted, on held-out prompts or answers."""

from pathlib import Path
from typing import NamedTuple

from eagle.builder.method import Method
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.heads.storage import StoredHead
from eagle.models.frozen import load_frozen
from eagle.options import PAPER_CHAIN_LEVELS, DraftOptions, SamplingOptions
from eagle.train.chain_replay import accepted_lengths, replay_chain
from eagle.train.data.corpus import Sample
from eagle.train.setup import Setup
from eagle.utils.progress import progress_bar

_DEFAULT_EVAL_PROMPTS = 64
_DECODING_BATCH_SIZE = 16


class Acceptance(NamedTuple):
    """The result of evaluating a head with a chain of drafts."""

    tau: float | None
    """The mean number of tokens that a round emitted."""
    n_alpha: list[float | None]
    """The acceptance rate at each level, given that the levels before it were accepted."""
    rounds: list[int]
    """The number of rounds that each text took."""


def measure_acceptance(setup: Setup, folder: Path) -> Acceptance:
    """Evaluate the head in `folder` on the text that --eval-text chooses."""
    max_samples = setup.settings.eval_prompts or _DEFAULT_EVAL_PROMPTS
    samples = setup.held_out.spaced(max_samples)  # They are spread evenly over the held-out data.
    if setup.settings.eval_text == "decoded":
        totals_by_text = _totals_on_decoded_text(setup, folder, samples)
    else:
        totals_by_text = _totals_on_stored_text(setup, folder, samples)

    pooled = pool(totals_by_text)
    rounds = [int(totals.rounds or 0) for totals in totals_by_text]
    acceptance_rate_by_level = pooled.n_alpha
    return Acceptance(tau=pooled.tau, n_alpha=acceptance_rate_by_level, rounds=rounds)


def _totals_on_decoded_text(setup: Setup, folder: Path, samples: list[Sample]) -> list[Totals]:
    """Decode a new answer to each sample's first prompt, and return each answer's round counts."""
    draft = DraftOptions(
        ea_model_path=str(folder), head=setup.kind.name, tree="chain", levels=setup.eval_levels
    )
    # The head learns the target's raw logits, so no generation config may change them here.
    sampling = SamplingOptions(max_new_tokens=setup.settings.eval_tokens, generation_config="none")
    method = Method(setup.models, draft, sampling)
    requests = [method.request(sample.prompt(sample.first_answer_start)) for sample in samples]

    engine = method.new_engine(max_rows=_DECODING_BATCH_SIZE)
    with progress_bar("measuring the held-out tau", len(samples), "prompt") as bar:
        for answers in engine.stream(requests):
            num_finished = sum(1 for answer in answers if answer.stop_reason)
            bar.update(num_finished - bar.n)
    # Acceptance is reported for as many levels as in the papers, even if this chain is shorter.
    return [Totals.of(answer, levels=PAPER_CHAIN_LEVELS) for answer in answers]


def _totals_on_stored_text(setup: Setup, folder: Path, samples: list[Sample]) -> list[Totals]:
    """Compute the rounds that a chain of drafts would take on each sample's stored answers.

    Nothing is decoded. The head drafts from the target's features of the stored text.
    """
    head = setup.kind.empty(setup.config)
    weights = StoredHead(str(folder), setup.target.shape, kind=setup.kind.name).weights()
    load_frozen(head, weights.__getitem__, setup.models.placement, pack=False)
    # The head looks up the embeddings of any tokens that it adds itself, such as a mask token.
    head.read_embeddings(setup.unroller.embeddings.__getitem__)
    head.eval()

    totals_by_text = []
    with progress_bar("measuring the held-out tau", len(samples), "sequence") as bar:
        for sample in samples:
            features = setup.features.read_all([sample])
            # `scale` multiplies the loss weights. No loss is computed here, so it is left at 1.
            batch = setup.batcher.batch([sample], features, scale=1)
            accepted = accepted_lengths(setup.unroller, head, batch, setup.eval_levels)
            # The head's first input is the text's second token, so the first token is dropped.
            in_answer = setup.batcher.as_read(sample).answered[1:].tolist()
            totals_by_text.append(replay_chain(accepted, in_answer, setup.eval_levels))
            bar.update()
    return totals_by_text

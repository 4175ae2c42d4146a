"""Choose among the readings of an ambiguous head config, by trying each on a short text.

Some published configs do not settle how their head is to be run. For example, a config lists the
*taps*, the target's layers whose hidden states the head reads, but may mean either the inputs or
the outputs of those layers. Each possible meaning is a *reading*. A wrong reading loads without an
error and merely drafts badly, so the only way to tell is to draft with each. The target writes a
short answer, and the reading whose drafts best match the target's distribution wins.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from eagle.core.drafter import Committed
from eagle.core.target import encoded_inputs_of, prefill_text
from eagle.drafters.sample_text import sample_text
from eagle.heads.base import HeadDrafter
from eagle.heads.storage import StoredHead
from eagle.models.loaded import Models
from eagle.text.token_prompt import TokenPrompt

_CHAIN_LEVELS = 3

# A head counts as trained if it gives the target's best token at least this many times the
# probability that a uniform guess would.
_MIN_GAIN_OVER_UNIFORM = 5

_log = logging.getLogger(__name__)


class _Score(NamedTuple):
    """How well a head's drafts match the target, on average over a text."""

    log_probability: float
    """The head's log-probability of the next token, in expectation under the target."""
    best_token_probability: float
    """The probability that the head gives the target's likeliest token."""


@torch.inference_mode()
def best_reading(
    models: Models, head: StoredHead, load: Callable[[StoredHead], HeadDrafter]
) -> StoredHead:
    """Return `head` with the meaning of its config that best predicts the target's own text."""
    readings = head.readings  # The default meaning of the config comes first.
    if len(readings) > 1 and models.host:
        # Without any reading that the server's taps allow, the default one leads to a clear error.
        shape = models.target.shape
        possible = [
            reading for reading in readings if models.host.gives(reading.config.taps_in(shape))
        ]
        readings = possible or readings[:1]
    if len(readings) == 1:
        return readings[0]

    with models.lock:
        prompt, answer = sample_text(models)
        scores = [_score(models, load(reading), prompt, answer) for reading in readings]
    best = max(range(len(readings)), key=lambda index: scores[index].log_probability)

    # The scores of an untrained head differ only by chance, so such a head keeps the default
    # reading.
    min_probability = _MIN_GAIN_OVER_UNIFORM / head.config.draft_vocab_size
    is_trained = scores[best].best_token_probability > min_probability
    chosen = readings[best] if is_trained else readings[0]

    _log.info(
        "%s can be read in %d ways; on a short text, this one is best: %s",
        head.name,
        len(readings),
        _describe(chosen, models),
    )
    return chosen


def _describe(head: StoredHead, models: Models) -> str:
    """Describe a reading for the log: its taps, and any other settings that it changes."""
    taps = list(head.config.taps_in(models.target.shape))
    # Config formats keep the taps under different keys, so that entry is recognized by its value.
    other_settings = [f"{key} {value}" for key, value in head.reading.items() if value != taps]
    return ", ".join([f"taps {taps}", *other_settings])


def _score(models: Models, drafter: HeadDrafter, prompt: TokenPrompt, answer: list[int]) -> _Score:
    """Measure how well the head predicts the target along `answer`.

    Each token of the answer serves in turn as the root of a chain of `_CHAIN_LEVELS` guesses. After
    each guess, the head is fed the answer's true next token.
    """
    decoder = models.decoder
    text = torch.tensor(prompt.tokens + answer)
    if models.host:
        features = models.host.features([text.tolist()], drafter.taps, is_trial=True)[0][None]
    else:
        inputs = encoded_inputs_of(decoder, prompt)
        features = prefill_text(decoder, text, inputs, drafter.taps).features
    tokens = text[None].to(features.device)

    target_logits = decoder.logits(features)[0].float()
    if drafter.ids is not None:  # The head drafts only a part of the vocabulary.
        target_logits = target_logits[:, drafter.ids]
    target_probs = target_logits.softmax(-1)  # [positions, draft vocab]

    drafting = drafter.start(rows=1, capacity=len(text))
    chain_parent = torch.zeros_like(tokens[:, :1])  # In a chain, every parent is node 0.
    num_committed = 0
    draft_scores = []
    for root in range(len(prompt), len(text) - _CHAIN_LEVELS):
        committed = Committed(
            counts=[root - num_committed],
            tokens=tokens[:, num_committed:root],
            next_tokens=tokens[:, num_committed + 1 : root + 1],
            features=features[:, num_committed:root],
        )
        drafting.advance(committed)
        num_committed = root

        for position in range(root, root + _CHAIN_LEVELS):
            log_q = drafting.guess().log_probabilities.flatten()
            p = target_probs[position]
            draft_scores.append([p @ log_q, log_q[p.argmax()].exp()])
            drafting.descend(chain_parent, tokens[:, position + 1, None])

    log_probability, best_token_probability = torch.tensor(draft_scores).mean(0).tolist()
    return _Score(log_probability, best_token_probability)

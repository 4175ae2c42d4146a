"""Settle a head's config that can be read in several ways, by trying each on a short text."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from eagle.acceptance.exact import ExactRule
from eagle.core.drafter import Committed
from eagle.core.records import Request
from eagle.core.target import encoded_inputs_of, prefill_text
from eagle.engine.engine import Engine
from eagle.engine.stops import Stops
from eagle.heads.base import HeadDrafter
from eagle.heads.storage import StoredHead
from eagle.models.loaded import Models
from eagle.options import SamplingParams
from eagle.text.token_prompt import TokenPrompt

_QUESTION = "Explain how a bicycle's gears work, and then describe a ride through a town."
_TOKENS, _LEVELS = 96, 3
_OVER_CHANCE = 5  # A trained head gives the right token at least this many times its even share.
_log = logging.getLogger(__name__)


class _Score(NamedTuple):
    log_probability: float  # The drafts' mean, under the target's distribution.
    of_the_best_token: float  # The mean probability that the drafts give the target's best token.


@torch.inference_mode()
def best_reading(
    models: Models, head: StoredHead, load: Callable[[StoredHead], HeadDrafter]
) -> StoredHead:
    """Return the reading that best predicts a text which the target itself writes."""
    usual, *others = readings = head.readings
    if not others:
        return usual
    with models.lock:
        prompt, answer = _own_text(models)
        scores = [_score(models, load(each), prompt, answer) for each in readings]
    best = max(range(len(scores)), key=lambda n: scores[n].log_probability)
    # An untrained head does no better than chance, and its differences mean nothing.
    has_learnt = scores[best].of_the_best_token > _OVER_CHANCE / head.config.draft_vocab_size
    chosen = readings[best if has_learnt else 0]
    taps = list(chosen.config.taps_in(models.target.shape))
    rest = "".join(f", {key} {value}" for key, value in chosen.reading.items() if value != taps)
    message = "%s can be read in %d ways; on a short text, this one is best: taps %s%s"
    _log.info(message, head.name, len(readings), taps, rest)
    return chosen


def _own_text(models: Models) -> tuple[TokenPrompt, list[int]]:
    """Return a prompt and its answer. Sampling keeps a small target from repeating itself."""
    target, context = models.target, models.stops.context_length
    prompt = target.short_prompt(TokenPrompt([1]), 1)
    if target.has_tokenizer and not target.needs_inputs and target.chat.tokenizer.chat_template:
        question = target.chat.prompt([{"role": "user", "content": _QUESTION}])
        prompt = TokenPrompt(question.tokens[-context // 4 :])
    engine = Engine(models.decoder, None, ExactRule(), Stops(context))
    sampling = SamplingParams(_TOKENS, temperature=0.7, seed=0)
    (answer,) = engine.generate([Request.of(prompt, sampling)])
    return answer.request.token_prompt, answer.tokens


def _score(models: Models, drafter: HeadDrafter, prompt: TokenPrompt, answer: list[int]) -> _Score:
    """Draft a chain along the answer from each of its tokens."""
    decoder, text = models.decoder, torch.tensor(prompt.tokens + answer)
    features = prefill_text(
        decoder, text, encoded_inputs_of(decoder, prompt), drafter.taps
    ).features
    logits = decoder.logits(features)[0].float()
    wanted = (logits if drafter.ids is None else logits[:, drafter.ids]).softmax(-1)
    tokens, drafting, scores = text[None].to(features.device), drafter.start(1, len(text)), []
    root, start = torch.zeros_like(tokens[:, :1]), 0
    for end in range(len(prompt), len(text) - _LEVELS):
        drafting.advance(
            Committed(
                counts=[end - start],
                tokens=tokens[:, start:end],
                next_tokens=tokens[:, start + 1 : end + 1],
                features=features[:, start:end],
            )
        )
        for place in range(end, end + _LEVELS):
            guess = drafting.guess().log_probabilities.flatten()
            scores.append([wanted[place] @ guess, guess[wanted[place].argmax()].exp()])
            drafting.descend(root, tokens[:, place + 1, None])
        start = end
    return _Score(*torch.tensor(scores).mean(0).tolist())

"""Record the target's log-probabilities of an answer and of a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import Generation, TokenScore
from eagle.core.sampling import MIN_TEMPERATURE
from eagle.core.tensors import to_device


class Scores(NamedTuple):
    """The target's log-probabilities at some positions of each row.

    The positions cover either a prompt's tokens or the tokens that a step has just emitted.
    """

    token_log_probabilities: Tensor
    """[rows, positions] The log-probability of the token that stands at each position."""
    top_ids: Tensor
    """[rows, positions, top_logprobs] The likeliest tokens at each position."""
    top_values: Tensor
    """[rows, positions, top_logprobs] The log-probabilities of those tokens."""

    @staticmethod
    def of(logits: Tensor, tokens: Tensor, top_logprobs: int) -> "Scores":
        """Score `tokens` [rows, positions] under `logits` [rows, positions, vocab]."""
        log_probabilities = logits.float().log_softmax(-1)
        top_values, top_ids = log_probabilities.topk(min(top_logprobs, logits.shape[2]))
        token_log_probabilities = log_probabilities.gather(2, tokens[..., None])[..., 0]
        return Scores(token_log_probabilities, top_ids, top_values)

    def of_row(self, row: int, count: int, top_logprobs: int) -> list[TokenScore]:
        """Return a row's first `count` scores, each with its `top_logprobs` likeliest tokens."""
        log_probabilities = self.token_log_probabilities[row, :count].tolist()
        top_ids = self.top_ids[row, :count, :top_logprobs].tolist()
        top_values = self.top_values[row, :count, :top_logprobs].tolist()
        positions = zip(log_probabilities, top_ids, top_values, strict=True)
        return [
            TokenScore(log_probability, dict(zip(ids, values, strict=True)))
            for log_probability, ids, values in positions
        ]


def top_logprobs_wanted(answers: Sequence[Generation], *, scores_every_answer: bool) -> int | None:
    """Return the largest `logprobs` that any request asks for, or None if nothing is scored.

    If no request asks but the engine `scores_every_answer`, the result is 0: each token is scored,
    without any alternatives.
    """
    asked = [answer.request.logprobs for answer in answers if answer.request.logprobs is not None]
    if asked:
        return max(asked)
    return 0 if scores_every_answer else None


def tempered(logits: Tensor, answers: Sequence[Generation]) -> Tensor:
    """Divide each row of `logits` [rows, positions, vocab] by its temperature, if it asks."""
    temperatures = []
    for answer in answers:
        request = answer.request
        is_tempered = request.logprobs_follow_temperature and request.sampling.temperature > 0
        temperatures.append(
            max(request.sampling.temperature, MIN_TEMPERATURE) if is_tempered else 1
        )
    if all(temperature == 1 for temperature in temperatures):
        return logits
    return logits.float() / to_device(temperatures, logits.device, torch.float32)[:, None, None]


def add_scores(answer: Generation, scores: Scores, row: int, count: int) -> None:
    """Record the scores of the `count` tokens that an answer has just emitted."""
    token_scores = scores.of_row(row, count, answer.request.logprobs or 0)
    added = sum(score.log_probability for score in token_scores)
    answer.log_probability = (answer.log_probability or 0.0) + added
    if answer.request.logprobs is not None:
        answer.token_scores += token_scores


def score_prompt(answer: Generation, logits: Tensor, start: int) -> None:
    """Score a part of the prompt. `logits[i]` follows the prompt's token `start + i`."""
    next_tokens = answer.request.prompt[start + 1 :][: len(logits)]
    count = len(next_tokens)
    top_logprobs = answer.request.logprobs or 0
    tokens = to_device([next_tokens], logits.device)
    scores = Scores.of(logits[None, :count], tokens, top_logprobs)
    answer.prompt_scores[start:] = scores.of_row(0, count, top_logprobs)

"""The target's log-probabilities of an answer and of a prompt. None of this is timed."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from eagle.core.records import Generation, TokenScore
from eagle.core.tensors import to_device


class Scores(NamedTuple):
    """The target's log-probabilities at n positions of each row."""

    own: Tensor  # [rows, n] Those of the emitted tokens.
    ids: Tensor  # [rows, n, k] The likeliest tokens.
    values: Tensor

    @staticmethod
    def of(logits: Tensor, tokens: Tensor, likeliest: int) -> "Scores":
        scores = logits.float().log_softmax(-1)
        values, ids = scores.topk(min(likeliest, scores.shape[2]))
        return Scores(scores.gather(2, tokens[..., None])[..., 0], ids, values)

    def of_row(self, row: int, count: int, likeliest: int | None) -> list[TokenScore]:
        best = (each[row, :count, : likeliest or 0].tolist() for each in (self.ids, self.values))
        return [
            TokenScore(own, dict(zip(ids, values, strict=True)))
            for own, ids, values in zip(self.own[row, :count].tolist(), *best, strict=True)
        ]


def wanted_scores(answers: Sequence[Generation], *, scores: bool) -> int | None:
    """Return how many of the likeliest tokens are scored. None means that nothing is."""
    asked = [each.request.logprobs for each in answers if each.request.logprobs is not None]
    return max(asked, default=0 if scores else None)


def add_scores(answer: Generation, scores: Scores, row: int, count: int) -> None:
    own = scores.of_row(row, count, answer.request.logprobs)
    answer.log_probability = (answer.log_probability or 0.0) + sum(s.log_probability for s in own)
    if answer.request.logprobs is not None:
        answer.token_scores += own


def score_prompt(answer: Generation, logits: Tensor, start: int) -> None:
    """`logits` [n, vocab] are those after the prompt's tokens from `start` on."""
    following = answer.request.prompt[start + 1 :][: len(logits)]
    tokens, likeliest = to_device([following], logits.device), answer.request.logprobs
    scores = Scores.of(logits[None, : len(following)], tokens, likeliest or 0)
    answer.prompt_scores[start:] = scores.of_row(0, len(following), likeliest)

"""The target's log-probabilities of an answer and of a prompt. None of this is timed."""

from collections.abc import Sequence

from torch import Tensor

from eagle.core.records import Generation, TokenScore


def score_tokens(answers: Sequence[Generation], logits: Tensor, counts: Sequence[int]) -> None:
    """Score each answer's last `counts[row]` tokens, from their `logits` [rows, n, vocab]."""
    scored = [
        _scores(row[:count], answer.tokens[len(answer.tokens) - count :], answer.request.logprobs)
        for answer, row, count in zip(answers, logits, counts, strict=True)
    ]
    for answer, scores in zip(answers, scored, strict=True):
        total = sum(each.log_probability for each in scores)
        answer.log_probability = (answer.log_probability or 0.0) + total
        if answer.request.logprobs is not None:
            answer.token_scores += scores


def score_prompt(answer: Generation, logits: Tensor, start: int) -> None:
    """`logits` [n, vocab] are those after the prompt's tokens from `start` on."""
    following = answer.request.prompt[start + 1 :][: len(logits)]
    scores = _scores(logits[: len(following)], following, answer.request.logprobs)
    answer.prompt_scores[start:] = scores


def _scores(logits: Tensor, tokens: Sequence[int], likeliest: int | None) -> list[TokenScore]:
    log_probabilities = logits.float().log_softmax(-1)
    own = log_probabilities[list(range(len(tokens))), list(tokens)].tolist()
    if not likeliest:
        return [TokenScore(value, {}) for value in own]
    values, ids = log_probabilities.topk(min(likeliest, logits.shape[1]))
    rows = zip(own, ids.tolist(), values.tolist(), strict=True)
    return [TokenScore(value, dict(zip(*best, strict=True))) for value, *best in rows]

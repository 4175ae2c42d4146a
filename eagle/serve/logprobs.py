"""Put scored tokens in the two shapes of OpenAI's `logprobs`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from eagle.core.records import Generation, TokenScore
from eagle.models.answer_reading import ScoredToken
from eagle.text.detokenizer import Detokenizer, TokenTable

_LOWEST = -9999.0  # JSON has no infinity.


def scored_prompt(table: TokenTable, generation: Generation, text: str) -> list[ScoredToken]:
    """A token that the prompt's `text` does not spell, such as a start token, adds no text."""
    detokenizer, scored, place = Detokenizer(table), [], 0
    scores = [None, *generation.prompt_scores]
    for token, score in zip(generation.request.prompt, scores, strict=False):
        piece = detokenizer.step(token)
        scored.append(ScoredToken(token, piece if text.startswith(piece, place) else "", score))
        place += len(scored[-1].text)
    return scored


def of_completion(table: TokenTable, scored: Sequence[ScoredToken], offset: int) -> dict[str, Any]:
    """`offset` is the length of the choice's text before these tokens."""

    def likeliest(token: int, score: TokenScore) -> dict[str, float]:
        named: dict[str, float] = {}  # Of two tokens with one name, the likelier one stays.
        for each, value in [*score.likeliest.items(), (token, score.log_probability)]:
            named.setdefault(_name(table, each), _finite(value))
        return named

    return {
        "tokens": [_name(table, each.token) for each in scored],
        "token_logprobs": [score and _finite(score.log_probability) for _, _, score in scored],
        "top_logprobs": [score and likeliest(token, score) for token, _, score in scored],
        "text_offset": [*accumulate((len(each.text) for each in scored), initial=offset)][:-1],
    }


def of_chat(table: TokenTable, scored: Sequence[ScoredToken]) -> dict[str, Any]:
    def entry(token: int, value: float) -> dict[str, Any]:
        name = _name(table, token)
        data = table.fragment(token) or name.encode()
        return {"token": name, "logprob": _finite(value), "bytes": list(data)}

    content = [
        entry(token, score.log_probability)
        | {"top_logprobs": [entry(*pair) for pair in score.likeliest.items()]}
        for token, _, score in scored
        if score
    ]
    return {"content": content}


def _name(table: TokenTable, token: int) -> str:
    """Return a token's text after a word. A part of a character is named by its bytes."""
    if fragment := table.fragment(token):
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in fragment)
    return Detokenizer(table, table.word).step(token)


def _finite(value: float) -> float:
    return value if value > _LOWEST else _LOWEST

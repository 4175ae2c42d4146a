"""Shape scored tokens as OpenAI's `logprobs`, which differs between completions and chats."""

from collections.abc import Sequence
from typing import Any

from eagle.core.records import Generation, TokenScore
from eagle.models.answer_reading import ScoredToken
from eagle.text.detokenizer import Detokenizer, TokenTable

_LOWEST_LOGPROB = -9999.0  # This stands for minus infinity, which JSON cannot hold.


def scored_prompt(table: TokenTable, generation: Generation, text: str) -> list[ScoredToken]:
    """Return the prompt's tokens, each with its score and its piece of the prompt's `text`.

    A token that does not appear in `text`, such as a BOS token, gets an empty piece.
    """
    detokenizer = Detokenizer(table)
    scores = [None, *generation.prompt_scores]  # Nothing predicts the first token.
    scored = []
    text_offset = 0
    for token, score in zip(generation.request.prompt, scores, strict=False):
        piece = detokenizer.step(token)
        if not text.startswith(piece, text_offset):
            piece = ""
        scored.append(ScoredToken(token, piece, score))
        text_offset += len(piece)
    return scored


def of_completion(table: TokenTable, scored: Sequence[ScoredToken], offset: int) -> dict[str, Any]:
    """Return a completion's `logprobs`. `offset` counts the characters before these tokens."""
    logprobs: dict[str, Any] = {
        "tokens": [],
        "token_logprobs": [],
        "top_logprobs": [],
        "text_offset": [],
    }
    for token, text, score in scored:
        logprobs["tokens"].append(_token_name(table, token))
        logprobs["token_logprobs"].append(_finite(score.log_probability) if score else None)
        logprobs["top_logprobs"].append(_top_logprobs(table, token, score) if score else None)
        logprobs["text_offset"].append(offset)
        offset += len(text)
    return logprobs


def of_chat(table: TokenTable, scored: Sequence[ScoredToken]) -> dict[str, Any]:
    """Return a chat completion's `logprobs`."""
    content = []
    for token, _, score in scored:
        if score is None:
            continue
        entry = _chat_entry(table, token, score.log_probability)
        entry["top_logprobs"] = [
            _chat_entry(table, alternative, logprob)
            for alternative, logprob in score.likeliest.items()
        ]
        content.append(entry)
    return {"content": content}


def _top_logprobs(table: TokenTable, token: int, score: TokenScore) -> dict[str, float]:
    """Map the text of `token`, and of each of the likeliest tokens, to its log-probability.

    If two tokens have the same text, the likelier token is kept.
    """
    by_name: dict[str, float] = {}
    for candidate, logprob in [*score.likeliest.items(), (token, score.log_probability)]:
        by_name.setdefault(_token_name(table, candidate), _finite(logprob))
    return by_name


def _chat_entry(table: TokenTable, token: int, logprob: float) -> dict[str, Any]:
    name = _token_name(table, token)
    token_bytes = table.fragment(token) or name.encode()
    return {"token": name, "logprob": _finite(logprob), "bytes": list(token_bytes)}


def _token_name(table: TokenTable, token: int) -> str:
    """Return a token's text. It is decoded as if after a word, to keep any leading space.

    A token that holds only part of a character is named by its bytes, as in `bytes:\\xe7`.
    """
    fragment = table.fragment(token)
    if fragment:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in fragment)
    dummy_word_ids = table.word
    return Detokenizer(table, context=dummy_word_ids).step(token)


def _finite(logprob: float) -> float:
    """Raise `logprob` to at least `_LOWEST_LOGPROB`, so that JSON can hold it."""
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB

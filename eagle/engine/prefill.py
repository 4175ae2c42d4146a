"""Run prompts in groups of similar length, and skip what a prefix cache already holds."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.records import Generation, Request
from eagle.core.source import Encoded, SourcedPrompt
from eagle.core.target import Cache, Decoder, EncoderDecoder, TargetOutput
from eagle.utils.sequences import common_prefix_length

_FREE_PADDING = 32  # This many padding tokens cost about as much as one more forward pass.


def group_by_length(rows: Sequence[Generation]) -> Iterator[list[Generation]]:
    """Split `rows` so that little of a group's prefill is padding."""
    group: list[Generation] = []
    counts: list[int] = []
    sized = sorted(((_fresh(row.request), row) for row in rows), key=lambda pair: -pair[0])
    for count, row in sized:
        tokens = sum(counts) + count
        if group and counts[0] * (len(group) + 1) - tokens > _FREE_PADDING + tokens // 8:
            yield group
            group, counts = [], []
        group.append(row)
        counts.append(count)
    if group:
        yield group


def encode(target: Decoder, prompt: Sequence[int], last: int | None = None) -> list[Encoded]:
    """Run the target's encoder. The list is empty if the prompt has no source."""
    is_sourced = isinstance(prompt, SourcedPrompt)
    return [cast(EncoderDecoder, target).encode(prompt, last)] if is_sourced else []  # type: ignore[arg-type]


def attend_to(target: Decoder, cache: Cache, encoded: Sequence[Encoded]) -> None:
    if encoded:
        cast(EncoderDecoder, target).attend_to(cache, encoded)


def read_text(
    target: Decoder, tokens: Tensor, encoded: Sequence[Encoded], taps: Sequence[int] = ()
) -> TargetOutput:
    """Run the target once over one whole text [length]."""
    cache = target.new_cache(1)
    attend_to(target, cache, encoded)
    return target.prefill(tokens[None].to(target.device), [len(tokens)], cache, taps)


def prefill(
    target: Decoder, requests: Sequence[Request], cache: Any, taps: Sequence[int]
) -> TargetOutput:
    """Return what `Decoder.prefill` would return for the whole prompts."""
    fresh: list[Tensor] = []
    known: dict[int, Tensor] = {}
    for row, request in enumerate(requests):
        reused = reusable(request)
        fresh.append(torch.tensor(request.prompt[reused:], device=target.device))
        if reused and request.prefix:
            cache.restore(row, request.prefix.cache, reused)
            known[row] = request.prefix.features[:reused]
    counts = list(map(len, fresh))
    features, logits = target.prefill(pad_sequence(fresh, batch_first=True), counts, cache, taps)
    if known:
        rows = [each[:count] for each, count in zip(features, counts, strict=True)]
        whole = [torch.cat([known.get(row, each[:0]), each]) for row, each in enumerate(rows)]
        features = pad_sequence(whole, batch_first=True)
    return TargetOutput(features, logits)


def reusable(request: Request) -> int:
    """Count the prompt's cached tokens. The last token always runs, to give its logits."""
    prefix = request.prefix
    return (
        common_prefix_length(prefix.tokens, request.prompt[:-1]) if prefix and prefix.cache else 0
    )


def _fresh(request: Request) -> int:
    return len(request.prompt) - reusable(request)

"""Run a target's encoder, and run a target over a whole text outside the engine."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from eagle.core.source import Encoded, SourcedPrompt
from eagle.core.target import Cache, Decoder, EncoderDecoder, TargetOutput


def encode(target: Decoder, prompt: Sequence[int]) -> list[Encoded]:
    """Run the target's encoder. The list is empty if the prompt has no source."""
    if isinstance(prompt, SourcedPrompt):
        return [cast(EncoderDecoder, target).encode(prompt)]
    return []


def attend_to(target: Decoder, cache: Cache, encoded: Sequence[Encoded]) -> None:
    if encoded:
        cast(EncoderDecoder, target).attend_to(cache, encoded)


def read_text(
    target: Decoder, tokens: Tensor, encoded: Sequence[Encoded], taps: Sequence[int] = ()
) -> TargetOutput:
    """Run the target once over one whole text [length]."""
    cache = target.new_cache(1, len(tokens))
    attend_to(target, cache, encoded)
    return target.prefill(
        tokens[None].to(target.device, non_blocking=True), [len(tokens)], cache, taps
    )

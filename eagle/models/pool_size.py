"""Work out the size of the pool: how many tokens all the requests together may keep in cache."""

import math
from collections.abc import Mapping

from eagle.backends.devices import hardware_of
from eagle.backends.hardware import Hardware
from eagle.core.pages import ModelPages, with_spare_room
from eagle.core.target import Decoder
from eagle.engine.pool import PoolLimits

_MAX_DEFAULT_TOKENS = 2**21
# The pool also keeps the target's hidden states for a drafter. Room is left for this many per
# token, which is what an EAGLE-3 head reads.
_HIDDEN_STATES_PER_TOKEN = 4


def bytes_per_token(decoder: Decoder) -> int:
    """Return the memory that a decoder may need for each token of a pool.

    The pool charges a text's recurrent states as `state_tokens` tokens. But the states are stored
    apart from the keys and values, and neither store ever shrinks. Long texts can grow the store of
    keys and values to the pool's limit, and many short texts can do the same to the store of
    states. So each token needs memory in both.
    """
    if not decoder.state_tokens:
        return decoder.token_bytes
    return decoder.token_bytes + math.ceil(decoder.state_bytes / decoder.state_tokens)


def size_pool(
    decoder: Decoder,
    drafter_caches: Mapping[ModelPages, int],
    hidden_state_bytes: int,
    cache_tokens: int | None,
) -> PoolLimits:
    """Return the pool's limits. Also cap the caches of the target and the drafters at that size.

    `drafter_caches` holds the bytes that each drafter caches for a token, and `cache_tokens` is the
    value of `--cache-tokens`. `hidden_state_bytes` is the size of one of the target's hidden
    states. The pool keeps a few hidden states for each token, for a drafter to read.
    """
    hardware = hardware_of(decoder.device)
    if cache_tokens:
        tokens = cache_tokens
    else:
        cache_bytes = bytes_per_token(decoder) + sum(drafter_caches.values())
        feature_bytes = _HIDDEN_STATES_PER_TOKEN * hidden_state_bytes
        tokens = _tokens_that_fit(hardware, cache_bytes + feature_bytes)

    for pages in (decoder.pages, *drafter_caches):
        if pages is not None:
            pages.pool_tokens = tokens

    # The whole pool is reserved at once if the user chose its size, or if reserving is free until
    # the memory is written, as on a CPU. Otherwise the pool grows as it fills.
    reserves_at_once = bool(cache_tokens) or hardware.backs_memory_lazily
    return PoolLimits(tokens, reserved=with_spare_room(tokens) if reserves_at_once else 0)


def _tokens_that_fit(hardware: Hardware, token_bytes: int) -> int:
    pool_bytes = hardware.cache_share * hardware.available_memory()
    return min(int(pool_bytes / token_bytes), _MAX_DEFAULT_TOKENS)

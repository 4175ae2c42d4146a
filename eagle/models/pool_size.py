"""Work out how many tokens the cache's pool may hold, from what the loaded models cache."""

import math
from collections.abc import Mapping

from eagle.backends.devices import hardware_of
from eagle.backends.hardware import Hardware
from eagle.core.pages import ModelPages, with_spare_room
from eagle.core.target import Decoder
from eagle.engine.pool import PoolLimits

_MAX_DEFAULT_TOKENS = 2**21
# The pool also keeps the hidden states that a drafter reads. An EAGLE-3 head reads this many for
# each token.
_HIDDEN_STATES_PER_TOKEN = 4


def bytes_per_token(decoder: Decoder) -> int:
    """Return the memory that a decoder may need for each token of a pool.

    A pool counts recurrent states as tokens, but they lie in a store of their own, and no store
    shrinks. Long texts may fill one store and many short texts the other, so both are counted.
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
    """Return the pool's limits, and hold the stores of the target and the drafters to them.

    `drafter_caches` holds the bytes that each drafter caches for a token, and `cache_tokens` is the
    value of `--cache-tokens`.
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

    # Where reserved memory is really taken, a pool of the default size grows only as it fills.
    reserves_at_once = bool(cache_tokens) or hardware.backs_memory_lazily
    return PoolLimits(tokens, reserved=with_spare_room(tokens) if reserves_at_once else 0)


def _tokens_that_fit(hardware: Hardware, token_bytes: int) -> int:
    pool_bytes = hardware.cache_share * hardware.available_memory()
    return min(int(pool_bytes / token_bytes), _MAX_DEFAULT_TOKENS)

"""Find out whether a model takes its tokens' positions from the length of its cache.

The nodes of a tree lie one after another in the cache, while their positions follow their depth, so
a tree needs a model that believes the `position_ids` it is given. Llama 4 mostly does, but it
scales its queries by the cache's length, and only from the 8,192nd token on. No short text shows
that. So the model runs a short text twice with the same `position_ids`, and the second time its
cache claims to hold almost a whole context.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from eagle.models.hf.decoder import HfDecoder
from eagle.models.hf.logit_errors import FINEST_ERROR, logit_error, with_fixed_experts

_TOKENS = 8
_NOISE_MARGIN = 4  # A difference counts if it is this many times that between two equal runs.


class _ClaimingCache(DynamicCache):  # type: ignore[misc]
    """An empty cache that reports another length to the model, though not to its masks."""

    def __init__(self, config: Any, claimed_length: int) -> None:
        super().__init__(config=config)
        self._claimed_length = claimed_length
        self.was_asked = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_asked = True
        return self._claimed_length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


@torch.inference_mode()
def reads_positions_from_cache(decoder: HfDecoder) -> bool:
    if decoder.cache_argument is None:
        return False
    positions = torch.arange(min(_TOKENS, decoder.positions), device=decoder.device)[None]

    def logits_with(cache: _ClaimingCache) -> Tensor:
        with with_fixed_experts():
            output = decoder.model(
                input_ids=positions % decoder.vocab_size,
                position_ids=positions,
                attention_mask=torch.ones_like(positions),
                use_cache=True,
                **{str(decoder.cache_argument): cache},
            )
        return output.logits[0]

    truthful_cache = _ClaimingCache(decoder.config, 0)
    reference = logits_with(truthful_cache)
    if not truthful_cache.was_asked:
        return False
    far_length = decoder.positions - positions.shape[1]
    error = logit_error(logits_with(_ClaimingCache(decoder.config, far_length)), reference)
    noise = logit_error(logits_with(_ClaimingCache(decoder.config, 0)), reference)
    return error > max(FINEST_ERROR, _NOISE_MARGIN * noise)

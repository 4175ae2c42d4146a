"""Find out whether a model takes its tokens' positions from the length of its cache.

The nodes of a tree lie one after another in the cache, while their positions follow their depth. So
a tree needs a model that uses the `position_ids` it is given. Llama 4 mostly does, but from the
8,192nd token on it scales its queries by the cache's length. No short text would reveal that. So
the check runs one short text with the same `position_ids` on two empty caches. One cache reports
its true length, and the other claims to be almost full.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from eagle.backends.logit_errors import MIN_TOLERANCE, logit_error, with_fixed_experts
from eagle.models.hf.model import HfModel

_TOKENS = 8
# A difference counts only if it is this many times the difference between two identical runs.
_NOISE_MARGIN = 4


class _ClaimingCache(DynamicCache):  # type: ignore[misc]
    """An empty cache that reports `claimed_length` as its length. Masks still get true sizes."""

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
def reads_positions_from_cache(hf: HfModel) -> bool:
    """Return whether the model's logits depend on its cache's length, given `position_ids`."""
    if hf.cache_argument is None:
        return False
    positions = torch.arange(min(_TOKENS, hf.max_positions), device=hf.device)[None]

    truthful_cache = _ClaimingCache(hf.config, 0)
    reference = _logits_with(hf, positions, truthful_cache)
    if not truthful_cache.was_asked:
        return False

    far_length = hf.max_positions - positions.shape[1]
    far_logits = _logits_with(hf, positions, _ClaimingCache(hf.config, far_length))
    repeated_logits = _logits_with(hf, positions, _ClaimingCache(hf.config, 0))
    noise = logit_error(repeated_logits, reference)
    return logit_error(far_logits, reference) > max(MIN_TOLERANCE, _NOISE_MARGIN * noise)


def _logits_with(hf: HfModel, positions: Tensor, cache: _ClaimingCache) -> Tensor:
    """Return the logits [tokens, vocab] of a short text at `positions` [1, tokens], on `cache`."""
    token_ids = positions % hf.vocab_size  # Any ids will do, if they are the same in every call.
    # The choice of experts is fixed, so that rounding cannot send a token to another expert.
    with with_fixed_experts():
        output = hf.model(
            input_ids=token_ids,
            position_ids=positions,
            attention_mask=torch.ones_like(positions),
            use_cache=True,
            **{str(hf.cache_argument): cache},
        )
    return output.logits[0]

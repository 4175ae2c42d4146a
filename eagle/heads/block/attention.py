"""What a block attends to: the context before its root, and its own slots."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.tree_mask import TreeMask
from eagle.heads.block.config import BlockConfig
from eagle.nn.cache import CachedAttention, KVCache

KeysAndValues = tuple[Tensor, Tensor]  # Each is [rows, kv_heads, tokens, head_dim].
_QUERIES = 128  # Blocks attend in groups of about this many slots, which keeps the masks small.


class CachedBlockAttention:
    """In decoding, each row has one block. The cache holds the context."""

    def __init__(self, config: BlockConfig, cache: KVCache) -> None:
        chain = TreeMask.causal(len(cache.lengths), config.block_size, cache.lengths.device)
        masks = {True: chain, False: TreeMask(chain.depths, torch.ones_like(chain.visible))}
        by_kind = {causal: CachedAttention(cache, masks[causal]) for causal in {*config.causal}}
        self._of_layers = [by_kind[causal] for causal in config.causal]
        self.positions = self._of_layers[0].positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._of_layers[layer](layer, query, key, value)


class AnchoredAttention:
    """In training, a block starts at each of the `anchors` [rows, blocks] of a whole text."""

    def __init__(
        self, config: BlockConfig, anchors: Tensor, context: Sequence[KeysAndValues]
    ) -> None:
        self._config, self._context = config, context
        self._slots = torch.arange(config.block_size, device=anchors.device).repeat(
            anchors.shape[1]
        )
        self._roots = anchors.repeat_interleave(config.block_size, 1)
        self.positions = self._roots + self._slots

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        step = max(1, _QUERIES // self._config.block_size) * self._config.block_size
        parts, groups = [], query.shape[1] // key.shape[1]
        for start in range(0, query.shape[2], step):
            part = slice(start, start + step)
            length = int(self._roots[:, part].max())
            keys, values = (
                torch.cat([earlier[:, :, :length], own[:, :, part]], 2).repeat_interleave(groups, 1)
                for earlier, own in zip(self._context[layer], (key, value), strict=True)
            )
            visible = self._visible(layer, part, length)[:, None]
            parts.append(F.scaled_dot_product_attention(query[:, :, part], keys, values, visible))
        return torch.cat(parts, 2)

    def _visible(self, layer: int, part: slice, length: int) -> Tensor:
        slots, roots = self._slots[part], self._roots[:, part, None]
        earlier = torch.arange(length, device=slots.device)
        context = earlier < roots
        if window := self._config.shape.windows[layer]:
            context &= self.positions[:, part, None] - earlier < window
        blocks = (slots == 0).cumsum(0)
        own = blocks[:, None] == blocks
        if self._config.causal[layer]:
            own &= slots[:, None] >= slots
        return torch.cat([context, own.expand(len(roots), -1, -1)], 2)

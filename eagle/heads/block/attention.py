"""What a block attends to: the context before its root, and its own slots."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eagle.core.tree_mask import TreeMask
from eagle.heads.block.config import BlockConfig
from eagle.nn.cache import KVCache
from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues


class CachedBlockAttention:
    """In decoding, each row has one block. The cache holds the context."""

    def __init__(self, config: BlockConfig, cache: KVCache) -> None:
        chain = TreeMask.causal(len(cache.lengths), config.block_size, cache.lengths.device)
        masks = {True: chain, False: TreeMask(chain.depths, torch.ones_like(chain.visible))}
        by_kind = {causal: cache.attention(masks[causal]) for causal in {*config.causal}}
        self._of_layers = [by_kind[causal] for causal in config.causal]
        self.positions = self._of_layers[0].positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._of_layers[layer](layer, query, key, value)


class AnchoredAttention:
    """In training, a block follows each of the columns `starts` of whole texts."""

    def __init__(
        self,
        config: BlockConfig,
        packing: Packing,
        starts: Tensor,
        context: Sequence[KeysAndValues],
    ) -> None:
        self._config, self._packing, self._context = config, packing, context
        self._starts = starts.repeat_interleave(config.block_size)
        self._ahead = torch.arange(1, config.block_size + 1, device="cpu").repeat(len(starts))
        positions = packing.positions[self._starts] + self._ahead
        self.positions = positions[None].to(context[0][0].device, non_blocking=True)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        config = self._config
        ranges = self._packing.up_to(self._starts, self._ahead, config.shape.windows[layer])
        ranges = replace(ranges, group=config.block_size, is_causal=config.causal[layer])
        return self._packing.attention(query, ranges, self._context[layer], [(key, value)])

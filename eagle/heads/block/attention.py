"""The attention of a block, in decoding and in training.

A *block* is the root's token followed by mask tokens, and a *slot* is one place in it. A slot
attends to the *context*, which is the text before the root. It also attends to its own block: in a
causal layer to itself and the earlier slots, and in any other layer to all the slots.
"""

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
    """A block head's attention in decoding. Each row has one block, and its context is cached."""

    def __init__(self, config: BlockConfig, cache: KVCache) -> None:
        # Inside a CUDA graph, the batch may be padded to more rows than the cache has.
        rows = len(cache.per_row_tensors[0])
        causal_mask = TreeMask.causal(rows, config.block_size, cache.lengths.device)
        full_mask = TreeMask(causal_mask.depths, torch.ones_like(causal_mask.visible))

        # Layers with the same mask share one attention, so that each mask is prepared only once.
        by_causality = {}
        for is_causal in set(config.causal):
            by_causality[is_causal] = cache.attention(causal_mask if is_causal else full_mask)
        self._by_layer = [by_causality[is_causal] for is_causal in config.causal]
        # Both masks give the slots the same positions, so any layer's will do.
        self.positions = self._by_layer[0].positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attend = self._by_layer[layer]
        return attend(layer, query, key, value)


class AnchoredAttention:
    """A block head's attention in training, which runs many blocks end to end in one row.

    Each block starts from one column of the training texts, which is called its *anchor*. The
    block's context is the anchor's text, up to and including the anchor.
    """

    def __init__(
        self,
        config: BlockConfig,
        packing: Packing,
        anchors: Tensor,
        context: Sequence[KeysAndValues],
    ) -> None:
        """Prepare one block for each of the columns `anchors` [blocks], which are on the CPU.

        `context` holds each layer's keys and values for all columns of the packed row.
        """
        self._config = config
        self._packing = packing
        self._context = context

        # For every slot, store its block's anchor and its distance from that anchor. The distances
        # start at 1, because a block's root is the token after the anchor.
        self._slot_anchors = anchors.repeat_interleave(config.block_size)
        distances_in_block = torch.arange(1, config.block_size + 1, device="cpu")
        self._slot_distances = distances_in_block.repeat(len(anchors))

        first_layer_keys, _ = context[0]
        positions = packing.positions[self._slot_anchors] + self._slot_distances
        self.positions = positions[None].to(first_layer_keys.device, non_blocking=True)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        config = self._config
        window = config.shape.windows[layer]
        ranges = self._packing.ranges_up_to(self._slot_anchors, self._slot_distances, window)
        ranges = replace(ranges, group=config.block_size, is_causal=config.causal[layer])
        return self._packing.attention(query, ranges, self._context[layer], [(key, value)])

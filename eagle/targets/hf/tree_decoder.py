"""Run a transformers model on trees, with our cache, our positions and a 4D mask."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from eagle.core.target import TargetOutput
from eagle.core.tree_mask import TreeMask
from eagle.errors import require, some_of
from eagle.nn.slots import CacheLayout, SlotCache
from eagle.targets.hf.architecture import global_value
from eagle.targets.hf.decoder import HfDecoder


class TreeDecoder(HfDecoder):
    supports = "tree"

    def __init__(self, model: Any, positions: int) -> None:
        super().__init__(model, positions)
        require(self.cache_argument, "it takes no cache")
        self.windows = _windows(self.config)

    def new_cache(self, rows: int, capacity: int) -> "HfCache":
        return HfCache(rows, capacity, self.config.num_hidden_layers, self.device)

    def prefill(
        self, tokens: Tensor, counts: Sequence[int], cache: "HfCache", taps: Sequence[int] = ()
    ) -> TargetOutput:
        last, parts, logits = tokens.new_tensor(counts)[:, None] - 1, [], None
        for columns, mask in cache.chunks(counts):
            scored = last.clamp(columns.start, columns.stop - 1) - columns.start
            features, new = self._run(tokens[:, columns], mask, cache, taps, scored)
            logits = new if logits is None else new.where(last[:, None] >= columns.start, logits)
            parts.append(features)
        assert logits is not None
        return TargetOutput(torch.cat(parts, 1), logits)

    def verify(
        self, tokens: Tensor, mask: TreeMask, cache: "HfCache", taps: Sequence[int] = ()
    ) -> TargetOutput:
        return self._run(tokens, mask, cache, taps, None)

    def _run(
        self,
        tokens: Tensor,
        mask: TreeMask,
        cache: "HfCache",
        taps: Sequence[int],
        scored: Tensor | None,
    ) -> TargetOutput:
        layout, dtype = CacheLayout(cache, mask), self.model.dtype
        # The mask is additive, because eager attention silently misreads a boolean one. A 4D mask
        # replaces the model's sliding window, so it must include that window.
        masks = {
            kind: layout.additive_mask(window, dtype, torch.finfo(dtype).min)
            for kind, window in self.windows.items()
        }
        inputs = {
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            # A padding token's position may be past the end of a table of learned positions.
            "position_ids": layout.positions.clamp(max=self.positions - 1),
            "use_cache": True,
            str(self.cache_argument): cache.bound_to(layout),
        }
        return self.run(tokens, taps, scored, **inputs)[0]


def _windows(config: Any) -> dict[str, int | None]:
    """Return each layer type's window. The probe is too short to check a long window."""
    window = global_value(config, "sliding_window") or None
    known = {"full_attention": None, "sliding_attention": window}
    kinds = set(getattr(config, "layer_types", None) or ())
    own = (kinds - known.keys()) | ({"local"} & {*getattr(config, "attention_layers", ())})
    require(not own, f"it has {some_of(own)} layers")
    return {kind: known[kind] for kind in kinds} if kinds else {"any": window}


class HfCache(SlotCache):
    def __init__(self, rows: int, capacity: int, layers: int, device: torch.device) -> None:
        super().__init__(rows, capacity, device)
        self._layers = layers

    def bound_to(self, layout: CacheLayout) -> Any:
        """Return the object that one forward pass takes as its cache."""
        stores = (partial(self._store, index) for index in range(self._layers))
        return Cache(layers=[_Layer(each, layout, self._capacity) for each in stores])

    def _store(self, layer: int, kind: str, like: Tensor) -> Tensor:
        """Allocate a layer's store at its first use, with that layer's shape and device."""
        return self.reserve((layer, kind), like[None, None])[0, 0]


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    is_sliding = False  # Nothing is trimmed, because the mask applies the window.

    def __init__(
        self, store: Callable[[str, Tensor], Tensor], layout: CacheLayout, capacity: int
    ) -> None:
        super().__init__()
        self._store, self.layout, self._capacity = store, layout, capacity

    def lazy_initialization(self, key: Tensor, value: Tensor) -> None:
        self.keys, self.values = self._store("keys", key), self._store("values", value)
        self.is_initialized = True

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.lazy_initialization(key, value)
        slots, in_use = self.layout.slots.to(key.device)[:, None, :, None], self.layout.span
        keys, values = (
            store[: len(new), :, :in_use].scatter_(2, slots.expand_as(new), new)
            for store, new in ((self.keys, key), (self.values, value))
        )
        return keys, values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.layout.span, 0

    def get_seq_length(self) -> int:
        return self.layout.span - self.layout.slots.shape[1]

    def get_max_length(self) -> int:
        return self._capacity

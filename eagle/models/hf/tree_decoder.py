"""Run a transformers model on trees, with our cache, our positions and a 4D mask."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from eagle.backends.cpu.experts import ExpertTally
from eagle.core.pages import PAGE, ModelPages, PageStore
from eagle.core.target import ForwardBatch, ForwardOutput
from eagle.core.tree_mask import TreeMask
from eagle.errors import Unsupported, require, some_of
from eagle.models.hf.decoder import HfDecoder
from eagle.models.hf.mixers import Mixers
from eagle.nn.slots import CacheLayout, SlotCache


class TreeDecoder(HfDecoder):
    supports = "tree"
    shares_prefixes = True
    # Any other kind of layer keeps more than keys and values, or chooses among them.
    _KNOWN_LAYERS: tuple[str, ...] = ("full_attention", "sliding_attention", "chunked_attention")

    def __init__(self, model: Any, positions: int) -> None:
        super().__init__(model, positions)
        self.pages: ModelPages = ModelPages()
        self._tally = ExpertTally(model, self.device)
        self._layer_types = getattr(self.config, "layer_types", None) or ()
        # GPT-Neo lists its layers under another name, and masks the local ones by their slots.
        local = {"local"}.intersection(getattr(self.config, "attention_layers", ()))
        unknown = {*self._layer_types, *local}.difference(self._KNOWN_LAYERS)
        require(not unknown, f"it has {some_of(unknown)} layers", Unsupported)
        self._mixers = Mixers(model)
        self._survey = self._mixers.survey(self.device)

    @cached_property
    @torch.inference_mode()
    def token_bytes(self) -> int:  # type: ignore[override]
        """Only running a token shows what the layers cache. Latent attention caches no keys."""
        cache = SlotCache(PageStore(first_pages=1), 1, self.device)
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self.forward(
            ForwardBatch(tokens=token, cache=cache, mask=TreeMask.causal(1, 1, self.device))
        )
        return cache.store.page_bytes // PAGE

    def new_cache(self, rows: int, tokens: int = 0) -> SlotCache:
        return SlotCache(self.pages.store(tokens), rows, self.device)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.mask is None:
            output = self._prefill(batch)
        else:
            output = self._run(batch, batch.tokens, batch.mask, scored=None)
        if batch.wants_experts and (experts := self._tally.mean()) is not None:
            return output._replace(experts=experts[None])
        return output

    def _prefill(self, batch: ForwardBatch) -> ForwardOutput:
        """Run the prompts in chunks, and keep the logits of each row's last token."""
        last = batch.tokens.new_tensor(batch.counts)[:, None] - 1
        chunks: list[ForwardOutput] = []
        logits = None
        for columns, mask in batch.cache.chunks(batch.counts):
            scored = last.clamp(columns.start, columns.stop - 1) - columns.start
            chunk = self._run(batch, batch.tokens[:, columns], mask, scored)
            reaches_chunk = last[:, None] >= columns.start
            logits = chunk.logits if logits is None else chunk.logits.where(reaches_chunk, logits)
            chunks.append(chunk)
        assert logits is not None
        features = torch.cat([chunk.features for chunk in chunks], 1)
        keys = [chunk.keys_and_values for chunk in chunks if chunk.keys_and_values is not None]
        return ForwardOutput(features, logits, torch.cat(keys, 1) if keys else None)

    def _run(
        self, batch: ForwardBatch, tokens: Tensor, mask: TreeMask, scored: Tensor | None
    ) -> ForwardOutput:
        """Run some columns of a batch. `scored` [rows, k] picks those whose logits are needed."""
        cache = batch.cache
        require(self.cache_argument, "it takes no cache")
        layout, dtype = CacheLayout(cache, mask), self.model.dtype
        # The mask is additive, because eager attention silently misreads a boolean one. A 4D mask
        # replaces the model's sliding window, so it must include that window.
        masks = {
            kind: layout.additive_mask(window, dtype, torch.finfo(dtype).min)
            for kind, window in self._windows.items()
        }
        layers = [_Layer(cache.store, n, layout) for n in range(self.config.num_hidden_layers)]
        inputs = {
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            # A padding token's position may be past the end of a table of learned positions.
            "position_ids": layout.positions.clamp(max=self.positions - 1),
            "use_cache": True,
            str(self.cache_argument): Cache(layers=layers),
        }
        with self._tally.counting():
            return self.run(tokens, batch.taps, scored, **inputs)[0]

    @cached_property
    def _windows(self) -> dict[str, int | None]:
        """Return the window of each type of layer, as the model's own masks have it."""
        survey = self._survey
        masks = {}
        for attention in survey.attentions:
            if mask := survey.mask_of(attention):
                masks[attention] = mask
        # A model with attention of its own does not show which of its masks it uses.
        windows = {mask.window() for mask in masks.values() or survey.masks}
        if len(windows) < 2:
            return {"any": next(iter(windows), None)}
        by_type = {
            self._layer_types[attention.module.layer_idx]: mask.window()
            for attention, mask in masks.items()
            if self._layer_types
        }
        is_complete = by_type and by_type.keys() == set(self._layer_types)
        require(is_complete, "it does not show which of its masks each layer uses", Unsupported)
        return by_type


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's cache, for one forward pass."""

    is_sliding = False  # Nothing is trimmed, because the mask applies the window.

    def __init__(self, store: PageStore, index: int, layout: CacheLayout) -> None:
        super().__init__()
        self._store, self._index, self.layout = store, index, layout

    def lazy_initialization(self, key: Tensor, value: Tensor) -> None:
        self.is_initialized = True

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """A layer's tensors are made at their first use, with that layer's shape and device."""
        keys, values = (
            self.layout.update(self._store.tensor((self._index, name), 1, new), 0, new)
            for name, new in (("keys", key), ("values", value))
        )
        return keys, values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.layout.span, 0

    def get_seq_length(self) -> int:
        return self.layout.span - self.layout.slots.shape[1]

    def get_max_length(self) -> int:
        return self.layout.span

"""Run a transformers model on trees with its own attention, but with our cache and our mask.

The model is given each node's position, a 4D mask, and a cache whose layers read and write our
pages. This serves the models whose attention `network.py` cannot replace, such as latent attention.
"""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from eagle.core.pages import PAGE, ModelPages, PageStore
from eagle.core.target import ForwardBatch, ForwardOutput
from eagle.core.tree_mask import TreeMask
from eagle.errors import Unsupported, require
from eagle.models.decoder import prefill_with_scored_chunks
from eagle.models.hf.experts import ExpertTally
from eagle.models.hf.mixers import Mixers
from eagle.models.hf.model import HfDecoder
from eagle.models.hf.survey import ATTENTION_LAYER_TYPES, layer_types_of, require_layer_types
from eagle.nn.slots import CacheLayout, SlotCache


class TreeDecoder(HfDecoder):
    """Verifies trees on a model whose layers cache nothing but keys and values."""

    supports = "tree"
    shares_prefixes = True

    def __init__(self, model: Any, max_positions: int) -> None:
        super().__init__(model, max_positions)
        require_layer_types(self.hf.config, ATTENTION_LAYER_TYPES)
        self.pages: ModelPages = ModelPages()
        self._expert_tally = ExpertTally(model, self.device)
        # `Mixers` swaps out the model's attention functions, here for one trial pass. The survey is
        # the record of that pass, and shows the masks that the layers use.
        self._survey = Mixers(model).survey(self.device)

    @cached_property
    @torch.inference_mode()
    def token_bytes(self) -> int:  # type: ignore[override]
        """The cache memory of one token, measured by running a token.

        It cannot be computed from the config, because latent attention caches compressed vectors in
        place of its keys and values.
        """
        cache = SlotCache(PageStore(first_pages=1), 1, self.device)
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        mask = TreeMask.causal(1, 1, self.device)
        self.forward(ForwardBatch(tokens=token, cache=cache, mask=mask))
        return cache.store.page_bytes // PAGE

    def new_cache(self, rows: int, tokens: int = 0) -> SlotCache:
        return SlotCache(self.pages.store(tokens), rows, self.device)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.mask is None:  # A batch without a tree's mask is a prefill.
            # It runs in chunks, and only each row's last token gets logits.
            output = prefill_with_scored_chunks(batch, partial(self._run, batch))
        else:
            # `scored` picks the tokens that get logits. None picks all of the tree's nodes.
            output = self._run(batch, batch.tokens, batch.mask, scored=None)
        experts = self._expert_tally.mean() if batch.wants_experts else None
        return output if experts is None else output._replace(experts=experts.unsqueeze(0))

    def _run(
        self, batch: ForwardBatch, tokens: Tensor, mask: TreeMask, scored: Tensor | None
    ) -> ForwardOutput:
        """Run `tokens`, which is a whole batch or a chunk of it.

        `scored` [rows, scored_tokens] holds the indices of the tokens whose logits are needed. None
        means all.
        """
        # The message continues a warning about the model, so "it" is the model.
        require(self.hf.cache_argument, "it takes no cache")
        layout = CacheLayout(batch.cache, mask)
        cache_layers = [
            _PagedLayer(batch.cache.store, index, layout)
            for index in range(self.hf.config.num_hidden_layers)
        ]
        inputs = {
            "attention_mask": self._attention_mask(layout),
            "position_ids": self.hf.position_ids(layout.positions),
            "use_cache": True,
            str(self.hf.cache_argument): Cache(layers=cache_layers),
        }
        with self._expert_tally.counting():
            output = self.hf.run(tokens, batch.taps, scored, **inputs)
        return ForwardOutput(output.features, output.logits)

    def _attention_mask(self, layout: CacheLayout) -> Tensor | dict[str, Tensor]:
        """Return the one 4D mask of all the layers, or a mask for each type of layer.

        A mask is additive, because eager attention silently misreads a boolean one. It replaces the
        model's own mask, so it must include any sliding window.
        """
        dtype = self.model.dtype
        masks = {
            layer_type: layout.additive_mask(window, dtype, torch.finfo(dtype).min)
            for layer_type, window in self._windows.items()
        }
        return masks if len(masks) > 1 else next(iter(masks.values()))

    @cached_property
    def _windows(self) -> dict[str, int | None]:
        """The window of each type of layer, as the model's own masks have it.

        The masks come from `_survey`, which is the record of one trial pass through the model.

        If all the layers have the same window, the result has a single entry, under the key "any".
        """
        used_masks = {}
        for attention in self._survey.attentions:
            mask = self._survey.mask_of(attention)
            if mask is not None:
                used_masks[attention] = mask

        # If the model's attention bypasses transformers' interface, the survey has not seen which
        # masks the layers use. All the masks that the model made are then considered.
        masks = used_masks.values() if used_masks else self._survey.masks
        windows = {mask.window() for mask in masks}
        if len(windows) < 2:
            return {"any": next(iter(windows), None)}

        layer_types = layer_types_of(self.hf.config)
        window_by_type = {}
        if layer_types:
            for attention, mask in used_masks.items():
                window_by_type[layer_types[attention.module.layer_idx]] = mask.window()
        require(
            window_by_type and window_by_type.keys() == set(layer_types),
            "it does not show which of its masks each layer uses",
            Unsupported,
        )
        return window_by_type


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer of a transformers cache, which keeps its keys and values in our `PageStore`.

    An instance serves a single forward pass.
    """

    is_sliding = False  # Nothing is trimmed, because the mask applies the window.

    def __init__(self, store: PageStore, index: int, layout: CacheLayout) -> None:
        super().__init__()
        self._store = store
        self._index = index
        self._layout = layout

    def lazy_initialization(self, key: Tensor, value: Tensor) -> None:
        self.is_initialized = True

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all of the layer's keys and values."""
        return self._update("keys", key), self._update("values", value)

    def _update(self, name: str, vectors: Tensor) -> Tensor:
        # The store makes this tensor at its first use, with the shape and the device of `vectors`.
        # It holds only this layer's keys or only its values, so its axis of planes has length 1.
        tensor = self._store.tensor(name=(self._index, name), planes=1, like=vectors)
        return self._layout.update(tensor, plane=0, vectors=vectors)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._layout.span, 0

    def get_seq_length(self) -> int:
        new_tokens = self._layout.slots.shape[1]
        return self._layout.span - new_tokens

    def get_max_length(self) -> int:
        return self._layout.span

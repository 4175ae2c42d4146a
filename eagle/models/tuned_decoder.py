"""The decoder that runs a network on this package's cache, attention and optimized kernels.

"Tuned" means tuned for speed, and has nothing to do with fine-tuning. A *tap* is a layer whose
input is returned as part of the features, for a head to read.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.backends.self_check import fault_after_rounding, speed_up
from eagle.core.pages import ModelPages
from eagle.core.target import DraftSupport, EncodedImage, ForwardBatch, ForwardOutput
from eagle.core.tensors import last_of
from eagle.core.tree_mask import TreeMask
from eagle.errors import require
from eagle.models.decoder import (
    LoadedDecoder,
    OutputLayer,
    prefill_with_scored_chunks,
    tokens_for_states,
)
from eagle.models.network import Network, NetworkOutput
from eagle.models.placement import Placement
from eagle.nn.cache import AttentionLayers, AttentionShape, KVCache
from eagle.nn.elementwise import ElementwiseOps
from eagle.nn.linear import kernels_in
from eagle.nn.packing import PackedAttention
from eagle.nn.state_cache import STATES_PER_TEXT, StateCache, StateStore, state_dtype
from eagle.text.prompt_images import PromptImage


class ImageReader(Protocol):
    """Encodes images, and prefills the prompts that hold them. See `hf/image_prefill.py`."""

    def encode(self, image: PromptImage) -> EncodedImage: ...

    def run(self, batch: ForwardBatch, key_value_layers: Sequence[int]) -> ForwardOutput: ...


class TunedDecoder(LoadedDecoder):
    """Runs a `Network` on trees, over a paged cache. A back end may replace its kernels."""

    supports: DraftSupport = "tree"
    shares_prefixes = True  # A prompt can reuse the cache of an earlier text with the same start.
    capturable = True  # The forward pass can be captured in a CUDA graph.

    def __init__(self, network: Network, name: str = "the model") -> None:
        """Wrap a network whose weights are already on their device."""
        super().__init__(name)
        self.network = network
        self.device = network.device
        self.vocab_size = network.vocab_size
        self.fast_paths: list[str] = []
        self._image_reader: ImageReader | None = None
        # `like` is a template tensor, with the dtype and the device in which the network computes.
        self._set_cache_dtype(network.like.dtype)

    def tune(self, placement: Placement) -> None:
        """Switch on the fast paths that pass their self-checks, and set the cache's type."""
        backend = placement.backend
        speed_up(self, backend, placement.dtype, is_quantized=placement.is_quantized)
        # The cache is narrowed only now, because its rounding would fail those strict checks.
        if placement.cache_dtype != placement.dtype:
            self._narrow_cache(placement)
        if placement.can_fuse:
            self.picker = backend.new_picker(self.vocab_size)

    def _narrow_cache(self, placement: Placement) -> None:
        """Switch to a 16-bit cache. If that fails and the user did not ask for one, step down."""
        fault: str | None
        if any(layer.head_dim % 2 for layer in self.attention_layers.shapes):
            fault = "the attention kernel reads its numbers in pairs, and this head size is odd"
        else:
            narrow = partial(self._set_cache_dtype, placement.cache_dtype)
            fault = fault_after_rounding(self, placement.backend, narrow)
        if fault is None:
            # The check has filled some pages, so the decoder starts again with an empty store.
            self._set_cache_dtype(placement.cache_dtype)
            return

        require(
            placement.cache_flag == "auto",
            f"this model cannot use --cache-dtype {placement.cache_flag}, because {fault}",
        )
        self._set_cache_dtype(placement.dtype)
        self.step_downs.add(without="a bfloat16 cache", cause=fault)

    def _set_cache_dtype(self, cache_dtype: torch.dtype) -> None:
        """Start an empty page store for keys and values of this type, and work out its sizes."""
        network = self.network
        dtype = network.like.dtype
        self._cache_dtype = cache_dtype
        self.token_bytes = network.attention_layers.numbers_per_token * cache_dtype.itemsize
        self.pages = ModelPages()

        elements_per_state = network.recurrent_layers.numbers
        self._has_recurrent_layers = elements_per_state > 0
        if self._has_recurrent_layers:
            # Each sequence keeps its present recurrent state. It also keeps copies of earlier
            # states, from which a later prompt with the same start can resume.
            one_state_bytes = elements_per_state * state_dtype(dtype).itemsize
            self.state_bytes = STATES_PER_TEXT * one_state_bytes
            # The engine counts memory in tokens, so `state_bytes` is also expressed in tokens.
            # A token takes `token_bytes` in the cache, plus its last hidden state.
            hidden_state_bytes = network.hidden_size * dtype.itemsize
            self.state_tokens = tokens_for_states(
                self.state_bytes, self.token_bytes, hidden_state_bytes
            )
            self.pages = ModelPages(partial(StateStore, self.state_tokens))

    def new_cache(self, rows: int, tokens: int = 0) -> KVCache:
        network = self.network
        assert self.pages is not None
        store = self.pages.store(tokens)
        dtype_and_device = network.like.new_empty(0, dtype=self._cache_dtype)
        if not self._has_recurrent_layers:
            return KVCache(
                network.attention_layers,
                rows,
                store,
                dtype_and_device,
                self.attention,
                shifts_positions=network.shifts_positions,
            )
        return StateCache(
            network.attention_layers,
            network.recurrent_layers,
            rows,
            store,
            dtype_and_device,
            self.attention,
            advance_states=network.advance_states,
            # A CPU is faster on small tensors, so its rows share one budget of tokens for each
            # chunk of a prefill.
            rows_share_chunk=hardware_of(self.device).prefers_small_tensors,
            shifts_positions=network.shifts_positions,
        )

    def use_images(self, reader: ImageReader) -> None:
        self._image_reader = reader
        self.reads_images = True

    def encode_image(self, image: PromptImage) -> EncodedImage:
        if self._image_reader is None:
            return super().encode_image(image)
        return self._image_reader.encode(image)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.packing is not None:
            return self._run_packed(batch)
        if self._image_reader and any(batch.images):
            return self._image_reader.run(batch, self._key_value_layers_for(batch))

        if batch.mask is not None:
            # This is a tree, and every node gets logits.
            output = self._run_and_score(batch, batch.tokens, batch.mask, scored=None)
        elif self.network.run_returns_logits:
            # This is a prefill, on a network that computes logits within each of its passes.
            output = prefill_with_scored_chunks(batch, partial(self._run_and_score, batch))
        else:
            # This is a prefill, on a network whose logits are computed separately.
            output = self._prefill_then_score(batch)

        # A mixture-of-experts model can report how many experts a layer used, on average.
        expert_count = self.network.experts_read() if batch.wants_experts else None
        if expert_count is None:
            return output
        return output._replace(experts=expert_count.unsqueeze(0))

    def run_part(
        self,
        tokens: Tensor,
        cache: Any,
        mask: TreeMask,
        skipped: frozenset[int],
        *,
        may_compile: bool,
    ) -> NetworkOutput:
        """Run a drafter's nodes without the layers `skipped`. Return their states and logits."""
        attend = cache.attention(mask)
        output = self.network.run_part(tokens, attend, skipped, may_compile=may_compile)
        if output.logits is None:
            return output._replace(logits=self.logits(output.features))
        return output

    def _run_and_score(
        self, batch: ForwardBatch, tokens: Tensor, mask: TreeMask, scored: Tensor | None
    ) -> ForwardOutput:
        """Run `tokens` under `mask`, and return their features and logits.

        `tokens` is a whole batch or a chunk of it. Its keys and values go into the cache
        uncommitted. `scored` [rows, scored_tokens] holds the indices of the tokens whose logits are
        needed. None means all.
        """
        output = self.network.run(
            tokens,
            batch.cache.attention(mask),
            batch.taps,
            scored=scored,
            key_value_layers=self._key_value_layers_for(batch),
        )
        logits = self.logits(output.features) if output.logits is None else output.logits
        return ForwardOutput(output.features, logits, output.keys_and_values)

    def _key_value_layers_for(self, batch: ForwardBatch) -> tuple[int, ...]:
        """Return the layers whose keys and values `batch` asks for."""
        return self._last_full_and_sliding_layers if batch.wants_keys_and_values else ()

    def _prefill_then_score(self, batch: ForwardBatch) -> ForwardOutput:
        """Prefill a batch in chunks, and then apply the output layer to each row's last token."""
        # `batch.counts` holds the prompts' lengths. For each chunk, `extend` yields a slice of the
        # token axis and the attention to run it with. It commits the chunk afterwards.
        chunks = [
            self.network.run(batch.tokens[:, columns], attend, batch.taps).features
            for columns, attend in batch.cache.extend(batch.counts)
        ]
        features = torch.cat(chunks, 1)
        return ForwardOutput(features, self.logits(last_of(features, batch.counts)))

    def _run_packed(self, batch: ForwardBatch) -> ForwardOutput:
        """Return the features of training texts that lie end to end, and empty logits."""
        windows = [layer.window for layer in self.attention_layers.shapes]
        attend = PackedAttention(batch.packing, windows, self.device)
        # Training needs no logits. If `network.run` always computes logits, ask for only the first
        # token's logits.
        scored = batch.tokens.new_zeros(1, 1) if self.network.run_returns_logits else None
        features = self.network.run(batch.tokens, attend, batch.taps, scored=scored).features
        return ForwardOutput(features, logits=features[:, :0, :0])

    @property
    def model(self) -> Any:
        """The module that holds all the weights."""
        return self.network.model

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.embed(tokens)

    def logits(self, features: Tensor) -> Tensor:
        return self.network.logits(features)

    def output_layer(self) -> OutputLayer:
        return self.network.output_layer()

    def kernel_names(self) -> list[str]:
        return kernels_in(self.model) + self.fast_paths

    @property
    def packs_texts(self) -> bool:
        # `PackedAttention` supports neither recurrent layers nor attention sinks. A compiled
        # (`fused`) model cannot read packed texts either. Running one text at a time in the
        # compiled model is faster than packing them for the uncompiled model.
        has_sinks = any(layer.sinks is not None for layer in self.attention_layers.shapes)
        return self.fused is None and not self._has_recurrent_layers and not has_sinks

    @property
    def returns_keys_and_values(self) -> bool:
        return self.network.returns_keys_and_values

    @property
    def last_full_and_sliding_shapes(self) -> list[AttentionShape]:
        """The shapes of the last full-attention layer and the last sliding-window layer.

        `ForwardOutput.keys_and_values` holds the keys and values of these two layers.
        """
        return [self.attention_layers.shapes[index] for index in self._last_full_and_sliding_layers]

    @property
    def key_value_width(self) -> int:
        """The width of `ForwardOutput.keys_and_values`.

        That tensor joins the keys and values of the last full-attention layer and of the last
        sliding-window layer.
        """
        return sum(
            2 * layer.kv_heads * layer.head_dim for layer in self.last_full_and_sliding_shapes
        )

    @cached_property
    def _last_full_and_sliding_layers(self) -> tuple[int, int]:
        """The indices of the last full-attention layer and of the last sliding-window layer."""
        layers = list(enumerate(self.attention_layers.shapes))
        full = [index for index, layer in layers if layer.window is None]
        sliding = [index for index, layer in layers if layer.window is not None]
        require(full and sliding, "the target does not have both full and sliding layers")
        return full[-1], sliding[-1]

    # The members below implement `TunableDecoder`, the interface through which a back end installs
    # its kernels.

    @property
    def attention_layers(self) -> AttentionLayers:
        return self.network.attention_layers

    @property
    def has_elementwise_ops(self) -> bool:
        return self.network.has_elementwise_ops

    @property
    def may_have_experts(self) -> bool:
        return self.network.may_have_experts

    @property
    def ops(self) -> ElementwiseOps:
        return self.network.ops

    def use_ops(self, ops: ElementwiseOps) -> None:
        self.network.use_ops(ops)

    @property
    def fused(self) -> Any:
        return self.network.fused

    @fused.setter
    def fused(self, program: Any) -> None:
        self.network.fused = program

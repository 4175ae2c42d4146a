"""The interface of the layers that a `TunedDecoder` runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from eagle.models.decoder import OutputLayer
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps
from eagle.nn.layer import Attend
from eagle.nn.recurrent import Recurrent
from eagle.nn.state_cache import AdvanceStates, RecurrentLayers

# A network keeps the compiled programs of this many parts of itself. They share its weights.
_MAX_COMPILED_PARTS = 8

Program = TypeVar("Program")


class NetworkOutput(NamedTuple):
    """What one pass through a network returns."""

    # [rows, tokens, feature_width] The inputs of the layers that the caller asked for, then the
    # last hidden state. They are concatenated on the last axis.
    features: Tensor
    # [rows, scored_tokens, vocab] The logits of the tokens that the caller asked for. They are None
    # if the network leaves the logits to a separate call of `Network.logits`.
    logits: Tensor | None = None
    # [rows, tokens, key_value_width] The keys and values of the layers that the caller asked for.
    keys_and_values: Tensor | None = None


class Network:
    """A model's embeddings, layers and output layer, without a cache or a mask.

    Only attention and recurrent layers let one token read another. The caller supplies those
    operations, as the `attend` argument of `run`. Everything else treats each token by itself, so a
    network knows nothing of trees or batches.
    """

    attention_layers: AttentionLayers
    recurrent_layers = RecurrentLayers()
    vocab_size: int
    hidden_size: int

    fused: Any
    """The whole forward pass as a compiled program, or None. If set, it runs every cached pass."""
    ops: ElementwiseOps = PLAIN_OPS
    """The operations between the layers' matrix products."""
    has_elementwise_ops = False
    """Whether the layers use `ops`."""
    may_have_experts = False
    """Whether some layer may route each token to a few experts."""
    run_returns_logits = False
    """Whether `run` returns the logits. If not, the caller gets them from `logits(features)`."""
    returns_keys_and_values = False
    """Whether `run` accepts `key_value_layers`."""
    shifts_positions = False
    """Whether an image takes fewer positions than it has tokens. See `KVCache.position_shifts`."""

    @property
    def model(self) -> nn.Module:
        """The module that holds all the weights."""
        raise NotImplementedError

    @property
    def like(self) -> Tensor:
        """A tensor that has the dtype and the device in which the network computes.

        Its values do not matter. It serves to make new tensors like it, as in `like.new_empty`.
        """
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def advance_states(self) -> AdvanceStates:
        """The function that a cache calls to advance the recurrent states over accepted tokens."""
        return Recurrent.advance

    def run(
        self,
        tokens: Tensor,
        attend: Attend,
        taps: Sequence[int],
        *,
        scored: Tensor | None = None,
        key_value_layers: Sequence[int] = (),
    ) -> NetworkOutput:
        """Run the ids `tokens` [rows, tokens] through the layers, which mix tokens with `attend`.

        `taps` lists the layers whose inputs are returned. `scored` [rows, scored_tokens] holds the
        indices of the tokens whose logits are needed. If it is None, all the tokens get logits.

        `key_value_layers` lists the layers whose keys and values are returned. Each layer's keys
        and then its values are concatenated on the last axis of `NetworkOutput.keys_and_values`.
        """
        raise NotImplementedError

    def run_part(
        self, tokens: Tensor, attend: CachedAttention, skipped: frozenset[int], *, may_compile: bool
    ) -> NetworkOutput:
        """Do what `run` does without taps, but leave out the layers `skipped`.

        With `may_compile`, a network that is `fused` compiles this part of itself at its first use.
        """
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Tensor:
        """See `LoadedDecoder.embed`."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """See `LoadedDecoder.logits`."""
        raise NotImplementedError

    def output_layer(self) -> OutputLayer:
        """See `LoadedDecoder.output_layer`."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Bring a compiled forward pass up to date with weights that have been overwritten."""
        raise NotImplementedError

    def use_ops(self, ops: ElementwiseOps) -> None:
        """Make the layers use `ops`. A network without `has_elementwise_ops` ignores this."""

    def experts_read(self) -> Tensor | None:
        """Return the mean number of experts that a layer used in the last pass.

        Return None for a model without experts.
        """
        return None


def compiled_part(
    programs: dict[frozenset[int], Program],
    skipped: frozenset[int],
    compile_without: Callable[[frozenset[int]], Program],
) -> Program:
    """Return the program without the layers `skipped` from `programs`, compiling it if need be."""
    if skipped not in programs:
        if len(programs) == _MAX_COMPILED_PARTS:
            oldest = next(iter(programs))
            del programs[oldest]
        programs[skipped] = compile_without(skipped)
    return programs[skipped]

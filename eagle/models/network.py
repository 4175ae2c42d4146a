"""The interface of the layers that a `TunedDecoder` runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eagle.models.decoder import OutputLayer
from eagle.nn.cache import AttentionLayers
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps
from eagle.nn.layer import Attend
from eagle.nn.recurrent import Recurrent
from eagle.nn.state_cache import AdvanceStates, RecurrentLayers


class NetworkOutput(NamedTuple):
    """What one pass through a network returns."""

    features: Tensor  # [rows, n, width] The inputs of the tapped layers, then the last state.
    logits: Tensor | None = None  # [rows, scored, vocab] See `Network.scores_in_its_pass`.
    keys_and_values: Tensor | None = None  # [rows, n, width] Those of the `key_value_layers`.


class Network:
    """A model's embeddings, layers and output layer, without a cache or a mask.

    Apart from its token mixers, which are attention and recurrent layers, a network treats each
    token by itself. Its caller supplies the mixers. So a network knows nothing of trees or batches.
    """

    attention_layers: AttentionLayers
    recurrent_layers = RecurrentLayers()
    vocab_size: int
    hidden_size: int

    fused: Any
    """The compiled program that serves every pass over a cache, or None."""
    ops: ElementwiseOps = PLAIN_OPS
    """The operations between the layers' matrix products."""
    has_elementwise_ops = False
    """Whether the layers use `ops`."""
    may_have_experts = False
    """Whether some layer may route each token to a few experts."""
    scores_in_its_pass = False
    """Whether `run` returns the logits. If not, they are exactly `logits(features)`."""
    returns_keys_and_values = False
    """Whether `run` accepts `key_value_layers`."""

    @property
    def model(self) -> nn.Module:
        """The module that holds all the weights."""
        raise NotImplementedError

    @property
    def like(self) -> Tensor:
        """A tensor that has the device and the type in which the network computes."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def advance_states(self) -> AdvanceStates:
        """The function with which a cache commits this network's recurrent states."""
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
        """Run `tokens` [rows, n] through all the layers, which mix tokens by way of `attend`.

        `scored` [rows, k] holds the columns whose logits are needed, and None means all of them.
        The keys and then the values of each of the `key_value_layers` are returned side by side.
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

    def use_ops(self, ops: ElementwiseOps) -> None:
        """Make the layers use `ops`. A network without `has_elementwise_ops` ignores this."""

    def experts_read(self) -> Tensor | None:
        """Return the mean number of experts that a layer read in the last pass, if it has any."""
        return None

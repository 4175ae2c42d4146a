"""This package's own network for Llama, Mistral, Qwen2 and Qwen3, which `--backend fast` runs."""

from collections.abc import Sequence

from torch import Tensor, nn

from eagle.models.network import Network, NetworkOutput, compiled_part
from eagle.nn.architecture import Architecture
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.elementwise import ElementwiseOps, use_ops
from eagle.nn.layer import Attend
from eagle.nn.stack import FusedStack, LayerStack, refresh_fused_stacks
from eagle.nn.weights import NarrowEmbedding


class LlamaNetwork(nn.Module, Network):
    """Embeddings, a `LayerStack` and an output layer, named as in a Llama checkpoint."""

    has_elementwise_ops = True

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.vocab_size = shape.vocab_size
        self.hidden_size = shape.hidden_size
        self.attention_layers = AttentionLayers.of(shape)

        # A `NarrowEmbedding` keeps the checkpoint's dtype if that is smaller than the model's.
        self.embed_tokens = NarrowEmbedding(shape.vocab_size, shape.hidden_size)
        norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        # The stack is given `norm.forward`. Given the module, it would register the norm a second
        # time, under a name that checkpoints do not have.
        self.layers = LayerStack(shape, last_norm=norm.forward)
        self.norm = norm
        self.lm_head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)
        self._compiled_parts: dict[frozenset[int], FusedStack] = {}

    @property
    def model(self) -> nn.Module:
        return self

    @property
    def like(self) -> Tensor:
        """A tensor that has the dtype and the device in which the network computes."""
        return self.norm.weight

    @property
    def fused(self) -> FusedStack | None:
        return self.layers.fused

    @fused.setter
    def fused(self, program: FusedStack | None) -> None:
        self.layers.fused = program

    def run(
        self,
        tokens: Tensor,
        attend: Attend,
        taps: Sequence[int],
        *,
        scored: Tensor | None = None,
        key_value_layers: Sequence[int] = (),
    ) -> NetworkOutput:
        """Return only the features: the inputs of the layers in `taps`, then the last hidden state.

        `scored` selects the tokens that need logits. It is ignored, because the caller computes
        the logits afterwards, with `logits`. `key_value_layers` is ignored too, because this
        network does not set `returns_keys_and_values`.
        """
        return NetworkOutput(self.layers(self.embed(tokens), attend, taps))

    def run_part(
        self, tokens: Tensor, attend: CachedAttention, skipped: frozenset[int], *, may_compile: bool
    ) -> NetworkOutput:
        hidden = self.embed(tokens)
        if not (may_compile and self.fused):
            (state,) = self.layers.tapped_states(hidden, attend, taps=(), skipped=skipped)
            return NetworkOutput(state)
        program = compiled_part(self._compiled_parts, skipped, self.fused.without)
        return NetworkOutput(program(hidden, attend, taps=()))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens).to(self.norm.weight.dtype)

    def logits(self, features: Tensor) -> Tensor:
        return self.lm_head(features[..., -self.hidden_size :])

    def refresh(self) -> None:
        refresh_fused_stacks(self)
        self._compiled_parts.clear()

    def use_ops(self, ops: ElementwiseOps) -> None:
        use_ops(self, ops)

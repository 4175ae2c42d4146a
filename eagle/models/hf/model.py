"""Call a transformers model for the hidden states and the logits that a decoder must return."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.tensors import take
from eagle.errors import require
from eagle.models.decoder import LoadedDecoder, OutputLayer
from eagle.models.hf.architecture import logit_factor, output_sizes
from eagle.models.hf.private import private
from eagle.nn.linear import PackedLinear, kernels_in
from eagle.nn.sdpa import without_cudnn

# Each family's `forward` takes its cache under one of these names.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class HfOutput(NamedTuple):
    """The results of one call of a transformers model."""

    # [rows, tokens, width] The inputs of the layers that the caller asked for, then the last hidden
    # state. They are concatenated on the last axis.
    features: Tensor
    # [rows, scored_tokens, vocab] The logits of the tokens that the caller asked for, or of all.
    logits: Tensor
    cache: Any  # The cache that the model returned, if any.


class HfModel:
    """A causal model of transformers, behind the same few calls for every family."""

    def __init__(self, model: Any, max_positions: int) -> None:
        """Wrap `model`, whose texts may have up to `max_positions` tokens."""
        self.model = model
        self.max_positions = max_positions
        self.name: str = model.name_or_path if model.name_or_path else type(model).__name__
        self.config = model.config.get_text_config()
        self.device = _input_device(model)
        self.output_module = model.get_output_embeddings()
        self.vocab_size, self.hidden_size = output_sizes(self.output_module)

        arguments = inspect.signature(model.forward).parameters
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)

    def run(
        self, tokens: Tensor, taps: Sequence[int], scored: Tensor | None = None, **inputs: Any
    ) -> HfOutput:
        """Call the model on the ids `tokens` [rows, tokens], with `inputs` as its other arguments.

        `taps` lists the layers whose inputs are returned. `scored` [rows, scored_tokens] holds the
        indices of the tokens whose logits are needed. If it is None, all the tokens get logits.
        """
        last_states = []

        # This hook records the output layer's input, which is the last hidden state. It passes only
        # the `scored` tokens on to that layer. The model's own code then applies any soft cap,
        # scale or bias.
        def intercept(_: Any, arguments: tuple[Tensor, ...]) -> Tensor | None:
            last_state = arguments[0]
            last_states.append(last_state)
            return None if scored is None else take(last_state, scored.to(last_state.device))

        tapped_layers = list(taps) if taps else False
        # cuDNN is turned off because its attention is slow to plan each new shape.
        with self.output_module.register_forward_pre_hook(intercept), without_cudnn():
            result = self.model(input_ids=tokens, output_hidden_states=tapped_layers, **inputs)
        require(
            len(last_states) == 1, "the model does not call its output layer once in a forward pass"
        )

        states = [result.hidden_states[layer] for layer in taps] + last_states
        require(
            all(state.dim() == 3 for state in states),
            "this model carries several streams from layer to layer, so it has no taps for a head; "
            "use a drafter that reads only its last state, or none",
        )
        features = torch.cat([state.to(self.device) for state in states], -1)
        cache = getattr(result, self.cache_argument, None) if self.cache_argument else None
        return HfOutput(features, result.logits.to(self.device), cache)

    def position_ids(self, positions: Tensor) -> Tensor:
        """Clamp `positions`, because padding may lie beyond a table of learned positions."""
        return positions.clamp(max=self.max_positions - 1)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens.to(self.device)).to(self.device)

    def logits(self, features: Tensor) -> Tensor:
        """Multiply the last hidden state by the output layer's weight, without a bias or a cap."""
        last_state = features[..., -self.hidden_size :]
        # A packed layer is faster, but it can be used only if it would add no bias.
        if not isinstance(self.output_module, PackedLinear) or self._output_bias is not None:
            # `_output_weight` already includes the model's factor on its logits.
            return F.linear(last_state, self._output_weight)
        factor = logit_factor(self.config)
        return self.output_module(last_state if factor == 1 else last_state * factor)

    def output_layer(self) -> OutputLayer:
        soft_cap = getattr(self.config, "final_logit_softcapping", None)
        return OutputLayer(self._output_weight, self._output_bias, soft_cap)

    def follow_output_weight(self, new_weight: Tensor) -> None:
        """Bring any copy of the output layer's weight up to date, after the layer was refilled."""
        if "_output_weight" in vars(self):  # The copy is made at its first use.
            self._output_weight.copy_(new_weight)
            self._output_weight.mul_(logit_factor(self.config))

    @cached_property
    def _output_weight(self) -> Tensor:
        """The output layer's weight [vocab, hidden], times the model's factor on its logits."""
        weight = self._unpacked_weight()
        factor = logit_factor(self.config)
        return weight if factor == 1 else weight * factor

    @cached_property
    def _output_bias(self) -> Tensor | None:
        return self._read_output_tensor("bias")

    @torch.no_grad()
    def _unpacked_weight(self) -> Tensor:
        layer = self.output_module
        if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
            return cast(Tensor, self._read_output_tensor("weight"))

        # The weight of a packed or quantized layer cannot be read directly. But the layer's output
        # for the identity matrix is `weight.T + bias`, and its output for zeros is `bias`.
        dtype = self.model.dtype
        identity = torch.eye(self.hidden_size, dtype=dtype, device=self.device)
        transposed = layer(identity)
        transposed.sub_(layer(torch.zeros_like(identity[:1])))
        return transposed.T.contiguous().to(self.device, dtype)

    def _read_output_tensor(self, name: str) -> Tensor | None:
        """Return a tensor of the output layer, fetching it if a device map has offloaded it."""
        fetched: AbstractContextManager[object] = nullcontext()
        if any(parameter.is_meta for parameter in self.output_module.parameters()):
            from accelerate.utils import align_module_device

            fetched = align_module_device(self.output_module)
        with fetched:
            tensor = getattr(self.output_module, name, None)
            return None if tensor is None else tensor.detach().to(self.device)


def _input_device(model: Any) -> torch.device:
    """Return the device on which a model looks up its embeddings."""
    table = model.get_input_embeddings()
    # accelerate's hook moves offloaded weights to their execution device for each call.
    if table.weight.is_meta and hasattr(table, "_hf_hook"):
        return torch.device(private(table, "_hf_hook").execution_device)
    return table.weight.device


class HfDecoder(LoadedDecoder):
    """The base of the decoders that keep a model's own attention. A subclass adds the cache."""

    def __init__(self, model: Any, max_positions: int) -> None:
        self.hf = HfModel(model, max_positions)
        super().__init__(self.hf.name)
        self.model = model
        self.device = self.hf.device
        self.vocab_size = self.hf.vocab_size

    def embed(self, tokens: Tensor) -> Tensor:
        return self.hf.embed(tokens)

    def logits(self, features: Tensor) -> Tensor:
        return self.hf.logits(features)

    def output_layer(self) -> OutputLayer:
        return self.hf.output_layer()

    def kernel_names(self) -> list[str]:
        return kernels_in(self.model)

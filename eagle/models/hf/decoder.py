"""Run any causal language model with transformers' own code."""

import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.step_downs import StepDowns
from eagle.core.target import Decoder, DraftSupport, ForwardOutput
from eagle.core.tensors import take
from eagle.errors import require
from eagle.models.hf.architecture import logit_factor, output_sizes
from eagle.nn.cache import Attention, CachedAttention
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.linear import PackedLinear
from eagle.nn.sdpa import without_cudnn

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # The name varies.


class HfDecoder(Decoder):
    """The base of the transformers decoders. Subclasses add the cache and `forward`."""

    supports: DraftSupport
    shares_prefixes = False  # A model's own cache may be unable to drop tokens.
    capturable = False  # A CUDA graph can replay its forward pass.
    # A head of this target runs with these.
    ops = PLAIN_OPS
    attention: Attention = CachedAttention

    def __init__(self, model: Any, positions: int) -> None:
        self.model, self.positions = model, positions
        self.step_downs: StepDowns = StepDowns(model.name_or_path or type(model).__name__)
        self.config = model.config.get_text_config()
        self._output_layer = model.get_output_embeddings()
        self.vocab_size: int = output_sizes(self._output_layer)[0]
        table = model.get_input_embeddings()
        # Weights that `device_map` offloaded run on their hook's device.
        is_offloaded = table.weight.is_meta and hasattr(table, "_hf_hook")
        place = table._hf_hook.execution_device if is_offloaded else table.weight.device
        self.device = torch.device(place)
        arguments = inspect.signature(model.forward).parameters
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens.to(self.device)).to(self.device)

    def logits(self, features: Tensor) -> Tensor:
        """Apply only the output layer, without any scale or cap. A head shares this layer."""
        layer, factor = self._output_layer, logit_factor(self.config)
        states = features[..., -output_sizes(layer)[1] :]
        if isinstance(layer, PackedLinear) and self.output_bias is None:
            return layer(states if factor == 1 else states * factor)
        return F.linear(states, self.output_weight)

    @cached_property
    def output_weight(self) -> Tensor:
        weight, factor = self._plain_weight(), logit_factor(self.config)
        return weight if factor == 1 else weight * factor

    @cached_property
    def output_bias(self) -> Tensor | None:
        return self._read("bias")

    def run(
        self, tokens: Tensor, taps: Sequence[int], scored: Tensor | None = None, **inputs: Any
    ) -> tuple[ForwardOutput, Any]:
        """Run one forward pass, and return the model's cache too.

        `scored` [rows, k] holds the columns whose logits are needed. The default is all.
        """
        states = []

        # A hook takes the last state from the output layer's input. The model's own code then
        # applies its soft cap, scale or bias.
        def intercept(_: Any, arguments: tuple[Tensor, ...]) -> Tensor | None:
            states.append(arguments[0])
            return None if scored is None else take(arguments[0], scored.to(arguments[0].device))

        with self._output_layer.register_forward_pre_hook(intercept), without_cudnn():
            result = self.model(input_ids=tokens, output_hidden_states=[*taps] or False, **inputs)
        require(len(states) == 1, "the model does not call its output layer once in a forward pass")
        parts = [*(result.hidden_states[layer] for layer in taps), *states]
        require(
            all(part.dim() == 3 for part in parts),
            "this model carries several streams from layer to layer, so it has no taps for a head; "
            "use a drafter that reads only its last state, or none",
        )
        features = torch.cat([part.to(self.device) for part in parts], -1)
        cache = getattr(result, self.cache_argument or "", None)
        return ForwardOutput(features, result.logits.to(self.device)), cache

    def _tokens_for_states(self) -> int:
        """Return the number of tokens whose cache and last states are as large as `state_bytes`."""
        feature_bytes = output_sizes(self._output_layer)[1] * self.model.dtype.itemsize
        return math.ceil(self.state_bytes / (self.token_bytes + feature_bytes))

    @torch.no_grad()
    def _plain_weight(self) -> Tensor:
        """A packed or quantized layer shows its weights when it is given the identity matrix."""
        layer, dtype = self._output_layer, self.model.dtype
        if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
            return cast(Tensor, self._read("weight"))
        identity = torch.eye(output_sizes(layer)[1], dtype=dtype, device=self.device)
        return layer(identity).sub_(layer(identity[:1] * 0)).T.contiguous().to(self.device, dtype)

    def _read(self, name: str) -> Tensor | None:
        present: Any = nullcontext()
        if any(each.is_meta for each in self._output_layer.parameters()):
            from accelerate.utils import align_module_device

            present = align_module_device(self._output_layer)
        with present:
            tensor = getattr(self._output_layer, name, None)
            return None if tensor is None else tensor.detach().to(self.device)

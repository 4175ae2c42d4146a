"""A transformers model as the `Network` that a `TunedDecoder` runs.

The model keeps no cache and makes no mask, because `mixers.py` replaces its token mixers, which are
its attention and its recurrent functions. Some back ends can then fuse the forward pass, which
means compiling it into one program.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from eagle.backends.interface import Backend
from eagle.core.tensors import take
from eagle.errors import Unsupported, require
from eagle.models.decoder import OutputLayer
from eagle.models.hf.experts import ExpertTally
from eagle.models.hf.mixers import Mixers
from eagle.models.hf.model import HfModel
from eagle.models.hf.skipping import LayerSkipper
from eagle.models.hf.survey import ATTENTION_LAYER_TYPES, require_layer_types
from eagle.models.hf.vision import has_position_axes
from eagle.models.network import Network, NetworkOutput, compiled_part
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.layer import Attend
from eagle.nn.state_cache import AdvanceStates, CachedMix

_RECURRENT_LAYER_TYPES = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_FEED_FORWARD_LAYER_TYPES = ("mlp", "moe")
_LAYER_TYPES = (*ATTENTION_LAYER_TYPES, *_RECURRENT_LAYER_TYPES, *_FEED_FORWARD_LAYER_TYPES)


class HfNetwork(Network):
    """Runs transformers' own modules, with the token mixers that each call supplies."""

    may_have_experts = True
    # The model may scale or cap its logits, so its own `forward` must compute them.
    run_returns_logits = True
    returns_keys_and_values = True

    def __init__(self, model: Any, max_positions: int) -> None:
        """Inspect the model's layers. Raise `Unsupported` if a token mixer cannot be replaced."""
        devices = set(getattr(model, "hf_device_map", {}).values())
        require(len(devices) < 2, "it is spread over several devices", Unsupported)
        self.hf = HfModel(model, max_positions)
        require_layer_types(self.hf.config, _LAYER_TYPES)

        self.vocab_size = self.hf.vocab_size
        self.hidden_size = self.hf.hidden_size
        self.shifts_positions = has_position_axes(model)
        self.fused: _FusedPass | None = None
        self._compiled_parts: dict[frozenset[int], _FusedPass] = {}
        # This empty tensor only carries the dtype and the device in which the model computes.
        self._dtype_and_device = torch.empty(0, device=self.hf.device, dtype=model.dtype)
        self._expert_tally = ExpertTally(model, self.hf.device)
        self._mixers = Mixers(model)

        # A trial pass of one token shows which token mixers the model calls, and their sizes.
        survey = self._mixers.survey(self.hf.device)
        self.attention_layers = survey.attention_layers()
        self.recurrent_layers = survey.recurrent_layers()
        # If the pass reached none of our mixers, the model's attention bypasses transformers'
        # interface, and cannot be replaced.
        recurrent_state_size = self.recurrent_layers.numbers
        calls_our_mixers = bool(self.attention_layers.shapes) or recurrent_state_size > 0
        require(calls_our_mixers, "it has its own attention", Unsupported)

    @property
    def model(self) -> nn.Module:
        return self.hf.model

    @property
    def like(self) -> Tensor:
        """A template for new tensors, as in `like.new_zeros(...)`.

        It is empty, but has the dtype and the device in which the network computes.
        """
        return self._dtype_and_device

    @property
    def advance_states(self) -> AdvanceStates:
        return super().advance_states if self.fused is None else self.fused.advance_states

    def fuse(self, backend: Backend) -> None:
        """Compile the forward pass, or raise `Unsupported`. The linear layers must be packed."""
        # If the config has a pad token, some families search the ids for it, only to warn. A trace
        # cannot follow that search.
        for module in self.model.modules():
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *arguments: None
        self.fused = _FusedPass(self.hf, self._mixers, self.attention_layers, backend)

    def refresh(self) -> None:
        if self.fused is not None:
            self.fused.tracer.refresh()
        self._compiled_parts.clear()

    def run(
        self,
        tokens: Tensor,
        attend: Attend,
        taps: Sequence[int],
        *,
        scored: Tensor | None = None,
        key_value_layers: Sequence[int] = (),
    ) -> NetworkOutput:
        """Run `tokens` through the compiled program if possible, and otherwise through the modules.

        `scored` holds the indices of the tokens that need logits. `Network.run` describes the rest.
        """
        if self.fused is not None and isinstance(attend, CachedAttention):
            return self.fused.run(tokens, attend, taps, scored, key_value_layers)
        position_ids = self.hf.position_ids(attend.positions)
        return self.run_modules(
            tokens,
            attend,
            taps,
            scored=scored,
            key_value_layers=key_value_layers,
            position_ids=position_ids,
        )

    def run_modules(
        self,
        tokens: Tensor,
        attend: Attend,
        taps: Sequence[int],
        *,
        scored: Tensor | None,
        key_value_layers: Sequence[int],
        **inputs: Any,
    ) -> NetworkOutput:
        """Do what `run` does through transformers' modules, whose `forward` also gets `inputs`."""
        if isinstance(attend, CachedAttention):
            attend = CachedMix(attend)
        with self._mixers.using(attend) as this_pass, self._expert_tally.counting():
            output = self.hf.run(tokens, taps, scored, use_cache=False, **inputs)
        if not key_value_layers:
            return NetworkOutput(output.features, output.logits)
        keys_and_values = _join_keys_and_values(this_pass.keys_and_values, key_value_layers)
        return NetworkOutput(output.features, output.logits, keys_and_values)

    def run_part(
        self, tokens: Tensor, attend: CachedAttention, skipped: frozenset[int], *, may_compile: bool
    ) -> NetworkOutput:
        if may_compile and self.fused is not None:
            program = compiled_part(self._compiled_parts, skipped, self._compile_without)
            return program.run(tokens, attend, taps=(), scored=None, key_value_layers=())

        position_ids = self.hf.position_ids(attend.positions)
        with self._layer_skipper.skipping(skipped):
            return self.run_modules(
                tokens, attend, taps=(), scored=None, key_value_layers=(), position_ids=position_ids
            )

    def _compile_without(self, skipped: frozenset[int]) -> "_FusedPass":
        assert self.fused is not None
        with self._layer_skipper.skipping(skipped):
            return _FusedPass(self.hf, self._mixers, self.attention_layers, self.fused.backend)

    @cached_property
    def _layer_skipper(self) -> LayerSkipper:
        return LayerSkipper(self.hf, self._mixers)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.hf.embed(tokens)

    def logits(self, features: Tensor) -> Tensor:
        return self.hf.logits(features)

    def output_layer(self) -> OutputLayer:
        return self.hf.output_layer()

    def experts_read(self) -> Tensor | None:
        return self._expert_tally.mean()


class _FusedPass:
    """A model's forward pass as two compiled programs, recorded from one token's pass.

    The first program maps tokens to features, and the second maps the last hidden state to logits.
    They are separate so that a prefill can compute logits for its last tokens only.
    """

    def __init__(
        self, hf: HfModel, mixers: Mixers, layers: AttentionLayers, backend: Backend
    ) -> None:
        self._hidden_size = hf.hidden_size
        self._layers = layers
        self.backend = backend
        self.tracer = backend.new_tracer(layers)
        self.advance_states = self.tracer.advance_states
        # A program reads a token's id as one float32 number. If images shift this model's
        # positions, the row's shift follows as a second number.
        shifts_positions = has_position_axes(hf.model)
        self._token_input = torch.zeros(1, 1, 2 if shifts_positions else 1)

        last_states = []

        # The copy makes the last hidden state a distinct tensor in the trace. The features
        # program ends at that tensor, and the logits program starts from it.
        def keep_last_state(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            last_states.append(arguments[0].clone())
            return last_states[0]

        with (
            hf.output_module.register_forward_pre_hook(keep_last_state),
            mixers.using(self.tracer) as recorded,
            self.tracer.recording(self._token_input),
        ):
            positions = self.tracer.positions
            if shifts_positions:
                positions = positions + self.tracer.as_ids(self._token_input[..., 1:])
            result = hf.model(
                position_ids=hf.position_ids(positions),
                input_ids=self.tracer.as_ids(self._token_input[..., :1]),
                use_cache=False,
                output_hidden_states=True,
            )
        self._hidden_states = result.hidden_states
        self._last_state = last_states[0]
        self._keys_and_values = recorded.keys_and_values
        # Only the logits program is compiled here. The features program depends on which layers a
        # caller wants, so `run` compiles it. `compile` takes a function that lists the results,
        # because it needs them only the first time that it sees a key, here "logits".
        self._logits_program = self.tracer.compile(
            "logits", self._last_state, lambda: [result.logits]
        )

    def run(
        self,
        tokens: Tensor,
        attention: CachedAttention,
        taps: Sequence[int],
        scored: Tensor | None,
        key_value_layers: Sequence[int],
    ) -> NetworkOutput:
        """Run one program from the tokens to their features, and a second one to their logits.

        The first program is compiled once for each combination of `taps` and `key_value_layers`,
        which list the layers whose inputs and whose keys and values are returned. `scored` holds
        the indices of the tokens that need logits, or is None for all.
        """

        def results() -> list[Tensor]:
            tensors = []
            if key_value_layers:
                tensors.append(_join_keys_and_values(self._keys_and_values, key_value_layers))
            tensors += [self._hidden_states[tap] for tap in taps]
            return [*tensors, self._last_state]

        key = (tuple(key_value_layers), tuple(taps))
        features_program = self.tracer.compile(key, self._token_input, results)
        inputs = tokens[..., None].float()  # A program's input must be vectors of float32.
        shifts = attention.cache.position_shifts
        if shifts is not None:
            inputs = torch.cat([inputs, shifts[:, None, None].expand_as(inputs)], -1)
        features = features_program.run_over(inputs, attention)

        keys_and_values = None
        if key_value_layers:
            shapes = [self._layers.shapes[layer] for layer in key_value_layers]
            width = sum(2 * shape.kv_heads * shape.head_dim for shape in shapes)
            keys_and_values, features = features.tensor_split([width], -1)

        last_state = features[..., -self._hidden_size :]
        if scored is not None:
            last_state = take(last_state, scored)
        return NetworkOutput(features, self._logits_program.run(last_state), keys_and_values)


def _join_keys_and_values(
    keys_and_values: Sequence[tuple[Tensor, Tensor]], layers: Sequence[int]
) -> Tensor:
    """Join the keys and then the values of each of `layers` into one tensor.

    Each input is [rows, kv_heads, tokens, head_dim], and the result is [rows, tokens, width].
    """
    tensors: list[Tensor] = []
    for layer in layers:
        tensors += keys_and_values[layer]
    return torch.cat([tensor.transpose(1, 2).flatten(2) for tensor in tensors], -1)

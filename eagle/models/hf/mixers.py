"""Run transformers' own modules with this package's token mixers.

A token mixer is an operation through which a token reads other tokens: attention, a convolution or
a scan (the gated delta rule or Mamba2). Everything else in a decoder treats each token by itself,
so it needs no change for a tree. A `Mix` is an object that supplies the mixers for one pass. A
`Survey` takes the place of a `Mix` in one trial pass, and only records what each layer asks for.

transformers lets each mixer be replaced. Attention goes through its `AttentionInterface`. Its
recurrent families call a few shared functions, which kernels from the Hub may replace. This file
uses both mechanisms. It must switch a model for one forward pass and then leave it exactly as it
was, because the model may belong to the caller, and because `probe.py` compares the switched model
with the original. transformers' two public functions for switching cannot do that:

- `set_attn_implementation` visits every module at each call, has no counterpart that reads the old
  settings back, and only warns when it skips a config. So this file sets the config's field itself.
- `kernelize` loads its kernels from repositories, resets every layer that its mapping leaves out,
  has no inverse, and can be turned off by an environment variable. So this file replaces each
  layer's functions itself.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.activations import ACT2FN

from eagle.errors import Unsupported, require
from eagle.models.hf.private import private
from eagle.models.hf.survey import Survey, SurveyedAttention, SurveyedMask

ATTENTION = "eagle_tree"  # The name of this package's attention in transformers' interface.
# The name of a stand-in attention, which only records each call and each mask in a `Survey`.
_SURVEY = "eagle_tree_survey"
_ATTENTION_FIELD = "_attn_implementation_internal"  # A config names its attention in this field.
_VECTOR_WIDTH = 16  # The CPU's scan needs the width of its values to be a multiple of this.
_L2_NORM_EPS = 1e-6  # transformers normalizes the delta rule's queries and keys with this epsilon.
_ABSENT = object()


@dataclass
class Pass:
    """The state of one forward pass inside `mixing`. Layers are numbered in the order they run."""

    mix: Any
    # The keys and the values of each attention layer that has run so far.
    keys_and_values: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # These count the convolutions and the scans that have run so far.
    convolutions: int = 0
    scans: int = 0


_current_pass: ContextVar[Pass] = ContextVar("pass")


def current_pass() -> Pass:
    """Return the state of the forward pass that is running inside `mixing`."""
    return _current_pass.get()


@contextmanager
def mixing(mix: object) -> Iterator[Pass]:
    """Within this context, route this file's attention, convolution and scan functions to `mix`.

    `mix` is a `Mix`. For a model without recurrent layers, an `Attend` is enough.
    """
    token = _current_pass.set(Pass(mix))
    try:
        yield _current_pass.get()
    finally:
        _current_pass.reset(token)


class Override(NamedTuple):
    """An attribute that is set on an object for the length of a forward pass."""

    owner: object
    name: str
    value: object


class Mixers:
    """Switches one model to this package's mixers. Outside `using`, the model is unchanged."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._configs = _configs_in(model)
        for config in self._configs:
            # `using` overrides this field. Reading it now raises `Unsupported` if it is missing.
            private(config, _ATTENTION_FIELD)
        self._recurrent_overrides: list[Override] = []
        for module in model.modules():
            self._recurrent_overrides += _recurrent_overrides(module)

    @contextmanager
    def using(self, mix: object, attention_name: str = ATTENTION) -> Iterator[Pass]:
        """Within this context, the model uses the mixers of `mix`.

        The model must be called with `use_cache=False`. `attention_name` selects the function in
        transformers' `AttentionInterface` that its layers call.
        """
        overrides = [Override(config, _ATTENTION_FIELD, attention_name) for config in self._configs]
        with overridden(overrides + self._recurrent_overrides), mixing(mix) as current:
            yield current

    @torch.inference_mode()
    def survey(self, device: torch.device) -> Survey:
        """Pass one token through the model, and return a record of its layers' calls of mixers."""
        survey = Survey()
        zero = torch.zeros(1, 1, dtype=torch.long, device=device)
        with self.using(survey, attention_name=_SURVEY):
            self._model(
                input_ids=zero,
                position_ids=zero,
                attention_mask=torch.ones_like(zero),
                use_cache=False,
            )
        return survey


def _configs_in(model: nn.Module) -> list[Any]:
    """Return each distinct config that some module of `model` reads.

    A layer may hold a separate config from the model's.
    """
    configs = {}
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            configs[id(config)] = config
    return list(configs.values())


def _recurrent_overrides(module: nn.Module) -> list[Override]:
    """Return the overrides that make one module call this package's convolution and scans."""
    kernel_names = _replaceable_kernels_of(module)
    if not kernel_names:
        return []

    # The `kernels` library gives a recurrent layer one small module for each replaceable function.
    # Overriding the `forward` of such a kernel module replaces that function.
    kernel_modules = private(module, "_kernel_funcs").values()
    by_name = {kernel_module.kernel_layer_name: kernel_module for kernel_module in kernel_modules}
    overrides = []
    for name in kernel_names:
        require(name in by_name, f"{type(module).__name__} has no kernel named {name}", Unsupported)
        replacement = MethodType(_REPLACEMENTS[name], by_name[name])
        overrides.append(Override(by_name[name], "forward", replacement))

    # The class's own `forward` must run, even if a kernel from the Hub has replaced the whole
    # layer.
    overrides.append(Override(module, "forward", MethodType(type(module).forward, module)))
    return overrides


def _replaceable_kernels_of(module: nn.Module) -> list[str]:
    """Return the kernel names of the recurrent functions that a module's `forward` mentions.

    The `kernels` library lists a module's replaceable functions in `_kernel_funcs`, but that list
    might lack one. Such a function would stay unreplaced, and silently give wrong logits. So the
    names are taken from the code of `forward`, and the caller checks that each one is in the list.
    """
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward):
        return []
    mentioned = forward.__code__.co_names
    return [kernel for function, kernel in _KERNEL_NAMES.items() if function in mentioned]


@contextmanager
def overridden(overrides: list[Override]) -> Iterator[None]:
    """Apply `overrides` within this context, and then put back exactly what was there."""
    originals = [vars(owner).get(name, _ABSENT) for owner, name, _ in overrides]
    for owner, name, value in overrides:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for (owner, name, _), original in zip(overrides, originals, strict=True):
            if original is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original


# `_note_mask`, `_note_attention`, `_attend`, `_convolve`, `_delta_rule` and `_mamba2` each replace
# one of transformers' functions, and take the same arguments as the original.


def _note_mask(
    *,
    mask_function: Callable[..., Tensor],
    dtype: torch.dtype,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    """Record a mask's function in the pass's `Survey`, and return a placeholder for the mask.

    The survey later recognizes the placeholder when a layer passes it to attention.
    """
    tensor = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
    survey = _current_pass.get().mix
    survey.masks.append(SurveyedMask(tensor, mask_function, local_size))
    return tensor


def _note_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Note one layer's call of attention in the pass's `Survey`, and return zeros as output."""
    survey = _current_pass.get().mix
    survey.attentions.append(SurveyedAttention(module, key, value, attention_mask, options))
    rows, heads, tokens, _ = query.shape
    return query.new_zeros(rows, tokens, heads, value.shape[3]), None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attend with the pass's `Mix`, and return the output [rows, tokens, heads, value_dim]."""
    current = _current_pass.get()
    layer = len(current.keys_and_values)
    current.keys_and_values.append((key, value))
    head_dim = query.shape[3]
    value_dim = value.shape[3]

    # A `Mix` always divides its scores by sqrt(head_dim). If the model wants another scale, the
    # query is multiplied by the ratio of the two.
    if options.get("scaling"):
        factor = options["scaling"] * head_dim**0.5
        if not math.isclose(factor, 1):
            query = query * factor

    # A `Mix` also needs values that are as wide as the keys.
    if value_dim < head_dim:
        value = F.pad(value, (0, head_dim - value_dim))
    output = current.mix(layer, query, key, value)
    return output[..., :value_dim].transpose(1, 2).contiguous(), None


def _convolve(
    _kernel_module: nn.Module,  # The unused `self` of the `forward` that this function replaces.
    layer: nn.Conv1d,
    inputs: Tensor,
    *_: Any,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    """Apply a causal convolution and its activation to `inputs` [rows, channels, tokens]."""
    current = _current_pass.get()
    weight = layer.weight[:, 0]
    convolution_index = current.convolutions
    current.convolutions += 1
    output = current.mix.convolve(convolution_index, inputs.mT, weight, layer.bias)
    if activation:
        output = ACT2FN[activation](output)
    return output.mT


def _delta_rule(
    _kernel_module: nn.Module,  # The unused `self` of the `forward` that this function replaces.
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Apply the gated delta rule. transformers calls the log decay `g`, and the gate `beta`.

    The original returns the output and the final state. Here the second result is None, because our
    own cache keeps the state.
    """
    query = query.float()
    key = key.float()
    if options.get("use_qk_l2norm_in_kernel"):
        query = _l2_normalized(query)
        key = _l2_normalized(key)
    scaled_query = query * query.shape[3] ** -0.5
    return _scan(scaled_query, key, value, log_decay=g, gate=beta).to(value.dtype), None


def _mamba2(
    _kernel_module: nn.Module,  # The unused `self` of the `forward` that this function replaces.
    mixer: Any,
    inputs: Tensor,
    keys: Tensor,
    queries: Tensor,
    time_steps: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """Apply Mamba2's scan to `inputs` [rows, tokens, width].

    In the paper's terms, `keys` is B, `queries` is C and `time_steps` is delta. The layer `mixer`
    holds A and D.
    """
    time_steps = F.softplus(time_steps.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    queries = queries.unflatten(2, (mixer.n_groups, -1))
    keys = keys.unflatten(2, (mixer.n_groups, -1))
    input_heads = inputs.unflatten(2, (mixer.num_heads, -1))
    log_decay = -mixer.A_log.float().exp() * time_steps

    scanned = _scan(queries, keys, input_heads * time_steps[..., None], log_decay, gate=None)
    skip_connection = input_heads * mixer.D[:, None]
    return (scanned + skip_connection).flatten(2).to(inputs.dtype)


def _scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, gate: Tensor | None
) -> Tensor:
    """Run the next scan layer of the present pass, through the pass's `Mix`."""
    current = _current_pass.get()
    value_dim = value.shape[3]
    # The CPU's kernel reads whole SIMD vectors, so `value` is padded to a multiple of their width.
    padding = -value_dim % _VECTOR_WIDTH
    if padding:
        value = F.pad(value, (0, padding))
    scan_index = current.scans
    current.scans += 1
    output = current.mix.scan(scan_index, query, key, value, log_decay, gate)
    return output[..., :value_dim]


def _l2_normalized(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt()


AttentionInterface.register(ATTENTION, _attend)
AttentionInterface.register(_SURVEY, _note_attention)
AttentionMaskInterface.register(_SURVEY, _note_mask)

# transformers' recurrent functions, each with the name under which a kernel can replace it.
# transformers gives that name in the function's decorator, and it may differ from the function's.
_KERNEL_NAMES = {
    "causal_conv1d_forward": "causal_conv1d_forward",
    "mamba2_scan_forward": "mamba2_scan_forward",
    "torch_chunk_gated_delta_rule": "chunk_gated_delta_rule",
}
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "mamba2_scan_forward": _mamba2,
    "chunk_gated_delta_rule": _delta_rule,
}

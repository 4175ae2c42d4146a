"""Run transformers' own modules with our token mixers: attention, convolutions and scans.

All else in a decoder treats each token by itself, so it needs no change for a tree. Attention goes
through transformers' attention interface. Its recurrent families all call the few functions in
`_REPLACEMENTS`, and a module that does so runs with those names bound to ours.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.activations import ACT2FN

from eagle.models.hf.survey import Survey, SurveyedAttention, SurveyedMask
from eagle.nn.cache import CachedAttention
from eagle.nn.layer import Attend

ATTENTION = "eagle_tree"  # The name of ours in transformers' attention interface.
_SURVEY = "eagle_tree_survey"  # Under this name, attention and masks are only noted.
_VECTOR = 16  # The CPU's kernel needs a state's rows in whole vectors.


class Mix(Attend, Protocol):
    """nn/recurrent.py describes these two. Each kind of mixer numbers its layers from 0."""

    def convolve(
        self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor: ...

    def scan(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        gate: Tensor | None,
    ) -> Tensor: ...


class CachedMix:
    """The `Mix` of one forward pass over a `KVCache`, or over a `StateCache`."""

    def __init__(self, cached: CachedAttention) -> None:
        self._cached, self._visible = cached, cached.layout.mask.visible
        self._cache: Any = cached.cache

    @property
    def positions(self) -> Tensor:
        return self._cached.positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._cached(layer, query, key, value)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pages = self._cache.row_numbers[1]
        mixed = self._cache.recurrent.convolve(layer, pages, self._visible, inputs, weight)
        return (mixed if bias is None else mixed + bias).to(inputs.dtype)

    def scan(self, layer: int, *inputs: Any) -> Tensor:
        pages = self._cache.row_numbers[1]
        return self._cache.recurrent.scan(layer, pages, self._visible, *inputs)


@dataclass
class Pass:
    mix: Any
    keys_and_values: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Of each layer.
    convolutions: Iterator[int] = field(default_factory=count)
    scans: Iterator[int] = field(default_factory=count)


_current: ContextVar[Pass] = ContextVar("pass")


@contextmanager
def mixing(mix: object) -> Iterator[Pass]:
    """Send the calls of ATTENTION to a `Mix`. Without recurrent layers, an `Attend` is enough."""
    token = _current.set(Pass(mix))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


class Mixers:
    """The model must run without a cache or a mask of its own. Outside `using`, it is unchanged."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        configs = (getattr(module, "config", None) for module in model.modules())
        by_identity = {id(config): config for config in configs}
        self._configs = [
            config for config in by_identity.values() if isinstance(config, PreTrainedConfig)
        ]
        self._forwards: list[tuple[nn.Module, MethodType]] = []
        for module in model.modules():
            original = inspect.unwrap(type(module).forward)
            if not isinstance(original, FunctionType):
                continue
            if _REPLACEMENTS.keys() & original.__code__.co_names:
                rebound = FunctionType(
                    original.__code__,
                    original.__globals__ | _REPLACEMENTS,
                    argdefs=original.__defaults__,
                    closure=original.__closure__,
                )
                self._forwards.append((module, MethodType(rebound, module)))

    @contextmanager
    def using(self, mix: object, attention: str = ATTENTION) -> Iterator[Pass]:
        # Each change holds the attributes of an object, the name of one, and its new value.
        changes: list[tuple[dict[str, Any], str, object]] = []
        for config in self._configs:
            changes.append((vars(config), "_attn_implementation_internal", attention))
        for module, forward in self._forwards:
            changes.append((vars(module), "forward", forward))
        before = [{key: place[key]} if key in place else {} for place, key, _ in changes]
        for place, key, value in changes:
            place[key] = value
        try:
            with mixing(mix) as done:
                yield done
        finally:
            for (place, key, _), old in zip(changes, before, strict=True):
                del place[key]
                place.update(old)

    @torch.inference_mode()
    def survey(self, device: torch.device) -> Survey:
        """Pass one token through the model, and return what its layers did."""
        survey = Survey()
        zero = torch.zeros(1, 1, dtype=torch.long, device=device)
        with self.using(survey, _SURVEY):
            self._model(input_ids=zero, position_ids=zero, attention_mask=zero + 1, use_cache=False)
        return survey


def _note_mask(
    *,
    mask_function: Callable[..., Tensor],
    dtype: torch.dtype,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    tensor = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
    _current.get().mix.masks.append(SurveyedMask(tensor, mask_function, local_size))
    return tensor


def _note_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    attention = SurveyedAttention(module, key, value, attention_mask, options)
    _current.get().mix.attentions.append(attention)
    rows, heads, tokens, _ = query.shape
    return query.new_zeros(rows, tokens, heads, value.shape[3]), None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    own, size = _current.get(), query.shape[3]
    own.keys_and_values.append((key, value))
    factor = (options.get("scaling") or size**-0.5) * size**0.5  # Ours divides by that root.
    query = query if math.isclose(factor, 1) else query * factor
    widened = F.pad(value, (0, size - value.shape[3])) if value.shape[3] < size else value
    mixed = own.mix(len(own.keys_and_values) - 1, query, key, widened)
    return mixed[..., : value.shape[3]].transpose(1, 2).contiguous(), None


def _convolve(
    layer: nn.Conv1d, inputs: Tensor, *_: Any, activation: str | None = None, **__: Any
) -> Tensor:
    own, weight = _current.get(), layer.weight[:, 0]
    mixed = own.mix.convolve(next(own.convolutions), inputs.mT, weight, layer.bias)
    return (ACT2FN[activation](mixed) if activation else mixed).mT


def _scan(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, gate: Any) -> Tensor:
    own, size = _current.get(), value.shape[3]
    widened = F.pad(value, (0, -size % _VECTOR)) if size % _VECTOR else value
    return own.mix.scan(next(own.scans), query, key, widened, log_decay, gate)[..., :size]


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    query, key = query.float(), key.float()
    if options.get("use_qk_l2norm_in_kernel"):
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    return _scan(query * query.shape[3] ** -0.5, key, value, g, beta).to(value.dtype), None


def _mamba2(
    module: Any, inputs: Tensor, keys: Tensor, queries: Tensor, steps: Tensor, *_: Any, **__: Any
) -> Tensor:
    steps = F.softplus(steps.float() + module.dt_bias).clamp(*module.time_step_limit)
    queries, keys = (each.unflatten(2, (module.n_groups, -1)) for each in (queries, keys))
    heads = inputs.unflatten(2, (module.num_heads, -1))
    log_decay = -module.A_log.float().exp() * steps
    mixed = _scan(queries, keys, heads * steps[..., None], log_decay, None)
    return (mixed + heads * module.D[:, None]).flatten(2).to(inputs.dtype)


AttentionInterface.register(ATTENTION, _attend)
AttentionInterface.register(_SURVEY, _note_attention)
AttentionMaskInterface.register(_SURVEY, _note_mask)
_REPLACEMENTS = {
    "causal_conv1d_forward": _convolve,
    "mamba2_scan_forward": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
}

"""The back end that runs float32 models on packed weights and compiled programs."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eagle.backends.cpu import linear
from eagle.backends.cpu.experts import ExpertProjection
from eagle.backends.cpu.training_products import MIN_HIDDEN_SIZE, OneDnnProducts, is_onednn_faster
from eagle.backends.interface import FastPath, Tracer, TunableDecoder
from eagle.backends.reference.backend import ReferenceBackend
from eagle.core.picking import Picker
from eagle.nn.cache import AttentionLayers
from eagle.nn.linear import PackedLinear
from eagle.options import Precision


class CpuBackend(ReferenceBackend):
    """Runs a float32 model on the CPU's kernels, and a model of any other type in plain torch."""

    is_plain = False

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: Precision
    ) -> PackedLinear:
        if precision == "none":
            return linear.frozen_linear(weight, bias, dtype=dtype)
        return linear.quantized_linear(weight, bias, precision)

    def pack_rounded(self, weight: Tensor) -> PackedLinear:
        return linear.rounded_linear(weight)

    def wants_to_fuse(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float32

    def can_fuse(self, dtype: torch.dtype) -> bool:
        return self.wants_to_fuse(dtype) and linear.compiled_kernels_work()

    def pack_experts(
        self,
        weight: Tensor,
        bias: Tensor | None,
        precision: Precision,
        *,
        experts_per_token: int,
        has_input_per_expert: bool,
    ) -> nn.Module:
        pack = partial(self.pack_linear, dtype=torch.float32, precision=precision)
        vectors_per_token = experts_per_token if has_input_per_expert else 1
        return ExpertProjection(weight, bias, pack, experts_per_token, vectors_per_token)

    def narrowest_dtype(self, weight: Tensor) -> torch.dtype:
        from eagle.backends.cpu.kernels.matmul import narrowest

        return narrowest(weight)

    def new_tracer(self, layers: AttentionLayers) -> Tracer:
        from eagle.backends.cpu.fusing import CpuTracer

        return CpuTracer(layers)

    def new_picker(self, width: int, ids: Tensor | None = None) -> Picker:
        from eagle.backends.cpu.kernels.picking import CpuPicker

        return CpuPicker(width, ids)

    def training_products(self, hidden_size: int) -> AbstractContextManager[object]:
        is_worth_it = hidden_size >= MIN_HIDDEN_SIZE and is_onednn_faster()
        return OneDnnProducts() if is_worth_it else nullcontext()

    def fast_paths(self, decoder: TunableDecoder) -> list[FastPath]:
        paths = []
        if decoder.fused is not None:
            # The self-check sets `decoder.fused` to None to compute its reference logits. Enabling
            # this fast path restores the compiled program.
            paths.append(FastPath("fused", "fused layers", partial(_use_program, decoder.fused)))
        return paths + super().fast_paths(decoder)


def _use_program(program: Any, decoder: TunableDecoder) -> None:
    decoder.fused = program

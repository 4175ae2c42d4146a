"""The back end that runs a model on an NVIDIA GPU, with Triton, flash-attn and CUDA graphs."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from eagle.backends.cuda.capture import CudaCapture
from eagle.backends.cuda.flash import MAX_HEAD_DIM, FlashAttention
from eagle.backends.graph_capture import Capture
from eagle.backends.interface import FastPath, TreeTrial, TunableDecoder
from eagle.backends.reference.backend import ReferenceBackend
from eagle.core.step_downs import StepDowns
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps
from eagle.errors import first_line
from eagle.nn.linear import PackedLinear
from eagle.nn.quantized.tensor import matrix_of
from eagle.nn.ranges import RangeAttention
from eagle.options import Precision


@dataclass(frozen=True)
class CudaBackend(ReferenceBackend):
    """Runs a model on a GPU. Each field allows one optimization, or *fast path*.

    The two attention kernels share the work. Triton's kernel handles plain decoding and trees.
    flash-attn handles the passes over many tokens, such as a prefill.
    """

    graphs: bool = False
    """Whether to replay the steps of a round from CUDA graphs."""
    flash: bool = False
    """Whether to attend with flash-attn."""
    triton: bool = False
    """Whether to use Triton's kernels for elementwise operations, trees and quantized weights."""
    triton_attention: bool = False
    """Whether to attend with Triton's kernel for trees."""
    flex: bool = False
    """Whether to train with flex attention."""

    is_plain = False
    """Only the back end of `--kernels plain`, which uses no optimized kernels, sets this."""

    def keeps_quantized(self, weight: Tensor) -> bool:
        matrix = matrix_of(weight)
        if matrix is None:
            return False
        fault: str | None = "they need Triton, one GPU, and a type of at most 32 bits"
        if self.triton:
            from eagle.backends.cuda.quantized_layers import kernel_fault

            fault = kernel_fault(matrix, weight.dtype)
        if fault:
            cause = f"{fault}; so its weights are dequantized, and take more memory"
            self.step_downs.add(without="the kernels for quantized weights", cause=cause)
        return fault is None

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: Precision
    ) -> PackedLinear:
        if precision != "none" or not self.keeps_quantized(weight):
            return super().pack_linear(weight, bias, dtype, precision)
        from eagle.backends.cuda.quantized_layers import quantized_linear

        return quantized_linear(weight, None if bias is None else bias.detach().to(dtype))

    def pack_experts(
        self,
        weight: Tensor,
        bias: Tensor | None,
        precision: Precision,
        *,
        experts_per_token: int,
        has_input_per_expert: bool,
    ) -> nn.Module:
        from eagle.backends.cuda.quantized_layers import QuantizedExperts

        return QuantizedExperts(weight, bias)

    def fast_paths(self, decoder: TunableDecoder) -> list[FastPath]:
        """Return the fast paths that the fields allow and that the model can use."""
        head_dims = [layer.head_dim for layer in decoder.attention_layers.shapes]
        paths = []
        if self.flash and any(head_dim <= MAX_HEAD_DIM for head_dim in head_dims):
            paths.append(FastPath("flash", "flash-attn", _use_flash))
        if self.triton and decoder.has_elementwise_ops:
            paths.append(FastPath("triton", "the Triton kernels", _use_triton_ops))
        if self.triton_attention and head_dims:
            paths.append(
                FastPath("triton attention", "Triton's tree attention", _use_triton_attention)
            )
        return paths + super().fast_paths(decoder)

    def promised_paths(self, *, has_elementwise_ops: bool) -> set[str]:
        """Name the fast paths that `make gpu-check` expects to find in use on any working GPU.

        Only Triton's are named, because graphs, flash-attn and flex attention are checked
        separately.
        """
        # No choice of options sets `triton_attention` without `triton`, so only one is read here.
        if not self.triton_attention:
            return set()
        paths = {"triton attention", "triton trees"}
        # With `torch_compile`, the compiled operations replace Triton's elementwise kernels.
        if has_elementwise_ops and not self.torch_compile:
            paths.add("triton")
        return paths

    def checked_tree_ops(self, trial: TreeTrial) -> tuple[TreeOps, StepDowns]:
        if not self.triton:
            return super().checked_tree_ops(trial)
        return _checked_triton_tree_ops(trial, self.hardware.device)

    def new_graph_capture(self) -> Capture | None:
        return CudaCapture(self.hardware.device) if self.graphs else None

    def new_training_attention(self) -> RangeAttention:
        if not self.flex:
            return super().new_training_attention()
        from eagle.backends.cuda.flex import FlexAttention

        return FlexAttention(self.hardware.tiled_attention)

    def is_compiled(self, attention: RangeAttention) -> bool:
        from eagle.backends.cuda.flex import FlexAttention

        return isinstance(attention, FlexAttention) and not list(attention.step_downs)


def _use_flash(decoder: TunableDecoder) -> None:
    decoder.attention = FlashAttention


def _use_triton_ops(decoder: TunableDecoder) -> None:
    from eagle.backends.cuda.triton_ops import TRITON_OPS

    decoder.use_ops(TRITON_OPS)


def _use_triton_attention(decoder: TunableDecoder) -> None:
    from eagle.backends.cuda.triton_ops import TritonAndFlashAttention, TritonAttention

    flash_passed = "flash" in decoder.fast_paths
    decoder.attention = TritonAndFlashAttention if flash_passed else TritonAttention


@cache
def _checked_triton_tree_ops(trial: TreeTrial, device: torch.device) -> tuple[TreeOps, StepDowns]:
    """Return Triton's tree operations if they grow the same tree as the plain ones.

    Otherwise return the plain operations. The `StepDowns` records that fallback and its reason. The
    result is cached, so each device is checked once, however many drafters ask.
    """
    step_downs = StepDowns("the drafter")
    try:
        from eagle.backends.cuda.triton_trees import TRITON_TREE_OPS

        tensors = trial(TRITON_TREE_OPS, device)
        expected = trial(PLAIN_TREE_OPS, device)
        if all(map(torch.equal, tensors, expected)):
            return TRITON_TREE_OPS, step_downs
        fault = "they grow another tree"
    except Exception as error:  # A compiler may raise any error.
        fault = first_line(error)

    step_downs.add(without="the Triton kernels of a tree", cause=fault)
    return PLAIN_TREE_OPS, step_downs

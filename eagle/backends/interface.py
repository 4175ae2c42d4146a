"""The interface of a back end, and of the objects that pass through it.

A *back end* supplies the kernels that run models on one kind of device. The *plain definitions* are
the same computations in ordinary torch, in `eagle.nn`. A *fast path* replaces some of them with
optimized kernels, and is used only if a self-check finds that it gives the same logits. To *pack* a
layer is to rearrange its weights once for a kernel. To *fuse* a forward pass is to compile it into
one program.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from eagle.backends.graph_capture import Capture
from eagle.backends.hardware import Hardware
from eagle.core.picking import Picker
from eagle.core.step_downs import StepDowns
from eagle.core.target import Decoder
from eagle.core.tree_ops import TreeOps
from eagle.errors import Unsupported
from eagle.nn.cache import Attention, AttentionLayers, CachedAttention
from eagle.nn.elementwise import ElementwiseOps
from eagle.nn.linear import PackedLinear
from eagle.nn.ranges import RangeAttention
from eagle.nn.recurrent import Mix, Recurrent, ScanShape
from eagle.options import Precision

# A `TreeTrial` grows a sample tree on a device with some `TreeOps`, and returns the tree's tensors.
TreeTrial = Callable[[TreeOps, torch.device], list[Tensor]]


class TunableDecoder(Decoder, Protocol):
    """A decoder whose kernels a back end can replace."""

    attention: Attention
    """The attention implementation. Each cache that the decoder makes from now on will use it."""
    fused: Any
    """The compiled program that runs a whole forward pass, or None."""
    fast_paths: list[str]
    """The names of the fast paths that are switched on."""
    step_downs: StepDowns
    """The fast paths that could not be used, each with the reason."""

    @property
    def ops(self) -> ElementwiseOps:
        """The operations between the layers' matrix products."""

    @property
    def attention_layers(self) -> AttentionLayers:
        """The shapes of the decoder's attention layers."""

    @property
    def has_elementwise_ops(self) -> bool:
        """Whether `use_ops` can replace the layers' norms, activations and rotations.

        The layers of a transformers model compute those themselves, so for them it is False.
        """

    @property
    def may_have_experts(self) -> bool:
        """Whether some layer may route each token to a few experts."""

    def use_ops(self, ops: ElementwiseOps) -> None:
        """Make the layers use `ops`."""


class FastPath(NamedTuple):
    """A faster way to run some part of a decoder, which must pass a self-check."""

    name: str  # An answer file records the path under this name.
    description: str  # Warnings refer to the path by these words.
    switch_on: Callable[[TunableDecoder], None]
    replaces: str | None = None  # The name of an earlier path that this one supersedes, if any.


class CompiledProgram(Protocol):
    """A part of a traced forward pass that runs as one call, for any number of tokens."""

    def run(self, inputs: Tensor) -> Tensor:
        """Run a program that has no attention or recurrence on `inputs` [..., width]."""

    def run_over(self, inputs: Tensor, attention: CachedAttention) -> Tensor:
        """Run on `inputs` [rows, tokens, width], over the cache and the mask of `attention`."""


class Tracer(Mix, Protocol):
    """Records a model's forward pass on one token, so that the pass can be compiled.

    During that pass, the model must call the tracer for its attention, convolutions and scans,
    which are the methods of `Mix`.
    """

    def recording(self, source: Tensor) -> AbstractContextManager[None]:
        """Record everything that is computed from the one token's input, `source`."""

    def as_ids(self, tensor: Tensor) -> Tensor:
        """Cast a program's input [..., 1] to integer token ids [...].

        A compiled program takes only float32 inputs, so token ids are passed to it as floats.
        """

    def pick(self, picker: Picker, logits: Tensor) -> Tensor:
        """Record that `picker` finds the best tokens. `Picker.read` understands the result."""

    def compile(
        self, key: Hashable, source: Tensor, results: Callable[[], list[Tensor]]
    ) -> CompiledProgram:
        """Return the program that maps `source` to the `results`, joined along their last axis.

        The program is compiled at the first call with this `key`, and then kept.
        """

    def refresh(self) -> None:
        """Bring the programs up to date with weights that have been overwritten in place."""

    def advance_states(
        self, recurrent: Recurrent, accepted_paths: Tensor, shape: ScanShape
    ) -> None:
        """Update the recurrent states with the tokens that were accepted.

        Use this in place of `Recurrent.advance`, so that the update has the same arithmetic as the
        compiled programs. `accepted_paths` has one row for each accepted path, which names the
        path's tokens and the state to update. `Recurrent.advance` describes the layout.
        """


@dataclass(frozen=True)
class Backend(ABC):
    """A way to run models on one device. `ReferenceBackend` implements it in plain torch."""

    hardware: Hardware
    step_downs: StepDowns = field(
        default_factory=lambda: StepDowns("the model"), compare=False, repr=False, kw_only=True
    )
    """The kernels that could not be used while weights were packed, each with the reason."""

    is_plain: ClassVar[bool]
    """Whether this back end uses only the plain definitions, as `--kernels plain` asks."""

    @property
    def kernels_flag(self) -> str:
        """The value of `--kernels` that selects this back end, as an answer file records it."""
        return "plain" if self.is_plain else "auto"

    # The methods for packing weights.

    def keeps_quantized(self, weight: Tensor) -> bool:
        """Return whether `weight` is a `QuantizedTensor` that a kernel multiplies by as it is."""
        return False

    @abstractmethod
    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: Precision
    ) -> PackedLinear:
        """Return a frozen layer for `weight` [outputs, inputs] that computes in `dtype`.

        The weights keep their exact values, unless `precision` is "int8" or "int4". `weight` may be
        a `QuantizedTensor`. If its integers already fit that precision, they are not rounded again.
        """

    @abstractmethod
    def pack_rounded(self, weight: Tensor) -> PackedLinear:
        """Return a frozen layer that may round its weights for speed. Only drafters may use it."""

    # The methods for fusing a forward pass into one compiled program.

    def wants_to_fuse(self, dtype: torch.dtype) -> bool:
        """Return whether this back end has compiled programs for models in `dtype`."""
        return False

    def can_fuse(self, dtype: torch.dtype) -> bool:
        """Return whether `wants_to_fuse` is true, and the compiled programs work on this machine.

        Quantized weights, `pack_experts`, `narrowest_dtype`, `new_tracer` and `new_picker` may be
        used only if this is true. `pack_experts` also takes a weight that the back end
        `keeps_quantized`.
        """
        return False

    def pack_experts(
        self,
        weight: Tensor,
        bias: Tensor | None,
        precision: Precision,
        *,
        experts_per_token: int,
        has_input_per_expert: bool,
    ) -> nn.Module:
        """Return one projection of a layer of experts, from `weight` [experts, outputs, inputs].

        The module takes inputs [tokens, 1 or experts_per_token, inputs] and the chosen experts
        [tokens, experts_per_token], and returns [tokens, experts_per_token, outputs]. Its attribute
        `distinct` is a scalar that counts the different experts that its last call used.
        """
        raise Unsupported("this back end does not pack experts")

    def narrowest_dtype(self, weight: Tensor) -> torch.dtype:
        """Return the narrowest type that holds `weight` exactly, and that the kernels can read."""
        return weight.dtype

    def new_tracer(self, layers: AttentionLayers) -> Tracer:
        """Return a tracer for a model whose linear layers are all packed."""
        raise Unsupported("this back end does not compile forward passes")

    def new_picker(self, width: int, ids: Tensor | None = None) -> Picker:
        """Return a picker for logits of this `width`. `ids` holds each logit's token, if given."""
        raise Unsupported("this back end has no kernel that picks tokens")

    # The methods for choosing fast paths.

    @abstractmethod
    def fast_paths(self, decoder: TunableDecoder) -> list[FastPath]:
        """Return the fast paths to try on a decoder, in order. Each builds on those before it."""

    @abstractmethod
    def promised_paths(self, *, has_elementwise_ops: bool) -> set[str]:
        """Name the fast paths that should pass their self-checks on any working GPU.

        `make gpu-check` fails if one of them is not in use. The name "triton trees" stands for the
        operations of `checked_tree_ops`.

        `has_elementwise_ops` says whether the model's layers can use a back end's elementwise
        kernels, such as its norms. If they cannot, the path with those kernels is left out.
        """

    @abstractmethod
    def checked_tree_ops(self, trial: TreeTrial) -> tuple[TreeOps, StepDowns]:
        """Return the fastest tree operations that pass `trial`, and a record of any that failed.

        Operations pass if `trial` returns the same tensors with them as with the plain ones.
        """

    @abstractmethod
    def new_graph_capture(self) -> Capture | None:
        """Return a way to capture functions as graphs, or None if this back end uses no graphs."""

    @abstractmethod
    def new_training_attention(self) -> RangeAttention:
        """Return the attention for one training run. It may compile itself at its first use."""

    def training_products(self, hidden_size: int) -> AbstractContextManager[object]:
        """Return a context in which the float32 products of a head this wide train fastest."""
        return nullcontext()

    def is_compiled(self, attention: RangeAttention) -> bool:
        """Return whether a training `attention` has run a compiled kernel in every call so far."""
        return False

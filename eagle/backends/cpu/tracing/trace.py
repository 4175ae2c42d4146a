"""Record what torch does to one token.

A `Trace` sees every ATen operation that runs inside it. It tracks which tensors depend on the
token, and recognizes them by their storage, which is called a *memory* here. An operation on such a
tensor is run and recorded, and its result then depends on the token too. Any other operation is
just run, and its result is a constant of the program. A view, such as a slice or a transpose, needs
no record: later operations simply read the same storage with other strides.

The records later become a *program*, which is a list of calls of compiled kernels, or *steps*. Each
memory becomes one of the program's *buffers*, which are contiguous arrays that its steps work on.

A constant may come from the model's weights, as `1 + norm.weight` does. So the trace also keeps a
way to compute each constant again, for when the weights have been updated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eagle.backends.cpu.kernels.lookup import Lookup
from eagle.backends.cpu.kernels.matmul import Panels
from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.kernels.tokenwise import ELEMENTWISE
from eagle.backends.cpu.tracing.composites import decomposition_of
from eagle.backends.cpu.tracing.constants import Constants
from eagle.errors import Unsupported, require

# An `AddSteps` takes a program, a source buffer and a target buffer. It appends to the program the
# kernel calls, or *steps*, that compute the target from the source.
AddSteps = Callable[[Program, Buffer, Buffer], None]
# These operations only change a tensor's shape, but ATen does not set their `is_view` flag.
_VIEWS_WITHOUT_IS_VIEW_FLAG = ("_unsafe_view", "squeeze_", "unsqueeze_", "transpose_")


@dataclass(eq=False)
class Memory:
    """The storage of a tensor that depends on the token. It becomes a buffer of the program."""

    tensor: Tensor
    """A tensor that uses the storage. Holding it keeps torch from reusing the storage's address."""

    @property
    def size(self) -> int:
        """The number of elements in the whole storage."""
        return self.tensor.untyped_storage().nbytes() // self.tensor.itemsize


class Operand(NamedTuple):
    """An input or the result of a recorded operation."""

    memory: Memory | None
    """The storage that the operand lies in, or None if the operand is a constant."""
    view: Tensor
    """The operand, broadcast to the operation's shape. Its strides say how to walk the storage."""


class Operation(NamedTuple):
    """One of the small operations that `tokenwise.interpret` runs.

    The operations "sum" and "top" (top-k) work along the last axis.
    """

    name: str
    result: Operand
    inputs: Sequence[Operand]
    entry_count: int = 0
    """For gather and scatter, the size of the indexed axis. For top-k, the number k."""
    entry_stride: int = 0
    """The stride in elements of the indexed axis, or for top-k of the k indices in the result."""


class Call(NamedTuple):
    """The record of work that runs on dedicated compiled kernels, such as a product or attention.

    Those kernels take all the tokens at once. A call has exactly one input. The input and the
    result are each contiguous, and each covers a whole storage.
    """

    add_steps: AddSteps
    """The function that appends the calls of those kernels to a program."""
    result: Operand
    inputs: tuple[Operand]


Record = Operation | Call


class Trace(TorchDispatchMode):
    """A context that appends to `records` every operation on a tensor that depends on the token."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[Record] = []
        self.constants = Constants()
        self._memories_by_address: dict[int, Memory] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Tell torch not to hide this class from `torch.compile`, which never runs in a trace.

        To hide it, torch would import its whole compiler, and that slows every start.
        """
        return False

    def track(self, tensor: Tensor) -> Memory:
        """Note that a tensor depends on the token, and return its memory."""
        address = tensor.untyped_storage().data_ptr()
        return self._memories_by_address.setdefault(address, Memory(tensor))

    def memory_of(self, value: object) -> Memory | None:
        """Return the memory of a tensor that depends on the token, and None for anything else."""
        if not isinstance(value, Tensor) or value.numel() == 0:
            return None
        return self._memories_by_address.get(value.untyped_storage().data_ptr())

    def as_whole_buffer(self, tensor: Tensor) -> Tensor:
        """Return `tensor` if it is contiguous and covers the whole of a tracked storage.

        Otherwise record a copy of it into a new storage, and return the copy.
        """
        memory = self.memory_of(tensor)
        if memory and tensor.is_contiguous() and tensor.numel() == memory.size:
            return tensor
        copy = torch.zeros(tensor.shape)
        self._record("copy", copy, [tensor])
        return copy

    def record_call(self, add_steps: AddSteps, source: Tensor, result: Tensor) -> Tensor:
        """Record that compiled kernels compute `result` from `source`. Return `result`.

        `add_steps` is a callback that will append those kernels to a program.
        """
        # The kernels take a whole buffer as their input, so a slice or a strided view is copied.
        source = self.as_whole_buffer(source)
        result_operand = Operand(self.track(result), result)
        source_operand = Operand(self.memory_of(source), source)
        self.records.append(Call(add_steps, result_operand, (source_operand,)))
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run and record one ATen operation. torch turns the trace off while this method runs."""
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        depends_on_token = any(self.memory_of(value) for value in tree_leaves((args, kwargs)))
        reads_only_a_shape = name.endswith("_like") or name.startswith("new_")
        if name in _VIEWS_WITHOUT_IS_VIEW_FLAG:
            return func(*args, **kwargs)
        if not depends_on_token or reads_only_a_shape:
            return self.constants.compute(func, args, kwargs)

        with self:  # The trace is turned on again, so that it records the simpler operations.
            result = _run_as_simpler_operations(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view:
            return func(*args, **kwargs)

        is_supported = name in ELEMENTWISE or name in _RECORDERS
        require(is_supported, f"no compiled step does {func}", Unsupported)
        result = func(*args, **kwargs)
        if name in ELEMENTWISE:
            self._record_elementwise(name, result, args, kwargs)
        else:
            _RECORDERS[name](self, result, *args, **kwargs)
        return result

    def _record_elementwise(
        self, name: str, out: Tensor, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        has_no_options = options in ({}, {"alpha": 1})
        is_supported = has_no_options and len(inputs) == ELEMENTWISE[name].input_count
        require(is_supported, f"no compiled step does {name} with options", Unsupported)
        self._record(name, out, inputs)

    def _record_copy(
        self, out: Tensor, destination: Tensor, source: Tensor, non_blocking: bool = False
    ) -> None:
        """Record `destination.copy_(source)`. Its result, `out`, is the same as `destination`."""
        storage_size = Memory(out).size
        was_constant = self.memory_of(out) is None
        if was_constant and out.numel() < storage_size:
            # From now on the storage depends on the token, so the program will give it new memory
            # for each token. Only a part of it is written here. So an extra copy first fills the
            # new memory with the constant's values.
            storage = out.as_strided([storage_size], [1], 0)
            self._record("copy", storage, [storage])
        self._record("copy", out, [source])

    def _record_sum(
        self, out: Tensor, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False, **_: Any
    ) -> None:
        require(dims and len(dims) == 1, "it sums over several axes", Unsupported)
        rows = x.movedim(dims[0], -1)
        # `_record` needs the result to have the input's shape, so each total is repeated along the
        # summed axis.
        totals = out.view(*rows.shape[:-1], 1).expand_as(rows)
        self._record("sum", totals, [rows])

    def _record_topk(
        self, out: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> None:
        """Record the operation "top", which finds the k indices, and a gather of their values."""
        require(largest, "it takes the smallest values", Unsupported)
        values, indices = out
        index_rows = indices.movedim(dim, -1)
        rows = x.movedim(dim, -1)
        # For each row, the kernel needs only the address at which to start writing. It writes `k`
        # indices from there, `entry_stride` apart. That first output element is expanded, because
        # `_record` needs the result to have the input's shape.
        output_starts = index_rows[..., :1].expand_as(rows)
        self._record(
            "top", output_starts, [rows], entry_count=k, entry_stride=index_rows.stride(-1)
        )
        self._record_gather(values, x, dim, indices)

    def _record_gather(self, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> None:
        """Record `x.gather(dim, index)`.

        The operand `table` points at index 0 of `x` along `dim`. To reach the element that `index`
        names, the kernel adds `index * entry_stride` to that address.
        """
        is_constant = self.memory_of(x) is None
        if is_constant:  # A constant is copied, since the model may change it later.
            x = self.constants.float32_copy(x)
        table = Operand(self.memory_of(x), _at_index_zero(x, dim, index.shape))
        self._record(
            "gather", out, [table, index], entry_count=x.shape[dim], entry_stride=x.stride(dim)
        )

    def _record_embedding(self, out: Tensor, weight: Tensor, ids: Tensor, *_: Any) -> None:
        """Record a lookup in a constant table. The table may be large, so it is read in place."""
        require(not self.memory_of(weight), "it computes a table of embeddings", Unsupported)
        if not weight.is_floating_point():  # The kernel reads only floats.
            weight = self.constants.float32_copy(weight)
        lookup = Lookup(weight)
        self.constants.on_refresh(lookup.follow_table)
        self.record_call(add_steps=lookup.add_to, source=ids, result=out)

    def _record_scatter(self, out: Tensor, x: Tensor, dim: int, index: Tensor, values: Any) -> None:
        """Record `x.scatter(dim, index, values)` as a copy of `x`, and a scatter into that copy."""
        self._record("copy", out, [x])
        # `destination` points at index 0 along `dim`, an axis of `entry_count` elements. To reach
        # the element that `index` names, the kernel adds `index * entry_stride` to that address.
        destination = _at_index_zero(out, dim, index.shape)
        self._record(
            "scatter",
            destination,
            [values, index],
            entry_count=x.shape[dim],
            entry_stride=out.stride(dim),
        )

    def _record_mm(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        """Record the product of one vector with a constant matrix, which is packed here."""
        has_constant_weights = not self.memory_of(weight) and not self.memory_of(bias)
        is_linear_layer = len(x) == 1 and has_constant_weights
        require(is_linear_layer, "it multiplies matrices that are no linear layer", Unsupported)
        packed_layer = Panels(weight.T, bias)
        self.constants.on_refresh(lambda: packed_layer.refill(weight.T, bias))
        self.record_call(add_steps=packed_layer.add_to, source=x, result=out)

    def _record_addmm(self, out: Tensor, bias: Tensor, x: Tensor, weight: Tensor) -> None:
        self._record_mm(out, x, weight, bias)

    def _record(
        self,
        name: str,
        out: Tensor,
        inputs: Sequence[Any],
        *,
        entry_count: int = 0,
        entry_stride: int = 0,
    ) -> None:
        """Append an `Operation`, unless its result is empty.

        An input may be a tensor or a number. For gather and scatter, `entry_count` and
        `entry_stride` are the size and the stride of the indexed axis. For top-k, they are k and
        the stride of the k indices in the result.
        """
        if out.numel() == 0:
            return
        operands = [self._operand(value, out.shape) for value in inputs]
        # The model may later reshape `out` in place, so the record keeps a separate view.
        result = Operand(self.track(out), out.as_strided(out.shape, out.stride()))
        self.records.append(Operation(name, result, operands, entry_count, entry_stride))

    def _operand(self, value: Any, shape: torch.Size) -> Operand:
        """Broadcast an input to `shape`.

        A constant is copied, since the model may change it later.
        """
        if isinstance(value, Operand):
            return value
        if memory := self.memory_of(value):
            return Operand(memory, value.expand(shape))
        constant = self.constants.float32_copy(torch.as_tensor(value))
        return Operand(None, constant.expand(shape))


# Each recorder takes an ATen operation's result, and then that operation's own arguments.
_RECORDERS: dict[str, Callable[..., None]] = {
    "addmm": Trace._record_addmm,
    "copy_": Trace._record_copy,
    "embedding": Trace._record_embedding,
    "gather": Trace._record_gather,
    "mm": Trace._record_mm,
    "scatter": Trace._record_scatter,
    "sum": Trace._record_sum,
    "topk": Trace._record_topk,
}


def _run_as_simpler_operations(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `func` as several simpler operations. Return NotImplemented if that is not possible."""
    if decomposition := decomposition_of(func):
        return decomposition(*args, **kwargs)

    # ATen itself defines some operations, such as `linear`, in terms of others.
    result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result

    # An operation in place, such as `mul_`, becomes its plain form and a copy.
    name = func.overloadpacket.__name__
    if name.endswith("_") and name != "copy_":
        plain_form = getattr(torch.ops.aten, name.removesuffix("_"))
        return args[0].copy_(plain_form(*args, **kwargs))
    return NotImplemented


def _at_index_zero(x: Tensor, dim: int, shape: torch.Size) -> Tensor:
    """Return a view of `x` with `shape`, which repeats the slice at index 0 along `dim`.

    To reach an indexed element, a gather or a scatter moves `index * x.stride(dim)` elements on
    from this view.
    """
    strides = list(x.stride())
    strides[dim] = 0
    return x.as_strided(shape, strides)

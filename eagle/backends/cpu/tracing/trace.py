"""Record what torch does to one token. Whatever does not depend on the token is a constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eagle.backends.cpu.kernels.matmul import Panels
from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.kernels.tokenwise import ELEMENTWISE
from eagle.backends.cpu.tracing.composites import COMPOSITES
from eagle.errors import Unsupported, require

AddSteps = Callable[[Program, Buffer, Buffer], None]  # It is given a source and a target.
_VIEWS = ("_unsafe_view", "squeeze_", "unsqueeze_", "transpose_")  # ATen does not mark these.


@dataclass(eq=False)
class Memory:
    """The storage of a tensor that depends on the token. It becomes a buffer of the program."""

    tensor: Tensor  # Keeping it keeps its address from being used again.

    @property
    def size(self) -> int:
        return self.tensor.untyped_storage().nbytes() // self.tensor.itemsize


class Operand(NamedTuple):
    memory: Memory | None  # None is a constant.
    view: Tensor  # It has the shape of the operation.


class Operation(NamedTuple):
    """One of tokenwise.py's `CODES`. A sum or a `top` runs along the last axis."""

    code: str
    operands: Sequence[Operand]  # The result comes first.
    limit: int = 0
    step: int = 0  # In entries.


class Call(NamedTuple):
    """Steps that take all the tokens at once, such as a product or attention."""

    add_to: AddSteps
    operands: tuple[Operand, Operand]  # The result, and then the source. Each fills its memory.


class Trace(TorchDispatchMode):
    """Within this context, it records the operations on tensors that are `marked`."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[Operation | Call] = []
        self._memories: dict[int, Memory] = {}

    def marked(self, tensor: Tensor) -> Memory:
        """Say that a new tensor depends on the token."""
        return self._memories.setdefault(tensor.untyped_storage().data_ptr(), Memory(tensor))

    def memory_of(self, value: object) -> Memory | None:
        if not (isinstance(value, Tensor) and value.numel()):
            return None
        return self._memories.get(value.untyped_storage().data_ptr())

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or else a copy, that fills its memory in order."""
        memory = self.memory_of(tensor)
        if memory and tensor.is_contiguous() and tensor.numel() == memory.size:
            return tensor
        copy = torch.zeros(tensor.shape)
        self._record("copy", copy, tensor)
        return copy

    def call(self, add_to: AddSteps, source: Tensor, result: Tensor) -> Tensor:
        """Record that steps of the program turn `source` into the new tensor `result`."""
        source = self.whole(source)
        operands = Operand(self.marked(result), result), Operand(self.memory_of(source), source)
        self.records.append(Call(add_to, operands))
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        is_constant = not any(map(self.memory_of, tree_leaves((args, kwargs))))
        if is_constant or name.endswith("_like") or name.startswith("new_") or name in _VIEWS:
            return func(*args, **kwargs)
        with self:
            if name in COMPOSITES:
                return COMPOSITES[name](*args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if name.endswith("_") and name != "copy_":
                return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
        if func.is_view:
            return func(*args, **kwargs)
        record = self._elementwise if name in ELEMENTWISE else getattr(self, f"_on_{name}", None)
        require(record, f"no compiled step does {func}", Unsupported)
        assert record
        result = func(*args, **kwargs)
        record(*([name] if name in ELEMENTWISE else []), result, *args, **kwargs)
        return result

    def _elementwise(self, code: str, out: Tensor, *inputs: Any, **options: Any) -> None:
        is_plain = len(inputs) == ELEMENTWISE[code][0] and options in ({}, {"alpha": 1})
        require(is_plain, f"no compiled step does {code} with options", Unsupported)
        self._record(code, out, *inputs)

    def _on_copy_(self, out: Tensor, _: Tensor, source: Tensor, *__: Any) -> None:
        if not self.memory_of(out) and out.numel() < Memory(out).size:
            rest = out.as_strided([Memory(out).size], [1], 0)  # It keeps what it holds.
            self._record("copy", rest, rest)
        self._record("copy", out, source)

    def _on_sum(self, out: Tensor, x: Tensor, dims: Sequence[int] = (), *_: Any, **__: Any) -> None:
        require(dims and len(dims) == 1, "it sums over several axes", Unsupported)
        x = x.movedim(dims[0], -1)
        self._record("sum", out.view(*x.shape[:-1], 1).expand_as(x), x)

    def _on_topk(
        self, out: Any, x: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any
    ) -> None:
        require(largest, "it takes the smallest values", Unsupported)
        values, places = out
        ranks, rows = places.movedim(dim, -1), x.movedim(dim, -1)
        self._record(
            "top", ranks[..., :1].expand_as(rows), rows, limit=count, step=ranks.stride(-1)
        )
        self._on_gather(values, x, dim, places)

    def _on_gather(self, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> None:
        x = x if self.memory_of(x) else x.float().clone()
        firsts = Operand(self.memory_of(x), _first_entries(x, dim, index.shape))
        self._record("gather", out, firsts, index, limit=x.shape[dim], step=x.stride(dim))

    def _on_embedding(self, out: Tensor, table: Tensor, ids: Tensor, *_: Any) -> None:
        table = table if table.is_floating_point() or self.memory_of(table) else table.float()
        firsts = Operand(self.memory_of(table), table[0].expand_as(out))
        self._record("gather", out, firsts, ids[..., None], limit=len(table), step=table.stride(0))

    def _on_scatter(self, out: Tensor, x: Tensor, dim: int, index: Tensor, values: Any) -> None:
        self._record("copy", out, x)
        firsts = _first_entries(out, dim, index.shape)
        self._record("scatter", firsts, values, index, limit=x.shape[dim], step=out.stride(dim))

    def _on_mm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        is_layer = len(x) == 1 and not (self.memory_of(weight) or self.memory_of(bias))
        require(is_layer, "it multiplies matrices that are no linear layer", Unsupported)
        self.call(Panels(weight.T, bias).add_to, x, out)

    def _on_addmm(self, out: Tensor, bias: Tensor, x: Tensor, weight: Tensor) -> None:
        self._on_mm(out, x, weight, bias)

    def _record(self, code: str, out: Tensor, *inputs: Any, limit: int = 0, step: int = 0) -> None:
        if out.numel():
            operands = [self._operand(each, out.shape) for each in inputs]
            result = Operand(self.marked(out), out.as_strided(out.shape, out.stride()))
            self.records.append(Operation(code, [result, *operands], limit, step))

    def _operand(self, value: Any, shape: torch.Size) -> Operand:
        if isinstance(value, Operand):
            return value
        if memory := self.memory_of(value):
            return Operand(memory, value.expand(shape))
        return Operand(None, torch.as_tensor(value).to(torch.float32, copy=True).expand(shape))


def _first_entries(x: Tensor, dim: int, shape: torch.Size) -> Tensor:
    """Return a view of `shape` that repeats the first entry along `dim`."""
    strides = list(x.stride())
    strides[dim] = 0
    return x.as_strided(shape, strides)

"""Linear layers that join several projections, or whose weights a back end has packed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor, nn


class Product(Protocol):
    """A matrix and a bias, in the form that one kernel reads."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [..., in_features] to `inputs @ weight.T + bias`."""

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        """See `PackedLinear.refill`."""


# A tracer cannot see a packed layer's kernel, which bypasses torch. So it sets this variable to a
# function that each packed layer calls with its product, its inputs and its result.
product_observer: ContextVar[Callable[[Product, Tensor, Tensor], None] | None] = ContextVar(
    "product_observer", default=None
)


class FusedLinear(nn.Linear):
    """Several projections of one input, computed as one product.

    `parts` maps each projection's name in a checkpoint to the width of its output.
    """

    def __init__(self, in_features: int, parts: dict[str, int], *, bias: bool) -> None:
        super().__init__(in_features, sum(parts.values()), bias=bias)
        self.parts = parts


class PackedLinear(nn.Module):
    """A frozen linear layer whose weights lie in the layout that one kernel reads fastest.

    `kernel` names that kernel, as an answer file records it.
    """

    def __init__(self, kernel: str, product: Product) -> None:
        super().__init__()
        self.kernel = kernel
        self.product = product

    def forward(self, inputs: Tensor) -> Tensor:
        result = self.product(inputs)
        if observer := product_observer.get():
            observer(self.product, inputs, result)
        return result

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Overwrite the weights with others of the same shape, on the same device and in any type.

        The layer then computes exactly what a newly packed one would. Return whether the weights
        had to move to new memory, because their old type could not hold them.
        """
        return self.product.refill(weight, bias)


def kernels_in(model: nn.Module) -> list[str]:
    """Return the names of the kernels that a model's packed layers use."""
    return sorted({layer.kernel for layer in model.modules() if isinstance(layer, PackedLinear)})

"""Linear layers that join several projections, or whose weights a back end has packed."""

from collections.abc import Callable

from torch import Tensor, nn

# A `Product` maps inputs [..., in_features] to `inputs @ weight.T + bias`.
Product = Callable[[Tensor], Tensor]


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
        return self.product(inputs)


def kernels_in(model: nn.Module) -> list[str]:
    """Return the names of the kernels that a model's packed layers use."""
    return sorted({layer.kernel for layer in model.modules() if isinstance(layer, PackedLinear)})

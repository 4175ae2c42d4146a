"""The Muon optimizer (Jordan et al., 2024), which orthogonalizes each matrix's momentum.

torch.optim.Muon always iterates in bfloat16, which is many times slower on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # It moves every singular value towards 1.
_ITERATIONS = 5
_STRIP = 144  # A symmetric product is computed this many rows at a time.


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype  # The type in which the iteration runs.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                update = orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
                # The update is scaled to the size of AdamW's, so that one learning rate suits both.
                size = 0.2 * max(matrix.shape) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * size)


def orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    # Iterating on the small Gram matrix alone halves the work, but bfloat16 is too coarse for that.
    at_once = _ITERATIONS if matrix.dtype == torch.float32 else 1
    for _ in range(_ITERATIONS // at_once):
        matrix = _factor(_symmetric_product(matrix, matrix.T), at_once) @ matrix
    return matrix


def _factor(gram: Tensor, iterations: int) -> Tensor:
    """Return what these Newton-Schulz iterations multiply a matrix by, given its Gram matrix."""
    a, b, c = _QUINTIC
    step = _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    step.diagonal().add_(a)
    if iterations == 1:
        return step
    following = _symmetric_product(_symmetric_product(step, gram), step)
    return _symmetric_product(_factor(following, iterations - 1), step)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices whose product is symmetric. A CPU computes only the upper part."""
    size = len(left)
    product, height = left.new_empty(size, size), _STRIP if left.is_cpu else size
    for start in range(0, size, height):
        strip = left[start : start + height] @ right[:, start:]
        product[start:, start : start + height] = strip.T
        product[start : start + height, start:] = strip
    return product

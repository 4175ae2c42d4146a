"""The Muon optimizer (Jordan et al., 2024), which orthogonalizes each matrix's update.

Muon takes the Nesterov momentum of a matrix's gradient, and moves all of its singular values
towards 1. It does so without an SVD, by five Newton-Schulz iterations

    X <- (a I + b G + c G^2) X,   where G = X X^T is the Gram matrix.

torch.optim.Muon is not used, because it always iterates in bfloat16, which is many times slower
on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from eagle.backends.devices import hardware_of

_MOMENTUM = 0.95
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # These are a, b and c.
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # The entries of a typical update by AdamW have about this size.
_STRIP = 144  # A symmetric product is computed this many rows at a time.


class Muon(torch.optim.Optimizer):
    """Muon with decoupled weight decay. `dtype` is the type in which the iterations run."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    self._update(matrix, matrix.grad, group["lr"], group["weight_decay"])

    def _update(self, matrix: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        update = orthogonalize(gradient.lerp(momentum, _MOMENTUM).to(self._dtype))

        # The update is scaled to the size of AdamW's, so that one learning rate suits both.
        scale = _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
        matrix.mul_(1 - lr * weight_decay)
        matrix.add_(update, alpha=-lr * scale)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return a matrix with the singular vectors of `matrix`, and with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the transpose is smaller.
        return orthogonalize(matrix.T).T

    # The iteration needs every singular value to be at most 1, which this division ensures.
    matrix = matrix / (matrix.norm() + 1e-12)

    # Running all the iterations on the small Gram matrix alone halves the work. bfloat16 is too
    # coarse for that, so there the Gram matrix is computed again for each iteration.
    iterations_per_gram = _ITERATIONS if matrix.dtype == torch.float32 else 1
    for _ in range(_ITERATIONS // iterations_per_gram):
        matrix = _multiplier(_symmetric_product(matrix, matrix.T), iterations_per_gram) @ matrix
    return matrix


def _multiplier(gram: Tensor, iterations: int) -> Tensor:
    """Return the matrix M such that M X equals X after `iterations` Newton-Schulz iterations.

    `gram` is X X^T.
    """
    a, b, c = _COEFFICIENTS
    polynomial = _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    polynomial.diagonal().add_(a)
    if iterations == 1:
        return polynomial

    # One iteration turns X into P X, where P is the polynomial. So it turns G into P G P.
    next_gram = _symmetric_product(_symmetric_product(polynomial, gram), polynomial)
    return _symmetric_product(_multiplier(next_gram, iterations - 1), polynomial)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. The caller must know that this product is symmetric.

    Each strip of rows is computed only from the diagonal rightwards, and is then mirrored.
    """
    size = len(left)
    strip_height = _STRIP if hardware_of(left.device).prefers_small_tensors else size
    product = left.new_empty(size, size)
    for start in range(0, size, strip_height):
        end = start + strip_height
        strip = left[start:end] @ right[:, start:]
        product[start:, start:end] = strip.T
        product[start:end, start:] = strip
    return product

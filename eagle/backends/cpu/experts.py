"""One projection of a layer of experts, with all the experts' weights packed as one matrix."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.nn.linear import PackedLinear

# The kernel reads a matrix's rows in fixed-size sets, called panels. If the weights are quantized,
# it also reads the columns in fixed-size groups. Each expert must fill whole panels and groups, so
# its rows and its columns are padded to a multiple of this.
_ALIGNMENT = 32


class ExpertProjection(nn.Module):
    """Multiplies each token by the matrices of the experts that the token chose."""

    def __init__(
        self,
        weight: Tensor,  # [experts, outputs, inputs]
        bias: Tensor | None,  # [experts, outputs]
        pack: Callable[[Tensor, Tensor | None], PackedLinear],
        experts_per_token: int,
        vectors_per_token: int,
    ) -> None:
        """Pack the experts' weights. `pack` packs one plain matrix with its bias.

        `vectors_per_token` is 1 if all of a token's experts read the same input, as in the up
        projection. It equals `experts_per_token` if each expert reads a different input, as in the
        down projection.
        """
        from eagle.backends.cpu.kernels.experts import ExpertProduct

        super().__init__()
        experts, outputs, inputs = weight.shape
        self._outputs = outputs
        self._input_padding = -inputs % _ALIGNMENT
        self._output_padding = -outputs % _ALIGNMENT

        matrix: Any = pack(*self._as_one_matrix(weight, bias))
        product = ExpertProduct(matrix.product, experts, experts_per_token, vectors_per_token)
        self.layer = PackedLinear(matrix.kernel, product)
        self.distinct = product.distinct  # The kernel writes here how many experts it last read.

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Do what `PackedLinear.refill` does, with tensors like those that the constructor took."""
        return self.layer.refill(*self._as_one_matrix(weight, bias))

    def _as_one_matrix(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Pad each expert's weights and bias, and join them, one expert after another."""
        if self._input_padding or self._output_padding:
            weight = F.pad(weight, (0, self._input_padding, 0, self._output_padding))
        if bias is not None:
            bias = F.pad(bias, (0, self._output_padding)).flatten()
        return weight.flatten(0, 1), bias

    def forward(self, vectors: Tensor, experts: Tensor) -> Tensor:
        """Return the outputs [tokens, experts_per_token, outputs] of the chosen `experts`.

        `vectors` is [tokens, vectors_per_token, inputs], and `experts` is
        [tokens, experts_per_token].
        """
        if self._input_padding:
            vectors = F.pad(vectors, (0, self._input_padding))
        # The kernel takes a single input vector for each token, so the indices of the token's
        # experts are appended to its vectors, as floats.
        outputs = self.layer(torch.cat([vectors.flatten(1), experts.float()], 1))
        return outputs.unflatten(1, (experts.shape[1], -1))[:, :, : self._outputs]

"""Present a quantized checkpoint as if it held ordinary weights, under their ordinary names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.nn.architecture import quantization_of
from eagle.nn.checkpoint import Checkpoint, CheckpointView
from eagle.nn.quantized.compressed_tensors import find_compressed
from eagle.nn.quantized.fp8 import find_fp8
from eagle.nn.quantized.gptq import find_awq, find_gptq
from eagle.nn.quantized.mxfp4 import find_mxfp4
from eagle.nn.quantized.stored import StoredMatrix
from eagle.nn.quantized.tensor import QuantizedTensor, dequantized

# For each `quant_method`, this holds the function that finds a checkpoint's quantized matrices.
FORMATS: dict[str, Callable[[Checkpoint, dict[str, Any]], dict[str, StoredMatrix]]] = {
    "compressed-tensors": find_compressed,
    "fp8": find_fp8,
    "mxfp4": find_mxfp4,
    "gptq": find_gptq,
    "awq": find_awq,
}
# Tensors with these endings tell an engine how to round its activations and its cache. We round
# neither, so we skip them.
_ACTIVATION_ENDINGS = (
    "activation_scale",
    ".qscale_act",
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".output_scale",
    ".output_zero_point",
    *(f".{kind}_{part}" for kind in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
)


def readable_method(config: dict[str, Any]) -> str | None:
    """Return the `quant_method` in a model's config, if it is one of `FORMATS`."""
    method = str(quantization_of(config).get("quant_method")).lower()
    return method if method in FORMATS else None


def with_ordinary_names(stored: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """Return a `QuantizedCheckpoint` if `config` names one of `FORMATS`, and otherwise `stored`."""
    return QuantizedCheckpoint(stored, config) if readable_method(config) else stored


class QuantizedCheckpoint(CheckpointView):
    """A view in which each quantized matrix is one tensor of floats, and its scales are gone."""

    def __init__(self, stored: Checkpoint, config: dict[str, Any]) -> None:
        self._method = str(readable_method(config))
        with _blaming(f"{stored.folder} cannot be read as {self._method}"):
            self._matrices = FORMATS[self._method](stored, quantization_of(config))
            parts = {part for matrix in self._matrices.values() for part in matrix.parts}
            missing = parts.difference(stored.shapes)
            require(not missing, f"it lacks {some_of(missing)}")

        others = [
            name
            for name in stored.shapes
            if name not in parts and not name.endswith(_ACTIVATION_ENDINGS)
        ]
        sources = {name: name for name in others}
        sources |= {name: matrix.parts[0] for name, matrix in self._matrices.items()}
        super().__init__(stored, sources)
        self.shapes = {name: stored.shapes[name] for name in others}
        self.shapes |= {name: matrix.shape for name, matrix in self._matrices.items()}

    def read(self, name: str, rows: int | None = None) -> Tensor:
        if name not in self._matrices:
            return self._stored.read(name, rows)
        return dequantized(self.read_quantized(name)[:rows])

    def read_quantized(self, name: str) -> Tensor:
        if name not in self._matrices:
            return self._stored.read(name)
        stored_matrix = self._matrices[name]
        with _blaming(f"{name} in {self.folder} cannot be read as {self._method}"):
            matrix = stored_matrix.read()
            require(matrix.is_finite(), "it holds values that are not finite")
            tensor = QuantizedTensor(matrix, is_transposed=stored_matrix.is_transposed)
            require(tensor.shape == stored_matrix.shape, "its tensors' shapes do not match")
        return tensor

    def is_floating(self, name: str) -> bool:
        return name in self._matrices or self._stored.is_floating(name)

    def is_quantized(self, name: str) -> bool:
        return name in self._matrices

    def is_filler(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for each quantized layer that has no bias."""
        module, _, attribute = name.rpartition(".")
        is_bias_of_matrix = attribute == "bias" and f"{module}.weight" in self._matrices
        return is_bias_of_matrix and not self.read(name).any()

    def require_floating(self, names: Iterable[str]) -> None:
        unscaled = [name for name in names if not self.is_floating(name)]
        require(
            not unscaled,
            f"{self.folder} holds quantized weights without scales: {some_of(unscaled)}",
        )


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """Put `subject` before the message of any error that a damaged tensor or config causes."""
    try:
        yield
    except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
        raise EagleError(f"{subject}: {error}") from None

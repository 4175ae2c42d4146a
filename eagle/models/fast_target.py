"""A target that this project's own decoder runs."""

import torch
from torch import Tensor

from eagle.errors import on_out_of_memory
from eagle.models.fast_paths import fast_paths, speed_up
from eagle.models.files import TargetFiles
from eagle.models.llama import LlamaDecoder
from eagle.models.stored import LESS_MEMORY, StoredTarget, Templates
from eagle.models.target import Loaded, OutputLayer
from eagle.nn.architecture import parse_architecture
from eagle.nn.weights import Placement, check_shapes, load_frozen, stored_shapes

_EMBEDDINGS = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


class FastTarget(StoredTarget):
    """It reads single tensors from their files, so a head can train without loading it."""

    backend = "fast"
    is_tuned = True

    def __init__(self, files: TargetFiles, templates: Templates) -> None:
        """Raise `Unsupported` if the fast decoder cannot run the model."""
        super().__init__(files, parse_architecture(files.config, files.name), templates)
        shapes = stored_shapes(self._empty_decoder())
        expected = {self._stored_name(name): shape for name, shape in shapes.items()}
        check_shapes(expected, files.checkpoint.shapes, self.name)
        files.checkpoint.require_floating(expected)
        if files.lora:
            files.lora.check_fit([*expected, _LM_HEAD])

    def load(self, placement: Placement) -> LlamaDecoder:
        with on_out_of_memory(LESS_MEMORY):
            decoder = self._empty_decoder()
            load_frozen(decoder, self._read, placement, keep_int8=["lm_head"])
            speed_up(decoder, placement)
            return decoder

    def embeddings(self, loaded: Loaded) -> Tensor:
        return self._read(_EMBEDDINGS)

    def output_layer(self, loaded: Loaded) -> OutputLayer:
        return OutputLayer(self._read(_LM_HEAD))

    def fast_paths(self, loaded: Loaded) -> list[str]:
        return fast_paths(loaded())

    def layer_weight(self, layer: int, module: str) -> Tensor:
        return self._read(f"layers.{layer}.{module}.weight")

    def _empty_decoder(self) -> LlamaDecoder:
        with torch.device("meta"):
            return LlamaDecoder(self.shape, self.name)

    def _read(self, name: str) -> Tensor:
        weight, lora = self.files.checkpoint.read(self._stored_name(name)), self.files.lora
        return (
            lora.merged(name if name == _LM_HEAD else f"model.{name}", weight) if lora else weight
        )

    def _stored_name(self, name: str) -> str:
        if name != _LM_HEAD:
            return f"model.{name}"
        tied = self.shape.tied_embeddings and _LM_HEAD not in self.files.checkpoint.shapes
        return f"model.{_EMBEDDINGS}" if tied else _LM_HEAD

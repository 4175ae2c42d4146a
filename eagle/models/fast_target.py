"""A target that this package's own Llama layers run."""

from functools import cached_property
from typing import Any

from torch import Tensor

from eagle.errors import on_out_of_memory
from eagle.models.causal_target import CausalTarget
from eagle.models.decoder import OutputLayer
from eagle.models.files import TargetFiles
from eagle.models.frozen import load_frozen
from eagle.models.llama import LlamaNetwork
from eagle.models.placement import Placement
from eagle.models.refill import refill
from eagle.models.stored import LESS_MEMORY, PromptOptions
from eagle.models.target import GetDecoder
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.memory_checkpoint import MemoryCheckpoint
from eagle.nn.quantized.tensor import dequantized
from eagle.nn.weights import check_shapes, stored_shapes, without_weights

_EMBEDDINGS = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


class FastTarget(CausalTarget):
    """A Llama, Mistral, Qwen2 or Qwen3 model.

    It can read individual tensors straight from the checkpoint. So a head can get the embeddings
    and the output layer for training without loading the whole model.
    """

    implementation = "fast"
    is_tuned = True  # The model may run on a back end's optimized kernels and CUDA graphs.

    def __init__(self, files: TargetFiles, prompt_options: PromptOptions) -> None:
        """Check the files. Raise `Unsupported` if `LlamaNetwork` cannot run the model."""
        architecture = parse_architecture(files.plain_config, files.name)
        super().__init__(files, architecture, prompt_options)
        shapes = stored_shapes(self._empty_network())
        expected = {self._stored_name(name): shape for name, shape in shapes.items()}
        stored = {
            name: shape
            for name, shape in files.checkpoint.shapes.items()
            if name in expected or not files.checkpoint.is_filler(name)
        }
        check_shapes(expected, stored, self.name)
        files.checkpoint.require_floating(expected)
        if files.lora:
            files.lora.check_fit([*expected, _LM_HEAD])

    def _load(self, placement: Placement) -> TunedDecoder:
        with on_out_of_memory(LESS_MEMORY):
            network = self._empty_network()
            # Under --quantize int4, the output layer is quantized only to int8.
            load_frozen(network, self._read_quantized, placement, keep_int8=["lm_head"])
            decoder = TunedDecoder(network, self.name)
            decoder.tune(placement)
            return decoder

    def embeddings(self, get_decoder: GetDecoder) -> Tensor:
        return self._read(_EMBEDDINGS)

    def output_layer(self, get_decoder: GetDecoder) -> OutputLayer:
        return OutputLayer(self._read(_LM_HEAD))

    def output_rows(self, ids: Tensor | None, get_decoder: GetDecoder) -> Tensor:
        weights = self.files.weights_in_memory
        if weights is None or ids is None:
            return super().output_rows(ids, get_decoder)
        # This runs at every update, so it copies only the wanted rows and not the whole layer.
        weight = weights.borrow(self._stored_name(_LM_HEAD))
        return weight[ids.to(weight.device)].cpu()

    def layer_weight(self, layer: int, module: str) -> Tensor:
        return self._read(f"layers.{layer}.{module}.weight")

    def _refill(self, weights: MemoryCheckpoint, decoder: Any) -> bool:
        def new_tensor(name: str) -> Tensor:
            return weights.borrow(self._stored_name(name))

        network = decoder.network
        has_moved = refill(network, self._blueprint, new_tensor, network.like)
        network.refresh()
        return has_moved

    def _tensors_to_keep(self, weights: MemoryCheckpoint, decoder: Any) -> dict[str, Tensor]:
        """Keep the embeddings and the output layer, which heads read as plain tensors."""
        embeddings_name = _transformers_name(_EMBEDDINGS)
        table = decoder.network.embed_tokens.weight
        is_tied = weights.are_tied(self._stored_name(_LM_HEAD), embeddings_name)
        return {embeddings_name: table, _LM_HEAD: table if is_tied else weights.read(_LM_HEAD)}

    @cached_property
    def _blueprint(self) -> LlamaNetwork:
        return self._empty_network()

    def _empty_network(self) -> LlamaNetwork:
        with without_weights():
            return LlamaNetwork(self.shape)

    def _read(self, name: str) -> Tensor:
        """Read the tensor that the network calls `name`, with any adapter merged into it."""
        return dequantized(self._read_quantized(name))

    def _read_quantized(self, name: str) -> Tensor:
        """Do what `_read` does, but leave a quantized matrix as a `QuantizedTensor`."""
        weight = self.files.checkpoint.read_quantized(self._stored_name(name))
        if self.files.lora is None:
            return weight
        return self.files.lora.merged(_transformers_name(name), weight)

    def _stored_name(self, name: str) -> str:
        """Return the checkpoint's name for a tensor. A tied output layer need not be stored."""
        is_left_out = self.shape.tied_embeddings and _LM_HEAD not in self.files.checkpoint.shapes
        if name == _LM_HEAD and is_left_out:
            return _transformers_name(_EMBEDDINGS)
        return _transformers_name(name)


def _transformers_name(name: str) -> str:
    """Return transformers' name for a tensor of a `LlamaNetwork`."""
    return name if name == _LM_HEAD else f"model.{name}"

"""Run llama.cpp's plain decoding in F16 on the CPU, to compare its speed with this engine's."""

import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle.builder.method import Method
from eagle.core.records import Generation, Request
from eagle.errors import import_extra, require
from eagle.models.fast_target import FastTarget
from eagle.models.loaded import Models
from eagle.models.target import Target
from eagle.nn.checkpoint import Checkpoint

_BATCH = 512  # The most prompt tokens in one call.


def obstacle(models: Models) -> str | None:
    """Return the reason why llama.cpp cannot run this target, or None if it can."""
    shape = models.target.shape
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        return "it is not installed; pip install '.[peers]' builds it"
    if models.placement.device.type != "cpu":
        return "it is timed on a CPU only"
    extras = shape.qkv_bias or shape.mlp_bias or shape.qk_norm or any(shape.windows)
    is_plain = not extras and shape.rope.parameters["rope_type"] == "default"
    if not (isinstance(models.target, FastTarget) and is_plain):
        return "only plain Llama models are converted for it"
    return "a LoRA adapter is not converted for it" if models.target.files.lora else None


class LlamaCpp:
    def __init__(self, method: Method, context: int) -> None:
        self._stops, self._vocab = method.models.stops, method.models.target.shape.vocab_size
        self._api = api = import_extra("llama_cpp", "peers")
        self._silence = api.llama_log_callback(lambda *_: None)  # This keeps it alive.
        api.llama_log_set(self._silence, None)
        api.llama_backend_init()
        # llama.cpp may map the file into memory, so the file must last as long as the model.
        self._folder = tempfile.TemporaryDirectory()
        file = Path(self._folder.name) / "model.gguf"
        _write_gguf(method.models.target, file)
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        require(model, "llama.cpp cannot load the converted target")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context, _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = api.llama_init_from_model(model, settings)
        require(self._context, f"llama.cpp cannot hold a context of {context}")

    def generate(self, request: Request) -> tuple[list[int], float]:
        """Decode greedily, and return the new tokens and the seconds taken."""
        api = self._api
        answer = Generation(self._stops.with_turn_ends(request))
        pending = request.prompt
        started = time.perf_counter()
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        while answer.stop_reason is None:
            for start in range(0, len(pending), _BATCH):
                part = pending[start : start + _BATCH]
                ids = (api.llama_token * len(part))(*part)
                status = api.llama_decode(self._context, api.llama_batch_get_one(ids, len(part)))
                require(status == 0, f"llama.cpp failed with status {status}")
            logits = np.ctypeslib.as_array(
                api.llama_get_logits_ith(self._context, -1), (self._vocab,)
            )
            pending = [int(logits.argmax())]
            self._stops.append(answer, pending)
        return answer.tokens, time.perf_counter() - started


def _write_gguf(target: Target, path: Path) -> None:
    gguf: Any = import_extra("gguf", "peers")
    shape, checkpoint = target.shape, Checkpoint(target.folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.rope.positions)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope.parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name in checkpoint.shapes:
        tensor = checkpoint.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, shape.head_dim)
        stored = tensor.half() if tensor.dim() == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder for RoPE. llama.cpp pairs neighbouring channels, and transformers pairs halves."""
    halves = weight.view(-1, 2, head_dim // 2, weight.shape[1])
    return halves.transpose(1, 2).reshape(weight.shape)

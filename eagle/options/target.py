"""The options that choose the target model, and where and how it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from eagle.errors import require
from eagle.options.checks import check_range, json_object

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

DType = Literal["auto", "float32", "float64", "float16", "bfloat16"]
Precision = Literal["none", "int8", "int4"]
CacheDType = Literal["auto", "float32", "bfloat16"]
Backend = Literal["auto", "fast", "transformers"]


@dataclass(frozen=True)
class TargetOptions:
    """The target model, whose output is generated, and where it runs."""

    base_model_path: Annotated[str, arg(aliases=["--basepath", "--model-path"])] = DEFAULT_TARGET
    """The target model, as a folder or a Hub id."""
    chat_template: Path | None = None
    """The chat template: `plain`, `vicuna`, `llama2` or a Jinja file. Leave this out, or give
    `own`, to use the template that comes with the model."""
    device: str = "auto"
    """The device to run on: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: DType = "auto"
    """The floating-point type to compute in. `auto` is float32 on a CPU, and the checkpoint's type
    on a GPU."""
    backend: Backend = "auto"
    """The code that runs the target. `fast` is this project's own decoder, and `transformers` runs
    any model. `auto` takes `fast` for the models that it supports."""
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    """Spread the model over the GPUs and the CPU. This implies `--backend transformers`."""
    kernels: Literal["auto", "plain"] = "auto"
    """Whether to use optimized kernels. `plain` turns them all off, and runs only torch's standard
    operations."""
    graphs: bool = True
    """On a GPU, capture the work of a round in CUDA graphs and replay them, which is faster."""
    attention: Literal["auto", "torch", "flash"] = "auto"
    """The attention kernel on a GPU. `auto` is this project's Triton kernel, `torch` is PyTorch's
    attention, and `flash` is flash-attn."""
    compile: bool = False
    """Fuse each layer's elementwise operations with `torch.compile`. This makes startup slower."""
    quantize: Precision = "none"
    """Quantize the target's weights as they load, on a CPU. Quantizing changes the text, but
    speculation still gives the text of plain decoding at the same precision."""
    cache_dtype: CacheDType = "auto"
    """The type of the key-value cache on a CPU. `bfloat16` halves its size and speeds up long
    contexts, but rounds the keys and values, which can change the text. `auto` is `bfloat16` with
    --quantize, and otherwise the type that the model computes in."""
    task: Literal["transcribe", "translate"] | None = None
    """What a Whisper target does with speech. The default is to transcribe it."""
    language: str | None = None
    """The language of the speech for a Whisper target, such as `de` or `german`. By default the
    language is detected."""
    processor_kwargs: Annotated[str | None, arg(metavar="JSON")] = None
    """Pass these options to the image processor of a vision-language target, such as
    {"do_image_splitting": false}."""
    cache_tokens: int | None = None
    """The number of tokens that the key-value cache holds for all requests together. Requests wait
    while the cache is full. If this is given, no request can grow longer than it. If it is left
    out, the cache takes a share of the device's memory, and may grow beyond that share for a
    request that runs alone."""
    threads: int | None = None
    """The number of threads to compute with on a CPU. The default is one for each core, within a
    container's CPU quota. With that default, decoding uses fewer threads while other processes keep
    cores busy."""

    def __post_init__(self) -> None:
        check_range(self, "threads", low=1, high=1024)
        check_range(self, "cache_tokens", low=2)
        json_object(self.processor_kwargs, "processor_kwargs")  # This refuses malformed JSON early.
        if self.kernels == "plain":
            asks_for_kernels = self.compile or self.attention == "flash"
            require(
                not asks_for_kernels, "--kernels plain rules out --compile and --attention flash"
            )
        if self.device_map:
            require(self.backend != "fast", "--device-map needs --backend transformers")
            require(self.device in ("auto", "cuda"), "give --device or --device-map, not both")

    @property
    def wanted_backend(self) -> Backend:
        """The value of --backend, or `transformers` if --device-map implies it."""
        return "transformers" if self.device_map else self.backend

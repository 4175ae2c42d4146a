"""Turn --device, --dtype and --kernels into a placement."""

import re
from importlib.util import find_spec

import torch

from eagle.errors import require
from eagle.nn.flash import HALF_TYPES, has_flash, load_flash
from eagle.nn.linear import CPU_KERNELS, can_quantize
from eagle.nn.weights import Placement
from eagle.options import TargetOptions
from eagle.targets.target import Target


def find_device(name: str, asked_by: str = "--device") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    known = re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", name)
    require(known, f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count()
        require(
            (device.index or 0) < count,
            f"{asked_by} needs {name}, but torch {torch.__version__} finds {count} GPUs; "
            "ask for one of those, or use --device cpu",
        )
    return device


def quantizing_obstacle(placement: Placement, kernels: str, backend: str) -> str | None:
    """Return what quantizing needs and does not have, or None if it is possible."""
    if placement.device.type != "cpu":
        return "runs only on a CPU; add --device cpu, or load a quantized checkpoint"
    if backend != "fast":
        return "needs a model that --backend fast runs"
    if placement.dtype != torch.float32 or kernels == "plain":
        return "needs --dtype float32 and --kernels auto"
    return None if can_quantize() else "needs numba, which does not work here"


def place(target: Target, options: TargetOptions) -> Placement:
    device = find_device(options.device)
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    else:
        dtype = torch.float32 if device.type == "cpu" else target.stored_dtype
    if options.quantize != "none":
        obstacle = quantizing_obstacle(Placement(device, dtype), options.kernels, target.backend)
        require(not obstacle, f"--quantize {options.quantize} {obstacle}")
    if options.kernels == "plain":
        return Placement(device, dtype, (), options.device_map)
    fast, on_gpu = target.backend == "fast", device.type == "cuda"
    require(fast or not options.compile, "--compile needs --backend fast")
    flash = fast and on_gpu and dtype in HALF_TYPES
    if options.attention == "flash":
        require(flash, "--attention flash needs a GPU, --backend fast, and float16 or bfloat16")
        load_flash()
    triton = fast and on_gpu and dtype != torch.float64 and find_spec("triton") is not None
    return Placement(
        *(device, dtype, CPU_KERNELS, options.device_map),
        precision=options.quantize,
        graphs=fast and on_gpu and options.graphs,
        flash=flash and options.attention != "torch" and has_flash(),
        compile=options.compile,
        triton=triton,
        triton_attention=triton and options.attention == "auto",
    )

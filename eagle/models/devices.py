"""Turn --device, --dtype and --kernels into a placement, and size the cache for it."""

import math
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from eagle.backends.cuda.flash import HALF_TYPES, has_flash, load_flash
from eagle.core.target import Decoder
from eagle.errors import require
from eagle.models.target import Target
from eagle.nn.linear import CPU_KERNELS, can_quantize
from eagle.nn.weights import Placement
from eagle.options import TargetOptions

# A GPU's store holds its old tensors too while it grows, and a forward pass needs memory as well.
_CACHE_SHARES = {"cpu": 1 / 4, "cuda": 1 / 3}
_MOST_CACHE_TOKENS = 2**21
_FEATURES = 4  # An EAGLE-3 head reads this many of the target's states for each token.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def find_device(name: str, asked_by: str = "--device") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name != "mps", "a Mac's GPU is not used; give --device cpu, which has compiled kernels")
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


def quantizing_obstacle(placement: Placement, kernels: str, is_tuned: bool = True) -> str | None:
    """Return what quantizing needs and does not have, or None if it is possible."""
    if placement.device.type != "cpu":
        return "runs only on a CPU; add --device cpu, or load a quantized checkpoint"
    if not is_tuned or placement.device_map:
        return "needs a causal language model, and no --device-map"
    if placement.dtype != torch.float32 or kernels == "plain":
        return "needs --dtype float32 and --kernels auto"
    return None if can_quantize() else "needs numba, which does not work here"


def lacks_cpu_kernels(placement: Placement) -> bool:
    """Say whether the model would run on the CPU's compiled kernels, if only they worked."""
    is_suited = placement.device.type == "cpu" and placement.dtype == torch.float32
    is_wanted = "panels" in placement.kernels and not placement.device_map
    return is_suited and is_wanted and not can_quantize()


def place(target: Target, options: TargetOptions) -> Placement:
    device = find_device(options.device)
    if device.index is not None:  # Otherwise every process would also take memory on GPU 0.
        torch.cuda.set_device(device)
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    else:
        dtype = torch.float32 if device.type == "cpu" else target.stored_dtype
    if options.quantize != "none":
        obstacle = quantizing_obstacle(
            Placement(device, dtype, device_map=options.device_map),
            options.kernels,
            target.is_tuned,
        )
        require(not obstacle, f"--quantize {options.quantize} {obstacle}")
    if options.kernels == "plain":
        return Placement(device, dtype, (), options.device_map)
    on_gpu = device.type == "cuda" and target.is_tuned and not options.device_map
    require(target.backend == "fast" or not options.compile, "--compile needs --backend fast")
    flash = on_gpu and dtype in HALF_TYPES
    if options.attention == "flash":
        require(flash, "--attention flash needs one GPU, a causal model, and float16 or bfloat16")
        load_flash()
    triton = on_gpu and dtype != torch.float64 and find_spec("triton") is not None
    return Placement(
        device,
        dtype,
        CPU_KERNELS,
        options.device_map,
        precision=options.quantize,
        graphs=on_gpu and options.graphs,
        flash=flash and options.attention != "torch" and has_flash(),
        compile=options.compile,
        triton=triton,
        triton_attention=triton and options.attention == "auto",
    )


def bytes_per_token(decoder: Decoder) -> int:
    """Return the memory that a decoder may need for each token of a pool.

    A pool counts recurrent states as tokens, but they lie in a store of their own, and no store
    shrinks. Long texts may fill one store and many short texts the other, so both are counted.
    """
    if not decoder.state_tokens:
        return decoder.token_bytes
    return decoder.token_bytes + math.ceil(decoder.state_bytes / decoder.state_tokens)


def default_cache_tokens(cache_bytes: int, feature_bytes: int, device: torch.device) -> int:
    """Return the size of a pool that fits in its share of the device's memory.

    Each token takes `cache_bytes` in the models' caches. One hidden state takes `feature_bytes`.
    """
    room = _CACHE_SHARES[device.type] * memory_of(device)
    return min(int(room / (cache_bytes + _FEATURES * feature_bytes)), _MOST_CACHE_TOKENS)


def memory_of(device: torch.device) -> int:
    """Return the bytes that a GPU has free, or those that this machine or its container has."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file holds the word "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)

"""What a run records about itself: its resolved options, versions and hardware."""

import platform
from dataclasses import asdict
from typing import Any

import torch
import transformers

from eagle import __version__
from eagle._wiring import Method, Models
from eagle.heads._storage import BUNDLED_HEAD
from eagle.nn._linear import kernels_in


def resolved_options(method: Method) -> dict[str, Any]:
    target, placement, head = method.models.target, method.models.placement, method.head
    return {
        "base_model_path": target.name,
        "target_fingerprint": target.fingerprint,
        "chat_template": target.chat.given_template,
        "drafter": method.draft.drafter,
        "ea_model_path": head and ("bundled" if head.name == str(BUNDLED_HEAD) else head.name),
        "head_fingerprint": head and head.fingerprint(),
        "taps": head and head.config.taps_in(target.shape),
        "tree": method.shape and asdict(method.shape),
        **asdict(method.sampling),
        "context_length": method.stops.context_length,
        "device": placement.device.type,
        "dtype": str(placement.dtype).removeprefix("torch."),
        "kernels": "auto" if placement.kernels else "plain",
    }


def environment(models: Models, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    device = models.placement.device
    fused = ["fused"] if models.decoder.layers.fused else []
    return {
        "versions": {
            "eagle-tree": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
        },
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "rank": rank,
            "ranks": ranks,
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "kernels": kernels_in(models.decoder) + fused,
        },
    }

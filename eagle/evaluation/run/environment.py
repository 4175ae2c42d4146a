"""Collect what a run records about itself: its options, versions and hardware."""

import platform
from dataclasses import asdict
from typing import Any

import torch
import transformers

from eagle.builder.method import Method
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.version import __version__

_OF_DRAFTERS = (
    "ea_model_path",
    "head_fingerprint",
    "taps",
    "head_changes",
    "drafter_path",
    "drafter_fingerprint",
)


def resolved_options(method: Method) -> dict[str, Any]:
    target, placement = method.models.target, method.models.placement
    draft, loaders = (method.draft, method.loaders) if method.policy else (DraftOptions(), [])
    return {
        "base_model_path": target.name,
        "target_fingerprint": target.fingerprint,
        **target.identity,
        "chat_template": target.chat.given_template,
        **target.speech,
        "backend": target.backend,
        "drafter": method.drafter,
        **dict.fromkeys(_OF_DRAFTERS),
        **{name: value for loader in loaders for name, value in loader.record.items()},
        "tree": method.policy and asdict(method.policy.shape),
        **{
            name: getattr(draft, name)
            for name in ("schedule", "confidence_threshold", "greedy_draft")
        },
        "head_window": draft.head_window,
        "lossy": method.is_lossy,
        "learns": method.learns,
        **method.sampling_record,
        "context_length": method.models.stops.context_for(method.sampling),
        "device": placement.device.type,
        "dtype": placement.dtype_name,
        "quantize": placement.precision,
        "quantize_drafter": next((each.precision for each in loaders if each.precision), None),
        "kernels": "auto" if placement.kernels else "plain",
    }


def environment(models: Models, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    device = models.placement.device
    kernels = models.target.fast_paths(lambda: models.decoder)
    if models.graphs and not models.graphs.fault:
        kernels.append("graphs")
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
            "kernels": kernels,
            "step_downs": [step._asdict() for step in models.step_downs],
            "cache_tokens": models.pool_limits.tokens,
        },
    }

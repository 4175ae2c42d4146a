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

# The recorded options always have these keys. A key is None unless one of the run's drafters gives
# it a value.
_DRAFTER_KEYS = (
    "ea_model_path",
    "head_fingerprint",
    "taps",
    "head_changes",
    "drafter_path",
    "drafter_fingerprint",
)


def resolved_options(method: Method) -> dict[str, Any]:
    """Return every option that affects a method's answers or times, with the defaults filled in."""
    target = method.models.target
    placement = method.models.placement
    # A method without a tree policy is plain decoding. It ignores the draft options, so their
    # defaults are recorded instead.
    draft = method.draft if method.policy else DraftOptions()
    loaders = method.loaders if method.policy else []

    about_drafters: dict[str, Any] = dict.fromkeys(_DRAFTER_KEYS)
    for loader in loaders:
        about_drafters |= loader.record
    drafter_precisions = [loader.precision for loader in loaders if loader.precision]

    return {
        "base_model_path": target.name,
        "target_fingerprint": target.fingerprint,
        **target.identity,  # These are hashes of the weights, the config and the tokenizer.
        "chat_template": target.chat.given_template,
        **target.speech,  # These are a speech model's --task and --language.
        **target.image_options,
        "backend": target.implementation,
        "drafter": method.drafter,
        **about_drafters,
        "tree": asdict(method.policy.shape) if method.policy else None,
        "schedule": draft.schedule,
        "confidence_threshold": draft.confidence_threshold,
        "greedy_draft": draft.greedy_draft,
        "head_window": draft.head_window,
        "lossy": method.is_lossy,
        "learns": method.learns,
        **method.sampling_record,
        "context_length": method.models.stops.context_for(method.sampling),
        "device": placement.hardware.kind,
        "dtype": placement.dtype_name,
        "quantize": placement.precision,
        "cache_dtype": placement.cache_flag,
        "quantize_drafter": drafter_precisions[0] if drafter_precisions else None,
        "kernels": placement.backend.kernels_flag,
    }


def environment(models: Models, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    """Return the software and the hardware of this process, and the fast paths that are in use."""
    kernels = models.decoder.kernel_names()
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
            "gpu": models.hardware.gpu_name,
            "kernels": kernels,
            # Each "step down" names an optimization that had to be switched off, and the cause.
            "step_downs": [step._asdict() for step in models.step_downs],
            "cache_tokens": models.pool_limits.tokens,
        },
    }

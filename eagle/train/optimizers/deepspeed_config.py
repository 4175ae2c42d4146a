"""Convert between a DeepSpeed config and the training options.

The training loop makes the optimizer. Both back ends therefore train alike, and DeepSpeed never
compiles one.
"""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from eagle.errors import require, some_of
from eagle.train.optimizers.deepspeed_schedule import SCHEDULERS
from eagle.train.options import Hyperparameters
from eagle.utils.records import read_json, validate

Config = dict[str, Any]
_DEFAULT: Config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
_SCHEDULES = {theirs: ours for ours, theirs in SCHEDULERS.items()}
# Of the optimizer's params, the first four are applied. The rest only choose an implementation.
_ADAM_KEYS = {"lr", "betas", "weight_decay", "eps", "torch_adam", "fused", "foreach"}
_ADAM_DEFAULTS = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}
_log = logging.getLogger(__name__)
_SECTIONS = ("optimizer", "scheduler", "zero_optimization", "fp16", "bf16")


def read_config(path: Path | None) -> Config:
    config = _DEFAULT if path is None else read_json(path)
    require(isinstance(config, dict), f"{path} must hold a JSON object")
    for name in _SECTIONS:
        section = config.get(name, {})
        fits = isinstance(section, dict) and isinstance(section.get("params", {}), dict)
        require(fits, f"{path}: {name} and its params must be objects")
    stage = config.get("zero_optimization", {}).get("stage", 0)
    require(stage in (0, 1, 2, 3), f"{path}: the ZeRO stage must be 0, 1, 2 or 3, not {stage!r}")
    for name in ("fp16", "bf16"):
        known = _enabled(config, name) in ("true", "false", "auto")
        require(known, f'{path}: {name}.enabled must be true, false or "auto"')
    return dict(config)


def with_config(settings: Hyperparameters, path: Path) -> Hyperparameters:
    """Apply the values that the config gives. The value "auto" leaves a setting unchanged."""
    config = read_config(path)
    optimizer, scheduler = config.get("optimizer", {}), config.get("scheduler", {})
    kind, schedule = str(optimizer.get("type", "AdamW")), scheduler.get("type")
    require(kind.lower() in ("adam", "adamw"), f"{path}: the optimizer must be AdamW, not {kind}")
    require(
        schedule in (None, *_SCHEDULES),
        f"{path}: the scheduler must be one of {', '.join(_SCHEDULES)}, not {schedule}",
    )
    adam, rates = optimizer.get("params", {}), scheduler.get("params", {})
    given = {
        "optimizer": "adamw" if optimizer else None,
        "batch_size": config.get("train_micro_batch_size_per_gpu"),
        "gradient_accumulation_steps": config.get("gradient_accumulation_steps"),
        "max_grad_norm": config.get("gradient_clipping"),
        "lr": rates.get("warmup_max_lr", adam.get("lr")),  # A schedule's rate comes first.
        "lr_schedule": schedule and _SCHEDULES[schedule],
        "warmup_steps": rates.get("warmup_num_steps"),
        "betas": adam.get("betas"),
        "weight_decay": adam.get("weight_decay"),
    }
    given = {name: value for name, value in given.items() if value not in (None, "auto")}
    adapter = TypeAdapter(Hyperparameters)
    settings = validate(adapter, asdict(settings) | given, str(path))
    if (whole := config.get("train_batch_size", "auto")) == "auto":
        return settings
    fixed, free = "batch_size", "gradient_accumulation_steps"
    if free in given and fixed not in given:
        fixed, free = free, fixed
    share = getattr(settings, fixed) * int(os.environ.get("WORLD_SIZE", "1"))
    require(
        type(whole) is int and whole == given.get(free, whole // share) * share,
        f"{path}: train_batch_size must be the batch size x the accumulation steps x the ranks",
    )
    return validate(adapter, asdict(settings) | {free: whole // share}, str(path))


def engine_config(config: Config, settings: Hyperparameters, device: str, bf16: bool) -> Config:
    """Return the config for DeepSpeed. `bf16` says whether the device supports bfloat16."""
    ours = ("optimizer", "scheduler", "train_batch_size")
    config = {key: value for key, value in config.items() if key not in ours}
    for name, automatic in (("fp16", False), ("bf16", bf16)):
        written = _enabled(config, name)
        enabled = automatic if written == "auto" else written == "true"
        if settings.bf16:
            enabled = name == "bf16"
        if enabled and (name, device) == ("fp16", "cpu"):
            _log.warning("a CPU has no fp16 training; using float32")
            enabled = False
        config[name] = {**config.get(name, {}), "enabled": enabled}
    config["fp16"]["auto_cast"] = False  # The objective casts its own inputs.
    # DeepSpeed's default buckets take 2 GB each, which is far more than a head needs.
    buckets = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    zero = config.get("zero_optimization", {})
    if zero.get("stage") == 3:
        _log.warning(
            "ZeRO-3 runs as ZeRO-2, because only the head is trained; "
            "to spread a large target over GPUs, give --tensor-parallel"
        )
        zero = {k: v for k, v in zero.items() if "stage3" not in k and k != "offload_param"}
        zero["stage"] = 2
    return config | {
        "zero_optimization": buckets | {k: v for k, v in zero.items() if v != "auto"},
        "zero_force_ds_cpu_optimizer": False,
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": settings.gradient_accumulation_steps,
        "gradient_clipping": settings.max_grad_norm,
    }


def adam_extras(config: Config) -> dict[str, float]:
    """Return the optimizer's params that have no flag, and warn of those that are not applied."""
    params = config.get("optimizer", {}).get("params", {})
    params = {key: value for key, value in params.items() if value != "auto"}
    if unread := [k for k in params.keys() - _ADAM_KEYS if params[k] != _ADAM_DEFAULTS.get(k)]:
        _log.warning("the optimizer is plain AdamW, so %s has no effect", some_of(unread))
    eps = params.get("eps", 1e-8)
    require(isinstance(eps, int | float) and eps >= 0, "the optimizer's eps must be at least 0")
    return {"eps": eps}


def _enabled(config: Config, section: str) -> str:
    return str(config.get(section, {}).get("enabled", False)).lower()  # Upstream writes "true".

"""Convert between a DeepSpeed config and the training options.

`with_config` reads the user's config into the hyperparameters. `engine_config` builds the config
that is passed to DeepSpeed. That config has no optimizer and no scheduler, because the training
loop makes those itself. A head therefore trains alike with and without DeepSpeed, and DeepSpeed
never has to compile an optimizer.
"""

import logging
import os
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from eagle.errors import EagleError, require, some_of
from eagle.train.optimizers.deepspeed_schedule import SCHEDULER_OF_SCHEDULE
from eagle.train.options import Hyperparameters
from eagle.utils.records import read_json, validate

if TYPE_CHECKING:  # Parsing the options imports this module, which must not load torch.
    from eagle.backends.hardware import Hardware

Config = dict[str, Any]

_DEFAULT_CONFIG: Config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
_SECTIONS = ("optimizer", "scheduler", "zero_optimization", "fp16", "bf16")
_KEYS_THAT_THE_LOOP_APPLIES = ("optimizer", "scheduler", "train_batch_size")
_SCHEDULE_OF_SCHEDULER = {name: schedule for schedule, name in SCHEDULER_OF_SCHEDULE.items()}

_APPLIED_ADAM_PARAMS = {"lr", "betas", "weight_decay", "eps"}
# These params only choose an implementation, so ignoring them does not change the result.
_IMPLEMENTATION_PARAMS = {"torch_adam", "fused", "foreach"}
# With these values, DeepSpeed's Adam is the plain AdamW that training uses.
_PLAIN_ADAMW_PARAMS = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}
_DEFAULT_ADAM_EPS = 1e-8

# DeepSpeed's default buckets take 2 GB each, which is far more than a head needs.
_BUCKET_SIZES = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}

_log = logging.getLogger(__name__)


def read_config(path: Path | None) -> Config:
    """Read a DeepSpeed config and check its form. Without a path, return the default config."""
    config = _DEFAULT_CONFIG if path is None else read_json(path)
    require(isinstance(config, dict), f"{path} must hold a JSON object")

    for name in _SECTIONS:
        section = config.get(name, {})
        is_object = isinstance(section, dict) and isinstance(section.get("params", {}), dict)
        require(is_object, f"{path}: {name} and its params must be objects")

    stage = zero_stage(config)
    require(stage in (0, 1, 2, 3), f"{path}: the ZeRO stage must be 0, 1, 2 or 3, not {stage!r}")

    for name in ("fp16", "bf16"):
        is_valid = _enabled_as_text(config, name) in ("true", "false", "auto")
        require(is_valid, f'{path}: {name}.enabled must be true, false or "auto"')
    return dict(config)


def zero_stage(config: Config) -> int:
    return config.get("zero_optimization", {}).get("stage", 0)


def precision_of(config: Config) -> str:
    """Return "fp16", "bf16" or "fp32" for a `config` that `engine_config` has built."""
    for name in ("fp16", "bf16"):
        if config[name]["enabled"]:
            return name
    return "fp32"


def with_config(settings: Hyperparameters, path: Path) -> Hyperparameters:
    """Return `settings`, overridden by the config at `path`. Values of "auto" are ignored."""
    config = read_config(path)
    configured = _hyperparameters_in(config, path)
    settings = _with_values(settings, configured, path)

    global_batch_size = config.get("train_batch_size", "auto")
    if global_batch_size == "auto":
        return settings
    return _with_global_batch_size(settings, global_batch_size, configured.keys(), path)


def engine_config(
    config: Config, settings: Hyperparameters, hardware: "Hardware", *, has_bfloat16: bool
) -> Config:
    """Return the config for DeepSpeed. `has_bfloat16` says whether the device has that type."""
    result = {key: value for key, value in config.items() if key not in _KEYS_THAT_THE_LOOP_APPLIES}

    uses_fp16 = _is_enabled(config, "fp16", if_auto=False)
    prefers_bf16 = hardware.trains_in_half_precision and has_bfloat16
    uses_bf16 = _is_enabled(config, "bf16", if_auto=prefers_bf16)
    if settings.bf16:  # The flag overrides the config.
        uses_fp16 = False
        uses_bf16 = True
    if uses_fp16 and not hardware.trains_in_half_precision:
        _log.warning("a %s has no fp16 training; using float32", hardware.label)
        uses_fp16 = False

    return result | {
        # The objective casts its own inputs, so DeepSpeed must not.
        "fp16": config.get("fp16", {}) | {"enabled": uses_fp16, "auto_cast": False},
        "bf16": config.get("bf16", {}) | {"enabled": uses_bf16},
        "zero_optimization": _zero_section(config),
        "zero_force_ds_cpu_optimizer": False,
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": settings.gradient_accumulation_steps,
        "gradient_clipping": settings.max_grad_norm,
    }


def adam_extras(config: Config) -> dict[str, float]:
    """Return the Adam settings in `config` that have no flag, which is only `eps`.

    This also warns about the config's Adam settings that training ignores.
    """
    params = _without_auto(config.get("optimizer", {}).get("params", {}))

    other_names = params.keys() - _APPLIED_ADAM_PARAMS - _IMPLEMENTATION_PARAMS
    ignored = [name for name in other_names if params[name] != _PLAIN_ADAMW_PARAMS.get(name)]
    if ignored:
        _log.warning("the optimizer is plain AdamW, so %s has no effect", some_of(ignored))

    eps = params.get("eps", _DEFAULT_ADAM_EPS)
    require(isinstance(eps, int | float) and eps >= 0, "the optimizer's eps must be at least 0")
    return {"eps": eps}


def _hyperparameters_in(config: Config, path: Path) -> dict[str, Any]:
    """Return the hyperparameters that a config sets, under the names of our options."""
    optimizer = config.get("optimizer", {})
    optimizer_type = str(optimizer.get("type", "AdamW"))
    require(
        optimizer_type.lower() in ("adam", "adamw"),
        f"{path}: the optimizer must be AdamW, not {optimizer_type}",
    )

    scheduler = config.get("scheduler", {})
    scheduler_type = scheduler.get("type")
    require(
        scheduler_type in (None, *_SCHEDULE_OF_SCHEDULER),
        f"{path}: the scheduler must be one of {', '.join(_SCHEDULE_OF_SCHEDULER)}, "
        f"not {scheduler_type}",
    )

    adam_params = optimizer.get("params", {})
    scheduler_params = scheduler.get("params", {})
    values = {
        "optimizer": "adamw" if optimizer else None,
        "batch_size": config.get("train_micro_batch_size_per_gpu"),
        "gradient_accumulation_steps": config.get("gradient_accumulation_steps"),
        "max_grad_norm": config.get("gradient_clipping"),
        # A scheduler's peak rate overrides the optimizer's rate.
        "lr": scheduler_params.get("warmup_max_lr", adam_params.get("lr")),
        "lr_schedule": _SCHEDULE_OF_SCHEDULER.get(scheduler_type),
        "warmup_steps": scheduler_params.get("warmup_num_steps"),
        "betas": adam_params.get("betas"),
        "weight_decay": adam_params.get("weight_decay"),
    }
    return {name: value for name, value in values.items() if value not in (None, "auto")}


def _with_global_batch_size(
    settings: Hyperparameters, global_batch_size: object, configured: Collection[str], path: Path
) -> Hyperparameters:
    """Apply `train_batch_size`, which is the batch size x the accumulation steps x the ranks.

    One factor is derived from that equation, normally the accumulation steps. If the config sets
    the accumulation steps but not the batch size, the batch size is derived instead. `configured`
    names the hyperparameters that the config sets.
    """
    if "gradient_accumulation_steps" in configured and "batch_size" not in configured:
        unknown = "batch_size"
        known_factor = settings.gradient_accumulation_steps
    else:
        unknown = "gradient_accumulation_steps"
        known_factor = settings.batch_size
    ranks = int(os.environ.get("WORLD_SIZE", "1"))

    complaint = (
        f"{path}: train_batch_size must be the batch size x the accumulation steps x the ranks"
    )
    if type(global_batch_size) is not int:
        raise EagleError(complaint)
    solution, remainder = divmod(global_batch_size, known_factor * ranks)
    contradicts_config = unknown in configured and getattr(settings, unknown) != solution
    require(remainder == 0 and not contradicts_config, complaint)
    return _with_values(settings, {unknown: solution}, path)


def _with_values(settings: Hyperparameters, values: dict[str, Any], path: Path) -> Hyperparameters:
    """Return `settings` with `values` applied and type-checked. An error names the file `path`."""
    return validate(TypeAdapter(Hyperparameters), asdict(settings) | values, str(path))


def _zero_section(config: Config) -> Config:
    """Return the `zero_optimization` section that DeepSpeed gets."""
    section = config.get("zero_optimization", {})
    if zero_stage(config) == 3:
        _log.warning(
            "ZeRO-3 runs as ZeRO-2, because only the head is trained; "
            "to spread a large target over GPUs, give --tensor-parallel"
        )
        section = {
            key: value
            for key, value in section.items()
            if "stage3" not in key and key != "offload_param"
        }
        section["stage"] = 2
    return _BUCKET_SIZES | _without_auto(section)


def _without_auto(section: Config) -> Config:
    return {key: value for key, value in section.items() if value != "auto"}


def _is_enabled(config: Config, section: str, *, if_auto: bool) -> bool:
    enabled = _enabled_as_text(config, section)
    return if_auto if enabled == "auto" else enabled == "true"


def _enabled_as_text(config: Config, section: str) -> str:
    """Return a section's `enabled` value as lowercase text.

    The value may be a boolean or a string, because upstream EAGLE's configs also write "true".
    """
    return str(config.get(section, {}).get("enabled", False)).lower()

"""The parts of the check, which --part chooses among.

A part is a function of the device's name and a scratch folder, and needs nothing from another part.
It yields its checks one at a time. Each check is run before the next is yielded, so a later check
can depend on what an earlier one wrote.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eagle.backends.choice import has_flash_attention
from eagle.backends.devices import hardware_of
from eagle.errors import require
from eagle.gpu_check import launches, quantized, timing, tiny_models, training_speed
from eagle.gpu_check.exactness import CASES, FAMILY_CASES, FamilyCase, check_case
from eagle.models.placement import Placement
from eagle.options import TargetOptions

TRAINING_STEPS = 150
TIMED_ROWS = (1, 8)
_MAX_LOSS_RATIO = 0.9  # Training must bring the loss below this share of its first value.
# Timing an 8B model needs this much GPU memory: our copy of the weights, transformers' copy, and
# working memory.
_DECODING_BYTES = 45e9
_TRAINING_BYTES = 45e9

Figures = dict[str, Any]


class Check(NamedTuple):
    """One check, which becomes one line of the report."""

    name: str
    run: Callable[[], Figures]
    """A function that returns the check's figures, or raises an error if the check fails."""
    packages: tuple[str, ...] = ()
    """The optional packages that the check needs. Without one of them, it is skipped."""
    skip_reason: str | None = None
    """If this is set, the check is skipped for this reason."""


def _lossless(device: str, work: Path) -> Iterator[Check]:
    """Train an EAGLE-3 head for a tiny Llama, and then decode with it in every way."""
    target = _tiny_target(device, work)
    head_folder = work / "head"
    yield Check("training", partial(_check_training, target, work))

    for name, case in CASES.items():
        skip_reason = None
        if case.required_path == "flash" and not has_flash_attention():
            skip_reason = "it needs flash-attn 2"
        elif not head_folder.exists():
            skip_reason = "training failed"
        yield Check(name, partial(check_case, case, target, head_folder), skip_reason=skip_reason)


def _families(device: str, work: Path) -> Iterator[Check]:
    """Train and decode with each of `FAMILY_CASES`: other model families and kinds of head."""

    def train_and_decode(family_case: FamilyCase, folder: Path) -> Figures:
        target = _tiny_target(device, folder, family_case.family)
        figures = _check_training(target, folder, family_case.head_kind)
        return figures | check_case(family_case.case, target, folder / "head")

    for name, family_case in FAMILY_CASES.items():
        yield Check(name, partial(train_and_decode, family_case, work / name))


def _quantized(device: str, work: Path) -> Iterator[Check]:
    """Train and decode with quantized targets, and time such weights at an 8B model's shape."""

    def train_and_decode(case: quantized.QuantizedCase, folder: Path) -> Figures:
        target = _tiny_target(device, folder, case.family)
        quantized.quantize_target(Path(target.base_model_path), case.format)
        figures = _check_training(target, folder)
        return figures | check_case(case.decoding, target, folder / "head")

    for name, case in quantized.QUANTIZED_CASES.items():
        yield Check(name, partial(train_and_decode, case, work / name))

    placement = Placement.on(torch.device(device), torch.bfloat16)
    yield Check(
        "8B in each type",
        partial(quantized.time_each_type, timing.LLAMA_8B, placement),
        skip_reason=_lack_of_memory(device, _DECODING_BYTES),
    )


def _server(device: str, work: Path) -> Iterator[Check]:
    def serve() -> Figures:
        return launches.check_server(_tiny_target(device, work), work)

    yield Check("requests at once", serve, packages=("fastapi", "uvicorn", "prometheus_client"))


def _deepspeed(device: str, work: Path) -> Iterator[Check]:
    def launch() -> Figures:
        return launches.check_deepspeed(_tiny_target(device, work), work)

    yield Check("a launch", launch, packages=("deepspeed",))


def _speed(device: str, work: Path) -> Iterator[Check]:
    """Time and profile decoding at the shape of an 8B model."""
    skip_reason = _lack_of_memory(device, _DECODING_BYTES)
    placement = Placement.on(torch.device(device), torch.bfloat16)

    # The first check that runs builds the models, so a skipped part never allocates them.
    @cache
    def speed_test() -> timing.SpeedTest:
        return timing.SpeedTest(timing.LLAMA_8B, placement)

    def measure(rows: int) -> Figures:
        return speed_test().measure(rows)

    def profile(method: str) -> Figures:
        return speed_test().profile(method)

    for rows in TIMED_ROWS:
        yield Check(f"8B, {rows} at a time", partial(measure, rows), skip_reason=skip_reason)
    yield Check("profile of a plain step", partial(profile, "plain_step"), skip_reason=skip_reason)
    yield Check("profile of a round", partial(profile, "round"), skip_reason=skip_reason)


def _training_speed(device: str, work: Path) -> Iterator[Check]:
    """Time and profile a training step at the shape of an 8B model."""
    skip_reason = _lack_of_memory(device, _TRAINING_BYTES)

    @cache
    def training_test() -> training_speed.TrainingTest:
        return training_speed.TrainingTest(timing.LLAMA_8B, torch.device(device))

    yield Check("a step at 8B", lambda: training_test().measure(), skip_reason=skip_reason)
    yield Check("profile of a step", lambda: training_test().profile(), skip_reason=skip_reason)


PARTS: dict[str, Callable[[str, Path], Iterator[Check]]] = {
    "lossless": _lossless,
    "families": _families,
    "quantized": _quantized,
    "server": _server,
    "deepspeed": _deepspeed,
    "speed": _speed,
    "training-speed": _training_speed,
}


def _tiny_target(device: str, work: Path, family: str = "llama") -> TargetOptions:
    """Write a tiny random target under `work`, and return the options that load it."""
    tiny_models.write_target(work / "target", family=family)
    return TargetOptions(str(work / "target"), device=device)


def _check_training(target: TargetOptions, work: Path, head_kind: str = "eagle3") -> Figures:
    """Train a head into `work`/head, and fail unless its loss has clearly fallen."""
    losses = tiny_models.train_head(target, work, TRAINING_STEPS, head_kind)
    first_loss = losses[0]
    last_loss = losses[-1]
    require(
        last_loss < _MAX_LOSS_RATIO * first_loss,
        f"the loss went from {first_loss:.2f} to {last_loss:.2f}",
    )
    return {"steps": len(losses), "first_loss": round(first_loss, 3), "loss": round(last_loss, 3)}


def _lack_of_memory(device: str, needed_bytes: float) -> str | None:
    """Return a reason to skip a check if the GPU has too little free memory, and otherwise None."""
    free_bytes = hardware_of(torch.device(device)).free_memory()
    if free_bytes is None or free_bytes >= needed_bytes:
        return None
    return f"it needs {needed_bytes / 1e9:.0f} GB, and {free_bytes / 1e9:.0f} GB is free"

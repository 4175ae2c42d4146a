"""The parts of the check. Each needs nothing from another, and yields its checks in order."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eagle.backends.cuda.flash import has_flash
from eagle.errors import require
from eagle.gpu_check import launches, timing, tiny_models, training_speed
from eagle.gpu_check.exactness import CASES, FAMILY_CASES, check_case
from eagle.nn.weights import Placement
from eagle.options import TargetOptions

TRAINING_STEPS = 150
TIMED_ROWS = (1, 8)
_DECODING_BYTES = 45e9  # This fits our weights, transformers' copy of them, and working memory.
_TRAINING_BYTES = 45e9
_OF_COMMANDS = ("tyro", "pydantic", "ijson", "filelock")


class Check(NamedTuple):
    name: str
    run: Callable[[], dict[str, Any]]  # It returns figures, or raises.
    packages: tuple[str, ...] = ()
    lacking: str | None = None  # Anything else that rules it out.


def _lossless(device: str, work: Path) -> Iterator[Check]:
    target = _target(device, work)
    yield Check("training", partial(_training, target, work))
    for name, case in CASES.items():
        lacking = "training failed" if not (work / "head").exists() else None
        if case.needs == "flash" and not has_flash():
            lacking = "it needs flash-attn 2"
        yield Check(name, partial(check_case, case, target, work / "head"), lacking=lacking)


def _families(device: str, work: Path) -> Iterator[Check]:
    def check(name: str) -> dict[str, Any]:
        family, head, case = FAMILY_CASES[name]
        target = _target(device, work / name, family)
        figures = _training(target, work / name, head)
        return figures | check_case(case, target, work / name / "head")

    return (Check(name, partial(check, name)) for name in FAMILY_CASES)


def _server(device: str, work: Path) -> Iterator[Check]:
    packages = *_OF_COMMANDS, "fastapi", "uvicorn", "prometheus_client"
    yield Check("requests at once", lambda: launches.serve(_target(device, work), work), packages)


def _deepspeed(device: str, work: Path) -> Iterator[Check]:
    packages = *_OF_COMMANDS, "deepspeed"
    yield Check("a launch", lambda: launches.deepspeed(_target(device, work), work), packages)


def _speed(device: str, work: Path) -> Iterator[Check]:
    on_gpu, lacking = device != "cpu", _lacking_memory(device, _DECODING_BYTES)
    placement = Placement(
        torch.device(device), torch.bfloat16, triton=on_gpu, triton_attention=on_gpu
    )
    test = cache(lambda: timing.SpeedTest(timing.LLAMA_8B, placement))

    def measure(rows: int) -> dict[str, Any]:
        return test().measure(rows)

    for rows in TIMED_ROWS:
        yield Check(f"8B, {rows} at a time", partial(measure, rows), lacking=lacking)
    yield Check("profile of a plain step", lambda: test().profile("plain_step"), lacking=lacking)
    yield Check("profile of a round", lambda: test().profile("round"), lacking=lacking)


def _training_speed(device: str, work: Path) -> Iterator[Check]:
    lacking = _lacking_memory(device, _TRAINING_BYTES)
    test = cache(lambda: training_speed.TrainingTest(timing.LLAMA_8B, torch.device(device)))
    yield Check("a step at 8B", lambda: test().measure(), lacking=lacking)
    yield Check("profile of a step", lambda: test().profile(), lacking=lacking)


PARTS: dict[str, Callable[[str, Path], Iterator[Check]]] = {
    "lossless": _lossless,
    "families": _families,
    "server": _server,
    "deepspeed": _deepspeed,
    "speed": _speed,
    "training-speed": _training_speed,
}


def _target(device: str, work: Path, family: str = "llama") -> TargetOptions:
    tiny_models.write_target(work / "target", family=family)
    return TargetOptions(str(work / "target"), device=device)


def _training(target: TargetOptions, work: Path, head: str = "eagle3") -> dict[str, Any]:
    losses = tiny_models.train_head(target, work, TRAINING_STEPS, head)
    require(losses[-1] < 0.9 * losses[0], f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return {"steps": len(losses), "first_loss": round(losses[0], 3), "loss": round(losses[-1], 3)}


def _lacking_memory(device: str, wanted: float) -> str | None:
    if device != "cpu" and (free := torch.cuda.mem_get_info(device)[0]) < wanted:
        return f"it needs {wanted / 1e9:.0f} GB, and {free / 1e9:.0f} GB is free"
    return None

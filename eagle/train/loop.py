"""The training loop. It serves both back ends, and only rank 0 evaluates and writes."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eagle.errors import EagleError, import_extra, require
from eagle.targets.models import Models
from eagle.train import checks
from eagle.train.backends.deepspeed import DeepSpeedBackend
from eagle.train.backends.pytorch import Backend, TorchBackend
from eagle.train.best_head import BestHead
from eagle.train.checkpoint import FILE, Progress, identity_of, read_checkpoint, write_checkpoint
from eagle.train.data.features import CachedFeatures
from eagle.train.options import TrainOptions
from eagle.train.setup import Setup
from eagle.train.tracking import Tracker
from eagle.train.trainer import Trainer
from eagle.utils.files import exclusive, remove_partial_files
from eagle.utils.terminal import peak_memory_gb, progress_bar

_log = logging.getLogger(__name__)


def run_training(options: TrainOptions, models: Models | None = None) -> Path:
    """Return the folder of the trained head. `models` is the target, if it is already loaded."""
    if options.source.data is None or options.output_dir is None:
        raise EagleError("--data and --output-dir are required")
    _check_output(options.output_dir)
    if options.wandb:
        import_extra("wandb", "train")
    backend: Backend
    if options.deepspeed or options.deepspeed_config:
        backend = DeepSpeedBackend(options)
        options = replace(options, target=replace(options.target, device=str(backend.device)))
    else:
        backend = TorchBackend()
    if backend.rank:
        logging.getLogger("eagle").setLevel(logging.ERROR)
    with ExitStack() as cleanup:
        _Run(Setup(options, models), backend, cleanup).complete()
    assert options.output_dir
    return options.output_dir


class _Run:
    def __init__(self, setup: Setup, backend: Backend, cleanup: ExitStack) -> None:
        self.setup, self.backend, self.is_main = setup, backend, backend.rank == 0
        state = read_checkpoint(setup, backend)
        self.identity = identity_of(setup, backend)
        self.progress = Progress(**state["progress"]) if state else Progress()
        self.best = BestHead(setup, self.progress, self.identity)
        if self.is_main:
            checks.report(checks.check_plan(setup, resumes=bool(state)))
            cleanup.enter_context(exclusive(setup.work / FILE))
            self._start_tracking(state["step"] if state else 0)
            cleanup.callback(self.tracker.close)
        self._wait()
        if isinstance(setup.features, CachedFeatures):
            setup.features.capture(backend.rank, backend.ranks)
            self._wait()
            setup.features.shards.refresh()
        self.trainer = Trainer(setup, backend)
        if state:
            backend.load(setup.work, state)
            self.trainer.step = state["step"]
            _log.info("resuming after step %d", self.trainer.step)
        if self.is_main and state:
            self.best.repair(self.trainer.head, self.trainer.step)
            if state.get("masks_changed"):
                self.best.measure_again()
        elif self.is_main:
            checks.report(checks.check_numbers(setup, self.trainer.head))
            self.best.offer_start()

    def complete(self) -> None:
        trainer, work = self.trainer, self.setup.work
        _log.info("training the %s head with %s", self.setup.kind.name, self.backend.name)
        with (
            _sigterm() as terminated,
            progress_bar("training", trainer.steps, "step", done=trainer.step) as bar,
        ):
            while trainer.step < trainer.steps:
                started = time.perf_counter()
                metrics = trainer.train_step()
                metrics["seconds"] = time.perf_counter() - started
                last = trainer.step == trainer.steps
                due = last or trainer.step % self.setup.options.save_every == 0
                if self.is_main:
                    self.tracker.log(trainer.step, metrics | (self._evaluate() if due else {}))
                stopping = bool(self.backend.total(torch.tensor([float(terminated.is_set())])))
                if due or stopping:
                    self._save()
                if stopping and not last:
                    _log.warning(
                        "stopped and saved after step %d; run again to resume", trainer.step
                    )
                    raise SystemExit(128 + signal.SIGTERM)
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                bar.update()
        if self.is_main:
            if self.progress.best_step is None:  # The masks changed, and left no step to take.
                self._evaluate()
            self.best.repair(trainer.head, trainer.step)
            self.best.deliver(work.parent)

    def _evaluate(self) -> dict[str, Any]:
        trainer = self.trainer
        held_out = trainer.held_out_losses() if self.setup.held_out else {}
        held_out |= self.best.offer(trainer.head, trainer.step)
        if held_out:
            levels = " ".join(f"{each:.1%}" for each in held_out["accuracy"] if each is not None)
            measured = f", tau {held_out['tau']:.2f}" if held_out.get("tau") else ""
            _log.info("step %d: held-out accuracy by level %s%s", trainer.step, levels, measured)
        return {"held_out": held_out, "peak_memory_gb": peak_memory_gb()}

    def _save(self) -> None:
        trainer = self.trainer
        require(
            all(parameter.isfinite().all() for parameter in trainer.head.parameters()),
            f"the weights after step {trainer.step} are not finite, and were not saved; lower --lr",
        )
        write_checkpoint(self.setup, trainer.step, self.progress, self.backend)

    def _start_tracking(self, step: int) -> None:
        options, work = self.setup.options, self.setup.work
        remove_partial_files(work)
        if rows := self.setup.data.skipped.rows:
            listing = "".join(f"{row}\n" for row in rows)
            (work / "skipped.txt").write_text(listing, "utf-8", "backslashreplace")
            _log.warning("%s lists the %d skipped rows", work / "skipped.txt", len(rows))
        self.tracker = Tracker(work / "metrics.jsonl", step)
        if options.wandb:
            self.progress.wandb_id = self.tracker.start_wandb(
                options.wandb_project, self.progress.wandb_id, self.identity
            )

    def _wait(self) -> None:
        self.backend.total(torch.zeros(1)).item()


@contextmanager
def _sigterm() -> Iterator[threading.Event]:
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only it can handle signals.
        yield received
        return
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_output(folder: Path) -> None:
    require(folder.is_dir() or not folder.exists(), f"--output-dir {folder} is a file")
    # Weights that lie beside a checkpoint without a config are from this run's interrupted save.
    names = ["config.json", "pytorch_model.bin", "model.safetensors.index.json"]
    names += [] if (folder / "training" / FILE).exists() else ["model.safetensors"]
    require(
        not any((folder / name).exists() for name in names),
        f"{folder} already holds a head or a model; choose another --output-dir",
    )

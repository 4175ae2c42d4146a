"""The training loop. It serves both back ends, and only rank 0 evaluates and writes."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from eagle.errors import EagleError, ServerError, import_extra, require
from eagle.heads.base import OWN_KEY, Fields
from eagle.heads.card import without_paths
from eagle.models.loaded import Models
from eagle.train import checks
from eagle.train.best_head import BestHead
from eagle.train.checkpoint import FILE, Progress, identity_of, read_checkpoint, write_checkpoint
from eagle.train.data.features import CachedFeatures
from eagle.train.data.order import Order
from eagle.train.optimizers.deepspeed import DeepSpeedOptimizer
from eagle.train.optimizers.pytorch import Backend, TorchOptimizer
from eagle.train.options import TrainOptions
from eagle.train.server_checks import check_server
from eagle.train.setup import Setup
from eagle.train.tracking import Pace, Tracker
from eagle.train.trainer import Trainer
from eagle.utils.files import exclusive, remove_partial_files
from eagle.utils.records import read_config
from eagle.utils.terminal import peak_memory_gb, progress_bar

_OCCUPIED = "already holds a head or a model; choose another --output-dir"
_log = logging.getLogger(__name__)


def run_training(options: TrainOptions, models: Models | None = None) -> Path:
    """Return the folder of the trained head. `models` is the target, if it is already loaded."""
    if options.source.data is None or options.output_dir is None:
        raise EagleError("--data and --output-dir are required")
    require(not options.plan, "--plan is an option of `eagle check`")
    _check_output(options.output_dir)
    if options.wandb:
        import_extra("wandb", "train")
    backend: Backend
    if options.uses_deepspeed:
        backend = DeepSpeedOptimizer(options)
        options = replace(options, target=replace(options.target, device=str(backend.device)))
    else:
        backend = TorchOptimizer()
    require(
        backend.ranks % options.tensor_parallel == 0
        and options.num_gpus_total in (None, backend.ranks),
        f"{backend.ranks} ranks are running, which must be --num-gpus-total and a multiple of "
        "--tensor-parallel; start them with the `deepspeed` launcher or with torchrun",
    )
    if backend.rank:
        logging.getLogger("eagle").setLevel(logging.ERROR)
    with ExitStack() as cleanup:
        _Run(Setup(options, models), backend, cleanup).complete()
    assert options.output_dir
    return options.output_dir


class _Run:
    def __init__(self, setup: Setup, backend: Backend, cleanup: ExitStack) -> None:
        self.setup, self.backend, self.is_main = setup, backend, backend.rank == 0
        cleanup.callback(setup.features.close)
        state = read_checkpoint(setup, backend)
        self.identity = identity_of(setup, backend)
        self.progress = Progress(**state["progress"]) if state else Progress()
        self.best = BestHead(setup, self.progress, self.identity)
        self.passes = (
            state["passes"] if state else setup.settings.gradient_accumulation_steps * backend.ranks
        )
        if state:
            _check_extension(setup, state)
        if self.is_main:
            checks.report(checks.check_plan(setup, resumes=bool(state)))
            cleanup.enter_context(exclusive(setup.work / FILE))
            self._start_tracking(state["step"] if state else 0)
            cleanup.callback(self.tracker.close)
        setup.online.start()
        checks.report(check_server(setup, compares=self.is_main))
        self._wait()
        if isinstance(setup.features, CachedFeatures):
            setup.features.capture(backend.rank, backend.ranks)
            self._wait()
            setup.features.shards.refresh()
        if state:
            backend.prepare(setup.work, state)
        self.trainer = Trainer(setup, backend, self.passes)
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
        self._wait()

    def complete(self) -> None:
        trainer, work, pace = self.trainer, self.setup.work, Pace()
        _log.info("training the %s head with %s", self.setup.kind.name, self.backend.name)
        with (
            _sigterm() as terminated,
            progress_bar("training", trainer.steps, "step", done=trainer.step) as bar,
        ):
            while trainer.step < trainer.steps:
                started = time.perf_counter()
                metrics = trainer.train_step()
                failure = _server_failure(trainer.await_features)
                metrics["seconds"] = time.perf_counter() - started
                left = trainer.steps - trainer.step
                due = not left or trainer.step % self.setup.options.save_every == 0
                pace.add(metrics["tokens"], metrics["seconds"], left, is_due=due)
                if self.is_main:
                    if due and not failure:
                        failure = _server_failure(partial(self._evaluate, metrics))
                    self.tracker.log(trainer.step, metrics)
                stopping, failed = self._wait(terminated.is_set(), bool(failure))
                if due or stopping or failed:
                    self.progress.owes_evaluation = failed
                    self._save()
                if failed:
                    cause = failure or "the server has failed on another rank"
                    raise EagleError(f"{cause} (the run is saved after step {trainer.step})")
                if stopping and left:
                    _log.warning(
                        "stopped and saved after step %d; run again to resume", trainer.step
                    )
                    raise SystemExit(128 + signal.SIGTERM)
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                bar.update()
        if self.is_main:
            # The masks may have changed, or a server may have failed, with no step left to take.
            if self.progress.best_step is None or self.progress.owes_evaluation:
                self._evaluate({})
            self.best.repair(trainer.head, trainer.step)
            self.best.deliver(work.parent)
        self._wait()

    def _evaluate(self, metrics: dict[str, Any]) -> None:
        trainer = self.trainer
        held_out = trainer.held_out_losses() if self.setup.held_out else {}
        held_out |= self.best.offer(trainer.head, trainer.step)
        if held_out:
            levels = " ".join(f"{each:.1%}" for each in held_out["accuracy"] if each is not None)
            measured = f", tau {held_out['tau']:.2f}" if held_out.get("tau") else ""
            _log.info("step %d: held-out accuracy by level %s%s", trainer.step, levels, measured)
        device = self.setup.models.placement.device
        peak = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None
        metrics |= {"held_out": held_out, "peak_memory_gb": peak_memory_gb()}
        metrics |= {"peak_gpu_memory_gb": peak} if peak else {}

    def _save(self) -> None:
        trainer = self.trainer
        require(
            all(parameter.isfinite().all() for parameter in trainer.head.parameters()),
            f"the weights after step {trainer.step} are not finite, and were not saved; lower --lr",
        )
        write_checkpoint(self.setup, trainer.step, self.passes, self.progress, self.backend)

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

    def _wait(self, *flags: bool) -> list[bool]:
        """Wait for all ranks. Return for each flag whether any of them has set it."""
        self.setup.online.join()
        return (self.backend.total(torch.tensor([*flags, 0.0]))[:-1] > 0).tolist()


def _server_failure(work: Callable[[], object]) -> ServerError | None:
    try:
        work()
    except ServerError as error:
        return error
    return None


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
    # Beside a checkpoint, these two may be from this run. `_check_extension` decides that.
    names = [] if (folder / "training" / FILE).exists() else ["config.json", "model.safetensors"]
    names += ["pytorch_model.bin", "model.safetensors.index.json"]
    require(not any((folder / name).exists() for name in names), f"{folder} {_OCCUPIED}")


def _check_extension(setup: Setup, state: dict[str, Any]) -> None:
    """A run may replace only the head that it has delivered itself, and only by going on."""
    folder = setup.work.parent
    if not (folder / "config.json").exists():
        return
    own = read_config(folder / "config.json").get(OWN_KEY)
    trained = own.get("training") if isinstance(own, dict) else None
    keys = "target", "data", "head", "seed", "lr"
    is_ours = isinstance(trained, dict) and all(
        without_paths(trained.get(k)) == without_paths(state["identity"][k]) for k in keys
    )
    require(is_ours, f"{folder} {_OCCUPIED}")
    settings, progress = setup.settings, state["progress"]
    steps = Order(setup.training, settings, state["passes"]).steps_of(
        settings.epochs, settings.max_steps
    )
    require(
        state["step"] < steps
        or progress.get("owes_evaluation")
        or cast(Fields, own).get("step") != progress["best_step"],
        f"{folder} already holds the finished head of this run; raise --epochs or --max-steps to "
        "extend the run, or choose another --output-dir",
    )

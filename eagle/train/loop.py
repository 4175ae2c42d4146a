"""The training loop: prepare or resume a run, take its steps, and deliver the best head.

Every rank runs this same code. Only rank 0, the main rank, evaluates the head and writes the logs
and the head's files. The ranks meet after each step, so that all of them save or stop together.
"""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eagle.errors import EagleError, ServerError, import_extra, require
from eagle.models.loaded import Models
from eagle.train.best_head import BestHead
from eagle.train.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    Progress,
    identity_of,
    read_checkpoint,
    write_checkpoint,
)
from eagle.train.checks.findings import report
from eagle.train.checks.numbers import check_numbers
from eagle.train.checks.preflight import check_plan
from eagle.train.data.features import CachedFeatures
from eagle.train.optimizers.base import HeadOptimizer
from eagle.train.optimizers.deepspeed import DeepSpeedOptimizer
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import TrainOptions
from eagle.train.output_folder import check_may_replace_head, check_output_folder
from eagle.train.server_checks import check_server
from eagle.train.setup import Setup
from eagle.train.stopping import StopRequest, catching_stop_signals
from eagle.train.tracking import SpeedReporter, Tracker
from eagle.train.trainer import Trainer
from eagle.utils.files import exclusive, remove_partial_files
from eagle.utils.progress import progress_bar, stage
from eagle.utils.terminal import peak_memory_gb

_log = logging.getLogger(__name__)


def run_training(options: TrainOptions, models: Models | None = None) -> Path:
    """Train a head, and return its folder. `models` holds the target, if already loaded."""
    output_dir = options.output_dir
    if options.source.data is None or output_dir is None:
        raise EagleError("--data and --output-dir are required")
    require(not options.plan, "--plan is an option of `eagle check`")
    check_output_folder(output_dir)
    if options.wandb:
        import_extra("wandb", "train")  # A missing package is reported before any long work.

    optimizer: HeadOptimizer
    if options.uses_deepspeed:
        with stage("starting DeepSpeed"):
            optimizer = DeepSpeedOptimizer(options)
        options = replace(options, target=replace(options.target, device=str(optimizer.device)))
    else:
        optimizer = TorchOptimizer()
    _check_ranks(options, optimizer.ranks)
    if optimizer.rank != 0:
        logging.getLogger("eagle").setLevel(logging.ERROR)

    with ExitStack() as cleanup:
        run = _Run(Setup(options, models), optimizer, cleanup)
        run.train()
        run.finish()
    return output_dir


def _check_ranks(options: TrainOptions, ranks: int) -> None:
    require(
        ranks % options.tensor_parallel == 0 and options.num_gpus_total in (None, ranks),
        f"{ranks} ranks are running, which must be --num-gpus-total and a multiple of "
        "--tensor-parallel; start them with the `deepspeed` launcher or with torchrun",
    )


class _Run:
    """One rank's part in a training run. Creating it does everything before the first step.

    `cleanup` collects what must be closed or unlocked when the run ends.
    """

    def __init__(self, setup: Setup, optimizer: HeadOptimizer, cleanup: ExitStack) -> None:
        self._setup = setup
        self._optimizer = optimizer
        self._is_main = optimizer.rank == 0
        cleanup.callback(setup.features.close)

        checkpoint = read_checkpoint(setup, optimizer)
        if checkpoint:
            # If the folder already holds a finished head, make sure that this run may replace it.
            check_may_replace_head(setup, checkpoint)
        # The identity records the target, the data and the options. Resuming checks them.
        self._identity = identity_of(setup, optimizer)
        self._progress = checkpoint.progress if checkpoint else Progress()
        self._best_head = BestHead(setup, self._progress, self._identity)

        if self._is_main:
            findings = check_plan(setup, resumes=checkpoint is not None)
            report(findings)  # This prints each check's result, and raises if any has failed.
            checkpoint_lock = exclusive(setup.work_dir / CHECKPOINT_FILE)
            cleanup.enter_context(checkpoint_lock)
            remove_partial_files(setup.work_dir)
            self._list_skipped_rows()
            self._tracker = self._open_tracker(checkpoint.step if checkpoint else 0)
            cleanup.callback(self._tracker.close)

        self._prepare_features()
        self._trainer = self._resume(checkpoint) if checkpoint else self._begin()
        self._wait_for_ranks()

    def train(self) -> None:
        """Take the remaining steps.

        On Ctrl-C, SIGTERM or a failure of the feature server, this saves the run and then raises.
        """
        trainer = self._trainer
        speed = SpeedReporter()
        _log.info("training the %s head with %s", self._setup.kind.name, self._optimizer.name)
        with (
            catching_stop_signals() as stop_request,
            progress_bar("training", trainer.total_steps, "step", done=trainer.step) as bar,
        ):
            while trainer.step < trainer.total_steps:
                loss = self._step(speed, stop_request)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()

    def finish(self) -> None:
        """Copy the best head into the output folder."""
        if self._is_main:
            # A resumed run may have no step left to take, but still lack its last evaluation.
            if self._progress.best_step is None or self._progress.owes_evaluation:
                self._evaluate()
            # If the best head's files are missing or damaged, this chooses a best head again.
            self._best_head.repair(self._trainer.head, self._trainer.step)
            self._best_head.deliver(self._setup.output_dir)
        self._wait_for_ranks()

    def _prepare_features(self) -> None:
        """Make the features ready to be read: connect to their source, or fill their cache."""
        setup = self._setup
        setup.online_features.start()
        # Every rank connects to the feature server, if there is one. Only the main rank also
        # compares the server's model and layers with the target's.
        report(check_server(setup, compares=self._is_main))
        self._wait_for_ranks()
        if isinstance(setup.features, CachedFeatures):
            self._capture(setup.features)

    def _capture(self, features: CachedFeatures) -> None:
        """Fill the cache. Runs that share its folder take turns, so none repeats another's work."""
        with ExitStack() as lock:
            if self._is_main and features.missing_bytes:
                folder = features.shards.folder
                lock.enter_context(exclusive(folder / "shards", wait_for="the features"))
            self._wait_for_ranks()
            features.shards.refresh()
            features.capture(self._optimizer.rank, self._optimizer.ranks)
            self._wait_for_ranks()
        features.shards.refresh()

    def _begin(self) -> Trainer:
        """Return the trainer of a new run, after checking its head."""
        trainer = Trainer(self._setup, self._optimizer)
        if self._is_main:
            # The features must be right, and the head must agree in training and in decoding.
            report(check_numbers(self._setup, trainer.head))
            # When fine-tuning, the starting head counts as the best until a later one beats it.
            self._best_head.offer_start_head()
        return trainer

    def _resume(self, checkpoint: Checkpoint) -> Trainer:
        """Return a trainer that is in the state of `checkpoint`."""
        work_dir = self._setup.work_dir
        self._optimizer.prepare_checkpoint(work_dir, checkpoint.contents)
        trainer = Trainer(self._setup, self._optimizer, checkpoint.passes_per_step)
        self._optimizer.load(work_dir, checkpoint.contents)
        trainer.step = checkpoint.step
        _log.info("resuming after step %d", trainer.step)

        if self._is_main:
            # If the best head's files are missing or damaged, this chooses a best head again.
            self._best_head.repair(trainer.head, trainer.step)
            # An earlier release may have marked other tokens of this data as answers (the loss
            # masks). The best head's stored tau is then not comparable with new ones.
            if checkpoint.masks_changed:
                self._best_head.measure_again()
        return trainer

    def _step(self, speed: SpeedReporter, stop_request: StopRequest) -> float:
        """Take and log one step, evaluate and save if that is due, and return the step's loss.

        A server may supply the target's features. If it fails, the error is held back until all the
        ranks have saved the run.
        """
        trainer = self._trainer
        server_error = None

        start_time = time.perf_counter()
        metrics = trainer.train_step()
        try:
            trainer.wait_for_next_features()
        except ServerError as error:
            server_error = error
        metrics["seconds"] = time.perf_counter() - start_time

        steps_left = trainer.total_steps - trainer.step
        checkpoint_is_due = steps_left == 0 or trainer.step % self._setup.options.save_every == 0
        speed.add_step(metrics["tokens"], metrics["seconds"])
        # The speed is reported at each checkpoint, and once after the first few steps.
        if checkpoint_is_due or speed.is_first_report_due:
            speed.report(steps_left)

        if self._is_main:
            if checkpoint_is_due and server_error is None:
                try:
                    metrics |= self._evaluate()
                except ServerError as error:
                    server_error = error
            self._tracker.log(trainer.step, metrics)

        must_stop, server_failed = self._wait_for_ranks(
            stop_request.has_arrived, server_error is not None
        )
        if checkpoint_is_due or must_stop or server_failed:
            self._progress.owes_evaluation = server_failed
            self._save()
        if server_failed:
            cause = server_error if server_error else "the server has failed on another rank"
            raise EagleError(f"{cause} (the run is saved after step {trainer.step})")
        if must_stop and steps_left:
            _log.warning("stopped and saved after step %d; run again to resume", trainer.step)
            stop_request.end_run()
        return metrics["loss"]

    def _evaluate(self) -> dict[str, Any]:
        """Measure the head on held-out text, and keep it if it is the best. Return the metrics."""
        trainer = self._trainer
        held_out = trainer.held_out_losses() if self._setup.held_out else {}
        # This measures how often the head's drafts are accepted, and saves it if it is the best.
        acceptance_metrics = self._best_head.offer(trainer.head, trainer.step)
        held_out |= acceptance_metrics
        if held_out:
            _log_evaluation(trainer.step, held_out)

        metrics: dict[str, Any] = {"held_out": held_out, "peak_memory_gb": peak_memory_gb()}
        peak_bytes = self._setup.models.hardware.peak_memory()
        if peak_bytes:
            metrics["peak_gpu_memory_gb"] = peak_bytes / 1e9
        return metrics

    def _save(self) -> None:
        trainer = self._trainer
        require(
            all(parameter.isfinite().all() for parameter in trainer.head.parameters()),
            f"the weights after step {trainer.step} are not finite, and were not saved; lower --lr",
        )
        with stage("saving the checkpoint"):
            write_checkpoint(
                self._setup,
                self._optimizer,
                step=trainer.step,
                passes_per_step=trainer.passes_per_step,
                progress=self._progress,
            )

    def _list_skipped_rows(self) -> None:
        rows = self._setup.data.skipped.rows
        if not rows:
            return
        path = self._setup.work_dir / "skipped.txt"
        listing = "".join(f"{row}\n" for row in rows)
        path.write_text(listing, encoding="utf-8", errors="backslashreplace")
        _log.warning("%s lists the %d skipped rows", path, len(rows))

    def _open_tracker(self, steps_taken: int) -> Tracker:
        options = self._setup.options
        tracker = Tracker(self._setup.work_dir / "metrics.jsonl", steps_taken)
        if options.wandb:
            self._progress.wandb_id = tracker.start_wandb(
                options.wandb_project, self._progress.wandb_id, self._identity
            )
        return tracker

    def _wait_for_ranks(self, *flags: bool) -> list[bool]:
        """Wait until every rank is here. Return, for each flag, whether any rank has set it."""
        # If the target is sharded, other ranks may still need this rank for their forward passes.
        self._setup.online_features.help_other_ranks()
        # The extra zero gives the ranks something to exchange, even when there are no flags.
        counts = self._optimizer.all_reduce(torch.tensor([*flags, 0.0]))
        return (counts[:-1] > 0).tolist()


def _log_evaluation(step: int, held_out: dict[str, Any]) -> None:
    accuracies = [accuracy for accuracy in held_out["accuracy"] if accuracy is not None]
    summary = " ".join(f"{accuracy:.1%}" for accuracy in accuracies)
    if held_out.get("tau"):
        summary += f", tau {held_out['tau']:.2f}"
    _log.info("step %d: held-out accuracy by level %s", step, summary)

"""`eagle train` from end to end: check, capture features, train with checkpoints, save."""

import hashlib
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from eagle._devices import place
from eagle._errors import EagleError, require, some_of
from eagle._files import atomic, exclusive
from eagle._progress import progress_bar
from eagle.decoders._target import Target
from eagle.heads._config import derive_config, parse_config
from eagle.heads._storage import save_head
from eagle.nn._checkpoint import load_weights_only
from eagle.nn._linear import MANY_TOKENS
from eagle.train._conditioning import fold
from eagle.train._data import Sample, read_samples, split_held_out
from eagle.train._features import FeatureStore
from eagle.train._options import TrainOptions
from eagle.train._trainer import Trainer

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def train(options: TrainOptions) -> None:
    if options.data is None or options.output_dir is None:
        raise EagleError("--data and --output-dir are required")
    settings, folder = options.training, options.output_dir
    work = folder / "training"
    _check_output(folder, work)
    target = Target(options.target.base_model_path)
    placement = place(target, options.target, MANY_TOKENS)
    require(
        (settings.draft_vocab_size or 0) <= target.shape.vocab_size,
        f"--draft-vocab-size is more than the target's {target.shape.vocab_size} tokens",
    )
    config = derive_config(target.shape, settings.intermediate_size)
    max_length = min(settings.max_length, target.shape.rope.positions)
    samples, skipped = read_samples(options.data, target.chat, max_length)
    training, held_out = split_held_out(samples, settings.held_out)
    _log.info(
        "%d conversations to train on (%d answer tokens), %d held out, %d without an answer",
        *(
            len(training),
            sum(int(each.answered.sum()) for each in training),
            len(held_out),
            skipped,
        ),
    )
    identity = {"target": target.fingerprint, "data": _digest(samples), **asdict(settings)}

    with exclusive(work / "metrics.jsonl"):
        state = _read_checkpoint(work / "checkpoint.pt", identity)
        store = FeatureStore(options.feature_dir or work / "features", target, samples)
        store.capture(placement)
        head_config = parse_config(config, target.name)
        trainer = Trainer(target, head_config, training, store, settings, placement.device)
        if state:
            trainer.restore(state)
            _log.info("resuming after step %d", trainer.step)
        _loop(trainer, held_out, work, identity, options.save_every)

        fold(trainer.head)
        save_head(
            folder,
            trainer.head,
            config,
            provenance={"target_fingerprint": target.fingerprint, "training": asdict(settings)},
            vocabulary=trainer.vocabulary.sort().values if settings.draft_vocab_size else None,
            dtype=getattr(torch, settings.save_dtype),
        )
    _log.info("the head is ready: --ea-model-path %s", folder)


def _loop(
    trainer: Trainer,
    held_out: Sequence[Sample],
    work: Path,
    identity: dict[str, Any],
    save_every: int,
) -> None:
    log = work / "metrics.jsonl"
    # A line for each step. The steps after the checkpoint are taken again, and logged again.
    logged = log.read_text("utf-8").splitlines(keepends=True) if log.exists() else []
    with atomic(log) as scratch:
        scratch.write_text("".join(logged[: trainer.step]), "utf-8")
    with progress_bar("training", trainer.steps, "step", done=trainer.step) as bar:
        while trainer.step < trainer.steps:
            started = time.perf_counter()
            metrics: dict[str, Any] = trainer.train_step()
            metrics["seconds"] = time.perf_counter() - started
            due = trainer.step % save_every == 0 or trainer.step == trainer.steps
            if due and held_out:
                metrics["held_out"] = trainer.evaluate(held_out)
                agreement = metrics["held_out"]["agreement"]
                bar.set_description(f"training (held-out top-1 {agreement:.1%})")
            with log.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": trainer.step, **metrics}) + "\n")
            if due:
                header = {"format_version": FORMAT_VERSION, "identity": identity}
                with atomic(work / "checkpoint.pt") as scratch:
                    torch.save(header | trainer.state(), scratch)
            bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            bar.update()


def _check_output(folder: Path, work: Path) -> None:
    require(folder.is_dir() or not folder.exists(), f"--output-dir {folder} is a file")
    # Weights without a config, beside a checkpoint, are this run's own interrupted save.
    names = ["config.json", "pytorch_model.bin", "model.safetensors.index.json"]
    names += [] if (work / "checkpoint.pt").exists() else ["model.safetensors"]
    require(
        not any((folder / name).exists() for name in names),
        f"{folder} already holds a head or a model; choose another --output-dir",
    )


def _read_checkpoint(path: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    if not path.exists():
        return None
    state = load_weights_only(path)
    require(
        isinstance(state, dict) and state.get("format_version") == FORMAT_VERSION,
        f"{path} is in a checkpoint format that this version cannot read; upgrade eagle-tree",
    )
    changed = [key for key, value in state["identity"].items() if identity.get(key) != value]
    require(
        not changed,
        f"{path} is from a run with another {some_of(changed)}; "
        "give the same options to resume it, or another --output-dir",
    )
    return dict(state)


def _digest(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample.tokens.numpy().tobytes() + sample.answered.numpy().tobytes())
    return digest.hexdigest()[:16]

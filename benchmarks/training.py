"""Time our training steps beside those of the speculators package, interleaved.

    python benchmarks/training.py SPECULATORS/bin/python

SPECULATORS is an environment in which speculators is installed. Both sides start from the same
weights, read the same conversations and features, and train the same levels with the same loss and
AdamW. The options that only we have, such as a sampled vocabulary, are turned off.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from workers import Worker

from eagle.heads.files import vocabulary_maps
from eagle.nn.weights import stored_tensors
from eagle.options import TargetOptions
from eagle.train.data.features import CachedFeatures
from eagle.train.data.order import Order
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import DataOptions, HeadOptions, Hyperparameters, TrainOptions
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer

CONVERSATIONS = 32
CONVERSATIONS_PER_STEP = 4
TIMED_STEPS = 5  # One more step comes first, and warms up.
DRAFT_VOCAB_SIZE = 16384
LEARNING_RATE = 1e-4
DFLASH_GAMMA = 4.0  # speculators gives level k of a block the weight exp(-k / gamma).


class Case(NamedTuple):
    """One kind of head, with the same loss as we spell it and as speculators does."""

    shape: HeadOptions
    level_decay: float
    their_settings: dict[str, Any]


CASES = {
    "EAGLE-3": Case(
        HeadOptions(head="eagle3", draft_vocab_size=DRAFT_VOCAB_SIZE),
        level_decay=1.0,
        their_settings={"ttt_steps": 3, "ttt_step_loss_decay": 1.0},
    ),
    "DFlash": Case(
        HeadOptions(head="dflash", draft_vocab_size=DRAFT_VOCAB_SIZE, num_layers=3, block_size=8),
        level_decay=math.exp(-1 / DFLASH_GAMMA),
        their_settings={"gamma": DFLASH_GAMMA},
    ),
}


def our_setup(case: Case, data: Path, *, bf16: bool) -> Setup:
    settings = Hyperparameters(
        batch_size=CONVERSATIONS_PER_STEP,
        gradient_accumulation_steps=1,
        lr=LEARNING_RATE,
        optimizer="adamw",
        unroll=3,
        level_decay=case.level_decay,
        bf16=bf16,
        held_out=0,
        loss_vocab_size=0,
        feature_noise=0,
        input_scaling=False,
    )
    options = TrainOptions(
        output_dir=data.parent,
        source=DataOptions(str(data)),
        shape=case.shape,
        target=TargetOptions(device="cpu"),
        training=settings,
    )
    setup = Setup(options)
    assert isinstance(setup.features, CachedFeatures)
    setup.features.capture()
    setup.features.shards.refresh()
    return setup


def write_their_job(setup: Setup, trainer: Trainer, case: Case, folder: Path) -> None:
    """Write all that `speculators_worker.py` needs: our initial head, and each step's data."""
    order = Order(setup.training, setup.settings, passes_per_step=1)
    steps = []
    for step in range(1 + TIMED_STEPS):
        conversations = []
        for sample in chain(*order.passes_of(step)):
            features = setup.features.read(sample).float()
            tensors = {"tokens": sample.tokens, "answered": sample.answered, "features": features}
            conversations.append(tensors)
        steps.append(conversations)

    job = {
        "target": str(setup.target.folder),
        "kind": case.shape.head,
        "config": setup.fields,
        "taps": list(setup.taps),
        "weights": stored_tensors(trainer.head),
        "vocabulary": vocabulary_maps(setup.unroller.draft_vocabulary, setup.target.vocab_size),
        "settings": case.their_settings,
        "bf16": setup.settings.bf16,
        "lr": LEARNING_RATE,
        "steps": steps,
    }
    torch.save(job, folder / "job.pt")


def our_first_gradient(setup: Setup, trainer: Trainer) -> torch.Tensor:
    """Return the float32 gradient of the head's first matrix, on the first step's conversations."""
    passes = Order(setup.training, setup.settings, passes_per_step=1).passes_of(0)
    (batch,) = trainer.batches(passes)
    loss, _ = trainer.objective(batch)
    return torch.autograd.grad(loss, trainer.head.get_parameter("fc.weight"))[0]


def compare(name: str, data: Path, python: Path, *, bf16: bool) -> None:
    """Print one row of the table."""
    case = CASES[name]
    setup = our_setup(case, data, bf16=bf16)
    trainer = Trainer(setup, TorchOptimizer())
    folder = Path(tempfile.mkdtemp(dir=data.parent))
    write_their_job(setup, trainer, case, folder)
    our_gradient = our_first_gradient(setup, trainer)

    with Worker(python, "speculators_worker.py", folder) as their_step:
        # speculators gets its fastest way to run the first step.
        ways = [
            {"attention": attention, "is_packed": is_packed}
            for attention, is_packed in product(("sdpa", "eager"), (True, False))
        ]
        their_step(number=0, **ways[0])  # This warms up.
        fastest = min(ways, key=lambda way: their_step(number=0, **way)["seconds"])
        trainer.train_step()

        tokens = 0
        our_seconds = 0.0
        their_seconds = 0.0
        for step in range(1, 1 + TIMED_STEPS):
            started = time.perf_counter()
            tokens += trainer.train_step()["tokens"]
            our_seconds += time.perf_counter() - started
            their_seconds += their_step(number=step, **fastest)["seconds"]

    their_gradient = torch.load(folder / "gradient.pt")
    agreement = F.cosine_similarity(our_gradient.flatten(), their_gradient.flatten(), dim=0)
    cells = [
        f"{name}, {'bfloat16' if bf16 else 'float32'}",
        f"{tokens / our_seconds:.0f}",
        f"{tokens / their_seconds:.0f}",
        f"{their_seconds / our_seconds:.2f}",
        f"{agreement:.3f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="The Python that has speculators installed.")
    python = parser.parse_args().python

    print("| | Our tokens/s | speculators' tokens/s | Ours over theirs | Cosine of the gradients |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        flags = f"--count {CONVERSATIONS} --max-new-tokens 192 --seed 37 --device cpu".split()
        command = [sys.executable, "-m", "eagle", "distill", "-o", str(data), *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        for name, bf16 in product(CASES, (False, True)):
            compare(name, data, python, bf16=bf16)


if __name__ == "__main__":
    main()

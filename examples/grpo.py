"""Train SmolLM2-135M-Instruct with GRPO to keep to a length and to avoid a word.

    python examples/grpo.py OUTPUT_DIR [--steps 40] [--adapt]

docs/tutorials/reinforcement-learning.md explains this script.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from eagle.rollouts import TrlRollouts

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WANTED_WORDS = 30
PLACES: tuple[str, ...] = (
    "a harbour",
    "a desert",
    "a library",
    "a bakery",
    "a glacier",
    "a market",
)
PLACES += ("a forest", "a station", "a farm", "a castle", "a volcano", "a garden", "a museum")
PLACES += ("an island", "a stadium", "a river", "a cave", "a school", "a bridge", "a lighthouse")
TIMES = ("at dawn", "at night", "in winter", "in summer", "in a storm", "in autumn")


def questions() -> Dataset:
    texts = [
        f'Describe {place} {time} in about {WANTED_WORDS} words, without the word "the".'
        for place in PLACES
        for time in TIMES
    ]
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in texts]})


def follows_instructions(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Give up to half a point for the right length, and up to half for avoiding "the"."""
    rewards = []
    for (message,) in completions:
        words = re.findall(r"[a-z']+", message["content"].lower())
        closeness = max(0.0, 1 - abs(len(words) - WANTED_WORDS) / WANTED_WORDS)
        avoidance = 1 / (1 + words.count("the"))
        rewards.append((closeness + avoidance) / 2)
    return rewards


def make_trainer(output_dir: Path, rollouts: TrlRollouts | None, **settings: Any) -> GRPOTrainer:
    """Return a trainer that takes two groups of eight samples in each step, on a CPU."""
    defaults: dict[str, Any] = {
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": 64,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
    }
    return GRPOTrainer(
        model=POLICY,
        reward_funcs=follows_instructions,
        train_dataset=questions(),
        args=GRPOConfig(str(output_dir), **defaults | settings),
        rollout_func=rollouts,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path, help="The folder for the rollouts and the logs.")
    parser.add_argument("--steps", type=int, default=40, help="The number of training steps.")
    parser.add_argument("--adapt", action="store_true", help="Let the head learn as well.")
    options = parser.parse_args()

    # A fixed chain makes every round draft, so tau measures the head and not the machine.
    rollouts = TrlRollouts(
        tree="chain",
        levels=2,
        adapt=options.output_dir / "head" if options.adapt else None,
        answer_file=options.output_dir / "rollouts.jsonl",
    )
    trainer = make_trainer(options.output_dir, rollouts, max_steps=options.steps)
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    main()

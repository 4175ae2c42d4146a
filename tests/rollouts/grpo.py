"""Run real TRL on a tiny policy. As a script, each rank of `torchrun` saves what it saw."""

import json
import sys
from typing import NamedTuple

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from eagle.rollouts import TrlRollouts
from tests import support

QUESTIONS = [f"What is {number} + {number}?" for number in range(6)]


class Outcome(NamedTuple):
    completions: list
    weights: dict
    logs: list


def trainer_for(folder, rollouts, *, is_chat=True, peft_config=None, **changes):
    tokenizer = support.byte_tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(257)
    prompts = [[{"role": "user", "content": text}] if is_chat else text for text in QUESTIONS]
    dataset = Dataset.from_dict({"prompt": prompts})
    settings = {
        "output_dir": "out",
        "max_steps": 10,
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 12,
        "temperature": 0.7,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "activation_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
    }
    completions = []

    def low_tokens(completion_ids, **_):
        completions.append(completion_ids)
        return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]

    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder),
        processing_class=tokenizer,
        reward_funcs=low_tokens,
        args=GRPOConfig(**settings | changes),
        train_dataset=dataset,
        eval_dataset=dataset.select(range(2)),
        peft_config=peft_config,
        rollout_func=rollouts,
    )
    trainer.completions = completions
    return trainer


def train(folder, rollouts, *, resume=None, **changes):
    trainer = trainer_for(folder, rollouts, **changes)
    trainer.train(resume_from_checkpoint=resume)
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    return Outcome(trainer.completions, trainer.model.state_dict(), logs)


if __name__ == "__main__":
    from eagle.rollouts.trainer_settings import whole_policy

    folder, name, options, changes = sys.argv[1:]
    trainer = trainer_for(folder, TrlRollouts(**json.loads(options)), **json.loads(changes))
    trainer.train()
    with whole_policy(trainer) as policy:
        weights = {key: tensor.clone() for key, tensor in policy.state_dict().items()}
    outcome = (trainer.completions, weights, trainer.state.log_history[:-1])
    torch.save(outcome, f"{name}-{trainer.accelerator.process_index}.pt")

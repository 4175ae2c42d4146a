"""Tiny policies, a way to train them a little, and what a loaded target makes of them."""

import gc
import sys
from copy import deepcopy

import psutil
import torch
from transformers import AutoModelForCausalLM

import eagle
from tests import support

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [40, 41], list(range(100, 170))]


def load(source, **options):
    """Load a model object or a folder."""
    if isinstance(source, torch.nn.Module):
        options["tokenizer"] = support.byte_tokenizer()
    return eagle.load(base_model_path=source, **{"device": "cpu", "drafter": "none"} | options)


def samples(model, **options):
    """Each answer's ids and log-probabilities. Any changed logit would show in the latter."""
    settings = {"max_new_tokens": 10, "temperature": 1.0, "seed": 3, "n": 2, "logprobs": True}
    answers = model.generate(PROMPTS, **settings | options)
    return [(answer.token_ids, answer.logprobs) for answer in answers]


@torch.no_grad()
def trained(policy, seed=0, only=""):
    """Return a copy in which every parameter with `only` in its name has moved."""
    policy = deepcopy(policy)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in policy.named_parameters():
        if only in name:
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return policy


def rounded(policy):
    """Return a float32 copy whose weights are exact in bfloat16, as a published model's are."""
    policy = deepcopy(policy)
    for parameter in policy.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return policy


def saved(policy, folder="saved"):
    policy.save_pretrained(folder)
    support.byte_tokenizer().save_pretrained(folder)
    return folder


def print_memory(folder, head):
    """Print the number of objects and the resident bytes, after 20 updates and after 200."""
    start = AutoModelForCausalLM.from_pretrained(folder)
    policies = [rounded(start), trained(start)]
    model = load(start, ea_model_path=head, drafter="head", tree="chain", levels=3)
    for count in range(1, 201):
        model.update_weights(policies[count % 2])
        model.generate(PROMPTS[:1], n=2, max_new_tokens=2)
        if count in (20, 200):
            gc.collect()
            print(len(gc.get_objects()), psutil.Process().memory_info().rss)


def check_on_a_rank_of_fsdp(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    start = AutoModelForCausalLM.from_pretrained(folder)
    policy = trained(start)
    expected = samples(load(policy))

    model = load(fully_shard(start, mesh=mesh))
    assert samples(model) != expected
    model.update_weights(fully_shard(policy, mesh=mesh))
    assert samples(model) == expected


if __name__ == "__main__":
    check_on_a_rank_of_fsdp(sys.argv[1])

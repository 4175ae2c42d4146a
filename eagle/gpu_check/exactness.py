"""Compare each way of decoding with transformers' forward pass over the whole text.

The reference runs in float32 on the CPU. At every position, the decoded token must be the token
that the reference would choose, with the same sampling noise. A token also passes if it *ties* with
the reference's choice, which means that their scores differ by no more than rounding can explain.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.builder.method import Method
from eagle.core.noise import Noise
from eagle.core.records import Generation, Request
from eagle.core.sampling import Sampler
from eagle.core.tree_ops import PLAIN_TREE_OPS
from eagle.engine.engine import Engine
from eagle.errors import require
from eagle.gpu_check.tiny_models import random_prompts
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, TargetOptions

# CUDA graphs are captured for a few sizes of context and of batch. These lengths make decoding
# switch graphs: the first text outgrows one size of context, and the batch shrinks through several
# sizes as its answers end.
_PROMPT_LENGTHS = [215, 3, 40, 9, 17]
_NEW_TOKENS = [60, 41, 7, 30, 18]
_GREEDY_NEW_TOKENS = 25  # A greedy answer has this length in a case that has `mixed` set.

# As in `eagle equal`, two scores tie if they differ by at most `_TIE_EPSILONS` * epsilon * the
# largest absolute logit. Epsilon is the machine epsilon of the dtype used for decoding, but is
# never below `_MIN_EPSILON`.
_TIE_EPSILONS = 3
_MIN_EPSILON = 1e-5
# Tau is the mean number of tokens that a round emits. Below this, too few drafted tokens would be
# accepted to test the tree.
_MIN_TAU = 1.2


@dataclass(frozen=True)
class Case:
    """One way of decoding."""

    target: dict[str, Any] = field(default_factory=dict)
    """The fields of `TargetOptions` that differ from their defaults."""
    draft: DraftOptions = field(default_factory=lambda: DraftOptions(tree="dynamic"))
    """The drafter and its tree."""
    rows: int = len(_PROMPT_LENGTHS)
    """The number of requests in the batch."""
    temperature: float = 0.0
    mixed: bool = False
    """Whether every second row is greedy, whatever `temperature` is."""
    required_path: str | None = None
    """The name of an optimization that must be in use, as `decoder.kernel_names()` lists it."""


CASES = {
    "eager": Case({"graphs": False}, rows=1),
    "eager, batched": Case({"graphs": False}),
    "graphs": Case(rows=1),
    "graphs, batched": Case(),
    "graphs, plain": Case(draft=DraftOptions(drafter="none")),
    "graphs, static tree": Case(draft=DraftOptions(tree="static")),
    "graphs, automatic tree": Case(draft=DraftOptions(), rows=1),
    "graphs, merged drafters": Case(draft=DraftOptions("eagle+lookup", tree="dynamic", nodes=20)),
    "graphs, sampled": Case(temperature=0.8),
    "graphs, mixed sampling": Case(temperature=0.8, mixed=True),
    "graphs, torch attention": Case({"attention": "torch"}),
    "graphs, bfloat16": Case({"dtype": "bfloat16"}),
    "graphs, float16": Case({"dtype": "float16"}),
    "graphs, torch.compile": Case(
        {"dtype": "bfloat16", "compile": True}, rows=1, required_path="compiled"
    ),
    "graphs, flash-attn": Case({"dtype": "bfloat16", "attention": "flash"}, required_path="flash"),
}


class FamilyCase(NamedTuple):
    """A case for which a separate target and head are built."""

    family: str
    """The family of the tiny target, as `tiny_models.write_target` names it."""
    head_kind: str
    """The kind of head that is trained for that target."""
    case: Case


_SMALL_TREE = DraftOptions(levels=3, nodes=12, width=4)
FAMILY_CASES = {
    "a hybrid": FamilyCase("hybrid", "eagle3", Case(draft=_SMALL_TREE)),
    "a hybrid's MTP head": FamilyCase(
        "hybrid", "mtp", Case(draft=_SMALL_TREE, temperature=0.8, mixed=True)
    ),
    "experts": FamilyCase("experts", "eagle3", Case({"dtype": "bfloat16"}, _SMALL_TREE)),
    "a block head": FamilyCase("llama", "dspark", Case(draft=_SMALL_TREE)),
}


def check_case(case: Case, target: TargetOptions, head: Path) -> dict[str, Any]:
    """Decode a batch as `case` says, with the head in the folder `head`, and return its figures.

    The check fails if a token is wrong, if an optimization was turned off, or if the mean number of
    tokens per round (tau) is below `_MIN_TAU`.
    """
    models = Models(replace(target, **case.target))
    draft = replace(case.draft, ea_model_path=str(head))
    method = Method(models, draft, SamplingOptions(temperature=case.temperature, top_p=0.9))
    engine = method.new_engine()
    answers = engine.generate(_requests_of(case, method))

    _require_fast_paths(case, models, engine)
    figures = compare_with_transformers(models, answers)

    accept_lengths = [round_.accept_length for answer in answers for round_ in answer.rounds]
    tau = sum(accept_lengths) / len(accept_lengths)
    # A case without a `tree` option may have any tau. It gets the automatic tree, which may rightly
    # stop drafting for such a small target.
    if case.draft.tree is not None:
        require(tau >= _MIN_TAU, f"tau is only {tau:.2f}")
    return figures | {"tau": round(tau, 2)}


def _requests_of(case: Case, method: Method) -> list[Request]:
    requests = []
    prompts = random_prompts(_PROMPT_LENGTHS, seed=1)
    for row, prompt in enumerate(prompts[: case.rows]):
        if case.mixed and row % 2 == 1:
            request = method.request(prompt, max_new_tokens=_GREEDY_NEW_TOKENS, temperature=0)
        else:
            request = method.request(prompt, max_new_tokens=_NEW_TOKENS[row], seed=row)
        requests.append(request)
    return requests


def _require_fast_paths(case: Case, models: Models, engine: Engine) -> None:
    """Fail if an optimization, or *fast path*, has fallen back ("stepped down") to plain torch.

    The case would otherwise pass without testing that optimization.
    """
    paths_in_use = set(models.decoder.kernel_names())
    if case.required_path is not None:
        require(case.required_path in paths_in_use, f"{case.required_path} stepped down")

    # Triton's tree kernels belong to the drafters, so the decoder does not list them. Only the
    # drafters that can run in a CUDA graph are expected to use them. Lookup, for one, does not.
    drafters = engine.speculation.drafters.values() if engine.speculation else ()
    has_plain_trees = any(
        drafter.capturable and drafter.tree_ops is PLAIN_TREE_OPS for drafter in drafters
    )
    if not has_plain_trees:
        paths_in_use.add("triton trees")

    # The back end names the Triton kernels that should work on any GPU.
    promised = models.backend.promised_paths(has_elementwise_ops=models.target.uses_own_layers)
    require(promised <= paths_in_use, "Triton stepped down")

    if engine.graphs:
        require(not engine.graphs.fault, f"graphs stepped down: {engine.graphs.fault}")


def compare_with_transformers(models: Models, answers: list[Generation]) -> dict[str, Any]:
    """Fail unless every token of `answers` is the reference's choice, or ties with it."""
    reference = models.target.load_hf_model(torch.device("cpu"), torch.float32)
    epsilon = max(_MIN_EPSILON, torch.finfo(models.placement.dtype).eps)
    gaps = torch.cat([_gaps_to_best_token(reference, answer) for answer in answers]) / epsilon

    num_wrong = int((gaps > _TIE_EPSILONS).sum())
    require(gaps.max() <= _TIE_EPSILONS, f"{num_wrong} of {len(gaps)} tokens are wrong")
    return {"tokens": len(gaps), "ties": int((gaps > 0).sum())}


@torch.no_grad()
def _gaps_to_best_token(reference: Any, answer: Generation) -> Tensor:
    """Return how far each decoded token's score lies below the score of the reference's choice.

    Each gap is divided by the largest absolute logit at its position.
    """
    request = answer.request
    num_tokens = len(answer.tokens)
    text = torch.tensor([request.prompt + answer.tokens[:-1]])
    logits = reference(text).logits[0, -num_tokens:]  # [tokens, vocab]

    # A sampled token is the best one after the request's seeded noise has been added.
    sampler = Sampler.of(request.sampling)
    scores = sampler.scores(logits)
    if not sampler.is_greedy:
        assert request.sampling.seed is not None  # The engine gives every request a seed.
        seeds = [request.sampling.seed] * num_tokens
        positions = range(len(request.prompt), answer.length)
        noise = Noise(seeds, positions, logits.shape[1], logits.device)
        # Each position is a row of `noise`, and is treated as the root of a tree. The noise for the
        # token that follows a root is at depth 0.
        scores = scores + noise.after(depth=0)

    decoded_scores = scores.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    return (scores.amax(1) - decoded_scores) / logits.abs().amax(1)

"""Compare each way of decoding with transformers' forward pass over the whole text."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from eagle.builder.method import Method
from eagle.core.noise import Noise
from eagle.core.records import Generation
from eagle.core.sampling import Sampler
from eagle.core.tree_ops import PLAIN_TREE_OPS
from eagle.errors import require
from eagle.gpu_check.tiny_models import prompts
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, TargetOptions

_LENGTHS = [215, 3, 40, 9, 17]  # The first prompt grows past a bucket of context.
_NEW_TOKENS = [60, 41, 7, 30, 18]  # The batch shrinks through several buckets of rows.
_TIE = 3  # In epsilons of the largest logit, as in `eagle equal`.
_FINEST = 1e-5
_LEAST_TAU = 1.2  # With a lower tau, few tree nodes would be checked.


@dataclass(frozen=True)
class Case:
    target: dict[str, Any] = field(default_factory=dict)  # These are fields of `TargetOptions`.
    draft: DraftOptions = field(default_factory=lambda: DraftOptions(tree="dynamic"))
    rows: int = len(_LENGTHS)
    temperature: float = 0.0
    mixed: bool = False  # Every second row is greedy.
    needs: str | None = None  # A fast path that must be in use.


CASES = {
    "eager": Case({"graphs": False}, rows=1),
    "eager, batched": Case({"graphs": False}),
    "graphs": Case(rows=1),
    "graphs, batched": Case(),
    "graphs, plain": Case(draft=DraftOptions("none")),
    "graphs, static tree": Case(draft=DraftOptions(tree="static")),
    "graphs, automatic tree": Case(draft=DraftOptions(), rows=1),
    "graphs, merged drafters": Case(draft=DraftOptions("eagle+lookup", tree="dynamic", nodes=20)),
    "graphs, sampled": Case(temperature=0.8),
    "graphs, mixed sampling": Case(temperature=0.8, mixed=True),
    "graphs, torch attention": Case({"attention": "torch"}),
    "graphs, bfloat16": Case({"dtype": "bfloat16"}),
    "graphs, float16": Case({"dtype": "float16"}),
    "graphs, torch.compile": Case({"dtype": "bfloat16", "compile": True}, rows=1, needs="compiled"),
    "graphs, flash-attn": Case({"dtype": "bfloat16", "attention": "flash"}, needs="flash"),
}
_SMALL_TREE = DraftOptions(levels=3, nodes=12, width=4)
# Each of these has a target of tiny_models.py, and the kind of head that is trained for it.
FAMILY_CASES = {
    "a hybrid": ("hybrid", "eagle3", Case(draft=_SMALL_TREE)),
    "a hybrid's MTP head": ("hybrid", "mtp", Case(draft=_SMALL_TREE, temperature=0.8, mixed=True)),
    "experts": ("experts", "eagle3", Case({"dtype": "bfloat16"}, _SMALL_TREE)),
    "a block head": ("llama", "dspark", Case(draft=_SMALL_TREE)),
}


def check_case(case: Case, target: TargetOptions, head: Path) -> dict[str, Any]:
    models = Models(replace(target, **case.target))
    draft = replace(case.draft, ea_model_path=str(head))
    sampling = SamplingOptions(temperature=case.temperature, top_p=0.9)
    method = Method(models, draft, sampling)
    engine = method.new_engine()
    requests = [
        method.request(prompt, max_new_tokens=_NEW_TOKENS[row], seed=row)
        for row, prompt in enumerate(prompts(_LENGTHS, seed=1)[: case.rows])
    ]
    if case.mixed:
        requests[1::2] = [
            method.request(each.prompt, max_new_tokens=25, temperature=0) for each in requests[1::2]
        ]
    answers = engine.generate(requests)

    paths = {*models.target.fast_paths(lambda: models.decoder)}
    require(case.needs in (None, *paths), f"{case.needs} stepped down")
    if models.placement.triton_attention:
        wanted = {"triton attention"}
        if models.target.backend == "fast" and not models.placement.compile:
            wanted.add("triton")
        drafters = engine.speculation.drafters.values() if engine.speculation else ()
        has_trees = all(d.tree_ops is not PLAIN_TREE_OPS for d in drafters if d.capturable)
        require(wanted <= paths and has_trees, "Triton stepped down")
    fault = engine.graphs and engine.graphs.fault
    require(not fault, f"graphs stepped down: {fault}")
    figures = compare_with_transformers(models, answers)
    rounds = [each.accept_length for answer in answers for each in answer.rounds]
    tau = sum(rounds) / len(rounds)
    # An automatic tree may correctly stop drafting for such a small target.
    require(case.draft.tree is None or tau >= _LEAST_TAU, f"tau is only {tau:.2f}")
    return figures | {"tau": round(tau, 2)}


def compare_with_transformers(models: Models, answers: list[Generation]) -> dict[str, Any]:
    stock = models.target.load_hf_model(torch.device("cpu"), torch.float32)
    unit = max(_FINEST, torch.finfo(models.placement.dtype).eps)
    gaps = torch.cat([_gaps(stock, answer) for answer in answers]) / unit
    require(gaps.max() <= _TIE, f"{int((gaps > _TIE).sum())} of {len(gaps)} tokens are wrong")
    return {"tokens": len(gaps), "ties": int((gaps > 0).sum())}


@torch.no_grad()
def _gaps(stock: Any, answer: Generation) -> torch.Tensor:
    """Return each token's gap to the reference's best token, relative to the largest logit."""
    request, count = answer.request, len(answer.tokens)
    logits = stock(torch.tensor([request.prompt + answer.tokens[:-1]])).logits[0, -count:]
    sampler = Sampler.of(request.sampling)
    scores = sampler.scores(logits)
    if not sampler.is_greedy:
        assert request.sampling.seed is not None  # The engine gives every request one.
        positions = range(len(request.prompt), answer.length)
        noise = Noise([request.sampling.seed] * count, positions, logits.shape[1], logits.device)
        scores = scores + noise.after(0)
    chosen = scores.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    return (scores.amax(1) - chosen) / logits.abs().amax(1)

"""The contract tests, which any drafter, tree, rule, schedule, head or loss must pass.

`check_plugin` runs them on a tiny random target that it makes on the spot, so it needs no download.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from eagle.acceptance.enumeration import CHAIN, FORK, NotEnumerable, exact_law
from eagle.api import Answer, Model, load
from eagle.builder.method import build_rule
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.errors import EagleError, UnsoundPair, require
from eagle.gpu_check.tiny_models import shape_with, write_features, write_target
from eagle.heads.base import checked_taps
from eagle.heads.kind import HeadKind
from eagle.models.loaded import Models
from eagle.nn.architecture import Architecture
from eagle.options import SamplingOptions, SamplingParams, TargetOptions
from eagle.registry import accepted_options
from eagle.train.options import HeadOptions
from eagle.utils.option_files import make_options

__all__ = ["ContractError", "check_plugin"]

_DEPTHS = (7, 12, 24, 48, 96)
_VOCAB = 8  # With so few tokens, any drafter is often right.
_PROMPTS = [[1, 2], [3, 0, 0, 2, 1, 7, 3], [5]]
_SAMPLINGS = [
    SamplingParams(max_new_tokens=24),
    SamplingParams(max_new_tokens=9, temperature=3.0, seed=1),
    SamplingParams(max_new_tokens=17, temperature=2.0, top_p=0.9, seed=2),
]
_SAMPLES, _HEAT = 3000, 3.0
_ROUNDING = 2e-4  # The enumeration itself errs by less than this total variation.
_Z = 4.3  # A correct rule fails the distribution test about once in 100,000 runs.
_TRAINING = {"max_steps": 30, "batch_size": 8, "gradient_accumulation_steps": 1, "lr": 0.02}
_HEAD_DRAFTS = {"levels": 3, "nodes": 6, "width": 2}


class ContractError(AssertionError):
    """A part broke a contract. The message names the contract, and shows where it broke."""


def check_plugin(*, head: Any = None, loss: Any = None, **method: Any) -> list[str]:
    """Test the given parts together, and return a line about each contract that they passed.

    `method` takes the options of `Model.generate`, such as `tree=MyTree` or `accept="my:Rule"`.
    A head or a loss is first trained for a few steps. Parts that are not given are built-in ones.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_target(folder / "target", _VOCAB, layers=_layers_for(head))
        model, passed = load(base_model_path=folder / "target", device="cpu"), []
        if head or loss:
            method |= _train(model, folder, head, loss)
            passed.append("save and load: the saved head drafts what the trained head computes")
        elif "drafter" not in method:
            write_target(folder / "draft", _VOCAB, seed=1)
            method |= {"drafter": "model", "drafter_path": folder / "draft"}
        if not {"tree", "tree_choices", "levels", "nodes", "width"} & method.keys():
            method |= _default_tree(model, method)
        return [*passed, _check_lossless(model, method), _check_batches(model, method)]


def _layers_for(head: Any) -> int:
    """A head may name its taps by their numbers in a real target, so the tiny one grows to fit."""
    for layers in _DEPTHS[:-1]:
        with suppress(EagleError):
            _taps_of(head or "eagle1", shape_with(layers, _VOCAB))
            return layers
    return _DEPTHS[-1]


def _taps_of(head: Any, target: Architecture) -> tuple[int, ...]:
    kind = HeadKind.named(make_options(HeadOptions, {"head": head}, "check_plugin()").head)
    fields = kind.new_fields(target, **accepted_options(kind.cls.new_fields, {"unroll": 3}))
    return checked_taps(kind.parse_config(fields, "the head").taps_in(target), target.layers)


def _train(model: Model, folder: Path, head: Any, loss: Any) -> dict[str, Any]:
    """Before its first step, training compares the head's unroll with its saved files' drafts."""
    models = Models(TargetOptions(str(folder / "target"), device="cpu"))
    parts = {"head": head or "eagle1", "loss": loss or "cross_entropy"}
    write_features(models, folder / "features", _taps_of(parts["head"], models.target.shape))
    try:
        trained = model.train(
            data=folder / "features", output_dir=folder / "head", **parts, **_TRAINING
        )
    except EagleError as error:
        if "agreement" in str(error):
            raise ContractError(f"save and load: {error}") from None
        raise
    return {"ea_model_path": trained, "head": parts["head"]}


def _default_tree(model: Model, method: dict[str, Any]) -> dict[str, Any]:
    try:
        model.engine(**method | _HEAD_DRAFTS | {"temperature": _HEAT})
    except UnsoundPair:
        return {"tree_choices": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]}
    return _HEAD_DRAFTS


def _check_lossless(model: Model, method: dict[str, Any]) -> str:
    accept = {"accept": method.get("accept", "exact")}
    rule, accepted = build_rule(make_options(SamplingOptions, accept, "check_plugin()")), 0
    for sampling in _SAMPLINGS:
        ours = model.generate(_PROMPTS, **method | vars(sampling))
        accepted += sum(each.accepted for answer in ours for each in answer.rounds)
        sampler = Sampler.of(sampling)
        if rule.is_exact(sampler) or (rule.lossless and sampler.is_greedy):
            plain = model.generate(_PROMPTS, drafter="none", **vars(sampling))
            _compare("lossless", "plain decoding", ours, plain, lambda answer: answer.token_ids)
    if not accepted:
        raise ContractError("drafting: no draft was ever accepted, so nothing else was tested")
    if not rule.lossless:
        return "lossless: not tested in full, because the rule says that it is lossy"
    passed = f"lossless: the output is the target's own, with {accepted} drafts accepted"
    if rule.is_exact(Sampler(_HEAT)):
        return passed
    exactly = _check_law(rule)
    _check_distribution(model, method)
    return f"{passed}; {exactly}"


def _check_law(rule: AcceptRule) -> str:
    try:
        for (name, parents), seed in product({"chain": CHAIN, "tree": FORK}.items(), range(2)):
            if (distance := exact_law(rule, parents, seed).distance) > _ROUNDING:
                raise ContractError(
                    "lossless: the sampled output does not follow the target's distribution "
                    f"(on a tiny {name}, their total variation is {distance:.2g})"
                )
    except NotEnumerable:
        return "its randomness could not be enumerated, so a bias under 5% may go unnoticed"
    return "a round's distribution is exact, by enumeration"


def _check_distribution(model: Model, method: dict[str, Any]) -> None:
    """Compare the second and third tokens with plain sampling's, by a chi-squared test."""
    counts = []
    for first_seed, options in enumerate((method, {"drafter": "none"})):
        engine = model.engine(**options | {"temperature": _HEAT})
        for seed in range(first_seed, 2 * _SAMPLES, 2):
            engine.add_request([1, 2], SamplingParams(4, temperature=_HEAT, seed=seed))
        counts.append(seen := Counter[tuple[int, ...]]())
        while engine.has_unfinished_requests:
            seen.update(tuple(each.tokens[1:3]) for each in engine.step() if each.stop_reason)
    pairs = [[each[pair] for each in counts] for pair in product(range(_VOCAB), repeat=2)]
    ours, theirs = torch.tensor([pair for pair in pairs if sum(pair) >= 10]).T
    statistic, freedom = float(((ours - theirs) ** 2 / (ours + theirs)).sum()), len(ours) - 1
    # This is Wilson and Hilferty's approximation of the chi-squared quantile.
    limit = freedom * (1 - 2 / (9 * freedom) + _Z * (2 / (9 * freedom)) ** 0.5) ** 3
    if statistic > limit:
        raise ContractError(
            "lossless: the sampled output does not follow the target's distribution "
            f"(chi-squared is {statistic:.0f}, and the limit is {limit:.0f})"
        )


def _check_batches(model: Model, method: dict[str, Any]) -> str:
    """Requests with different sampling join a batch one by one, and end at different times."""
    cases = list(zip(_PROMPTS, _SAMPLINGS, strict=True))
    alone = [model.generate([prompt], **method | vars(sampling))[0] for prompt, sampling in cases]
    engine = replace(model.engine(**method), retries=())  # A batch that fails must not be hidden.
    batched: dict[int, Any] = {}
    while cases or engine.has_unfinished_requests:
        if cases:
            engine.add_request(*cases.pop(0))
        for _ in range(2):
            batched |= {each.request_id: each for each in engine.step()}
    together = [Answer.of(batched[number], None, 0, False) for number in sorted(batched)]
    require(len(together) == len(alone), "the engine lost a request")
    _compare("batch equals single", "a single run", together, alone, lambda each: each.token_ids)
    _compare("batch equals single", "a single run", together, alone, _rounds)
    return "batch equals single: each request has the tokens and the rounds that it has alone"


def _rounds(answer: Answer) -> list[dict[str, int]]:
    return [{"accepted": each.accepted, "nodes": each.nodes} for each in answer.rounds]


def _compare(
    contract: str,
    reference: str,
    ours: Sequence[Answer],
    theirs: Sequence[Answer],
    view: Callable[[Answer], object],
) -> None:
    for own, other in zip(ours, theirs, strict=True):
        if view(own) != view(other):
            raise ContractError(
                f"{contract}: the prompt {own.prompt_ids} gave {view(own)}, but {reference} gives "
                f"{view(other)}"
            )

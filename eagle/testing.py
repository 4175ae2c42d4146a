"""The contract tests, which any drafter, tree, rule, schedule, head or loss must pass.

`check_plugin` makes a tiny random target on the spot, so it needs no download. It then decodes with
the given parts (the plug-ins under test), and checks three contracts.

- **Lossless.** Speculation does not change the target's output. Where the rule promises plain
  decoding's tokens, the tokens are compared. Where it promises only the target's distribution, that
  distribution is computed exactly for one round, and tested statistically on whole answers.
- **Batch equals single.** A request gets the same tokens and rounds in a batch as it does alone.
- **Save and load.** A head that is saved and loaded again drafts the same as it did in training.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import torch

from eagle.acceptance.enumeration import CHAIN, FORK, enumerate_round
from eagle.acceptance.integration import NotEnumerable
from eagle.api import Answer, Model, load
from eagle.builder.method import build_rule
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.errors import EagleError, UnsoundPair, require
from eagle.gpu_check.tiny_models import shape_with, write_features, write_target
from eagle.heads.config import checked_taps
from eagle.heads.kind import HeadKind
from eagle.models.loaded import Models
from eagle.nn.architecture import Architecture
from eagle.options import SamplingOptions, SamplingParams, TargetOptions
from eagle.registry import options_accepted_by
from eagle.train.options import HeadOptions
from eagle.utils.option_files import make_options

__all__ = ["ContractError", "check_plugin"]

Options = dict[str, Any]  # These are keyword arguments of `Model.generate`.

_VOCAB_SIZE = 8  # With so few tokens, any drafter is often right.
# The tiny target gets the first of these depths that includes every layer that the head reads.
_LAYER_COUNTS = (7, 12, 24, 48, 96)
_PROMPTS = [[1, 2], [3, 0, 0, 2, 1, 7, 3], [5]]
_SAMPLINGS = [
    SamplingParams(max_new_tokens=24),
    SamplingParams(max_new_tokens=9, temperature=3.0, seed=1),
    SamplingParams(max_new_tokens=17, temperature=2.0, top_p=0.9, seed=2),
]

_DEFAULT_HEAD = "eagle1"
_TRAINING = {"max_steps": 30, "batch_size": 8, "gradient_accumulation_steps": 1, "lr": 0.02}

_TREE_OPTIONS = {"tree", "tree_choices", "levels", "nodes", "width"}
_DYNAMIC_TREE: Options = {"levels": 3, "nodes": 6, "width": 2}
_STATIC_TREE: Options = {"tree_choices": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]}

# In `_check_by_enumeration`, rounding errors alone stay under this total variation distance.
_MAX_TOTAL_VARIATION = 2e-4

# The chi-squared test compares two sets of this many answers, sampled at this temperature.
_NUM_SAMPLES = 3000
_TEMPERATURE = 3.0
# The test ignores outcomes that occur fewer times than this, as its approximation is poor there.
_MIN_CELL_COUNT = 10
_Z_SCORE = 4.3  # At this limit, a correct rule fails the test about once in 100,000 runs.

_WRONG_DISTRIBUTION = "lossless: the sampled output does not follow the target's distribution"


class ContractError(AssertionError):
    """A part broke a contract. The message names the contract, and shows where it broke."""


def check_plugin(*, head: Any = None, loss: Any = None, **method: Any) -> list[str]:
    """Run the contract tests on your own parts, and return a line about each contract passed.

    ```python
    check_plugin(tree=MyTree)
    check_plugin(drafter=MyDrafter, accept="my_rules:MyRule")
    check_plugin(head=MyHead, loss=my_loss)
    ```

    The keywords are the options of `Model.generate`, and the parts that they give are tested
    together. Built-in parts fill the other roles. If `head` or `loss` is given, a head is first
    trained for a few steps, and then does the drafting. Everything runs on the CPU, on a tiny
    random target in a temporary folder.

    A broken contract raises `ContractError`. A part with a wrong signature, type or shape raises
    `EagleError`.
    """
    passed = []
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        write_target(folder / "target", _VOCAB_SIZE, layers=_layer_count_for(head))
        model = load(base_model_path=folder / "target", device="cpu")

        if head or loss:
            method |= _train_head(model, folder, head, loss)
            passed.append("save and load: the saved head drafts what the trained head computes")
        elif "drafter" not in method:
            write_target(folder / "draft", _VOCAB_SIZE, seed=1)
            method |= {"drafter": "model", "drafter_path": folder / "draft"}

        if _TREE_OPTIONS.isdisjoint(method):
            method |= _default_tree(model, method)

        passed.append(_check_lossless(model, method))
        passed.append(_check_batch_equals_single(model, method))
    return passed


def _layer_count_for(head: Any) -> int:
    """Return how many layers the tiny target needs.

    A head may choose the target's layers that it reads by fixed numbers, which are meant for a real
    target. The tiny target must then be deep enough to have those layers.
    """
    for layer_count in _LAYER_COUNTS:
        try:
            _taps_of(head or _DEFAULT_HEAD, shape_with(layer_count, _VOCAB_SIZE))
        except EagleError:
            continue
        return layer_count
    return _LAYER_COUNTS[-1]  # Training will report why the head fits no target.


def _taps_of(head: Any, target: Architecture) -> tuple[int, ...]:
    """Return the layers of `target` that a new `head` reads.

    Raise an `EagleError` if the target has too few layers for the head.
    """
    head_options = make_options(HeadOptions, {"head": head}, "check_plugin()")
    kind = HeadKind.named(head_options.head)
    # A kind of head may require `unroll`, the number of levels to train. Any value will do.
    settings = options_accepted_by(kind.cls.new_fields, {"unroll": 3})
    config = kind.parse_config(kind.new_fields(target, **settings), "the head")
    return checked_taps(config.taps_in(target), target.layers)


def _train_head(model: Model, folder: Path, head: Any, loss: Any) -> Options:
    """Train a head for a few steps, and return the options that make it the drafter.

    This also tests the contract "save and load". Before its first step, training saves and reloads
    the head, and checks that it drafts the same as in the training pass.
    """
    head = head or _DEFAULT_HEAD
    loss = loss or "cross_entropy"
    models = Models(TargetOptions(str(folder / "target"), device="cpu"))
    write_features(models, folder / "features", _taps_of(head, models.target.shape))

    try:
        head_path = model.train(
            data=folder / "features", output_dir=folder / "head", head=head, loss=loss, **_TRAINING
        )
    except EagleError as error:
        # Training calls its save-and-reload check "agreement", and names it in the error.
        if "agreement" in str(error):
            raise ContractError(f"save and load: {error}") from None
        raise
    return {"ea_model_path": head_path, "head": head}


def _default_tree(model: Model, method: Options) -> Options:
    """Return the options of a small tree: dynamic if the acceptance rule allows, else static."""
    sampled_on_dynamic_tree = method | _DYNAMIC_TREE | {"temperature": _TEMPERATURE}
    try:
        model.engine(**sampled_on_dynamic_tree)
    except UnsoundPair:
        return _STATIC_TREE
    return _DYNAMIC_TREE


def _check_lossless(model: Model, method: Options) -> str:
    """Check that speculation leaves the target's output unchanged, as far as the rule promises."""
    rule_options = {"accept": method.get("accept", "exact")}
    rule = build_rule(make_options(SamplingOptions, rule_options, "check_plugin()"))

    num_accepted = 0
    for sampling in _SAMPLINGS:
        options = method | vars(sampling)
        answers = model.generate(_PROMPTS, **options)
        for answer in answers:
            num_accepted += sum(round_.accepted for round_ in answer.rounds)

        sampler = Sampler.of(sampling)
        promises_same_tokens = rule.is_exact(sampler) or (rule.lossless and sampler.is_greedy)
        if promises_same_tokens:
            plain_answers = model.generate(_PROMPTS, drafter="none", **vars(sampling))
            _require_equal(_token_ids, answers, plain_answers, "lossless", "plain decoding")

    if num_accepted == 0:
        raise ContractError("drafting: no draft was ever accepted, so nothing else was tested")
    if not rule.lossless:
        return "lossless: not tested in full, because the rule says that it is lossy"

    summary = f"lossless: the output is the target's own, with {num_accepted} drafts accepted"
    if rule.is_exact(Sampler(_TEMPERATURE)):
        return summary

    # With the same seed, this rule gives different tokens from plain sampling. So only the
    # distributions can be compared.
    enumeration_summary = _check_by_enumeration(rule)
    _check_by_sampling(model, method)
    return f"{summary}; {enumeration_summary}"


def _check_by_enumeration(rule: AcceptRule) -> str:
    """Check one round's exact output distribution. Return a phrase for the test's summary."""
    for shape_name, parents in (("chain", CHAIN), ("tree", FORK)):
        for seed in range(2):
            try:
                distance = enumerate_round(rule, parents, seed).distance
            except NotEnumerable:
                return "its randomness could not be enumerated, so a bias under 5% may go unnoticed"

            if distance > _MAX_TOTAL_VARIATION:
                raise ContractError(
                    f"{_WRONG_DISTRIBUTION} "
                    f"(on a tiny {shape_name}, their total variation is {distance:.2g})"
                )
    return "a round's distribution is exact, by enumeration"


def _check_by_sampling(model: Model, method: Options) -> None:
    """Compare sampled answers with plain sampling's, by a two-sample chi-squared test.

    The outcome that is counted is the pair of an answer's second and third tokens.
    """
    # The two samples must be independent, so one gets the even seeds and the other the odd ones.
    even_seeds = range(0, 2 * _NUM_SAMPLES, 2)
    odd_seeds = range(1, 2 * _NUM_SAMPLES, 2)
    drafted_counts = _count_token_pairs(model, method, even_seeds)
    plain_counts = _count_token_pairs(model, {"drafter": "none"}, odd_seeds)

    frequent_pairs = [
        pair
        for pair in product(range(_VOCAB_SIZE), repeat=2)
        if drafted_counts[pair] + plain_counts[pair] >= _MIN_CELL_COUNT
    ]
    drafted = torch.tensor([drafted_counts[pair] for pair in frequent_pairs])
    plain = torch.tensor([plain_counts[pair] for pair in frequent_pairs])
    chi_squared = float(((drafted - plain) ** 2 / (drafted + plain)).sum())

    limit = _chi_squared_limit(degrees_of_freedom=len(frequent_pairs) - 1)
    if chi_squared > limit:
        raise ContractError(
            f"{_WRONG_DISTRIBUTION} "
            f"(chi-squared is {chi_squared:.0f}, and the limit is {limit:.0f})"
        )


def _count_token_pairs(model: Model, method: Options, seeds: range) -> Counter[tuple[int, ...]]:
    """Sample an answer for each seed, and count the pairs of their second and third tokens.

    The first token is left out because it comes from the prefill, where nothing is drafted.
    """
    options = method | {"temperature": _TEMPERATURE}
    engine = model.engine(**options)
    for seed in seeds:
        sampling = SamplingParams(max_new_tokens=4, temperature=_TEMPERATURE, seed=seed)
        engine.add_request(_PROMPTS[0], sampling)

    counts: Counter[tuple[int, ...]] = Counter()
    while engine.has_unfinished_requests:
        for generation in engine.step():
            if generation.stop_reason:
                counts[tuple(generation.tokens[1:3])] += 1
    return counts


def _chi_squared_limit(degrees_of_freedom: int) -> float:
    """Return the chi-squared quantile at `_Z_SCORE`, by Wilson and Hilferty's approximation."""
    variance = 2 / (9 * degrees_of_freedom)
    return degrees_of_freedom * (1 - variance + _Z_SCORE * variance**0.5) ** 3


def _check_batch_equals_single(model: Model, method: Options) -> str:
    """Check that sharing a batch changes neither a request's tokens nor its rounds."""
    single_answers: list[Answer] = []
    for prompt, sampling in zip(_PROMPTS, _SAMPLINGS, strict=True):
        options = method | vars(sampling)
        single_answers += model.generate([prompt], **options)

    batched_answers = _generate_in_one_batch(model, method)
    require(len(batched_answers) == len(single_answers), "the engine lost a request")

    contract = "batch equals single"
    _require_equal(_token_ids, batched_answers, single_answers, contract, "a single run")
    _require_equal(_round_counts, batched_answers, single_answers, contract, "a single run")
    return f"{contract}: each request has the tokens and the rounds that it has alone"


def _generate_in_one_batch(model: Model, method: Options) -> list[Answer]:
    """Answer the prompts in one batch. They join two steps apart, each with its own sampling."""
    # Retries are turned off, because they would hide a part that fails only in a batch.
    engine = replace(model.engine(**method), retries=())
    waiting = list(zip(_PROMPTS, _SAMPLINGS, strict=True))

    generations: dict[int, Generation] = {}
    while waiting or engine.has_unfinished_requests:
        if waiting:
            prompt, sampling = waiting.pop(0)
            engine.add_request(prompt, sampling)
        for _ in range(2):
            for generation in engine.step():
                generations[generation.request_id] = generation

    return [
        Answer.of(generations[request_id], chat=None, levels=0, lossy=False)
        for request_id in sorted(generations)
    ]


def _token_ids(answer: Answer) -> list[int]:
    return answer.token_ids


def _round_counts(answer: Answer) -> list[dict[str, int]]:
    return [{"accepted": round_.accepted, "nodes": round_.nodes} for round_ in answer.rounds]


def _require_equal(
    property_of: Callable[[Answer], Sequence[object]],
    answers: Sequence[Answer],
    references: Sequence[Answer],
    contract: str,
    reference_name: str,
) -> None:
    """Raise `ContractError` at the first answer that differs from its reference in a property."""
    for answer, reference in zip(answers, references, strict=True):
        actual = property_of(answer)
        expected = property_of(reference)
        for index, (item, expected_item) in enumerate(zip_longest(actual, expected)):
            if item != expected_item:
                raise ContractError(
                    f"{contract}: the prompt {answer.prompt_ids} gave {item} at index {index}, "
                    f"but {reference_name} gives {expected_item}"
                )

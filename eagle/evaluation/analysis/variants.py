"""Sort runs into variants, and name each variant by what sets it apart.

A *variant* is one recipe for training a head, decoded in one way on one question set. Its runs
differ only in their seeds. An answer file records the options with which its head was trained, so
the runs of a variant are recognized whatever their files are called.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from eagle.evaluation.analysis.figures import PairedQuestion
from eagle.evaluation.analysis.run_log import RunLog
from eagle.registry import is_head_drafter

Options = dict[str, Any]
# A question is known by its id and a digest of its text, because two sets may use the same ids.
QuestionKey = tuple[str, bytes | None]

# These options of a run say which files its head came from. They differ between seeds.
_HEAD_FILES = ("ea_model_path", "head_fingerprint", "head_weights", "head_config", "head_training")
# These options follow from the drafter, so they belong in a variant's name, not in its decoding's.
_SETTINGS_OF_A_DRAFTER = (
    "head",
    "head_reading",
    "memory_file",
    "memory_tokens",
    "skip_layers",
    "taps",
)
_ABOUT_THE_DRAFTER = (
    *_HEAD_FILES,
    *_SETTINGS_OF_A_DRAFTER,
    "head_images",
    "drafter_path",
    "drafter_fingerprint",
    "drafter_weights",
    "drafter_config",
    "variant",
    "training_seed",
)
_DIGESTS_OF_THE_TARGET = ("target_fingerprint", "target_weights", "target_config")


class SeedRun(NamedTuple):
    """One answer file of a variant."""

    log: RunLog
    questions: dict[QuestionKey, PairedQuestion]
    """The run's answers, each beside the baseline's if there is a baseline."""
    notes: list[str]

    @property
    def options(self) -> Options:
        return self.log.reader.first.options

    @property
    def swept(self) -> Options:
        """The options that a sweep gave to this run. They are empty for any other run."""
        record = self.log.reader.first.run
        return (record.swept if record else None) or {}

    @property
    def training_seed(self) -> int | None:
        return training_of(self.options).get("seed")

    @property
    def head_weights(self) -> str | None:
        """A digest of the weights of the run's head."""
        return self.options.get("head_weights")


@dataclass
class Variant:
    """The runs that differ only in their seeds."""

    runs: list[SeedRun] = field(default_factory=list)
    name: str = ""
    """What sets the variant's drafter apart, such as `loss=lk`."""
    decoding: str = ""
    """What sets its way of decoding apart, such as `tree=chain`. It is empty if nothing does."""
    is_ambiguous: bool = False
    """Whether it holds one of several heads whose records do not tell them apart."""

    @property
    def runs_by_seed(self) -> dict[int | None, list[SeedRun]]:
        """The runs of each training seed. A head has several if it ran under several `--seed`s."""
        runs_by_seed: dict[int | None, list[SeedRun]] = {}
        for run in sorted(self.runs, key=lambda run: run.training_seed or 0):
            runs_by_seed.setdefault(run.training_seed, []).append(run)
        return runs_by_seed

    @property
    def levels(self) -> int:
        """The depth of the trees that the runs drafted, or 0 if they do not record it."""
        return (self.runs[0].options.get("tree") or {}).get("levels") or 0

    @property
    def has_head(self) -> bool:
        return bool(self.runs[0].options.get("head_fingerprint"))

    @property
    def lacks_seeds(self) -> bool:
        """Whether the variant has a trained head, but only one, so its seeds' noise is unknown."""
        return self.has_head and len(self.runs_by_seed) == 1

    @property
    def is_point_of_comparison(self) -> bool:
        """Whether its head stands for itself, as a published one does, and not for a recipe."""
        run = self.runs[0]
        if run.swept:
            return "variant" not in run.swept  # The sweep was given the head, and did not train it.
        return run.training_seed is None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.decoding})" if self.decoding else self.name


def training_of(options: Mapping[str, Any]) -> Options:
    """Return the options that trained a run's head. They are empty if the run does not say."""
    training = options.get("head_training")
    return training if isinstance(training, dict) else {}


def differ_only_in_training_seed(first: Options, second: Options) -> bool:
    """Say whether the options of two runs describe two seeds of one variant."""
    have_other_seeds = training_of(first).get("seed") != training_of(second).get("seed")
    return have_other_seeds and _identity(first) == _identity(second)


def group_into_variants(runs: Sequence[SeedRun]) -> list[Variant]:
    """Return the named variants of `runs`, in the order of their first runs."""
    variants: list[Variant] = []
    for run in runs:
        variant = next((variant for variant in variants if _belongs_to(run, variant)), None)
        if variant is None:
            variant = Variant()
            variants.append(variant)
        variant.runs.append(run)

    variants = [part for variant in variants for part in _split_if_ambiguous(variant)]
    _name_drafters(variants)
    _name_decodings(variants)
    for alike in _groups_with_one_label(variants):
        settings = [_drafter_settings(variant) for variant in alike]
        varying = _varying_options(settings)
        for variant, own_settings in zip(alike, settings, strict=True):
            if description := _describe(own_settings, varying):
                variant.name += f", {description}"
    for alike in _groups_with_one_label(variants):
        for variant in alike:
            variant.name += f" in {variant.runs[0].log.reader.path}"
    return variants


def _belongs_to(run: SeedRun, variant: Variant) -> bool:
    first_run = variant.runs[0]
    # Another program's file records no options, so nothing shows that two such files are alike.
    if not run.options or _identity(run.options) != _identity(first_run.options):
        return False
    # A sweep may vary options that a head does not record, such as --save-every.
    names_in_sweeps = {each.swept.get("variant") for each in (run, *variant.runs)} - {None}
    if len(names_in_sweeps) > 1:
        return False
    return not run.questions.keys().isdisjoint(first_run.questions)


def _split_if_ambiguous(variant: Variant) -> list[Variant]:
    """Give each head a variant of its own, if one seed seems to have given two different heads.

    The heads then differ in something that they do not record, such as the code of a plug-in loss.
    Nothing says which of them belong together.
    """
    weights_by_seed = [{run.head_weights for run in runs} for runs in variant.runs_by_seed.values()]
    if all(len(weights) == 1 for weights in weights_by_seed):
        return [variant]
    parts: dict[tuple[int | None, str | None], Variant] = {}
    for run in variant.runs:
        head = (run.training_seed, run.head_weights)
        parts.setdefault(head, Variant(is_ambiguous=True)).runs.append(run)
    return list(parts.values())


def _groups_with_one_label(variants: Sequence[Variant]) -> list[list[Variant]]:
    by_label: dict[str, list[Variant]] = {}
    for variant in variants:
        by_label.setdefault(variant.label, []).append(variant)
    return [group for group in by_label.values() if len(group) > 1]


def _drafter_settings(variant: Variant) -> Options:
    options = variant.runs[0].options
    return {name: options.get(name) for name in _SETTINGS_OF_A_DRAFTER}


def _identity(options: Options) -> tuple[Options, object]:
    """Return what the runs of one variant have in common: the decoding, and the head's recipe."""
    # The target is known by its digests, so its path may differ.
    decoding = _without(options, (*_HEAD_FILES, "seed", "base_model_path"))
    recipe = _recipe_of(options)
    return decoding, recipe if recipe else options.get("head_weights")


def _recipe_of(options: Options) -> Options:
    return _without(training_of(options), ("seed",))


def _name_drafters(variants: Sequence[Variant]) -> None:
    """Name each variant as its sweep did, or else by its recipe, its head or its drafter."""
    recipes = [
        _recipe_of(variant.runs[0].options) for variant in variants if len(variant.runs_by_seed) > 1
    ]
    varying = _varying_options(recipes)

    for variant in variants:
        run = variant.runs[0]
        if run.swept.get("variant"):
            variant.name = str(run.swept["variant"])
        elif len(variant.runs_by_seed) > 1:
            recipe = _recipe_of(run.options)
            variant.name = _describe(recipe, varying) or str(recipe.get("head"))
        elif run.options:
            path = run.options.get("ea_model_path") or run.options.get("drafter_path")
            variant.name = Path(str(path)).name if path else str(run.options.get("drafter"))
        else:
            variant.name = run.log.reader.path.stem


def _name_decodings(variants: Sequence[Variant]) -> None:
    are_all_swept = all(variant.runs[0].swept for variant in variants)
    decodings = [_decoding_options(variant, are_all_swept) for variant in variants]
    varying = _varying_options([decoding for decoding in decodings if decoding])

    # Without a head, the drafter is the variant's name. Beside a head, it is a way to decode.
    drafters = {decoding["drafter"] for decoding in decodings if "drafter" in decoding}
    if len(drafters) < 2 and "drafter" in varying:
        varying.remove("drafter")
    for variant, decoding in zip(variants, decodings, strict=True):
        if varying:
            variant.decoding = _describe(decoding, varying) or "default"


def _decoding_options(variant: Variant, as_swept: bool) -> Options:
    """Return the options that say how a variant decodes, whichever head it has.

    With `as_swept`, they are the options as the sweep's file wrote them.
    """
    run = variant.runs[0]
    if not run.options:
        return {}
    if as_swept:
        options = dict(run.swept)
    else:
        options = _without(run.options, ("tree", *_DIGESTS_OF_THE_TARGET))
        tree = dict(run.options.get("tree") or {})
        options |= {"tree": tree.pop("kind", None), **tree}
        options["base_model_path"] = Path(str(options.get("base_model_path"))).name
    options["questions"] = run.log.reader.first.bench_name

    drafters = str(options.pop("drafter", "")).split("+")
    if variant.has_head:
        options["drafter"] = "+".join("head" if _is_head(name) else name for name in drafters)
    return _without(options, (*_ABOUT_THE_DRAFTER, "seed"))


def _is_head(drafter: str) -> bool:
    return drafter == "auto" or is_head_drafter(drafter)


def _varying_options(all_options: Sequence[Options]) -> list[str]:
    """Return the names of the options that do not have the same value everywhere."""
    names = dict.fromkeys(name for options in all_options for name in options)
    return [name for name in names if len({repr(options.get(name)) for options in all_options}) > 1]


def _describe(options: Options, names: Sequence[str]) -> str:
    """Return a text such as `tree=chain, levels=4`, without the options that have no value."""
    given = [name for name in names if options.get(name) is not None]
    return ", ".join(f"{name.replace('_', '-')}={options[name]}" for name in given)


def _without(options: Options, names: Collection[str]) -> Options:
    return {name: value for name, value in options.items() if name not in names}

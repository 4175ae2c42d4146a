"""Turn the keywords of a call into options, with the keywords of `eagle.load` as their defaults."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from eagle.builder.drafters import PATH_OPTIONS, options_read
from eagle.builder.resolve import TREE_OPTIONS
from eagle.errors import require, some_of
from eagle.evaluation.replay.options import DrafterOptions, ReplayOptions
from eagle.options import (
    DraftOptions,
    HostOptions,
    InteractiveSamplingOptions,
    TargetOptions,
    check_range,
)
from eagle.utils.option_files import make_options

T = TypeVar("T")
TARGET_OPTION_NAMES = {option.name for option in fields(TargetOptions)}
HOST_OPTION_NAMES = {option.name for option in fields(HostOptions)}
MAX_ANSWERS_PER_PROMPT = 2**16
_GENERATE_ONLY_OPTIONS = {"n", "logprobs"}
_DRAFTER_OPTION_NAMES = {option.name for option in fields(DrafterOptions)}


@dataclass(frozen=True)
class DecodingOptions:
    """The options of `Model.stream` and `Model.engine`, which `Model.generate` has too."""

    batch_size: int = 1
    prefill_chunk: int | None = None
    trace_trees: bool = False
    system_prompt: str | None = None
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSamplingOptions = field(default_factory=InteractiveSamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "batch_size prefill_chunk", low=1)


@dataclass(frozen=True)
class GenerateOptions(DecodingOptions):
    """The options of `Model.generate`."""

    n: int = 1
    logprobs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "n", low=1, high=MAX_ANSWERS_PER_PROMPT)


def call_options(
    options_class: type[T], defaults: Mapping[str, Any], keywords: Mapping[str, Any], caller: str
) -> T:
    """Build `options_class` from a call's `keywords`, and the `defaults` from `eagle.load`.

    A default is dropped if it describes a tree or a drafter that this call does not use. `caller`
    is the name of the call, for error messages.
    """
    refuse_target_options(keywords, caller, also=HOST_OPTION_NAMES)
    superseded = _superseded_defaults(defaults, keywords)
    if options_class is not GenerateOptions:
        superseded |= _GENERATE_ONLY_OPTIONS
    if options_class is ReplayOptions:
        superseded.add("system_prompt")  # The replayed file has its own system prompt.
    values = {**_without(defaults, superseded), **keywords}

    # A default such as `ea_model_path` is dropped if this call's drafters do not use it. Otherwise
    # a model that was loaded with a head would refuse `drafter="lookup"`. The options are built
    # twice, because the first result says which drafters the call uses.
    options: Any = make_options(options_class, values, caller)
    unread_defaults = set(PATH_OPTIONS) - options_read(options.draft) - keywords.keys()
    return make_options(options_class, _without(values, unread_defaults), caller)


def tuning_options(
    options_class: type[T], defaults: Mapping[str, Any], keywords: Mapping[str, Any], caller: str
) -> T:
    """Make the options of `tune` or `oracle`, which take only the drafter from `defaults`.

    These commands have their own defaults for `nodes`, `levels` and `width`, so the values given to
    `eagle.load` must not override them.
    """
    drafter_keywords = {
        name: value for name, value in keywords.items() if name in _DRAFTER_OPTION_NAMES
    }
    draft = call_options(DecodingOptions, defaults, drafter_keywords, caller).draft
    refuse_target_options(keywords, caller, also=HOST_OPTION_NAMES)
    drafter_values = {name: getattr(draft, name) for name in _DRAFTER_OPTION_NAMES}
    return make_options(options_class, {**drafter_values, **keywords}, caller)


def refuse_target_options(
    keywords: Mapping[str, Any], caller: str, also: Collection[str] = ()
) -> None:
    """Refuse keywords such as `device`, and those in `also`. Only `eagle.load` can act on them."""
    target_options = {*TARGET_OPTION_NAMES, *also} & keywords.keys()
    require(
        not target_options,
        f"{caller} uses the loaded target; give {some_of(target_options)} to eagle.load()",
    )


def _superseded_defaults(defaults: Mapping[str, Any], keywords: Mapping[str, Any]) -> set[str]:
    """Return the names of the defaults to drop, because `keywords` pick another tree or drafter."""
    superseded: set[str] = set()
    if "tree" in keywords or "tree_choices" in keywords:
        superseded.update(TREE_OPTIONS)

    # If `drafter` is not given, the paths choose the drafter. A `drafter_path` then asks for that
    # draft model in place of the loaded head. A named drafter such as `head+model` may need both.
    drafter_is_named = "drafter" in defaults or "drafter" in keywords
    switches_to_draft_model = "drafter_path" in keywords and not drafter_is_named
    if "ea_model_path" in keywords or switches_to_draft_model:
        superseded.update(PATH_OPTIONS)
    return superseded


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}

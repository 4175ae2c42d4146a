"""The options of `eagle replay`, `eagle tune` and `eagle oracle`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from eagle.options import (
    MAX_LEVELS,
    MAX_NODES,
    MAX_WIDTH,
    DraftOptions,
    QuantizeDrafter,
    SamplingOptions,
    TargetOptions,
    check_range,
)
from eagle.registry import PartName

REPLAYED_ROWS = 16


@dataclass(frozen=True)
class ReplayOptions:
    """Log the rounds that a method would have had on the text of an answer file.

    The target runs once over each answer, and verifies nothing. The target, the sampling and the
    stops default to those of the file. The output has no times. Run it again to resume.

    Example:
      eagle replay baseline.jsonl --answer-file chain.jsonl --tree chain --levels 4
    """

    answers: Positional[Path]
    """One of this project's answer files. A plain baseline will do."""
    answer_file: Path
    """The file to write."""
    model_id: str | None = None
    """The name of the run. The default joins the names of the target and the method."""
    predict: FlagCreatePairsOff[bool] = False
    """Also time a few live rounds, so that `eagle stats` can predict the speedup."""
    batch_size: int = REPLAYED_ROWS
    """The number of turns that are replayed together. It does not change their rounds."""
    trace_trees: bool = False
    """Also log each round's tree, for `eagle report`."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "batch_size", 1)


@dataclass(frozen=True)
class DrafterOptions:
    """What drafts. `eagle eval --help` says more about each option."""

    drafter: PartName = "auto"
    """The drafter's name, or several joined with +. auto uses the head or the draft model given."""
    ea_model_path: str | None = None
    """The trained head, as a folder or a Hub id."""
    drafter_path: str | None = None
    """A small draft model, as a folder or a Hub id."""
    head: PartName | None = None
    """The plug-in class of the head in --ea-model-path."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads."""
    head_config: Annotated[str | None, arg(metavar="JSON")] = None
    """Replace keys of the head's config."""
    greedy_draft: bool = False
    """When sampling, always draft the likeliest tokens."""
    quantize_drafter: QuantizeDrafter = "auto"
    """The precision of a head or a draft model, on a CPU."""


@dataclass(frozen=True)
class TuneOptions:
    """Find the best static tree for a drafter, and write it for --tree-choices.

    The tree is fitted on three quarters of the file's questions. Its tau and its speedup are
    predicted on the rest.

    Example:
      eagle tune baseline.jsonl -o tree.json --nodes 25
    """

    answers: Positional[Path]
    """One of this project's answer files. A plain baseline will do."""
    output: Annotated[Path, arg(aliases=["-o"])]
    """The tree to write. An existing file is overwritten only if this command wrote it."""
    nodes: int | None = None
    """The number of drafted nodes. The default is the fastest under this machine's costs."""
    levels: int = 8
    """The most levels in the tree."""
    width: int = 10
    """The most children of a node."""
    batch_size: int = REPLAYED_ROWS
    """The number of turns that are replayed together."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as one JSON object."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DrafterOptions = field(default_factory=DrafterOptions)

    def __post_init__(self) -> None:
        check_range(self, "nodes", 1, MAX_NODES)
        check_range(self, "levels", 1, MAX_LEVELS)
        check_range(self, "width", 1, MAX_WIDTH)
        check_range(self, "batch_size", 1)


@dataclass(frozen=True)
class OracleOptions:
    """Find the tau of the best tree and of the best draft length, each chosen with hindsight.

    The target and the drafter default to those of the file.

    Example:
      eagle oracle run.jsonl --nodes 8
    """

    answers: Positional[Path]
    """One of this project's answer files. A plain baseline will do."""
    nodes: int = 16
    """The most drafted nodes in a round."""
    levels: int | None = None
    """The most levels in a tree. By default only --nodes limits them."""
    width: int | None = None
    """The most children of a node. By default only --nodes limits them."""
    batch_size: int = REPLAYED_ROWS
    """The number of turns that are replayed together."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as one JSON object."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DrafterOptions = field(default_factory=DrafterOptions)

    def __post_init__(self) -> None:
        check_range(self, "nodes width", 1, MAX_NODES)
        check_range(self, "levels", 1, MAX_LEVELS)
        check_range(self, "batch_size", 1)

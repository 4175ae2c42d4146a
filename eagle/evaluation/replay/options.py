"""The options of `eagle replay`, `eagle tune` and `eagle oracle`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from eagle.options import (
    MAX_LEVELS,
    MAX_NODES,
    MAX_WIDTH,
    DraftOptions,
    HostOptions,
    QuantizeDrafter,
    SamplingOptions,
    TargetOptions,
    check_range,
)
from eagle.registry import PartName

REPLAY_BATCH_SIZE = 16  # By default, this many turns are replayed as one batch.


def for_a_servers_text(draft: DraftOptions, sampling: SamplingOptions) -> DraftOptions:
    """Return `draft` with --greedy-draft if the text is sampled.

    A drafter usually samples with the target's own noise. A server's noise is not known here, so
    the likeliest tokens are the best guesses at its text.
    """
    is_needed = sampling.temperature > 0 and draft.drafter != "none"
    return replace(draft, greedy_draft=True) if is_needed else draft


@dataclass(frozen=True)
class ReplayOptions:
    """Log the rounds that a method would have had on the text of an answer file.

    The target runs only once over each answer, so this is much faster than decoding. The target,
    the sampling and the stops default to the settings that the file records. The output has no
    times. Running the same command again continues an interrupted replay.

    Example:
      eagle replay baseline.jsonl --answer-file chain.jsonl --tree chain --levels 4
    """

    answers: Positional[Path]
    """The answer file to replay. eagle-tree must have written it, with or without speculation."""
    answer_file: Path
    """Write the replayed answers to this file."""
    model_id: str | None = None
    """Record the run under this name. The default joins the names of the target and the method."""
    predict: FlagCreatePairsOff[bool] = False
    """Also time a few live rounds, so that `eagle stats` can predict the speedup."""
    batch_size: int = REPLAY_BATCH_SIZE
    """Replay this many turns together. The rounds are the same for any value."""
    trace_trees: bool = False
    """Also log each round's tree, so that `eagle report` can draw it."""
    target: TargetOptions = field(default_factory=TargetOptions)
    host: HostOptions = field(default_factory=HostOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "batch_size", low=1)


@dataclass(frozen=True)
class DrafterOptions:
    """These options choose the drafter. `eagle eval --help` says more about each of them."""

    drafter: PartName = "auto"
    """Draft with this drafter, or with several whose names are joined by +. The default, auto,
    uses the head or the draft model that is given."""
    ea_model_path: str | None = None
    """Load the trained head from this folder or Hub id."""
    drafter_path: str | None = None
    """Load a small draft model from this folder or Hub id."""
    head: PartName | None = None
    """Load the head in --ea-model-path with this plug-in class."""
    taps: tuple[int, ...] = ()
    """Give an EAGLE-3 head the inputs of these layers of the target."""
    head_config: Annotated[str | None, arg(metavar="JSON")] = None
    """A JSON object whose keys override the same keys in the head's config."""
    greedy_draft: bool = False
    """When sampling, always draft the likeliest tokens."""
    quantize_drafter: QuantizeDrafter = "auto"
    """On a CPU, run the head or the draft model at this precision."""


@dataclass(frozen=True)
class TuneOptions:
    """Find the best static tree for a drafter, and write it for --tree-choices.

    The tree is fitted on three quarters of the file's questions. Its tau and its speedup are
    predicted on the rest.

    Example:
      eagle tune baseline.jsonl -o tree.json --nodes 25
    """

    answers: Positional[Path]
    """The answer file to tune on. eagle-tree must have written it, with or without speculation."""
    output: Annotated[Path, arg(aliases=["-o"])]
    """Write the tree to this file. An existing file is overwritten only if this command wrote
    that file."""
    nodes: int | None = None
    """Give the tree this many nodes. The default is the size that is fastest on this machine."""
    levels: int = 8
    """Give the tree at most this many levels."""
    width: int = 10
    """Give each node at most this many children."""
    batch_size: int = REPLAY_BATCH_SIZE
    """Replay this many turns together."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as one JSON object."""
    target: TargetOptions = field(default_factory=TargetOptions)
    host: HostOptions = field(default_factory=HostOptions)
    draft: DrafterOptions = field(default_factory=DrafterOptions)

    def __post_init__(self) -> None:
        check_range(self, "nodes", low=1, high=MAX_NODES)
        check_range(self, "levels", low=1, high=MAX_LEVELS)
        check_range(self, "width", low=1, high=MAX_WIDTH)
        check_range(self, "batch_size", low=1)


@dataclass(frozen=True)
class OracleOptions:
    """Find the tau of the best tree and of the best draft length, each chosen with hindsight.

    This is an upper bound for any tree from the same drafter. It is computed from an answer file.
    By default, the command uses the target and the drafter that wrote the file.

    Example:
      eagle oracle run.jsonl --nodes 8
    """

    answers: Positional[Path]
    """The answer file to examine. eagle-tree must have written it, with or without speculation."""
    nodes: int = 16
    """Draft at most this many nodes in a round."""
    levels: int | None = None
    """Give each tree at most this many levels. By default only --nodes limits them."""
    width: int | None = None
    """Give each node at most this many children. By default only --nodes limits them."""
    batch_size: int = REPLAY_BATCH_SIZE
    """Replay this many turns together."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as one JSON object."""
    target: TargetOptions = field(default_factory=TargetOptions)
    host: HostOptions = field(default_factory=HostOptions)
    draft: DrafterOptions = field(default_factory=DrafterOptions)

    def __post_init__(self) -> None:
        check_range(self, "nodes width", low=1, high=MAX_NODES)
        check_range(self, "levels", low=1, high=MAX_LEVELS)
        check_range(self, "batch_size", low=1)

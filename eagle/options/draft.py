"""The options that choose the drafter, and the tree of tokens that it drafts in each round."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from eagle.errors import require
from eagle.options.checks import check_range, json_object
from eagle.registry import NamedObject, PartName, check_name

MAX_LEVELS = 64
MAX_NODES = 1024
MAX_WIDTH = 64
PAPER_CHAIN_LEVELS = 5  # The EAGLE papers measure n-alpha on a chain of this many levels.
_MIN_HEAD_WINDOW = 16
_PLUS_OUTSIDE_PARENTHESES = re.compile(r"\+(?![^(]*\))")

QuantizeDrafter = Literal["auto", "none", "int8", "int4"]


def drafter_names(drafter: str) -> list[str]:
    """Split the value of --drafter at each + that is not inside a drafter's arguments."""
    if isinstance(drafter, NamedObject):
        # This subclass of `str` stands for one drafter that was given as a Python object.
        return [drafter]
    return _PLUS_OUTSIDE_PARENTHESES.split(drafter)


@dataclass(frozen=True)
class DraftOptions:
    """The drafter, which guesses the next tokens, and the tree that its guesses fill.

    A plug-in is named as `my_module:MyName`.
    """

    drafter: PartName = "auto"
    """The drafter: `head`, `eagle`, `peagle`, `dflash`, `dspark`, `domino`, `medusa`, `mlp`,
    `mtp`, `assistant`, `model`, `self`, `lookup`, `memory` or a plug-in. Join several with +.
    `none` is plain decoding. `auto` uses the head or the draft model that is given, or else the
    target's own MTP head. Under `--tree auto`, it also adds `lookup`."""
    ea_model_path: str | None = None
    """The trained head, as a folder or a Hub id. The default target has a bundled head."""
    drafter_path: str | None = None
    """A small draft model, as a folder or a Hub id. Its tokenizer may differ from the target's."""
    head: PartName | None = None
    """The plug-in class of the head in `--ea-model-path`. A built-in head does not need this."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""
    head_config: Annotated[str | None, arg(metavar="JSON")] = None
    """Override keys of the head's config, as in `{"rope_theta": 10000}`. `eagle doctor` finds which
    keys need another value."""
    skip_layers: tuple[int, ...] = ()
    """The target's layers that `--drafter self` leaves out, counted from 0. By default it searches
    for them when it is loaded."""
    tree: PartName | None = None
    """The shape of the draft: `auto`, `dynamic`, `best`, `static`, `chain` or a plug-in. The
    default is `auto`, which sizes each tree by its measured cost. Giving a size such as `--nodes`
    implies `dynamic`, and `--tree-choices` implies `static`."""
    levels: int | None = None
    """The depth of the tree, which is how many tokens ahead the drafter guesses."""
    nodes: int | None = None
    """The number of drafted tokens that the target verifies in a round, not counting the root."""
    width: int | None = None
    """How many nodes of each level are expanded, and how many children each of them gets."""
    min_probability: float | None = None
    """A dynamic tree drops the paths whose draft probability is under this."""
    min_to_expand: float | None = None
    """A dynamic tree gives no children to the paths whose draft probability is under this."""
    tree_choices: str | None = None
    """The shape of a static tree: `mc_sim_7b_63`, a list of paths such as `[[0],[1],[0,0]]`, or a
    JSON file with such a list. A path gives the rank of the guess at each level, where 0 is the
    likeliest."""
    schedule: PartName = "fixed"
    """The rule for how many levels each round drafts: `fixed`, `heuristic`, `threshold`, `adaptive`
    or a plug-in. If `--tree` is not given, every schedule except `fixed` drafts a chain. `--levels`
    then limits the chain's length, and defaults to 20."""
    confidence_threshold: float = 0.4
    """The `threshold` schedule stops drafting after a token whose draft probability is under this.
    The `adaptive` schedule starts from this value."""
    greedy_draft: bool = False
    """When sampling, always draft the likeliest tokens, as upstream EAGLE does."""
    total_token: int | None = None
    """Upstream EAGLE's size of the tree, which counts the root: 60 means `--nodes 59`. The value
    -1 means `--tree auto`."""
    depth: int | None = None
    """Upstream EAGLE's depth, which leaves out the first level: 5 means `--levels 6`."""
    top_k: int | None = None
    """Upstream EAGLE's name for `--width`. For top-k sampling, use `--sample-top-k`."""
    quantize_drafter: QuantizeDrafter = "auto"
    """The precision of a head or a draft model, on a CPU. Under `--tree auto`, the value `auto`
    means int8, or int4 for the draft model of an int4 target. Under any other tree it means no
    quantization, so that the rounds are reproducible."""
    head_window: int | None = None
    """The most tokens of context that a head reads. When the text outgrows this window, the head's
    context is cut down to the first four tokens and the last `window / 8` tokens. 0 means no limit.
    The default is the head's training length under `--tree auto`, and otherwise no limit."""
    adapt: Annotated[Path | None, arg(metavar="DIR")] = None
    """Keep training the head on the answers that it drafts for. What it learns is saved in this
    folder, so that it survives a restart."""
    adapt_tokens: int = 32768
    """`--adapt` trains on the target's stored features. It keeps them for at most this many
    tokens."""
    adapt_share: float = 1.0
    """`--adapt` learns for at most this share of the time. 1 sets no limit."""
    memory_tokens: int = 65536
    """`--drafter memory` drafts from earlier answers. It keeps at most this many of their
    tokens."""
    memory_file: Path | None = None
    """An answer file to load at the start, so that `--drafter memory` can draft from its
    answers."""

    def __post_init__(self) -> None:
        self._check_drafter_names()
        json_object(self.head_config, option="head_config")  # This parses only to check the JSON.
        also_allowed = ("fixed",)  # `fixed` means no schedule, so the registry does not list it.
        check_name("schedule", self.schedule, *also_allowed)
        if self.tree is not None:
            check_name("tree", self.tree)
        if self.head is not None:
            check_name("head", self.head)

        check_range(self, "confidence_threshold min_probability min_to_expand", low=0, high=1)
        if self.head_window:
            require(
                self.head_window >= _MIN_HEAD_WINDOW,
                f"--head-window must be 0 or at least {_MIN_HEAD_WINDOW}",
            )
        check_range(self, "adapt_tokens memory_tokens", low=64)
        check_range(self, "adapt_share", low=0, high=1)
        check_range(self, "levels", low=1, high=MAX_LEVELS)
        check_range(self, "depth", low=0, high=MAX_LEVELS - 1)
        check_range(self, "nodes", low=1, high=MAX_NODES)
        check_range(self, "width top_k", low=1, high=MAX_WIDTH)
        if self.total_token != -1:  # -1 is not a size. It means `--tree auto`.
            check_range(self, "total_token", low=2, high=MAX_NODES + 1)

    def _check_drafter_names(self) -> None:
        names = drafter_names(self.drafter)
        # `auto` and `none` stand alone, and cannot be joined to another drafter.
        also_allowed = ("auto", "none") if len(names) == 1 else ()
        for name in names:
            check_name("drafter", name, *also_allowed)
        require(len(set(names)) == len(names), f"--drafter {self.drafter} names a drafter twice")

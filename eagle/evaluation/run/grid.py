"""The options of `eagle sweep`, and the grid in its TOML file.

A grid lists several values for some draft and sampling options. Each combination of those values is
a cell of the grid, and becomes one run. If the sweep also trains heads, each head gets such a run.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from tyro.conf import FlagCreatePairsOff, Positional, arg

from eagle.errors import require, some_of
from eagle.evaluation.run.options import RunOptions
from eagle.options import DraftOptions, SamplingOptions, check_range
from eagle.registry import is_built_in
from eagle.utils.option_files import (
    as_options,
    make_options,
    options_with_several_values,
    read_toml,
)

MAX_CELLS = 256
_NUMBER_TYPES = ({int}, {float}, {int, float})
Cell = dict[str, Any]  # A cell holds one value for each option that its grid varies.
Axes = dict[str, list[Any]]  # These are the values that a grid lists for each of its options.


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    """Run a grid of methods and their baselines in turn, and write a report.

    With a [train] table in its file, the sweep first trains a head for each cell of [train.grid].
    Running the same command again continues an interrupted sweep.

    Example:
      eagle sweep configs/sweeps/fixed-trees.toml --output-dir runs/trees
    """

    file: Positional[Path] = Path()
    """The TOML file that holds the options and the grids. It must be the first argument. Flags
    override its options."""
    output_dir: Annotated[Path | None, arg(aliases=["-o"])] = None
    """Write the answer files and report.html to this folder. By default the folder is named after
    the TOML file."""
    replay: bool = False
    """Decode only the baselines, and replay each method on their text. This is much faster, but
    the speedups are then predicted from a cost model, and not measured."""
    peers: bool = False
    """Also run transformers' assisted generation with each draft model."""
    cell: int | None = None
    """Train only this cell of [train.grid], counting from 0, as one task of a Slurm array does. The
    task that ends last also decodes all the heads, and writes the report."""
    list_cells: FlagCreatePairsOff[bool] = False
    """Print the number, the name and the state of each cell of [train.grid], and stop."""

    @property
    def folder(self) -> Path:
        return self.output_dir or Path(self.file.stem)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "cell", low=0)
        require(not (self.peers and self.replay), "the peers cannot be replayed; drop --peers")
        require(
            not self.replay or self.batch_size == 1,
            "a replayed sweep predicts the speedup of one row; drop --batch-size",
        )


@dataclass(frozen=True)
class Setting:
    """The options that a grid may vary. None of them needs the target to be loaded again."""

    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def values(self) -> Cell:
        """Return every option by its name."""
        return asdict(self.draft) | asdict(self.sampling)

    def recorded_values(self) -> Cell:
        """Return the options that have a value. A sweep's answer files store them as `swept`."""
        values = vars(self.draft) | vars(self.sampling)
        # A value may be a subclass of str that also carries a plug-in object. `str(value)` keeps
        # only the plug-in's name.
        return {
            name: str(value) if isinstance(value, str) else value
            for name, value in values.items()
            if value is not None and value != ()
        }

    def baseline(self) -> "Setting":
        """Return the setting of plain decoding with the same sampling.

        Plain decoding has no drafts to accept, so the acceptance rule is reset to its default.
        Cells that differ only in that rule then share one baseline.
        """
        return Setting(DraftOptions(drafter="none"), _with_default_acceptance(self.sampling))


class TrainedHead(NamedTuple):
    """A head that the sweep has trained, and is now to decode with."""

    folder: Path
    variant: str
    """What sets the head's training apart besides its seed, such as `loss=lk`."""
    seed: int
    plugin: str | None
    """The head's class, if that is not a built-in one."""


class SweepFile(NamedTuple):
    """The contents of a sweep's TOML file."""

    options: SweepOptions
    decodings: list[Cell]
    """The ways to decode, which are the combinations in its tables [grid]."""
    train: object
    """Its table [train], or None. `eagle.train.sweeping` reads this table and the next."""
    distill: object
    """Its table [distill], or None."""


def read_sweep(path: Path) -> SweepFile:
    values = read_toml(path)
    train = values.pop("train", None)
    distill = values.pop("distill", None)
    require(distill is None or train is not None, f"{path} has [distill], so it needs [train] too")
    # A sweep that trains needs no grid. Its heads are then decoded with the file's own options.
    cells = grid_cells(values.pop("grid", None if train is None else {}), path)
    options = make_options(SweepOptions, values, source=path, command="sweep")
    return SweepFile(replace(options, file=path), cells, train, distill)


def grid_cells(grid_or_grids: object, path: Path) -> list[Cell]:
    """Expand one grid of ways to decode, or a list of them, into all their combinations."""
    all_axes = grid_axes(grid_or_grids, path, options_with_several_values(Setting))
    for axes in all_axes:
        unknown = axes.keys() - Setting().values().keys()
        require(
            not unknown,
            f"{path}: a grid varies draft and sampling options, not {some_of(unknown)}; options of "
            "training belong in [train.grid]",
        )
    return [cell for axes in all_axes for cell in combinations(axes)]


def grid_axes(
    grid_or_grids: object, path: Path, list_options: Collection[str], table: str = "grid"
) -> list[Axes]:
    """Check one grid, or a list of grids, and return each grid's axes.

    `list_options` are the options whose value is itself a list. Errors name `path`, and the TOML
    `table` that holds the grids.
    """
    grids: list[Any] = grid_or_grids if isinstance(grid_or_grids, list) else [grid_or_grids]
    example = "levels = [2, 4]" if table == "grid" else "seed = [0, 1, 2]"
    require(
        grids and all(isinstance(grid, dict) for grid in grids),
        f"{path} needs a [{table}] table, or several [[{table}]], such as: {example}",
    )
    all_axes = [_axes(as_options(grid, path), path, list_options) for grid in grids]
    num_cells = sum(math.prod(map(len, axes.values())) for axes in all_axes)
    require(
        num_cells <= MAX_CELLS, f"{path} has {num_cells} combinations; the limit is {MAX_CELLS}"
    )
    return all_axes


def combinations(axes: Axes) -> Iterator[Cell]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def safe_file_name(text: str) -> str:
    """Replace whatever could be awkward in a file's name with hyphens."""
    return re.sub(r"[^A-Za-z0-9.+]+", "-", text).strip("-")


def settings(options: SweepOptions, cells: list[Cell]) -> Iterator[tuple[Cell, Setting]]:
    """Yield each cell with its full setting, which is the sweep's options plus the cell's values.

    Options that have no effect in a cell are reset, so that cells which would behave alike get
    equal settings and are run only once.
    """
    common_values = Setting(options.draft, options.sampling).values()
    for cell in cells:
        setting = make_options(Setting, common_values | cell, source=options.file, command="sweep")
        check_range(setting.sampling, "max_new_tokens", low=1)
        if setting.draft.drafter == "none":
            setting = setting.baseline()
        elif setting.sampling.temperature == 0 and is_built_in("accept", setting.sampling.accept):
            # Under greedy decoding, all the built-in acceptance rules accept the same tokens.
            setting = Setting(
                replace(setting.draft, greedy_draft=False),
                _with_default_acceptance(setting.sampling),
            )
        yield cell, setting


def _axes(grid: dict[str, Any], path: Path, list_options: Collection[str]) -> Axes:
    """Return a list of values for each of a grid's options."""
    axes = {}
    for name, values in grid.items():
        # `taps = [2, 15, 27]` is one value, and `taps = [[2, 15], [15, 27]]` is two.
        is_list_of_numbers = isinstance(values, list) and set(map(type, values)) in _NUMBER_TYPES
        is_one_value = name in list_options and is_list_of_numbers
        is_axis = isinstance(values, list | range) and not is_one_value
        axes[name] = list(values) if is_axis else [values]
    empty = [name for name, values in axes.items() if not values]
    require(not empty, f"{path}: the grid has no value for {some_of(empty)}")
    return axes


def _with_default_acceptance(sampling: SamplingOptions) -> SamplingOptions:
    """Reset the acceptance rule and its parameters to their defaults."""
    return replace(
        sampling,
        accept=SamplingOptions.accept,
        posterior_threshold=SamplingOptions.posterior_threshold,
        posterior_alpha=SamplingOptions.posterior_alpha,
    )

"""The options of `eagle sweep`, and the grid in its TOML file.

A grid lists several values for some draft and sampling options. Each combination of those values is
a cell of the grid, and becomes one run.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from eagle.errors import require, some_of
from eagle.evaluation.run.options import RunOptions
from eagle.options import DraftOptions, SamplingOptions, check_range
from eagle.registry import is_built_in
from eagle.utils.option_files import as_options, make_options, read_toml

MAX_CELLS = 256
Cell = dict[str, Any]  # A cell holds one value for each option that its grid varies.


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    """Run a grid of methods and their baselines in turn, and write a report.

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

    def __post_init__(self) -> None:
        super().__post_init__()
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


def read_sweep(path: Path) -> tuple[SweepOptions, list[Cell]]:
    """Return the options in a sweep's TOML file, and the cells of its grids."""
    values = read_toml(path)
    cells = grid_cells(values.pop("grid", None), path)
    options = make_options(SweepOptions, values, source=path, command="sweep")
    return replace(options, file=path), cells


def grid_cells(grid_or_grids: object, path: Path) -> list[Cell]:
    """Expand one grid, or a list of grids, into all their combinations. Errors name `path`."""
    grids: list[Any] = grid_or_grids if isinstance(grid_or_grids, list) else [grid_or_grids]
    require(
        grids and all(isinstance(grid, dict) for grid in grids),
        f"{path} needs a [grid] table, or several [[grid]], such as: levels = [2, 4]",
    )
    axes_of_grids = [_axes(as_options(grid, path), path) for grid in grids]
    num_cells = sum(math.prod(map(len, axes.values())) for axes in axes_of_grids)
    require(
        num_cells <= MAX_CELLS, f"{path} has {num_cells} combinations; the limit is {MAX_CELLS}"
    )

    cells = []
    for axes in axes_of_grids:
        for combination in itertools.product(*axes.values()):
            cells.append(dict(zip(axes, combination, strict=True)))
    return cells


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


def _axes(grid: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    """Check a grid, and return a list of values for each of its options."""
    allowed = {option.name for option in (*fields(DraftOptions), *fields(SamplingOptions))}
    require(
        grid.keys() <= allowed,
        f"{path}: a grid varies draft and sampling options, not {some_of(grid.keys() - allowed)}",
    )
    axes = {}
    for name, values in grid.items():
        axes[name] = list(values) if isinstance(values, list | range) else [values]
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

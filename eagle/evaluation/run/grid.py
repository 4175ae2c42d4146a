"""The options of `eagle sweep`, and the file that holds its grid (docs/how-to/evaluation.md)."""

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
Cell = dict[str, Any]  # It holds one value for each option of a grid.


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    """Run a grid of methods and their baselines in turn, and write a report.

    Running the same command again continues an interrupted sweep.

    Example:
      eagle sweep configs/sweeps/fixed-trees.toml --output-dir runs/trees
    """

    file: Positional[Path] = Path()
    """A TOML file of options and grids. It must be the first argument. Flags override it."""
    output_dir: Annotated[Path | None, arg(aliases=["-o"])] = None
    """The folder for the answer files and report.html. The default is the file's name."""
    peers: bool = False
    """Also run transformers' assisted generation with each draft model."""
    # Decode only the baselines, and replay each method on their text. The speedups are then
    # predicted from a cost model.
    replay: bool = False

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
        return asdict(self.draft) | asdict(self.sampling)

    def given(self) -> Cell:
        """Return the options that have a value, as a sweep's answer files record them."""
        values = vars(self.draft) | vars(self.sampling)
        return {
            name: str(value) if isinstance(value, str) else value
            for name, value in values.items()
            if value is not None and value != ()
        }

    def baseline(self) -> "Setting":
        return Setting(DraftOptions(drafter="none"), _without_rule(self.sampling))


def read_sweep(path: Path) -> tuple[SweepOptions, list[Cell]]:
    values = read_toml(path)
    cells = grid_cells(values.pop("grid", None), path)
    return replace(make_options(SweepOptions, values, path, "sweep"), file=path), cells


def grid_cells(listed: object, path: Path) -> list[Cell]:
    """Expand one grid, or a list of them, into all their combinations."""
    grids: list[Any] = listed if isinstance(listed, list) else [listed]
    require(
        grids and all(isinstance(grid, dict) for grid in grids),
        f"{path} needs a [grid] table, or several [[grid]], such as: levels = [2, 4]",
    )
    axes = [_axes(as_options(grid, path), path) for grid in grids]
    count = sum(math.prod(map(len, each.values())) for each in axes)
    require(count <= MAX_CELLS, f"{path} has {count} combinations; the limit is {MAX_CELLS}")
    return [
        dict(zip(each, values, strict=True))
        for each in axes
        for values in itertools.product(*each.values())
    ]


def settings(options: SweepOptions, cells: list[Cell]) -> Iterator[tuple[Cell, Setting]]:
    common = Setting(options.draft, options.sampling).values()
    for cell in cells:
        setting = make_options(Setting, common | cell, options.file, "sweep")
        check_range(setting.sampling, "max_new_tokens", 1)
        if setting.draft.drafter == "none":
            setting = setting.baseline()
        elif setting.sampling.temperature == 0 and is_built_in("accept", setting.sampling.accept):
            # All the built-in rules are the same under greedy decoding, so they run only once.
            setting = Setting(
                replace(setting.draft, greedy_draft=False), _without_rule(setting.sampling)
            )
        yield cell, setting


def _axes(grid: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    known = {each.name for group in (DraftOptions, SamplingOptions) for each in fields(group)}
    require(
        grid.keys() <= known,
        f"{path}: a grid varies draft and sampling options, not {some_of(grid.keys() - known)}",
    )
    grid = {name: [*v] if isinstance(v, range) else v for name, v in grid.items()}
    empty = [name for name, values in grid.items() if values == []]
    require(not empty, f"{path}: the grid has no value for {some_of(empty)}")
    return {name: values if isinstance(values, list) else [values] for name, values in grid.items()}


def _without_rule(sampling: SamplingOptions) -> SamplingOptions:
    names = ("accept", "posterior_threshold", "posterior_alpha")
    return replace(sampling, **{name: getattr(SamplingOptions, name) for name in names})

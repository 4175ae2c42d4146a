"""Read the tables `[train]` and `[distill]` of a sweep's file, and check every cell in advance.

A *cell* is one combination of the values in `[train.grid]`, and trains one head. The cells that
differ only in `seed` form a *variant*. This module does not import torch.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, require, some_of
from eagle.evaluation.run.grid import TrainedHead, combinations, grid_axes, safe_file_name
from eagle.options import TargetOptions
from eagle.train.entry_points import distill_options, train_options
from eagle.train.options import TrainOptions
from eagle.utils.option_files import as_options, flat_values, options_with_several_values

Values = dict[str, Any]

# These two keys are not options of `eagle train`.
_NAME = "name"  # This names a grid's variant in tables.
_MINUTES = "minutes"  # This sets the number of steps by the time that they take.
_SET_BY_THE_SWEEP = ("output_dir", "base_model_path", "local_rank", "plan")
_MAX_NAME_LENGTH = 80


@dataclass(frozen=True)
class TrainingCell:
    """One run of `eagle train` in a sweep."""

    name: str
    """The name of the cell's folder and log, such as `loss-lk-seed-0`."""
    variant: str
    """What sets the cell apart besides its seed, such as `loss=lk`."""
    values: Values
    """The options that are given to `eagle train`."""
    options: TrainOptions
    """Those options, with the recipe and the defaults filled in."""
    minutes: float | None
    """The time that the cell's steps should take, if that is to decide their number."""

    @property
    def variant_file_name(self) -> str:
        """The part of `name` that all the seeds of the variant share."""
        return self.name.rpartition("-seed-")[0]

    @property
    def folder(self) -> Path:
        return Path(self.values["output_dir"])

    @property
    def head(self) -> TrainedHead:
        kind = self.options.shape.head
        plugin = kind if ":" in kind else None
        return TrainedHead(self.folder, self.variant, self.options.training.seed, plugin)


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that a sweep trains, and the folder in which it does so."""

    folder: Path
    cells: list[TrainingCell]
    distillation: Values | None
    """The options of the `eagle distill` that writes the cells' data, if the sweep has one."""


def plan_training(
    train_table: object, distill_table: object, file: Path, folder: Path, target: TargetOptions
) -> TrainingPlan:
    """Return the plan that the two tables of the sweep's `file` describe, or raise an error."""
    common = _options_in(train_table, "[train]", file)
    grids = common.pop("grid", {})
    default_target = flat_values(TargetOptions())
    shared = {
        name: value for name, value in flat_values(target).items() if value != default_target[name]
    }
    shared["base_model_path"] = target.base_model_path  # A recipe may name another target.

    distillation = None
    if distill_table is not None:
        require("data" not in common, f"{file}: give [distill] or data in [train], not both")
        distillation = _options_in(distill_table, "[distill]", file)
        require("output" not in distillation, f"{file}: the sweep chooses the output of [distill]")
        distillation = shared | distillation | {"output": folder / "data" / "distilled.jsonl"}
        distill_options(distillation, source=f"{file}, [distill]")
        shared["data"] = distillation["output"]

    cells: list[TrainingCell] = []
    list_options = options_with_several_values(TrainOptions)
    all_axes = grid_axes(grids, file, list_options, table="train.grid")
    for axes in all_axes:
        _refuse_what_the_sweep_sets(axes, "[train.grid]", file)
        for combination in combinations(axes):
            variant = _variant_name(combination, axes)
            combination.pop(_NAME, None)
            cell = _checked_cell(variant, shared | common | combination, file, folder)
            _add_unless_repeated(cells, cell, file)
    return TrainingPlan(folder, cells, distillation)


def _options_in(table: object, title: str, file: Path) -> Values:
    if not isinstance(table, dict):
        raise EagleError(f"{file}: {title} must be one table of options")
    options = as_options(table, file)
    _refuse_what_the_sweep_sets(options, title, file)
    return options


def _refuse_what_the_sweep_sets(options: Values, title: str, file: Path) -> None:
    refused = options.keys() & _SET_BY_THE_SWEEP
    require(not refused, f"{file}: the sweep sets {some_of(refused)}, so {title} cannot")


def _variant_name(combination: Values, axes: dict[str, list[Any]]) -> str:
    """Describe a combination without its seed. A grid's `name` stands for its single values."""
    parts = []
    if _NAME in combination:
        parts.append(str(combination[_NAME]))
    for option, value in combination.items():
        is_covered_by_name = _NAME in combination and len(axes[option]) == 1
        if option not in (_NAME, "seed") and not is_covered_by_name:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            parts.append(f"{option.replace('_', '-')}={text}")
    return ", ".join(parts) or "trained"


def _checked_cell(variant: str, values: Values, file: Path, folder: Path) -> TrainingCell:
    """Return the cell with these options, after every check that needs no model."""
    source = f"{file} (in the variant {variant})"
    values = dict(values)
    minutes = values.pop(_MINUTES, None)
    if minutes is not None:
        is_a_time = type(minutes) in (int, float) and 0 < minutes < math.inf
        require(is_a_time, f"{source}: minutes must be a number above 0")
        require(
            values.keys().isdisjoint({"max_steps", "epochs"}),
            f"{source}: minutes sets the length of a run, so leave out max-steps and epochs",
        )
    options = train_options(values, source)
    require(options.source.data, f"{source}: give data in [train], or a [distill] table")
    try:
        options.check()
    except EagleError as error:
        raise EagleError(f"{source}: {error}") from None

    name = safe_file_name(variant)
    if not name or len(name) > _MAX_NAME_LENGTH:
        digest = hashlib.sha256(variant.encode()).hexdigest()[:8]
        name = f"{name[:_MAX_NAME_LENGTH]}-{digest}".lstrip("-")
    name += f"-seed-{options.training.seed}"

    values = values | {"output_dir": folder / "heads" / name}
    if options.source.features == "cached" and options.source.feature_dir is None:
        values["feature_dir"] = folder / "features"
    return TrainingCell(name, variant, values, options, minutes)


def _add_unless_repeated(cells: list[TrainingCell], cell: TrainingCell, file: Path) -> None:
    """Add a cell, unless an earlier one has the same options. Two cells cannot share a folder."""
    if any(other.options == cell.options and other.minutes == cell.minutes for other in cells):
        return
    # Names are compared in lower case, because some file systems ignore case.
    require(
        all(earlier.name.lower() != cell.name.lower() for earlier in cells),
        f"{file}: two cells would both be called {cell.name}; give each [[train.grid]] a name",
    )
    cells.append(cell)

"""Plan and run a sweep: each method of its grid, the baselines, and the other engines.

A cell of the grid is one combination of option values. Each cell needs a baseline, which is a run
of plain decoding with the same sampling. Runs that would be identical are made only once, and share
one answer file. Most cells therefore share their baseline.

If the sweep has trained heads, each cell is run once with each of them. The exception is a cell
that has another drafter, such as a published head. It is run once, as a point of comparison.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.builder.resolve import resolve
from eagle.errors import EagleError, UnsoundPair, require
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.peers.hf_generate import AssistedRun
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.hosted_run import HostedRun
from eagle.evaluation.replay.options import REPLAY_BATCH_SIZE, for_a_servers_text
from eagle.evaluation.replay.rounds import check_rule, features_for
from eagle.evaluation.replay.runner import ReplayedRun, replay
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.grid import grid_runs
from eagle.evaluation.report.page import check_output, write_report
from eagle.evaluation.run.grid import (
    MAX_CELLS,
    Cell,
    Setting,
    SweepOptions,
    TrainedHead,
    safe_file_name,
    settings,
)
from eagle.evaluation.run.ranks import Ranks
from eagle.evaluation.run.runner import Run, evaluate
from eagle.models.loaded import Models
from eagle.options import DraftOptions, drafter_names
from eagle.registry import is_head_drafter
from eagle.utils.progress import stage

# A run's name starts with `Method.label`, which already describes these options. The name therefore
# does not list them again.
_OPTIONS_IN_LABEL = ("drafter", "tree", "schedule", "accept", "ea_model_path", "drafter_path")
_MAX_NAME_LENGTH = 180
_ANSWERS_IN_REPORT = 4  # The report shows only this many answers of each run.


class SweepRuns(list[Summary]):
    """The result of `Model.sweep`: a list with the `stats` of each run of the grid.

    The other runs are not in the list, but in the attributes `baselines` and `peers`.
    """

    baselines: list[Summary]
    """The `stats` of the runs of plain decoding."""
    peers: list[Summary]
    """The `stats` of the other engines' runs."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        super().__init__(grid_runs(summaries))
        others = [run for run in summaries if run["swept"] is None]
        self.baselines = [run for run in others if run["plain"]]
        self.peers = [run for run in others if not run["plain"]]


def check_folder(options: SweepOptions) -> Path:
    """Refuse an output folder in which the report cannot be written. Return the report's path."""
    folder = options.folder
    require(folder.is_dir() or not folder.exists(), f"--output-dir {folder} is a file")
    page = folder / "report.html"
    check_output(page)
    return page


def check_grid_for_training(
    models: Models, options: SweepOptions, cells: list[Cell], num_heads: int
) -> None:
    """Make those checks of the ways to decode that need no head, before any head is trained."""
    check_folder(options)
    num_runs = 0
    for _, setting in settings(options, cells):
        draft = _with_a_fixed_tree_by_default(setting.draft)
        if options.replay:
            _check_replay(setting)
        if _is_for_trained_heads(draft):
            num_runs += num_heads
        else:
            with suppress(UnsoundPair):  # Such a cell is skipped later, with a warning.
                Method(models, draft, setting.sampling)  # This checks the options and the paths.
    require(
        num_runs,
        f"{options.file}: nothing would decode with the trained heads, because each [grid] has an "
        "ea-model-path or a drafter that is not a head",
    )
    require(
        num_runs <= MAX_CELLS,
        f"{options.file} has {num_runs} combinations of a head and a way to decode; the limit is "
        f"{MAX_CELLS}",
    )


def _check_replay(setting: Setting) -> None:
    """Refuse a cell that is known not to replay, before its baseline is decoded."""
    check_rule(setting.sampling)
    require(
        "self" not in drafter_names(setting.draft.drafter),
        "--drafter self runs the target, so it cannot be replayed; use a sweep without --replay",
    )


def _with_a_fixed_tree_by_default(draft: DraftOptions) -> DraftOptions:
    """Avoid the default `--tree auto`, under which a head's tau depends on the machine's timing."""
    asks_for_a_tree = draft.tree or draft.total_token
    if asks_for_a_tree or resolve(draft, is_exact=True, has_graphs=False).tree != "auto":
        return draft
    return replace(draft, tree="chain")


def _is_for_trained_heads(draft: DraftOptions) -> bool:
    """Say whether a cell drafts with a head, but does not say which."""
    names = drafter_names(draft.drafter)
    leaves_the_choice = names == ["auto"] and not draft.drafter_path
    return not draft.ea_model_path and (leaves_the_choice or any(map(is_head_drafter, names)))


class Sweep:
    """The runs of a grid.

    The constructor checks every cell, so that a mistake is reported before any run starts.
    """

    def __init__(
        self,
        models: Models,
        options: SweepOptions,
        cells: list[Cell],
        heads: Sequence[TrainedHead] = (),
    ) -> None:
        self._folder = options.folder
        self.page = check_folder(options)

        # A sweep that resumes must use the sampling with which its existing files were begun.
        existing_files = sorted(self._folder.glob("*.jsonl"))
        options = replace(
            options, sampling=models.sampling_to_resume(options.sampling, *existing_files)
        )
        if models.is_hosted:  # A server decodes plainly, so every method must be replayed.
            options = replace(options, replay=True)
        self._options = options
        self._models = models
        self._common_values = Setting(options.draft, options.sampling).values()
        self._transformers_models: dict[str, Any] = {}

        self.runs: list[Run] = []
        self.baseline_of: dict[Path, Path] = {}
        """Maps each run's answer file to its baseline's file. A baseline's file maps to itself."""
        with stage("checking the grid"):
            for cell, setting in settings(options, cells):
                if heads:
                    self._add_cell_for_heads(cell, setting, heads)
                else:
                    self._add_cell_unless_unsound(cell, setting)
        # A cell is unsound, and skipped, if its tree and its acceptance rule together would change
        # the target's distribution. At least one cell must remain.
        require(
            self.runs, f"{options.file}: every combination would change the target's distribution"
        )

    def run(self, questions: Sequence[Question], ranks: Ranks | None = None) -> list[Summary]:
        """Answer or replay the questions, write the report, and return each run's summary.

        In a distributed run, every process but rank 0 returns an empty list. The folder may hold an
        earlier sweep's answers to other questions. Those answers are kept, but they are neither
        replayed nor reported.
        """
        ranks = ranks or Ranks()
        live_runs = [run for run in self.runs if not isinstance(run, ReplayedRun)]
        replayed_methods = [run.method for run in self.runs if isinstance(run, ReplayedRun)]
        if replayed_methods and self._models.is_hosted:
            require(ranks.count == 1, "--server runs the target, so start only one process")
            features_for(replayed_methods, recordings=[])  # This checks the server's taps early.
        for _ in evaluate(live_runs, questions, ranks):  # Iterating writes the answer files.
            pass
        if ranks.rank != 0:
            return []

        asked_ids = {str(question.question_id) for question in questions}
        replays_by_baseline: dict[Path, list[ReplayedRun]] = {}
        for run in self.runs:
            if isinstance(run, ReplayedRun):
                replays_by_baseline.setdefault(self.baseline_of[run.path], []).append(run)
        for baseline, replayed_runs in replays_by_baseline.items():
            replay(replayed_runs, Source(baseline, only=asked_ids), batch_size=REPLAY_BATCH_SIZE)

        return write_report(
            files=list(self.baseline_of),
            bases=list(self.baseline_of.values()),
            known={},  # The answer files hold their questions, so no question set is needed.
            output=self.page,
            max_answers=_ANSWERS_IN_REPORT,
            only=asked_ids,
        )

    def _add_cell_for_heads(
        self, cell: Cell, setting: Setting, heads: Sequence[TrainedHead]
    ) -> None:
        """Add a cell once for each trained head, or once in all if it has another drafter."""
        draft = _with_a_fixed_tree_by_default(setting.draft)
        if not _is_for_trained_heads(draft):
            self._add_cell_unless_unsound(cell, replace(setting, draft=draft))
            return
        for head in heads:
            with_head = replace(draft, ea_model_path=str(head.folder), head=head.plugin)
            self._add_cell_unless_unsound(cell, replace(setting, draft=with_head), head)

    def _add_cell_unless_unsound(
        self, cell: Cell, setting: Setting, head: TrainedHead | None = None
    ) -> None:
        """Add a cell's runs, or skip the cell with a warning.

        `cell` holds only the values that the grid varies, and names the cell in messages. `setting`
        holds all of the cell's options. A cell is skipped if its tree and its acceptance rule
        together would change the target's distribution.
        """
        if head:
            cell = cell | {"head": head.folder.name}
        description = ", ".join(f"{name} = {value}" for name, value in cell.items())
        try:
            self._add_cell(setting, head)
        except UnsoundPair as error:
            logging.getLogger(__name__).warning("skipping %s: %s", description, error)
        except EagleError as error:
            raise EagleError(f"{self._options.file}, with {description}: {error}") from None

    def _add_cell(self, setting: Setting, head: TrainedHead | None) -> None:
        """Add the runs of a cell's baseline and of its method.

        With `--peers`, a cell that has a draft model also gets a run of transformers' assisted
        generation.
        """
        require(
            not setting.draft.adapt, "the runs of a sweep cannot share --adapt; use `eagle eval`"
        )
        # An acceptance rule that cannot be replayed must stop the sweep, so it is checked first.
        # `Method` might raise `UnsoundPair` for the same cell, which would only skip the cell.
        if self._options.replay:
            _check_replay(setting)
        draft = setting.draft
        base_class = Run
        if self._models.is_hosted:
            draft = for_a_servers_text(draft, setting.sampling)
            base_class = HostedRun
        method = Method(self._models, draft, setting.sampling)

        plain = setting.baseline()
        plain_method = Method(self._models, plain.draft, plain.sampling)
        base_path = self._add_run(base_class, plain_method, plain)
        if method.policy:  # A method without a tree policy is plain decoding, which was just added.
            run_class = ReplayedRun if self._options.replay else Run
            path = self._add_run(run_class, method, setting, head)
            self.baseline_of[path] = base_path
        if self._options.peers and method.draft_model:
            draft = replace(plain.draft, drafter="model", drafter_path=method.draft_model.name)
            path = self._add_run(AssistedRun, Method(self._models, draft, plain.sampling), plain)
            self.baseline_of[path] = base_path
        self.baseline_of[base_path] = base_path

    def _add_run(
        self,
        run_class: type[Run],
        method: Method,
        setting: Setting,
        head: TrainedHead | None = None,
    ) -> Path:
        """Add a run, unless an earlier cell added one with the same options. Return its file."""
        options = self._options
        is_peer = run_class is AssistedRun
        is_baseline = method.policy is None  # Plain decoding has no tree policy.
        is_grid_cell = not is_baseline and not is_peer
        label = "transformers-assisted" if is_peer else method.label
        name = self._name_of(f"{head.folder.name}-{label}" if head else label, setting)
        swept = setting.recorded_values() if is_grid_cell else None
        labels: dict[str, Any] = {
            "bench_name": options.questions.name,
            "published": None,  # Only a run of a paper's preset has published results.
            "swept": swept,
        }
        if head and swept:
            del swept["ea_model_path"]
            swept.pop("head", None)
            swept |= {"variant": head.variant, "training_seed": head.seed}
            labels["head_dir"] = os.path.relpath(head.folder, self._folder)
        # A sweep without --replay may write to the same folder. The suffix keeps the two sweeps'
        # file names apart.
        if run_class is ReplayedRun:
            name += "-replayed"
        name = self._unused_name(name)

        run = run_class(
            method,
            path=self._folder / f"{name}.jsonl",
            model_id=name,
            num_choices=options.num_choices,
            batch_size=options.batch_size,
            system_prompt=options.system_message,
            trace_trees=options.trace_trees and is_grid_cell,
            labels=labels,
            path_option="--output-dir",  # An error about the file tells the user to change this.
        )
        if isinstance(run, AssistedRun):
            run = replace(run, loaded_models=self._transformers_models)
        if isinstance(run, ReplayedRun) and self._models.host:
            run = replace(run, server_record=self._models.host.record)
        elif isinstance(run, ReplayedRun):
            run = replace(run, predicts=True)  # A replay has no times, so its speedup is predicted.

        for earlier_run in self.runs:
            if earlier_run.file.options == run.file.options:
                return earlier_run.path
        self.runs.append(run)
        return run.path

    def _name_of(self, label: str, setting: Setting) -> str:
        """Return a name for a run's file: the label, and then the options that the grid changed."""
        is_plain = setting.draft.drafter == "none"
        default_values = Setting().values()
        parts = [label]
        for option, value in setting.values().items():
            # A baseline resets the draft options to their defaults, which is not worth naming.
            was_reset = is_plain and value == default_values[option]
            was_changed = value != self._common_values[option] and not was_reset
            is_nonzero_temperature = option == "temperature" and value
            if (was_changed and option not in _OPTIONS_IN_LABEL) or is_nonzero_temperature:
                parts += [option, str(value)]
        return safe_file_name("-".join(parts))[:_MAX_NAME_LENGTH]

    def _unused_name(self, name: str) -> str:
        """Return `name`, with a suffix such as -2 or -3 if another run already has that name.

        Names are compared in lower case, because some file systems ignore case.
        """
        used_names = {run.model_id.lower() for run in self.runs}
        candidate = name
        number = 1
        while candidate.lower() in used_names:
            number += 1
            candidate = f"{name}-{number}"
        return candidate

"""Plan and run a sweep: each method of its grid, the baselines, and the other engines."""

import logging
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.errors import EagleError, UnsoundPair, require
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.peers.hf_generate import AssistedRun
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.options import REPLAYED_ROWS
from eagle.evaluation.replay.rounds import check_rule
from eagle.evaluation.replay.runner import ReplayedRun, replay
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.grid import grid_runs
from eagle.evaluation.report.page import check_output, write_report
from eagle.evaluation.run.grid import Cell, Setting, SweepOptions, settings
from eagle.evaluation.run.ranks import Ranks
from eagle.evaluation.run.runner import Run, evaluate
from eagle.models.loaded import Models

_IN_THE_LABEL = ("drafter", "tree", "schedule", "accept", "ea_model_path", "drafter_path")
_LONGEST_NAME = 180
_SHOWN_ANSWERS = 4  # The report shows only this many answers of each run.


class SweepRuns(list[Summary]):
    """The `stats` of a grid's runs. Its baselines and the other engines' runs stand apart."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        super().__init__(grid_runs(summaries))
        others = [run for run in summaries if run["swept"] is None]
        self.baselines = [run for run in others if run["plain"]]
        self.peers = [run for run in others if not run["plain"]]


class Sweep:
    """The constructor checks every cell of the grid before any of them runs."""

    def __init__(self, models: Models, options: SweepOptions, cells: list[Cell]) -> None:
        self._options, self._folder = options, options.output_dir or Path(options.file.stem)
        require(
            self._folder.is_dir() or not self._folder.exists(),
            f"--output-dir {self._folder} is a file",
        )
        self.page = self._folder / "report.html"
        check_output(self.page)
        stored = sorted(self._folder.glob("*.jsonl"))
        options = replace(options, sampling=models.as_begun(options.sampling, *stored))
        self._models, self._stock = models, dict[str, Any]()
        self._common = Setting(options.draft, options.sampling).values()
        self.runs: list[Run] = []
        self.bases: dict[Path, Path] = {}  # It maps each answer file to its baseline.
        for cell, setting in settings(options, cells):
            described = ", ".join(f"{name} = {value}" for name, value in cell.items())
            try:
                self._add_cell(setting)
            except UnsoundPair as error:
                logging.getLogger(__name__).warning("skipping %s: %s", described, error)
            except EagleError as error:
                raise EagleError(f"{options.file}, with {described}: {error}") from None
        require(
            self.runs, f"{options.file}: every combination would change the target's distribution"
        )

    def run(self, questions: Sequence[Question], ranks: Ranks | None = None) -> list[Summary]:
        """Answer or replay, and write the report. Only the first rank returns the statistics.

        The folder may hold more answers, from an earlier sweep. They are kept, but they are
        neither replayed nor reported.
        """
        asked = {str(question.question_id) for question in questions}
        ranks = ranks or Ranks()
        live = [run for run in self.runs if not isinstance(run, ReplayedRun)]
        deque(evaluate(live, questions, ranks), maxlen=0)
        if ranks.rank:
            return []
        replayed = [run for run in self.runs if isinstance(run, ReplayedRun)]
        for base in dict.fromkeys(self.bases[run.path] for run in replayed):
            own = [run for run in replayed if self.bases[run.path] == base]
            replay(own, Source(base, only=asked), REPLAYED_ROWS)
        files, bases = list(self.bases), list(self.bases.values())
        return write_report(files, bases, {}, self.page, _SHOWN_ANSWERS, only=asked)

    def _add_cell(self, setting: Setting) -> None:
        require(
            not setting.draft.adapt, "the runs of a sweep cannot share --adapt; use `eagle eval`"
        )
        if self._options.replay:  # This comes first, because an unsound pair would be skipped.
            check_rule(setting.sampling)
        method = Method(self._models, setting.draft, setting.sampling)
        plain = setting.baseline()
        base = self._add(Run, Method(self._models, plain.draft, plain.sampling), plain)
        if method.policy:
            kind = ReplayedRun if self._options.replay else Run
            self.bases[self._add(kind, method, setting)] = base
        if self._options.peers and method.draft_model:
            method = Method(
                self._models,
                replace(plain.draft, drafter="model", drafter_path=method.draft_model.name),
                plain.sampling,
            )
            self.bases[self._add(AssistedRun, method, plain)] = base
        self.bases[base] = base

    def _add(self, kind: type[Run], method: Method, setting: Setting) -> Path:
        """Return the run's file. A run that two cells ask for is made once."""
        options, assisted = self._options, kind is AssistedRun
        name = self._name("transformers-assisted" if assisted else method.label, setting, kind)
        swept = setting.given() if method.policy and not assisted else None
        run = kind(
            method,
            self._folder / f"{name}.jsonl",
            name,
            options.num_choices,
            options.batch_size,
            options.system_message,
            trace_trees=options.trace_trees and bool(method.policy) and not assisted,
            labels={"bench_name": options.questions.name, "published": None, "swept": swept},
            path_option="--output-dir",
        )
        if isinstance(run, AssistedRun):
            run = replace(run, loaded=self._stock)
        if isinstance(run, ReplayedRun):
            run = replace(run, predicts=True)
        for other in self.runs:
            if other.file.options == run.file.options:
                return other.path
        self.runs.append(run)
        return run.path

    def _name(self, label: str, setting: Setting, kind: type[Run]) -> str:
        """Return the label, followed by the options in which the run differs from the others."""
        plain = setting.draft.drafter == "none"
        defaults = Setting().values()
        parts = [label]
        for name, value in setting.values().items():
            varies = value != self._common[name] and not (plain and value == defaults[name])
            if (varies and name not in _IN_THE_LABEL) or (name == "temperature" and value):
                parts += [name, str(value)]
        name = re.sub(r"[^A-Za-z0-9.+]+", "-", "-".join(parts)).strip("-")[:_LONGEST_NAME]
        if kind is ReplayedRun:  # A live sweep may use the same folder.
            name += "-replayed"
        taken = {run.model_id.lower() for run in self.runs}
        names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 3)))
        return next(each for each in names if each.lower() not in taken)

"""Split a run's questions into groups, and compute the figures of each group.

The figures are statistics such as tau and the speedup. A choice is one of several separately
sampled answers to the same question.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any

from eagle.evaluation.analysis.figures import Figures, PairedQuestion, group_figures
from eagle.evaluation.analysis.run_log import QuestionLog
from eagle.evaluation.answers.schema import EVALUATION_ROLLOUTS
from eagle.evaluation.questions.sets import TASKS

_MAX_STRETCHES = 20
_QUESTIONS_PER_STRETCH = 10
_MAX_STEP_STRETCHES = 50
_FIGURES_WITH_SPREAD = ("tau", "accuracy", "speedup", "tokens_per_second")


def per_task(questions: Sequence[PairedQuestion]) -> dict[str, Figures]:
    """Return the figures of each Spec-Bench task, in Spec-Bench's order."""
    figures = _per_group(questions, lambda log: log.task)
    return {task: figures[task] for task in TASKS if task in figures}


def per_category(questions: Sequence[PairedQuestion]) -> dict[str, Figures]:
    return _per_group(questions, lambda log: log.category)


def per_temperature(questions: Sequence[PairedQuestion]) -> dict[str, Figures]:
    """Return the figures of a server's requests at each temperature."""
    return _per_group(questions, lambda log: f"{log.temperature or 0:g}")


def per_turn(questions: Sequence[PairedQuestion]) -> list[Figures]:
    """Return the figures of all the first turns, then of all the second turns, and so on."""
    groups = defaultdict(list)
    for run_log, base_log in questions:
        for turn in run_log.turns:
            base_turn = base_log.only_turns({turn}) if base_log else None
            groups[turn].append(PairedQuestion(run_log.only_turns({turn}), base_turn))
    return [{"turn": turn + 1, **group_figures(groups[turn])} for turn in sorted(groups)]


def per_choice(questions: Sequence[PairedQuestion]) -> list[Figures]:
    """Return the figures of all the first choices, then of all the second choices, and so on."""
    groups = defaultdict(list)
    for run_log, base_log in questions:
        for choice in run_log.choices:
            base_choice = None
            if base_log:
                # If the baseline lacks this choice, its first choice is used instead.
                base_choice = base_log.only_choice(choice if choice in base_log.choices else 0)
            groups[choice].append(PairedQuestion(run_log.only_choice(choice), base_choice))
    return [{"choice": choice, **group_figures(groups[choice])} for choice in sorted(groups)]


def over_time(questions: Sequence[PairedQuestion]) -> list[Figures]:
    """Return the figures of consecutive stretches of the file, to show how a drafter learns.

    A stretch has about `_QUESTIONS_PER_STRETCH` questions. A short file is still cut in two, and a
    long file is cut into at most `_MAX_STRETCHES` stretches.
    """
    num_questions = len(questions)
    num_stretches = max(2, num_questions // _QUESTIONS_PER_STRETCH)
    num_stretches = min(num_stretches, num_questions, _MAX_STRETCHES)
    boundaries = [num_questions * index // num_stretches for index in range(num_stretches + 1)]
    return [
        {"start": start, "end": end, **group_figures(questions[start:end])}
        for start, end in pairwise(boundaries)
    ]


def per_step(questions: Sequence[PairedQuestion]) -> list[Figures]:
    """Return the figures of an RL run's training rollouts at each step. Other files have none.

    A long run is cut into `_MAX_STEP_STRETCHES` stretches of consecutive steps.
    """
    groups = defaultdict(list)
    for question in questions:
        if question.run.step is not None and question.run.category != EVALUATION_ROLLOUTS:
            groups[question.run.step].append(question)

    steps = sorted(groups)
    steps_per_stretch = max(1, math.ceil(len(steps) / _MAX_STEP_STRETCHES))
    figures = []
    for start in range(0, len(steps), steps_per_stretch):
        stretch = steps[start : start + steps_per_stretch]
        group = [question for step in stretch for question in groups[step]]
        figures.append({"step": stretch[0], "last_step": stretch[-1], **group_figures(group)})
    return figures


def spread(repeats: Sequence[Figures]) -> Figures:
    """Return the mean and the sample standard deviation of each main figure over some repeats.

    The repeats are the choices of one run, or runs that differ only in their seed.
    """
    result: Figures = {"count": len(repeats)}
    for name in _FIGURES_WITH_SPREAD:
        values: list[Any] = [repeat.get(name) for repeat in repeats]
        if None not in values:
            deviation = stdev(values) if len(values) > 1 else None
            result[name] = {"mean": fmean(values), "deviation": deviation}
    return result


def _per_group(
    questions: Sequence[PairedQuestion], group_of: Callable[[QuestionLog], str | None]
) -> dict[str, Figures]:
    """Return the figures of each group, by the name that `group_of` gives to its questions.

    If the run gives no name for a question, the baseline's name for it is used. This happens with
    upstream EAGLE's files, which have no categories.
    """
    groups = defaultdict(list)
    for question in questions:
        name = group_of(question.run)
        if not name and question.base:
            name = group_of(question.base)
        if name:
            groups[name].append(question)
    return {name: group_figures(group) for name, group in groups.items()}

"""Pool the runs that differ only in their training seed, and compare the resulting variants.

Two heads from one recipe can differ by as much as two recipes do. So a variant's figure is the mean
over its seeds, and its interval covers both the seeds and the questions. `variants.py` finds the
variants, and `seed_noise.py` holds the statistics.

Those statistics need one number for each seed and question, but tau is a ratio of sums over the
questions. The jackknife bridges that gap. A question's *pseudo-value* is the run's figure, plus how
much that figure depends on the question. For a plain mean, it is just the question's own value.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import CONFIDENCE, leave_each_out
from eagle.evaluation.analysis.figures import Figures, PairedQuestion, rates, totals_for_rates
from eagle.evaluation.analysis.judging import scorer_name
from eagle.evaluation.analysis.learning_curves import learning_curve
from eagle.evaluation.analysis.metrics import pool
from eagle.evaluation.analysis.run_log import RunLog, read_run
from eagle.evaluation.analysis.run_pairs import find_baseline
from eagle.evaluation.analysis.seed_noise import (
    Estimate,
    Table,
    estimate_difference,
    estimate_mean,
    significant_by_holm,
)
from eagle.evaluation.analysis.summary import File, Summary, questions_to_summarize
from eagle.evaluation.analysis.variants import QuestionKey, SeedRun, Variant, group_into_variants
from eagle.evaluation.questions.reader import Question, look_up_questions

POOLED_FIGURES = ("tau", "speedup", "predicted_speedup", "tokens_per_second", "accuracy")
COMPARED_FIGURES = ("tau", "speedup")
TOO_FEW_SEEDS = "too few seeds to tell"
COULD_BE_CHANCE = "could be chance"
WITHIN_NOISE = "within noise"
ONE_HEAD = "it has one head, so its intervals cover only the choice of questions"

_POSSIBLE_VALUES = {"tau": (1.0, math.inf), "accuracy": (0.0, 1.0)}

_TurnsByQuestion = dict[QuestionKey, set[int]]  # These are the turns that a figure covers.


def pool_seeds(
    *files: File,
    base: File | None = None,
    versus: File | None = None,
    bench_name: str | None = None,
    question_file: File | None = None,
    scorer: Any = "auto",
) -> list[Summary]:
    """Return a summary for each variant, as `eagle stats FILES --pool-seeds --json` prints them.

    A variant is one recipe for training a head, decoded in one way. Its runs differ only in their
    seeds. Runs of plain decoding are left out.

    ```python
    for variant in pool_seeds(*Path("ablation").glob("*.jsonl")):
        print(variant["label"], variant["seeds"], variant["tau"], variant["intervals"]["tau"])
    ```

    Args:
        *files: The answer files of all the variants and seeds.
        base: A baseline's answers to the same questions, which adds the `speedup`. The default is
            the baseline that `--paired` wrote for each run, if there is one.
        versus: An answer file of the variant to compare the others with. The default is the first
            variant that has several seeds.
        bench_name: The name of the question set, as in `stats`.
        question_file: The question set as a file, in place of `bench_name`.
        scorer: How to judge the answers that have a reference, as in `score`.

    Returns:
        A dictionary for each variant. `seeds` counts its heads, and `tau` is the mean over them.
        `intervals` holds 95% intervals over both seeds and questions. `difference` compares the
        variant with another, and has a verdict. The manual's page on metrics defines every key.
    """
    known_questions = look_up_questions(bench_name, question_file)
    return variants_of(files, [base] * len(files), known_questions, scorer, versus=versus)


def variants_of(
    files: Sequence[File],
    bases: Sequence[File | None],
    known_questions: Mapping[str, Question],
    scorer: Any = "auto",
    only_question_ids: Collection[str] | None = None,
    versus: File | None = None,
) -> list[Summary]:
    """Summarize the variants among `files`. The arguments are those of `summary.stats_of`."""
    scorer = scorer_name(scorer)
    base_by_file = {Path(file): base for file, base in zip(files, bases, strict=True)}
    if versus is not None and Path(versus).resolve() not in map(Path.resolve, base_by_file):
        base_by_file[Path(versus)] = None
    baselines = {
        base: read_run(Path(base), known_questions, scorer, only_question_ids)
        for base in dict.fromkeys(bases)
        if base is not None
    }

    runs = []
    for file, base in base_by_file.items():
        log = read_run(file, known_questions, scorer, only_question_ids)
        if not log.is_plain:
            baseline = find_baseline(log, known_questions) if base is None else baselines[base]
            runs.append(_as_seed_run(log, baseline))
    require(runs, "there is nothing to pool; give the answer files of runs that have a drafter")

    variants = group_into_variants(runs)
    summaries = [_summarize(variant) for variant in variants]
    for variant, summary in zip(variants, summaries, strict=True):
        summary["notes"] += _notes_on_depth(variant, variants)
    for reference, others in _comparisons(variants, versus):
        differences = _compare([variants[index] for index in others], reference)
        for index, difference in zip(others, differences, strict=True):
            summaries[index]["difference"] = difference
    return summaries


def _as_seed_run(log: RunLog, baseline: RunLog | None) -> SeedRun:
    questions, notes = questions_to_summarize(log, baseline)
    by_key = {(pair.run.question_id, pair.run.question_digest): pair for pair in questions}
    return SeedRun(log, by_key, list(notes))


# The functions below summarize one variant.


def _summarize(variant: Variant) -> Summary:
    turns = _shared_turns(variant.runs)
    require(turns, f"the runs of {variant.label} have no answered turn in common")
    first_run = variant.runs[0]
    first_line = first_run.log.reader.first
    tables = _pseudo_values(variant, turns)

    per_seed = []
    for row, (seed, runs) in enumerate(variant.runs_by_seed.items()):
        per_seed.append(
            {
                "seed": seed,
                "files": [str(run.log.reader.path) for run in runs],
                **{name: float(table[row].mean()) for name, table in tables.items()},
                "learning_curve": learning_curve(runs[0]),
            }
        )
    return {
        "label": variant.label,
        "variant": variant.name,
        "decoding": variant.decoding,
        "bench_name": first_line.bench_name,
        "lossy": first_line.is_lossy,
        "learning": first_line.learns,
        "approximate": any(run.log.approximate for run in variant.runs),
        "seeds": len(per_seed),
        "lacks_seeds": variant.lacks_seeds,
        **_figures(tables, turns),
        "per_task": _per_group(variant, turns, "task"),
        "per_category": _per_group(variant, turns, "category"),
        "per_seed": per_seed,
        "difference": None,
        "notes": _notes(variant, turns),
    }


def _shared_turns(runs: Sequence[SeedRun]) -> _TurnsByQuestion:
    """Return the turns that every one of `runs` has answered."""
    shared = {}
    for key in sorted(runs[0].questions, key=lambda key: key[0]):
        if all(key in run.questions for run in runs):
            turns = set.intersection(*(run.questions[key].run.turns for run in runs))
            if turns:
                shared[key] = turns
    return shared


def _pseudo_values(variant: Variant, turns: _TurnsByQuestion) -> dict[str, Table]:
    """Return a table [seeds, questions] for each figure that all the variant's runs have.

    The mean of a row is that seed's figure.
    """
    has_baselines = all(pair.base for run in variant.runs for pair in run.questions.values())
    rows: dict[str, list[Any]] = {name: [] for name in POOLED_FIGURES}
    for runs in variant.runs_by_seed.values():
        # A head's runs under several sampling seeds are added up, question by question.
        totals_by_run = [totals_for_rates(_answers_to(turns, run, has_baselines)) for run in runs]
        totals = [
            [pool(repeats) for repeats in zip(*totals_of_one_kind, strict=True)]
            for totals_of_one_kind in zip(*totals_by_run, strict=True)
        ]
        whole = rates(*map(pool, totals))
        without_each = rates(*leave_each_out(*totals)) if len(turns) > 1 else whole

        for name in POOLED_FIGURES:
            if whole.get(name) is not None:
                left_out = np.atleast_1d(without_each[name])
                influence = (len(turns) - 1) * (left_out.mean() - left_out)
                # A figure that rests on a single question is undefined without that question.
                rows[name].append(whole[name] + np.nan_to_num(influence))

    num_seeds = len(variant.runs_by_seed)
    return {name: np.array(table) for name, table in rows.items() if len(table) == num_seeds}


def _answers_to(turns: _TurnsByQuestion, run: SeedRun, with_baseline: bool) -> list[PairedQuestion]:
    questions = []
    for key, kept_turns in turns.items():
        log, base_log = run.questions[key]
        kept_base = base_log.only_turns(kept_turns) if base_log and with_baseline else None
        questions.append(PairedQuestion(log.only_turns(kept_turns), kept_base))
    return questions


def _figures(tables: Mapping[str, Table], turns: _TurnsByQuestion) -> Figures:
    """Return the mean of each table, and its interval. A single question gives no intervals."""
    figures: Figures = {"questions": len(turns), "tau": None}
    intervals = {}
    for name, table in tables.items():
        figures[name] = float(table.mean())
        intervals[name] = _interval_of(name, table) if len(turns) > 1 else None
    return figures | {"intervals": intervals}


def _interval_of(figure: str, table: Table) -> list[float]:
    """Return a figure's interval, without the values that the figure cannot have."""
    lowest, highest = _POSSIBLE_VALUES.get(figure, (0.0, math.inf))
    low, high = estimate_mean(table).interval
    return [max(low, lowest), min(high, highest)]


def _per_group(variant: Variant, turns: _TurnsByQuestion, attribute: str) -> dict[str, Figures]:
    """Return the figures of each group of questions that share a value of `attribute`."""
    groups: dict[str, _TurnsByQuestion] = {}
    for key, question_turns in turns.items():
        name = getattr(variant.runs[0].questions[key].run, attribute)
        if name:
            groups.setdefault(name, {})[key] = question_turns
    return {name: _figures(_pseudo_values(variant, group), group) for name, group in groups.items()}


def _notes(variant: Variant, turns: _TurnsByQuestion) -> list[str]:
    notes = [note for run in variant.runs for note in run.notes]
    num_left_out = len({key for run in variant.runs for key in run.questions}) - len(turns)
    if num_left_out:
        notes.append(f"questions that some of its runs lack are left out: {num_left_out}")

    if variant.lacks_seeds:
        notes.append(ONE_HEAD)
        if variant.runs[0].training_seed is None and not variant.runs[0].swept:
            notes.append("its file does not say how that head was trained, so it cannot be pooled")
    if variant.is_ambiguous:
        notes.append(
            "two heads record the same options and seed but have other weights, so the heads with "
            "those options are not pooled"
        )
    weights = [runs[0].head_weights for runs in variant.runs_by_seed.values()]
    if len(set(weights)) < len(weights):
        notes.append(
            "some of its seeds gave the same weights, as they do if training keeps the head that "
            "it started from"
        )
    return list(dict.fromkeys(notes))


def _notes_on_depth(variant: Variant, variants: Sequence[Variant]) -> list[str]:
    """Warn if the variant's tree was cut, because its head drafts fewer levels than the others."""
    deepest = max(other.levels for other in variants if other.decoding == variant.decoding)
    if not 0 < variant.levels < deepest:
        return []
    return [f"it drafts only {variant.levels} levels, where others beside it draft {deepest}"]


# The functions below compare variants.


def _comparisons(
    variants: Sequence[Variant], versus: File | None
) -> list[tuple[Variant, list[int]]]:
    """Return each reference, with the indices of the variants that are compared with it.

    Variants are compared within one way of decoding. If they all have the same drafter, their ways
    of decoding are compared instead.
    """
    chosen = None if versus is None else _variant_with_file(variants, Path(versus))
    all_have_one_name = len({variant.name for variant in variants}) == 1
    groups: dict[str, list[int]] = {}
    for index, variant in enumerate(variants):
        groups.setdefault("" if all_have_one_name else variant.decoding, []).append(index)

    def preference(variant: Variant) -> tuple[bool, bool, bool]:
        has_the_chosen_name = chosen is not None and variant.name == chosen.name
        return variant is chosen, has_the_chosen_name, len(variant.runs_by_seed) > 1

    comparisons = []
    for indices in groups.values():
        reference = max((variants[index] for index in indices), key=preference)
        others = [
            index
            for index in indices
            if variants[index] is not reference
            and len(_shared_turns(variants[index].runs + reference.runs)) > 1
        ]
        comparisons.append((reference, others))
    return comparisons


def _variant_with_file(variants: Sequence[Variant], file: Path) -> Variant:
    matching = [
        variant
        for variant in variants
        if any(run.log.reader.path.samefile(file) for run in variant.runs)
    ]
    require(matching, f"--versus {file} is plain decoding; give it as --base to get speedups")
    return matching[0]


def _compare(variants: Sequence[Variant], reference: Variant) -> list[Summary]:
    """Return each variant's paired difference from `reference`, with a verdict on each figure."""
    differences: list[Summary] = []
    tables = []
    for variant in variants:
        turns = _shared_turns(variant.runs + reference.runs)
        tables.append((_pseudo_values(variant, turns), _pseudo_values(reference, turns)))
        differences.append(
            {
                "versus": reference.label,
                "questions": len(turns),
                "same_seeds": variant.runs_by_seed.keys() == reference.runs_by_seed.keys(),
                "intervals": {},
                "verdicts": {},
            }
        )

    for figure in COMPARED_FIGURES:
        key = f"{figure}_difference"
        estimates: dict[int, Estimate] = {}
        for index, (own_tables, reference_tables) in enumerate(tables):
            if figure not in own_tables or figure not in reference_tables:
                continue
            first = own_tables[figure]
            second = reference_tables[figure]
            difference = differences[index]
            difference[key] = float(first.mean() - second.mean())
            if _has_unknown_noise(variants[index], reference):
                difference["intervals"][key] = None
                difference["verdicts"][key] = TOO_FEW_SEEDS
                continue

            estimate = estimate_difference(first, second, same_seeds=difference["same_seeds"])
            estimates[index] = estimate
            difference["intervals"][key] = estimate.interval
            difference["verdicts"][key] = _verdict_if_not_significant(estimate, first, second)

        p_values = [estimate.p_value for estimate in estimates.values()]
        for index, is_significant in zip(estimates, significant_by_holm(p_values), strict=True):
            if is_significant:
                direction = "higher" if estimates[index].mean > 0 else "lower"
                differences[index]["verdicts"][key] = direction
    return differences


def _has_unknown_noise(first: Variant, second: Variant) -> bool:
    """Say whether a difference may come from the luck of a recipe that was trained only once.

    A recipe with several seeds can still be compared with a fixed head, such as the one that it
    fine-tunes.
    """
    single_heads = [variant for variant in (first, second) if variant.lacks_seeds]
    if any(len(variant.runs_by_seed) > 1 for variant in (first, second)):
        return not all(variant.is_point_of_comparison for variant in single_heads)
    return bool(single_heads)


def _verdict_if_not_significant(estimate: Estimate, first: Table, second: Table) -> str:
    """Say why a difference between two tables of pseudo-values proves nothing."""
    level = 1 - CONFIDENCE
    if estimate.p_value < level:  # It would count if it were the only comparison.
        return COULD_BE_CHANCE
    # If these particular heads do differ, then only the seeds' noise stands in the way.
    of_these_heads = estimate_mean((first.mean(0) - second.mean(0))[None])
    return TOO_FEW_SEEDS if of_these_heads.p_value < level else WITHIN_NOISE

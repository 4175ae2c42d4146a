"""The statistics of an answer file, alone or against a baseline."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from eagle.errors import require, some_of
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.breakdowns import BREAKDOWNS, breakdowns
from eagle.evaluation.analysis.cached_prompts import cache_notes, timed_alike
from eagle.evaluation.analysis.diagnosis import diagnose, doubt_baseline
from eagle.evaluation.analysis.judging import describe_accuracy
from eagle.evaluation.analysis.metrics import ENDINGS, Totals, pool, ratio, shares
from eagle.evaluation.analysis.run_log import (
    QuestionLog,
    RunLog,
    count_scorers,
    other_questions,
    own_baseline,
    pair_runs,
    read_run,
)
from eagle.evaluation.analysis.served import latency, plain_request_notes, plain_requests
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.reader import Question, look_up
from eagle.evaluation.questions.sets import TASKS
from eagle.registry import NamedObject, check_name

LOSSY_NOTE = (
    "this run is lossy: its acceptance rule does not keep the target's distribution, so its tau "
    "and speed are not comparable with a lossless rule's"
)
_RULE_NOTES = {
    "exact": "these drafts were accepted under --accept exact; upstream EAGLE's figures at a "
    "temperature come from --accept rejection, which accepts at another rate",
} | {
    name: f"--accept {name} keeps the target's distribution, but not plain sampling's tokens"
    for name in ("rejection", "block")
}
_LEARNING_NOTE = "the drafter learnt from earlier answers, so these figures depend on their order"
_STRETCHES, _STRETCH = 20, 10  # The most stretches over time, and the usual questions in one.
_OFTEN_PAUSED = 0.1  # A note says so if drafting was paused in a larger share of the rounds.
GROUPINGS = (*BREAKDOWNS, "choice")
File = str | PathLike[str]
Summary = dict[str, Any]
_Row = Sequence[QuestionLog]  # One question's log in the run, and in its baseline if there is one.


def stats(
    file: File,
    base: File | None = None,
    *,
    bench_name: str | None = None,
    question_file: File | None = None,
    by: str | Sequence[str] = (),
    scorer: Any = "auto",
) -> Summary:
    """Return what `eagle stats FILE [--base BASE] --json` prints.

    docs/reference/metrics.md defines the keys. `bench_name` or `question_file` gives the
    categories for a
    file that has none. `by` names further breakdowns (docs/how-to/analysis.md).
    """
    known = look_up(bench_name, None if question_file is None else Path(question_file))
    return stats_of([file], [base], known, [by] if isinstance(by, str) else by, scorer)[0]


def stats_of(
    files: Sequence[File],
    bases: Sequence[File | None],
    known: Mapping[str, Question],
    by: Sequence[str] = (),
    scorer: Any = "auto",
    only: Collection[str] | None = None,
) -> list[Summary]:
    """`bases` holds each file's baseline. With None, a file that has its own is paired with it.

    With `only`, the figures cover just the questions that have these ids.
    """
    require({*by} <= {*GROUPINGS, "all"}, f"--by must be {', '.join(GROUPINGS)} or all")
    scorer, given = as_scorer(scorer), (base for base in dict.fromkeys(bases) if base is not None)
    read = {base: read_run(Path(base), known, scorer, only) for base in given}
    summaries, sets = [], list[RunLog]()
    by_method = defaultdict[str, dict[object, Summary]](dict)
    for file, base in zip(files, bases, strict=True):
        run = read_run(Path(file), known, scorer, only)
        summary = _summarize(run, own_baseline(run, known) if base is None else read[base], by)
        # Another program's file may hold the same questions without their texts or ids.
        first = next((each for each in sets if not other_questions(run, each)), run)
        sets += [run] if first is run else []
        summaries.append(summary := summary | {"question_set": first.question_set})
        options = run.reader.first.options
        method = repr((sorted((options | {"seed": 0}).items()), first.question_set))
        by_method[method].setdefault(repr(options.get("seed")), summary)
    for seeds in (list(each.values()) for each in by_method.values() if len(each) > 1):
        for summary in seeds:
            summary["over_seeds"] = _spread(seeds)
    return summaries


def as_scorer(scorer: Any) -> str:
    name = scorer if isinstance(scorer, str) else NamedObject.of(scorer)
    check_name("scorer", name, "auto")
    return name


def _summarize(run: RunLog, baseline: RunLog | None, by: Sequence[str]) -> Summary:
    first, notes = run.reader.first, [*run.notes]
    rows: Sequence[_Row] = [[each] for each in run.questions.values() if each.tallies]
    if baseline:
        rows, pairing_notes = pair_runs(run, baseline)
        notes += baseline.notes + pairing_notes + cache_notes(rows)
    own_totals = pool(own.tally() for own, *_ in rows)

    def grouped(key: Callable[[QuestionLog], str | None]) -> dict[str, Summary]:
        groups = defaultdict(list)
        for row in rows:
            if name := next(filter(None, map(key, row)), None):
                groups[name].append(row)
        return {name: _figures(group) for name, group in groups.items()}

    per_task = grouped(lambda question: question.task)
    temperatures = sorted({own.temperature for own, *_ in rows if own.temperature is not None})
    temperature = temperatures[0] if temperatures else first.options.get("temperature")
    is_mixed = len(temperatures) > 1
    published = first.run and first.run.published
    is_automatic = first.tree is not None and first.tree.sized_by_cost
    summary = {
        "file": str(run.reader.path),
        "model_id": first.model_id,
        "turns": sum(len(row[0].tallies) for row in rows),
        "failed_turns": run.failed_turns,
        "lossy": first.is_lossy,
        "learning": first.learns,
        "replayed": first.replay is not None,
        "approximate": run.approximate,
        "bench_name": first.bench_name,
        "given_name": _given_name(first),
        "swept": first.run and first.run.swept,
        "accept": first.options.get("accept") if first.tree else None,
        "plain": run.is_plain,
        "temperature": None if is_mixed else temperature,
        "alpha_kind": _alpha_kind(first),
        "automatic_tree": is_automatic,
        "already_calibrated": is_automatic and not _has_graphs(first),
        "paused_rounds": own_totals.undrafted_rounds if is_automatic else None,
        "conditions": _conditions(first, "mixed" if is_mixed else temperature),
        "target_fingerprint": first.options.get("target_fingerprint"),
        **_figures(rows),
        "accepted_by_source": dict(run.earned.most_common()) or None,
        "latency": latency(run.questions.values()),
        "plain_requests": plain_requests(run),
        "per_task": {task: per_task[task] for task in TASKS if task in per_task},
        "per_category": grouped(lambda question: question.category),
        "per_temperature": grouped(lambda each: f"{each.temperature or 0:g}") if is_mixed else {},
        "per_turn": _per_turn(rows),
        "published": published.model_dump() if published else None,
        "notes": list(
            dict.fromkeys(_sampling_notes(first, temperatures) + notes + _limits(first, own_totals))
        ),
    }
    if "accuracy" in summary:
        summary["scorers"] = count_scorers(row[0] for row in rows)
        summary["notes"].append(describe_accuracy(summary))
    summary |= _further_groups(run, rows, by)
    if first.learns:
        summary |= {"learning_time": own_totals.learning_time, "over_time": _over_time(rows)}
        apart = f"; learning took {own_totals.learning_time:.1f} s, which no speed includes"
        summary["notes"].append(_LEARNING_NOTE + apart * bool(own_totals.learning_time))
    summary["notes"] += _replay_notes(run, own_totals)
    summary["notes"] += plain_request_notes(run)
    if is_automatic and own_totals.undrafted_rounds > _OFTEN_PAUSED * own_totals.rounds:
        summary["notes"].append(
            f"--tree auto paused drafting in {own_totals.undrafted_rounds} of "
            f"{own_totals.rounds} rounds, and each of those counts in tau with one token"
        )
    if baseline:
        timed, timed_base = map(pool, _timed_arms(rows))
        launches = [(ours.launch_id, theirs.launch_id) for ours, theirs in rows]
        interleaved = all(a == b for a, b in launches) if all(map(all, launches)) else None
        interleaved = None if first.replay or baseline.reader.first.replay else interleaved
        summary |= {
            "base_file": str(baseline.reader.path),
            "identical_questions": sum(ours.same_output(theirs) for ours, theirs in rows),
            "interleaved": interleaved,
            "diagnosis": diagnose(timed, timed_base, first.tree, first.options),
            "warnings": doubt_baseline(timed, timed_base, [first, baseline.reader.first]),
        }
        if interleaved is False:
            summary["notes"].append(
                "the runs were not interleaved, so changes in the machine's speed affect the "
                "speedup; use `eagle eval --paired`"
            )
    return summary


def _further_groups(run: RunLog, rows: Sequence[_Row], by: Sequence[str]) -> Summary:
    """`all` stands for those that the file allows."""
    found, wanted = {}, GROUPINGS if "all" in by else by
    if {*wanted} & {*BREAKDOWNS}:
        turns = {row[0].key: row[0].turns for row in rows}
        longest_round = len(pool(row[0].tally() for row in rows).lengths or ())
        found = breakdowns(run.reader.path, turns, wanted, longest_round, required="all" not in by)
    if "choice" in wanted:
        groups = defaultdict(list)
        for row in rows:
            for choice in row[0].choices:
                # A baseline may have fewer choices, and then its first stands for the others.
                logs = [log.of_choice(choice if choice in log.choices else 0) for log in row]
                groups[choice].append(logs)
        choices = [{"choice": n, **_figures(groups[n])} for n in sorted(groups)]
        found |= {"per_choice": choices, "over_choices": _spread(choices)}
    return found


def _spread(repeats: Sequence[Summary]) -> Summary:
    """Return the mean and the sample's standard deviation of each main figure."""
    found: Summary = {"count": len(repeats)}
    for name in ("tau", "accuracy", "speedup", "tokens_per_second"):
        values: list[Any] = [each.get(name) for each in repeats]
        if None not in values:
            deviation = stdev(values) if len(values) > 1 else None
            found[name] = {"mean": fmean(values), "deviation": deviation}
    return found


def _over_time(questions: Sequence[_Row]) -> list[Summary]:
    """Return the figures of consecutive stretches of the file."""
    count = len(questions)
    stretches = min(_STRETCHES, max(min(count, 2), count // _STRETCH))
    ends = [count * number // stretches for number in range(stretches + 1)]
    return [{"start": a, "end": b, **_figures(questions[a:b])} for a, b in pairwise(ends)]


def _per_turn(rows: Sequence[_Row]) -> list[Summary]:
    groups = defaultdict(list)
    for row in rows:
        for turn in row[0].turns:
            groups[turn].append([question.only({turn}) for question in row])
    return [{"turn": turn + 1, **_figures(groups[turn])} for turn in sorted(groups)]


def _figures(questions: Sequence[_Row]) -> Summary:
    """Return the figures of a group of questions."""
    arms = [[log.tally() for log in arm] for arm in zip(*questions, strict=True)]
    timed_arms = _timed_arms(questions) if len(arms) > 1 else []
    own, *others = map(pool, arms + timed_arms)
    rates = _rates(own, *others)
    phases = own.phase_times
    drawn = _rates(*resample(*arms, *timed_arms)) if len(questions) > 1 else {}
    resampled = {name: drawn.get(name) for name in rates}
    return {
        "questions": len(questions),
        "rounds": own.rounds,
        "new_tokens": own.new_tokens,
        "wall_time": own.wall_time,
        "cached_share": own.cached_share,
        **rates,
        **judged_counts(*arms),
        "intervals": {name: interval(values) for name, values in resampled.items()},
        "alpha": list(own.alpha) if _has_alpha(own) else None,
        "alpha_num": list(own.alpha_num) if _has_alpha(own) else None,
        "accept_length_counts": None if own.lengths is None else list(own.lengths),
        "draft_endings": own.endings and dict(zip(ENDINGS, own.endings, strict=True)),
        "time_shares": phases and shares(own.prompt_times | phases),
        "round_shares": phases and shares(phases),
    }


def judged_counts(questions: Sequence[Totals], base: Sequence[Totals] = ()) -> Summary:
    """Return what a group's accuracy covers. A group that has no accuracy has none of these."""
    judged = [question for question in questions if question.scored_turns]
    if not judged:
        return {}
    totals = pool(judged)
    counts = {
        "scored_questions": len(judged),
        "scored_turns": totals.scored_turns,
        "cut_turns": totals.cut_turns,
    }
    if any(question.scored_turns for question in base):
        counts["base_cut_turns"] = pool(base).cut_turns
    return counts


def _timed_arms(pairs: Sequence[_Row]) -> list[list[Totals]]:
    """Return each question's totals in the run and in its baseline, with comparable times."""
    alike = [timed_alike(*pair) for pair in pairs]
    return [[log.tally() for log in arm] for arm in zip(*alike, strict=True)]


def _rates(
    own: Totals,
    base: Totals | None = None,
    timed: Totals | None = None,
    timed_base: Totals | None = None,
) -> Summary:
    """With a baseline, the speeds come from `timed` and `timed_base`, which `_timed_arms` gives."""
    timed = timed or own
    rates = {
        "tau": own.tau,
        "n_alpha": own.n_alpha if _has_alpha(own) else None,
        "per_position_rate": own.per_position_rate,
        "draft_acceptance_rate": own.draft_acceptance_rate,
        "draft_acceptance_rate_v0": own.draft_acceptance_rate_v0,
        "system_efficiency": own.system_efficiency,
        "nodes_per_round": own.nodes_per_round,
        "mean_log_probability": own.mean_log_probability,
        "tokens_per_second": timed.tokens_per_second,
        "spec_bench_tokens_per_second": timed.spec_bench_tokens_per_second,
    }
    if np.any(own.scored_turns):
        rates |= own.accuracies(base)
    if own.encoder_time is not None:
        rates["decoding_tokens_per_second"] = speed = timed.decoding_tokens_per_second
        if timed_base:
            rates["decoding_speedup"] = ratio(speed, timed_base.decoding_tokens_per_second)
    if own.round_steps is not None:
        rates["predicted_speedup"] = own.predicted_speedup
        rates["predicted_break_even_tau"] = own.predicted_break_even_tau
    if base and timed_base:
        rates |= {
            "base_tokens_per_second": timed_base.tokens_per_second,
            "base_spec_bench_tokens_per_second": timed_base.spec_bench_tokens_per_second,
            "speedup": timed.speedup(timed_base),
            "spec_bench_speedup": timed.spec_bench_speedup(timed_base),
            "break_even_tau": timed.break_even_tau(timed_base),
            "base_mean_log_probability": base.mean_log_probability,
            "drift": own.drift(base),
        }
    return rates


def _conditions(first: AnswerLine, temperature: object) -> Summary:
    """Return the settings that change tau or the speed, but are no part of the method."""
    options = first.options
    target = options.get("base_model_path")
    conditions = {
        "target": target and Path(str(target)).name,
        "temperature": temperature,
        **{name: options.get(name) for name in ("quantize", "batch_size", "max_new_tokens")},
    }
    if temperature:  # Greedy decoding is the same under any filter.
        conditions |= {name: options.get(name) for name in ("top_p", "sample_top_k")}
    return {name: value for name, value in conditions.items() if value is not None}


def _has_graphs(first: AnswerLine) -> bool:
    """Under CUDA graphs, --tree auto drafts fixed trees with the drafter's own probabilities."""
    kernels = first.run and first.run.hardware.get("kernels")
    return isinstance(kernels, list) and "graphs" in kernels


def _given_name(first: AnswerLine) -> str | None:
    """Return the name from --model-id. A default name starts with the target's."""
    target = Path(str(first.options.get("base_model_path"))).name
    is_given = first.run and not (first.model_id or target).startswith(target)
    return first.model_id if is_given else None


def _replay_notes(run: RunLog, own: Totals) -> list[str]:
    if not (replay := run.reader.first.replay):
        return []
    notes = [f"these rounds were replayed from {replay.source}, so they have no times"]
    if replay.source_dtype not in (None, dtype := run.reader.first.options.get("dtype")):
        notes.append(
            f"the source was decoded in {replay.source_dtype} and replayed in {dtype}, so the "
            "drafter read slightly other features"
        )
    if own.round_steps is not None:
        notes.append("the speedup is predicted from a cost model, for one row; it was not measured")
    if run.approximate:
        notes.append(
            "the replay is approximate: the drafter reads the target's logits at rejected nodes, "
            "which a replay never computes"
        )
    return notes


def _has_alpha(tally: Totals) -> bool:
    """Baselines draft nothing, and other programs' files may have no alpha counts."""
    return bool(tally.alpha_num) or tally.drafted is not None


def _alpha_kind(answer: AnswerLine) -> str | None:
    if answer.tree is None:
        return None
    return "chain" if answer.tree.width == 1 else "tree"


def _sampling_notes(first: AnswerLine, served: Sequence[float]) -> list[str]:
    """`served` holds the temperatures of a server's requests."""
    options, notes = first.options, []
    if len(served) > 1:
        listed = some_of((f"{each:g}" for each in served), 8)
        notes.append(
            f"the requests have different temperatures ({listed}), and tau depends on that"
        )
    samples = any(served) if served else options.get("temperature")
    if first.is_lossy:
        notes.append(LOSSY_NOTE)
    elif (note := _RULE_NOTES.get(str(options.get("accept")))) and first.tree and samples:
        notes.append(note)
    return notes


def _limits(first: AnswerLine, own: Totals) -> list[str]:
    """Return notes about the figures that another program's file does not allow."""
    if own.prefill_time is not None or first.replay:
        return []
    notes = []
    if own.alpha_num:
        notes.append(
            "upstream's alpha counts cover each question's last turn only. By default they come "
            "from a tree and count a leaf as a rejection, so they are not the papers' n-alpha"
        )
    if own.lengths is None and first.choices[0].idxs:
        notes.append("upstream's idxs is rounds - 1, so tau is sum(new_tokens) / sum(idxs + 1)")
    missing = {
        "tau": own.rounds is None,
        "accept lengths": own.lengths is None,
        "n-alpha": not own.alpha_num,
        "drafted nodes": True,
    }
    names = ", ".join(name for name, lacks in missing.items() if lacks)
    return [*notes, f"this file does not record {names}, why rounds end, or where the time goes"]

"""Try every suspect's changes, and keep those that raise tau by more than the noise.

An examination ends in one of three verdicts:

- "found": some change raised tau by enough to matter, and by more than chance would.
- "inconclusive": none did, but the answers are too few to clear the suspects. Either some change
  gained enough to matter but not enough to be sure of, or there are under ten answers.
- "no_usual_mistake": there were enough answers, and no change gained enough to matter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from eagle.core.records import Generation
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.evaluation.doctor.suspects import SUSPECTS, Patient
from eagle.evaluation.doctor.trials import Trial, Trials
from eagle.evaluation.report.display import FEW_QUESTIONS
from eagle.models.loaded import Models
from eagle.utils.terminal import progress_bar

_LEAST_GAIN = 0.05  # A smaller share of tau is no mistake.
# A gain must be this many standard errors, because dozens of changes are tried. Few answers give a
# poor estimate of the error itself, so they need more: by Student's t, chance passes 6 errors on 4
# answers as often as it passes 3 on 16.
_ERRORS = 3.0
_ERRORS_ON_FEW_ANSWERS = 6.0
_MOST_TAP_TRIALS = 40
_LOOPS = (
    0.85  # Answers with less than this share of the first ones' variety have fallen into loops.
)
_MOST_OUTSIDE = 0.15  # A healthy draft vocabulary misses a smaller share of the tokens.
Finding = dict[str, Any]


def examine(models: Models, options: DoctorOptions) -> dict[str, Any]:
    """Run `eagle doctor`, and return its report."""
    trials = Trials(models, options)
    first, variables = trials.first, options.questions.chat_template_kwargs
    patient = Patient(trials.head, models.target, options.system_prompt, variables, trials.longest)
    findings: list[Finding] = []
    unproven: list[Finding] = []  # These changes raised tau, but perhaps by chance.
    tried: dict[str, int] = {}
    with progress_bar("examining", len(SUSPECTS), "suspect") as bar:
        for name, suspect in SUSPECTS.items():
            changes = {repr(change): change for change in suspect(patient)}
            results = list(filter(None, map(trials.run, changes.values())))
            results += _nearby_taps(trials, results) if name == "taps" and results else []
            tried[name] = len(results)
            gains = [trial for trial in results if _raises_tau(trial, first)]
            proven = [trial for trial in gains if _is_proven(trial, first)]
            if proven:
                findings.append(_best_of(name, proven, first))
            elif gains:
                unproven.append(_best_of(name, gains, first))
            bar.update()
    if trials.head.vocabulary is not None and trials.head.has_output_layers:
        findings += _of_its_own_vocabulary(
            first, trials.levels or 1, {*trials.head.vocabulary.tolist()}
        )
    candidate = max(unproven, key=lambda finding: finding["tau"], default=None)
    may_matter = candidate is not None and candidate["tau"] > (1 + _LEAST_GAIN) * first.tau
    if findings:
        verdict = "found"
    elif may_matter or len(first.answers) < FEW_QUESTIONS:
        verdict = "inconclusive"
    else:
        verdict = "no_usual_mistake"
    return {
        "verdict": verdict,
        "tau": first.tau,
        "answers": len(first.answers),
        "findings": sorted(findings, key=lambda each: -each["tau"]),
        "candidate": candidate if verdict == "inconclusive" else None,
        "tried": tried,
    }


def _nearby_taps(trials: Trials, usual: Sequence[Trial]) -> list[Trial]:
    """From the best of the usual taps, move one tap at a time for as long as tau rises."""
    best = max(usual, key=lambda each: each.tau)
    taps = tuple(map(int, best.flags[1 : 1 + len(trials.taps)]))
    tried: dict[tuple[int, ...], Trial | None] = {taps: best}
    for step in (4, 2, 1):
        pending = list(_moved(taps, step))
        while pending and len(tried) < _MOST_TAP_TRIALS:
            if (other := pending.pop()) not in tried:
                tried[other] = trial = trials.run({"taps": other})
                if trial and trial.tau > best.tau:
                    best, taps, pending = trial, other, list(_moved(other, step))
    return list(filter(None, tried.values()))[1:]


def _moved(taps: tuple[int, ...], step: int) -> Iterator[tuple[int, ...]]:
    for place, tap in enumerate(taps):
        for other in {tap - step, tap + step} - {*taps}:
            if other >= 0:
                yield tuple(sorted((*taps[:place], other, *taps[place + 1 :])))


def _raises_tau(trial: Trial, first: Trial) -> bool:
    """A loop is easy to draft, so a change that sends the target into loops is no cure."""
    is_sound = _variety(trial.answers) >= _LOOPS * _variety(first.answers)
    return is_sound and trial.tau > first.tau


def _is_proven(trial: Trial, first: Trial) -> bool:
    errors = _ERRORS_ON_FEW_ANSWERS if len(first.answers) < FEW_QUESTIONS else _ERRORS
    least_gain = max(_LEAST_GAIN * first.tau, errors * _standard_error(trial, first))
    return trial.tau - first.tau > least_gain


def _best_of(cause: str, trials: Sequence[Trial], first: Trial) -> Finding:
    best = max(trials, key=lambda trial: trial.tau)
    error = _standard_error(best, first)
    return {"cause": cause, "tau": best.tau, "error": error, "flags": best.flags}


def _standard_error(trial: Trial, first: Trial) -> float:
    """Return the standard error of the paired difference in tau.

    Tau is a ratio of two sums, so the error follows from each answer's influence on that ratio.
    """

    def influences(own: Trial) -> list[float]:
        rounds, tau = max(fmean(len(each.rounds) for each in own.answers), 1e-9), own.tau
        return [(len(each.tokens) - 1 - tau * len(each.rounds)) / rounds for each in own.answers]

    paired = [a - b for a, b in zip(influences(trial), influences(first), strict=True)]
    return float(stdev(paired) / len(paired) ** 0.5)


def _variety(answers: Sequence[Generation]) -> float:
    """Return the share of the answers' runs of four tokens that are not repeats."""
    runs = [tuple(each.tokens[n : n + 4]) for each in answers for n in range(len(each.tokens))]
    return len(set(runs)) / len(runs)


def _of_its_own_vocabulary(first: Trial, levels: int, vocabulary: set[int]) -> Iterator[Finding]:
    """No flag can change the vocabulary of a head's own output layer, so tau is estimated.

    If d2t is stale, the head is often right under another map from its drafts to the tokens.
    That map is learnt from the other answers.
    """
    pairs = [list(_first_drafts(answer)) for answer in first.answers]
    everything = [pair for own in pairs for pair in own]
    inside = [drafted == wanted for drafted, wanted in everything if wanted in vocabulary]
    hits, total, remapped = sum(inside), max(len(everything), 1), 0
    for own in pairs:
        seen = defaultdict[int, Counter[int]](Counter)
        for (drafted, wanted), count in (Counter(everything) - Counter(own)).items():
            seen[drafted][wanted] = count
        remapped += sum(w == seen[d].most_common(1)[0][0] for d, w in own if d in seen)
    tokens = [token for answer in first.answers for token in answer.tokens]
    outside = fmean(token not in vocabulary for token in tokens)
    if remapped / total > 2 * hits / total + 0.05:
        rate, advice = (
            remapped / total,
            "d2t does not fit lm_head; restore the map that it was trained with",
        )
    elif outside > _MOST_OUTSIDE and inside:
        rate = hits / len(inside)
        advice = f"{outside:.0%} of the tokens cannot be drafted; raise --draft-vocab-size"
    else:
        return
    if (tau := sum(rate**depth for depth in range(levels + 1))) > (1 + _LEAST_GAIN) * first.tau:
        yield {
            "cause": "draft_vocabulary",
            "tau": tau,
            "error": None,
            "flags": [],
            "advice": advice,
        }


def _first_drafts(answer: Generation) -> Iterator[tuple[int, int]]:
    """Yield each round's first draft, with the token that the target had there."""
    position = 1
    for each in answer.rounds:
        if each.tree and len(each.tree.tokens) > 1:
            yield each.tree.tokens[1], answer.tokens[position]
        position += each.accept_length

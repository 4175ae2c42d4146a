"""Try changes to how a head is run, and keep each change that raises tau by more than the noise.

Tau is the mean number of tokens that a round emits. A suspect is one usual mistake, together with
the changes that might undo it. A trial measures tau under one change, and `original` is the trial
without any change. The taps are the target's layers that the head reads.

An examination ends in one of three verdicts:

- "found": some change raised tau by enough to matter, and by more than chance would.
- "inconclusive": none did, but the answers are too few to clear the suspects. Either some change
  gained enough to matter but not enough to be sure of, or there are under ten answers.
- "no_usual_mistake": there were enough answers, and no change gained enough to matter.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from eagle.core.records import Generation
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.evaluation.doctor.suspects import SUSPECTS, Change, Patient
from eagle.evaluation.doctor.trials import Trial, Trials
from eagle.evaluation.doctor.vocabulary import estimate_with_mended_vocabulary
from eagle.evaluation.report.formatting import FEW_QUESTIONS
from eagle.models.loaded import Models
from eagle.utils.progress import progress_bar, stage

_MIN_RELATIVE_GAIN = 0.05  # A change that raises tau by a smaller share does not show a mistake.
# A gain must exceed this many standard errors. The bar is high because dozens of changes are tried.
# With few answers the standard error is itself uncertain, so the bar is higher still. By Student's
# t, 6 standard errors on 4 answers arise by chance about as often as 3 on 16 answers.
_MIN_STANDARD_ERRORS = 3.0
_MIN_STANDARD_ERRORS_ON_FEW_ANSWERS = 6.0
_MAX_TAP_TRIALS = 40
_TAP_DISTANCES = (4, 2, 1)  # The search moves a tap by this many layers, in coarse steps first.
# A trial's answers count as looping if their share of distinct n-grams is less than this fraction
# of the original answers' share.
_MIN_RELATIVE_VARIETY = 0.85
_NGRAM_LENGTH = 4

Finding = dict[str, Any]


def examine(models: Models, options: DoctorOptions) -> dict[str, Any]:
    """Run `eagle doctor`, and return its report."""
    with stage("answering the questions"):
        trials = Trials(models, options)
    original = trials.original
    patient = Patient(
        head=trials.head,
        target=models.target,
        system_prompt=options.system_prompt,
        chat_template_kwargs=options.questions.chat_template_kwargs,
        longest_text=trials.longest_text,
    )

    findings: list[Finding] = []
    unproven: list[Finding] = []  # These changes raised tau, but perhaps by chance.
    num_tried: dict[str, int] = {}
    with progress_bar("examining", len(SUSPECTS), "suspect") as bar:
        for cause, suspect in SUSPECTS.items():
            bar.set_postfix_str(cause, refresh=False)
            results = []
            for change in _without_repeats(suspect(patient)):
                bar.update(0)  # This redraws the bar, so that its clock keeps moving.
                trial = trials.run(change)
                if trial is not None:
                    results.append(trial)
            if cause == "taps" and results:
                results += _nearby_taps(trials, results)
            num_tried[cause] = len(results)

            improvements = [trial for trial in results if _raises_tau(trial, original)]
            proven = [trial for trial in improvements if _is_proven(trial, original)]
            if proven:
                findings.append(_finding(cause, proven, original))
            elif improvements:
                unproven.append(_finding(cause, improvements, original))
            bar.update()
    findings += _vocabulary_findings(trials)

    candidate = max(unproven, key=lambda finding: finding["tau"], default=None)
    verdict = _verdict(findings, candidate, original)
    return {
        "verdict": verdict,
        "tau": original.tau,
        "answers": len(original.answers),
        "findings": sorted(findings, key=lambda finding: -finding["tau"]),
        "candidate": candidate if verdict == "inconclusive" else None,
        "tried": num_tried,
    }


def _without_repeats(changes: Iterator[Change]) -> list[Change]:
    return list({repr(change): change for change in changes}.values())


def _verdict(findings: Sequence[Finding], candidate: Finding | None, original: Trial) -> str:
    """Return the verdict. `candidate` is the best of the changes whose gain is not proven."""
    if findings:
        return "found"
    candidate_may_matter = candidate is not None and _is_large_gain(candidate["tau"], original)
    if candidate_may_matter or len(original.answers) < FEW_QUESTIONS:
        return "inconclusive"
    return "no_usual_mistake"


def _is_large_gain(tau: float, original: Trial) -> bool:
    return tau > (1 + _MIN_RELATIVE_GAIN) * original.tau


def _vocabulary_findings(trials: Trials) -> list[Finding]:
    """Return a finding if the head's draft vocabulary is faulty, and otherwise [].

    This applies only to a head that has its own output layer.
    """
    head = trials.head
    if head.vocabulary is None or not head.has_output_layers:
        return []
    vocabulary = set(head.vocabulary.tolist())
    estimate = estimate_with_mended_vocabulary(trials.original.answers, trials.levels, vocabulary)
    if estimate is None or not _is_large_gain(estimate.tau, trials.original):
        return []
    finding = {
        "cause": "draft_vocabulary",
        "tau": estimate.tau,
        "error": None,
        "flags": [],
        "advice": estimate.advice,
    }
    return [finding]


def _nearby_taps(trials: Trials, usual_trials: Sequence[Trial]) -> list[Trial]:
    """Search for better taps than the usual ones, and return the further trials that this takes.

    The search starts from the best of `usual_trials`, and moves one tap at a time while tau rises.
    """
    best = max(usual_trials, key=lambda trial: trial.tau)
    # `best.flags` begins with "--taps", followed by the layer numbers.
    best_taps = tuple(int(tap) for tap in best.flags[1 : 1 + len(trials.taps)])
    tried_taps = {best_taps}
    new_trials = []
    for distance in _TAP_DISTANCES:
        pending = list(_with_one_tap_moved(best_taps, distance))
        while pending and len(tried_taps) < _MAX_TAP_TRIALS:
            taps = pending.pop()
            if taps in tried_taps:
                continue
            tried_taps.add(taps)
            trial = trials.run({"taps": taps})
            if trial is None:
                continue
            new_trials.append(trial)
            if trial.tau > best.tau:
                best = trial
                best_taps = taps
                pending = list(_with_one_tap_moved(taps, distance))
    return new_trials


def _with_one_tap_moved(taps: tuple[int, ...], distance: int) -> Iterator[tuple[int, ...]]:
    """Yield each way to move one tap up or down by `distance`, onto a layer that has no tap."""
    for index, tap in enumerate(taps):
        other_taps = taps[:index] + taps[index + 1 :]
        for moved_tap in {tap - distance, tap + distance} - set(taps):
            if moved_tap >= 0:
                yield tuple(sorted((*other_taps, moved_tap)))


def _raises_tau(trial: Trial, original: Trial) -> bool:
    """Say whether a change raises tau without sending the target's answers into loops.

    A loop is easy to draft, so a change that causes loops raises tau but cures nothing.
    """
    has_loops = _variety(trial.answers) < _MIN_RELATIVE_VARIETY * _variety(original.answers)
    return not has_loops and trial.tau > original.tau


def _is_proven(trial: Trial, original: Trial) -> bool:
    """Say whether a change raises tau both by enough to matter and by more than chance would."""
    if len(original.answers) < FEW_QUESTIONS:
        min_standard_errors = _MIN_STANDARD_ERRORS_ON_FEW_ANSWERS
    else:
        min_standard_errors = _MIN_STANDARD_ERRORS
    noise = min_standard_errors * _standard_error(trial, original)
    return trial.tau - original.tau > max(_MIN_RELATIVE_GAIN * original.tau, noise)


def _finding(cause: str, trials: Sequence[Trial], original: Trial) -> Finding:
    """Return the report's entry for the best of a suspect's trials."""
    best = max(trials, key=lambda trial: trial.tau)
    error = _standard_error(best, original)
    return {"cause": cause, "tau": best.tau, "error": error, "flags": best.flags}


def _standard_error(trial: Trial, original: Trial) -> float:
    """Return the standard error of the paired difference in tau between two trials.

    Tau is the total of tokens divided by the total of rounds, and not a mean over answers. The
    delta method approximates its error as the mean of one term for each answer, called the answer's
    influence. The usual standard error of a mean then applies.
    """
    pairs = zip(_influences_on_tau(trial), _influences_on_tau(original), strict=True)
    differences = [changed - unchanged for changed, unchanged in pairs]
    return float(stdev(differences) / len(differences) ** 0.5)


def _influences_on_tau(trial: Trial) -> list[float]:
    """Return how far each answer pulls tau away from its pooled value.

    Tau is the total of tokens divided by the total of rounds. The delta method gives each answer:

        influence = (tokens that its rounds emitted - tau * its rounds) / mean rounds per answer
    """
    tau = trial.tau
    mean_rounds = max(fmean(len(answer.rounds) for answer in trial.answers), 1e-9)
    influences = []
    for answer in trial.answers:
        round_tokens = len(answer.tokens) - 1  # The first token comes from the prefill.
        influences.append((round_tokens - tau * len(answer.rounds)) / mean_rounds)
    return influences


def _variety(answers: Sequence[Generation]) -> float:
    """Return the share of the answers' n-grams of tokens that are distinct."""
    ngrams = [
        tuple(answer.tokens[start : start + _NGRAM_LENGTH])
        for answer in answers
        for start in range(len(answer.tokens))
    ]
    return len(set(ngrams)) / len(ngrams)

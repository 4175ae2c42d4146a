"""Try every suspect's changes, and keep those that raise tau by more than the noise."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from eagle.core.records import Generation
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.evaluation.doctor.suspects import SUSPECTS, Patient
from eagle.evaluation.doctor.trials import Trial, Trials
from eagle.targets.models import Models
from eagle.utils.terminal import progress_bar

# A gain must be this many standard errors, because dozens of changes are tried. It must also be
# this share of tau, because a smaller one is no mistake.
_ERRORS, _LEAST_GAIN = 3.0, 0.05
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
    findings, tried = list[Finding](), dict[str, int]()
    with progress_bar("examining", len(SUSPECTS), "suspect") as bar:
        for name, suspect in SUSPECTS.items():
            changes = {repr(change): change for change in suspect(patient)}
            results = list(filter(None, map(trials.run, changes.values())))
            results += _nearby_taps(trials, results) if name == "taps" and results else []
            tried[name] = len(results)
            gains = [each for each in results if _is_a_gain(each, first)]
            if best := max(gains, key=lambda each: each.tau, default=None):
                error = _standard_error(best, first)
                findings.append(
                    {"cause": name, "tau": best.tau, "error": error, "flags": best.flags}
                )
            bar.update()
    if trials.head.vocabulary is not None and trials.head.has_output_layers:
        findings += _of_its_own_vocabulary(
            first, trials.levels or 1, {*trials.head.vocabulary.tolist()}
        )
    return {
        "tau": first.tau,
        "answers": len(first.answers),
        "findings": sorted(findings, key=lambda each: -each["tau"]),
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


def _is_a_gain(trial: Trial, first: Trial) -> bool:
    """A loop is easy to draft, so a change that sends the target into loops is no cure."""
    least = max(_LEAST_GAIN * first.tau, _ERRORS * _standard_error(trial, first))
    is_sound = _variety(trial.answers) >= _LOOPS * _variety(first.answers)
    return is_sound and trial.tau - first.tau > least


def _standard_error(trial: Trial, first: Trial) -> float:
    """Return that of the difference in tau, from each answer's influence on each ratio."""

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

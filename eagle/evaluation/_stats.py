"""The statistics of an answer file, alone or against a baseline."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from eagle._errors import require, some_of
from eagle._json import changed_keys
from eagle.evaluation._answer_reader import Answer, Choice, read_answers
from eagle.evaluation._metrics import Tally, pool, ratio


def stats(file: str | PathLike[str], base: str | PathLike[str] | None = None) -> dict[str, Any]:
    """What `eagle stats FILE [--base BASE] --json` prints; docs/metrics.md defines the keys."""
    answers = _read_run(Path(file))
    choices = _choices(answers)
    turns = [choice.tallies() for choice in choices]
    whole = _pooled(answers)
    summary = {
        "file": str(file),
        "model_id": answers[0].model_id,
        "questions": len(answers),
        "turns": sum(map(len, turns)),
        **_figures(whole),
        "alpha_kind": _alpha_kind(answers[0]),
        "time_shares": _time_shares(choices, whole),
        "per_turn": [
            _figures(pool(tallies[turn] for tallies in turns if turn < len(tallies)))
            for turn in range(max(map(len, turns)))
        ],
        "notes": _notes(choices),
    }
    if base is not None:
        baseline = _read_run(Path(base))
        pairs = _pair(answers, baseline, f"{file} and {base}")
        reference = _pooled(baseline)
        summary |= {
            "base_tokens_per_second": reference.tokens_per_second,
            "speedup": whole.speedup(reference),
            "break_even_tau": whole.break_even_tau(reference),
            "identical_questions": sum(_same_output(*pair) for pair in pairs),
        }
    return summary


def _read_run(path: Path) -> list[Answer]:
    answers = read_answers(path)
    require(answers, f"{path} holds no answers")
    first = {"tree": answers[0].options.get("tree")}
    require(
        not any(changed_keys(first, answer.options) for answer in answers),
        f"{path} mixes runs with different trees; keep each run in a file of its own",
    )
    return answers


def _choices(answers: Sequence[Answer]) -> list[Choice]:
    return [choice for answer in answers for choice in answer.choices]


def _pooled(answers: Sequence[Answer]) -> Tally:
    return pool(tally for choice in _choices(answers) for tally in choice.tallies())


def _figures(tally: Tally) -> dict[str, Any]:
    # A baseline of ours offered nothing; a foreign file without counts cannot tell.
    counted = bool(tally.alpha_num) or tally.prefill_time is not None
    return {
        "rounds": tally.rounds,
        "new_tokens": tally.new_tokens,
        "tau": tally.tau,
        "n_alpha": tally.n_alpha if counted else None,
        "alpha": list(tally.alpha) if counted else None,
        "alpha_num": list(tally.alpha_num) if counted else None,
        "tokens_per_second": tally.tokens_per_second,
    }


def _alpha_kind(answer: Answer) -> str | None:
    tree = answer.options.get("tree")
    if not isinstance(tree, dict):
        return None
    return "chain" if str(tree.get("width")) == "1" else "tree"


def _time_shares(choices: Sequence[Choice], whole: Tally) -> dict[str, float | None] | None:
    if whole.prefill_time is None:
        return None
    rounds = [turn.rounds for choice in choices for turn in choice.per_turn or []]
    seconds = {
        "prefill": whole.prefill_time,
        "draft": sum(sum(each.draft_time) for each in rounds),
        "verify": sum(sum(each.verify_time) for each in rounds),
    }
    seconds["other"] = whole.wall_time - sum(seconds.values())
    return {phase: ratio(time, whole.wall_time) for phase, time in seconds.items()}


def _notes(choices: Sequence[Choice]) -> list[str]:
    notes = []
    if any(choice.per_turn is None and choice.alpha_num for choice in choices):
        notes.append("upstream's alpha counts cover each question's last turn only")
    if cut := sum(choice.cut_short is not None for choice in choices):
        notes.append(f"{cut} of {len(choices)} conversations outgrew the context and end early")
    return notes


def _pair(
    answers: Sequence[Answer], baseline: Sequence[Answer], names: str
) -> list[tuple[Answer, Answer]]:
    ours, theirs = ({str(each.question_id): each for each in run} for run in (answers, baseline))
    unmatched = (ours.keys() ^ theirs.keys()) or {
        key
        for key, answer in ours.items()
        if answer.questions and theirs[key].questions not in (None, answer.questions)
    }
    require(
        not unmatched,
        f"{names} answer different questions ({some_of(unmatched)}); "
        "a speedup needs the same ones in both",
    )
    return [(answer, theirs[key]) for key, answer in ours.items()]


def _same_output(answer: Answer, other: Answer) -> bool:
    """By token ids where both files have them, else by text."""
    if all(choice.per_turn is not None for choice in _choices([answer, other])):
        ours, theirs = (
            [[turn.token_ids for turn in choice.per_turn or []] for choice in each.choices]
            for each in (answer, other)
        )
        return ours == theirs
    return [choice.turns for choice in answer.choices] == [choice.turns for choice in other.choices]

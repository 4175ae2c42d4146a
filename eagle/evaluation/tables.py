"""Answer files and their statistics as pandas tables. These need the `notebooks` extra."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle.errors import import_extra, require
from eagle.evaluation.analysis.counting import accept_lengths, round_texts, tally_turns
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.analysis.tokens import Token, tokens_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Choice
from eagle.evaluation.questions.sets import task_of
from eagle.evaluation.report.display import file_names, marked, run_names
from eagle.evaluation.report.flat import Record, flatten
from eagle.evaluation.report.paper import latex, markdown

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["figures", "latex", "levels", "markdown", "rounds", "tokens", "turns"]


def rounds(*files: File) -> "DataFrame":
    """Return a row for each round. Spec-Bench's files give only lengths, and upstream's no rows."""
    return _frame(
        record for place, answer, choice in _choices(files) for record in _rounds(place, choice)
    )


def tokens(*files: File) -> "DataFrame":
    """Return a row for each token of each answer (docs/how-to/analysis.md)."""
    records = []
    for place, answer, choice in _choices(files):
        require(
            choice.per_turn is not None,
            f"{place['run']} holds no token ids; answer its questions with `eagle eval`",
        )
        for number, turn in enumerate(choice.per_turn or (), 1):
            own = place | {"turn": number}
            records += [own | t._asdict() for t in tokens_of(turn, answer.options.get("drafter"))]
    table = _frame(records, [*_PLACE, "turn", *Token._fields])
    kinds = {"round": "Int64", "rank": "Int64", "draft_probability": "float"}
    return table.astype(kinds).rename(columns={"token_class": "class"})


def turns(*files: File) -> "DataFrame":
    """Return a row for each turn that did not fail."""
    records = []
    for place, answer, choice in _choices(files):
        for number, tally in tally_turns(choice, answer).items():
            turn = choice.per_turn[number] if choice.per_turn else None
            records.append(
                place
                | {"turn": number + 1, "prompt_tokens": turn and turn.prompt_tokens}
                | {name: getattr(tally, name) for name in _TURN_FIGURES}
                | {"stop_reason": turn and turn.stop_reason, "text": choice.turns[number]}
            )
    return _frame(records)


def figures(*summaries: Summary, group: str = "all") -> "DataFrame":
    """Return a row for each `stats` result, or for each `task`, `category` or `turn` in it."""
    kinds = ("all", "task", "category", "temperature", "turn")
    require(group in kinds, f"group must be one of {', '.join(kinds)}, not {group!r}")
    keys = ["run"] if group == "all" else ["run", group]
    records = [
        {"run": name, group: record.pop("name"), **record}
        for name, summary in zip(run_names(summaries), summaries, strict=True)
        for record in flatten(summary)
        if record.pop("group") == group
    ]
    table = _frame(records) if records else _frame([dict.fromkeys(keys)])[:0]
    return table.drop(columns="all", errors="ignore").set_index(keys)


def levels(*summaries: Summary) -> "DataFrame":
    """Return a row for each level of each run whose file holds alpha counts."""
    records = []
    for name, summary in zip(run_names(summaries), summaries, strict=True):
        *_, whole = flatten(summary)
        for n in range(len(summary["n_alpha"] or [])):
            record = {"run": name, "n": n, "alpha_kind": summary["alpha_kind"]}
            record |= {key: whole[f"{key}_{n}"] for key in _LEVEL_FIGURES}
            records.append(
                record | {f"n_alpha_{end}": whole[f"n_alpha_{n}_{end}"] for end in ("low", "high")}
            )
    return _frame(records)


_TURN_FIGURES = """new_tokens rounds tau wall_time prefill_time draft_time verify_time
    tokens_per_second mean_log_probability""".split()  # noqa: SIM905
_PLACE = ("run", "question_id", "task", "category", "choice")
_LEVEL_FIGURES = ("alpha_num", "alpha", "per_position_rate", "n_alpha")


def _choices(files: tuple[File, ...]) -> Iterator[tuple[Record, AnswerLine, Choice]]:
    for name, file in zip(file_names(list(map(str, files))), files, strict=True):
        reader = AnswerReader(Path(file))
        for answer in reader.answers():
            task = task_of(answer.category, answer.run.bench_name if answer.run else None)
            run = marked(name, {"lossy": answer.is_lossy, "learning": answer.learns})
            run = f"{name} (plain requests)" if answer.is_plain_request else run
            place = {"run": run, "question_id": answer.question_id, "task": task}
            for index, choice in enumerate(answer.choices):
                yield place | {"category": answer.category, "choice": index}, answer, choice
        if reader.truncation:
            warnings.warn(reader.truncation, stacklevel=3)


def _rounds(place: Record, choice: Choice) -> Iterator[Record]:
    lengths = accept_lengths(choice)
    for number in choice.answered() if lengths else ():
        columns: dict[str, Any] = {"accept_length": (lengths or [])[number]}
        if choice.per_turn:
            turn = choice.per_turn[number]
            columns |= turn.rounds.model_dump(exclude_none=True)
            if texts := round_texts(turn):
                columns["text"] = ["".join(each) for each in texts]
        for index, values in enumerate(zip(*columns.values(), strict=True)):
            yield (
                place
                | {"turn": number + 1, "round": index + 1}
                | dict(zip(columns, values, strict=True))
            )


def _frame(records: Iterable[Record], columns: list[str] | None = None) -> "DataFrame":
    return import_extra("pandas", "notebooks").DataFrame(list(records), columns=columns)

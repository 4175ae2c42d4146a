"""Answer files and their statistics as pandas tables, and as tables for a paper.

`rounds`, `tokens` and `turns` read answer files and return their raw data. `figures` and `levels`
take the results of `stats`, and `variants` takes those of `pool_seeds`. These need pandas, from the
`notebooks` extra. `markdown` and `latex` return text.

```python
from eagle.evaluation import stats, tables

tables.rounds("eagle.jsonl").groupby("category")["accept_length"].mean()
tables.figures(stats("eagle.jsonl", "plain.jsonl"), group="task")[["tau", "speedup"]]
```
"""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle.errors import import_extra, require
from eagle.evaluation.analysis.counting import accept_lengths, count_turns, round_texts
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.analysis.tokens import Token, tokens_of, turns_with_token_ids
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Choice
from eagle.evaluation.questions.sets import task_of
from eagle.evaluation.report.flat import Record, flatten
from eagle.evaluation.report.names import file_names, require_variants, run_names, with_caveats
from eagle.evaluation.report.paper import latex, markdown
from eagle.evaluation.report.variant_tables import variant_record

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["figures", "latex", "levels", "markdown", "rounds", "tokens", "turns", "variants"]

_CHOICE_COLUMNS = ("run", "question_id", "task", "category", "choice")
_TURN_FIGURES = (
    "new_tokens",
    "rounds",
    "tau",
    "wall_time",
    "prefill_time",
    "draft_time",
    "verify_time",
    "tokens_per_second",
    "mean_log_probability",
)
_LEVEL_FIGURES = ("alpha_num", "alpha", "per_position_rate", "n_alpha")


def rounds(*files: File) -> "DataFrame":
    """Return a table with a row for each round of each answer file.

    The columns `run`, `question_id`, `task`, `category`, `choice`, `turn` and `round` say which
    round it is. Turns and rounds count from 1, and choices from 0. `accept_length` is the number of
    tokens that the round emitted, and `text` is their text. The remaining columns hold what the
    file logs for each round, such as `accepted`, `nodes`, `ended_by` and `draft_time`.

    A file from Spec-Bench gives only `accept_length`. A file from upstream EAGLE gives no rows.
    """
    records: list[Record] = []
    for choice_columns, _, choice in _choices(files):
        records += [choice_columns | record for record in _round_records(choice)]
    return _data_frame(records)


def tokens(*files: File) -> "DataFrame":
    """Return a table with a row for each token of each answer. The files must be this project's.

    A row starts with `run`, `question_id`, `task`, `category`, `choice` and `turn`, as in `rounds`.
    These columns follow:

    - `position` counts the answer's tokens before this token. `context` counts the prompt's tokens
      too.
    - `token_id`, `text` and `class` describe the token. The class is `word`, `continuation`,
      `number`, `punctuation`, `whitespace` or `special`.
    - `round` is the round that emitted the token. The first token comes from the prefill instead.
    - `accepted` is true if the token was an accepted draft. `rejected` is true if the drafter
      guessed wrong at its position. A token beyond the end of the tree is neither.
    - `drafter`, `rank` and `draft_probability` describe an accepted token. The likeliest sibling
      has rank 0. `rank` and `draft_probability` need a run with `--trace-trees`.
    """
    records = []
    for choice_columns, answer, choice in _choices(files):
        logged_turns = turns_with_token_ids(choice, choice_columns["run"])
        for turn_number, turn in enumerate(logged_turns, start=1):
            for token in tokens_of(turn, answer.options.get("drafter")):
                records.append({**choice_columns, "turn": turn_number, **token._asdict()})

    table = _data_frame(records, columns=[*_CHOICE_COLUMNS, "turn", *Token._fields])
    types_that_allow_gaps = {"round": "Int64", "rank": "Int64", "draft_probability": "float"}
    return table.astype(types_that_allow_gaps).rename(columns={"token_class": "class"})


def turns(*files: File) -> "DataFrame":
    """Return a table with a row for each turn of each answer file, except the turns that failed.

    A row starts with `run`, `question_id`, `task`, `category`, `choice` and `turn`, as in the
    function `rounds`. It also has the turn's `prompt_tokens`, `new_tokens`, `rounds` and `tau`, its
    times in seconds, its `tokens_per_second` and `mean_log_probability`, and its `stop_reason` and
    `text`.
    """
    records = []
    for choice_columns, answer, choice in _choices(files):
        for index, totals in count_turns(choice, answer).items():
            logged_turn = choice.per_turn[index] if choice.per_turn else None
            records.append(
                {
                    **choice_columns,
                    "turn": index + 1,
                    "prompt_tokens": totals.prompt_tokens,
                    **{name: getattr(totals, name) for name in _TURN_FIGURES},
                    "stop_reason": logged_turn.stop_reason if logged_turn else None,
                    "text": choice.turns[index],
                }
            )
    return _data_frame(records)


def figures(*summaries: Summary, group: str = "all") -> "DataFrame":
    """Return a table of statistics, with a row for each run or for each group of its questions.

    The table has the same columns as `eagle stats --csv`. A list is spread over columns such as
    `n_alpha_0`, and an interval over columns such as `tau_low` and `tau_high`.

    Args:
        *summaries: The results of `stats`, one for each run.
        group: `all` gives one row for each run, indexed by the run's name. `task`, `category`,
            `temperature` or `turn` gives a row for each such group, indexed by run and group.
    """
    kinds = ("all", "task", "category", "temperature", "turn")
    require(group in kinds, f"group must be one of {', '.join(kinds)}, not {group!r}")

    records = []
    for run_name, summary in zip(run_names(summaries), summaries, strict=True):
        for record in flatten(summary):
            kind = record.pop("group")
            group_name = record.pop("name")
            if kind == group:
                records.append({"run": run_name, group: group_name, **record})

    index_columns = ["run"] if group == "all" else ["run", group]
    table = _data_frame(records) if records else _data_frame([], columns=index_columns)
    return table.drop(columns="all", errors="ignore").set_index(index_columns)


def levels(*summaries: Summary) -> "DataFrame":
    """Return a table with a row for each level of each run's tree.

    Each argument is a result of `stats`. A run whose file has no alpha counts gives no rows. In the
    row of level `n`, `alpha_num` counts the rounds that had a draft to try after n accepted drafts.
    `alpha` counts the rounds that also accepted that next draft. `n_alpha` is `alpha / alpha_num`,
    with its interval in `n_alpha_low` and `n_alpha_high`. `per_position_rate` is `alpha` as a share
    of all the rounds.
    """
    records = []
    for run_name, summary in zip(run_names(summaries), summaries, strict=True):
        # `flatten` yields a record for each group of questions first, and the whole run's last.
        whole_run = list(flatten(summary))[-1]
        for level in range(len(summary["n_alpha"] or [])):
            record = {"run": run_name, "n": level, "alpha_kind": summary["alpha_kind"]}
            record |= {key: whole_run[f"{key}_{level}"] for key in _LEVEL_FIGURES}
            record["n_alpha_low"] = whole_run[f"n_alpha_{level}_low"]
            record["n_alpha_high"] = whole_run[f"n_alpha_{level}_high"]
            records.append(record)
    return _data_frame(records)


def variants(*pooled: Summary) -> "DataFrame":
    """Return a table with a row for each result of `pool_seeds`, indexed by variant and decoding.

    The table has the same columns as `eagle stats --pool-seeds --csv`. They include `seeds`, `tau`,
    `tau_low`, `tau_high`, `tau_difference` and `tau_difference_verdict`.
    """
    require(pooled, "give the results of pool_seeds()")
    require_variants(pooled)
    records = [variant_record(variant) for variant in pooled]
    return _data_frame(records).set_index(["variant", "decoding"])


def _choices(files: Sequence[File]) -> Iterator[tuple[Record, AnswerLine, Choice]]:
    """Yield `(columns, answer, choice)` for each choice of each answer in the files.

    `answer` is the line that a file has for one question, and a choice is one of the conversations
    that were generated for that question. `columns` identify the choice in a table.
    """
    names = file_names([str(file) for file in files])
    for name, file in zip(names, files, strict=True):
        reader = AnswerReader(Path(file))
        for answer in reader.answers():
            if answer.is_plain_request:
                run_name = f"{name} (plain requests)"
            else:
                caveats = {"lossy": answer.is_lossy, "learning": answer.learns}
                run_name = with_caveats(
                    name, caveats
                )  # This gives a name such as "typical (lossy)".
            for index, choice in enumerate(answer.choices):
                columns = {
                    "run": run_name,
                    "question_id": answer.question_id,
                    "task": task_of(answer.category, answer.bench_name),
                    "category": answer.category,
                    "choice": index,
                }
                yield columns, answer, choice
        if reader.truncation:
            warnings.warn(reader.truncation, stacklevel=3)


def _round_records(choice: Choice) -> Iterator[Record]:
    """Yield a record for each round of a choice, with whatever the file logs about the round."""
    lengths_per_turn = accept_lengths(choice)
    if not lengths_per_turn:
        return
    for turn_index in choice.answered():
        columns: dict[str, Any] = {"accept_length": lengths_per_turn[turn_index]}
        if choice.per_turn:
            turn = choice.per_turn[turn_index]
            columns |= turn.rounds.model_dump(exclude_none=True)
            texts_per_round = round_texts(turn)
            if texts_per_round:
                columns["text"] = ["".join(texts) for texts in texts_per_round]

        for round_index in range(len(columns["accept_length"])):
            values = {name: column[round_index] for name, column in columns.items()}
            yield {"turn": turn_index + 1, "round": round_index + 1, **values}


def _data_frame(records: list[Record], columns: list[str] | None = None) -> "DataFrame":
    pandas = import_extra("pandas", "notebooks")
    return pandas.DataFrame(records, columns=columns)

"""Read the questions of an evaluation from a file of prompts or conversations."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, PrivateAttr, model_validator

from eagle.conversations.rows import file_rows, is_table, table_delimiter
from eagle.conversations.schema import MESSAGE_KEYS, PROMPT_KEYS, Conversation
from eagle.errors import EagleError, require
from eagle.evaluation.questions.ids import ById, Category, Ids, QuestionId, Reference
from eagle.evaluation.questions.sets import find_set
from eagle.evaluation.questions.spreadsheet import Cell, read_references
from eagle.options import check_range, template_variables
from eagle.utils.flags import arg
from eagle.utils.records import as_records

_REFERENCE_KEYS = ("reference", "answer", "solution")


class Question(Conversation):
    question_id: QuestionId = Field(None, validation_alias=AliasChoices("question_id", "id"))
    category: Category = None
    reference: Reference = None
    _set_name: str | None = PrivateAttr(None)

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """A question that has both turns and messages asks its turns."""
        if isinstance(fields, dict):
            fields = _with_usual_names(fields)
        if isinstance(fields, dict) and any(_is_text(fields.get(key)) for key in PROMPT_KEYS):
            fields = {key: value for key, value in fields.items() if key not in MESSAGE_KEYS}
        return super()._expanded(fields)

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not self.turns:
            raise ValueError("it has no turns, no prompt, and no user's message in messages")
        return self

    @property
    def turns(self) -> list[str]:
        return self.asked or self.script.turns

    @property
    def set_name(self) -> str | None:
        """The name of the question set that it was read from, as a run's `bench_name` has it."""
        return self._set_name


def _with_usual_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a row of GSM8K or MATH, which has a `question` or a `problem`, and its `answer`."""
    prompt = fields.get("question") or fields.get("problem")
    has_a_prompt = any(fields.get(key) for key in (*PROMPT_KEYS, *MESSAGE_KEYS, "instruction"))
    if has_a_prompt or not isinstance(prompt, str):
        return fields
    references = (fields.get(key) for key in _REFERENCE_KEYS)
    reference = next((value for value in references if value not in (None, "")), None)
    others = {key: value for key, value in fields.items() if key not in _REFERENCE_KEYS}
    return others | {"turns": [prompt], "reference": reference}


def _is_text(turns: object) -> bool:
    return isinstance(turns[0] if isinstance(turns, list) and turns else turns, str)


@dataclass(frozen=True)
class QuestionOptions:
    """The questions to ask."""

    # demo (the default), mt_bench, spec_bench, humaneval, gsm8k, alpaca, sum or qa; or one of
    # DSpark's: dspark_gsm8k, dspark_math500, dspark_humaneval or dspark_mt_bench.
    bench_name: str | None = None
    question_file: Path | None = None
    """A JSON Lines file with turns, question_id and category, or a .txt file of prompts."""
    question_begin: int | None = None
    """The index of the first question to ask, counting from 0."""
    question_end: int | None = None
    """Stop before the question with this index."""
    question_step: int = 1
    """Take every n-th question."""
    chat_template_kwargs: Annotated[str | None, arg(metavar="JSON")] = None
    """Options for the chat template, such as {"enable_thinking": false}."""

    def __post_init__(self) -> None:
        check_range(self, "question_step", 1)
        template_variables(self.chat_template_kwargs)

    @property
    def name(self) -> str:
        if self.bench_name or self.question_file is None:
            return self.bench_name or "demo"
        path = self.question_file.absolute()  # The public sets are all <name>/question.jsonl.
        return path.parent.name if path.stem == "question" else path.stem


def read_questions(options: QuestionOptions) -> list[Question]:
    """Return the questions to ask."""
    questions = _read(options)
    chosen = questions[options.question_begin : options.question_end : options.question_step]
    require(
        chosen, f"--question-begin and --question-end leave none of the {len(questions)} questions"
    )
    for where, question in chosen:
        question.chat_template_kwargs |= template_variables(options.chat_template_kwargs)
        try:
            question.refuse_placeholders()
        except EagleError as error:
            raise EagleError(f"{where}: {error}") from None
    return [question for _, question in chosen]


def look_up(bench_name: str | None, question_file: Path | None) -> Mapping[str, Question]:
    """Return the questions by id, for answer files that do not hold them."""
    if bench_name is None and question_file is None:
        return {}
    questions = _read(QuestionOptions(bench_name, question_file))
    return ById({str(question.question_id): question for _, question in questions})


def _read(options: QuestionOptions) -> list[tuple[str, Question]]:
    """Return all the questions of the set, each with its place in the file."""
    path = options.question_file or find_set(options.name)
    warn = logging.getLogger(__name__).warning
    questions = list(as_records(file_rows(path), Question, on_torn=warn))
    require(questions, f"{path} holds no questions")
    ids = Ids()
    for where, question in questions:
        question.question_id = ids.admit(question.question_id, where)
        question._set_name = options.name
    if is_table(path):
        _read_reference_column(questions, table_delimiter(path))
    return questions


def _read_reference_column(questions: list[tuple[str, Question]], delimiter: str) -> None:
    """Replace the text of each cell with the reference that it stands for."""
    filled = [(where, question) for where, question in questions if question.reference]
    cells = [Cell(where, question.reference, len(question.turns)) for where, question in filled]
    for (_, question), reference in zip(filled, read_references(cells, delimiter), strict=True):
        question.reference = reference

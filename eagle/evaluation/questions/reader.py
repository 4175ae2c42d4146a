"""Read the questions of an evaluation from a file of prompts or conversations."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, PrivateAttr, model_validator
from tyro.conf import arg

from eagle.conversations.image_parts import has_media
from eagle.conversations.rows import file_rows, is_table, read_rows, table_delimiter
from eagle.conversations.schema import MESSAGE_KEYS, PROMPT_KEYS, Conversation, decode_if_json
from eagle.errors import EagleError, require
from eagle.evaluation.questions.ids import ById, Category, IdAssigner, QuestionId, Reference
from eagle.evaluation.questions.sets import find_set
from eagle.evaluation.questions.spreadsheet import Cell, read_references
from eagle.options import check_range, template_variables
from eagle.utils.records import as_records

_REFERENCE_KEYS = ("reference", "answer", "solution")


class Question(Conversation):
    """One row of a question file: a conversation in which the model answers each user turn."""

    question_id: QuestionId = Field(None, validation_alias=AliasChoices("question_id", "id"))
    category: Category = None
    reference: Reference = None
    _set_name: str | None = PrivateAttr(None)

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """Convert a raw row to the standard keys. `Conversation` calls this before validation.

        If the row has both the user's turns as texts and a list of messages, only the turns count.
        The exception is a row whose messages hold an image, which the turns would lose.
        """
        if isinstance(fields, dict):
            fields = _with_math_keys_renamed(fields)
            has_text_turns = any(_holds_text(fields.get(key)) for key in PROMPT_KEYS)
            if has_text_turns and not _messages_have_media(fields):
                fields = {key: value for key, value in fields.items() if key not in MESSAGE_KEYS}
        return super()._expanded(fields)

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if not self.turns:
            raise ValueError("it has no turns, no prompt, and no user's message in messages")
        return self

    @property
    def turns(self) -> list[str]:
        """The user's text in each turn.

        A row may list those texts directly, and `asked` then holds them. Otherwise they are taken
        from the row's messages.
        """
        return self.asked or self.script.turns

    @property
    def set_name(self) -> str | None:
        """The name of the set that this question comes from. A run stores it as `bench_name`."""
        return self._set_name


def _with_math_keys_renamed(fields: dict[str, Any]) -> dict[str, Any]:
    """Give a row of GSM8K or MATH the keys `turns` and `reference`. Other rows are unchanged.

    Such a row has its prompt under `question` or `problem`, and its reference under `answer` or
    `solution`.
    """
    standard_keys = (*PROMPT_KEYS, *MESSAGE_KEYS, "instruction")
    is_already_standard = any(fields.get(key) for key in standard_keys)
    problem = fields.get("question") or fields.get("problem")
    if is_already_standard or not isinstance(problem, str):
        return fields

    references = (fields.get(key) for key in _REFERENCE_KEYS)
    reference = next((value for value in references if value not in (None, "")), None)
    others = {key: value for key, value in fields.items() if key not in _REFERENCE_KEYS}
    return others | {"turns": [problem], "reference": reference}


def _messages_have_media(fields: dict[str, Any]) -> bool:
    lists = [decode_if_json(fields.get(key)) for key in MESSAGE_KEYS]
    return any(any(map(has_media, messages)) for messages in lists if isinstance(messages, list))


def _holds_text(turns: object) -> bool:
    """Say whether a value is a text or a list of texts, as opposed to a list of messages."""
    if isinstance(turns, list) and turns:
        return isinstance(turns[0], str)
    return isinstance(turns, str)


@dataclass(frozen=True)
class QuestionOptions:
    """The questions to ask."""

    bench_name: str | None = None
    """The name of the question set. The default is demo, which is bundled. The public sets are
    mt_bench, spec_bench, humaneval, gsm8k, alpaca, sum and qa, and DSpark's dspark_gsm8k,
    dspark_math500, dspark_humaneval and dspark_mt_bench."""
    question_file: Path | None = None
    """Read the questions from this file. It is a JSON Lines file whose rows have turns, question_id
    and category, a .txt file of prompts, or a folder of images."""
    question_begin: int | None = None
    """Start at the question with this index, counting from 0."""
    question_end: int | None = None
    """Stop before the question with this index."""
    question_step: int = 1
    """Take every n-th question."""
    chat_template_kwargs: Annotated[str | None, arg(metavar="JSON")] = None
    """Pass these options to the chat template, such as {"enable_thinking": false}."""

    def __post_init__(self) -> None:
        check_range(self, "question_step", low=1)
        template_variables(self.chat_template_kwargs)  # This refuses malformed JSON early.

    @property
    def name(self) -> str:
        """The name of the question set, which is taken from the file if no name was given."""
        if self.bench_name:
            return self.bench_name
        if self.question_file is None:
            return "demo"
        # The public sets are all stored as NAME/question.jsonl.
        path = self.question_file.absolute()
        return path.parent.name if path.stem == "question" else path.stem


def read_questions(options: QuestionOptions) -> list[Question]:
    """Return the questions that `options` select, with --chat-template-kwargs added to each."""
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


def look_up_questions(
    bench_name: str | None, question_file: str | PathLike[str] | None
) -> Mapping[str, Question]:
    """Return the questions of a question set by id.

    They supply the texts, categories and references that an answer file may lack.

    If neither a name nor a file is given, the mapping is empty.
    """
    if bench_name is None and question_file is None:
        return {}
    path = None if question_file is None else Path(question_file)
    questions = _read(QuestionOptions(bench_name, path))
    return ById({str(question.question_id): question for _, question in questions})


def _read(options: QuestionOptions) -> list[tuple[str, Question]]:
    """Return a pair `(where, question)` for each question. `where` names its file and line."""
    path = options.question_file or find_set(options.name)
    warn = logging.getLogger(__name__).warning
    # With `on_torn`, a half-written last line is skipped with a warning instead of being refused.
    rows = read_rows(str(path)) if path.is_dir() else file_rows(path)
    questions = list(as_records(rows, Question, on_torn=warn))
    require(questions, f"{path} holds no questions")

    ids = IdAssigner()
    for where, question in questions:
        question.question_id = ids.assign(question.question_id, where)
        question._set_name = options.name
    if is_table(path):
        _read_reference_column(questions, table_delimiter(path))
    return questions


def _read_reference_column(questions: list[tuple[str, Question]], delimiter: str) -> None:
    """Parse the questions' references in place. In a CSV or TSV file, they arrive as raw text."""
    filled = [(where, question) for where, question in questions if question.reference]
    cells = [Cell(where, question.reference, len(question.turns)) for where, question in filled]
    references = read_references(cells, delimiter)
    for (_, question), reference in zip(filled, references, strict=True):
        question.reference = reference

"""Question sets, in the layout of MT-bench and Spec-Bench."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, StrictInt

from eagle._errors import require, some_of
from eagle._json import read_records
from eagle._options import check_range

_BUILT_IN = {"demo": Path(__file__).parent / "data" / "demo.jsonl"}


class Question(BaseModel):
    question_id: StrictInt | str
    category: str | None = None
    turns: list[str] = Field(min_length=1)


@dataclass(frozen=True)
class QuestionOptions:
    bench_name: str | None = None
    """A built-in set: demo (the default). With --question-file, the set's name."""
    question_file: Path | None = None
    """JSON Lines with question_id, turns and, optionally, category."""
    question_begin: int | None = None
    """The index of the first question, from 0."""
    question_end: int | None = None
    """The index after the last question."""
    question_step: int = 1
    """Take every n-th question."""

    def __post_init__(self) -> None:
        check_range(self, "question_step", 1)

    @property
    def name(self) -> str:
        if self.bench_name or self.question_file is None:
            return self.bench_name or "demo"
        path = self.question_file.absolute()  # the public sets are all <name>/question.jsonl
        return path.parent.name if path.stem == "question" else path.stem


def read_questions(options: QuestionOptions) -> list[Question]:
    require(
        options.question_file or options.name in _BUILT_IN,
        f"--bench-name {options.name} is not built in ({some_of(_BUILT_IN)}); "
        "give its question.jsonl as --question-file",
    )
    path = options.question_file or _BUILT_IN[options.name]
    questions = read_records(path, Question)
    require(questions, f"{path} holds no questions")
    check_unique((question.question_id for question in questions), path)
    chosen = questions[options.question_begin : options.question_end : options.question_step]
    require(
        chosen, f"--question-begin and --question-end leave none of the {len(questions)} questions"
    )
    return chosen


def check_unique(ids: Iterable[int | str], path: Path) -> None:
    repeated = [name for name, count in Counter(map(str, ids)).items() if count > 1]
    require(not repeated, f"{path} has question_id {some_of(repeated)} more than once")

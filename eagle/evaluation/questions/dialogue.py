"""A conversation in progress."""

from dataclasses import dataclass, field

from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.evaluation.questions.reader import Question


@dataclass
class Dialogue:
    """One choice's answers to a question's turns."""

    question: Question
    index: int = 0
    system_prompt: str | None = None
    # As in upstream EAGLE, the next turn sees the earlier answers as stripped text.
    texts: list[str] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    failed: str | None = None  # The reason why the next turn has no answer.

    @property
    def is_over(self) -> bool:
        return self.failed is not None or len(self.texts) == len(self.question.turns)

    @property
    def next_turn(self) -> str:
        return f"turn {len(self.texts) + 1} of question {self.question.question_id}"

    @property
    def script(self) -> Script:
        return self.question.script.with_system(self.system_prompt)

"""The state of a question while its turns are being answered."""

from dataclasses import dataclass, field

from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.evaluation.questions.reader import Question


@dataclass
class Dialogue:
    """A conversation in progress about one question. Each answered turn adds one of `texts`."""

    question: Question
    index: int = 0
    """Which of the question's answers this is, from 0. `--num-choices` asks for several."""
    system_prompt: str | None = None
    texts: list[str] = field(default_factory=list)
    """The answers so far. As in upstream EAGLE, later turns see them as stripped text."""
    generations: list[Generation] = field(default_factory=list)
    failed: str | None = None
    """Why the next turn has no answer, if it failed."""

    @property
    def is_over(self) -> bool:
        return self.failed is not None or len(self.texts) == len(self.question.turns)

    @property
    def next_turn(self) -> str:
        """A phrase for error messages, such as "turn 2 of question 81"."""
        return f"turn {len(self.texts) + 1} of question {self.question.question_id}"

    @property
    def script(self) -> Script:
        return self.question.script.with_system(self.system_prompt)

"""Answer questions turn by turn with one method, or with several in alternation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from eagle._errors import EagleError
from eagle._files import exclusive
from eagle._terminal import progress_bar
from eagle._wiring import Method
from eagle.core._records import Request
from eagle.core._sampling import derive_seed
from eagle.decoders._chat import Message
from eagle.decoders._text import answer_text
from eagle.evaluation._answer_writer import AnswerFile, Dialogue
from eagle.evaluation._environment import environment, resolved_options
from eagle.evaluation._questions import Question

_log = logging.getLogger(__name__)


class Run:
    """One method and its answer file."""

    def __init__(
        self,
        method: Method,
        path: Path,
        model_id: str,
        *,
        num_choices: int = 1,
        batch_size: int = 1,
    ) -> None:
        self.method, self.num_choices, self.batch_size = method, num_choices, batch_size
        options = resolved_options(method) | {"num_choices": num_choices, "batch_size": batch_size}
        self.file = AnswerFile(path, model_id, options)

    def answer(self, questions: Sequence[Question], tick: Callable[[], object]) -> list[Dialogue]:
        """Answer and write one batch of questions. `tick` is called after every round."""
        choices = range(self.num_choices)
        grouped = [[Dialogue(question, index) for index in choices] for question in questions]
        dialogues = [dialogue for group in grouped for dialogue in group]
        for start in range(0, len(dialogues), self.batch_size):
            while self._next_turn(dialogues[start : start + self.batch_size], tick):
                pass
        for group in grouped:
            self.file.append(group, environment(self.method.models))
        return dialogues

    def _next_turn(self, dialogues: Sequence[Dialogue], tick: Callable[[], object]) -> bool:
        method = self.method
        waiting, requests = [], []
        for dialogue in dialogues:
            if dialogue.cut_short or len(dialogue.texts) == len(dialogue.question.turns):
                continue
            try:
                requests.append(next_request(method, dialogue))
                waiting.append(dialogue)
            except EagleError as error:  # first turns were checked: the history has grown too long
                dialogue.cut_short = str(error)
                _log.warning("%s", error)
        generations = method.engine.generate(requests, tick)
        for dialogue, generation in zip(waiting, generations, strict=True):
            text = answer_text(method.models.target.chat, generation, method.stops.strings)
            dialogue.generations.append(generation)
            dialogue.texts.append(text.strip())
        return bool(waiting)


def evaluate(runs: Sequence[Run], questions: Sequence[Question]) -> Iterator[list[Dialogue]]:
    """Yield each batch's dialogues once they are written. Runs alternate, so that drift cancels."""
    for run in runs:
        for question in questions:
            next_request(run.method, Dialogue(question, 0))
    with ExitStack() as locks:
        queues = []
        for run in runs:
            locks.enter_context(exclusive(run.file.path))
            pending = run.file.unanswered(questions)
            if done := len(questions) - len(pending):
                _log.info("%s already answers %d of %d", run.file.path, done, len(questions))
            if pending:
                run.method.warm_up(next_request(run.method, Dialogue(pending[0], 0)).prompt)
            size = max(1, run.batch_size // run.num_choices)
            queues += [(at, run, pending[at : at + size]) for at in range(0, len(pending), size)]
        total = sum(len(group) for _, _, group in queues)
        with progress_bar("answering", total, "question") as bar:
            for _, run, group in sorted(queues, key=lambda job: job[0]):
                dialogues = run.answer(group, tick=lambda: bar.update(0))
                bar.update(len(group))
                yield dialogues


def next_request(method: Method, dialogue: Dialogue) -> Request:
    """A later turn sees the earlier answers as decoded, stripped text, as upstream's does."""
    question, turn = dialogue.question, len(dialogue.texts)
    messages: list[Message] = []
    for asked, answered in zip(question.turns, dialogue.texts, strict=False):
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    messages.append({"role": "user", "content": question.turns[turn]})
    prompt = method.models.target.chat.prompt(messages)
    method.stops.check_prompt(prompt, f"turn {turn + 1} of question {question.question_id}")
    seed = derive_seed(method.sampling.seed, str(question.question_id), dialogue.index, turn)
    return Request(prompt, method.sampling.max_new_tokens, seed)

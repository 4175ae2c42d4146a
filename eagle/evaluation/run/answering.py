"""Answer conversations turn by turn. A turn that fails is recorded, and the others go on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from eagle.builder.method import Method
from eagle.core.noise import derive_seed
from eagle.core.records import Request
from eagle.engine.conversations import Asker, run_conversations
from eagle.engine.engine import BREAKDOWNS
from eagle.errors import EagleError
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.models.answer_reading import answer_text
from eagle.utils.terminal import printable

_log = logging.getLogger(__name__)


def next_request(method: Method, dialogue: Dialogue) -> Request:
    question, turn = dialogue.question, len(dialogue.texts)
    script = dialogue.script
    prompt = method.models.target.chat.prompt(script.history(dialogue.texts), script.variables)
    seed = turn_seed(method.sampling.seed, question.question_id, dialogue.index, turn)
    return method.request(prompt, dialogue.next_turn, seed=seed)


def turn_seed(seed: int, question_id: object, choice: int, turn: int) -> int:
    return derive_seed(seed, str(question_id), choice, turn)


def answer_all(
    method: Method,
    dialogues: Sequence[Dialogue],
    rows: int,
    tick: Callable[[], object],
    *,
    traces: bool,
) -> None:
    """Run `rows` dialogues at a time, and call `tick` after every step."""
    engine = method.new_engine(rows, traces=traces, scores=True, records_failures=True)
    conversations = (_converse(method, each, str(n)) for n, each in enumerate(dialogues))
    for _ in run_conversations(engine, conversations, rows):
        tick()


def _converse(method: Method, dialogue: Dialogue, salt: str) -> Asker:
    """A turn shares only its own dialogue's cache, so no time depends on the other questions."""
    while not dialogue.is_over:
        try:
            request = replace(next_request(method, dialogue), cache_salt=salt)
        except EagleError as error:
            _fail(dialogue, str(error))
            return
        generation = yield request
        if cause := generation.failure:
            _require_working(method, cause)
            _fail(dialogue, f"{dialogue.next_turn} broke down ({cause})")
            return
        dialogue.generations.append(generation)
        dialogue.texts.append(answer_text(method.models.target.chat, generation).strip())


def _fail(dialogue: Dialogue, reason: str) -> None:
    dialogue.failed = reason
    _log.warning("recorded as failed: %s", printable(reason))


def _require_working(method: Method, cause: str) -> None:
    """Stop if the error has left the GPU unusable, so that later turns are not marked failed."""
    try:
        method.warm_up([0])
    except BREAKDOWNS:
        raise EagleError(
            f"the device has stopped working ({cause}); run the command again to resume"
        ) from None

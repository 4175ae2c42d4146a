"""Answer conversations turn by turn. A turn that fails is recorded, and the others go on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from eagle.builder.method import Method
from eagle.core.noise import derive_seed
from eagle.core.records import PrefixCache, Request
from eagle.engine.conversations import Conversation, run_conversations
from eagle.errors import EagleError, cause_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.targets.text import answer_text
from eagle.utils.terminal import printable

_log = logging.getLogger(__name__)
_BREAKDOWNS = (RuntimeError, MemoryError)  # These include torch's out-of-memory errors.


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
    started: list[Dialogue] = []
    while waiting := [dialogue for dialogue in dialogues if not dialogue.is_over]:
        started.clear()
        try:
            conversations = (_converse(method, each, started) for each in waiting)
            engine = method.new_engine(traces=traces, scores=True)
            for _ in run_conversations(engine, conversations, rows):
                tick()
        except _BREAKDOWNS as error:
            cause = cause_of(error)
        else:
            return
        # This is outside the handler, because a traceback would keep the failed batch in memory.
        _require_working(method, cause)
        broken = [dialogue for dialogue in started if not dialogue.is_over]
        if len(broken) == 1:
            _fail(broken[0], f"{broken[0].next_turn} broke down ({cause})")
        else:
            _log.warning("a batch failed, so its rows are run one at a time (%s)", printable(cause))
            answer_all(method, broken, 1, tick, traces=traces)


def _converse(method: Method, dialogue: Dialogue, started: list[Dialogue]) -> Conversation:
    started.append(dialogue)
    prefix, chat = PrefixCache(), method.models.target.chat
    try:
        while not dialogue.is_over:
            more = len(dialogue.texts) + 1 < len(dialogue.question.turns)
            generation = yield replace(
                next_request(method, dialogue), prefix=prefix, update_prefix=more
            )
            dialogue.generations.append(generation)
            dialogue.texts.append(answer_text(chat, generation).strip())
    except EagleError as error:
        _fail(dialogue, str(error))
    finally:
        prefix.clear()


def _fail(dialogue: Dialogue, reason: str) -> None:
    dialogue.failed = reason
    _log.warning("recorded as failed: %s", printable(reason))


def _require_working(method: Method, cause: str) -> None:
    """Stop if the error has left the GPU unusable, so that later turns are not marked failed."""
    try:
        method.warm_up([0])
    except _BREAKDOWNS:
        raise EagleError(
            f"the device has stopped working ({cause}); run the command again to resume"
        ) from None

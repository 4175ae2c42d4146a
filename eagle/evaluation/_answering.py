"""Answer conversations turn by turn. A turn that fails is recorded, and the others go on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from eagle._errors import EagleError
from eagle._terminal import printable
from eagle._wiring import Method
from eagle.core._noise import derive_seed
from eagle.core._records import Request
from eagle.decoders._text import answer_text
from eagle.evaluation._dialogue import Dialogue, messages

_log = logging.getLogger(__name__)
_BREAKDOWNS = (RuntimeError, MemoryError)  # torch's errors, running out of memory among them


def next_request(method: Method, dialogue: Dialogue) -> Request:
    question, turn = dialogue.question, len(dialogue.texts)
    history = messages(dialogue.system_prompt, question.turns, dialogue.texts)
    prompt = method.models.target.chat.prompt(history)
    method.stops.check_prompt(prompt, dialogue.next_turn)
    seed = turn_seed(method.sampling.seed, question.question_id, dialogue.index, turn)
    return Request(prompt, method.sampling.max_new_tokens, seed)


def turn_seed(seed: int, question_id: object, choice: int, turn: int) -> int:
    return derive_seed(seed, str(question_id), choice, turn)


def answer_together(
    method: Method, dialogues: Sequence[Dialogue], tick: Callable[[], object], *, traces: bool
) -> None:
    """`tick` is called after every round."""
    engine = replace(method.engine, traces=traces, scores=True)

    def decode(batch: Sequence[tuple[Dialogue, Request]]) -> None:
        try:
            generations = engine.generate([request for _, request in batch], tick)
        except _BREAKDOWNS as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            for (dialogue, _), generation in zip(batch, generations, strict=True):
                text = answer_text(method.models.target.chat, generation, method.stops.strings)
                dialogue.generations.append(generation)
                dialogue.texts.append(text.strip())
            return
        # Outside the handler, whose traceback would keep the failed batch's memory.
        _require_working(method, cause)
        if len(batch) == 1:
            _fail(batch[0][0], f"{batch[0][0].next_turn} broke down ({cause})")
        else:
            _log.warning("a batch broke down, so its rows go one by one (%s)", printable(cause))
            for row in batch:
                decode([row])

    while waiting := [dialogue for dialogue in dialogues if not dialogue.is_over]:
        batch = []
        for dialogue in waiting:
            try:
                batch.append((dialogue, next_request(method, dialogue)))
            except EagleError as error:
                _fail(dialogue, str(error))
        decode(batch)


def _fail(dialogue: Dialogue, reason: str) -> None:
    dialogue.failed = reason
    _log.warning("recorded as failed: %s", printable(reason))


def _require_working(method: Method, cause: str) -> None:
    """After some errors a GPU runs nothing more. That must not be written down as failed turns."""
    try:
        method.warm_up([0])
    except _BREAKDOWNS:
        raise EagleError(
            f"the device has stopped working ({cause}); run the command again to resume"
        ) from None

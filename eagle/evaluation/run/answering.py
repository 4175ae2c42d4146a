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
    """Return the request for a dialogue's next turn, whose prompt holds the earlier answers."""
    script = dialogue.script
    prompt = method.models.target.chat.prompt(script.history(dialogue.texts), script.variables)
    turn_index = len(dialogue.texts)
    seed = turn_seed(
        method.sampling.seed, dialogue.question.question_id, dialogue.index, turn_index
    )
    # The label, such as "turn 2 of question 81", names the prompt in error messages.
    return method.request(prompt, label=dialogue.next_turn, seed=seed)


def turn_seed(seed: int, question_id: object, choice: int, turn: int) -> int:
    """Derive a turn's seed from the run's, so that its answer does not depend on other turns."""
    return derive_seed(seed, str(question_id), choice, turn)


def answer_all(
    method: Method,
    dialogues: Sequence[Dialogue],
    batch_size: int,
    on_step: Callable[[], object],
    *,
    traces: bool,
) -> None:
    """Answer every turn of the dialogues, `batch_size` at a time, and store the answers in them.

    `on_step` is called after every step of the engine. With `traces`, each round's tree is kept.
    A hosted target's server decodes plainly, whatever the method is.
    """
    # Each dialogue has its own cache salt. A turn therefore reuses only the cache of its own
    # earlier turns, and its time does not depend on which other questions were asked.
    conversations = (
        _converse(method, dialogue, cache_salt=str(index))
        for index, dialogue in enumerate(dialogues)
    )
    if method.models.server_writer:
        method.models.server_writer.run_conversations(conversations)
        return
    engine = method.new_engine(batch_size, traces=traces, scores=True, records_failures=True)
    for _ in run_conversations(engine, conversations, batch_size):
        on_step()


def _converse(method: Method, dialogue: Dialogue, cache_salt: str) -> Asker:
    """Yield the request for each turn of a dialogue, and record the answer that is sent back."""
    while not dialogue.is_over:
        try:
            request = replace(next_request(method, dialogue), cache_salt=cache_salt)
        except EagleError as error:
            _record_failure(dialogue, str(error))
            return

        generation = yield request
        if generation.failure:
            _require_working_device(method, generation.failure)
            _record_failure(dialogue, f"{dialogue.next_turn} broke down ({generation.failure})")
            return
        dialogue.generations.append(generation)
        dialogue.texts.append(answer_text(method.models.target.chat, generation).strip())


def _record_failure(dialogue: Dialogue, reason: str) -> None:
    dialogue.failed = reason
    _log.warning("recorded as failed: %s", printable(reason))


def _require_working_device(method: Method, cause: str) -> None:
    """End the run if an error has left the device unusable.

    Otherwise every later turn would be recorded as failed, and a resumed run would skip them all.
    """
    try:
        method.warm_up([0])  # Decoding a few tokens from a dummy prompt tests the device.
    except BREAKDOWNS:
        raise EagleError(
            f"the device has stopped working ({cause}); run the command again to resume"
        ) from None

"""Run many multi-turn conversations on one engine. Each answer triggers the next turn."""

from collections.abc import Generator, Iterable, Iterator

from eagle.core.records import Generation, Request
from eagle.engine.engine import Engine

# An asker is a generator that plays one conversation: `answer = yield request`, once for each turn.
Asker = Generator[Request, Generation, None]


def run_conversations(engine: Engine, conversations: Iterable[Asker], rows: int) -> Iterator[None]:
    """Keep `rows` conversations going at a time, and yield after every step of the engine."""
    unstarted = iter(conversations)
    waiting_for: dict[Generation, Asker] = {}

    def submit_next_turn(conversation: Asker, last_answer: Generation | None = None) -> None:
        try:
            request = conversation.send(last_answer) if last_answer else next(conversation)
        except StopIteration:
            return
        waiting_for[engine.submit(request)] = conversation

    while True:
        while len(waiting_for) < rows:
            conversation = next(unstarted, None)
            if conversation is None:
                break
            submit_next_turn(conversation)
        if not waiting_for:
            return

        for answer in engine.step():
            if answer.stop_reason:
                submit_next_turn(waiting_for.pop(answer), answer)
        yield

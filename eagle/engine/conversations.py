"""Drive an engine with many conversations, each of which asks again when it has been answered."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress

from eagle.core.records import Generation, Request
from eagle.engine.engine import Engine

# An asker holds one conversation. It yields each request, and is sent the answer.
Asker = Generator[Request, Generation, None]


def run_conversations(engine: Engine, conversations: Iterable[Asker], rows: int) -> Iterator[None]:
    """Keep `rows` conversations open at a time, and yield after every step of the engine."""
    unstarted = iter(conversations)
    asking: dict[Generation, Asker] = {}

    def ask(conversation: Asker, answer: Generation | None = None) -> None:
        with suppress(StopIteration):
            request = conversation.send(answer) if answer else next(conversation)
            asking[engine.submit(request)] = conversation

    while True:
        while len(asking) < rows and (conversation := next(unstarted, None)):
            ask(conversation)
        if not asking:
            return
        for answer in engine.step():
            if answer.stop_reason:
                ask(asking.pop(answer), answer)
        yield

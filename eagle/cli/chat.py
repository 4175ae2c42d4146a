"""The `eagle chat` command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.console import Console

from eagle.cli.printing import answer_figures
from eagle.cli.running import parse
from eagle.conversations.script import Message
from eagle.core.records import Generation, Request
from eagle.errors import EagleError
from eagle.options import DraftOptions, InteractiveSampling, TargetOptions, check_range
from eagle.utils.terminal import printable

if TYPE_CHECKING:
    from eagle.builder.method import Method
    from eagle.engine.engine import Engine

_STYLES = {"target": "yellow", "lookup": "cyan"}  # Any other drafter is green, as on the page.
_HELP = "/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


@dataclass(frozen=True)
class ChatOptions:
    """Hold a conversation. Each token is coloured by who earned it, and tau follows each answer.

    Example:
      eagle chat --temperature 0.7
    """

    system_prompt: str | None = None
    """A system message for the conversation."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSampling = field(default_factory=InteractiveSampling)

    def __post_init__(self) -> None:
        check_range(self.sampling, "max_new_tokens", 1)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ChatOptions, arguments, program)
    from eagle.builder.method import Method
    from eagle.models.answer_reading import answer_text
    from eagle.models.loaded import Models

    method = Method(Models(options.target), options.draft, options.sampling)
    chat = method.models.target.chat
    console = Console(markup=False, highlight=False, emoji=False)
    method.warm_up(chat.prompt([{"role": "user", "content": "Hello"}]))
    if sys.stdin.isatty():
        console.print("Each token has the colour of the drafter that guessed it, or of the target:")
        for source in [*(loader.name for loader in method.loaders), "target"]:
            console.print(source, style=_STYLES.get(source, "green"), end="  ")
        console.print(_HELP)
    system = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    history: list[Message] = list(system)
    # Each turn starts from the cache of the turn before. A head learns while the user types.
    engine = method.new_engine(max_rows=1, learns="while_idle")
    for line in _lines():
        if line == "/clear":
            history = list(system)
            continue
        asking = [*history, {"role": "user", "content": line}]
        try:
            request = method.request(chat.prompt(asking), "the conversation", seed=None)
        except EagleError as error:
            print(printable(f"{error}, or type /clear"), file=sys.stderr)
            continue
        if answer := _answer(method, engine, request, console):
            history = [*asking, {"role": "assistant", "content": answer_text(chat, answer).strip()}]
            print(answer_figures(answer, method), file=sys.stderr)
    engine.teaching.close()


def _lines() -> Iterator[str]:
    with suppress(ImportError):  # Importing it lets `input` edit lines. Windows does not have it.
        import readline  # noqa: F401
    with suppress(EOFError):
        while (line := input("\n> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line


def _answer(
    method: "Method", engine: "Engine", request: Request, console: Console
) -> Generation | None:
    from eagle.models.answer_reading import TextStream

    stream = TextStream(method.models.target.chat, method.drafter)
    answer = None
    with suppress(KeyboardInterrupt), closing(engine.stream([request])) as steps:
        for (answer,) in steps:
            for shown in stream.new_rounds(answer):
                for text, source in shown.pieces:
                    style = _STYLES.get(source, "green")
                    console.print(printable(text), style=style, end="", soft_wrap=True)
    console.print()
    return answer

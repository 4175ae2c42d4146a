"""The `eagle chat` command."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.console import Console

from eagle.cli.parser import Parser
from eagle.cli.printing import answer_figures
from eagle.cli.running import announce, starting_up
from eagle.conversations.image_parts import user_message
from eagle.conversations.script import Message
from eagle.core.records import Generation, Request
from eagle.errors import EagleError, require
from eagle.options import DraftOptions, InteractiveSamplingOptions, TargetOptions, check_range
from eagle.utils.terminal import printable

if TYPE_CHECKING:
    from eagle.builder.method import Method
    from eagle.engine.engine import Engine
    from eagle.text.chat import Chat

# A token's colour shows where it came from. The server's page uses the same colours.
_COLOURS = {"target": "yellow", "lookup": "cyan"}
_OTHER_DRAFTERS_COLOUR = "green"
_HELP = (
    "/image FILE attaches an image to your next message, /clear starts again, Ctrl-C stops an "
    "answer, and /exit or Ctrl-D leaves."
)


@dataclass(frozen=True)
class ChatOptions:
    """Hold a conversation. A token's colour shows which drafter guessed it, if any did.

    Each answer is followed by its speed and its tau, the mean number of tokens that a round
    emitted.

    Example:
      eagle chat --temperature 0.7
    """

    system_prompt: str | None = None
    """A system message for the conversation."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSamplingOptions = field(default_factory=InteractiveSamplingOptions)

    def __post_init__(self) -> None:
        check_range(self.sampling, "max_new_tokens", low=1)


# `common` names the most used options, which --help lists first.
PARSER = Parser(
    ChatOptions,
    common="base_model_path ea_model_path drafter system_prompt max_new_tokens temperature device",
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"starting a conversation with {options.target.base_model_path}")
    with starting_up():
        from eagle.builder.method import Method
        from eagle.models.loaded import Models

        method = Method(Models(options.target), options.draft, options.sampling)
        method.warm_up(method.models.target.chat.prompt([{"role": "user", "content": "Hello"}]))
    console = Console(markup=False, highlight=False, emoji=False)
    if sys.stdin.isatty():
        _print_legend(method, console)
    _converse(method, options.system_prompt, console)


def _print_legend(method: "Method", console: Console) -> None:
    console.print("Each token has the colour of the drafter that guessed it, or of the target:")
    drafters = [loader.name for loader in method.loaders]
    for source in [*drafters, "target"]:
        console.print(source, style=_colour_of(source), end="  ")
    console.print(_HELP)


def _converse(method: "Method", system_prompt: str | None, console: Console) -> None:
    """Answer each line that the user types, until the user leaves."""
    from eagle.models.answer_reading import answer_text

    chat = method.models.target.chat
    system_messages: list[Message] = []
    if system_prompt:
        system_messages.append({"role": "system", "content": system_prompt})
    history = system_messages
    attached: list[str] = []  # These images go with the next message.

    # One engine serves all the turns, so that each turn starts from the cache of the one before.
    # With --adapt, the head learns while the user types.
    engine = method.new_engine(max_rows=1, learns="while_idle")
    for line in _typed_lines():
        if line == "/clear":
            history = system_messages
            attached = []
            continue
        command, _, argument = line.partition(" ")
        if command == "/image":
            attached += _checked_image(chat, argument)
            continue

        messages = [*history, user_message(line, attached)]
        attached = []
        try:
            request = method.request(chat.prompt(messages), label="the conversation", seed=None)
        except EagleError as error:
            print(printable(f"{error}, or type /clear"), file=sys.stderr)
            continue

        answer = _stream_answer(method, engine, request, console)
        if answer is not None:
            reply = answer_text(chat, answer).strip()
            history = [*messages, {"role": "assistant", "content": reply}]
            print(answer_figures(answer, method), file=sys.stderr)
    engine.teaching.close()  # This stops the thread in which the head learns, with --adapt.


def _checked_image(chat: "Chat", typed_path: str) -> list[str]:
    """Return an image's file as a list of one `data:` URL, or print why it cannot be attached.

    The conversation keeps the file's bytes, so the file may change or vanish afterwards.
    """
    # If a file is dragged into a terminal, its path gets quotes, or a backslash before each space.
    path = typed_path.strip().strip("'\"").replace("\\ ", " ")
    path = os.path.expanduser(path)
    try:
        require(path, "give the image's path, as in /image photo.jpg")
        prompt = chat.prompt([user_message("", [path])])
        return [prompt.images[0].source.as_data_url()]
    except EagleError as error:
        print(printable(str(error)), file=sys.stderr)
        return []


def _typed_lines() -> Iterator[str]:
    """Yield each non-empty line of the input, until /exit or the end of the input."""
    # Importing readline lets the user edit a line. Windows does not have the module.
    with suppress(ImportError):
        import readline  # noqa: F401

    prompt = "\n> " if sys.stdin.isatty() else ""
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line


def _stream_answer(
    method: "Method", engine: "Engine", request: Request, console: Console
) -> Generation | None:
    """Print an answer in colour as it grows, and return it.

    Ctrl-C ends the answer early. The result is None if that happens before the first token.
    """
    from eagle.models.answer_reading import TextStream

    text_stream = TextStream(method.models.target.chat, method.drafter)
    answer = None
    with suppress(KeyboardInterrupt), closing(engine.stream([request])) as steps:
        for (answer,) in steps:
            for new_round in text_stream.new_rounds(answer):
                for text, source in new_round.pieces:
                    console.print(printable(text), style=_colour_of(source), end="", soft_wrap=True)
    console.print()
    return answer


def _colour_of(source: str) -> str:
    return _COLOURS.get(source, _OTHER_DRAFTERS_COLOUR)

"""The `eagle generate` command."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from eagle.cli.parser import Parser
from eagle.cli.printing import answer_figures
from eagle.cli.running import announce, starting_up
from eagle.conversations.audio import AUDIO
from eagle.errors import require
from eagle.options import DraftOptions, InteractiveSamplingOptions, TargetOptions
from eagle.utils.terminal import printable


@dataclass(frozen=True)
class GenerateOptions:
    """Stream the answer to one prompt, and then print tokens/s and tau on standard error.

    Tau is the mean number of tokens that a round emits. Plain decoding has a tau of 1.

    Example:
      eagle generate "Why is the sea salty?" --tree chain --levels 3
    """

    prompt: Positional[str | None] = None
    """The user's message. It goes through the model's chat template."""
    image: UseAppendAction[Annotated[tuple[str, ...], arg(metavar="FILE")]] = ()
    """An image for a vision-language target, which it sees before the message. Repeat this flag
    for several images."""
    audio: Path | None = None
    """Speech for a Whisper target, in place of the prompt: WAV, FLAC, MP3, OGG or M4A."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSamplingOptions = field(default_factory=InteractiveSamplingOptions)


# `common` names the most used options, which --help lists first.
PARSER = Parser(
    GenerateOptions,
    common="base_model_path ea_model_path drafter tree max_new_tokens temperature seed device",
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    if options.prompt is None:
        require(not options.image, "--image needs a prompt, such as 'Describe this image.'")
        require(options.audio, "give a prompt, or --audio")
    else:
        require(not options.audio, "give a prompt or --audio, not both")
        require(options.prompt.strip(), "the prompt is empty")
    announce(program, f"answering with {options.target.base_model_path}")
    with starting_up():
        from eagle.builder.method import Method
        from eagle.conversations.image_parts import user_message
        from eagle.models.answer_reading import TextStream
        from eagle.models.loaded import Models

        models = Models(options.target)
        chat = models.target.chat
        variables = {AUDIO: options.audio} if options.audio else {}
        prompt = chat.prompt([user_message(options.prompt or "", options.image)], variables)
        method = Method(models, options.draft, options.sampling)
        request = method.request(prompt)
        method.warm_up(prompt)

    text_stream = TextStream(chat)
    for (generation,) in method.new_engine().stream([request]):
        new_text = text_stream.new_text(generation)
        if sys.stdout.isatty():
            new_text = printable(new_text)
        print(new_text, end="", flush=True)
    print(flush=True)
    print(answer_figures(generation, method), file=sys.stderr)

"""The `eagle generate` command."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from eagle.cli.printing import answer_figures
from eagle.cli.running import parse
from eagle.conversations.audio import AUDIO
from eagle.errors import require
from eagle.options import DraftOptions, InteractiveSampling, TargetOptions
from eagle.utils.terminal import printable


@dataclass(frozen=True)
class GenerateOptions:
    """Stream the answer to one prompt, and then print tokens/s and tau on standard error.

    Example:
      eagle generate "Why is the sea salty?" --tree chain --levels 3
    """

    prompt: Positional[str | None] = None
    """The user's message. It goes through the model's chat template."""
    audio: Path | None = None
    """Speech for a Whisper target, in place of the prompt: WAV, FLAC, MP3, OGG or M4A."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSampling = field(default_factory=InteractiveSampling)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(GenerateOptions, arguments, program)
    require(
        (options.prompt is None) != (options.audio is None),
        "give a prompt or --audio, not both" if options.audio else "give a prompt, or --audio",
    )
    require(options.audio or (options.prompt or "").strip(), "the prompt is empty")
    from eagle.builder.method import Method
    from eagle.models.answer_reading import TextStream
    from eagle.models.loaded import Models

    method = Method(Models(options.target), options.draft, options.sampling)
    chat, variables = method.models.target.chat, {AUDIO: options.audio} if options.audio else {}
    prompt = chat.prompt([{"role": "user", "content": options.prompt}], variables)
    request = method.request(prompt)
    method.warm_up(prompt)
    text = TextStream(chat)
    for (generation,) in method.new_engine().stream([request]):
        new = text.new_text(generation)
        print(printable(new) if sys.stdout.isatty() else new, end="", flush=True)
    print(flush=True)
    print(answer_figures(generation, method), file=sys.stderr)

"""Write varied prompts for `eagle distill`, from the forms in a TOML file."""

import json
import random
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Annotated, Any

from eagle.cli.running import as_main, parse
from eagle.conversations.script import text_of
from eagle.errors import require
from eagle.train.data.conversations import read_conversations
from eagle.train.data.skipped import Skipped
from eagle.utils.files import atomic
from eagle.utils.flags import arg

_SHORTEST_PASSAGE = 500  # This counts characters.


@dataclass(frozen=True)
class Options:
    """Write prompts for writing, code, arithmetic, translation and more. A seed fixes them.

    Example:
      python train/write_prompts.py --count 1000 --seed 1 -o prompts.jsonl
    """

    output: Annotated[Path, arg(aliases=["-o"])]
    """The JSON Lines file to write."""
    count: int = 1000
    """The number of conversations."""
    seed: int = 0
    """Another seed gives other prompts."""
    passages: str | None = None
    """Conversations whose answers serve as passages. Without them, no prompt quotes a passage."""
    forms: Path = Path(__file__).parents[1] / "configs/prompts/forms.toml"
    """The kinds of prompt, and the words that fill them."""


class Writer:
    def __init__(self, forms: dict[str, Any], passages: list[str], seed: int) -> None:
        self._words, self._passages, self._random = forms["words"], passages, random.Random(seed)
        self._kinds = {
            name: kind
            for name, kind in forms["kinds"].items()
            if passages or not kind.get("quotes")
        }

    def conversation(self) -> dict[str, Any]:
        weights = [kind["weight"] for kind in self._kinds.values()]
        (name,) = self._random.choices(list(self._kinds), weights)
        kind = self._kinds[name]
        turns = [self._filled(kind["first"])]
        if self._random.random() < kind["second_turn"]:
            turns.append(self._filled(kind["second"]))
        return {"kind": name, "messages": [{"role": "user", "content": text} for text in turns]}

    def _filled(self, forms: list[str]) -> str:
        """Choose a form, and fill it. A name that occurs twice in it gets the same value."""
        form = Template(self._random.choice(forms))
        return form.substitute({name: self._value(name) for name in form.get_identifiers()})

    def _value(self, name: str) -> str:
        name = name.rstrip("0123456789")  # So $topic and $topic2 are two draws from one list.
        if name == "passage":
            return self._random.choice(self._passages)
        words = self._words[name]
        if isinstance(words, dict):
            return str(self._random.randint(words["least"], words["most"]))
        return self._filled(words)


def read_passages(path: str) -> list[str]:
    """Return the long answers that hold no code, each cut after its last full stop."""
    answers = (
        text_of(message)
        for _, conversation in read_conversations(path, Skipped())
        for message in conversation.messages
        if message["role"] == "assistant"
    )
    whole = (text[: text.rfind(".") + 1] for text in answers if "```" not in text)
    passages = [text for text in whole if len(text) >= _SHORTEST_PASSAGE]
    require(passages, f"{path} has no answer of {_SHORTEST_PASSAGE} characters without code")
    return passages


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(Options, arguments, program)
    require(not options.output.exists(), f"{options.output} exists; choose another --output")
    passages = read_passages(options.passages) if options.passages else []
    writer = Writer(tomllib.loads(options.forms.read_text("utf-8")), passages, options.seed)
    lines = (json.dumps(writer.conversation()) + "\n" for _ in range(options.count))
    with atomic(options.output) as scratch:
        scratch.write_text("".join(lines))


main = as_main(command, "write_prompts.py")

if __name__ == "__main__":
    sys.exit(main())

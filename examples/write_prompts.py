"""Write varied prompts for `eagle distill`, from the forms in a TOML file."""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from string import Template
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from eagle.cli.running import as_main, parse
from eagle.conversations.script import text_of
from eagle.errors import require, some_of
from eagle.train.data.conversations import read_conversations
from eagle.train.data.skipped import Skipped
from eagle.utils.files import atomic
from eagle.utils.flags import arg
from eagle.utils.option_files import read_toml
from eagle.utils.records import validate

_SHORTEST_PASSAGE = 500  # This counts characters.
_PASSAGE = "passage"
SomeForms = Annotated[list[str], Field(min_length=1)]


@dataclass(frozen=True)
class Options:
    """Write prompts for writing, code, arithmetic, translation and more. A seed fixes them.

    Example:
      python examples/write_prompts.py --count 1000 --seed 1 -o prompts.jsonl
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


class Kind(BaseModel, extra="forbid", allow_inf_nan=False):
    weight: float = Field(default=1, gt=0)
    first: SomeForms
    second: list[str] = []
    second_turn: float = Field(default=0, ge=0, le=1)


class Numbers(BaseModel, extra="forbid"):
    least: int
    most: int


class Forms(BaseModel, extra="forbid"):
    kinds: dict[str, Kind] = Field(min_length=1)
    words: dict[str, SomeForms | Numbers] = {}

    @model_validator(mode="after")
    def _every_form_can_be_filled(self) -> Self:
        uses = {}
        for name, words in self.words.items():
            require(
                _entry(name) == name,
                f"rename words.{name}: a final digit means another draw, as in $topic2",
            )
            if isinstance(words, Numbers):
                require(
                    words.least <= words.most, f"in words.{name}, `least` is greater than `most`"
                )
            else:
                uses[name] = self._entries(words)
        try:
            TopologicalSorter(uses).prepare()
        except CycleError as error:
            raise ValueError(f"words.{error.args[1][0]} refers to itself") from None
        for name, kind in self.kinds.items():
            require(
                kind.second or not kind.second_turn,
                f"kinds.{name} sets `second_turn`, so it needs forms in `second`",
            )
            self._entries(kind.first + kind.second)
        return self

    def quotes(self, forms: list[str]) -> bool:
        """Say whether filling these forms can draw a passage."""
        entries = self._entries(forms)
        inner = (self.words.get(name) for name in entries)
        return _PASSAGE in entries or any(isinstance(e, list) and self.quotes(e) for e in inner)

    def _entries(self, forms: list[str]) -> set[str]:
        """Return the entries that these forms name. Each of them must exist."""
        for form in forms:
            require(Template(form).is_valid(), f"{form!r} has a $ without a name; write it as $$")
        names = {_entry(name) for form in forms for name in Template(form).get_identifiers()}
        unknown = sorted(names - {*self.words, _PASSAGE})
        require(not unknown, f"[words] has no entry for {some_of(unknown)}")
        return names


def _entry(name: str) -> str:
    """$topic and $topic2 are two draws from one entry."""
    return name.rstrip("0123456789")


class Writer:
    def __init__(self, forms: Forms, passages: list[str], seed: int) -> None:
        self._words, self._passages, self._random = forms.words, passages, random.Random(seed)
        self._kinds = {
            name: kind
            for name, kind in forms.kinds.items()
            if passages or not forms.quotes(kind.first + kind.second)
        }
        require(self._kinds, "every kind of prompt quotes a passage, so give --passages")

    def conversation(self) -> dict[str, Any]:
        weights = [kind.weight for kind in self._kinds.values()]
        (name,) = self._random.choices(list(self._kinds), weights)
        kind = self._kinds[name]
        turns = [self._filled(kind.first)]
        if self._random.random() < kind.second_turn:
            turns.append(self._filled(kind.second))
        return {"kind": name, "messages": [{"role": "user", "content": text} for text in turns]}

    def _filled(self, forms: list[str]) -> str:
        """Choose a form, and fill it. A name that occurs twice in it gets the same value."""
        form = Template(self._random.choice(forms))
        return form.substitute({name: self._value(name) for name in form.get_identifiers()})

    def _value(self, name: str) -> str:
        if _entry(name) == _PASSAGE:
            return self._random.choice(self._passages)
        words = self._words[_entry(name)]
        if isinstance(words, Numbers):
            return str(self._random.randint(words.least, words.most))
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
    require(options.count > 0, "--count must be 1 or more")
    forms = validate(TypeAdapter(Forms), read_toml(options.forms), str(options.forms))
    passages = read_passages(options.passages) if options.passages else []
    writer = Writer(forms, passages, options.seed)
    lines = (json.dumps(writer.conversation()) + "\n" for _ in range(options.count))
    with atomic(options.output) as scratch:
        scratch.write_text("".join(lines))


main = as_main(command, "write_prompts.py")

if __name__ == "__main__":
    sys.exit(main())

"""Write varied prompts for `eagle distill`, from the forms in a TOML file.

A *form* is a text with placeholders, such as "Explain $topic to a child." The file groups its forms
into kinds of prompt, and its table `[words]` has an *entry* for each placeholder. An entry is a
range of numbers, or a list of further forms. A prompt is made by drawing a kind, then one of its
forms, and then a value for each placeholder.

$topic and $topic2 are two separate draws from the entry `topic`. The placeholder $passage needs no
entry, and stands for a long answer from the file that --passages names.
"""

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
from tyro.conf import arg

from eagle.cli.running import as_main, parse
from eagle.conversations.script import text_of
from eagle.errors import require, some_of
from eagle.train.data.conversations import read_conversations
from eagle.train.data.skipped import Skipped
from eagle.utils.files import atomic
from eagle.utils.option_files import read_toml
from eagle.utils.records import validate

_MIN_PASSAGE_CHARACTERS = 500
_PASSAGE = "passage"

FormList = Annotated[list[str], Field(min_length=1)]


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
    """One kind of prompt, such as arithmetic or translation."""

    weight: float = Field(default=1, gt=0)
    """How often this kind is drawn, relative to the other kinds."""
    first: FormList
    """The forms of the user's first message."""
    second: list[str] = []
    """The forms of the user's second message."""
    second_turn: float = Field(default=0, ge=0, le=1)
    """The probability that a conversation has a second message."""


class Numbers(BaseModel, extra="forbid"):
    """An entry that stands for an integer from `least` to `most`, both included."""

    least: int
    most: int


class Forms(BaseModel, extra="forbid"):
    """The contents of the TOML file."""

    kinds: dict[str, Kind] = Field(min_length=1)
    words: dict[str, FormList | Numbers] = {}

    @model_validator(mode="after")
    def _every_form_can_be_filled(self) -> Self:
        self._check_words()
        self._check_kinds()
        return self

    def can_quote_passage(self, forms: list[str]) -> bool:
        """Return whether filling these forms can draw a passage, directly or through an entry."""
        names = self._entries_used_by(forms)
        if _PASSAGE in names:
            return True
        entries = [self.words[name] for name in names]
        return any(self.can_quote_passage(entry) for entry in entries if isinstance(entry, list))

    def _check_words(self) -> None:
        """Check each entry of `[words]`, and that no entry needs itself in order to be filled."""
        dependencies = {}
        for name, entry in self.words.items():
            require(
                _entry_name(name) == name,
                f"rename words.{name}: a final digit means another draw, as in $topic2",
            )
            if isinstance(entry, Numbers):
                require(
                    entry.least <= entry.most, f"in words.{name}, `least` is greater than `most`"
                )
            else:
                dependencies[name] = self._entries_used_by(entry)

        try:
            TopologicalSorter(dependencies).prepare()
        except CycleError as error:
            cycle = error.args[1]
            raise ValueError(f"words.{cycle[0]} refers to itself") from None

    def _check_kinds(self) -> None:
        """Check that each kind has the forms that it needs, and that their placeholders exist."""
        for name, kind in self.kinds.items():
            if kind.second_turn > 0:
                require(
                    kind.second, f"kinds.{name} sets `second_turn`, so it needs forms in `second`"
                )
            self._entries_used_by(kind.first + kind.second)

    def _entries_used_by(self, forms: list[str]) -> set[str]:
        """Return the names of the entries that `forms` use. Raise an error if one is missing."""
        names = set()
        for form in forms:
            template = Template(form)
            require(template.is_valid(), f"{form!r} has a $ without a name; write it as $$")
            for placeholder in template.get_identifiers():
                names.add(_entry_name(placeholder))

        unknown = names - {*self.words, _PASSAGE}
        require(not unknown, f"[words] has no entry for {some_of(unknown)}")
        return names


def _entry_name(placeholder: str) -> str:
    """Return the entry that a placeholder draws from: `topic`, for both $topic and $topic2."""
    return placeholder.rstrip("0123456789")


class Writer:
    """A seeded source of random conversations."""

    def __init__(self, forms: Forms, passages: list[str], seed: int) -> None:
        self._words = forms.words
        self._passages = passages
        self._random = random.Random(seed)

        # Without passages, the kinds that might need one are left out.
        self._kinds = {
            name: kind
            for name, kind in forms.kinds.items()
            if passages or not forms.can_quote_passage(kind.first + kind.second)
        }
        require(self._kinds, "every kind of prompt quotes a passage, so give --passages")

    def conversation(self) -> dict[str, Any]:
        """Return a conversation of one or two user messages, which has no answers yet."""
        weights = [kind.weight for kind in self._kinds.values()]
        (name,) = self._random.choices(list(self._kinds), weights)
        kind = self._kinds[name]

        turns = [self._fill_one_of(kind.first)]
        if self._random.random() < kind.second_turn:
            turns.append(self._fill_one_of(kind.second))
        return {"kind": name, "messages": [{"role": "user", "content": text} for text in turns]}

    def _fill_one_of(self, forms: list[str]) -> str:
        """Draw a form and fill it. A placeholder that occurs twice in it gets the same value."""
        template = Template(self._random.choice(forms))
        values = {name: self._draw_value(name) for name in template.get_identifiers()}
        return template.substitute(values)

    def _draw_value(self, placeholder: str) -> str:
        name = _entry_name(placeholder)
        if name == _PASSAGE:
            return self._random.choice(self._passages)

        entry = self._words[name]
        if isinstance(entry, Numbers):
            return str(self._random.randint(entry.least, entry.most))
        return self._fill_one_of(entry)


def read_passages(path: str) -> list[str]:
    """Return the long answers in a file that hold no code, each cut after its last full stop."""
    answers = []
    for _, conversation in read_conversations(path, Skipped()):
        for message in conversation.messages:
            if message["role"] == "assistant":
                answers.append(text_of(message))

    passages = []
    for answer in answers:
        complete_sentences = answer[: answer.rfind(".") + 1]
        has_code = "```" in answer
        if not has_code and len(complete_sentences) >= _MIN_PASSAGE_CHARACTERS:
            passages.append(complete_sentences)

    require(passages, f"{path} has no answer of {_MIN_PASSAGE_CHARACTERS} characters without code")
    return passages


def command(arguments: Sequence[str], program: str) -> None:
    """Parse the command line, and write the prompts."""
    options = parse(Options, arguments, program)
    require(not options.output.exists(), f"{options.output} exists; choose another --output")
    require(options.count > 0, "--count must be 1 or more")

    forms = validate(TypeAdapter(Forms), read_toml(options.forms), str(options.forms))
    passages = read_passages(options.passages) if options.passages else []
    writer = Writer(forms, passages, options.seed)

    lines = [json.dumps(writer.conversation()) + "\n" for _ in range(options.count)]
    with atomic(options.output) as scratch:
        scratch.write_text("".join(lines))


main = as_main(command, "write_prompts.py")

if __name__ == "__main__":
    sys.exit(main())

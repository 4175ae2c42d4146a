"""The help lists every command and every flag, each described by words that were written for it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pytest
import tyro
from tyro.conf import Positional, Suppress, UseAppendAction, arg

from eagle.cli.catalog import COMMAND_GROUPS, COMMAND_NAMES, command_help, import_command
from eagle.cli.parser import Parser
from tests.support import eagle


def options_of(command):
    return [option for section in command_help(command).sections for option in section.options]


def test_the_overview_lists_each_command_under_its_job(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert eagle("--help") == 0
    printed = capsys.readouterr().out
    blocks = {block.splitlines()[0]: block for block in printed.split("\n\n")}
    for group in COMMAND_GROUPS:
        listed = re.findall(r"^  (\S+)", blocks[f"{group.title}:"], re.MULTILINE)
        assert listed == list(group.commands)
    assert max(map(len, printed.splitlines())) <= 80


@pytest.mark.parametrize("arguments", [[], ["genrate"]])
def test_a_missing_or_unknown_command_is_a_mistake_that_names_the_commands(arguments, capsys):
    assert eagle(*arguments) == 2
    assert "generate" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "check"])
def test_the_groups_of_training_have_their_own_headings(command):
    groups = {section.title: section.description for section in command_help(command).sections}
    assert groups["Data options"].startswith("The training data")
    assert groups["Head options"].startswith("The head's kind and shape")
    assert groups["Target options"].startswith("The target model")
    assert groups["Hyperparameters"].startswith("How the head is trained")
    assert groups["Server options"].startswith("A server")


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_every_option_has_a_docstring(command):
    assert [option.name for option in options_of(command) if not option.help] == []


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_no_two_groups_or_flags_share_a_description(command):
    descriptions = [section.description for section in command_help(command).sections]
    descriptions += [option.help for option in options_of(command)]
    assert descriptions
    assert [text for text, count in Counter(descriptions).items() if text and count > 1] == []


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_the_help_has_the_flags_that_the_parser_takes(command, capsys, monkeypatch):
    """tyro's own help is the reference. Ours leaves out only a --no-x that restates the default."""
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setitem(tyro._experimental_options, "utf8_boxes", False)
    with pytest.raises(SystemExit):
        tyro.cli(
            import_command(command).PARSER.options_class,
            args=["--help"],
            description="",
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
        )
    invocations = re.findall(r"^  (--?\w(?:\S| (?! ))*)", capsys.readouterr().out, re.MULTILINE)
    taken = set(re.findall(r"(?<!\S)--?[\w-]+", " ".join(invocations))) - {"-h", "--help"}

    listed = [flag for option in options_of(command) for flag in option.flags]
    assert len(listed) == len(set(listed))
    switches_off = [o.flags[0] for o in options_of(command) if not o.value and not o.default]
    assert set(listed) == taken - {flag.replace("--", "--no-", 1) for flag in switches_off}


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_the_help_fits_in_80_columns_apart_from_its_examples(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert eagle(command, "--help") == 0
    printed = capsys.readouterr()
    lines = [line for line in printed.out.splitlines() if not line.startswith("  eagle ")]
    assert [line for line in lines if len(line) > 80] == []
    assert printed.err == ""


@dataclass(frozen=True)
class ColourOptions:
    """How it is coloured."""

    shade: Literal["light", "dark"] | None = None
    """The shade."""
    varnish: bool = True
    """Varnish it."""


@dataclass(frozen=True)
class PaintOptions:
    """Paint a
    wall.

    Example:
      paint north -o out
    """

    wall: Positional[str]
    """The wall."""
    output: Annotated[Path, arg(aliases=["-o"])]
    """The `file`
    to write."""
    coats: tuple[int, ...] = (1, 2)
    """The coats."""
    note: UseAppendAction[tuple[str, ...]] = ()
    """A note."""
    key: str | None = field(default="secret", repr=False)
    """The key."""
    hidden: Suppress[bool] = False
    colour: ColourOptions = field(default_factory=ColourOptions)


def test_common_options_come_first_and_leave_their_groups(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    page = Parser(PaintOptions, common="shade output").help_page("paint")
    assert page.render().splitlines() == [
        "usage: paint WALL --output PATH [OPTIONS]",
        "",
        "Paint a wall.",
        "",
        "Example:",
        "  paint north -o out",
        "",
        "Arguments:",
        "  WALL                    The wall. (required)",
        "",
        "Common options:",
        "  --shade {light,dark}    The shade.",
        "  --output, -o PATH       The `file` to write. (required)",
        "",
        "Other options:",
        "  --coats N ...           The coats. (default: 1 2)",
        "  --note TEXT             A note. This flag may be repeated.",
        "  --key TEXT              The key.",
        "",
        "Colour options:",
        "  How it is coloured.",
        "",
        "  --varnish, --no-varnish",
        "                          Varnish it. (default: on)",
    ]


def test_the_help_shows_the_defaults_of_a_recipe(capsys):
    Path("recipe.toml").write_text("epochs = 37")
    assert eagle("train", "--recipe", "recipe.toml", "-h") == 0
    assert "(default: 37)" in " ".join(capsys.readouterr().out.split())


def test_help_after_two_dashes_is_an_argument():
    assert Parser(PaintOptions).parse(["-o", "out", "--", "--help"], "paint").wall == "--help"

"""The list of all commands, grouped by purpose. `eagle --help` and the manual are made from it."""

import importlib
from dataclasses import dataclass
from types import ModuleType

from eagle.cli.help_page import HelpPage


@dataclass(frozen=True)
class CommandGroup:
    """Commands with a common purpose, which the help lists under one title."""

    title: str
    commands: dict[str, str]
    """The one-sentence summary of each command, by the command's name."""


COMMAND_GROUPS = (
    CommandGroup(
        "Generate text",
        {
            "demo": "Compare plain, chain and tree decoding on a few questions.",
            "generate": "Stream the answer to a prompt.",
            "chat": "Hold a conversation, with the accepted drafts in colour.",
            "serve": "Serve OpenAI's API, metrics and a live page.",
        },
    ),
    CommandGroup(
        "Run experiments",
        {
            "eval": "Answer a question set, and log every round.",
            "sweep": "Run a grid of drafters, trees, rules and temperatures.",
            "replay": "Log the rounds that another method would have had on a run.",
            "tune": "Find the best static tree for a drafter, from a run's answers.",
            "bench": "Compare this engine's speed with transformers and llama.cpp.",
        },
    ),
    CommandGroup(
        "Understand results",
        {
            "stats": "Print the tau, n-alpha and speed of answer files.",
            "report": "Write an HTML page that compares runs and shows their rounds.",
            "score": "Print the task accuracy of an answer file.",
            "equal": "Check that two answer files hold the same output.",
            "oracle": "Find the tau of the best tree and draft length, with hindsight.",
            "doctor": "Find the mistake that keeps a head's acceptance low.",
        },
    ),
    CommandGroup(
        "Train a head",
        {
            "distill": "Let the target write training conversations.",
            "check": "Check a target, a head, its data and the device before training.",
            "train": "Train a head on a target's features.",
        },
    ),
    CommandGroup(
        "Share and extend",
        {
            "export": "Convert a head for another engine.",
            "push": "Upload a head and its model card to the Hub.",
            "test-plugin": "Test your own drafter, tree, rule, schedule, head or loss.",
        },
    ),
)
COMMAND_NAMES = [name for group in COMMAND_GROUPS for name in group.commands]


def import_command(name: str) -> ModuleType:
    """Import the module of the command `eagle NAME`."""
    return importlib.import_module(f"eagle.cli.{name.replace('-', '_')}")


def command_help(name: str) -> HelpPage:
    """Return what `eagle NAME --help` shows."""
    return import_command(name).PARSER.help_page(f"eagle {name}")

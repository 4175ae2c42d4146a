"""Dispatch `eagle COMMAND`. A command's module is imported only when that command runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from eagle.cli.running import run_command
from eagle.version import __version__

_COMMANDS = {
    "demo": "compare plain, chain and tree decoding on a few two-turn questions",
    "generate": "stream the answer to a prompt",
    "chat": "hold a conversation, with each token coloured by who earned it",
    "serve": "serve OpenAI's API, metrics and a live page",
    "eval": "answer a question set and log every round of every turn",
    "sweep": "run a grid of drafters, rules, trees and temperatures, and report on it",
    "replay": "log the rounds that another method would have had on finished answers",
    "tune": "find the best static tree for a drafter, from finished answers",
    "stats": "print the tau, n-alpha and speed of answer files, and explain them",
    "score": "print the task accuracy of an answer file",
    "oracle": "find the tau of the best tree and the best draft length, with hindsight",
    "doctor": "find the mistake that keeps a head's acceptance low",
    "equal": "check that two answer files hold the same output",
    "report": "write an HTML page that compares runs and shows their rounds",
    "bench": "compare this engine's speed with transformers and llama.cpp",
    "distill": "let the target write training conversations",
    "train": "train a head on a target's features",
    "check": "check a target, a head, its data and the device before training",
    "export": "write a head for another engine",
    "push": "upload a head and its model card to the Hub",
    "test-plugin": "run the contract tests on your own drafter, tree, rule, schedule, head or loss",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("eagle", description="EAGLE speculative decoding.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(arguments[:1]).command
    module = importlib.import_module(f"eagle.cli.{name.replace('-', '_')}")
    return run_command(module.command, arguments[1:], f"eagle {name}")

"""Let a benchmark call a script that runs in another Python environment.

A peer's requirements conflict with ours, so each peer is installed in an environment of its own.
The benchmark starts a *worker* script there, and the two exchange one line of JSON for each call.
This file needs only the standard library, because the workers import it too.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, Self


class Worker:
    """A running worker script. Use it in a `with` statement, which ends the process."""

    def __init__(self, python: Path, script_name: str, *arguments: object) -> None:
        script = Path(__file__).with_name(script_name)
        command = [str(word) for word in (python, script, *arguments)]
        self._name = script_name
        self._process = Popen(command, text=True, stdin=PIPE, stdout=PIPE)

    def __call__(self, **request: Any) -> Any:
        assert self._process.stdout is not None
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self._name} has failed; its error is above")
        return json.loads(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def serve(start: Callable[[], Callable[..., Any]]) -> None:
    """Be a worker: answer each request with the function that `start` returns."""
    # Whatever a library prints goes to standard error, so that it is not taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    answer = start()
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=replies, flush=True)

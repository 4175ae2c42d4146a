"""Every command says what it is doing before it imports torch, which takes seconds."""

import json
import os
import subprocess
import sys

import pytest

from eagle.cli.catalog import COMMAND_NAMES
from tests.support import ROOT

ANSWERS = str(ROOT / "tests/data/format-1/answers.jsonl")
# These commands need arguments. Every other command is run without any.
ARGUMENTS = {
    "generate": ["Hello"],
    "sweep": [str(ROOT / "configs/sweeps/fixed-trees.toml")],
    "replay": [ANSWERS, "--answer-file", "replayed.jsonl"],
    "tune": [ANSWERS, "--output", "tree.json"],
    "stats": [ANSWERS],
    "report": [ANSWERS],
    "score": [ANSWERS],
    "equal": [ANSWERS, ANSWERS],
    "oracle": [ANSWERS],
    "distill": ["--output", "data.jsonl"],
    "export": ["head", "--to", "vllm", "--output-dir", "exported"],
    "push": ["absent", "someone/head"],
    "test-plugin": ["--tree", "chain"],
}
CASES = {name: [name, *ARGUMENTS.get(name, [])] for name in COMMAND_NAMES}
CASES["check of a GPU"] = ["check", "--device", "cuda"]

# This program stops each command where it would import torch, and keeps its output until then.
PROGRAM = """
import contextlib, io, json, sys

class ImportsTorch(BaseException):
    pass

class StopAtTorch:
    def find_spec(self, name, path, target=None):
        if name in ("torch", "transformers"):
            raise ImportsTorch

sys.meta_path.insert(0, StopAtTorch())
from eagle.cli.main import main

outputs = {}
for case, arguments in json.loads(sys.argv[1]).items():
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        with contextlib.suppress(ImportsTorch):
            main(arguments)
    outputs[case] = out.getvalue(), err.getvalue()
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def outputs_before_torch(tmp_path_factory):
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(CASES)],
        cwd=tmp_path_factory.mktemp("announcing"),
        env=os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(finished.stdout)


@pytest.mark.parametrize("case", CASES)
def test_a_command_announces_itself_on_standard_error(case, outputs_before_torch):
    out, err = outputs_before_torch[case]
    program, _, activity = err.partition(": ")
    assert program == f"eagle {CASES[case][0]}"
    assert activity.split()[0].endswith("ing")
    assert f"{program}:" not in out

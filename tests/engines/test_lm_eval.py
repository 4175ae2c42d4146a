"""lm-evaluation-harness scores the default target through `eagle serve` as through transformers.

It is opt-in: EAGLE_LM_EVAL names the `lm_eval` program, from `pip install 'lm-eval[api]'`.
"""

import json
import subprocess
from pathlib import Path

import pytest

from eagle.options import DEFAULT_TARGET
from tests import support
from tests.engines.conftest import from_environment
from tests.serve.conftest import serve  # noqa: F401

CHOICES = {
    "The capital of France is": ["Paris", "a large potato", "Köln 🙂"],
    "Two plus two equals": ["four", "five", "4"],
    "Water freezes at": ["0 degrees Celsius", "noon", "100 °C"],
    "Once upon a time, " * 70 + "once upon a": ["time", "dime", "hill\n"],
}
TASK = {
    "task": "local",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "task/rows.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}],
}


def scores(program, model, arguments):
    """Return each continuation's log-likelihood, and whether it is the greedy one."""
    flags = ["--model", model, "--model_args", arguments, "--device", "cpu", "--batch_size", "12"]
    flags += ["--tasks", "local", "--include_path", "task", "--log_samples", "--output_path", model]
    subprocess.run([program, *flags], check=True, timeout=600)
    (samples,) = Path(model).rglob("samples_*.jsonl")
    found = [each for line in support.read_lines(samples) for each in line["filtered_resps"]]
    return [float(value) for value, _ in found], [str(greedy) for _, greedy in found]


def test_the_log_likelihoods_are_those_of_transformers(serve):  # noqa: F811
    program = from_environment("EAGLE_LM_EVAL")
    Path("task").mkdir()
    Path("task/local.yaml").write_text(json.dumps(TASK))
    rows = [{"text": text, "choices": choices, "label": 0} for text, choices in CHOICES.items()]
    support.write_lines("task/rows.jsonl", rows)
    server = serve(support.load_models(DEFAULT_TARGET), tree="chain")
    served = f"model={DEFAULT_TARGET},base_url={server.url}/v1/completions"
    ours, our_greedy = scores(program, "local-completions", served)
    theirs, their_greedy = scores(program, "hf", f"pretrained={DEFAULT_TARGET},dtype=float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert (len(ours), ours) == (12, pytest.approx(theirs, abs=1e-3))
    assert our_greedy == their_greedy
    assert {*our_greedy} == {"True", "False"}

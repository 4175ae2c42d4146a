"""Exported heads in real outside engines. These tests are opt-in (docs/how-to/interchange.md)."""

import os
from pathlib import Path

import pytest

import eagle
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.evaluation.questions.reader import QuestionOptions, read_questions

NEW_TOKENS, LEVELS = 64, 3


def from_environment(name):
    if not os.environ.get(name):
        pytest.skip(f"{name} is not set")
    return Path(os.environ[name])


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    return LlamaCheckout(from_environment("EAGLE_LLAMA_CPP"), tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="session")
def vllm_python():
    return from_environment("EAGLE_VLLM_PYTHON")


@pytest.fixture(scope="session")
def model():
    return eagle.load(device="cpu")


@pytest.fixture(scope="session")
def prompts(model):
    return [model.encode(each.turns[0]) for each in read_questions(QuestionOptions())]


@pytest.fixture(scope="session")
def trained(model, tmp_path_factory):
    """trained(name, **options) is a head that was trained once. EAGLE_HEADS keeps such heads."""
    folder = Path(os.environ.get("EAGLE_HEADS") or tmp_path_factory.mktemp("heads"))

    def train(name, **options):
        if not (folder / name / "config.json").exists():
            kept = {"feature_dir": folder / "features", "taps": (2, 15, 27)}
            data = model.distill(
                output=folder / "data.jsonl", count=192, max_new_tokens=128, **kept
            )
            settings = {"epochs": 3, "eval_prompts": 0, "unroll": 2, "loss_vocab_size": 2048}
            model.train(data=data, output_dir=folder / name, **kept, **settings | options)
        return folder / name

    return train

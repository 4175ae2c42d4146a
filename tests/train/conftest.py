import pytest

from eagle.cli.train import parse_training
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer
from tests.support import TOY_TARGET, conversation, run, toy_engine, words, write_lines


@pytest.fixture(scope="session")
def conversations(toy):
    """The toy target's own answers, of unequal length."""
    prompts = [[n, 95 - n, n // 2] for n in range(40)]
    answers = [run(toy_engine(toy), prompt, 20 + prompt[0] % 9).tokens for prompt in prompts]
    return [conversation(words(p), words(a)) for p, a in zip(prompts, answers, strict=True)]


@pytest.fixture
def data(conversations):
    return write_lines("data.jsonl", conversations)


@pytest.fixture
def make_setup():
    def make(*flags):
        arguments = [*TOY_TARGET, "--data", "data.jsonl", *flags]
        return Setup(parse_training(list(map(str, arguments)), "test"))

    return make


@pytest.fixture
def make_trainer(make_setup):
    return lambda *flags: Trainer(make_setup(*flags), TorchOptimizer())

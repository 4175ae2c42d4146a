"""A drafter that pauses catches up correctly, whatever happened to its batch in the meantime."""

import random
from dataclasses import replace

import pytest

from eagle import SamplingParams
from eagle.core.learning import InUse, Learner
from eagle.core.policy import NoDraft
from eagle.core.records import Request
from eagle.drafters.memory import Memory
from eagle.engine.proposer import Speculation
from eagle.engine.window import Window
from eagle.tree.auto.pacer import Pacer
from eagle.tree.wrapper import PolicyWrapper
from tests import support

TEXT = [n * 37 % 250 for n in range(70)]
WINDOW = 48


class PausingTree(PolicyWrapper):
    """It drafts a chain, or nothing while `is_paused`, as --tree auto does by its clock."""

    def __init__(self):
        super().__init__(support.chain(3))
        self.pauses_drafters = True
        self.is_paused = False

    def plan(self, workload):
        return NoDraft() if self.is_paused else self.inner

    def grow(self, frontier, limits=None):
        return self.inner.grow(frontier, limits)


class ReplacedHead(Learner):
    """It stands for --adapt, which puts a new version of its head in use between two steps."""

    name = "eagle"
    reads_features = True

    def __init__(self, drafter):
        self.in_use = InUse(drafter, 0)

    def add(self, answer):
        pass

    def publish_a_version(self):
        self.in_use = self.in_use._replace(version=self.in_use.version + 1)


def learning_engine(model):
    engine = support.make_method(model.models, model.head_folder, "chain").new_engine()
    head = ReplacedHead(engine.speculation.drafters["eagle"])
    memory = Memory(1000)
    tree = PausingTree()
    drafters = {"eagle": head.in_use.drafter, "memory": memory}
    window = Window("eagle", WINDOW)
    speculation = Speculation(drafters, tree, learners=[head, memory], version=0, window=window)
    return replace(engine, speculation=speculation, retries=()), head, tree


def assert_plain_decodings(model, answers):
    plain = support.make_method(model.models, None).new_engine()
    wanted = plain.generate([answer.request for answer in answers])
    for answer, alone in zip(answers, wanted, strict=True):
        length = len(answer.tokens) if answer.stop_reason == "abort" else None
        assert answer.tokens == alone.tokens[:length]


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_restarted_row_is_not_given_the_prefix_of_a_row_that_joined_later(tiny, family):
    """The head's window restarts one row during a pause, and a prompt with a kept prefix joins."""
    engine, _, tree = learning_engine(tiny(family))
    engine.generate([Request(TEXT[:40], SamplingParams(3))])  # The head's cache of it is kept.
    tree.is_paused = True
    restarted = engine.submit(Request(TEXT[20:66], SamplingParams(20)))
    while restarted.length < WINDOW + 3:
        engine.step()
    joined = engine.submit(Request([*TEXT[:40], 5], SamplingParams(6)))
    engine.step()
    tree.is_paused = False
    while engine.has_unfinished_requests:
        engine.step()
    assert joined.reused_tokens > 0
    assert restarted.rounds[-4].nodes > 0
    assert_plain_decodings(tiny(family), [restarted, joined])


def test_a_resting_tree_does_not_learn_from_the_last_round_of_an_earlier_batch(tiny, monkeypatch):
    model = tiny("qwen3.5")
    method = support.make_method(model.models, model.head_folder, {"drafter": "eagle+memory"})
    engine = method.new_engine(retries=())
    stop_at_two = Request(TEXT, SamplingParams(9), stop_when=lambda answer: len(answer.tokens) > 1)
    engine.generate([stop_at_two])  # Its batch of one row ends in a round that drafts.
    monkeypatch.setattr(Pacer, "is_resting", True)
    answers = engine.generate([Request([first], SamplingParams(4)) for first in range(3)])
    assert_plain_decodings(model, answers)


@pytest.mark.parametrize("seed", range(3))
def test_requests_that_come_and_disconnect_among_pauses_and_new_heads(tiny, seed):
    model = tiny("qwen3.5")
    engine, head, tree = learning_engine(model)
    engine = replace(engine, prefill_chunk=32, max_rows=4)
    generator = random.Random(seed)
    answers = []
    for _ in range(120):
        event = generator.choice(["arrive"] * 3 + ["abort", "pause", "pause", "publish", "wait"])
        if event == "arrive":
            prompt = [*TEXT[: generator.choice([0, 1, 20, 40, 70])], generator.randrange(4)]
            sampling = SamplingParams(generator.choice([1, 4, 20]))
            answers.append(engine.submit(Request(prompt, sampling)))
        elif event == "abort" and answers:
            engine.abort(generator.choice(answers[-4:]).request_id)
        elif event == "pause":
            tree.is_paused = generator.random() < 0.6
        elif event == "publish":
            head.publish_a_version()
        engine.step()
    while engine.has_unfinished_requests:
        engine.step()
    assert_plain_decodings(model, answers)

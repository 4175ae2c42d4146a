"""Several samples of one prompt differ, at every entry point, and a seed reproduces them."""

import pytest
import torch

import eagle
from eagle import SamplingParams
from tests import support
from tests.support import TOY

PROMPT = [9, 88, 8]
HOT = {"temperature": 5.0, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def model():
    return eagle.load(base_model_path=TOY / "target", device="cpu", drafter="none", **HOT)


def generated(model, prompts, **options):
    return [tuple(answer.token_ids) for answer in model.generate(prompts, **options)]


def added(engine, samplings):
    ids = [engine.add_request(PROMPT, sampling) for sampling in samplings]
    answers = {}
    while engine.has_unfinished_requests:
        answers |= {answer.request_id: answer for answer in engine.step()}
    return [tuple(answers[request_id].tokens) for request_id in ids]


def test_without_a_seed_every_answer_is_a_new_sample(model):
    samples = generated(model, [PROMPT] * 8) + generated(model, [PROMPT] * 8)
    samples += added(model.engine(), [None] * 8)
    samples += added(model.engine(), [SamplingParams(**HOT)] * 8)
    assert len(set(samples)) == 32
    assert len({"".join(model.stream(PROMPT)) for _ in range(8)}) == 8


def test_with_a_seed_the_samples_are_reproducible_and_still_differ(model):
    samples = generated(model, [PROMPT] * 8, seed=3)
    assert len(set(samples)) == 8
    assert generated(model, [PROMPT] * 8, seed=3, batch_size=3) == samples
    assert added(model.engine(seed=3), [None] * 8) == samples
    assert added(model.engine(seed=3), [SamplingParams(**HOT)] * 8) == samples
    assert set(samples).isdisjoint(generated(model, [PROMPT] * 8, seed=4))


def test_a_prompts_samples_do_not_depend_on_the_other_prompts(model):
    mixed = generated(model, [[5], PROMPT, [5], [6], PROMPT], seed=3)
    assert [mixed[1], mixed[4]] == generated(model, [PROMPT] * 2, seed=3)


def test_a_requests_own_seed_gives_the_text_of_that_seed(model):
    samples = added(model.engine(seed=1), [SamplingParams(**HOT, seed=3)] * 2)
    assert samples == generated(model, [PROMPT], seed=3) * 2


def test_torchs_seed_reproduces_unseeded_samples_and_greedy_answers_leave_it_alone(model):
    torch.manual_seed(5)
    samples = generated(model, [PROMPT] * 2)
    torch.manual_seed(5)
    generated(model, [PROMPT], temperature=0)
    assert generated(model, [PROMPT] * 2) == samples


def test_the_generate_command_samples_anew_unless_it_has_a_seed(capsys):
    def answer(*flags):
        hot = ["--temperature", 5, "--max-new-tokens", 12, "--drafter", "none"]
        assert support.eagle("generate", "t9", *support.TOY_TARGET, *hot, *flags) == 0
        return capsys.readouterr().out

    assert answer() != answer()
    assert answer("--seed", 0) == answer("--seed", 0)

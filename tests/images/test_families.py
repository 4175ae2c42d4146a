"""Every family gives transformers' ids after an image, however its work is cut and joined."""

from dataclasses import replace

import pytest
import torch

from eagle.core import records
from eagle.core.records import Request
from eagle.core.target import prefill_text
from eagle.engine.pool import PoolLimits
from eagle.errors import EagleError
from eagle.models.hf import image_prefill
from eagle.models.hf import vision as vision_module
from eagle.nn.cache import KVCache
from eagle.options import SamplingParams
from tests import support
from tests.images.vision_models import (
    FAMILIES,
    REAL_CONFIGS,
    VARIANTS,
    answering,
    asking,
    picture,
    transformers_inputs,
)

pytestmark = pytest.mark.needs("trl")
EVERY_MODEL = [*FAMILIES, *VARIANTS, *REAL_CONFIGS]
COUNT = 14
FIRST = asking("What is this?", picture(0))
CONVERSATIONS = [
    [FIRST],
    [asking("And no image at all?")],
    [asking("What is this?", picture(1))],  # Only the pixels differ from the first.
    [asking("Compare them.", picture(0), picture(2, (64, 130)))],
    [FIRST, answering("Blocks."), asking("And this one?", picture(3, (130, 40)))],
    [FIRST, answering("Blocks."), asking("Of which colours?")],
]


def requests_for(model, conversations=CONVERSATIONS, **sampling):
    sampling = SamplingParams(COUNT, **sampling)
    return [
        Request.of(model.prompt(messages), sampling, ignore_eos=True) for messages in conversations
    ]


def ids_of(engine, requests):
    return [answer.tokens for answer in engine.generate(requests)]


def assert_gives_transformers_ids(model):
    expected = [model.greedy(messages, COUNT) for messages in CONVERSATIONS]
    requests = requests_for(model)
    method = support.make_method(model.models, model.head, "dynamic")
    # Rows join a running batch, start from each other's prefixes, and are prefilled in chunks.
    assert ids_of(method.new_engine(max_rows=3, prefill_chunk=5), requests) == expected
    assert ids_of(method.new_engine(), requests) == expected

    # A random head's drafts are never accepted. These trees hold the right tokens at mixed ranks.
    for request, ids in zip(requests, expected, strict=True):
        engine = support.scripted(
            method.new_engine(), [request.prompt + ids], rank=support.mixed_ranks
        )
        (answer,) = engine.generate([request])
        assert answer.tokens == ids
        assert len(answer.rounds) < COUNT - 1


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_family_gives_transformers_ids(vision, name):
    model = vision(name)
    assert not model.models.step_downs
    assert model.models.decoder.fused is not None
    assert_gives_transformers_ids(model)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_prompt_and_its_taps_are_transformers_own(vision, name):
    model = vision(name)
    messages = CONVERSATIONS[4]
    inputs = transformers_inputs(model.processor, messages)
    prompt = model.prompt(messages)
    ours = model.models.target.image_processor.model_inputs(prompt)
    assert ours["input_ids"].tolist() == inputs["input_ids"].tolist()

    layers = model.reference.get_decoder().layers
    layer_inputs = []
    with torch.inference_mode():
        with layers[1].register_forward_pre_hook(lambda _, given: layer_inputs.append(given[0])):
            logits = model.reference(**inputs).logits
        output = prefill_text(
            model.models.decoder, torch.tensor(prompt.tokens), taps=[1], images=prompt.images
        )
        torch.testing.assert_close(model.reference(**ours).logits, logits)
    tap = output.features[..., : layer_inputs[0].shape[-1]]
    torch.testing.assert_close(tap, layer_inputs[0], atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(output.logits[0, 0], logits[0, -1], atol=2e-3, rtol=2e-3)


def _no_shift(self, shift):
    pass


def _shifts_stay_with_their_old_rows(self, rows, keep_rows=KVCache.keep_rows):
    shifts = self._shifts
    keep_rows(self, rows)
    if shifts is not None:
        self._shifts = shifts[: len(rows)]


def _one_axis(self, image):
    return torch.arange(len(image.tokens))[None]


def _no_deepstack(features, placeholders, part_of=vision_module.part_of):
    part = part_of(features, placeholders)
    part.deepstack_features = []
    return part


PLANTED_FAULTS = {
    "a lost position shift": ("qwen2_5_vl", KVCache, "set_position_shift", _no_shift),
    "a hybrid's lost shift": ("qwen3_5", KVCache, "set_position_shift", _no_shift),
    "another row's shift": ("qwen3_vl", KVCache, "keep_rows", _shifts_stay_with_their_old_rows),
    "one position axis": ("qwen3_vl", vision_module.Vision, "positions", _one_axis),
    "no DeepStack": ("qwen3_vl", image_prefill, "part_of", _no_deepstack),
    "a causal image": (
        "gemma3",
        image_prefill,
        "BidirectionalAttention",
        lambda c, m, _: c.attention(m),
    ),
    "a prefix blind to pixels": ("llava", records, "cache_keys", lambda tokens, images: tokens),
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_a_planted_fault_fails_that_test(vision, monkeypatch, fault):
    name, owner, attribute, value = PLANTED_FAULTS[fault]
    model = vision(name)
    monkeypatch.setattr(owner, attribute, value)
    with pytest.raises(AssertionError, match=r"assert \["):
        assert_gives_transformers_ids(model)


def test_a_family_that_does_more_with_an_image_is_refused_at_its_first(vision, monkeypatch):
    monkeypatch.setattr(vision_module, "_TESTED_FAMILIES", ())
    monkeypatch.setattr(vision_module, "_bidirectional_layers", lambda config, layers: frozenset())
    model = vision("gemma3")
    engine = support.make_method(support.load_models(model.folder), None).new_engine()
    with pytest.raises(EagleError, match="images are not supported for the model type gemma3"):
        engine.generate(requests_for(model)[:1])


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_an_image_that_is_longer_than_a_chunk_runs_in_pieces(vision, name):
    model = vision(name)
    messages = [asking("What is this?", picture(0, (800, 720)))]
    processor_options = '{"size": {"shortest_edge": 1024, "longest_edge": 900000}}'
    models = support.load_models(model.folder, processor_kwargs=processor_options)
    prompt = models.target.chat.prompt(messages)
    assert len(prompt.images[0].tokens) > 512

    size = {"shortest_edge": 1024, "longest_edge": 900_000}
    with torch.inference_mode():
        logits = model.reference(**transformers_inputs(model.processor, messages, size=size)).logits
        output = prefill_text(models.decoder, torch.tensor(prompt.tokens), images=prompt.images)
    torch.testing.assert_close(output.logits[0, 0], logits[0, -1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma4"])
def test_a_later_question_about_an_image_encodes_nothing(vision, name):
    model = vision(name)
    engine = support.make_method(model.models, model.head, "chain").new_engine()
    conversations = [[FIRST], CONVERSATIONS[5], [asking("Is it?", picture(0))], CONVERSATIONS[2]]
    first, follow_up, other_question, other_image = [
        engine.generate([request])[0] for request in requests_for(model, conversations)
    ]

    (image,) = first.request.images
    assert 0 < first.encoder_time < first.prefill_time
    for answer in (follow_up, other_question):
        assert answer.encoder_time == 0
        assert answer.reused_tokens >= image.stop
    assert other_image.request.prompt == first.request.prompt
    assert other_image.encoder_time > 0
    assert other_image.reused_tokens <= image.start


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_target_gives_the_same_bits_in_any_batch(vision, name, precision):
    model = vision(name)
    models = support.load_models(model.folder, quantize=precision)
    requests = [replace(request, logprobs=0) for request in requests_for(model)]
    plain = support.make_method(models, None)
    expected = [plain.new_engine().generate([request])[0] for request in requests]

    engine = support.make_method(models, model.head, "dynamic").new_engine(3, prefill_chunk=5)
    for answer, alone in zip(engine.generate(requests), expected, strict=True):
        assert answer.token_scores == alone.token_scores


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_torchs_plain_operations_give_transformers_ids(vision, name):
    model = vision(name)
    models = support.load_models(model.folder, kernels="plain")
    engine = support.make_method(models, model.head, "dynamic").new_engine(3)
    expected = [model.greedy(messages, COUNT) for messages in CONVERSATIONS]
    assert ids_of(engine, requests_for(model)) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_preempted_request_reads_its_image_again(vision, name):
    model = vision(name)
    requests = requests_for(model, CONVERSATIONS[:3])
    requests = [replace(request, sampling=SamplingParams(150)) for request in requests]
    method = support.make_method(model.models, model.head, "chain")
    expected = ids_of(method.new_engine(), requests)

    state_tokens = model.models.decoder.state_tokens
    engine = method.new_engine(limits=PoolLimits(tokens=384 + 3 * state_tokens))
    preempted = []
    preempt = engine.scheduler.preempt
    engine.scheduler.preempt = lambda answers: (preempted.extend(answers), preempt(answers))
    assert ids_of(engine, requests) == expected
    assert any(answer.request.images for answer in preempted)


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_a_prompt_starts_with_one_bos_as_the_processors_own_template_call_does(vision, name):
    model = vision(name)
    for messages in CONVERSATIONS[:2]:
        (ids,) = model.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True
        )
        assert model.prompt(messages).tokens == ids
        assert ids.count(model.processor.tokenizer.bos_token_id) == 1

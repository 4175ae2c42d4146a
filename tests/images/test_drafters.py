"""Every drafter, rule and replayed round works after an image."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import eagle as package
from eagle.drafters.lookup import LookupDrafting
from eagle.engine.graphs import Graphs
from eagle.errors import EagleError
from eagle.train.adapting.traffic import Traffic
from tests import support
from tests.engine.recording import Recorder
from tests.images.test_families import CONVERSATIONS, COUNT, FIRST, ids_of, requests_for
from tests.images.vision_models import VOCAB, asking, picture

pytestmark = pytest.mark.needs("trl")


@pytest.fixture(scope="module")
def drafting(vision, tmp_path_factory):
    """drafting(name) gives the options of one drafter for the tiny Qwen3-VL."""
    model = vision("qwen3_vl")
    shape = model.models.target.shape

    def options(name):
        folder = tmp_path_factory.mktemp("drafter")
        if name == "eagle1":
            support.random_head(folder, shape)
        elif name == "eagle3":
            support.random_head(
                folder, shape, kind=name, eagle_aux_hidden_state_layer_ids=[1, 2, 3]
            )
        elif name == "medusa":
            support.random_steps(folder, shape, name)
        elif name == "dflash":
            support.random_block(folder, shape, name)
        elif name in ("text model", "another tokenizer"):
            text_model = support.TinyModel(folder, "llama", vocab_size=VOCAB)
            if name == "text model":
                model.processor.tokenizer.save_pretrained(text_model.folder)
            return {"drafter_path": str(text_model.folder)}
        elif name == "itself":
            return {"drafter_path": str(model.folder)}
        else:
            return {"drafter": name, "ea_model_path": str(model.head) if "eagle" in name else None}
        return {"ea_model_path": str(folder)}

    return options


HEADS = ["eagle1", "eagle3", "medusa", "dflash"]
MODELS = ["text model", "another tokenizer", "itself"]


@pytest.mark.parametrize(
    "name", [*HEADS, *MODELS, "lookup", "memory", "eagle+lookup", support.BIGRAM]
)
def test_no_drafter_changes_the_ids(vision, drafting, name):
    model = vision("qwen3_vl")
    expected = [model.greedy(messages, COUNT) for messages in CONVERSATIONS]
    method = support.make_method(model.models, None, {"levels": 3, "nodes": 8} | drafting(name))
    engine = method.new_engine(3, prefill_chunk=7)
    assert ids_of(engine, requests_for(model)) == expected
    assert ids_of(engine, requests_for(model)) == expected  # All of these start from a prefix.


@pytest.mark.parametrize("skips_images", [False, True])
def test_a_head_drafts_alike_from_a_shared_prefix_and_from_nothing(vision, skips_images):
    model = vision("qwen3_vl")
    support.random_head("head", model.models.target.shape)
    config = json.loads(Path("head/config.json").read_text())
    provenance = config["eagle_tree"] | {"images": "skip" if skips_images else "keep"}
    support.edit_json(Path("head/config.json"), eagle_tree=provenance)
    method = support.make_method(model.models, "head", "dynamic")
    requests = [replace(request, trace=True) for request in requests_for(model)]

    def first_trees(engines):
        answers = [
            engine.generate([each])[0] for engine, each in zip(engines, requests, strict=True)
        ]
        return [answer.rounds[0].tree.tokens for answer in answers]

    fresh_engines = [method.new_engine() for _ in requests]
    assert first_trees([method.new_engine()] * len(requests)) == first_trees(fresh_engines)


def test_sampling_gives_plain_decodings_tokens(vision):
    model = vision("qwen3_vl")
    requests = requests_for(model, temperature=1.0, seed=3)
    plain, drafted = (
        ids_of(support.make_method(model.models, model.head, tree).new_engine(3), requests)
        for tree in ("plain", "dynamic")
    )
    assert plain == drafted
    assert plain != ids_of(
        support.make_method(model.models, None).new_engine(), requests_for(model)
    )


def test_lookup_never_sees_a_placeholder(vision, monkeypatch):
    model = vision()
    (request,) = requests_for(model, [CONVERSATIONS[3]])
    advance = LookupDrafting.advance
    seen = []

    def watched(self, committed):
        seen.append(committed.tokens[0].tolist())
        advance(self, committed)

    monkeypatch.setattr(LookupDrafting, "advance", watched)
    method = support.make_method(model.models, None, {"drafter": "lookup", "nodes": 4})
    method.new_engine().generate([request])
    first, second = request.images
    prompt = request.prompt
    assert (
        seen[0] == prompt[: first.start] + prompt[first.stop : second.start] + prompt[second.stop :]
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_replayed_graphs_follow_each_rows_position_shift(vision, monkeypatch, name):
    model = vision(name)
    recorder = Recorder(monkeypatch)
    models = support.load_models(model.folder, kernels="plain")
    models.graphs = Graphs(recorder)
    engine = support.make_method(models, model.head, "dynamic").new_engine(3)
    assert ids_of(engine, requests_for(model)) == [model.greedy(m, COUNT) for m in CONVERSATIONS]
    assert engine.graphs.fault is None
    assert recorder.replays > recorder.captures > 0


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_a_gpu_gives_transformers_ids(vision, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = vision(name)
    models = support.load_models(model.folder, device="cuda", dtype="float32")
    engine = support.make_method(models, model.head, "dynamic").new_engine(3)
    assert ids_of(engine, requests_for(model)) == [model.greedy(m, COUNT) for m in CONVERSATIONS]


def test_python_takes_a_pil_image_or_a_path(vision):
    model = vision()
    picture(0).save("a.png")
    loaded = package.load(
        base_model_path=model.folder, drafter="lookup", device="cpu", max_new_tokens=COUNT
    )
    conversations = [[FIRST], [asking("What is this?", "a.png")]]
    for answer in loaded.generate(conversations):
        assert answer.token_ids == model.greedy([FIRST], COUNT)


def test_a_file_that_changes_before_it_is_encoded_fails_its_request(vision):
    model = vision()
    for seed in (4, 5):  # The processor knows the second file's size, and keeps none of its pixels.
        picture(seed).save("a.png")
        requests = requests_for(model, [[asking("What?", str(Path("a.png").absolute()))]])
    picture(6).save("a.png")
    with pytest.raises(EagleError, match=r"a\.png has changed"):
        support.make_method(model.models, None).new_engine().generate(requests)


def test_a_text_target_and_a_misspelled_option_are_refused(vision, toy):
    with pytest.raises(EagleError, match="image"):
        toy.target.chat.prompt([FIRST])
    with pytest.raises(EagleError, match=r"has do_splitting, but .* do_image_splitting"):
        support.load_models(vision().folder, processor_kwargs='{"do_splitting": false}')
    with pytest.raises(EagleError, match="refuses these --processor-kwargs"):
        support.load_models(vision("qwen3_vl").folder, processor_kwargs='{"size": {"width": 9}}')


@pytest.mark.parametrize("skips_images", [False, True])
def test_a_learning_head_gets_the_positions_that_it_drafts_from(vision, skips_images):
    model = vision()
    engine = support.make_method(model.models, None).new_engine(taps=())
    (answer,) = engine.generate(requests_for(model, [[FIRST]]))
    example = Traffic(10_000, skips_images=skips_images)._example_of(answer)

    (image,) = answer.request.images
    skipped = range(image.start, image.stop) if skips_images else ()
    kept = [position for position in range(len(answer.context)) if position not in skipped]
    assert example.sample.tokens.tolist() == [answer.context[position] for position in kept]
    assert torch.equal(example.features, answer.features[kept].bfloat16())

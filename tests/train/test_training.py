import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from eagle.decoders._target import Target
from eagle.evaluation._metrics import Tally, pool
from eagle.heads._config import derive_config, parse_config
from eagle.heads._storage import StoredHead
from eagle.train import _batches
from eagle.train._conditioning import fold
from eagle.train._data import read_samples, split_held_out
from eagle.train._features import FeatureStore
from eagle.train._muon import orthogonalize
from eagle.train._objective import unroll
from eagle.train._options import Hyperparameters, read_recipe
from eagle.train._trainer import Trainer
from tests import support
from tests.support import TOY_TARGET, eagle, refusal, run, toy_engine, write_lines

TRAIN = ["train", *TOY_TARGET, "--data", "data.jsonl"]


def words(tokens):
    return " ".join(f"t{token}" for token in tokens)


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


@pytest.fixture(scope="module")
def conversations(toy):
    prompts = [[n, 95 - n, n // 2] for n in range(40)]
    answers = [run(toy_engine(toy), prompt, 20 + prompt[0] % 9).tokens for prompt in prompts]
    return [conversation(words(p), words(a)) for p, a in zip(prompts, answers, strict=True)]


@pytest.fixture
def data(conversations):
    return write_lines("data.jsonl", conversations)


def make_trainer(toy, data, **settings):
    samples, _ = read_samples(data, toy.target.chat, 99)
    store = FeatureStore(Path("features"), toy.target, samples)
    store.capture(toy.placement)
    config = parse_config(derive_config(toy.target.shape), "test")
    hyper = Hyperparameters(**settings)
    return Trainer(toy.target, config, samples, store, hyper, torch.device("cpu")), samples, store


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_trained_head_is_accepted_on_new_prompts(toy, data, optimizer):
    flags = ["--max-steps", 120, "--lr", 0.02, "--unroll", 2, "--optimizer", optimizer]
    assert eagle(*TRAIN, "--output-dir", "head", *flags) == 0
    support.random_head(Path("random"), toy.target.shape)

    def tau(head):
        engine = support.make_engine(toy, Path(head).resolve(), "chain")
        return pool(Tally.of(run(engine, [n, 7, 70], 30), 4) for n in range(50, 58)).tau

    assert tau("random") < 1.1
    assert tau("head") > 1.8
    last = support.read_lines("head/training/metrics.jsonl")[-1]
    assert last["step"] == 120
    assert last["held_out"]["agreement"] > 0.4


def test_a_tied_single_file_target_trains_saves_reloads_and_decodes(tiny):
    model = tiny("llama-tied")
    write_lines("data.jsonl", [conversation(f"q{n}", f"answer {n}") for n in range(4)])
    flags = ["--max-steps", 3, "--draft-vocab-size", 40, "--loss-vocab-size", 16, "--device", "cpu"]
    target = ["--base-model-path", model.folder]
    assert eagle("train", *target, "--data", "data.jsonl", "--output-dir", "head", *flags) == 0
    engine = support.make_engine(model.models, Path("head").resolve(), "dynamic")
    drafted = set(engine.drafter.model.vocabulary.tolist())
    assert len(drafted) == 40
    assert drafted >= set(model.models.target.chat.tokenizer.encode("answer"))
    assert run(engine, [1, 2], 12).tokens == support.stock_greedy(model.stock, [1, 2], 12)


def test_a_rerun_resumes_exactly(data, monkeypatch, capsys):
    flags = [*TRAIN, "--max-steps", 12, "--save-every", 3, "--save-dtype", "float32"]
    assert eagle(*flags, "--output-dir", "whole") == 0
    step = Trainer.train_step

    def interrupted(self):
        if self.step == 7:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupted)
        assert eagle(*flags, "--output-dir", "parts") == 130
    assert "another lr" in refusal(capsys, *flags, "--output-dir", "parts", "--lr", 0.1)
    assert eagle(*flags, "--output-dir", "parts") == 0
    assert "resuming after step 6" in capsys.readouterr().err
    whole, parts = (load_file(f"{name}/model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert [m["step"] for m in support.read_lines("parts/training/metrics.jsonl")] == [
        *range(1, 13)
    ]


def test_a_head_or_a_model_is_never_overwritten(data, capsys):
    for name in ("eagle1", "target"):
        shutil.copytree(support.TOY / name, name)
        assert "already holds" in refusal(capsys, *TRAIN, "--output-dir", name)
        assert not Path(name, "training").exists()


def test_data_without_answers_fails_before_any_work(capsys):
    write_lines("data.jsonl", [conversation("t1 t2"), conversation("t1 t2 t3 t4", "t5")])
    message = refusal(capsys, *TRAIN, "--output-dir", "head", "--max-length", 4)
    assert "none of the 2 conversations" in message
    assert not Path("head").exists()


def test_stored_features_give_the_targets_logits(tiny):
    model = tiny("qwen3")
    target = model.models.target
    (sample,), _ = read_samples(write_lines("d", [conversation("hi", "there")]), target.chat, 99)
    store = FeatureStore(Path("features"), target, [sample])
    store.capture(model.models.placement)
    stock = model.stock(sample.tokens[None]).logits[0]
    torch.testing.assert_close(store.read(sample) @ target.lm_head().T, stock, atol=5e-3, rtol=0)


def test_features_are_reused_only_for_the_same_tokens(toy, data, conversations, monkeypatch):
    make_trainer(toy, data)
    before = set(Path("features").iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(Target, "load", None)  # a second capture would call it
        make_trainer(toy, data)
    make_trainer(toy, write_lines(data, [*conversations[:-1], conversation("t1", "t2")]))
    assert len(set(Path("features").iterdir()) - before) == 1


def test_features_that_overflow_name_their_conversation_and_write_no_shard(tiny, capsys):
    folder = shutil.copytree(tiny("llama-tied").folder, Path("target"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] *= 7e4
    save_file(tensors, folder / "model.safetensors")
    write_lines("data.jsonl", [conversation("hi", "there")])
    flags = ["--base-model-path", folder, "--data", "data.jsonl", "--output-dir", "head"]
    assert "conversation 1 are not finite" in refusal(capsys, "train", *flags)
    assert not list(Path("head").rglob("*.safetensors"))


def test_the_loss_counts_the_columns_whose_next_token_is_the_answers(toy):
    data = write_lines("data.jsonl", [conversation("t1 t2 t3 t4", "t5 t6 t7")])
    _, samples, store = make_trainer(toy, data)
    (batch,) = _batches.make_batches(samples, store, 1, 0.0, torch.device("cpu"))
    assert batch.next_tokens.tolist() == [[2, 3, 4, 5, 6, 7]]
    assert batch.weights[0].tolist() == pytest.approx([0, 0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert torch.equal(batch.features[0], store.read(samples[0])[:-1])
    assert torch.equal(batch.next_features[0], store.read(samples[0])[1:])


def test_padding_and_accumulation_change_neither_loss_nor_update(toy, data):
    results = []
    for rows in (4, 1):
        settings = {"batch_size": rows, "gradient_accumulation_steps": 4 // rows, "unroll": 2}
        trainer, _, _ = make_trainer(toy, data, feature_noise=0.0, **settings)
        results.append((trainer.train_step()["loss"], trainer.head.fc.weight))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_folding_the_scales_leaves_the_heads_output_unchanged(toy, data):
    head, inputs = make_trainer(toy, data)[0].head, torch.randn(2, 1, 5, 32)
    before = next(unroll(head, *inputs, 1))
    fold(head)
    assert "fc.weight" in head.state_dict()
    assert torch.equal(next(unroll(head, *inputs, 1)), before)


@pytest.mark.parametrize("size", [(8, 30), (30, 8)])
def test_muon_brings_singular_values_near_one(size):
    values = torch.linalg.svdvals(orthogonalize(torch.randn(size) * 100))
    assert 0.6 < values.min() <= values.max() < 1.3


def test_the_mask_covers_each_answer_and_nothing_of_the_template(tiny):
    chat = tiny().models.target.chat
    messages = conversation("say assistant", "assistant", "again\n", "\nné<")["messages"]
    tokens, answered = chat.transcript([{"role": "system", "content": "x"}, *messages])
    marked = [token for token, flag in zip(tokens, answered, strict=True) if flag]
    assert chat.decode(marked, keep_special=True) == "assistant\nné<"
    assert answered.index(True) == len(
        chat.prompt([{"role": "system", "content": "x"}, messages[0]])
    )


def test_sharegpt_and_specforge_forms_read_like_messages(toy):
    plain = conversation("t1", "t2")
    sharegpt = {"conversations": [{"from": "human", "value": "t1"}, {"from": "gpt", "value": "t2"}]}
    Path("data.json").write_text(
        json.dumps([plain, sharegpt, {"conversations": plain["messages"]}])
    )
    samples, _ = read_samples(Path("data.json"), toy.target.chat, 99)
    assert [(s.tokens.tolist(), s.answered.tolist()) for s in samples] == [
        ([1, 2], [False, True])
    ] * 3


def test_a_duplicate_never_stands_on_both_sides_of_the_split(toy, conversations):
    samples, _ = read_samples(write_lines("d", conversations * 2), toy.target.chat, 99)
    training, held_out = split_held_out(samples, 0.25)
    assert len(held_out) == 20
    assert not {each.digest() for each in training} & {each.digest() for each in held_out}


def test_flags_override_a_recipe(toy, data):
    Path("recipe.toml").write_text("max-steps = 2\nintermediate_size = 16\nlr = 0.5\n")
    assert eagle(*TRAIN, "--recipe", "recipe.toml", "--output-dir", "head", "--lr", 0.25) == 0
    trained = json.loads(Path("head/config.json").read_text())["eagle_tree"]["training"]
    assert (trained["max_steps"], trained["lr"]) == (2, 0.25)
    assert StoredHead("head", toy.target.shape).config.shape.intermediate_size == 16


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rate = 1", "unknown options: learning_rate"),
        ("lr = 'fast'", "lr: Input should be a valid number"),
        ("epochs = 0", "--epochs must be at least 1"),
        ("max-steps = 1\nmax_steps = 2", "two spellings"),
        ("lr =", "not valid TOML"),
    ],
)
def test_a_bad_recipe_is_refused(text, cause):
    Path("recipe.toml").write_text(text)
    with pytest.raises(EagleError, match=cause):
        read_recipe(Path("recipe.toml"))

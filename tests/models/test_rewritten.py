"""A folder is overwritten after its model has loaded, and a shard holds very many tensors."""

import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

import eagle
from eagle import EagleError
from eagle.nn.checkpoint import Checkpoint
from tests import support
from tests.support import TOY

PROMPT = [9, 88, 8]


def overwrite(folder, *, in_place):
    """Negate every weight. `cp` writes into the old file, and safetensors replaces it."""
    for shard in Path(folder).glob("*.safetensors"):
        save_file({name: -tensor for name, tensor in load_file(shard).items()}, "new")
        if in_place:
            shutil.copyfile("new", shard)
        else:
            Path("new").replace(shard)


def recorded(model, questions, file):
    model.evaluate(question_file=questions[1], answer_file=file, max_new_tokens=4, question_end=1)
    (answer,) = support.read_lines(file)
    return answer["run"]["options"], answer["choices"][0]["turns"]


@pytest.mark.parametrize(
    ("in_place", "options"),
    [
        (False, {"drafter": "none"}),
        (True, {"drafter": "none", "backend": "transformers", "dtype": "float16"}),
        (True, {"drafter_path": "draft", "tree": "chain"}),
    ],
)
def test_an_answer_file_records_the_files_that_ran(questions, in_place, options):
    for folder in ("target", "draft"):
        shutil.copytree(TOY / "target", folder)
    settings = {"base_model_path": "target", "device": "cpu", "kernels": "plain", **options}
    expected = recorded(eagle.load(**settings), questions, "before.jsonl")
    model = eagle.load(**settings)
    for folder in ("target", "draft"):
        overwrite(folder, in_place=in_place)
        support.edit_json(Path(folder, "generation_config.json"), eos_token_id=3)
        Path(folder, "chat_template.jinja").write_text("t1")
    assert recorded(model, questions, "after.jsonl") == expected
    reloaded, _ = recorded(eagle.load(**settings), questions, "reloaded.jsonl")
    assert reloaded["target_weights"] != expected[0]["target_weights"]


def test_transformers_weights_do_not_follow_their_files(tiny):
    shutil.copytree(tiny().folder, "target")
    model = support.opened("target").load_hf_model(torch.device("cpu"), torch.float32)
    overwrite("target", in_place=True)
    torch.testing.assert_close(model.state_dict(), tiny().stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_weights_that_changed_after_they_were_hashed_are_not_loaded(backend):
    shutil.copytree(TOY / "target", "target")
    models = support.load_models("target", backend=backend, kernels="plain")
    assert models.identity
    overwrite("target", in_place=False)
    with pytest.raises(EagleError, match="rewritten or removed since it was opened"):
        _ = models.decoder


def test_a_head_never_trains_on_the_new_embeddings_and_the_old_layers():
    shutil.copytree(TOY / "target", "target")
    model = eagle.load(base_model_path="target", drafter="none", device="cpu", kernels="plain")
    overwrite("target", in_place=False)
    data = support.write_lines("data.jsonl", [support.conversation("t1", "t2 t3")] * 2)
    with pytest.raises(EagleError, match="load the model again"):
        model.train(data=data, output_dir="head", max_steps=1)


def test_a_shard_is_not_opened_again_for_each_of_its_tensors(monkeypatch):
    tensors = {f"experts.{n}.weight": torch.full((2, 3), float(n)) for n in range(1850)}
    save_file(tensors, "model.safetensors")
    opens = []

    def counted(*arguments, **options):
        opens.append(arguments)
        return safetensors.safe_open(*arguments, **options)

    monkeypatch.setattr("eagle.nn.checkpoint.safe_open", counted)
    checkpoint = Checkpoint(Path())
    assert checkpoint.fingerprint() != checkpoint.digest()
    assert all(torch.equal(checkpoint.read(name), tensors[name]) for name in tensors)
    assert len(opens) == 2


def test_a_model_of_many_shards_keeps_few_files_open():
    shards = {f"weight.{n}": f"{n}.safetensors" for n in range(100)}
    for name, shard in shards.items():
        save_file({name: torch.ones(2, 2)}, shard)
    support.write_lines("model.safetensors.index.json", [{"weight_map": shards}])
    process = pytest.importorskip("psutil").Process()
    before = process.num_fds()
    checkpoint = Checkpoint(Path())
    checkpoint.digest()
    assert process.num_fds() - before <= 16

"""A run never adds to a file that other weights, another template or another config made."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from eagle.evaluation import stats
from tests.support import TOY, TOY_FLAGS, conversation, eagle, edit_json, refusal, write_lines

TARGET = ["--base-model-path", "target", "--device", "cpu"]
EVAL = ["eval", *TARGET, "--ea-model-path", "head", "--tree", "chain", "--max-new-tokens", 4]
EVAL += ["--question-file", "q.txt", "--answer-file", "out.jsonl"]
DISTILL = ["distill", *TARGET, "--prompts", "q.txt", "--max-new-tokens", 4, "-o", "out.jsonl"]


def change_one_weight(folder, name):
    for file in Path(folder).glob("*.safetensors"):
        if name in (tensors := load_file(file)):
            tensors[name][-1, -1] += 1
            save_file(tensors, file)


CHANGES = {
    "target_weights": lambda: change_one_weight("target", "model.layers.3.mlp.up_proj.weight"),
    "target_config": lambda: edit_json(Path("target/config.json"), rms_norm_eps=0.1),
    "tokenizer_or_chat_template": lambda: Path("target/chat_template.jinja").write_text(
        "t1 {{ messages[-1].content }}"
    ),
    "head_weights": lambda: change_one_weight("head", "fc.weight"),
    "head_config": lambda: edit_json(Path("head/config.json"), rms_norm_eps=0.1),
}


@pytest.fixture(autouse=True)
def _files(_isolated):
    shutil.copytree(TOY / "target", "target")
    assert eagle("export", TOY / "eagle1", "--to", "eagle", "-o", "head") == 0
    Path("q.txt").write_text("t1 t2\n")


@pytest.mark.parametrize(
    ("command", "change"),
    [*((EVAL, name) for name in CHANGES), *((DISTILL, name) for name in list(CHANGES)[:3])],
)
def test_a_changed_model_is_refused(capsys, command, change):
    assert eagle(*command) == 0
    before = Path("out.jsonl").read_bytes()
    Path("q.txt").write_text("t1 t2\nt3\n")
    CHANGES[change]()
    assert f"was made with a different {change};" in refusal(capsys, *command)
    assert Path("out.jsonl").read_bytes() == before


def test_distilling_in_another_type_is_refused(capsys):
    assert eagle(*DISTILL) == 0
    assert "a different dtype" in refusal(capsys, *DISTILL, "--dtype", "bfloat16")


def test_a_config_that_was_only_saved_again_resumes():
    assert eagle(*EVAL) == 0
    Path("q.txt").write_text("t1 t2\nt3\n")
    fields = json.loads(Path("target/config.json").read_text()) | {"transformers_version": "9"}
    Path("target/config.json").write_text(json.dumps(dict(reversed(fields.items()))))
    assert eagle(*EVAL) == 0
    assert stats("out.jsonl")["questions"] == 2


def test_a_cached_hash_of_the_weights_follows_the_file(monkeypatch, capsys):
    monkeypatch.setattr("eagle.nn.checkpoint._QUICK_TO_HASH", 0)
    assert eagle(*EVAL) == 0
    assert len(list(Path("cache/digests").iterdir())) == 2
    CHANGES["target_weights"]()
    assert "a different target_weights" in refusal(capsys, *EVAL)


def test_features_of_other_weights_are_not_reused(monkeypatch):
    write_lines("data.jsonl", [conversation("t1", "t2 t3 t4")])
    flags = ["train", *TARGET, "--data", "data.jsonl", "--max-steps", 1, "--feature-dir", "kept"]
    assert eagle(*flags, "--output-dir", "first") == 0
    CHANGES["target_weights"]()
    assert eagle(*flags, "--output-dir", "second") == 0
    assert len(list(Path("kept").glob("*.safetensors"))) == 2


def test_runs_with_equal_default_names_get_distinct_files_and_find_them_again(questions):
    flags = ["eval", *TOY_FLAGS, *questions, "--tree", "chain", "--max-new-tokens", 4, "--paired"]
    for levels, end in ((2, 1), (3, 1), (3, 2), (2, 3)):
        assert eagle(*flags, "--levels", levels, "--question-end", end) == 0
    stem = "questions/target-eagle-chain-temperature-0.0"
    for name, count in ((stem, 3), (f"{stem}-2", 2)):
        summary = stats(f"{name}.jsonl")
        assert (summary["questions"], summary["base_file"]) == (count, f"{name}-baseline.jsonl")


def test_a_run_finds_its_own_baseline_unless_that_no_longer_fits(ours):
    assert stats("eagle.jsonl") == stats("eagle.jsonl", "plain.jsonl")
    Path("plain.jsonl").write_text("")
    summary = stats("eagle.jsonl")
    assert "speedup" not in summary
    assert any("plain.jsonl is not used as the baseline" in note for note in summary["notes"])

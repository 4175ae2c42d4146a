"""What a released version wrote must open in every later one (tests/data/README.md)."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle.evaluation import stats, tables
from eagle.train.data.features import OnlineFeatures
from tests import support
from tests.support import TOY_FLAGS, TOY_TARGET, eagle, refusal

STORED = support.ROOT / "tests" / "data" / "format-1"
FORMAT_2 = STORED.with_name("format-2")
RELEASE_3 = STORED.with_name("release-3")
FIGURES = json.loads((RELEASE_3 / "figures.json").read_text())
PAIRED = ("paired.jsonl", "paired-baseline.jsonl")
ROUNDS = {
    "medusa": [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0],
    "mlp": [1, 2, 3, 0, 3, 2, 0, 0],
}


def test_answers_of_format_1_give_their_statistics_and_resume(questions):
    file = Path(shutil.copy(STORED / "answers.jsonl", "."))
    summary = stats(file)
    assert (summary["new_tokens"], summary["rounds"]) == (24, 8)
    assert (summary["alpha"], summary["alpha_num"]) == ([7, 4, 3], [8, 6, 3])
    flags = ["--tree", "chain", "--levels", 3, "--max-new-tokens", 12]
    assert eagle("eval", *TOY_FLAGS, *questions, *flags, "--answer-file", file) == 0
    assert file.read_bytes().startswith((STORED / "answers.jsonl").read_bytes())
    assert stats(file)["questions"] == 3


def test_traced_and_failed_answers_of_format_1_open_whole():
    file = STORED / "answers-traced.jsonl"
    summary = stats(file)
    assert (summary["turns"], summary["failed_turns"]) == (3, 2)
    assert sum(summary["draft_endings"].values()) == summary["rounds"]
    assert eagle("report", file) == 0
    assert Path("report.html").read_text().count('class="tree"') == summary["rounds"]


def test_a_head_of_format_1_drafts_as_it_did(toy):
    generation = support.run(support.make_engine(toy, STORED / "head", "chain"), [9, 88, 8], 30)
    assert [each.accepted for each in generation.rounds] == [4, 4, 4, 1, 0, 4, 4, 0]


@pytest.mark.parametrize("version", [STORED, FORMAT_2, RELEASE_3], ids=["1", "2", "3"])
def test_a_checkpoint_and_features_resume_to_the_same_head(monkeypatch, caplog, version):
    shutil.copytree(version / "interrupted", "head")
    monkeypatch.setattr(
        OnlineFeatures, "read_all", lambda *_: pytest.fail("features were captured again")
    )
    flags = ["--data", STORED / "conversations.jsonl", "--recipe", STORED / "recipe.toml"]
    assert eagle("train", *TOY_TARGET, *flags, "--output-dir", "head") == 0
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    resumed, whole = (load_file(f"{at}/head/model.safetensors") for at in (".", STORED))
    torch.testing.assert_close(resumed, whole, atol=2e-3, rtol=0)
    assert [line["step"] for line in support.read_lines("head/training/metrics.jsonl")] == [
        *range(1, 33)
    ]


def test_a_run_that_began_with_wrong_masks_says_so_and_continues(capsys):
    shutil.copytree(STORED / "interrupted-with-system", "head")
    flags = ["train", *TOY_TARGET, "--recipe", STORED / "recipe.toml", "--output-dir", "head"]
    assert "a different data;" in refusal(capsys, *flags, "--data", STORED / "distilled.jsonl")
    vocabulary = load_file("head/training/best/model.safetensors")["d2t"]
    assert eagle(*flags, "--data", STORED / "conversations-with-system.jsonl") == 0
    printed = capsys.readouterr().err
    assert "continues with the corrected masks" in printed
    assert "resuming after step 30" in printed
    assert torch.equal(load_file("head/model.safetensors")["d2t"], vocabulary)
    assert torch.load("head/training/checkpoint.pt")["step"] == 32


@pytest.mark.parametrize("version", [STORED, FORMAT_2, RELEASE_3], ids=["1", "2", "3"])
def test_distilled_conversations_resume_and_train(version, caplog):
    file = shutil.copy(version / "distilled.jsonl", ".")
    flags = ["--prompts", STORED / "conversations.jsonl", "--max-new-tokens", 5]
    assert eagle("distill", *TOY_TARGET, *flags, "-o", file) == 0
    assert [line["id"] for line in support.read_lines(file)] == [0, 1, 2, 3]
    assert eagle("check", *TOY_TARGET, "--data", file) == 0
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("kind", ["medusa", "mlp"])
def test_a_head_without_attention_of_format_1_drafts_as_it_did(toy, kind):
    generation = support.run(support.make_engine(toy, STORED / kind, "chain"), [9, 88, 8], 20)
    assert [each.accepted for each in generation.rounds] == ROUNDS[kind]


def test_scheduled_merged_and_lossy_answers_of_format_1_open_whole():
    file = STORED / "answers-scheduled.jsonl"
    summary, rounds = stats(file), tables.rounds(file)
    assert summary["lossy"]
    assert summary["mean_log_probability"] < 0
    assert sum(summary["accepted_by_source"].values()) == rounds.accepted.sum() > 0
    assert (rounds.threshold[0], list(rounds.levels)) == (0.4, list(rounds.nodes))


def test_a_served_log_of_format_2_loses_only_its_wrong_figures():
    """That release pooled the plain request, and reported a tau of 22 / 15."""
    summary = stats(FORMAT_2 / "served.jsonl")
    assert (summary["tau"], summary["plain_requests"]["new_tokens"]) == (11 / 4, 12)
    flags = [*TOY_FLAGS, "--tree", "chain", "--answer-file"]
    replayed = Path(shutil.copy(FORMAT_2 / "served-replayed.jsonl", "."))
    for file in (replayed, "new.jsonl"):
        assert eagle("replay", FORMAT_2 / "served.jsonl", *flags, file) == 0
        assert stats(file)["tau"] == 11 / 4
    assert replayed.read_bytes() == (FORMAT_2 / replayed.name).read_bytes()


def test_a_run_of_format_2_whose_data_spelled_control_tokens_resumes(capsys):
    """Its data also has an Alpaca row, which that release skipped."""
    stored = shutil.copytree(FORMAT_2 / "control-tokens", Path("stored"))
    flags = ["--base-model-path", stored / "target", "--data", stored / "data.jsonl"]
    flags += ["--max-steps", 2, "--eval-prompts", 0, "--features", "online"]
    assert eagle("train", *flags, "--output-dir", stored / "head") == 0
    assert "resuming after step 2" in capsys.readouterr().err
    flags = ["--base-model-path", stored / "target", "--drafter", "lookup", "--tree", "chain"]
    assert eagle("replay", stored / "answers.jsonl", *flags, "--answer-file", "r.jsonl") == 0


def changed_figures(old, new, place=""):
    """Yield the places of the figures that differ. A later version may add figures."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from changed_figures(value, new.get(key), f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (value, new_value) in enumerate(zip(old, new, strict=True)):
            yield from changed_figures(value, new_value, f"{place}/{number}")
    elif new != (pytest.approx(old) if isinstance(old, float) else old):
        yield place


@pytest.mark.parametrize("file", sorted(FIGURES))
def test_stored_answers_give_the_figures_that_the_third_release_gave(file):
    changed = list(changed_figures(FIGURES[file], stats(STORED.parent / file)))
    assert changed == (["/plain_requests/speedup"] if file == "release-3/served.jsonl" else [])


def test_a_served_log_of_the_third_release_loses_the_credit_for_its_cached_prompt():
    _, speculative, plain = (
        line["choices"][0]["per_turn"][0] for line in support.read_lines(RELEASE_3 / "served.jsonl")
    )
    assert (speculative["reused_tokens"], plain["reused_tokens"]) == (97, 0)
    ours, theirs = (
        speculative["prefill_time"] + sum(turn["rounds"]["round_time"])
        for turn in (speculative, plain)
    )
    speedup = stats(RELEASE_3 / "served.jsonl")["plain_requests"]["speedup"]
    assert speedup == pytest.approx(theirs / ours)


@pytest.mark.parametrize("release", [STORED, FORMAT_2, RELEASE_3], ids=["1", "2", "3"])
def test_a_paired_run_of_each_release_resumes(questions, release):
    stored = {name: (release / name).read_bytes() for name in PAIRED}
    for name, contents in stored.items():
        Path(name).write_bytes(contents)
    flags = ["--tree", "chain", "--levels", 3, "--max-new-tokens", 18, "--paired"]
    assert eagle("eval", *TOY_FLAGS, *questions, *flags, "--answer-file", PAIRED[0]) == 0
    assert all(Path(name).read_bytes().startswith(contents) for name, contents in stored.items())
    summary = stats(PAIRED[0])
    assert (summary["questions"], summary["identical_questions"]) == (3, 3)


def test_an_adapted_folder_of_the_third_release_drafts_as_it_did_and_goes_on(toy, questions):
    accepted = {
        "adapted": [3, 3, 0, 3, 3, 0, 1, 2, 3, 1],
        "adapted/start": [1, 2, 3, 2, 2, 1, 0, 1, 2, 3, 1],
    }
    for folder, expected in accepted.items():
        engine = support.make_engine(toy, RELEASE_3 / folder, {"tree": "chain", "levels": 3})
        assert [each.accepted for each in support.run(engine, [9, 88, 8], 30).rounds] == expected

    shutil.copytree(RELEASE_3 / "adapted", "adapted")
    file = Path(shutil.copy(RELEASE_3 / "learning.jsonl", "."))
    version = json.loads(Path("adapted/config.json").read_text())["eagle_tree"]["adapted"][
        "version"
    ]
    flags = ["--ea-model-path", support.TOY / "eagle3", "--adapt", "adapted", "--tree", "chain"]
    flags += ["--levels", 3, "--max-new-tokens", 8, "--answer-file", file]
    assert eagle("eval", *TOY_TARGET, *questions, *flags) == 0
    assert file.read_bytes().startswith((RELEASE_3 / file.name).read_bytes())
    resumed = support.read_lines(file)[2]["choices"][0]["per_turn"][0]
    assert set(resumed["rounds"]["version"]) == {version} != {0}

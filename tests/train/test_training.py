import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle.errors import EagleError
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.heads import Eagle1Head
from eagle.heads.storage import StoredHead
from eagle.registry import NamedObject
from eagle.train import best_head, train
from eagle.train.held_out_tau import Acceptance
from eagle.train.losses import lk
from eagle.train.trainer import Trainer
from tests import support
from tests.support import TOY, TOY_TARGET, conversation, eagle, read_lines, refusal, run

TRAIN = ["train", *TOY_TARGET, "--data", "data.jsonl", "--eval-tokens", 20]
EAGLE31 = ["--head", "eagle3", "--fc-norm", "--norm-output", "--train-lm-head"]


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def steps(folder):
    log = read_lines(f"{folder}/training/metrics.jsonl")
    return [(line["step"], line["lr"], line["tokens"], line["loss"]) for line in log]


def before_step(patch, number, action):
    step = Trainer.train_step
    patch.setattr(
        Trainer, "train_step", lambda self: (self.step + 1 == number and action()) or step(self)
    )


@pytest.mark.parametrize(
    "flags",
    [
        # One head of each design runs by default: EAGLE-1, EAGLE-3, a step head and a block head.
        ["--optimizer", "muon"],
        ["--head", "eagle3", "--draft-vocab-size", 80, "--loss-vocab-size", 40],
        ["--head", "medusa", "--draft-vocab-size", 90],
        ["--head", "dflash", "--block-size", 4, "--num-layers", 2, "--anchors", 12],
        pytest.param(
            ["--optimizer", "adamw", "--no-fc-bias", "--features", "online"], marks=pytest.mark.slow
        ),
        pytest.param([*EAGLE31, "--token-weight", 0.1, "--tv-weight", 1], marks=pytest.mark.slow),
        pytest.param(["--head", "mlp", "--intermediate-size", 48], marks=pytest.mark.slow),
        pytest.param(["--head", "mtp", "--backend", "transformers"], marks=pytest.mark.slow),
        pytest.param(
            [
                "--head",
                "dflash2",
                "--block-size",
                4,
                "--level-weights",
                "d-pace",
                "--batch-tokens",
                60,
            ],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["--head", "dspark", "--block-size", 3, "--draft-vocab-size", 90, "--loss", "lk"],
            marks=pytest.mark.slow,
        ),
        pytest.param(["--head", "peagle"], marks=pytest.mark.slow),
        pytest.param(["--head", "domino", "--block-size", 3], marks=pytest.mark.slow),
        pytest.param(["--loss", "chained-tv"], marks=pytest.mark.slow),
        pytest.param(["--on-policy", "--head", "eagle3"], marks=pytest.mark.slow),
    ],
    ids=lambda flags: "".join(map(str, flags[:4])),
)
def test_a_trained_head_is_accepted_on_new_prompts(toy, data, flags):
    steps = 400 if "--on-policy" in flags else 120  # It is slow to teach a new head.
    assert eagle(*TRAIN, "--output-dir", "head", "--max-steps", steps, "--lr", 0.02, *flags) == 0
    support.random_head(Path("random"), toy.target.shape)

    def tau(head):
        engine = support.make_engine(toy, Path(head).resolve(), "chain")
        return pool(Totals.of(run(engine, [n, 7, 70], 30), 4) for n in range(50, 58)).tau

    assert tau("random") < 1.1
    # Medusa never sees the root token, on which the toy's next token mostly depends.
    # A slot of DFlash sees it only through attention, which takes longer to learn.
    # P-EAGLE's deeper levels do not see the token above them.
    least_tau = 1.6 if {"medusa", "dflash", "peagle"} & {*flags} else 1.8
    least_accuracy = 0.2 if {"medusa", "dflash", "peagle", "--on-policy"} & {*flags} else 0.4
    assert tau("head") > least_tau
    held_out = read_lines("head/training/metrics.jsonl")[-1]["held_out"]
    assert len(held_out["accuracy"]) == 3
    assert held_out["accuracy"][0] > least_accuracy


def test_the_logged_tau_is_the_engines_with_the_saved_head(toy, data, make_setup):
    assert eagle(*TRAIN, "--output-dir", "head", "--max-steps", 40, "--lr", 0.02) == 0
    engine = support.make_engine(toy, Path("head").resolve(), {"tree": "chain"})
    prompts = [sample.tokens[:3].tolist() for sample in make_setup().held_out]
    live = pool(Totals.of(run(engine, prompt, 20), 5) for prompt in prompts)
    logged = read_lines("head/training/metrics.jsonl")[-1]["held_out"]
    assert (logged["tau"], logged["n_alpha"]) == (live.tau, live.n_alpha)
    assert live.tau > 1


def test_the_head_with_the_best_tau_is_kept_not_the_last(data, monkeypatch):
    taus, heads = iter([1.5, 2.5, 2.0, 1.9]), []

    def measure(setup, folder):
        heads.append(weights(folder))
        return Acceptance(next(taus), [], [])

    monkeypatch.setattr(best_head, "measure_acceptance", measure)
    flags = [*TRAIN, "--output-dir", "head", "--max-steps", 8, "--save-every", 2]
    with monkeypatch.context() as patch:  # the record must outlive a restart
        before_step(patch, 5, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert eagle(*flags) == 143
    assert eagle(*flags) == 0
    torch.testing.assert_close(weights("head"), heads[1], atol=0, rtol=0)
    assert json.loads(Path("head/config.json").read_text())["eagle_tree"]["step"] == 4


def test_overfitting_twenty_dialogues_keeps_the_step_of_the_best_real_tau(conversations):
    support.write_lines("data.jsonl", conversations[:20])
    support.write_lines("test.jsonl", conversations[-8:])
    flags = ["--test-data", "test.jsonl", "--max-steps", 160, "--save-every", 20, "--lr", 0.05]
    assert eagle(*TRAIN, "--output-dir", "head", "--lr-schedule", "constant", *flags) == 0
    log = [line for line in read_lines("head/training/metrics.jsonl") if "held_out" in line]
    best = max(log, key=lambda line: (line["held_out"]["tau"], line["step"]))
    assert json.loads(Path("head/config.json").read_text())["eagle_tree"]["step"] == best["step"]


def test_a_tied_single_file_target_trains_saves_reloads_and_decodes(tiny):
    model = tiny("llama-tied")
    support.write_lines("data.jsonl", [conversation(f"q{n}", f"answer {n}") for n in range(4)])
    flags = ["--max-steps", 3, "--draft-vocab-size", 40, "--loss-vocab-size", 16]
    assert eagle(*TRAIN, "--base-model-path", model.folder, "--output-dir", "head", *flags) == 0
    engine = support.make_engine(model.models, Path("head").resolve(), "dynamic")
    drafted = engine.speculation.drafters["eagle"].vocabulary
    assert len(drafted) == 40
    assert drafted >= set(model.models.target.chat.tokenizer.encode("answer"))
    assert run(engine, [1, 2], 12).tokens == support.stock_greedy(model.stock, [1, 2], 12)


@pytest.mark.parametrize(
    "head",
    [[], EAGLE31, ["--head", "dspark", "--markov-rank", 8, "--anchors", 5]],
    ids=["eagle1", "eagle3.1", "dspark"],
)
def test_sigterm_saves_and_a_rerun_resumes_exactly(data, monkeypatch, capsys, head):
    flags = [*TRAIN, *head, "--max-steps", 6, "--batch-size", 5, "--save-dtype", "float32"]
    assert eagle(*flags, "--output-dir", "whole") == 0
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert eagle(*flags, "--output-dir", "parts") == 143
    assert "a different lr" in refusal(capsys, *flags, "--output-dir", "parts", "--lr", 0.1)
    assert eagle(*flags, "--output-dir", "parts") == 0
    assert "resuming after step 3" in capsys.readouterr().err
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    assert steps("parts") == steps("whole")


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_unless_it_is_pressed_twice(data, monkeypatch, capsys, presses):
    def press():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    flags = [*TRAIN, "--max-steps", 6, "--output-dir", "head"]
    with monkeypatch.context() as patch:
        before_step(patch, 3, press)
        assert eagle(*flags) == 130
    assert eagle(*flags) == 0
    assert ("resuming after step 3" in capsys.readouterr().err) == (presses == 1)


def test_a_kill_during_a_save_loses_nothing_already_saved(data):
    flags = [*TRAIN, "--max-steps", 6, "--save-every", 3, "--save-dtype", "float32"]
    program = """
import os, signal, sys, torch
from eagle.cli.main import main
save = torch.save
def save_half_of_the_second(state, path):
    save(state, path)
    if state["step"] == 6:
        os.truncate(path, 999)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half_of_the_second
main(sys.argv[1:])
"""
    killed = support.start("-c", program, *flags, "--output-dir", "parts")
    assert killed.wait() == -signal.SIGKILL
    assert list(Path("parts").rglob("*.partial"))
    for folder in ("whole", "parts"):
        assert eagle(*flags, "--output-dir", folder) == 0
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    assert steps("parts") == steps("whole")
    assert not list(Path("parts").rglob("*.partial"))


def test_a_finished_run_is_extended_as_if_it_had_been_longer(data, capsys):
    flags = [*TRAIN, "--lr-schedule", "constant", "--warmup-steps", 1, "--batch-tokens", 200]
    flags += ["--eval-prompts", 0, "--save-dtype", "float32", "--output-dir"]
    assert eagle(*flags, "whole", "--epochs", 2) == eagle(*flags, "parts", "--epochs", 1) == 0
    assert "raise --epochs" in refusal(capsys, *flags, "parts", "--epochs", 1)
    assert "max_steps; give the same" in refusal(capsys, *flags, "parts", "--max-steps", 1)
    assert eagle(*flags, "parts", "--epochs", 2) == 0
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    assert steps("parts") == steps("whole")
    shutil.copytree(TOY / "eagle1", "parts", dirs_exist_ok=True)
    assert "already holds a head" in refusal(capsys, *flags, "parts", "--epochs", 3)


def test_a_run_resumes_with_another_division_of_the_same_global_batch(interrupted, capsys):
    assert "a different batch_size" in refusal(capsys, *interrupted, "--batch-size", 1)
    assert eagle(*interrupted, "--batch-size", 1, "--gradient-accumulation-steps", 4) == 0
    assert eagle(*interrupted, "--output-dir", "whole") == 0
    torch.testing.assert_close(steps("head"), steps("whole"), atol=1e-5, rtol=0)


def test_a_head_or_a_model_is_never_overwritten(data, capsys):
    for name in ("eagle1", "target"):
        shutil.copytree(TOY / name, name)
        assert "already holds" in refusal(capsys, *TRAIN, "--output-dir", name)
        assert not Path(name, "training").exists()


def test_a_loss_that_is_not_finite_writes_no_checkpoint(data, capsys):
    flags = ["--output-dir", "head", "--feature-noise", 1e38, "--save-every", 1]
    assert "step 1 is not finite" in refusal(capsys, *TRAIN, *flags)
    assert not Path("head/training/checkpoint.pt").exists()


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_a_warm_start_keeps_the_weights_and_the_draft_vocabulary(toy, data, capsys, kind):
    rare = torch.arange(1, 96, 3)  # not what this data would choose
    support.random_head(Path("first"), toy.target.shape, rare, kind)
    flags = [*TRAIN, "--init-from", "first", "--output-dir", "head", "--max-steps", 1, "--lr", 1e-6]
    assert "which training keeps" in refusal(capsys, *flags, "--draft-vocab-size", 64)
    assert eagle(*flags, "--save-dtype", "float32") == 0
    torch.testing.assert_close(weights("head"), weights("first"), atol=1e-4, rtol=0)


def test_fine_tuning_never_delivers_a_worse_head(data, capsys):
    flags = ["--init-from", TOY / "eagle1", "--max-steps", 3, "--lr", 1, "--save-dtype", "float32"]
    assert eagle(*TRAIN, *flags, "--output-dir", "head") == 0
    assert "no step beat the starting head" in capsys.readouterr().err
    first = StoredHead(str(TOY / "eagle1"), None).weights()
    torch.testing.assert_close(weights("head")["fc.weight"], first["fc.weight"].float())


def test_fine_tuning_prints_its_gain(toy, data, capsys):
    support.random_head(Path("first"), toy.target.shape)
    flags = ["--init-from", "first", "--max-steps", 40, "--lr", 0.02, "--output-dir", "head"]
    assert eagle(*TRAIN, *flags) == 0
    before, after = re.search(r"tau: from (\S+) to (\S+)", capsys.readouterr().err).groups()
    assert float(before) < float(after)


@pytest.mark.parametrize(("rounds", "kept"), [([9, 11, 9, 10], 0), ([9, 9, 9, 10], 1)])
def test_a_gain_within_the_noise_does_not_replace_the_starting_head(
    data, monkeypatch, rounds, kept
):
    measured = iter([Acceptance(2.0, [], [10] * 4), Acceptance(80 / sum(rounds), [], rounds)])
    monkeypatch.setattr(best_head, "measure_acceptance", lambda *_: next(measured))
    assert eagle(*TRAIN, "--init-from", TOY / "eagle1", "--max-steps", 1, "--output-dir", "h") == 0
    assert json.loads(Path("h/config.json").read_text())["eagle_tree"]["step"] == kept


def test_fine_tuning_can_drop_the_bias_that_vllm_lacks(toy, data):
    flags = ["--init-from", TOY / "eagle1", "--no-fc-bias", "--max-steps", 1, "--lr", 1e-6]
    assert "fc.bias" in StoredHead(str(TOY / "eagle1"), None).weights()
    assert eagle(*TRAIN, *flags, "--output-dir", "head") == 0
    assert eagle("export", "head", "--to", "vllm", "-o", "served") == 0
    before, after = (
        Totals.of(support.run(support.make_engine(toy, head, "chain"), [9, 88, 8], 60), 4).tau
        for head in (TOY / "eagle1", "served")
    )
    assert after > 0.9 * before > 1.5


def flip_bits(path):
    contents = bytearray(Path(path).read_bytes())
    for place in range(len(contents) // 2, len(contents) // 2 + 999, 99):  # Some are padding.
        contents[place] ^= 1
    Path(path).write_bytes(contents)


@pytest.fixture
def interrupted(data, monkeypatch):
    flags = [*TRAIN, "--output-dir", "head", "--max-steps", 4, "--save-every", 2]
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert eagle(*flags) == 143
    return flags


def test_a_damaged_checkpoint_is_named(interrupted, capsys):
    flip_bits("head/training/checkpoint.pt")
    assert "checkpoint.pt is damaged" in refusal(capsys, *interrupted)


@pytest.mark.parametrize("damage", [flip_bits, os.remove, lambda path: os.truncate(path, 99)])
def test_a_damaged_best_head_is_named_and_chosen_again(interrupted, capsys, damage):
    damage("head/training/best/model.safetensors")
    assert eagle(*interrupted) == 0
    assert "the head of step 2, is missing or damaged" in capsys.readouterr().err
    assert json.loads(Path("head/config.json").read_text())["eagle_tree"]["step"] > 2


def test_the_bundled_head_has_a_name_to_start_from(data, capsys):
    flags = ["--init-from", "bundled", "--output-dir", "head"]
    assert "the bundled head fits only" in refusal(capsys, *TRAIN, *flags)


def test_the_draft_vocabulary_follows_the_size_though_features_are_reused(data):
    for size in (32, 64):
        flags = ["--draft-vocab-size", size, "--feature-dir", "features", "--max-steps", 1]
        assert eagle(*TRAIN, "--head", "eagle3", "--output-dir", size, *flags) == 0
        tensors = weights(size)
        ids = torch.arange(size) + tensors["d2t"]
        assert torch.equal(tensors["t2d"].nonzero()[:, 0], ids)
    assert len(list(Path("features").glob("*.safetensors"))) == 2


def test_wandb_gets_the_metrics_under_the_users_project(data, tmp_path):
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    flags = ["--output-dir", "head", "--max-steps", 2, "--wandb", "--wandb-project", "my-heads"]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}
    assert support.start("-m", "eagle", *TRAIN, *flags, **offline).wait() == 0
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    last = read_lines("head/training/metrics.jsonl")[-1]
    for text in ("my-heads", "held_out/tau", "accuracy/2", repr(last["loss"])):
        assert text.encode() in log.read_bytes()


def test_a_run_resumes_when_its_head_and_its_loss_are_python_objects(data):
    class LocalHead(Eagle1Head):
        """No module has this class, so it cannot be pickled."""

    options = {"base_model_path": TOY / "target", "device": "cpu", "data": data}
    options |= {"head": LocalHead, "loss": lk, "output_dir": "head", "eval_prompts": 0}
    train(**options, max_steps=1)
    train(**options, max_steps=2)
    assert [step for step, *_ in steps("head")] == [1, 2]


def test_a_checkpoint_that_refers_to_its_loss_opens_only_if_that_loss_is_given(data):
    options = {"base_model_path": TOY / "target", "device": "cpu", "data": data}
    options |= {"output_dir": "head", "eval_prompts": 0}
    train(**options, loss=lk, max_steps=1)
    path = "head/training/checkpoint.pt"
    contents = torch.load(path)
    contents["identity"]["loss"] = NamedObject.of(lk)  # Commit dc862ec stored the loss like this.
    torch.save(contents, path)

    with pytest.raises(EagleError, match="more than plain tensors"):
        train(**options, max_steps=2)
    train(**options, loss=lk, max_steps=2)
    assert [step for step, *_ in steps("head")] == [1, 2]

"""The plug-ins of examples/, and the contract tests that users run on their own."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from bigram_drafter import BigramDrafter
from entropy_tree import EntropyTree
from gru_head import GruHead
from markov_eagle_head import MarkovEagleHead
from patience_schedule import PatienceSchedule
from reverse_kl_loss import reverse_kl
from top_k_rule import TopKRule

import eagle
from eagle.testing import check_plugin
from tests import support
from tests.support import ROOT, TOY

PROMPT = [9, 88, 8]
BY_NAME = """
import eagle
from eagle.cli.main import main
from eagle.evaluation import stats

assert "wheel" in eagle.__file__
def run(command):
    assert main(command.split()) == 0, command

target = "--base-model-path toy/target --device cpu"
run(f"distill {target} --prompts prompts.jsonl --output data.jsonl --max-new-tokens 30")
run(f"train {target} --data data.jsonl --output-dir gru --max-steps 60 --lr 0.02 "
    "--head gru_head:GruHead --loss reverse_kl_loss:reverse_kl")
methods = {
    "plain": "--drafter none",
    "gru": "--ea-model-path gru --head gru_head:GruHead --nodes 8",
    "bigram": "--drafter bigram_drafter:BigramDrafter --tree chain",
    "entropy": "--ea-model-path toy/eagle1 --tree entropy_tree:EntropyTree",
    "patience": "--ea-model-path toy/eagle1 --schedule patience_schedule:PatienceSchedule",
    "top": "--ea-model-path toy/eagle1 --accept top_k_rule:TopKRule(k=1)",
}
for name, flags in methods.items():
    run(f"eval {target} {flags} --question-file asked.jsonl --max-new-tokens 60 "
        f"--answer-file {name}.jsonl")
    run(f"equal {name}.jsonl plain.jsonl")
    assert name == "plain" or stats(f"{name}.jsonl")["tau"] > 1.2, name
run("report gru.jsonl top.jsonl --base plain.jsonl --output report.html")
"""


@pytest.fixture(scope="module")
def model():
    paths = {"base_model_path": TOY / "target", "ea_model_path": TOY / "eagle1"}
    return eagle.load(**paths, device="cpu", max_new_tokens=60)


def test_all_six_work_outside_the_checkout_against_a_wheel():
    def python(*arguments, **options):
        subprocess.run([sys.executable, *arguments], check=True, timeout=300, **options)

    shutil.copytree(ROOT / "eagle", "source/eagle", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    python("-m", "pip", "wheel", *flags[:3], "--wheel-dir", "dist", "./source")
    python("-m", "pip", "install", *flags, "--target", "wheel", *Path("dist").iterdir())
    assert list(Path("wheel/eagle/heads/bundled").rglob("model.safetensors"))
    shutil.copytree(ROOT / "examples", "mine")
    shutil.copytree(TOY, "mine/toy")
    prompts = [support.conversation(support.words([n, 95 - n, n // 2])) for n in range(60)]
    support.write_lines("mine/prompts.jsonl", prompts)
    support.write_lines("mine/asked.jsonl", support.TOY_QUESTIONS[:2])
    # -S and -P hide the checkout and the working directory, as for an installed `eagle` command.
    paths = os.pathsep.join([str(Path("wheel").resolve()), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    python("-S", "-P", "-c", BY_NAME, cwd="mine", env=environment)


@pytest.mark.parametrize(
    "part",
    [
        {"drafter": BigramDrafter},
        {"tree": EntropyTree(levels=4, width=3)},
        {"schedule": PatienceSchedule(patience=1), "tree": "chain"},
        {"schedule": PatienceSchedule, "tree": EntropyTree},
        {"accept": TopKRule(2)},
        {"accept": "rejection"},
        {"head": GruHead},
        {"head": MarkovEagleHead},
        {"loss": reverse_kl},
    ],
    ids=lambda part: "-".join(part),
)
def test_each_keeps_the_contracts_as_a_class_or_an_object(part):
    passed = [line.partition(":")[0] for line in check_plugin(**part)]
    saved = ["save and load"] * bool({"head", "loss"} & part.keys())
    assert passed == [*saved, "lossless", "batch equals single"]


def test_the_command_runs_the_contracts(capsys):
    assert support.eagle("test-plugin", "--tree", "entropy_tree:EntropyTree") == 0
    assert "ok batch equals single" in capsys.readouterr().out


def test_the_entropy_tree_varies_its_shape(model):
    (answer,) = model.generate([PROMPT], tree=EntropyTree, levels=5, width=3)
    shapes = {(each.levels, each.nodes) for each in answer.rounds}
    assert len(shapes) > 3
    assert all(levels <= 5 and nodes <= 3 * levels for levels, nodes in shapes)


def test_the_patient_schedule_follows_its_own_rule(model):
    (answer,) = model.generate([PROMPT], schedule="patience_schedule:PatienceSchedule(patience=1)")
    rounds = [each for each in answer.rounds if each.ended_by != "stopped"][:-2]
    steps = [1 if each.accepted == each.levels else -(each.levels > 1) for each in rounds]
    assert [each.levels for each in rounds] == [2 + sum(steps[:n]) for n in range(len(rounds))]
    assert {1, -1} <= set(steps)


def test_the_top_k_rule_is_marked_lossy_and_accepts_more_with_a_larger_k(model):
    one, five = (model.generate([PROMPT], accept=TopKRule(k), tree="chain")[0] for k in (1, 5))
    assert one.token_ids == model.generate([PROMPT], drafter="none")[0].token_ids
    assert five.tau > one.tau
    assert five.lossy
    assert "lossy" in repr(five)


def test_a_plug_in_head_loads_only_when_it_is_named(model):
    texts = [support.conversation("t1 t2", support.words(range(n, n + 9))) for n in range(8)]
    head = model.train(
        data=support.write_lines("data.jsonl", texts), output_dir="gru", head=GruHead, max_steps=2
    )
    with pytest.raises(eagle.EagleError, match="add --head gru_head:GruHead"):
        model.generate([PROMPT], ea_model_path=head)
    assert model.generate([PROMPT], ea_model_path=head, head=GruHead) == model.generate([PROMPT])

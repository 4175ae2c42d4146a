"""Sweeps over training, and the statistics over their seeds."""

import contextlib
import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest

from eagle import EagleError
from eagle.cli.train import parse_training
from eagle.evaluation import difference, plots, pool_seeds, stats, tables
from eagle.options import TargetOptions
from eagle.train.entry_points import train_options
from eagle.train.sweeping import cells
from eagle.train.sweeping.plan import plan_training
from eagle.train.sweeping.process import locked_log
from eagle.train.sweeping.records import describe_options
from eagle.utils.option_files import as_flags, flat_values
from tests import manual, support
from tests.manual import run_in_this_process
from tests.support import ROOT, TOY, eagle, refusal, words, write_lines

COMMON = f"""
base-model-path = "{TOY / "target"}"
device = "cpu"
question-file = "questions.jsonl"
max-new-tokens = 12
batch-size = 6

[train]
data = "data.jsonl"
max-steps = 8
save-every = 4
eval-prompts = 0
lr = 0.02
"""
TWO_BY_TWO = """
[train.grid]
loss = ["cross_entropy", "lk"]
seed = [0, 1]

[[grid]]
tree = ["chain", "dynamic"]
levels = 2

[[grid]]
drafter = "lookup"
tree = "chain"
levels = 2
"""
SWEEP = ["sweep", "sweep.toml", "-o", "out"]


def write_sweep(conversations, text):
    write_lines("data.jsonl", conversations)
    write_lines("questions.jsonl", [{"turns": [words([n, 7, 70])]} for n in range(50, 56)])
    Path("sweep.toml").write_text(COMMON + text)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(cells, "run_logged", run_in_this_process)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, conversations):
    folder = tmp_path_factory.mktemp("sweep")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "run_logged", run_in_this_process)
        write_sweep(conversations, TWO_BY_TWO)
        assert eagle(*SWEEP) == 0
    return folder


@pytest.fixture
def files(finished):
    """The answer files of a finished sweep, which has been moved here."""
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return sorted(Path("out").glob("*.jsonl"))


def printed(capsys, *arguments):
    capsys.readouterr()
    assert eagle(*arguments) == 0
    return capsys.readouterr().out


def heads_and_table(folder):
    weights = {path.parent.name: path.read_bytes() for path in folder.glob("heads/*/*.safetensors")}
    return weights, (folder / "table.tex").read_text()


def test_a_variant_is_one_row_with_the_mean_of_its_seeds(files, capsys):
    lines = printed(capsys, "stats", *files, "--pool-seeds", "--json").splitlines()
    variants = {variant["label"]: variant for variant in map(json.loads, lines)}
    assert {label: variant["seeds"] for label, variant in variants.items()} == {
        "lookup (tree=chain)": 1,
        "loss=cross_entropy (tree=chain)": 2,
        "loss=cross_entropy (tree=dynamic)": 2,
        "loss=lk (tree=chain)": 2,
        "loss=lk (tree=dynamic)": 2,
    }

    lk = variants["loss=lk (tree=dynamic)"]
    taus = [
        stats(f"out/loss-lk-seed-{seed}-eagle-dynamic-levels-2.jsonl")["tau"] for seed in (0, 1)
    ]
    assert [seed["tau"] for seed in lk["per_seed"]] == pytest.approx(taus)
    assert lk["tau"] == pytest.approx(sum(taus) / 2)
    assert [point["step"] for point in lk["per_seed"][0]["learning_curve"]] == [4, 8]

    reference = variants["loss=cross_entropy (tree=dynamic)"]
    assert lk["difference"]["versus"] == reference["label"]
    assert lk["difference"]["tau_difference"] == pytest.approx(lk["tau"] - reference["tau"])
    assert variants["lookup (tree=chain)"]["difference"]["intervals"]["tau_difference"]


def test_the_cells_share_their_features(files):
    assert len(list(Path("out/features").glob("*.safetensors"))) == 2  # There are 40 conversations.
    assert not list(Path("out/heads").rglob("features"))


def test_every_form_shows_the_variants(files, capsys):
    base = ["--base", "out/baseline.jsonl"]
    text = printed(capsys, "stats", *files, "--pool-seeds", *base)
    assert "Paired differences from loss=cross_entropy (tree=chain)" in text
    assert "speedup difference" in text

    rows = list(
        csv.DictReader(io.StringIO(printed(capsys, "stats", *files, "--pool-seeds", "--csv")))
    )
    assert [row["seeds"] for row in rows] == ["1", "2", "2", "2", "2"]

    table = Path("out/table.tex").read_text()
    assert r"loss=cross\_entropy & " in table
    assert r"\multicolumn{2}{c}{tree=dynamic}" in table
    assert "Means over 2 training seeds" in table
    assert "speedup" not in table
    assert "speedup" in printed(capsys, "stats", *files, "--pool-seeds", "--markdown", *base)

    page = Path("out/report.html").read_text()
    for part in ("Variants (95%", "Learning against steps", "Learning against time"):
        assert part in page
    assert "for these weights" not in page


def test_two_seeds_are_never_called_higher_or_lower(files, capsys):
    seeds = [f"out/loss-lk-seed-{seed}-eagle-chain-levels-2.jsonl" for seed in (0, 1)]
    assert difference(*seeds)["only_seeds_differ"]
    assert not difference(seeds[0], seeds[1].replace("lk", "cross-entropy"))["only_seeds_differ"]
    assert "only the seed differs" in printed(capsys, "stats", *seeds)


def test_files_from_eval_are_pooled_by_their_heads_recipes(files):
    asked = ["--question-file", "questions.jsonl", "--max-new-tokens", 6, "--levels", 2]
    for number, head in enumerate(sorted(Path("out/heads").iterdir())):
        flags = ["--ea-model-path", head, "--answer-file", f"{number}.jsonl"]
        if number == 3:  # This run is not finished.
            flags += ["--question-end", 4]
        assert eagle("eval", *support.TOY_TARGET, *asked, *flags) == 0

    first, second = pool_seeds(*(f"{number}.jsonl" for number in range(4)), versus="3.jsonl")
    assert (first["label"], second["label"]) == ("loss=cross_entropy", "loss=lk")
    assert (first["questions"], second["questions"], first["difference"]["questions"]) == (6, 4, 4)
    assert second["notes"] == ["questions that some of its runs lack are left out: 2"]

    flags = ["--ea-model-path", "out/heads/loss-lk-seed-1", "--answer-file", "same.jsonl"]
    as_swept = ["--max-new-tokens", 12, "--batch-size", 6]
    assert eagle("eval", *support.TOY_TARGET, *asked, *as_swept, *flags) == 0
    (mixed,) = pool_seeds("out/loss-lk-seed-0-eagle-dynamic-levels-2.jsonl", "same.jsonl")
    assert (mixed["label"], mixed["seeds"]) == ("loss=lk", 2)

    alone, _ = pool_seeds("0.jsonl", "2.jsonl", "3.jsonl")
    assert alone["difference"]["verdicts"] == {"tau_difference": "too few seeds to tell"}
    assert alone["difference"]["intervals"] == {"tau_difference": None}


def test_a_plot_or_a_table_of_variants_refuses_a_single_run(files):
    for function in (plots.by_variant, plots.learning_curves, tables.variants):
        with pytest.raises(EagleError, match="pool_seeds"):
            function(stats(files[0]))


@pytest.mark.slow
def test_the_notebook_shows_a_sweep(files, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "evaluation/notebooks/seeds.ipynb", as_version=4)
    notebook.cells[1].source += "\nFOLDER = Path('out')"
    nbclient.NotebookClient(notebook, timeout=120).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert sum("image/svg+xml" in data for data in shown) == 3
    assert sum("text/html" in data for data in shown) == 2


def test_cells_that_run_apart_meet_in_one_folder(finished, conversations, in_process, capsys):
    write_sweep(conversations, TWO_BY_TWO)
    for cell in (3, 0, 2):
        assert "cells still to train" in printed(capsys, *SWEEP, "--cell", cell)
    assert "not started" in printed(capsys, *SWEEP, "--list-cells").splitlines()[-3]

    assert "table.tex" in printed(capsys, *SWEEP, "--cell", 1)
    assert heads_and_table(Path("out")) == heads_and_table(finished / "out")


def test_minutes_give_all_the_seeds_of_a_variant_the_same_steps(conversations, in_process):
    write_sweep(conversations, "minutes = 0.003\n[train.grid]\nseed = [0, 1, 2]\n")
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("max-steps = 8", ""))
    for cell in (0, 1):
        assert eagle(*SWEEP, "--cell", cell) == 0

    steps = json.loads(Path("out/logs/trained.steps").read_text())["steps"]
    logs = Path("out/heads").glob("*/training/metrics.jsonl")
    assert [len(support.read_lines(log)) for log in logs] == [steps, steps]


def test_a_finished_head_is_never_reported_under_other_options(files, conversations, capsys):
    text = Path("sweep.toml").read_text()
    Path("sweep.toml").write_text(text.replace("lr = 0.02", "lr = 0.01"))
    assert "lr changed after" in refusal(capsys, *SWEEP)

    Path("sweep.toml").write_text(text)
    write_lines("data.jsonl", conversations[1:])
    assert "data changed after" in refusal(capsys, *SWEEP)


def test_options_that_only_change_the_speed_keep_the_heads(files, capsys):
    assert "not started" not in printed(capsys, *SWEEP, "--list-cells", "--threads", 1)


@pytest.mark.parametrize(
    ("option", "path", "changed_file"),
    [
        ("prompts", "input", "input"),
        ("chat_template", "input", "input"),
        ("data", "folder", "folder/part/a.jsonl"),
        ("init_from", "folder", "folder/model.safetensors"),
    ],
)
def test_a_changed_input_changes_a_cells_record(option, path, changed_file):
    Path(changed_file).parent.mkdir(parents=True, exist_ok=True)
    descriptions = []
    for time_of_change, text in enumerate(["old", "newer", "old"]):
        Path(changed_file).write_text(text)
        os.utime(changed_file, (time_of_change, time_of_change))
        descriptions.append(describe_options({option: path}))
    assert descriptions[0] == descriptions[2] != descriptions[1]


def test_a_process_that_outlives_its_sweep_keeps_its_cell_locked():
    with locked_log(Path("cell.log"), "the cell") as log:
        late_writer = "import time; time.sleep(0.3); print('done')"
        orphan = subprocess.Popen([sys.executable, "-c", late_writer], stdout=log)
    with orphan, locked_log(Path("cell.log"), "the cell"):
        assert Path("cell.log").read_text() == "done\n"


def test_variants_that_a_head_does_not_record_stay_apart(conversations, in_process, capsys):
    write_sweep(conversations, "[train.grid]\nfeature-dtype = ['float32', 'bfloat16']\n")
    assert eagle(*SWEEP) == 0
    labels = [variant["label"] for variant in pool_seeds(*sorted(Path("out").glob("*.jsonl")))]
    assert labels == ["feature-dtype=bfloat16", "feature-dtype=float32"]
    assert len(list(Path("out").glob("*-eagle-chain.jsonl"))) == 2  # No tree was given.

    # Outside the sweep, only their weights tell the two heads apart.
    asked = ["--question-file", "questions.jsonl", "--max-new-tokens", 6, "--levels", 2]
    for number, head in enumerate(Path("out/heads").iterdir()):
        flags = ["--ea-model-path", head, "--answer-file", f"{number}.jsonl"]
        assert eagle("eval", *support.TOY_TARGET, *asked, *flags) == 0
    first, _ = pool_seeds("0.jsonl", "1.jsonl")
    assert "are not pooled" in tables.latex(first)


def test_a_recipe_is_compared_with_a_fixed_head_and_with_other_drafters(files):
    text = Path("sweep.toml").read_text()
    in_a_chain = '[[grid]]\ntree = "chain"\nlevels = 2\n'
    text += f'{in_a_chain}ea-model-path = "{TOY / "eagle1"}"\n'
    text += f'{in_a_chain}drafter = "self"\nskip-layers = [[0], [1]]\n'
    Path("sweep.toml").write_text(text)
    assert eagle(*SWEEP) == 0

    variants = pool_seeds(*Path("out").glob("*.jsonl"))
    differences = {variant["label"]: variant["difference"] for variant in variants}
    for name in ("eagle1", "self, skip-layers=[0]", "self, skip-layers=[1]"):
        assert differences[f"{name} (tree=chain)"]["intervals"]["tau_difference"]


def test_a_head_with_fewer_levels_than_the_tree_is_named(conversations, in_process):
    grids = "[train.grid]\nhead = ['eagle1', 'peagle']\n[grid]\ntree = 'chain'\nlevels = 4\n"
    write_sweep(conversations, grids)
    assert eagle(*SWEEP) == 0
    assert "head=peagle: it drafts only 3 levels" in Path("out/table.tex").read_text()


def test_a_failed_seed_is_named_under_the_table(files, capsys, monkeypatch):
    def fail(*arguments):
        raise EagleError("the loss is not finite")

    monkeypatch.setattr(cells, "run_logged", fail)
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[0, 1, 2]"))
    assert "the loss is not finite" in refusal(capsys, *SWEEP)
    assert "loss=lk: seed 2 failed, and is left out." in Path("out/table.tex").read_text()


def test_a_cell_that_crashes_is_named_and_the_others_finish(conversations, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("crash.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    write_sweep(conversations, '[train.grid]\nloss = ["crash:loss", "lk"]\n[grid]\nlevels = 2\n')
    real_run = cells.run_logged

    def run(command, *arguments):
        return (real_run if "--loss=crash:loss" in command else run_in_this_process)(
            command, *arguments
        )

    monkeypatch.setattr(cells, "run_logged", run)
    assert "loss-crash-loss-seed-0: it was killed by signal 9" in refusal(capsys, *SWEEP)
    assert "loss=lk & " in Path("out/table.tex").read_text()
    assert "failed" in printed(capsys, *SWEEP, "--list-cells")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[train.grid]\nlearning-rate = [1]", [], "unknown options: learning_rate"),
        ("[train.grid]\nlr = [0.1, 7]", [], "--lr must be above 0"),
        ("[train.grid]\noutput-dir = ['a']", [], "the sweep sets output_dir"),
        ("[train.grid]\nseed = []", [], "no value for seed"),
        ("[train.grid]\nfeatures = 'server'", [], "go together"),
        ("[[train.grid]]\nname = 'a'\n[[train.grid]]\nname = 'A'\nlr = 1", [], "both be called"),
        ("minutes = 5", [], "leave out max-steps"),
        ("[distill]\ncount = 3", [], "not both"),
        ("[grid]\nlr = [0.1]", [], "belong in [train.grid]"),
        ("[grid]\nlevels = [0]", [], "--levels"),
        ("[grid]\ndrafter = 'lookup'", [], "nothing would decode with the trained heads"),
        ("[[grid]]\n[[grid]]\nea-model-path = './no-such-head'", [], "no-such-head"),
        ("[grid]\ndrafter = ['auto', 'self']", ["--replay", "--batch-size", 1], "be replayed"),
        ("", ["--cell", 1], "--cell must be from 0 to 0"),
        ("", ["--question-file", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    conversations, capsys, text, flags, message
):
    write_sweep(conversations, text)
    assert message in refusal(capsys, *SWEEP, *flags)
    assert not Path("out").exists()


def test_a_grid_may_have_a_name_and_options_that_are_lists():
    grids = [
        {"name": "Low taps", "head": "eagle3", "taps": [1, 2], "lr": [0.1, 0.2]},
        {"head": "eagle3", "taps": [[1, 2], [3]], "lr": 0.1},
    ]
    table = {"data": "d", "grid": grids}
    plan = plan_training(table, None, Path("f"), Path("out"), TargetOptions())
    assert [(cell.variant, cell.options.shape.taps) for cell in plan.cells] == [
        ("Low taps, lr=0.1", (1, 2)),
        ("Low taps, lr=0.2", (1, 2)),
        ("head=eagle3, taps=[3], lr=0.1", (3,)),
    ]


def test_every_option_reaches_a_cells_process_unchanged():
    given = {"data": "-a b", "taps": [1, 2], "fc_bias": False, "on_policy": True, "lr": 1e-5}
    options = train_options(given | {"processor_kwargs": {"a": 1}}, "test")
    parsed = parse_training(as_flags(flat_values(options)), "test")
    assert flat_values(parsed) == flat_values(options)


def start_sweep(*flags):
    command = [sys.executable, "-m", "eagle", "sweep", "ablation.toml", *map(str, flags)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=environment, start_new_session=True)


def wait_for(path, process):
    while not (path.exists() and path.stat().st_size):
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
def test_the_tutorial_gives_the_same_when_it_is_killed_or_run_in_parallel():
    manual.link_checkout()
    prompts, sweep_file, *_ = manual.blocks_of(ROOT / "docs/tutorials/ablation.md")
    exec(prompts.code, {})
    Path("ablation.toml").write_text(sweep_file.code)
    assert start_sweep("-o", "whole").wait() == 0
    expected = heads_and_table(Path("whole"))
    assert len(set(expected[0].values())) == 6

    kills = [
        ("heads/loss-cross-entropy-seed-1/training/checkpoint.pt", os.killpg, signal.SIGKILL),
        ("heads/loss-cross-entropy-seed-2/training/metrics.jsonl", os.kill, signal.SIGTERM),
        # This leaves the cell's own process running.
        ("logs/loss-chained-tv-seed-1.log", os.kill, signal.SIGKILL),
        ("baseline.jsonl", os.killpg, signal.SIGKILL),
    ]
    for file, kill, signal_number in kills:
        process = start_sweep("-o", "killed")
        wait_for(Path("killed", file), process)
        kill(process.pid, signal_number)
        assert process.wait() != 0
    assert start_sweep("-o", "killed").wait() == 0
    assert heads_and_table(Path("killed")) == expected

    processes = [start_sweep("-o", "parallel", "--cell", cell) for cell in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    assert heads_and_table(Path("parallel")) == expected


@pytest.mark.slow
@pytest.mark.needs("deepspeed", "wandb")
def test_a_cell_runs_on_two_deepspeed_ranks_and_wandb_groups_it(conversations, monkeypatch):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "GLOO_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
        "WANDB_MODE": "offline",
    }
    for name, value in (variables | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)
    options = "deepspeed = true\nnum-gpus-total = 2\nwandb = true\n"
    write_sweep(conversations, f"{options}[train.grid]\non-policy = [true]\n[grid]\nlevels = 2\n")
    text = Path("sweep.toml").read_text().replace("max-steps = 8", "max-steps = 100")
    Path("ablation.toml").write_text(text)
    folder = Path("my-ablation/heads/on-policy-true-seed-0")

    # SIGTERM must reach the ranks through the launcher, and the sweep must wait for them.
    process = start_sweep("-o", "my-ablation")
    wait_for(folder / "training/metrics.jsonl", process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert not psutil.wait_procs(descendants, timeout=2)[1]
    assert not (folder / "config.json").exists()
    assert start_sweep("-o", "my-ablation").wait() == 0

    training = json.loads((folder / "config.json").read_text())["eagle_tree"]["training"]
    assert (training["backend"], training["ranks"]) == ("DeepSpeed ZeRO-2 fp32", 2)
    # The run's record holds its group and its job type as strings, each after its length.
    record, _ = folder.glob("training/wandb/offline-run-*/*.wandb")
    for text in (b"my-ablation", b"on-policy=true"):
        assert bytes([len(text)]) + text in record.read_bytes()

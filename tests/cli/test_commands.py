import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from eagle.cli.printing import print_table
from eagle.cli.scripts import SCRIPTS
from eagle.models.target import Target
from eagle.utils.terminal import printable
from tests import support
from tests.support import ROOT, TOY, TOY_FLAGS, TOY_TARGET, eagle, read_lines, refusal


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_generate_streams_the_answer_and_reports_on_standard_error(capsys):
    assert eagle("generate", "t9 t88 t8", *TOY_FLAGS, "--max-new-token", 6) == 0
    printed = capsys.readouterr()
    assert printed.out == "t2 t59 t66 t15 t67 t15\n"
    assert "6 tokens" in printed.err
    assert "tau" in printed.err


def test_demo_compares_three_methods_and_logs_both_turns(tmp_path, capsys):
    model = support.TinyModel(tmp_path, "llama", max_position_embeddings=512)
    flags = ["--base-model-path", model.folder, "--ea-model-path", model.head_folder]
    assert eagle("demo", *flags, "--device", "cpu", "--max-new-tokens", 5) == 0
    (folder,) = Path("runs").iterdir()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["method", "tau", "n-alpha", "tokens/s", "speedup", "identical"] in rows
    for method in ("plain", "chain", "auto"):
        assert next(row for row in rows if row[:1] == [method])[-1] == "yes"
        lines = read_lines(folder / f"{method}.jsonl")
        assert {len(line["choices"][0]["per_turn"]) for line in lines} == {2}


def test_bench_runs_every_arm_on_the_same_tokens(questions, capsys):
    assert eagle("bench", *TOY_FLAGS, *questions, "--max-new-tokens", 8, "--json") == 0
    arms = json.loads(capsys.readouterr().out)["arms"]
    assert len(arms.keys() - {"llama.cpp"}) == 9
    for name in arms.keys() - {"transformers float16", "transformers bfloat16", "llama.cpp"}:
        assert arms[name]["identical_to_plain"] == 3
    low, high = arms["speculative"]["speedup_over"]["plain"]["interval"]
    assert low <= arms["speculative"]["speedup_over"]["plain"]["pooled"] <= high
    assert arms["plain"]["tau"] == 1 < arms["speculative"]["tau"]
    ratio = arms["speculative"]["tokens_per_second"] / arms["plain"]["tokens_per_second"]
    assert arms["speculative"]["speedup_over"]["plain"]["pooled"] == pytest.approx(ratio)


def test_bench_compares_each_precision_with_its_own_plain_decoding(questions, capsys):
    flags = ["--max-new-tokens", 8, "--no-peers", "--no-fixed-trees", "--precisions", "int4"]
    assert eagle("bench", *TOY_FLAGS, *questions, *flags, "--json") == 0
    arms = json.loads(capsys.readouterr().out)["arms"]
    assert list(arms) == ["plain", "speculative", "plain int4", "speculative int4"]
    assert {arm["identical_to_plain"] for arm in arms.values()} == {3}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temperature", -1], "--temperature must be at least 0"),
        (["--temperature", "nan"], "--temperature must be at least 0"),
        (["--top-p", 0], "--top-p must be above 0"),
        (["--batch-size", 0], "--batch-size must be at least 1"),
        (["--max-new-tokens", 0], "--max-new-tokens must be at least 1"),
        (["--levels", 0], "--levels must be between 1 and 64"),
        (["--levels", 2, "--depth", 2], "--levels or --depth, not both"),
        (["--tree", "chain", "--width", 3], "--width cannot be used with --tree chain"),
        (["--tree", "bush"], "bush"),
        (["--stop-token-ids", 96], "outside the vocabulary of 96"),
        (["--context-length", 257], "over the model's 256"),
        (["--context-length", 3, "--question-end", 2], "turn 1 of question 7 has 3 tokens"),
        (["--paired", "--drafter", "none"], "nothing drafts"),
        (["--answer-file", "a.jsonl", "--base-file", "./a.jsonl"], "must differ"),
        (["--num-gpus-per-model", 2, "--num-gpus-total", 4], "runs in one process"),
        (["--preset", "absent.toml"], "cannot read absent.toml"),
        (["--device", "cuda:99"], "use --device cpu"),
        (["--question-begin", 3], "leave none of the 3 questions"),
        (["--question-file", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--base-model-path", "./absent/model/folder"], "is not a folder"),
        (["--ea-model-path", TOY / "target"], "is a language model, not a head"),
        (["--taps", 1, 2, 3], "--taps is for heads that read several layers"),
        (["--ea-model-path", TOY / "eagle3", "--taps", 2, 4, 8], "ascending layers from 0 to 7"),
        (["--chat-template", "absent.jinja"], "cannot read absent.jinja"),
        (["--ea-model-path", "unfitting"], "does not fit this target: its vocab_size is 258"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_any_work(questions, tiny, capsys, monkeypatch, flags, cause):
    Path("unfitting").symlink_to(tiny().head_folder)
    before = set(Path().iterdir())
    monkeypatch.setattr(Target, "load", lambda *_: pytest.fail("the weights were loaded"))
    assert cause in refusal(capsys, "eval", *TOY_FLAGS, *questions, *flags)
    assert set(Path().iterdir()) - before <= {Path("cache")}


def test_the_bundled_head_is_never_used_for_another_target(capsys):
    assert "give another --ea-model-path" in refusal(capsys, "generate", "t1", *TOY_TARGET)


def test_a_set_that_is_not_built_in_asks_for_its_file(capsys):
    assert "--question-file" in refusal(capsys, "eval", "--bench-name", "mine")


def test_a_wide_table_comes_in_parts_and_no_cell_is_broken(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "28"}.items():
        monkeypatch.setenv(name, value)
    print_table(["", "a", "b", "c"], [["turn 1", "1.7 [1, 2]", "0.4 0.48", "0.16 0.34"]])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "turn" in line]
    assert list(map(" ".join, rows)) == ["turn 1 1.7 [1, 2] 0.4 0.48", "turn 1 0.16 0.34"]


def test_model_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\rb\r\n\tc") == "a\\x1b[2J\\rb\n\tc"


def test_text_that_the_locale_cannot_encode_is_escaped(monkeypatch):
    file = shutil.copy(ROOT / "tests/data/format-1/answers.jsonl", "é.jsonl")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert eagle("stats", file) == 0
    assert sys.stdout.buffer.getvalue().startswith(b"\\xe9.jsonl")


def test_help_and_stats_start_without_torch():
    answers = ROOT / "tests/data/format-1/answers.jsonl"
    program = f"""
import contextlib, sys
from eagle.cli.catalog import COMMAND_NAMES
from eagle.cli.main import main
assert main(["stats", {str(answers)!r}]) == 0
for name in COMMAND_NAMES:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print({{"torch", "transformers"}} & sys.modules.keys())
"""
    assert python("-c", program, cwd=ROOT).endswith("\nset()\n")


@pytest.mark.parametrize(
    "launcher",
    [*ROOT.glob("train/*.py"), ROOT / "evaluation/gen_ea_alpha.py"],
    ids=lambda path: path.name,
)
def test_a_launcher_runs_the_checkout_not_another_copy(launcher, tmp_path):
    (tmp_path / "eagle.py").write_text("raise SystemExit('another copy')")
    assert "--base-model-path" in python(launcher, "--help", env={"PYTHONPATH": tmp_path})


def test_every_script_has_the_same_launcher():
    model = (ROOT / "evaluation/gen_ea_alpha.py").read_text()
    launchers = {path.stem: path.read_text() for path in ROOT.glob("evaluation/*.py")}
    assert model.partition("\n")[2].replace("gen_ea_alpha", "speed") in launchers.pop("speed")
    assert launchers == {
        name: model.replace("gen_ea_alpha", name) for name in [*SCRIPTS, "alpha", "equal"]
    }


def test_a_launcher_runs_as_a_module():
    assert "--question-file" in python("-m", "evaluation.gen_ea_alpha", "--help", cwd=ROOT)

"""The manual's code runs, and its links and names exist."""

import re
import sys
import types
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def run_section(page, heading, monkeypatch):
    section = (ROOT / page).read_text().split(f"# {heading}\n")[1].split("\n## ")[0]
    monkeypatch.setitem(sys.modules, "notebook", module := types.ModuleType("notebook"))
    exec("".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), vars(module))
    return module


@pytest.mark.pretrained
def test_change_the_tree_and_measure_it(monkeypatch):
    run = run_section(
        "docs/tutorials/train-a-head.md", "Change the tree and measure it", monkeypatch
    )
    assert run.summary["tau"] > 1.2
    assert run.summary["speedup"] > 0


@pytest.mark.pretrained
def test_add_a_head_and_train_it(monkeypatch):
    run = run_section("docs/tutorials/train-a-head.md", "Add a head and train it", monkeypatch)
    assert Path("residual/model.safetensors").exists()
    assert run.answers[0].rounds[0].nodes == 6


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("page", "heading", "printed"),
    [
        ("README.md", "eagle-tree", "salt"),
        ("docs/reference/api.md", "The engine", "max_new_tokens"),
    ],
)
def test_the_first_examples_run(monkeypatch, capsys, page, heading, printed):
    run_section(page, heading, monkeypatch)
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_papers_table_names_code_that_exists():
    names = re.findall(
        r"`([\w/]+)\.py`: `([\w.]+)`", (ROOT / "docs/explanations/papers.md").read_text()
    )
    assert len(names) > 10
    for path, name in names:
        assert attrgetter(name)(import_module(f"eagle.{path.replace('/', '.')}"))


def test_the_head_with_attention_is_the_example_and_uses_public_names_alone(monkeypatch, capsys):
    run_section(
        "docs/tutorials/train-a-head.md",
        "A head with attention, four taps and a loss of its own",
        monkeypatch,
    )
    assert "save and load" in capsys.readouterr().out
    example = (ROOT / "examples" / "gated_head.py").read_text().split('"""\n\n', 1)[1]
    assert example in (ROOT / "docs/tutorials/train-a-head.md").read_text()
    for path in ROOT.glob("examples/*_head.py"):
        assert not re.search(r"from eagle\.\w+\.", path.read_text()), path

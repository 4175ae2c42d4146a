"""The manual's examples run, and the pages, anchors, flags and code that it names exist."""

import re
from importlib import import_module
from operator import attrgetter

import pytest

from eagle.cli.catalog import COMMAND_GROUPS, command_help
from tests import manual
from tests.support import ROOT

DOCS = ROOT / "docs"
HEAD_CARD = ROOT / "eagle/heads/bundled/smollm2-135m-instruct/README.md"
PAGES_WITH_EXAMPLES = [
    page for page in manual.PAGES if any(block.is_run for block in manual.blocks_of(page))
]
# The examples of these pages must print this text.
PRINTED = {
    "README.md": "salt",
    "ablation.md": r"\end{tabular}",
    "api.md": "max_new_tokens",
    "train-a-head.md": "save and load",
    "write-a-drafter.md": "batch equals single",
    "write-a-head.md": "save and load",
}
# The manual mentions these flags of other programs, and of this project's scripts.
OTHER_PROGRAMS_FLAGS = {
    "--base-model",
    "--base-path",
    "--bind",
    "--compressor",
    "--directory",
    "--file-path",
    "--forms",
    "--help",
    "--hostfile",
    "--ik-llama-cpp",
    "--jsonfile1",
    "--jsonfile2",
    "--max-model-len",
    "--mean-report",
    "--module",
    "--openvino",
    "--part",
    "--passages",
    "--quantization",
    "--report-file",
    "--slow",
    "--steps",
    "--target-model-dir",
    "--tokenizer-path",
}


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.pretrained
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=page_name)
def test_the_examples_run(page, capsys):
    manual.link_checkout()
    manual.run_page(page)
    assert PRINTED.get(page.name, "") in capsys.readouterr().out


@pytest.mark.parametrize("page", manual.PAGES, ids=page_name)
def test_the_blocks_that_are_not_run_are_well_formed(page):
    manual.link_checkout()
    for block in manual.blocks_of(page):
        if not block.is_run:
            manual.check_without_running(block)


@pytest.mark.parametrize(
    "command",
    ["eagle eval --no-such-flag", "deepspeed train/main_deepspeed.py --lr fast", "make nothing"],
)
def test_a_wrong_command_is_noticed_without_running_it(command):
    block = manual.Block("sh", command, title=None, excuse="It is wrong.", place="here")
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        manual.check_without_running(block)


@pytest.mark.parametrize(
    "code", ["```sh\neagle stats missing.jsonl\n```", "```python\nassert 0\n```"]
)
def test_a_failing_example_is_noticed(tmp_path, code):
    page = tmp_path / "page.md"
    page.write_text(code)
    with pytest.raises(AssertionError):
        manual.run_page(page)


@pytest.mark.parametrize("page", [*manual.PAGES, HEAD_CARD], ids=page_name)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", manual.prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in manual.anchors_of(target), f"{path}#{anchor}"


def test_every_page_and_anchor_that_the_source_names_exists():
    folders = ("benchmarks", "configs", "docs/tools", "eagle", "evaluation", "examples", "tests")
    suffixes = {".py", ".toml", ".ipynb", ".slurm", ".html", ".js", ".md"}
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    mentions = {
        (page_name(file), path, anchor)
        for file in files
        if file.suffix in suffixes
        for path, anchor in re.findall(r"\bdocs/([\w/-]+\.\w+)#?([\w-]*)", file.read_text())
    }
    assert len(mentions) > 10
    for file, path, anchor in sorted(mentions):
        assert (DOCS / path).exists(), f"{file} names docs/{path}"
        assert not anchor or anchor in manual.anchors_of(DOCS / path), f"{file} names #{anchor}"


def test_every_flag_in_the_prose_belongs_to_a_command():
    known = set(OTHER_PROGRAMS_FLAGS)
    for name in (name for group in COMMAND_GROUPS for name in group.commands):
        for section in command_help(name).sections:
            known.update(flag for option in section.options for flag in option.flags)
    for page in manual.PAGES:
        code_spans = " ".join(re.findall(r"`([^`]+)`", manual.prose_of(page)))
        flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", code_spans))
        unknown = {flag for flag in flags if not {flag, flag.replace("--no-", "--")} & known}
        assert not unknown, page_name(page)


def test_the_index_lists_every_page():
    index = (DOCS / "index.md").read_text()
    for page in DOCS.glob("**/*.md"):
        assert page.name == "index.md" or f"]({page.relative_to(DOCS)})" in index


def test_the_papers_table_names_code_that_exists():
    table = (DOCS / "explanations/papers.md").read_text()
    names = re.findall(r"\[`([\w.]+)`\]\(\.\./\.\./(eagle/[\w/]+)\.py\)", table)
    assert len(names) > 10
    for name, path in names:
        assert attrgetter(name)(import_module(path.replace("/", ".")))


def test_the_head_with_attention_is_the_example_and_uses_public_names_alone():
    example = (ROOT / "examples" / "gated_head.py").read_text().split('"""\n\n', 1)[1]
    assert example in (DOCS / "tutorials/train-a-head.md").read_text()
    for path in ROOT.glob("examples/*_head.py"):
        assert not re.search(r"from eagle\.\w+\.", path.read_text()), path

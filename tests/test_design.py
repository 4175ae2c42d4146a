"""Outside its own module, nothing asks which kind a head or a tree policy is."""

import ast
from importlib import import_module
from pkgutil import walk_packages

import pytest

import eagle.heads
import eagle.tree
from eagle.registry import REGISTRY
from tests.support import ROOT

# These compare other things that have the same names, and never a head or a policy.
READS_NAMES = {
    "eagle/builder/resolve.py",  # The value of --tree, to choose its default.
    "eagle/builder/method.py",  # What a transformers model can verify.
    "eagle/cli/scripts.py",  # The value of --tree, to choose its default sizes.
    "eagle/evaluation/report/plots.py",  # The alpha_kind in an answer file's statistics.
    "eagle/heads/layouts/eagle_engines.py",  # The engine to export to, which is upstream's `eagle`.
    "eagle/heads/layouts/medusa.py",  # The keys of Medusa's own config.json.
}
NAMES = {*REGISTRY["head"], *REGISTRY["tree"]} - {"auto"}  # Several other flags take auto.


def kinds():
    for package in (eagle.heads, eagle.tree):
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    found = [eagle.heads.Head, eagle.heads.HeadConfig, eagle.tree.TreePolicy]
    for each in found:
        found += each.__subclasses__()
    return {each.__name__: each.__module__ for each in found[3:]}


def questions_about_kinds(source, module):
    reads_no_names = f"{module.replace('.', '/')}.py" not in READS_NAMES
    foreign = {name for name, home in kinds().items() if home != module}
    for node in ast.walk(ast.parse(source)):
        is_test = getattr(getattr(node, "func", None), "id", "") in ("isinstance", "issubclass")
        if is_test or isinstance(node, ast.Compare | ast.MatchClass | ast.MatchValue):
            for part in ast.walk(node):
                is_name = reads_no_names and isinstance(part, ast.Constant) and part.value in NAMES
                if is_name or getattr(part, "id", None) in foreign:
                    yield f"{module}, line {node.lineno}"


def test_nothing_asks_which_kind_a_head_or_a_policy_is():
    found = []
    for file in (ROOT / "eagle").rglob("*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        found += questions_about_kinds(file.read_text(), module)
    assert found == []


@pytest.mark.parametrize(
    "source", ["isinstance(a, Eagle3Head)", "a.kind == 'chain'", "type(a) is DynamicTree"]
)
def test_such_a_question_is_found(source):
    assert list(questions_about_kinds(source, "planted")) == ["planted, line 1"]

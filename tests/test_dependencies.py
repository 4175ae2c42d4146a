"""pyproject.toml allows no release older than the one that the tests run on."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ("audio", "serve", "split", "train")
DECLARED = PROJECT["dependencies"] + [
    line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]
]
PINS = [line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:]]
TESTED = {canonicalize_name(name): Version(version) for name, version in PINS}


@pytest.mark.parametrize("requirement", list(map(Requirement, DECLARED)), ids=str)
def test_the_lower_bound_is_the_tested_release(requirement):
    tested = TESTED[canonicalize_name(requirement.name)]
    (lowest,) = (
        Version(bound.version) for bound in requirement.specifier if bound.operator == ">="
    )
    assert tested in requirement.specifier
    assert lowest.release == tested.release[:2]


def test_the_next_release_of_transformers_is_ruled_out():
    (requirement,) = (Requirement(line) for line in DECLARED if line.startswith("transformers"))
    tested = TESTED["transformers"]
    assert f"{tested.major}.{tested.minor + 1}.0" not in requirement.specifier

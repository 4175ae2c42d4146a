import gc
import os
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when it is first imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

import transformers
from hypothesis import HealthCheck, settings

from eagle.engine.verifier import Verifier
from eagle.tree.auto.costs import CostCurve
from eagle.tree.auto.drafter_estimates import DrafterEstimates
from tests import support
from tests.simulated_gpu import SimulatedGpu

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
transformers.logging.disable_progress_bar()


# These files take longest. They run first, so that no worker is left alone with one at the end.
LONGEST_FILES = ("test_docs.py", "test_deepspeed.py", "test_examples.py", "test_pretrained.py")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slow tests too.")


def pytest_collection_modifyitems(config, items):
    """Put the longest files first, and skip whatever is marked `slow`, unless --slow is given.

    Mark a test only if it is costly, and a test that runs by default guards the same promise.
    """
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)
    if config.getoption("--slow"):
        return
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip("needs --slow"))


@pytest.fixture(autouse=True, scope="session")
def _frozen_libraries():
    """Searching the libraries' objects for garbage would take a sixth of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut can show whether a file has reached the disk, and no test makes one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("needs"):
        if lacking := [name for name in marker.args if not find_spec(name)]:
            pytest.skip(f"needs {', '.join(lacking)}")


@pytest.fixture
def gpu(monkeypatch):
    with SimulatedGpu(monkeypatch).running() as simulated:
        yield simulated


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder and seed, and one thread: two tests run at a time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EAGLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # This is for the processes that a test starts.
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _steady_costs(request, monkeypatch):
    """--tree auto sees a CPU's costs, so that no test depends on the speed of this machine."""
    if "own_clock" not in request.fixturenames:
        monkeypatch.setattr(Verifier, "measure", lambda self, rows, nodes: 1 + nodes / 10)
        monkeypatch.setattr(CostCurve, "observe", lambda self, nodes, seconds: None)
        monkeypatch.setattr(DrafterEstimates, "level_seconds", lambda self, is_first_level: 0.05)


@pytest.fixture
def own_clock():
    """For tests that give the engine a clock of their own, or whose result no timing can change."""


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is a random model from support.VARIANTS, saved with a random head."""
    return cache(lambda name="llama": support.TinyModel(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def toy():
    return support.load_models(support.TOY / "target")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A folder with one paired, traced run of the toy: eagle.jsonl and plain.jsonl."""
    folder = tmp_path_factory.mktemp("recorded")
    asked = support.write_lines(folder / "questions.jsonl", support.TOY_QUESTIONS)
    files = ["--answer-file", folder / "eagle.jsonl", "--base-file", folder / "plain.jsonl"]
    flags = ["--question-file", asked, "--max-new-tokens", 12, "--nodes", 8, "--trace-trees"]
    assert support.eagle("eval", *support.TOY_FLAGS, *flags, *files) == 0
    return folder


@pytest.fixture
def ours(recorded):
    """Copies of that run in the test's own folder."""
    shutil.copytree(recorded, ".", dirs_exist_ok=True)


@pytest.fixture
def questions():
    """Flags for three questions that the toy target can read."""
    support.write_lines("questions.jsonl", support.TOY_QUESTIONS)
    return ["--question-file", "questions.jsonl"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    yield page
    page.close()
    assert not faults

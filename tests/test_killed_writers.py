"""A writer that is killed leaves a hidden scratch folder, and the next writer removes it."""

import os
import signal
from pathlib import Path

import pytest

from eagle.utils.files import atomic, atomic_folder, remove_partial_files
from tests import support

KILLED_WRITER = """
import os, signal
from pathlib import Path
from eagle.utils import files
with files.{writer}(Path("out/model")) as scratch:
    file = scratch / "weights" if scratch.is_dir() else scratch
    file.write_text("half")
    file.with_name(".tmpAbC123").write_text("safetensors writes such a file first")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def names_in(folder):
    return sorted(os.listdir(folder))


def kill_a_writer(writer):
    assert support.start("-c", KILLED_WRITER.format(writer=writer)).wait() == -signal.SIGKILL
    assert [name.endswith(".partial") for name in names_in("out")] == [True]


@pytest.mark.parametrize("writer", [atomic, atomic_folder])
def test_the_next_writer_removes_what_a_killed_one_left(writer):
    kill_a_writer(writer.__name__)
    with writer(Path("out/model")):
        pass
    assert names_in("out") == ["model"]


def test_a_run_removes_what_was_left_anywhere_in_its_folder():
    kill_a_writer("atomic")
    remove_partial_files(Path())
    assert names_in("out") == []


def test_a_living_writer_keeps_its_scratch():
    path = Path("out/model")
    with atomic(path) as first:
        first.write_text("first")
        with atomic(path) as second:
            second.write_text("second")
        remove_partial_files(Path("out"))
    assert path.read_text() == "first"
    assert names_in("out") == ["model"]


def test_other_hidden_files_are_left_alone():
    others = [".model.bak.1.partial", ".model.swp", ".notes.1.partial"]
    for name in others:
        Path(name).write_text("mine")
    with atomic(Path("model")):
        pass
    assert names_in(".") == [*others, "model"]


@pytest.mark.parametrize("writer", [atomic, atomic_folder])
def test_an_interrupted_writer_leaves_nothing(writer):
    with pytest.raises(KeyboardInterrupt), writer(Path("out/model")):
        raise KeyboardInterrupt
    assert names_in("out") == []

"""Stages and progress bars are silent until they are asked for, and are readable in a log file."""

import io
import logging
import sys
import threading

import pytest

import eagle
from eagle.utils import progress
from eagle.utils.progress import progress_bar, stage


class Terminal(io.StringIO):
    def isatty(self):
        return True


def count_to_three():
    with progress_bar("counting", 3, "number") as bar:
        for _ in range(3):
            bar.update()


def test_a_python_caller_sees_progress_only_while_asking_for_it(capsys):
    count_to_three()
    assert capsys.readouterr().err == ""
    with eagle.show_progress():
        count_to_three()
    assert "counting" in capsys.readouterr().err
    count_to_three()
    assert capsys.readouterr().err == ""


def test_a_log_file_gets_whole_lines_even_from_nested_bars(capsys):
    with eagle.show_progress(), eagle.show_progress(), progress_bar("reading", None, "row"):
        count_to_three()
    printed = capsys.readouterr()
    starts = [line.partition(" [")[0] for line in printed.err.split("\n")]
    assert starts == ["reading: 0row", "counting: 0/3", "counting: 3/3", "reading: 0row", ""]
    assert "\r" not in printed.err
    assert "\x1b" not in printed.err
    assert printed.out == ""


def test_a_terminal_gets_a_bar_and_notes_on_lines_of_their_own(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with eagle.show_progress(), progress_bar("counting", 3, "number") as bar:
        logging.getLogger("eagle.anything").info("a note")
        bar.update(3)
    assert "\ra note\n" in sys.stderr.getvalue()
    assert "\rcounting: 100%|" in sys.stderr.getvalue()


def test_only_the_first_rank_shows_progress(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with eagle.show_progress():
        count_to_three()
    assert capsys.readouterr().err == ""


def test_a_quick_stage_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_CLOCK_TICKS", 600)
    with eagle.show_progress(), stage("loading"):
        pass
    assert capsys.readouterr().err == ""


def test_a_long_stage_shows_while_it_runs_and_ends_with_an_error(capsys, monkeypatch):
    shown = threading.Event()
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_CLOCK_TICKS", 0.001)
    monkeypatch.setattr(progress._log, "filters", [lambda record: shown.set() or True])

    def fail_once_shown():
        with eagle.show_progress(), stage("loading"):
            assert shown.wait(60)
            raise KeyError

    with pytest.raises(KeyError):
        fail_once_shown()
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(" [")[0] for line in lines] == ["loading", "loading"]

"""A container's quota, and cores that other processes use."""

import math

import pytest
import torch

from eagle.core import threads
from tests import support
from tests.support import TOY


@pytest.fixture(autouse=True)
def _machine(monkeypatch, tmp_path):
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(4)


@pytest.mark.parametrize(
    ("files", "cores", "count"),
    [
        ({}, math.inf, 4),
        (
            {"cpu.max": "max 100000\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"},
            math.inf,
            4,
        ),
        ({"cpu.max": "250000 100000\n"}, 2.5, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5, 1),
        ({"own": "0::/job/step\n", "job/cpu.max": "3 1", "job/step/cpu.max": "8 1"}, 3, 3),
    ],
)
def test_a_quota_bounds_the_threads(tmp_path, files, cores, count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    threads.Cores(None)
    assert (threads.quota(), torch.get_num_threads()) == (cores, count)


@pytest.mark.parametrize(("given", "wanted"), [(None, [4, 4, 3, 1, 4]), (2, [2] * 5)])
def test_a_step_leaves_busy_cores_to_others_unless_the_threads_are_given(
    monkeypatch, given, wanted
):
    cores, clock, used = threads.Cores(given), [0.0, 0.0], []
    monkeypatch.setattr(threads.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(threads, "_usable_cores_and_others_busy_seconds", lambda: (4, clock[1]))
    for load in (0, 0.2, 0.8, 4, 0.1):
        clock[:] = clock[0] + 1, clock[1] + load
        with cores.share():
            used.append(torch.get_num_threads())
    assert (used, torch.get_num_threads()) == (wanted, given or 4)


def test_the_threads_change_no_bit():
    answers = [
        support.run(
            support.replace(
                support.toy_engine(support.load_models(TOY / "target", threads=n), "dynamic"),
                scores=True,
            ),
            range(70),
            20,
        )
        for n in (1, 2)
    ]
    assert support.counts(answers[0]) == support.counts(answers[1])
    assert answers[0].log_probability == answers[1].log_probability

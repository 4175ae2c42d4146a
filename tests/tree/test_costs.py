import json
import random
from pathlib import Path

import pytest

from eagle.core.policy import Workload
from eagle.tree.auto.calibration import Calibration
from eagle.tree.auto.costs import CostCurve, Costs

pytestmark = pytest.mark.usefixtures("own_clock")
ONE_ROW = Workload(rows=1, context=100, sampled=False)


def measured(workload=ONE_ROW, step=1.0, setting="a", folder="costs"):
    """The curve of a new process, and the sizes that it had to time."""
    sizes = []
    costs = Costs(setting, Path(folder))

    def time_verifying(nodes):
        sizes.append(nodes)
        return step * (1 + nodes / 4)

    curve = costs.curve(workload._replace(time_verifying=time_verifying))
    assert costs.curve(workload) is curve
    return curve.steps(), set(sizes)


def test_costs_are_measured_until_trees_get_dear_and_then_cached():
    steps, sizes = measured()
    assert steps == pytest.approx([1 + nodes / 4 for nodes in range(10)])
    assert max(sizes) == 9
    assert measured(ONE_ROW._replace(context=500), step=1.2) == (steps, {0, 2})


def test_a_curve_that_was_measured_on_a_busy_machine_does_not_outlast_the_next_run():
    steps, _ = measured()
    (file,) = Path("costs").iterdir()
    file.write_text(json.dumps({"format_version": 1, "seconds": [1, 2.3, 2.6, 4.6]}))
    assert measured()[0] == steps


@pytest.mark.parametrize(
    "change",
    [
        {"workload": ONE_ROW._replace(rows=2)},
        {"workload": ONE_ROW._replace(context=4000)},
        {"workload": ONE_ROW._replace(sampled=True)},
        {"setting": "b"},
        {"step": 0.5},  # the machine was busy the first time
    ],
)
def test_another_workload_or_machine_is_measured_anew(change):
    measured()
    assert len(measured(**change)[1]) > 2


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"seconds": [1, 2]}',
        *(json.dumps({"format_version": 1, "seconds": s}) for s in ([1], [1, 0], [1, "x"], 3)),
    ],
)
def test_a_damaged_cache_is_measured_anew(text):
    expected = measured()
    (file,) = Path("costs").iterdir()
    file.write_text(text)
    assert measured() == expected


def test_a_cache_that_cannot_be_written_is_no_error(caplog):
    Path("file").touch()
    assert measured(folder="file/costs") == measured()
    assert "cannot keep the measured costs" in caplog.text


def test_a_slower_machine_changes_the_step_and_no_ratio():
    curve = CostCurve([0.01, 0.011, 0.012])
    for _ in range(100):
        curve.observe(2, 0.024)
    assert curve.step_seconds == pytest.approx(0.02, rel=0.01)
    assert curve.steps() == pytest.approx([1, 1.1, 1.2])


@pytest.mark.parametrize("steps_per_node", [0.0, 0.15], ids=["too steep", "too flat"])
def test_the_slope_follows_live_rounds_that_include_no_plain_step(steps_per_node):
    curve = CostCurve([0.01 * (1 + 0.05 * nodes) for nodes in range(6)])
    sizes = random.Random(0).choices([2, 3, 4, 5], k=2000)
    for nodes in sizes:
        curve.observe(nodes, 0.008 * (1 + steps_per_node * nodes))
    assert curve.step_seconds == pytest.approx(0.008, rel=0.02)
    expected = [1 + steps_per_node * nodes for nodes in range(6)]
    assert curve.steps() == pytest.approx(expected, rel=0.02)


def test_a_plain_step_that_reads_high_does_not_make_small_trees_look_free():
    assert CostCurve([2.2, 1.8, 1.98, 2.16]).steps() == pytest.approx([1, 1, 1.1, 1.2])


def test_each_source_is_calibrated_by_its_own_hits():
    calibration, bids = Calibration(), {1: {"boastful": 0.45}, 2: {"modest": 0.2}}
    for right in [1, 2, 2, 2, 2, 2, 2, 0, 0, 0] * 40:
        calibration.learn(bids, right)
    assert calibration.chances(bids) == pytest.approx({1: 0.1, 2: 0.6}, abs=0.02)

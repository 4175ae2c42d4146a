"""On simulated runs with known noise, the intervals over seeds and questions keep their promise."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eagle.evaluation.analysis import pooling
from eagle.evaluation.analysis.figures import PairedQuestion
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.analysis.run_log import QuestionLog
from eagle.evaluation.analysis.seed_noise import (
    estimate_difference,
    estimate_mean,
    significant_by_holm,
)
from eagle.evaluation.analysis.variants import SeedRun, Variant

TRUE_TAU = 3.0
# Each case has the standard deviations of a seed's effect, a question's effect and the residual.
NOISES = {
    "mostly questions": (0.005, 0.4, 0.1),
    "both": (0.08, 0.4, 0.1),
    "mostly seeds": (0.3, 0.1, 0.1),
    "mostly residuals": (0.0, 0.0, 0.2),
}


class World:
    """Draws questions and heads. Over all of them, tau is `TRUE_TAU`."""

    def __init__(self, noise, num_questions=30):
        self.seed_noise, self.question_noise, self.residual_noise = NOISES[noise]
        self.num_questions = num_questions
        self.random = np.random.default_rng(0)

    def draw_questions(self):
        self.rounds = self.random.integers(10, 100, self.num_questions)
        self.difficulty = self.random.normal(0, self.question_noise, self.num_questions)

    def taus(self, num_seeds, gain=0.0):
        of_seeds = self.random.normal(gain, self.seed_noise, (num_seeds, 1))
        residuals = self.random.normal(0, self.residual_noise, (num_seeds, self.num_questions))
        return TRUE_TAU + self.difficulty + of_seeds + residuals

    def variant(self, seeds, gain=0.0):
        """Simulate runs whose answers differ in length, so that tau is a true ratio of sums."""
        runs = []
        for seed, taus in zip(seeds, self.taus(len(seeds), gain), strict=True):
            options = {"head_fingerprint": "h", "head_training": {"seed": seed}}
            first_line = SimpleNamespace(options=options, run=None)
            log = SimpleNamespace(reader=SimpleNamespace(first=first_line))
            questions = {}
            for number, (rounds, tau) in enumerate(zip(self.rounds, taus, strict=True)):
                tokens = round(rounds * tau)
                totals = Totals(tokens, None, rounds=int(rounds), round_tokens=tokens)
                question = QuestionLog(
                    str(number), None, None, None, {(0, 0): totals}, None, None, []
                )
                questions[str(number), None] = PairedQuestion(question)
            runs.append(SeedRun(log, questions, []))
        return Variant(runs)


def covers(interval, value):
    low, high = interval
    return low <= value <= high


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("num_seeds", [2, 3, 5])
def test_an_interval_covers_the_truth_and_equal_variants_are_rarely_told_apart(noise, num_seeds):
    world, covered, paired, unpaired = World(noise), [], [], []
    for _ in range(1000):
        world.draw_questions()
        first, second = world.taus(num_seeds), world.taus(num_seeds)
        covered.append(covers(estimate_mean(first).interval, TRUE_TAU))
        paired.append(estimate_difference(first, second, same_seeds=True).p_value < 0.05)
        unpaired.append(estimate_difference(first, second, same_seeds=False).p_value < 0.05)
    print(noise, num_seeds, np.mean(covered), np.mean(paired), np.mean(unpaired))
    assert 0.92 <= np.mean(covered) <= 0.98
    assert max(np.mean(paired), np.mean(unpaired)) <= 0.07


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_the_same_holds_from_the_runs_counts_to_the_verdicts(noise):
    world, covered, has_a_false_finding = World(noise, num_questions=20), [], []
    for _ in range(600):
        world.draw_questions()
        reference, *others = [world.variant([0, 1, 2]) for _ in range(3)]
        turns = pooling._shared_turns(reference.runs)
        figures = pooling._figures(pooling._pseudo_values(reference, turns), turns)
        covered.append(covers(figures["intervals"]["tau"], TRUE_TAU))
        verdicts = {d["verdicts"]["tau_difference"] for d in pooling._compare(others, reference)}
        has_a_false_finding.append(bool(verdicts & {"higher", "lower"}))
    print(noise, np.mean(covered), np.mean(has_a_false_finding))
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(has_a_false_finding) <= 0.07


@pytest.mark.parametrize(
    ("noise", "seeds", "gain", "verdict"),
    [
        ("mostly questions", [0, 1, 2], 0.3, "higher"),
        ("mostly questions", [7, 8, 9, 10], -0.3, "lower"),
        ("mostly questions", [0, 1, 2], 0, "within noise"),
        ("mostly questions", [0], 0.3, "too few seeds to tell"),
        ("mostly seeds", [0, 1, 2], 0.3, "too few seeds to tell"),
    ],
)
def test_a_verdict_says_whether_more_seeds_are_needed(noise, seeds, gain, verdict):
    world = World(noise)
    world.draw_questions()
    (difference,) = pooling._compare([world.variant(seeds, gain)], world.variant([0, 1, 2]))
    assert difference["verdicts"] == {"tau_difference": verdict}
    assert difference["same_seeds"] == (seeds == [0, 1, 2])


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=9).filter(lambda v: np.std(v) > 0.01))
def test_with_one_source_of_noise_the_interval_is_students(values):
    expected = pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-6)
    assert tuple(estimate_mean(np.array([values])).interval) == expected
    assert tuple(estimate_mean(np.array([values] * 4).T).interval) == expected


def test_holms_method_stops_at_the_first_comparison_that_fails():
    assert significant_by_holm([0.04, 0.001, 0.02]) == [True, True, True]
    assert significant_by_holm([0.04, 0.001, 0.03]) == [False, True, False]
    assert significant_by_holm([]) == []

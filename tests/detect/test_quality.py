"""A short run of the benchmark, to catch a gross loss. The targets need the long one."""

import numpy as np
import pytest

from bench.shift_baselines import BASELINES
from bench.shift_cases import HEALTHY, INCIDENTS
from bench.shift_model import Model, Run
from bench.shift_trials import DETECTOR, detections, false_alarms


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_the_model_has_the_stated_share_and_correlation(random):
    model = Model(groups=50_000, prompt_bound=0.2, independent=0, drift=0, step_noise=(0, 0))
    (step,) = Run(model, random).steps(1)
    tally = step.of("stop_reason", "max_turns")
    assert tally.total / step.samples == pytest.approx(0.2, abs=0.005)
    assert tally.variance / (step.samples * 0.2 * 0.8) == pytest.approx(1 + 7 * 0.3, abs=0.1)


@pytest.mark.parametrize("case", ["8 groups, 5%", "32 groups, 15%", "128 groups, 30%"])
def test_healthy_runs_are_quiet_where_the_baselines_are_not(case, random):
    counts = false_alarms(HEALTHY[case], 1, random)
    assert counts["critical"] == counts["warning"] == 0
    assert all(counts[method] > 2 for method in BASELINES)


@pytest.mark.parametrize("case", INCIDENTS)
def test_incidents_are_found_in_time(case, random):
    assert detections(INCIDENTS[case], 40, random)[DETECTOR] >= 36

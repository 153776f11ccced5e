"""Known float64 answers, computed with NumPy and POT's exact solver."""

import json

import numpy as np
import pytest

import confbound as cb
from tests import ROOT

CASES = {case["name"]: case for case in json.loads((ROOT / "tests/golden.json").read_text())}
# Sinkhorn's loops are slow to compile and to run, and one case goes through all of them.
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in ("euclidean_rough", "euclidean_myopic")))
    for name in CASES
]


def metric(kind, points):
    return (
        cb.metrics.discrete(len(points))
        if kind == "discrete"
        else getattr(cb.metrics, kind)(points)
    )


def load(name):
    case = CASES[name]
    metrics = metric(**case["state_metric"]), metric(**case["action_metric"])
    mdp = cb.ConfMDP(case["reward"], case["discount"], case["initial"], *metrics)
    current = cb.evaluate(mdp, cb.Pair(case["policy"], case["config"]))
    expected = {key: np.array(value, float) for key, value in case["expected"].items()}
    return current, cb.Pair(case["new_policy"], case["new_config"]), expected


def is_exact(name):
    return not name.startswith("euclidean")


def assert_upper_bounds(name, found, expected):
    for key, value in found.items():
        assert value >= expected[key] - 1e-12, key
        assert value <= expected[key] * (1 if is_exact(name) else 1.05) + 1e-6, key


@pytest.mark.parametrize("name", NAMES)
def test_values_and_advantages(name):
    current, candidate, expected = load(name)
    gains = cb.advantages(current, candidate)
    states, actions = current.mdp.state_metric, current.mdp.action_metric
    found = {key: getattr(current, key) for key in ("v", "q", "occupancy", "expected_return")}
    found |= {f"advantage_{key}": getattr(gains, key) for key in ("policy", "config", "coupled")}
    found |= {
        "improvement": cb.evaluate(current.mdp, candidate).expected_return
        - current.expected_return,
        "L_r": cb.lipschitz.reward(current.mdp, current.pair),
        "L_v": cb.lipschitz.seminorm(current.v, states),
        "L_q": cb.lipschitz.seminorm(current.q, (states, actions)),
        "L_u": cb.lipschitz.seminorm(current.u, (states, actions, states)),
    }
    for key, value in found.items():
        np.testing.assert_allclose(value, expected[key], rtol=0, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", NAMES)
def test_constants_and_occupancy_shifts(name):
    current, candidate, expected = load(name)
    mdp = current.mdp
    reached = cb.evaluate(mdp, candidate).occupancy
    distance = cb.wasserstein(reached, current.occupancy, mdp.state_metric)
    found = {
        "L_pi": cb.lipschitz.policy(mdp, current.pair),
        "L_p": cb.lipschitz.config(mdp, current.pair),
        "L_pi_new": cb.lipschitz.policy(mdp, candidate),
        "L_p_new": cb.lipschitz.config(mdp, candidate),
        "L_kernel_new": cb.lipschitz.kernel(mdp, candidate),
        "occupancy_distance": distance.upper,
        "occupancy_coupled": cb.occupancy_shift.coupled(current, candidate),
        "occupancy_decoupled": cb.occupancy_shift.decoupled(current, candidate),
    }
    assert_upper_bounds(name, found, expected)
    assert distance.lower <= expected["occupancy_distance"] + 1e-12


@pytest.mark.parametrize("bound", cb.bounds.__all__)
@pytest.mark.parametrize("name", NAMES)
def test_paper_bounds(name, bound):
    current, candidate, expected = load(name)
    certificate = getattr(cb.bounds, bound)(current, candidate)
    assert certificate.basis == ("as printed" if bound == "decoupled_as_printed" else "proved")
    assert certificate.applies == np.isfinite(expected[bound])
    assert certificate.lower <= expected[bound] + 1e-12
    if certificate.applies:
        slack = 1e-6 if is_exact(name) else 0.05 * certificate.penalty
        assert certificate.lower >= expected[bound] - slack
    else:
        assert certificate.upper == np.inf and certificate.details["sigma"] <= 0
    keys = certificate.details.keys() & expected.keys()
    assert_upper_bounds(name, {key: certificate.details[key] for key in keys}, expected)


@pytest.mark.parametrize("lookahead", [0, 4])
@pytest.mark.parametrize("name", NAMES)
def test_certify_is_sound_and_as_tight_as_both_of_its_parts(name, lookahead):
    current, candidate, expected = load(name)
    for option, key in (("compute", "residual"), (None, "residual_tv")):
        certificate = cb.certify(current, candidate, lookahead=lookahead, kernel_lipschitz=option)
        best = max(expected[f"{part}_lookahead_{lookahead}"] for part in (key, "range"))
        slack = 1e-9 if is_exact(name) else 1e-9 + 0.05 * certificate.penalty
        assert best - slack <= certificate.lower <= best + 1e-12
        assert certificate.lower <= expected["improvement"] <= certificate.upper


def test_printed_lemma_3_1_is_too_small_and_the_correction_is_attained():
    current, _, expected = load("lemma_3_1_counterexample")
    reward, policy, config = (expected[key] for key in ("L_r", "L_pi", "L_p"))
    margin = 1 - 0.9 * config * (1 + policy)
    assert reward / margin < expected["L_q"]
    assert reward * (1 + policy + margin) / margin < expected["L_u"]
    corrected = cb.lipschitz.value_bounds(current.mdp.discount, reward, policy, config)
    np.testing.assert_allclose([corrected.v, corrected.q, corrected.u], [20, 20, 19])


def test_printed_theorem_6_3_promises_a_gain_that_is_not_there():
    current, candidate, expected = load("theorem_6_3_counterexample")
    assert expected["improvement"] == pytest.approx(0, abs=1e-12)
    assert cb.bounds.decoupled_as_printed(current, candidate).lower == pytest.approx(1 / 6)
    assert cb.bounds.decoupled(current, candidate).lower <= 0

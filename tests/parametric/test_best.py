"""`parametric.best`, against closed forms. The quick tests share one program."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import confbound as cb
from confbound.parametric._cover import parts_per_round
from tests import ROOT
from tests.parametric.support import (
    LINEAR,
    REPAIR,
    WAIT,
    breaking,
    config,
    corridor,
    exact,
    machine,
    mixed,
)

best = cb.parametric.best


def upkeep(price=0.1, low=0.01, high=0.5, coefficients=LINEAR, mdp=None, **options):
    """A machine that breaks down less often costs more."""
    prices = np.array([price])
    cost = lambda rate: (prices / rate).sum()  # noqa: E731
    return best(mdp or machine(), config(coefficients), low, high, cost=cost, **options)


def optimum(repairing=lambda _: 1, price=0.1):
    def loss(rate):
        return price / rate - exact(rate, repairing(rate))

    found = minimize_scalar(loss, bounds=(0.01, 0.5), options={"xatol": 1e-12})
    return found.x, -found.fun


def assert_holds(found, value, width):
    lower, upper = found.best_return
    assert lower <= value <= upper <= lower + width


@pytest.mark.parametrize("precision", [None, 1e-2, 1e-9])
def test_the_best_rate_and_policy_net_of_a_cost(precision, capsys):
    found, (rate, value) = upkeep(precision=precision), optimum()
    assert found.reason == "converged" and found.params == pytest.approx(rate, abs=0.02)
    assert_holds(found, value, precision or 0.01)
    assert found.pair.policy[1].tolist() == [0, 1]
    assert exact(found.params, 1) - 0.1 / found.params >= found.best_return.lower
    np.testing.assert_allclose(found.pair.config, breaking(found.params))
    assert capsys.readouterr() == ("", "")
    assert str(found.best_return).startswith("Interval(lower=7.")


def test_an_optimum_on_a_face_and_a_box_that_is_a_point():
    for low, high in (0.1, 0.5), (0.1, 0.1):
        found = upkeep(0.0, low, high, precision=1e-9)
        assert found.params == 0.1
        assert_holds(found, exact(0.1, 1), 1e-9)


def test_the_higher_of_two_tops_is_found():
    found = upkeep(0.0, 0.1, 0.95, np.array([0.0, 1, -1]), precision=1e-6)
    assert_holds(found, exact(0.95 * 0.05, 1), 1e-6)


def test_a_precision_that_rounding_rules_out():
    found = upkeep(precision=0)
    assert found.reason == "limited by rounding"
    assert_holds(found, optimum()[1], 1e-11)


def test_every_interval_on_the_way_is_true_and_ctrl_c_returns_the_last():
    seen = []

    def watch(so_far):
        seen.append(so_far)
        if len(seen) == 3:
            raise KeyboardInterrupt

    found = upkeep(precision=0, callback=watch)
    assert [x.reason for x in (*seen, found)] == ["in progress"] * 3 + ["interrupted"]
    assert found.best_return == seen[-1].best_return and found.parts == seen[-1].parts
    assert found.parts == (48 if jax.default_backend() == "cpu" else 384)
    for so_far in seen:
        assert_holds(so_far, optimum()[1], 5)


def test_a_search_with_no_time_is_still_true():
    found = upkeep(precision=0, max_seconds=0)
    assert found.reason == "reached max_seconds"
    assert_holds(found, optimum()[1], 15)


@pytest.mark.cpu_only
def test_the_rounds_of_a_large_model_are_short():
    """`max_seconds` is looked at only between rounds."""
    assert [parts_per_round(512, slots) for slots in (10, 10**5, 10**7)] == [16, 4, 2]


@pytest.mark.parametrize("coefficients", [[-0.02, 1, 0], [0.37**2 - 1e-4, -0.74, 1]])
def test_a_negative_probability_is_an_error_even_far_from_the_optimum(coefficients):
    with pytest.raises(ValueError, match=r"At θ = .*config is -.* state 0"):
        upkeep(0.0, coefficients=np.array(coefficients), mdp=machine(-1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mdp": None}, "mdp must be a ConfMDP"),
        ({"config": np.ones((2, 2, 2)) / 2}, "config must be a function of θ"),
        ({"config": lambda x: cb.Pair(WAIT, breaking(x))}, "Give its policy as `policy`"),
        ({"cost": 1.0}, "cost must be a function of θ"),
        ({"cost": lambda x: jnp.stack([x, x])}, "cost must return one number"),
        ({"policy": np.ones((3, 2))}, "policy must have shape"),
        ({"max_seconds": -1}, "max_seconds must be"),
        ({"parts": 1.5}, "parts must be"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        best(**{"mdp": machine(), "config": breaking, "low": 0.1, "high": 0.2} | change)


def test_it_cannot_be_traced():
    with pytest.raises(ValueError, match="loop in Python"):
        jax.jit(lambda low: best(machine(), breaking, low, 0.5))(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 25])
def test_few_parts_leave_the_interval_true(parts):
    found = upkeep(precision=0, parts=parts)
    assert found.reason == "reached parts" and found.parts <= parts
    assert_holds(found, optimum()[1], 1e4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "repairing"), [([0, 0], lambda _: 0), (lambda x: mixed(2 * x), lambda x: 2 * x)]
)
def test_a_given_policy(policy, repairing):
    found = upkeep(policy=policy, precision=1e-6)
    assert_holds(found, optimum(repairing)[1], 1e-6)
    assert found.pair.policy[1, 1] == pytest.approx(repairing(found.params))


@pytest.mark.slow
def test_an_action_that_is_not_available():
    found = upkeep(mdp=machine(available=WAIT), precision=1e-6)
    assert_holds(found, optimum(lambda _: 0)[1], 1e-6)
    with pytest.raises(ValueError, match="not available"):
        upkeep(mdp=machine(available=WAIT), policy=REPAIR)


@pytest.mark.slow
def test_a_parameter_that_only_matters_to_a_poor_action_is_split_too():
    def table(theta):
        repaired = 0.4 * jnp.sin(theta["idle"]) ** 2
        return breaking(theta["rate"]).at[1, 0].set(jnp.stack([repaired, 1 - repaired]))

    box = {"rate": 0.1, "idle": 0.0}, {"rate": 0.5, "idle": 30.0}
    found = best(machine(), table, *box, precision=1e-6, parts=2048)
    assert found.reason == "converged" and found.params["rate"] == 0.1
    assert_holds(found, exact(0.1, 1), 1e-6)


@pytest.mark.slow
def test_episodes_in_which_some_policies_never_end():
    """The best net return of -3/θ - 12θ is at θ = 1/2. A wait that pays leaves no bound."""
    found = best(*corridor(0.01), 0.1, 1.0, cost=lambda theta: 12 * theta, precision=1e-6)
    assert_holds(found, -12, 1e-6)
    assert found.pair.policy[:3, 0].tolist() == [1, 1, 1]
    found = best(*corridor(-0.01), 0.1, 1.0, cost=lambda theta: 12 * theta)
    assert found.reason == "episodes may never end" and found.best_return.upper == np.inf
    assert cb.evaluate(corridor(-0.01)[0], found.pair).expected_return >= found.best_return.lower


@pytest.mark.slow
def test_a_cost_that_jumps_is_an_error():
    with pytest.raises(ValueError, match=r"near θ = 0\.(3|2999).*gt may jump"):
        best(machine(), breaking, 0.1, 0.5, cost=lambda rate: 1.0 * (rate > 0.3))


@pytest.mark.slow
def test_two_devices():
    script = """
import json, jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
from tests.parametric.test_best import upkeep
from tests.parametric.test_certify import repairing
found = upkeep(precision=1e-6)
with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))):
    lower = repairing(0.05, 0.1).lower
print(json.dumps([*map(float, found.best_return), found.parts, float(lower)]))
"""
    options = {"cwd": ROOT, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "timeout": 900}
    lower, upper, parts, gain = json.loads(
        subprocess.check_output([sys.executable, "-c", script], **options)
    )
    assert lower <= optimum()[1] <= upper <= lower + 1e-6 and parts % 16 == 0
    assert 0 <= exact(0.05, 1) - exact(0.05, 0) - gain < 0.01

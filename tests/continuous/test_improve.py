"""`continuous.improve` against independent simulations and closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special

import confbound as cb
from benchmarks.continuous import Run
from confbound.continuous import Constants, System, improve
from confbound.continuous._episodes import _judge
from confbound.continuous._episodes._comparison import certify_posed

KEY = jax.random.key(0)


def thermostat_return(offset, gain, config, rooms=20_000):
    random = np.random.default_rng(0)
    temperature, total = np.clip(random.normal(0.2, 0.05, rooms), 0, 1), 0.0
    for time in range(100):
        heating = np.clip(offset + gain * (temperature - 0.5), 0, 1)
        total -= 0.9**time * np.mean(np.abs(temperature - 0.7) + 0.1 * heating)
        kept = (0.4 + 0.3 * scipy.special.expit(config)) * temperature
        temperature = np.clip(kept + 0.25 * heating + random.normal(0.03, 0.02, rooms), 0, 1)
    return total


@pytest.mark.optimised
@pytest.mark.slow
def test_the_thermostat_gets_most_of_the_gain_and_never_loses():
    problem = cb.problems.continuous_thermostat()
    seen = []
    result = improve(problem.system, problem.params, KEY, max_updates=6, callback=seen.append)
    path, certified = [so_far.params for so_far in seen], result.certified
    returns = np.array([thermostat_return(*x["policy"].tolist(), float(x["config"])) for x in path])
    best = scipy.optimize.minimize(lambda x: -thermostat_return(*x, rooms=200), [0.8, -1.0, 1.0])
    assert (np.diff(returns) >= certified).all()
    assert returns[-1] - returns[0] >= 0.9 * (thermostat_return(*best.x) - returns[0])


@pytest.mark.optimised
@pytest.mark.slow
def test_the_mlp_problem_improves_in_float32():
    with jax.enable_x64(False):
        problem = cb.problems.mass_spring()
        result = improve(problem.system, problem.params, KEY, max_updates=1)
        run = Run.measure(problem.system, [problem.params, result.params], 4096)
    assert (result.basis, result.reason) == ("statistical", "reached max_updates")
    assert result.params["config"].dtype == jnp.float32
    assert run.gains[0] >= result.certified[0] > 1
    np.testing.assert_allclose(result.returns, run.returns, atol=0.1)


def bowl(params, state, key):
    return jnp.stack([params["x"], params["y"]])


def cap_x(params):
    return params | {"x": jnp.minimum(params["x"], 0.5)}


# J = 2 exp(-(x - 1)² - (y - 1)²), whatever the state.
BOWL = System(
    lambda key: jnp.zeros(1),
    bowl,
    lambda params, state, action, key: state,
    lambda state, action, following: jnp.exp(-jnp.sum((action - 1) ** 2)),
    0.5,
    constants=Constants(reward_span=jnp.array(1.0)),
)
START = {"x": jnp.array(0.0), "y": jnp.array(0.5), "name": "bowl"}
OPTIONS = {
    "optimizer": optax.sgd(1.0),
    "trainable": {"x": True, "y": False, "name": False},
    "project": cap_x,
    "samples": 512,
    "steps": 4,
}


def test_options_and_callback():
    seen = []
    result = improve(BOWL, START, KEY, callback=seen.append, **OPTIONS)
    assert result.params == {"x": 0.5, "y": 0.5, "name": "bowl"}
    assert (result.reason, result.pair, result.policy_gap) == ("converged", None, None)
    np.testing.assert_allclose(result.returns[[0, -1]], 2 * np.exp([-1.25, -0.5]), rtol=1e-3)
    exact = [2 * np.exp(-((float(x.params["x"]) - 1) ** 2) - 0.25) for x in seen]
    assert (np.diff(exact) >= result.certified).all()
    assert [len(x.certified) for x in seen] == list(range(len(result.returns)))
    assert {x.reason for x in seen} == {"in progress"}


def test_attempts_share_the_failure_probability_and_no_key(monkeypatch):
    keys, failures = [], []

    def propose(params, key):
        keys.append(key)
        return params | {"x": params["x"] + 0.5, "y": params["y"] + 9}

    def recording(question, key, failure):
        keys.append(key)
        failures.append(float(failure))
        return certify_posed(question, key, failure)

    monkeypatch.setattr(_judge, "certify_posed", recording)
    result = improve(BOWL, START, KEY, confidence=0.9, propose=propose, **OPTIONS)
    assert result.params == {"x": 0.5, "y": 0.5, "name": "bowl"}
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == len(keys) == 8
    np.testing.assert_allclose(failures, [0.1 / 2, 0.1 / 6, 0.1 / 12, 0.1 / 20])


def test_it_tells_a_gain_too_small_to_certify_from_none_and_says_what_it_would_take():
    def run(shift, samples=512):
        def propose(params, key):
            return params | {"x": params["x"] + shift}

        return improve(BOWL, START, KEY, propose=propose, samples=samples, max_updates=1)

    worse, small = run(-0.1), run(0.01)
    assert (worse.reason, worse.samples_needed) == ("converged", None) and worse.refused.upper < 0
    assert small.reason == "could not certify" and small.refused.lower < 0 < small.refused.upper
    assert small.params == START and "samples_needed=" in repr(small)
    assert len(run(0.01, small.samples_needed).certified) == 1
    assert run(np.nan).reason == "the bound does not apply"
    with pytest.raises(ValueError, match="result of propose must have the structure"):
        improve(BOWL, START, KEY, propose=lambda params, key: params["x"], **OPTIONS)


def test_a_limit_that_project_closes_over_is_read_afresh():
    caps = [0.25]
    options = OPTIONS | {"project": lambda x: x | {"x": jnp.minimum(x["x"], caps[-1])}}
    assert improve(BOWL, START, KEY, max_updates=3, **options).params["x"] == 0.25
    caps.append(0.125)
    assert improve(BOWL, START, KEY, max_updates=3, **options).params["x"] == 0.125


def staircase(params, state, key):
    """It is flat over distances of 5, and cannot be differentiated backwards."""
    return jax.lax.while_loop(lambda x: x[0] < -1e9, jnp.abs, jnp.floor(params / 5 + 0.5))


def test_it_finds_the_scale_of_a_policy_without_a_gradient():
    system = dataclasses.replace(BOWL, policy=staircase)
    result = improve(system, jnp.zeros(2), KEY, samples=512)
    assert result.returns[[0, -1]] == pytest.approx([2 * np.exp(-2), 2], rel=1e-3)


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.sliced
def test_a_large_number_is_found_whether_it_is_far_from_its_best_or_near(differentiable):
    def policy(params, state, key):
        return jnp.stack([1 + (params["x"] - params["best"]) / params["width"], params["y"]])

    system = dataclasses.replace(BOWL, policy=policy, differentiable=differentiable)
    for start, best, width in (100.0, 50, 50), (293.0, 294, 1):
        params = jax.tree.map(jnp.array, {"x": start, "y": 0.5, "best": best, "width": width})
        result = improve(system, params, KEY, max_updates=4)
        assert abs(result.params["x"] - best) < 0.05 * width and result.returns[-1] > 1.99


def test_it_tells_when_the_bound_does_not_apply():
    system = dataclasses.replace(BOWL, constants=Constants(reward_span=jnp.array(np.inf)))
    result = improve(system, START, KEY, **OPTIONS)
    assert (result.reason, len(result.certified)) == ("the bound does not apply", 0)
    assert result.params == START


def test_no_updates():
    result = improve(BOWL, START, KEY, max_updates=0, **OPTIONS)
    assert (result.reason, len(result.returns)) == ("reached max_updates", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_updates": -1}, "max_updates"),
        ({"tolerance": 1.0}, "tolerance"),
        ({"steps": 0}, "steps"),
        ({"confidence": 1.0}, "confidence"),
        ({"params": {"x": 0.0, "y": 0.0}}, "nothing to train"),
        ({"params": START | {"y": 0.0}}, r"params\['y'\] is a Python float.*jnp.array\(0.0\)"),
        ({"params": START | {"x": jnp.array(np.inf)}}, r"params\['x'\] must be finite"),
        ({"params": START | {"x": jnp.array(np.nan)}}, r"params\['x'\] must be finite"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        improve(**{"system": BOWL, "params": START, "key": KEY} | options)

"""`continuous.certify` against closed forms."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import confbound as cb
from benchmarks.continuous import linear_return, linear_trial
from confbound.continuous import Constants, System, certify

KEY = jax.random.key(0)


def start_at_zero(key):
    return jnp.zeros(1)


def push(params, state, key):
    return params[None]


def capped(rate, ceiling, params, state, action, key):
    return jnp.minimum(rate * state + action, ceiling)


def level(sign, state, action, following):
    return sign * state[0]


def line(rate, ceiling=np.inf, sign=1, **declared):
    """s' = min(rate s + θ, ceiling) and r = sign s, from s = 0. All such share a compilation."""
    rate, ceiling, sign = (np.array(x, np.float64) for x in (rate, ceiling, sign))
    names = [field.name for field in dataclasses.fields(Constants)]
    constants = Constants(**{name: np.array(declared.get(name, np.inf), float) for name in names})
    step, reward = Partial(capped, rate, ceiling), Partial(level, sign)
    return System(start_at_zero, push, step, reward, 0.9, constants=constants if declared else None)


def leak_constants(params, new_params):
    shift = jnp.linalg.norm(new_params - params)
    return Constants(stretch=0.8, reward_slope=1.0, state_shift=shift, reward_shift=0.0)


TRUE_CONSTANTS = {"stretch": 0.8, "reward_slope": 1, "state_shift": 0.01, "reward_shift": 0}
LEAK = line(0.8, **TRUE_CONSTANTS)
LEAK_SLOPE = 0.9 / (0.1 * 0.28)
OLD, NEW = np.array(0.1), np.array(0.11)


def covers(certificate, truth):
    return bool(certificate.applies and certificate.lower <= truth <= certificate.upper)


def claims_nothing(certificate):
    return not certificate.applies and (certificate.lower, certificate.upper) == (-np.inf, np.inf)


@pytest.mark.optimised
@pytest.mark.parametrize("basis", ["statistical", "estimated"])
@pytest.mark.sliced
def test_coverage_on_the_linear_system(basis):
    system = cb.problems.linear_system().system
    trials = [linear_trial(seed) for seed in range(200)]
    truth = np.array([linear_return(new) - linear_return(old) for old, new in trials])
    olds, news = jax.tree.map(lambda *leaves: np.stack(leaves), *trials)
    keys = jax.vmap(jax.random.key)(np.arange(200))
    # Fewer samples than the default make both claims harder to meet.
    judge = functools.partial(certify, system, samples=600, estimate=basis == "estimated")
    found = jax.lax.map(lambda trial: judge(*trial), (olds, news, keys))
    lower, upper = np.asarray(found.lower), np.asarray(found.upper)
    assert (found.basis, found.about) == (basis, "simulator")
    assert np.mean((lower > truth) | (upper < truth)) <= 0.05
    assert np.mean(lower[truth > 0] > 0) >= 0.5


def test_a_deterministic_policy_is_certified():
    certificate = certify(LEAK, OLD, NEW, KEY)
    assert covers(certificate, 0.01 * LEAK_SLOPE)
    assert certificate.lower > 0.9 * 0.01 * LEAK_SLOPE


def test_both_kinds_of_key_agree():
    legacy = certify(LEAK, OLD, NEW, jax.random.PRNGKey(0))
    assert legacy.lower == certify(LEAK, OLD, NEW, KEY).lower


@pytest.mark.parametrize("basis", ["statistical", "estimated"])
def test_a_short_horizon_is_paid_for(basis):
    certificate = certify(
        LEAK, OLD, NEW, KEY, horizon=2, samples=512, estimate=basis == "estimated"
    )
    assert certificate.estimate < 0.2 * 0.01 * LEAK_SLOPE
    assert covers(certificate, 0.01 * LEAK_SLOPE)


def test_time_starts_at_zero():
    """The pairs differ only in the first step."""
    system = line(1, 1, stretch=1, reward_slope=1, reward_span=1, state_shift=0.5, reward_shift=0)
    certificate = certify(system, np.array(1.0), np.array(0.5), KEY)
    assert covers(certificate, -0.9 * 0.5) and certificate.upper < 0


ZERO, SMALL = np.array(0.0), np.array(0.001)
TRIPLING_LOSS = -sum(0.9**t * min(0.001 * (3**t - 1) / 2, 1) for t in range(400))


def test_expanding_dynamics_need_only_the_span():
    certificate = certify(line(3, 1, -1, reward_span=1), ZERO, SMALL, KEY)
    assert certificate.basis == "statistical"
    assert covers(certificate, TRIPLING_LOSS) and certificate.penalty < 0.5


@pytest.mark.parametrize("rate", [1.12, 3])
def test_an_infinite_loss_gets_no_certificate(rate):
    system = line(rate, sign=-1)
    assert claims_nothing(certify(system, ZERO, SMALL, KEY, horizon=2, samples=512, estimate=True))


def test_the_constants_set_the_limit_and_more_samples_lower_the_width_without_a_floor():
    few, many = (certify(LEAK, OLD, NEW, KEY, samples=x) for x in (4096, 16 * 4096))
    assert 0.01 * LEAK_SLOPE <= few.details["limit"] == pytest.approx(0.01 * LEAK_SLOPE)
    assert covers(many, 0.01 * LEAK_SLOPE) and many.penalty < few.penalty / 12


def test_the_gradient_of_an_estimate():
    system = dataclasses.replace(LEAK, constants=None)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def lower(new):
        certificate = certify(system, OLD, new, KEY, samples=64, estimate=True)
        return certificate.lower, certificate.details

    assert lower(OLD)[1] == pytest.approx(LEAK_SLOPE, rel=1e-3)
    assert lower(NEW)[1] == pytest.approx(
        (lower(NEW + 1e-4)[0][0] - lower(NEW - 1e-4)[0][0]) / 2e-4
    )


def test_bad_traced_input_leaves_the_rest_of_its_batch_alone():
    def lower(new, discount, confidence, span):
        def constants(params, new_params):
            return dataclasses.replace(leak_constants(params, new_params), reward_span=span)

        system = dataclasses.replace(LEAK, discount=discount, constants=constants)
        options = {"confidence": confidence, "horizon": 110, "samples": 64}
        certificate = certify(system, OLD, new, KEY, **options)
        return certificate.lower, certificate

    good = [0.11, 0.9, 0.95, np.inf]
    changes = [
        (0, 0.1),
        (1, 0.0),
        (0, np.nan),
        (0, np.inf),
        (1, 1.0),
        (1, -0.1),
        (1, np.nan),
        (2, 1.5),
    ]
    changes += [(2, np.nan), (3, -1.0), (3, np.nan)]
    rows = [good] + [good[:i] + [value] + good[i + 1 :] for i, value in changes]
    slopes, batch = jax.jit(jax.vmap(jax.grad(lower, has_aux=True)))(*np.array(rows).T)
    assert 0 < batch.lower[0] <= 0.01 * LEAK_SLOPE <= batch.upper[0]
    assert slopes[1] == pytest.approx(LEAK_SLOPE, rel=1e-3)
    assert -1e-9 < batch.lower[2] <= 0 <= batch.upper[2] < 1e-9
    assert not batch.applies[3:].any() and (batch.lower[3:] == -np.inf).all()
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    "wrong", [{"reward_span": 0.1}, {"state_shift": 0.009}, {"stretch": 0.5}, {"reward_slope": 0.5}]
)
def test_constants_that_the_samples_contradict_are_named(wrong):
    certificate = certify(line(0.8, **TRUE_CONSTANTS | wrong), OLD, NEW, KEY)
    assert claims_nothing(certificate) and f"violated={list(wrong)}" in repr(certificate)


def test_a_distance_of_the_users_is_the_one_that_is_declared_in():
    system = dataclasses.replace(LEAK, distance=lambda x, y: 5 * jnp.abs(x - y).sum())
    assert "violated=['state_shift']" in repr(certify(system, OLD, NEW, KEY, samples=64))


def test_a_simulator_that_returns_nan_gets_no_certificate():
    assert claims_nothing(certify(line(0.8, sign=np.nan, **TRUE_CONSTANTS), OLD, NEW, KEY))


@pytest.mark.optimised
def test_float32_stays_float32_and_covers_a_step_near_rounding():
    system = System(
        lambda key: jnp.zeros(1, jnp.float32),
        push,
        Partial(capped, 0.8, np.inf),
        Partial(level, 1),
        0.9,
        constants=leak_constants,
    )
    old = jnp.float32(0.1)
    for step in (1e-2, 1e-5, 1e-7, 1e-8):
        new = old + jnp.float32(step)
        certificate = certify(system, old, new, KEY, samples=64)
        assert certificate.lower.dtype == jnp.float32
        assert covers(certificate, (float(new) - float(old)) * LEAK_SLOPE)


def changed(**fields):
    return lambda: certify(dataclasses.replace(LEAK, **fields), OLD, NEW, KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (changed(discount=1.0), r"discount must be in \[0, 1\)"),
        (changed(discount=np.nan), r"discount must be in \[0, 1\)"),
        (changed(discount=[0.9, 0.9]), "discount must be one number"),
        (changed(step=None), "step must be a function"),
        (changed(reset=lambda key: {"x": "far"}), "state from reset must be an array"),
        (changed(reset=lambda key: jnp.zeros(0)), "at least one number"),
        (changed(step=lambda *_: jnp.zeros(2)), r"step must return a state of shape \(1,\)"),
        (changed(reward=lambda *_: jnp.zeros(2)), "reward must return one number"),
        (changed(distance=lambda *_: jnp.zeros(2)), "distance must return one number"),
        (changed(constants={"stretch": 1}), "constants must be a Constants"),
        (changed(constants=lambda *_: 1.0), "constants must return a Constants"),
        (lambda: Constants(stretch=-1), "stretch must be at least 0"),
        (lambda: Constants(reward_span=np.nan), "reward_span must be at least 0"),
        (lambda: Constants(reward_span=(0, 1)), "reward_span must be one number"),
        (lambda: certify(None, OLD, NEW, KEY), "system must be"),
        (lambda: certify(LEAK, OLD, jnp.array(np.nan), KEY), "new_params must be finite"),
        (lambda: certify(LEAK, {"k": np.nan}, {"k": 0.0}, KEY), r"^params\['k'\] must be finite"),
        (lambda: certify(LEAK, {"k": 0.0}, {"k": np.inf}, KEY), r"params\['k'\] must be finite"),
        (lambda: certify(LEAK, OLD, [NEW], KEY), "structure of params"),
        (lambda: certify(LEAK, OLD, jnp.ones(3), KEY), r"must have shape \(\)"),
        (lambda: certify(LEAK, OLD, NEW, 0), "key must be one random key"),
        (lambda: certify(LEAK, OLD, NEW, jax.random.split(KEY)), "key must be one random key"),
        (lambda: certify(LEAK, OLD, NEW, KEY, samples=0), "samples must be a positive"),
        (lambda: certify(LEAK, OLD, NEW, KEY, horizon=2.5), "horizon must be a positive"),
        (lambda: certify(LEAK, OLD, NEW, KEY, confidence=95), "confidence must be strictly"),
        (
            lambda: cb.continuous.coupled(LEAK, OLD, NEW, KEY, critic=0.0),
            "critic must be a function",
        ),
        (lambda: jax.jit(lambda x: changed(discount=x)())(0.9), "horizon must be given"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""The rounding margins of statistical certificates, in float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import confbound as cb
from confbound.continuous import Constants, System, certify
from confbound.continuous._episodes._experiment import Experiment
from confbound.continuous._episodes._limits import NAMES, declared_limits
from confbound.continuous._system._simulator import Simulator
from confbound.numerics import between_floats
from confbound.statistics._betting import _log_wealth, _raised, _settled
from confbound.statistics._two_lists import _interpolated
from tests.single import batched, uniform, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]

KEY = jax.random.key(0)


def paying(reward, discount, **options):
    """Nothing moves, and the action is the params."""
    return System(
        lambda key: jnp.zeros(1),
        lambda params, state, key: params,
        lambda params, state, action, key: state,
        lambda state, action, following: reward(action),
        discount,
        **options,
    )


def test_the_wealth_of_a_grid_of_bets(grid_weights):
    ratios = uniform(300, low=0, high=2.2)
    shares = wide(np.float32(0.95) / 2.0 ** np.arange(15))[:, None, None]
    gains = np.log1p(shares * (wide(ratios) - 1)).sum(-1)
    exact = scipy.special.logsumexp(gains, 0, b=grid_weights[:, None])
    for counts in (None, jnp.ones((1, 300))):
        assert (batched(lambda x, y=counts: _log_wealth(x, y)[0], ratios) <= exact).all()


def test_the_wealth_of_two_lists_between_nodes():
    won, nodes = uniform(2, 1, low=15, high=30), jnp.array([1.0, 4.0])
    found = batched(lambda x: _interpolated(jnp.array([2.0]), nodes, x), won)
    chord = (2 * wide(won[:, 0]) + wide(won[:, 1])) / 3
    assert (found <= np.log(0.2 + 0.8 * np.exp(chord))).all()


@pytest.mark.parametrize("add", [_settled, _raised])
def test_sums_that_are_rounded_down(add):
    first, second = uniform(2).T
    assert (batched(add, first, second) <= wide(first) + wide(second)).all()


def test_returns_that_float32_cannot_tell_apart():
    old, new = np.full(10_000, 1e6), np.full(10_000, 1e6 + 0.03)
    assert cb.certify_returns(old, new, return_range=(1e6, 1e6 + 1), paired=True).upper >= 0.03


@pytest.mark.parametrize("paired", [False, True])
def test_returns_that_are_flushed_to_zero(paired):
    old, new = np.zeros(500), np.full(500, 1e-39)
    certificate = cb.certify_returns(old, new, return_range=(0, 2e-39), paired=paired)
    assert wide(certificate.lower) <= 1e-39 <= wide(certificate.upper) < 1e-20


def limit(discount, *constants, steps):
    simulator = Simulator(paying(lambda action: action, discount), jnp.zeros(()))
    return declared_limits(simulator, dict(zip(NAMES, constants, strict=True)), steps).whole


def test_the_limit_of_a_long_sum():
    discount, span = uniform(2, low=0.9, high=0.99).T
    found = batched(lambda x, y: limit(x, y, *jnp.full(4, np.inf), steps=100), discount, span)
    assert (found >= wide(span) / (1 - wide(discount))).all()


def test_the_limit_where_the_paths_barely_stay_together():
    discount = uniform(low=0.5, high=0.9)
    stretch = np.float32((1 - 1e-5) / discount)
    unknown, one, zero = jnp.array([np.inf, 1, 0])
    # Compiled, 1 - γℓ may be one fused operation, which does not round the product.
    found = jax.vmap(lambda x, y: limit(x, unknown, y, one, one, zero, steps=1))(discount, stretch)
    horizon = wide(discount) / (1 - wide(discount))
    assert (wide(found) >= horizon / (1 - wide(discount) * stretch)).all()


def test_a_simulated_gain_that_is_lost_in_large_rewards():
    system = paying(lambda action: 1e4 + action, 0.0, constants=Constants(None, 0, 0, 0, 1e-4))
    certificate = certify(system, jnp.zeros(()), jnp.array(1e-4), KEY)
    assert certificate.details["mean"] == 0 and certificate.upper >= 1e-4


def test_a_simulated_gain_that_is_flushed_to_zero():
    system = paying(lambda action: action, 0.0, constants=Constants(None, 0, 0, 0, 1e-39))
    assert wide(certify(system, jnp.array(2e-38), jnp.array(2.1e-38), KEY).upper) >= 1e-39


def test_a_simulated_gain_that_drifts_over_a_long_episode(monkeypatch):
    """The bets are left out, since their own margin would hide the drift."""
    monkeypatch.setattr(Experiment, "interval", lambda _, draws: [x[:, 0] for x in draws.ends])
    system = paying(lambda action: action, 1.0, time_limit=3000, constants=Constants(0.3))
    reward = jnp.array(0.3)
    certificate = certify(system, jnp.zeros(()), reward, KEY, samples=1, horizon=3000)
    assert certificate.lower <= 3000 * wide(reward) <= certificate.upper


@pytest.mark.parametrize("size", [1, 1e-39])
def test_float64_ends_are_enclosed(size):
    for lower, upper in np.sort(np.random.default_rng(0).normal(scale=size, size=(20, 2))):
        certificate = between_floats(lower, upper, "statistical")
        assert wide(certificate.lower) <= lower and upper <= wide(certificate.upper)

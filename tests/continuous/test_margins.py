"""The rounding margins of constraints and theorems on a simulator, in float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.continuous._system._constraints import SimulatedConstraint
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._theorems._estimates import Estimate
from confbound.continuous._theorems._flat import FlatSimulator
from confbound.continuous._theorems._values import Values
from tests.single import batched, uniform, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]


def floor(least, greatest, discount=1.0):
    limits = cb.Interval(jnp.float32(least), jnp.float32(greatest))
    return SimulatedConstraint(None, limits.lower, limits, jnp.float32(discount), None, False)


def test_a_long_discounted_sum():
    def ends(reward, discount):
        own, alive = floor(0, 1000, discount), jnp.array(True)
        tally = jax.lax.fori_loop(
            0, 500, lambda _, x: own.add(x, reward, alive, alive), own.start()
        )
        return own.ends(tally, ~alive)

    reward, discount = uniform(), uniform(1, low=0.99)[:, 0]
    lower, upper = batched(ends, reward, discount)
    exact = wide(reward) * (1 - wide(discount) ** 500) / (1 - wide(discount))
    assert ((lower <= exact) & (exact <= upper)).all()


def test_a_mean_that_float32_cannot_hold():
    returns = np.where(np.arange(4000) % 10 < 7, 1e6 + 0.5, 1e6 + 0.4375).astype("f")
    ends = cb.Interval(returns, returns)
    standing = floor(1e6, 1e6 + 1).standing(ends, ends, jnp.float32(0.05), len(ends.lower))
    assert standing.margin <= wide(returns).mean() - 1e6


def test_a_long_rollout_of_the_theorems():
    """The state adds up the actions, and the current pair earns exactly 0."""

    def judge(discount):
        moves = lambda key: 0.0, lambda aim, *_: aim, lambda aim, s, a, key: s + a
        system = cb.continuous.System(*moves, lambda s, a, following: s, discount)
        options = {"horizon": 4000, "samples": 64, "probes": 3, "rollouts": 1}
        return cb.continuous.coupled(system, 0.0, 0.125, jax.random.key(0), **options)

    discount = np.linspace(0.95, 0.99, 40, dtype="f")
    found, exact = jax.vmap(judge)(discount), 0.125 * wide(discount) / (1 - wide(discount)) ** 2
    assert found.applies.all() and ((found.lower <= exact) & (exact <= found.upper)).all()


def test_the_weights_and_the_sum_of_one_advantage():
    """Every reward is exact, so all the error is in 4,000 products of discounts and their sum."""

    def sample(discount):
        moves = lambda key: 0.0, lambda aim, *_: aim, lambda aim, s, a, key: s + a
        system = cb.continuous.System(*moves, lambda s, a, following: s, discount)
        key, old, new = jax.random.key(0), jnp.float32(0), jnp.float32(1)
        flat = FlatSimulator(Simulator(system, old, new), old, key)
        values = Values(flat, old, 4000, None, jnp.zeros(1))
        return values.advantage(new, new, jnp.zeros(1), key)[::2]

    discount = uniform(1, low=0.999, high=0.9999)[:, 0]
    found, rounding = batched(sample, discount)
    exact = wide(discount) * (1 - wide(discount) ** 4000) / (1 - wide(discount))
    assert (np.abs(found - exact) <= rounding).all()


def test_the_mean_of_many_equal_samples():
    values = uniform()[:64, None] * jnp.ones(10_000)
    found = jax.vmap(Estimate.of)(values)
    assert (found.mean == values[:, 0]).all()

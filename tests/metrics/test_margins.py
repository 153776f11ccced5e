"""Distances, constants and series in float32 against float64, with no tolerance.

Each case leaves one margin to cover the error alone.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.bounds._residual import residual_series
from confbound.continuous import lipschitz_bound, shift_bound
from confbound.lipschitz import contraction_margin, u_constant
from confbound.metrics import row_distances
from confbound.model import Chain
from confbound.numerics import depth, growth, round_up, total
from confbound.transport._sinkhorn import _feasible_cost, _usable_kernel
from confbound.values import Critic
from tests import oracle
from tests.single import UNIT, batched, uniform, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]


def rescaled(rows):
    """Rows that stand for nearly the same distributions: they differ only by a rounding."""
    return rows * np.float32(1 + 7e-6)


def total_variation(p, q):
    return np.abs(oracle.normalised(p) - oracle.normalised(q)).sum(-1) / 2


@pytest.mark.parametrize("count", [1, 2, 1000, 10**6])
def test_growth_exceeds_so_many_roundings(count):
    assert float(growth(count, np.float32)) > np.expm1(-count * np.log1p(-UNIT))


def test_rounding_up_covers_its_own_rounding():
    values = uniform()
    assert (wide(round_up(jnp.asarray(values), 1)) >= wide(values) * (1 + UNIT)).all()


def test_a_long_sum_rounds_no_more_than_its_depth():
    terms = np.full(10**6, 0.1, "f")
    error = abs(float(total(terms)) / wide(terms).sum() - 1)
    assert 0 < error <= growth(depth(len(terms)), np.float32)


def test_wasserstein_between_rows_that_differ_only_by_their_scale():
    p = np.float32(oracle.normalised(uniform(3)))
    lower, upper = cb.wasserstein(p, rescaled(p), cb.metrics.discrete(3))
    truth = total_variation(p, rescaled(p))
    assert (wide(lower) <= truth).all() and (truth <= wide(upper)).all()


def test_transport_of_exact_weights():
    points, mass = uniform(2), uniform()

    def moved(points, mass):
        return cb.metrics.line(points).transport(jnp.stack([mass, -mass]), 0)

    lower, upper = batched(moved, points, mass)
    truth = np.ptp(wide(points), axis=1) * mass
    assert (lower <= truth).all() and (truth <= upper).all()


def test_transport_whose_cost_underflows():
    metric = cb.metrics.line([0, 1e-10])
    assert float(cb.wasserstein([1, 0], [1, 1e-30], metric).upper) >= 1e-40


def test_repeated_points_whose_weights_cancel():
    support, signed = np.array([[0, 0, 0, 1, 1, 1]]), np.float32([[1, 1e-8, -1, 1, -1e-8, -1]])
    assert row_distances(cb.metrics.discrete(2), support, signed, np.zeros(1, "f")) >= 1e-8


def test_a_plan_does_not_move_mass_at_a_cost_that_underflows():
    cost, kernel = np.float32([[0, 0.25], [0.25, 0]]), np.float32([[0, 2e-38], [0, 0]])
    scaling, (source, target) = np.full(2, 1e19, "f"), np.eye(2, dtype="f")
    upper, _ = _feasible_cost(_usable_kernel(kernel, cost), scaling, scaling, source, target, cost)
    assert upper >= 0.25 * (1 - 1e-6)


def test_seminorms_and_diameters():
    values, points = uniform(2, low=-1), uniform(2, low=-3)[::-1]

    def constants(values, points):
        line = cb.metrics.line(points)
        slopes = (cb.lipschitz.seminorm(values, x) for x in (cb.metrics.discrete(2), line))
        return *slopes, line.diameter_bound(np.float32)

    rise, run = np.ptp(wide(values), axis=1), np.ptp(wide(points), axis=1)
    for found, truth in zip(
        batched(constants, values, points), (rise, rise / run, run), strict=True
    ):
        assert (truth <= found).all()


def test_the_spread_of_exact_values():
    values = uniform(2, low=-1)
    found = batched(lambda x: cb.metrics.discrete(2).seminorm(x[:, None]), values)
    assert (np.ptp(wide(values), axis=1) <= found).all()


@pytest.mark.parametrize("name", ["policy", "config", "kernel"])
def test_constants_of_rows_that_differ_only_by_their_scale(name):
    rows = np.float32(oracle.normalised(uniform(2)))
    mdp = cb.ConfMDP([0, 0], 0.5, [1, 0])

    def constant(rows):
        if name == "policy":
            return cb.lipschitz.policy(mdp, cb.Pair(rows, np.full((2, 2, 2), 0.5)))
        return getattr(cb.lipschitz, name)(mdp, cb.Pair(np.ones((2, 1)), rows[:, None]))

    found = batched(constant, np.stack([rows, rescaled(rows)], 1))
    assert (total_variation(rows, rescaled(rows)) <= found).all()


def test_distances_of_a_step_that_only_rescales():
    policy = np.float32(oracle.normalised(uniform(1, 2))).repeat(2, 1)
    config = np.float32(oracle.normalised(uniform(1, 2, 2))).repeat(2, 1)
    mdp = cb.ConfMDP([[[0, 1]] * 2] * 2, 0, [1, 0])

    def details(policy, config):
        current = cb.evaluate(mdp, cb.Pair(policy[0], config[0]))
        bounds = cb.bounds.coupled, cb.bounds.decoupled_measured
        one, other = (bound(current, cb.Pair(policy[1], config[1])).details for bound in bounds)
        return one | other

    both = [np.stack([x, rescaled(x)], 1) for x in (policy, config)]
    found = batched(details, *both)
    policy, config = (oracle.normalised(x[:, :, 0]) for x in both)
    kernel = (policy[..., None] * config).sum(2)
    by_action = config[:, 1, :, 1] - config[:, 0, :, 1]
    assert (total_variation(policy[:, 0], policy[:, 1]) <= found["D_policy"]).all()
    assert ((policy[:, 0] * np.abs(by_action)).sum(-1) <= found["D_config"]).all()
    assert (total_variation(kernel[:, 0], kernel[:, 1]) <= found["D_kernel"]).all()
    assert (np.ptp(by_action, axis=1) <= found["C"]).all()


def test_the_constant_of_u_where_rewards_cancel_values():
    values, discount = uniform(2), np.float32(0.9)
    chain = Chain.of(
        cb.ConfMDP([0, 0], 0.5, [1, 0]), cb.Pair(jnp.ones((2, 1)), jnp.full((2, 1, 2), 0.5))
    )

    def constant(values, reward):
        mdp = cb.ConfMDP(jnp.tile(reward, (2, 1, 1)), discount, [1, 0])
        return u_constant(mdp, chain, Critic(jnp.zeros(()), values))

    # The reward is one rounding away from cancelling, and the offset is lost in it.
    reward = 1 - discount * values
    truth = np.ptp(reward + wide(discount) * values, axis=1)
    assert (truth <= batched(constant, values, reward)).all()


def test_the_hypothesis_and_the_value_bounds():
    discount, reward, policy, config = uniform(4, high=0.6).T
    config[::2] = (1 - 1e-4) / (discount * (1 + policy))[::2]
    margin = 1 - wide(discount) * config * (1 + wide(policy))
    assert (wide(contraction_margin(*map(jnp.asarray, (discount, policy, config)))) <= margin).all()
    bounds = cb.lipschitz.value_bounds(0, reward, policy, config)
    assert (wide(bounds.v) >= wide(reward) * (1 + wide(config)) * (1 + wide(policy))).all()


def test_the_series_where_it_barely_converges_and_where_it_is_geometric():
    discount = uniform(low=0.5)
    stretch = np.float32((1 - 1e-5) / discount)
    found = batched(lambda *x: residual_series(1.0, np.inf, *x), stretch, discount)
    assert (found >= 1 / (1 - wide(discount) * stretch)).all()
    found = batched(lambda x: residual_series(np.inf, 1.0, np.inf, x), discount)
    assert (found >= 1 / (1 - wide(discount))).all()


def test_operator_norms():
    matrices = uniform(3, 3, low=-1)
    assert (batched(lipschitz_bound, matrices) >= np.linalg.norm(wide(matrices), 2, (1, 2))).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_shift_of_a_bias(dtype):
    linear = eqx.nn.Linear(1, 3, key=jax.random.key(0))

    def shift(biases):
        return shift_bound(*(eqx.tree_at(lambda x: x.bias, linear, bias) for bias in biases), 0.0)

    biases = jnp.asarray(uniform(2, 3, low=-1), dtype)
    truth = np.linalg.norm(np.diff(wide(biases), axis=1)[:, 0], axis=1)
    assert (truth <= batched(shift, biases)).all()

"""The rounding margins of robust certificates, in float32 against float64."""

import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.model import safe_initial
from confbound.numerics import Interval, total
from confbound.robust import Uncertainty, least_return
from confbound.robust._rules import _Transfer
from confbound.robust._sets import _reward_range, sets_of
from confbound.robust._worlds import RobustChain, Ticks, lower_solution
from confbound.values import Change, robust_allowance
from tests import oracle
from tests.single import batched, uniform, wide

pytestmark = pytest.mark.usefixtures("in_32_bits")
POLICY = np.float32(oracle.normalised(uniform(3, 4)[0]))
CONFIG = np.float32(oracle.normalised(uniform(3, 4, 3)[0]))


def worlds_of(policy=POLICY, config=CONFIG, discount=0.5):
    """With no error, so that only rounding is left."""
    states = len(policy)
    mdp = cb.ConfMDP(np.zeros(states), discount, np.full(states, 1 / states))
    change = Change(cb.evaluate(mdp, cb.Pair(policy, config)), policy, None)
    sets = sets_of(change, Uncertainty(relative=0.0)).old
    return RobustChain(change, change.old, sets, jnp.ones(states, bool), 1)


def test_a_backup():
    values = uniform(3, low=-1)
    exact = 0.5 * np.einsum("sat,ct->csa", oracle.normalised(CONFIG), wide(values))
    assert (batched(lambda x: worlds_of().least(x), values) <= exact).all()


def test_a_sum_over_actions():
    rows = uniform(3, 4, low=-1)
    found = batched(lambda x: worlds_of().mixed(POLICY, x), rows)
    assert (found <= (oracle.normalised(POLICY) * wide(rows)).sum(-1)).all()


def test_a_jump_to_the_fixed_point():
    half = jnp.full((1, 1), 0.5)
    ticks = Ticks(jnp.ones(1), Interval(half, half), jnp.ones(1, bool), jnp.array(True))
    source, start = uniform(2, 1, low=-1).transpose(1, 0, 2)
    found = batched(
        lambda b, x: lower_solution(lambda x: b + half * x, 100 * x, ticks, 1), source, start
    )
    assert (found <= 2 * wide(source)).all()


def test_a_product_that_is_summed_in_the_worst_order(monkeypatch):
    states = 1000
    stay = cb.Sparse(np.arange(states).reshape(-1, 1, 1), np.ones((states, 1, 1)))
    transfer = _Transfer(worlds_of(np.ones((states, 1)), stay, 0.0), jnp.array(0.0))
    apply = transfer.of(jnp.full((1, states), 0.1))
    monkeypatch.setattr(jnp, "matmul", lambda x, y, **_: np.cumsum(np.array(x * y.T), -1)[:, -1:])
    ends = wide(apply(jnp.ones((2, states)) * jnp.array([[1], [-1]])))
    assert ends[0] <= states * wide(np.float32(0.1)) <= -ends[1]


def test_rewards_on_outcomes_that_cancel_the_offset():
    """The level is an argument, since XLA would cancel a constant exactly."""

    def ends(reward, level):
        mdp = cb.ConfMDP(reward[None], 0.5, [1.0])
        slot = jnp.ones((1, 1, 1))
        return _reward_range(mdp, cb.Sparse(0 * slot.astype(int), slot, level * slot), level)

    reward = uniform()
    lower, upper = batched(ends, reward, np.full_like(reward, 1e4))
    assert (lower.ravel() <= reward).all() and (reward <= upper.ravel()).all()


def test_the_mean_over_starts():
    def mean(gains):
        change = worlds_of().change
        allowance = robust_allowance(change, gains, jnp.array(0.0), jnp.array(1.0))
        return total(safe_initial(change.mdp) * gains), allowance.total()

    gains = uniform(2, 3)
    found, margin = batched(mean, gains)
    assert (np.abs(found - wide(gains).mean(-1)) <= margin[:, None]).all()


def test_the_level_of_a_return():
    def least(reward, discount):
        stay = cb.Pair([0], [[[1.0]]])
        current = cb.evaluate(cb.ConfMDP(reward[None], discount, [1.0]), stay)
        return least_return(current, stay, Uncertainty(relative=0.0))

    reward, discount = uniform(2).T
    assert (batched(least, reward, discount) <= wide(reward) / (1 - wide(discount))).all()

"""`from_mdpax`, on a shop with mdpax's interface, and on one of mdpax's own problems."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import confbound as cb
from benchmarks import de_moor


class Shop:
    """Up to 3 in stock. Unmet demand costs 5 a unit, so emptying the shelf has several prices."""

    name = "shop"
    state_space = jnp.arange(4)[:, None]
    action_space = jnp.arange(3)[:, None]
    random_event_space = jnp.arange(6)[:, None]

    def __init__(self, chance):
        self.demand = jnp.asarray(binom.pmf(np.arange(6), 5, chance))

    def state_to_index(self, state):
        return state[0]

    def random_event_probability(self, state, action, event):
        return self.demand[event]

    def transition(self, state, action, event):
        left = jnp.minimum(state + action, 3) - event
        return jnp.maximum(left, 0), (5 * jnp.minimum(left, 0) - action)[0]


def shop_return(chance, order):
    stock = np.arange(4)
    left = np.minimum(stock + order, 3)[:, None] - np.arange(6)
    demand = binom.pmf(np.arange(6), 5, chance)
    kernel = np.einsum("d,sdt->st", demand, left.clip(0)[..., None] == stock)
    return np.linalg.solve(np.eye(4) - 0.9 * kernel, 5 * left.clip(None, 0) @ demand - order).mean()


def test_a_change_of_demand_changes_what_is_paid():
    problem = cb.io.from_mdpax({"busy": Shop(0.6), "quiet": Shop(0.3)}, 0.9, policy=[2] * 4)
    assert (problem.state_labels[1], problem.config_labels) == ("1", ("busy", "quiet"))
    current = cb.evaluate(problem.mdp, problem.pair)
    quiet = cb.Pair(problem.pair.policy, problem.family.config.vertex(1))
    certificate = cb.certify(current, quiet, kernel_lipschitz=None)
    truth = shop_return(0.3, 2) - shop_return(0.6, 2)
    assert truth - 1e-9 < certificate.lower <= truth <= certificate.upper


def test_bad_problems():
    with pytest.raises(ValueError, match="must be an mdpax Problem, but str has no state_space"):
        cb.io.from_mdpax("forest", 0.9)
    short, small = Shop(0.5), Shop(0.5)
    short.demand = short.demand / 2
    with pytest.raises(ValueError, match="state 0, action 0: the probabilities sum to 0.5"):
        cb.io.from_mdpax(short, 0.9)
    small.state_space = small.state_space[:2]
    with pytest.raises(ValueError, match="leads to index 2"):
        cb.io.from_mdpax(small, 0.9)
    with pytest.raises(ValueError, match="the same state_space"):
        cb.io.from_mdpax([Shop(0.5), small], 0.9)


def test_de_moor():
    pytest.importorskip("mdpax")
    certificate, truth = de_moor.change_of_demand()
    assert truth - 1e-6 < certificate.lower <= truth <= certificate.upper

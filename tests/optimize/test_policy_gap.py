"""The gap to the best policy: when it is worked out, and where policies can wander for ever."""

import operator
import pickle

import gymnasium
import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import confbound as cb
from confbound.optimize import _improve, policy_gap
from tests import oracle


def best_return(config, reward, live):
    """From state 0: the least v that no action beats."""
    states, actions, _ = config.shape
    rows = (config - np.eye(states)[:, None])[live].reshape(-1, states)
    limits = [(None, None) if each else (0, 0) for each in live]
    return linprog(np.eye(states)[0], rows, -reward[live].ravel(), bounds=limits).fun


@pytest.mark.parametrize(("name", "best"), [("4x4", 14 / 17), ("8x8", 1)])
def test_the_lake_has_a_finite_gap_without_a_discount(name, best):
    lake = cb.io.from_gymnasium(gymnasium.make("FrozenLake-v1", map_name=name).unwrapped, 1)
    before, after = (cb.improve(lake.mdp, lake.family, lake.params, max_updates=n) for n in (0, 1))
    assert after.returns[-1] == pytest.approx(best, abs=1e-6)
    for result in before, after:
        assert -1e-15 <= result.policy_gap - (best - result.returns[-1]) < 1e-7


@pytest.mark.parametrize("seed", range(30))
def test_the_gap_holds_among_free_loops_at_any_policy(seed):
    """Most actions pay nothing and cannot end. The bound is tested alone too, far from the best."""
    random = np.random.default_rng(seed)
    hops = random.integers(0, 7, (8, 3, 2))
    hops[:, 0, 0] = 7
    chances = random.dirichlet([1, 1], (8, 3))
    chances[random.random((8, 3)) < 0.5] = 1, 0
    reward = -random.random((8, 3)) * (random.random((8, 3)) < 0.3)
    reward[:, 0] = random.normal(size=8) * (chances[:, 0, 0] == 1)
    live = np.arange(8) < 7
    mdp = cb.ConfMDP(reward, 1, np.eye(8)[0], terminal=~live)
    pair = cb.Pair(random.dirichlet([1, 1, 1], 8), cb.Sparse(hops, chances))
    current = cb.evaluate(mdp, pair)
    gap = best_return(oracle.table(pair.config), reward, live) - current.expected_return
    assert gap - 1e-9 <= policy_gap(current) <= gap + 1e-7
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("confbound.optimize._tables.Tables.best_response", lambda *_: None)
        assert gap - 1e-9 <= policy_gap(current)


def test_the_gap_is_worked_out_once_when_it_is_read_and_is_then_a_number(monkeypatch):
    calls = []
    monkeypatch.setattr(_improve, "policy_gap", lambda reached: calls.append(reached) or 0.25)
    mdp, pair, _ = oracle.random_step(0)
    result = cb.improve(mdp, *cb.families.tabular(mdp, pair, change="policy"))
    assert not calls
    assert result.policy_gap == pickle.loads(pickle.dumps(result)).policy_gap == 0.25
    doubled = jax.tree.map(lambda x: 2 * x, result)
    assert jax.tree.map(operator.add, result, doubled).policy_gap == 0.75 and len(calls) == 1


def test_the_gap_may_be_read_under_jit_and_in_another_precision():
    mdp, pair, _ = oracle.random_step(0)
    result = cb.improve(mdp, *cb.families.tabular(mdp, pair, change="policy"), max_updates=0)
    with jax.enable_x64(False):
        jax.jit(lambda: result.policy_gap)()
    gap = oracle.best_return(mdp, pair.config) - oracle.solve(mdp, pair).J
    assert result.policy_gap == pytest.approx(gap, rel=1e-9)

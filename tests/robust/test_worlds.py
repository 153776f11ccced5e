"""What a robust certificate says of its worlds, and the least return in them."""

import itertools
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest

import confbound as cb
from confbound.numerics import widened
from confbound.robust import Uncertainty, certify, least_return
from confbound.values import reconfigured
from tests import oracle

MOVES = np.array([[[0.8, 0.2], [0.4, 0.6]], [[0.7, 0.3], [0.5, 0.5]]])
OTHER = MOVES + np.array([0.05, -0.05])
MDP = cb.ConfMDP([[10.0, 9.5], [12.0, 13.0]], 0.5, [0.75, 0.25])
LIMITS = Uncertainty(lower=MOVES - 0.1, upper=MOVES + 0.05, shared=True)
STAY, SWITCH = cb.Pair([0, 0], MOVES), cb.Pair([1, 0], MOVES)


def holds_limits(certificate):
    return certificate.about == "worlds" and eqx.tree_equal(certificate.worlds.uncertainty, LIMITS)


def test_the_worlds_stay_with_a_certificate():
    current, bound = cb.evaluate(MDP, STAY), partial(certify, uncertainty=LIMITS)
    found = bound(current, SWITCH)
    ranked = cb.compare(current, [cb.Alternative("switch", SWITCH, 0.1)], bound=bound)
    assert all(map(holds_limits, [found, widened(found, 1.0), ranked["switch"]]))
    assert cb.certify(current, SWITCH).worlds is None
    with pytest.raises(ValueError, match='about="worlds"'):
        cb.Certificate(0.0, 1.0, worlds=found.worlds)


def test_a_batch_holds_its_limits_once():
    """It is as long as the limits are, which indexing must not take for a batch's axis."""
    current, bound = cb.evaluate(MDP, STAY), partial(certify, uncertainty=LIMITS)
    batch = cb.certify_batch(current, cb.Pair(np.eye(2)[[[0, 0], [1, 0]]], MOVES), bound=bound)
    assert holds_limits(batch) and holds_limits(batch[1]) and holds_limits(batch[::-1][0])
    alone = bound(current, SWITCH).worlds.worst_action_values
    np.testing.assert_allclose(batch[1].worlds.worst_action_values, alone)


def test_limits_do_not_outlive_their_configuration():
    current = cb.evaluate(MDP, STAY)
    rounded, moved = reconfigured(current, MOVES * (1 + 1e-15)), reconfigured(current, OTHER)
    assert certify(rounded, SWITCH, uncertainty=LIMITS).applies
    edited = eqx.tree_at(lambda x: x.mdp.reward, moved, 2 * moved.mdp.reward)
    for evaluation in (moved, edited):
        found = certify(evaluation, SWITCH, uncertainty=LIMITS)
        assert not found.applies and cb.Certificate(found.estimate, found.penalty).lower == -np.inf


@pytest.mark.parametrize("shared", [False, True])
def test_a_relative_error_outlives_its_configuration_unless_it_is_shared(shared):
    moved = reconfigured(cb.evaluate(MDP, STAY), OTHER)
    least = least_return(moved, SWITCH, Uncertainty(relative=0.1, shared=shared))
    assert (least == -np.inf) == shared


def least_by_enumeration(mdp, policy, lowest, highest):
    """Each row's chance of state 0 is at one of its two limits."""
    returns = []
    for ends in itertools.product([False, True], repeat=4):
        chance = np.where(np.reshape(ends, (2, 2)), highest, lowest)
        kernel = np.einsum("sa,sat->st", policy, np.stack([chance, 1 - chance], -1))
        live = np.ones(2) if mdp.terminal is None else ~np.asarray(mdp.terminal)
        paid = live * (policy * np.asarray(mdp.reward)).sum(-1)
        values = np.linalg.solve(np.eye(2) - float(mdp.discount) * live[:, None] * kernel, paid)
        returns.append(np.asarray(mdp.initial) @ values)
    return min(returns)


@pytest.mark.parametrize("terminal", [None, [False, True]])
@pytest.mark.parametrize("kind", ["limits", "total_variation"])
def test_the_least_return_is_that_of_the_worst_corner(kind, terminal):
    random = np.random.default_rng(0)
    uncertainty = LIMITS if kind == "limits" else Uncertainty(total_variation=0.05)
    for _ in range(20):
        reward = random.normal(size=(2, 2)) + random.choice([0, -100, 100])
        discount = random.random() if terminal is None else 1.0
        mdp = cb.ConfMDP(reward, discount, [0.75, 0.25], terminal=terminal)
        policy = random.dirichlet([1, 1], 2)
        found = least_return(cb.evaluate(mdp, STAY), cb.Pair(policy, OTHER), uncertainty)
        least = least_by_enumeration(mdp, policy, OTHER[..., 0] - 0.05, OTHER[..., 0] + 0.05)
        assert least - 1e-3 * (1 + (terminal is not None) * abs(least)) < found <= least


def test_the_slope_of_the_least_return():
    def policy_at(share):
        return (1 - share) * np.eye(2) + share * np.eye(2)[::-1]

    current = cb.evaluate(MDP, STAY)
    slope = jax.jit(jax.grad(lambda x: least_return(current, cb.Pair(policy_at(x), MOVES), LIMITS)))
    ends = MOVES[..., 0] - 0.05, MOVES[..., 0] + 0.05
    below, above = (least_by_enumeration(MDP, policy_at(x), *ends) for x in (0.299, 0.301))
    assert slope(0.3) == pytest.approx((above - below) / 0.002, rel=1e-3)


def test_no_least_return_where_a_world_may_never_end():
    mdp = cb.ConfMDP(MDP.reward, 1.0, [0.75, 0.25], terminal=[False, True])
    step = cb.evaluate(mdp, STAY), cb.Pair([0, 0], OTHER)
    assert least_return(*step, Uncertainty(total_variation=0.15)) == -np.inf


def understating(current, candidate, share):
    """It claims the worlds of a 10% error, and allows for a share of that."""
    found = certify(current, candidate, uncertainty=Uncertainty(relative=0.1 * share))
    return eqx.tree_at(lambda x: x.worlds.uncertainty, found, Uncertainty(relative=0.1))


@pytest.mark.slow
def test_falsify_tries_other_worlds_than_the_model():
    ours, wrong = (partial(understating, share=np.array(share)) for share in (1.0, 0.5))
    assert cb.falsify(ours, starts=16, steps=20, episodic=False) is None
    found = cb.falsify(wrong, starts=16, steps=20, episodic=False)
    for model, world in zip((found.pair, found.candidate), found.world, strict=True):
        assert (np.abs(world.config - model.config) <= (0.1 + 1e-9) * model.config).all()
    in_world = oracle.improvement(found.mdp, *found.world)
    in_model = oracle.improvement(found.mdp, found.pair, found.candidate)
    assert found.improvement == pytest.approx(in_world)
    assert in_world < found.certificate.lower <= in_model

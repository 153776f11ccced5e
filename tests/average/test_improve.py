import itertools
from functools import partial

import jax
import numpy as np
import pytest

import confbound as cb
from tests import oracle
from tests.average.support import MIXING, endless, gain, random_step


def choices(kind, seed):
    """Each action has classes of its own, so the policy decides where the chain ends up."""
    mdp, pair, _ = random_step(kind, seed)
    other = random_step(kind, seed + 1000)[1]
    return mdp, cb.Pair(pair.policy, np.stack([pair.config[:, 0], other.config[:, 1]], 1))


@pytest.mark.parametrize("kind", MIXING)
def test_the_best_gain_is_that_of_the_linear_programme(kind):
    for seed in range(15):
        mdp, pair = choices(kind, seed)
        result = cb.improve(mdp, *cb.families.tabular(mdp, pair, change="policy"))
        best = oracle.best_gain(mdp.reward, mdp.initial, pair.config)
        assert gain(mdp, result.pair) == pytest.approx(best, abs=1e-6)
        assert result.certified.sum() == pytest.approx(best - gain(mdp, pair), abs=1e-6)
        assert 0 <= result.policy_gap < (1e-6 if kind == "unichain" else np.inf)


def test_it_agrees_with_pymdptoolbox():
    from mdptoolbox.mdp import RelativeValueIteration

    for seed in range(5):
        mdp, pair = choices("unichain", seed)
        arrays = oracle.normalised(pair.config + 0.01).swapaxes(0, 1), np.asarray(mdp.reward)
        peer = RelativeValueIteration(*arrays, epsilon=1e-10)
        peer.run()
        problem = cb.io.from_mdptoolbox(*arrays, 1, average=True)
        result = cb.improve(problem.mdp, problem.family, problem.params)
        assert result.returns[-1] == pytest.approx(peer.average_reward, abs=1e-6)


@pytest.mark.parametrize("unblocks", [False, True])
def test_the_tandem_queue(unblocks):
    """The usual start ends up serving the first buffer while the second is full."""
    queue = cb.problems.tandem_queue(80)
    mdp, policy = endless(queue.mdp.reward, queue.mdp.initial), np.array(queue.pair.policy)
    policy[79::80] = policy[1] if unblocks else policy[79::80]
    start = cb.families.tabular(mdp, cb.Pair(policy, queue.pair.config), change="policy")
    result = cb.improve(mdp, *start)
    assert unblocks or result.returns[0] == pytest.approx(-19.75, abs=1e-10)
    assert result.returns[-1] == pytest.approx(1.5858, abs=5e-5)
    assert result.certified.sum() > 0.999999 * np.ptp(result.returns)
    assert not unblocks or result.gain_by_state.sum() == pytest.approx(np.ptp(result.returns))


def test_a_constraint_and_a_limit_on_changes():
    mdp, pair = choices("unichain", 3)
    start = cb.Pair(np.eye(2)[[0] * 6], pair.config)
    use = -np.eye(2)[[1] * 6]
    family = cb.families.tabular(mdp, start, change="policy")
    candidates = [
        cb.Pair(np.eye(2)[[*x]], pair.config) for x in itertools.product((0, 1), repeat=6)
    ]
    spent = np.array([oracle.long_run(use, mdp.initial, x).gain for x in candidates])
    gains = np.array([gain(mdp, x) for x in candidates])
    level = spent[gains.argmax()] / 2
    result = cb.improve(mdp, *family, constraints=[cb.Constraint(use, level)])
    assert oracle.long_run(use, mdp.initial, result.pair).gain == pytest.approx(level, abs=1e-5)
    assert gains[spent >= level].max() < result.returns[-1] < gains.max()
    is_near = np.array([x.policy[:, 1].sum() <= 1 for x in candidates])
    assert cb.improve(mdp, *family, max_changes=1).returns[-1] == pytest.approx(
        gains[is_near].max()
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_tabular", [True, False])
def test_a_pure_update_finds_the_better_class(is_tabular):
    """The poorer class pays at once, and the richer one only after a costly step."""
    mdp = endless([[5.0, -5.0], [1.0, 1.0], [2.0, 2.0]], [1.0, 0.0, 0.0])
    config = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]
    family, params = cb.families.tabular(
        mdp, cb.Pair(np.full((3, 2), 0.5), config), change="policy"
    )
    function = family if is_tabular else lambda x: family(x)
    params, certificate = jax.jit(lambda x: cb.safe_update(mdp, function, x))(params)
    assert 0.45 < certificate.lower <= gain(mdp, family(params)) - 1.5


def worlds(config, radius):
    """Each row of a two-state configuration at either end of its range."""
    for signs in itertools.product((-1, 1), repeat=4):
        first = np.clip(config[..., 0] + radius * np.reshape(signs, (2, 2)), 0, 1)
        yield np.stack([first, 1 - first], -1)


def test_a_robust_certificate_sets_the_worst_world_against_the_best():
    mdp = endless([[0.0, -0.1], [1.0, 0.5]], [1.0, 0.0])
    config = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.4, 0.6], [1.0, 0.0]]])
    policies = np.eye(2)[[[0, 0], [1, 0]]]
    before, after = (
        np.array([gain(mdp, cb.Pair(policy, world)) for world in worlds(config, 0.05)])
        for policy in policies
    )
    current, candidate = (
        cb.evaluate(mdp, cb.Pair(policies[0], config)),
        cb.Pair(policies[1], config),
    )
    error = cb.robust.Uncertainty(total_variation=0.05)
    bound = partial(cb.robust.certify, current, uncertainty=error)
    certificate = bound(candidate)
    assert 0 < after.min() - before.max() - certificate.lower < 1e-4
    assert 0 < certificate.upper - (after.max() - before.min()) < 1e-4
    world = cb.robust.worst_world(current, candidate, uncertainty=error)
    assert world.gain == pytest.approx((after - before).min(), abs=1e-4)
    in_the_model = gain(mdp, candidate) - float(current.expected_return)
    assert world.gain + world.loss.sum() == pytest.approx(in_the_model)


@pytest.mark.slow
def test_a_robust_search_keeps_a_constraint_in_every_world():
    mdp = endless([[0.0, -0.1], [1.0, 0.5]], [1.0, 0.0])
    config = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.4, 0.6], [1.0, 0.0]]])
    family = cb.families.tabular(mdp, cb.Pair([0, 0], config), change="policy")
    bound = partial(cb.robust.certify, uncertainty=cb.robust.Uncertainty(total_variation=0.02))
    use = -np.eye(2)[[1, 1]]
    result = cb.improve(mdp, *family, bound=bound, constraints=[cb.Constraint(use, -0.25)])
    assert result.certified.sum() > 0.2
    for world in worlds(config, 0.02):
        reached = cb.Pair(result.pair.policy, world)
        assert oracle.long_run(use, mdp.initial, reached).gain >= -0.25
        assert (
            gain(mdp, reached) - gain(mdp, cb.Pair(np.eye(2)[[0, 0]], world))
            > result.certified.sum()
        )

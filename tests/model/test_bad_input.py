"""Concrete bad input raises and names the cause. Traced, it gives a result that claims nothing."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb

GOOD = {
    "reward": np.arange(6.0).reshape(3, 2),
    "discount": np.array(0.5),
    "initial": np.full(3, 1 / 3),
    "points": np.arange(3.0),
    "available": np.array([[True, True], [True, False], [True, True]]),
    "policy": np.array([[0.5, 0.5], [1.0, 0.0], [0.5, 0.5]]),
    "next_state": np.tile([0, 2], (3, 2, 1)),
    "probability": np.full((3, 2, 2), 0.5),
}
FAULTS = [
    ("reward", (1, 0), np.nan, "reward is nan at state 1, action 0"),
    ("reward", (2, 1), -np.inf, "reward is -inf at state 2, action 1"),
    ("discount", (), 1.0, r"discount must be in \[0, 1\)"),
    ("discount", (), -0.1, r"discount must be in \[0, 1\)"),
    ("discount", (), np.nan, r"discount must be in \[0, 1\)"),
    ("initial", 0, 0.5, "initial sums to 1.16"),
    ("initial", 1, np.inf, "initial is inf at state 1"),
    ("points", 2, 0.0, "points 0 and 2 coincide"),
    ("points", 1, np.nan, "point 1 is not"),
    ("available", 2, False, "leaves no action at state 2"),
    ("policy", 0, [1.5, -0.5], "policy is -0.5 at state 0, action 1"),
    ("policy", 2, [0.5, 0.5001], "policy sums to 1.0001 at state 2"),
    ("policy", (2, 0), np.nan, "policy is nan at state 2, action 0"),
    ("policy", 1, [0.9, 0.1], "policy is 0.1 at state 1, action 1, which is not available"),
    ("next_state", (1, 0, 1), 3, "next_state is 3 at state 1, action 0, slot 1"),
    ("next_state", (0, 1, 0), -1, "next_state is -1 at state 0, action 1, slot 0"),
    ("next_state", (0, 1, 0), 2**32, "next_state is .* at state 0, action 1, slot 0"),
    ("probability", (2, 1), 0.0, "config sums to 0 at state 2, action 1"),
    ("probability", (0, 0, 0), np.inf, "config is inf at state 0, action 0"),
]


def spoil(name, index, value):
    arrays = {key: array.copy() for key, array in GOOD.items()}
    arrays[name][index] = value
    return arrays


def build(x):
    mdp = cb.ConfMDP(
        x["reward"],
        x["discount"],
        x["initial"],
        cb.metrics.line(x["points"]),
        available=x["available"],
    )
    return mdp, cb.Pair(x["policy"], cb.Sparse(x["next_state"], x["probability"]))


def as_candidate(function):
    return lambda mdp, pair: function(cb.evaluate(mdp, build(GOOD)[1]), pair)


def tabular_update(run, mdp, pair):
    return run(mdp, lambda policy: cb.Pair(policy, pair.config), pair.policy)


@pytest.mark.parametrize(("name", "index", "value", "message"), FAULTS)
def test_concrete_faults_are_named_by_every_entry_point(name, index, value, message):
    for function in (
        cb.evaluate,
        cb.lipschitz.policy,
        cb.families.tabular,
        partial(tabular_update, cb.improve),
        partial(tabular_update, cb.safe_update),
        as_candidate(cb.advantages),
        as_candidate(cb.bounds.total_variation),
        as_candidate(cb.tightness),
        as_candidate(lambda current, pair: cb.compare(current, [cb.Alternative("new", pair)])),
    ):
        with pytest.raises(ValueError, match=message):
            function(*build(spoil(name, index, value)))


@pytest.mark.parametrize(("name", "index", "value", "message"), FAULTS)
def test_constants_are_checked_inside_jit(name, index, value, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: cb.evaluate(*build(spoil(name, index, value))))


@cache
def traced_results():
    """For good input and then for each fault, in one batch."""

    def results(arrays):
        def lower(policy, discount):
            return as_candidate(cb.certify)(
                *build(arrays | {"policy": policy, "discount": discount})
            ).lower

        mdp, pair = build(arrays)
        certificate = as_candidate(cb.bounds.coupled)(mdp, pair)
        value, gradient = jax.value_and_grad(lower, (0, 1))(arrays["policy"], arrays["discount"])
        flags = cb.evaluate(mdp, pair).valid, certificate.applies
        uppers = -value, -certificate.lower, certificate.upper, cb.lipschitz.reward(mdp, pair)
        return (
            jnp.stack(flags),
            jnp.stack([*uppers, as_candidate(cb.occupancy_shift.coupled)(mdp, pair)]),
            gradient,
        )

    batch = [GOOD] + [spoil(*fault[:3]) for fault in FAULTS]
    return jax.jit(jax.vmap(results))(jax.tree.map(lambda *x: np.stack(x), *batch))


def test_traced_faults_claim_nothing_and_leave_their_batch_alone():
    flags, uppers, gradient = traced_results()
    assert flags[0].all() and np.isfinite(uppers[0]).all()
    assert not flags[1:].any() and (uppers[1:] == np.inf).all()
    chex.assert_tree_all_finite(gradient)


def test_a_reward_function_that_is_not_finite_where_the_candidate_goes():
    mdp = cb.ConfMDP(lambda s, a, s_next: 1 / (s_next - 1), 0.5, GOOD["initial"])
    pair = build(GOOD)[1]
    current, candidate = cb.evaluate(mdp, pair), build(spoil("next_state", (2, 0, 1), 1))[1]
    with pytest.raises(ValueError, match="reward is inf at state 2, action 0"):
        cb.advantages(current, candidate)
    assert not jax.jit(cb.advantages)(current, candidate).valid


MDP, PAIR = build(GOOD)
DENSE = np.full((3, 2, 3), 1 / 3)
THIRDS, LINE = GOOD["initial"], MDP.state_metric


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: cb.evaluate(MDP, cb.Pair(PAIR.policy.T, DENSE)),
            r"policy must have shape \[S, A\] = \(3, 2\)",
        ),
        (
            lambda: cb.evaluate(MDP, cb.Pair(PAIR.policy, DENSE.swapaxes(0, 1))),
            r"config must have shape \[S, A, S\]",
        ),
        (lambda: cb.evaluate(MDP, cb.Pair(PAIR.policy[None], DENSE)), "certify_batch"),
        (
            lambda: cb.evaluate(MDP, cb.Pair(PAIR.policy, cb.Sparse(DENSE, DENSE))),
            "must be integers",
        ),
        (
            lambda: cb.evaluate(MDP, cb.Pair(PAIR.policy, cb.Sparse(GOOD["next_state"], DENSE))),
            "two arrays",
        ),
        (lambda: cb.evaluate(MDP, (PAIR.policy, DENSE)), "must be a Pair"),
        (lambda: cb.evaluate(MDP, cb.Pair("greedy", DENSE)), "policy must be an array of numbers"),
        (
            lambda: cb.evaluate(MDP, PAIR, max_iterations=0),
            "max_iterations must be a positive integer",
        ),
        (lambda: cb.certify(PAIR, PAIR), "result of evaluate"),
        (lambda: cb.certify(cb.evaluate(MDP, PAIR), PAIR, lookahead=-1), "lookahead"),
        (lambda: cb.certify(cb.evaluate(MDP, PAIR), PAIR, lookahead=1.5), "lookahead"),
        (lambda: cb.certify(cb.evaluate(MDP, PAIR), PAIR, kernel_lipschitz=-1), "kernel_lipschitz"),
        (
            lambda: cb.certify(cb.evaluate(MDP, PAIR), PAIR, kernel_lipschitz="exact"),
            "kernel_lipschitz",
        ),
        (lambda: cb.certify_batch(cb.evaluate(MDP, PAIR), PAIR), "one leading axis"),
        (
            lambda: cb.tightness(cb.evaluate(MDP, PAIR), PAIR, sizes=[2.0]),
            r"sizes must be .* \[0, 1\]",
        ),
        (
            lambda: cb.compare(cb.evaluate(MDP, PAIR), [cb.Alternative("x", PAIR, np.nan)]),
            "costs of 'x'",
        ),
        (lambda: cb.improve(MDP, lambda _: PAIR, {"rate": 0.5}), "nothing to train"),
        (lambda: cb.improve(MDP, lambda _: PAIR, THIRDS, trainable="policy"), "booleans"),
        (lambda: cb.improve(MDP, lambda _: PAIR, THIRDS, optimizer=len), "optax optimiser"),
        (
            lambda: cb.certify_batch(
                cb.evaluate(MDP, PAIR), cb.Pair(np.ones((2, 3, 2), int), DENSE)
            ),
            "sums to 2 at batch index 0",
        ),
        (lambda: cb.falsify(cb.certify, states=0), "states must be a positive integer"),
        (lambda: cb.ConfMDP(GOOD["reward"].T, 0.5, THIRDS), "reward must have shape"),
        (lambda: cb.ConfMDP(THIRDS, [0.5, 0.6], THIRDS), "one problem"),
        (
            lambda: cb.ConfMDP(THIRDS, 0.5, THIRDS, cb.metrics.discrete(4)),
            "state_metric has 4 points",
        ),
        (
            lambda: cb.ConfMDP(GOOD["reward"], 0.5, THIRDS, None, LINE),
            "reward has 2, action_metric has 3",
        ),
        (lambda: cb.ConfMDP(THIRDS, 0.5, THIRDS, np.eye(3)), "must come from confbound.metrics"),
        (lambda: cb.families.tabular(MDP, PAIR, change="all"), "change must be one of"),
        (lambda: cb.families.tabular(MDP, PAIR, support=np.zeros((3, 2, 2))), "leaves the support"),
        (
            lambda: cb.families.mixture(MDP, PAIR.policy, [DENSE, DENSE], [0.5, 0.6]),
            "weights sums to 1.1",
        ),
        (lambda: cb.wasserstein(THIRDS, [0.5, 0.5], LINE), "q has shape"),
        (lambda: cb.wasserstein(THIRDS, [0.5, 0.6, -0.1], LINE), "q is -0.1 at point 2"),
        (lambda: cb.sinkhorn_divergence(THIRDS, THIRDS, LINE, epsilon=0), "epsilon"),
        (lambda: cb.lipschitz.seminorm([0, np.nan, 1], LINE), "not finite at point 1"),
        (lambda: cb.lipschitz.value_bounds(1.0, 1, 1, 1), "discount must be"),
        (lambda: cb.lipschitz.value_bounds(0.5, -1, 1, 1), "reward must be non-negative"),
        (lambda: cb.metrics.discrete(0), "positive integer"),
        (lambda: cb.metrics.grid((2, 2), 0.0), "spacing must be positive"),
        (lambda: cb.metrics.euclidean([[0, 1], [2, 2], [0, 1]]), "points 0 and 2 coincide"),
        (lambda: cb.metrics.graph(3, [(0, 1)]), "not connected.*0 to 2"),
        (lambda: cb.metrics.graph(3, [(0, 1), (1, 3)]), "points are 0 to 2"),
        (lambda: cb.metrics.graph(2, [(0, 1)], [-1.0]), "lengths must be positive"),
        (lambda: cb.metrics.matrix([[0, 1, 3], [1, 0, 1], [3, 1, 0]]), "triangle inequality"),
        (lambda: cb.metrics.matrix([[0, 1, 1], [2, 0, 1], [1, 1, 0]]), "not symmetric"),
        (lambda: cb.metrics.matrix(np.zeros((3, 3))), "not positive"),
        (lambda: cb.metrics.matrix(np.ones((3, 3))), "diagonal"),
    ],
)
def test_wrong_shapes_and_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("build_metric", "good", "bad"),
    [
        (cb.metrics.matrix, 1 - np.eye(3), [[0, 1, 3], [1, 0, 1], [3, 1, 0]]),
        (cb.metrics.euclidean, np.eye(3), np.ones((3, 3))),
        (partial(cb.metrics.graph, 3), [(0, 1), (1, 2)], [(0, 1), (1, 0)]),
        (partial(cb.metrics.graph, 3), [(0, 1), (1, 2)], [(0, 1), (1, 5)]),
        (partial(cb.metrics.grid, (3,)), 1.0, np.nan),
    ],
)
def test_a_traced_non_metric_gives_an_infinite_constant(build_metric, good, bad):
    constants = jax.jit(jax.vmap(lambda x: cb.lipschitz.seminorm(GOOD["points"], build_metric(x))))
    assert np.isfinite(constants(np.array([good, bad]))).tolist() == [True, False]


def test_traced_non_distributions_give_the_whole_half_line():
    lower, upper = jax.jit(cb.wasserstein)(
        np.array([[1, 0, 0], [np.nan, 0, 1], [2, -1, 0]]), THIRDS, LINE
    )
    np.testing.assert_allclose([lower, upper], [[1, 0, 0], [1, np.inf, np.inf]])

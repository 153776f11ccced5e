"""Large sparse chains: the choice of solver, KLU inside and outside `jit`, and padding."""

import gc
import weakref
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.model import Chain, backup, push
from confbound.numerics import remembered
from confbound.values import _klu, _linear, _solve, _sparse, baseline_of
from tests import oracle

STATES = 700


def shuffled_ring(seed=0, kind="episodic", states=STATES):
    """A slow walk on a ring whose states are numbered at random. Rows repeat successors."""
    random = np.random.default_rng(seed)
    name = np.random.default_rng(0).permutation(states)
    place = np.argsort(name)
    hops = name[(place[:, None, None] + np.array([[-1, 0, 3], [1, 1, -2]])) % states]
    config = cb.Sparse(hops, random.dirichlet(np.ones(3), (states, 2)))
    pair = cb.Pair(random.dirichlet(np.ones(2), states), config)
    options = {
        "episodic": {"discount": 1, "terminal": place % 100 == 50},
        "discounted": {"discount": 0.99},
        "average": {"discount": 1, "average": True},
    }
    return cb.ConfMDP(np.cos(place), initial=place == 0, **options[kind]), pair


def exact_return(mdp, pair):
    if not mdp.average:
        return np.asarray(mdp.initial) @ oracle.solve(mdp, pair).v
    kernel = np.einsum("sa,sat->st", pair.policy, oracle.table(pair.config))
    shares = np.linalg.solve((np.eye(len(kernel)) - kernel + 1).T, np.ones(len(kernel)))
    return shares @ np.asarray(mdp.reward)


def with_rows(pair, rows):
    return cb.Pair(pair.policy, cb.Sparse(pair.config.next_state, rows))


@jax.jit
def traced(mdp, pair):
    """The return, the solver and the gradient, with the successors unknown until it runs."""

    def expected_return(rows):
        found = cb.evaluate(mdp, with_rows(pair, rows))
        return found.expected_return, found

    gradient, found = jax.grad(expected_return, has_aux=True)(pair.config.probability)
    return found, gradient


@pytest.mark.parametrize("kind", ["episodic", "discounted", "average"])
def test_a_slow_chain_is_factorised_however_its_states_are_numbered(kind):
    mdp, pair = shuffled_ring(kind=kind)
    found = cb.evaluate(mdp, pair)
    assert found.solver.name == "sparse LU"
    assert abs(found.expected_return - exact_return(mdp, pair)) <= found.error_bound < 1e-8


@pytest.mark.parametrize("kind", ["episodic", "discounted", "average"])
@pytest.mark.sliced
def test_a_traced_chain_is_factorised_too_and_has_the_right_gradient(kind):
    mdp, pair = shuffled_ring(kind=kind)
    found, gradient = traced(mdp, pair)
    has_klu = jax.default_backend() == "cpu" and not mdp.average
    assert found.solver.name == ("sparse LU" if has_klu else "iteration")
    # Where an iteration stalls depends on the order of its sums, which varies on an accelerator.
    most = 1e-8 if jax.default_backend() == "cpu" else 1e-5
    assert abs(found.expected_return - exact_return(mdp, pair)) <= found.error_bound < most
    np.testing.assert_allclose(found.occupancy, cb.evaluate(mdp, pair).occupancy, atol=most / 1000)
    rows = pair.config.probability
    direction = oracle.tangent_to(rows)
    slope = oracle.central_difference(
        lambda x: exact_return(mdp, with_rows(pair, x)), rows, direction
    )
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-7)


@pytest.mark.slow
@pytest.mark.optimised
def test_an_average_rewards_iteration_outlasts_a_failed_round():
    """Without retries, about one ring in 16 ends far from its solution. Rounding decides which."""
    error_bound = jax.jit(lambda mdp, pair: cb.evaluate(mdp, pair).error_bound)
    assert max(error_bound(*shuffled_ring(seed, "average")) for seed in range(64)) < 1e-8


@pytest.mark.parametrize(("start", "rounds"), [(0.0, 5), (2.0**44, 1)])
def test_a_failed_round_is_retried_four_times_unless_rounding_explains_it(start, rounds):
    """Nothing solves 0x = 1. Each sweep adds 1 to x, and a round has 100, after a first sweep."""
    options = {"transposed": False, "limit": 10_000, "depth": 0, "slack": 0}
    found = _linear.iterate(lambda x: 0 * x, jnp.ones(1), jnp.full(1, start), **options)
    assert found[0] - start == 1 + 100 * rounds


@pytest.mark.slow
def test_a_chain_is_not_factorised_on_the_host_if_jax_has_no_cpu(monkeypatch):
    monkeypatch.setattr(_sparse, "Factors", None)
    monkeypatch.setattr(_klu, "backends", lambda: {"cuda": None})
    mdp, pair = shuffled_ring(7, "discounted")
    found = cb.evaluate(mdp, pair)
    assert abs(found.expected_return - exact_return(mdp, pair)) <= found.error_bound < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["episodic", "discounted"])
def test_an_accelerators_branch_sweeps_the_graph_and_eliminates_a_band(kind, monkeypatch):
    mdp, pair = shuffled_ring(kind=kind)
    hops = (np.arange(STATES)[:, None, None] + np.array([[-1, 0, 3], [1, 1, -2]])) % STATES
    banded = cb.Pair(pair.policy, cb.Sparse(hops, pair.config.probability))
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, cpu: default(*x))
    jax.clear_caches()
    try:
        for each, solver in (banded, "block elimination"), (pair, "iteration"):
            found, _ = traced(mdp, each)
            assert found.solver.name == solver
            assert abs(found.expected_return - exact_return(mdp, each)) <= found.error_bound < 1e-6
    finally:
        jax.clear_caches()


def test_a_concrete_chain_is_factorised_under_a_transformation_too():
    mdp, pair = shuffled_ring(5)
    slope = jax.grad(lambda weight: weight * cb.evaluate(mdp, pair).expected_return)(1.0)
    assert slope == pytest.approx(exact_return(mdp, pair))


def test_the_root_of_a_long_queue_does_not_fill_the_factors(monkeypatch):
    """Its column is full. As a row, KLU would pivot on it, and take quadratic time."""
    analyse = Mock(wraps=_klu.Analysis)
    monkeypatch.setattr(_sparse, "_analysis", analyse)
    cb.evaluate(*shuffled_ring(6, "average"))
    assert analyse.call_args.kwargs == {"flipped": False}


@pytest.mark.slow
def test_an_empty_batch_has_no_returns():
    mdp, pair = shuffled_ring()
    each = jax.vmap(lambda rows: cb.evaluate(mdp, with_rows(pair, rows)).expected_return)
    assert jax.eval_shape(each, jnp.zeros((0, STATES, 2, 3))).shape == (0,)


def test_nothing_is_remembered_from_under_a_mesh():
    recall, x = remembered(lambda x: x + 1), jnp.ones(2)
    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        under_mesh = recall(x)
    assert recall(x) is not under_mesh


def test_a_random_graph_is_iterated_and_never_factorised(monkeypatch):
    mdp, pair = shuffled_ring()
    hops = np.random.default_rng(1).integers(STATES, size=(STATES, 2, 3))
    pair = cb.Pair(pair.policy, cb.Sparse(hops, pair.config.probability))
    monkeypatch.setattr(_sparse, "Factors", None)
    for found in cb.evaluate(mdp, pair), traced(mdp, pair)[0]:
        assert found.solver.name == "iteration"
        assert abs(found.expected_return - exact_return(mdp, pair)) <= found.error_bound < 1e-8


def test_a_random_graph_is_not_even_analysed_if_every_state_mostly_stays(monkeypatch):
    hops = np.random.default_rng(1).integers(STATES, size=(STATES, 1, 5))
    hops[:, 0, 0] = np.arange(STATES)
    lazy = cb.Sparse(hops, np.broadcast_to([0.8, 0.05, 0.05, 0.05, 0.05], hops.shape))
    monkeypatch.setattr(_sparse, "_analysis", None)
    assert _sparse._sparse_factors(lazy, np.ones((STATES, 1)), np.array(0.99), None, None) is None


def test_a_slow_graph_that_would_fill_in_is_not_factorised():
    """Nearly all of the probability goes round a ring, and the rest anywhere."""
    states = 4000
    random = np.random.default_rng(0)
    hops = random.integers(states, size=(states, 1, 4))
    hops[:, 0, 0] = (np.arange(states) + 1) % states
    rows = np.broadcast_to([0.97, 0.01, 0.01, 0.01], hops.shape)
    chain = Chain(np.ones((states, 1)), cb.Sparse(hops, rows), 4, 4)
    assert _sparse._sparse_factors(chain.config, chain.policy, np.array(0.99), None, None) is None
    ring = cb.Sparse(hops[..., :1], np.ones((states, 1, 1)))
    assert _sparse._sparse_factors(ring, chain.policy, np.array(0.99), None, None) is not None


def test_a_chain_that_all_but_never_ends_is_not_certified_and_raises_no_error():
    """Each step towards the end is taken half of the time, and any other starts again."""
    line = np.arange(STATES)
    hops = np.stack([np.minimum(line + 1, STATES - 1), 0 * line, line], -1)
    config = cb.Sparse(np.stack([hops, hops], 1), np.broadcast_to([0.5, 0.5, 0], (STATES, 2, 3)))
    mdp = cb.ConfMDP(np.ones(STATES), 1, line == 0, terminal=line == STATES - 1)
    pair = cb.Pair(np.full((STATES, 2), 0.5), config)
    assert traced(mdp, pair)[0].error_bound == np.inf
    with pytest.warns(UserWarning, match="may be off by inf"):
        assert not cb.certify(cb.evaluate(mdp, pair), pair).applies


def test_configurations_on_one_graph_share_its_analysis(monkeypatch):
    run = Mock(wraps=_klu._run)
    monkeypatch.setattr(_klu, "_run", run)
    cb.evaluate(*shuffled_ring(kind="discounted"))
    run.reset_mock()
    for seed in range(3):
        cb.evaluate(*shuffled_ring(seed))
    calls = [call.args[0] for call in run.call_args_list]
    assert (calls.count("analyze"), calls.count("factor_f64")) == (1, 3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("same_graph", [True, False])
def test_a_batch_of_large_chains_is_certified_member_by_member(dtype, same_graph):
    with jax.enable_x64(dtype == np.float64):
        mdp, pair = shuffled_ring()
        others = [shuffled_ring(seed)[1] for seed in (1, 2, 3, 4)]
        if not same_graph:
            anywhere = np.random.default_rng(1).integers(STATES, size=(STATES, 2, 3))
            others[1].policy[:50] = 0, 1
            others[2] = cb.Pair(pair.policy, cb.Sparse(anywhere, pair.config.probability))
        batch = jax.tree.map(lambda *x: np.stack(x), *others)
        found = cb.certify_batch(cb.evaluate(mdp, pair), batch)
    gains = np.array([exact_return(mdp, each) - exact_return(mdp, pair) for each in others])
    assert ((found.lower <= gains) & (gains <= found.upper)).all()
    assert (found.upper - found.lower < (1e-6 if dtype == np.float64 else 2)).all()
    direct = "sparse LU" if jax.default_backend() == "cpu" else "iteration"
    third = direct if same_graph else "iteration"
    assert list(found.details["solver"].name) == [direct, direct, third, direct]


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.cpu_only
def test_a_padded_table_is_applied_without_its_padding(length):
    """Most rows are short, and one fills all of the slots."""
    random = np.random.default_rng(0)
    shape = STATES, 2, 48
    rows = random.random(shape) * (np.arange(48) < length)
    rows[5, 1] = 1
    config = cb.Sparse(random.integers(STATES, size=shape), rows / rows.sum(-1, keepdims=True))
    packed = Chain(None, jax.device_put(config), 48, 48).without_padding().packed
    assert packed.probability.size < 2 * np.count_nonzero(rows)
    values, mass, table = random.random(STATES), random.random(shape[:2]), oracle.table(config)
    np.testing.assert_allclose(backup(packed, values), table @ values)
    np.testing.assert_allclose(push(packed, mass), np.einsum("sa,sat->t", mass, table))


@pytest.mark.parametrize("slots", [37, 48])
def test_a_long_row_is_backed_up_whole(slots):
    random, shape = np.random.default_rng(0), (5, 2, slots)
    config = cb.Sparse(random.integers(5, size=shape), random.dirichlet(np.ones(slots), (5, 2)))
    values = random.random(5)
    np.testing.assert_allclose(backup(config, values), oracle.table(config) @ values)


def test_a_policy_that_is_randomised_in_few_states_is_solved_on_its_own_rows(monkeypatch):
    random, shape = np.random.default_rng(0), (STATES, 4, 3)
    config = cb.Sparse(random.integers(STATES, size=shape), random.dirichlet(np.ones(3), shape[:2]))
    policy = np.eye(4)[random.integers(4, size=STATES)]
    policy[:9] = 0.25
    mdp = cb.ConfMDP(random.random(shape[:2]), 0.9, np.full(STATES, 1 / STATES))
    solve = Mock(wraps=_solve._solve_in_jax)
    monkeypatch.setattr(_solve, "_solve_in_jax", solve)
    monkeypatch.setattr(_solve, "_LEAST_LARGE_SLOTS", 0)
    found, kernel = cb.evaluate(mdp, cb.Pair(policy, config)), oracle.table(config)
    assert np.count_nonzero(solve.call_args.args[0].chain.packed.probability) == 3 * (STATES + 27)
    matrix = np.eye(STATES) - 0.9 * np.einsum("sa,sat->st", policy, kernel)
    np.testing.assert_allclose(found.v, np.linalg.solve(matrix, (policy * mdp.reward).sum(1)))
    np.testing.assert_allclose(found.occupancy, np.linalg.solve(matrix.T, 0.1 * mdp.initial))


def test_a_padded_model_is_improved_and_its_evaluation_keeps_its_structure():
    mdp, pair = shuffled_ring()
    config = jax.tree.map(lambda x: np.pad(x, [(0, 0), (0, 0), (0, 45)]), pair.config)
    padded = cb.Pair(pair.policy, config)
    assert baseline_of(cb.evaluate(mdp, padded)).chain.packed is None
    costly = cb.ConfMDP(mdp.reward - 2, 1, mdp.initial, terminal=mdp.terminal)
    result = cb.improve(costly, *cb.families.tabular(costly, padded, change="policy"))
    gain = exact_return(costly, result.pair) - exact_return(costly, pair)
    assert 0 < (1 - 1e-8) * gain < result.certified.sum() <= gain
    assert result.policy_gap < 1e-5 * gain


def test_a_result_is_remembered_for_the_same_arrays_and_freed_with_them():
    function = Mock(side_effect=lambda x, y: x + y.sum())
    recall = remembered(function)
    x = jnp.arange(3.0)
    result = recall(x, np.ones(2))
    assert recall(x, np.ones(2)) is result
    assert recall(x, np.zeros(2)).tolist() == [0, 1, 2]
    assert recall(x + 1, np.zeros(2)).tolist() == [1, 2, 3]
    recall(x, np.ones(2)).delete()
    kept = weakref.ref(recall(x, np.ones(2)))
    assert kept().tolist() == [2, 3, 4]
    del x
    function.reset_mock()
    gc.collect()
    assert kept() is None


def test_what_a_reward_function_pays_is_not_remembered():
    pair = jax.device_put(cb.Pair(np.ones((2, 1)), np.full((2, 1, 2), 0.5)))
    wage = jax.new_ref(jnp.ones(()))
    mdp = cb.ConfMDP(lambda s, a, s_next: wage[...] + 0 * s, 1, [1, 0], terminal=[False, True])
    assert cb.evaluate(mdp, pair).expected_return == pytest.approx(2)
    wage[...] = 3.0
    assert cb.evaluate(mdp, pair).expected_return == pytest.approx(6)

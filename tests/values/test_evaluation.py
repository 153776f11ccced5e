import math
import re
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.values import _evaluation, baseline_of, evaluate_quietly
from confbound.values._linear import dense_lu
from tests import oracle


@pytest.mark.parametrize("axes", [1, 2, 3, "function"])
def test_every_form_of_reward_gives_numpys_values(axes):
    mdp, pair, _ = oracle.random_step(0, roughness=1)
    table = mdp.reward[(slice(None),) * 3 if axes == "function" else (..., *(0,) * (3 - axes))]
    reward = (lambda s, a, s_next: table[s, a, s_next]) if axes == "function" else table
    current = jax.jit(cb.evaluate)(cb.ConfMDP(reward, 0.9, mdp.initial), pair)
    exact = oracle.solve(cb.ConfMDP(table, 0.9, mdp.initial), pair)
    for name in ("v", "q", "u", "occupancy"):
        np.testing.assert_allclose(getattr(current, name), getattr(exact, name), atol=1e-12)
    assert current.valid and current.expected_return == pytest.approx(exact.J)


@pytest.mark.parametrize("max_iterations", [None, 1000])
def test_implicit_derivatives_match_finite_differences(max_iterations):
    mdp, pair, _ = oracle.random_step(1, roughness=1)
    probe = np.arange(oracle.STATES)

    def summary(solve, point):
        pair, reward, discount = point
        result = solve(cb.ConfMDP(reward, discount, mdp.initial), pair)
        return probe @ result.occupancy + probe @ result.v + result.q[0, 1]

    def ours(point):
        return summary(lambda *x: cb.evaluate(*x, max_iterations=max_iterations), point)

    point = pair, mdp.reward, mdp.discount
    direction = oracle.tangent_to(pair), jnp.cos(mdp.reward), jnp.array(0.1, float)
    expected = oracle.central_difference(lambda x: summary(oracle.solve, x), point, direction)
    gradient, (_, slope) = jax.jit(
        lambda x: (jax.grad(ours)(x), jax.jvp(ours, (x,), (direction,)))
    )(point)
    assert oracle.inner(gradient, direction) == pytest.approx(expected, rel=1e-6)
    assert slope == pytest.approx(expected, rel=1e-6)


def test_the_gradient_needs_no_jit():
    def value(reward):
        return cb.evaluate(cb.ConfMDP(reward, 0.75, [1]), cb.Pair([0], [[[1]]])).expected_return

    assert jax.grad(value)(np.ones(1)) == pytest.approx(4)


def test_rows_within_the_tolerance_stand_for_their_normalised_selves():
    mdp, pair, candidate = oracle.random_step(2, discount=0.9999)
    heavy = jax.tree.map(lambda x: x * (1 + 9e-6), pair)
    current = cb.evaluate(mdp, heavy)
    assert current.expected_return == pytest.approx(oracle.solve(mdp, pair).J, rel=1e-9)
    certificate = cb.certify(current, jax.tree.map(lambda x: x * (1 - 9e-6), candidate))
    assert certificate.estimate == pytest.approx(oracle.improvement(mdp, pair, candidate), rel=1e-7)


def test_results_follow_the_input_dtype_and_a_wider_candidate_widens_them():
    mdp, pair, candidate = oracle.random_step(3)
    narrow_pair = jax.tree.map(np.float32, pair)
    narrow = cb.ConfMDP(np.float32(mdp.reward), 0.9, np.float32(mdp.initial), mdp.state_metric)
    current = cb.evaluate(narrow, narrow_pair)
    assert current.v.dtype == cb.certify(current, narrow_pair).lower.dtype == np.float32
    wide = cb.certify(current, candidate)
    assert wide.lower.dtype == np.float64
    assert wide.lower <= oracle.improvement(narrow, narrow_pair, candidate) <= wide.upper


def test_a_slow_chain_in_float32_warns_and_states_its_error():
    states = np.arange(600)
    hops = np.clip(states[:, None, None] + np.array([-1, 0, 1]), 0, states[-1])
    walk = cb.Sparse(hops, np.broadcast_to(np.float32([0.25, 0.5, 0.25]), hops.shape))
    mdp = cb.ConfMDP(np.float32(states / 600), np.float32(0.9999), np.float32(states == 0))
    pair = cb.Pair(np.ones((600, 1), "f"), walk)
    with pytest.warns(UserWarning, match="may be off by .*jax_enable_x64"):
        current = cb.evaluate(mdp, pair)
    exact = oracle.solve(mdp, pair).v
    assert 0 < np.abs(current.v - exact).max() <= current.error_bound < 0.1 * exact.max()


def test_the_error_bound_covers_a_solve_that_was_cut_short():
    mdp, pair, _ = oracle.random_step(1, roughness=1)
    current = cb.evaluate(mdp, pair, max_iterations=1)
    error = np.abs(current.v - oracle.solve(mdp, pair).v).max()
    assert 1e-3 < error <= current.error_bound
    assert cb.evaluate(mdp, pair).error_bound < 1e-11


def test_the_result_names_its_solver():
    mdp, pair, candidate = oracle.random_step(1)
    direct, cut = cb.evaluate(mdp, pair), cb.evaluate(mdp, pair, max_iterations=1)
    assert (direct.solver.name, str(cut.solver)) == ("dense LU", "iteration")
    assert cb.certify(direct, candidate).details["solver"].name == "dense LU"
    both = jax.tree.map(lambda *x: np.stack(x), direct.solver, cut.solver)
    assert both.name.tolist() == ["dense LU", "iteration"]


def test_a_configuration_is_checked_once_unless_it_or_the_problem_is_another(monkeypatch):
    mdp, pair, candidate = oracle.random_step(1, roughness=1)
    other_mdp, _, _ = oracle.random_step(2)
    current = cb.evaluate(mdp, pair)
    shared = cb.Pair(candidate.policy, current.pair.config)
    check = Mock(wraps=_evaluation.checked_config)
    monkeypatch.setattr(_evaluation, "checked_config", check)
    cb.certify(current, shared)
    for problem, tried, checks in [(mdp, shared, 0), (mdp, candidate, 1), (other_mdp, shared, 2)]:
        found = evaluate_quietly(problem, tried, like=current)
        assert found.valid and check.call_count == checks
        np.testing.assert_allclose(found.q, oracle.solve(problem, tried).q, atol=1e-12)
    doubled = cb.Pair(2 * candidate.policy, current.pair.config)
    assert not evaluate_quietly(mdp, doubled, like=current).valid


def test_a_forbidden_action_does_not_hide_the_level_of_the_rewards(in_32_bits):
    reward, swap = np.float32([[1e6, 0], [1e6 + 1, 0]]), np.eye(2, dtype="f")[[[1, 1], [0, 0]]]
    available = np.array([[True, False]] * 2)
    mdp = cb.ConfMDP(reward, 0.5, [1, 0], available=available)
    critic = baseline_of(cb.evaluate(mdp, cb.Pair(np.float32([[1, 0]] * 2), swap))).critic
    assert np.diff(critic.values) == pytest.approx(2 / 3, rel=1e-6)


def test_batches_reach_lapack_in_pieces_that_it_does_not_split():
    """Two split batches at once can deadlock on two cores."""
    matrices = np.eye(30) + np.random.default_rng(0).random((3, 7, 30, 30)) / 30
    solve = jax.vmap(jax.vmap(lambda x: dense_lu(x)(x[0], True)))
    expected = np.linalg.solve(matrices.mT, matrices[..., 0, :, None])[..., 0]
    np.testing.assert_allclose(solve(matrices), expected, atol=1e-12)
    program = jax.jit(solve).lower(matrices).as_text()
    batches = re.findall(r"lapack_dgetrf.*: \(tensor<([\dx]*)30x30xf64>", program)
    sizes = [math.prod(map(int, batch.split("x")[:-1])) for batch in batches]
    assert jax.default_backend() != "cpu" or 1 < max(sizes) <= 200_000 / 30**3

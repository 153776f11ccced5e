"""Problems with terminal states, against NumPy and closed forms."""

from functools import partial

import chex
import equinox as eqx
import jax
import numpy as np
import pytest

import confbound as cb
from confbound.numerics import elements_per_row
from tests import oracle

END = np.arange(oracle.STATES) == oracle.STATES - 1
NEAR = partial(cb.certify, lookahead=0)


def random_step(seed, discount=1.0, ending=0.1, size=0.3):
    mdp, *pairs = oracle.random_step(seed, roughness=1, size=size)
    mdp = cb.ConfMDP(mdp.reward, discount, mdp.initial, terminal=END)
    weight = np.where(END, ending, 1)
    return mdp, *(cb.Pair(x.policy, oracle.normalised(x.config * weight)) for x in pairs)


def assert_brackets(certificate, truth, width=1e-9):
    assert certificate.lower <= truth <= certificate.upper < certificate.lower + width


@pytest.mark.parametrize("discount", [1.0, 0.9, 0.0])
@pytest.mark.parametrize("ending", [1, 1e-3])
def test_values_and_certificates_match_numpy(discount, ending):
    mdp, pair, candidate = random_step(0, discount, ending)
    current, exact = cb.evaluate(mdp, pair), oracle.solve(mdp, pair)
    visits = ~END * np.linalg.solve(np.eye(5) - discount * exact.kernel.T, mdp.initial)
    np.testing.assert_allclose(current.v, exact.v, rtol=1e-10)
    np.testing.assert_allclose(current.q, exact.q, rtol=1e-10)
    np.testing.assert_allclose(current.occupancy * current.expected_steps, visits, rtol=1e-10)
    assert abs(current.expected_return - exact.J) <= current.error_bound < 1e-6
    truth = oracle.improvement(mdp, pair, candidate)
    assert_brackets(cb.certify(current, candidate), truth, 1e-9 / ending)


def test_the_rows_of_terminal_states_are_ignored():
    mdp, pair, candidate = random_step(1)
    expected = cb.certify(cb.evaluate(mdp, pair), candidate).lower
    for junk in (0.0, np.nan):

        def spoiled(rows, junk=junk):
            return np.where(np.expand_dims(END, tuple(range(1, rows.ndim))), junk, rows)

        available = ~END[:, None].repeat(3, 1)
        odd = cb.ConfMDP(spoiled(mdp.reward), 1, mdp.initial, available=available, terminal=END)
        old, new = jax.tree.map(spoiled, (pair, candidate))
        assert cb.certify(cb.evaluate(odd, old), new).lower == pytest.approx(expected)
        copied = jax.tree.map(jax.numpy.array, cb.evaluate(odd, old))
        assert jax.jit(cb.advantages)(copied, new).valid
        assert cb.evaluate(odd, cb.Pair([0, 0, 0, 0, -1], old.config)).valid
        family, params = cb.families.tabular(odd, old)
        np.testing.assert_allclose(family(params).config[:-1], pair.config[:-1])
    with pytest.raises(ValueError, match="sums to 0 at state 4.*mark the state with `terminal`"):
        cb.evaluate(cb.ConfMDP(mdp.reward, 0.9, mdp.initial), jax.tree.map(np.nan_to_num, old))


def test_lookahead_narrows_the_interval_of_a_small_step():
    mdp, pair, candidate = random_step(2, size=0.001)
    current, truth = cb.evaluate(mdp, pair), oracle.improvement(mdp, pair, candidate)
    none, some = NEAR(current, candidate), cb.certify(current, candidate, lookahead=4)
    assert none.lower < some.lower <= truth <= some.upper < none.upper
    assert none.penalty < abs(truth)


@pytest.mark.parametrize("bound", [cb.certify, NEAR])
def test_gradients(bound):
    mdp, pair, candidate = random_step(3, size=0.02)
    current, direction = cb.evaluate(mdp, pair), oracle.tangent_to(pair)
    lower = jax.jit(jax.value_and_grad(lambda x: bound(current, x).lower))
    expected = oracle.central_difference(lambda x: lower(x)[0], candidate, direction)
    assert oracle.inner(lower(candidate)[1], direction) == pytest.approx(expected, rel=1e-4)
    expected = oracle.central_difference(lambda x: oracle.solve(mdp, x).J, pair, direction)
    assert oracle.inner(lower(pair)[1], direction) == pytest.approx(expected, rel=1e-6)
    staying = np.broadcast_to(np.eye(5)[:, None], (5, 3, 5))
    for config in (staying, np.nan * staying):
        value, gradient = lower(cb.Pair(pair.policy, config))
        assert value == -np.inf
        chex.assert_tree_all_finite(gradient)


def test_the_gradient_of_an_evaluation():
    mdp, pair, _ = random_step(4)
    direction = oracle.tangent_to(pair)
    gradient = jax.jit(jax.grad(lambda x: cb.evaluate(mdp, x).expected_return))(pair)
    expected = oracle.central_difference(lambda x: oracle.solve(mdp, x).J, pair, direction)
    assert oracle.inner(gradient, direction) == pytest.approx(expected, rel=1e-6)


# A corridor that costs 1 a step. The actions go on, stay, and jump to state 3, which is a detour.
CORRIDOR = np.eye(5)[[[1, 0, 3], [2, 1, 3], [4, 2, 3], [4, 3, 3], [4, 4, 4]]]
COSTS = cb.ConfMDP(-np.ones((5, 3, 5)), 1, np.arange(5) == 0, terminal=END)


def walking(*actions):
    return cb.Pair(np.eye(3)[[*actions, 0]], CORRIDOR)


def test_a_current_pair_that_may_never_end_is_named():
    with pytest.raises(ValueError, match="never end: it can reach state 1, and is trapped"):
        cb.evaluate(
            COSTS,
            cb.Pair(
                walking(0, 1, 0, 0).policy + [[-0.5, 0, 0.5]] * (np.arange(5) == 0)[:, None],
                CORRIDOR,
            ),
        )
    with pytest.raises(ValueError, match="trapped"):
        jax.eval_shape(lambda: cb.evaluate(COSTS, walking(0, 1, 0, 0)))
    traced = jax.jit(cb.evaluate)(COSTS, walking(0, 1, 0, 0))
    assert not traced.valid and not cb.certify(traced, walking(0, 0, 0, 0)).applies


def test_traps_count_only_if_they_can_be_reached():
    current = cb.evaluate(COSTS, walking(0, 0, 0, 1))
    assert current.v.tolist() == [-3, -2, -1, 0, 0]
    assert_brackets(cb.certify(current, walking(2, 1, 1, 0)), 1)
    assert_brackets(cb.certify(current, walking(0, 2, 1, 0)), 0)
    trapped = cb.certify(current, walking(2, 0, 0, 1))
    assert not (trapped.applies or trapped.details["ends"]) and trapped.upper == np.inf


def test_a_trap_whose_chance_underflows_still_counts():
    policy, config = walking(0, 0, 0, 1).policy, CORRIDOR.copy()
    policy[0, 2], config[0, 2] = 1e-200, [0, 1, 0, 1e-200, 0]
    current = cb.evaluate(COSTS, walking(0, 0, 0, 0))
    assert not cb.certify(current, cb.Pair(policy, config)).applies


def test_a_batch_with_a_candidate_that_never_ends():
    current = cb.evaluate(COSTS, walking(0, 0, 0, 0))
    choices = np.array([[2, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 2, 0, 0]])
    batch = cb.certify_batch(current, cb.Pair(choices, current.pair.config))
    np.testing.assert_allclose(batch.lower, [1, -np.inf, -1])


def test_a_cost_for_each_step_is_paid_until_the_candidate_ends():
    current = cb.evaluate(COSTS, walking(0, 0, 0, 0))
    ranking = cb.compare(
        current,
        [
            cb.Alternative("never", walking(1, 0, 0, 0), per_step_cost=-1),
            cb.Alternative("jump", walking(2, 0, 0, 0), 0.125, per_step_cost=0.25),
        ],
    )
    assert_brackets(ranking["jump"], 1 - 0.125 - 2 * 0.25)
    assert list(ranking) == ["jump", "never"] and not ranking["never"].applies


def test_an_episode_may_be_over_before_it_starts():
    over = eqx.tree_at(lambda mdp: mdp.initial, COSTS, 1.0 * END)
    current = cb.evaluate(over, walking(1, 1, 1, 1))
    assert (current.expected_return, current.expected_steps) == (0, 0)
    assert_brackets(cb.certify(current, walking(0, 0, 0, 0)), 0)


def test_the_papers_bounds_do_not_apply():
    current, candidate = cb.evaluate(COSTS, walking(0, 0, 0, 0)), walking(2, 0, 0, 0)
    assert not any(getattr(cb.bounds, x)(current, candidate).applies for x in cb.bounds.__all__)
    assert cb.occupancy_shift.coupled(current, candidate) == np.inf
    study = cb.tightness(current, walking(1, 0, 0, 0), bounds={}, sizes=[0.5, 1])
    np.testing.assert_allclose(study.improvement, [-1, np.nan])


@pytest.mark.slow
def test_improve_mends_a_trap_to_use_it_and_never_takes_a_loop_that_pays():
    family, params = cb.families.tabular(COSTS, walking(0, 0, 0, 1), change="policy")
    result = cb.improve(COSTS, family, params)
    assert result.returns[[0, -1]].tolist() == [-3, -2] and 0 <= result.policy_gap < 1e-9

    paying = eqx.tree_at(lambda mdp: mdp.reward, COSTS, COSTS.reward.at[1, 1].set(1))
    result = cb.improve(paying, family, params)
    assert result.returns[-1] > 100 and result.policy_gap == np.inf
    assert result.pair.policy[1, 1] < 1


def test_the_gap_before_any_update_is_that_of_the_best_policy():
    family, params = cb.families.tabular(COSTS, walking(0, 0, 2, 0), change="policy")
    assert 2 <= cb.improve(COSTS, family, params, max_updates=0).policy_gap < 2 + 1e-9


def test_a_long_sparse_walk_has_the_gamblers_duration():
    """From the middle of n states, a fair walk takes n²/4 steps. An unfair one is known too."""
    states = np.arange(601)
    hops = (states[:, None, None] + np.array([-1, 1])).repeat(2, 1)
    walk = cb.Sparse(hops, np.broadcast_to([[0.5, 0.5], [0.499, 0.501]], hops.shape))
    mdp = cb.ConfMDP(-np.ones(601), 1, states == 300, terminal=states % 600 == 0)
    current = cb.evaluate(mdp, cb.Pair(0 * states, walk))
    assert current.expected_steps == pytest.approx(90_000)
    duration = 300 / 0.002 * np.tanh(150 * np.log(0.501 / 0.499))
    assert_brackets(cb.certify(current, cb.Pair(1 + 0 * states, walk)), 90_000 - duration, 1e-2)


def test_without_a_kernel_constant_a_candidate_needs_no_square_array():
    problem = cb.problems.thermostat()
    mdp = cb.ConfMDP(problem.mdp.reward, 1, problem.mdp.initial, terminal=np.arange(101) > 10)
    current = cb.evaluate(mdp, problem.pair)

    def judge(policy):
        return cb.certify(current, cb.Pair(policy, problem.pair.config), kernel_lipschitz=None)

    assert elements_per_row(jax.vmap(judge), problem.pair.policy[None]) < 101 * 101 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terminal": None}, r"must be in \[0, 1\) .* mark the states .* `terminal`"),
        ({"discount": 1.01}, r"must be in \[0, 1\] "),
        ({"terminal": [4]}, "only true and false. For a list of states"),
        ({"terminal": [True]}, r"terminal must be booleans \[S\] with S = 5"),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {"reward": np.zeros(5), "discount": 1, "initial": END, "terminal": END}
    with pytest.raises(ValueError, match=message):
        cb.ConfMDP(**arguments | options)

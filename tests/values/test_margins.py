"""Float64 input is stored as float32, but certificates are about the numbers that were given."""

import json

import jax
import numpy as np
import pytest

import confbound as cb
from confbound.optimize._policy_gap import policy_gap
from confbound.values import evaluate_quietly
from tests import oracle
from tests.single import UNIT, wide

pytestmark = pytest.mark.usefixtures("in_32_bits")

STAY = np.ones((1, 2, 1))
FIRST, SECOND = cb.Pair([0], STAY), cb.Pair([1], STAY)
# Float32 rounds the first of these down to a million, and the second up by as much.
BELOW, ABOVE = 1e6 + 0.031, 1e6 + 0.032


def holds(certificate, truth):
    return bool(((wide(certificate.lower) <= truth) & (truth <= wide(certificate.upper))).all())


def assert_needs_storage(certificate, truth):
    """The interval holds the truth, and would not without the term for storage."""
    rest = wide(certificate.penalty) - wide(certificate.details["terms"].storage)
    assert holds(certificate, truth) and abs(wide(certificate.estimate) - truth) > rest


def switch(mdp, bound=cb.certify):
    return bound(cb.evaluate(mdp, FIRST), SECOND)


@pytest.mark.optimised
def test_rewards_on_a_cycle_whose_order_float32_reverses():
    reward = 1e6 + np.array([[0.031, 0.032], [0.020, 0], [100, 100]])
    moves = np.eye(3)[[[1, 1], [0, 0], [2, 2]]]
    current = cb.evaluate(cb.ConfMDP(reward, 0.9, [1, 0, 0]), cb.Pair([0, 0, 0], moves))
    certificate = cb.certify(current, cb.Pair([1, 1, 0], moves))
    assert_needs_storage(certificate, (0.001 - 0.9 * 0.02) / (1 - 0.81))


def robust(current, candidate):
    return cb.robust.certify(current, candidate, uncertainty=cb.robust.Uncertainty(relative=0.0))


@pytest.mark.parametrize("bound", [cb.certify, cb.bounds.coupled, robust])
def test_every_bound_pays_for_rounded_rewards(bound):
    assert_needs_storage(switch(cb.ConfMDP([[BELOW, ABOVE]], 0.5, [1]), bound), 0.002)


def test_so_does_the_average_reward():
    assert_needs_storage(switch(cb.ConfMDP([[BELOW, ABOVE]], 1, [1], average=True)), 0.001)


def test_rewards_that_are_rounded_on_another_way_in():
    table = np.array([[BELOW, ABOVE]])
    assert_needs_storage(switch(cb.ConfMDP(lambda *_: table[..., None], 0.5, [1])), 0.002)
    assert_needs_storage(jax.jit(lambda x: switch(cb.ConfMDP(x, 0.5, [1])))(table), 0.002)
    paying = cb.Sparse(np.zeros((1, 2, 1), int), STAY, table[..., None])
    current = cb.evaluate(cb.ConfMDP([0], 0.5, [1]), cb.Pair([0], paying))
    assert_needs_storage(cb.certify(current, cb.Pair([1], paying)), 0.002)


@pytest.mark.optimised
def test_a_discount_near_one():
    mdp = cb.ConfMDP([[0, 1]], 0.9988, [1])
    certificate = switch(mdp)
    assert_needs_storage(certificate, 1 / 0.0012)
    assert certificate.penalty < 0.03
    assert 1 / 0.0012 <= policy_gap(cb.evaluate(mdp, FIRST)) < 833.4
    reached = cb.evaluate(mdp, SECOND)
    assert 0.01 < abs(wide(reached.expected_return) - 1 / 0.0012) <= reached.error_bound < 0.03


@pytest.mark.sliced
@pytest.mark.parametrize("bound", [cb.certify, robust])
def test_a_constraint_is_kept_under_the_discount_that_was_given(bound):
    """Float32 rounds this discount down, so that the stored model meets the level with room."""
    mdp = cb.ConfMDP([[0, 1]], 0.9988, [1])
    floor = cb.Constraint([-1.0], at_least=-833.33)
    family, params = cb.families.tabular(mdp, FIRST, change="policy")
    result = cb.improve(mdp, family, params, bound=bound, constraints=[floor], max_updates=1)
    assert result.margins.max() <= 833.33 - 1 / 0.0012


@pytest.mark.optimised
@pytest.mark.parametrize("is_built_wide", [False, True])
def test_probabilities_that_float32_cannot_tell_apart(is_built_wide):
    """Both policies are stored as halves. Each is almost half a unit in the last place off."""
    lean = 0.49 * UNIT * np.array([[-1, 1]])
    with jax.enable_x64(is_built_wide):
        mdp = cb.ConfMDP(np.float32([[-1, 1]]), np.float32(0.5), np.float32([1]))
    current = cb.evaluate(mdp, cb.Pair(0.5 - lean, STAY))
    certificate = cb.certify(current, cb.Pair(0.5 + lean, STAY))
    assert certificate.details["terms"].storage >= 8 * 0.49 * UNIT


def test_numbers_that_float32_holds_exactly_cost_nothing_for_their_level():
    plain, shifted = (switch(cb.ConfMDP([[x, x + 1.0]], 0.5, [1])) for x in (0, 1e6))
    assert holds(shifted, 2) and shifted.penalty <= 1.01 * plain.penalty


def test_a_huge_reward_that_is_never_paid_costs_nothing():
    mdp = cb.ConfMDP([[0.1, 1.1, -1e30]], 0.5, [1], available=[[True, True, False]])
    stay = np.ones((1, 3, 1))
    certificate = cb.certify(cb.evaluate(mdp, cb.Pair([0], stay)), cb.Pair([1], stay))
    assert holds(certificate, 2) and certificate.penalty < 1e-4


@pytest.mark.parametrize("discount", [0.9, 0.99])
def test_ordinary_float64_input_keeps_tight_intervals(discount):
    random = np.random.default_rng(0)
    for _ in range(10):
        reward, initial = random.normal(size=(5, 3)), random.dirichlet(np.ones(5))
        config = random.dirichlet(np.ones(5), (5, 3))
        pairs = [cb.Pair(random.dirichlet(np.ones(3), 5), config) for _ in range(2)]
        with jax.enable_x64():
            truth = oracle.improvement(cb.ConfMDP(reward, discount, initial), *pairs)
        current = cb.evaluate(cb.ConfMDP(reward, discount, initial), pairs[0])
        certificate = cb.certify(current, pairs[1])
        assert holds(certificate, truth) and certificate.penalty < 1e-4 / (1 - discount)
        assert certificate.details["terms"].storage < 0.2 * certificate.penalty


@pytest.mark.sliced
@pytest.mark.parametrize("leak", [1e-40, 1e-60])
def test_a_way_into_a_trap_that_float32_would_lose(leak):
    mdp = cb.ConfMDP([0, -1, 0], 1, [1, 0, 0], terminal=[False, False, True])
    safe, leaky = (
        cb.Pair([0, 0, 0], np.array([[[0, x, 1]], [[0, 1, 0]], [[0, 0, 1]]])) for x in (0.0, leak)
    )
    assert not cb.certify(cb.evaluate(mdp, safe), leaky).applies


def test_the_least_return_pays_for_the_discount_on_the_level_of_the_rewards():
    """Float32 rounds this discount up, so the stored model earns 13 more than the given one."""
    current = cb.evaluate(cb.ConfMDP([[1000, 1000]], 0.999, [1]), FIRST)
    least = cb.robust.least_return(current, SECOND, cb.robust.Uncertainty(relative=0.0))
    assert 1e6 - 1 < wide(least) <= 1e6


def test_the_policy_gap_pays_for_a_horizon_that_rounding_has_shortened():
    current = evaluate_quietly(cb.ConfMDP([[0, 1]], 0.9999, [1]), FIRST)
    assert 1e4 <= policy_gap(current) < 1e4 + 1


@pytest.mark.slow
def test_so_does_the_policy_gap_with_terminal_states():
    """In float32 the clock's own margin hides this one, so the problem is used in float64."""
    mdp = cb.ConfMDP([[0, 1], [0, 0]], 0.9999, [1, 0], terminal=[False, True])
    with jax.enable_x64():
        stay = cb.Pair([0, 0], np.eye(2)[[[0, 0], [1, 1]]])
        assert 1e4 <= policy_gap(cb.evaluate(mdp, stay)) < 1e4 + 25


@pytest.mark.sliced
@pytest.mark.parametrize("is_function", [False, True])
def test_a_problem_that_was_stored_in_float32_and_is_used_in_float64(is_function):
    """Its start and the table of its reward function stay rounded, however wide the rest is."""
    table = np.array([[0, 0.1 if is_function else 1], [0, 0]])
    reward = jax.tree_util.Partial(lambda x, s, a, _: x[s, a], table) if is_function else table
    initial = [0.5, 0.5] if is_function else [0.1, 0.9]
    mdp = cb.ConfMDP(reward, 0.5, initial)
    with jax.enable_x64():
        stay = np.eye(2)[[[0, 0], [1, 1]]]
        certificate = cb.certify(cb.evaluate(mdp, cb.Pair([0, 0], stay)), cb.Pair([1, 0], stay))
        assert_needs_storage(certificate, 2 * initial[0] * table[0, 1])


def test_a_model_error_that_float32_would_lose_may_still_lead_into_a_trap():
    mdp = cb.ConfMDP([[0, 1], [-1, -1], [0, 0]], 1, [1, 0, 0], terminal=[False, False, True])
    moves = np.eye(3)[[[2, 2], [1, 1], [2, 2]]]
    current = cb.evaluate(mdp, cb.Pair([0, 0, 0], moves))
    error = cb.robust.Uncertainty(total_variation=1e-40)
    assert not cb.robust.certify(current, cb.Pair([1, 0, 0], moves), uncertainty=error).applies


@pytest.mark.parametrize("weight", [1e-40, 1e-60])
def test_so_may_a_start_or_an_upper_limit(weight):
    terminal = [False, False, True]
    moves = np.eye(3)[[[2, 2], [1, 1], [2, 2]]]
    old, new = cb.Pair([0, 0, 0], moves), cb.Pair([1, 0, 0], moves)
    safe, unsafe = (
        cb.ConfMDP([[0, 1], [-1, -1], [0, 0]], 1, [1, x, 0], terminal=terminal) for x in (0, weight)
    )
    with pytest.raises(ValueError, match="may never end"):
        cb.evaluate(unsafe, old)
    upper = moves.copy()
    upper[0, 1, 1] = weight
    error = cb.robust.Uncertainty(lower=moves / 2, upper=upper)
    assert not cb.robust.certify(cb.evaluate(safe, old), new, uncertainty=error).applies


@pytest.mark.parametrize("is_older", [False, True])
def test_a_saved_problem_still_pays_for_its_rounding(tmp_path, is_older):
    mdp = cb.ConfMDP([[BELOW, ABOVE]], 0.5, [1])
    path = tmp_path / "problem.npz"
    cb.io.save(path, cb.Problem(mdp, *cb.families.tabular(mdp, FIRST)))
    if is_older:
        arrays = dict(np.load(path))
        description = json.loads(arrays.pop("description").tobytes())
        del description["storage_error"]
        text = np.frombuffer(json.dumps(description).encode(), np.uint8)
        np.savez(path, description=text, **arrays)
    assert_needs_storage(switch(cb.io.load(path).mdp), 0.002)


def test_a_horizon_that_was_set_in_float32_and_is_used_in_float64():
    mdp = cb.ConfMDP([[BELOW, ABOVE]], 0.5, [1])
    brief = cb.with_horizon(cb.Problem(mdp, *cb.families.tabular(mdp, FIRST)), 1)
    next_state = brief.pair.config.next_state
    with jax.enable_x64():
        config = cb.Sparse(next_state, np.ones((2, 2, 1)))
        current = cb.evaluate(brief.mdp, cb.Pair([0, 0], config))
        assert_needs_storage(cb.certify(current, cb.Pair([1, 1], config)), 0.001)

"""Numbers reach the formulas as given, or are refused: never wrapped, narrowed or stale."""

import dataclasses
from fractions import Fraction
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from tests import oracle

# One state with two actions, and a switch from the first to the second.
STAY = np.ones((1, 2, 1), "f")
FIRST, SECOND = cb.Pair(np.float32([[1, 0]]), STAY), cb.Pair(np.float32([[0, 1]]), STAY)
QUICK = partial(cb.certify, lookahead=0, kernel_lipschitz=None)
WRAPS = -3_000_000_000


def assert_brackets(certificate, truth, rel=1e-4):
    assert float(certificate.lower) <= truth <= float(certificate.upper)
    assert float(certificate.penalty) <= rel * abs(truth)


@pytest.mark.parametrize(
    ("reward", "gain"),
    [
        (np.array([[0, WRAPS]]), -6e9),
        ([[0, WRAPS]], -6e9),
        (np.array([[0, 2**32 + 512]], np.uint64), 2**33 + 1024),
        ([[0, -(2**70)]], -(2.0**71)),
        (lambda s, a, s_next: np.array([[[0], [WRAPS]]]), -6e9),
    ],
)
def test_large_integer_rewards_keep_their_value(reward, gain, in_32_bits):
    assert_brackets(QUICK(cb.evaluate(cb.ConfMDP(reward, 0.5, [1.0]), FIRST), SECOND), gain)


def test_large_integers_keep_their_value_elsewhere(in_32_bits):
    far, ends = np.array([0, 2**32 + 1024]), np.eye(2)
    assert cb.lipschitz.seminorm(far, cb.metrics.discrete(2)) == pytest.approx(far[1], rel=1e-5)
    for metric in (cb.metrics.line(far), cb.metrics.grid((2,), far[1])):
        assert cb.wasserstein(*ends, metric).lower == pytest.approx(far[1], rel=1e-3)
    assert cb.lipschitz.value_bounds(0, far[1], 0, 0).q >= far[1]
    assert cb.continuous.lipschitz_bound(far[None]) >= far[1]
    assert float(cb.Certificate(np.int64(WRAPS), 0).upper) == WRAPS
    current = cb.evaluate(cb.ConfMDP([[0, 1]], 0.5, [1]), FIRST)
    costly = cb.Alternative("costly", SECOND, np.int64(-WRAPS), -WRAPS)
    assert_brackets(cb.compare(current, [costly], bound=QUICK)["costly"], 2 + 3 * WRAPS)


def look_up(table, s, a, s_next):
    return table[s, a]


def test_a_reward_functions_table_is_copied():
    table = np.float32([[0, 1]])
    mdp = cb.ConfMDP(jax.tree_util.Partial(look_up, table), 0.5, [1])
    table[0, 1] = -1
    assert cb.evaluate(mdp, SECOND).expected_return == 2


def one_state():
    return cb.ConfMDP([[0, 1]], 0.5, [1])


def sparse(next_state):
    return cb.evaluate(one_state(), cb.Pair([0], cb.Sparse(next_state, STAY)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse(np.array([[[0], [2**32]]])), "4294967296 at state 0, action 1, slot 0"),
        (lambda: sparse([[[0], [2**64]]]), "action 1, slot 0, which is out of range"),
        (lambda: cb.metrics.graph(2, np.array([[0, 2**32 + 1]])), "edges is 4294967297 at edge 0"),
        (lambda: cb.evaluate(one_state(), cb.Pair(np.array([[2**32 + 1, 0]]), STAY)), "sums to 4"),
        (lambda: cb.evaluate(one_state(), cb.Pair(np.array([2**32]), STAY)), "policy"),
        (lambda: cb.ConfMDP([0], np.int64(2**32), [1]), "discount must be"),
        (lambda: cb.ConfMDP([[0, 0]], 0.5, [1], available=np.array([[1, 2**32]])), "true and"),
        (lambda: cb.ConfMDP(np.array([1e39]), 0.5, [1]), r"1e\+39, which is too large"),
        (lambda: cb.ConfMDP(np.ma.masked_equal([9], 9), 0.5, [1]), "masked"),
        (lambda: cb.ConfMDP([1j], 0.5, [1]), "must be real"),
        (lambda: cb.ConfMDP([None], 0.5, [1]), "must be an array of numbers"),
        (
            lambda: cb.ConfMDP(jax.tree_util.Partial(look_up, np.array([[0, WRAPS]])), 0.5, [1]),
            "reward.* too large for 32 bits",
        ),
        (
            lambda: cb.safe_update(one_state(), lambda _: FIRST, (np.ones(1), np.int64(WRAPS))),
            r"params\[1\] holds an integer",
        ),
        (
            lambda: cb.falsify(partial(cb.certify, kernel_lipschitz=np.int64(2**32))),
            "bound.* too large for 32 bits",
        ),
        (lambda: cb.certify(cb.evaluate(one_state(), FIRST), SECOND, lookahead=2**31), "lookahead"),
        (lambda: cb.falsify(cb.certify, steps=2**31), "steps must be at most"),
        (lambda: cb.metrics.grid((2**16, 2**16)), "grid must be at most"),
    ],
)
def test_what_cannot_be_held_is_refused(call, message, in_32_bits):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_huge_limit_is_no_limit(in_32_bits):
    assert cb.evaluate(one_state(), SECOND, max_iterations=2**40).expected_return == 2


def test_narrow_indices_are_widened_before_they_are_compared():
    states = np.arange(200)
    ring = cb.Sparse(np.uint8((states + 1) % 200).reshape(-1, 1, 1), np.ones((200, 1, 1)))
    current = cb.evaluate(cb.ConfMDP(states == 199, 0.5, states == 198), cb.Pair(0 * states, ring))
    assert current.expected_return == pytest.approx(0.5)


def test_float32_does_not_blur_slopes_and_distances(in_32_bits):
    assert cb.lipschitz.seminorm(np.array([1e6, 1e6 + 0.01]), cb.metrics.discrete(2)) >= 0.01
    points = np.array([1e6 + 0.03, 1e6 + 0.1])
    for metric in cb.metrics.line(points), cb.metrics.euclidean(points[:, None]):
        lower, upper = cb.wasserstein([1, 0], [0, 1], metric)
        assert 0.0699 < lower <= 0.07 <= upper < 0.0701
        assert 1 / 0.07 <= cb.lipschitz.seminorm([0, 1], metric) < 1 / 0.0699


@pytest.mark.parametrize("narrow", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("discount", [0.9, 0.99, 0.999])
def test_value_bounds_round_nothing_to_the_narrowest_argument(narrow, discount, in_32_bits):
    exact = 2 / (1 - Fraction(discount))
    assert exact <= float(cb.lipschitz.value_bounds(discount, narrow(1), 0.0, 1.0).q) < 1.01 * exact


def test_what_was_made_in_64_bits_is_not_used_in_32():
    mdp = cb.ConfMDP([[1e6, 1e6 + 0.01]], 0.5, [1.0])
    current, metric = cb.evaluate(mdp, FIRST), cb.metrics.line([1e6, 1e6 + 0.01])
    certificate, room = QUICK(current, SECOND), cb.problems.continuous_thermostat()
    ends = float(certificate.lower), float(certificate.upper)
    with jax.enable_x64(False):
        for call in (
            lambda: cb.certify(current, SECOND),
            lambda: jax.jit(cb.certify)(current, SECOND),
            lambda: cb.certify_batch(current, cb.Pair(np.ones((3, 1), int), STAY)),
            lambda: cb.compare(current, [cb.Alternative("second", SECOND)]),
            lambda: cb.evaluate(mdp, FIRST),
            lambda: cb.wasserstein([1, 0], [0, 1], metric),
            lambda: cb.continuous.certify(room.system, room.params, room.params, jax.random.key(0)),
        ):
            with pytest.raises(ValueError, match="64-bit mode|rounded to float32"):
                call()
        assert (float(certificate.lower), float(certificate.upper)) == ends
    with pytest.raises(ValueError, match="rounded to float32"):
        cb.certify(
            jax.tree.map(lambda x: np.float32(x) if x.dtype == float else x, current), SECOND
        )


@pytest.mark.parametrize("discount", [jnp.float32(0.9), np.float16(0.9), 0.9])
def test_a_part_of_another_dtype_is_widened(discount):
    mdp = eqx.tree_at(lambda mdp: mdp.discount, cb.ConfMDP([[0.0, 1.0]], 0.5, [1.0]), discount)
    truth = 1 / (1 - Fraction(float(discount)))
    assert_brackets(QUICK(cb.evaluate(mdp, FIRST), SECOND), truth, rel=1e-12)


def test_a_wider_part_widens_the_rest():
    narrow = cb.ConfMDP(np.zeros((1, 2), "f"), np.float32(0.5), np.ones(1, "f"))
    mdp = eqx.tree_at(lambda mdp: mdp.reward, narrow, jnp.array([[1e6, 1e6 + 0.01]]))
    assert_brackets(QUICK(cb.evaluate(mdp, FIRST), SECOND), 2 * (1e6 + 0.01 - 1e6))


MDP, PAIR, CANDIDATE = oracle.random_step(0, roughness=1)
OTHER_MDP, OTHER_PAIR, _ = oracle.random_step(1, roughness=1, discount=0.5)
EDITS = {
    "policy": (lambda x: x.pair.policy, OTHER_PAIR.policy),
    "config": (lambda x: x.pair.config, OTHER_PAIR.config),
    "discount": (lambda x: x.mdp.discount, OTHER_MDP.discount),
    "reward": (lambda x: x.mdp.reward, OTHER_MDP.reward),
    "initial": (lambda x: x.mdp.initial, OTHER_MDP.initial),
    "occupancy": (lambda x: x.occupancy, np.zeros(oracle.STATES)),
}
TRACED = jax.jit(QUICK)


@pytest.mark.parametrize("part", EDITS)
def test_an_edited_evaluation_is_renewed_or_claims_nothing(part):
    where, value = EDITS[part]
    edited = eqx.tree_at(where, cb.evaluate(MDP, PAIR), jnp.asarray(value))
    truth = oracle.improvement(edited.mdp, edited.pair, CANDIDATE)
    assert_brackets(cb.certify(edited, CANDIDATE), truth, rel=1e-9)
    assert not TRACED(edited, CANDIDATE).applies


def test_an_evaluation_survives_copying_and_a_new_metric():
    current = cb.evaluate(MDP, PAIR)
    expected = float(QUICK(current, CANDIDATE).lower)
    for same in (
        jax.tree.map(jnp.array, current),
        eqx.tree_at(lambda x: x.mdp.state_metric, current, OTHER_MDP.state_metric),
    ):
        assert QUICK(same, CANDIDATE).lower == pytest.approx(expected)
        assert TRACED(same, CANDIDATE).lower == pytest.approx(expected)
    replaced = dataclasses.replace(current, pair=CANDIDATE)
    assert abs(QUICK(replaced, CANDIDATE).lower) < 1e-12


def test_an_action_number_for_each_state_is_a_policy():
    choices = np.array([[0, 2, 1, 1, 0], [1, 1, 1, 2, 2]])
    pairs = [cb.Pair(np.eye(3)[row], PAIR.config) for row in choices]
    current = cb.evaluate(MDP, cb.Pair(choices[0].tolist(), PAIR.config))
    truth = oracle.improvement(MDP, *pairs)
    assert_brackets(cb.certify(current, cb.Pair(choices[1], PAIR.config)), truth, rel=1e-9)
    batch = cb.certify_batch(current, cb.Pair(choices, current.pair.config))
    assert_brackets(batch[1], truth, rel=1e-9)
    family, params = cb.families.tabular(MDP, cb.Pair(choices[0], PAIR.config))
    np.testing.assert_array_equal(family(params).policy, pairs[0].policy)
    beyond = cb.Pair(choices[1] + 1, PAIR.config)
    with pytest.raises(ValueError, match="policy is 3 at state 3, out of range"):
        cb.certify(current, beyond)
    assert not TRACED(current, beyond).applies

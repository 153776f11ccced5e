from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.numerics._batches import _sizes, elements_per_row
from tests import oracle

SECOND_ORDER = {
    "certify": cb.certify,
    "lookahead 0": partial(cb.certify, lookahead=0),
    "lookahead 4": partial(cb.certify, lookahead=4),
    "coupled": cb.bounds.coupled,
    "total_variation": cb.bounds.total_variation,
    "decoupled_measured": cb.bounds.decoupled_measured,
}
BOUNDS = SECOND_ORDER | {"decoupled": cb.bounds.decoupled}


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.sliced
def test_gradients(name):
    """They match finite differences, equal J's at the start, and stay finite on bad input."""
    mdp, pair, candidate = oracle.random_step(0)
    current, direction = cb.evaluate(mdp, pair), oracle.tangent_to(pair)
    lower = jax.jit(jax.value_and_grad(lambda candidate: BOUNDS[name](current, candidate).lower))

    expected = oracle.central_difference(lambda x: lower(x)[0], candidate, direction)
    assert oracle.inner(lower(candidate)[1], direction) == pytest.approx(expected, rel=1e-5)

    value, gradient = lower(pair)
    assert -1e-11 < value <= 0
    chex.assert_tree_all_finite(gradient)
    if name in SECOND_ORDER:
        expected = oracle.central_difference(lambda x: oracle.solve(mdp, x).J, pair, direction)
        assert oracle.inner(gradient, direction) == pytest.approx(expected, rel=1e-6)

    for bad in (np.nan, np.inf, -1.0, 0.0, 1e300):
        value, gradient = lower(jax.tree.map(lambda x, bad=bad: np.full_like(x, bad), pair))
        assert value == -np.inf
        chex.assert_tree_all_finite(gradient)


def test_forward_derivative_in_the_problem_and_the_current_pair():
    mdp, pair, candidate = oracle.random_step(1)

    def lower(point):
        pair, discount = point
        moved = cb.ConfMDP(mdp.reward, discount, mdp.initial, mdp.state_metric, mdp.action_metric)
        return cb.certify(cb.evaluate(moved, pair), candidate, lookahead=0).lower

    point, direction = (pair, 0.9), (oracle.tangent_to(pair), 0.3)
    both = jax.jit(lambda x: jax.jvp(lower, (x,), (direction,)))
    assert both(point)[1] == pytest.approx(
        oracle.central_difference(lambda x: both(x)[0], point, direction), rel=1e-5
    )


def test_lookahead_nests_the_intervals_down_to_the_truth():
    mdp, pair, candidate = oracle.random_step(2, roughness=1, size=1, discount=0.99)
    current = cb.evaluate(mdp, pair)
    none, some, full = (cb.certify(current, candidate, lookahead=k) for k in (0, 4, None))
    truth = oracle.improvement(mdp, pair, candidate)
    assert none.lower < some.lower < full.lower <= truth <= full.upper < some.upper < none.upper
    assert full.penalty < 1e-10


def test_a_given_kernel_constant_is_used_and_any_is_finite():
    mdp, pair, candidate = oracle.random_step(3)
    bound = partial(cb.certify, cb.evaluate(mdp, pair), candidate, lookahead=0)
    exact = float(cb.lipschitz.kernel(mdp, candidate))
    penalties = [bound(kernel_lipschitz=x).penalty for x in (exact, 1.0, 1 / 0.9, 50.0, np.inf)]
    assert penalties[0] == pytest.approx(bound(kernel_lipschitz="compute").penalty)
    assert penalties[0] < penalties[1] and penalties == sorted(penalties)
    assert penalties[-1] == pytest.approx(bound(kernel_lipschitz=None).penalty)


def test_sharing_the_configuration_changes_nothing_but_the_work():
    mdp, pair, candidate = oracle.random_step(4)
    current = cb.evaluate(mdp, pair)
    truth = oracle.improvement(mdp, pair, cb.Pair(candidate.policy, pair.config))
    for bound in (cb.certify, cb.bounds.coupled):
        shared, copied = (
            bound(current, cb.Pair(candidate.policy, config))
            for config in (current.pair.config, np.array(pair.config))
        )
        assert -np.inf < shared.lower <= truth <= shared.upper < np.inf
        assert float(shared.lower) == pytest.approx(float(copied.lower), rel=1e-9)

    def work(config):
        program = jax.make_jaxpr(lambda policy: cb.certify(current, cb.Pair(policy, config)))
        return sum(_sizes(program(candidate.policy)))

    assert work(current.pair.config) < work(jnp.array(pair.config))


@pytest.mark.parametrize("lookahead", [0, 8, None])
def test_without_a_kernel_constant_a_candidate_needs_no_square_array(lookahead):
    problem = cb.problems.thermostat()
    current = cb.evaluate(problem.mdp, problem.pair)

    def judge(policy):
        candidate = cb.Pair(policy, problem.pair.config)
        return cb.certify(current, candidate, lookahead=lookahead, kernel_lipschitz=None)

    assert elements_per_row(jax.vmap(judge), current.pair.policy[None]) < 101 * 101 / 4


def test_a_certificate_is_never_nan():
    certificate = cb.Certificate(
        estimate=np.array([1, np.nan, 1, 1, np.inf]),
        penalty=np.array([0.25, 0, np.nan, -1, np.inf]),
        basis="proved",
    )
    assert certificate.applies.tolist() == certificate.improves.tolist() == [True] + [False] * 4
    assert certificate.lower.tolist() == [0.75] + [-np.inf] * 4
    assert certificate.upper.tolist() == [1.25] + [np.inf] * 4


def test_a_certificate_prints_its_interval_and_has_no_truth_value():
    certificate = cb.Certificate(estimate=-1.0, penalty=0.5)
    assert repr(certificate) == "Certificate(lower=-1.5, upper=-0.5, basis='estimated')"
    with pytest.raises(TypeError, match="improves"):
        bool(certificate)


def test_a_batch_is_indexed_like_an_array():
    estimates = np.arange(6.0).reshape(2, 3)
    details = {"own": np.arange(12).reshape(2, 3, 2), "shared": np.array(7), "text": "note"}
    batch = cb.Certificate(estimates, 1, basis="proved", details=details)
    for index in (1, -1, (0, 2), np.s_[:, ::2], np.s_[..., 1], estimates > 2, np.array([1, 1])):
        np.testing.assert_array_equal(batch[index].lower, estimates[index] - 1)
    one = batch[1][batch[1].lower.argmax()]
    assert (one.upper, one.improves, one.basis) == (6, True, "proved")
    assert one.details["own"].tolist() == [10, 11] and one.details["shared"] == 7
    assert len(batch) == 2 and [row.upper[0] for row in batch] == [1, 4]
    with pytest.raises(IndexError):
        batch[2]
    with pytest.raises(TypeError, match="not a batch"):
        one[0]
    traced = jax.jit(lambda index: batch[0][index].lower)(np.array([2, 3]))
    assert traced.tolist() == [1, -np.inf]


def test_a_kernel_constant_that_is_too_low_is_raised_where_it_can_be_computed():
    """Each state keeps to itself, nearly, so ℓ is near 1. Taken on trust, 0 would miss the gain."""
    mdp = cb.ConfMDP([0.0, 1.0], 0.9, [1.0, 0.0])
    old, new = (cb.Pair([0, 0], [[[1 - x, x]], [[0.0, 1.0]]]) for x in (0.01, 0.1))
    certificate = cb.certify(cb.evaluate(mdp, old), new, lookahead=0, kernel_lipschitz=0.0)
    assert certificate.details["L_kernel_new"] == pytest.approx(0.9)
    assert certificate.lower <= 9 * (0.1 / 0.19 - 0.01 / 0.109) <= certificate.upper

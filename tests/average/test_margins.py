"""A worst case for each rounding margin of the average reward, in float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.model import Chain, LongRun, LongRunGuess, classes_of
from confbound.robust._sets import sets_of
from confbound.values import baseline_of, on_change
from tests import oracle
from tests.average.support import chain, endless

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]


def long_run_mean(rows, initial, gains, remaining):
    """What a clock with these guesses makes of the mean of `gains`, for a batch of them."""
    mdp = endless(np.zeros(len(rows), np.float32), np.float32(initial))
    moves = Chain.of(mdp, chain(np.float32(rows)))
    classes = classes_of(mdp, moves)

    def rates(guess):
        return LongRun(mdp, moves, LongRunGuess(classes, guess, remaining, remaining)).rates(guess)

    return np.asarray(jax.jit(jax.vmap(rates))(np.float32(gains)), float)


def test_a_wrong_guess_on_the_way_to_a_class_hides_in_rounding():
    rows = [[1 - 2**-15, 2**-16, 2**-16], [0, 1, 0], [0, 0, 1]]
    gains = np.c_[np.linspace(1.99, 2.01, 200), np.full((200, 2), [1, 3])]
    lower, upper = long_run_mean(rows, [1, 0, 0], gains, jnp.array([2.0**15, 0, 0]))
    assert ((lower > 1.5) & (lower <= 2) & (upper >= 2)).all()


def test_without_a_clock_the_guess_counts_for_nothing():
    rows = [[1, 1e-20, 3e-20], [0, 1, 0], [0, 0, 1]]
    ends = long_run_mean(rows, [1, 0, 0], [[2, 1, 3]], jnp.array([9.0, 0, 0]))
    assert ends.tolist() == [[1], [3]]


def test_the_sum_over_the_start():
    initial, gains = np.float32([0.3, 0.3, 0.4]), np.random.default_rng(0).random((200, 3), "f")
    lower, upper = long_run_mean(np.eye(3), initial, gains, jnp.zeros(3))
    exact = gains @ oracle.normalised(initial)
    assert ((lower <= exact) & (exact <= upper) & (upper - lower < 1e-5)).all()


def test_the_residuals_and_their_difference():
    """With one state each residual is one number, so the interval is all allowance."""
    random = np.random.default_rng(0)
    reward = np.float32(random.normal(size=(200, 1, 3)))
    policies = np.float32(random.dirichlet(np.ones(3), (200, 2, 1)))

    def judge(reward, policies):
        config = jnp.ones((1, 3, 1))
        current = cb.evaluate(endless(reward, jnp.ones(1)), cb.Pair(policies[0], config))
        certificate = cb.certify(current, cb.Pair(policies[1], config))
        baseline = baseline_of(current)
        return certificate, baseline.critic.offset, baseline.residual[0]

    certificate, offset, residual = jax.jit(jax.vmap(judge))(reward, policies)
    terms = certificate.details["terms"]
    before, after = (oracle.normalised(policies) * reward[:, None]).sum((2, 3)).T
    old_error = abs(np.asarray(offset, float) + np.asarray(residual, float) - before)
    assert old_error.any() and (old_error <= terms.critic).all()
    error = abs(np.asarray(certificate.estimate, float) - (after - before))
    assert (error > old_error).any() and (error - old_error <= terms.residual).all()
    stored = np.asarray(certificate.estimate, float) - np.asarray(certificate.penalty, float)
    rounded = abs(np.asarray(certificate.lower, float) - stored)
    assert rounded.any() and (rounded <= terms.sums).all()


@pytest.mark.parametrize("leak", [0.2, 0.4, 1e-37, 0.0])
def test_an_error_that_is_lost_in_rounding_still_opens_a_way_out(leak):
    """The candidate closes the leak. In some world a sliver of it stays, and decides all."""
    mdp = endless(np.float32([[0, 1], [-5, -5]]), np.float32([1, 0]))
    closed = np.float32(np.eye(2)[[[0, 0], [1, 1]]])
    config = closed.copy()
    config[0, 1] = 1 - leak, leak
    upper = np.float64(config)
    upper[0, 1] = 1, max(upper[0, 1, 1], 1e-60)
    sizes = {"relative": 0.05} if leak == 1e-37 else {"lower": config / 2, "upper": upper}
    error = cb.robust.Uncertainty(**sizes, shared=True)
    current = cb.evaluate(mdp, cb.Pair([0, 0], config))
    assert cb.robust.certify(current, cb.Pair([1, 0], closed), uncertainty=error).lower <= -5


def test_a_limit_that_normalising_has_taken_below_the_model_opens_a_way_out():
    """A row may sum to a little less than 1, and then its normalised self is rounded up."""
    rows = np.float32(np.random.default_rng(0).dirichlet([1, 1], 400) * (1 - 1e-7))
    exact = np.float64(rows[:, 1]) / rows.sum(1, float)
    above = np.nextafter(np.float32(exact), np.float32(1))
    upper = np.where(np.float32(exact) > exact, np.float32(exact), above)

    def opens(row, upper):
        config = jnp.array([[row], [[0, 1]]])
        current = cb.evaluate(endless(jnp.zeros(2), jnp.array([1.0, 0])), cb.Pair([0, 0], config))
        limits = jnp.ones_like(config).at[0, 0, 1].set(upper)
        error = cb.robust.Uncertainty(lower=0 * config, upper=limits)
        return on_change(sets_of, current, current.pair, error).old[0].opens[0, 0, 1]

    assert jax.jit(jax.vmap(opens))(rows, upper).all()

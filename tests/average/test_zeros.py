"""Zeros that come from cancellation, and so depend on how a family is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.families import with_exact_zeros
from tests.average.support import endless

pytestmark = pytest.mark.usefixtures("in_32_bits")

# Here 0.4 - 0.6t is 0 if the product is rounded, and 1.4e-8 if it is not, as in a CPU's programs.
EDGE = np.float32(0.6666666)


def leaking(leak):
    return cb.Pair(jnp.ones((2, 1)), jnp.array([[[1 - leak, leak]], [[0.0, 1.0]]]))


def family(t):
    return leaking(jnp.maximum(0.4 - 0.6 * jnp.asarray(t), 0))


@pytest.mark.parametrize("lookahead", [None, 2])
@pytest.mark.sliced
@pytest.mark.optimised
@pytest.mark.cpu_only
def test_a_compiled_certificate_holds_with_the_leak_and_without_it(lookahead):
    current = cb.evaluate(endless([1, 0], [1, 0]), family(0.0))
    judge = jax.jit(lambda t: cb.certify(current, family(t), lookahead=lookahead))
    assert family(EDGE).config[0, 0, 1] == 0
    assert judge(EDGE).lower < 1e-3 and 1 <= judge(EDGE).upper < 1.001
    assert judge(np.float32(0.7)).lower > 0.999 and judge(np.float32(0.6)).upper < 1e-3


def test_a_concrete_leak_of_that_size_is_taken_as_it_is():
    current = cb.evaluate(endless([1, 0], [1, 0]), leaking(0.0))
    assert cb.certify(current, leaking(1e-8)).upper < -0.999


@pytest.mark.slow
def test_safe_update_does_not_stop_on_the_edge():
    """Uncompiled, the pair at the edge has no leak, and gains 1. Compiled, it gains nothing."""

    def jump(t):
        return jnp.where(t == 0, t, EDGE)

    def rewarded(t):
        """The second action pays a little everywhere, which draws the search away from 0."""
        return cb.Pair(jnp.array([[1 - t, t]] * 2), family(t).config.repeat(2, 1))

    mdp = endless([[1, 1.1], [0, 0.1]], [1, 0])
    params, certificate = cb.safe_update(mdp, rewarded, jnp.zeros(()), project=jump, steps=2)
    assert params == 0 and "not by cancellation" in repr(certificate)


@pytest.mark.parametrize(
    ("leak", "t", "is_exact"),
    [
        (lambda t: jnp.maximum(0.4 - 0.6 * t, 0), EDGE, False),
        (lambda t: jnp.maximum(t / 3 - 0.1, 0), 0.3, False),
        (lambda t: jnp.maximum(0.4 - 0.6 * t, 0), 0.7, True),
        (lambda t: 0.3 * (1 - t), 1.0, True),
        (lambda t: 0.3 - 0.3 * t, 1.0, True),
        (lambda t: jax.nn.sigmoid(3 * t), -9.0, True),
    ],
)
@pytest.mark.optimised
@pytest.mark.sliced
def test_which_zeros_are_exact(leak, t, is_exact):
    mdp, claim = endless([1, 0], [1, 0]), cb.Certificate(1.0, 0.5)
    checked = jax.jit(lambda t: with_exact_zeros(claim, mdp, lambda t: leaking(leak(t)), t))
    assert checked(np.float32(t)).applies == is_exact


@pytest.mark.parametrize("is_trap", [True, False])
def test_an_inexact_zero_matters_to_episodes_only_if_it_leads_into_a_trap(is_trap):
    mdp = cb.ConfMDP([0, -1, 0], 1, [1, 0, 0], terminal=[False, False, True])

    def episodic(t):
        leak = family(t).config[0, 0, 1]
        rows = [[0, leak, 1 - leak], [0, is_trap, 1 - is_trap], [0, 0, 1]]
        return cb.Pair([0, 0, 0], jnp.array(rows)[:, None])

    assert with_exact_zeros(cb.Certificate(1.0, 0.5), mdp, episodic, EDGE).applies != is_trap

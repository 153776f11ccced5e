"""A system that declares nothing is refused, and an estimate is asked for by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.continuous import System, certify, certify_batch, guard, improve, safe_update

KEY = jax.random.key(0)

# A stake of 1 earns 1, but loses a million once in 100,000 episodes. So it is worth -9.
GAMBLE = System(
    lambda key: jnp.zeros(()),
    lambda stake, state, key: stake,
    lambda stake, state, action, key: jax.random.bernoulli(key, 1e-5).astype(float),
    lambda state, stake, ruined: stake * (1 - 1e6 * ruined),
    1,
    time_limit=1,
)
NOTHING, ALL = jnp.zeros(()), jnp.ones(())


@pytest.mark.parametrize(
    "call",
    [
        lambda: certify(GAMBLE, NOTHING, ALL, KEY),
        lambda: jax.jit(lambda stake: certify(GAMBLE, NOTHING, stake, KEY))(ALL),
        lambda: certify_batch(GAMBLE, NOTHING, [ALL], KEY),
        lambda: safe_update(GAMBLE, NOTHING, KEY),
        lambda: improve(GAMBLE, NOTHING, KEY),
        lambda: improve(GAMBLE, NOTHING, KEY, bound=cb.continuous.coupled),
        lambda: guard(GAMBLE, attempts=1).init(NOTHING),
    ],
)
def test_every_way_in_refuses_and_says_what_to_declare(call):
    with pytest.raises(ValueError, match=r"return_range=.*reward_span=.*estimate=True"):
        call()


def test_a_declared_range_covers_the_rare_loss():
    certificate = certify(dataclasses.replace(GAMBLE, return_range=(-1e6, 1)), NOTHING, ALL, KEY)
    assert certificate.lower <= -9 <= certificate.upper


def test_an_estimate_misses_the_rare_loss_and_is_never_called_certified():
    options = {"propose": lambda *_: ALL, "max_updates": 1, "samples": 256}
    result = improve(GAMBLE, NOTHING, KEY, estimate=True, **options)
    (claim,) = result.certificates
    assert result.params == ALL and claim.lower > 0 and not claim.improves
    assert (result.basis, result.certified.tolist()) == ("estimated", [-np.inf])


def test_the_other_ways_in_take_the_same_option():
    batch = jax.eval_shape(lambda: certify_batch(GAMBLE, NOTHING, [ALL], KEY, estimate=True))
    _, update = jax.eval_shape(lambda: safe_update(GAMBLE, NOTHING, KEY, estimate=True))
    assert batch.basis == update.basis == "estimated"


def test_a_study_of_tightness_labels_its_estimates():
    problem = cb.continuous.Problem(GAMBLE, NOTHING)
    study = jax.eval_shape(lambda: cb.tightness(problem, ALL, sizes=[1.0]))
    assert {claim.basis for claim in study.certificates.values()} == {"estimated"}

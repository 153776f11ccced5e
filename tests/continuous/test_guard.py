"""The guard and `safe_update`: pure, and right over a whole run."""

import dataclasses
import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from benchmarks import dials
from benchmarks.guard import mishaps, wandering
from confbound.continuous import System, guard, safe_update
from confbound.continuous._episodes._guard import _sum_at_most
from tests import ROOT

KEY = jax.random.key(0)
GUARD = guard(dials.SYSTEM, attempts=3, samples=256)
LOW, HIGH, HIGHER = jnp.array([[0.1, 0.1], [0.4, 0.4], [0.8, 0.8]])

# It ends with chance 0.2 at each step, so that the seeds of a batch need different horizons.
LEAKY = System(
    lambda key: jnp.zeros(()),
    lambda aim, state, key: aim + 0.1 * jax.random.normal(key),
    lambda aim, state, action, key: jax.random.uniform(key),
    lambda state, action, following: jnp.exp(-((action - 1) ** 2)),
    0.9,
    terminated=lambda state: state < 0.2,
    return_range=(0, 10),
    differentiable=False,
)


def leaky_return(aim):
    return np.exp(-((aim - 1) ** 2) / 1.02) / 1.02**0.5 / (1 - 0.9 * 0.8)


def test_it_deploys_gains_only_and_counts_refusals_until_the_attempts_are_spent():
    state, passed = GUARD.init(LOW), []
    for candidate in (HIGH, LOW, jnp.full(2, jnp.nan), HIGHER):
        state, certificate = GUARD.step(state, candidate, KEY)
        passed.append(bool(certificate.improves))
    assert passed == [True, False, False, False] and "violated=['attempts']" in repr(certificate)
    assert (state.params == HIGH).all() and (state.attempts, state.updates) == (3, 1)
    assert 0 < state.certified < 0.6


@pytest.mark.cpu_only
def test_an_attempt_stops_once_its_verdict_is_clear():
    for candidate, passes in (HIGHER, True), (LOW, False):
        _, certificate = GUARD.step(GUARD.init(HIGH), candidate, KEY)
        assert certificate.improves == passes and certificate.details["samples"] <= 64
    # This gain is real, but too small to certify with these samples.
    assert GUARD.step(GUARD.init(HIGH), HIGH + 1e-3, KEY)[1].details["samples"] < 256


@pytest.mark.slow
def test_stopping_early_takes_the_cost_into_account_and_can_be_turned_off():
    options = {"attempts": 3, "samples": 2048, "cost": lambda x: 0.9 * x.sum()}
    gates = (guard(dials.SYSTEM, stop_early=x, **options) for x in (True, False))
    early, tight = (gate.step(gate.init(LOW), HIGH, KEY)[1] for gate in gates)
    assert 0 < early.lower < tight.lower < 0.06
    assert 64 < early.details["samples"] < tight.details["samples"] == 2048


def test_a_key_that_is_used_twice_gives_fresh_episodes():
    state = GUARD.init(HIGH)
    later, first = GUARD.step(state, LOW, KEY)
    assert (
        GUARD.step(later, LOW, KEY)[1].upper != first.upper == GUARD.step(state, LOW, KEY)[1].upper
    )


def test_nothing_passes_once_a_range_has_been_contradicted():
    wrong = guard(dataclasses.replace(dials.SYSTEM, return_range=(0, 2)), attempts=3, samples=256)
    assert wrong.step(wrong.init(LOW), HIGH, KEY)[1].improves
    state, certificate = wrong.step(wrong.init(LOW), HIGHER, KEY)
    assert "return_range" in repr(certificate) and state.is_contradicted
    assert not wrong.step(state, HIGH, KEY)[1].applies


def test_the_state_survives_checkpoints(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    state, blank = GUARD.step(GUARD.init(LOW), HIGH, KEY)[0], GUARD.init(LOW)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", state)
        saver.wait_until_finished()
        from_orbax = saver.restore(tmp_path / "state", blank)
    for restored in (from_orbax, eqx.tree_deserialise_leaves(tmp_path / "state.eqx", blank)):
        assert eqx.tree_equal(
            GUARD.step(restored, HIGHER, KEY)[0], GUARD.step(state, HIGHER, KEY)[0]
        )


@pytest.mark.slow
def test_seeds_train_in_one_program_as_they_do_alone():
    gate, traces = guard(LEAKY, attempts=4, samples=512, stop_early=False), []

    def train(key):
        def stage(state, key):
            learn_key, guard_key = jax.random.split(key)
            candidate = state.params + 0.5 * jax.random.normal(learn_key)
            state, _ = gate.step(state, candidate, guard_key)
            return state, state.params

        traces.append(key)
        return jax.lax.scan(stage, gate.init(0.0), jax.random.split(key, 4))

    keys = jax.random.split(KEY, 8)
    program = jax.jit(jax.vmap(train)).lower(keys)
    assert len(traces) == 1 and "callback" not in program.as_text()
    states, paths = program.compile()(keys)
    alone = jax.jit(train)
    for index, key in enumerate(keys):
        state, path = alone(key)
        np.testing.assert_allclose(
            [state.certified, *path], [states.certified[index], *paths[index]]
        )
    gains = leaky_return(np.asarray(states.params)) - leaky_return(0)
    assert (0.4 * gains <= states.certified).all() and (states.certified <= gains).all()
    assert len(set(states.updates.tolist())) > 1


@pytest.mark.slow
def test_seeds_shard_over_devices():
    script = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from benchmarks import dials
from confbound.continuous import guard

gate = guard(dials.SYSTEM, attempts=1, samples=64)
train = jax.jit(jax.vmap(lambda key: gate.step(gate.init(dials.START), dials.START + 0.5, key)[0]))
keys = jax.random.split(jax.random.key(0), 4)
spread = train(jax.device_put(keys, NamedSharding(Mesh(jax.devices(), "s"), PartitionSpec("s"))))
assert len(spread.certified.sharding.device_set) == 2 and not spread.certified.is_fully_replicated
np.testing.assert_allclose(spread.certified, train(keys).certified, rtol=1e-5)
assert spread.certified.min() > 0
"""
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | devices, check=True)


@pytest.mark.slow
def test_a_pure_update_pays_its_cost():
    def update(key):
        return safe_update(LEAKY, jnp.zeros(()), key, samples=2048, cost=lambda aim: 2 * aim**2)

    aims, certificates = jax.jit(jax.vmap(update))(jax.random.split(KEY, 3))
    grid = np.linspace(0, 1, 101)
    net, best = (leaky_return(x) - leaky_return(0) - 2 * x**2 for x in (np.asarray(aims), grid))
    assert (certificates.lower <= net).all() and (net <= certificates.upper).all()
    assert certificates.improves.all() and (net > 0.9 * best.max()).all()


def test_a_pure_update_stays_put_if_nothing_is_certified():
    params, certificate = safe_update(dials.SYSTEM, jnp.full(2, 0.999), KEY, samples=256, steps=2)
    assert (params == 0.999).all() and not certificate.improves


@pytest.mark.optimised
def test_runs_go_wrong_no_more_often_than_the_confidence_allows():
    """Each candidate is a little worse than the last, and its returns are as noisy as can be."""
    coin = System(
        lambda key: jnp.zeros(()),
        lambda count, state, key: jax.random.uniform(jax.random.fold_in(key, count)),
        lambda count, state, luck, key: 1.0 * (luck < 0.5 - 1e-6 * count),
        lambda state, luck, won: won,
        1,
        time_limit=1,
        return_range=(0, 1),
    )

    paid = guard(coin, attempts=20, samples=64, confidence=0.5)

    @jax.jit
    def harmed(failure):
        gate = dataclasses.replace(paid, failure=failure)

        def run(key):
            def attempt(state, count):
                return gate.step(state, count, key)[0], None

            return jax.lax.scan(attempt, gate.init(jnp.array(0)), jnp.arange(1, 21))[0].updates > 0

        return jax.vmap(run)(jax.random.split(KEY, 200)).sum()

    allowed = scipy.stats.binom.isf(1e-3, 200, 0.5)
    assert 0 < harmed(paid.failure) <= allowed < harmed(20 * paid.failure)


@pytest.mark.optimised
@pytest.mark.slow
def test_a_wandering_learner_deploys_nothing_harmful_or_infeasible():
    constraints, limits = zip(*dials.CONSTRAINTS.values(), strict=True)
    gate = guard(dials.SYSTEM, attempts=10, samples=1024, confidence=0.5, constraints=constraints)
    paths = jax.lax.map(lambda key: wandering(gate, key, 10), jax.random.split(KEY, 40))
    harmful, infeasible = mishaps(paths, min(limits))
    assert (harmful | infeasible).sum() <= 4 and (paths[:, -1] != paths[:, 0]).any(1).sum() > 8


def test_the_sum_of_the_gains_is_rounded_down():
    totals, gains = np.random.default_rng(0).uniform(size=(2, 100)).astype("f")
    assert (_sum_at_most(totals, gains) <= totals.astype(float) + gains).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: guard(dials.SYSTEM, attempts=0), "attempts must be a positive"),
        (
            lambda: guard(dataclasses.replace(LEAKY, return_range=None), attempts=1).init(0.0),
            "declares no limit",
        ),
        (lambda: guard(None, attempts=1), "must be a continuous.System"),
        (lambda: GUARD.init(jnp.full(2, jnp.nan)), "must be finite"),
        (lambda: GUARD.step(GUARD.init(LOW), jnp.zeros(3), KEY), r"shape \(2,\) where it has"),
        (lambda: GUARD.step(GUARD.init(LOW), HIGH, 0), "one random key"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

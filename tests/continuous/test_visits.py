"""The theorems on episodes that the caller already has, with a critic of any quality."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import learner, regulators, stable
from confbound.continuous import System, coupled, decoupled, terms
from examples.bound_as_loss import train
from tests.continuous.test_theorem_biases import SLOPE, system, zero
from tests.continuous.test_theorems import KEY, QUICK

WEIGHTS = 0.9 ** np.arange(40)
# From 0, the state at time t is 1 - 0.95ᵗ. An action of 1 is paid 0.2 less the state.
RISING = system(lambda s, a: 0.95 * s + 0.05, lambda s, a: a * (0.2 - s))
STATES = np.tile(1 - 0.95 ** np.arange(40), (64, 1))
GAIN = 1 / (1 - 0.9 * 0.95) - 8


def test_a_slice_of_the_intervals_hold_with_every_kind_of_critic():
    task = regulators.two_masses()
    candidates = stable.candidates_of(task, (0.03,))
    for kind in stable.KINDS[1:]:
        holds, shares = stable.trials(task, kind, candidates, 2, samples=1024, probes=48)
        assert holds.all() and (kind != "exact" or shares[0].min() > 0.4)


def test_short_episodes_are_paid_for_and_bad_weights_do_not_apply():
    def judge(states, weights):
        options = QUICK | {"samples": 4096, "horizon": 66, "critic": zero}
        return coupled(RISING, 0.0, 1.0, KEY, visits=(states, weights), **options)

    # One episode of the second batch has only 4 states, and NaN after them.
    states, weights = np.tile(STATES, (4, 1, 1)), np.tile(WEIGHTS, (4, 64, 1))
    states[1, 7, 4:], weights[1, 7, 4:] = np.nan, 0
    weights[2], states[3, 0, 0] = 1, np.nan
    whole, short, flat, broken = jax.vmap(judge)(states, weights)
    assert whole.lower < GAIN < whole.upper < whole.lower + 0.3
    assert short.estimate > 0 and short.lower < GAIN and short.applies
    assert all("weighted by γᵗ" in repr(x) and not x.applies for x in (flat, broken))


@pytest.mark.parametrize(
    ("visits", "message"),
    [
        (STATES, "a pair"),
        ((STATES[0], WEIGHTS), r"leading axes \[episodes, steps\]"),
        ((STATES[..., None], WEIGHTS), "like the system's"),
        ((STATES, WEIGHTS[:5]), "must have the shape"),
        ((STATES[:8], WEIGHTS), "at least 64 episodes"),
        ((STATES, np.ones(40)), r"discount \*\* t"),
        ((STATES, 0.9 * WEIGHTS), "from its first state"),
        ((STATES, WEIGHTS**2), r"discount \*\* t"),
        ((STATES, 0 * WEIGHTS), r"discount \*\* t"),
        ((STATES + np.inf, WEIGHTS), "must be finite"),
    ],
)
def test_bad_visits_are_refused(visits, message):
    with pytest.raises(ValueError, match=message):
        coupled(RISING, 0.0, 1.0, KEY, visits=visits)


def feedback_differs(key, gain=0.3, noise=0.2, skipped=0, dtype=float, own_noise=0.2):
    """Whether episodes with this gain and noise are told from those of a gain of 0.3."""
    regulated = System(
        jax.random.normal,
        lambda gain, s, key: -gain * s,
        lambda gain, s, a, key: s + a + own_noise * jax.random.normal(key),
        lambda s, a, following: -s * s,
        0.9,
    )
    draws = jax.random.normal(jax.random.fold_in(key, 99), (42, 256))
    states = jax.lax.scan(lambda s, x: ((1 - gain) * s + noise * x, s), draws[0], draws[1:])[1]
    visits = jax.lax.dynamic_slice_in_dim(states, skipped, 30).T.astype(dtype), WEIGHTS[:30]
    options = QUICK | {"samples": 4096, "critic": zero, "visits": visits}
    found = terms(regulated, 0.3, 0.31, key, **options)
    return found.violated["visits are the current pair's, from reset on"]


def test_the_episodes_of_another_pair_are_told_apart():
    """The cases are honest ones, an older gain, more noise, and rows that begin midway."""
    differs = jax.jit(feedback_differs)
    assert not any(differs(key, 0.3, 0.2, 0) for key in jax.random.split(KEY, 100))
    assert differs(KEY, 0.22, 0.2, 0) and differs(KEY, 0.3, 0.26, 0) and differs(KEY, 0.3, 0.2, 5)


@pytest.mark.slow
def test_rounding_is_not_taken_for_another_pair():
    """With no noise, the least difference between two steps would be significant."""
    differs = jax.jit(lambda gain: feedback_differs(KEY, gain, 0, 0, jnp.float32, own_noise=0))
    assert not differs(0.3) and not differs(0.3005) and differs(0.31)


@pytest.mark.slow
@pytest.mark.optimised
def test_honest_episodes_seldom_raise_an_alarm():
    alarms = jax.jit(lambda keys: jax.lax.map(feedback_differs, keys))
    assert not alarms(jax.random.split(KEY, 2000)).any()
    assert not jax.jit(lambda: feedback_differs(KEY, 0.3, 0, 0, jnp.bfloat16, own_noise=0))()


def test_the_noise_that_all_of_a_residuals_gradients_share_is_inside_the_interval():
    """The state is sold at a random price. All is linear, so the upper end has no slack."""
    market = System(
        jax.random.normal,
        lambda aim, s, key: jnp.array([aim, 1 + jax.random.normal(key)]),
        lambda aim, s, a, key: s / 2 + a[0],
        lambda s, a, following: s * a[1],
        0.9,
    )

    def upper(key):
        options = QUICK | {"horizon": 100, "samples": 2048, "critic": zero}
        found = terms(market, 0.0, 0.1, key, **options)
        return (found.advantage + found.penalty) / (1 - 0.9)

    uppers = jax.lax.map(upper, jax.random.split(KEY, 60))
    assert (uppers >= 0.9 * SLOPE).sum() >= 57 and np.median(uppers) < 1.2 * 0.9 * SLOPE


@pytest.mark.slow
def test_the_error_is_taken_over_episodes():
    """The state never moves, so an episode's many states are worth only one."""
    still = system(lambda s, a: s, lambda s, a: a * s)
    still = dataclasses.replace(still, reset=jax.random.normal)
    starts = np.random.default_rng(0).normal(size=64)
    visits = np.tile(starts[:, None], 40), WEIGHTS
    found = terms(still, 0.0, 1.0, KEY, critic=zero, visits=visits, **QUICK | {"samples": 4096})
    assert found.advantage == pytest.approx(starts.mean()) and found.applies
    assert found.advantage_error == pytest.approx(starts.std(ddof=1) / 8, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("bound", [coupled, decoupled])
def test_visits_serve_rollouts_too(bound):
    linear = system(lambda s, a: s / 2 + a, lambda s, a: s - a)
    found = bound(linear, 0.0, 0.01, KEY, visits=(0 * STATES, WEIGHTS), **QUICK | {"horizon": 60})
    assert found.estimate == pytest.approx(0.1 * (0.9 * SLOPE - 1)) and found.applies


@pytest.mark.slow
@pytest.mark.optimised
def test_the_gradient_agrees_with_finite_differences():
    task, random = regulators.two_masses(), np.random.default_rng(0)
    critic = stable.critic_of("exact", task, random)
    # The gradient holds a fitted distance fixed, so the differences must do so too.
    old, nearby = task.problem.params, stable.moved(task.problem.params, task.uphill, 0.05)
    metric = terms(task.problem.system, old, nearby, KEY, samples=64).metric
    declared = dataclasses.replace(
        task.problem.system, distance=lambda x, y: jnp.linalg.norm(metric @ (x - y))
    )
    problem = dataclasses.replace(task.problem, system=declared)

    @jax.jit
    @jax.value_and_grad
    def lower(size):
        return stable.judge(problem, stable.moved(old, task.uphill, size), critic, KEY).lower

    for size in 0.01, 0.1:
        rise = (lower(1.001 * size)[0] - lower(0.999 * size)[0]) / (0.002 * size)
        # The return's own slope is 6.2, and the gradient holds the probed states fixed.
        assert lower(size)[1] == pytest.approx(float(rise), abs=0.2)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_learner_reaches_most_of_the_gain_with_no_harmful_update():
    shares = learner.shares_of(jax.device_get(jax.jit(jax.vmap(train))(learner.KEYS)[0]))
    assert (np.diff(shares) >= 0).all() and shares[:, -1].min() >= 0.9

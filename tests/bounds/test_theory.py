"""The paper's lemmas and theorems, on seeded problems."""

import jax
import numpy as np
import pytest

import confbound as cb
from confbound.bounds._residual import residual_series
from confbound.study import ALL_BOUNDS
from tests import oracle

SEEDS = range(8)


@pytest.fixture(params=SEEDS)
def step(request):
    mdp, pair, candidate = oracle.random_step(request.param, roughness=0.02 * 1.7**request.param)
    current = cb.evaluate(mdp, pair)
    return mdp, current, candidate, cb.advantages(current, candidate)


def test_theorem_6_1(step):
    mdp, current, candidate, gains = step
    identity = oracle.solve(mdp, candidate).occupancy @ gains.coupled_by_state / (1 - mdp.discount)
    assert identity == pytest.approx(oracle.improvement(mdp, current.pair, candidate), abs=1e-12)


def test_lemma_5_1(step):
    mdp, current, candidate, gains = step
    exact = oracle.solve(mdp, current.pair)
    defined = np.einsum("sa,sat,sat->s", candidate.policy, candidate.config, exact.u) - exact.v
    summed = gains.policy_by_state + (candidate.policy * gains.config_by_state_action).sum(1)
    np.testing.assert_allclose(gains.coupled_by_state, defined, atol=1e-12)
    np.testing.assert_allclose(summed, defined, atol=1e-12)


def test_lemma_9_1(step):
    mdp, _, candidate, _ = step
    f = np.random.default_rng(0).normal(size=oracle.STATES)
    f = f / cb.lipschitz.seminorm(f, mdp.state_metric)
    backed_up = cb.lipschitz.seminorm(oracle.solve(mdp, candidate).kernel @ f, mdp.state_metric)
    limit = cb.lipschitz.config(mdp, candidate) * (1 + cb.lipschitz.policy(mdp, candidate))
    assert backed_up <= cb.lipschitz.kernel(mdp, candidate) <= limit


def test_lemmas_9_2_and_9_3(step):
    mdp, current, candidate, gains = step
    states, actions = mdp.state_metric, mdp.action_metric
    config_slope = cb.lipschitz.seminorm(gains.config_by_state_action, (states, actions))
    distance = (
        current.occupancy @ cb.wasserstein(candidate.policy, current.pair.policy, actions).upper
    )
    assert abs(gains.coupled - gains.policy - gains.config) <= distance * config_slope
    limit = cb.lipschitz.seminorm(gains.policy_by_state, states)
    limit += (1 + cb.lipschitz.policy(mdp, candidate)) * config_slope
    assert cb.lipschitz.seminorm(gains.coupled_by_state, states) <= limit


def test_corrected_value_bounds_hold(step):
    mdp, current, _, _ = step
    constants = (
        f(mdp, current.pair)
        for f in (cb.lipschitz.reward, cb.lipschitz.policy, cb.lipschitz.config)
    )
    limits = cb.lipschitz.value_bounds(mdp.discount, *constants)
    metrics = mdp.state_metric, mdp.action_metric, mdp.state_metric
    for name in "vqu":
        values = getattr(current, name)
        assert cb.lipschitz.seminorm(values, metrics[: values.ndim]) <= getattr(limits, name)


@pytest.mark.parametrize("name", [name for name in ALL_BOUNDS if name != "decoupled_as_printed"])
def test_no_proved_bound_exceeds_the_true_improvement(name):
    applied = 0
    for seed in range(60):
        options = {
            "roughness": 0.1 ** (seed % 3),
            "size": 0.1 ** (seed % 4),
            "discount": 1 - 0.3 ** (seed % 5),
        }
        mdp, pair, candidate = oracle.random_step(seed, **options)
        certificate = ALL_BOUNDS[name](cb.evaluate(mdp, pair), candidate)
        assert certificate.lower <= oracle.improvement(mdp, pair, candidate) <= certificate.upper
        applied += int(certificate.applies)
    assert applied >= 30


def test_occupancy_shifts_bound_the_exact_distance(step):
    mdp, current, candidate, _ = step
    reached = oracle.solve(mdp, candidate).occupancy
    exact = oracle.wasserstein(reached, current.occupancy, oracle.line_distances(mdp.state_metric))
    coupled = cb.occupancy_shift.coupled(current, candidate)
    assert exact <= coupled <= cb.occupancy_shift.decoupled(current, candidate)


def test_theorem_6_3_is_never_positive_from_a_discount_of_one_half():
    for seed in SEEDS:
        mdp, pair, candidate = oracle.random_step(seed, roughness=0.01, size=1e-3, discount=0.5)
        certificate = cb.bounds.decoupled(cb.evaluate(mdp, pair), candidate)
        assert certificate.applies and not certificate.improves


def test_series_matches_its_sum_at_every_edge():
    sizes, stretches = [0, 1e-3, 1, 40, np.inf], [0, 0.3, 1, 1 / 0.9, 2, 1e6, np.inf]
    cases = np.stack(np.meshgrid(sizes, sizes, stretches, [0, 0.5, 0.9]), -1).reshape(-1, 4)
    sums, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: residual_series(*x))))(cases)
    assert np.isfinite(slopes[np.isfinite(sums)]).all() and not np.isnan(slopes).any()
    t = np.arange(500)
    for (a, b, stretch, discount), found in zip(cases.tolist(), np.asarray(sums), strict=True):
        known = np.isfinite(a) and np.isfinite(stretch)
        with np.errstate(all="ignore"):
            terms = np.minimum(a * stretch**t if a else 0, b) if known else np.full(len(t), b)
            exact = np.where(discount**t > 0, discount**t * terms, 0).sum()
        if np.isinf(b) and a and discount * stretch >= 1:
            exact = np.inf
        assert exact * (1 - 1e-14) <= found <= exact * (1 + 1e-9) + 1e-40, (a, b, stretch, discount)

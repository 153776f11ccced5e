"""Betting, against binomial probabilities and plain NumPy."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.stats

from benchmarks.paired import hedged_interval
from confbound.statistics import adaptive_lower_bound, grid_lower_bound, samples_needed

pytestmark = pytest.mark.optimised

ZERO, TWO_AND_A_HALF_PERCENT = np.array(0.0), np.array(0.025)


@partial(jax.jit, static_argnums=0)
def batched(bound, samples, *arguments, **options):
    return jax.vmap(lambda x: bound(x, *arguments, **options))(samples)


def each(*arguments, **options):
    return np.asarray(batched(*arguments, **options))


def test_the_grid_bound_is_where_the_wealth_of_the_formula_reaches_its_target(grid_weights):
    samples = np.random.default_rng(0).random(500)
    found = float(grid_lower_bound(samples, ZERO, TWO_AND_A_HALF_PERCENT))
    shares = 0.95 / 2.0 ** np.arange(15)[:, None]
    wealth = np.prod(1 + shares * (samples / found - 1), axis=1) @ grid_weights
    assert 40 <= wealth < 40.001


def test_the_grid_bound_fails_no_more_often_than_it_says():
    """Exact probabilities, for every count of successes."""
    bounds = each(grid_lower_bound, np.tri(61, 60, -1), ZERO, np.array(0.25))
    for chance in np.geomspace(1e-3, 0.999, 80):
        assert scipy.stats.binom.pmf(np.flatnonzero(bounds > chance), 60, chance).sum() <= 0.25


@pytest.mark.parametrize("edge", [0.0, 0.2])
def test_the_adaptive_bound_fails_no_more_often_than_it_says(edge):
    """Exact probabilities, for every sequence of eleven successes and failures."""
    sequences = (np.arange(2**11)[:, None] >> np.arange(11)) % 2
    floor, failure, edges = np.array(-1.0), np.array(0.25), np.full(11, edge)
    bounds = each(adaptive_lower_bound, 2.0 * sequences - 1, floor, failure, edge=edges)
    successes = sequences.sum(1)
    rates = [
        (chance**successes * (1 - chance) ** (11 - successes))[bounds > 2 * chance - 1].sum()
        for chance in np.linspace(0.005, 0.995, 100)
    ]
    assert 0.15 < max(rates) <= 0.25


@pytest.mark.parametrize("spread", [0.001, 0.05, 0.3])
def test_the_adaptive_bound_beats_hedged_betting(spread):
    samples = np.random.default_rng(0).uniform(-spread, spread, (30, 1000))
    ours = each(adaptive_lower_bound, samples, np.array(-1.0), TWO_AND_A_HALF_PERCENT)
    theirs = [hedged_interval(x, 1.0, 0.5)[0] for x in samples]
    assert np.mean(samples.mean(1) - ours) < 0.9 * np.mean(samples.mean(1) - theirs)


def test_the_forecast_of_samples_is_about_what_it_takes():
    needed = samples_needed(0.02, 0.3, 1.0, 0.025)
    samples = np.random.default_rng(0).uniform(-0.5, 0.54, (30, 2 * needed))
    passes = [
        np.mean(each(adaptive_lower_bound, x, np.array(-1.0), TWO_AND_A_HALF_PERCENT) > 0)
        for x in (samples[:, : needed // 4], samples)
    ]
    assert passes[0] < 0.5 < passes[1]


def test_padding_changes_nothing():
    samples = np.random.default_rng(0).random(500)
    padded, where = np.r_[samples[:300], np.full(200, 9.0)], np.arange(500) < 300
    found = grid_lower_bound(padded, ZERO, TWO_AND_A_HALF_PERCENT, where=where)
    assert found == pytest.approx(grid_lower_bound(samples[:300], ZERO, TWO_AND_A_HALF_PERCENT))

"""Each float32 step errs on the safe side of the same step in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp, softmax

from confbound.offpolicy import Dataset, _evidence, _experiment, _range, _ratios, _weights
from confbound.statistics import Winnings, _betting

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]
SHAPE = 100, 30
ROWS = 3000


def draw(seed, low, high, shape=ROWS):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def wide(values, shape=None):
    return np.asarray(values, float).reshape(shape or np.shape(values))


def episodes():
    structure = {"episode": np.arange(ROWS) // SHAPE[1], "terminated": np.zeros(ROWS, bool)}
    return Dataset(*np.zeros((3, ROWS), int), np.ones(ROWS), **structure).episodes


def test_ratios_and_the_total_variation():
    logits, chances = draw(0, -5, 5, (ROWS, 2, 3)), draw(1, 0.01, 1)
    data = Dataset(logits, np.zeros(ROWS, int), np.zeros(ROWS), chances, fitted=True)
    policy = _ratios.reader_of(data, lambda which, seen: seen[which], jnp.array(0))
    found = _ratios.compare(data, policy, jnp.array(0), jnp.array(1))
    exact = log_softmax(wide(logits), -1)[:, 0, 0] - np.log(wide(chances))
    assert (abs(wide(found.candidate.log) - exact) <= wide(found.candidate.error)).all()
    distance = abs(np.diff(softmax(wide(logits), -1), axis=1)).sum((1, 2)) / 2
    assert (wide(found.distance) >= distance).all()


@pytest.mark.parametrize("size", [1.0, 1e-39])
def test_floors_and_ceilings(size):
    reward, discount = draw(0, -size, size), np.float32(0.9)
    ends = jnp.array(-99.0), jnp.array(99.0)
    task = _range.LoggedReturn(jnp.asarray(reward), discount, *ends, (jnp.zeros(()),) * 2)
    known = jax.jit(_range.LoggedReturn.known)(task, episodes())
    earned = (wide(reward, SHAPE) * float(discount) ** np.arange(SHAPE[1])).cumsum(1)
    assert (wide(known.floor, SHAPE) <= np.maximum.accumulate(earned, 1)).all()
    assert (wide(known.ceiling, SHAPE) >= np.minimum.accumulate(earned, 1)).all()


@pytest.mark.parametrize("end", [0.7, 1e-42])
def test_the_declared_range(end):
    task = _range.declared(jnp.zeros(ROWS), (-end, end), 1, episodes())
    assert float(task.least) <= -end and float(task.greatest) >= end


def test_weights_and_their_sums():
    logs = draw(0, -1, 1)
    ratios = _weights.Ratios(jnp.asarray(logs), jnp.zeros(ROWS), None, None)
    weights = jax.jit(_weights.weights_of)(episodes(), ratios)
    assert (wide(weights, SHAPE) <= np.exp(wide(logs, SHAPE).cumsum(1))).all()
    sums = jax.jit(_weights._summed)(episodes(), weights)
    assert (wide(sums, SHAPE) <= wide(weights, SHAPE).cumsum(1)).all()


def test_the_mean_of_a_unit():
    samples = draw(0, -1, 1)
    data = Dataset(*np.zeros((3, ROWS), int), np.ones(ROWS), unit=np.arange(ROWS) // SHAPE[1])
    means = wide(jax.jit(type(data.episodes).pooled)(data.episodes, samples))
    assert (means[: SHAPE[0]] <= wide(samples, SHAPE).mean(1)).all() and not means[SHAPE[0] :].any()


def test_the_account():
    logs, covered, gains, stakes = draw(0, -1, 1), draw(1, 0.5, 1), draw(2, 0, 1), draw(3, 0, 0.1)
    ratios = _weights.Ratios(*map(jnp.asarray, (logs, 0 * logs, covered, 0 * logs + 3)))
    found = jax.jit(_weights._account)(episodes(), ratios, gains, stakes, jnp.array(4.0))
    steps = wide(gains) - wide(stakes) * (np.exp(wide(logs)) - wide(covered))
    assert (wide(found, SHAPE) <= steps.reshape(SHAPE).cumsum(1)).all()


def test_the_floor_of_an_experiment():
    designs = np.random.default_rng(0).dirichlet(np.ones(3), 200).astype(np.float32)
    task = _range.declared(jnp.zeros(ROWS), (0, 0.7), 1, episodes())
    found = jax.vmap(lambda x: _experiment.reach_of(x, task, has_current=True))(designs)
    width = float(task.greatest) - float(task.least)
    assert (wide(found) >= width * wide(designs).sum(1) / wide(designs).min(1)).all()


def test_the_samples_of_an_experiment():
    logs, reward, level = draw(0, -1, 1, (2, ROWS)), draw(1, 0, 1), draw(2, 0, 1)
    # The true logarithms are as far from the computed ones as their errors allow.
    error = np.full(ROWS, 1e-5, np.float32)
    exact = np.exp(wide(logs) + wide(error) * np.random.default_rng(3).choice([-1, 1], logs.shape))
    new, old = (_weights.Ratios(x, error, jnp.ones(ROWS), None) for x in logs)
    task = _range.LoggedReturn(reward, jnp.ones(()), jnp.zeros(()), jnp.ones(()), ())
    known = _range.Known(reward, reward, reward, reward)
    found = jax.jit(_experiment.centred_gain)(task, known, new, old, level)
    assert (wide(found) <= (exact[0] - exact[1]) * (wide(reward) - wide(level))).all()


def test_the_winnings():
    samples = draw(0, -1, 1, (200, 100))
    won = jax.vmap(lambda x: Winnings.on(x, 100))(samples)
    bets = wide(_betting._BOLD_GRID.astype(np.float32))
    assert (wide(won.logs) <= np.log1p(bets[:, None] * wide(samples)[:, None]).sum(-1)).all()
    wealth = jax.vmap(lambda x: x._log_wealth(-0.25))(won)
    exact = np.log(_betting._BOLD_WEIGHTS) + wide(won.logs) - 100 * np.log1p(-0.25 * bets)
    assert (wide(wealth) <= logsumexp(exact, 1)).all()


def test_the_ends_in_units_of_return():
    won, units = Winnings.on(jnp.asarray(draw(0, 0, 1)), ROWS), draw(1, 1, 9)
    failure = jnp.array(0.05)
    ends = _evidence.Evidence(won, jnp.asarray(units), jnp.zeros(())).lower(failure)
    assert (wide(ends) <= wide(units) * float(won.lower_bound(failure))).all()

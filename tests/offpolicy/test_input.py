"""Input that used to be misread gives the right answer, or an error that names its cause."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import confbound as cb
from confbound.offpolicy import Dataset, certify, diagnose, improve
from tests.offpolicy import world
from tests.steps import faulty, ways

UNIT = {"return_range": (0, 1)}


def constant(output, _):
    return output


def uniform(rows, actions=3, **options):
    """Only the last action pays."""
    action = np.random.default_rng(0).integers(actions, size=rows)
    chances = np.full(rows, 1 / actions)
    return Dataset(np.zeros(rows), action, 1.0 * (action == actions - 1), chances, **options)


def test_probabilities_are_not_taken_for_logits():
    judge = partial(certify, uniform(1000), constant, **UNIT)
    compiled = jax.jit(lambda output: judge(output).applies)
    for output in np.array([[0.15, 0.85, 0], [0, 1, 0], [0.17, 0.67, 0.17]]):
        with pytest.raises(ValueError, match="may be probabilities.*return their logarithms"):
            judge(output)
        assert not compiled(output)
    with pytest.raises(ValueError, match="may be probabilities"):
        judge(np.zeros(3), current=np.eye(3)[0])
    # Uniform probabilities are the same policy in either reading.
    assert compiled(np.full(3, 1 / 3)) and compiled(np.eye(3)[1] - 1)
    found = judge(jnp.log(jnp.array([0.15, 0.85, 0])))
    assert found.lower < -1 / 3 < found.upper < 0


def test_a_nan_is_traced_to_its_row():
    seen, action = np.array([0, 0, np.nan]), np.array([0.5, 1, 0])
    fields = np.zeros(3), np.ones(3)

    def squashed(_, seen):
        def log_prob(action):
            return norm.logpdf(jnp.arctanh(action), seen) - jnp.log1p(-(action**2))

        return SimpleNamespace(log_prob=log_prob)

    with pytest.raises(ValueError, match="Row 1: the policy gives NaN.*tanh"):
        certify(Dataset(seen, action, *fields), squashed, None, **UNIT)
    with pytest.raises(ValueError, match="Row 2: the observation has a NaN"):
        certify(Dataset(seen, action / 2, *fields), squashed, None, **UNIT)


@pytest.mark.parametrize("kind", [faulty.contradicted, faulty.clipped])
def test_a_dataset_that_is_built_under_jit_is_checked_too(kind):
    rows = kind(np.random.default_rng(0))
    is_valid = jax.jit(lambda *columns: Dataset(*columns).valid)
    columns = [rows[name].to_numpy() for name in rows]
    assert not is_valid(*columns)
    random = np.random.default_rng(0)
    if kind is faulty.clipped:
        columns[1] = random.normal(size=len(rows))
        columns[3] = np.asarray(norm.pdf(columns[1]))
    else:
        columns[1] = random.integers(3, size=len(rows))
    assert is_valid(*columns)


def test_units_do_not_hide_interleaved_environments():
    rows = faulty.interleaved(np.random.default_rng(0))
    with pytest.raises(ValueError, match="4 environments"):
        ways.from_arrays(rows, unit=np.zeros(len(rows), int))


def test_features_that_are_not_markov_do_not_look_like_resets():
    """Each of three contacts sees the same segment, and only the last one pays."""
    step, action = np.arange(3000) % 3, np.random.default_rng(0).integers(2, size=3000)
    ends = {"episode": np.arange(3000) // 3, "terminated": step == 2}
    assert Dataset(0 * step, action, 1.0 * (step == 2), np.full(3000, 0.5), **ends).valid


def test_a_log_on_the_host_is_certified():
    data = uniform(100)
    ends = [certify(x, constant, np.zeros(3), **UNIT).lower for x in (data, jax.device_get(data))]
    assert ends[0] == ends[1]


def test_narrow_integers_under_jit():
    action, chances = np.arange(256, dtype=np.uint8), np.full((256, 256), 1 / 256)
    assert jax.jit(lambda x: Dataset(x, x, 0.0 * x, chances).valid)(action)


def test_the_interleaved_buffer_gives_its_gain_once_its_environments_are_named():
    rows = faulty.buffer(np.random.default_rng(0), 4, 2000, lambda age: age == 1)
    data = cb.io.read_decisions(rows, features=["feature"], environment="tie")
    found = certify(data, constant, np.log([0.2, 0.8]), **UNIT)
    assert 0.25 < found.lower < 0.3 < found.upper < 0.35


def test_units_are_bet_on_one_by_one():
    """Units of unequal sizes count equally."""
    random = np.random.default_rng(0)
    unit, action = random.integers(60, size=500) ** 2 // 60, random.integers(2, size=500)
    reward, chances = random.random(500), np.array([0.1, 0.9])
    data = Dataset(0 * unit, action, reward, np.full(500, 0.5), unit=unit)
    found = certify(data, constant, np.log(chances), **UNIT)
    samples = (2 * chances[action] - 1) * reward
    means = [samples[unit == each].mean() for each in np.unique(unit)]
    assert float(found.lower) == pytest.approx(world.betting_bound(means, 1, 0.025), abs=1e-6)
    assert found.details["episodes"] == len(means)


def test_households_hold_the_truth_as_units():
    """Half of all households like each action, so no constant policy gains."""
    misses = {"unit": 0, "independent": 0}
    for seed in range(30):
        rows = faulty.households(np.random.default_rng(seed))
        for reading, unit in {"unit": rows["tie"], "independent": None}.items():
            data = ways.from_arrays(rows.drop(columns="tie"), unit=unit)
            found = certify(data, constant, np.array([-9.0, 9.0]), **UNIT)
            misses[reading] += not found.lower <= 0 <= found.upper
    assert misses["unit"] == 0 and misses["independent"] > 10


def test_a_split_keeps_units_whole():
    unit, seen = np.arange(400) % 40, []
    data = Dataset(unit, 0 * unit, 0.0 * unit, np.ones(400), unit=unit)

    def prepare(params, training):
        seen.extend(np.unique(training.observation, return_counts=True)[1])
        raise StopIteration

    with pytest.raises(StopIteration):
        improve(data, constant, np.zeros(2), jax.random.key(0), prepare=prepare, **UNIT)
    assert seen == [10] * 20
    with pytest.raises(ValueError, match="Row 1: the unit changes within its episode"):
        Dataset(*np.ones((4, 2), int), episode=[0, 0], terminated=[0, 1], unit=[0, 1])


def test_a_row_that_may_have_ended_is_allowed_to_have_nothing_left():
    """Every episode does end. The first action pays -1 and the second -2, so the gain is -0.5."""
    action = np.arange(1000) % 2
    ends = {"episode": np.arange(1000), "terminated": np.full(1000, np.nan)}
    data = Dataset(0 * action, action, -1.0 - action, np.full(1000, 0.5), **ends)
    found = diagnose(data, constant, np.array([-30.0, 0]), return_range=(-4, -1), discount=0.5)
    assert (found.at_worst, found.at_best) == pytest.approx((-4 + 1.5, -2 + 3.5))


def test_the_diagnosis_does_not_read_noise():
    judge = partial(diagnose, uniform(4000, 80), constant, **UNIT)
    for favourite in np.eye(80)[:8]:
        found = judge(30 * favourite)
        assert found.unsupported == 0 and "never takes" not in str(found)
    unchanged = judge(np.zeros(80))
    assert unchanged.episodes_needed is None and "show no difference" in str(unchanged)
    few = diagnose(uniform(150, 80), constant, 30 * np.eye(80)[uniform(150, 80).action[0]], **UNIT)
    assert few.episodes_needed is None and "too few for a forecast" in str(few)
    assert judge(np.r_[np.zeros(80), np.log(80)]).unsupported == pytest.approx(0.5, abs=0.1)


def test_a_log_that_grows_is_compiled_for_once():
    random, compiled = np.random.default_rng(0), []
    action, ended = random.integers(2, size=(2, 1000))
    ended[4::5], ended[:4] = 1, 0

    def judged(rows):
        ends = {"episode": (ended.cumsum() - ended)[:rows], "terminated": ended[:rows]}
        data = Dataset(np.zeros(rows), action[:rows], action[:rows], np.full(rows, 0.5), **ends)
        floor = cb.Constraint(action[:rows], 0, return_range=(0, 5))
        options = {"return_range": (0, 5), "constraints": [floor]}
        return partial(certify, data, constant, **options)

    def listener(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    logits = jnp.array([0, 0.5])
    padded = judged(600)(logits).lower
    assert padded == pytest.approx(jax.jit(judged(600))(logits).lower)
    jax.monitoring.register_event_duration_secs_listener(listener)
    ends = [float(judged(rows)(logits).lower) for rows in range(610, 1000, 37)]
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compiled) and len(set(ends)) == len(ends)


def test_a_baseline_does_not_serve_the_episodes_that_it_was_fitted_on():
    data = world.dataset(world.every_episode(2) * 4, every=True)
    asked = data, world.table, world.logits_of([[0.1, 0.1, 0.8], [0.2, 0.8, 0.0]])
    options = {"return_range": world.RANGE, "discount": 0.5}
    baseline = cb.offpolicy.fit_baseline(*asked, jax.random.key(0), episodes=25_600, **options)
    with pytest.raises(ValueError, match="baseline were trained on this log"):
        certify(*asked, baseline=baseline, **options)


def test_a_log_whose_probabilities_drift_is_not_split_at_random_unasked():
    random = np.random.default_rng(0)
    chance = np.linspace(0.5, 0.95, 1000)
    action, reward = faulty.coin(random, chance), faulty.coin(random, 0.5, 1000)
    taken = np.where(action, chance, 1 - chance)

    def prepare(*_):
        raise StopIteration

    def split(feature, **options):
        asked = Dataset(feature, action, reward, taken), constant, np.zeros(2), jax.random.key(0)
        improve(*asked, prepare=prepare, **options, **UNIT)

    with pytest.raises(ValueError, match="may have learnt.*learning_logger=False"):
        split(random.random(1000))
    with pytest.raises(StopIteration):
        split(random.random(1000), learning_logger=False)
    # Here the file is sorted by the feature that the logging policy reads.
    with pytest.raises(StopIteration):
        split(chance)

"""Randomised experiments, against enumeration and against the formulas in plain NumPy."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import logsumexp
from scipy.stats import binom, multinomial

from confbound.offpolicy import (
    Baseline,
    Dataset,
    Diagnosis,
    _certify,
    _experiment,
    _ratios,
    certify,
    diagnose,
)
from tests.offpolicy import world

DESIGN = np.array([0.25, 0.25, 0.5])
BETS = 0.99 / 2.0 ** np.arange(15)
ALWAYS = np.where(np.eye(3), 0, -np.inf)
ROWS = 16000


def logits(params, seen):
    return params


def experiment(seed=0, rates=(0.35, 0.2, 0.3), design=DESIGN, rows=ROWS):
    random = np.random.default_rng(seed)
    action = random.choice(len(design), rows, p=design)
    return random.random(rows), action, 1.0 * (random.random(rows) < np.take(rates, action))


def listed(chances, seen):
    """A policy whose mass on the design's actions may be less than 1."""
    return SimpleNamespace(log_prob=lambda action: jnp.log(chances[action]))


@pytest.mark.parametrize("has_current", [False, True])
def test_a_sample_has_at_most_the_gain_as_its_mean_and_keeps_to_its_floor(has_current):
    """Every action meets either end of the range. The fourth is one that the design never draws."""
    design = np.array([0.125, 0.375, 0.5, 0])
    action, reward = np.repeat(np.arange(3), 2), np.tile([-1.0, 3.0], 3)
    data = Dataset(0 * action, action, reward, design=design)
    question = _certify.checked_question(data, listed, design, (-1, 3), 1, None, 0.95, ())
    task, known = question.task, question.task.known(data.episodes)
    reach = float(_experiment.reach_of(data.design, task, has_current=has_current))

    @jax.jit
    def samples(new, old, level):
        found = _ratios.compare(data, question.policy, new, old if has_current else None)
        sides = found.candidate, found.current or _experiment.logging_ratios(found.candidate)
        return [_experiment.centred_gain(task, known, *x, level) for x in (sides, sides[::-1])]

    policies = [*np.eye(4), *np.random.default_rng(0).dirichlet(np.ones(4), 2)]
    pays, lowest = np.array([0.1, 0.9, 0.4]), 0
    chances = design[action] * np.where(reward > 0, pays[action], 1 - pays[action])
    for new, old in itertools.product(policies, policies if has_current else [design]):
        for level in (0.0, 1.0, 4.0):
            both = zip(samples(new, old, level), ((new, old), (old, new)), strict=True)
            for found, (one, other) in both:
                worst = (one - other)[:3] @ (4 * pays - 1) - one[3] - 3 * other[3]
                assert worst - 1e-9 < chances @ found <= worst + 1e-14
                lowest = min(lowest, found.min())
    assert lowest == pytest.approx(-reach, rel=1e-9)


def bound(samples, reach, failure, prior):
    """The mean at which the bets, each at its worst row of `samples`, just reach 1/δ."""
    won = np.log1p(BETS[:, None, None] * samples / reach).sum(-1).min(-1) + np.log(prior)

    def surplus(mean):
        return logsumexp(won - samples.shape[1] * np.log1p(BETS * mean / reach)) + np.log(failure)

    return brentq(surplus, -reach, reach, xtol=1e-13)


def mean_reward(reward, failure):
    least = 1 + world.betting_bound(reward - 1, 1, failure)
    return np.array([[least], [-world.betting_bound(-reward, 1, failure)]])


@pytest.mark.parametrize("level", [None, pytest.param(0.25, marks=pytest.mark.slow)])
def test_the_interval_is_that_of_the_formulas(level):
    seen, action, reward = experiment()
    data = Dataset(seen, action, reward, design=DESIGN)
    options = {"current": ALWAYS[1], "baseline": level and Baseline(lambda _: level)}
    found = certify(data, logits, ALWAYS[0], return_range=(0, 1), **options)
    levels = mean_reward(reward, 0.025 * 0.01) if level is None else np.array([[level]])
    samples = (4.0 * (action == 0) - 4.0 * (action == 1)) * (reward - levels)
    ends = [side * bound(side * samples, 4, 0.025 * 0.93, _experiment._PRIOR) for side in (1, -1)]
    np.testing.assert_allclose([found.lower, found.upper], ends, atol=1e-7)
    assert _experiment._PRIOR.sum() == pytest.approx(1, abs=1e-12)


@pytest.mark.slow
def test_a_small_step_keeps_the_higher_floor_of_any_log():
    design = np.array([0.01, 0.49, 0.5])
    data = Dataset(*experiment(design=design), design=design)
    found = certify(data, logits, np.log(design), return_range=(0, 1))
    exact = world.betting_bound(np.zeros(ROWS), 1, 0.025 * 0.05)
    assert exact - 1e-8 <= found.lower <= exact
    shares = _experiment._FOR_LEVEL, _experiment._FOR_GENERAL, _experiment._FOR_CENTRED
    assert sum(shares) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("rates", [(0.55, 0.5, 0.5), (0.18, 0.11, 0.15), (0.03, 0.02, 0.02)])
def test_the_interval_is_little_wider_than_the_normal_one(rates):
    seen, action, reward = experiment(1, rates)
    data = Dataset(seen, action, reward, design=DESIGN)
    found = certify(data, logits, ALWAYS[0], current=ALWAYS[1], return_range=(0, 1))
    arms = reward[action == 0], reward[action == 1]
    error = np.sqrt(sum(arm.var() / len(arm) for arm in arms))
    assert found.lower < rates[0] - rates[1] < found.upper < found.lower + 1.8 * 2 * 1.96 * error
    assert abs(found.details["estimated_gain"] - (arms[0].mean() - arms[1].mean())) < error / 10


@pytest.mark.slow
@pytest.mark.parametrize("has_current", [False, True])
def test_every_outcome_of_a_tiny_experiment(has_current):
    """The exact chance of a miss, at 10% confidence, with drawn and with fixed group sizes."""
    rows, design = 40, np.array([0.25, 0.75])
    counts = np.array([x for x in np.ndindex(*[rows + 1] * 3) if sum(x) <= rows])
    counts = np.c_[counts, rows - counts.sum(1)]
    cells = np.array([np.repeat(np.arange(4), each) for each in counts])

    def judged(cell):
        data = Dataset(0 * cell, cell // 2, 1.0 * (cell % 2), design=design)
        options = {"current": ALWAYS[1, :2] if has_current else None, "confidence": 0.1}
        found = certify(data, logits, ALWAYS[0, :2], return_range=(0, 1), **options)
        crosses = found.details["violated"]["the two ends do not cross"]
        return found.lower, found.upper, found.applies, crosses

    lower, upper, applies, crosses = map(np.asarray, jax.jit(jax.vmap(judged))(cells))
    is_fixed, worst = counts[:, :2].sum(1) == 10, 0
    for one, other in itertools.product([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99], repeat=2):
        gain = (one - other) * (1 if has_current else 0.75)
        drawn = multinomial.pmf(
            counts, rows, np.repeat(design, 2) * [1 - one, one, 1 - other, other]
        )
        fixed = is_fixed * binom.pmf(counts[:, 1], 10, one) * binom.pmf(counts[:, 3], 30, other)
        assert drawn @ ~(applies | crosses) < 1e-4
        misses = crosses | (lower > gain), crosses | (upper < gain)
        worst = max(worst, *(chances @ miss for chances in (drawn, fixed) for miss in misses))
    assert 0.01 < worst <= 0.45


@pytest.mark.slow
def test_units_that_share_one_action_are_judged_by_their_number():
    seen, action, reward = (np.repeat(x, 100) for x in experiment(rows=40))
    unit = np.repeat(np.arange(40), 100)
    options = {"current": ALWAYS[1], "return_range": (0, 1)}
    data = Dataset(seen, action, reward, design=DESIGN, unit=unit)
    pooled = certify(data, logits, ALWAYS[0], **options)
    one_each = Dataset(seen[::100], action[::100], reward[::100], design=DESIGN)
    single = certify(one_each, logits, ALWAYS[0], **options)
    assert pooled.applies and pooled.details["episodes"] == 40
    np.testing.assert_allclose([pooled.lower, pooled.upper], [single.lower, single.upper])
    with pytest.raises(ValueError):
        Dataset(seen, action, reward, design=DESIGN)


def test_a_log_that_looks_like_an_experiment_is_told_so():
    seen, action, reward = experiment()

    data = Dataset(seen, action, reward, DESIGN[action], design=DESIGN)
    declared = diagnose(data, logits, ALWAYS[0], current=ALWAYS[1], return_range=(0, 1))
    assert declared.design is None

    def advice(probability):
        return Diagnosis.of(declared.certificate, Dataset(seen, action, reward, probability))

    for probability in (DESIGN[action], np.tile(DESIGN, (ROWS, 1))):
        assert advice(probability).design == tuple(DESIGN)
        assert "declare its `design`" in str(advice(probability))
    assert advice(DESIGN[action] + 0.001 * (seen > 0.5)).design is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give `probability`"),
        ({"design": [0.33, 0.33, 0.33]}, "Write a third as 1/3"),
        ({"design": [1.5, -0.25, -0.25]}, "exact probabilities"),
        ({"design": [np.nan, 0.5, 0.5]}, "exact probabilities"),
        ({"design": 0.5}, "one probability for each"),
        ({"design": [0.5, 0.5]}, "the action is not from 0 to 1"),
        ({"design": [0.5, 0.5, 0]}, "gives this row's action no probability"),
        ({"design": [1 / 3] * 3}, "contradict the design"),
        ({"design": [0.24, 0.24, 0.48, 0.04]}, "contradict the design"),
        ({"design": DESIGN, "fitted": True}, "cannot be fitted"),
        ({"design": DESIGN.astype(np.float16)}, "float16"),
        ({"design": DESIGN, "probability": np.full(ROWS, 0.25)}, "not that of the design"),
        ({"design": {"a": 0.5, "b": 0.5}}, "needs action_labels"),
        ({"design": {"a": 0.5, "x": 0.5}, "action_labels": "abc"}, "the action 'x'"),
    ],
)
def test_a_wrong_design_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(*experiment(), **options)


def test_chances_that_depend_on_a_feature_are_no_design():
    seen, _, reward = experiment()
    action = 1 * (np.random.default_rng(1).random(ROWS) < np.where(seen > 0.5, 0.7, 0.3))
    with pytest.raises(ValueError, match="at some values of feature 0"):
        Dataset(seen, action, reward, design=[0.5, 0.5])


def test_chances_that_depend_on_another_column_are_no_design():
    seen, _, reward = experiment()
    country = np.where(seen > 0.5, "fr", "de")
    action = 1 * (np.random.default_rng(1).random(ROWS) < np.where(seen > 0.5, 0.7, 0.3))
    with pytest.raises(ValueError, match="at some values of the column 'country'.*`ignore`"):
        Dataset(0 * seen, action, reward, design=[0.5, 0.5], others={"country": country})


def test_copies_of_the_action_and_the_reward_do_not_contradict_a_design():
    seen, action, reward = experiment(rates=(0.1, 0.6, 0.3))
    rows = np.argsort(action)
    seen, action, reward = seen[rows], action[rows], reward[rows]
    others = {"arm": np.take([*"bca"], action), "paid": 9 * reward, "line": np.arange(ROWS)}
    assert Dataset(seen, action, reward, design=DESIGN, others=others).valid


def test_a_logged_probability_may_differ_from_the_design_only_by_rounding():
    design = np.array([0.985, 0.015])
    seen, action, reward = experiment(design=design)
    Dataset(seen, action, reward, np.take([0.99, 0.02], action), design=design)
    for rare in (0.018, np.where(seen > 0.5, 0.01, 0.02)):
        with pytest.raises(ValueError, match="not that of the design"):
            Dataset(seen, action, reward, np.where(action, rare, 0.985), design=design)


@pytest.mark.parametrize("unit", [None, np.arange(ROWS) // 4])
def test_a_design_that_changed_over_time_is_refused(unit):
    seen, _, reward = experiment()
    action = 1 * (seen < np.repeat([0.2, 0.8], ROWS // 2))
    with pytest.raises(ValueError, match="at some values of time"):
        Dataset(0 * seen, action, reward, design=[0.5, 0.5], time=np.arange(ROWS), unit=unit)


@pytest.mark.parametrize("known", [{"design": [0.5, 0.5]}, {"probability": np.full(400, 0.5)}])
def test_the_steps_of_an_episode_may_not_share_one_draw(known):
    seen, action, reward = experiment(design=[0.5, 0.5], rows=400)
    episodes = {"episode": np.arange(400) // 4, "terminated": np.arange(400) % 4 == 3}
    Dataset(seen, action, reward, **known, **episodes)
    with pytest.raises(ValueError, match="give the customer as `unit`"):
        Dataset(seen, np.repeat(action[:100], 4), reward, **known, **episodes)


@pytest.mark.slow
def test_units_may_share_one_draw_among_episodes_of_one_row():
    action, rows = np.repeat(np.arange(20) < 14, 200).astype(int), np.arange(4000)
    structure = {"episode": rows, "terminated": rows >= 0, "unit": rows // 200}
    with pytest.warns(UserWarning, match="leave out `episode`") as caught:
        data = Dataset(0 * rows, action, 0.0 * rows, design=[0.5, 0.5], **structure)
    assert caught[0].filename == __file__
    assert certify(data, logits, ALWAYS[1, :2], return_range=(0, 1)).applies


def test_a_traced_design_is_checked_too():
    @jax.jit
    def is_valid(design):
        return Dataset(*experiment(), design=design).valid

    assert is_valid(DESIGN) and not is_valid(DESIGN[::-1]) and not is_valid(DESIGN * 0.9)

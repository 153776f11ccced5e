"""The sequential test, against exact probabilities and known gains."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.numerics import Interval
from confbound.statistics import Gambler
from tests import soak_trials

sequential = cb.trials.sequential
TEST = sequential(budget=50, return_range=(0, 1))


def ended(test, outcomes, **options):
    state = test.init()
    for current, candidate in outcomes:
        state, _ = test.step(state, current, candidate, **options)
        if state.is_over:
            break
    return state


def test_neither_end_fails_more_often_than_it_says_on_any_successes():
    """Exact probabilities, for every sequence of seven wins, ties and losses."""
    test = sequential(budget=7, return_range=(0, 1), confidence=0.5)
    differences = np.array(list(itertools.product([-1, 0, 1], repeat=7)))
    history = soak_trials.histories(test, differences < 0, differences > 0)
    lower, upper = history.lower.max(1), history.upper.min(1)
    counts = np.stack([(differences == x).sum(1) for x in (-1, 0, 1)], 1)
    rates = []
    for loss, win in itertools.product(np.linspace(0, 1, 41), repeat=2):
        if loss + win <= 1:
            chances = np.prod(np.array([loss, 1 - loss - win, win]) ** counts, 1)
            rates.append([chances @ (lower >= win - loss), chances @ (upper <= win - loss)])
    assert (np.max(rates, 0) > 0.2).all() and np.max(rates) <= 0.25


@pytest.mark.parametrize("tasks", [3, 1])
@pytest.mark.sliced
def test_no_round_gains_on_average_against_a_mean_that_is_not_too_low(tasks):
    """Exact expectations, over tasks that differ and a control that is biased and skewed."""
    random = np.random.default_rng(0)
    points = np.array(list(itertools.product([-1.0, 0.0, 1.0], [-1.0, 1.0])))
    rounds = np.array(list(itertools.product(range(6), repeat=tasks)))
    means = np.linspace(-0.99, 0.99, 100)
    start = Gambler.start(means, 0.05)
    play = jax.jit(jax.vmap(Gambler.play, (None, None, None, 0, 0, None)))
    for _ in range(50):
        chances = random.dirichlet(np.full(6, 0.3), tasks)
        mean, control_mean = (chances @ points).mean(0)
        # Whatever it has seen so far, the gambler's next bet must be fair.
        seen = start._replace(seen=np.int32(9), average=random.uniform(-1, 1, 2))
        known = Interval(np.array(control_mean), np.array(control_mean + 0.01))
        wealth = np.array(play(seen, means, 20, *points[rounds].transpose(2, 0, 1), known).wealth)
        expected = chances[np.arange(tasks), rounds].prod(1) @ wealth
        assert (wealth > 0).all() and (expected[means >= mean] <= 0.05).all()
        assert expected[0] > 0.05 or mean < -0.5


def test_a_mean_counts_only_once_all_below_it_are_rejected():
    means = jnp.array([-0.5, 0.0, 0.5])
    gambler = Gambler.start(means, 0.05)
    found = [gambler._replace(wealth=jnp.array(x)) for x in ([0, 1, 1], [1, 0, 1], [1, 1, 1])]
    assert [x.lower_bound(means) for x in found] == [-1, -0.5, 0.5]


@pytest.mark.parametrize("kind", soak_trials.KINDS)
@pytest.mark.sliced
def test_intervals_miss_no_more_often_than_they_say(kind):
    assert soak_trials.misses(kind, 200, confidence=0.5) <= soak_trials.allowed(200, 0.5)


@pytest.mark.slow
def test_a_close_case_takes_about_as_few_pairs_as_the_best_test_for_successes():
    """That test, STEP, takes 101 on average."""
    outcomes = np.random.default_rng(0).random((2, 300, 200)) < np.array([0.4, 0.56])[:, None, None]
    test = sequential(budget=200, return_range=(0, 1), confidence=0.9)
    undecided = soak_trials.histories(test, *outcomes).lower[:, :-1] <= 0
    assert 1 + undecided.sum(1).mean() < 110


@pytest.mark.parametrize(
    ("outcomes", "options", "verdict", "is_early"),
    [
        ((0, 1), {}, "better", True),
        ((0.9, 0.4), {}, "worse", True),
        ((1, 1), {}, "cannot tell", False),
        ((1, 1), {"margin": 0.1}, "no worse than the margin", True),
        ((1, 0.5), {"margin": 0.1}, "worse", True),
        ((1, 0.8), {"margin": 0.21}, "worse", False),
        ((-3, 1e300), {"return_range": None, "wins": True}, "wins more often", True),
        ((np.inf, 2), {"return_range": None, "wins": True}, "loses more often", True),
    ],
)
def test_verdicts(outcomes, options, verdict, is_early):
    state = ended(sequential(**{"budget": 50, "return_range": (0, 1)} | options), [outcomes] * 99)
    assert (state.verdict, state.pairs < 50, state.pairs <= 50) == (verdict, is_early, True)
    assert ("wins" in repr(state.certificate)) == ("wins" in options)


def test_ends_that_cross_withdraw_the_certificate():
    state = TEST.init()
    for outcomes in [(0, 1)] * 20 + [(1, 0)] * 60:
        state, certificate = TEST.step(state, *outcomes)
    assert not certificate.applies and "pairs that are alike" in repr(certificate)


@pytest.mark.slow
def test_simulations_under_other_conditions_are_noticed():
    random = np.random.default_rng(0)
    _, outcomes, simulated = soak_trials.a_biased_simulator(random, 1, 2200)
    for order, applies in (1, True), (-1, False):
        simulations = simulated[::order, 0, 200:]
        test = sequential(budget=200, return_range=(0, 1), simulations=simulations)
        found = test.replay(*outcomes[:, 0, :200], simulated=simulated[:, 0, :200])[0].certificate
        assert found.applies == applies != ("same conditions" in repr(found))


@pytest.mark.slow
def test_a_round_of_many_tasks_does_not_overflow(in_32_bits):
    test = sequential(budget=1500, return_range=(0, 1), tasks=500)
    assert ended(test, [(np.full(500, 0.3), np.full(500, 0.6))] * 3).verdict == "better"


def test_a_lost_trial_counts_against_both_ends():
    def after(pair):
        state = TEST.init()
        for outcomes in [pair, *[(0.4, 0.6)] * 20]:
            state, certificate = TEST.step(state, *outcomes)
        return certificate

    lost = after((0.5, None))
    assert lost.lower == pytest.approx(after((0.5, 0)).lower)
    assert lost.upper == pytest.approx(after((0.5, 1)).upper)


def test_a_step_compiles_once_for_any_settings_and_any_kind_of_number(compilations):
    TEST.step(TEST.init(), 0, 1)
    other = sequential(budget=9, return_range=(-5, 5), confidence=0.8, margin=1)
    compilations.clear()
    state = other.init()
    for outcome in (True, 1, 0.5, np.float32(0.5), np.array([2]), None):
        state, _ = other.step(state, outcome, 1)
    assert not compilations and state.pairs == 6


def test_steps_give_the_same_in_a_scan_and_bad_traced_outcomes_void_the_test():
    current, candidate = np.random.default_rng(0).random((2, 12))
    state, history = TEST.replay(current, candidate)
    expected = ended(TEST, zip(current, candidate, strict=True))
    assert (
        eqx.tree_equal(state, expected, rtol=1e-9) and history[-1].lower == state.certificate.lower
    )
    scan = jax.jit(lambda *x: jax.lax.scan(lambda state, y: TEST.step(state, *y), TEST.init(), x))
    np.testing.assert_allclose(scan(current, candidate)[1].lower, history.lower)
    for bad in (np.nan, 1.1):
        found = scan(current, np.where(np.arange(12) == 5, bad, candidate))[1]
        assert found.applies.tolist() == [True] * 5 + [False] * 7
    with pytest.raises(ValueError, match="sorted or grouped"):
        TEST.replay(current, np.sort(candidate)[::-1])


def test_a_saved_test_goes_on_as_if_it_had_never_stopped(tmp_path):
    path = tmp_path / "test.json"
    state = ended(TEST, np.random.default_rng(0).random((9, 2)))
    cb.trials.save(path, state)
    assert eqx.tree_equal(TEST.step(cb.trials.load(path), 0, 1), TEST.step(state, 0, 1))
    with pytest.raises(ValueError, match="begun with budget=50, and cannot go on with budget=60"):
        sequential(budget=60, return_range=(0, 1)).step(cb.trials.load(path), 0, 1)
    with jax.enable_x64(False), pytest.raises(ValueError, match="saved in 64-bit mode"):
        cb.trials.load(path)
    text = path.read_text()
    for damaged in (text[:-9], "{}", "[]", text.replace('"arrays": [', '"arrays": [0, ')):
        path.write_text(damaged)
        with pytest.raises(ValueError, match="damaged"):
            cb.trials.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"return_range": None}, "either return_range"),
        ({"wins": True}, "either return_range"),
        ({"return_range": (0, np.inf)}, "must be finite"),
        ({"budget": 0}, "budget must be a positive integer"),
        ({"tasks": 60}, "60 tasks need at least 60"),
        ({"margin": -1}, "margin must be one finite number"),
        ({"confidence": 95}, "strictly between"),
        ({"simulations": np.zeros((9, 2))}, r"\(current, candidate\)"),
        ({"simulations": ([0, 1], [1])}, "equally long"),
        ({"simulations": ([0, np.nan], [1, 1])}, "NaN or None"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        sequential(**{"budget": 50, "return_range": (0, 1)} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidate": 1.5}, r"candidate is 1.5, outside return_range \(0.0, 1.0\)"),
        ({"current": np.nan}, "current is nan, which is no outcome. Give None"),
        ({"current": "1"}, "must be a number"),
        ({"current": [0, 1]}, r"one outcome, not shape \(2,\)"),
        ({"simulated": (0, 1)}, "both or neither"),
        ({"state": (TEST.init(), None)}, "not tuple"),
    ],
)
def test_bad_outcomes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        TEST.step(**{"state": TEST.init(), "current": 0, "candidate": 1} | changes)

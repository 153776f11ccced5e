"""`certify_returns`, against binomial probabilities and known gains."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import confbound as cb
from confbound.statistics import grid_lower_bound
from confbound.statistics._order import are_both_sorted

judge = partial(cb.certify_returns, return_range=(0, 1))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.sliced
@pytest.mark.optimised
def test_returns_with_rare_large_values_are_covered(paired):
    random = np.random.default_rng(0)
    old = 1.0 + (random.random((1000, 200)) < 0.5)
    new = 100.0 * (random.random((1000, 200)) < 0.004)

    @jax.jit
    def judge_all(old, new, confidence):
        options = {"return_range": (0, 100), "paired": paired, "confidence": confidence}
        return jax.vmap(partial(cb.certify_returns, **options))(old, new)

    for confidence in (0.5, 0.95):
        found = judge_all(old, new, confidence)
        assert (found.basis, found.about) == ("statistical", "log") and found.applies.all()
        assert np.mean((found.lower > 0.4 - 1.5) | (found.upper < 0.4 - 1.5)) <= 1 - confidence


def test_pairing_helps_order_does_not_matter_and_nothing_impossible_is_claimed():
    old = np.random.default_rng(0).uniform(0, 0.9, 2000)
    paired, apart = judge(old, old + 0.01, paired=True), judge(old, old + 0.01)
    assert apart.lower < 0 < paired.lower < 0.01 < paired.upper < apart.upper
    assert judge(np.sort(old), np.sort(old)[::-1] + 0.01).lower == pytest.approx(apart.lower)
    single = judge([0], [1])
    assert -1 <= single.lower < 0 and 1 <= single.upper < 1 + 1e-14


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidate": [0, 1.5]}, r"candidate\[1\] is 1.5, outside return_range \(0, 1\)"),
        ({"current": [np.nan]}, r"current\[0\] is nan"),
        ({"current": []}, "one return for each episode"),
        ({"current": [0], "paired": True}, "equally many, but there are 1 and 2"),
        ({"return_range": (1, 0)}, "least first"),
        ({"return_range": (0, np.inf)}, "must be finite"),
        ({"return_range": 1}, "two numbers"),
        ({"confidence": 95}, "strictly between"),
    ],
)
def test_bad_returns_are_named(changes, message):
    arguments = {"current": [0, 1], "candidate": [1, 1], "return_range": (0, 1)}
    with pytest.raises(ValueError, match=message):
        cb.certify_returns(**arguments | changes)


def test_traced_returns_outside_the_range_claim_nothing():
    judge = jax.jit(partial(cb.certify_returns, return_range=(0, 1)))
    assert not any(judge(np.zeros(2), np.array([1, x])).applies for x in (2, np.nan))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("container", [list, np.array])
def test_a_list_that_grows_is_not_compiled_again(paired, container, compilations):
    old, new = np.random.default_rng(0).random((2, 1024))
    judge(container(old[:5]), container(new[:5]), paired=paired)
    compilations.clear()
    for count in (6, 77, 500, 1024):
        found = judge(container(old[:count]), container(new[: count - 1 + paired]), paired=paired)
        mean = new[: count - 1 + paired].mean() - old[:count].mean()
        assert float(found.details["mean"]) == pytest.approx(mean)
    assert not compilations


def test_both_ends_have_the_slope_of_the_mean():
    old, new = np.random.default_rng(0).random((2, 50))
    slopes = jax.jit(jax.grad(lambda x: judge(old[:30], x).lower))(jnp.asarray(new))
    np.testing.assert_allclose(slopes, 1 / 50)


@pytest.mark.parametrize(
    "arrange",
    [
        np.sort,
        lambda x: np.sort(x)[::-1],
        lambda x: np.sort(x.reshape(-1, 20)).ravel(),
        lambda x: np.roll(np.sort(x), 30),
    ],
)
def test_sorted_lists_are_not_paired_by_position(arrange):
    old, new = np.arange(100) % 10 < 5.0, np.arange(100) % 10 < 6.0
    found = judge(arrange(1.0 * old), arrange(1.0 * new), paired=True)
    assert not found.details["paired"] and found.lower < 0
    # The lists may depend on each other, so each of the four ends needs a quarter of the risk.
    ends = [grid_lower_bound(1.0 * x, np.array(0.0), np.array(0.0125)) for x in (new, ~old)]
    assert found.lower == pytest.approx(sum(ends) - 1)


@pytest.mark.parametrize("count", [16, 5, 8, 12, 30, 100])
@pytest.mark.sliced
@pytest.mark.optimised
def test_sorted_successes_are_covered(count):
    """Exact probabilities, for every two counts of successes in independent lists."""
    lists = np.tri(count + 1, count, -1)
    by_candidate = jax.vmap(partial(judge, paired=True), (None, 0))
    found = jax.jit(jax.vmap(by_candidate, (0, None)))(lists, lists)
    chances = np.linspace(0.02, 0.98, 25)
    weights = scipy.stats.binom.pmf(np.arange(count + 1), count, chances[:, None])
    for i, j in np.ndindex(25, 25):
        gain = chances[j] - chances[i]
        misses = (np.asarray(found.lower) > gain) | (np.asarray(found.upper) < gain)
        assert weights[i] @ misses @ weights[j] <= 0.05


@pytest.mark.parametrize(
    "key",
    [
        lambda x, noise: x > 0.5,
        lambda x, noise: x.round(1),
        lambda x, noise: x + 0.3 * noise,
        lambda x, noise: 2 * (np.arange(len(x)) // 20) + (x > 0.5),
    ],
    ids=["outcome", "rounded", "correlate", "outcome in batches"],
)
def test_roughly_sorted_lists_are_not_paired_by_position(key):
    random = np.random.default_rng(0)
    lists = 0.95 * (random.random((2, 1000)) < 0.5) + 0.05 * random.random((2, 1000))
    old, new = (x[np.argsort(key(x, random.normal(size=1000)), kind="stable")] for x in lists)
    found = judge(old, new, paired=True)
    assert not found.details["paired"] and found.lower < 0 < found.upper


def test_true_pairs_that_were_sorted_together_are_paired_once_shuffled():
    """Unshuffled, they look just like two unrelated lists, one of them sorted by a correlate."""
    random = np.random.default_rng(0)
    old = np.sort(random.uniform(0, 0.9, 1000))
    new = old + random.uniform(0, 0.04, 1000)
    assert not judge(old, new, paired=True).details["paired"]
    found = judge(*random.permutation([old, new], axis=1), paired=True)
    assert found.details["paired"] and 0 < found.lower < 0.02 < found.upper


@pytest.mark.parametrize(("count", "levels"), [(12, 1000), (24, 2), (100, 3), (300, 1000)])
@pytest.mark.sliced
@pytest.mark.optimised
def test_honest_pairs_are_seldom_taken_for_sorted(count, levels):
    """Equal lists are the hardest case, since one of them looks sorted whenever the other does."""
    draws = np.random.default_rng(0).integers(levels, size=(50_000, 1, count)).astype(float)
    alarms = jax.jit(jax.vmap(are_both_sorted, (0, None)))(draws.repeat(2, 1), count)
    assert alarms.mean() <= 1e-4


@pytest.mark.parametrize("counts", [(12, 12), (5, 40), (60, 60)])
@pytest.mark.sliced
@pytest.mark.optimised
def test_two_lists_of_successes_are_covered(counts):
    """Exact probabilities, for every two counts of successes."""
    lists = [np.tri(count + 1, count, -1) for count in counts]
    by_candidate = jax.vmap(partial(judge, confidence=0.5), (None, 0))
    found = jax.jit(jax.vmap(by_candidate, (0, None)))(*lists)
    lower, upper = np.asarray(found.lower), np.asarray(found.upper)
    chances = np.linspace(0, 1, 41)
    old, new = (scipy.stats.binom.pmf(np.arange(x + 1), x, chances[:, None]) for x in counts)
    for i, j in np.ndindex(41, 41):
        gain = chances[j] - chances[i]
        assert old[i] @ (lower > gain) @ new[j] <= 0.25 >= old[i] @ (upper < gain) @ new[j]


def test_two_lists_get_the_least_gain_that_their_wealths_leave(grid_weights):
    old, new = np.arange(100) < 55, np.arange(100) < 82
    means, shares = np.linspace(0.001, 0.999, 999), 0.95 / 2.0 ** np.arange(15)

    def wealth(samples):
        factors = 1 + shares[:, None] * (samples / means[:, None, None] - 1)
        return np.minimum(0.2 + 0.8 * factors.prod(-1) @ grid_weights, 1e9)

    is_left = wealth(1.0 * new)[:, None] * wealth(1.0 - old) < 40
    least = (means[:, None] + means - 1)[is_left].min()
    assert 0.01 < least - 0.006 < judge(old, new).lower <= least


def test_opponents_in_the_same_games_are_not_taken_for_independent():
    random = np.random.default_rng(0)
    won, is_drawn = random.random((2, 200)) < [[0.55], [0.2]]
    for old, new in (~won, won), (~won & ~is_drawn, won & ~is_drawn):
        assert judge(old, new).penalty > 1.1 * judge(old, random.permutation(new)).penalty

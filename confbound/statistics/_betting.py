"""Lower confidence bounds on a mean, by betting (Waudby-Smith and Ramdas, 2024).

The samples are never below a known lower bound a, the floor. To test a mean m, a gambler stakes
part of their wealth on each sample being above m, and cannot lose more than all of it. If the mean
is m or less, the wealth is a supermartingale, so by Ville's inequality it ever grows 1/δ-fold with
chance at most δ. The bound is the largest m at which it does. The wealth of each strategy here
falls as m rises, so a search finds that m. An upper bound is a lower bound on the negated samples.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from confbound.numerics import FULL, depth, frozen, growth, in_columns, pinned, total, with_slope_of

# The share of the wealth that one sample at the floor may take.
_MOST_STAKED = 0.95
_GRID = _MOST_STAKED / 2.0 ** np.arange(15)
# Bold bets suit few samples, where every bit of wealth counts, so they start with more of it.
_GRID_WEIGHTS = 1 / (np.arange(2, 17) * np.arange(3, 18))
_GRID_WEIGHTS /= _GRID_WEIGHTS.sum()
# A difference of importance weights vanishes for a small step, and then all depends on the boldest
# bet.
_BOLD_GRID = 0.99 / 2.0 ** np.arange(15)
_BOLD_WEIGHTS = 1 / (np.arange(1, 16) * np.arange(2, 17))
_BOLD_WEIGHTS /= _BOLD_WEIGHTS.sum()
# If one of those bets loses the share x of the wealth, -log(1 - x) is at most this times x.
_STEEPEST_LOSS = -math.log1p(-_BOLD_GRID[0]) / _BOLD_GRID[0]
_GUESSES_PER_ROUND = 15
_ROUNDS = 7
# Until samples say otherwise, they are taken to spread over this share of their distance to a.
_PRIOR_SPREAD = 0.5
_BOLDNESS = 0.9

_LOOKS = 256
_LEVELS = 128

_HALVINGS = 60
# Far more than the relative error of the logarithms, and of the arithmetic on the limits.
_ROUNDING = 1e-13

# For forecasts: betting pays about this much more than the normal approximation.
_BETTING_PREMIUM = 1.1


@jax.jit
def grid_lower_bound(
    samples: Float[Array, " n"],
    floor: Array,
    failure: Array,
    counts: Float[Array, "looks n"] | None = None,
    *,
    where: Bool[Array, " n"] | bool = True,
) -> Array:
    """Bounds the mean from below, by spreading the wealth over a fixed grid of constant bets.

    The bound fails with probability at most `failure`. The wealth rises with each sample, so a
    lower bound on a sample may stand in for it. The grid does not depend on n, so the bound may be
    taken again as samples come in.

    Args:
        counts: How often each sample had been seen, at each look at the wealth. By default there
            is one look, at the end, and the order of the samples does not matter.
        where: Which entries are samples. The others are padding, on which nothing is won or lost.
    """
    above = jnp.where(where, jnp.maximum(samples - floor, 0), 0)
    target = -jnp.log(failure)

    def wins(height: Array) -> Array:
        return _log_wealth(jnp.where(where, above / height, 1), counts).max() >= target

    height = _highest_win(lambda heights: jax.lax.map(wins, heights), above.max(), 1)
    return _raised(floor, height)


def _log_wealth(ratios: Float[Array, " n"], counts: Float[Array, "looks n"] | None) -> Array:
    """Returns the logarithm of the grid's wealth at each look, rounded down."""
    return jax.nn.logsumexp(_log_wealth_by_bet(ratios, counts), axis=0)


def _log_wealth_by_bet(
    ratios: Float[Array, " n"], counts: Float[Array, "looks n"] | None
) -> Float[Array, "bets looks"]:
    """Returns the logarithm of each bet's part of that wealth.

    Each ratio is a sample's height above the floor, divided by that of the tested mean.
    """
    shares = jnp.asarray(_GRID, ratios.dtype)[:, None]
    gains = jnp.log1p(shares * (ratios - 1))
    # The second row is what the rounding error is relative to. Each factor is at least 1 -
    # _MOST_STAKED, which magnifies the rounding of its argument, hence the term in `shares`.
    terms = jnp.stack([gains, jnp.abs(gains) + shares / 16])
    sums = total(terms)[..., None] if counts is None else jnp.dot(terms, counts.T, precision=FULL)
    roundings = depth(len(ratios)) if counts is None else len(ratios)
    # `roundings` pays for the sum over the samples, and the constant for making each term.
    error = growth(roundings + 160, ratios.dtype) * (sums[1] + 1)
    start = jnp.asarray(np.log(_GRID_WEIGHTS), ratios.dtype)[:, None]
    return start + sums[0] - error


class Winnings(NamedTuple):
    """What a grid of bets has won on samples x ≥ -1, in a form that serves for any mean m.

    The bet λ multiplies the wealth by (1 + λx) / (1 + λm). That is a constant bet like those of
    `grid_lower_bound`, and the same one where m = 0. But m drops out of the sum over the samples,
    so millions of them take one pass, in any order, and the bound has an exact gradient.

    Attributes:
        logs: For each bet, the sum of log(1 + λx), rounded down.
        rounds: How many samples there were.
        prior: Each bet's share of the first wealth. It must be settled before any sample is seen.
    """

    logs: Float[Array, " bets"]
    rounds: Array
    prior: Float[Array | np.ndarray, " bets"] = _BOLD_WEIGHTS

    @staticmethod
    def on(samples: Float[Array, " n"], count: ArrayLike) -> "Winnings":
        """Plays every bet on the samples. Entries that are not among the `count` must be 0."""
        samples = jnp.where(samples < -1, -1, samples)
        error = growth(depth(len(samples)) + 32, samples.dtype)
        at_stake = total(jnp.maximum(-frozen(samples), 0))
        columns = in_columns(samples)

        def won(share: Array) -> Array:
            gained = total(pinned(jnp.log1p(share * columns).sum(0)))
            # The error is relative to Σ|log(1 + λx)|, which is the sum plus twice its losses.
            size = jnp.abs(frozen(gained)) + 2 * _STEEPEST_LOSS * share * at_stake
            return gained - error * size

        shares = jnp.asarray(_BOLD_GRID, samples.dtype)
        return Winnings(jax.lax.map(won, shares), jnp.asarray(count, samples.dtype))

    def forecast(self, count: ArrayLike) -> "Winnings":
        """Predicts what another number of samples like these would win."""
        rounds = jnp.asarray(count, self.logs.dtype)
        return Winnings(self.logs * (count / self.rounds), rounds, self.prior)

    def refutes(self, mean: ArrayLike, failure: ArrayLike) -> Array:
        """Returns whether the true mean is shown to be above `mean`."""
        return self._log_wealth(mean) >= -jnp.log(failure)

    def lower_bound(self, failure: Array) -> Array:
        """Bounds the mean from below, with this chance of failure and an exact gradient."""
        fixed = frozen(self)
        # A height is a mean's distance above the floor of -1. No bet gains against one above this.
        highest = (
            1 + (jnp.expm1(fixed.logs / fixed.rounds) / _BOLD_GRID.astype(self.logs.dtype)).max()
        )
        wins = jax.vmap(lambda height: fixed.refutes(height - 1, frozen(failure)))
        height = _highest_win(wins, highest, _GUESSES_PER_ROUND)
        # The bound moves with the samples so as to keep the wealth at its target.
        steepness = -jax.grad(fixed._log_wealth)(height - 1)
        return with_slope_of(height - 1, self._log_wealth(height - 1) / steepness)

    def samples_to_refute_zero(self, failure: Array) -> Array:
        """Estimates how many samples like these would prove a positive mean. It may be inf."""
        rates = frozen(self.logs / self.rounds)
        to_gain = -jnp.log(failure * self.prior.astype(rates.dtype))
        return jnp.where(rates > 0, to_gain / rates, jnp.inf).min()

    def _log_wealth(self, mean: ArrayLike) -> Array:
        """Returns the logarithm of the wealth against this mean, rounded down."""
        dtype = self.logs.dtype
        # This is the logarithm of the divisors 1 + λm, over all of the samples.
        price = self.rounds * jnp.log1p(_BOLD_GRID.astype(dtype) * mean)
        error = frozen(growth(32, dtype) * (jnp.abs(self.logs) + jnp.abs(price) + 16))
        return jax.nn.logsumexp(jnp.log(self.prior.astype(dtype)) + self.logs - price - error)


def adaptive_lower_bound(
    samples: Float[Array, " n"],
    floor: Array,
    failure: Array,
    *,
    count: Array | int | None = None,
    edge: Float[Array, " n"] | float = 0.0,
) -> Array:
    """Bounds the mean from below, by setting each bet from the samples before it.

    So the samples must be in the order in which they were drawn.

    The stake is what it would take to reach the target with the samples that remain, as in Voráček
    and Orabona's sequential target-recalculating bets. It is held level near the target. So it
    rises with the wealth while its share of it does not, and the final wealth falls as m rises.

    Args:
        count: How many of the samples have been drawn so far. All, by default.
        edge: For each sample, a distance from the mean that should be told apart as soon as
            possible. It may depend only on earlier samples.
    """
    planned = len(samples)
    count = planned if count is None else count
    # In units of the floor's distance from 0, nothing below underflows.
    unit = jnp.maximum(jnp.abs(floor), jnp.finfo(samples.dtype).tiny)
    scaled = jnp.maximum(samples, floor) / unit
    lowest = floor / unit
    variance = _earlier_variance(scaled)
    # `haste` is Kelly's stake for each unit of wealth, if the mean is `edge` above the tested one.
    caution = _BOLDNESS / jnp.sqrt((planned - jnp.arange(planned)) * variance)
    haste = edge / unit / variance

    def wins(heights: Array) -> Bool[Array, " guesses"]:
        """Plays all samples against each of these means, and marks those that are refuted."""
        mean = lowest + heights

        def bet(index: Array, wealth: Array) -> Array:
            """Plays one sample. The wealth is counted in shares of its target, and stops there."""
            stake = _stake(wealth, heights, caution[index], haste[index])
            winnings = stake * (scaled[index] - mean)
            return jnp.where(wealth >= 1, wealth, _settled(wealth, winnings))

        start = jnp.full_like(heights, failure)
        return jax.lax.fori_loop(0, count, bet, start) >= 1

    drawn = jnp.arange(planned) < count
    highest = jnp.where(drawn, scaled - lowest, 0).max()
    return _raised(floor, unit * _highest_win(wins, highest, _GUESSES_PER_ROUND))


def _stake(wealth: Array, height: Array, caution: Array, haste: Array) -> Array:
    """Returns the stake on the next sample, for a wealth that is counted in shares of its target.

    Args:
        height: How far the tested mean is above the floor, which is the most that a sample loses.
        caution: Scales the stake that would reach the target by the last sample.
        haste: The least stake for each unit of wealth, if the gambler can afford it.
    """
    level = jnp.clip(wealth, jnp.finfo(wealth.dtype).tiny, math.exp(-0.5))
    wanted = level * jnp.sqrt(-2 * jnp.log(level)) * caution
    return jnp.minimum(jnp.maximum(wanted, haste * wealth), _MOST_STAKED * wealth / height)


def _settled(wealth: Array, winnings: Array) -> Array:
    """Adds winnings, which were rounded up to three times, to the wealth, and rounds down."""
    return wealth + winnings - growth(2, wealth.dtype) * (wealth + 3 * jnp.abs(winnings))


def _raised(floor: Array, height: Array) -> Array:
    """Adds a height to the floor, rounded down enough to pay for scaling the samples too."""
    rounding = growth(16, height.dtype) * (jnp.abs(floor) + height)
    return jnp.maximum(floor, floor + height - rounding)


def _earlier_variance(samples: Float[Array, " n"]) -> Float[Array, " n"]:
    """Estimates, for each sample, the variance from those before it and from a prior."""
    seen = jnp.arange(1, len(samples) + 1)
    earlier_mean = jnp.pad(jnp.cumsum(samples) / seen, (1, 0))[:-1]
    earlier_squares = jnp.pad(jnp.cumsum((samples - earlier_mean) ** 2), (1, 0))[:-1]
    return (_PRIOR_SPREAD**2 + earlier_squares) / seen


def _highest_win(wins: Callable[[Array], Array], highest: Array, guesses: int) -> Array:
    """Searches for the greatest height above the floor at which the gambler wins.

    Each round tries `guesses` heights at once. The result is a winning height or 0, so it is safe.
    `wins` maps an array of heights to booleans, and the search runs from 0 to `highest`.
    """
    fractions = jnp.arange(1, guesses + 1, dtype=highest.dtype) / (guesses + 1)

    def narrow(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        heights = jnp.concatenate([low[None], low + (high - low) * fractions, high[None]])
        won = wins(jnp.maximum(heights[1:-1], jnp.finfo(highest.dtype).tiny))
        streak = jnp.append(won, False).argmin()
        return heights[streak], heights[streak + 1]

    # With fewer guesses it takes more rounds to narrow the bracket as far.
    rounds = math.ceil(_ROUNDS * math.log(_GUESSES_PER_ROUND + 1, guesses + 1))
    return jax.lax.fori_loop(0, rounds, narrow, (jnp.zeros_like(highest), highest))[0]


def running_lower_bound(samples: Float[np.ndarray, " n"], floor: float, failure: float) -> float:
    """Applies `grid_lower_bound` with the wealth looked at all along the sequence.

    Each sample is split between the two nearest of a few levels, keeping its mean. The logarithm
    of the wealth is concave in a sample, so that can only lower it, and the bets then cost the same
    for any n.
    """
    above = np.maximum(samples - floor, 0)
    unit = above.max(initial=0)
    if unit == 0:
        return floor
    above /= unit
    dtype = canonicalize_dtype(float)
    # Half of the levels are evenly spaced. The others are quantiles of the samples, which may all
    # lie within a sliver of the range.
    shares = np.linspace(0, 1, _LEVELS // 2)
    levels = np.sort(np.r_[shares, np.quantile(above, shares, method="nearest")].astype(dtype))
    counts = _running_counts(above, levels.astype(float))
    height = grid_lower_bound(levels, dtype.type(0), dtype.type(failure), counts.astype(dtype))
    return floor + float(unit) * float(height)


def looks(count: int) -> np.ndarray:
    """Returns the lengths at which a sequence is looked at, from 1 to `count`. Some may repeat."""
    return np.geomspace(1, count, _LOOKS).round().astype(int)


def grid_margin(spread: np.ndarray, height: float, count: np.ndarray, failure: float) -> np.ndarray:
    """Estimates how far the grid's bound will lie below a mean this high above the floor.

    It is for `count` samples whose standard deviation is `spread`. The margin is the greater of the
    part for their noise, and the part for an unseen sample at the floor.
    """
    # The grid's bets that are near the best one are taken to start with a fifth of the wealth.
    target = np.log(5 / failure)
    return np.maximum(spread * np.sqrt(2 * target / count), target * height / count)


def _running_counts(samples: np.ndarray, levels: np.ndarray) -> Float[np.ndarray, "looks levels"]:
    """Splits each sample between its two nearest levels, and totals them up to each look."""
    upper = np.searchsorted(levels, samples).clip(1)
    gaps = np.diff(levels)[upper - 1]
    upper_share = (samples - levels[upper - 1]) / np.where(gaps > 0, gaps, 1)
    first_look = np.repeat(np.arange(_LOOKS), np.diff(looks(len(samples)), prepend=0))
    cells = first_look * _LEVELS + upper
    counts = np.bincount(cells, upper_share, _LOOKS * _LEVELS)
    counts += np.bincount(cells - 1, 1 - upper_share, _LOOKS * _LEVELS)
    return counts.reshape(_LOOKS, _LEVELS).cumsum(0)


def probability_limits(
    hits: ArrayLike, trials: ArrayLike, log_failure: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Bounds a probability from a count, at all sample sizes at once (Robbins, 1970).

    After k hits in n trials, a gambler who spread their wealth over every alternative to p, by
    Jeffreys' prior, has

        W(p) = B(k + ½, n - k + ½) / (B(½, ½) pᵏ (1 - p)ⁿ⁻ᵏ).

    At the true p that is a martingale, so it ever reaches 1/δ with chance at most δ, which is
    exp(log_failure). The p at which it has not are an interval around k/n, and both of its ends
    rise with k.
    """
    cases = np.stack(np.broadcast_arrays(hits, trials, log_failure)).astype(float)
    # Most entries of a table of counts are repeats.
    distinct, index = np.unique(cases.reshape(3, -1), axis=1, return_inverse=True)
    k, n, log_delta = distinct
    lower = _lower_limit(k, n - k, log_delta)
    upper = np.minimum(1 - _lower_limit(n - k, k, log_delta) + _ROUNDING, 1)
    index = index.reshape(cases.shape[1:])
    return lower[index], upper[index]


def _lower_limit(hits: np.ndarray, misses: np.ndarray, log_failure: np.ndarray) -> np.ndarray:
    """Finds the greatest refuted probability below the observed frequency, by bisection."""
    from scipy.special import betaln, xlog1py, xlogy

    trials = hits + misses
    log_mixture = betaln(hits + 0.5, misses + 0.5) - betaln(0.5, 0.5)
    # The target is raised by the rounding of the logarithms, whose size is about n log n.
    target = -log_failure + _ROUNDING * (trials + 1) * np.log(trials + 2)
    refuted = np.zeros_like(hits)
    plausible = hits / np.maximum(trials, 1)
    for _ in range(_HALVINGS):
        middle = (refuted + plausible) / 2
        wins = log_mixture - xlogy(hits, middle) - xlog1py(misses, -middle) >= target
        refuted = np.where(wins, middle, refuted)
        plausible = np.where(wins, plausible, middle)
    return refuted


def likely_margin(spread: Array, limit: Array, count: ArrayLike, failure: Array) -> Array:
    """Estimates how far one end will lie from the mean, for samples within ±limit.

    `spread` is their standard deviation, and `count` their number. One term is the normal
    approximation to their noise. The other pays for a sample at the limit that has not been seen.
    """
    by_noise = _BETTING_PREMIUM * jnp.abs(ndtri(failure)) * spread / jnp.sqrt(count)
    by_range = -jnp.log(failure) * limit / count
    return by_noise + by_range


def samples_needed(gain: float, spread: float, limit: float, failure: float) -> int:
    """Estimates how many samples bring `likely_margin` below a positive gain."""
    by_noise = float(likely_margin(jnp.array(spread), jnp.array(0.0), 1, jnp.array(failure)))
    by_range = -math.log(failure) * limit
    # This solves gain = by_noise/√n + by_range/n for √n.
    root = (by_noise + math.sqrt(by_noise**2 + 4 * gain * by_range)) / (2 * gain)
    return math.ceil(root**2)

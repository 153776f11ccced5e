"""Betting on samples as they come in, when each is dear and their number has a budget.

This is the gambler of `_betting`, with one wealth for each mean m of a fixed grid. A wealth starts
at the chance of failure δ, and m is rejected for good once it reaches 1. The stakes are tuned to
get there soon, and the wealth need not fall as m rises. So the bound is the largest m that has been
rejected along with all below it. It can reach the true mean only if the first m at or above that
mean was rejected, which has a chance of at most δ.

**Rounds.** A round has one sample of each of K tasks, and all are played with the same share λ of
the wealth. If they are independent, with the means Δₖ, the round multiplies the wealth on average
by Π(1 + λ(Δₖ - m)). A geometric mean is at most the arithmetic one, so that is at most 1 if the
mean of the Δₖ is at most m. The wealth is looked at only between rounds.

**Control variates.** Each sample x may come with a z whose mean is known to be at least μ. For any
c ≥ 0, the mean of x - c(z - μ) is then at most that of x, and it has less noise if z follows x.

Samples and controls lie in [-1, 1]. Both λ and c are settled from earlier rounds alone, so the
forecasts that choose them affect only how soon a mean is rejected.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound.numerics import FULL, Interval
from confbound.statistics._betting import _settled, _stake, likely_margin

# Before any sample, the gambler imagines one with these products of the deviations of x and z.
_PRIOR_SQUARES = np.array([[0.5, 0.65], [0.65, 1.0]])
# Kelly's stake is taken as if so many more samples had been seen, which in all were so many
# standard deviations above the tested mean. Scores seldom lose a whole stake, so they dare more.
_FOR_SUCCESSES = 24, 3.0
_FOR_SCORES = 8, 3.0
# This is more than `adaptive_lower_bound` dares. It gives up a little power, to stop sooner.
_BOLDNESS = 1.2
# The weight c of the control is chosen from these, for the narrowest interval at 95%.
_WEIGHTS = np.linspace(0, 1.5, 31)
_USUAL_FAILURE = 0.025
# A stake that aims at the target aims this far past it, so that rounding does not stop it short.
_PAST_TARGET = 1.0001
# Scaling may leave the difference of a success and a failure this far from a whole number.
_NEARLY = 1e-5
_MOST_WEALTH = 1e30


class Gambler(NamedTuple):
    """The wealth against each mean of a grid, and what the samples so far suggest about the next.

    Attributes:
        wealth: It is counted in shares of its target, and stays put once it has reached 1.
        seen: How many samples have been played.
        average: That of the samples, and that of their controls.
        squares: The sums of the products of their deviations from those averages.
        is_discrete: Whether every sample has been -1, 0 or 1, as for successes and failures.
    """

    wealth: Float[Array, " means"]
    seen: Array
    average: Float[Array, "2"]
    squares: Float[Array, "2 2"]
    is_discrete: Bool[Array, ""]

    @staticmethod
    def start(means: Float[Array, " means"], failure: Array) -> "Gambler":
        """Returns the gambler before any sample, whose bound fails with probability `failure`."""
        wealth, none = jnp.full_like(means, failure), jnp.zeros((), "int32")
        squares = jnp.asarray(_PRIOR_SQUARES, means.dtype)
        return Gambler(wealth, none, jnp.zeros(2, means.dtype), squares, jnp.array(True))

    def lower_bound(self, means: Float[Array, " means"]) -> Float[Array, ""]:
        """Returns the largest of the rising means that is rejected with all below it, or -1."""
        rejected = jnp.append(self.wealth >= 1, False).argmin()
        return jnp.where(rejected > 0, means[rejected - 1], -1)

    def play(
        self,
        means: Float[Array, " means"],
        budget: Array,
        samples: Float[Array, " tasks"],
        controls: Float[Array, " tasks"],
        control_mean: Interval | None,
    ) -> "Gambler":
        """Plays one round against each of the means, which must be above -1.

        Args:
            budget: How many samples are planned in all. It is safe to go on beyond it.
            control_mean: Encloses the mean of the controls. If it is None, they are not used.
        """
        weight, least = 0, 0
        if control_mean is not None:
            weight, least = self._weight(control_mean, budget), control_mean.lower
        floor = -1 - weight * (1 - least)
        # A wealth that is all but lost gets the shares of a larger one, which cannot underflow.
        wealth = jnp.maximum(self.wealth, jnp.finfo(means.dtype).eps ** 2)
        edge = self.average[0] - weight * (self.average[1] - least) - means
        stakes = _stake(wealth, means - floor, *self._pace(edge, weight, budget))
        if len(samples) == 1:
            stakes = jnp.where(weight == 0, jnp.minimum(stakes, self._enough(means)), stakes)
        shares = stakes / wealth

        def bet(wealth: Array, sample: Array) -> tuple[Array, None]:
            # A long round could overflow the wealth. Capping it only lowers it, which is safe.
            won = _settled(wealth, wealth * shares * (sample - means))
            return jnp.minimum(won, _MOST_WEALTH), None

        adjusted = jnp.maximum(samples - weight * (controls - least), floor)
        won, _ = jax.lax.scan(bet, self.wealth, adjusted)
        following = self._having_seen(samples, controls)
        return following._replace(wealth=jnp.where(self.wealth >= 1, self.wealth, won))

    def _variance(self, weight: Array | int) -> Array:
        """Estimates the variance of a sample, once this weight of its control is taken off."""
        (xx, xz), (_, zz) = self.squares
        # With a perfect control, rounding could leave the difference negative.
        squares = jnp.maximum(xx - 2 * weight * xz + weight**2 * zz, _PRIOR_SQUARES[0, 0] / 8)
        return squares / (self.seen + 1)

    def _weight(self, control_mean: Interval, budget: Array) -> Array:
        """Chooses the control's weight c, for the narrowest interval at the end of the budget.

        A larger one may take off more noise. But it lowers the floor, and gives up more for not
        knowing the control's mean exactly.
        """
        least, greatest = control_mean
        weights = jnp.asarray(_WEIGHTS, least.dtype)
        spreads, depths = jnp.sqrt(self._variance(weights)), 1 + weights * (1 - least)
        margins = likely_margin(spreads, depths, budget, jnp.asarray(_USUAL_FAILURE, least.dtype))
        return weights[(margins + weights * (greatest - least) / 2).argmin()]

    def _pace(self, edge: Array, weight: Array | int, budget: Array) -> tuple[Array, Array]:
        """Returns the `caution` and the `haste` of `_stake`.

        `edge` is how far the samples have been above each mean, on average.
        """
        variance = self._variance(weight)
        left = (budget - self.seen).astype(variance.dtype)
        caution = jnp.where(left > 0, _BOLDNESS / jnp.sqrt(jnp.maximum(left, 1) * variance), 0)
        priors = jnp.array([_FOR_SUCCESSES, _FOR_SCORES], variance.dtype)
        imagined, hope = jnp.where(self.is_discrete & (weight == 0), priors[0], priors[1])
        hoped = (self.seen * edge + hope * jnp.sqrt(variance)) / (self.seen + imagined)
        return caution, hoped / variance

    def _enough(self, means: Float[Array, " means"]) -> Float[Array, " means"]:
        """Returns the stake with which a sample of 1 just reaches the target, where that is best.

        With successes and failures, staking more only risks more. But if wins are mostly smaller
        than that, this stake would creep up on the target for ever, so the result is infinite.
        That is so for graded samples, and for a mean so far below 0 that ties are the usual win.
        """
        is_best = self.is_discrete & (means > -self._variance(0) / 2) & (means < 1)
        return jnp.where(is_best, (_PAST_TARGET - self.wealth) / (1 - means), jnp.inf)

    def _having_seen(self, samples: Array, controls: Array) -> "Gambler":
        """Adds a round to the averages and the squares, by Welford's update."""
        new = jnp.stack([samples, controls])
        count = self.seen + len(samples)
        before = new - self.average[:, None]
        average = self.average + before.sum(1) / count
        squares = self.squares + jnp.dot(before, (new - average[:, None]).T, precision=FULL)
        is_discrete = self.is_discrete & (jnp.abs(samples - samples.round()) < _NEARLY).all()
        return Gambler(self.wealth, count, average, squares, is_discrete)

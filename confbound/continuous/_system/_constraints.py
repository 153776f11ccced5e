"""Constraints on a simulator: lower bounds on the mean, or the CVaR, of another return.

Each episode adds up its return under the constraint's reward. What is cut off at the horizon may be
anything in the declared range, so an episode gives an interval. A betting confidence bound on the
mean of the lower ends then certifies the constraint.

The CVaR at level α is max_t (t - E(t - G)₊/α), by Rockafellar and Uryasev (2000). So for any
threshold t that was fixed on other episodes, the mean of the scores t - (t - G)₊/α is a lower bound
on it, and is bounded in the same way.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from confbound.continuous._system._declared import still_possible
from confbound.continuous._system._system import System, check_discount, is_discount
from confbound.numerics import (
    Interval,
    anywhere,
    as_array,
    as_function,
    growth,
)
from confbound.search import Constraint, FirstFailure, checked_constraints
from confbound.statistics import adaptive_lower_bound, as_range, likely_margin

# One episode in this many is set aside to choose the CVaR's threshold, and is not bet on.
_PILOT = 8
# An upper bound on a CVaR tries thresholds on a grid with this many intervals.
_THRESHOLDS = 128


class Tally(NamedTuple):
    """One episode's return so far, under a constraint's reward.

    Attributes:
        total: The sum of the discounted rewards.
        weight: The discount of the next step.
        size: The same sum for the absolute rewards, which bounds the rounding error.
        future: Encloses the return still to come, if the range held at every earlier step.
        breaks_range: Whether the rewards have contradicted the declared range.
    """

    total: Float[Array, "*episodes"]
    weight: Float[Array, "*episodes"]
    size: Float[Array, "*episodes"]
    steps: Float[Array, "*episodes"]
    future: Interval
    breaks_range: Bool[Array, "*episodes"]


class Standing(NamedTuple):
    """What the episodes certify about one constraint. The three claims hold together.

    Attributes:
        margin: The candidate is at least this far above the level.
        breach: The current params are at least this far below it, or this is 0.
        rise: The candidate is at least this far above the current params.
    """

    margin: Array
    breach: Array
    rise: Array


class SimulatedConstraint(eqx.Module):
    """A checked `Constraint`, whose docstring describes the other fields.

    Attributes:
        counts_once: Whether `reward` is a test for failure, of which only the first costs 1.
    """

    reward: Callable[..., Any]
    level: Float[Array, ""]
    return_range: Interval
    discount: Float[Array, ""]
    tail: float | None = eqx.field(static=True)
    counts_once: bool = eqx.field(static=True)

    def in_dtype(self, dtype: DTypeLike) -> "SimulatedConstraint":
        """Returns the constraint with its numbers in the simulator's dtype."""
        numbers = {name: getattr(self, name) for name in ("level", "return_range", "discount")}
        return dataclasses.replace(self, **jax.tree.map(lambda x: jnp.asarray(x, dtype), numbers))

    def is_valid(self, system: System) -> Bool[Array, ""]:
        """Repeats the checks on the constraint's numbers, for those that were traced."""
        least, greatest = self.return_range
        return is_discount(system, self.discount) & (least <= greatest) & jnp.isfinite(self.level)

    def start(self) -> Tally:
        """Returns the tally of an episode that has not yet taken a step."""
        zero = jnp.zeros_like(self.level)
        future = Interval(zero - jnp.inf, zero + jnp.inf)
        return Tally(zero, zero + 1, zero, zero, future, jnp.array(False))

    def add(self, tally: Tally, reward: Array, alive: Array, goes_on: Array) -> Tally:
        """Adds one step's reward to an episode's tally.

        `alive` says whether the episode was running before this step, and `goes_on` whether it is
        afterwards.
        """
        dtype = tally.total.dtype
        if self.counts_once:
            # `reward` says whether this step failed. The total is 0 until the first one that does.
            reward = jnp.where(reward.astype(bool) & (tally.total == 0), -1, 0)
        reward = jnp.where(alive, reward.astype(dtype), 0)
        earned = tally.weight * reward
        limits = self.return_range
        future, broken = still_possible(tally.future, reward, goes_on, limits, self.discount)
        return Tally(
            total=tally.total + earned,
            weight=tally.weight * self.discount,
            size=tally.size + jnp.abs(earned),
            steps=tally.steps + alive,
            future=future,
            breaks_range=tally.breaks_range | alive & broken,
        )

    def ends(self, tally: Tally, goes_on: Array) -> Interval:
        """Encloses an episode's whole return. What was not run may be anything in the range."""
        least, greatest = self.return_range
        # This is the discount on what was not run, or 0 if the episode has ended.
        left = tally.weight * goes_on
        size = tally.size + left * (jnp.abs(least) + jnp.abs(greatest))
        # Each step rounds the weight, the product and the sum, and the simulator rounds each
        # reward.
        rounding = growth(3 * tally.steps + 12, left.dtype) * size
        lower = tally.total + left * least - rounding
        upper = tally.total + left * greatest + rounding
        return Interval(jnp.maximum(lower, least), jnp.minimum(upper, greatest))

    def threshold(self, returns: Array) -> Array:
        """Returns the quantile of these returns at which the CVaR's tail begins.

        A constraint on the mean uses no threshold, and gets the top of its range.
        """
        return self.return_range.upper if self.tail is None else jnp.quantile(returns, self.tail)

    def scores(self, returns: Array, threshold: Array) -> Array:
        """Returns a score for each return, whose mean is at most the constrained quantity.

        For a constraint on the mean, the scores are the returns. For a CVaR they are those of the
        module's docstring, and their mean equals the CVaR if the threshold is the true quantile.
        """
        if self.tail is None:
            return returns
        return threshold - jnp.maximum(threshold - returns, 0) / self.tail

    def likely_shortfall(self, returns: Array, count: int, failure: Array) -> tuple[Array, Array]:
        """Forecasts how far a bound from `count` episodes will be below the mean score.

        It also returns the standard deviation of the scores. The search uses both to keep clear of
        the level, and no certificate depends on them.
        """
        threshold = self.threshold(returns)
        scores = self.scores(returns, threshold)
        # The betting bound depends on how far the mean is above the least possible score. As in
        # `standing`, the candidate's bound gets half of the error probability `failure`.
        height = scores.mean() - self.scores(self.return_range.lower, threshold)
        return likely_margin(scores.std(), height, count, failure / 2), scores.std()

    def likely_slack(self, returns: Array, count: Array, doubt: Array) -> Interval:
        """Estimates from the first `count` returns how far they are above the level.

        Each end is wrong with about the chance `doubt`, and no certificate depends on them.
        """
        # Repeating those that were drawn fills the array, and leaves their distribution much alike.
        returns = returns[jnp.arange(len(returns)) % count]
        scores = self.scores(returns, self.threshold(returns))
        width = (self.return_range.upper - self.return_range.lower) / (self.tail or 1)
        slack, margin = scores.mean() - self.level, likely_margin(scores.std(), width, count, doubt)
        return Interval(slack - margin, slack + margin)

    def standing(self, old: Interval, new: Interval, failure: Array, count: Array) -> Standing:
        """Certifies the constraint from paired episodes, with error probability `failure`.

        `old` and `new` enclose each episode's return under the current params and the candidate.
        They must be in the order in which they were drawn, and only the first `count` have been.
        """
        least, greatest = self.return_range
        if self.tail is None:
            # There are three bounds: the candidate's mean from below, the current mean from above,
            # and their paired difference from below. The first matters most, and gets half of the
            # error probability.
            width = greatest - least
            samples = jnp.stack([new.lower, -old.upper, new.lower - old.upper])
            lows = jnp.stack([least, -greatest, -width])
            highs = jnp.stack([greatest, -least, width])
            shares = failure / jnp.array([2, 4, 4], failure.dtype)
            reached, negated, rise = jax.vmap(_least_mean, (0, 0, 0, 0, None))(
                samples, lows, highs, shares, count
            )
            before = -negated
        else:
            reached = self._least_tail(new.lower, failure / 2, count)
            # The upper bound is costly, and of use only if it can show that the start breaks the
            # constraint.
            slack = self.likely_slack(old.upper, count, failure)
            looks_broken = slack.lower + slack.upper < 0
            before = jax.lax.cond(
                anywhere(looks_broken),
                lambda: self._greatest_tail(old.upper, failure / 2, count),
                lambda: greatest,
            )
            before = jnp.where(looks_broken, before, greatest)
            # Two policies have different thresholds, so their scores cannot be paired.
            rise = reached - before
        # Scores, and the shifts around a bet, round by a few times the largest that they can be.
        largest = (jnp.abs(least) + jnp.abs(greatest)) / (self.tail or 1) + jnp.abs(self.level)
        rounding = growth(64, least.dtype) * largest
        breach = jnp.maximum(self.level - before - rounding, 0)
        return Standing(reached - self.level - rounding, breach, rise - rounding)

    def _least_tail(self, returns: Array, failure: Array, count: Array) -> Array:
        """Returns a lower confidence bound on the CVaR of these returns."""
        # The threshold must not depend on the episodes that are bet on.
        pilot, rest = jnp.split(returns, [math.ceil(len(returns) / _PILOT)])
        threshold = self.threshold(pilot)
        low = self.scores(self.return_range.lower, threshold)
        count = jnp.maximum(count - len(pilot), 0)
        least = _least_mean(self.scores(rest, threshold), low, threshold, failure, count)
        return jnp.maximum(least, self.return_range.lower)

    def _greatest_tail(self, returns: Array, failure: Array, count: Array) -> Array:
        """Returns an upper confidence bound on the CVaR of these returns.

        It is the largest upper bound on the mean score over a grid of thresholds, plus the grid's
        spacing. Only the bound at the grid point just below the true quantile has to hold, so
        `failure` need not be split among them.
        """
        least, greatest = self.return_range
        spacing = (greatest - least) / _THRESHOLDS

        def greatest_mean(threshold: Array) -> Array:
            low = self.scores(least, threshold)
            return -_least_mean(-self.scores(returns, threshold), -threshold, -low, failure, count)

        thresholds = least + spacing * jnp.arange(_THRESHOLDS + 1, dtype=least.dtype)
        return jax.vmap(greatest_mean)(thresholds).max() + spacing


def _least_mean(samples: Array, low: Array, high: Array, failure: Array, count: Array) -> Array:
    """Returns a lower confidence bound on a mean, from the first `count` samples in [low, high].

    The betting bound takes the distance of its lower limit from 0 for the scale of the samples. So
    they are shifted to end at 0, which makes that distance the width of their range.
    """
    return adaptive_lower_bound(samples - high, low - high, failure, count=count) + high


def simulated_constraints(
    system: System, constraints: Iterable[Constraint]
) -> tuple[SimulatedConstraint, ...]:
    """Checks a user's constraints, and converts them for use on this system."""
    return checked_constraints(
        constraints, "simulator", lambda constraint: _prepared(system, constraint)
    )


def _prepared(system: System, constraint: Constraint) -> SimulatedConstraint:
    """Converts one checked constraint, which gets the system's discount unless it has its own."""
    given = system.discount if constraint.discount is None else constraint.discount
    discount = as_array("discount", given)
    check_discount(system, discount)
    counts_once = isinstance(constraint.reward, FirstFailure)
    reward = constraint.reward.failed if counts_once else constraint.reward
    return SimulatedConstraint(
        reward=as_function("reward", reward),
        level=as_array("at_least", constraint.at_least),
        return_range=as_range(constraint.return_range),
        discount=discount,
        # The CVaR over all returns is their mean.
        tail=None if constraint.tail == 1 else constraint.tail,
        counts_once=counts_once,
    )

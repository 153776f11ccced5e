"""Constraints on a simulator: each is a floor on another return, and one more bet."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from confbound.continuous._system import System, check_discount, is_discount, still_possible
from confbound.numerics import (
    Interval,
    anywhere,
    as_array,
    as_function,
    growth,
)
from confbound.search import Constraint, FirstFailure, checked_constraints
from confbound.statistics import adaptive_lower_bound, as_range, likely_margin

# One in so many episodes serves to fix where a tail begins, and is not bet on.
_PILOT = 8
_THRESHOLDS = 128


class Tally(NamedTuple):
    """One episode's return so far, under a floor's reward.

    Attributes:
        weight: The discount of the next step.
        size: The same sum as `total`, for the sizes of the rewards.
        future: Encloses the return still to come, if the range held at every earlier step.
    """

    total: Float[Array, "*episodes"]
    weight: Float[Array, "*episodes"]
    size: Float[Array, "*episodes"]
    steps: Float[Array, "*episodes"]
    future: Interval
    breaks_range: Bool[Array, "*episodes"]


class Standing(NamedTuple):
    """What the episodes certify about one floor. All three hold together.

    Attributes:
        margin: The candidate is at least this far above the level.
        breach: The current params are at least this far below it, or this is 0.
        rise: The candidate is at least this far above the current params.
    """

    margin: Array
    breach: Array
    rise: Array


class Floor(eqx.Module):
    """A checked `Constraint`, which documents the fields.

    Attributes:
        counts_once: Whether `reward` is a test for failure, of which only the first costs 1.
    """

    reward: Callable[..., Any]
    level: Float[Array, ""]
    return_range: Interval
    discount: Float[Array, ""]
    tail: float | None = eqx.field(static=True)
    counts_once: bool = eqx.field(static=True)

    def in_dtype(self, dtype: DTypeLike) -> "Floor":
        numbers = {name: getattr(self, name) for name in ("level", "return_range", "discount")}
        return dataclasses.replace(self, **jax.tree.map(lambda x: jnp.asarray(x, dtype), numbers))

    def is_valid(self, system: System) -> Bool[Array, ""]:
        """For numbers that were traced when it was checked."""
        least, greatest = self.return_range
        return is_discount(system, self.discount) & (least <= greatest) & jnp.isfinite(self.level)

    def start(self) -> Tally:
        zero = jnp.zeros_like(self.level)
        future = Interval(zero - jnp.inf, zero + jnp.inf)
        return Tally(zero, zero + 1, zero, zero, future, jnp.array(False))

    def add(self, tally: Tally, reward: Array, alive: Array, goes_on: Array) -> Tally:
        """`alive` says whether the episode was running before this step, and `goes_on` after it."""
        dtype = tally.total.dtype
        if self.counts_once:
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
        """Encloses the whole return. What was not run may be anything that the range allows."""
        least, greatest = self.return_range
        left = tally.weight * goes_on
        size = tally.size + left * (jnp.abs(least) + jnp.abs(greatest))
        # The weights and the sum round by the step, and a simulator rounds each reward.
        rounding = growth(3 * tally.steps + 12, left.dtype) * size
        lower = tally.total + left * least - rounding
        upper = tally.total + left * greatest + rounding
        return Interval(jnp.maximum(lower, least), jnp.minimum(upper, greatest))

    def threshold(self, returns: Array) -> Array:
        """Where the tail begins."""
        return self.return_range.upper if self.tail is None else jnp.quantile(returns, self.tail)

    def scores(self, returns: Array, threshold: Array) -> Array:
        """Their mean is at most what is constrained, and equals it at the right threshold.

        For a tail that is the formula of Rockafellar and Uryasev (2000).
        """
        if self.tail is None:
            return returns
        return threshold - jnp.maximum(threshold - returns, 0) / self.tail

    def likely_shortfall(self, returns: Array, count: int, failure: Array) -> tuple[Array, Array]:
        """About what a bet on `count` scores loses against their mean, and their spread."""
        threshold = self.threshold(returns)
        scores = self.scores(returns, threshold)
        height = scores.mean() - self.scores(self.return_range.lower, threshold)
        return likely_margin(scores.std(), height, count, failure / 2), scores.std()

    def standing(self, old: Interval, new: Interval, failure: Array) -> Standing:
        """From the ends of paired episodes, in the order of their drawing."""
        least, greatest = self.return_range
        if self.tail is None:
            width = greatest - least
            samples = jnp.stack([new.lower, -old.upper, new.lower - old.upper])
            lows = jnp.stack([least, -greatest, -width])
            highs = jnp.stack([greatest, -least, width])
            shares = failure / jnp.array([2, 4, 4], failure.dtype)
            reached, negated, rise = jax.vmap(_least_mean)(samples, lows, highs, shares)
            before = -negated
        else:
            reached = self._least_tail(new.lower, failure / 2)
            looks_broken = self.scores(old.upper, self.threshold(old.upper)).mean() < self.level
            before = jax.lax.cond(
                anywhere(looks_broken),
                lambda: self._greatest_tail(old.upper, failure / 2),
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

    def _least_tail(self, returns: Array, failure: Array) -> Array:
        pilot, rest = jnp.split(returns, [-(-len(returns) // _PILOT)])
        threshold = self.threshold(pilot)
        low = self.scores(self.return_range.lower, threshold)
        least = _least_mean(self.scores(rest, threshold), low, threshold, failure)
        return jnp.maximum(least, self.return_range.lower)

    def _greatest_tail(self, returns: Array, failure: Array) -> Array:
        """Only the bet just below the true threshold has to hold, so they share their `failure`."""
        least, greatest = self.return_range
        spacing = (greatest - least) / _THRESHOLDS

        def greatest_mean(threshold: Array) -> Array:
            low = self.scores(least, threshold)
            return -_least_mean(-self.scores(returns, threshold), -threshold, -low, failure)

        thresholds = least + spacing * jnp.arange(_THRESHOLDS + 1, dtype=least.dtype)
        return jax.vmap(greatest_mean)(thresholds).max() + spacing


def _least_mean(samples: Array, low: Array, high: Array, failure: Array) -> Array:
    """The bets take the floor's distance from 0 for the scale of the samples, so they are moved."""
    return adaptive_lower_bound(samples - high, low - high, failure) + high


def checked_floors(system: System, constraints: Iterable[Constraint]) -> tuple[Floor, ...]:
    return checked_constraints(
        constraints, "simulator", lambda constraint: _floor(system, constraint)
    )


def _floor(system: System, constraint: Constraint) -> Floor:
    given = system.discount if constraint.discount is None else constraint.discount
    discount = as_array("discount", given)
    check_discount(system, discount)
    counts_once = isinstance(constraint.reward, FirstFailure)
    reward = constraint.reward.failed if counts_once else constraint.reward
    return Floor(
        reward=as_function("reward", reward),
        level=as_array("at_least", constraint.at_least),
        return_range=as_range(constraint.return_range),
        discount=discount,
        # The CVaR over all returns is their mean.
        tail=None if constraint.tail == 1 else constraint.tail,
        counts_once=counts_once,
    )

"""Samples for the gain in a randomised experiment, whose design is known beforehand.

The design gives each action one probability β(a), the same on every row. Let ρ' and ρ be the
importance ratios of the new and the old policy. For any level b in the range [lo, hi],

    X = (ρ' − ρ)(r − b)      has the gain as its mean, and is at least −(hi − lo)/min β.

That floor needs no help from the sample, whose noise is then that of the usual difference of means
if b is near the mean reward. So b is taken to be the true mean reward b*, which is a fixed number.
It is unknown, but a confidence interval holds it. Each bet's log wealth is concave in b, so at b*
it is at least the lesser of its values at that interval's two ends. The interval costs a small
share of the chance of failure, as in Berger and Boos's treatment of a nuisance parameter. No row is
spent on fitting, the order of the rows does not matter, and nothing depends on their number.

A `Baseline` gives each row a level that owes nothing to these rows, and then no interval is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.numerics import finite_or_zero, frozen, growth
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._evidence import Evidence
from confbound.offpolicy._range import Known, LoggedReturn
from confbound.offpolicy._ratios import Ratios
from confbound.offpolicy._weights import Forecast, as_logged, ratio_changes

# Each end's chance of failure is shared between the interval on the level, the samples that any log
# allows, and those of this module.
_FOR_LEVEL, _FOR_GENERAL, _FOR_CENTRED = 0.02, 0.05, 0.93
# The best bet halves when the rows grow fourfold. So the bets that suit up to a million rows start
# with about equal wealth. Staking a half gets more, since it suits few rows and rare outcomes, for
# which betting is at its least efficient.
_PRIOR = np.array([60, 185, 150, 125, 113, 110, 108, 105, 30, 7, 3, 1, 1, 1, 1]) / 1000


class ExperimentEvidence(NamedTuple):
    """The evidence on a gain from two kinds of sample, of which the stronger counts.

    The `centred` samples are this module's. The `general` ones of `_weights.py` are noisier, but
    their floor is higher, which matters more if some action is rare or the rows are few.
    """

    centred: Evidence
    general: Evidence

    @property
    def mean(self) -> Array:
        return self.centred.mean

    def lower(self, failure: Array) -> Array:
        """Returns a lower confidence bound. `failure` is what `levels_of` was given."""
        bounds = (
            self.centred.lower(_FOR_CENTRED * failure),
            self.general.lower(_FOR_GENERAL * failure),
        )
        return jnp.maximum(*bounds)

    def forecast(self, episodes: ArrayLike) -> "ExperimentEvidence":
        """Returns what another number of episodes like these would show."""
        return ExperimentEvidence(*(part.forecast(episodes) for part in self))

    def episodes_needed(self, failure: Array) -> Array:
        """Estimates how many episodes like these would show that the gain is positive."""
        return self.centred.episodes_needed(_FOR_CENTRED * failure)


def levels_of(
    episodes: Episodes, task: LoggedReturn, known: Known, forecast: Forecast | None, failure: Array
) -> Float[Array, "levels rows"]:
    """Returns the levels to bet at, measured from the least of the range.

    They are a baseline's value at each row, or else the two ends of an interval on the mean reward.
    `failure` is the chance with which one end of the certificate may fail.
    """
    if forecast is not None:
        return jnp.clip(finite_or_zero(forecast.values - task.least), 0, task.width)[None]
    above, below, _ = as_logged(task, known)

    def least_mean(samples: Array) -> Array:
        return Evidence.on(episodes, samples - task.width, task.width).lower(
            _FOR_LEVEL * failure / 2
        )

    # These bound the means of r − hi and of lo − r from below.
    from_top, from_bottom = jax.vmap(least_mean)(frozen(jnp.stack([above, below])))
    return frozen(jnp.clip(jnp.stack([task.width + from_top, -from_bottom]), 0, task.width))[
        :, None
    ]


def reach_of(design: Float[Array, " A"], task: LoggedReturn, *, has_current: bool) -> Array:
    """Returns how far below 0 a sample can be, rounded up. It owes nothing to the rows.

    The logging policy's own ratio is 1, so against it the ratios differ by less.
    """
    rarest = jnp.where(design > 0, design, 1).min() / design.sum()
    largest = (1 + growth(2 * len(design) + 16, design.dtype)) / rarest
    most_apart = largest if has_current else jnp.maximum(largest - 1, 1)
    return most_apart.astype(task.width.dtype) * task.width


def centred_gain(task: LoggedReturn, known: Known, new: Ratios, old: Ratios, level: Array) -> Array:
    """Returns the samples (ρ' − ρ)(r − b), rounded down, for the level b = lo + `level`.

    A policy may put mass on actions that the design never draws. The new one's earns lo there, and
    the old one's hi. Such mass lowers the policy's largest ratio by enough to keep the floor.
    """
    assert new.covered is not None and old.covered is not None
    more, less, error = ratio_changes(new, old)
    # The reward, measured from lo as the level is, lies between these two.
    least, greatest = known.floor - task.least, known.ceiling - task.least
    covered = new.covered, old.covered
    new_outside, old_outside = (jnp.maximum(1 - finite_or_zero(x), 0) for x in covered)
    unseen = new_outside * level + old_outside * (task.width - level)
    rounding = error * (greatest + level)
    return more * (least - level) - less * (greatest - level) - unseen - rounding


def centred_evidence(
    episodes: Episodes,
    task: LoggedReturn,
    known: Known,
    new: Ratios,
    old: Ratios,
    levels: Float[Array, "levels rows"],
    reach: Array,
) -> Evidence:
    """Bets on the gain of `new` over `old`, and keeps each bet's least winnings over the levels."""

    def at(level: Array) -> Evidence:
        return Evidence.on(episodes, centred_gain(task, known, new, old, level), reach)

    won, _, means = jax.vmap(at)(levels)
    winnings = won._replace(logs=won.logs.min(0), rounds=won.rounds[0], prior=_PRIOR)
    return Evidence(winnings, frozen(reach), means.mean())


def logging_ratios(like: Ratios) -> Ratios:
    """Returns the ratios of the logging policy itself, which are exactly 1."""
    zeros = jnp.zeros_like(like.log)
    return Ratios(zeros, zeros, zeros + 1, zeros + 1)

"""Bets on one sample for each episode or unit, and gives their bound in units of return."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.numerics import finite_or_zero, frozen, growth
from confbound.offpolicy._episodes import Episodes
from confbound.statistics import Winnings


class Evidence(NamedTuple):
    """What bets have won on the samples of one quantity, such as the gain.

    The bets need samples of at least -1, so those were divided by `unit`. `mean` is the samples'
    mean before that.
    """

    winnings: Winnings
    unit: Array
    mean: Array

    @staticmethod
    def on(episodes: Episodes, samples: Float[Array, " n"], reach: Array) -> "Evidence":
        """Bets on samples that, apart from rounding, are never below `-reach`."""
        unit = frozen(reach)
        samples = finite_or_zero(samples / unit)
        samples = episodes.pooled(jnp.where(samples < -1, -1, samples))
        mean = unit * samples.sum() / episodes.count
        return Evidence(Winnings.on(samples, episodes.count), unit, mean)

    def lower(self, failure: Array) -> Array:
        """Returns a lower confidence bound on the quantity, in units of return."""
        bound = self.winnings.lower_bound(failure)
        # This pays for the roundings in the differences and the division that made the samples, in
        # raising them to -1, in the product here, and in a certificate's middle and half-width.
        return self.unit * (bound - frozen(growth(64, bound.dtype) * (1 + jnp.abs(bound))))

    def forecast(self, episodes: ArrayLike) -> "Evidence":
        """Returns what another number of episodes like these would show."""
        return self._replace(winnings=self.winnings.forecast(episodes))

    def episodes_needed(self, failure: Array) -> Array:
        """Estimates how many episodes like these would show that the quantity is positive."""
        return self.winnings.samples_to_refute_zero(failure)

"""Sample means with their standard errors, and the bias from cutting a rollout short."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound.continuous._system._simulator import norm
from confbound.numerics import frozen


class Estimate(NamedTuple):
    """This is a mean over independent episodes, with its standard error."""

    mean: Float[Array, ""]
    error: Float[Array, ""]

    @staticmethod
    def of(values: Float[Array, " episodes"]) -> "Estimate":
        """Estimates the mean of these samples."""
        # Taken about one of the values, the mean rounds by far less than its standard error.
        first = frozen(values[0])
        mean = first + (values - first).mean()
        return Estimate(mean, norm(values - mean) / max(1, len(values) - 1))


class Advantage(NamedTuple):
    """This is an estimated advantage, with a rough bound on its bias."""

    mean: Float[Array, ""]
    error: Float[Array, ""]
    bias: Float[Array, ""]


def geometric_tail(sizes: Float[Array, " steps"]) -> Float[Array, ""]:
    """Extrapolates the sum of the terms that would follow these, as a geometric series.

    The rate is that at which the last quarter of them has fallen from the quarter before. If it has
    not fallen, the result is `inf`.
    """
    part = max(1, len(sizes) // 4)
    last, earlier = sizes[-part:].sum(), sizes[-2 * part : -part].sum()
    falls = last < earlier
    ratio = frozen(last / jnp.where(falls, earlier - last, 1))
    return jnp.where(falls | (last == 0), last * ratio, jnp.inf)

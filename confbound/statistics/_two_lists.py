"""A lower confidence bound on the sum of two means, from two independent lists in any order.

Let U(m) and V(m') be the final wealths of `grid_lower_bound`'s bets on the two lists. Each is a
martingale at its list's true mean, and the lists are independent, so their product is one too. A
pair of means is therefore rejected if UV ≥ 1/δ, and the bound is the least sum of a pair that is
not. Evidence from the two lists then adds up, where separate bounds need enough from each alone.

Both wealths fall as the tested mean rises. So each mean's range is cut into cells, and a pair of
cells is rejected whole if the pair of their tops is. Any cells that cover the range will do, so
they can be put where the samples say that they matter. A difference of means is such a sum, with
one list negated.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound.numerics import growth
from confbound.statistics._betting import _highest_win, _log_wealth_by_bet, _raised

# Each gambler keeps this share of the wealth out of play. Otherwise a list that pins its mean down
# could lose nearly everything just above that mean, and cancel the evidence of the other list.
_CASH = 0.2
# This is rounded down by far more than any arithmetic on it can add.
_LOG_CASH = math.log(_CASH) - 1e-4
# Each node costs a pass over the samples. The wealth of the cells is interpolated between them.
_NODES, _CELLS = 10, 256
# The top of the first cell, as a share of the samples' mean height, keeps the nodes well apart.
_LIMITS_OF_FIRST_CELL = 2.0**-28, 1 - 2.0**-14


def lower_bound_on_sum(
    samples: Float[Array, "2 n"],
    floors: Float[Array, "2"],
    failure: Array,
    where: Bool[Array, "2 n"],
) -> Array:
    """Bounds the sum of two lists' means from below. It may be taken again as samples come in.

    Args:
        floors: The least sample that is possible in each list.
        failure: The chance that the bound is wrong.
        where: Which entries are samples. The others are padding.
    """
    target = -jnp.log(failure)
    bottoms, wealth = jax.vmap(_cells, (0, 0, 0, None))(samples, floors, where, target)
    is_rejected = wealth[0, :, None] + wealth[1] >= target
    # The pair of the last cells has only cash, so it is never rejected.
    return jnp.where(is_rejected, jnp.inf, bottoms[0, :, None] + bottoms[1]).min()


def _cells(
    samples: Float[Array, " n"], floor: Array, where: Bool[Array, " n"], target: Array
) -> tuple[Float[Array, " cells"], Float[Array, " cells"]]:
    """Cuts the means above the floor into cells, and gives each one's bottom and least log wealth.

    The first cell holds the means that this list rejects whatever the other says. The last holds
    all that are above the samples' mean, against which only the cash is sure to be left.
    """
    dtype = samples.dtype
    above = jnp.where(where, jnp.maximum(samples - floor, 0), 0)
    unit = jnp.maximum(above.mean(where=where), jnp.finfo(dtype).tiny)

    def by_bet(inverse: Array) -> Float[Array, " bets"]:
        """Plays the samples against the mean whose height above the floor is `unit / inverse`."""
        return _log_wealth_by_bet(jnp.where(where, above / unit * inverse, 1), None)[:, 0]

    def is_hopeless(heights: Array) -> Array:
        # This asks for a little more than it takes, so that the first cell is surely rejected.
        won = jax.nn.logsumexp(jax.lax.map(by_bet, 1 / heights), 1)
        return won >= target - math.log(_CASH * (1 - _CASH)) + 0.1

    first = _highest_win(is_hopeless, jnp.ones((), dtype), 1).clip(*_LIMITS_OF_FIRST_CELL)
    nodes = (1 / first) ** jnp.linspace(0, 1, _NODES, dtype=dtype)
    inverses = jnp.maximum(1 / jnp.linspace(first, 1, _CELLS, dtype=dtype), 1)
    wealth = _interpolated(inverses, nodes, jax.lax.map(by_bet, nodes))
    bottoms = _raised(floor, jnp.pad(unit / inverses, (1, 0)))
    return bottoms, jnp.append(wealth, _LOG_CASH)


def _interpolated(
    inverses: Float[Array, " cells"], nodes: Float[Array, " nodes"], won: Float[Array, "nodes bets"]
) -> Float[Array, " cells"]:
    """Bounds from below the log wealth, cash included, from what each bet has won at the nodes.

    A bet's log wealth is concave in the inverse of the tested height, so it lies above its chords.
    """
    # This also pays for the steps after the chords, up to the comparison with the target.
    won -= growth(32, won.dtype) * (jnp.abs(won).max(0) + 8)
    chords = jax.vmap(jnp.interp, (None, None, 1))(inverses, nodes, won)
    return jnp.logaddexp(_LOG_CASH, math.log(1 - _CASH) + jax.nn.logsumexp(chords, 0))

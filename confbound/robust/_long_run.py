"""A pair's least and greatest average reward over all of the worlds."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound.model import Chain, safe_initial
from confbound.numerics import as_distribution, frozen, peak, total, with_slope_of
from confbound.robust._errors import Errors
from confbound.robust._worlds import Worlds, visited_states
from confbound.values import Change

# Whole steps would go round a periodic chain for ever.
_PACE = 0.75
# Iterating stops once the residuals differ by this share of the largest reward.
_TOLERANCE = 1e-5


class Gains(NamedTuple):
    """Entry 0 is about the gain less the critic's offset, and entry 1 about its negative.

    Attributes:
        least: At most that, in every world, but for two roundings of `scale`.
        q: The action values that showed it.
        scale: At least any centred reward plus any value.
        visited: The states that some world lets the pair reach.
    """

    least: Float[Array, " 2"]
    q: Float[Array, "2 S A"]
    scale: Float[Array, ""]
    visited: Bool[Array, " S"]


def gains_of(change: Change, chain: Chain, sets: list[Errors], iterations: int) -> Gains:
    """For any w, a gain is at least the least e = r + Pw - w at a state that can be reached."""
    visited = visited_states(change, (chain, sets))
    worlds = Worlds(change, chain, sets, visited, iterations)
    fixed = Worlds(*frozen((change, chain, sets)), visited, iterations)
    start = jnp.where(visited, fixed.change.baseline.critic.values, 0)
    enough = _TOLERANCE * peak(jnp.where(visited[:, None] & (chain.policy > 0), fixed.reward, 0))

    def residual(worlds: Worlds, sign: Array, values: Array) -> Array:
        ahead = worlds.mixed(worlds.chain.policy[None], worlds.least(values, sign))[0]
        return jnp.where(visited, ahead - values, (ahead - values)[visited.argmax()])

    def least(sign: Array) -> tuple[Array, Array, Array]:
        rule = partial(residual, fixed, sign)

        def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            values, _, count = state
            rates = rule(values)
            step = jnp.where(visited, rates - rates[visited.argmax()], 0)
            return values + _PACE * step, peak(step), count + 1

        first = sign * start, jnp.full_like(enough, jnp.inf), jnp.array(0)
        values, _, _ = jax.lax.while_loop(
            lambda x: (x[1] > enough) & (x[2] < iterations), sweep, first
        )
        # The slope is that of the gain in the worst world, whose moves are the rule's own slopes.
        flow = jax.vjp(rule, values)[1]

        def push(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            shares, _, count = state
            (step,) = flow(shares)
            return as_distribution(shares + _PACE * step, shares), total(jnp.abs(step)), count + 1

        first = safe_initial(fixed.change.mdp), *first[1:]
        shares, _, _ = jax.lax.while_loop(
            lambda x: (x[1] > _TOLERANCE) & (x[2] < iterations), push, first
        )
        rates = residual(worlds, sign, values)
        gain = with_slope_of(rates.min(), total(shares * rates))
        return gain, worlds.least(values, sign), jnp.maximum(peak(values), peak(rates))

    gains, q, sizes = jax.vmap(least)(jnp.array([1, -1], start.dtype))
    return Gains(gains, q, change.scale + 2 * sizes.max(), visited)

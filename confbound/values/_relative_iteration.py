"""Relative value iteration (White, 1963), which approaches the bias of an average-reward chain.

Plain value iteration without a discount grows by the gain at every step. Here a constant is taken
off each step, so the values stay bounded. Each step is also damped, which is the aperiodicity
transformation: whole steps would go round a periodic chain for ever.

The result is only a guess. Whoever uses it measures its Bellman residual afterwards.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound.numerics import peak

ByState = Float[Array, " S"]

DAMPING = 0.75


def relative_value_iteration(
    residual: Callable[[ByState], ByState],
    start: ByState,
    *,
    level: Callable[[ByState], Array],
    steps: int,
    tolerance: Array | None = None,
) -> ByState:
    """Returns the values after at most `steps` damped steps from `start`.

    Args:
        residual: Maps values w to their Bellman residual r + Pw - w.
        level: Maps a residual to the constant that is taken off it, such as its mean.
        tolerance: The iteration stops early once the residual is this close to its level. With
            None it takes every step, and only then does it have a reverse-mode gradient.
    """

    def sweep(values: ByState) -> tuple[ByState, Array]:
        errors = residual(values)
        centred = errors - level(errors)
        return values + DAMPING * centred, peak(centred)

    if tolerance is None:
        return jax.lax.fori_loop(0, steps, lambda _, values: sweep(values)[0], start)

    def is_unfinished(state: tuple[ByState, Array, Array]) -> Array:
        _, largest_error, count = state
        return (largest_error > tolerance) & (count < steps)

    def advance(state: tuple[ByState, Array, Array]) -> tuple[ByState, Array, Array]:
        values, _, count = state
        return *sweep(values), count + 1

    first = start, jnp.full_like(tolerance, jnp.inf), jnp.array(0)
    return jax.lax.while_loop(is_unfinished, advance, first)[0]

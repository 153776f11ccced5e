"""Limits on the results of a function and on their slopes, over a grid of boxes and any keys."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from confbound.lipschitz import _intervals as iv
from confbound.lipschitz._calculus import Enclosure
from confbound.lipschitz._enclosures import Encloser
from confbound.lipschitz._function import in_one_vector, steepest
from confbound.numerics import Interval, frozen


class Extent(NamedTuple):
    """What holds for one result of a function, over the whole box and for every key.

    Attributes:
        values: Encloses each of its entries.
        slope: At least its Lipschitz constant in the point, at the end of the way.
        shift: At least how far it moves, at any one point, along the whole way.
    """

    values: Interval
    slope: Float[Array, ""]
    shift: Float[Array, ""]


def survey_box(
    function: Callable[[Sequence[Array], Array, PRNGKeyArray], Sequence[Any]],
    start: Sequence[Array],
    end: Sequence[Array],
    box: Interval,
    cells: int,
) -> tuple[list[Extent], dict[str, Array]]:
    """For `function(weights, point, key)`, whose weights go straight from `start` to `end`.

    The values hold at both ends of the way. Also says which operations left a slope unbounded.
    """
    start, end, box = frozen((list(start), list(end), box))
    key = jax.random.key(0)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(start, box.lower, key)
    dtype = jax.dtypes.canonicalize_dtype(float)
    size = box.lower.size
    # The last direction is that of the way.
    directions = jnp.eye(size, size + 1, dtype=dtype).reshape(*box.lower.shape, -1)

    def enclose(cell: Interval, shares: Interval) -> tuple[list[Any], dict[str, Array]]:
        encloser = Encloser(dtype, size + 1)
        weights = [_on_the_way(*ends, shares, size, dtype) for ends in zip(start, end, strict=True)]
        point = Enclosure(cell, iv.point(directions))
        results = encloser.run(program, [*weights, point, encloser.anything(key, False)])
        parts = jax.tree.unflatten(jax.tree.structure(shapes), results)
        vectors = (jax.tree.leaves(x, lambda x: isinstance(x, Enclosure)) for x in parts)
        return [in_one_vector(encloser, x) for x in vectors], encloser.blame

    # The start, the whole way, and the end.
    stretches = Interval(jnp.array([0, 0, 1], dtype), jnp.array([0, 1, 1], dtype))
    grid = _grid(Interval(*(x.astype(dtype) for x in box)), cells)
    results, blame = jax.vmap(jax.vmap(enclose, (0, None)), (None, 0))(grid, stretches)

    def extent(result: Enclosure) -> Extent:
        values = Interval(result.value.lower[::2].min((0, 1)), result.value.upper[::2].max((0, 1)))
        slope = steepest(Interval(*(x[2, ..., :size] for x in result.slope)))
        shift = steepest(Interval(*(x[1, ..., size:] for x in result.slope)))
        return Extent(values, slope.max(), shift.max())

    return list(map(extent, results)), blame


def _on_the_way(start: Array, end: Array, shares: Interval, size: int, dtype: Any) -> Enclosure:
    """Each share is 0 or 1, so the weights themselves are the ends."""
    start, end = start.astype(dtype), end.astype(dtype)
    value = iv.hull(*(iv.point(jnp.where(share > 0, end, start)) for share in shares))
    speed = iv.outwards(*iv.point(jnp.where(start == end, 0, end - start)))
    flat = jnp.zeros((*start.shape, size), dtype)
    return Enclosure(value, Interval(*(jnp.concatenate([flat, x[..., None]], -1) for x in speed)))


def _grid(box: Interval, cells: int) -> Interval:
    """At most so many closed cells, which share their faces."""
    low, high = (x.ravel() for x in box)
    per_side = max(1, int(cells ** (1 / len(low)) + 1e-9))
    edges = (
        jnp.clip(jnp.linspace(low, high, per_side + 1), low, high).at[0].set(low).at[-1].set(high)
    )
    places = np.arange(per_side ** len(low))[:, None] // per_side ** np.arange(len(low)) % per_side
    corners = (jnp.take_along_axis(edges, places + x, 0) for x in (0, 1))
    return Interval(*(x.reshape(-1, *box.lower.shape) for x in corners))

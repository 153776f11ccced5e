"""Bounds a function's values and Lipschitz constants over a box, for every random key.

This serves a simulator whose weights move in a straight line from the current ones to a
candidate's. The position on that line is treated as one more input, so one pass of interval
differentiation also bounds how far the change moves each result. The box is cut into a grid of
cells, since intervals are tighter on small ones.
"""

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
        slope: A bound on its Lipschitz constant in the point, under the final weights.
        shift: A bound on how far it moves at any one point, from the first weights to the final.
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
    """Bounds each result of `function(weights, point, key)`, for points in the box.

    The weights go in a straight line from `start` to `end`, and the bounds on values hold at both
    ends. The box is cut into at most `cells` parts.

    Returns:
        An `Extent` for each result, and for each operation whether it made a derivative unbounded.
    """
    start, end, box = frozen((list(start), list(end), box))
    key = jax.random.key(0)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(start, box.lower, key)
    dtype = jax.dtypes.canonicalize_dtype(float)
    size = box.lower.size
    # Derivatives are taken along each input, and last along the line between the weights.
    directions = jnp.eye(size, size + 1, dtype=dtype).reshape(*box.lower.shape, -1)

    def enclose(cell: Interval, shares: Interval) -> tuple[list[Any], dict[str, Array]]:
        encloser = Encloser(dtype, size + 1)
        weights = [_on_the_way(*ends, shares, size, dtype) for ends in zip(start, end, strict=True)]
        point = Enclosure(cell, iv.point(directions))
        results = encloser.run(program, [*weights, point, encloser.anything(key, False)])
        parts = jax.tree.unflatten(jax.tree.structure(shapes), results)
        vectors = (jax.tree.leaves(x, lambda x: isinstance(x, Enclosure)) for x in parts)
        return [in_one_vector(encloser, x) for x in vectors], encloser.blame

    # Three parts of that line are enclosed: its start, all of it, and its end.
    stretches = Interval(jnp.array([0, 0, 1], dtype), jnp.array([0, 1, 1], dtype))
    grid = _grid(Interval(*(x.astype(dtype) for x in box)), cells)
    results, blame = jax.vmap(jax.vmap(enclose, (0, None)), (None, 0))(grid, stretches)

    def extent(result: Enclosure) -> Extent:
        at_both_ends = Interval(*(x[::2] for x in result.value))
        in_the_point_at_the_end = Interval(*(x[2, ..., :size] for x in result.slope))
        along_the_line = Interval(*(x[1, ..., size:] for x in result.slope))
        values = Interval(at_both_ends.lower.min((0, 1)), at_both_ends.upper.max((0, 1)))
        slope, shift = steepest(in_the_point_at_the_end), steepest(along_the_line)
        return Extent(values, slope.max(), shift.max())

    return list(map(extent, results)), blame


def _on_the_way(start: Array, end: Array, shares: Interval, size: int, dtype: Any) -> Enclosure:
    """Encloses weights over a part of the line from `start` to `end`, with their derivative.

    Both `shares` of the line are 0 or 1, so the ends are the given weights and need no rounding.
    """
    start, end = start.astype(dtype), end.astype(dtype)
    value = iv.hull(*(iv.point(jnp.where(share > 0, end, start)) for share in shares))
    speed = iv.outwards(*iv.point(jnp.where(start == end, 0, end - start)))
    flat = jnp.zeros((*start.shape, size), dtype)
    return Enclosure(value, Interval(*(jnp.concatenate([flat, x[..., None]], -1) for x in speed)))


def _grid(box: Interval, cells: int) -> Interval:
    """Cuts a box into at most `cells` equal closed cells, which share their faces."""
    low, high = (x.ravel() for x in box)
    per_side = max(1, int(cells ** (1 / len(low)) + 1e-9))
    edges = (
        jnp.clip(jnp.linspace(low, high, per_side + 1), low, high).at[0].set(low).at[-1].set(high)
    )
    # A cell's place along each axis is one digit of its number, in base `per_side`.
    places = np.arange(per_side ** len(low))[:, None] // per_side ** np.arange(len(low)) % per_side
    corners = (jnp.take_along_axis(edges, places + x, 0) for x in (0, 1))
    return Interval(*(x.reshape(-1, *box.lower.shape) for x in corners))

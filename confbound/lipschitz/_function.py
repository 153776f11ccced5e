"""Brackets the Lipschitz constant of a JAX function on a box, by branch and bound.

Interval differentiation encloses the Jacobian over a box, and the norm of that is an upper bound.
It is loose on a large box, so the parts with the highest bounds are halved until they come near a
Jacobian that was seen. The lower bound is a difference quotient along the steepest direction found.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.lipschitz import _intervals as iv
from confbound.lipschitz._calculus import Enclosure
from confbound.lipschitz._enclosures import Encloser
from confbound.lipschitz._layers import layer_by_layer, layers_of
from confbound.numerics import (
    Interval,
    as_array,
    as_count,
    as_function,
    concrete,
    finite_or_zero,
    float_dtype,
    frozen,
    is_traced,
    refuse_large,
)

_PER_ROUND = 256
_FEW_INPUTS = 4
# A layer's matrix is built in full, even that of a convolution.
_LARGEST_LAYER = 2**22
# A box that has no bound is not split below this share of each side.
_SMALLEST_SHARE = 2.0**-16
# The splitting stops once the upper end is within this factor of a slope that was seen.
_CLOSE_ENOUGH = 1.02
# The lower end tries two points that are each of these shares of the box apart.
_SEPARATIONS = np.geomspace(1e-7, 1, _PER_ROUND // 2)


class _Report(NamedTuple):
    """For each of some boxes, the enclosure of the function's results in one vector."""

    result: Enclosure
    blame: dict[str, Array]


class _Cover(NamedTuple):
    """Boxes that cover the given one, and a bound on each. An empty place has a bound of -inf."""

    boxes: Interval
    bounds: Float[Array, " boxes"]
    size: Array


def function(
    f: Callable[[Array], Any], low: ArrayLike, high: ArrayLike, *, boxes: int | None = None
) -> Interval:
    """Brackets the Euclidean Lipschitz constant of a JAX function on a box.

    The lower end is a difference between two points of the box. The upper end carries intervals
    through the function's own operations, and splits the box where they are widest. That is sharp
    for up to about three inputs. For a plain network from any library, it is also at most
    `continuous.lipschitz_bound`.

    A jump, a pole, a branch that is not known to be continuous, or an operation with no rule makes
    the upper end `inf`. A warning then names the operation, unless the call is traced.

    Args:
        f: A function from one array to an array, or to a pytree of them.
        low: The least corner of the box, which is closed. It broadcasts with `high`.
        high: The greatest corner.
        boxes: The most parts that the box is split into. By default 262,144 for up to four inputs,
            and 4,096 for more, where splitting does little.

    Returns:
        An `Interval` around the constant of `f` in exact arithmetic. It has no gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> slope = cb.lipschitz.function(lambda x: x[0] * jnp.sin(x[1]), [0, 0], [2, 3])
        >>> bool(1.95 < slope.lower <= 2 <= slope.upper < 2.05)
        True
    """
    as_function("f", f)
    box = checked_box(low, high)
    like = jax.ShapeDtypeStruct(box.lower.shape, box.lower.dtype)
    if boxes is None:
        boxes = 2**18 if like.size <= _FEW_INPUTS else 2**12
    capacity = -(-as_count("boxes", boxes) // _PER_ROUND) * _PER_ROUND
    refuse_large(f"A cover of {capacity:,} boxes", "Ask for fewer.", elements=capacity * like.size)
    program = jax.make_jaxpr(lambda x: jax.tree.leaves(f(x)))(like)
    if not any(math.prod(x.shape) for x in program.out_avals):
        raise ValueError("f must return at least one number.")

    # The function is read afresh at each call, so nothing that it closes over can go stale.
    @jax.jit
    def bracket(box: Interval) -> tuple[Interval, dict[str, Array]]:
        layers = layers_of(f, like, _LARGEST_LAYER)
        ceiling = jnp.inf if layers is None else layer_by_layer(layers)
        return frozen(_bracket(program, box, ceiling, capacity))

    interval, blame = bracket(frozen(box))
    if not is_traced(interval) and np.isinf(interval.upper):
        warnings.warn(f"No upper bound was found: {culprits(blame)}.", stacklevel=2)
    return interval


def checked_box(low: Any, high: Any) -> Interval:
    """Broadcasts two corners into a box, and raises if it is concrete and empty or infinite."""
    ends = as_array("low", low), as_array("high", high)
    try:
        shape = jnp.broadcast_shapes(*(end.shape for end in ends))
    except ValueError:
        raise ValueError(
            f"low {ends[0].shape} and high {ends[1].shape} do not broadcast."
        ) from None
    with jax.ensure_compile_time_eval():
        box = Interval(*(jnp.broadcast_to(end.astype(float_dtype(*ends)), shape) for end in ends))
    known = concrete(box)
    if known is not None and not (
        known.size and np.isfinite(known).all() and (known[0] <= known[1]).all()
    ):
        raise ValueError(f"The box must be finite and not empty, but it is from {low} to {high}.")
    return box


def culprits(blame: dict[str, Array]) -> str:
    """Names the operations that have made a derivative unbounded, for a message."""
    names = [name.removeprefix("jax ") for name, flags in blame.items() if np.any(flags)]
    cause = "may jump or be infinitely steep in the box, or has no rule"
    return f"{', '.join(names)} {cause}" if names else "the numbers overflow"


def in_one_vector(encloser: Encloser, results: list[Enclosure]) -> Enclosure:
    """Flattens several enclosures into one vector, whose derivatives are then a Jacobian."""
    if any(x.value is None for x in results):
        raise ValueError("The function must return real numbers.")
    values = (
        jnp.concatenate([x.value[i].astype(encloser.dtype).ravel() for x in results])
        for i in (0, 1)
    )
    slopes = (
        jnp.concatenate([x.slope[i].reshape(-1, encloser.directions) for x in results])
        for i in (0, 1)
    )
    return Enclosure(Interval(*values), Interval(*slopes))


def steepest(slope: Interval) -> Array:
    """Bounds the operator norm of every matrix in the interval."""
    centre, radius = iv.middle(slope)
    norms = iv.norm_at_most(jnp.stack([centre, radius, iv.absolute(slope).upper]))
    return jnp.minimum(norms[0] + norms[1], norms[2])


def _bracket(
    program: Any, box: Interval, ceiling: Any, capacity: int
) -> tuple[Interval, dict[str, Array]]:
    """Runs the branch and bound. Returns the bracket, and the operations to blame for an inf.

    Args:
        ceiling: An upper bound that is known already, or inf.
        capacity: The most parts that the box may be split into.
    """
    shape, given = box.lower.shape, box.lower.dtype
    dtype = jax.dtypes.canonicalize_dtype(float)
    low, high = (end.ravel().astype(dtype) for end in box)
    # Along a side of no length, the function has no slope.
    directions = jnp.diag(high > low).astype(dtype).reshape(*shape, -1)

    @jax.jit
    @jax.vmap
    def enclose(part: Interval) -> _Report:
        encloser = Encloser(dtype, len(low))
        start = Enclosure(Interval(*(end.reshape(shape) for end in part)), iv.point(directions))
        return _Report(in_one_vector(encloser, encloser.run(program, [start])), encloser.blame)

    def steepest_of(points: Array) -> tuple[Array, Array, Array]:
        """Returns the point with the largest Jacobian, that Jacobian, and its norm."""
        jacobians = iv.middle(enclose(iv.point(points)).result.slope)[0]
        norms = iv.norm_at_most(jacobians)
        return points[norms.argmax()], jacobians[norms.argmax()], norms.max()

    def split(cover: _Cover) -> _Cover:
        """Halves the boxes with the highest bounds, each across its relatively longest side."""
        bounds, places = jax.lax.top_k(cover.bounds, _PER_ROUND // 2)
        lower, upper = (end[places] for end in cover.boxes)
        shares = finite_or_zero((upper - lower) / (high - low))
        is_cut = jnp.arange(len(low)) == shares.argmax(-1, keepdims=True)
        middle = jnp.clip(lower / 2 + upper / 2, lower, upper)
        halves = Interval(
            jnp.concatenate([lower, jnp.where(is_cut, middle, lower)]),
            jnp.concatenate([jnp.where(is_cut, middle, upper), upper]),
        )
        found = jnp.minimum(steepest(enclose(halves).result.slope), jnp.tile(bounds, 2))
        # The boxes that are there come first, so the new halves fill the next places.
        fresh = jnp.where(bounds > -jnp.inf, cover.size + jnp.arange(len(places)), capacity)
        targets = jnp.concatenate([jnp.where(bounds > -jnp.inf, places, capacity), fresh])
        stored = jax.tree.map(
            lambda old, new: old.at[targets].set(new, mode="drop"), cover[:2], (halves, found)
        )
        return _Cover(*stored, size=cover.size + (bounds > -jnp.inf).sum())

    shares = np.random.default_rng(0).uniform(size=(_PER_ROUND, len(low)))
    scattered = jnp.clip(low + jnp.asarray(shares, dtype) * (high - low), low, high)
    seen = steepest_of(scattered)

    def is_unfinished(cover: _Cover) -> Array:
        is_wide = jnp.minimum(cover.bounds.max(), ceiling) > _CLOSE_ENOUGH * seen[2]
        lower, upper = (end[cover.bounds.argmax()] for end in cover.boxes)
        is_tiny = (upper - lower <= _SMALLEST_SHARE * (high - low)).all()
        is_hopeless = jnp.isinf(cover.bounds.max()) & is_tiny & (cover.size > 1)
        return is_wide & ~is_hopeless & (cover.size + _PER_ROUND // 2 <= capacity)

    whole = Interval(*(jnp.tile(end, (capacity, 1)) for end in (low, high)))
    bounds = jnp.full(capacity, -jnp.inf, dtype).at[0].set(jnp.inf)
    cover = jax.lax.while_loop(is_unfinished, split, _Cover(whole, bounds, jnp.array(1)))
    worst = Interval(*(end[jax.lax.top_k(cover.bounds, _PER_ROUND)[1]] for end in cover.boxes))
    upper = jnp.minimum(cover.bounds.max(), ceiling)

    # For the lower bound, pairs of points at many separations straddle the steepest point found,
    # along the first singular vector of its Jacobian.
    best = steepest_of(iv.middle(worst)[0])
    centre, jacobian, _ = jax.tree.map(lambda x, y: jnp.where(best[2] > seen[2], x, y), best, seen)
    direction = jnp.linalg.svd(jacobian, full_matrices=False)[2][0]
    steps = jnp.asarray(_SEPARATIONS, dtype)[:, None] * (high - low).max() * direction
    ends = jnp.clip(jnp.concatenate([centre + steps, centre - steps]), low, high)
    lower = _secants(ends, enclose(iv.point(ends)).result.value).max()

    is_box = (low <= high).all() & jnp.isfinite(high - low).all()
    ends = jnp.where(is_box, lower, 0), jnp.where(is_box & (lower <= upper), upper, jnp.inf)
    blame = {name: flags[0] for name, flags in enclose(worst).blame.items()}
    return iv.outwards(ends[0].astype(given), ends[1].astype(given)), blame


def _secants(points: Array, values: Interval) -> Array:
    """Bounds from below the difference quotients between two halves of a list of points."""

    def length(ends: Interval) -> Interval:
        half = len(points) // 2
        ahead = Interval(ends.lower[:half], ends.upper[:half])
        behind = Interval(ends.lower[half:], ends.upper[half:])
        gaps = iv.absolute(iv.add(ahead, iv.negative(behind)))
        norms = (jnp.linalg.norm(end, axis=-1) for end in gaps)
        return iv.outwards(*norms, roundings=gaps.lower.shape[-1] + 8)

    return finite_or_zero(length(values).lower / length(iv.point(points)).upper)

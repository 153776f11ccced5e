"""A box of parameters, and a user's function of them, enclosed on a part of that box.

Go from the part's centre c to θ along one axis after another. On the i-th leg only θᵢ moves, and
the later parameters are still at the centre. By the mean value theorem, f changes there by
(θᵢ - cᵢ) times a derivative ∂ᵢf in that slice of the part (Hansen, 1968). That is half as loose as
taking every derivative over the whole part. The interval differentiation of `lipschitz` encloses
f(c) and those derivatives. Where f may jump on a leg, it makes the derivative unbounded.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jaxtyping import Array, Bool, Float, PyTree

from confbound.lipschitz import Encloser, Enclosure, checked_box, middle
from confbound.numerics import (
    Interval,
    as_array,
    concrete,
    digest_of_constants,
    every,
    frozen,
    narrowing,
    round_up,
)
from confbound.parametric._affine import Affine, summed

Point = Float[Array, " n"]


class Box(eqx.Module):
    """The parameters' limits as two flat vectors, and the way back to the user's pytree."""

    ends: Interval
    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(self, low: PyTree, high: PyTree) -> None:
        """Checks the corners. A list or a tuple of numbers is one array."""
        lows, self.structure = jax.tree.flatten(low, is_array_like)
        highs, structure = jax.tree.flatten(high, is_array_like)
        if structure != self.structure or not lows:
            raise ValueError(
                f"low and high must be arrays, or pytrees of them with one structure, not {low!r} "
                f"and {high!r}."
            )
        with jax.ensure_compile_time_eval():
            boxes = list(map(_outwards, lows, highs))
            self.shapes = tuple(box.lower.shape for box in boxes)
            flat = (jnp.concatenate([box[side].ravel() for box in boxes]) for side in (0, 1))
            self.ends = frozen(Interval(*flat))

    @property
    def is_valid(self) -> Bool[Array, ""]:
        lower, upper = self.ends
        return ((lower <= upper) & jnp.isfinite(upper - lower)).all()

    def unflattened(self, point: Point) -> PyTree:
        """Returns a point in the form in which the user gave the corners."""
        sizes = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        pieces = zip([0, *sizes[:-1]], sizes, self.shapes, strict=True)
        leaves = [jnp.asarray(point[a:b].reshape(shape)) for a, b, shape in pieces]
        return jax.tree.unflatten(self.structure, leaves)


def is_array_like(node: Any) -> bool:
    """Returns whether a node is a plain list or tuple of single numbers, or of such lists."""
    if type(node) not in (list, tuple):
        return False
    return all(is_array_like(x) or getattr(x, "shape", None) == () or np.isscalar(x) for x in node)


def _outwards(low: Any, high: Any) -> Interval:
    """Converts two corners to JAX's widest floats, rounding each away from the other."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    box = checked_box(as_array("low", low, dtype), as_array("high", high, dtype))
    ends = []
    for given, end, side in zip((low, high), box, (-1, 1), strict=True):
        if (known := concrete(given)) is None:
            # `jit` may have rounded it already. Two roundings reach the next float at least.
            ends.append(end + side * 2 * narrowing(dtype) * jnp.abs(end))
        else:
            stored = np.broadcast_to(known.astype(dtype), end.shape)
            is_inside = side * (known.astype(float) - stored) > 0
            ends.append(
                jnp.asarray(np.where(is_inside, np.nextafter(stored, side * np.inf), stored))
            )
    return Interval(*ends)


def library_of(tree: Any) -> Any:
    """Returns `jax.numpy` if any leaf is one of its arrays, and else `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(tree)) else np


def centre_of(part: Interval) -> Point:
    return (part.lower / 2 + part.upper / 2).clip(*part)


def reach_of(part: Interval) -> Point:
    """Bounds how far a part reaches from its centre, which is the h in θ = c + hu."""
    centre = centre_of(part)
    return round_up(jnp.maximum(part.upper - centre, centre - part.lower), 1)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr that equals any other with the same text, so that they share compiled code."""

    digest: bytes
    jaxpr: Jaxpr = dataclasses.field(compare=False)


class Enclosed(NamedTuple):
    """What is known of the transpose of one array on a part.

    A table's long axis, that of the states, then comes last, where a CPU works on several entries
    at once.

    Attributes:
        form: Encloses it as a function of u = (θ - c)/h.
        values: Encloses it too. That is looser, but keeps an exact 0, and often a sign.
        steepness: For each parameter, a bound on how far it moves the array on its leg.
    """

    form: Affine
    values: Interval
    steepness: Float[Array, "n *shape"]

    @staticmethod
    def constant(value: Array, dtype: Any) -> "Enclosed":
        form = Affine.constant(value.T.astype(dtype))
        return Enclosed(form, Interval(value.T, value.T), form.slopes)


class Traced(eqx.Module):
    """A function of the flat parameters, read afresh so that nothing it closes over is stale.

    The arrays that it closes over are data. So a second function that differs only in those, such
    as another policy on the same model, is not compiled again.

    Attributes:
        structure: That of the function's result.
        size: The number of entries in its largest array.
    """

    constants: list[Array]
    program: _Program = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, function: Callable[[PyTree], Any], box: Box) -> None:
        closed, shapes = jax.make_jaxpr(
            lambda point: function(box.unflattened(point)), return_shape=True
        )(box.ends.lower)
        text = hashlib.sha256(str(closed.jaxpr).encode()).digest()
        self.program = _Program(text + digest_of_constants(closed, closure=False), closed.jaxpr)  # pyright: ignore[reportArgumentType]
        # A NumPy array is copied, or JAX might keep an older float32 version of it.
        self.constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]  # pyright: ignore[reportAttributeAccessIssue]
        self.structure = jax.tree.structure(shapes)
        self.size = max(x.size for x in jax.tree.leaves(shapes))

    def __call__(self, point: Point) -> Any:
        results = jaxpr_as_fun(ClosedJaxpr(self.program.jaxpr, self.constants))(point)
        return jax.tree.unflatten(self.structure, results)

    def on(self, part: Interval) -> tuple[Any, dict[str, Array]]:
        """Returns the results as `Enclosed`, and the operations to blame for an unbounded one.

        What is enclosed is the function in exact arithmetic, with its constants as JAX stores them.
        """
        centre, count = centre_of(part), len(part.lower)
        program = ClosedJaxpr(self.program.jaxpr, self.constants)

        def enclose(ends: Interval, step: Point) -> tuple[list[Any], dict[str, Array]]:
            encloser = Encloser(centre.dtype, 1)
            start = Enclosure(ends, Interval(step[:, None], step[:, None]))
            return encloser.follow(program, [start]), encloser.blame

        # Row 0 is the centre, and row i is the slice for the i-th leg. The last is the whole part.
        is_free = np.tri(count + 1, count, -1, dtype=bool)
        slices = Interval(*(jnp.where(is_free, end, centre) for end in part))
        steps = reach_of(part) * np.eye(count + 1, count, -1, dtype=bool)
        results, blame = jax.vmap(enclose)(slices, steps)
        enclosed = (_as_form(x, centre.dtype) for x in results)
        return jax.tree.unflatten(self.structure, enclosed), {k: x.any() for k, x in blame.items()}


def _as_form(result: Enclosure | Array, dtype: Any) -> Enclosed:
    """Builds the mean value form, from enclosures at the centre and on each leg."""
    if not isinstance(result, Enclosure):
        return Enclosed.constant(result[0], dtype)
    values = Interval(*(jax.vmap(jnp.transpose)(end) for end in result.value))
    steps = Interval(*(jax.vmap(jnp.transpose)(end[1:, ..., 0]) for end in result.slope))
    value, doubt = middle(Interval(*(end[0].astype(dtype) for end in values)))
    slopes, doubts = middle(steps)
    form = Affine(value, slopes, doubt + summed(doubts))
    whole = Interval(*(end[-1] for end in values))
    return Enclosed(form.rounded(form.size), whole, jnp.abs(slopes) + doubts)


def is_enclosed(results: Any) -> Bool[Array, ""]:
    """Returns whether every `Enclosed` that varies has a finite radius, and no integer changes."""
    arrays = jax.tree.leaves(results, lambda node: isinstance(node, Enclosed))
    flags = [
        every(jnp.isfinite(form.radius) if _is_float(lower) else lower == upper)
        for form, (lower, upper), _ in arrays
        if len(form.slopes)
    ]
    return jnp.array(flags).all()


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def checked_precision(precision: Any) -> Array | None:
    """Converts the argument `precision`, and raises unless it is None or one number from 0 up."""
    if precision is None:
        return None
    value = as_array("precision", precision, jax.dtypes.canonicalize_dtype(float))
    if value.ndim or ((known := concrete(value)) is not None and not known >= 0):
        raise ValueError(
            f"precision must be one number ≥ 0, in units of return, not {precision!r}."
        )
    return value

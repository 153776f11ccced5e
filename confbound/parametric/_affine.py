"""Affine arithmetic (Comba and Stolfi, 1993), rounded outwards.

An `Affine` encloses a function of u in the cube [-1, 1]ⁿ by a linear function and a radius around
it. Unlike intervals, two such forms cancel when they are subtracted. Only products add to the
radius, and they add terms of second order. Each operation also adds its own rounding to the radius,
so a formula that is written in this arithmetic needs no further allowance.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from confbound.numerics import depth, growth, total, underflow


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine:
    """The claim that |f(u) - centre - Σᵢ slopes[i] uᵢ| ≤ radius, for every u in the cube.

    A form that is constant has no slopes, so there n is 0. If the radius is infinite or NaN,
    nothing is claimed. Forms broadcast with each other like their centres. The operations are
    jitted only so that each is traced once.
    """

    centre: Float[Array, "*shape"]
    slopes: Float[Array, "n *shape"]
    radius: Float[Array, "*shape"]

    @staticmethod
    def constant(value: Array, radius: Array | float = 0.0) -> "Affine":
        no_slopes = jnp.zeros((0, *value.shape), value.dtype)
        return Affine(value, no_slopes, jnp.full_like(value, radius))

    @property
    def tilt(self) -> Array:
        """Returns the most that the linear part adds to the centre, or takes from it."""
        return summed(jnp.abs(self.slopes))

    @property
    def size(self) -> Array:
        """Returns the largest absolute value that the function can have, up to rounding."""
        return jnp.abs(self.centre) + self.tilt + self.radius

    @property
    @jax.jit
    def upper(self) -> Array:
        """Bounds the function from above, on the whole cube. It is never NaN."""
        upper = self.centre + (self.tilt + self.rounded(self.size).radius)
        return jnp.where(jnp.isnan(upper), jnp.inf, upper)

    @property
    def lower(self) -> Array:
        """Bounds the function from below, on the whole cube."""
        return -(-self).upper

    def moved(self, move: Callable[[Array], Array]) -> "Affine":
        """Applies an operation that only moves entries about, or replaces some by 0."""
        return Affine(move(self.centre), jax.vmap(move)(self.slopes), move(self.radius))

    def signed(self, sign: Array | int) -> "Affine":
        """Multiplies by 1 or -1, which is exact."""
        return Affine(sign * self.centre, sign * self.slopes, self.radius)

    def __neg__(self) -> "Affine":
        return self.signed(-1)

    @jax.jit
    def __add__(self, other: "Affine") -> "Affine":
        centre = self.centre + other.centre
        slopes = _added([_slopes_of(x, centre) for x in (self, other)], centre)
        result = Affine(centre, slopes, self.radius + other.radius)
        # A sum errs by a share of itself, however much has cancelled in it.
        return result.rounded(result.size)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + -other

    @jax.jit
    def __mul__(self, other: "Affine") -> "Affine":
        return _product(self, other, lambda terms, axis: terms, 0)

    @jax.jit
    def dot(self, other: "Affine") -> "Affine":
        """Sums the products along the first axis, where terms of second order can cancel."""
        count = jnp.broadcast_shapes(self.centre.shape, other.centre.shape)[0]
        return _product(self, other, summed, depth(count))

    @jax.jit
    def sum(self) -> "Affine":
        """Adds up the entries along the first axis."""
        result = Affine(summed(self.centre), summed(self.slopes, 1), summed(self.radius))
        return result.rounded(summed(self.size), depth(len(self.centre)))

    def rounded(self, size: Array, roundings: int = 0) -> "Affine":
        """Widens the radius by so many roundings of `size`.

        It adds one rounding for each slope and six more, which pay for summing a form's terms.
        """
        margin = growth(roundings + len(self.slopes) + 6, size.dtype) * size
        margin += underflow(size.dtype)
        return Affine(self.centre, self.slopes, self.radius + margin)


def summed(terms: Array, axis: int = 0) -> Array:
    """Sums along an axis, with no more than `depth` roundings in any term."""
    count = terms.shape[axis]
    return terms.sum(axis) if depth(count) == count else total(jnp.moveaxis(terms, axis, -1))


def _product(x: Affine, y: Affine, gather: Callable[[Array, int], Array], additions: int) -> Affine:
    """Multiplies two forms, and applies `gather` to each kind of term before it is bounded.

    Args:
        gather: Sums its first argument along the axis that the second names, or leaves it alone.
        additions: The roundings that this adds to a term.
    """
    middle = x.centre * y.centre
    x_slopes, y_slopes = _slopes_of(x, middle), _slopes_of(y, middle)
    centre = gather(middle, 0)
    slopes = gather(_added([x.centre * y_slopes, y.centre * x_slopes], middle), 1)
    radius = gather(x.radius * y.size + y.radius * (jnp.abs(x.centre) + x.tilt), 0)
    if len(x_slopes) and len(y_slopes):
        shift, reach = _range_of_quadratic(gather(x_slopes[:, None] * y_slopes, 2))
        centre, radius = centre + shift, radius + reach
    # The sizes of all of the terms add up to the product of the two sizes.
    roundings = additions + 2 * len(slopes) + 8
    return Affine(centre, slopes, radius).rounded(gather(x.size * y.size, 0), roundings)


def _range_of_quadratic(matrix: Float[Array, "n n *shape"]) -> tuple[Array, Array]:
    """Returns the middle and the half-width of a range that holds Σᵢⱼ matrix[i, j] uᵢuⱼ.

    As in Gershgorin's theorem, |uᵢuⱼ| ≤ (uᵢ² + uⱼ²)/2 leaves only squares, which lie in [0, 1].
    """
    symmetric = (matrix + matrix.swapaxes(0, 1)) / 2
    is_square = np.expand_dims(np.eye(len(matrix), dtype=bool), tuple(range(2, matrix.ndim)))
    most, minus_least = (
        summed(jnp.maximum(summed(jnp.where(is_square, sign * symmetric, jnp.abs(symmetric))), 0))
        for sign in (1, -1)
    )
    return (most - minus_least) / 2, (most + minus_least) / 2


def _slopes_of(form: Affine, like: Array) -> Array:
    """Returns a form's slopes, with the axes added that make each broadcast with `like`."""
    return jnp.expand_dims(form.slopes, range(1, 1 + like.ndim - form.centre.ndim))


def _added(slopes: list[Array], like: Array) -> Array:
    """Adds two stacks of slopes, either of which may be empty, in the shape of `like`."""
    fewer, more = sorted(slopes, key=len)
    return jnp.broadcast_to(fewer + more if len(fewer) else more, (len(more), *like.shape))

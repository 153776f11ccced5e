"""Forward-mode differentiation in interval arithmetic.

Each rule maps intervals on its operands' values and derivatives (slopes) to such intervals on its
result. At a kink, the interval holds the derivatives of both sides.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from confbound.lipschitz import _intervals as iv
from confbound.lipschitz._walk import Symbol
from confbound.numerics import Interval, select


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Enclosure(Symbol):
    """Intervals that hold an array's values and derivatives, everywhere in a box.

    Attributes:
        value: The interval on the values, with floats in the dtype of the derivatives. It is None
            for a random key, which may be any key.
        slope: The interval on the derivatives, with one more axis, last, for their directions.
        may_be_nan: Whether any entry may be NaN, which no interval can say.
        follows: Whether it was computed from anything that varies in the box.
    """

    value: Any
    slope: Interval
    may_be_nan: Any = False
    follows: Any = False

    @property
    def moves(self) -> Array:
        """Marks the entries that may vary along any of the directions."""
        return ((self.slope.lower != 0) | (self.slope.upper != 0)).any(-1)

    @property
    def may_flip(self) -> Array:
        """Marks the entries that may go from -0 to 0, as 0·x does with a derivative of 0."""
        if self.value is None or not jnp.issubdtype(self.value.lower.dtype, jnp.floating):
            return jnp.array(False)
        return self.follows & (self.value.lower <= 0) & (self.value.upper >= 0)

    @property
    def is_settled(self) -> Array:
        """Marks the entries whose value is known exactly."""
        return self.value.lower == self.value.upper


def where(condition: Array, chosen: Enclosure, otherwise: Enclosure) -> Enclosure:
    """Chooses between two enclosures, entry by entry."""
    value = select(condition, chosen.value, otherwise.value)
    return Enclosure(value, select(condition[..., None], chosen.slope, otherwise.slope))


def _times(factor: Interval, slope: Interval) -> Interval:
    """Multiplies the derivatives in every direction by one factor, as the chain rule does."""
    return iv.multiply(Interval(*(end[..., None] for end in factor)), slope)


def negative(x: Enclosure) -> Enclosure:
    return Enclosure(iv.negative(x.value), iv.negative(x.slope))


def unary(name: str, x: Enclosure) -> Enclosure:
    """Applies the function that has this name in `_intervals.UNARY`."""
    values, slopes = iv.UNARY[name]
    return Enclosure(values(x.value), _times(slopes(x.value), x.slope))


def power(x: Enclosure, exponent: int) -> Enclosure:
    value = iv.power(x.value, exponent)
    return Enclosure(value, _times(iv.scaled(iv.power(x.value, exponent - 1), exponent), x.slope))


def constant_power(x: Enclosure, exponent: Array) -> Enclosure:
    """Raises x to a float exponent, from which subtracting 1 must be exact."""
    factor = iv.multiply(iv.point(exponent), iv.constant_power(x.value, exponent - 1))
    return Enclosure(iv.constant_power(x.value, exponent), _times(factor, x.slope))


def add(x: Enclosure, y: Enclosure) -> Enclosure:
    return Enclosure(iv.add(x.value, y.value), iv.add(x.slope, y.slope))


def multiply(x: Enclosure, y: Enclosure) -> Enclosure:
    slope = iv.add(_times(y.value, x.slope), _times(x.value, y.slope))
    return Enclosure(iv.multiply(x.value, y.value), slope)


def larger(x: Enclosure, y: Enclosure) -> Enclosure:
    return _extreme(
        jnp.maximum, x, y, x.value.lower >= y.value.upper, y.value.lower >= x.value.upper
    )


def smaller(x: Enclosure, y: Enclosure) -> Enclosure:
    return _extreme(
        jnp.minimum, x, y, x.value.upper <= y.value.lower, y.value.upper <= x.value.lower
    )


def _extreme(pick: Any, x: Enclosure, y: Enclosure, is_x: Array, is_y: Array) -> Enclosure:
    """Encloses a maximum or a minimum, given where x or y is sure to be picked.

    The result is continuous, so where either may be picked, it has the derivatives of both.
    """
    slope = select(is_y[..., None], y.slope, iv.hull(x.slope, y.slope))
    return Enclosure(
        Interval(*map(pick, x.value, y.value)), select(is_x[..., None], x.slope, slope)
    )


def largest(x: Enclosure, axes: tuple[int, ...]) -> Enclosure:
    """Encloses a maximum over axes, with the derivatives of every entry that may attain it."""
    contends = (x.value.upper >= x.value.lower.max(axes, keepdims=True))[..., None]
    least = jnp.where(contends, x.slope.lower, jnp.inf).min(axes)
    greatest = jnp.where(contends, x.slope.upper, -jnp.inf).max(axes)
    return Enclosure(Interval(*(end.max(axes) for end in x.value)), Interval(least, greatest))

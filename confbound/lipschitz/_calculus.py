"""The rules of differentiation, for intervals on values and on slopes."""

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
    """Encloses an array over the box.

    Attributes:
        value: Floats are held in the dtype of the slopes. None for a random key, which may be any.
        slope: It has one more axis, last, for the directions.
        may_be_nan: Whether any entry may be, which no interval can say.
        follows: Whether anything that moves went into it.
    """

    value: Any
    slope: Interval
    may_be_nan: Any = False
    follows: Any = False

    @property
    def moves(self) -> Array:
        """Whether each entry may vary along any of the directions."""
        return ((self.slope.lower != 0) | (self.slope.upper != 0)).any(-1)

    @property
    def may_flip(self) -> Array:
        """Whether each entry may go from -0 to 0, as 0·x does with a slope of 0."""
        if self.value is None or not jnp.issubdtype(self.value.lower.dtype, jnp.floating):
            return jnp.array(False)
        return self.follows & (self.value.lower <= 0) & (self.value.upper >= 0)

    @property
    def is_settled(self) -> Array:
        return self.value.lower == self.value.upper


def where(condition: Array, chosen: Enclosure, otherwise: Enclosure) -> Enclosure:
    value = select(condition, chosen.value, otherwise.value)
    return Enclosure(value, select(condition[..., None], chosen.slope, otherwise.slope))


def _times(factor: Interval, slope: Interval) -> Interval:
    return iv.multiply(Interval(*(end[..., None] for end in factor)), slope)


def negative(x: Enclosure) -> Enclosure:
    return Enclosure(iv.negative(x.value), iv.negative(x.slope))


def unary(name: str, x: Enclosure) -> Enclosure:
    values, slopes = iv.UNARY[name]
    return Enclosure(values(x.value), _times(slopes(x.value), x.slope))


def power(x: Enclosure, exponent: int) -> Enclosure:
    value = iv.power(x.value, exponent)
    return Enclosure(value, _times(iv.scaled(iv.power(x.value, exponent - 1), exponent), x.slope))


def constant_power(x: Enclosure, exponent: Array) -> Enclosure:
    """The exponent must be so small that subtracting 1 from it is exact."""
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
    """It is continuous, so where either may be picked, it has the slopes of both."""
    slope = select(is_y[..., None], y.slope, iv.hull(x.slope, y.slope))
    return Enclosure(
        Interval(*map(pick, x.value, y.value)), select(is_x[..., None], x.slope, slope)
    )


def largest(x: Enclosure, axes: tuple[int, ...]) -> Enclosure:
    contends = (x.value.upper >= x.value.lower.max(axes, keepdims=True))[..., None]
    least = jnp.where(contends, x.slope.lower, jnp.inf).min(axes)
    greatest = jnp.where(contends, x.slope.upper, -jnp.inf).max(axes)
    return Enclosure(Interval(*(end.max(axes) for end in x.value)), Interval(least, greatest))

"""Interval arithmetic, rounded outwards. An infinite end stands for no bound.

Numbers below the smallest normal one count as 0, as they do in JAX.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from confbound.numerics import FULL, Interval, growth, round_up, select

Unary = Callable[[Interval], Interval]

# XLA's elementary functions are within so many roundings of the larger of 1 and their value.
_ELEMENTARY_ROUNDINGS = 16
# Its float64 `log1p` is the exception. On a CPU, that is off by 240 roundings near -0.414.
_LOG1P_ROUNDINGS = 512
_SQUARINGS = 10


def outwards(lower: Array, upper: Array, roundings: int = 1, size: Array | float = 0) -> Interval:
    """Widens an interval by so many roundings, relative to each end and to `size`.

    An end that is NaN becomes infinite.
    """
    # XLA may compute an interval twice and round the copies differently. The two spare roundings
    # also let a centre from one copy be used with a radius from the other.
    share = growth(roundings + 2, lower.dtype)
    lower = lower - share * (jnp.abs(lower) + size)
    upper = upper + share * (jnp.abs(upper) + size)
    return Interval(
        jnp.where(jnp.isnan(lower), -jnp.inf, lower), jnp.where(jnp.isnan(upper), jnp.inf, upper)
    )


def point(value: Array) -> Interval:
    return Interval(value, value)


def unbounded_where(condition: Array, x: Interval) -> Interval:
    return Interval(jnp.where(condition, -jnp.inf, x.lower), jnp.where(condition, jnp.inf, x.upper))


def hull(x: Interval, y: Interval) -> Interval:
    """Returns the smallest interval that holds both."""
    return Interval(jnp.minimum(x.lower, y.lower), jnp.maximum(x.upper, y.upper))


def meet(x: Interval, y: Interval) -> Interval:
    """Returns what two intervals have in common. An end that is NaN is passed over."""
    return Interval(jnp.fmax(x.lower, y.lower), jnp.fmin(x.upper, y.upper))


def negative(x: Interval) -> Interval:
    return Interval(-x.upper, -x.lower)


def absolute(x: Interval) -> Interval:
    return Interval(jnp.maximum(jnp.maximum(x.lower, -x.upper), 0), jnp.maximum(-x.lower, x.upper))


def add(x: Interval, y: Interval) -> Interval:
    return outwards(x.lower + y.lower, x.upper + y.upper)


def shifted(x: Interval, constant: float) -> Interval:
    return outwards(x.lower + constant, x.upper + constant)


def multiply(x: Interval, y: Interval) -> Interval:
    """Multiplies two intervals. An exact 0 stays 0, even if the other is unbounded."""
    a, b, c, d = (jnp.where((u == 0) | (v == 0), 0, u * v) for u in x for v in y)
    least = jnp.minimum(jnp.minimum(a, b), jnp.minimum(c, d))
    greatest = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return outwards(least, greatest)


def scaled(x: Interval, factor: float) -> Interval:
    ends = x.lower * factor, x.upper * factor
    return outwards(*(ends if factor > 0 else ends[::-1]), roundings=2)


def reciprocal(x: Interval) -> Interval:
    holds_zero = (x.lower <= 0) & (x.upper >= 0)
    return unbounded_where(holds_zero, outwards(1 / x.upper, 1 / x.lower, 4))


def power(x: Interval, exponent: int) -> Interval:
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    lower, upper = x if exponent % 2 else absolute(x)
    return outwards(lower**exponent, upper**exponent, 2 * exponent)


def middle(x: Interval) -> tuple[Array, Array]:
    """Returns a centre and a radius, within two roundings. With no bound, the radius is inf."""
    is_bounded = jnp.isfinite(x.upper - x.lower)
    centre = jnp.where(is_bounded, x.lower / 2 + x.upper / 2, 0)
    return centre, jnp.where(is_bounded, x.upper / 2 - x.lower / 2, jnp.inf)


def ball(x: Interval) -> tuple[Array, Array]:
    """Returns a centre, and a radius that reaches both ends in spite of rounding."""
    centre = middle(x)[0]
    return centre, round_up(jnp.maximum(x.upper - centre, centre - x.lower), 1)


def bilinear(
    product: Callable[[Array, Array], Array],
    left: Interval,
    right: Interval,
    terms: int,
    varies: tuple[bool, bool] = (True, True),
) -> Interval:
    """Encloses a product whose entries are sums of `terms` terms, in midpoint-radius arithmetic.

    A side that is a point can be marked as such in `varies`, which saves work.
    """
    (a, a_radius), (b, b_radius) = middle(left), middle(right)
    centre = product(a, b)
    size = product(jnp.abs(a), jnp.abs(b))
    radius = product(a_radius, jnp.abs(b) + b_radius) if varies[0] else 0
    radius += product(jnp.abs(a), b_radius) if varies[1] else 0
    return outwards(centre - radius, centre + radius, terms + 8, size + radius)


def matmul(left: Interval, right: Interval) -> Interval:
    return bilinear(functools.partial(jnp.matmul, precision=FULL), left, right, len(right.lower))


def norm_at_most(matrix: Array) -> Array:
    """Bounds the operator norm of each matrix `[..., m, n]` from above, within about 0.1%.

    It is the root of the Frobenius norm of a high power of AAᵀ. Batches of LAPACK calls would be
    slower, and several at once can deadlock jaxlib.
    """
    power = matrix if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT
    largest = jnp.abs(power).max((-2, -1))
    is_usable = (largest > 0) & (largest < jnp.inf)
    power = jnp.where(is_usable[..., None, None], power / largest[..., None, None], 1)
    rows, columns = power.shape[-2:]

    def square(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        power, bound = state
        size = jnp.sqrt((power**2).sum((-2, -1)))
        unit = power / size[..., None, None]
        product = (unit[..., :, None, :] * unit[..., None, :, :]).sum(-1)
        return product, bound * size ** (0.5**index)

    state = square(0, (power, jnp.ones_like(largest)))
    if rows > 1:
        state = jax.lax.fori_loop(1, _SQUARINGS, square, state)
    # A product's error is relative to the Frobenius norm, whose square is at most `rows` norms'.
    bound = round_up(largest * state[1], 2 * rows * (columns + 8) + 16 * _SQUARINGS)
    return jnp.where(is_usable, bound, jnp.where(largest == 0, 0, jnp.inf))


def _rising(
    function: Callable[[Array], Array],
    least: float = -math.inf,
    greatest: float = math.inf,
    *,
    size: float = 1,
) -> Unary:
    """Extends an increasing function with values in [least, greatest] to intervals.

    Its error is relative to its value plus `size`, so 0 suits one that is accurate even when tiny.
    """

    def enclose(x: Interval) -> Interval:
        lower, upper = outwards(function(x.lower), function(x.upper), _ELEMENTARY_ROUNDINGS, size)
        return Interval(jnp.clip(lower, least, greatest), jnp.clip(upper, least, greatest))

    return enclose


def _waving(function: Callable[[Array], Array], first_peak: float) -> Unary:
    """Extends a sine wave to intervals. It reaches ±1 if a peak or a trough may lie inside."""

    def enclose(x: Interval) -> Interval:
        turns = scaled(shifted(x, -first_peak), 1 / (2 * math.pi))
        # π and the phase are rounded too.
        first, last = outwards(*turns, 4, 1)
        ends = outwards(*hull(*(point(function(end)) for end in x)), _ELEMENTARY_ROUNDINGS, 1)
        lower = jnp.where(jnp.ceil(first - 0.5) <= last - 0.5, -1, jnp.maximum(ends.lower, -1))
        return Interval(lower, jnp.where(jnp.ceil(first) <= last, 1, jnp.minimum(ends.upper, 1)))

    return enclose


def _one_less(x: Interval) -> Interval:
    return shifted(negative(x), 1)


def _bell(x: Interval) -> Interval:
    """Encloses the derivative of erf."""
    return scaled(exp(negative(power(x, 2))), 2 / math.sqrt(math.pi))


def _sign(x: Interval) -> Interval:
    """Encloses the derivative of |x|, which at 0 may be anything from -1 to 1."""
    one = jnp.ones_like(x.lower)
    return Interval(jnp.where(x.lower > 0, one, -one), jnp.where(x.upper < 0, -one, one))


def _positive_reciprocal(x: Interval) -> Interval:
    return unbounded_where(x.lower <= 0, reciprocal(x))


exp = _rising(jnp.exp, 0, size=0)
log = _rising(jnp.log)
_root = _rising(jnp.sqrt, 0, size=0)
_tanh = _rising(jnp.tanh, -1, 1)
_erf = _rising(jax.lax.erf, -1, 1)
_logistic = _rising(jax.nn.sigmoid, 0, 1)
_sin = _waving(jnp.sin, math.pi / 2)
_cos = _waving(jnp.cos, 0)


def sqrt(x: Interval) -> Interval:
    return unbounded_where(x.lower < 0, _root(x))


def _log1p(x: Interval) -> Interval:
    ends = _rising(jnp.log1p)(x)
    return outwards(*ends, _LOG1P_ROUNDINGS) if x.lower.dtype == jnp.float64 else ends


def constant_power(x: Interval, exponent: Array) -> Interval:
    """Encloses x to a float exponent. Unless that is a whole number, x must not be negative."""

    def of_size(size: Interval) -> Interval:
        least = jnp.finfo(size.upper.dtype).tiny
        size = Interval(jnp.maximum(size.lower, 0), jnp.maximum(size.upper, least))
        return exp(multiply(point(exponent), log(size)))

    above, below = of_size(x), of_size(negative(x))
    below = select(exponent % 2 == 1, negative(below), below)
    return select(x.lower >= 0, above, select(x.upper <= 0, below, hull(above, below)))


def rsqrt(x: Interval) -> Interval:
    return _positive_reciprocal(sqrt(x))


# For each function that is continuous on its domain, its values and its derivatives.
UNARY: dict[str, tuple[Unary, Unary]] = {
    "abs": (absolute, _sign),
    "square": (lambda x: power(x, 2), lambda x: scaled(x, 2)),
    "exp": (exp, exp),
    "expm1": (_rising(jnp.expm1, -1), exp),
    "log": (log, _positive_reciprocal),
    "log1p": (_log1p, lambda x: _positive_reciprocal(shifted(x, 1))),
    "sqrt": (sqrt, lambda x: scaled(rsqrt(x), 0.5)),
    "rsqrt": (rsqrt, lambda x: scaled(power(rsqrt(x), 3), -0.5)),
    "sin": (_sin, _cos),
    "cos": (_cos, lambda x: negative(_sin(x))),
    "atan": (_rising(jnp.arctan), lambda x: reciprocal(shifted(power(x, 2), 1))),
    "tanh": (_tanh, lambda x: _one_less(power(_tanh(x), 2))),
    "logistic": (_logistic, lambda x: scaled(_one_less(power(_tanh(scaled(x, 0.5)), 2)), 0.25)),
    "erf": (_erf, _bell),
    "erfc": (lambda x: _one_less(_erf(x)), lambda x: negative(_bell(x))),
    "jax softplus": (_rising(jax.nn.softplus, 0), _logistic),
}

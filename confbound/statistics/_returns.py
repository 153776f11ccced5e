"""A certificate from two arrays of returns, and the checks on a confidence and a range."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from confbound.numerics import (
    Certificate,
    Interval,
    as_array,
    between_ends,
    concrete,
    finite_or_zero,
    float_dtype,
    growth,
    with_slope_of,
)
from confbound.statistics._betting import grid_lower_bound


def certify_returns(
    current: ArrayLike,
    candidate: ArrayLike,
    *,
    return_range: tuple[ArrayLike, ArrayLike],
    paired: bool = False,
    confidence: float = 0.95,
) -> Certificate:
    """Brackets the gain in expected return, from episodes that were run anywhere.

    The episodes of each side must be independent and alike, none may be left out for its outcome,
    and none may have helped to choose the candidate. Their order does not matter. You may certify
    again as more come in, and stop when you like: all of the intervals hold together.

    Args:
        current: The returns `[episodes]` of the current side.
        candidate: Those of the candidate.
        return_range: The least and greatest return that is possible, not just that was seen.
        paired: Whether entry i of both arrays comes from the same seed or subject. That is much
            tighter if it makes them alike.
        confidence: The chance that both ends hold.

    Returns:
        A `Certificate` about the log of returns, whose basis is "statistical".

    Examples:
        >>> import confbound as cb
        >>> won, won_more = [1] * 400 + [0] * 600, [1] * 600 + [0] * 400
        >>> bool(cb.certify_returns(won, won_more, return_range=(0, 1)).improves)
        True
    """
    limits = as_range(return_range)
    old = _as_returns("current", current, limits)
    new = _as_returns("candidate", candidate, limits)
    if paired and len(old) != len(new):
        raise ValueError(
            f"Paired returns must be equally many, but there are {len(old):,} and {len(new):,}."
        )
    return _certify(old, new, limits, failure_probability(confidence), bool(paired))


def failure_probability(confidence: Any) -> Array:
    array = as_array("confidence", confidence)
    if array.ndim:
        raise ValueError(f"confidence must be one number, not an array {array.shape}.")
    if (value := concrete(confidence)) is None:
        return 1 - array
    if not 0 < value < 1:
        raise ValueError(f"confidence must be strictly between 0 and 1, not {value}.")
    return jnp.asarray(1 - float(value), float)


def as_range(return_range: Any) -> Interval:
    array = as_array("return_range", return_range)
    if array.shape != (2,):
        raise ValueError(f"return_range must be two numbers (least, greatest), not {return_range}.")
    known = concrete(array)
    if known is not None and not (np.isfinite(known).all() and known[0] <= known[1]):
        raise ValueError(f"return_range must be finite, with the least first, not {return_range}.")
    with jax.ensure_compile_time_eval():
        return Interval(*array.astype(float_dtype(array)))


def _as_returns(name: str, returns: Any, limits: Interval) -> Array:
    array = as_array(name, returns)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must hold one return for each episode, not shape {array.shape}.")
    known, ends = concrete(array), concrete(limits)
    if known is not None and ends is not None:
        dtype = _narrowest(array, limits)
        outside = ~((ends[0].astype(dtype) <= known) & (known <= ends[1].astype(dtype)))
        if outside.any():
            raise ValueError(
                f"{name}[{outside.argmax()}] is {known[outside][0]:g}, outside return_range "
                f"({ends[0]:g}, {ends[1]:g}). The range must hold every return that is possible."
            )
    return array


def _narrowest(returns: Array, limits: Interval) -> np.dtype:
    """A return at an end of the range equals it only in the coarser of their dtypes."""
    return min(float_dtype(returns), limits.lower.dtype, key=lambda dtype: dtype.itemsize)


@eqx.filter_jit
def _certify(
    current: Array, candidate: Array, limits: Interval, failure: Array, paired: bool
) -> Certificate:
    coarse = min(
        (_narrowest(x, limits) for x in (current, candidate)), key=lambda dtype: dtype.itemsize
    )
    dtype = float_dtype(current, candidate)
    least, greatest = (end.astype(dtype) for end in limits)
    # Storing and subtracting round, relative to the ends of the range.
    rounding = growth(16, coarse).astype(dtype) * (jnp.abs(least) + jnp.abs(greatest))
    both = jnp.concatenate([current, candidate]).astype(dtype)
    valid = ((least - rounding <= both) & (both <= greatest + rounding)).all()
    valid &= (failure > 0) & (failure < 1)
    current, candidate = jnp.split(finite_or_zero(both), [len(current)])

    def mean_within(samples: Array, low: Array, high: Array, failure: Array) -> Interval:
        frozen = jax.lax.stop_gradient((jnp.stack([samples, -samples]), jnp.stack([low, -high])))
        lower, negated = jax.vmap(grid_lower_bound, (0, 0, None))(
            *frozen, failure.astype(dtype) / 2
        )
        mean = samples.mean()
        return Interval(with_slope_of(lower, mean), with_slope_of(-negated, mean))

    width = greatest - least
    if paired:
        gain = mean_within(candidate - current, -width, width, failure)
    else:
        old = mean_within(current, least, greatest, failure / 2)
        new = mean_within(candidate, least, greatest, failure / 2)
        gain = Interval(new.lower - old.upper, new.upper - old.lower)
    lower = gain.lower - rounding
    upper = gain.upper + rounding
    details = {"mean": candidate.mean() - current.mean()}
    return between_ends(
        lower, upper, applies=valid, basis="statistical", about="log", details=details
    )

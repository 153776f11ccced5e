"""A certificate from two arrays of returns, and the checks on a confidence and a range.

Paired returns get one betting confidence sequence on their differences. Unpaired returns get the
bound of `_two_lists`, which needs the sides to be independent. Pairs that were broken by sorting
are not, so they get one interval for each side, at half of the risk each, and the two are
subtracted.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from confbound.numerics import (
    Certificate,
    Interval,
    as_array,
    between_ends,
    concrete,
    finite_or_zero,
    float_dtype,
    frozen,
    growth,
    is_traced,
    numpy_unless_traced,
    padded_length,
    underflow,
    with_slope_of,
)
from confbound.statistics._betting import grid_lower_bound
from confbound.statistics._order import are_both_sorted
from confbound.statistics._two_lists import lower_bound_on_sum

# A normal number is so many standard deviations below its mean once in 10,000.
_RARE_DEVIATION = 3.7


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
    and none may have helped to choose the candidate. You may certify again as more come in, and
    stop when you like: all of the intervals hold together.

    Args:
        current: The returns `[episodes]` of the current side.
        candidate: Those of the candidate.
        return_range: The least and greatest return that is possible, not just that was seen.
        paired: Whether entry i of both arrays comes from the same seed, subject or game. If not,
            the sides should be independent. Equally long ones that look like opponents in the same
            games get a wider interval, which allows for that. Pairs are much tighter if they are
            alike. Sorting each array breaks the pairs, so if both are sorted or grouped, even
            roughly or in batches, the interval also takes in one that needs no pairs, and
            `details["paired"]` is false. If they are true pairs, shuffle them together.
        confidence: The chance that both ends hold.

    Returns:
        A `Certificate` about the log of returns, whose basis is "statistical".

    Examples:
        >>> import confbound as cb
        >>> won, won_more = [1] * 55 + [0] * 45, [1] * 82 + [0] * 18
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
    length = max(len(old), len(new))
    if not is_traced((old, new)):
        length = padded_length(length)
    sides = _padded(old, length), _padded(new, length)
    return _certify(*sides, limits, failure_probability(confidence), bool(paired))


def failure_probability(confidence: Any) -> Array:
    """Checks a confidence, and returns 1 - confidence without first rounding it to float32."""
    array = as_array("confidence", confidence)
    if array.ndim:
        raise ValueError(f"confidence must be one number, not an array {array.shape}.")
    if (value := concrete(confidence)) is None:
        return 1 - array
    if not 0 < value < 1:
        raise ValueError(f"confidence must be strictly between 0 and 1, not {value}.")
    return jnp.asarray(1 - float(value), float)


def as_range(return_range: Any) -> Interval:
    """Checks that `return_range` is two finite numbers in order, and returns an `Interval`."""
    array = as_array("return_range", return_range)
    if array.shape != (2,):
        raise ValueError(f"return_range must be two numbers (least, greatest), not {return_range}.")
    known = concrete(array)
    if known is not None and not (np.isfinite(known).all() and known[0] <= known[1]):
        raise ValueError(f"return_range must be finite, with the least first, not {return_range}.")
    with jax.ensure_compile_time_eval():
        return Interval(*array.astype(float_dtype(array)))


def _as_returns(name: str, returns: Any, limits: Interval) -> Array:
    """Checks that there is one return for each episode, and that all are within the range."""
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
    """Returns the coarser dtype, the only one in which a return can equal an end of the range."""
    return min(float_dtype(returns), limits.lower.dtype, key=lambda dtype: dtype.itemsize)


class _Returns(NamedTuple):
    """One side's returns, followed by padding, and how many of the entries are returns."""

    values: Float[Array, " n"]
    episodes: Int[Array, ""]

    @property
    def where(self) -> Bool[Array, " n"]:
        """Marks the entries that are returns, and not padding."""
        return jnp.arange(len(self.values)) < self.episodes

    @property
    def mean(self) -> Float[Array, ""]:
        return self.values.mean(where=self.where)


def _padded(returns: Array, length: int) -> _Returns:
    """Pads returns to `length` by repeating the last, which is within the range if they are."""
    xp, returns = numpy_unless_traced(returns)
    return _Returns(xp.pad(returns, (0, length - len(returns)), "edge"), xp.asarray(len(returns)))


@eqx.filter_jit
def _certify(
    current: _Returns, candidate: _Returns, limits: Interval, failure: Array, paired: bool
) -> Certificate:
    """Computes the certificate of `certify_returns`, from padded returns."""
    sides = current, candidate
    coarse = min((_narrowest(x.values, limits) for x in sides), key=lambda dtype: dtype.itemsize)
    dtype = float_dtype(current.values, candidate.values)
    least, greatest = (end.astype(dtype) for end in limits)
    # Storing and subtracting round, relative to the ends of the range, and flush tiny numbers to 0.
    rounding = growth(16, coarse).astype(dtype) * (jnp.abs(least) + jnp.abs(greatest))
    rounding += underflow(coarse)
    both = jnp.stack([side.values.astype(dtype) for side in sides])
    # Traced arguments could not be checked on the way in, so bad ones withhold the certificate.
    valid = ((least - rounding <= both) & (both <= greatest + rounding)).all()
    valid &= (failure > 0) & (failure < 1)
    failure = failure.astype(dtype)
    both = _Returns(finite_or_zero(both), jnp.stack([side.episodes for side in sides]))
    old, new = map(_Returns, *both)

    def separate_gain() -> Interval:
        lower, upper = jax.vmap(lambda x: _mean_within(x, least, greatest, failure / 2))(both)
        return Interval(lower[1] - upper[0], upper[1] - lower[0])

    details = {"mean": new.mean - old.mean, "paired": jnp.array(paired)}
    if paired:
        width = greatest - least
        differences = _Returns(new.values - old.values, old.episodes)
        gain = _mean_within(differences, -width, width, failure)
        # Taking in both intervals, and not switching to the other one, means that a false alarm
        # costs no confidence.
        details["paired"] = ~are_both_sorted(frozen(both.values), old.episodes)
        other = jax.lax.cond(details["paired"], lambda: gain, separate_gain)
        gain = Interval(jnp.minimum(gain.lower, other.lower), jnp.maximum(gain.upper, other.upper))
    else:
        gain = _unpaired_gain(both, least, greatest, failure, details["mean"])
    lower = gain.lower - rounding
    upper = gain.upper + rounding
    return between_ends(
        lower, upper, applies=valid, basis="statistical", about="log", details=details
    )


def _mean_within(samples: _Returns, low: Array, high: Array, failure: Array) -> Interval:
    """Encloses the mean of samples in [low, high]. Each end gets half of the chance of failure."""
    signed, floors = frozen((jnp.stack([samples.values, -samples.values]), jnp.stack([low, -high])))
    bound = functools.partial(grid_lower_bound, failure=failure / 2, where=samples.where)
    lower, negated = jax.vmap(bound)(signed, floors)
    # The search for a bound has no gradient, so each end takes that of the sample mean.
    return Interval(with_slope_of(lower, samples.mean), with_slope_of(-negated, samples.mean))


def _unpaired_gain(
    both: _Returns, low: Array, high: Array, failure: Array, mean: Array
) -> Interval:
    """Encloses the difference of two independent sides' means, with the gradient of `mean`."""
    # The root of the two wealths' product is at most their average, which is a martingale however
    # the sides depend on each other. So squaring the target makes up for any dependence. That only
    # widens the interval, so a false alarm costs no confidence.
    each_end = jnp.where(_are_opponents(frozen(both), low + high), failure**2 / 4, failure / 2)
    signs = jnp.array([[-1, 1], [1, -1]], low.dtype)
    signed, floors = frozen((signs[..., None] * both.values, jnp.where(signs > 0, low, -high)))
    where = jax.vmap(lambda side: side.where)(both)
    bound = functools.partial(lower_bound_on_sum, failure=frozen(each_end), where=where)
    lower, negated = jax.vmap(bound)(signed, floors)
    return Interval(with_slope_of(lower, mean), with_slope_of(-negated, mean))


def _are_opponents(both: _Returns, stake: Array) -> Bool[Array, ""]:
    """Returns whether entry by entry, one side plainly does well where the other does badly.

    Two players' returns from the same games do that, and they add up to the `stake`. Two lists that
    were sorted in opposite directions only look like it.
    """
    old, new = map(_Returns, *both)
    where = old.where
    is_constant_sum = jnp.isclose(old.values + new.values, stake, atol=0).all(where=where)
    deviations = jnp.where(where, both.values - both.values.mean(1, where=where)[:, None], 0)
    deviations /= jnp.maximum(jnp.abs(deviations).max(1)[:, None], jnp.finfo(stake.dtype).tiny)
    # For independent lists, the sum of the products is about normal, with this variance.
    variance = (deviations**2).sum(1).prod() / old.episodes
    is_opposed = deviations.prod(0).sum() < -_RARE_DEVIATION * jnp.sqrt(variance)
    steps = jnp.where(where[1:], jnp.diff(both.values), 0)
    are_sorted = ((steps >= 0).all(1) | (steps <= 0).all(1)).all()
    return (old.episodes == new.episodes) & (is_constant_sum | is_opposed & ~are_sorted)

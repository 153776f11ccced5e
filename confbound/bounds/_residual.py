"""The range bound, which needs only a backup, and the residual bound, which needs a push too.

For any function w and any visits m, with residuals e = r + Qw - w and η = ρ + mQ - m,

    J = ρ·w + m·e + Σ_t ηQ^t e.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.model import Clock, ConfMDP, EpisodeClock, safe_discount, safe_initial
from confbound.numerics import Interval, float_dtype, round_up, span, total
from confbound.values import Flow

ByState = Float[Array, " S"]

_LAST_SPLIT = 2.0**23


class Guess(NamedTuple):
    """A guess at the candidate's chain, with the advantage as its reward.

    Any guess gives true bounds, so neither rounding nor convergence matters in making one.

    Attributes:
        clock: The candidate's.
        values: w.
        visits: m. It must have passed through the clock's `as_visits`, or be the current pair's.
    """

    clock: Clock
    values: ByState
    visits: ByState


def range_bound(clock: Clock, initial: ByState, values: ByState, residual: ByState) -> Interval:
    """J ∈ ρ·w + ρ·e + (ρQ·τ)[x₋, x₊], for any w and its residual e = r + Qw - w."""
    first_step = total(initial * values) + total(initial * residual)
    rates = clock.rates(residual)
    return Interval(first_step + clock.later * rates.lower, first_step + clock.later * rates.upper)


def residual_bound(
    mdp: ConfMDP, guess: Guess, residual: Float[Array, " S"], flow: Flow, lipschitz: Array | None
) -> Interval:
    """Encloses J. The lipschitz is ℓ, if it is known."""
    centre = total(safe_initial(mdp) * guess.values) + total(guess.visits * residual)
    if isinstance(guess.clock, EpisodeClock):
        remainder = _episodic_remainder(guess.clock, residual, flow)
    else:
        remainder = _discounted_remainder(mdp, residual, flow, lipschitz)
    return Interval(centre + remainder.lower, centre + remainder.upper)


def _episodic_remainder(clock: EpisodeClock, residual: Array, flow: Flow) -> Interval:
    """[x₋ η₊·τ - x₊ η₋·τ, x₊ η₊·τ - x₋ η₋·τ], for any η within the flow's error."""
    least, greatest = clock.rates(residual)
    surplus = total(jnp.maximum(flow.residual, 0) * clock.remaining)
    deficit = total(jnp.maximum(-flow.residual, 0) * clock.remaining)
    unknown = total(flow.error * clock.remaining) * jnp.maximum(-least, greatest)
    return Interval(
        least * surplus - greatest * deficit - unknown,
        greatest * surplus - least * deficit + unknown,
    )


def _discounted_remainder(
    mdp: ConfMDP, residual: Array, flow: Flow, lipschitz: Array | None
) -> Interval:
    """Term t is at most γ^t min(aℓ^t, b) in size."""
    b = flow.surplus * span(residual)
    if lipschitz is None:
        radius = residual_series(jnp.inf, b, jnp.inf, safe_discount(mdp))
    else:
        distance = mdp.state_metric.transport(flow.residual, total(flow.error)).upper
        a = distance * mdp.state_metric.seminorm(residual[:, None])
        radius = residual_series(a, b, lipschitz, safe_discount(mdp))
    return Interval(-radius, radius)


def residual_series(a: ArrayLike, b: ArrayLike, lipschitz: ArrayLike, discount: ArrayLike) -> Array:
    """An upper bound, exact up to rounding, on Σ_t γ^t min(a ℓ^t, b), with ℓ the lipschitz.

    Any of a, b and ℓ may be `inf`, for unknown. The gradient is always finite.
    """
    dtype = float_dtype(a, b, lipschitz, discount)
    a, b, lipschitz, discount = (jnp.asarray(x, dtype) for x in (a, b, lipschitz, discount))
    has_a, has_b = jnp.isfinite(a) & jnp.isfinite(lipschitz), jnp.isfinite(b)
    a, lipschitz, b = jnp.where(has_a, a, 1), jnp.where(has_a, lipschitz, 1), jnp.where(has_b, b, 1)

    # One rounding in the product, and one in storing ℓ.
    ratio = round_up(discount * lipschitz, 2)
    converges = ratio < 1
    a_terms = a / jnp.where(converges, 1 - ratio, 1)
    b_terms = b / (1 - discount)

    largest_exponent = math.log(jnp.finfo(dtype).max)
    split = _crossing(a, b, lipschitz, ratio, largest_exponent / 2)
    b_then_a = b * _geometric(discount, split) + _power(ratio, split) * a_terms
    a_then_b = a * _geometric(ratio, split) + _power(discount, split) * b_terms
    options = jnp.stack(
        [
            jnp.where(has_a & (converges | (a == 0)), a_terms, jnp.inf),
            jnp.where(has_b, b_terms, jnp.inf),
            jnp.where(has_a & has_b & converges, b_then_a, jnp.inf),
            jnp.where(has_a & has_b, a_then_b, jnp.inf),
        ]
    )
    # A power is as inexact as its exponent is large. The rest pays for the products in a and b.
    return round_up(options, 16 * largest_exponent + 16).min(0)


def _crossing(a: Array, b: Array, lipschitz: Array, ratio: Array, largest_exponent: float) -> Array:
    """The first t past the point where a ℓ^t crosses b. Any other t only loosens the bound."""
    a, b, lipschitz, ratio = jax.lax.stop_gradient((a, b, lipschitz, ratio))
    split = jnp.nan_to_num(jnp.ceil((_log(b) - _log(a)) / _log(lipschitz)))
    before_overflow = jnp.where(ratio > 1, jnp.floor(largest_exponent / _log(ratio)), jnp.inf)
    return jnp.clip(split, 0, jnp.minimum(before_overflow, _LAST_SPLIT))


def _log(value: Array) -> Array:
    return jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))


def _power(ratio: Array, count: Array) -> Array:
    return jnp.where(count == 1, ratio, jnp.exp(count * _log(ratio)))


def _geometric(ratio: Array, count: Array) -> Array:
    """Σ_{t < count} ratio^t."""
    rate = _log(ratio)
    flat = jnp.abs(rate * count) < jnp.finfo(ratio.dtype).eps ** 0.5
    safe_rate = jnp.where(flat, -1, rate)
    closed_form = jnp.expm1(count * safe_rate) / jnp.expm1(safe_rate)
    return jnp.where(flat, count * (1 + rate * (count - 1) / 2), closed_form)

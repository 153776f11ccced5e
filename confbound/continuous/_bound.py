"""The sampled residual bound. For any critic w, with residuals e and e' under the two pairs,

    (1 - γ)Δ = μ·(e' - e) + (μ' - μ)·e'.

The first term is sampled and the second is bounded. docs/continuous.md derives each part.
"""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound._arrays import finite_or_zero, magnitude
from confbound._certificate import Basis, Certificate
from confbound._rounding import depth, growth
from confbound._series import residual_series
from confbound.continuous._chain import Chain, chains
from confbound.continuous._constants import declared_constants
from confbound.continuous._estimates import estimated_constants
from confbound.continuous._rollouts import Critic, Sample, compare_at, occupancy_state
from confbound.continuous._statistics import Summary, bernstein_margin, summarise
from confbound.continuous._system import System

_NAMES = "reward_span", "stretch", "reward_slope", "state_shift", "reward_shift"
# The share of the failure probability that the mean distance gets. The advantage gets the rest.
_DISTANCE_SHARE = 0.1


class Sampling(eqx.Module):
    """How to sample: the options of `certify`, which documents them.

    A certificate holds only if `draws` equals `samples`. With fewer, it is a cheap forecast of one.
    """

    samples: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    critic: Critic | None


def sampled_bound(
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    failure: Array,
    sampling: Sampling,
) -> Certificate:
    """The certificate that is wrong with probability at most `failure`."""
    (params, old_valid), (new_params, new_valid) = _sanitised(params), _sanitised(new_params)
    old, new = chains(system, params, new_params)
    discount, horizon, failure = old.discount, sampling.horizon, failure.astype(old.dtype)
    sample_key, estimate_key = jax.random.split(key)
    seen = summarise(functools.partial(_draw, old, new, sampling), sample_key, sampling.draws)

    declared = declared_constants(system.constants, params, new_params, old.dtype)
    basis = basis_of(declared, sampling.critic)
    statistical = basis == "statistical"
    constants = dict.fromkeys(_NAMES, jnp.array(jnp.inf, old.dtype))
    if not statistical:
        constants = estimated_constants(old, new, sampling.critic, estimate_key, horizon)
    constants |= declared
    if sampling.critic is None:
        constants |= _rollout_critic_constants(constants, discount, horizon)

    def margin(mean_square: Array, limit: Array, largest: Array, failure: Array) -> Array:
        """Sampling error, and the bias from the times past the horizon, which count as 0."""
        limit = jnp.maximum(limit, largest)
        error = bernstein_margin(
            mean_square, limit if statistical else largest, sampling.samples, failure
        )
        return error + _times(_unsampled_mass(discount, horizon), limit)

    largest = jnp.maximum(magnitude(seen.highest.advantage), magnitude(seen.lowest.advantage))
    each_side = (1 - _DISTANCE_SHARE) * failure / 2
    advantage_margin = margin(
        seen.mean_square.advantage, constants["advantage_limit"], largest, each_side
    )
    distance = seen.mean.distance + margin(
        seen.mean_square.distance,
        constants["state_shift"],
        seen.highest.distance,
        _DISTANCE_SHARE * failure,
    )
    drift = residual_series(
        _times(discount, distance, constants["residual_slope"]),
        _times(discount, constants["residual_span"]),
        constants["stretch"],
        discount,
    )
    penalty = advantage_margin + drift + _rounding(seen, largest, sampling)

    valid = old_valid & new_valid & (discount >= 0) & (discount < 1) & jnp.isfinite(penalty)
    valid &= _consistent(
        seen, declared, largest, constants["advantage_limit"] if statistical else None
    )
    scale = 1 / jnp.where(valid, 1 - discount, 1)
    details = {"advantage": seen.mean.advantage, "distance": seen.mean.distance, "drift": drift}
    return Certificate(
        scale * finite_or_zero(seen.mean.advantage),
        scale * finite_or_zero(penalty),
        applies=valid & jnp.isfinite(seen.mean.advantage),
        basis=basis,
        details=constants | details,
    )


def basis_of(declared: dict[str, Array], critic: Critic | None) -> Basis:
    """A guarantee needs a limit on every sample. Nothing is known about a user's critic."""
    bounded = "reward_span" in declared or declared.keys() >= set(_NAMES) - {"reward_span"}
    return "statistical" if bounded and critic is None else "estimated"


def _draw(old: Chain, new: Chain, sampling: Sampling, key: PRNGKeyArray) -> Sample:
    state_key, step_key = jax.random.split(key)
    state, in_time = occupancy_state(old, state_key, sampling.horizon)
    sample = compare_at(old, new, sampling.critic, state, step_key, sampling.horizon)
    return sample._replace(advantage=in_time * sample.advantage, distance=in_time * sample.distance)


def _rollout_critic_constants(
    constants: dict[str, Array], discount: Array, horizon: int
) -> dict[str, Array]:
    """What follows for the critic w = Σ_{t<H} (γP')^t r', whose residual is e' = (γP')^H r'."""
    span, stretch, slope, state_shift, reward_shift = (constants[name] for name in _NAMES)
    later = residual_series(_times(slope, state_shift), span, stretch, discount)
    return {
        "advantage_limit": jnp.minimum(reward_shift, span) + _times(discount, later),
        "residual_slope": _times(_power(_times(discount, stretch), horizon), slope),
        "residual_span": _times(discount**horizon, span),
    }


def _unsampled_mass(discount: Array, horizon: int) -> Array:
    """The chance of a time past the horizon, and the error of drawing times from rounded powers."""
    return discount**horizon + growth(8 * horizon, discount.dtype)


def _rounding(seen: Summary[Sample], largest: Array, sampling: Sampling) -> Array:
    """An allowance for rounding in the rewards, and in the sums over time and over samples."""
    sums = 2 * sampling.horizon + 2 * depth(sampling.draws)
    size = jax.lax.stop_gradient(seen.mean.value_size)
    return growth(8, size.dtype) * size + growth(sums, size.dtype) * largest


def _consistent(
    seen: Summary[Sample], declared: dict[str, Array], largest: Array, limit: Array | None
) -> Array:
    """Whether no sample contradicts what was declared, by more than rounding can explain."""
    highest, slack = seen.highest, jnp.finfo(largest.dtype).eps ** 0.5
    reward_span = highest.highest_reward + highest.highest_cost
    checks = [value >= 0 for value in declared.values()] + [seen.lowest.distance >= 0]
    for observed, bound, size in (
        (largest, limit, highest.value_size),
        (reward_span, declared.get("reward_span"), highest.value_size),
        (highest.distance, declared.get("state_shift"), highest.state_size),
    ):
        if bound is not None:
            checks.append(observed <= bound + slack * (size + bound))
    return jnp.stack(checks).all()


def _sanitised(params: PyTree) -> tuple[PyTree, Array]:
    """The params with 0 for what is not finite, to keep the gradient so, and whether all was."""
    floats, others = eqx.partition(params, eqx.is_inexact_array)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(floats)], bool).all()
    return eqx.combine(jax.tree.map(finite_or_zero, floats), others), finite


def _times(*factors: Array) -> Array:
    """A product of upper bounds, which is unknown (`inf`) if one is, with a finite gradient."""
    stacked = jnp.stack(factors)
    return jnp.where(jnp.isfinite(stacked).all(), math.prod(finite_or_zero(stacked)), jnp.inf)


def _power(base: Array, exponent: int) -> Array:
    """A power that is `inf` long before it, or its gradient, overflows."""
    small = base < float(jnp.finfo(base.dtype).max) ** (0.25 / exponent)
    return jnp.where(small, jnp.where(small, base, 1) ** exponent, jnp.inf)

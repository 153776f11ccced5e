"""How far apart the two returns of a paired episode can be, step by step.

Under the declared constants the two paths are d_t apart at most, where d_0 = 0 and
d_{t+1} = stretch·d_t + state_shift. So their rewards at step t differ by at most
min(reward_span, reward_shift + reward_slope·d_t). A short audit names a constant that is wrong.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._simulator import Position, Simulator, flattened
from confbound.continuous._system import System, declared_constants
from confbound.numerics import finite_or_zero, round_up

SMOOTHNESS = ("stretch", "reward_slope", "state_shift", "reward_shift")
NAMES = ("reward_span", *SMOOTHNESS)
# A measured tail has died out if its last quarter holds less than this share of it.
_DIED_OUT = 0.01

AUDIT_EPISODES = 8
AUDIT_STEPS = 32


class Limits(NamedTuple):
    """Bounds on the difference between the two sides, which are `inf` where none is known.

    Attributes:
        per_step: On that of the rewards at each step, undiscounted.
        tails: On that of the discounted rewards from each step on. There is one more of them.
    """

    per_step: Float[Array, " steps"]
    tails: Float[Array, " steps+1"]

    @property
    def whole(self) -> Float[Array, "*batch"]:
        return self.tails[..., 0]


def smoothness_counts(system: System) -> bool:
    """It says nothing across a termination, of a policy's memory, or of sides that start apart."""
    return system.terminated is None and system.carry is None and "reset" not in system.takes_params


def declares_limits(system: System, params: PyTree) -> bool:
    """Whether the system says enough to limit the difference between two paired returns."""
    if system.return_range is not None:
        return True
    declared = eqx.filter_eval_shape(declared_constants, system.constants, params, params, float)
    smooth = smoothness_counts(system) and declared.keys() >= set(SMOOTHNESS)
    return smooth or "reward_span" in declared


def require_limits(system: System, params: PyTree) -> None:
    """Raises unless paired episodes can give a guarantee, and says what to declare."""
    if declares_limits(system, params):
        return
    smoothness = (
        f"All four of {', '.join(SMOOTHNESS)} would do too."
        if smoothness_counts(system)
        else "The other Constants do not count here, since episodes can terminate, reset takes the "
        "params, or the policy has a carry."
    )
    raise ValueError(
        "Nothing can be certified on a system that declares no limit on its returns, since a rare "
        "loss can go unseen in any number of episodes. Give it return_range=(least, greatest), or "
        f"constants=Constants(reward_span=...). {smoothness} For an estimate with no guarantee, "
        "pass estimate=True to certify, certify_batch, safe_update or improve."
    )


def declared_limits(simulator: Simulator, constants: dict[str, Array], steps: int) -> Limits:
    """`constants` has every name, with `inf` for what is not declared or does not count."""
    span, stretch, slope, state_shift, reward_shift = (constants[name] for name in NAMES)
    discount = simulator.discount

    def drift(distance: Array, _: None) -> tuple[Array, Array]:
        return _times(stretch, distance) + state_shift, distance

    last, distances = jax.lax.scan(drift, jnp.zeros_like(span), length=steps)
    per_step = jnp.minimum(span, reward_shift + _times(slope, distances))

    horizon = _reciprocal(1 - discount)
    settling = _reciprocal(1 - round_up(_times(discount, stretch), 2))
    apart = _times(last + _times(discount, state_shift, horizon), settling)
    later = jnp.minimum(_times(span, horizon), _times(reward_shift, horizon) + _times(slope, apart))
    if (limit := simulator.system.time_limit) is not None:
        later = jnp.minimum(later, _times(span, jnp.asarray(max(limit - steps, 0), span.dtype)))

    weights = discount_weights(simulator, steps + 1)
    tails = _tails(_times(weights, jnp.append(per_step, later)))
    if (limits := simulator.system.return_range) is not None:
        # One side may have ended, and then earns 0.
        lower, upper = (end.astype(span.dtype) for end in limits)
        width = (jnp.maximum(upper, 0) - jnp.minimum(lower, 0)) * weights
        tails = jnp.minimum(tails, width.at[0].set(upper - lower))
    return Limits(per_step, round_up(tails, 8 * steps + 32))


def measured_limits(largest: Float[Array, " steps"], complete: Array) -> Limits:
    """Stand-ins, from the largest discounted difference that a trial run saw at each step.

    Args:
        complete: Whether all of its episodes ended.
    """
    tails = _tails(jnp.append(largest, 0))
    died_out = complete | (tails[-(-3 * len(largest) // 4)] <= _DIED_OUT * tails[0])
    return Limits(jnp.full_like(largest, jnp.inf), jnp.where(died_out, tails, jnp.inf))


def discount_weights(simulator: Simulator, count: int) -> Float[Array, " count"]:
    """γ^t, by products, whose rounding is known."""
    return jnp.cumprod(jnp.full(count, simulator.discount).at[0].set(1))


def _tails(terms: Array) -> Array:
    known = jnp.isfinite(terms)
    sums = jnp.cumsum(finite_or_zero(terms)[::-1])[::-1]
    return jnp.where(jnp.cumprod(known[::-1])[::-1], sums, jnp.inf)


def _times(*factors: Array) -> Array:
    """A product of upper bounds. It is 0 if one is, or else `inf` if one is unknown."""
    stacked = jnp.stack(jnp.broadcast_arrays(*factors))
    # Its gradient has to stay finite too, so what is merely huge counts as unknown.
    known = stacked < jnp.finfo(stacked.dtype).max ** 0.25
    product = jnp.where(known, stacked, 0).prod(0)
    return jnp.where(known.all(0) | (stacked == 0).any(0), product, jnp.inf)


def _reciprocal(margin: Array) -> Array:
    return jnp.where(margin > 0, 1 / jnp.where(margin > 0, margin, 1), jnp.inf)


class _Paths(NamedTuple):
    old: Position
    new: Position


def violated_constants(
    simulator: Simulator,
    params: PyTree,
    new_params: PyTree,
    constants: dict[str, Array],
    key: PRNGKeyArray,
) -> dict[str, Bool[Array, ""]]:
    """A step of the candidate from the current path tells a shift from a stretch."""
    tolerance = jnp.finfo(simulator.dtype).eps ** 0.5

    def exceeds(name: str, seen: Array, run: Array | float, size: Array) -> Array:
        allowed = constants[name] * run
        return jnp.isfinite(constants[name]) & (seen > allowed + tolerance * (size + allowed))

    def episode(key: PRNGKeyArray) -> dict[str, Array]:
        def step(paths: _Paths, time: Array) -> tuple[_Paths, dict[str, Array]]:
            old, old_reward = simulator.advance(params, paths.old, key, time)
            new, new_reward = simulator.advance(new_params, paths.new, key, time)
            switched, switched_reward = simulator.advance(new_params, paths.old, key, time)
            apart = simulator.distance(paths.old.state, paths.new.state)
            state_size = jnp.abs(flattened(switched.state, simulator.dtype)).max()
            reward_size = jnp.abs(switched_reward)
            rises = {
                "state_shift": (simulator.distance(old.state, switched.state), 1.0, state_size),
                "stretch": (simulator.distance(new.state, switched.state), apart, state_size),
                "reward_shift": (jnp.abs(switched_reward - old_reward), 1.0, reward_size),
                "reward_slope": (jnp.abs(switched_reward - new_reward), apart, reward_size),
            }
            return _Paths(old, new), {name: exceeds(name, *rise) for name, rise in rises.items()}

        start = simulator.start(params, key)
        steps = min(AUDIT_STEPS, simulator.system.time_limit or AUDIT_STEPS)
        return jax.lax.scan(step, _Paths(start, start), jnp.arange(steps))[1]

    return jax.tree.map(jnp.any, jax.vmap(episode)(jax.random.split(key, AUDIT_EPISODES)))

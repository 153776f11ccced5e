"""A linear system with bounded noise and a linear reward, whose return has a closed form."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from confbound.continuous import Constants, Problem, System, lipschitz_bound, shift_bound

Params = dict[str, Array]

_START_RADIUS, _NOISE_RADIUS = 2**0.5, 0.1 * 2**0.5
_POWER, _PRICE = 0.5, 0.2


def linear_system() -> Problem:
    """Pump into the first of two leaking tanks, to fill the second. γ = 0.9.

    With g = 0.3 tanh(params["gain"]), b = tanh(params["offset"]) and
    c = 0.2 + 0.1 tanh(params["config"]), the action is a = g·s + b and the next state is
    (0.5 s₀ + 0.5 a, c s₀ + 0.6 s₁) plus noise that is uniform in ±0.1. The reward is s₁ - 0.2 a,
    and the start is uniform in [0, 1]².
    """
    system = System(_reset, _policy, _step, _reward, 0.9, constants=_constants)
    return Problem(system, {"gain": jnp.zeros(2), "offset": jnp.zeros(()), "config": jnp.zeros(())})


def _reset(key: PRNGKeyArray) -> Array:
    return jax.random.uniform(key, (2,))


def _policy(params: Params, levels: Array, key: PRNGKeyArray) -> Array:
    return (jnp.sum(_gain(params) * levels) + jnp.tanh(params["offset"]))[None]


def _step(params: Params, levels: Array, pumped: Array, key: PRNGKeyArray) -> Array:
    noise = jax.random.uniform(key, (2,), minval=-0.1, maxval=0.1)
    return jnp.sum(_flow(params) * levels, -1) + jnp.array([_POWER, 0]) * pumped + noise


def _reward(levels: Array, pumped: Array, following: Array) -> Array:
    return levels[1] - _PRICE * pumped[0]


def _gain(params: Params) -> Array:
    return 0.3 * jnp.tanh(params["gain"])


def _flow(params: Params) -> Array:
    return jnp.array([[0.5, 0], [0.2 + 0.1 * jnp.tanh(params["config"]), 0.6]])


def _closed_loop(params: Params) -> Array:
    """Its norm is below 0.91 for all params."""
    return _flow(params).at[0].add(_POWER * _gain(params))


def _constants(params: Params, new_params: Params) -> Constants:
    loop, new_loop = _closed_loop(params), _closed_loop(new_params)
    offset, new_offset = jnp.tanh(params["offset"]), jnp.tanh(new_params["offset"])
    push = _POWER * jnp.abs(offset) + _NOISE_RADIUS
    # The current pair never leaves this ball.
    radius = jnp.maximum(_START_RADIUS, push / (1 - lipschitz_bound(loop)))
    offset_shift = jnp.abs(new_offset - offset)
    return Constants(
        stretch=lipschitz_bound(new_loop),
        reward_slope=lipschitz_bound(jnp.array([0, 1]) - _PRICE * _gain(new_params)),
        state_shift=shift_bound(loop, new_loop, radius) + _POWER * offset_shift,
        reward_shift=_PRICE
        * (shift_bound(_gain(params), _gain(new_params), radius) + offset_shift),
    )

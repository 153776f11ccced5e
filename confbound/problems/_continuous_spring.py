"""A mass on a spring, with a neural policy and a configurable damper."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from confbound.continuous import Constants, Problem, System, lipschitz_bound, shift_bound

Params = dict[str, Any]

_TICK, _MOTOR, _LIMIT = 0.3, 2.0, 2.0
_TARGET, _WIDTH, _PRICE = 1.0, 0.5, 0.05
# How one step's action moves the position and the velocity.
_PUSH = (_MOTOR * _TICK**2, _MOTOR * _TICK)


def mass_spring(seed: int = 0) -> Problem:
    """Pull a mass to position 1 against its spring, and hold it there in gusts. γ = 0.9.

    The state is (position, velocity), each within ±2. `params["policy"]` is an Equinox MLP, drawn
    from `seed`, that sets the motor in ±1. `params["config"]` is w, for a damping of
    0.1 + 1.4 sigmoid(w). The reward is a bell around the target, less a price on effort.
    """
    network = eqx.nn.MLP(
        2, 1, 16, 1, activation=jnp.tanh, final_activation=jnp.tanh, key=jax.random.key(seed)
    )
    system = System(_reset, _policy, _step, _reward, 0.9, constants=_constants)
    return Problem(system, {"policy": network, "config": jnp.array(-2.0, float)})


def _reset(key: PRNGKeyArray) -> Array:
    return jax.random.uniform(key, (2,), minval=-1, maxval=1)


def _policy(params: Params, state: Array, key: PRNGKeyArray) -> Array:
    return params["policy"](state)


def _step(params: Params, state: Array, motor: Array, key: PRNGKeyArray) -> Array:
    gust = jax.random.uniform(key, minval=-0.25, maxval=0.25)
    following = jnp.sum(_coasting(params) * state, -1) + jnp.array(_PUSH) * (motor + gust)
    return jnp.clip(following, -_LIMIT, _LIMIT)


def _reward(state: Array, motor: Array, following: Array) -> Array:
    return jnp.exp(-0.5 * ((state[0] - _TARGET) / _WIDTH) ** 2) - _PRICE * motor[0] ** 2


def _coasting(params: Params) -> Array:
    """One semi-implicit Euler step with the motor off."""
    kept = 1 - _TICK * (0.1 + 1.4 * jax.nn.sigmoid(params["config"]))
    return jnp.array([[1 - _TICK**2, _TICK * kept], [-_TICK, kept]])


def _constants(params: Params, new_params: Params) -> Constants:
    radius, push = _LIMIT * math.sqrt(2), math.hypot(*_PUSH)
    motor_slope = lipschitz_bound(new_params["policy"])
    motor_shift = jnp.minimum(shift_bound(params["policy"], new_params["policy"], radius), 2)
    coasting_shift = shift_bound(_coasting(params), _coasting(new_params), radius)
    return Constants(
        reward_span=1 + _PRICE,
        stretch=lipschitz_bound(_coasting(new_params)) + push * motor_slope,
        reward_slope=math.exp(-0.5) / _WIDTH + 2 * _PRICE * motor_slope,
        state_shift=coasting_shift + push * motor_shift,
        reward_shift=_PRICE * jnp.minimum(2 * motor_shift, 1),
    )

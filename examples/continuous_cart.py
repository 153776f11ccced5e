"""Certify a change to a proportional controller, from a simulator alone.

A cart drifts at random along a track, and the controller pushes it back towards the centre. The
only parameter is the controller's `gain`. A higher one is certified better, and 0 is worse.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

import confbound as cb


def reset(key: Array) -> Array:
    return jax.random.uniform(key, (1,), minval=-1, maxval=1)


def policy(gain: Array, position: Array, key: Array) -> Array:
    return -gain * position


def step(gain: Array, position: Array, push: Array, key: Array) -> Array:
    return jnp.clip(position + 0.5 * push + 0.1 * jax.random.normal(key, (1,)), -1, 1)


def reward(position: Array, push: Array, following: Array) -> Array:
    return -(position[0] ** 2)


if __name__ == "__main__":
    # The rewards lie in [-1, 0]. A certificate needs such a limit to be declared.
    constants = cb.continuous.Constants(reward_span=1.0)
    cart = cb.continuous.System(reset, policy, step, reward, 0.9, constants=constants)
    for gain in (1.0, 0.0):
        found = cb.continuous.certify(cart, jnp.array(0.2), jnp.array(gain), jax.random.key(0))
        print(f"gain 0.2 to {gain}: [{found.lower:+.2f}, {found.upper:+.2f}], {found.basis}")

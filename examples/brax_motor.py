"""Would a stronger motor keep brax's inverted pendulum up for longer, under the same controller?

It needs `confbound[brax]`. A step that the pole survives pays 1, for at most 100 steps.
"""

import jax
import jax.numpy as jnp
from brax import envs
from jaxtyping import Array

import confbound as cb


def controller(gains: Array, observation: Array, key: Array) -> Array:
    return jnp.tanh(gains @ observation + 0.02 * jax.random.normal(key, (1,)))


env = envs.create("inverted_pendulum", episode_length=100)
system = cb.continuous.from_brax(env, controller, 1, return_range=(0, 100))
gains = jnp.array([0.0, 0.3, 0.0, 0.03])

# A configuration may be a dict of changes to `env.sys`.
today = {"policy": gains, "config": {"actuator.gear": env.sys.actuator.gear}}
stronger = {"policy": gains, "config": {"actuator.gear": 2 * env.sys.actuator.gear}}
certificate = cb.continuous.certify(system, today, stronger, jax.random.key(0), samples=256)
print(f"Steps gained: [{certificate.lower:.1f}, {certificate.upper:.1f}], {certificate.basis}")

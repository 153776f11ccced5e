"""Choose a crane's damper together with its controller, at a price and under a limit on failures.

A trolley carries a hanging load to a point 2 m away, in gusts. Each tenth of a second near that
point earns up to 1. A load that swings past 0.35 rad is a failure, which at most 5% of trips may
have. A stiffer damper allows a faster trip, and costs more.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

import confbound as cb

TICK, STEPS, TARGET, MOST_SWING = 0.1, 50, 2.0, 0.35


def control(params: dict, state: Array, key: Array) -> Array:
    position, speed, _, swing_rate = state
    errors = jnp.array([TARGET - position, -speed, swing_rate])
    return jnp.clip(params["gains"] @ errors, -4, 4)


def step(params: dict, state: Array, push: Array, key: Array) -> Array:
    position, speed, swing, swing_rate = state
    gust = 2 * jax.random.normal(key)
    torque = gust - 9.8 * jnp.sin(swing) - push * jnp.cos(swing) - params["damper"] * swing_rate
    speed += TICK * push
    swing_rate += TICK * torque
    return jnp.array([position + TICK * speed, speed, swing + TICK * swing_rate, swing_rate])


def nearness(state: Array, push: Array, following: Array) -> Array:
    return jnp.exp(-jnp.abs(following[0] - TARGET))


def swings_too_far(state: Array, push: Array, following: Array) -> Array:
    return jnp.abs(following[2]) > MOST_SWING


def price(params: dict) -> Array:
    return params["damper"] ** 2


def buildable(params: dict) -> dict:
    """Keeps the search to dampers that can be bought."""
    return params | {"damper": params["damper"].clip(0.1, 5)}


crane = cb.continuous.System(
    lambda key: jnp.zeros(4),
    control,
    step,
    nearness,
    discount=1,
    time_limit=STEPS,
    return_range=(0, STEPS),
)
today = {"gains": jnp.array([0.2, 0.8, 0.0]), "damper": jnp.array(2.5)}
result = cb.continuous.improve(
    crane,
    today,
    jax.random.key(0),
    cost=price,
    constraints=[cb.Constraint.on_failures(swings_too_far, at_most=0.05)],
    project=buildable,
    max_updates=3,
)
# A margin is the certified distance from the 5% limit, at the start and after each update.
for name, params, margins in zip(
    ("today", "designed"), (today, result.params), result.margins[[0, -1]], strict=True
):
    print(f"{name}: gains {params['gains'].round(2)}, damper {params['damper']:.2f}")
    print(f"  the chance of failure is at most {0.05 - margins[0]:.3f}")
print(f"net gain {result.certified.sum():.1f} or more, with 95% confidence")

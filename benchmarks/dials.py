"""A problem of one step, whose constrained optima have closed forms.

Two dials x and y in [0, 1] earn x + y on average, and cause a strain q = √(9x² + y²). The best
setting at a given strain has y = 9x, so a search that stops where it first meets a limit on the
strain gets only 60% of the gain.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

import confbound as cb

START = jnp.array([0.01, 0.01])


def strain(dials: ArrayLike) -> Array:
    x, y = jnp.moveaxis(jnp.clip(jnp.asarray(dials), 0, 1), -1, 0)
    return jnp.sqrt(9 * x**2 + y**2)


def expected_return(dials: ArrayLike) -> np.ndarray:
    return np.clip(dials, 0, 1).sum(-1)


def within_limits(dials: Array) -> Array:
    return dials.clip(0, 1)


# The next state is two uniform numbers: the luck of the earnings, and that of the strain.
SYSTEM = cb.continuous.System(
    reset=lambda key: jnp.zeros(2),
    policy=lambda dials, state, key: within_limits(dials),
    step=lambda dials, state, action, key: jax.random.uniform(key, (2,)),
    reward=lambda state, dials, luck: dials.sum() * (0.5 + luck[0]),
    discount=1,
    time_limit=1,
    return_range=(0, 3),
)


def wear(state: Array, dials: Array, luck: Array) -> Array:
    """Uniform from -2q to 0, so its mean is -q, and that of its worst tenth is -1.9q."""
    return -2 * strain(dials) * luck[1]


def breaks(state: Array, dials: Array, luck: Array) -> Array:
    """True with chance exp(-1/q)."""
    return luck[1] < jnp.exp(-1 / strain(dials))


# Each constraint, and the most strain that it allows.
CONSTRAINTS = {
    "mean": (cb.Constraint(wear, -0.5, return_range=(-6.4, 0)), 0.5),
    "failure": (cb.Constraint.on_failures(breaks, at_most=0.05), 1 / math.log(20)),
    "tail": (cb.Constraint(wear, -1.0, return_range=(-6.4, 0), tail=0.1), 1 / 1.9),
}


def best_gain(most_strain: float) -> float:
    return most_strain * math.sqrt(1 + 1 / 9) - float(expected_return(START))

"""Inputs in float32, and results in float64, for the tests of rounding margins."""

import jax
import numpy as np

UNIT = 2.0**-24
CASES = 200


def wide(array):
    return np.asarray(array, float)


def uniform(*shape, low=0.1, high=1.0):
    return np.random.default_rng(shape).uniform(low, high, (CASES, *shape)).astype("f")


def batched(function, *arrays):
    return jax.tree.map(wide, jax.jit(jax.vmap(function))(*arrays))

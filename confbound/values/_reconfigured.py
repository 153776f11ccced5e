"""Marks an evaluation whose configuration is no longer the one that a search began with."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from confbound.model import Config, weights
from confbound.numerics import same_objects
from confbound.values._evaluation import Evaluation

# A row counts as unchanged if no probability moves by more than so many epsilons of itself.
UNCHANGED_EPSILONS = 64


def reconfigured(evaluation: Evaluation, start_config: Config) -> Evaluation:
    """Marks the evaluation if its configuration is not the one that a run began with.

    Limits on a model's error were given for that one, and say nothing of another.
    """
    if same_objects(evaluation.pair.config, start_config):
        return evaluation
    differs = _differ(start_config, evaluation.pair.config)
    return dataclasses.replace(evaluation, _reconfigured=evaluation._reconfigured | differs)


def is_reconfigured(evaluation: Evaluation) -> Bool[Array, ""] | np.bool:
    """Returns the mark that `reconfigured` sets."""
    return evaluation._reconfigured


@jax.jit
def _differ(start: Config, config: Config) -> Bool[Array, ""]:
    """Returns whether two configurations differ by more than rounding."""
    if jax.tree.map(jnp.shape, start) != jax.tree.map(jnp.shape, config):
        return jnp.array(True)
    tolerance = UNCHANGED_EPSILONS * jnp.finfo(weights(start).dtype).eps

    def is_close(old: Array, new: Array) -> Array:
        # The tolerance is relative, and 0 for the integers that name successors.
        return jnp.allclose(old, new, tolerance * eqx.is_inexact_array(old), 0, equal_nan=True)

    return ~jnp.array(jax.tree.leaves(jax.tree.map(is_close, start, config))).all()

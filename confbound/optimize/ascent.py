"""Climbs a certificate along an optax optimiser's directions, searching for the step size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from confbound._arrays import finite_or_zero, positive_integer, select
from confbound._certificate import Certificate

Objective = Callable[[PyTree], Certificate]

# The tiny eps lets rarely visited states move as fast as the others.
_ADAM = optax.adam(1.0, b1=0.5, b2=0.9, eps=1e-30)
# A step's size is the largest change of one parameter. Longer steps saturate a softmax.
_LONGEST_STEP = 1.0
_GROW, _SHRINK = 2.0, 0.25


class Ascent(eqx.Module):
    """How to climb: the options of `safe_update`, which documents them."""

    optimizer: optax.GradientTransformation | None
    steps: int
    trainable: PyTree | None = None
    project: Callable[[PyTree], PyTree] | None = None

    def __check_init__(self) -> None:
        positive_integer("steps", self.steps)

    def partition(self, params: PyTree) -> tuple[PyTree, PyTree]:
        """The floating arrays that may move, and everything else."""
        chosen, frozen = eqx.partition(params, True if self.trainable is None else self.trainable)
        free, others = eqx.partition(chosen, eqx.is_inexact_array)
        if not jax.tree.leaves(free):
            raise ValueError(
                "params holds nothing to train: only floating arrays that `trainable` selects "
                "are trained. Write jnp.array(0.5) for a Python number."
            )
        # Weakly typed arrays would change type at the first step, and compile everything again.
        free = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), free)
        return free, eqx.combine(frozen, others)

    def constrain(self, moved: PyTree, params: PyTree) -> PyTree:
        """`moved`, projected, with its frozen parts put back as they are in `params`."""
        free, fixed = self.partition(params)
        if self.project is not None:
            moved = self.project(eqx.combine(self.partition(moved)[0], fixed))
        kept = jax.tree.map(lambda new, old: new.astype(old.dtype), self.partition(moved)[0], free)
        return eqx.combine(kept, fixed)


class _State(NamedTuple):
    free: PyTree
    certificate: Certificate
    direction: PyTree
    optimizer_state: Any
    size: Array
    accepted: Array


def ascend(objective: Objective, params: PyTree, ascent: Ascent) -> tuple[PyTree, Certificate]:
    """The params with the highest lower bound that were found, and their certificate.

    The optimiser gives only directions. A trial that raises the bound is kept and doubles the
    step; any other quarters it. So the learning rate does not matter, and the objective is
    compiled once. The result need not improve: that is for the caller to check.
    """
    start, fixed = ascent.partition(params)
    optimizer = optax.with_extra_args_support(ascent.optimizer or _ADAM)
    fresh_state = optimizer.init(start)
    scale = _largest(start)
    longest = jnp.maximum(_LONGEST_STEP, scale / 16)
    shortest = jnp.finfo(scale.dtype).eps * jnp.clip(scale, 1e-4, None)

    def loss(free: PyTree) -> tuple[Array, Certificate]:
        certificate = objective(eqx.combine(free, fixed))
        return -certificate.lower, certificate

    def turn(free: PyTree, value: Array, gradient: PyTree, state: Any) -> tuple[PyTree, Any]:
        extras = {"value": value, "grad": gradient, "value_fn": lambda x: loss(x)[0]}
        update, state = optimizer.update(gradient, state, free, **extras)
        update = jax.tree.map(finite_or_zero, update)
        # Momentum, or a warm-up at rate zero, can give a direction that does not climb.
        climbs = optax.tree.vdot(_unit(update), _unit(gradient)) < 0
        direction = _unit(select(climbs, update, jax.tree.map(jnp.negative, gradient)))
        return optax.tree.cast_like(direction, free), optax.tree.cast_like(state, fresh_state)

    def try_step(state: _State) -> _State:
        first = state.accepted < 0
        moved = optax.apply_updates(state.free, optax.tree.scale(state.size, state.direction))
        trial, _ = ascent.partition(ascent.constrain(eqx.combine(moved, fixed), params))
        trial = select(first, state.free, trial)
        (value, certificate), gradient = jax.value_and_grad(loss, has_aux=True)(trial)

        def keep() -> _State:
            slope = jax.tree.map(finite_or_zero, gradient)
            direction, optimizer_state = turn(trial, value, slope, state.optimizer_state)
            size = jnp.where(_largest(slope) > 0, jnp.minimum(state.size * _GROW, longest), 0)
            return _State(trial, certificate, direction, optimizer_state, size, state.accepted + 1)

        better = first | (certificate.lower > state.certificate.lower)
        return jax.lax.cond(better, keep, lambda: state._replace(size=state.size * _SHRINK))

    blank = optax.tree.zeros_like(jax.eval_shape(lambda free: loss(free)[1], start))
    final = jax.lax.while_loop(
        lambda state: (state.accepted < ascent.steps) & (state.size > shortest),
        try_step,
        _State(start, blank, optax.tree.zeros_like(start), fresh_state, longest, jnp.array(-1)),
    )
    return eqx.combine(final.free, fixed), final.certificate


def _largest(tree: PyTree) -> Array:
    return jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree)]).max()


def _unit(tree: PyTree) -> PyTree:
    largest = _largest(tree)
    return jax.tree.map(lambda x: x / jnp.where(largest > 0, largest, 1), tree)

"""Searching for a candidate. Nothing here is certified, so it may use its episodes as it likes."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound.continuous._params import Stack
from confbound.continuous._sampling import returns_of
from confbound.continuous._simulator import Simulator
from confbound.numerics import finite_or_zero
from confbound.search import Ascent, Height, ascend

FIRST_SCALE = 0.1
_GRADIENT_EPISODES = 256
_TRIAL_EPISODES = 512
# Perturbations come in opposite pairs, at each of these multiples of the present scale.
_SCALES = (0.4, 1.0, 2.5)
_PAIRS_PER_SCALE = 24
_EPISODES_PER_PERTURBATION = 2
# Steps are tried at these multiples of the scale, each on so many shared episodes.
_STEP_SIZES = (0.0, 0.1, 0.25, 0.6, 1.5)
_EPISODES_PER_STEP = 48
# What the scale is multiplied by when each of them wins.
_SCALE_FACTORS = (0.85, 0.95, 1.05, 1.2, 1.4)
_SMALLEST_SCALE = 1e-6
_LARGEST_SCALE = 100.0


class Search(eqx.Module):
    """What a search may change, and for how many steps its episodes run."""

    simulator: Simulator
    ascent: Ascent
    horizon: int = eqx.field(static=True)

    def returns(self, free: PyTree, fixed: PyTree, keys: PRNGKeyArray) -> Float[Array, "K E"]:
        """For trained leaves with a leading axis. An episode that gives NaN counts as the worst."""
        stack = Stack(free, fixed)
        returns = returns_of(self.simulator, stack, keys, self.horizon)
        worst = jnp.where(jnp.isfinite(returns), returns, jnp.inf).min()
        return jnp.where(jnp.isfinite(returns), returns, finite_or_zero(worst) - 1)


class Found(NamedTuple):
    """The trained leaves of a candidate, and the scale of perturbation to go on from."""

    free: PyTree
    scale: Float[Array, ""]


@eqx.filter_jit
def along_gradient(search: Search, start: Found, fixed: PyTree, key: PRNGKeyArray) -> Found:
    """Climbs the mean return of some fixed episodes, by differentiating through the simulator."""
    keys = jax.random.split(key, _GRADIENT_EPISODES)

    def mean_return(free: PyTree) -> Array:
        return search.returns(jax.tree.map(lambda x: x[None], free), fixed, keys).mean()

    baseline = mean_return(start.free)

    def gain(free: PyTree) -> Height:
        return Height(mean_return(free) - baseline)

    return start._replace(free=ascend(gain, start.free, _on_free(search.ascent, fixed))[0])


@eqx.filter_jit
def by_perturbation(search: Search, start: Found, fixed: PyTree, key: PRNGKeyArray) -> Found:
    """An evolution strategy, which needs no gradient and searches for its own scale.

    Each step tries perturbations of three sizes. The differences between opposite ones give a
    direction, and a line search on fresh episodes gives the length, which the scale then follows.
    """
    flat, unflatten = ravel_pytree(start.free)
    ascent = _on_free(search.ascent, fixed)
    multiples = jnp.repeat(jnp.array(_SCALES, flat.dtype), _PAIRS_PER_SCALE)

    def constrained(points: Array) -> PyTree:
        return jax.vmap(lambda point: ascent.constrain(unflatten(point), start.free))(points)

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, scale = state
        noise_key, trial_key, line_key = jax.random.split(jax.random.fold_in(key, index), 3)
        noise = jax.random.normal(noise_key, (len(multiples), len(point)), point.dtype)
        shifts = scale * multiples[:, None] * noise
        keys = jax.random.split(trial_key, (len(multiples), _EPISODES_PER_PERTURBATION))
        trials = constrained(jnp.concatenate([point + shifts, point - shifts]))
        ahead, behind = jnp.split(search.returns(trials, fixed, jnp.tile(keys, (2, 1))).mean(1), 2)
        direction = _unit(((ahead - behind) / jnp.sqrt(multiples)).astype(flat.dtype) @ noise)

        lengths = scale * jnp.array(_STEP_SIZES, flat.dtype)
        steps = constrained(point + lengths[:, None] * direction)
        line_keys = jax.random.split(line_key, _EPISODES_PER_STEP)
        best = search.returns(steps, fixed, line_keys).mean(1).argmax()
        point = ravel_pytree(jax.tree.map(lambda x: x[best], steps))[0]
        return point, _next_scale(scale, best, unfelt=(ahead == behind).mean() > 0.9)

    point, scale = jax.lax.fori_loop(0, ascent.steps, step, (flat, start.scale.astype(flat.dtype)))
    return Found(unflatten(point), scale.astype(start.scale.dtype))


@eqx.filter_jit
def trial_return(search: Search, free: PyTree, fixed: PyTree, key: PRNGKeyArray) -> Array:
    """The mean return of some fixed episodes, by which to choose between candidates."""
    keys = jax.random.split(key, _TRIAL_EPISODES)
    return search.returns(jax.tree.map(lambda x: x[None], free), fixed, keys).mean()


def _next_scale(scale: Array, best: Array, unfelt: Array) -> Array:
    """It grows while perturbations change nothing or long steps win, and shrinks if none does."""
    factor = jnp.where(unfelt, 2, jnp.array(_SCALE_FACTORS, scale.dtype)[best])
    return jnp.clip(scale * factor, _SMALLEST_SCALE, _LARGEST_SCALE)


def _unit(direction: Array) -> Array:
    """Scaled to a root mean square of 1, like a perturbation."""
    largest = jnp.abs(direction).max()
    direction /= jnp.where(largest > 0, largest, 1)
    return direction * math.sqrt(len(direction)) / jnp.maximum(jnp.linalg.norm(direction), 1)


def _on_free(ascent: Ascent, fixed: PyTree) -> Ascent:
    """The same ascent, over the trained leaves alone. `project` still sees the whole params."""

    def project(free: PyTree) -> PyTree:
        assert ascent.project is not None
        projected = ascent.project(eqx.combine(free, fixed))
        return jax.tree.map(
            lambda old, new: None if old is None else new, free, projected, is_leaf=_is_none
        )

    chosen = None if ascent.project is None else project
    return Ascent(ascent.optimizer, ascent.steps, None, chosen, ascent.longest_step)


def _is_none(leaf: PyTree) -> bool:
    return leaf is None

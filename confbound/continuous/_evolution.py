"""An evolution strategy, which needs no gradient, and can steer along constraints."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from confbound.continuous._landscape import Flat, Landscape, mean_of
from confbound.numerics import MAX_COUNT
from confbound.search import Point, Sliding, search_sizes

# Perturbations come in opposite pairs, at each of these multiples of the present scale.
_SCALES = np.repeat([0.4, 1.0, 2.5], 24)
_EPISODES_PER_PERTURBATION = 2
# Steps are tried at these multiples of the scale.
_STEP_SIZES = (0.0, 0.1, 0.25, 0.6, 1.5)
# What the scale is multiplied by when each of them wins.
_SCALE_FACTORS = (0.85, 0.95, 1.05, 1.2, 1.4)
_PLATEAU_SHARE = 0.25
_SCALE_LIMITS = (1e-6, 100.0)


class _Evolution(NamedTuple):
    """It `is_at_top` once every episode is on a plateau, from which the only ways lead down."""

    point: Flat
    scale: Float[Array, ""]
    steps: Array
    is_at_top: Bool[Array, ""]


def by_perturbation(
    landscape: Landscape, start: Flat, scale: Array, key: PRNGKeyArray
) -> tuple[Flat, Array]:
    """Where the search ends, and the scale of perturbations that it has come to.

    Perturbations give the slopes, and a search on fresh episodes gives the length of each step,
    which the scale then follows.
    """

    def step(state: _Evolution) -> _Evolution:
        slope_key, line_key = jax.random.split(jax.random.fold_in(key, state.steps))
        slopes, is_flat, plateau = _slopes(landscape, state.point, state.scale, slope_key)
        keys = jax.random.split(line_key, landscape.steering_episodes)
        sizes = state.scale * jnp.array(_STEP_SIZES, start.dtype)
        if landscape.simulator.floors:
            point, rung = _best_slide(landscape, state.point, slopes, sizes, keys)
            is_at_top = jnp.array(False)
        else:
            trials = jax.vmap(landscape.projected)(state.point + sizes[:, None] * _unit(slopes[0]))
            returns = landscape.returns(trials, keys)[0]
            rung = mean_of(returns).argmax()
            point, is_at_top = trials[rung], (returns[rung] == plateau).all()
        # The scale grows while perturbations change nothing or long steps win, and else shrinks.
        factor = jnp.where(is_flat, 2, jnp.array(_SCALE_FACTORS, scale.dtype)[rung])
        rescaled = jnp.clip(state.scale * factor, *_SCALE_LIMITS)
        return _Evolution(point, rescaled, state.steps + 1, is_at_top)

    def goes_on(state: _Evolution) -> Array:
        return (state.steps < min(landscape.ascent.steps, MAX_COUNT)) & ~state.is_at_top

    first = _Evolution(start, scale, jnp.array(0), jnp.array(False))
    return jax.lax.while_loop(goes_on, step, first)[:2]


def _slopes(
    landscape: Landscape, point: Flat, scale: Array, key: PRNGKeyArray
) -> tuple[Float[Array, "constraints+1 trained"], Array, Array]:
    """Those of the net return and of each constraint.

    Also whether hardly anything changed, and the best return if that is a plateau: many episodes
    earn exactly that, though not all.
    """
    noise_key, trial_key = jax.random.split(key)
    multiples = jnp.asarray(_SCALES, point.dtype)
    noise = jax.random.normal(noise_key, (len(multiples), len(point)), point.dtype)
    shifts = scale * multiples[:, None] * noise
    episodes = max(_EPISODES_PER_PERTURBATION, landscape.steering_episodes // len(multiples))
    keys = jax.random.split(trial_key, (len(multiples), episodes))
    trials = jax.vmap(landscape.projected)(jnp.concatenate([point + shifts, point - shifts]))
    returns, constrained = landscape.returns(trials, jnp.tile(keys, (2, 1)))
    means = [mean_of(returns)]
    for floor, own in zip(landscape.simulator.floors, constrained, strict=True):
        means.append(mean_of(floor.scores(own, floor.threshold(own))))
    ahead, behind = jnp.split(jnp.stack(means).astype(point.dtype), 2, axis=1)
    sums = (ahead - behind) / jnp.sqrt(multiples) @ noise
    # With few params this is the gradient. With many, it is the part that the noise spans.
    slopes = sums / (2 * scale * jnp.sqrt(multiples).mean() * sum(noise.shape))
    ties = (returns == returns.max()).mean()
    plateau = jnp.where((ties > _PLATEAU_SHARE) & (ties < 1), returns.max(), jnp.nan)
    return slopes, (ahead == behind).all(0).mean() > 0.9, plateau


def _best_slide(
    landscape: Landscape, start: Flat, slopes: Array, sizes: Array, keys: PRNGKeyArray
) -> tuple[Flat, Array]:
    """The best step along the constraints, and its size's place. Less breach beats any gain."""
    floors = landscape.simulator.floors
    widths = jnp.array([floor.return_range.upper - floor.return_range.lower for floor in floors])
    prices = jnp.zeros(len(floors), landscape.simulator.dtype)

    def visit(step: Flat, size: Array) -> Point:
        # The way back to a level may be far longer than the slopes hold.
        length = jnp.sqrt((step**2).mean())
        moved = landscape.projected(
            start + step * jnp.where(length > 2 * size, 2 * size / length, 1)
        )
        return Point(moved, *landscape.height(moved, keys), slopes, prices)

    def breach(trial: Point) -> Array:
        return (jnp.maximum(-trial.margins, 0) / widths).sum()

    def is_better(trial: Point, best: Point) -> Array:
        is_level = breach(trial) == breach(best)
        return jnp.where(is_level, trial.value > best.value, breach(trial) < breach(best))

    here = visit(jnp.zeros_like(start), sizes[-1])
    square = (slopes[0] ** 2).mean()
    squares = jnp.full_like(start, jnp.where(square > 0, square, 1))

    def slide(size: Array, _: Any) -> Point:
        return Sliding().attempt(functools.partial(visit, size=size), here, squares, size)

    found = search_sizes(slide, sizes[1:], here, is_better)
    # A step that only returns to the level says nothing for its size.
    rises = found.trial.value > here.value
    return found.trial.flat, jnp.where(rises | ~found.trial.is_feasible, found.rung + 1, 0)


def _unit(direction: Flat) -> Flat:
    """Scaled to a root mean square of 1, like a perturbation."""
    largest = jnp.abs(direction).max()
    direction /= jnp.where(largest > 0, largest, 1)
    return direction * math.sqrt(len(direction)) / jnp.maximum(jnp.linalg.norm(direction), 1)

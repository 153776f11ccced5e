"""What the episodes say of a candidate: one policy's samples set against another's."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PyTree

from confbound.numerics import (
    Snapshot,
    cast_floats,
    finite_or_zero,
    float_dtype,
    for_each_row,
    frozen,
    growth,
)
from confbound.offpolicy._dataset import Dataset
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._range import Known, Return
from confbound.offpolicy._ratios import Comparison
from confbound.offpolicy._weights import (
    Baseline,
    Forecast,
    as_logged,
    one_step_gain,
    weighted,
    weights_of,
)
from confbound.statistics import Winnings


class Floor(NamedTuple):
    """A level for the candidate's return under other logged rewards."""

    task: Return
    at_least: Array


class Question(eqx.Module):
    """All that a candidate is judged by."""

    data: Dataset
    policy: Snapshot
    current: PyTree | None
    task: Return
    floors: tuple[Floor, ...]
    failure: Array


class Evidence(NamedTuple):
    """Samples for a quantity that is to be shown positive, in units that put their floor at -1."""

    winnings: Winnings
    unit: Array
    mean: Array

    def lower(self, failure: Array) -> Array:
        bound = self.winnings.lower_bound(failure)
        # For the differences and the division that made the samples, their floor, the product
        # here, and a certificate's storing of its middle and its half-width.
        return self.unit * (bound - frozen(growth(64, bound.dtype) * (1 + jnp.abs(bound))))

    def forecast(self, episodes: ArrayLike) -> "Evidence":
        return self._replace(winnings=self.winnings.forecast(episodes))


class Findings(NamedTuple):
    """What the episodes say of a candidate, before any confidence is spent on it."""

    gain: Evidence
    loss: Evidence
    floors: tuple[Evidence, ...]
    weights: Float[Array, " n"]
    outside: Array


def forecast_of(data: Dataset, baseline: Baseline | None) -> Forecast | None:
    if baseline is None:
        return None
    values = for_each_row(_value_at, (baseline.value,), (data.observation,))
    return Forecast(data.episodes.arranged(values), baseline.budget)


def _value_at(value: Callable[[PyTree], ArrayLike], observation: PyTree) -> Array:
    return jnp.asarray(value(observation), float).reshape(())


def findings(question: Question, comparison: Comparison, forecast: Forecast | None) -> Findings:
    episodes = question.data.episodes
    dtype = float_dtype(question.task.reward, comparison.candidate.log)
    comparison = cast_floats(episodes.arranged(comparison), dtype)
    forecast = cast_floats(forecast, dtype)
    task, known, outside = _along(episodes, question.task, dtype)
    candidate, current, distance = comparison[:3]
    weights = weights_of(episodes, candidate)

    if current is not None and distance is not None and forecast is None:
        gains = one_step_gain(task, known, candidate, current, distance)
        losses = one_step_gain(task, known, current, candidate, distance)
        reach = task.width
    else:
        new = weighted(episodes, task, known, candidate, weights, forecast)
        old = as_logged(task, known)
        if current is not None:
            old = weighted(episodes, task, known, current, weights_of(episodes, current), forecast)
        gains = new.above_least + old.below_greatest - task.width
        losses = old.above_least + new.below_greatest - task.width
        reach = task.width + new.budget + old.budget

    floors = []
    for other, at_least in question.floors:
        other, other_known, other_outside = _along(episodes, other, dtype)
        above = weighted(episodes, other, other_known, candidate, weights).above_least
        floors.append(_above_level(episodes, above, at_least - other.least, other.width))
        outside |= other_outside
    gain, loss = _evidence(episodes, gains, reach), _evidence(episodes, losses, reach)
    return Findings(gain, loss, tuple(floors), weights, outside)


def _along(episodes: Episodes, task: Return, dtype: DTypeLike) -> tuple[Return, Known, Array]:
    """The task and what is known of it, in this dtype, and the rows that contradict its range."""
    known = frozen(task.known(episodes))
    outside = ~(known.floor <= known.ceiling) & episodes.is_real
    return (
        cast_floats(task, dtype),
        cast_floats(jax.tree.map(finite_or_zero, known), dtype),
        outside,
    )


def _evidence(episodes: Episodes, samples: Float[Array, " n"], reach: Array) -> Evidence:
    """For samples that are never below `-reach`, but for its rounding."""
    unit = frozen(reach)
    samples = finite_or_zero(samples / unit)
    samples = episodes.pooled(jnp.where(samples < -1, -1, samples))
    mean = unit * samples.sum() / episodes.count
    return Evidence(Winnings.on(samples, episodes.count), unit, mean)


def _above_level(episodes: Episodes, above: Array, level: Array, width: Array) -> Evidence:
    """A level at or below the range's least holds anyway, but the bets need some scale."""
    return _evidence(episodes, above - level, jnp.maximum(jnp.abs(level), width / 2**14))

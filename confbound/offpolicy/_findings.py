"""Turns importance weights into samples whose means bound the gain.

`_weights.py` bounds each policy's return from below and above. A lower bound on the candidate's
less an upper bound on the current one's, in the same episode, is a sample for the gain. The
opposite difference is a sample for the loss, whose lower bound is minus the certificate's upper
end.
"""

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
)
from confbound.offpolicy._dataset import Dataset
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._evidence import Evidence
from confbound.offpolicy._experiment import (
    ExperimentEvidence,
    centred_evidence,
    levels_of,
    logging_ratios,
    reach_of,
)
from confbound.offpolicy._range import Known, LoggedReturn
from confbound.offpolicy._ratios import Comparison
from confbound.offpolicy._weights import (
    Baseline,
    Forecast,
    as_logged,
    one_step_gain,
    ratio_changes,
    weighted,
    weights_of,
)


class Floor(NamedTuple):
    """A constraint that the candidate's return under other logged rewards is at least a level."""

    task: LoggedReturn
    at_least: Array


class OffPolicyQuestion(eqx.Module):
    """Everything that a candidate is judged by, checked and ready for compiled code."""

    data: Dataset
    policy: Snapshot
    current: PyTree | None
    task: LoggedReturn
    floors: tuple[Floor, ...]
    failure: Array

    @property
    def share(self) -> Array:
        """The chance of failure of the gain's interval, which is also that of each constraint."""
        return self.failure / (1 + len(self.floors))


class Findings(NamedTuple):
    """The evidence on a candidate's gain, its loss and its constraints.

    `weights` are its importance weights, and `outside` marks rows that contradict a declared range.
    """

    gain: Evidence | ExperimentEvidence
    loss: Evidence | ExperimentEvidence
    floors: tuple[Evidence, ...]
    weights: Float[Array, " n"]
    outside: Array


def forecast_of(data: Dataset, baseline: Baseline | None) -> Forecast | None:
    """Evaluates the baseline, if there is one, at every row, in order of episode and then time.

    A baseline predicts the return that is still to come, which takes noise out of the samples.
    """
    if baseline is None:
        return None
    values = for_each_row(_value_at, (baseline.value,), (data.observation,))
    return Forecast(data.episodes.arranged(values), baseline.budget)


def _value_at(value: Callable[[PyTree], ArrayLike], observation: PyTree) -> Array:
    return jnp.asarray(value(observation), float).reshape(())


def findings(
    question: OffPolicyQuestion, comparison: Comparison, forecast: Forecast | None
) -> Findings:
    """Builds the samples for the gain, the loss and each constraint, and bets on them.

    Single decisions against a known current policy have a tighter sample, which depends only on
    where the two policies differ. Those of a randomised experiment have one more, in
    `_experiment.py`.
    """
    episodes = question.data.episodes
    dtype = float_dtype(question.task.reward, comparison.candidate.log)
    comparison = cast_floats(episodes.arranged(comparison), dtype)
    forecast = cast_floats(forecast, dtype)
    task, known, outside = _along(episodes, question.task, dtype)
    candidate, current, distance = comparison[:3]
    weights = weights_of(episodes, candidate)

    # No sample of the gain or the loss is below `-reach`.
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
    gain, loss = Evidence.on(episodes, gains, reach), Evidence.on(episodes, losses, reach)
    if (design := question.data.design) is not None and episodes.order is None:
        levels = levels_of(episodes, task, known, forecast, question.share.astype(dtype) / 2)
        reach = reach_of(design, task, has_current=current is not None)
        other = current or logging_ratios(candidate)
        gain, loss = (
            ExperimentEvidence(centred_evidence(episodes, task, known, *sides, levels, reach), x)
            for sides, x in (((candidate, other), gain), ((other, candidate), loss))
        )
    return Findings(gain, loss, tuple(floors), weights, outside)


def estimated_gains(question: OffPolicyQuestion, comparison: Comparison) -> Float[Array, " n"]:
    """Returns the usual estimate of the gain from each single decision, which bounds nothing.

    It is the difference of the two ratios, times the reward less its mean.
    """
    candidate, current, reward = comparison.candidate, comparison.current, question.task.reward
    more, less, _ = ratio_changes(candidate, current or logging_ratios(candidate))
    return (more - less) * (reward - question.data.episodes.mean(reward))


def _along(
    episodes: Episodes, task: LoggedReturn, dtype: DTypeLike
) -> tuple[LoggedReturn, Known, Array]:
    """Returns the task in this dtype, its floors and ceilings, and the rows out of its range."""
    known = frozen(task.known(episodes))
    outside = ~(known.floor <= known.ceiling) & episodes.is_real
    return (
        cast_floats(task, dtype),
        cast_floats(jax.tree.map(finite_or_zero, known), dtype),
        outside,
    )


def _above_level(episodes: Episodes, above: Array, level: Array, width: Array) -> Evidence:
    """Bets on how far a return lies above a constraint's level.

    The return's samples `above` and the `level` are both measured from the least of the range, so
    no difference is below `-level`. A level at or below that least holds anyway, but the bets still
    need a positive scale, which is then at least a sliver of the range's `width`.
    """
    return Evidence.on(episodes, above - level, jnp.maximum(jnp.abs(level), width / 2**14))

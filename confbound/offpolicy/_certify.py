"""The certificate: one policy's samples set against another's, and bets on their mean."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PyTree

from confbound.numerics import (
    Certificate,
    Compliance,
    Snapshot,
    as_array,
    as_floats,
    between_ends,
    cast_floats,
    complying,
    concrete,
    finite_or_zero,
    float_dtype,
    for_each_row,
    frozen,
    growth,
    known_true,
    refuse_narrowing,
    refuse_wrapping,
    snapshot,
    violated_names,
)
from confbound.offpolicy._dataset import BadRow, Dataset
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._range import Known, Return, ReturnRange, declared
from confbound.offpolicy._ratios import (
    LOG_CAP,
    Comparison,
    Policy,
    Ratios,
    blank_row,
    compare,
    reader_of,
)
from confbound.offpolicy._weights import (
    Baseline,
    Forecast,
    as_logged,
    one_step_gain,
    weighted,
    weights_of,
)
from confbound.search import Constraint, each_constraint
from confbound.statistics import Winnings, failure_probability

# How often probabilities that are right may be taken for wrong. It costs no confidence.
_FALSE_ALARM = 1e-3
_PROBABILITIES = "the logger's probabilities are not too small"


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


def certify(
    data: Dataset,
    policy: Policy,
    params: PyTree,
    *,
    return_range: ReturnRange,
    discount: ArrayLike = 1.0,
    current: PyTree | None = None,
    confidence: float = 0.95,
    baseline: Baseline | None = None,
    constraints: Iterable[Constraint] = (),
) -> Certificate:
    """Brackets a policy's gain over the logger, from the logged probabilities of the actions.

    Each episode is weighted by how much likelier the candidate was to produce it, and is paired
    with itself as logged, so the interval shrinks with the step. An action that the logger never
    takes, and the rest of an episode that was cut short, count at the worst of the range.

    It is pure and differentiable in `params`. But no policy here may depend on these episodes, even
    through the scaling of a feature: a value that optax has maximised on them is no certificate. To
    pick the best of K candidates, as under `vmap`, give each a confidence of 1 − δ/K.

    Args:
        data: The logged episodes.
        policy: `policy(params, observation)`, for one observation, returns logits or an object
            with `log_prob`. For an action in parts, it may return one of those for each part.
        params: The candidate's.
        return_range: The least and greatest discounted return that is possible under any actions,
            from any step of any episode on. It may be a function of the number of steps taken, such
            as `lambda t: (t - 100, 0)` for 100 steps that each cost at most 1.
        discount: γ in [0, 1].
        current: Params to measure the gain from, in place of the logger. They are required if the
            logger learnt from earlier episodes, since it then has no one return.
        confidence: The chance that both ends hold, and all the margins of any constraints.
        baseline: A `Baseline` that was fitted on other episodes.
        constraints: Floors on the candidate's return under other rewards. Each is a `Constraint`
            with one reward for each row, and a `return_range` of its own.

    Returns:
        A `Certificate` about the log, whose basis is "statistical", or "estimated" if the
        probabilities were fitted. It does not apply if the weights show that the probabilities are
        too small, though passing that test proves nothing. `diagnose` says why it is wide.

    Examples:
        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> lever = jnp.arange(400) % 2
        >>> data = cb.offpolicy.Dataset(jnp.zeros(400), lever, 1.0 * lever, jnp.full(400, 0.5))
        >>> logits = jnp.log(jnp.array([0.2, 0.8]))
        >>> gain = cb.offpolicy.certify(data, lambda x, seen: x, logits, return_range=(0, 1))
        >>> round(float(gain.lower), 2), round(float(gain.upper), 2)
        (0.25, 0.35)
    """
    options = return_range, discount, current, confidence, constraints
    return judge(checked_question(data, policy, params, *options), params, baseline)


def checked_question(
    data: Dataset,
    policy: Policy,
    params: PyTree,
    return_range: ReturnRange,
    discount: ArrayLike,
    current: PyTree | None,
    confidence: float,
    constraints: Iterable[Constraint],
) -> Question:
    if not isinstance(data, Dataset):
        raise ValueError(f"data must be an offpolicy.Dataset, not a {type(data).__name__}.")
    refuse_narrowing("data", data)
    refuse_wrapping("params", (params, current))

    def checked_floor(constraint: Constraint) -> Floor:
        if constraint.return_range is None:
            raise ValueError("on a log it needs a return_range of its own.")
        if constraint.tail is not None or not hasattr(constraint.reward, "__len__"):
            raise ValueError("on a log it takes one reward for each row, and no tail.")
        reward = as_floats("reward", constraint.reward, data.reward.dtype)
        if reward.shape != data.reward.shape:
            raise ValueError(f"reward has shape {reward.shape}, but there are {len(data):,} rows.")
        own_discount = discount if constraint.discount is None else constraint.discount
        task = declared(reward, constraint.return_range, own_discount, data.episodes)
        return Floor(task, as_array("at_least", constraint.at_least, reward.dtype))

    return Question(
        data=data,
        policy=reader_of(data, policy, params),
        current=current,
        task=declared(data.reward, return_range, discount, data.episodes),
        floors=each_constraint(constraints, checked_floor),
        failure=failure_probability(confidence),
    )


def judge(question: Question, params: PyTree, baseline: Baseline | None) -> Certificate:
    data = question.data
    if baseline is not None:
        require_every_probability(data)
        value = snapshot(baseline.value, blank_row(data.observation))
        baseline = eqx.tree_at(lambda x: x.value, baseline, value)
    comparison = compare(data, question.policy, params, question.current)
    certificate, first_rows = _certificate(question, comparison, baseline)
    for cause, row in first_rows.items():
        if (known := concrete(row)) is not None and known >= 0:
            raise BadRow(int(known), cause)
    if known_true(certificate.details["sums_to_one"]):
        warnings.warn(
            "The policy returns numbers that sum to 1, and they are read as logits. If they are "
            "probabilities, return their logarithms.",
            stacklevel=3,
        )
    return certificate


def require_every_probability(data: Dataset) -> None:
    if data.probability.ndim != 2:
        raise ValueError(
            "A baseline needs the logger's probability of every action, as an array [n, A]."
        )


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
    outside = ~(known.floor <= known.ceiling)
    return (
        cast_floats(task, dtype),
        cast_floats(jax.tree.map(finite_or_zero, known), dtype),
        outside,
    )


def _evidence(episodes: Episodes, samples: Float[Array, " n"], reach: Array) -> Evidence:
    """For samples that are never below `-reach`, but for its rounding."""
    unit = frozen(reach)
    samples = jnp.where(episodes.is_last, finite_or_zero(samples / unit), 0)
    samples = jnp.where(samples < -1, -1, samples)
    return Evidence(Winnings.on(samples, episodes.count), unit, unit * episodes.mean(samples))


def _above_level(episodes: Episodes, above: Array, level: Array, width: Array) -> Evidence:
    """A level at or below the range's least holds anyway, but the bets need some scale."""
    return _evidence(episodes, above - level, jnp.maximum(jnp.abs(level), width / 2**14))


@eqx.filter_jit
def _certificate(
    question: Question, comparison: Comparison, baseline: Baseline | None
) -> tuple[Certificate, dict[str, Array]]:
    """With the first row, or -1, that has each fault that only the policy or the range reveals."""
    data, episodes = question.data, question.data.episodes
    found = findings(question, comparison, forecast_of(data, baseline))
    failure = question.failure.astype(found.weights.dtype) / (1 + len(question.floors))
    lower = found.gain.lower(failure / 2)
    upper = -found.loss.lower(failure / 2)

    policies = [x for x in (comparison.candidate, comparison.current) if x is not None]
    violated = {
        _PROBABILITIES: jnp.stack([_mean_is_above_one(ratios) for ratios in policies]).any(),
        "the policy gives a distribution": jnp.isnan(sum(x.log for x in policies)).any(),
        "the policy has each logged action": ~comparison.is_known_action.all(),
        "return_range": found.outside.any(),
    }
    is_valid = data.valid & (failure > 0) & (question.failure < 1)
    is_valid &= True if baseline is None else baseline.budget >= 0
    for task in (question.task, *(floor.task for floor in question.floors)):
        is_valid &= (task.discount >= 0) & (task.discount <= 1)
    certificate = between_ends(
        lower,
        upper,
        applies=is_valid & ~jnp.stack(list(violated.values())).any(),
        basis="estimated" if data.fitted else "statistical",
        about="log",
        details=frozen(_details(question, comparison, found, failure)) | {"violated": violated},
    )
    if question.floors:
        margins = jnp.stack([floor.lower(failure) for floor in found.floors])
        margins = jnp.where(certificate.applies, margins, -jnp.inf)
        compliance = Compliance(margins, jnp.zeros_like(margins), jnp.array(False))
        certificate = complying(certificate, compliance, (margins >= 0).all())
    negated = ". Costs count as negative rewards, in a return_range too" * data.costs
    first_rows = {
        "the policy gives no logit for this action": _first(~comparison.is_known_action, None),
        "the rewards so far contradict a return_range, which must hold every return that is "
        f"possible, from any step on{negated}": _first(found.outside, episodes.order),
    }
    return certificate, first_rows


def _first(flags: Array, rows: Array | None) -> Array:
    place = flags.argmax()
    return jnp.where(flags[place], place if rows is None else rows[place], -1)


def _mean_is_above_one(ratios: Ratios) -> Array:
    """No ratio's mean is above 1, whatever came before it, unless β is too small."""
    samples = jnp.expm1(jnp.minimum(frozen(ratios.least_log), LOG_CAP))
    return Winnings.on(samples, len(samples)).refutes(0, _FALSE_ALARM)


def _details(
    question: Question, comparison: Comparison, found: Findings, failure: Array
) -> dict[str, Any]:
    episodes = question.data.episodes
    sides = [x for x in (comparison.candidate, comparison.current) if x is not None]
    covered = [
        jnp.exp(jnp.minimum(x.log, LOG_CAP)) if x.covered is None else x.covered for x in sides
    ]
    weight, square = episodes.mean(found.weights), episodes.mean(found.weights**2)
    return {
        "episodes": episodes.count,
        "effective_episodes": finite_or_zero(episodes.count * weight**2 / square),
        "unsupported": jnp.maximum(1 - jnp.stack(covered).mean(1).min(), 0),
        "cut_short": episodes.mean(~episodes.terminated),
        "at_worst": found.gain.mean,
        "at_best": -found.loss.mean,
        "episodes_needed": jnp.minimum(
            found.gain.winnings.samples_to_refute_zero(failure / 2),
            found.loss.winnings.samples_to_refute_zero(failure / 2),
        ),
        "sums_to_one": comparison.sums_to_one.all(),
    }


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """A certificate, and what stands in its way. Only the certificate has a guarantee.

    Attributes:
        episodes: How many judged the candidate.
        effective_episodes: How many unweighted episodes they are worth.
        unsupported: The candidate's chance, in a row, of an action that the logger never takes
            there, or that of `current` if it is greater. Without the probability of every action,
            it is a noisy estimate.
        cut_short: The share of the episodes that did not terminate.
        at_worst, at_best: Where the ends would lie with endless episodes like these.
        episodes_needed: About how many would settle the sign. None if no number would.
    """

    certificate: Certificate
    episodes: int
    effective_episodes: float
    unsupported: float
    cut_short: float
    at_worst: float
    at_best: float
    episodes_needed: int | None

    @staticmethod
    def of(certificate: Certificate) -> "Diagnosis":
        names = [field.name for field in dataclasses.fields(Diagnosis)[1:]]
        figures = {name: certificate.details[name].item() for name in names}
        needed = figures["episodes_needed"]
        figures["episodes_needed"] = math.ceil(needed) if math.isfinite(needed) else None
        return Diagnosis(certificate, **figures)

    def __str__(self) -> str:
        if _PROBABILITIES in (violated := violated_names(self.certificate)):
            return (
                "The certificate does not apply: the weights average more than 1. So the logger's "
                "probabilities are too small, or the policy's are not those of the logged actions, "
                "or the policy was fitted to these episodes."
            )
        margins = () if (met := self.certificate.compliance) is None else met.margins.tolist()
        unmet = [
            f"The return under constraints[{i}] may be {-margin:.3g} below its level."
            for i, margin in enumerate(margins)
            if -math.inf < margin < 0
        ]
        if violated:
            cause = f"The certificate does not apply. It could not show: {', '.join(violated)}."
            return " ".join([cause, *unmet])
        sentences = [
            *unmet,
            f"Once weighted, the {self.episodes:,} episodes are worth about "
            f"{self.effective_episodes:,.0f}.",
            f"About {self.unsupported:.1%} of the policy's choices are actions that the logger "
            f"never takes there, and {self.cut_short:.1%} of the episodes were cut short. Both "
            "count at the worst of the range.",
        ]
        if self.certificate.lower <= 0 <= self.certificate.upper:
            needed = self.episodes_needed
            amount = "No number of" if needed is None else f"About {needed:,}"
            sign = "" if needed is None else ", as a gain" if self.at_worst > 0 else ", as a loss"
            sentences.append(f"{amount} episodes like these would settle the sign{sign}.")
        return " ".join(sentences)


def diagnose(data: Dataset, policy: Policy, params: PyTree, **options: Any) -> Diagnosis:
    """`certify`, with the reasons for the width of its interval. It takes the same arguments.

    Returns:
        An object that prints as advice. It has the `certificate`, the number of `episodes`, the
        `effective_episodes` that their weights leave, the candidate's `unsupported` mass on actions
        that the logger never takes, the share of episodes that were `cut_short`, the mean gains
        `at_worst` and `at_best`, and the `episodes_needed` to settle the sign, or None.

    Examples:
        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> lever = jnp.arange(20) % 2
        >>> data = cb.offpolicy.Dataset(jnp.zeros(20), lever, 1.0 * lever, jnp.full(20, 0.5))
        >>> logits = jnp.log(jnp.array([0.4, 0.6]))
        >>> why = cb.offpolicy.diagnose(data, lambda x, seen: x, logits, return_range=(0, 1))
        >>> bool(why.certificate.improves), why.episodes_needed
        (False, 48)
    """
    return Diagnosis.of(certify(data, policy, params, **options))

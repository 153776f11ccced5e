"""The certificate from importance weights.

`certify` checks its input, runs the policy over the rows (`_ratios.py`), turns the ratios into one
sample for each episode (`_weights.py` and `_findings.py`), and bounds the samples' mean by betting.
Each end gets half of the failure probability. It also tests the assumptions that only a policy can
expose, and withholds the certificate if one fails.
"""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from confbound.numerics import (
    Certificate,
    Compliance,
    as_array,
    between_ends,
    complying,
    concrete,
    finite_or_zero,
    frozen,
    is_traced,
    known_true,
    refuse_narrowing,
    refuse_wrapping,
    snapshot,
)
from confbound.offpolicy._dataset import Dataset, as_reals, keys_of
from confbound.offpolicy._findings import (
    Findings,
    Floor,
    OffPolicyQuestion,
    estimated_gains,
    findings,
    forecast_of,
)
from confbound.offpolicy._padding import padded, with_length
from confbound.offpolicy._range import ReturnRange, declared
from confbound.offpolicy._ratios import (
    LOG_CAP,
    Comparison,
    Policy,
    Ratios,
    blank_row,
    compare,
    reader_of,
)
from confbound.offpolicy._weights import Baseline
from confbound.search import Constraint, checked_constraints
from confbound.statistics import Winnings, failure_probability
from confbound.steps import BadRow, training_rows_of

# How often probabilities that are right may be taken for wrong. It costs no confidence.
_FALSE_ALARM = 1e-4
PROBABILITIES = "the logger's probabilities are not too small"
_LOGITS = "the policy gives logits, and not probabilities"
_NO_NUMBER = (
    "the policy gives NaN for this action, or an infinite density. A tanh-Gaussian does so for an "
    "action that has rounded to ±1, so log and judge such actions as they were before the tanh"
)
# A mass that is estimated from importance weights is reported less this many standard errors.
_DEVIATIONS = 4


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
    """Brackets a policy's gain over the logging policy, from the logged propensities.

    Each episode is weighted by how much likelier the candidate was to produce it, and is paired
    with itself as logged, so the interval shrinks with the step. An action that the logging policy
    never takes, and the rest of an episode that was cut short, count at the worst of the range.
    Single decisions with a `design` get a far narrower interval, above all for rare outcomes.

    It is pure and differentiable in `params`. But no policy here may depend on these episodes, even
    through the scaling of a feature: a value that optax has maximised on them is no certificate. To
    pick the best of K candidates, as under `vmap`, give each a confidence of 1 − δ/K.

    Args:
        data: The logged episodes.
        policy: `policy(params, observation)`, for one observation, returns logits or an object
            with `log_prob`. For an action in parts, it may return one of those for each part.
            Logits that are never negative and always sum to 1 are refused as probabilities.
        params: The candidate's.
        return_range: The least and greatest discounted return that is possible under any actions,
            from any step of any episode on. It may be a function of the number of steps taken, such
            as `lambda t: (t - 100, 0)` for 100 steps that each cost at most 1.
        discount: γ in [0, 1].
        current: Params to measure the gain from, in place of the logging policy. They are required
            if the logging policy learnt from earlier episodes, since it then has no one return.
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
    question = checked_question(data, policy, params, *options, pad=True)
    _refuse_training_rows(data, baseline=baseline)
    return judge(question, params, baseline)


def checked_question(
    data: Dataset,
    policy: Policy,
    params: PyTree,
    return_range: ReturnRange,
    discount: ArrayLike,
    current: PyTree | None,
    confidence: float,
    constraints: Iterable[Constraint],
    *,
    pad: bool = False,
) -> OffPolicyQuestion:
    """Checks the arguments of `certify`. With `pad`, the log is padded to a standard length."""
    if not isinstance(data, Dataset):
        raise ValueError(f"data must be an offpolicy.Dataset, not a {type(data).__name__}.")
    refuse_narrowing("data", data)
    refuse_wrapping("params", (params, current))
    _refuse_training_rows(data, params=params, current=current)
    rows, data = len(data), padded(data) if pad else data

    def checked_floor(constraint: Constraint) -> Floor:
        reward = as_reals("reward", constraint.reward)
        if reward.shape != (rows,):
            raise ValueError(f"reward has shape {reward.shape}, but there are {rows:,} rows.")
        reward = as_array("reward", with_length(reward, len(data)), data.reward.dtype)
        own_discount = discount if constraint.discount is None else constraint.discount
        task = declared(reward, constraint.return_range, own_discount, data.episodes)
        return Floor(task, as_array("at_least", constraint.at_least, reward.dtype))

    return OffPolicyQuestion(
        data=data,
        policy=reader_of(data, policy, params),
        current=current,
        task=declared(data.reward, return_range, discount, data.episodes),
        floors=checked_constraints(constraints, "log", checked_floor),
        failure=failure_probability(confidence),
    )


def _refuse_training_rows(data: Dataset, **policies: PyTree) -> None:
    """Raises if one of these pytrees is known to have been trained on rows of this log."""
    for name, params in policies.items():
        for rows in () if is_traced(data) else training_rows_of(params):
            if end := rows.end_in(keys_of(data)):
                raise ValueError(
                    f"The arrays in {name} were trained on this log, so its first {end:,} "
                    "rows cannot judge them. Use other episodes, or the certificate that "
                    "`improve` gives."
                )


def judge(question: OffPolicyQuestion, params: PyTree, baseline: Baseline | None) -> Certificate:
    """Certifies these params. A fault that the compiled code finds in concrete input is raised."""
    data = question.data
    if baseline is not None:
        require_every_probability(data)
        # The function may have changed since the last call, so compiled code is keyed by its trace.
        value = snapshot(baseline.value, blank_row(data.observation))
        baseline = eqx.tree_at(lambda x: x.value, baseline, value)
    comparison = compare(data, question.policy, params, question.current)
    certificate, first_rows = _certificate(question, comparison, baseline)
    if known_true(certificate.details["violated"][_LOGITS]):
        raise ValueError(
            "On every row the policy returns numbers that are at least 0 and sum to 1, so they may "
            "be probabilities. If they are, return their logarithms. If they are logits, subtract "
            "1 from them all, which leaves the policy as it is."
        )
    for cause, row in first_rows.items():
        if (known := concrete(row)) is not None and known >= 0:
            is_blank = cause == _NO_NUMBER and _has_nan(data.observation, int(known))
            nan = "the observation has a NaN, so the policy gives NaN. Fill it in, or let the "
            raise BadRow(int(known), f"{nan}policy do so" if is_blank else cause)
    return certificate


def _has_nan(observation: PyTree, row: int) -> bool:
    parts = [] if is_traced(observation) else jax.tree.leaves(observation)
    return any(np.isnan(np.asarray(part)[row]).any() for part in parts)


def require_every_probability(data: Dataset) -> None:
    if data.probability.ndim != 2:
        raise ValueError(
            "A baseline needs the logging policy's probability of every action, as an array [n, A]."
        )


@eqx.filter_jit
def _certificate(
    question: OffPolicyQuestion, comparison: Comparison, baseline: Baseline | None
) -> tuple[Certificate, dict[str, Array]]:
    """Returns the certificate, and the first row with each fault that the policy or range reveals.

    The row is -1 if there is none.
    """
    data, episodes = question.data, question.data.episodes
    found = findings(question, comparison, forecast_of(data, baseline))
    failure = question.share.astype(found.weights.dtype)
    lower = found.gain.lower(failure / 2)
    upper = -found.loss.lower(failure / 2)

    policies = comparison.policies
    is_nan = jnp.isnan(sum(x.log for x in policies))
    likeness = comparison.likeness
    # Each key names an assumption, and its value says whether that is violated.
    violated = {
        PROBABILITIES: jnp.stack([_mean_is_above_one(x, data) for x in policies]).any(),
        "the policy gives a distribution": is_nan.any(),
        # Some output could be probabilities in every row, and is not always uniform.
        _LOGITS: ((likeness.min(0) >= 0) & (likeness.max(0) > 0)).any(),
        "the two ends do not cross": lower > upper,
        "the policy has each logged action": ~comparison.is_known_action.all(),
        "return_range": found.outside.any(),
    }
    # Traced arguments could not be checked on the way in, so bad ones withhold the certificate.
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
        _NO_NUMBER: _first(is_nan, None),
        "the rewards so far contradict a return_range, which must hold every return that is "
        f"possible, from any step on{negated}": _first(found.outside, episodes.order),
    }
    return certificate, first_rows


def _first(flags: Array, rows: Array | None) -> Array:
    """Returns the first row that is flagged, or -1. `rows` maps places to rows if they differ."""
    place = flags.argmax()
    return jnp.where(flags[place], place if rows is None else rows[place], -1)


def _mean_is_above_one(ratios: Ratios, data: Dataset) -> Array:
    """Tests whether the ratios average more than 1, which shows that propensities are too small.

    With true propensities each ratio has a mean of at most 1, whatever came before it.
    """
    episodes = data.episodes
    samples = jnp.expm1(jnp.minimum(frozen(ratios.least_log), LOG_CAP))
    if data.design is not None and episodes.unit is not None:
        # An experiment may draw one action for a whole unit, so only the units are independent.
        # Each episode's first ratio is carried to its last row, which is the one that is pooled.
        firsts = jnp.where(episodes.step == 0, episodes.arranged(samples), 0)
        samples = episodes.pooled(episodes.scan(jnp.add, jnp.zeros((), firsts.dtype), firsts))
        return Winnings.on(samples, episodes.count).refutes(0, _FALSE_ALARM)
    samples = jnp.where(episodes.is_real, samples, 0)
    return Winnings.on(samples, episodes.rows).refutes(0, _FALSE_ALARM)


def _unsupported(ratios: Ratios, data: Dataset) -> Array:
    """Estimates the policy's mean mass on actions that the logging policy never takes."""
    is_real, rows = data.episodes.is_real, data.episodes.rows
    if ratios.covered is not None:
        return 1 - ratios.covered.mean(where=is_real)
    # The ratios average to the rest of the mass, but with noise. Chance may also have left out the
    # rows with large ratios, so the noise counts one that is as large as 1/β usually is.
    ratio = jnp.exp(jnp.minimum(ratios.log, LOG_CAP))
    largest = (1 / data.probability).mean(where=is_real)
    noise = jnp.sqrt(ratio.var(where=is_real) / rows + (largest / rows) ** 2)
    return 1 - ratio.mean(where=is_real) - _DEVIATIONS * noise


def _estimate(question: OffPolicyQuestion, comparison: Comparison, found: Findings) -> Array:
    """Estimates the gain, with no guarantee, and with the unknown at no extreme of the range."""
    episodes = question.data.episodes
    if episodes.order is not None:
        return (found.gain.mean - found.loss.mean) / 2
    return episodes.mean(estimated_gains(question, comparison))


def _details(
    question: OffPolicyQuestion, comparison: Comparison, found: Findings, failure: Array
) -> dict[str, Any]:
    """Computes the figures that `diagnose` reports."""
    episodes = question.data.episodes
    unsupported = jnp.stack([_unsupported(x, question.data) for x in comparison.policies])
    weight, square = episodes.mean(found.weights), episodes.mean(found.weights**2)
    return {
        "episodes": episodes.count,
        "effective_episodes": finite_or_zero(episodes.count * weight**2 / square),
        "unsupported": jnp.maximum(unsupported.max(), 0),
        "cut_short": episodes.mean(~episodes.terminated),
        "estimated_gain": _estimate(question, comparison, found),
        "at_worst": found.gain.mean,
        "at_best": -found.loss.mean,
        "episodes_needed": jnp.minimum(
            found.gain.episodes_needed(failure / 2),
            found.loss.episodes_needed(failure / 2),
        ),
    }

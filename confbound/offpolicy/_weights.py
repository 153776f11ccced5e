"""Samples whose means place a policy's return within its range, from importance weights.

With wₜ the product of the ratios so far, Fₜ the floor and Cₜ the ceiling,

    J ≥ lo + E Σ wₜ (Fₜ₊₁ − Fₜ)      and      J ≤ hi − E Σ wₜ (Cₜ − Cₜ₊₁).

No term is negative, so whatever lowers a weight is safe. docs/theory.md has the derivation.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from confbound.numerics import as_array, as_function, concrete, finite_or_zero, frozen, growth
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._range import Known, Return
from confbound.offpolicy._ratios import LOG_CAP, Ratios


class Baseline(eqx.Module):
    """A model of the return that is still to come, which takes noise out of a certificate.

    A poor model costs tightness, and never soundness. But it must owe nothing to the episodes that
    certify, the logger's probabilities must be exact and known for every action, and whether a step
    was logged must not depend on its action. `fit_baseline` makes one.

    Args:
        value: From one observation to the candidate's expected return from there on.
        budget: How much the baseline may take from one episode before that has earned anything, in
            units of return. It widens the range by as much. With 0, one step gets no help.

    Examples:
        >>> import confbound as cb
        >>> float(cb.offpolicy.Baseline(lambda observation: 0.8, budget=2).budget)
        2.0
    """

    value: Callable[[PyTree], ArrayLike]
    budget: Array

    def __init__(self, value: Callable[[PyTree], ArrayLike], budget: ArrayLike = 0.0) -> None:
        self.value = as_function("value", value)
        self.budget = as_array("budget", budget, float)
        known = concrete(self.budget)
        if self.budget.ndim or (known is not None and not 0 <= known < jnp.inf):
            raise ValueError(f"budget must be one finite number, at least 0, not {budget}.")


class Forecast(NamedTuple):
    """A baseline's value at each arranged row, and its budget."""

    values: Float[Array, " n"]
    budget: Array


class Placed(NamedTuple):
    """Samples, at the last row of each episode. None is below `-budget`.

    Attributes:
        above_least: Their mean is at most J − lo.
        below_greatest: Their mean is at most hi − J.
    """

    above_least: Float[Array, " n"]
    below_greatest: Float[Array, " n"]
    budget: Array | float = 0.0


def as_logged(task: Return, known: Known) -> Placed:
    """For the logger itself, which needs no weights."""
    return Placed(known.floor - task.least, task.greatest - known.ceiling)


def weights_of(episodes: Episodes, ratios: Ratios) -> Float[Array, " n"]:
    """Rounded down and clipped. Products of ratios overflow, so their logarithms are summed."""
    dtype = ratios.log.dtype

    def advance(log_weight: Array, log_ratio: Array) -> Array:
        log_weight += log_ratio
        # For the sum here, and the exponential below.
        return log_weight - frozen(growth(4, dtype) * (jnp.abs(log_weight) + 3))

    logs = episodes.scan(advance, jnp.zeros((), dtype), ratios.least_log)
    return jnp.exp(jnp.minimum(logs, LOG_CAP))


def weighted(
    episodes: Episodes,
    task: Return,
    known: Known,
    ratios: Ratios,
    weights: Float[Array, " n"],
    forecast: Forecast | None = None,
) -> Placed:
    floor = episodes.before(known.floor, task.least)
    ceiling = episodes.before(known.ceiling, task.greatest)
    rises = weights * (known.floor - floor)
    falls = weights * (ceiling - known.ceiling)
    if forecast is None:
        return Placed(_summed(episodes, rises), _summed(episodes, falls))
    # The best stake is about what the sum is still expected to gain.
    expected = episodes.before(known.earned, 0) + episodes.before(known.decay, 1) * forecast.values
    expected = jnp.clip(finite_or_zero(expected), floor, ceiling)
    weight = episodes.before(weights, 1)
    return Placed(
        _account(episodes, ratios, rises, weight * (expected - floor), forecast.budget),
        _account(episodes, ratios, falls, weight * (ceiling - expected), forecast.budget),
        forecast.budget,
    )


def _summed(episodes: Episodes, gains: Float[Array, " n"]) -> Float[Array, " n"]:
    sums = episodes.scan(jnp.add, jnp.zeros((), gains.dtype), gains)
    return sums * (1 - growth(episodes.step + 4, gains.dtype))


def _account(
    episodes: Episodes,
    ratios: Ratios,
    gains: Float[Array, " n"],
    wanted: Float[Array, " n"],
    budget: Array,
) -> Float[Array, " n"]:
    """The sum of the gains, less stakes on a surprise of mean 0. It never falls below `-budget`.

    The surprise is ρ − Σ π(a), over the covered actions. It is rounded up, and never clipped.
    """
    assert ratios.covered is not None and ratios.largest is not None
    share = growth(8, gains.dtype)
    log = finite_or_zero(ratios.log)
    ratio = jnp.where(log <= LOG_CAP, jnp.exp(jnp.minimum(log, LOG_CAP) + ratios.error), 0)
    covered = finite_or_zero(ratios.covered)
    surprises = ratio * (1 + share) - covered
    tops = jnp.maximum(finite_or_zero(ratios.largest) - covered, share)

    def advance(account: Array, row: tuple[Array, ...]) -> Array:
        gain, wanted, surprise, top = row
        # Settled before the action, and so against the account as it was.
        stake = jnp.minimum(wanted, (1 - share) * account / top)
        rounding = share * (account + gain + stake * jnp.abs(surprise))
        return jnp.maximum(account + gain - stake * surprise - frozen(rounding), 0)

    budget = budget.astype(gains.dtype)
    return episodes.scan(advance, budget, (gains, wanted, surprises, tops)) - budget


def one_step_gain(
    task: Return, known: Known, new: Ratios, old: Ratios, distance: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Samples whose mean is at most the gain, and which vanish where two policies agree.

    (ρ' − ρ)₊ (r − lo) + (ρ − ρ')₊ (hi − r) − TV · (hi − lo)
    """
    # Both are clipped at one level.
    ratios = [jnp.exp(jnp.minimum(finite_or_zero(x.log), LOG_CAP)) for x in (new, old)]
    # Half of this is the error in a ratio. The other half pays for the products below.
    errors = [2 * x * jnp.minimum(y.error, 1) for x, y in zip(ratios, (new, old), strict=True)]
    change = ratios[0] - ratios[1]
    # The slope is ½ at the kink, where every climb starts, so that the gradient there is unbiased.
    more = jax.nn.relu(change) + (change == 0) * change / 2
    less = more - change
    above, below, _ = as_logged(task, known)
    return more * above + less * below - (distance + frozen(errors[0] + errors[1])) * task.width

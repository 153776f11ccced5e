"""Samples whose means bound a policy's return from both sides, by per-decision importance weights.

Let wₜ be the product of the importance ratios up to step t, and let Fₜ and Cₜ be the floor and the
ceiling on the return after t steps (`_range.py`). With the declared range [lo, hi],

    J ≥ lo + E Σ wₜ (Fₜ₊₁ − Fₜ)      and      J ≤ hi − E Σ wₜ (Cₜ − Cₜ₊₁).

No term is negative, so whatever lowers a weight is safe: clipping it, rounding it down, or an
episode that stops early. A baseline subtracts terms of mean 0 from these sums, to take out noise.
docs/theory.md has the derivation.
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
from confbound.offpolicy._range import Known, LoggedReturn
from confbound.offpolicy._ratios import LOG_CAP, Ratios


class Baseline(eqx.Module):
    """A model of the return that is still to come, which takes noise out of a certificate.

    A poor model costs tightness, and never soundness. But it must owe nothing to the episodes that
    certify, the logging policy's probabilities must be exact and known for every action, and
    whether a step was logged must not depend on its action. `fit_baseline` makes one.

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
    """Samples that place a return within its range, at the last row of each episode.

    No sample is below `-budget`.

    Attributes:
        above_least: Their mean is at most J − lo.
        below_greatest: Their mean is at most hi − J.
    """

    above_least: Float[Array, " n"]
    below_greatest: Float[Array, " n"]
    budget: Array | float = 0.0


def as_logged(task: LoggedReturn, known: Known) -> Placed:
    """Returns the samples of the logging policy itself, which need no weights."""
    return Placed(known.floor - task.least, task.greatest - known.ceiling)


def weights_of(episodes: Episodes, ratios: Ratios) -> Float[Array, " n"]:
    """Returns the products of the ratios along each episode, rounded down and clipped.

    Such products overflow, so their logarithms are summed.
    """
    dtype = ratios.log.dtype

    def advance(log_weight: Array, log_ratio: Array) -> Array:
        log_weight += log_ratio
        # This pays for the rounding of the sum here, and of the exponential below.
        return log_weight - frozen(growth(4, dtype) * (jnp.abs(log_weight) + 3))

    logs = episodes.scan(advance, jnp.zeros((), dtype), ratios.least_log)
    return jnp.exp(jnp.minimum(logs, LOG_CAP))


def weighted(
    episodes: Episodes,
    task: LoggedReturn,
    known: Known,
    ratios: Ratios,
    weights: Float[Array, " n"],
    forecast: Forecast | None = None,
) -> Placed:
    """Returns a policy's samples, as the module's formulas give them, less any baseline's terms."""
    floor = episodes.before(known.floor, task.least)
    ceiling = episodes.before(known.ceiling, task.greatest)
    rises = weights * (known.floor - floor)
    falls = weights * (ceiling - known.ceiling)
    if forecast is None:
        return Placed(_summed(episodes, rises), _summed(episodes, falls))
    # `_account` stakes on each ratio's surprise. The best stake is about what the sum is still
    # expected to gain, which follows from the return that the baseline expects of the episode.
    expected = episodes.before(known.earned, 0) + episodes.before(known.decay, 1) * forecast.values
    expected = jnp.clip(finite_or_zero(expected), floor, ceiling)
    weight = episodes.before(weights, 1)
    return Placed(
        _account(episodes, ratios, rises, weight * (expected - floor), forecast.budget),
        _account(episodes, ratios, falls, weight * (ceiling - expected), forecast.budget),
        forecast.budget,
    )


def _summed(episodes: Episodes, gains: Float[Array, " n"]) -> Float[Array, " n"]:
    """Sums terms that are at least 0 along each episode, rounded down."""
    sums = episodes.scan(jnp.add, jnp.zeros((), gains.dtype), gains)
    return sums * (1 - growth(episodes.step + 4, gains.dtype))


def _account(
    episodes: Episodes,
    ratios: Ratios,
    gains: Float[Array, " n"],
    wanted: Float[Array, " n"],
    budget: Array,
) -> Float[Array, " n"]:
    """Sums the gains along each episode, less a control variate that keeps the sum above `-budget`.

    The control variate is a stake times the surprise ρ − Σ π(a), where the sum is over the actions
    that the logging policy takes. The surprise has a mean of 0, and is at most a known top. Each
    stake is the `wanted` one, cut so that the worst surprise cannot overdraw an account that starts
    at `budget`. The surprise is rounded up and never clipped, since clipping would bias it.
    """
    assert ratios.covered is not None and ratios.largest is not None
    # A relative allowance for the few roundings in a surprise, a stake or a step of the account.
    share = growth(8, gains.dtype)
    log = finite_or_zero(ratios.log)
    ratio = jnp.where(log <= LOG_CAP, jnp.exp(jnp.minimum(log, LOG_CAP) + ratios.error), 0)
    covered = finite_or_zero(ratios.covered)
    surprises = ratio * (1 + share) - covered
    tops = jnp.maximum(finite_or_zero(ratios.largest) - covered, share)

    def advance(account: Array, row: tuple[Array, ...]) -> Array:
        gain, wanted, surprise, top = row
        # The stake may not depend on this row's action, so the account is taken before its gain.
        stake = jnp.minimum(wanted, (1 - share) * account / top)
        rounding = share * (account + gain + stake * jnp.abs(surprise))
        return jnp.maximum(account + gain - stake * surprise - frozen(rounding), 0)

    budget = budget.astype(gains.dtype)
    return episodes.scan(advance, budget, (gains, wanted, surprises, tops)) - budget


def one_step_gain(
    task: LoggedReturn, known: Known, new: Ratios, old: Ratios, distance: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Returns samples for the gain of single decisions, which vanish where two policies agree.

    With the ratios ρ' and ρ of the new and the old policy, and their total variation TV, a sample
    is

        (ρ' − ρ)₊ (r − lo) + (ρ − ρ')₊ (hi − r) − TV · (hi − lo).

    Its mean is at most the gain, and it is at least lo − hi. `distance` is an upper bound on TV.
    """
    more, less, error = ratio_changes(new, old)
    above, below, _ = as_logged(task, known)
    return more * above + less * below - (distance + error) * task.width


def ratio_changes(new: Ratios, old: Ratios) -> tuple[Array, Array, Array]:
    """Returns (ρ' − ρ)₊ and (ρ − ρ')₊, and how far rounding may move a product of either."""
    # The bound on the mean survives clipping only if both ratios are clipped at one level.
    ratios = [jnp.exp(jnp.minimum(finite_or_zero(x.log), LOG_CAP)) for x in (new, old)]
    # Half of this is the error in a ratio. The other half pays for the products.
    errors = [2 * x * jnp.minimum(y.error, 1) for x, y in zip(ratios, (new, old), strict=True)]
    change = ratios[0] - ratios[1]
    # The slope is ½ at the kink, where every climb starts, so that the gradient there is unbiased.
    more = jax.nn.relu(change) + (change == 0) * change / 2
    return more, more - change, frozen(errors[0] + errors[1])

"""The state of a sequential test, and the pure function that adds a round of trials to it.

The difference in each pair is divided by the width of the range, so that it lies in [-1, 1]. One
`Gambler` bets on these differences for the lower end of the interval, and another on their
negatives for the upper end. Each has half of the chance of failure. A trial that did not finish
counts for each of them as the outcome that is worst for it.

With a simulator, its difference under the same conditions is the gamblers' control variate. Its
mean is bounded beforehand from other simulations, which takes a little of the chance of failure.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from confbound.numerics import (
    Certificate,
    Interval,
    between_ends,
    growth,
    select,
    underflow,
    widened,
)
from confbound.statistics import Gambler, Winnings

# The tested means are ±(k / _STEPS)², which puts most of them near 0, where the verdict is decided.
_STEPS = 512
# A sum of rewards may round to just outside its range, so this share of the width is allowed.
_TOLERANCE = 1e-6
# Simulations are cheap, so more of them can make up for a small share of the chance of failure.
_SIMULATORS_SHARE = 0.02
# With this chance, each end's check on the simulator refutes a true bound on its mean.
_FALSE_ALARM = 5e-5

# These are the conditions that a certificate may name as violated.
RANGE = "outcomes that are numbers within return_range"
ORDER = "pairs that are alike, in the order of their trials"
CONDITIONS = "simulations under the same conditions as the real pairs"


class Settings(NamedTuple):
    """The checked arguments of `sequential`. With `wins`, the range is that of 0 and 1."""

    budget: int
    return_range: tuple[float, float]
    confidence: float
    margin: float
    tasks: int
    wins: bool
    simulator: bool

    @property
    def accepted(self) -> tuple[float, float]:
        """Returns the least and the greatest outcome that is taken to be within the range."""
        least, greatest = self.return_range
        tolerance = _TOLERANCE * (greatest - least)
        return least - tolerance, greatest + tolerance

    @property
    def outside(self) -> str:
        """Words the end of the error for an outcome that is not accepted."""
        return f"outside return_range {self.return_range}, which must hold every outcome."


class Plan(NamedTuple):
    """The settings as arrays, so that one compiled program serves for all of them.

    Attributes:
        width: That of the range, which is the unit of `means`.
        rounding: The most that rounding and the tolerance can move the mean difference.
    """

    budget: Int[Array, ""]
    limits: Float[Array, "2"]
    accepted: Float[Array, "2"]
    width: Float[Array, ""]
    rounding: Float[Array, ""]
    means: Float[Array, " means"]


@functools.lru_cache(64)
def plan_of(settings: Settings, dtype: np.dtype) -> Plan:
    """Lays out the grid of means to test, and the allowance for rounding."""
    least, greatest = settings.return_range
    # This counts storing, subtracting and scaling the outcomes, taking off the control and
    # averaging it over tasks, and turning a mean of the grid into an end of the certificate.
    rounding = float(growth(48 + 2 * settings.tasks, dtype)) * (abs(least) + abs(greatest))
    rounding += underflow(dtype)
    rounding += 2 * _TOLERANCE * (greatest - least)
    width = max(greatest - least, rounding)
    steps = np.arange(1 - _STEPS, _STEPS) / _STEPS
    means = steps * np.abs(steps)
    margin = min(settings.margin / width, means[-1])
    # Each mean is tested a little higher, so that rejecting 0, or minus the margin, leaves the
    # certificate's end strictly above it.
    means = np.sort(np.r_[means, -margin, margin]) + 2 * rounding / width
    numbers = settings.return_range, settings.accepted, width, rounding, means
    return Plan._make([np.int32(settings.budget), *(np.asarray(x, dtype) for x in numbers)])


class Bets(NamedTuple):
    """All that a test has learnt. The leading axis is that of the lower and the upper end.

    Attributes:
        control_mean: Encloses the mean of each end's control, or is None without a simulator.
        watchers: Bets that the controls of the real pairs have a lower mean than that.
        violated: For each condition of the test, whether it has been seen to fail.
    """

    gamblers: Gambler
    control_mean: Interval | None
    watchers: Winnings | None
    violated: dict[str, Bool[Array, ""]]

    def noting(self, condition: str, fails: ArrayLike) -> "Bets":
        """Records whether a condition fails. Once it has, no later certificate applies."""
        return self._replace(violated=self.violated | {condition: self.violated[condition] | fails})


class Round(NamedTuple):
    """One pair of trials of each task. The first axis is the current side, then the candidate."""

    outcomes: Float[Array, "2 tasks"]
    is_lost: Bool[np.ndarray, "2 tasks"]
    simulated: Float[Array, "2 tasks"] | None


class State(eqx.Module):
    """Where a sequential test stands. It is a pytree, and `trials.save` writes it to a file.

    Attributes:
        certificate: The interval on the gain, from the trials so far.

    Examples:
        >>> import confbound as cb
        >>> state = cb.trials.sequential(budget=50, return_range=(0, 1)).init()
        >>> int(state.pairs), state.verdict, bool(state.is_over)
        (0, 'cannot tell', False)
    """

    certificate: Certificate
    _bets: Bets
    _settings: Settings = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"State(pairs={self.pairs}, certificate={self.certificate})"

    @property
    def pairs(self) -> Int[Array, "*batch"]:
        """How many pairs of trials there have been."""
        return self.certificate.details["pairs"]

    @property
    def is_over(self) -> Bool[Array, "*batch"]:
        """Whether the budget is spent, or the gain is certified to be above or below `-margin`."""
        found, settings = self.certificate, self._settings
        is_clear = (found.lower > -settings.margin) | (found.upper < -settings.margin)
        return is_clear | (self.pairs + settings.tasks > settings.budget) | ~found.applies

    @property
    def verdict(self) -> str:
        """One of "better", "no worse than the margin", "worse" and "cannot tell".

        It is the first that is certified. With `wins`, "better" and "worse" become "wins more
        often" and "loses more often". This is for people, so it does not work under `jit`.
        """
        return verdict_on(self.certificate, self._settings.margin)


def verdict_on(certificate: Certificate, margin: float) -> str:
    """Sums up a certificate in words, as `State.verdict` describes."""
    lower, upper = float(certificate.lower), float(certificate.upper)
    is_of_wins = certificate.about == "wins"
    if lower > 0:
        return "wins more often" if is_of_wins else "better"
    if lower > -margin:
        return "no worse than the margin"
    if upper < 0:
        return "loses more often" if is_of_wins else "worse"
    return "cannot tell"


def voided(state: State) -> State:
    """Returns the state after an outcome outside the range, from which nothing can be certified."""
    bets = state._bets.noting(RANGE, True)
    certificate = widened(state.certificate, 0, False, {"violated": bets.violated})
    return State(certificate, bets, state._settings)


def initial(
    settings: Settings, dtype: np.dtype, simulations: Float[Array, "runs 2 tasks"] | None
) -> State:
    """Returns the state before any trial."""
    failure = np.asarray((1 - settings.confidence) / 2, dtype)
    certificate, bets = _start(plan_of(settings, dtype), failure, simulations, settings.wins)
    return State(certificate, bets, settings)


@functools.partial(jax.jit, static_argnames="wins")
def _start(
    plan: Plan, failure: Array, simulations: Array | None, wins: bool
) -> tuple[Certificate, Bets]:
    """Sets up both ends' gamblers, each of which may be wrong with probability `failure`."""
    control_mean = watchers = None
    violated = {name: jnp.array(False) for name in (RANGE, ORDER, CONDITIONS)}
    if simulations is not None:
        # The tasks' simulations are not alike, but the means of whole rounds are.
        controls = jax.vmap(_controls, (None, 0), 1)(plan, simulations).mean(-1)
        share = _SIMULATORS_SHARE * failure
        least = jax.vmap(lambda x: Winnings.on(x, len(x)).lower_bound(share))(controls)
        # Each end relies only on its own lower bound. The upper one helps to weigh the control.
        control_mean = Interval(least, -least[::-1])
        watchers = jax.vmap(Winnings.on, (0, None))(jnp.zeros_like(controls[:, :1]), 0)
        violated[RANGE] = jnp.isnan(simulations).any()
        failure -= share
    gamblers = jax.vmap(Gambler.start, (None, 0))(plan.means, jnp.stack([failure, failure]))
    bets = Bets(gamblers, control_mean, watchers, violated)
    return _certificate(plan, bets, wins), bets


@functools.partial(jax.jit, static_argnames="wins")
def played(plan: Plan, bets: Bets, trials: Round, wins: bool) -> tuple[Bets, Certificate]:
    """Bets on one round. An outcome that is outside the range voids the test for good."""
    outcomes, is_lost, simulated = jax.lax.stop_gradient(trials)
    is_valid = ((plan.accepted[0] <= outcomes) & (outcomes <= plan.accepted[1]) | is_lost).all()
    lowest, highest = (jnp.where(is_lost, end, outcomes.clip(*plan.limits)) for end in plan.limits)
    samples = jnp.stack([lowest[1] - highest[0], lowest[0] - highest[1]]) / plan.width
    controls = jnp.zeros_like(samples)
    if simulated is not None:
        controls = _controls(plan, simulated)
        is_valid &= ~jnp.isnan(simulated).any()
        bets = _having_watched(bets, controls)
    play = jax.vmap(Gambler.play, (0, None, None, 0, 0, 0))
    gamblers = play(bets.gamblers, plan.means, plan.budget, samples, controls, bets.control_mean)
    bets = bets._replace(gamblers=select(is_valid, gamblers, bets.gamblers))
    # Ends that have crossed prove that one has missed, which is far likelier if the trials drift.
    bets = bets.noting(RANGE, ~is_valid).noting(ORDER, _lower_bounds(plan, bets).sum() > 0)
    return bets, _certificate(plan, bets, wins)


def _having_watched(bets: Bets, controls: Float[Array, "2 tasks"]) -> Bets:
    """Tests whether the real pairs' controls are lower than the simulations said.

    This can only withhold a certificate, so it needs no share of the chance of failure.
    """
    assert bets.control_mean is not None
    won = jax.vmap(Winnings.on, (0, None))(-controls, controls.shape[1])
    watchers = jax.tree.map(jnp.add, bets.watchers, won)
    alarms = jax.vmap(lambda x, least: x.refutes(-least, _FALSE_ALARM))
    bets = bets.noting(CONDITIONS, alarms(watchers, bets.control_mean.lower).any())
    return bets._replace(watchers=watchers)


def _lower_bounds(plan: Plan, bets: Bets) -> Float[Array, "2"]:
    """Returns the bounds on the scaled gain and on its negative."""
    return jax.vmap(Gambler.lower_bound, (0, None))(bets.gamblers, plan.means)


def _controls(plan: Plan, simulated: Float[Array, "2 tasks"]) -> Float[Array, "2 tasks"]:
    """Returns the simulator's differences for the lower end, and their negatives for the other."""
    current, candidate = simulated
    return (jnp.stack([candidate - current, current - candidate]) / plan.width).clip(-1, 1)


def _certificate(plan: Plan, bets: Bets, wins: bool) -> Certificate:
    """Reads the interval off the gamblers' wealth, in units of return."""
    gamblers = bets.gamblers
    lower, negated = _lower_bounds(plan, bets) * plan.width - plan.rounding
    mean = (gamblers.average[0, 0] - gamblers.average[1, 0]) / 2 * plan.width
    details = {"pairs": gamblers.seen[0], "mean": mean, "violated": bets.violated}
    applies = ~jnp.array(list(bets.violated.values())).any()
    about = "wins" if wins else "log"
    return between_ends(
        lower, -negated, applies=applies, basis="statistical", about=about, details=details
    )

"""A gate between any learner and what is deployed, with one guarantee for the whole run.

The learner proposes candidates as it likes. Each is tested on fresh episodes, with an equal share
of the error probability, so by the union bound all of the run's certificates hold together. That is
true even though a later candidate may depend on earlier verdicts.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from confbound.continuous._episodes._judge import Decision, SimulatorJudge
from confbound.continuous._episodes._sampling import DEFAULT_SAMPLES
from confbound.continuous._system._params import check_alike, copied, either
from confbound.continuous._system._system import System
from confbound.numerics import Certificate, as_count, checked_key, known_true, widened
from confbound.search import Constraint, Cost
from confbound.statistics import failure_probability

# A key that is folded in with this meets none that a learner gets from `split`.
_FOR_JUDGING = 2**31 - 3


class GuardState(NamedTuple):
    """The guard's state, a plain pytree. The docstring of `guard` describes its fields."""

    params: PyTree
    certified: Float[Array, ""]
    attempts: Int[Array, ""]
    updates: Int[Array, ""]
    # A tuple, since orbax cannot save an empty array.
    in_breach: tuple[Bool[Array, ""], ...]
    is_contradicted: Bool[Array, ""]


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """The result of `guard`. Each attempt may be wrong with probability `failure`."""

    judge: SimulatorJudge
    failure: Float[Array, ""]
    attempts: int

    def init(self, params: PyTree) -> GuardState:
        """Checks the starting params, and returns the state before any attempt."""
        self.judge.starting_at(params)
        none = jnp.zeros((), "int32")
        in_breach = (jnp.array(False),) * len(self.judge.constraints)
        return GuardState(copied(params), jnp.zeros(()), none, none, in_breach, jnp.array(False))

    def step(
        self, state: GuardState, candidate: PyTree, key: PRNGKeyArray
    ) -> tuple[GuardState, Certificate]:
        """Tests one candidate, and returns the new state with the candidate's certificate."""
        check_alike("candidate", state.params, candidate)
        judge = self.judge.starting_at(state.params)
        # Each attempt gets fresh episodes, even if the caller reuses a key or shares it with the
        # learner.
        key = jax.random.fold_in(jax.random.fold_in(checked_key(key), _FOR_JUDGING), state.attempts)
        is_spent = state.attempts >= self.attempts
        # No certificate applies at an error probability of 0, so that refuses the candidate.
        failure = jnp.where(is_spent | state.is_contradicted, 0, self.failure)
        decision = judge(state.params, candidate, key, failure)
        certificate = decision.certificate
        # Only the first attempt warns, since the warning is about the start.
        if known_true(state.attempts == 0):
            decision.warn_of_breaches()
        contradictions = list(decision.net.details["violated"].values())
        gain = jnp.where(decision.is_accepted, certificate.lower, 0)
        following = GuardState(
            params=either(decision.is_accepted, candidate, state.params),
            certified=_sum_at_most(state.certified, gain),
            attempts=state.attempts + ~is_spent,
            updates=state.updates + decision.is_accepted,
            in_breach=_still_in_breach(state.in_breach, decision),
            is_contradicted=state.is_contradicted | jnp.array(contradictions).any(),
        )
        # The certificate names these too, as reasons why it does not apply.
        causes = {"attempts": is_spent, "a declaration, earlier": state.is_contradicted}
        violated = certificate.details["violated"] | causes
        return following, widened(certificate, 0, details={"violated": violated})


def guard(
    system: System,
    *,
    attempts: int,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    cost: Cost | None = None,
    constraints: Iterable[Constraint] = (),
    stop_early: bool = True,
) -> Guard:
    """Lets through only those of a learner's candidates that fresh episodes certify.

    With probability `confidence`, every update that it lets through in the whole run gains what
    its certificate says, and meets the constraints. The learner may see the verdicts.

    Args:
        system: The simulator. It must declare a `return_range`, or enough `Constants`.
        attempts: How many candidates it will judge. Each gets an equal share of `1 - confidence`,
            whether it passes or not, and any more are refused.
        samples: The most paired episodes for each attempt.
        horizon: Where episodes are cut off, as in `certify`.
        confidence: The chance that all of the run's certificates hold.
        cost: As in `safe_update`, like `constraints`.
        stop_early: Ends an attempt once the candidate has passed, or has next to no chance left.
            The certified gain is then often far below the true one. Turn this off for the tightest
            figure.

    Returns:
        An object with two pure functions, `init(params) -> state` and
        `step(state, candidate, key) -> (state, certificate)`. The state is a plain pytree:

        - `params`: the last candidate that passed, or the start.
        - `certified`: the sum of the accepted lower ends, so at most the gain since the start.
        - `attempts`, `updates`: how many candidates have been judged, and how many passed.
        - `in_breach`: for each constraint, whether it was seen broken and not since certified.
        - `is_contradicted`: whether an episode has contradicted a declared range or constant.
          Nothing passes after that.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> guard = cb.continuous.guard(room.system, attempts=3, samples=512)
        >>> def attempt(state, heating):
        ...     candidate = room.params | {"policy": jax.numpy.array([heating, 0.0])}
        ...     state, certificate = guard.step(state, candidate, jax.random.key(0))
        ...     return state, certificate.improves
        >>> tried = jax.numpy.array([0.5, 0.1, 0.9])
        >>> state, passed = jax.lax.scan(attempt, guard.init(room.params), tried)
        >>> passed.tolist(), int(state.updates)
        ([True, False, True], 2)
    """
    judge = SimulatorJudge.checked(system, samples, horizon, cost, constraints)
    judge = judge._replace(stop_early=bool(stop_early))
    attempts = as_count("attempts", attempts)
    return Guard(judge, failure_probability(confidence) / attempts, attempts)


def _still_in_breach(earlier: tuple[Array, ...], decision: Decision) -> tuple[Array, ...]:
    """Says for each constraint whether it was seen broken, and has not been certified since."""
    if decision.compliance is None:
        return ()
    margins, breaches, _ = decision.compliance
    is_mended = decision.is_accepted & (margins >= 0)
    return tuple((jnp.array(earlier) | (breaches > 0)) & ~is_mended)


def _sum_at_most(total: Array, gain: Array) -> Array:
    """Adds a gain to the total in its dtype, rounding down so that it stays a lower bound."""
    rounded = (total + gain).astype(total.dtype)
    return jnp.where(gain == 0, total, jnp.nextafter(rounded, -jnp.inf))

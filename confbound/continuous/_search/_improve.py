"""Certified updates on a simulator: anything may propose a candidate, and fresh episodes decide.

Each attempt searches with one key and is judged with another, so the candidate is independent of
the episodes that judge it. In `improve`, attempt k may be wrong with probability δ/(k(k + 1)).
These add up to at most δ, however long the run is.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import without_idle_numbers
from confbound.continuous._episodes._judge import Bound, Decision, SimulatorJudge
from confbound.continuous._episodes._sampling import DEFAULT_SAMPLES
from confbound.continuous._search._outcome import estimated_return, with_explanation
from confbound.continuous._search._race import LONGEST_STEP, Racer, settled
from confbound.continuous._system._params import check_alike, copied, either
from confbound.continuous._system._system import System
from confbound.numerics import (
    Certificate,
    as_function,
    checked_certificate,
    checked_key,
    violated_names,
)
from confbound.search import (
    Ascent,
    Constraint,
    Cost,
    Improvement,
    Run,
    Verdict,
    check_stopping_rule,
    search,
)
from confbound.statistics import failure_probability

if TYPE_CHECKING:
    import optax

Learner = Callable[[PyTree, PRNGKeyArray], PyTree]

# The run ends after this many refused candidates in a row.
_PATIENCE = 3
_DEFAULT_STEPS = 20


def safe_update(
    system: System,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    optimizer: "optax.GradientTransformation | None" = None,
    steps: int = _DEFAULT_STEPS,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    cost: Cost | None = None,
    constraints: Iterable[Constraint] = (),
    bound: Bound | None = None,
    judge: Literal["episodes", "bound"] = "episodes",
    estimate: bool = False,
) -> tuple[PyTree, Certificate]:
    """Searches for one candidate, and moves only if fresh episodes certify it.

    It is pure, so it works under `jit`, `vmap` and `lax.scan`. Over several calls the chances of
    failure add up, so give each of n calls a confidence of 1 - δ/n, and a key of its own.

    Args:
        system: The simulator. It must declare a `return_range` or enough `Constants`, unless you
            ask for an `estimate` or have a bound judge.
        params: The policy and configuration, as any pytree.
        key: A random key that played no part in choosing `params`.
        samples: The paired episodes of the certificate.
        horizon: Where episodes are cut off, as in `certify`.
        confidence: The chance that the interval, the margins and the breaches all hold.
        optimizer: An optax optimiser, which turns gradients into directions. The step size is
            searched for. By default it is Adam for a `bound`, and else the plain gradient.
        steps: The most search steps.
        trainable: Booleans in the shape of `params`, or a predicate on leaves, that say which
            floating arrays may change. By default it is the system's `trainable`, or else all of
            them, less running statistics and the arrays that a gymnax environment came with. A
            Python float that it selects is an error, unless that is in an Equinox module or in an
            environment's configuration.
        project: Maps params to the nearest that are allowed, after every step.
        cost: A differentiable function from params to one number, in units of return. The
            certificate is then on the gain less the rise in cost.
        constraints: Each must be certified for the new params, and the search steers along them,
            so no `optimizer` can be given. If `params` are certified to break one, a step that
            certifiably reduces the breach is taken, even if it lowers the return.
        bound: `continuous.coupled`, or any `(system, params, new_params, key) -> Certificate` with
            a gradient. The search then maximises its lower end, from a start that meets any
            constraints. Set its options with `functools.partial`. It gets any `horizon`.
        judge: With "bound", the bound on a fresh key judges in place of paired episodes, and gets
            the `confidence`. The update then has the bound's basis.
        estimate: Has paired episodes judge by a normal approximation, as in `certify`. An update
            on such a basis may be harmful, so its certificate never `improves`.

    Returns:
        The new params and their certificate. The params are unchanged unless its lower end is
        positive, or the step reduces a breach. With constraints, it has a `compliance`, whose
        margins are the candidate's, even if that was refused.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> frugal = cb.Constraint(lambda s, a, s_next: -a[0], -5.0, return_range=(-10, 0))
        >>> params, certificate = cb.continuous.safe_update(
        ...     room.system, room.params, jax.random.key(0), samples=1024, constraints=[frugal]
        ... )
        >>> bool(certificate.improves), bool(certificate.compliance.margins[0] > 0)
        (True, True)
    """
    bound = _with_horizon(bound, horizon)
    update_judge = SimulatorJudge.checked(
        system, samples, horizon, cost, constraints, estimate=estimate
    )
    update_judge = update_judge.by(judge, bound).starting_at(params)
    failure = failure_probability(confidence)
    ascent = Ascent(optimizer, steps, trainable, project, LONGEST_STEP)
    params, ascent = settled(update_judge, params, ascent)
    search_key, test_key = jax.random.split(checked_key(key))
    candidate = Racer(update_judge, params, ascent, bound)(params, search_key, failure)
    decision = update_judge(params, candidate, test_key, failure)
    decision.warn_of_breaches()
    return either(decision.is_accepted, candidate, params), decision.certificate


class _Iterate(NamedTuple):
    """Params, with the decision that led to them. An unconstrained start has none."""

    params: PyTree
    decision: Decision | None


def improve(
    system: System,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    optimizer: "optax.GradientTransformation | None" = None,
    max_updates: int = 30,
    tolerance: float = 1e-4,
    steps: int = _DEFAULT_STEPS,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    callback: Callable[[Improvement], object] | None = None,
    propose: Learner | None = None,
    cost: Cost | None = None,
    constraints: Iterable[Constraint] = (),
    bound: Bound | None = None,
    judge: Literal["episodes", "bound"] = "episodes",
    estimate: bool = False,
) -> Improvement:
    """Repeats the search and the test of `safe_update`, in a Python loop, until nothing passes.

    By default, gradients through the simulator are raced against an evolution strategy, which
    perturbs the params and searches for its own scale. Three refusals in a row end the run. Its
    `reason` is then "could not certify" if one of them looked better, and "converged" if none did,
    which may be a local optimum. It is "the bound does not apply" if an episode contradicted what
    was declared, or gave NaN. Refusals that leave it short of a constraint give "could not
    certify" too.

    Args:
        system: The simulator, which must declare what `safe_update` needs.
        params: The policy and configuration to start from, as any pytree.
        key: A random key. Each search and each certificate gets one of its own from it.
        samples: The paired episodes of each certificate.
        horizon: Where episodes are cut off, as in `certify`.
        confidence: The chance that all of the run's certificates hold. Attempt k, refused or not,
            may fail with chance (1 - confidence)/(k(k + 1)).
        optimizer: As in `safe_update`, like `steps`, `trainable`, `project`, `cost`,
            `constraints`, `bound`, `judge` and `estimate`. With constraints, attempt 1 judges the
            start.
        max_updates: The most updates to make.
        tolerance: A gain is refused unless it is above this share of what has been certified.
        callback: Called with the `Improvement` so far, at the start and after each update.
        propose: A learner of your own, `propose(params, key) -> params`, in plain Python. It gets
            the last certified params, and a key that no certificate uses. It may change anything,
            unless you give `trainable` or `project`.

    Returns:
        An `Improvement`, whose `pair` and `policy_gap` are None. Its `returns` are estimates, from
        episodes that play no part in any decision. `refused` is the best of the certificates that
        ended the run, and `samples_needed` says about how many samples would have passed it.
        If an estimate judged, its claims are in `certificates`, and `certified` is `-inf`.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> def warmer(params, key):
        ...     return params | {"policy": params["policy"].at[0].add(0.1)}
        >>> key = jax.random.key(0)
        >>> result = cb.continuous.improve(
        ...     room.system, room.params, key, propose=warmer, max_updates=2
        ... )
        >>> len(result.certified), result.reason
        (2, 'reached max_updates')
    """
    check_stopping_rule(max_updates, tolerance)
    if propose is not None and bound is not None and judge != "bound":
        raise ValueError("With propose, a bound has nothing to do unless it is the judge.")
    bound = _with_horizon(bound, horizon)
    update_judge = SimulatorJudge.checked(
        system, samples, horizon, cost, constraints, estimate=estimate
    )
    update_judge = update_judge.by(judge, bound).starting_at(params)
    failure = failure_probability(confidence)
    ascent = Ascent(optimizer, steps, trainable, project, LONGEST_STEP)
    if propose is None:
        params, ascent = settled(update_judge, params, ascent)
        learner = Racer(update_judge, params, ascent, bound)
    else:
        learner = _constrained(propose, ascent, system)
    return_key, attempt_key = jax.random.split(checked_key(key))
    basis = update_judge.sampling.basis
    # A certificate on the start against itself shows at once if none can apply there.
    at_start = None
    if bound is not None:
        at_start = checked_certificate(bound(system, params, params, return_key))
        basis = basis if update_judge.bound is None else at_start.basis
    attempts = itertools.count(1)
    shares: list[Array] = []
    returns: list[float] = []
    margins: list[Array] = []

    def next_keys() -> PRNGKeyArray:
        """Records a new attempt's error probability, and returns keys to search and to judge."""
        count = next(attempts)
        shares.append(failure / (count * (count + 1)))
        return jax.random.split(jax.random.fold_in(attempt_key, count))

    def attempt(current: _Iterate, negligible: float) -> Iterator[tuple[PyTree, PRNGKeyArray]]:
        search_key, test_key = next_keys()
        yield learner(current.params, search_key, shares[-1]), test_key

    def verdict(current: _Iterate, attempt: tuple[PyTree, Any], negligible: float) -> Verdict:
        candidate, test_key = attempt
        decision = update_judge(current.params, candidate, test_key, shares[-1])
        gain = float(decision.net.lower) if decision.is_allowed else -np.inf
        repairs = bool(decision.compliance and decision.compliance.repairs)
        halt = "the bound does not apply" if violated_names(decision.net) else None
        reached = _Iterate(candidate, decision)
        passes = repairs or gain > negligible
        return Verdict(reached, decision.net, gain, is_final=passes, halt=halt, repairs=repairs)

    def report(run: Run) -> Improvement:
        history = np.array(returns), np.array(run.certified)
        return Improvement(
            run.point.params,
            None,
            *history,
            run.reason,
            basis,
            refused=run.refused[-1].reached.decision.certificate if run.refused else None,
            margins=np.array(margins) if update_judge.constraints else None,
            certificates=run.certificates,
        )

    def record(run: Run) -> None:
        """Estimates the return that the run has reached, and calls the user's callback."""
        gross = estimated_return(system, run.point.params, return_key, update_judge.sampling)
        returns.append(float(gross) - float(update_judge.price.cost(run.point.params)))
        if update_judge.constraints:
            margins.append(run.point.decision.compliance.margins)
        if callback is not None:
            callback(report(run))

    start = _Iterate(params, None)
    if update_judge.constraints:
        decision = update_judge(params, params, next_keys()[1], shares[-1])
        decision.warn_of_breaches()
        start = _Iterate(params, decision)
        if violated_names(decision.net):
            at_start = decision.net
    if at_start is not None and not at_start.applies:
        record(Run(start))
        result = report(Run(start, reason="the bound does not apply"))
        return dataclasses.replace(result, refused=at_start)
    stopping_rule = {"max_updates": max_updates, "tolerance": tolerance}
    run = search(start, [attempt] * _PATIENCE, verdict, callback=record, **stopping_rule)
    if run.reason != "converged" or update_judge.bound is not None:
        return report(run)
    if margins and (margins[-1] < 0).any():
        return report(run._replace(reason="could not certify"))
    share_for_gain = shares[-1] / (1 + len(update_judge.constraints))
    return with_explanation(report(run), run, tolerance * run.gained, share_for_gain)


def _with_horizon(bound: Bound | None, horizon: int | None) -> Bound | None:
    """Returns the user's bound, if there is one, with their `horizon` passed on to it."""
    return None if bound is None else _BoundWithHorizon(as_function("bound", bound), horizon)


class _BoundWithHorizon(eqx.Module):
    """Like `functools.partial`, except that equal ones share a compilation."""

    bound: Bound
    horizon: int | None

    def __call__(self, *arguments: Any, **options: Any) -> Certificate:
        if self.horizon is not None:
            options["horizon"] = self.horizon
        return self.bound(*arguments, **options)


def _constrained(propose: Learner, ascent: Ascent, system: System) -> Callable[..., PyTree]:
    """Wraps the user's learner, holding it to `trainable` and `project` if either was given."""
    if not callable(propose):
        raise ValueError(f"propose must be a function (params, key), not {type(propose).__name__}.")

    def checked(params: PyTree, key: PRNGKeyArray, failure: Array) -> PyTree:
        candidate = propose(copied(params), key)
        check_alike("The result of propose", params, candidate)
        candidate = copied(candidate)
        if ascent.trainable is None and ascent.project is None:
            return candidate
        return without_idle_numbers(ascent, system, params).constrain(candidate, params)

    return checked

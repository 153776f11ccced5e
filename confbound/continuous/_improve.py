"""Certified updates from a simulator: anything may propose, and fresh episodes decide.

Nothing that a proposer does is certified, so it may use its own episodes as it likes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._adapters import default_trainable
from confbound.continuous._certify import DEFAULT_SAMPLES, answer, checked_sampling, posed
from confbound.continuous._limits import basis_of
from confbound.continuous._params import (
    Stack,
    check_alike,
    check_params,
    mask_of,
    named_leaves,
    with_traced_floats,
)
from confbound.continuous._sampling import Sampling, returns_of
from confbound.continuous._simulator import Program, Simulator, trace
from confbound.continuous._system import System, declared_constants, horizon_for
from confbound.numerics import checked_key, finite_or_zero, violated_names
from confbound.search import (
    Ascent,
    Height,
    Improvement,
    Run,
    Verdict,
    ascend,
    check_stopping_rule,
    search,
    search_sizes,
)
from confbound.statistics import failure_probability, samples_needed

if TYPE_CHECKING:
    import optax

Learner = Callable[[PyTree, PRNGKeyArray], PyTree]
Flat = Float[Array, " trained"]

# The run ends after this many refused candidates in a row.
_PATIENCE = 3
# Steps that suit logits would throw a controller into saturation, where no gradient leads back.
_LONGEST_STEP = 1 / 16
# A search leaves out this share of the return. It only has to rank candidates.
_SEARCH_NEGLECTS = 0.005
# A refused candidate looks better if its mean gain is this many standard errors above 0.
_PROMISING = 2
# Perturbations take long steps, which can saturate a controller. So this share of their gain wins.
_HEAD_START = 0.5
_GRADIENT_EPISODES = 256
_RACE_EPISODES = 512
# Perturbations come in opposite pairs, at each of these multiples of the present scale.
_SCALES = np.repeat([0.4, 1.0, 2.5], 24)
_EPISODES_PER_PERTURBATION = 2
# Steps are tried at these multiples of the scale, each on so many shared episodes.
_STEP_SIZES = (0.0, 0.1, 0.25, 0.6, 1.5)
_EPISODES_PER_STEP = 48
# What the scale is multiplied by when each of them wins.
_SCALE_FACTORS = (0.85, 0.95, 1.05, 1.2, 1.4)
_FIRST_SCALE = 0.1
_SCALE_LIMITS = (1e-6, 100.0)


def improve(
    system: System,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    critic: Callable[[Any], Any] | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_updates: int = 30,
    tolerance: float = 1e-4,
    steps: int = 20,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    callback: Callable[[Improvement], object] | None = None,
    propose: Learner | None = None,
) -> Improvement:
    """Searches for candidates, and takes each one that fresh episodes certify.

    By default, gradients through the simulator are raced against an evolution strategy, which
    perturbs the params and searches for its own scale. Three refusals in a row end the run. Its
    `reason` is then "could not certify" if one of them looked better, and "converged" if none did,
    which may be a local optimum. It is "the bound does not apply" if an episode contradicted what
    was declared, or gave NaN.

    Args:
        system: The simulator.
        params: The policy and configuration to start from, as any pytree.
        key: A random key. Each search and each certificate gets one of its own from it.
        samples: The paired episodes of each certificate.
        horizon: Where episodes are cut off, as in `certify`.
        confidence: The chance that all of the run's certificates hold. Attempt k, refused or not,
            may fail with chance (1 - confidence)/(k(k + 1)).
        critic: Not used, since whole episodes need none.
        optimizer: An optax optimiser, which turns gradients into directions. The step size is
            searched for. By default the gradients are used as they are.
        max_updates: The most updates to make.
        tolerance: A gain is refused unless it is above this share of what has been certified.
        steps: The most search steps in one attempt.
        trainable: Booleans in the shape of `params`, or a predicate on leaves, that say which
            floating arrays may change. By default it is the system's `trainable`, or else all of
            them, less Flax's batch statistics and the arrays that a gymnax environment came with.
        project: Maps params to the nearest that are allowed, after every step.
        callback: Called with the `Improvement` so far, at the start and after each update.
        propose: A learner of your own, `propose(params, key) -> params`, in plain Python. It gets
            the last certified params, and a key that no certificate uses. It may change anything,
            unless you give `trainable` or `project`.

    Returns:
        An `Improvement`, whose `pair` and `policy_gap` are None. Its `returns` are estimates, from
        episodes that play no part in any decision. `refused` is the best of the certificates that
        ended the run, and `samples_needed` says about how many samples would have passed it.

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
    sampling = checked_sampling(system, samples, horizon, critic)
    failure = failure_probability(confidence)
    check_params("params", params, params)
    ascent = Ascent(optimizer, steps, trainable, project, _LONGEST_STEP)
    if propose is None:
        params, ascent = _settled(system, params, ascent)
        learner = _Racer(system, params, ascent, sampling)
    else:
        learner = _constrained(propose, ascent)
    return_key, attempt_key = jax.random.split(checked_key(key))
    declared = eqx.filter_eval_shape(declared_constants, system.constants, params, params, float)
    attempts = itertools.count(1)
    shares: list[Array] = []
    returns: list[float] = []

    def attempt(params: PyTree, negligible: float) -> Iterator[tuple[PyTree, PRNGKeyArray, Array]]:
        """A candidate, with the key that will judge it and its share of the failure probability."""
        count = next(attempts)
        search_key, test_key = jax.random.split(jax.random.fold_in(attempt_key, count))
        shares.append(failure / (count * (count + 1)))
        yield learner(params, search_key), test_key, shares[-1]

    def judge(params: PyTree, attempt: tuple[PyTree, Any, Array], negligible: float) -> Verdict:
        candidate, test_key, share = attempt
        question = posed(system, sampling, params, Stack.of_shared(candidate))
        certificate = answer(question, test_key, share)
        gain = float(certificate.lower)
        halt = "the bound does not apply" if violated_names(certificate) else None
        return Verdict(candidate, certificate, gain, is_final=gain > negligible, halt=halt)

    def report(run: Run) -> Improvement:
        history = np.array(returns), np.array(run.certified)
        refused = run.refused[-1].certificate if run.refused else None
        basis = basis_of(system, declared)
        return Improvement(run.point, None, *history, run.reason, basis, refused=refused)

    def record(run: Run) -> None:
        simulator, params = with_traced_floats(_simulated, system, run.point)
        returns.append(float(_mean_return(simulator, params, return_key, sampling)))
        if callback is not None:
            callback(report(run))

    stopping_rule = {"max_updates": max_updates, "tolerance": tolerance}
    run = search(params, [attempt] * _PATIENCE, judge, callback=record, **stopping_rule)
    if run.reason != "converged":
        return report(run)
    return _explained(report(run), run, tolerance * sum(run.certified), float(shares[-1]))


def _explained(result: Improvement, run: Run, negligible: float, failure: float) -> Improvement:
    """Tells a gain that was too small to certify from none."""
    applying = [verdict.certificate for verdict in run.refused if verdict.certificate.applies]
    best = max(applying, key=lambda certificate: float(certificate.details["mean"]))
    mean, spread, limit, samples = (
        float(best.details[name]) for name in ("mean", "spread", "limit", "samples")
    )
    result = dataclasses.replace(result, refused=best)
    if mean - _PROMISING * spread / samples**0.5 <= negligible:
        return result
    needed = max(samples_needed(mean - negligible, spread, limit, failure / 2), 1.5 * samples)
    rounded = int(float(f"{needed:.2g}"))
    return dataclasses.replace(result, reason="could not certify", samples_needed=rounded)


def _simulated(system: System, params: PyTree) -> tuple[Simulator, PyTree]:
    return Simulator(system, params), params


@eqx.filter_jit
def _mean_return(
    simulator: Simulator, params: PyTree, key: PRNGKeyArray, sampling: Sampling
) -> Array:
    horizon = max(sampling.horizon or 1, simulator.system.default_horizon or 1)

    def one_round(keys: PRNGKeyArray) -> Array:
        return returns_of(simulator, Stack.of_one(params), keys, horizon).mean()

    keys = jax.random.split(key, (sampling.rounds, sampling.per_round))
    return jnp.mean(jax.lax.map(one_round, keys))


def _constrained(propose: Learner, ascent: Ascent) -> Learner:
    """The user's learner, held to `trainable` and `project` if either was given."""
    if not callable(propose):
        raise ValueError(f"propose must be a function (params, key), not {type(propose).__name__}.")

    def checked(params: PyTree, key: PRNGKeyArray) -> PyTree:
        # A copy of the containers and modules, since a learner may update them in place.
        candidate = propose(jax.tree.map(_copied, params), key)
        check_alike("The result of propose", params, candidate)
        candidate = jax.tree.map(_copied, candidate)
        unconstrained = ascent.trainable is None and ascent.project is None
        return candidate if unconstrained else ascent.constrain(candidate, params)

    return checked


def _copied(leaf: Any) -> Any:
    return leaf.copy() if eqx.is_array(leaf) else leaf


def _settled(system: System, params: PyTree, ascent: Ascent) -> tuple[PyTree, Ascent]:
    """Fixes which leaves are trained, before tracing makes arrays of the Python floats too."""
    if ascent.trainable is None:
        ascent = dataclasses.replace(ascent, trainable=default_trainable(system, params))
    free, fixed = ascent.partition(params)
    # No step leads away from an infinity.
    check_params("params", free, jax.tree.map(np.zeros_like, free))
    mask = mask_of(params, named_leaves(free))
    optimizer = ascent.optimizer or _plain_gradient()
    ascent = dataclasses.replace(ascent, trainable=mask, optimizer=optimizer)
    return eqx.combine(free, fixed), ascent


@functools.cache
def _plain_gradient() -> "optax.GradientTransformation":
    """Adam would keep pushing a parameter whose gradient is fading, until it saturates."""
    import optax

    return optax.sgd(1.0)


class _Landscape(eqx.Module):
    """The return near some params, as a function of their trained leaves in one vector.

    Attributes:
        projection: The program of `ascent.project`, so that a change to it is compiled again.
    """

    simulator: Simulator
    params: PyTree
    ascent: Ascent
    horizon: int = eqx.field(static=True)
    projection: Program | None = eqx.field(static=True)

    def flat(self, params: PyTree) -> Flat:
        return ravel_pytree(self.ascent.partition(params)[0])[0]

    def leaves(self, point: Flat) -> PyTree:
        return ravel_pytree(self.ascent.partition(self.params)[0])[1](point)

    def at(self, point: Flat) -> PyTree:
        return eqx.combine(self.leaves(point), self.params)

    def projected(self, point: Flat) -> Flat:
        return self.flat(self.ascent.constrain(self.at(point), self.params))

    def returns(self, points: Float[Array, "K trained"], keys: PRNGKeyArray) -> Float[Array, "K E"]:
        stack = Stack(jax.vmap(self.leaves)(points), self.ascent.partition(self.params)[1])
        return returns_of(self.simulator, stack, keys, self.horizon)


class _Memory(NamedTuple):
    """What one race hands on to the next.

    Attributes:
        resume: Where to go on from if its candidate is refused, so that small gains add up.
        scale: The size of perturbations.
    """

    resume: Flat
    scale: Float[Array, ""]
    prefers_gradient: Bool[Array, ""]


class _Racer:
    """The default learner, which keeps the memory of `_race` from one attempt to the next."""

    def __init__(self, system: System, params: PyTree, ascent: Ascent, sampling: Sampling) -> None:
        per_step = 1 - float(system.discount)
        horizon = sampling.horizon or horizon_for(system, _SEARCH_NEGLECTS / (per_step or 1)) or 1

        def survey(system: System, params: PyTree) -> _Landscape:
            project = ascent.project
            projection = project and trace(lambda _, params: project(params), None, params)[0]
            return _Landscape(Simulator(system, params), params, ascent, horizon, projection)

        self._survey = functools.partial(with_traced_floats, survey, system)
        landscape = self._survey(params)
        start = landscape.flat(params)
        self._has_gradient = system.differentiable and _has_gradient(landscape, start)
        self._memory = _Memory(start, jnp.array(_FIRST_SCALE, start.dtype), jnp.array(False))
        self._params = params

    def __call__(self, params: PyTree, key: PRNGKeyArray) -> PyTree:
        refused = jnp.array(params is self._params)
        self._params = params
        landscape = self._survey(params)
        free, self._memory = _race(landscape, self._memory, refused, key, self._has_gradient)
        return eqx.combine(free, params)


def _has_gradient(landscape: _Landscape, start: Flat) -> bool:
    """JAX cannot differentiate backwards through a while loop or a callback."""

    def worth(point: Flat) -> Array:
        return landscape.returns(point[None], jax.random.key(0)[None]).sum()

    try:
        jax.eval_shape(jax.grad(worth), start)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


@eqx.filter_jit
def _race(
    landscape: _Landscape, memory: _Memory, refused: Array, key: PRNGKeyArray, has_gradient: bool
) -> tuple[PyTree, _Memory]:
    """The trained leaves of a candidate, from gradients or from perturbations.

    A gradient through a simulator can be exact or misleading, and only a trial tells which. So
    both methods run at the start and after a refusal, and otherwise only the last winner does.
    """
    race_key, search_key = jax.random.split(key)
    here = landscape.flat(landscape.params)
    start = jnp.where(refused, memory.resume, here)
    perturbed, scale = jax.lax.cond(
        refused | ~memory.prefers_gradient,
        lambda: _by_perturbation(landscape, start, memory.scale, search_key),
        lambda: (start, memory.scale),
    )
    points = jnp.stack([here, perturbed])
    if has_gradient:
        climb = functools.partial(_along_gradient, landscape, start, search_key)
        climbed = jax.lax.cond(refused | memory.prefers_gradient, climb, lambda: start)
        points = jnp.vstack([points, climbed])
    worths = _mean(landscape.returns(points, jax.random.split(race_key, _RACE_EPISODES)))
    gains = worths - worths[0]
    keeps_up = has_gradient & (gains[-1] >= _HEAD_START * gains[1])
    prefers_gradient = jnp.where(refused, keeps_up, memory.prefers_gradient)
    winner = 1 + prefers_gradient
    resume = jnp.where(gains[winner] > 0, points[winner], here)
    return landscape.leaves(points[winner]), _Memory(resume, scale, prefers_gradient)


def _along_gradient(landscape: _Landscape, start: Flat, key: PRNGKeyArray) -> Flat:
    """Climbs the mean return of some fixed episodes, by differentiating through the simulator."""
    keys = jax.random.split(key, _GRADIENT_EPISODES)
    baseline = _mean(landscape.returns(start[None], keys))[0]

    def gain(params: PyTree) -> Height:
        point = landscape.flat(params)
        return Height(_mean(landscape.returns(point[None], keys))[0] - baseline)

    return landscape.flat(ascend(gain, landscape.at(start), landscape.ascent)[0])


def _by_perturbation(
    landscape: _Landscape, start: Flat, scale: Array, key: PRNGKeyArray
) -> tuple[Flat, Array]:
    """An evolution strategy, which needs no gradient and searches for its own scale.

    Each step tries perturbations of three sizes. The differences between opposite ones give a
    direction, and a search on fresh episodes gives the length, which the scale then follows.
    """
    multiples = jnp.asarray(_SCALES, start.dtype)

    def step(index: Array, state: tuple[Flat, Array]) -> tuple[Flat, Array]:
        point, scale = state
        noise_key, trial_key, line_key = jax.random.split(jax.random.fold_in(key, index), 3)
        noise = jax.random.normal(noise_key, (len(multiples), len(point)), point.dtype)
        shifts = scale * multiples[:, None] * noise
        keys = jax.random.split(trial_key, (len(multiples), _EPISODES_PER_PERTURBATION))
        trials = jax.vmap(landscape.projected)(jnp.concatenate([point + shifts, point - shifts]))
        ahead, behind = jnp.split(_mean(landscape.returns(trials, jnp.tile(keys, (2, 1)))), 2)
        direction = _unit(((ahead - behind) / jnp.sqrt(multiples)).astype(point.dtype) @ noise)
        line_keys = jax.random.split(line_key, _EPISODES_PER_STEP)

        def attempt(size: Array, _: Any) -> tuple[Array, Flat]:
            moved = landscape.projected(point + size * direction)
            return landscape.returns(moved[None], line_keys).mean(), moved

        sizes = scale * jnp.array(_STEP_SIZES, point.dtype)
        unbeaten = jnp.array(-jnp.inf, ahead.dtype), point
        found = search_sizes(attempt, sizes, unbeaten, lambda trial, best: trial[0] > best[0])
        # The scale grows while perturbations change nothing or long steps win, and else shrinks.
        factor = jnp.array(_SCALE_FACTORS, scale.dtype)[jnp.maximum(found.rung, 0)]
        factor = jnp.where((ahead == behind).mean() > 0.9, 2, factor)
        return found.trial[1], jnp.clip(scale * factor, *_SCALE_LIMITS)

    return jax.lax.fori_loop(0, landscape.ascent.steps, step, (start, scale))


def _mean(returns: Float[Array, "K E"]) -> Float[Array, " K"]:
    """An episode that gives NaN counts as the worst."""
    worst = jnp.where(jnp.isfinite(returns), returns, jnp.inf).min()
    return jnp.where(jnp.isfinite(returns), returns, finite_or_zero(worst) - 1).mean(1)


def _unit(direction: Flat) -> Flat:
    """Scaled to a root mean square of 1, like a perturbation."""
    largest = jnp.abs(direction).max()
    direction /= jnp.where(largest > 0, largest, 1)
    return direction * math.sqrt(len(direction)) / jnp.maximum(jnp.linalg.norm(direction), 1)

"""Certified updates from a simulator: anything may propose, and fresh episodes decide."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._adapters import default_trainable
from confbound.continuous._certify import DEFAULT_SAMPLES, answer, checked_sampling, posed
from confbound.continuous._limits import has_guarantee
from confbound.continuous._params import (
    Stack,
    check_alike,
    check_params,
    with_traced_floats,
)
from confbound.continuous._proposers import Searcher
from confbound.continuous._sampling import Sampling, returns_of
from confbound.continuous._simulator import Simulator
from confbound.continuous._system import System, declared_constants, horizon_for
from confbound.numerics import Certificate, checked_key, violated_names
from confbound.search import Ascent, Improvement, Reason, check_stopping_rule
from confbound.statistics import failure_probability, samples_needed

# The run ends after this many refused candidates in a row.
_PATIENCE = 3
# Steps that suit logits would throw a controller into saturation, where no gradient leads back.
_LONGEST_STEP = 1 / 16
# Adam would keep pushing a parameter whose gradient is fading, into the same saturation.
_GRADIENT = optax.sgd(1.0)
# A search leaves out this share of the return. It only has to rank candidates.
_SEARCH_NEGLECTS = 0.005
# A refused candidate looks better if its mean gain is this many standard errors above 0.
_PROMISING = 2


def improve(
    system: System,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    critic: Callable[[Any], Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_updates: int = 30,
    tolerance: float = 1e-4,
    steps: int = 20,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    callback: Callable[[Improvement], object] | None = None,
    propose: Callable[[PyTree, PRNGKeyArray], PyTree] | None = None,
) -> Improvement:
    """Searches for candidates, and takes each one that fresh episodes certify.

    `confidence` covers the whole run: attempt k may fail with chance (1 - confidence)/(k(k + 1)).
    It ends after three refusals in a row. The reason is then "could not certify" if one of them
    looked better, and "converged" if no better candidate was found. `refused` is that certificate,
    and `samples_needed` says about how many samples would have passed it.

    `certify` documents the sampling options, and `confbound.improve` the others. `returns` are
    estimates, from episodes that play no part in any decision.

    Args:
        optimizer: Turns gradients through the simulator into directions. By default they are used
            as they are.
        propose: A learner of your own, `propose(params, key) -> params`, in plain Python. It gets
            the last certified params, and a key that no certificate uses. By default, gradients
            through the simulator are raced against an evolution strategy.
    """
    check_stopping_rule(max_updates, tolerance)
    sampling = checked_sampling(system, samples, horizon, critic)
    failure = failure_probability(confidence)
    check_params("params", params, params)
    if trainable is None and propose is None:
        trainable = default_trainable(system, params)
    ascent = Ascent(optimizer or _GRADIENT, steps, trainable, project, _LONGEST_STEP)
    if propose is None:
        free, fixed = ascent.partition(params)
        # No step leads away from an infinity.
        check_params("params", free, optax.tree.zeros_like(free))
        params = eqx.combine(free, fixed)
        propose = Searcher(system, ascent, _search_horizon(system, sampling))
    propose = _constrained(propose, ascent)
    return_key, attempt_key = jax.random.split(checked_key(key))
    declared = eqx.filter_eval_shape(declared_constants, system.constants, params, params, float)
    basis = "statistical" if has_guarantee(system, declared) else "estimated"
    returns: list[float] = []
    certified: list[float] = []
    attempts = itertools.count(1)

    def report(reason: Reason, **refusal: Any) -> Improvement:
        history = np.array(returns), np.array(certified)
        return Improvement(params, None, *history, reason, basis, **refusal)

    while True:
        returns.append(_estimate_return(system, params, return_key, sampling))
        if callback is not None:
            callback(report("in progress"))
        if len(certified) == max_updates:
            return report("reached max_updates")
        negligible = tolerance * sum(certified)
        refusals = []
        share = failure
        for count in itertools.islice(attempts, _PATIENCE):
            search_key, test_key = jax.random.split(jax.random.fold_in(attempt_key, count))
            share = failure / (count * (count + 1))
            candidate = propose(params, search_key)
            certificate = answer(
                posed(system, sampling, params, Stack.of_shared(candidate)), test_key, share
            )
            if violated_names(certificate):
                return report("the bound does not apply", refused=certificate)
            if certificate.lower > negligible:
                params = candidate
                certified.append(float(certificate.lower))
                break
            refusals.append(certificate)
        else:
            reason, refusal = _verdict(refusals, negligible, float(share))
            return report(reason, **refusal)


def _constrained(
    propose: Callable[[PyTree, PRNGKeyArray], PyTree], ascent: Ascent
) -> Callable[[PyTree, PRNGKeyArray], PyTree]:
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


def _verdict(
    refusals: list[Certificate], negligible: float, failure: float
) -> tuple[Reason, dict[str, Any]]:
    applying = [certificate for certificate in refusals if certificate.applies]
    if not applying:
        return "the bound does not apply", {"refused": refusals[-1]}
    best = max(applying, key=lambda certificate: float(certificate.details["mean"]))
    mean, spread, limit, samples = (
        float(best.details[name]) for name in ("mean", "spread", "limit", "samples")
    )
    if mean - _PROMISING * spread / samples**0.5 <= negligible:
        return "converged", {"refused": best}
    needed = max(samples_needed(mean - negligible, spread, limit, failure / 2), 1.5 * samples)
    return "could not certify", {"refused": best, "samples_needed": int(float(f"{needed:.2g}"))}


def _search_horizon(system: System, sampling: Sampling) -> int:
    per_step = 1 - float(system.discount)
    return sampling.horizon or horizon_for(system, _SEARCH_NEGLECTS / (per_step or 1)) or 1


def _estimate_return(
    system: System, params: PyTree, key: PRNGKeyArray, sampling: Sampling
) -> float:
    def run(system: System, params: PyTree) -> Array:
        return _mean_return(Simulator(system, params), params, key, sampling)

    return float(with_traced_floats(run, system, params))


@eqx.filter_jit
def _mean_return(
    simulator: Simulator, params: PyTree, key: PRNGKeyArray, sampling: Sampling
) -> Array:
    horizon = max(sampling.horizon or 1, simulator.system.default_horizon or 1)

    def one_round(keys: PRNGKeyArray) -> Array:
        return returns_of(simulator, Stack.of_one(params), keys, horizon).mean()

    keys = jax.random.split(key, (sampling.rounds, sampling.per_round))
    return jnp.mean(jax.lax.map(one_round, keys))

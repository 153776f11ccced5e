"""What a run on a simulator reports besides its certificates: its returns, and why it stopped.

These are estimates, and no decision of the run depends on them.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._episodes._rollouts import returns_of
from confbound.continuous._episodes._sampling import Sampling
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._stack import Stack
from confbound.continuous._system._system import System
from confbound.continuous._system._tracing import with_traced_floats
from confbound.search import Improvement, Run
from confbound.statistics import samples_needed

# A refused candidate looks better if its mean gain is this many standard errors above 0.
_PROMISING = 2


def with_explanation(
    result: Improvement, run: Run, negligible: float, failure: Array
) -> Improvement:
    """Says whether a run that stopped had found a gain that was too small to certify.

    If the best refused candidate's mean gain is clearly more than `negligible`, the reason becomes
    "could not certify", with an estimate of the samples that would have certified it.
    """
    applying = [verdict for verdict in run.refused if verdict.gain > -np.inf]
    if not applying:
        return result
    best = max(applying, key=lambda verdict: float(verdict.certificate.details["mean"]))
    mean, spread, limit, samples = (
        float(best.certificate.details[name]) for name in ("mean", "spread", "limit", "samples")
    )
    result = dataclasses.replace(result, refused=best.reached.decision.certificate)
    if mean - _PROMISING * spread / samples**0.5 <= negligible:
        return result
    needed = samples_needed(mean - negligible, spread, limit, float(failure) / 2)
    needed = max(needed, 1.5 * samples)
    # The estimate is rough, so it is given to two digits.
    rounded = int(float(f"{needed:.2g}"))
    return dataclasses.replace(result, reason="could not certify", samples_needed=rounded)


def estimated_return(
    system: System, params: PyTree, key: PRNGKeyArray, sampling: Sampling
) -> Array:
    """Estimates the return of these params, from as many episodes as a certificate runs."""
    simulator, params = with_traced_floats(_simulated, system, params)
    return _mean_return(simulator, params, key, sampling)


def _simulated(system: System, params: PyTree) -> tuple[Simulator, PyTree]:
    """Traces the system for these params alone, and returns them with the simulator."""
    return Simulator(system, params), params


@eqx.filter_jit
def _mean_return(
    simulator: Simulator, params: PyTree, key: PRNGKeyArray, sampling: Sampling
) -> Array:
    """Returns the mean return of the sampled episodes, which are run one round at a time."""
    horizon = max(sampling.horizon or 1, simulator.system.default_horizon or 1)

    def one_round(keys: PRNGKeyArray) -> Array:
        return returns_of(simulator, Stack.of_one(params), keys, horizon)[0].mean()

    keys = jax.random.split(key, (sampling.rounds, sampling.per_round))
    return jnp.mean(jax.lax.map(one_round, keys))

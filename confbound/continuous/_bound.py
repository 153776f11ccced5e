"""The certificate of a simulator: bets on whole paired episodes, within the declared limits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from confbound.continuous import _audit
from confbound.continuous._constants import declared_constants
from confbound.continuous._episodes import paired_episodes
from confbound.continuous._limits import (
    NAMES,
    SMOOTHNESS,
    Limits,
    declared_limits,
    has_guarantee,
    measured_limits,
    smoothness_counts,
)
from confbound.continuous._params import Stack, sanitised
from confbound.continuous._sampling import Draws, Experiment, Sampling
from confbound.continuous._simulator import Simulator
from confbound.continuous._system import System
from confbound.numerics import Certificate, between_ends, frozen

_TRIAL_EPISODES = 64


def sampled_bounds(
    system: System,
    params: PyTree,
    candidates: Stack,
    key: PRNGKeyArray,
    failure: Array,
    sampling: Sampling,
) -> Certificate:
    """A certificate for each candidate, each of which is wrong with chance at most `failure`."""
    params, valid = sanitised(params)
    own, finite = jax.vmap(sanitised, axis_size=candidates.size)(candidates.own)
    shared, shared_is_finite = sanitised(candidates.shared)
    candidates = Stack(own, shared)
    simulator = Simulator(system, params, candidates.first())
    valid &= finite & shared_is_finite & (failure > 0) & (failure < 1)
    valid &= simulator.discount == system.discount.astype(simulator.dtype)
    if system.return_range is not None:
        valid &= system.return_range.lower <= system.return_range.upper
    each_end = jnp.where((failure > 0) & (failure < 1), failure / 2, 0.25).astype(simulator.dtype)

    sample_key, trial_key = jax.random.split(key)
    declared = candidates.map(
        lambda new: declared_constants(system.constants, params, new, simulator.dtype)
    )
    valid &= jnp.array([value >= 0 for value in declared.values()], bool).all(0)
    constants = _usable(system, declared, jnp.full(candidates.size, jnp.inf, simulator.dtype))
    guaranteed = has_guarantee(system, declared)
    if guaranteed:
        limits = jax.vmap(lambda x: declared_limits(simulator, x, sampling.longest))(constants)
    else:
        limits = _trial_limits(simulator, params, candidates, trial_key, sampling.longest)

    experiment = Experiment(simulator, params, candidates, limits, each_end, sampling, guaranteed)
    draws = experiment.run(sample_key)
    violated = _violated_ranges(system, constants, draws)
    steps = draws.steps + (0 if guaranteed else 2 * _TRIAL_EPISODES * sampling.longest)
    if smoothness_counts(system) and declared.keys() & set(SMOOTHNESS):
        violated |= _violated_smoothness(frozen(experiment), frozen(constants), draws, trial_key)
        steps += 3 * _audit.EPISODES * _audit.STEPS

    valid &= jnp.isfinite(limits.whole) & jnp.isfinite(draws.gains).all(-1)
    details = {
        "mean": draws.mean(draws.gains),
        "spread": draws.spread,
        "limit": limits.whole,
        "samples": jnp.full(candidates.size, draws.drawn),
        "steps": steps,
        "violated": violated,
    }
    return between_ends(
        *experiment.interval(draws),
        applies=valid & ~jnp.array(list(violated.values())).any(0),
        basis="statistical" if guaranteed else "estimated",
        about="simulator",
        details=details,
    )


def _usable(system: System, declared: dict[str, Array], unknown: Array) -> dict[str, Array]:
    """Every constant, with `inf` for those that are not declared, or do not count."""
    counted = NAMES if smoothness_counts(system) else ("reward_span",)
    known = {name: jnp.where(x >= 0, x, unknown) for name, x in declared.items() if name in counted}
    return dict.fromkeys(NAMES, unknown) | known


def _trial_limits(
    simulator: Simulator, params: PyTree, candidates: Stack, key: PRNGKeyArray, steps: int
) -> Limits:
    keys = jax.random.split(key, _TRIAL_EPISODES)
    unlimited = jnp.full((candidates.size, steps), jnp.inf, simulator.dtype)
    paired, largest = paired_episodes(simulator, params, candidates, keys, steps, unlimited)
    going = paired.old.position.alive | paired.new.position.alive
    complete = ~going.any(1) | (simulator.discount == 0)
    return jax.vmap(measured_limits)(largest.T, complete)


def _violated_ranges(
    system: System, constants: dict[str, Array], draws: Draws
) -> dict[str, Bool[Array, " K"]]:
    least, greatest = draws.rewards
    tolerance = jnp.finfo(least.dtype).eps ** 0.5 * jnp.maximum(-least, greatest)
    violated = {"reward_span": greatest - least > constants["reward_span"] + tolerance}
    if system.return_range is not None:
        violated["return_range"] = draws.breaks_range
    return violated


def _violated_smoothness(
    experiment: Experiment, constants: dict[str, Array], draws: Draws, key: PRNGKeyArray
) -> dict[str, Bool[Array, " K"]]:
    """Every episode tests the four together. Only the audit can tell which one is wrong."""

    def audit(new_params: PyTree, constants: dict[str, Array]) -> dict[str, Array]:
        simulator, params = experiment.simulator, experiment.params
        return _audit.violated_constants(simulator, params, new_params, constants, key)

    violated = experiment.candidates.map(audit, constants)
    unexplained = draws.breaks_limits & ~jnp.array(list(violated.values())).any(0)
    return violated | {f"one of {', '.join(NAMES)}": unexplained}

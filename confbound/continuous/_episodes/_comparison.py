"""One comparison of candidates with the current params, from its trace to its certificates.

`posed` runs in Python, where it can trace the system afresh and raise. The rest is compiled. It
spends the error probability on the gain and the constraints, runs the experiment, and withdraws the
certificate if any episode has contradicted what was declared.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import (
    check_configuration,
    episode_limit,
    violated_by_draws,
)
from confbound.continuous._episodes._audit import AUDIT_EPISODES, AUDIT_STEPS, violated_constants
from confbound.continuous._episodes._experiment import Draws, Experiment
from confbound.continuous._episodes._limits import (
    NAMES,
    SMOOTHNESS,
    DifferenceLimits,
    declared_limits,
    measured_limits,
)
from confbound.continuous._episodes._rollouts import paired_episodes
from confbound.continuous._episodes._sampling import Sampling
from confbound.continuous._system._changes import check_changes
from confbound.continuous._system._constraints import SimulatedConstraint, Standing
from confbound.continuous._system._params import sanitised
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._stack import Stack
from confbound.continuous._system._system import System, smoothness_counts
from confbound.continuous._system._tracing import with_traced_floats
from confbound.numerics import (
    Certificate,
    between_ends,
    chunk_elements,
    frozen,
    map_chunks,
    underflow,
    widened,
)

# This many candidates share each run of the current params.
_CANDIDATES_TOGETHER = 32
# An estimate has no declared limits, and runs this many episodes first to measure stand-ins.
_TRIAL_EPISODES = 64
# These are the certificate on the gain, and the standing of each constraint.
Claims = tuple[Certificate, list[Standing]]


class PosedComparison(NamedTuple):
    """A traced simulator, the params to compare on it, and the plan for sampling."""

    simulator: Simulator
    sampling: Sampling
    params: PyTree
    candidates: Stack


def posed(
    system: System,
    sampling: Sampling,
    params: PyTree,
    candidates: Stack,
    constraints: tuple[SimulatedConstraint, ...] = (),
) -> PosedComparison:
    """Traces the system as it is now, and checks that it reads what the candidates change."""
    system, sampling = _ending_in_time(system, sampling, params, candidates.together())

    def traced(system: System, params: PyTree, shared: PyTree) -> PosedComparison:
        stack = Stack(candidates.own, shared)
        simulator = Simulator(system, params, stack.first(), constraints=constraints)
        return PosedComparison(simulator, sampling, params, stack)

    comparison = with_traced_floats(traced, system, params, candidates.shared)
    check_configuration(comparison.simulator, params, candidates)
    check_changes(comparison.simulator, params, candidates.together())
    return comparison


def _ending_in_time(
    system: System, sampling: Sampling, *all_params: PyTree
) -> tuple[System, Sampling]:
    """Gives the system its environment's limit on steps, if the certificate has to rely on that.

    Episodes are allowed one step more, so that an environment which does not end them in time is
    caught.
    """
    if (limit := episode_limit(system, all_params)) is None:
        return system, sampling
    # A horizon of None, which is to be chosen round by round, stays None.
    horizon = sampling.horizon and min(sampling.horizon, limit + 1)
    longest = min(sampling.longest, limit + 1)
    steps = {"horizon": horizon, "longest": longest, "shortest": min(sampling.shortest, longest)}
    sampling = dataclasses.replace(sampling, ends_by=limit, **steps)
    return dataclasses.replace(system, time_limit=limit + 1), sampling


@eqx.filter_jit
def certify_posed(comparison: PosedComparison, key: PRNGKeyArray, failure: Array) -> Claims:
    """Certifies a comparison that has one candidate, with error probability `failure`.

    A posed comparison is one whose arguments have been checked and traced. It keeps a lone
    candidate as `candidates.shared`, the part that all of a batch have in common. That is made a
    batch of one here, so that one routine serves both cases.
    """
    candidates = Stack.of_one(comparison.candidates.shared)
    batch = _sampled_bounds(comparison._replace(candidates=candidates), key, failure)
    return jax.tree.map(lambda x: x[0], batch)


def certify_in_groups(
    common: tuple[PosedComparison, PRNGKeyArray, Array], own: PyTree
) -> Certificate:
    """Certifies one device's share of a batch, in groups that fit in memory.

    `common` is the comparison, the key and each candidate's error probability. `own` has the leaves
    in which this device's candidates differ.
    """
    comparison, key, failure = common

    def judge(own: PyTree) -> Certificate:
        candidates = comparison.candidates._replace(own=own)
        return _sampled_bounds(comparison._replace(candidates=candidates), key, failure)[0]

    # A candidate keeps a few numbers for each episode. The second size limits a group to
    # `_CANDIDATES_TOGETHER`.
    elements = max(8 * comparison.sampling.samples, chunk_elements() // _CANDIDATES_TOGETHER)
    return map_chunks(judge, own, elements)


def _sampled_bounds(comparison: PosedComparison, key: PRNGKeyArray, failure: Array) -> Claims:
    """Runs the episodes, and returns the claims about each candidate.

    For any one candidate, the probability that some claim is wrong is at most `failure`.
    """
    simulator, sampling, params, candidates = comparison
    system = simulator.system
    # Traced input cannot raise. Bad numbers are replaced by harmless ones, and clear `valid`.
    own, finite = candidates.map(lambda _, own: sanitised(own, params), candidates.own)
    shared, shared_is_finite = sanitised(candidates.shared, params)
    candidates = Stack(own, shared)
    params, valid = sanitised(params, params)
    valid &= finite & shared_is_finite & (failure > 0) & (failure < 1)
    # The simulator has put 0 in place of an invalid discount, so then the two differ.
    valid &= simulator.discount == system.discount.astype(simulator.dtype)
    if system.return_range is not None:
        valid &= system.return_range.lower <= system.return_range.upper
    for constraint in simulator.constraints:
        valid &= constraint.is_valid(system)
    failure = jnp.where((failure > 0) & (failure < 1), failure, 0.5).astype(simulator.dtype)
    # By the union bound, the gain and each constraint get equal shares of the error probability.
    each_end = failure / (1 + len(simulator.constraints)) / 2

    sample_key, trial_key = jax.random.split(key)
    declared = candidates.map(lambda new: simulator.constants(params, new))
    valid &= jnp.array([value >= 0 for value in declared.values()], bool).all(0)
    constants = _usable(system, declared, jnp.full(candidates.size, jnp.inf, simulator.dtype))
    if sampling.estimate:
        limits = _trial_limits(simulator, params, candidates, trial_key, sampling.longest)
    else:
        limits = jax.vmap(lambda x: declared_limits(simulator, x, sampling.longest))(constants)

    experiment = Experiment(simulator, params, candidates, limits, each_end, sampling)
    draws = experiment.run(sample_key)
    # A declaration that the episodes contradict voids the certificate, and is named in it.
    violated = _violated_ranges(system, constants, draws)
    violated |= violated_by_draws(system, *frozen((params, candidates)))
    if sampling.ends_by is not None:
        violated["the environment's limit on steps"] = draws.longest > sampling.ends_by
    # The reported cost includes an estimate's trial episodes, and the audit's three paths.
    steps = draws.steps + (2 * _TRIAL_EPISODES * sampling.longest if sampling.estimate else 0)
    if smoothness_counts(system) and declared.keys() & set(SMOOTHNESS):
        violated |= _violated_smoothness(frozen(experiment), frozen(constants), draws, trial_key)
        steps += 3 * AUDIT_EPISODES * AUDIT_STEPS

    for index, drawn in enumerate(draws.constraints):
        violated[f"constraints[{index}].return_range"] = drawn.breaks_range
        # The axes are the side, the end of the enclosure, the candidate and the episode.
        valid &= ~jnp.isnan(jnp.array([drawn.old, drawn.new])).any((0, 1, 3))

    valid &= jnp.isfinite(limits.whole) & jnp.isfinite(draws.gains).all(-1)
    details = {
        "mean": draws.mean(draws.gains),
        "spread": draws.spread,
        "limit": limits.whole,
        "samples": jnp.full(candidates.size, draws.drawn),
        "steps": steps,
        "violated": violated,
    }
    certificate = between_ends(
        *experiment.interval(draws),
        applies=valid & ~jnp.array(list(violated.values())).any(0),
        basis=sampling.basis,
        about="simulator",
        details=details,
    )
    # Differences of rewards that are below the least normal number have been flushed to 0.
    return widened(certificate, underflow(certificate.penalty.dtype)), experiment.standings(draws)


def _usable(system: System, declared: dict[str, Array], unknown: Array) -> dict[str, Array]:
    """Returns every constant by name, with `inf` if it is not declared or does not count.

    `unknown` is that `inf`, for each candidate. It also replaces a negative or NaN constant.
    """
    counted = NAMES if smoothness_counts(system) else ("reward_span",)
    known = {name: jnp.where(x >= 0, x, unknown) for name, x in declared.items() if name in counted}
    return dict.fromkeys(NAMES, unknown) | known


def _trial_limits(
    simulator: Simulator, params: PyTree, candidates: Stack, key: PRNGKeyArray, steps: int
) -> DifferenceLimits:
    """Measures stand-ins for the limits on a few episodes, for an estimate."""
    keys = jax.random.split(key, _TRIAL_EPISODES)
    unlimited = jnp.full((candidates.size, steps), jnp.inf, simulator.dtype)
    paired, largest = paired_episodes(simulator, params, candidates, keys, steps, unlimited)
    going = paired.old.position.alive | paired.new.position.alive
    # Nothing was cut off if every episode ended, or if only the first step counts.
    complete = ~going.any(1) | (simulator.discount == 0)
    return jax.vmap(measured_limits)(largest.T, complete)


def _violated_ranges(
    system: System, constants: dict[str, Array], draws: Draws
) -> dict[str, Bool[Array, " K"]]:
    """Says for each candidate whether the episodes contradict `reward_span` or `return_range`."""
    least, greatest = draws.rewards
    # The simulator rounds its rewards, so only an excess well beyond rounding counts.
    tolerance = jnp.finfo(least.dtype).eps ** 0.5 * jnp.maximum(-least, greatest)
    violated = {"reward_span": greatest - least > constants["reward_span"] + tolerance}
    if system.return_range is not None:
        violated["return_range"] = draws.breaks_range
    return violated


def _violated_smoothness(
    experiment: Experiment, constants: dict[str, Array], draws: Draws, key: PRNGKeyArray
) -> dict[str, Bool[Array, " K"]]:
    """Says for each candidate which of the four Lipschitz constants are seen to be wrong.

    The certificate's episodes test only the four together, so an audit looks for the culprit. If it
    finds none, the constants are blamed as a group.
    """

    def audit(new_params: PyTree, constants: dict[str, Array]) -> dict[str, Array]:
        simulator, params = experiment.simulator, experiment.params
        return violated_constants(simulator, params, new_params, constants, key)

    violated = experiment.candidates.map(audit, constants)
    unexplained = draws.breaks_limits & ~jnp.array(list(violated.values())).any(0)
    return violated | {f"one of {', '.join(NAMES)}": unexplained}

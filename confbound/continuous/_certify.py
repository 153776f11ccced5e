"""The certificate of a simulator: bets on whole paired episodes, within the declared limits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from confbound.continuous._adapters import check_configuration, episode_limit
from confbound.continuous._floors import Floor, Standing
from confbound.continuous._limits import (
    AUDIT_EPISODES,
    AUDIT_STEPS,
    NAMES,
    SMOOTHNESS,
    Limits,
    declared_limits,
    measured_limits,
    require_limits,
    smoothness_counts,
    violated_constants,
)
from confbound.continuous._params import (
    Stack,
    as_stack,
    check_candidate,
    check_params,
    difference,
    is_list_of,
    sanitised,
)
from confbound.continuous._sampling import Draws, Experiment, Sampling, paired_episodes
from confbound.continuous._simulator import Simulator, check_changes
from confbound.continuous._system import System, horizon_for
from confbound.continuous._tracing import refuse_gymnasium, with_traced_floats
from confbound.numerics import (
    Certificate,
    as_array,
    as_count,
    as_function,
    between_ends,
    checked_key,
    chunk_elements,
    concrete,
    frozen,
    known_true,
    map_chunks,
    over_devices,
    refuse_large,
    refuse_narrowing,
    underflow,
    widened,
)
from confbound.statistics import failure_probability

DEFAULT_SAMPLES = 4096
# The longest horizon leaves out this share of one step's reward, divided by the samples.
_NEGLECTED = 0.01
# So many candidates share each run of the current params.
_CANDIDATES_TOGETHER = 32

_TRIAL_EPISODES = 64


Answer = tuple[Certificate, list[Standing]]


class Question(NamedTuple):
    """What is to be compared with what, and how."""

    simulator: Simulator
    sampling: Sampling
    params: PyTree
    candidates: Stack


def certify(
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    critic: Callable[[Any], Any] | None = None,
    stop_at_sign: bool = False,
    stop_at_width: float | None = None,
    estimate: bool = False,
) -> Certificate:
    """Brackets J(new_params) - J(params), from episodes in which both get the same keys.

    The system must declare a `return_range` or enough `Constants`, or else it is refused. The basis
    is "statistical": the interval holds with probability `confidence`. If an episode
    contradicts what was declared, the certificate does not apply, and its `repr` names the culprit.
    It is an error if the simulator reads nothing that differs between the two sides, or if noise is
    drawn from anything but the keys that the system's functions are given.

    Args:
        system: The simulator.
        params: The current policy and configuration, as any pytree.
        new_params: The candidate. It may have another structure, such as a larger network.
        key: A random key that played no part in choosing the candidate.
        samples: The most paired episodes to run.
        horizon: Cuts episodes off, and pays for what is left out. By default, they are cut where
            that is a small part of the width. It is required if the discount is traced and there
            is no time limit.
        confidence: The chance that both ends hold.
        critic: Not used, since whole episodes need none.
        stop_at_sign: Stop as soon as the interval excludes 0.
        stop_at_width: Stop as soon as it is this narrow.
        estimate: Gives a normal approximation, for which nothing need be declared. It misses rare
            events, so its basis is "estimated", and it never `improves`.

    Returns:
        A `Certificate` about the simulator. It works under `jit`, `vmap` and `grad`, and its
        gradient is that of a smooth forecast of the interval.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> warmer = room.params | {"policy": jax.numpy.array([0.3, 0.0])}
        >>> certificate = cb.continuous.certify(room.system, room.params, warmer, jax.random.key(0))
        >>> bool(certificate.improves), certificate.basis
        (True, 'statistical')
    """
    stopping = stop_at_sign, stop_at_width
    sampling = checked_sampling(system, samples, horizon, critic, *stopping, estimate=estimate)
    check_params("params", params, params)
    if not estimate:
        require_limits(system, params)
    check_candidate("new_params", params, new_params)
    failure = failure_probability(confidence)
    question = posed(system, sampling, params, Stack.of_shared(new_params))
    certificate, _ = answer(question, checked_key(key), failure)
    constants = question.simulator.system.constants
    if callable(constants) and known_true(jnp.isinf(certificate.details["limit"])):
        # With concrete params, derived constants say why they are not finite.
        constants(params, new_params)
    return certificate


def certify_batch(
    system: System,
    params: PyTree,
    candidates: PyTree | Sequence[PyTree],
    key: PRNGKeyArray,
    *,
    samples: int = DEFAULT_SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    stop_at_sign: bool = False,
    stop_at_width: float | None = None,
    estimate: bool = False,
) -> Certificate:
    """`certify` for many candidates, which share the episodes of `params`, over all devices.

    With probability `confidence` all of the intervals hold together, so you may pick the best.

    Args:
        system: The simulator.
        params: The current policy and configuration, as any pytree.
        candidates: A list of params, or params in which some arrays have a leading axis. Up to 32
            of them share each run of the current params, if all have the same structure and shapes.
        key: A random key that played no part in choosing the candidates.
        samples: The most paired episodes for each candidate.
        horizon: Where episodes are cut off, as in `certify`.
        confidence: The chance that every end of every interval holds.
        stop_at_sign: Stop as soon as all of a group's intervals exclude 0.
        stop_at_width: Stop as soon as they are all this narrow.
        estimate: Gives estimates with no guarantee, as in `certify`.

    Returns:
        A batch of certificates, which can be indexed like an array.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> both = room.params | {"policy": jax.numpy.array([[0.1, 0.0], [0.3, 0.0]])}
        >>> batch = cb.continuous.certify_batch(room.system, room.params, both, jax.random.key(0))
        >>> batch.improves.tolist()
        [False, True]
    """
    stopping = stop_at_sign, stop_at_width
    sampling = checked_sampling(system, samples, horizon, None, *stopping, estimate=estimate)
    check_params("params", params, params)
    if not estimate:
        require_limits(system, params)
    failure = failure_probability(confidence)
    if is_list_of(params, candidates) and any(difference(params, x) for x in candidates):
        # They cannot be stacked, so each is run by itself, with its share of the failure.
        options = {"samples": samples, "horizon": horizon, "estimate": estimate}
        options |= {"stop_at_sign": stop_at_sign, "stop_at_width": stop_at_width}
        options["confidence"] = 1 - failure / len(candidates)
        each = [certify(system, params, x, key, **options) for x in candidates]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    stack = as_stack(params, candidates)
    failure /= stack.size
    question = posed(system, sampling, params, stack)
    shared = question._replace(candidates=question.candidates._replace(own=None))
    return over_devices(_in_groups, (shared, checked_key(key), failure), stack.own)


def posed(
    system: System,
    sampling: Sampling,
    params: PyTree,
    candidates: Stack,
    floors: tuple[Floor, ...] = (),
) -> Question:
    """Traces the system as it is just now, and checks that it does what the params say."""
    system, sampling = _ending_in_time(system, sampling, params, candidates.together())

    def traced(system: System, params: PyTree, shared: PyTree) -> Question:
        stack = Stack(candidates.own, shared)
        simulator = Simulator(system, params, stack.first(), floors=floors)
        return Question(simulator, sampling, params, stack)

    question = with_traced_floats(traced, system, params, candidates.shared)
    check_configuration(question.simulator, params, candidates.together())
    check_changes(question.simulator, params, candidates.together())
    return question


def _ending_in_time(
    system: System, sampling: Sampling, *all_params: PyTree
) -> tuple[System, Sampling]:
    """Episodes get a step more than their environment allows, to show that it does end them."""
    if (limit := episode_limit(system, all_params)) is None:
        return system, sampling
    horizon = sampling.horizon and min(sampling.horizon, limit + 1)
    longest = min(sampling.longest, limit + 1)
    steps = {"horizon": horizon, "longest": longest, "shortest": min(sampling.shortest, longest)}
    sampling = dataclasses.replace(sampling, ends_by=limit, **steps)
    return dataclasses.replace(system, time_limit=limit + 1), sampling


@eqx.filter_jit
def answer(question: Question, key: PRNGKeyArray, failure: Array) -> Answer:
    """For one candidate."""
    candidates = Stack.of_one(question.candidates.shared)
    batch = _sampled_bounds(question._replace(candidates=candidates), key, failure)
    return jax.tree.map(lambda x: x[0], batch)


def _in_groups(common: tuple[Question, PRNGKeyArray, Array], own: PyTree) -> Certificate:
    question, key, failure = common

    def judge(own: PyTree) -> Certificate:
        candidates = question.candidates._replace(own=own)
        return _sampled_bounds(question._replace(candidates=candidates), key, failure)[0]

    elements = max(8 * question.sampling.samples, chunk_elements() // _CANDIDATES_TOGETHER)
    return map_chunks(judge, own, elements)


def check_system(system: System) -> None:
    refuse_gymnasium("system", system)
    if not isinstance(system, System):
        raise ValueError(f"system must be a continuous.System, not {type(system).__name__}.")
    refuse_narrowing("system", system)


def checked_sampling(
    system: System,
    samples: int,
    horizon: int | None,
    critic: Any,
    stop_at_sign: bool = False,
    stop_at_width: Any = None,
    floors: tuple[Floor, ...] = (),
    estimate: bool = False,
) -> Sampling:
    check_system(system)
    if critic is not None:
        as_function("critic", critic)
    samples = as_count("samples", samples)
    longest = horizon_for(system, _NEGLECTED / samples) or system.default_horizon
    lengths = [horizon_for(system, _NEGLECTED / samples, floor.discount) for floor in floors]
    shortest = max((steps or longest or 1 for steps in lengths), default=1)
    longest = longest and max(longest, shortest)
    if horizon is not None:
        horizon = min(as_count("horizon", horizon), system.time_limit or horizon)
        longest = max(horizon, longest or 1)
    if longest is None:
        raise ValueError("horizon must be given when the system's discount is traced.")
    refuse_large(
        f"Keeping {samples:,} episodes of up to {longest:,} steps",
        "Use fewer samples, or set a time_limit.",
        elements=8 * (samples + longest),
    )
    stopping = bool(stop_at_sign), _as_width(stop_at_width)
    return Sampling(
        samples, horizon, longest, *stopping, shortest=shortest, estimate=bool(estimate)
    )


def _as_width(width: Any) -> Array | None:
    if width is None:
        return None
    array = as_array("stop_at_width", width, float)
    if array.ndim or ((known := concrete(array)) is not None and not 0 < known < float("inf")):
        raise ValueError(f"stop_at_width must be one positive number, not {width}.")
    return array


def _sampled_bounds(question: Question, key: PRNGKeyArray, failure: Array) -> Answer:
    """For each candidate, claims of which any is wrong with chance at most `failure`."""
    simulator, sampling, params, candidates = question
    system = simulator.system
    own, finite = candidates.map(lambda _, own: sanitised(own, params), candidates.own)
    shared, shared_is_finite = sanitised(candidates.shared, params)
    candidates = Stack(own, shared)
    params, valid = sanitised(params, params)
    valid &= finite & shared_is_finite & (failure > 0) & (failure < 1)
    valid &= simulator.discount == system.discount.astype(simulator.dtype)
    if system.return_range is not None:
        valid &= system.return_range.lower <= system.return_range.upper
    for floor in simulator.floors:
        valid &= floor.is_valid(system)
    failure = jnp.where((failure > 0) & (failure < 1), failure, 0.5).astype(simulator.dtype)
    share = failure / (1 + len(simulator.floors))
    each_end = share / 2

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
    violated = _violated_ranges(system, constants, draws)
    if sampling.ends_by is not None:
        violated["the environment's limit on steps"] = draws.longest > sampling.ends_by
    steps = draws.steps + (2 * _TRIAL_EPISODES * sampling.longest if sampling.estimate else 0)
    if smoothness_counts(system) and declared.keys() & set(SMOOTHNESS):
        violated |= _violated_smoothness(frozen(experiment), frozen(constants), draws, trial_key)
        steps += 3 * AUDIT_EPISODES * AUDIT_STEPS

    standings = []
    for index, (floor, drawn) in enumerate(zip(simulator.floors, draws.floors, strict=True)):
        violated[f"constraints[{index}].return_range"] = drawn.breaks_range
        valid &= ~jnp.isnan(jnp.array([drawn.old, drawn.new])).any((0, 1, 3))
        standings.append(jax.vmap(floor.standing, (0, 0, None))(drawn.old, drawn.new, share))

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
    return widened(certificate, underflow(certificate.penalty.dtype)), standings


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
        return violated_constants(simulator, params, new_params, constants, key)

    violated = experiment.candidates.map(audit, constants)
    unexplained = draws.breaks_limits & ~jnp.array(list(violated.values())).any(0)
    return violated | {f"one of {', '.join(NAMES)}": unexplained}

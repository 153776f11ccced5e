"""The paper's theorems on a simulator, from sampled terms."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._certify import Question, checked_sampling, posed
from confbound.continuous._params import Stack, check_candidate, check_params, sanitised
from confbound.continuous._system import System, has_episodes, horizon_for
from confbound.continuous._terms import Advantage, Effort, Survey
from confbound.numerics import (
    Certificate,
    as_count,
    as_function,
    checked_key,
    concrete,
    refuse_large,
    snapshot,
)
from confbound.statistics import failure_probability

Result = TypeVar("Result")
Critic = Callable[[PyTree], Any]

_SAMPLES = 4096
_PROBES = 192
_ROLLOUTS = 16
# The default horizon leaves out this share of the discounted steps.
_NEGLECTED = 1e-3
# With fewer, a standard error says little.
_FEWEST_SAMPLES = 64
_DIES_OUT = "the effect of a step dies out within the horizon"


class Terms(eqx.Module):
    """What `continuous.terms` returns. If `applies` is false, `violated` says why.

    Attributes:
        advantage: 𝔸, the mean gain of one step of the candidate, from the current pair's states.
        advantage_error: Its standard error, plus about what the horizon and rounding can add.
        advantage_slope: ‖A‖_L, the largest slope of that gain as a function of the state. With a
            critic, it is the slope of the critic's Bellman residual under the candidate.
        distance: D, the mean Wasserstein distance between the two pairs' next states.
        distance_error: Its standard error.
        policy_distance: D_π, the same for their actions, in the Euclidean distance.
        config_distance: D_p, the same for their next states after the current pair's action.
        kernel_lipschitz: ℓ, the most that a step of the candidate stretches distances.
        occupancy_shift: γD/(1 - γℓ), which by Theorem 4.1 is at least the Wasserstein distance
            between the two occupancies. It is `inf` if the theorem does not apply.
        states: Those at which the slopes were looked for.
    """

    advantage: Float[Array, ""]
    advantage_error: Float[Array, ""]
    advantage_slope: Float[Array, ""]
    distance: Float[Array, ""]
    distance_error: Float[Array, ""]
    policy_distance: Float[Array, ""]
    config_distance: Float[Array, ""]
    kernel_lipschitz: Float[Array, ""]
    occupancy_shift: Float[Array, ""]
    applies: Bool[Array, ""]
    violated: dict[str, Bool[Array, ""]]
    states: PyTree


def terms(
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = _SAMPLES,
    horizon: int | None = None,
    probes: int = _PROBES,
    rollouts: int = _ROLLOUTS,
    critic: Critic | None = None,
    states: PyTree | None = None,
) -> Terms:
    """Estimates what the paper's theorems are made of, in the system's `distance`.

    Slopes are the largest that Jacobians show, at states that either pair visits and between them.
    So they are no bounds. The theorems need states of floats, episodes that never end, and one
    distribution of starts. It is pure and differentiable.

    Args:
        system: The simulator.
        params: The current policy and configuration, as any pytree.
        new_params: The candidate. Its policy is `system.policy`, and the rest is its configuration.
        key: A random key.
        samples: The episodes behind each mean. Each gives one state.
        horizon: The steps of each episode and rollout. By default 0.1% of the weight is left out.
        probes: About how many states the slopes are looked for at. Sinkhorn's algorithm runs at a
            third as many.
        rollouts: The draws of the noise at each of those.
        critic: `critic(s)`, the current pair's value, in place of rollouts. It may be wrong: the
            slope of its Bellman residual then widens the theorems' intervals.
        states: A batch of more states to look for slopes at.

    Returns:
        `.advantage` 𝔸, `.advantage_slope` ‖A‖_L, `.distance` D, `.policy_distance` D_π,
        `.config_distance` D_p, `.kernel_lipschitz` ℓ, and `.occupancy_shift`, which is Theorem 4.1.
        Also the errors `.advantage_error` and `.distance_error`, the `.states` that were
        probed, whether Theorem 6.2 `.applies`, and if not, which conditions are `.violated`.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> plane = cb.problems.tilted_plane()
        >>> shifted = plane.params | {"config": jax.numpy.array([0.03, 0.04])}
        >>> found = cb.continuous.terms(plane.system, plane.params, shifted, jax.random.key(0))
        >>> round(float(found.distance), 3), round(float(found.kernel_lipschitz), 2)
        (0.05, 0.55)
    """
    effort = samples, horizon, probes, rollouts, critic, states
    return _sampled(_terms, _no_terms, system, params, new_params, key, 0.5, *effort)


def coupled(
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = _SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    probes: int = _PROBES,
    rollouts: int = _ROLLOUTS,
    critic: Critic | None = None,
    states: PyTree | None = None,
) -> Certificate:
    """Theorem 6.2: Δ ≥ (𝔸 - ‖A‖_L γD/(1 - γℓ))/(1 - γ), with the estimates of `terms`.

    It does not apply if γℓ ≥ 1, if episodes can end, if the two pairs start differently, or if
    nearby states show a jump that the Jacobians miss. The certificate's `repr` then says which.

    Args:
        system: The simulator.
        params: The current policy and configuration, as any pytree.
        new_params: The candidate, as the same pytree.
        key: A random key that played no part in choosing the candidate.
        samples: As in `terms`, like `horizon`, `probes`, `rollouts`, `critic` and `states`.
        confidence: That of the normal intervals on the means, which are inside the certificate.

    Returns:
        A `Certificate` whose basis is "estimated". It is pure and differentiable.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> plane = cb.problems.tilted_plane()
        >>> shifted = plane.params | {"config": jax.numpy.array([0.03, 0.0])}
        >>> found = cb.continuous.coupled(plane.system, plane.params, shifted, jax.random.key(0))
        >>> bool(found.lower > 0), bool(found.improves), found.basis
        (True, False, 'estimated')
    """
    effort = samples, horizon, probes, rollouts, critic, states
    return _sampled(_coupled, _no_claim, system, params, new_params, key, confidence, *effort)


def decoupled(
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    *,
    samples: int = _SAMPLES,
    horizon: int | None = None,
    confidence: float = 0.95,
    probes: int = _PROBES,
    rollouts: int = _ROLLOUTS,
    critic: Critic | None = None,
    states: PyTree | None = None,
) -> Certificate:
    """Theorem 6.3, corrected as in `bounds.decoupled`, with estimates as in `terms`.

    Beyond what `coupled` needs, it needs γL_p'(1 + L_π') < 1, one reward function for both pairs,
    and actions that are floats. For γ ≥ 1/2 it is never positive, so it cannot drive an optimiser.

    Args:
        system: The simulator.
        params: The current policy and configuration, as any pytree.
        new_params: The candidate, as the same pytree.
        key: A random key that played no part in choosing the candidate.
        samples: As in `terms`, like `horizon`, `probes`, `rollouts`, `critic` and `states`.
        confidence: That of the normal intervals on the means, which are inside the certificate.

    Returns:
        A `Certificate` whose basis is "estimated". It is pure and differentiable.

    Examples:
        >>> import jax
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> warmer = room.params | {"policy": jax.numpy.array([0.3, 0.0])}
        >>> found = cb.continuous.decoupled(room.system, room.params, warmer, jax.random.key(0))
        >>> bool(found.applies), bool(found.lower > 0)
        (True, False)
    """
    effort = samples, horizon, probes, rollouts, critic, states
    return _sampled(_decoupled, _no_claim, system, params, new_params, key, confidence, *effort)


def _sampled(
    formula: Callable[[Survey, Array, Array], Result],
    otherwise: Callable[[dict[str, Array]], Result],
    system: System,
    params: PyTree,
    new_params: PyTree,
    key: PRNGKeyArray,
    confidence: float,
    samples: int,
    horizon: int | None,
    probes: int,
    rollouts: int,
    critic: Critic | None,
    states: PyTree | None,
) -> Result:
    """Checks the input, and runs the compiled formula unless the system's form rules it out."""
    sampling = checked_sampling(system, samples, horizon, critic)
    if sampling.samples < _FEWEST_SAMPLES:
        raise ValueError(f"samples must be at least {_FEWEST_SAMPLES}, not {samples}.")
    check_params("params", params, params)
    check_candidate("new_params", params, new_params)
    failure, key = failure_probability(confidence), checked_key(key)
    question = posed(system, sampling, params, Stack.of_shared(new_params))
    simulator = question.simulator
    causes = {
        "episodes never end": has_episodes(system),
        "the policy has no memory": system.carry is not None,
        "states are floats": not all(
            jnp.issubdtype(x, jnp.floating) for x in simulator.state_dtypes
        ),
    }
    if any(causes.values()):
        return otherwise({cause: jnp.array(holds) for cause, holds in causes.items()})
    if sampling.horizon is None:
        discount = concrete(system.discount)
        horizon = sampling.longest
        if discount is not None:
            horizon = horizon_for(system, _NEGLECTED / (1 - float(discount)))
    counts = as_count("probes", probes), as_count("rollouts", rollouts)
    work = (sampling.samples + math.prod(counts)) * (horizon or 1)
    refuse_large(
        "Sampling the terms", "Use fewer samples, or a shorter horizon.", elements=8 * work
    )
    if critic is not None:
        state = eqx.filter_eval_shape(simulator.start, question.params, key).state
        critic = snapshot(as_function("critic", critic), state)
    effort = Effort(sampling.samples, int(horizon or 1), *counts, critic, states)
    return _compiled(formula, question, effort, key, failure)


@eqx.filter_jit
def _compiled(
    formula: Callable[[Survey, Array, Array], Result],
    question: Question,
    effort: Effort,
    key: PRNGKeyArray,
    failure: Array,
) -> Result:
    simulator = question.simulator
    new, new_is_finite = sanitised(question.candidates.shared, question.params)
    old, valid = sanitised(question.params, question.params)
    is_chance = (failure > 0) & (failure < 1)
    valid &= new_is_finite & is_chance
    valid &= simulator.discount == simulator.system.discount.astype(simulator.dtype)
    # Half is for the ends of the advantage, and half for the distances.
    errors = -ndtri(jnp.where(is_chance, failure, 0.5) / 4).astype(simulator.dtype)
    return formula(Survey(simulator, old, new, effort, key), errors, valid)


def _conditions(survey: Survey, margin: Array, name: str) -> dict[str, Array]:
    """Whether each is seen to fail."""
    return {
        name: ~(margin > 0),
        "both pairs start alike": survey.starts_differ(),
        "a step has no jump": survey.step_jumps(),
        "the critic has no jump": survey.critic_jumps(),
    }


def _occupancy_shift(survey: Survey, errors: Array | float) -> tuple[Array, dict[str, Array]]:
    """Theorem 4.1, at so many standard errors, and its conditions."""
    discount = survey.simulator.discount
    margin = 1 - discount * survey.kernel_lipschitz
    distance = survey.kernel_distance.mean + errors * survey.kernel_distance.error
    return discount * distance / jnp.where(margin > 0, margin, 1), _conditions(
        survey, margin, "γℓ < 1"
    )


def _terms(survey: Survey, errors: Array, valid: Array) -> Terms:
    shift, violated = _occupancy_shift(survey, 0)
    violated[_DIES_OUT] = jnp.isinf(survey.advantage.bias)
    applies = valid & ~_any(violated) & jnp.isfinite(shift + survey.advantage.mean)
    return Terms(
        advantage=survey.advantage.mean,
        advantage_error=survey.advantage.error + survey.advantage.bias,
        advantage_slope=survey.advantage_slope,
        distance=survey.kernel_distance.mean,
        distance_error=survey.kernel_distance.error,
        policy_distance=survey.policy_distance.mean,
        config_distance=survey.config_distance.mean,
        kernel_lipschitz=survey.kernel_lipschitz,
        occupancy_shift=jnp.where(applies, shift, jnp.inf),
        applies=applies,
        violated=violated,
        states=jax.vmap(survey.unflatten)(survey.region),
    )


def _coupled(survey: Survey, errors: Array, valid: Array) -> Certificate:
    shift, violated = _occupancy_shift(survey, errors)
    details = {"L_kernel_new": survey.kernel_lipschitz, "L_advantage": survey.advantage_slope}
    penalty = survey.advantage_slope * shift
    return _certificate(survey, [survey.advantage], penalty, errors, valid, violated, details)


def _decoupled(survey: Survey, errors: Array, valid: Array) -> Certificate:
    old, new, discount = survey.old, survey.new, survey.simulator.discount
    config, new_config = map(survey.config_lipschitz, (old, new))
    policy, new_policy = map(survey.policy_lipschitz, (old, new))
    margin = 1 - discount * new_config * (1 + new_policy)
    violated = _conditions(survey, margin, "γL_p'(1 + L_π') < 1") | {
        "both pairs have one reward": survey.rewards_differ(),
        "actions are floats, with no jump in or after them": survey.actions_jump()
        | (not survey.has_float_actions),
    }
    roughness = (1 + config) * (1 + policy) + (1 + new_config) * (1 + new_policy)
    factor = roughness * survey.u_lipschitz
    if survey.effort.critic is not None:
        # A critic whose residual is e adds (μ' - μ)·e, and W(μ', μ) is at most `moved / margin`.
        factor += survey.residual_slope(old)
    distances = survey.config_distance, survey.policy_distance
    by_config, by_policy = (x.mean + errors * x.error for x in distances)
    moved = discount * by_config + (1 + discount * new_config) * by_policy
    penalty = factor * moved / jnp.where(margin > 0, margin, 1)
    advantages = [survey.expected_advantage(new, old), survey.expected_advantage(old, new)]
    details = {
        "L_p_new": new_config,
        "L_pi_new": new_policy,
        "L_u": survey.u_lipschitz,
        "B": factor,
    }
    return _certificate(survey, advantages, penalty, errors, valid, violated, details)


def _certificate(
    survey: Survey,
    advantages: list[Advantage],
    penalty: Array,
    errors: Array,
    valid: Array,
    violated: dict[str, Array],
    details: dict[str, Array],
) -> Certificate:
    """From terms for one step."""
    discount = survey.simulator.discount
    penalty += sum(errors * each.error + each.bias for each in advantages)
    violated = violated | {_DIES_OUT: jnp.isinf(jnp.array([x.bias for x in advantages])).any()}
    return Certificate(
        sum(each.mean for each in advantages) / (1 - discount),
        penalty / (1 - discount),
        applies=valid & ~_any(violated),
        about="simulator",
        details=details | {"violated": violated},
    )


def _no_claim(violated: dict[str, Array]) -> Certificate:
    return Certificate(
        0.0, jnp.inf, applies=False, about="simulator", details={"violated": violated}
    )


def _no_terms(violated: dict[str, Array]) -> Terms:
    unknown = [jnp.array(jnp.inf)] * 8
    return Terms(jnp.zeros(()), *unknown, applies=jnp.array(False), violated=violated, states=None)


def _any(flags: dict[str, Array]) -> Array:
    return jnp.array(list(flags.values())).any()

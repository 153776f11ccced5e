"""One certified update."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from confbound.bounds import Bound, as_bound
from confbound.model import ConfMDP, Pair
from confbound.numerics import Certificate, refuse_wrapping, select, widened
from confbound.optimize._ascent import GOOD_ENOUGH, Ascent, Objective, ascend
from confbound.optimize._constrained_ascent import Margins, ascend_within
from confbound.optimize._policy_iteration import Visit, known_values, policy_iteration
from confbound.optimize._requirements import Constraint, Cost, Requirements
from confbound.optimize._selective import selective_policy
from confbound.values import (
    Evaluation,
    baseline_of,
    evaluate,
    evaluate_quietly,
    recompilation_error,
    shares_config,
    up_to_date,
)

FamilyFunction = Callable[[PyTree], Pair]

DEFAULT_STEPS = 20
# From steps that are lost in rounding up to one that is greedy for any advantage that is not.
_NATURAL_SIZES = (
    1e-8,
    1e-6,
    1e-5,
    1e-4,
    1e-3,
    4e-3,
    0.016,
    0.06,
    0.25,
    1,
    4,
    16,
    64,
    1e3,
    1e6,
    1e12,
)


def safe_update(
    mdp: ConfMDP,
    family: FamilyFunction,
    params: PyTree,
    *,
    bound: Bound | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = DEFAULT_STEPS,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    cost: Cost | None = None,
    constraints: Iterable[Constraint] = (),
) -> tuple[PyTree, Certificate]:
    """Maximises a bound over a family, and moves only if the certificate is positive.

    It is pure, and starts a fresh optimiser state. If nothing is certified, the params come back
    unchanged with a certificate that does not improve.

    Args:
        mdp: The problem.
        family: A function `params -> Pair`.
        params: Any pytree. Only floating arrays are trained.
        bound: `certify` by default.
        optimizer: Any optax optimiser, Adam by default. It gives the directions, and the step
            size is searched for, so its learning rate does not matter.
        steps: The most optimiser steps that are taken on the bound.
        trainable: Marks what may change, as booleans in a prefix of `params` or as a predicate
            on leaves.
        project: Maps params into the allowed set. It is applied to every trial.
        cost: A differentiable function from params to one number, in units of return. The
            certificate is then on the gain less the rise in cost.
        constraints: Each is proved for the new params, in the model, whatever the bound. A start
            that breaks one is an error. They set the directions, so no `optimizer` can.
    """
    ascent = Ascent(optimizer, steps, trainable, project)
    refuse_wrapping("family", family)
    params = eqx.combine(*ascent.partition(params))
    current = evaluate(mdp, family(params))
    config_is_fixed = keeps_config(current, family, params)
    requirements = requirements_of(current, params, ascent, cost, constraints)
    bound = as_bound(bound)
    return update(current, family, params, bound, ascent, requirements, 0.0, config_is_fixed)


def requirements_of(
    start: Evaluation,
    params: PyTree,
    ascent: Ascent,
    cost: Cost | None,
    constraints: Iterable[Constraint],
) -> Requirements:
    requirements = Requirements.checked(start, params, cost, constraints)
    if requirements.problems and ascent.optimizer is not None:
        raise ValueError(
            "optimizer cannot be used with constraints, since its directions know nothing of "
            "them. Leave it out."
        )
    return requirements


def keeps_config(current: Evaluation, family: FamilyFunction, params: PyTree) -> bool:
    """Whether the family returns the current configuration itself, whatever its params.

    That spares comparing the two, but arrays lose their identity on the way into `jit`.
    """
    return eqx.filter_eval_shape(lambda params: shares_config(current, family(params)), params)


@eqx.filter_jit
def update(
    current: Evaluation,
    family: Any,
    params: PyTree,
    bound: Bound,
    ascent: Ascent,
    requirements: Requirements,
    negligible: Array | float = 0.0,
    config_is_fixed: bool = False,
) -> tuple[PyTree, Certificate]:
    """`safe_update` from an evaluation.

    Args:
        negligible: A natural step that gains no more has stalled.
        config_is_fixed: The result of `keeps_config`.
    """
    current = up_to_date(current)
    origin = params

    def objective(params: PyTree) -> Certificate:
        candidate = family(params)
        if config_is_fixed:
            candidate = Pair(candidate.policy, current.pair.config)
        certificate = bound(current, candidate)
        if not isinstance(certificate, Certificate):
            raise ValueError(f"bound must return a Certificate, not {type(certificate).__name__}.")
        return requirements.net(certificate, requirements.cost(origin), requirements.cost(params))

    def margins(params: PyTree) -> Margins:
        """With room for a family that is compiled anew."""
        evaluations = requirements.evaluations(family(params))
        errors = [recompilation_error(baseline_of(each)) for each in evaluations]
        return requirements.margins(evaluations) - jax.lax.stop_gradient(jnp.array(errors))

    def if_feasible(params: PyTree) -> Certificate:
        return widened(objective(params), 0, applies=(margins(params) >= 0).all())

    natural = hasattr(family, "natural_step")
    start = params
    if jax.eval_shape(lambda: objective(params)).worlds is not None:
        start = _selective_start(current, family, params, bound, ascent)
        natural &= config_is_fixed
    elif natural:
        start = _natural_start(current, family, params, if_feasible, ascent, negligible)
    if requirements.problems:
        if start is not params:
            start = select((margins(start) >= 0).all(), start, params)
        best, certificate, kept = ascend_within(lambda x: (objective(x), margins(x)), start, ascent)
        holds = (kept >= 0).all() | ~certificate.improves
        certificate = widened(certificate, 0, applies=holds, details={"margins": kept})
    else:
        best, certificate = ascend(objective, start, ascent, explore=not natural)
    certificate = widened(certificate, recompilation_error(baseline_of(current), certificate))
    return select(certificate.improves, best, params), certificate


def _selective_start(
    current: Evaluation, family: Any, params: PyTree, bound: Bound, ascent: Ascent
) -> PyTree:
    """Only a family that can take on any policy has one."""
    allowed = getattr(family, "free_actions", None)
    if allowed is None:
        return params

    def judge(policy: Array) -> Certificate:
        return bound(current, Pair(policy, current.pair.config))

    policy = selective_policy(judge, current.pair.policy, baseline_of(current).q, allowed)
    return ascent.constrain(family.with_policy(params, policy), params)


def _natural_start(
    current: Evaluation,
    family: Any,
    params: PyTree,
    objective: Objective,
    ascent: Ascent,
    negligible: Array | float,
) -> PyTree:
    """The shortest natural step with nearly the best gain: longer ones only saturate the logits."""
    free, fixed = ascent.partition(params)
    noise = recompilation_error(baseline_of(current))
    sizes = jnp.array(_NATURAL_SIZES, current.v.dtype)

    def step(free: PyTree, evaluation: Evaluation, size: Array) -> PyTree:
        moved = family.natural_step(eqx.combine(free, fixed), evaluation, size)
        return ascent.partition(ascent.constrain(moved, params))[0]

    def gain(free: PyTree) -> Array:
        return objective(eqx.combine(free, fixed)).lower

    def after_policy_iteration() -> PyTree:
        """Finds gains that no single step shows, since they lie in states that are not reached."""

        def visit(free: PyTree, evaluation: Evaluation) -> Visit:
            greedy = step(free, evaluation, sizes[-1])
            return Visit(free, evaluation.valid, known_values(evaluation), greedy, jnp.array(True))

        def evaluated(free: PyTree) -> Visit:
            return visit(free, evaluate_quietly(current.mdp, family(eqx.combine(free, fixed))))

        return policy_iteration(evaluated, visit(free, current), noise + negligible)[0]

    def judge(gains: Array, index: Array) -> tuple[Array, PyTree]:
        """The last trial is policy iteration's. One loop for all compiles the bound once."""
        stalled = (index == len(sizes)) & ~(gains.max() > noise + negligible)
        trial = jax.lax.cond(stalled, after_policy_iteration, lambda: sized(index))
        return gains.at[index].set(gain(trial)), trial

    def sized(index: Array) -> PyTree:
        return step(free, current, sizes[jnp.minimum(index, len(sizes) - 1)])

    unknown = jnp.full(len(sizes) + 1, -jnp.inf, sizes.dtype)
    gains, last = jax.lax.fori_loop(
        0, len(unknown), lambda index, state: judge(state[0], index), (unknown, free)
    )
    best = gains[:-1].max()
    shortest = sized(jnp.argmax(gains >= GOOD_ENOUGH * best))
    start = select(best > noise + negligible, shortest, select(gains[-1] > noise, last, free))
    return eqx.combine(start, fixed)

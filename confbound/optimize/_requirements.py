"""What a decision costs, and the levels that it must keep."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from confbound.model import ConfMDP, Pair, closure, live_states, rewards, weights, without_rewards
from confbound.numerics import Certificate, as_array, as_function, concrete, growth, known_true
from confbound.robust import least_return
from confbound.values import (
    Evaluation,
    baseline_of,
    evaluate,
    evaluate_quietly,
    recompilation_error,
)

Cost = Callable[[PyTree], ArrayLike]


class Constraint(NamedTuple):
    """The return under another reward must stay at or above a level.

    For a ceiling, negate both. Rewards that a configuration pays on its outcomes do not count. A
    level of 0 on a reward that is never positive says "never", and is kept exactly.

    Attributes:
        reward: In any form that `ConfMDP` takes. It is discounted like the problem's own.
        at_least: The level, in units of that return.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> family, params = cb.families.tabular(mdp, cb.Pair([0, 0], moves), change="policy")
        >>> rarely_push = cb.Constraint([[0.0, -1.0], [0.0, 0.0]], at_least=-0.5)
        >>> result = cb.improve(mdp, family, params, constraints=[rarely_push])
        >>> round(float(result.pair.policy[0, 1]), 2)
        0.29
    """

    reward: Any
    at_least: ArrayLike


class BrokenConstraint(ValueError):
    """The start is certain to fall short of the constraint at `index`, by `shortfall`."""

    def __init__(self, index: int, reached: float, level: float) -> None:
        super().__init__(index, reached, level)
        self.index = index
        self.shortfall = level - reached

    def __str__(self) -> str:
        _, reached, level = self.args
        return (
            f"The start breaks constraints[{self.index}] by {self.shortfall:.6g}: its return is "
            f"{reached:.6g}, and must be at least {level:.6g}. Lower the level, or start from a "
            "pair that meets it."
        )


class Requirements(eqx.Module):
    """A cost and constraints, checked against the params and the evaluation at the start.

    Attributes:
        starts: For each constraint, the start's evaluation under its reward.
        worlds: Those of a robust bound, in all of which the constraints must hold.
    """

    cost_function: Cost | None = None
    starts: tuple[Evaluation, ...] = ()
    levels: tuple[Float[Array, ""], ...] = ()
    worlds: Any = None

    @staticmethod
    def checked(
        start: Evaluation, params: PyTree, cost: Cost | None, constraints: Iterable[Constraint]
    ) -> "Requirements":
        if isinstance(constraints, Constraint):
            constraints = [constraints]
        starts = []
        levels = []
        for index, constraint in enumerate(constraints):
            try:
                evaluation, level = _evaluated(start, constraint)
            except ValueError as error:
                raise ValueError(f"constraints[{index}]: {error}") from None
            # A start that is within rounding of its level passes.
            if known_true(evaluation.expected_return + evaluation.error_bound < level):
                raise BrokenConstraint(index, float(evaluation.expected_return), float(level))
            starts.append(evaluation)
            levels.append(level)
        cost = None if cost is None else as_function("cost", cost)
        requirements = Requirements(cost, tuple(starts), tuple(levels))
        if (paid := concrete(requirements.cost(params))) is not None and not abs(paid) < jnp.inf:
            raise ValueError(f"cost(params) is {paid} at the start, but must be finite.")
        return requirements

    def under(self, certificate: Certificate) -> "Requirements":
        """The same, for whatever a bound that gives this certificate is about."""
        return dataclasses.replace(self, worlds=certificate.worlds)

    def cost(self, params: PyTree) -> Array | float:
        if self.cost_function is None:
            return 0.0
        paid = as_array("cost(params)", self.cost_function(params))
        if paid.ndim:
            raise ValueError(f"cost(params) must be one number, not an array {paid.shape}.")
        return paid

    def net(self, gross: Certificate, old_cost: ArrayLike, new_cost: ArrayLike) -> Certificate:
        """The certificate on a gain, less the rise in cost."""
        if self.cost_function is None:
            return gross
        dtype = gross.estimate.dtype
        coarser = max(dtype, jnp.result_type(new_cost, float), key=lambda x: jnp.finfo(x).eps)
        old_cost, new_cost = (jnp.asarray(x, dtype) for x in (old_cost, new_cost))
        # Like a family, a cost function may round differently when it is compiled anew.
        share = growth(32, coarser).astype(dtype)
        sizes = jnp.abs(old_cost) + jnp.abs(new_cost)
        rounding = share * sizes + growth(4, dtype) * (jnp.abs(gross.estimate) + gross.penalty)
        return Certificate(
            gross.estimate - (new_cost - old_cost),
            gross.penalty + jax.lax.stop_gradient(rounding),
            applies=gross.applies,
            basis=gross.basis,
            about=gross.about,
            details=gross.details,
            worlds=gross.worlds,
        )

    def margins(self, pair: Pair, *, recompiled: bool = False) -> list[Float[Array, ""]]:
        """Each return is at least this far above its level. -inf stands for unknown.

        Args:
            recompiled: Whether to leave room for a family that is compiled anew.
        """
        pair = _unpaid(pair)
        margins = []
        for start, level in zip(self.starts, self.levels, strict=True):
            worst = None
            if self.worlds is not None:
                worst = least_return(start, pair, self.worlds.uncertainty)
            margins.append(
                _margin(evaluate_quietly(start.mdp, pair, like=start), worst, level, recompiled)
            )
        return margins


def checked_certificate(certificate: object) -> Certificate:
    if not isinstance(certificate, Certificate):
        raise ValueError(f"bound must return a Certificate, not {type(certificate).__name__}.")
    return certificate


@eqx.filter_jit
def _margin(
    evaluation: Evaluation, worst: Array | None, level: Array, recompiled: bool
) -> Float[Array, ""]:
    """`worst` is at most the return in any world, if there are others than the model."""
    reached = evaluation.expected_return if worst is None else worst
    error = evaluation.error_bound if worst is None else 0
    error += recompiled * recompilation_error(baseline_of(evaluation))
    error += growth(4, reached.dtype) * (jnp.abs(reached) + jnp.abs(level) + error)
    margin = reached - level - jax.lax.stop_gradient(error)
    margin = jnp.where(evaluation.valid & jnp.isfinite(margin), margin, -jnp.inf)
    is_in_doubt = evaluation.valid & (margin < 0) & (level <= 0)
    return jnp.where(_never_loses(evaluation, is_in_doubt, worst is not None), abs(level), margin)


def _never_loses(evaluation: Evaluation, is_asked: Array, is_robust: bool) -> Bool[Array, ""]:
    """Whether no step that can happen pays less than 0, which no rounding can change."""
    mdp = evaluation.mdp
    moves = jax.lax.stop_gradient(baseline_of(evaluation).chain).possible_moves()
    loses = ((weights(moves.config) > 0) & (rewards(mdp, moves.config) < 0)).any(-1)
    may_lose = live_states(mdp) & (loses & (moves.policy > 0)).any(-1)
    if is_robust:
        # Another world may go anywhere, so the reward must not depend on the next state.
        return is_asked & ~may_lose.any() & (not callable(mdp.reward) and mdp.reward.ndim < 3)
    # The search for the visited states can be long, so it is left out where the answer is known.
    is_asked &= evaluation.expected_return + evaluation.error_bound >= 0
    initial = is_asked & (mdp.initial > 0)
    visited, _ = closure(initial, lambda states: moves.push(states.astype(mdp.initial.dtype)) > 0)
    return is_asked & ~(visited & may_lose).any()


def _unpaid(pair: Pair) -> Pair:
    return Pair(pair.policy, without_rewards(pair.config))


def _evaluated(start: Evaluation, constraint: Constraint) -> tuple[Evaluation, Array]:
    """The start under the constraint's reward, and the level in the same dtype."""
    if not isinstance(constraint, Constraint):
        raise ValueError(f"it must be a Constraint(reward, at_least), not {constraint!r:.60}.")
    mdp = start.mdp
    metrics = mdp.state_metric, mdp.action_metric
    problem = ConfMDP(
        constraint.reward, mdp.discount, mdp.initial, *metrics, mdp.available, mdp.terminal
    )
    evaluation = evaluate(problem, _unpaid(start.pair))
    level = as_array("at_least", constraint.at_least, evaluation.v.dtype)
    if level.ndim or known_true(~jnp.isfinite(level)):
        raise ValueError(f"at_least must be one finite number, not {constraint.at_least}.")
    return evaluation, level

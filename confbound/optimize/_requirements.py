"""What a decision costs, and the levels that it must keep."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from confbound.model import ConfMDP, Pair, without_rewards
from confbound.numerics import Certificate, as_array, as_function, concrete, growth, known_true
from confbound.values import (
    Evaluation,
    evaluate,
    evaluate_quietly,
)

Cost = Callable[[PyTree], ArrayLike]


class Constraint(NamedTuple):
    """The return under another reward must stay at or above a level.

    For a ceiling, negate both. Rewards that a configuration pays on its outcomes do not count.

    Attributes:
        reward: In any form that `ConfMDP` takes. It is discounted like the problem's own.
        at_least: The level, in units of that return.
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
        problems: For each constraint, the problem with its reward.
    """

    cost_function: Cost | None = None
    problems: tuple[ConfMDP, ...] = ()
    levels: tuple[Float[Array, ""], ...] = ()

    @staticmethod
    def checked(
        start: Evaluation, params: PyTree, cost: Cost | None, constraints: Iterable[Constraint]
    ) -> "Requirements":
        if isinstance(constraints, Constraint):
            constraints = [constraints]
        problems = []
        levels = []
        for index, constraint in enumerate(constraints):
            try:
                evaluation, level = _evaluated(start, constraint)
            except ValueError as error:
                raise ValueError(f"constraints[{index}]: {error}") from None
            # A start that is within rounding of its level passes.
            if known_true(evaluation.expected_return + evaluation.error_bound < level):
                raise BrokenConstraint(index, float(evaluation.expected_return), float(level))
            problems.append(evaluation.mdp)
            levels.append(level)
        cost = None if cost is None else as_function("cost", cost)
        requirements = Requirements(cost, tuple(problems), tuple(levels))
        if (paid := concrete(requirements.cost(params))) is not None and not abs(paid) < jnp.inf:
            raise ValueError(f"cost(params) is {paid} at the start, but must be finite.")
        return requirements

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

    def evaluations(self, pair: Pair) -> list[Evaluation]:
        return [evaluate_quietly(problem, _unpaid(pair)) for problem in self.problems]

    def margins(self, evaluations: list[Evaluation]) -> Float[Array, " constraints"]:
        """Each return is at least this far above its level. -inf stands for unknown."""
        return jnp.array(list(map(_margin, evaluations, self.levels)))


@eqx.filter_jit
def _margin(evaluation: Evaluation, level: Array) -> Float[Array, ""]:
    reached = evaluation.expected_return
    error = evaluation.error_bound
    error += growth(4, reached.dtype) * (jnp.abs(reached) + jnp.abs(level) + error)
    margin = reached - level - jax.lax.stop_gradient(error)
    return jnp.where(evaluation.valid & jnp.isfinite(margin), margin, -jnp.inf)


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

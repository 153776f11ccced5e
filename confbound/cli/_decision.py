"""The costs, constraints and limits of `improve`: from flags to options, and into the report."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

import confbound as cb
from confbound import families
from confbound.cli._report import Report, down, nearest
from confbound.cli._request import Request, amount_of, amounts_by_name
from confbound.cli._sources import BY_STATE, mixture_of
from confbound.model import Discounting, Problem
from confbound.optimize import BrokenConstraint
from confbound.search import Constraint, Improvement


class _Limit(NamedTuple):
    """One --at-least or --at-most."""

    table: str
    side: str
    level: float

    def constraint(self, problem: Problem) -> Constraint:
        sign = 1 if self.side == "at least" else -1
        return Constraint(sign * cb.io.read_reward(self.table, problem), sign * self.level)


def with_allowed_actions(request: Request, problem: Problem) -> Problem:
    family = problem.family
    if not (isinstance(family, families.Family) and isinstance(family.policy, families.Tabular)):
        request.refuse(BY_STATE, "this problem's policy cannot be set state by state")
        return problem
    if request.allowed is None:
        return problem
    allowed = cb.io.read_allowed(request.allowed, problem)
    side = families.rising_only(problem.mdp, family.policy, problem.params["policy"], allowed)
    return eqx.tree_at(lambda problem: problem.family.policy, problem, side)


def options(request: Request, problem: Problem) -> dict[str, Any]:
    """Keyword arguments of `improve`."""
    return {
        "cost": _cost(request, problem),
        "constraints": [limit.constraint(problem) for limit in _limits(request)],
        "deterministic": request.deterministic,
        "max_changes": request.max_changes,
    }


def _limits(request: Request) -> list[_Limit]:
    limits = []
    for side, entries in (("at least", request.at_least), ("at most", request.at_most)):
        flag = f"--{side.replace(' ', '-')}"
        for entry in entries or []:
            if not (table := entry.rpartition("=")[0]):
                raise ValueError(f"{flag} {entry}: write TABLE=LEVEL.")
            limits.append(_Limit(table, side, amount_of(flag, entry)))
    return limits


def _cost(request: Request, problem: Problem) -> Callable[..., Array] | None:
    if not (request.cost or request.step_cost):
        return None
    if mixture_of(problem) is None:
        request.refuse("--cost --step-cost", "give several tables or environments to choose among")
    if problem.mdp.terminal is not None:
        request.refuse(
            "--step-cost",
            "the number of steps depends on the policy. Take the cost off the rewards in that "
            "configuration's table",
        )
    if problem.mdp.average:
        request.refuse("--cost", "one payment changes no average. Give a --step-cost")
    names = problem.config_labels
    once = amounts_by_name("--cost", request.cost, names)
    each_step = amounts_by_name("--step-cost", request.step_cost, names)
    is_discounted = request.step_cost and not problem.mdp.average
    steps = float(Discounting(problem.mdp).steps) if is_discounted else 1
    prices = [once[name] + steps * each_step[name] for name in names]
    return jax.tree_util.Partial(_mean_price, jnp.array(prices))


def _mean_price(prices: Array, params: dict[str, Array]) -> Array:
    return (families.softmax(params["config"], True) * prices).sum()


def in_words(request: Request, broken: BrokenConstraint) -> ValueError:
    table, side, level = _limits(request)[broken.index]
    return ValueError(
        f"The return under {table} must be {side} {level:g}, but the start breaks that by "
        f"{nearest(broken.shortfall)}. Relax the level, or start from another policy."
    )


def add_constraints(report: Report, result: Improvement) -> None:
    assert result.margins is not None
    entries, rows = [], []
    for limit, margin in zip(_limits(report.request), result.margins[-1], strict=True):
        entries.append({**limit._asdict(), "margin": margin})
        rows.append([limit.table, f"{limit.side} {limit.level:g}", down(margin)])
    report.table(["Constraint", "Level", ">Margin in the model"], rows, constraints=entries)

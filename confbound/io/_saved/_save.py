"""Describes a problem as kinds and arrays, in the format of docs/file-format.md.

A file holds no code. So each part of the problem is stored as the name of one of our own types,
with the arrays that make it.
"""

from typing import Any

import numpy as np

from confbound import metrics, model
from confbound.families import Family, Fixed, Mixture, Tabular
from confbound.io._messages import shown
from confbound.io._models import require_problem
from confbound.io._saved._archive import Arrays, write_archive
from confbound.io._saved._load import LABELS, METRICS, rebuild
from confbound.io._tables import FilePath, replacing
from confbound.model import Problem, RepeatedReward, TransitionReward

# A part of a problem is described by its kind and its arrays.
_Part = tuple[str, dict[str, Any]]
_OF_A_SIDE = ("vertices", "logits", "allowed", "ceiling", "next_state", "reward")


def save(path: FilePath, problem: Problem) -> None:
    """Writes a problem to one .npz file. A failure leaves any old file intact.

    Args:
        path: Exactly where to write. No ending is added.
        problem: A file holds no code, so the family must come from `families`, and the reward must
            be an array or come from a loader.

    Examples:
        >>> from pathlib import Path
        >>> import confbound as cb
        >>> _ = Path("machine.csv").write_text('''state,action,next state,probability,reward
        ... new,run,new,0.9,100
        ... new,run,worn,0.1,100
        ... worn,run,worn,1,60
        ... worn,service,new,1,-30
        ... ''')
        >>> problem = cb.io.read_csv("machine.csv", 0.9)
        >>> cb.io.save("machine.npz", problem)
        >>> Path("machine.npz").exists()
        True
    """
    require_problem(problem)
    try:
        description, arrays = _describe(problem)
        # Whatever `load` would refuse is refused now, while the problem is still at hand.
        rebuild(description, arrays)
    except ValueError as error:
        raise ValueError(f"Cannot save {shown(path)}: {error}") from None
    with replacing(path) as file:
        write_archive(file, description, arrays)


def _describe(problem: Problem) -> tuple[dict[str, Any], Arrays]:
    """Returns the description and the arrays of a problem's file. What is absent has no array."""
    mdp = problem.mdp
    parts = _describe_sides(problem.family, problem.params)
    parts["reward"] = _describe_reward(mdp.reward)
    for name in ("state_metric", "action_metric"):
        if (metric := getattr(mdp, name)) is not None:
            parts[name] = _describe_metric(name, metric)
    arrays = {"discount": mdp.discount, "initial": mdp.initial, "available": mdp.available}
    arrays |= {
        "terminal": mdp.terminal,
        "costs": problem.costs or None,
        "average": mdp.average or None,
    }
    for name, (_, fields) in parts.items():
        arrays |= {f"{name}.{field}": value for field, value in fields.items()}
    description: dict[str, Any] = {name: kind for name, (kind, _) in parts.items()}
    description |= {name: list(getattr(problem, name)) for name in LABELS}
    if mdp.guessed:
        description["guessed"] = True
    # Without this entry, a file of float32 counts as rounded once, and one of float64 as exact.
    error = [float(x) for x in model.storage_error_of(mdp)]
    if any(error) or mdp.discount.dtype == np.float32:
        description["storage_error"] = error
    return description, {name: np.asarray(x) for name, x in arrays.items() if x is not None}


def _describe_reward(reward: Any) -> _Part:
    """Describes a dense or sparse reward, which may be repeated at each step of a horizon."""
    if type(reward) is RepeatedReward:
        kind, fields = _describe_reward(reward.reward)
        return kind, {"period": reward.period} | fields
    if type(reward) is TransitionReward:
        fields = {"next_state": reward.next_state, "values": reward.reward}
        return "sparse", fields | {"elsewhere": reward.elsewhere}
    if callable(reward):
        raise ValueError("the reward is a function, and a file holds no code. Give it as an array.")
    return "array", {"values": reward}


def _describe_metric(name: str, metric: metrics.Metric) -> _Part:
    """Describes a metric by the function of `metrics` that makes it, and by its arguments."""
    kind = next((kind for kind in METRICS if type(metric) is METRICS[kind][0]), None)
    if kind is None:
        raise ValueError(f"{name} is a {type(metric).__name__}, not one of confbound.metrics.")
    if not metric.is_valid():
        raise ValueError(f"{name} is not a valid metric.")
    # The argument `n` is kept in the attribute `size`. A field that is None gets no array.
    arguments = {x: getattr(metric, "size" if x == "n" else x) for x in METRICS[kind][1]}
    return kind, arguments | {"iterations": getattr(metric, "iterations", None)}


def _describe_sides(family: Any, params: Any) -> dict[str, _Part]:
    """Describes the two sides of a family, which are its policy and its configuration."""
    if type(family) is not Family:
        raise ValueError(
            f"the family is a {type(family).__name__}, and a file holds no code. Families from "
            "families.tabular and families.mixture can be saved: to keep the current pair, use "
            "families.tabular(problem.mdp, problem.pair)."
        )
    sides = {"policy": family.policy, "config": family.config}
    free = {name for name, side in sides.items() if type(side) is not Fixed}
    if not isinstance(params, dict) or params.keys() != free:
        raise ValueError(f"params must be a dict with exactly the keys {sorted(free)}.")
    return {name: _describe_side(side, params.get(name)) for name, side in sides.items()}


def _describe_side(side: Any, logits: Any) -> _Part:
    """Describes a policy or a configuration that is fixed, tabular or a mixture.

    `logits` are its entry in the params, or None if it is fixed. Fields that it lacks are None.
    """
    if type(side) is Fixed:
        slots = {
            "next_state": model.support(side.value),
            "reward": model.outcome_rewards(side.value),
        }
        return "fixed", {"probability": model.weights(side.value)} | slots
    if type(side) in (Tabular, Mixture):
        fields = {name: getattr(side, name, None) for name in _OF_A_SIDE}
        return type(side).__name__.lower(), fields | {"logits": logits}
    raise ValueError(f"a side of the family is a {type(side).__name__}, and a file holds no code.")

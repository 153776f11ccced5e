"""Writing a problem as kinds and arrays, in the format of docs/file-format.md."""

from typing import Any

import numpy as np

from confbound.families import Family, Fixed, Mixture, Tabular
from confbound.io._files import FilePath, replacing
from confbound.io._messages import shown
from confbound.io.archives._archive import Arrays, write_archive
from confbound.io.archives._load import rebuild
from confbound.io.assembly import require_problem
from confbound.metrics import Discrete, Euclidean, Graph, Grid, Line, Metric, Table
from confbound.model import (
    Problem,
    RepeatedReward,
    TransitionReward,
    outcome_rewards,
    support,
    weights,
)

# For each metric: its constructor, and the field that holds each of that constructor's arguments.
_METRICS: dict[type, tuple[str, dict[str, str]]] = {
    Discrete: ("discrete", {"n": "size"}),
    Line: ("line", {"points": "points"}),
    Euclidean: ("euclidean", {"points": "points"}),
    Grid: ("grid", {"shape": "shape", "spacing": "spacing"}),
    Graph: ("graph", {"n": "size", "edges": "edges", "lengths": "lengths"}),
    Table: ("matrix", {"distances": "distances"}),
}

_Part = tuple[str, dict[str, Any]]


def save(path: FilePath, problem: Problem) -> None:
    """Writes a problem to one .npz file, at exactly this path. A failure leaves the old file.

    The family must come from `families`, and the reward must be an array or come from a loader:
    a file holds no code.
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
    mdp = problem.mdp
    parts = _sides(problem.family, problem.params) | {"reward": _reward(mdp.reward)}
    for name in ("state_metric", "action_metric"):
        if (metric := getattr(mdp, name)) is not None:
            parts[name] = _metric(name, metric)
    arrays = {"discount": mdp.discount, "initial": mdp.initial, "available": mdp.available}
    arrays |= {"terminal": mdp.terminal, "costs": problem.costs or None}
    for name, (_, fields) in parts.items():
        arrays |= {f"{name}.{field}": value for field, value in fields.items()}
    labels = ("state_labels", "action_labels", "config_labels")
    description: dict[str, Any] = {name: kind for name, (kind, _) in parts.items()}
    description |= {name: list(getattr(problem, name)) for name in labels}
    return description, {name: np.asarray(x) for name, x in arrays.items() if x is not None}


def _reward(reward: Any) -> _Part:
    if type(reward) is RepeatedReward:
        kind, fields = _reward(reward.reward)
        return kind, {"period": reward.period} | fields
    if type(reward) is TransitionReward:
        fields = {"next_state": reward.next_state, "values": reward.reward}
        return "sparse", fields | {"elsewhere": reward.elsewhere}
    if callable(reward):
        raise ValueError("the reward is a function, and a file holds no code. Give it as an array.")
    return "array", {"values": reward}


def _metric(name: str, metric: Metric) -> _Part:
    if type(metric) not in _METRICS:
        raise ValueError(f"{name} is a {type(metric).__name__}, not one of confbound.metrics.")
    if not metric.is_valid():
        raise ValueError(f"{name} is not a valid metric.")
    kind, fields = _METRICS[type(metric)]
    arguments = {argument: getattr(metric, field) for argument, field in fields.items()}
    return kind, arguments | {"iterations": getattr(metric, "iterations", None)}


def _sides(family: Any, params: Any) -> dict[str, _Part]:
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
    return {name: _side(side, params.get(name)) for name, side in sides.items()}


def _side(side: Any, logits: Any) -> _Part:
    if type(side) is Fixed:
        slots = {"next_state": support(side.value), "reward": outcome_rewards(side.value)}
        return "fixed", {"probability": weights(side.value)} | slots
    if type(side) is Tabular:
        slots = {"next_state": side.next_state, "reward": side.reward}
        limits = {"allowed": side.allowed, "ceiling": side.ceiling}
        return "tabular", {"logits": logits} | limits | slots
    if type(side) is Mixture:
        slots = {"next_state": side.next_state, "reward": side.reward}
        return "mixture", {"vertices": side.vertices, "logits": logits} | slots
    raise ValueError(f"a side of the family is a {type(side).__name__}, and a file holds no code.")

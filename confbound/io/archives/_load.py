"""Rebuilding a saved problem, with every check that a new one gets."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jaxtyping import Array

from confbound import metrics
from confbound.families import Family, Fixed, Mixture, Tabular
from confbound.io._files import FilePath, as_path
from confbound.io._messages import shown
from confbound.io.archives._archive import MAX_BYTES, Arrays, read_archive
from confbound.model import (
    ConfMDP,
    Pair,
    Problem,
    RepeatedReward,
    TransitionReward,
    check_pair,
    conform,
    on_support,
)
from confbound.numerics import as_array, as_floats, positive_integer

_METRICS: dict[str, tuple[Callable[..., metrics.Metric], tuple[str, ...]]] = {
    "discrete": (metrics.discrete, ("n",)),
    "line": (metrics.line, ("points",)),
    "euclidean": (metrics.euclidean, ("points",)),
    "grid": (metrics.grid, ("shape", "spacing")),
    "graph": (metrics.graph, ("n", "edges", "lengths")),
    "matrix": (metrics.matrix, ("distances",)),
}
_DTYPES = {"floats": "f", "integers": "iu", "booleans": "b", "numbers": "fiu"}


def load(path: FilePath, *, max_bytes: int = MAX_BYTES) -> Problem:
    """Reads a problem that `save` wrote. It never runs code from the file.

    Args:
        max_bytes: A file that would unpack to more is refused unread.
    """
    max_bytes = positive_integer("max_bytes", max_bytes)
    with as_path(path).open("rb") as file:
        try:
            return rebuild(*read_archive(file, max_bytes))
        except ValueError as error:
            raise ValueError(f"Cannot load {shown(path)}: {error}") from None


class _Contents:
    """Hands out the parts of a file, each checked for its type and shape."""

    def __init__(self, description: Any, arrays: Arrays) -> None:
        if not isinstance(description, dict):
            raise ValueError("its description is not a JSON object.")
        self.description, self.unread = description, dict(arrays)
        self.states, self.actions = (len(self.labels(f"{x}_labels")) for x in ("state", "action"))

    def labels(self, name: str) -> list[str]:
        labels = self.description.get(name)
        if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
            raise ValueError(f"{name} must be a list of texts.")
        return labels

    def kind(self, name: str, kinds: Collection[str]) -> str:
        if (kind := self.description.get(name)) not in list(kinds):
            raise ValueError(f"{name} is of kind {kind!r}, not one of {', '.join(kinds)}.")
        return str(kind)

    def take(self, name: str, holding: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """The array of that name. A length of -1 in `shape` stands for any but 0."""
        if (array := self.unread.pop(name, None)) is None:
            raise ValueError(f"the array {name} is missing.")
        if array.dtype.kind not in _DTYPES[holding]:
            raise ValueError(f"{name} must hold {holding}, not {array.dtype}.")
        if shape is not None and not _fits(array.shape, shape):
            raise ValueError(f"{name} has shape {array.shape}, but must have {shape}.")
        return array

    def take_for_jax(self, name: str, holding: str, shape: tuple[int, ...]) -> Array:
        return as_array(name, self.take(name, holding, shape))

    def successors(self, name: str, states: int) -> np.ndarray:
        array = self.take(name, "integers", (states, self.actions, -1))
        if array.min() < 0 or array.max() >= states:
            raise ValueError(f"{name} is out of range: the states are 0 to {states - 1}.")
        return array


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    lengths = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(n > 0 and m in (n, -1) for n, m in lengths)


def rebuild(description: Any, arrays: Arrays) -> Problem:
    contents = _Contents(description, arrays)
    rows = contents.states, contents.actions
    mdp = ConfMDP(
        _reward(contents),
        contents.take("discount", "floats", ()),
        contents.take("initial", "floats", rows[:1]),
        _metric(contents, "state_metric", contents.states),
        _metric(contents, "action_metric", contents.actions),
        contents.take("available", "booleans", rows) if "available" in arrays else None,
        contents.take("terminal", "booleans", rows[:1]) if "terminal" in arrays else None,
    )
    params: dict[str, Any] = {}
    policy = _side(contents, "policy", rows, None, params)
    sparse = "config.next_state" in arrays
    support = (
        as_array("next_state", contents.successors("config.next_state", contents.states))
        if sparse
        else None
    )
    shape = (*rows, contents.states) if support is None else support.shape
    family = Family(policy, _side(contents, "config", shape, support, params))
    costs = "costs" in arrays and bool(contents.take("costs", "booleans", ()))
    if contents.unread:
        raise ValueError(
            f"the array {shown(next(iter(contents.unread)))} is not part of the format."
        )
    labels = [contents.labels(f"{name}_labels") for name in ("state", "action", "config")]
    _check_family(mdp, family, params, labels[2])
    return Problem(mdp, family, params, *labels, costs=costs)


def _reward(contents: _Contents) -> np.ndarray | TransitionReward | RepeatedReward:
    if "reward.period" not in contents.unread:
        return _plain_reward(contents, contents.states)
    period = int(contents.take("reward.period", "integers", ()))
    if period < 1 or contents.states % period:
        raise ValueError(f"reward.period must divide the {contents.states} states.")
    reward = _plain_reward(contents, period)
    if isinstance(reward, TransitionReward):
        return RepeatedReward(reward, period)
    if not reward.ndim or reward.shape != (period, contents.actions, period)[: reward.ndim]:
        raise ValueError(f"reward.values has shape {reward.shape}, but the period is {period}.")
    return RepeatedReward(as_floats("reward", reward), period)


def _plain_reward(contents: _Contents, states: int) -> np.ndarray | TransitionReward:
    if contents.kind("reward", ["array", "sparse"]) == "array":
        return contents.take("reward.values", "floats")
    support = contents.successors("reward.next_state", states)
    values = contents.take("reward.values", "floats", support.shape)
    elsewhere = contents.take("reward.elsewhere", "floats", support.shape[:2])
    if (support[..., 1:] < support[..., :-1]).any():
        raise ValueError("each row of reward.next_state must be sorted.")
    if not (np.isfinite(values).all() and np.isfinite(elsewhere).all()):
        raise ValueError("reward must be finite.")
    return TransitionReward(
        as_array("next_state", support), as_array("reward", values), as_array("reward", elsewhere)
    )


def _metric(contents: _Contents, name: str, size: int) -> metrics.Metric | None:
    if name not in contents.description:
        return None
    kind = contents.kind(name, _METRICS)
    constructor, required = _METRICS[kind]
    arguments = {key: contents.take(f"{name}.{key}", "numbers")[()] for key in required}
    if kind not in ("discrete", "line") and f"{name}.iterations" in contents.unread:
        arguments["iterations"] = contents.take(f"{name}.iterations", "integers", ())[()]
    # A few bytes can claim any number of points, so compare before a constructor allocates them.
    for key in arguments.keys() & {"n", "shape"}:
        if np.size(arguments[key]) > 64 or math.prod(np.ravel(arguments[key]).tolist()) != size:
            raise ValueError(f"{name}.{key} does not give {size} points.")
    return constructor(**arguments)


def _side(
    contents: _Contents, name: str, shape: tuple[int, ...], support: Any, params: dict[str, Any]
) -> Any:
    """One side of the family. Its logits, if it has any, go into `params`."""
    kind = contents.kind(name, ["fixed", "tabular"] + ["mixture"] * (name == "config"))
    reward = None
    if support is not None and f"{name}.reward" in contents.unread:
        reward = as_floats("reward", contents.take(f"{name}.reward", "floats", shape))
    if kind == "fixed":
        probability = contents.take_for_jax(f"{name}.probability", "floats", shape)
        return Fixed(on_support(support, probability, reward))
    if kind == "tabular":
        params[name] = contents.take_for_jax(f"{name}.logits", "floats", shape)
        allowed = contents.take_for_jax(f"{name}.allowed", "booleans", shape)
        ceiling = _ceiling(contents, allowed) if name == "policy" else None
        return Tabular(allowed, support, reward, ceiling)
    vertices = contents.take_for_jax(f"{name}.vertices", "floats", (-1, *shape))
    params[name] = contents.take_for_jax(f"{name}.logits", "floats", vertices.shape[:1])
    return Mixture(vertices, support, reward)


def _ceiling(contents: _Contents, allowed: Array) -> Array | None:
    if "policy.ceiling" not in contents.unread:
        return None
    ceiling = contents.take_for_jax("policy.ceiling", "floats", allowed.shape)
    if not ((ceiling >= 0) & (ceiling <= 1) & ((ceiling > 0) == allowed)).all():
        raise ValueError("policy.ceiling must be in (0, 1] where policy.allowed is, and else 0.")
    return ceiling


def _check_family(mdp: ConfMDP, family: Family, params: dict[str, Any], names: list[str]) -> None:
    pair = family(params)
    check_pair(*conform(mdp, pair))
    if not isinstance(family.config, Mixture):
        return
    count = len(family.config.vertices)
    if len(names) not in (0, count):
        raise ValueError(f"config_labels has {len(names)} names for {count} configurations.")
    for index in range(count):
        vertex = Pair(pair.policy, family.config.vertex(index))
        check_pair(*conform(mdp, vertex), f"vertices[{index}]")

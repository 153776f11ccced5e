"""A problem as kinds and arrays, in the format of docs/file-format.md, and back again.

The limits of the .npz container are checked from its headers, before anything is unpacked.
"""

import json
import math
import zipfile
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Array
from numpy.lib import format as npy

from confbound import metrics, model
from confbound.families import Family, Fixed, Mixture, Tabular
from confbound.io._files import FilePath, as_path, replacing, shown
from confbound.io._support import require_problem
from confbound.model import Problem, RepeatedReward, TransitionReward
from confbound.numerics import as_array, as_floats, positive_integer

# For each function of `metrics`: what it makes, and the arguments that a file holds.
_METRICS: dict[str, tuple[type, tuple[str, ...]]] = {
    "discrete": (metrics.Discrete, ("n",)),
    "line": (metrics.Line, ("points",)),
    "euclidean": (metrics.Euclidean, ("points",)),
    "grid": (metrics.Grid, ("shape", "spacing")),
    "graph": (metrics.Graph, ("n", "edges", "lengths")),
    "matrix": (metrics.DistanceTable, ("distances",)),
}
_Part = tuple[str, dict[str, Any]]
_LABELS = ("state_labels", "action_labels", "config_labels")
_OF_A_SIDE = ("vertices", "logits", "allowed", "ceiling", "next_state", "reward")
_DTYPES = {"floats": "f", "integers": "iu", "booleans": "b", "numbers": "fiu"}
_VERSIONS = (1, 2, 3)
# The arrays that each version adds. A file is written in the earliest version that holds it.
_SINCE = {"terminal": 2, "reward.period": 2, "config.reward": 2, "policy.ceiling": 2}
_SINCE |= {"costs": 3, "average": 3}
MAX_BYTES = 2**31
_MAX_MEMBERS = 64
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

Arrays = dict[str, Any]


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
        _rebuild(description, arrays)
    except ValueError as error:
        raise ValueError(f"Cannot save {shown(path)}: {error}") from None
    with replacing(path) as file:
        _write_archive(file, description, arrays)


def _describe(problem: Problem) -> tuple[dict[str, Any], Arrays]:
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
    description |= {name: list(getattr(problem, name)) for name in _LABELS}
    if mdp.guessed:
        description["guessed"] = True
    return description, {name: np.asarray(x) for name, x in arrays.items() if x is not None}


def _describe_reward(reward: Any) -> _Part:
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
    kind = next((kind for kind in _METRICS if type(metric) is _METRICS[kind][0]), None)
    if kind is None:
        raise ValueError(f"{name} is a {type(metric).__name__}, not one of confbound.metrics.")
    if not metric.is_valid():
        raise ValueError(f"{name} is not a valid metric.")
    arguments = {x: getattr(metric, "size" if x == "n" else x) for x in _METRICS[kind][1]}
    return kind, arguments | {"iterations": getattr(metric, "iterations", None)}


def _describe_sides(family: Any, params: Any) -> dict[str, _Part]:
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


def load(path: FilePath, *, max_bytes: int = MAX_BYTES) -> Problem:
    """Reads a problem that `save` wrote, in this release or an earlier one.

    It never runs code from the file, and makes every check that a new problem gets.

    Args:
        path: The file.
        max_bytes: A file that would unpack to more is refused unread.

    Returns:
        The `Problem`, with its family, params and labels.

    Examples:
        >>> from pathlib import Path
        >>> import confbound as cb
        >>> _ = Path("machine.csv").write_text('''state,action,next state,probability,reward
        ... new,run,new,0.9,100
        ... new,run,worn,0.1,100
        ... worn,run,worn,1,60
        ... worn,service,new,1,-30
        ... ''')
        >>> cb.io.save("machine.npz", cb.io.read_csv("machine.csv", 0.9))
        >>> cb.io.load("machine.npz").state_labels
        ('new', 'worn')
    """
    max_bytes = positive_integer("max_bytes", max_bytes)
    with as_path(path).open("rb") as file:
        try:
            return _rebuild(*_read_archive(file, max_bytes))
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


def _rebuild(description: Any, arrays: Arrays) -> Problem:
    contents = _Contents(description, arrays)
    rows = contents.states, contents.actions
    mdp = model.ConfMDP(
        _reward(contents),
        contents.take("discount", "floats", ()),
        contents.take("initial", "floats", rows[:1]),
        _metric(contents, "state_metric", contents.states),
        _metric(contents, "action_metric", contents.actions),
        contents.take("available", "booleans", rows) if "available" in arrays else None,
        contents.take("terminal", "booleans", rows[:1]) if "terminal" in arrays else None,
        average="average" in arrays and bool(contents.take("average", "booleans", ())),
        guessed=bool(description.get("guessed")),
    )
    params: dict[str, Any] = {}
    policy = _side(contents, "policy", rows, None, params)
    support = None
    if "config.next_state" in arrays:
        support = as_array("next_state", contents.successors("config.next_state", contents.states))
    shape = (*rows, contents.states) if support is None else support.shape
    family = Family(policy, _side(contents, "config", shape, support, params))
    costs = "costs" in arrays and bool(contents.take("costs", "booleans", ()))
    if unread := list(contents.unread):
        raise ValueError(f"the array {shown(unread[0])} is not part of the format.")
    labels = [contents.labels(name) for name in _LABELS]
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
    arguments = {key: contents.take(f"{name}.{key}", "numbers")[()] for key in _METRICS[kind][1]}
    if kind not in ("discrete", "line") and f"{name}.iterations" in contents.unread:
        arguments["iterations"] = contents.take(f"{name}.iterations", "integers", ())[()]
    # A few bytes can claim any number of points, so compare before a constructor allocates them.
    for key in arguments.keys() & {"n", "shape"}:
        if np.size(arguments[key]) > 64 or math.prod(np.ravel(arguments[key]).tolist()) != size:
            raise ValueError(f"{name}.{key} does not give {size} points.")
    return getattr(metrics, kind)(**arguments)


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
        return Fixed(model.on_support(support, probability, reward))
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


def _check_family(
    mdp: model.ConfMDP, family: Family, params: dict[str, Any], names: list[str]
) -> None:
    pair = family(params)
    model.check_pair(*model.conform(mdp, pair))
    if not isinstance(family.config, Mixture):
        return
    count = len(family.config.vertices)
    if len(names) not in (0, count):
        raise ValueError(f"config_labels has {len(names)} names for {count} configurations.")
    for index in range(count):
        vertex = model.Pair(pair.policy, family.config.vertex(index))
        model.check_pair(*model.conform(mdp, vertex), f"vertices[{index}]")


def _write_archive(file: BinaryIO, description: Mapping[str, Any], arrays: Arrays) -> None:
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    version = max(_SINCE.get(name, 1) for name in arrays)
    np.savez_compressed(file, confbound_version=np.int64(version), description=text, **arrays)


def _read_archive(file: BinaryIO, max_bytes: int) -> tuple[Any, Arrays]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = _members(archive, max_bytes)
            _check_version(archive, members)
            for member in members.values():
                _check_header(archive, member)
            arrays = {name: _unpack(archive, member) for name, member in members.items()}
        del arrays["confbound_version"]
        return json.loads(arrays.pop("description", np.zeros(0)).tobytes()), arrays
    # Besides our own ValueErrors, damaged bytes raise anything from SyntaxError to zlib.error.
    except Exception as error:
        if type(error) is ValueError or isinstance(error, MemoryError):
            raise
        raise ValueError(f"the file is damaged, or is no .npz file ({error}).") from None


def _members(archive: zipfile.ZipFile, max_bytes: int) -> dict[str, zipfile.ZipInfo]:
    listed = archive.infolist()
    if len(listed) > _MAX_MEMBERS:
        raise ValueError(f"it holds {len(listed):,} arrays, and the limit is {_MAX_MEMBERS}.")
    if (size := sum(member.file_size for member in listed)) > max_bytes:
        raise ValueError(
            f"it unpacks to {size:,} bytes, and the limit is {max_bytes:,}. If you trust the "
            "file, raise max_bytes."
        )
    members = {member.filename.removesuffix(".npy"): member for member in listed}
    if len(members) < len(listed):
        raise ValueError("the file is damaged: two arrays have the same name.")
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in listed):
        raise ValueError("the file is damaged: it is not compressed as .npz files are.")
    return members


def _check_version(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> None:
    if (member := members.get("confbound_version")) is None:
        raise ValueError("it was not written by confbound.io.save: it has no confbound_version.")
    if _check_header(archive, member) != ():
        raise ValueError("the file is damaged: confbound_version is not one number.")
    if (version := _unpack(archive, member)) not in _VERSIONS:
        raise ValueError(
            f"it has format version {version}, but this confbound reads up to version "
            f"{_VERSIONS[-1]}. Upgrade confbound."
        )


def _check_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    """The array's shape. NumPy allocates what a header claims, so the claim must be true."""
    name = shown(member.filename)
    with archive.open(member) as stream:
        if (reader := _HEADER_READERS.get(npy.read_magic(stream))) is None:
            raise ValueError(f"the file is damaged: {name} has an unknown header.")
        shape, _, dtype = reader(stream)
        stored = member.file_size - stream.tell()
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"{name} holds {dtype}, but only plain numbers are read.")
    if math.prod(shape) * dtype.itemsize != stored:
        raise ValueError(
            f"the file is damaged: {name} claims shape {shape} but has {stored:,} bytes."
        )
    return shape


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)

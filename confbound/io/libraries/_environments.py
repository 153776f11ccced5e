"""Finding the table and the start of an environment, and whether they tell the truth about it."""

import copy
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from confbound.io._messages import warn

# These leave states, actions and rewards alone. A time limit is not part of a discounted model.
_PASSIVE_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
_TRIAL_RESETS = 200
# Gymnasium's name for the start distribution, and that of the old Gym.
_STARTS = ("initial_state_distrib", "isd")
_LIKE_A_START = re.compile(
    r"(init(ial)?|start(ing)?)_?(state|dist|prob|pos)|^_?(s|mu|p|rho)_?0$|^start$"
)


def table_holder(name: str, env: Any) -> Any:
    """The environment or wrapper whose table `P` describes the steps of `env`."""
    layers = _layers(env)
    depth = _holder_depth(name, layers)
    holder = layers[depth]
    for wrapper in layers[:depth]:
        if _changes(wrapper, "step"):
            raise ValueError(
                f"{name} is wrapped in {type(wrapper).__name__}, whose effect is not in the table "
                "`P`. To load the environment without it, pass env.unwrapped."
            )
    if getattr(holder, "fickle_passenger", False):
        raise ValueError(
            f"{name} has fickle_passenger=True, whose effect is in step() and not in the table "
            "`P`, so the table is the wrong model."
        )
    inherited = [kind.__module__ for kind in _authors(holder, "step")[1:]]
    if _patched(holder, "step") or any(m.startswith("gymnasium.envs.") for m in inherited):
        raise ValueError(
            f"{name} overrides step() of the environment that built its table `P`, so the table "
            "may be the wrong model. If it is right, pass the table itself."
        )
    # A wrapper with steps of its own is expected to differ from what it wraps.
    rivals = layers[:depth] if _changes(holder, "step") else layers
    if not all(_same(layer.P, holder.P) for layer in rivals if _has_table(layer)):
        warn(
            f"{name} and a wrapper of it have different tables `P`. That of "
            f"{type(holder).__name__} is read. To choose, pass the table itself."
        )
    return holder


def own_start(name: str, env: Any, holder: Any) -> Any:
    """The distribution that `env.reset` draws from. None if the environment has none."""
    layers = _layers(env)
    outside = [layer is holder for layer in layers].index(True)
    found = [(i, x) for i in range(outside, len(layers)) for x in _STARTS if _owns(layers[i], x)]
    depth, start = found[0] if found else (outside, _STARTS[0])
    layer = layers[depth]
    refusal = ValueError(
        f"{name} overrides reset(), so `{start}` may not say where it starts. Give "
        "the start distribution as `initial`."
    )
    if any(_changes(wrapper, "reset") for wrapper in layers[:depth]) or _patched(layer, "reset"):
        raise refusal
    if not found:
        if any(_changes(x, "reset") or any(map(_LIKE_A_START.search, dir(x))) for x in layers):
            warn(
                f"{name} has no `initial_state_distrib`, so the start is taken as uniform, "
                "wherever episodes start. Give the start distribution as `initial`."
            )
        return None
    if len(_authors(layer, "reset")) > 1:
        if not _resets_like_its_parent(layer, start):
            raise refusal
        warn(
            f"{name} overrides reset(). It kept to `{start}` in {_TRIAL_RESETS} "
            "trials, so that is taken as the start. To be sure, give `initial`."
        )
    return getattr(layer, start)


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the bare environment."""
    layers = [env]
    while layers[-1] is not getattr(env, "unwrapped", env):
        layers.append(layers[-1].env)
    return layers


def _holder_depth(name: str, layers: list[Any]) -> int:
    depths = [i for i, layer in enumerate(layers) if _has_table(layer)]
    if not depths:
        raise ValueError(
            f"{name} has no transition table `P`, so its probabilities are not known. For a "
            "model that can only be sampled, see confbound.continuous."
        )
    for outer, inner in itertools.pairwise(depths):
        # A wrapper that merely passes a table on does not vouch for it.
        if not _is_passive(layers[outer]) and not _same(layers[outer].P, layers[inner].P):
            return outer
    return depths[-1]


def _has_table(layer: Any) -> bool:
    return _owns(layer, "P") and isinstance(layer.P, Mapping | Sequence)


def _owns(layer: Any, attribute: str) -> bool:
    """Some wrappers pass on the attributes of what they wrap, which are not their own."""
    if getattr(layer, "unwrapped", layer) is layer:
        return getattr(layer, attribute, None) is not None
    return inspect.getattr_static(layer, attribute, None) is not None


def _same(table: Any, other: Any) -> bool:
    try:
        return table is other or bool(table == other)
    except ValueError:  # Arrays of outcomes have no single truth value.
        return False


def _is_passive(wrapper: Any) -> bool:
    return type(wrapper).__name__ in _PASSIVE_WRAPPERS


def _changes(wrapper: Any, method: str) -> bool:
    return _patched(wrapper, method) or bool(not _is_passive(wrapper) and _authors(wrapper, method))


def _patched(layer: Any, method: str) -> bool:
    """Whether the instance has replaced the method of its class."""
    return method in getattr(layer, "__dict__", {}) and hasattr(type(layer), method)


def _authors(layer: Any, method: str) -> list[type]:
    """The classes that define the method, the latest first, less the bare Env and Wrapper."""
    return [
        kind
        for kind in type(layer).__mro__
        if method in vars(kind)
        and not (kind.__name__ in ("Env", "Wrapper") and kind.__module__.endswith(".core"))
    ]


def _resets_like_its_parent(env: Any, start: str) -> bool:
    """Whether copies of `env` start alike under equal seeds, with and without the override."""
    parent: Any = _authors(env, "reset")[-1]
    try:
        overridden = copy.deepcopy(env)
        plain = copy.deepcopy(env)
        for seed in range(_TRIAL_RESETS):
            if overridden.reset(seed=seed)[0] != parent.reset(plain, seed=seed)[0]:
                return False
            if getattr(overridden, "s", None) != getattr(plain, "s", None):
                return False
        same_start = np.array_equal(getattr(overridden, start), getattr(env, start))
        return same_start and _same(overridden.P, env.P)
    # The user's code may fail in any way, and then it has shown nothing.
    except Exception:
        return False

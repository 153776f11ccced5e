"""Gymnasium environments that publish their transition table, as the toy-text ones do."""

import copy
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from confbound.io._build import Options, build, start_distribution
from confbound.io._episodes import with_episode_ends
from confbound.io._files import PATH, require, shown, warn
from confbound.io._source import Source, check_same_size, entry_table, named, real_array
from confbound.model import Problem

# A table holds states, which hold actions, which hold outcomes, which hold numbers.
_TABLE_DEPTH = 4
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


def from_gymnasium(
    env: Any,
    discount: float,
    *,
    policy: Any = None,
    initial: Any = None,
    coordinates: Any = None,
    weights: Any = None,
    average: bool = False,
) -> Problem:
    """Makes a problem from an environment's table `P`. Nothing is earned after a termination.

    Args:
        env: An environment, its id or its table `P`, or a list or dict of them as alternative
            configurations.
        discount: γ in [0, 1]. At 1, the states in which episodes end are `mdp.terminal`. Time
            limits are ignored: `with_horizon` adds one.
        policy: The current policy, as for `read_csv`.
        initial: The start distribution, as for `read_csv`. By default the environment's own.
        coordinates: The states' places, as for `read_csv`.
        weights: The current mixture of the alternatives, as for `read_csv`.
        average: Whether the return is the long-run reward for each step. The discount must be 1.
            An episode that ends is followed at once by a new one, from `initial`.

    Returns:
        A `Problem` with the environment's numbering. If episodes can both end in a state and carry
        on from it, there is one more state, `terminal`.

    Examples:
        >>> import confbound as cb
        >>> cb.io.from_gymnasium("FrozenLake-v1", 0.99).pair.config.shape
        (16, 4, 16)
    """
    given = named("env", [env] if _is_table(env) else env, _id)
    envs = {name: _environment(each) for name, each in given.items()}
    holders = {name: _table_holder(shown(name), each) for name, each in envs.items()}
    sources = [_source(name, holder) for name, holder in holders.items()]
    check_same_size(sources)
    _check_numbering(sources, policy)
    if initial is None:
        initial = _common_start({n: _own_start(shown(n), envs[n], holders[n]) for n in envs})
    states = sources[0].states
    start = start_distribution(initial, states, len(states))
    sources = sources if average else with_episode_ends(sources, start)
    return build(sources, discount, Options(policy, start, coordinates, weights, average))


def _id(env: Any) -> str:
    if isinstance(env, str):
        return env
    if _is_table(env):
        return "P"
    return getattr(getattr(env, "spec", None), "id", type(getattr(env, "unwrapped", env)).__name__)


def _environment(env: Any) -> Any:
    if not isinstance(env, str):
        return SimpleNamespace(P=env) if _is_table(env) else env
    gymnasium = require(env, "Gymnasium", "gym")
    try:
        with gymnasium.make(env) as made:
            return made
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"Gymnasium cannot make {env!r}: {error}") from error


def _is_table(value: Any) -> bool:
    """A collection of environments is shallower than a table, and one of tables is deeper."""
    return 1 < _depth(value) <= _TABLE_DEPTH


def _depth(value: Any) -> int:
    if not isinstance(value, Mapping | list | tuple):
        return value.ndim if isinstance(value, np.ndarray) else 0
    return 1 + max((_depth(item) for _, item in _items(value)), default=0)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def _source(name: str, env: Any) -> Source:
    origin = shown(name)
    state, action, following, probability, reward, ends = _columns(origin, env.P)
    first = int(state.min()) if len(state) else 0
    states = range(first, first + max(len(env.P), 1))
    if not np.array_equal(np.unique(state), states):
        raise ValueError(
            f"{origin}: P must give an action for each state, and number the states without gaps."
        )
    actions = _actions(getattr(env, "action_space", None), action)
    if (bad := ~np.isin(action, actions) | ~np.isin(following, states)).any():
        i = bad.argmax()
        raise ValueError(
            f"{origin}: P[{state[i]:.16g}][{action[i]:.16g}] leads to {following[i]:.16g}, but the "
            f"states are {states[0]} to {states[-1]} and the actions {actions[0]} to {actions[-1]}."
        )
    transitions = state - states.start, action - actions.start, following - states.start
    entries = entry_table(*transitions, probability, reward, ends=ends != 0)
    return Source(name, origin, tuple(map(str, states)), tuple(map(str, actions)), entries)


def _columns(origin: str, table: Any) -> np.ndarray:
    """The state, action, next state, probability, reward and flag of every outcome."""
    try:
        rows = [
            (state, action, following, probability, reward, ends)
            for state, choices in _items(table)
            for action, outcomes in _items(choices)
            for probability, following, reward, ends in outcomes
        ]
        columns = np.array(rows, float).reshape(len(rows), 6).T
        if not np.isfinite(columns[[0, 1, 5]]).all():
            raise ValueError("a state, an action or a flag is missing")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{origin}: P[state][action] must list tuples of numbers (probability, next state, "
            f"reward, terminated): {error}"
        ) from None
    return columns


def _actions(space: Any, used: np.ndarray) -> range:
    if not hasattr(space, "n"):
        return range(min(int(used.min()), 0), int(used.max()) + 1)
    first = int(getattr(space, "start", 0))
    declared = range(first, first + int(space.n))
    # A table may count from 0 whatever the space does, as a list must.
    counted = range(int(space.n))
    fits = np.isin(used, declared).all() or not np.isin(used, counted).all()
    return declared if fits else counted


def _check_numbering(sources: list[Source], policy: Any) -> None:
    first, *others = sources
    for other in others:
        if (other.states, other.actions) != (first.states, first.actions):
            raise ValueError(
                f"{first.origin} and {other.origin} number their states or actions differently."
            )
    if first.actions[0] == "0" or policy is None or isinstance(policy, PATH):
        return
    if real_array("policy", policy).ndim == 1:
        raise ValueError(
            f"The actions start at {first.actions[0]}, so the numbers in policy could be actions "
            "or their positions. Give probabilities [S, A], or a policy file."
        )


def _common_start(starts: dict[str, Any]) -> Any:
    first, *others = starts
    for other in others:
        if not np.array_equal(starts[first], starts[other]):
            raise ValueError(
                f"{shown(first)} and {shown(other)} start differently. Choose a start with "
                "`initial`."
            )
    return starts[first]


def _table_holder(name: str, env: Any) -> Any:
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


def _own_start(name: str, env: Any, holder: Any) -> Any:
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

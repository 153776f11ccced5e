"""Minari's datasets, where observations and actions are discrete."""

from typing import Any

import numpy as np
import pandas as pd

from confbound.io._files import shown, warn
from confbound.logs import Log


def from_minari(dataset: Any) -> Log:
    origin = f"The Minari dataset {shown(dataset.id)}"
    states = _values(origin, "observation", dataset.observation_space)
    actions = _values(origin, "action", dataset.action_space)
    # Episodes are numbered as they were stored, and `split_dataset` shuffles those numbers.
    indices = np.unique(dataset.episode_indices)
    if not len(indices):
        raise ValueError(f"{origin} has no episodes.")
    if len(indices) < dataset.storage.total_episodes:
        warn(
            f"{origin} has only {len(indices):,} of its {dataset.storage.total_episodes:,} "
            "episodes. A certificate is void if they were chosen by what happened in them."
        )
    resets = list(dataset.storage.get_episode_metadata(indices))
    episodes = list(dataset.iterate_episodes(indices[_independent(origin, resets)]))
    # An episode has one more observation than it has steps.
    state = np.concatenate([episode.observations[:-1] for episode in episodes])
    next_state = np.concatenate([episode.observations[1:] for episode in episodes])
    action = np.concatenate([episode.actions for episode in episodes])
    try:
        return Log(
            _indices("observation", state, states),
            _indices("action", action, actions),
            np.concatenate([episode.rewards for episode in episodes]),
            _indices("observation", next_state, states),
            np.concatenate([episode.terminations for episode in episodes]),
            np.repeat(np.arange(len(episodes)), [len(episode.rewards) for episode in episodes]),
            states=len(states),
            actions=len(actions),
            state_labels=states,
            action_labels=actions,
        )
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _independent(origin: str, resets: list[dict[str, Any]]) -> np.ndarray:
    """Marks the episodes that do not repeat the random numbers of an earlier one."""
    options = [reset.get("options") or {} for reset in resets]
    if len({str(each | {"minari_autoseed": None}) for each in options}) > 1:
        warn(
            f"{origin}: the episodes were reset with different options. A certificate is void if "
            "those changed the environment, or if they chose the starts and you give no `initial`."
        )
    seeds = pd.Series([reset.get("seed") for reset in resets], dtype=object)
    if (again := seeds.duplicated() & seeds.notna()).any():
        warn(
            f"{origin}: {again.sum():,} episodes were reset with the seed of an earlier one, such "
            f"as {seeds[again].iloc[0]}. They repeat its luck, so they are left out. Seed only the "
            "first reset. If nothing in the environment is random, give the steps as a DataFrame."
        )
    return ~again.to_numpy()


def _values(origin: str, name: str, space: Any) -> range:
    from gymnasium.spaces import Discrete

    if not isinstance(space, Discrete):
        raise ValueError(
            f"{origin}: the {name} space is {type(space).__name__}, but must be Discrete. Group "
            f"the {name}s into finitely many, and give read_log a DataFrame of their labels."
        )
    return range(int(space.start), int(space.start) + int(space.n))


def _indices(name: str, values: np.ndarray, space: range) -> np.ndarray:
    if (outside := ~np.isin(values, space)).any():
        raise ValueError(f"the {name} {values[outside][0]} is not in its space.")
    return values.astype(np.int64) - space.start

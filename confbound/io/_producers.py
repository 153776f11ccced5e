"""A `Dataset` from Open Bandit Pipeline, SCOPE-RL or Minari."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from confbound.io._files import listing, shown
from confbound.io._log import minari_episodes
from confbound.offpolicy import Dataset
from confbound.steps import how_to_assume

_BANDIT = "context", "action", "reward", "pscore"
_SCOPE = "state", "action", "reward", "pscore", "done", "terminal", "step_per_trajectory"


def from_producer(
    source: Any, probability: Any, terminated: str | None, fitted: bool, assume: frozenset[str]
) -> Dataset:
    if hasattr(source, "iterate_episodes"):
        if probability is None or isinstance(probability, str) or terminated is not None:
            raise ValueError(
                "Minari stores no probabilities. Give `probability` an array for each episode, or "
                "a function from an episode to its array, and leave `terminated` out."
            )
        return Dataset(**_from_minari(source, probability, assume), fitted=fitted, assume=assume)
    if not isinstance(source, Mapping):
        raise ValueError(
            "source must be the name of a file, a DataFrame, a Minari dataset, or a dictionary "
            f"from Open Bandit Pipeline or SCOPE-RL, not a {type(source).__name__}."
        )
    is_bandit = "state" not in source
    if missing := [key for key in (_BANDIT if is_bandit else _SCOPE) if source.get(key) is None]:
        library = "Open Bandit Pipeline" if is_bandit else "SCOPE-RL"
        raise ValueError(
            f"A dictionary from {library} needs {listing(missing)}, and this has none."
        )
    if probability is not None or terminated not in ((None,) if is_bandit else (None, "done")):
        raise ValueError("A dictionary has its own probabilities, and its own flags.")
    fields = (
        _from_bandit(source, assume) if is_bandit else _from_scope(source, terminated == "done")
    )
    if (actions := source.get("n_actions")) is not None:
        fields |= {"action": fields["action"].astype(int), "action_labels": range(actions)}
    return Dataset(**fields, fitted=fitted, assume=assume)


def _from_bandit(feedback: Mapping[str, Any], assume: frozenset[str]) -> dict[str, Any]:
    if "slate_id" in feedback:
        raise ValueError(
            "The dictionary holds slates, whose positions are not independent rounds. Give "
            "offpolicy.Dataset one row for each slate: its context, its items as an action in "
            "parts, the sum of their rewards, and its 'pscore'."
        )
    context, action, reward, probability = (np.asarray(feedback[key]) for key in _BANDIT)
    position = feedback.get("position")
    position = np.zeros(len(action), int) if position is None else np.asarray(position)
    if position.any():
        if "independent" not in assume:
            raise ValueError(
                "The dictionary's rows have several positions, and nothing says which were shown "
                "together and so share their luck. Give a table with that as its `unit`, and the "
                f"position as a feature. {how_to_assume('independent')}."
            )
        context = np.c_[context, np.eye(position.max() + 1)[position]]
    if feedback.get("pi_b") is not None:
        rows = np.arange(len(action))
        every = np.asarray(feedback["pi_b"])
        if every.ndim not in (2, 3) or len(every) != len(action) or every.shape[1] <= action.max():
            raise ValueError(
                f"The dictionary's 'pi_b' has shape {every.shape}, but must have a row for each "
                "round, a column for each action, and perhaps a third axis for the positions."
            )
        every = np.atleast_3d(every)
        every = every[rows, :, position.clip(max=every.shape[2] - 1)]
        if not np.allclose(every[rows, action], probability, rtol=1e-5, atol=0):
            raise ValueError("The dictionary's 'pi_b' and 'pscore' disagree. Delete the wrong one.")
        probability = every
    return {"observation": context, "action": action, "reward": reward, "probability": probability}


def _from_scope(logged: Mapping[str, Any], ends_at_limit: bool) -> dict[str, Any]:
    """Its `done` is also set at the step limit, which `terminal` marks."""
    state, action, reward, pscore, done, terminal = (np.asarray(logged[x]) for x in _SCOPE[:-1])
    length = logged["step_per_trajectory"]
    ended = (done != 0) & (ends_at_limit | (terminal == 0))
    # For a continuous action, it copies the joint density into a column for each coordinate.
    pscore = pscore.reshape(len(reward), -1)
    if not np.array_equal(pscore, np.broadcast_to(pscore[:, :1], pscore.shape), equal_nan=True):
        raise ValueError(
            "The columns of the dictionary's 'pscore' differ, though SCOPE-RL stores the density "
            "of the whole action in each. Give one density for each row."
        )
    # It goes on stepping an environment that is done, until the limit.
    by_episode = ended.reshape(-1, length)
    kept = (by_episode.cumsum(1) - by_episode == 0).ravel()
    fields = {
        "observation": state,
        "action": action,
        "reward": reward,
        "probability": pscore[:, 0],
        "episode": np.arange(len(reward)) // length,
        "terminated": ended,
    }
    return {name: column[kept] for name, column in fields.items()}


def _from_minari(dataset: Any, probability: Any, assume: frozenset[str]) -> dict[str, Any]:
    origin = f"The Minari dataset {shown(dataset.id)}"
    episodes = minari_episodes(origin, dataset, assume)
    if not callable(probability):
        by_id = _by_episode(origin, dataset, probability)
        chances = [by_id[episode.id] for episode in episodes]
    else:
        chances = [np.asarray(probability(episode)) for episode in episodes]
    for episode, given in zip(episodes, chances, strict=True):
        if len(given) != len(episode):
            raise ValueError(
                f"{origin}: episode {episode.id} has {len(episode)} steps, but {len(given)} "
                "probabilities. Its infos have one more entry, the first, which is from the reset."
            )

    def joined(parts: Any) -> Any:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    # An episode has one more observation than it has steps.
    observation = joined(jax.tree.map(lambda x: x[:-1], x.observations) for x in episodes)
    action, space, labels = joined(x.actions for x in episodes), dataset.action_space, None
    if type(space).__name__ == "Discrete":
        action, labels = action - space.start, range(space.start, space.start + space.n)
    return {
        "observation": observation,
        "action": action,
        "reward": joined(episode.rewards for episode in episodes),
        "probability": np.concatenate(chances),
        "episode": np.repeat(np.arange(len(episodes)), list(map(len, episodes))),
        "terminated": joined(episode.terminations for episode in episodes),
        "action_labels": labels,
    }


def _by_episode(origin: str, dataset: Any, probability: Any) -> dict[int, np.ndarray]:
    lengths = {episode.id: len(episode) for episode in dataset.iterate_episodes()}
    steps = sum(lengths.values())
    if isinstance(probability, list | tuple) and len(probability) == len(lengths):
        return dict(zip(lengths, map(np.atleast_1d, probability), strict=True))
    if len(probability) != steps:
        raise ValueError(
            f"{origin} has {len(lengths):,} episodes and {steps:,} steps, but there are "
            f"{len(probability):,} probabilities."
        )
    parts = np.split(np.asarray(probability), np.cumsum([*lengths.values()])[:-1])
    return dict(zip(lengths, parts, strict=True))

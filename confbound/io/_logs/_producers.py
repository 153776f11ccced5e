"""A `Dataset` from the logged data of Open Bandit Pipeline, SCOPE-RL or Minari.

The first two give a dictionary of arrays, which is read by the conventions of their source code.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from confbound.io._logs._minari import arrays_from_minari, is_minari
from confbound.io._messages import listing
from confbound.offpolicy import Dataset
from confbound.steps import how_to_assume

_BANDIT = "context", "action", "reward", "pscore"
_SCOPE = "state", "action", "reward", "pscore", "done", "terminal", "step_per_trajectory"


def from_producer(
    source: Any, probability: Any, terminated: str | None, assume: frozenset[str], **declared: Any
) -> Dataset:
    """Recognises which library the source is from, and reads it. See `read_decisions`.

    What is `declared` is passed on to `Dataset`.
    """
    if is_minari(source):
        if probability is None or isinstance(probability, str) or terminated is not None:
            raise ValueError(
                "Minari stores no probabilities. Give `probability` an array for each episode, or "
                "a function from an episode to its array, and leave `terminated` out."
            )
        fields = arrays_from_minari(source, probability, assume)
        return Dataset(**fields, **declared, assume=assume)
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
    ends_at_limit = not is_bandit and terminated == "done"
    if probability is not None or (terminated is not None and not ends_at_limit):
        raise ValueError("A dictionary has its own probabilities, and its own flags.")
    fields = _from_bandit(source, assume) if is_bandit else _from_scope(source, ends_at_limit)
    if (actions := source.get("n_actions")) is not None:
        fields |= {"action": fields["action"].astype(int), "action_labels": range(actions)}
    return Dataset(**fields, **declared, assume=assume)


def _from_bandit(feedback: Mapping[str, Any], assume: frozenset[str]) -> dict[str, Any]:
    """Returns the arguments of `Dataset` for Open Bandit Pipeline's `bandit_feedback`."""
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
        # The position becomes a feature, with one input for each.
        context = np.c_[context, np.eye(position.max() + 1)[position]]
    if feedback.get("pi_b") is not None:
        probability = _of_every_action(np.asarray(feedback["pi_b"]), action, position, probability)
    return {"observation": context, "action": action, "reward": reward, "probability": probability}


def _of_every_action(
    pi_b: np.ndarray, action: np.ndarray, position: np.ndarray, pscore: np.ndarray
) -> np.ndarray:
    """Returns the logging policy `[rounds, actions]` at each round's position, from `pi_b`.

    `pi_b` is `[rounds, actions]` or `[rounds, actions, positions]`. A position is the slot on the
    page where the item was shown. `pscore` is the propensity of each logged action, and must agree.
    """
    if pi_b.ndim not in (2, 3) or len(pi_b) != len(action) or pi_b.shape[1] <= action.max():
        raise ValueError(
            f"The dictionary's 'pi_b' has shape {pi_b.shape}, but must have a row for each "
            "round, a column for each action, and perhaps a third axis for the positions."
        )
    rounds, pi_b = np.arange(len(action)), np.atleast_3d(pi_b)
    # A third axis of length 1 holds for every position.
    policy = pi_b[rounds, :, position.clip(max=pi_b.shape[2] - 1)]
    if not np.allclose(policy[rounds, action], pscore, rtol=1e-5, atol=0):
        raise ValueError("The dictionary's 'pi_b' and 'pscore' disagree. Delete the wrong one.")
    return policy


def _from_scope(logged: Mapping[str, Any], ends_at_limit: bool) -> dict[str, Any]:
    """Returns the arguments of `Dataset` for SCOPE-RL's `logged_dataset`.

    Its `done` is true both at a termination and at the step limit, and its `terminal` marks the
    limit. With `ends_at_limit`, the limit counts as a termination too.
    """
    state, action, reward, pscore, done, terminal = (np.asarray(logged[x]) for x in _SCOPE[:-1])
    length = logged["step_per_trajectory"]
    ended = (done != 0) & (ends_at_limit | (terminal == 0))
    # For a continuous action, SCOPE-RL copies the joint density into a column for each coordinate.
    pscore = pscore.reshape(len(reward), -1)
    if not np.array_equal(pscore, np.broadcast_to(pscore[:, :1], pscore.shape), equal_nan=True):
        raise ValueError(
            "The columns of the dictionary's 'pscore' differ, though SCOPE-RL stores the density "
            "of the whole action in each. Give one density for each row."
        )
    # SCOPE-RL steps an environment on to the limit even if it is done, so those rows are dropped.
    by_episode = ended.reshape(-1, length)
    earlier_ends = by_episode.cumsum(1) - by_episode
    kept = (earlier_ends == 0).ravel()
    fields = {
        "observation": state,
        "action": action,
        "reward": reward,
        "probability": pscore[:, 0],
        "episode": np.arange(len(reward)) // length,
        "terminated": ended,
    }
    return {name: column[kept] for name, column in fields.items()}

"""What a finished problem says about single transitions, and about copies of states."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from confbound import model
from confbound.families import Family, Mixture, Tabular
from confbound.io._source import ROW, TRANSITION, entry_table
from confbound.numerics import as_array


def require_problem(problem: object) -> None:
    if not isinstance(problem, model.Problem):
        raise ValueError(f"problem must be a Problem, not {type(problem).__name__}.")


def available_actions(problem: model.Problem) -> np.ndarray:
    shape = len(problem.state_labels), len(problem.action_labels)
    mask = model.allowed_actions(problem.mdp)
    return np.ones(shape, bool) if mask is None else np.asarray(mask)


def entries_of(config: model.Config) -> pd.DataFrame:
    """Every slot of a sparse configuration, or the positive entries of a dense one."""
    values = np.asarray(model.weights(config), float)
    if not isinstance(config, model.Sparse):
        return entry_table(*np.nonzero(values > 0), values[values > 0], np.nan)
    state, action, _ = np.indices(values.shape).reshape(3, -1)
    entries = entry_table(state, action, np.ravel(config.next_state), values.ravel(), np.nan)
    if config.reward is None:
        return entries
    return entries.assign(outcome_reward=np.asarray(config.reward, float).ravel())


def possible_transitions(problem: model.Problem) -> pd.DataFrame:
    """The transitions that the family can make, whatever its params."""
    config = problem.pair.config
    side = problem.family.config if isinstance(problem.family, Family) else None
    if isinstance(side, Mixture):
        config = model.with_weights(config, side.vertices.max(0))
    elif isinstance(side, Tabular):
        config = model.with_weights(config, side.allowed)
    entries = entries_of(config)
    return entries.loc[entries["probability"] > 0, TRANSITION].drop_duplicates()


def rewards_at(mdp: model.ConfMDP, transitions: pd.DataFrame) -> np.ndarray:
    index = tuple(transitions[column].to_numpy() for column in TRANSITION)
    if not callable(mdp.reward):
        return np.asarray(mdp.reward, float)[index[: mdp.reward.ndim]]
    rewards = mdp.reward(*(as_array("index", column[:, None, None]) for column in index))
    return np.broadcast_to(np.asarray(rewards, float), (len(transitions), 1, 1)).ravel()


def settled_states(problem: model.Problem) -> np.ndarray:
    """Marks the terminal states, and absorbing ones in which every action pays the same."""
    moves = possible_transitions(problem)
    moves = moves[available_actions(problem)[tuple(moves[column] for column in ROW)]]
    rewards = pd.Series(rewards_at(problem.mdp, moves), moves.index).groupby(moves["state"])
    hops = (moves["next_state"] - moves["state"]) % states_per_step(problem)
    stays = (hops == 0).groupby(moves["state"]).all()
    idle = stays & (rewards.min() == rewards.max())
    live = np.asarray(model.live_states(problem.mdp))
    settled = idle.reindex(range(len(live)), fill_value=False).to_numpy()
    if (extra := model.outcome_rewards(problem.pair.config)) is not None:
        settled = settled & (np.ptp(np.asarray(extra), axis=(1, 2)) == 0)
    return ~live | settled


def states_per_step(problem: model.Problem) -> int:
    """All of the states, unless `with_horizon` has put the time in them."""
    reward = problem.mdp.reward
    return reward.period if isinstance(reward, model.RepeatedReward) else len(problem.state_labels)


def originals(states: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """For each state, the one that it is a copy of, or itself. Labels are the only record."""
    found = np.arange(len(states))
    if not names:
        return found
    index = {label: i for i, label in enumerate(states)}
    pattern = re.compile(rf"(.*) \(via (?:{'|'.join(map(re.escape, names))})\)", re.DOTALL)
    for i, label in enumerate(states):
        if match := pattern.fullmatch(label):
            found[i] = index.get(match[1], i)
    return found


def with_copied_rows(entries: pd.DataFrame, original: np.ndarray) -> pd.DataFrame:
    """Gives each copy that has no entries those of its original."""
    copies = np.setdiff1d(np.flatnonzero(original != np.arange(len(original))), entries["state"])
    rows = entries.merge(pd.DataFrame({"state": original[copies], "copy": copies}))
    rows = rows.drop(columns="state").rename(columns={"copy": "state"})
    return pd.concat([entries, rows], ignore_index=True)

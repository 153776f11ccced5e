"""A record of what happened, and the checks that it can be one."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from confbound.logs._checks import Columns, check_resets, warn_if_sorted
from confbound.numerics import as_labels, positive_integer

UNKNOWN = -1
# A policy is a dense table with an entry for each state, action and configuration.
MOST_CHOICES = 2**26


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Log:
    """Arrays with one entry for each step, in the order in which the actions were taken.

    Episodes may be interleaved. Listing them whole is valid only in the order of their starts, and
    only if none was influenced by one that is listed later. Never sort or filter them by outcome.
    Every row must be a step: rows that look like an environment's automatic resets are refused.

    Args:
        state: Indices from 0.
        action: Indices from 0.
        reward: What the step paid. It may be random.
        next_state: The state after the step. Where it is -1, or throughout if it is None, it is
            taken from the episode's following row, if there is one.
        terminated: Whether nothing can be earned after this step. A time limit is no termination:
            an episode whose last row is not `terminated` was cut short.
        episode: Which episode the step belongs to, by any name. With None, the log is one
            trajectory, which starts afresh after each termination.
        states: How many states there are.
        actions: How many actions there are.
        config: The index of the configuration in force, if the log covers several.
        state_labels: One text for each state. By default, its index.
        action_labels: The same for the actions.
        config_labels: The same for the configurations.
        row_numbers: What messages call each row, such as its line in a file. By default its index.
        costs: Whether to report returns as costs. `reward` is minus those costs.

    Attributes:
        episode: Numbered from 0, in the order of their starts.
        step: How many rows of the same episode come before each row.
        known_from: The index of the row that first shows each `next_state`.
        configs: How many configurations there are.

    Examples:
        Two episodes. The first ends in its second step, and the other is cut short.

        >>> import confbound as cb
        >>> state, action, reward = [0, 1, 0], [1, 0, 0], [0.0, 1.0, 0.0]
        >>> log = cb.logs.Log(state, action, reward, None, [0, 1, 0], None, states=2, actions=2)
        >>> log.episode.tolist(), log.next_state.tolist()
        ([0, 0, 1], [1, -1, -1])
    """

    state: Int[np.ndarray, " rows"]
    action: Int[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    next_state: Int[np.ndarray, " rows"]
    terminated: Bool[np.ndarray, " rows"]
    episode: Int[np.ndarray, " rows"]
    step: Int[np.ndarray, " rows"]
    known_from: Int[np.ndarray, " rows"]
    config: Int[np.ndarray, " rows"]
    row_numbers: Int[np.ndarray, " rows"]
    states: int
    actions: int
    configs: int
    state_labels: tuple[str, ...]
    action_labels: tuple[str, ...]
    config_labels: tuple[str, ...]
    costs: bool

    def __init__(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        terminated: Any,
        episode: Any,
        *,
        states: int,
        actions: int,
        config: Any = None,
        state_labels: Iterable[object] | None = None,
        action_labels: Iterable[object] | None = None,
        config_labels: Iterable[object] | None = None,
        row_numbers: Any = None,
        costs: bool = False,
    ) -> None:
        states = positive_integer("states", states)
        actions = positive_integer("actions", actions)
        columns = Columns.like(state, row_numbers)
        config_labels = None if config_labels is None else tuple(config_labels)
        limit = len(config_labels) if config_labels else MOST_CHOICES
        config = np.zeros(len(columns), "int32") if config is None else config
        config = columns.indices("config", config, limit)
        configs = len(config_labels) if config_labels else int(config.max()) + 1
        _refuse_large_tables(states, actions, configs)

        terminated = columns.flags("terminated", terminated)
        episode = columns.episodes(episode, terminated)
        following, step = _links(episode)
        state = columns.indices("state", state, states)
        next_state = np.full_like(state, UNKNOWN) if next_state is None else next_state
        next_state = columns.indices("next_state", next_state, states, least=UNKNOWN)
        implied = (next_state == UNKNOWN) & (following >= 0)
        fields = {
            "state": state,
            "action": columns.indices("action", action, actions),
            "reward": columns.numbers("reward", reward),
            "next_state": np.where(implied, state[following], next_state),
            "known_from": np.where(implied, following, np.arange(len(state), dtype="int32")),
            "terminated": terminated,
            "episode": episode,
            "step": step,
            "config": config,
            "row_numbers": columns.row_numbers,
        }
        for array in fields.values():
            array.flags.writeable = False
        vars(self).update(
            fields,
            states=states,
            actions=actions,
            configs=configs,
            costs=bool(costs),
            state_labels=as_labels("state_labels", state_labels, states),
            action_labels=as_labels("action_labels", action_labels, actions),
            config_labels=as_labels("config_labels", config_labels or None, configs),
        )
        _check_chain(self, following)
        check_resets(self, choices(self), following)
        warn_if_sorted(self.episode, self.reward, self.terminated)

    # Of "states" and "actions", those that a reader found and sorted, since none were given.
    inferred = ()

    def __len__(self) -> int:
        return len(self.state)

    @property
    def episodes(self) -> int:
        """How many there are."""
        return int(self.episode.max()) + 1

    @property
    def counts(self) -> Int[np.ndarray, "S A C"]:
        """The rows that there are of each state, action and configuration."""
        shape = self.states, self.actions, self.configs
        return np.bincount(choices(self), minlength=int(np.prod(shape))).reshape(shape)

    def __repr__(self) -> str:
        sizes = f"rows={len(self)}, episodes={self.episodes}"
        return f"Log({sizes}, states={self.states}, actions={self.actions}, configs={self.configs})"


def choices(log: Log, rows: slice = slice(None)) -> Int[np.ndarray, " rows"]:
    """Each row's state, action and configuration, as one index into an array `[S, A, C]`."""
    return (log.state[rows] * log.actions + log.action[rows]) * log.configs + log.config[rows]


def with_more_labels(log: Log, states: tuple[str, ...], actions: tuple[str, ...]) -> Log:
    """The same rows, under labels that begin with the log's own."""
    _refuse_large_tables(len(states), len(actions), log.configs)
    wider = copy.copy(log)
    vars(wider).update(states=len(states), state_labels=states)
    vars(wider).update(actions=len(actions), action_labels=actions)
    return wider


def _refuse_large_tables(states: int, actions: int, configs: int) -> None:
    if states * actions * configs > MOST_CHOICES:
        raise ValueError(
            f"The log has {states:,} states, {actions:,} actions and {configs:,} configurations, "
            f"and their product may be at most {MOST_CHOICES:,}. Group them more coarsely."
        )


def _links(episode: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the next one of its episode or -1, and its place in the episode."""
    order = np.argsort(episode, kind="stable").astype("int32")
    lengths = np.bincount(episode)
    ends = lengths.cumsum()
    following = np.empty_like(order)
    following[order] = np.roll(order, -1)
    following[order[ends - 1]] = -1
    step = np.empty_like(order)
    step[order] = np.arange(len(order)) - np.repeat(ends - lengths, lengths)
    return following, step


def _check_chain(log: Log, following: np.ndarray) -> None:
    continued = following >= 0
    broken = continued & (log.terminated | (log.next_state != log.state[following]))
    if not broken.any():
        return
    row = broken.argmax()
    here, there = log.row_numbers[[row, following[row]]]
    if log.terminated[row]:
        raise ValueError(
            f"Row {here} terminates its episode, but row {there} is in the same one. Give each "
            "episode a name of its own, and leave out any row that only records the final state "
            "or a reset."
        )
    reached = log.state_labels[log.next_state[row]]
    resumed = log.state_labels[log.state[following[row]]]
    raise ValueError(
        f"The chain of states is broken: row {here} leads to state {reached!r}, but the episode "
        f"goes on from state {resumed!r} in row {there}. Rows are missing or out of order, or a "
        "new episode starts there."
    )

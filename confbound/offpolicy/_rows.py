"""Turns the arrays that a `Dataset` is given into episodes, and into the record that is checked."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from confbound.numerics import as_array, is_traced
from confbound.offpolicy._episodes import Episodes
from confbound.steps import (
    Column,
    Steps,
    arrange,
    check_drawn_afresh,
    check_episodes,
    combined,
    end_flags,
    in_order_of,
    next_in_group,
    none_of,
    numbered,
)

# The checks look at no more features than this, spread over all that there are.
_MOST_FEATURES = 16
_LEADING_ROWS = 2**14


def episodes_of(
    episode: Any, step: Any, terminated: Any, unit: Any, count: int
) -> tuple[Episodes, Any]:
    """Arranges rows into episodes.

    A fault in concrete rows raises. For traced rows, the second result says whether they are free
    of faults.
    """
    columns = {"episode": episode, "terminated": terminated, "step": step, "unit": unit}
    for name, column in columns.items():
        if column is not None and (shape := np.shape(column)) != (count,):
            raise ValueError(f"{name} has shape {shape}, but there are {count:,} rewards.")
    unit = None if unit is None else numbered("unit", unit)
    if episode is None:
        if step is not None or terminated is not None:
            raise ValueError("step and terminated need `episode`, to say which rows go together.")
        return Episodes.single(count, unit), True
    if terminated is None:
        raise ValueError(
            "With `episode`, give `terminated`: true where nothing more could be earned, and false "
            "where the episode went on or was cut short."
        )
    xp = jnp if is_traced(columns) else np
    ended, is_unknown, is_neither = end_flags(xp.asarray(as_array("terminated", terminated)))
    are_flags = none_of({"terminated is neither true nor false": is_neither})
    step = None if step is None else as_array("step", step)
    order, step, faults = arrange(numbered("episode", episode), step, ended)
    if unit is not None:
        unit = xp.asarray(unit)[order]
        faults["the unit changes within its episode"] = (step > 0) & (unit != xp.roll(unit, 1))
    # `longest` must be static, so traced episodes are taken to be as long as the whole log.
    longest = count if is_traced(step) else int(step.max()) + 1
    arrays = order, step, ended[order], is_unknown[order], unit, np.int32(count)
    return Episodes(*jax.device_put(arrays), longest=longest), are_flags & none_of(faults, order)


def ranks_of(time: Any, episodes: Episodes) -> Array:
    """Replaces times with their ranks, since a date would not fit into JAX's numbers."""
    if np.shape(time) != (count := len(episodes.step),):
        raise ValueError(f"time has shape {np.shape(time)}, but there are {count:,} rewards.")
    if is_traced(time):
        return time
    time = np.asarray(time)
    if time.dtype.kind in "US" or isinstance(time[0], str):
        raise ValueError("time is text, which has another order. Give numbers or dates.")
    none_of({"the time is missing": time != time})
    ranks = combined(time).astype(np.int32)
    if not is_traced(episodes):
        refuse_going_back(ranks, episodes)
    return jax.device_put(ranks)


def refuse_going_back(time: np.ndarray, episodes: Episodes) -> None:
    """Raises if a row has an earlier time than the step before it in its episode."""
    faults = {"it happened before the step that it follows": _goes_back(time, episodes)}
    none_of(faults, _order(episodes))


def _order(episodes: Episodes) -> np.ndarray:
    """Returns the log's row indices, listed episode by episode."""
    return np.arange(len(episodes.step)) if episodes.order is None else np.asarray(episodes.order)


def _goes_back(time: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Marks, in the order of `_order`, the rows whose time is before their previous step's."""
    return (np.diff(time[_order(episodes)], prepend=0) < 0) & (np.asarray(episodes.step) > 0)


def features_of(observation: PyTree, labels: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Returns some of the observation's columns, under the names that a message gives them."""
    if is_traced(observation):
        return {}
    columns = [column for table in _tables(observation) for column in table.T]
    is_named = labels is not None and len(labels) == len(columns)
    places = np.linspace(0, len(columns) - 1, min(len(columns), _MOST_FEATURES)).astype(int)
    return {repr(labels[i]) if labels and is_named else f"feature {i}": columns[i] for i in places}


def _tables(observation: PyTree) -> list[np.ndarray]:
    return [np.asarray(part).reshape(len(part), -1) for part in jax.tree.leaves(observation)]


def check_steps(
    observation: PyTree,
    action: list[np.ndarray],
    reward: Array,
    episodes: Episodes,
    time: Array | None,
    features: dict[str, np.ndarray],
    others: dict[str, Column],
    assume: frozenset[str],
) -> None:
    """Puts concrete rows in the order of time, and through the checks that every log meets.

    `action` has its parts, each `[rows, coordinates]`. `time` is from `ranks_of`, and `features`
    from `features_of`.
    """
    count = len(reward)
    when = np.arange(count) if time is None else np.asarray(time)
    order, step = _order(episodes), np.asarray(episodes.step)
    # Rows that are shuffled within their episodes can only be listed episode by episode.
    is_shuffled = _goes_back(when, episodes).any()
    # `places` index the arrays of `episodes`, and `rows` below index the log's own columns.
    places = np.s_[:] if is_shuffled else in_order_of(when[order])
    if episodes.order is None and not others:
        # Only the bets on neighbouring rows apply, and those read no further than this.
        places = np.arange(count)[places][:_LEADING_ROWS]
    rows = places if episodes.order is None else order[places]
    row_numbers = order[places]
    episode = (np.cumsum(step == 0) - 1)[places]
    # Continuous actions are told apart by whether they are above the median.
    halves = [x[:, :1] > np.median(x[:, 0]) if x.dtype.kind == "f" else x for x in action]
    kind = combined(*np.hstack(halves)[rows].T)
    # Single decisions have no transitions, so only the bets on the leading rows read their states.
    needed = row_numbers[:_LEADING_ROWS] if episodes.order is None else row_numbers
    state = np.pad(_states(observation, needed), (0, len(row_numbers) - len(needed)))
    following = next_in_group(episode)
    steps = Steps(
        episode=episode,
        step=step[places],
        state=state,
        choice=combined(state, kind),
        action=kind,
        reward=np.asarray(reward, float)[rows],
        terminated=np.asarray(episodes.terminated)[places],
        next_state=np.where(following < 0, -1, state[following]),
        row_numbers=row_numbers,
        features={name: column[rows] for name, column in features.items()},
        others={name: column.at(rows) for name, column in others.items()},
        is_markov=False,
        assume=assume,
    )
    check_episodes(steps, None if episodes.unit is None else np.asarray(episodes.unit)[places])


def check_repeats(action: list[np.ndarray], taken: np.ndarray, episodes: Episodes) -> None:
    """Raises if an episode's steps seem to share one draw of a discrete action.

    `action` has its parts, each `[rows, coordinates]`, and `taken` each row's propensity.
    """
    if episodes.longest == 1 or any(jnp.issubdtype(x.dtype, jnp.floating) for x in action):
        return
    later = np.flatnonzero(np.asarray(episodes.step) > 0)
    rows, before = (_order(episodes)[places] for places in (later, later - 1))
    check_drawn_afresh(np.all([(x[rows] == x[before]).all(1) for x in action], 0), taken[rows])


def _states(observation: PyTree, rows: np.ndarray) -> np.ndarray:
    """Numbers these rows so that equal observations get equal numbers.

    A random projection tells them apart, which saves comparing whole observations.
    """
    random, projection = np.random.default_rng(0), np.zeros(rows.max() + 1)
    for table in _tables(observation):
        direction = random.random(table.shape[1])
        projection += np.einsum("nd,d->n", table[: len(projection)], direction, dtype=float)
    return combined(projection[rows])

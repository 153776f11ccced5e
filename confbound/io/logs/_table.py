"""From the rows of a table to a `Log`."""

import dataclasses

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import warn
from confbound.io.logs._columns import read_columns, warn_of_unused
from confbound.io.logs._ends import Ends, take_ends
from confbound.io.logs._labels import Labels, indexed, without_placeholders
from confbound.io.logs._order import episodes_and_order
from confbound.io.sheets import Names, Sheet, read_numbers
from confbound.logs import Log

_UNKNOWN = -1


def from_table(
    source: FilePath | pd.DataFrame, states: Labels, actions: Labels, names: Names
) -> Log:
    sheet, ends = take_ends(read_columns(source, names))
    episode, order = episodes_and_order(sheet, ends)
    following = _following(episode, order)
    _check_ends(sheet, ends, following)
    state, next_state, state_labels = _states(sheet, ends, following, order, states)

    # The flags of a row with a final state belong to the step that led there.
    before_final = (following >= 0) & ends.final[following]
    terminated = ends.terminated | (before_final & ends.terminated[following])
    doubtful = ends.doubtful | (before_final & ends.doubtful[following])
    # A replay that stops here is right whether or not the episode could have gone on.
    next_state = np.where(doubtful, _UNKNOWN, next_state)

    rows = order[~ends.final[order]]
    steps = dataclasses.replace(sheet, cells=sheet.cells.iloc[rows])
    (action,), action_labels = indexed(steps, ["action"], "actions", actions)
    reward = read_numbers(steps, steps.cells[["reward"]])[:, 0]
    config = config_labels = None
    if "config" in sheet.cells:
        (config,), config_labels = indexed(steps, ["config"], "configurations")
    try:
        log = Log(
            state[rows],
            action,
            reward,
            next_state[rows],
            terminated[rows],
            episode[rows],
            states=len(state_labels),
            actions=len(action_labels),
            config=config,
            state_labels=state_labels,
            action_labels=action_labels,
            config_labels=config_labels,
            row_numbers=steps.cells.index.to_numpy(),
            costs=sheet.costs,
        )
    except ValueError as error:
        raise ValueError(f"{sheet.origin}: {error}{_without_episodes(sheet)}") from None
    warn_of_unused(sheet)
    _warn_of_missing_flags(sheet, log)
    return log


def _following(episode: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each row, the position of the next one of its episode, or -1."""
    by_episode = order[np.argsort(episode[order], kind="stable")]
    goes_on = np.diff(episode[by_episode]) == 0
    following = np.full(len(order), -1)
    following[by_episode[:-1][goes_on]] = by_episode[1:][goes_on]
    return following


def _check_ends(sheet: Sheet, ends: Ends, following: np.ndarray) -> None:
    rows = sheet.cells.index
    continued = following >= 0
    is_first = np.bincount(following[continued], minlength=len(rows)) == 0
    if (misplaced := ends.final & (continued | is_first)).any():
        raise sheet.error(
            rows[int(misplaced.argmax())],
            "the action and the reward are empty. That is for an episode's final state, in the "
            "row after its last step.",
        )
    if (overrun := ends.last & continued & ~ends.final[following]).any():
        first = int(overrun.argmax())
        raise sheet.error(
            rows[first],
            f"the episode ends here, but row {rows[following[first]]} belongs to the "
            "same one. Give each episode a name of its own, and list its rows in order. A row "
            "that only records the final state must have no action and no reward, and one that "
            "only records a reset must be left out.",
        )


def _states(
    sheet: Sheet, ends: Ends, following: np.ndarray, order: np.ndarray, given: Labels
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Each row's state and next state, and their labels. `Log` fills in most of the gaps."""
    if "next state" in sheet.cells:
        sheet = without_placeholders(sheet)
        (state, stated), labels = indexed(sheet, ["state", "next state"], "states", given)
    else:
        (state,), labels = indexed(sheet, ["state"], "states", given)
        stated = np.full_like(state, _UNKNOWN)
    # `Log` checks the rest of the chain, but never sees the rows with a final state.
    before_final = (following >= 0) & ends.final[following]
    implied = state[following]
    if (broken := before_final & (stated >= 0) & (stated != implied)).any():
        first = broken.argmax()
        raise sheet.error(
            sheet.cells.index[following[first]],
            f"the final state is {labels[implied[first]]!r}, but row {sheet.cells.index[first]} "
            f"leads to {labels[stated[first]]!r}.",
        )
    # A final state that is recorded after other episodes' steps may not be used before them.
    place = np.argsort(order)
    at_once = before_final & (place[following] == place + 1)
    return state, np.where(at_once, implied, stated), labels


def _without_episodes(sheet: Sheet) -> str:
    if "episode" in sheet.cells or "next state" not in sheet.cells:
        return ""
    return (
        " No column is headed 'episode'. If the table is a model, and no log, it needs a column "
        "'probability'."
    )


def _warn_of_missing_flags(sheet: Sheet, log: Log) -> None:
    if sheet.headings.keys() & {"terminated", "terminal", "done"}:
        return
    if log.episodes > 1:
        warn(
            f"{sheet.origin}: no column is headed 'terminated', so all {log.episodes:,} episodes "
            "are taken to be cut short, with more still to earn. If some came to an end, mark "
            "their last rows in such a column."
        )
    elif not sheet.headings.keys() & {"episode", "next state"}:
        warn(
            f"{sheet.origin}: no column is headed 'episode', 'terminated' or 'next state', so the "
            "rows are taken to be one unbroken trajectory. Add one of them to confirm or correct "
            "that."
        )

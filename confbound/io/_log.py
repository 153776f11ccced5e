"""From the rows of a table to a `Log`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from confbound.io._files import FilePath, listing, warn
from confbound.io._headings import Names, Wanted
from confbound.io._log_columns import (
    Ends,
    Labels,
    indexed_labels,
    read_log_sheet,
    warn_of_confounders,
    without_placeholders,
)
from confbound.io._log_order import episodes_and_order
from confbound.io._minari import from_minari
from confbound.io._rows import Table, read_about
from confbound.io._sheet import Sheet
from confbound.logs import Log, with_more_labels

_UNKNOWN = -1


def read_log(
    source: Any, *, states: Labels = None, actions: Labels = None, columns: Names = None
) -> Log:
    """A labelled log from a table with a row for each step, or from a Minari dataset.

    The columns are state, action and reward, and optionally next state, terminated, truncated,
    episode, time, step and config. A heading that may mean either termination or a time limit,
    such as `done`, is refused. Rows are sorted by a time that all episodes share.

    Args:
        source: A DataFrame, a Minari dataset with `Discrete` spaces, or a file. A file is
            delimited text, unless its name ends in .gz, .xlsx or .parquet.
        states, actions: All the labels in the order that arrays will follow, including any that
            the table never shows. A number n stands for the labels 0 to n − 1. By default they
            are the table's own, sorted by value if all are numbers, and otherwise as text.
        columns: The heading for each role that has one of its own, such as `{"episode": "bus",
            "cost": "spent"}`. A label that is made of several columns takes a list of headings.

    Example:
        >>> import pandas as pd
        >>> import confbound as cb
        >>> steps = {"state": ["ill", "ill"], "action": ["wait", "treat"], "reward": [0, 1]}
        >>> log = cb.io.read_log(pd.DataFrame(steps | {"terminated": [False, True]}))
        >>> log.action_labels, log.action.tolist()
        (('treat', 'wait'), [1, 0])
    """
    if isinstance(source, str | os.PathLike | pd.DataFrame):
        return _from_table(source, states, actions, columns)
    if not hasattr(source, "iterate_episodes"):
        raise ValueError(
            "source must be the name of a file, a pandas DataFrame or a Minari dataset, not a "
            f"{type(source).__name__}."
        )
    if states is not None or actions is not None or columns is not None:
        raise ValueError(
            "columns, states and actions are for tables. A Minari dataset has its own spaces."
        )
    return from_minari(source)


def _from_table(source: Table, states: Labels, actions: Labels, names: Names) -> Log:
    sheet, ends = read_log_sheet(source, names)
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
    steps = sheet._replace(cells=sheet.cells.iloc[rows])
    (action,), action_labels = indexed_labels(steps, ["action"], "actions", actions)
    reward = steps.numbers("reward")[0]
    config = config_labels = None
    if "config" in sheet.cells:
        (config,), config_labels = indexed_labels(steps, ["config"], "configurations")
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
    given = {"states": states, "actions": actions}
    vars(log)["inferred"] = tuple(kind for kind in given if given[kind] is None)
    warn_of_confounders(sheet)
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
    sheet.refuse(
        ends.final & (continued | is_first),
        "the action and the reward are empty. That is for an episode's final state, in the row "
        "after its last step.",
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
        (state, stated), labels = indexed_labels(sheet, ["state", "next state"], "states", given)
    else:
        (state,), labels = indexed_labels(sheet, ["state"], "states", given)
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


def with_labels_of(log: Log, policies: Sequence[FilePath], initial: FilePath | None) -> Log:
    """The same rows, with the policies' actions and the starting states after its own labels."""
    states = log.state_labels
    actions = log.action_labels
    if initial is not None:
        states += _unseen(read_about(initial, states, Wanted(["state"])), "state", states)
    for path in policies:
        sheet = read_about(path, states, Wanted(["state", "action"], ["probability"]))
        actions += _unseen(sheet, "action", actions)
    return with_more_labels(log, states, actions)


def _unseen(sheet: Sheet, column: str, known: Sequence[str]) -> tuple[str, ...]:
    if labels := sheet.unseen(column, known):
        warn(
            f"{sheet.origin}: the log never shows the {column} {listing(labels)}, so what follows "
            "it may be anything in the return range."
        )
    return labels

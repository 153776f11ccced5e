"""Tables that say something of a problem's states and actions: a reward, or a permission."""

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io.assembly._copies import originals
from confbound.io.assembly._policy import labels_in, timeless_labels
from confbound.io.sheets import (
    Sheet,
    Wanted,
    find_labels,
    read_labelled_sheet,
    read_numbers,
    warn_of_unused_columns,
)
from confbound.model import Problem


def read_reward(path: FilePath, problem: Problem) -> np.ndarray:
    """A reward `[S, A]` from columns state, reward and perhaps action. What is left out pays 0."""
    sheet = _read(path, problem, ["state", "reward"], ["action"])
    return _spread(sheet, read_numbers(sheet, sheet.cells[["reward"]])[:, 0], problem)


def read_allowed(path: FilePath, problem: Problem) -> np.ndarray:
    """Booleans `[S, A]` for the rows of a table with columns state and perhaps action."""
    sheet = _read(path, problem, ["state"], ["action"])
    if len(sheet.others.columns):
        raise ValueError(
            f"{sheet.origin}: every row counts as allowed, so the column "
            f"{sheet.others.columns[0]!r} would be ignored. Remove it, and the rows that it bars."
        )
    return _spread(sheet, np.ones(len(sheet.cells)), problem) > 0


def _read(path: FilePath, problem: Problem, required: list[str], optional: list[str]) -> Sheet:
    known = {*problem.state_labels, *timeless_labels(problem)}
    return read_labelled_sheet(path, list(known), Wanted(required, optional))


def _spread(sheet: Sheet, values: np.ndarray, problem: Problem) -> np.ndarray:
    """Over all actions or steps if the table names none, and to copies of states."""
    warn_of_unused_columns(sheet)
    states = labels_in(sheet, problem)
    place = [find_labels(sheet, "state", states)]
    if "action" in sheet.cells:
        place.append(find_labels(sheet, "action", problem.action_labels))
    if (again := pd.MultiIndex.from_arrays(place).duplicated()).any():
        raise sheet.error(sheet.cells.index[int(again.argmax())], "it repeats an earlier row.")
    table = np.zeros((len(states), len(problem.action_labels)))
    table[tuple(place)] = values if len(place) == 2 else values[:, None]
    listed = np.isin(np.arange(len(states)), place[0])
    table = np.where(listed[:, None], table, table[originals(states, problem.config_labels)])
    return np.tile(table, (len(problem.state_labels) // len(states), 1))

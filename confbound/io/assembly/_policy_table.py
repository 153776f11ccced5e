"""The rows of a policy file, whether its labels are those of a problem or of a log."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io.assembly._source import distributions
from confbound.io.sheets import (
    Sheet,
    Wanted,
    escaped,
    read_labelled_sheet,
    read_numbers,
    warn_of_unused_columns,
    write_table,
)


def read_rows(path: FilePath, states: Sequence[str]) -> Sheet:
    sheet = read_labelled_sheet(path, states, Wanted(["state", "action"], ["probability"]))
    warn_of_unused_columns(sheet)
    return sheet


def write_rows(
    path: FilePath, policy: np.ndarray, states: Sequence[str], actions: Sequence[str]
) -> None:
    states = [escaped(label) for label in states]
    actions = [escaped(label) for label in actions]
    rows = [(states[s], actions[a], float(policy[s, a])) for s, a in np.argwhere(policy > 0)]
    write_table(path, ["state", "action", "probability"], rows)


def place_of(sheet: Sheet, state: np.ndarray, states: Sequence[str]) -> Callable[[int], str]:
    """Words that lead the reader to the row at a position."""

    def place(position: int) -> str:
        label = states[state[position]]
        return f"{sheet.origin}, row {sheet.cells.index[position]} (state {label!r})"

    return place


def probabilities(
    sheet: Sheet, state: np.ndarray, action: np.ndarray, place: Callable[[int], str]
) -> np.ndarray:
    """The probability that each row gives to its action."""
    if "probability" not in sheet.cells:
        if (again := pd.Index(state).duplicated()).any():
            raise ValueError(
                f"{place(int(again.argmax()))}: the state is listed twice. To share it between "
                "actions, add a probability column."
            )
        return np.ones(len(state))
    if (again := pd.MultiIndex.from_arrays([state, action]).duplicated()).any():
        raise ValueError(f"{place(int(again.argmax()))}: the action is listed twice.")
    return distributions(read_numbers(sheet, sheet.cells[["probability"]])[:, 0], state, place)

"""Where a log's episodes end, and whether by termination or by a time limit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from confbound.io._messages import listing
from confbound.io.logs._columns import without_column
from confbound.io.sheets import MISSING, Sheet, read_flags

_CLEAR = ("terminated", "truncated")
_UNCLEAR = ("terminal", "done")


class Ends(NamedTuple):
    """One flag of each kind for each row.

    Attributes:
        last: Whether the episode ends with this row, for whatever reason.
        doubtful: Whether it met its time limit, and may have terminated as well.
        final: Whether the row is no step, and only records the state that the episode ended in.
    """

    terminated: np.ndarray
    last: np.ndarray
    doubtful: np.ndarray
    final: np.ndarray


def take_ends(sheet: Sheet) -> tuple[Sheet, Ends]:
    """Also the sheet less any `terminal` or `done` column that holds no flags."""
    final = _final_rows(sheet)
    flags = {}
    for column in [column for column in _CLEAR + _UNCLEAR if column in sheet.cells]:
        cells = sheet.cells[column].rename(sheet.headings[column])
        # In a row with a final state, a word such as NA is no flag.
        stated = ~(final & _is_missing(cells))
        if (values := read_flags(sheet, cells[stated], certain=column in _CLEAR)) is None:
            sheet = without_column(sheet, column)
        else:
            flags[column] = np.zeros_like(final)
            flags[column][stated] = values
    never = np.zeros(len(final), bool)
    last = np.any([never, *flags.values()], axis=0)
    unclear = [column for column in _UNCLEAR if flags.get(column, never).any()]
    if "terminated" in flags or not unclear:
        return sheet, Ends(flags.get("terminated", never), last, never, final)
    if "truncated" not in flags or len(unclear) > 1:
        raise _question(sheet, unclear)
    ended = flags[unclear[0]]
    return sheet, Ends(ended & ~flags["truncated"], last, ended & flags["truncated"], final)


def _question(sheet: Sheet, unclear: list[str]) -> ValueError:
    heading = listing([sheet.headings[unclear[0]]])
    return ValueError(
        f"{sheet.origin}: does the column {heading} mean that nothing more could be earned, or "
        "that a time limit cut the episode short? Libraries differ: in SCOPE-RL, 'terminal' is "
        "the time limit. Rename it 'terminated' for the first, or 'truncated' for the second. If "
        "it is true of both, add a column 'truncated' that marks the time limits."
    )


def _final_rows(sheet: Sheet) -> np.ndarray:
    final = _is_missing(sheet.cells["action"]) & _is_missing(sheet.cells["reward"])
    for column in sheet.cells.columns.intersection(["action", "reward", "config"]):
        if (empty := (sheet.cells[column] == "") & ~final).any():
            raise sheet.error(
                empty.idxmax(),
                f"the {column} is empty. Only a row that records an episode's final state may "
                "leave it out, and that has neither action nor reward.",
            )
    return final


def _is_missing(cells: pd.Series) -> np.ndarray:
    if cells.dtype != object:
        return np.zeros(len(cells), bool)
    return cells.isin(MISSING).to_numpy()

"""Columns of times and of step numbers."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from confbound.io.sheets import SHARED_CLOCKS, SHARED_COUNTERS, Sheet, read_numbers

_LIKE_A_DATE = re.compile(r"\d[-/:]\d|\d\.\d+\.\d|\dT\d|[A-Za-z]{3}")


class Clock(NamedTuple):
    """A column that orders the rows.

    Attributes:
        kind: "date" and "shared" are known to be common to all episodes. A "time" or a "step" may
            count from the start of each, and a "step" goes up by 1.
    """

    heading: str
    values: np.ndarray
    kind: Literal["date", "shared", "time", "step"]


def read_clocks(sheet: Sheet) -> list[Clock]:
    """The time comes last, since it has the last word."""
    return [_read_clock(sheet, column) for column in ("step", "time") if column in sheet.cells]


def _read_clock(sheet: Sheet, column: str) -> Clock:
    heading = sheet.headings[column]
    first = sheet.cells[column].iloc[0]
    if isinstance(first, str) and _LIKE_A_DATE.search(first):
        return Clock(heading, _read_dates(sheet, column), "date")
    values = read_numbers(sheet, sheet.cells[[column]])[:, 0]
    if sheet.words[column] in f"{SHARED_CLOCKS} {SHARED_COUNTERS}".split():
        return Clock(heading, values, "shared")
    counts_steps = column == "step" and (values == np.floor(values)).all()
    return Clock(heading, values, "step" if counts_steps else "time")


def _read_dates(sheet: Sheet, column: str) -> np.ndarray:
    cells = sheet.cells[column].astype(str)
    dates = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if (bad := dates.isna()).any():
        raise sheet.error(
            bad.idxmax(),
            f"the {column} {cells[bad].iloc[0]!r} is neither a number nor an ISO date. Write "
            "dates as 2024-03-31 or 2024-03-31 14:05:00, so that day and month cannot be confused.",
        )
    return dates.dt.tz_localize(None).to_numpy().view(np.int64)

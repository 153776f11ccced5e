"""Columns of times and of step numbers."""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from confbound.io.sheets import SHARED_CLOCKS, SHARED_COUNTERS, Sheet, comparable_form, read_numbers

_LIKE_A_DATE = re.compile(r"\d[-/:]\d|\d\.\d+\.\d|\dT\d|[A-Za-z]{3}")
_DAY_AND_MONTH = r"^(\d\d?)[-./](\d\d?)[-./](\d{4})"
_MONTH_AND_YEAR = r"(?i)(?=.*\d{4}).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"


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
    whole = (values == np.floor(values)).all()
    if len(pd.unique(values)) < sheet.cells[column].nunique():
        values = np.array(list(map(_with_all_digits, sheet.labels(column), values)))
    if sheet.words[column] in f"{SHARED_CLOCKS} {SHARED_COUNTERS}".split():
        return Clock(heading, values, "shared")
    counts_steps = column == "step" and whole
    return Clock(heading, values, "step" if counts_steps else "time")


def _with_all_digits(cell: str, rounded: float) -> Decimal:
    """A float cannot tell apart all the nanoseconds since 1970."""
    exact = comparable_form(cell)
    return exact if isinstance(exact, Decimal) and float(exact) == rounded else Decimal(rounded)


def _read_dates(sheet: Sheet, column: str) -> np.ndarray:
    """ISO dates, those that name the month, and others if day and month fit in only one order."""
    cells = sheet.cells[column].astype(str)
    dates = _parsed(cells, "ISO8601")
    if dates.hasnans and cells.str.match(_MONTH_AND_YEAR).all():
        dates = _parsed(cells, "mixed")
    elif dates.hasnans:
        day_first, month_first = (
            _parsed(cells.str.replace(_DAY_AND_MONTH, order, regex=True), "ISO8601")
            for order in (r"\3-\2-\1", r"\3-\1-\2")
        )
        if day_first.hasnans != month_first.hasnans or day_first.equals(month_first):
            dates = month_first if day_first.hasnans else day_first
    if (bad := dates.isna()).any():
        raise sheet.error(
            bad.idxmax(),
            f"the {column} {cells[bad].iloc[0]!r} is neither a number nor an ISO date. Write "
            "dates as 2024-03-31 or 2024-03-31 14:05:00, so that day and month cannot be confused.",
        )
    return dates.dt.tz_localize(None).to_numpy().view(np.int64)


def _parsed(cells: pd.Series, style: str) -> pd.Series:
    return pd.to_datetime(cells, format=style, utc=True, errors="coerce")

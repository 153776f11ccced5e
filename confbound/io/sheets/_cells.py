"""Single cells: stripped text, or a number where the file stores it as one."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# What R, pandas, Python and SQL write for a missing value.
MISSING = ("", "NA", "NaN", "nan", "<NA>", "None", "NULL", "null")
# pandas writes a column of integers with decimals once one of its cells is empty.
WHOLE = re.compile(r"(-?[0-9]+)([.,]0{1,2})?")


def tidy_column(column: pd.Series) -> pd.Series:
    """The cells of a column from a file that has types. Numeric columns are not touched."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column
    if column.dtype == object:
        return pd.Series([_tidy_cell(cell) for cell in column], column.index, dtype=object)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    cells = np.array([_tidy_cell(cell) for cell in distinct], object)
    return pd.Series(cells[codes], column.index, dtype=object)


def _tidy_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").strip()
    return str(cell).strip()


def as_text(column: pd.Series) -> pd.Series:
    """The cells as labels. A whole number has no decimals, whatever type it is stored in."""
    codes, distinct = pd.factorize(column.to_numpy(), use_na_sentinel=False)
    texts = np.array([cell_text(cell) for cell in distinct], object)
    return pd.Series(texts[codes], column.index, dtype=object)


def cell_text(cell: Any) -> str:
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell)


def looks_numeric(text: str) -> bool:
    """True of every way to write a number that `read_numbers` takes, and of a few others."""
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\deE]", text)

"""Single cells: stripped text, or a number where the file stores it as one."""

import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# What R, pandas, Python and SQL write for a missing value.
MISSING = ("", "NA", "NaN", "nan", "<NA>", "None", "NULL", "null")
# pandas writes a column of integers with decimals once one of its cells is empty.
WHOLE = re.compile(r"(-?[0-9]+)([.,](0{1,2}|0{4,}))?")
# As `np.savetxt` writes every number, even a label or a flag.
_EXPONENTIAL = re.compile(r"-?[0-9]\.[0-9]{6,18}e[-+][0-9]{2,3}")


def tidy_column(column: pd.Series) -> pd.Series:
    """The cells of a column from a file that has types. Numeric columns are not touched."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column
    if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype):
        return pd.Series(tidy_cells(column), column.index, dtype=object)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array(tidy_cells(distinct), object)[codes], column.index, dtype=object)


def tidy_cells(cells: Iterable[Any]) -> list[Any]:
    """Arrays are printed in full, even inside a list or a dict, so that no two print alike."""
    printed: dict[tuple[Any, ...], str] = {}

    def tidy(cell: Any) -> Any:
        if isinstance(cell, str):
            return cell.strip()
        if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
            return cell
        if isinstance(cell, bytes):
            text = cell.decode(errors="backslashreplace")
            return text.strip() if text.isprintable() else repr(cell)
        if not hasattr(cell, "__array__"):
            return str(cell).strip()
        array = np.asarray(cell)
        if (
            key := (array.dtype, array.shape, array.tobytes())
        ) not in printed or array.dtype == object:
            printed[key] = str(array)
        return printed[key]

    with np.printoptions(threshold=sys.maxsize, floatmode="unique", formatter=None):
        return [tidy(cell) for cell in cells]


def as_text(column: pd.Series) -> pd.Series:
    """The cells as labels. A whole number has no decimals, whatever type it is stored in."""
    codes, distinct = pd.factorize(column.to_numpy(), use_na_sentinel=False)
    texts = np.array([cell_text(cell) for cell in distinct], object)
    return pd.Series(texts[codes], column.index, dtype=object)


def cell_text(cell: Any) -> str:
    if isinstance(cell, str) and _EXPONENTIAL.fullmatch(cell):
        cell = float(cell)
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell)


def looks_numeric(text: str) -> bool:
    """True of every way to write a number that `read_numbers` takes, and of a few others."""
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\deE]", text)

"""Numbers as people and spreadsheets write them, with one reading or none."""

import contextlib
import re

import numpy as np
import pandas as pd

from confbound.io._messages import shown
from confbound.io.sheets._cells import as_text, cell_text
from confbound.io.sheets._flags import flag
from confbound.io.sheets._sheet import Sheet

_CURRENCY = r"\s*[$€£¥₹]\s*"
_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"


def read_numbers(sheet: Sheet, columns: pd.DataFrame) -> np.ndarray:
    """The cells as finite floats `[rows, columns]`. Together they settle the decimal mark.

    A column `reward` that holds costs changes its sign.
    """
    columns = columns.rename(columns={"reward": "cost"}) if sheet.costs else columns
    for name in {"reward", "cost"} & set(columns):
        columns = columns.assign(**{name: _truths_as_numbers(columns[name])})
    point, comma = _both_readings(columns, sheet.delimiter)
    # No probability runs into the thousands, so 1.000 there is one.
    shares = np.array([name in ("probability", "lower", "upper") for name in columns])
    point, comma = (
        np.where(shares & (a > b), np.nan, a) for a, b in [(point, comma), (comma, point)]
    )

    def refuse(where: np.ndarray, cause: str) -> None:
        if where.any():
            row, column = np.argwhere(where)[0]
            cell = f"the {shown(columns.columns[column])} {cell_text(columns.iat[row, column])!r}"
            raise sheet.error(columns.index[row], f"{cell} {cause}")

    refuse(np.isnan(point) & np.isnan(comma), "is not a finite number.")
    uses_point, uses_comma = np.isnan(comma).any(), np.isnan(point).any()
    if uses_point == uses_comma:
        unclear = np.abs(point - comma) > 0
        if sheet.delimiter == "," and not uses_comma:
            unclear &= np.abs(point) > np.abs(comma)
        refuse(
            unclear,
            "could have a decimal mark or a thousands separator. Write it without a thousands "
            "separator, or with a fourth decimal.",
        )
    preferred, other = (comma, point) if uses_comma else (point, comma)
    numbers = np.where(np.isnan(preferred), other, preferred)
    return np.where(sheet.costs & (columns.columns == "cost"), 0 - numbers, numbers)


def _truths_as_numbers(cells: pd.Series) -> pd.Series:
    """A reward may be true or false throughout. Among other amounts, such a word is a slip."""
    if cells.dtype != object or flag(cell_text(cells.iloc[0])) is None:
        return cells
    texts = as_text(cells)
    truths = {x: flag(x) for x in texts.unique() if x in ("0", "1") or x[1:].isalpha()}
    numbers = texts.map(truths).astype(float)
    return cells if numbers.hasnans else numbers


def _both_readings(columns: pd.DataFrame, delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """A number that is stored as one reads the same under either decimal mark."""
    if all(dtype.kind in "iuf" for dtype in columns.dtypes):
        stored = _finite(columns.to_numpy(float))
        return stored, stored
    codes, distinct = pd.factorize(columns.to_numpy(object).ravel(), use_na_sentinel=False)
    written = np.array([isinstance(cell, str) for cell in distinct])
    readings = np.empty((2, len(distinct)))
    readings[:, ~written] = _finite(distinct[~written].astype(float))
    if written.any():
        readings[:, written] = _readings(distinct[written], delimiter)
    point, comma = readings[:, codes.reshape(columns.shape)]
    return point, comma


def _readings(cells: np.ndarray, delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value with a decimal point and with a decimal comma, or NaN."""
    if (plain := _plain(cells, delimiter)) is not None:
        return plain, plain
    text = pd.Series(cells, dtype=object).str.replace(_CURRENCY, "", regex=True)
    text = text.str.replace(r"^[−–]", "-", regex=True)
    text = text.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)
    parts = text.str.replace(r"^(.*?)\s*%$", r"\1/100", regex=True).str.partition("/")
    denominator = parts[2].where(parts[1] != "", "1").str.strip()
    readings = []
    for decimal, grouping in [(".", ","), (",", ".")]:
        above, below = (_floats(x, decimal, grouping) for x in (parts[0].str.strip(), denominator))
        with np.errstate(all="ignore"):
            readings.append(_finite(above / below))
    return readings[0], readings[1]


def _plain(cells: np.ndarray, delimiter: str) -> np.ndarray | None:
    """The quick way, for bare numbers whose one mark cannot be a thousands separator."""
    text = " ".join(cells)
    mark = "," if "," in text else "."
    settled = (delimiter, mark) == (",", ".") or re.search(rf"[{mark}](?![0-9]{{3}}\b)", text)
    if settled and re.fullmatch(rf"[-+0-9eE {mark}]*", text):
        with contextlib.suppress(ValueError):
            return _finite(np.array([float(cell.replace(mark, ".")) for cell in cells]))
    return None


def _floats(text: pd.Series, decimal: str, grouping: str) -> np.ndarray:
    codes, distinct = pd.factorize(text)
    text, separator = pd.Series(distinct, dtype=object), rf"[{grouping}\s'’]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}})"
    number = rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+){_EXPONENT}"
    plain = text.str.replace(separator, "", regex=True).str.replace(decimal, ".")
    return plain.where(text.str.fullmatch(number), "nan").to_numpy(object).astype(float)[codes]


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)

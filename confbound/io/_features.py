"""Columns of features as numbers, with one input for each category."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax.typing import DTypeLike

from confbound.io import _cells
from confbound.io._files import listing, warn
from confbound.io._headings import column_of
from confbound.io._sheet import Sheet
from confbound.numerics import refuse_large

_MOST_CATEGORIES = 1000
_EMPTY = "(empty)"


class Input(NamedTuple):
    """A feature's number or, with a category, 1 where the feature is that and 0 elsewhere."""

    feature: str
    category: str | None = None

    @property
    def label(self) -> str:
        return self.feature if self.category is None else f"{self.feature}={self.category}"


def inputs_of(sheet: Sheet, feature: str, is_categorical: bool) -> list[Input]:
    """A column that is mostly numbers is numeric, so that a slip in it is refused."""
    if not is_categorical and holds_numbers(sheet, column_of(feature)):
        _refuse_words(sheet, feature)
        if not (gaps := _is_missing(sheet, feature).sum()):
            return [Input(feature)]
        marker = Input(feature, _EMPTY)
        warn(
            f"{sheet.origin}: the feature {feature!r} is missing in {gaps:,} of the rows. There it "
            f"is 0, and the input {marker.label!r} is 1."
        )
        return [Input(feature), marker]
    categories = _cells.ordered(sorted(set(_categories(sheet, feature))))
    if len(categories) > _MOST_CATEGORIES:
        raise ValueError(
            f"{sheet.origin}: the feature {feature!r} has {len(categories):,} categories, and the "
            f"limit is {_MOST_CATEGORIES:,}. Group them, or leave it out if it only names rows."
        )
    if any(category.startswith("[") and category.endswith("]") for category in categories):
        raise ValueError(
            f"{sheet.origin}: the feature {feature!r} holds lists. Give each entry a column."
        )
    sheet.warn_of_lookalikes(f"categories of {feature!r}", categories)
    return [Input(feature, category) for category in categories]


def holds_numbers(sheet: Sheet, column: str) -> bool:
    if sheet.cells[column].dtype.kind in "iuf":
        return True
    cells = sheet.labels(column)
    filled = cells[~cells.isin(_cells.MISSING)].iloc[:1000]
    return 2 * _are_numbers(sheet, filled).sum() >= len(filled)


def _are_numbers(sheet: Sheet, cells: pd.Series) -> np.ndarray:
    """Whether each cell reads as a number, which a band such as 18-24 or 65+ does not."""
    point, comma = _cells.both_readings(cells.to_frame("cell"), sheet.delimiter)
    return ~(np.isnan(point) & np.isnan(comma))[:, 0]


def _refuse_words(sheet: Sheet, feature: str) -> None:
    cells = sheet.cells[column_of(feature)]
    if cells.dtype.kind in "iuf":
        return
    filled = cells[~_is_missing(sheet, feature)]
    for row, cell in filled[~_are_numbers(sheet, filled)].items():
        raise sheet.error(
            row,
            f"the feature {feature!r} is {cell!r}, which is not a finite number as most of its "
            "cells are. Mend the cell, or name the feature in `categorical` (--categorical).",
        )


def encoded(
    sheet: Sheet,
    inputs: Sequence[Input],
    beside: Sequence[str] = (),
    *,
    dtype: DTypeLike = float,
    new_categories: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs `[rows, inputs]`, and the columns `[beside, rows]`. All share one decimal mark.

    Args:
        new_categories: Whether a category that no input stands for sets none of them. Otherwise
            it is an error.
    """
    rows = len(sheet.cells.index)
    refuse_large(sheet.origin, "Use fewer features or categories.", elements=rows * len(inputs))
    numeric = [i for i, each in enumerate(inputs) if each.category is None]
    columns = [*beside, *(column_of(inputs[i].feature) for i in numeric)]
    amounts = {inputs[i].feature for i in numeric}
    matrix = _aligned_zeros((rows, len(inputs)), np.dtype(dtype))
    for place, (feature, category) in enumerate(inputs):
        if category == _EMPTY and feature in amounts:
            matrix[:, place] = is_missing = _is_missing(sheet, feature)
            cells = sheet.cells[column_of(feature)]
            filled = cells.mask(is_missing, 0 if cells.dtype.kind == "f" else "0")
            sheet = sheet._replace(cells=sheet.cells.assign(**{column_of(feature): filled}))
    numbers = sheet.numbers(*columns) if columns else np.zeros((0, rows))
    if (abs(numbers[len(beside) :]) > np.finfo(matrix.dtype).max).any():
        raise ValueError(f"{sheet.origin}: a feature is too large for {matrix.dtype}. Rescale it.")
    matrix[:, numeric] = numbers[len(beside) :].T
    for feature in dict.fromkeys(x.feature for x in inputs if x.feature not in amounts):
        places = {str(x.category): i for i, x in enumerate(inputs) if x.feature == feature}
        found = _category_indices(sheet, feature, list(places), new_categories)
        matrix[found >= 0, np.array([*places.values()])[found[found >= 0]]] = 1
    return matrix, numbers[: len(beside)]


def _aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """Zeros that start at a multiple of 64 bytes, so that JAX can take them without a copy."""
    size = shape[0] * shape[1] * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _category_indices(
    sheet: Sheet, feature: str, categories: list[str], new_categories: bool
) -> np.ndarray:
    """Each row's category. One that pandas or a spreadsheet has retyped, as 01 to 1, is found."""
    column = column_of(feature)
    cells = pd.Series(_categories(sheet, feature), sheet.cells.index, dtype=object)
    sheet = sheet._replace(cells=sheet.cells.assign(**{column: cells}))
    found = sheet.match(column, categories)
    for row, cell in [] if new_categories else sheet.cells[column][found < 0].items():
        raise sheet.error(
            row,
            f"the policy does not know the {feature!r} {cell!r}, only {listing(categories)}. Write "
            "it as the training log did. If it is new, give new_categories=True, and it will "
            "count for nothing.",
        )
    return found


def _is_missing(sheet: Sheet, feature: str) -> np.ndarray:
    cells = sheet.cells[column_of(feature)]
    if cells.dtype.kind in "iuf":
        return cells.isna().to_numpy()
    return _cells.as_text(cells).isin(_cells.MISSING).to_numpy()


def _categories(sheet: Sheet, feature: str) -> np.ndarray:
    cells = sheet.labels(column_of(feature))
    return cells.map({x: _cells.composed(x) or _EMPTY for x in cells.unique()}).to_numpy()

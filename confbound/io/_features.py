"""Columns of features as numbers, with one input for each category."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from confbound.io import _cells
from confbound.io._files import listing, warn
from confbound.io._headings import Wanted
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


def column_of(feature: str) -> str:
    """What a sheet calls the feature, apart from any role of the same name."""
    return f"feature {feature}"


def with_features(wanted: Wanted, features: Iterable[str], role: str = "feature") -> Wanted:
    named = {column_of(name): (role, [name.strip()]) for name in features}
    return wanted._replace(named={**wanted.named, **named})


def inputs_of(sheet: Sheet, feature: str, is_categorical: bool) -> list[Input]:
    """A column that is mostly numbers is numeric, so that a slip in it is refused."""
    if not is_categorical and holds_numbers(sheet, column_of(feature)):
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
    return 2 * sum(map(_cells.looks_numeric, filled)) >= len(filled)


def encoded(
    sheet: Sheet, inputs: Sequence[Input], beside: Sequence[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs `[rows, inputs]`, and `[beside, rows]`. All share one decimal mark."""
    rows = len(sheet.cells.index)
    refuse_large(sheet.origin, "Use fewer features or categories.", elements=rows * len(inputs))
    numeric = [i for i, each in enumerate(inputs) if each.category is None]
    columns = [*beside, *(column_of(inputs[i].feature) for i in numeric)]
    amounts = {inputs[i].feature for i in numeric}
    matrix = np.zeros((rows, len(inputs)))
    for place, (feature, category) in enumerate(inputs):
        if category == _EMPTY and feature in amounts:
            matrix[:, place] = is_missing = _is_missing(sheet, feature)
            cells = sheet.cells[column_of(feature)]
            filled = cells.mask(is_missing, 0 if cells.dtype.kind == "f" else "0")
            sheet = sheet._replace(cells=sheet.cells.assign(**{column_of(feature): filled}))
    numbers = sheet.numbers(*columns) if columns else np.zeros((0, rows))
    matrix[:, numeric] = numbers[len(beside) :].T
    for feature in dict.fromkeys(x.feature for x in inputs if x.feature not in amounts):
        places = {x.category: i for i, x in enumerate(inputs) if x.feature == feature}
        cells = _categories(sheet, feature)
        found = _cells.positions(cells, list(map(str, places)))
        matrix[found >= 0, np.array([*places.values()])[found[found >= 0]]] = 1
        if (found < 0).any():
            warn(
                f"{sheet.origin}: the policy has no weight for the {feature!r} "
                f"{listing(dict.fromkeys(cells[found < 0]))}, so that counts for nothing."
            )
    return matrix, numbers[: len(beside)]


def _is_missing(sheet: Sheet, feature: str) -> np.ndarray:
    cells = sheet.cells[column_of(feature)]
    if cells.dtype.kind in "iuf":
        return cells.isna().to_numpy()
    return _cells.as_text(cells).isin(_cells.MISSING).to_numpy()


def _categories(sheet: Sheet, feature: str) -> np.ndarray:
    cells = sheet.labels(column_of(feature))
    return cells.map({x: _cells.composed(x) or _EMPTY for x in cells.unique()}).to_numpy()

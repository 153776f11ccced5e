"""From a log's labels to indices, in an order that does not depend on that of its rows."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from numbers import Integral

import numpy as np
import pandas as pd

from confbound.io._messages import listing, warn
from confbound.io.sheets import (
    MISSING,
    WHOLE,
    Sheet,
    cell_text,
    composed,
    numbered,
    ordered,
    tidy_cells,
    warn_of_lookalikes,
)
from confbound.numerics import positive_integer

NOT_INDICES = "are not their own indices"
Labels = int | Iterable[object] | None


def indexed(
    sheet: Sheet, columns: Sequence[str], kind: str, given: Labels = None
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """For each column, indices into the labels that they share. An empty cell is -1.

    Args:
        kind: What the labels are, in the plural.
        given: All the labels in order, or how many there are.
    """
    cells = pd.concat([sheet.labels(column) for column in columns])
    codes, distinct = pd.factorize(cells.to_numpy())
    _refuse_missing_numbers(sheet, kind, cells, list(distinct))
    found = _normalised(list(distinct))
    if given is None:
        labels = ordered(sorted(set(found) - {""}))
        warn_of_lookalikes(sheet, kind, labels)
        _warn_of_skipped_numbers(sheet, kind, labels)
    else:
        labels = _given_labels(kind, given)
    index = {label: i for i, label in enumerate(_normalised(labels))} | {"": -1}
    if strangers := [code for code, label in enumerate(found) if label not in index]:
        raise sheet.error(
            cells.index[(codes == strangers[0]).argmax()],
            f"{found[strangers[0]]!r} is not among the given {kind}, {listing(labels)}.",
        )
    indices = np.array([index[label] for label in found], np.int32)[codes]
    return np.split(indices, len(columns)), labels


def without_placeholders(sheet: Sheet) -> Sheet:
    """A next state such as NA or -1 stands for an empty cell, unless some row is in that state."""
    states = set(sheet.labels("state").unique())
    unsigned = not any(label.startswith("-") for label in states)
    placeholders = {*MISSING, "-1", "-1.0"} if unsigned else set(MISSING)
    reached = sheet.labels("next state")
    reached = reached.mask(reached.isin(placeholders - states), "")
    return dataclasses.replace(sheet, cells=sheet.cells.assign(**{"next state": reached}))


def _refuse_missing_numbers(sheet: Sheet, kind: str, cells: pd.Series, labels: list[str]) -> None:
    """Among words NA may be a label, but not among numbers."""
    missing = [label for label in labels if label and label in MISSING]
    others = [label for label in labels if label not in MISSING]
    if missing and others and all(map(WHOLE.fullmatch, others)):
        raise sheet.error(
            (cells == missing[0]).idxmax(),
            f"{missing[0]!r} marks a missing value, since the other {kind} are numbers. Fill it "
            "in, or rename it if it is one of them.",
        )


def _normalised(labels: Sequence[str]) -> list[str]:
    labels = [cell_text(label) for label in labels]
    if all(WHOLE.fullmatch(label) for label in labels if label):
        return [WHOLE.sub(r"\1", label) for label in labels]
    return [composed(label) for label in labels]


def _given_labels(kind: str, given: int | Iterable[object]) -> tuple[str, ...]:
    if isinstance(given, Integral):
        return numbered(positive_integer(kind, given))
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ValueError(f"{kind} must be a list of labels, or how many there are, not {given!r}.")
    labels = tuple(x if isinstance(x, str) else str(*tidy_cells([x])) for x in given)
    if "" in labels or len(set(_normalised(labels))) < len(labels):
        raise ValueError(f"{kind} must be distinct labels, none empty, not {listing(labels)}.")
    return labels


def _warn_of_skipped_numbers(sheet: Sheet, kind: str, labels: Sequence[str]) -> None:
    """A log often misses some of an environment's numbers, which shifts the later ones."""
    if kind == "configurations" or not all(re.fullmatch("[0-9]{1,9}", label) for label in labels):
        return
    numbers = np.array(labels, int)
    if (np.diff(numbers) > 1).any() and (np.diff(numbers) == 1).any():
        warn(
            f"{sheet.origin}: some numbers never occur, so the {kind} {NOT_INDICES}. Arrays "
            f"follow the log's labels. To keep the numbers, give read_log `{kind}`, how many "
            "there are."
        )

"""Ordering labels, writing them safely, and recognising them when they come back."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

from confbound.io._files import FilePath
from confbound.io._messages import listing, warn
from confbound.io.sheets._cells import cell_text
from confbound.io.sheets._headings import Wanted
from confbound.io.sheets._sheet import Sheet, read_sheet
from confbound.io.sheets._wildcards import no_wildcard

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,4})?")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def ordered(labels: Iterable[str]) -> tuple[str, ...]:
    """The distinct labels: by value if all are numbers, and otherwise as they first appear."""
    distinct = tuple(dict.fromkeys(labels))
    return (
        tuple(sorted(distinct, key=comparable_form))
        if all(map(_NUMBER.fullmatch, distinct))
        else distinct
    )


def positions(items: Iterable[str], labels: Sequence[str]) -> np.ndarray:
    """The index of each item, all of which are among the labels."""
    index = {label: i for i, label in enumerate(labels)}
    return np.fromiter(map(index.__getitem__, items), np.int64)


def comparable_form(label: str) -> Decimal | str:
    """What is left of a label after a spreadsheet has retyped it: 0.50 as 0,5, or true as TRUE."""
    if _NUMBER.fullmatch(label):
        return Decimal(cell_text(label).replace(",", "."))
    return " ".join(composed(label).casefold().split())


def composed(label: str) -> str:
    """An accent can be stored with its letter or after it, and nobody can see which."""
    return unicodedata.normalize("NFC", label)


def escaped(label: str) -> str:
    """A cell that no spreadsheet takes for a formula. Different labels give different cells."""
    if not label or label != label.strip() or "'" in (label[0], label[-1]):
        return f"'{label}'"
    return f"'{label}" if label[0] in "=+-@" and not _NUMBER.fullmatch(label) else label


def _unescaped(cell: str) -> str:
    """The label that `escaped` would write as this cell, or else the cell itself."""
    return next((label for label in (cell[1:-1], cell[1:]) if escaped(label) == cell), cell)


def read_labelled_sheet(path: FilePath, states: Sequence[str], wanted: Wanted) -> Sheet:
    """A table about states that are already known."""
    known = {comparable_form(form) for label in states for form in (label, escaped(label))}
    return read_sheet(path, wanted, lambda cell: comparable_form(cell) in known)


def match_labels(sheet: Sheet, column: str, labels: Sequence[str]) -> np.ndarray:
    """The index among `labels` of each cell in the column, or -1."""
    cells = sheet.labels(column)
    index = {label: i for i, label in enumerate(labels)}
    index |= {escaped(label): i for i, label in enumerate(labels)}
    if strangers := set(cells.unique()) - index.keys():
        forms = [comparable_form(label) for label in labels]
        counts = Counter(forms)
        alike = {key: i for i, key in enumerate(forms) if counts[key] == 1}
        index |= {
            cell: alike[comparable_form(cell)]
            for cell in strangers
            if comparable_form(cell) in alike
        }
    return cells.map(index).fillna(-1).to_numpy(int)


def unseen_labels(sheet: Sheet, column: str, labels: Sequence[str]) -> tuple[str, ...]:
    """The distinct labels in the column that are not among `labels`."""
    cells = sheet.labels(column)[match_labels(sheet, column, labels) < 0]
    return tuple(dict.fromkeys(map(_unescaped, cells)))


def find_labels(sheet: Sheet, column: str, labels: Sequence[str]) -> np.ndarray:
    """The index among `labels` of each cell in the column."""
    found = match_labels(sheet, column, labels)
    if (found < 0).any():
        row, cell = next(iter(sheet.labels(column)[found < 0].items()))
        cause = f"the {column} {cell!r} is not in the problem, which has {listing(labels)}."
        if cell == "*":
            cause += f" {no_wildcard(cell, column)}"
        raise sheet.error(row, cause)
    return found


def warn_of_lookalikes(sheet: Sheet, kind: str, labels: Sequence[str]) -> None:
    seen: dict[object, str] = {}
    for label in labels:
        form = comparable_form(unicodedata.normalize("NFKC", label).removesuffix("."))
        if (twin := seen.setdefault(form, label)) != label:
            warn(f"{sheet.origin}: {twin!r} and {label!r} look alike, but are read as two {kind}.")
            return

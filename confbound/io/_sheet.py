"""A table's columns under their standard names, read as labels, flags or numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from confbound.io import _cells
from confbound.io._files import listing, shown, warn
from confbound.io._headings import COSTS, bare, spellings

NO_VALUE = (
    "is a spreadsheet's error, such as #N/A, or a formula that has not been computed. Open the "
    "workbook in a spreadsheet, mend any error, and save it."
)
# Of several such columns the first counts: Gymnasium's `done` is true of truncation as well.
_TERMINATED = spellings("terminated", "terminal", "done")
# Matched against bare headings, with what to do instead.
_REMEDIES = {
    "|".join(_TERMINATED): "Episodes end by one column of true and false, in a transition table.",
    r"t|time|timestep|step|(decision)?epoch|stage|period|horizon|year|season|month|day": (
        "If it matters, make it part of the state."
    ),
    r"obs|observations?": "States are taken to be observed.",
}


class Sheet(NamedTuple):
    """Stripped text and stored numbers, indexed by row number as a spreadsheet shows it.

    Attributes:
        delimiter: Empty unless the file is text.
        in_parts: Whether the rows come from a folder of files.
        cells: The columns that were asked for, under their standard names.
        headings: The file's own heading for each of them.
        words: The bare heading that each was recognised by, or the role that the user gave it.
        others: The remaining columns that have a heading.
        unnamed: Columns that have none, by their number, less the row names on the left.
    """

    origin: str
    delimiter: str
    in_parts: bool
    cells: pd.DataFrame
    headings: dict[str, str]
    words: dict[str, str]
    others: pd.DataFrame
    unnamed: pd.DataFrame

    @property
    def costs(self) -> bool:
        """Whether the column of rewards holds costs."""
        return self.words.get("reward") in COSTS.split()

    def error(self, row: object, cause: str) -> ValueError:
        return ValueError(f"{self.origin}, row {row}: {cause}")

    def refuse(self, faulty: Any, cause: str) -> None:
        """Names the first row, if any, that these booleans mark."""
        if faulty.any():
            raise self.error(self.cells.index[faulty.argmax()], cause)

    def place(self, position: int) -> str:
        """Words that lead the reader to a row of a table about states."""
        state = _cells.unescaped(self.labels("state").iloc[position])
        return f"{self.origin}, row {self.cells.index[position]} (state {state!r})"

    def labels(self, column: str) -> pd.Series:
        return _cells.as_text(self.cells[column])

    def match(self, column: str, labels: Sequence[str]) -> np.ndarray:
        """The index among `labels` of each cell in the column, or -1."""
        cells = self.labels(column)
        index = {label: i for i, label in enumerate(labels)}
        index |= {_cells.escaped(label): i for i, label in enumerate(labels)}
        if strangers := set(cells.unique()) - index.keys():
            forms = [_cells.comparable_form(label) for label in labels]
            counts = Counter(forms)
            alike = {form: i for i, form in enumerate(forms) if counts[form] == 1}
            index |= {cell: alike.get(_cells.comparable_form(cell), -1) for cell in strangers}
        return cells.map(index).to_numpy(int)

    def find(self, column: str, labels: Sequence[str]) -> np.ndarray:
        """The index among a problem's `labels` of each cell in the column."""
        found = self.match(column, labels)
        for row, cell in self.labels(column)[found < 0].items():
            cause = f"the {column} {cell!r} is not in the problem, which has {listing(labels)}."
            raise self.error(row, f"{cause} {no_wildcard(cell, column)}" if cell == "*" else cause)
        return found

    def unseen(self, column: str, labels: Sequence[str]) -> tuple[str, ...]:
        """The distinct labels in the column that are not among `labels`."""
        cells = self.labels(column)[self.match(column, labels) < 0]
        return tuple(dict.fromkeys(map(_cells.unescaped, cells)))

    def flags(self, column: pd.Series, *, certain: bool) -> np.ndarray | None:
        """None if the column is about something else, such as the terminals of an airport.

        Args:
            certain: Whether the heading rules that out.
        """
        cells = _cells.as_text(column)
        flags = {cell: _cells.flag(cell) for cell in cells.unique()}
        strangers = [cell for cell, value in flags.items() if value is None]
        if strangers == ["nan"] and column.hasnans:
            raise self.error(column.isna().idxmax(), f"the {column.name!r} {NO_VALUE}")
        if strangers and (certain or any(map(_cells.is_flag_word, flags))):
            raise self.error(
                (cells == strangers[0]).idxmax(),
                f"{strangers[0]!r} in column {column.name!r} is neither true nor false. If the "
                "column does not say where episodes end, rename it.",
            )
        if not strangers and "" in flags and any(x and not flags[x] for x in flags):
            raise self.error(
                (cells == "").idxmax(),
                f"the cell in column {column.name!r} is empty, though other rows spell out false, "
                "so its value may have been lost. Fill it in.",
            )
        return None if strangers else cells.map(flags).to_numpy(bool)

    def take_terminated(self) -> tuple["Sheet", np.ndarray | None]:
        """A model's table without its `terminated` column, and whether each row ends episodes."""
        if "terminated" in self.cells:
            column = self.cells["terminated"].rename(self.headings["terminated"])
            return self, self.flags(column, certain=True)
        words = [bare(heading) for heading in self.others]
        for word in filter(words.__contains__, _TERMINATED):
            at = words.index(word)
            ends = self.flags(self.others.iloc[:, at], certain=word == "terminated")
            if ends is not None:
                return self._replace(others=self.others.iloc[:, np.arange(len(words)) != at]), ends
        return self, None

    def numbers(self, *columns: str) -> np.ndarray:
        """Finite floats `[columns, rows]`. Together they settle the decimal mark.

        By default they are all the columns. Costs change their sign, and become rewards.
        """
        cells = self.cells[list(columns)] if columns else self.cells
        if "reward" in columns:
            cells = cells.assign(reward=_cells.truths_as_numbers(cells["reward"]))
        point, comma = _cells.both_readings(cells, self.delimiter)
        costs = self.costs & (cells.columns == "reward")

        def refuse(where: np.ndarray, cause: str) -> None:
            for row, column in np.argwhere(where):
                name = "cost" if costs[column] else shown(cells.columns[column])
                cell = _cells.cell_text(cells.iat[row, column])
                raise self.error(cells.index[row], f"the {name} {cell!r} {cause}")

        refuse(np.isnan(point) & np.isnan(comma), "is not a finite number.")
        uses_point, uses_comma = np.isnan(comma).any(), np.isnan(point).any()
        if uses_point == uses_comma:
            unclear = np.abs(point - comma) > 0
            if self.delimiter == "," and not uses_comma:
                unclear &= np.abs(point) > np.abs(comma)
            refuse(
                unclear,
                "could have a decimal mark or a thousands separator. Write it without a thousands "
                "separator, or with a fourth decimal.",
            )
        preferred, other = (comma, point) if uses_comma else (point, comma)
        numbers = np.where(np.isnan(preferred), other, preferred)
        return np.where(costs, 0 - numbers, numbers).T

    def decimals(self, column: str) -> np.ndarray:
        """How many decimals each cell is written with. It is 0 unless the cell is such text."""

        def count(cell: object) -> int:
            found = isinstance(cell, str) and re.search(r"[.,](\d+)\s*(%?)$", cell)
            return len(found[1]) + 2 * len(found[2]) if found else 0

        cells = self.cells[column]
        return _cells.by_distinct(cells, lambda distinct: [*map(count, distinct)]).to_numpy(int)

    def warn_of_lookalikes(self, kind: str, labels: Sequence[str]) -> None:
        for one, other in _cells.lookalikes(labels):
            pair = f"{one!r} and {other!r}"
            return warn(f"{self.origin}: {pair} look alike, but are read as two {kind}.")

    def warn_of_unused(self) -> None:
        """Notes pass in silence. Numbers, flags and some headings may have been meant to count."""
        columns = [(repr(name), cells, _remedy(name)) for name, cells in self.others.items()]
        columns += [(f"{n}, which has no heading,", cells, "") for n, cells in self.unnamed.items()]
        for name, cells, remedy in columns:
            content = _content(cells)
            if content is not None and (remedy or content != "entries"):
                fact = f"{self.origin}: the {content} in column {name} are not used."
                warn(f"{fact} {remedy}".rstrip())


def no_wildcard(label: str, column: str) -> str:
    kind = "action" if column == "action" else "state"
    return f'{label!r} does not stand for "every {kind}" here: write a row for each {kind}.'


def _remedy(heading: object) -> str:
    matches = (text for words, text in _REMEDIES.items() if re.fullmatch(words, bare(heading)))
    return next(matches, "")


def _content(column: pd.Series) -> str | None:
    """What at least half of the filled cells hold. None if no cell is filled."""
    counts = _cells.as_text(column).value_counts().drop("", errors="ignore")
    if counts.empty:
        return None
    cells = [str(cell) for cell in counts.index]
    if 2 * counts[[_cells.looks_numeric(cell) for cell in cells]].sum() >= counts.sum():
        return "numbers"
    if (
        2 * counts[[_cells.flag(cell) is not None and cell != "-" for cell in cells]].sum()
        >= counts.sum()
    ):
        return "flags"
    return "entries"

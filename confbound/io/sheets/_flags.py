"""Columns of true and false, and the one that says where episodes end."""

import dataclasses
import re

import numpy as np
import pandas as pd

from confbound.io._messages import warn
from confbound.io.sheets._cells import as_text
from confbound.io.sheets._headings import bare, spellings
from confbound.io.sheets._sheet import NO_VALUE, Sheet

# Spreadsheets translate TRUE and FALSE when they save text.
_TRUE = "true t yes y x ✓ ✔ wahr ja vrai oui verdadero sí si vero verdadeiro sim waar"
_FALSE = "false f no n falsch nein faux non falso não onwaar nee"
_WORDS: dict[str, bool] = {word: word in _TRUE.split() for word in f"{_TRUE} {_FALSE}".split()}

# Of several such columns the first counts: Gymnasium's `done` is true of truncation as well.
_TERMINATED = spellings("terminated", "terminal", "done")


def flag(text: str) -> bool | None:
    """What a cell says, or None if it is neither true nor false. An empty cell is false."""
    if re.fullmatch(r"[01]([.,]0*)?|-?", text):
        return text.startswith("1")
    return _WORDS.get(text.casefold())


def take_terminated(sheet: Sheet) -> tuple[Sheet, np.ndarray | None]:
    """The sheet without its `terminated` column, and whether each row ends the episode."""
    if "terminated" in sheet.cells:
        column = sheet.cells["terminated"].rename(sheet.headings["terminated"])
        return sheet, read_flags(sheet, column, certain=True)
    words = [bare(str(heading)) for heading in sheet.others]
    for spelling in filter(words.__contains__, _TERMINATED):
        position = words.index(spelling)
        column = sheet.others.iloc[:, position]
        if (ends := read_flags(sheet, column, certain=spelling == "terminated")) is not None:
            others = sheet.others.iloc[:, np.arange(len(words)) != position]
            return dataclasses.replace(sheet, others=others), ends
    return sheet, None


def read_flags(sheet: Sheet, column: pd.Series, *, certain: bool) -> np.ndarray | None:
    """None if the column is about something else, such as the terminals of an airport.

    Args:
        certain: Whether the heading rules that out.
    """
    cells = as_text(column)
    flags = {cell: flag(cell) for cell in cells.unique()}
    strangers = [cell for cell, value in flags.items() if value is None]
    if strangers == ["nan"] and column.hasnans:
        raise sheet.error(column.isna().idxmax(), f"the {column.name!r} {NO_VALUE}")
    if not strangers:
        if "" in flags and any(cell and not value for cell, value in flags.items()):
            warn(
                f"{sheet.origin}, row {(cells == '').idxmax()}: the empty cell in column "
                f"{column.name!r} is taken as false, though other rows spell that out."
            )
        return cells.map(flags).to_numpy(bool)
    worded = any(len(cell) > 1 and cell.casefold() in _WORDS for cell in flags)
    if worded or certain:
        raise sheet.error(
            (cells == strangers[0]).idxmax(),
            f"{strangers[0]!r} in column {column.name!r} is neither true nor false. If the column "
            "does not say where episodes end, rename it.",
        )
    return None


def is_terminated_heading(heading: str) -> bool:
    return bare(heading) in _TERMINATED

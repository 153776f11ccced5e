"""Warnings about columns that are not read, but might have changed the meaning of a table."""

import re

import pandas as pd

from confbound.io._messages import warn
from confbound.io.sheets._cells import as_text, looks_numeric
from confbound.io.sheets._flags import flag, is_terminated_heading
from confbound.io.sheets._headings import bare
from confbound.io.sheets._sheet import Sheet

# Matched against bare headings, with what to do instead.
_REMEDIES = {
    r"(is|timelimit)?(truncat(eds?|ions?)|timeouts?)": "A discounted model has no time limit.",
    r"discount(factor|rate)?|gamma|γ|beta|β": "One discount holds for the whole problem.",
    r"t|time|timestep|step|(decision)?epoch|stage|period|horizon|year|season|month|day": (
        "If it matters, make it part of the state."
    ),
    r"duration|sojourn(time)?": "Every transition takes one step.",
    r".*(costs?|penalty|penalties|bonus)": "If it counts, include it in the reward.",
    r"(is)?(available|allowed|feasible|valid|legal|enabled)": "Leave out rows that do not apply.",
    r"(is)?(absorbing|final|goal|end)(state)?": "To end episodes, name the column 'terminated'.",
    r"(is)?(initial|start)(state)?": "The start is given by `initial`.",
    r"obs|observations?": "States are taken to be observed.",
}


def warn_of_unused_columns(sheet: Sheet) -> None:
    """Notes are harmless. Numbers, flags and some headings are not."""
    columns = [(repr(name), cells, _remedy(str(name))) for name, cells in sheet.others.items()]
    columns += [(f"{n}, which has no heading,", cells, "") for n, cells in sheet.unnamed.items()]
    for name, cells, remedy in columns:
        content = _content(cells)
        if content is not None and (remedy or content != "entries"):
            warn(f"{sheet.origin}: the {content} in column {name} are not used. {remedy}".rstrip())


def _remedy(heading: str) -> str:
    if is_terminated_heading(heading):
        return "Episodes end by one column of true and false, in a transition table."
    matches = (text for words, text in _REMEDIES.items() if re.fullmatch(words, bare(heading)))
    return next(matches, "")


def _content(column: pd.Series) -> str | None:
    """What at least half of the filled cells hold. None if no cell is filled."""
    counts = as_text(column).value_counts().drop("", errors="ignore")
    if counts.empty:
        return None
    cells = [str(cell) for cell in counts.index]
    if 2 * counts[[looks_numeric(cell) for cell in cells]].sum() >= counts.sum():
        return "numbers"
    if 2 * counts[[flag(cell) is not None and cell != "-" for cell in cells]].sum() >= counts.sum():
        return "flags"
    return "entries"

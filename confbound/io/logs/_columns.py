"""The columns of a log, under the headings that people give them."""

import dataclasses
import re

import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import listing, warn
from confbound.io.sheets import (
    Names,
    Sheet,
    Wanted,
    bare,
    columns_in,
    read_sheet,
    spellings,
)

_REQUIRED = ("state", "action", "reward")
_OPTIONAL = ("next state", "episode", "time", "step", "config")
_FLAGS = ("terminated", "truncated", "terminal", "done")
_ORDER = ("episode", "time", "step")
_ALWAYS_FILLED = ("state", *_ORDER)
# Replay needs neither the logger's probabilities nor a row's number.
_HARMLESS = re.compile(
    r"propensit(y|ies)(scores?)?|pscores?|(action|logging|behaviou?r)(policy)?(log)?p(rob(s|ability)?)?"
    r"|logp(robs?)?|index|unnamed0|notes?"
)


def is_log(path: FilePath, names: Names = None) -> bool:
    """Whether the headings are more like those of a log than those of a transition table."""
    optional = (*_OPTIONAL, *_FLAGS, "probability", "count", "lower", "upper")
    columns = columns_in(path, Wanted(_REQUIRED, optional, of_log=True, costs=True).naming(names))
    is_summary = "count" in columns or {"lower", "upper"} <= columns
    if is_summary and columns.isdisjoint(_ORDER):
        return False
    return "probability" not in columns and len(columns.intersection(_REQUIRED)) >= 2


def read_columns(source: FilePath | pd.DataFrame, names: Names) -> Sheet:
    wanted = Wanted(_REQUIRED, _OPTIONAL + _FLAGS, of_log=True, costs=True).naming(names)
    may_be_empty = {*_REQUIRED, *_OPTIONAL, *_FLAGS} - {*_ALWAYS_FILLED}
    sheet = read_sheet(source, wanted, may_be_empty=may_be_empty)
    if not sheet.headings.keys() & _ORDER:
        _refuse_summaries(sheet)
    return sheet


def without_column(sheet: Sheet, column: str) -> Sheet:
    """The sheet with a column that proved to be something else among the unused ones."""
    unused = sheet.cells[column].rename(sheet.headings[column])
    return dataclasses.replace(
        sheet,
        cells=sheet.cells.drop(columns=column),
        headings={name: heading for name, heading in sheet.headings.items() if name != column},
        others=pd.concat([sheet.others, unused], axis=1),
    )


def warn_of_unused(sheet: Sheet) -> None:
    unused = [
        heading
        for heading, cells in sheet.others.items()
        if not _HARMLESS.fullmatch(bare(heading)) and (cells != "").any()
    ]
    unused += [number for number, cells in sheet.unnamed.items() if (cells != "").any()]
    if unused:
        warn(
            f"{sheet.origin}: the column {listing(unused)} is not used. Whatever influenced both "
            "the actions and their outcomes must be part of the state."
        )


def _refuse_summaries(sheet: Sheet) -> None:
    for heading in sheet.others:
        if bare(heading) in spellings("probability"):
            raise ValueError(
                f"{sheet.origin}: the column {heading!r} makes this a transition table, which is "
                "for read_csv. If it is the probability of the action, rename it 'propensity'."
            )
        if bare(heading) in spellings("count"):
            raise ValueError(
                f"{sheet.origin}: the column {heading!r} makes this a table of counts, which is "
                "for read_uncertain. A log has a row for each step, as it happened. If the column "
                "is something else, rename it."
            )

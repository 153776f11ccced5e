"""The columns of a transition table that have no role.

Notes, row numbers and the like cannot change the model. Other columns would change it if they were
read, such as a cost beside the reward. Where the heading suggests that and the values bear it out,
the user must say whether the column counts.
"""

import re
from collections.abc import Callable, Sequence

from confbound.io import _cells
from confbound.io._headings import bare, listed, spellings
from confbound.io._sheet import Sheet


def _varies(cells: list[str]) -> bool:
    return all(map(_cells.looks_numeric, cells)) and len({*map(_cells.comparable_form, cells)}) > 1


def _has_amount(cells: list[str]) -> bool:
    return any(_cells.looks_numeric(cell) and re.search("[1-9]", cell) for cell in cells)


def _has_true(cells: list[str]) -> bool:
    return {*map(_cells.flag, cells)} in ({True}, {True, False})


def _bars_some(cells: list[str]) -> bool:
    return {*map(_cells.flag, cells)} in ({False}, {True, False})


# For bare headings: a test of whether the distinct cells would change the model, and the remedy.
_MEANINGS: dict[str, tuple[Callable[[list[str]], bool], str]] = {
    "|".join(spellings("truncated")): (_has_true, "Give a time limit with `with_horizon`."),
    r"discount(factor|rate)?|gamma|γ|beta|β": (
        _varies,
        "One discount holds for the whole problem.",
    ),
    r"duration|sojourn(time)?": (_varies, "Every transition takes one step."),
    r".*(costs?|penalty|penalties|bonus)": (_has_amount, "Include it in the reward."),
    r"(is)?(available|allowed|feasible|valid|legal|enabled)": (
        _bars_some,
        "Leave out the rows that do not apply.",
    ),
    r"(is)?(absorbing|final|goal|end)(state)?": (
        _has_true,
        "To end episodes, name the column 'terminated'.",
    ),
    r"(is)?(initial|start)(state)?": (_has_true, "Give the start as `initial`."),
}


def check_unused(sheet: Sheet, ignore: Sequence[str]) -> None:
    """Refuses a column of a transition table that would change the model, unless it is ignored."""
    sheet = sheet._replace(others=sheet.others.drop(columns=listed(ignore), errors="ignore"))
    for name, column in sheet.others.items():
        cells = [cell for cell in _cells.as_text(column).unique() if cell]
        for words, (matters, remedy) in _MEANINGS.items():
            if re.fullmatch(words, bare(name)) and matters(cells):
                raise ValueError(
                    f"{sheet.origin}: the column {name!r} would change the model, but is not read. "
                    f"{remedy} If it does not count, name it in `ignore` (--ignore)."
                )
    sheet.warn_of_unused()

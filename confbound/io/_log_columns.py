"""The columns of a log: which there are, where they say that episodes end, and their labels."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from confbound.io._cells import MISSING, WHOLE, cell_text, composed, numbered, ordered, tidy_cells
from confbound.io._files import FilePath, listing, shown
from confbound.io._headings import AMOUNTS, ORDER, Names, Wanted, bare, spellings
from confbound.io._rows import Table, columns_in, read_sheet
from confbound.io._sheet import Sheet
from confbound.numerics import positive_integer

_REQUIRED = ("state", "action", "reward")
_OPTIONAL = ("next state", "episode", "time", "step", "config")
_CLEAR = ("terminated", "truncated")
_UNCLEAR = ("terminal", "done")
FLAGS = _CLEAR + _UNCLEAR
_WANTED = Wanted(_REQUIRED, _OPTIONAL + FLAGS, of_log=True, costs=True)
Labels = int | Iterable[object] | None


class Ends(NamedTuple):
    """One flag of each kind for each row.

    Attributes:
        last: Whether the episode ends with this row, for whatever reason.
        doubtful: Whether it may have terminated, though no flag says so. Its flag is empty, or it
            met its time limit.
        final: Whether the row is no step, and only records the state that the episode ended in.
    """

    terminated: np.ndarray
    last: np.ndarray
    doubtful: np.ndarray
    final: np.ndarray

    def before_final(self, following: np.ndarray) -> np.ndarray:
        """Whether the next row of the episode only records its final state."""
        return (following >= 0) & self.final[following]

    def of_steps(self, following: np.ndarray) -> np.ndarray:
        """`terminated` as a log takes it: 1, 0, or NaN where it is in doubt.

        The flags of a row with a final state belong to the step that led there.
        """
        terminated, doubtful = (
            flag | (self.before_final(following) & flag[following])
            for flag in (self.terminated, self.doubtful)
        )
        is_last = (following < 0) | self.before_final(following)
        return np.where(is_last & doubtful & ~terminated, np.nan, terminated)


def is_log(path: FilePath, names: Names = None) -> bool:
    """Whether the headings are more like those of a log than those of a transition table."""
    wanted = _WANTED._replace(optional=(*_WANTED.optional, "probability", *AMOUNTS))
    columns = columns_in(path, wanted.naming(names, ["environment"]))
    is_summary = "count" in columns or {"lower", "upper"} <= columns
    if is_summary and columns.isdisjoint(ORDER):
        return False
    return "probability" not in columns and len(columns.intersection(_REQUIRED)) >= 2


def require_known_headings(path: FilePath, names: Names) -> None:
    """Raises if the headings do not even say what kind of table this is."""
    if not (names or columns_in(path, Wanted(["state", "action"], ["next state"]))):
        raise ValueError(
            f"{shown(path)}: no column is headed 'state' or 'action'. Say which heading has each "
            "role, as in --column action=offer --column reward=renewed. A log with features also "
            "needs --column probability=HEADING."
        )


def read_log_sheet(source: Table, names: Names, ignore: Sequence[str]) -> tuple[Sheet, Ends]:
    sheet = read_sheet(source, _WANTED.naming(names, ["environment"]).keeping(ignore, "ignore"))
    if not sheet.headings.keys() & ORDER:
        _refuse_summaries(sheet)
    return take_ends(_without_placeholders(sheet))


def other_columns(sheet: Sheet) -> dict[str, np.ndarray]:
    """The columns that have no role, for the rows that the sheet still has."""
    unnamed = [(f"column {number}", cells) for number, cells in sheet.unnamed.items()]
    columns = {}
    for heading, cells in [*sheet.others.items(), *unnamed]:
        name = str(heading) if heading not in columns else f"{heading} (again)"
        columns[name] = cells.loc[sheet.cells.index].to_numpy()
    return columns


def says_what_terminates(sheet: Sheet) -> bool:
    return bool(sheet.headings.keys() & {"terminated", *_UNCLEAR})


def without_column(sheet: Sheet, column: str) -> Sheet:
    """The sheet with a column that proved to be something else among the unused ones."""
    unused = sheet.cells[column].rename(sheet.headings[column])
    return sheet._replace(
        cells=sheet.cells.drop(columns=column),
        headings={name: heading for name, heading in sheet.headings.items() if name != column},
        others=pd.concat([sheet.others, unused], axis=1),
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


def take_ends(sheet: Sheet) -> tuple[Sheet, Ends]:
    """Also the sheet less any `terminal` or `done` column that holds no flags."""
    final = _final_rows(sheet)
    flags = {}
    for column in [column for column in FLAGS if column in sheet.cells]:
        cells = sheet.cells[column].rename(sheet.headings[column])
        # In a row with a final state, a word such as NA is no flag.
        stated = ~(final & _is_missing(cells))
        if (values := sheet.flags(cells[stated], certain=column in _CLEAR)) is None:
            sheet = without_column(sheet, column)
        else:
            flags[column] = np.zeros_like(final)
            flags[column][stated] = values
    never = np.zeros(len(final), bool)
    last = np.any([never, *flags.values()], axis=0)
    unclear = [column for column in _UNCLEAR if flags.get(column, never).any()]
    if "terminated" in flags or not unclear:
        is_blank = never
        if "terminated" in flags:
            is_blank = (
                _is_missing(sheet.cells["terminated"]) & ~final & ~flags.get("truncated", never)
            )
        return sheet, Ends(flags.get("terminated", never), last, is_blank, final)
    if "truncated" not in flags or len(unclear) > 1:
        raise ValueError(
            f"{sheet.origin}: does the column {sheet.headings[unclear[0]]!r} mean that nothing "
            "more could be earned, or that a time limit cut the episode short? Libraries differ: "
            "in SCOPE-RL, 'terminal' is the time limit. Rename it 'terminated' for the first, or "
            "'truncated' for the second. If it is true of both, add a column 'truncated' that "
            "marks the time limits."
        )
    ended = flags[unclear[0]]
    return sheet, Ends(ended & ~flags["truncated"], last, ended & flags["truncated"], final)


def _final_rows(sheet: Sheet) -> np.ndarray:
    final = _is_missing(sheet.cells["action"]) & _is_missing(sheet.cells["reward"])
    for column in sheet.cells.columns.intersection(["action", "reward", "config"]):
        sheet.refuse(
            (sheet.cells[column] == "") & ~final,
            f"the {column} is empty. Only a row that records an episode's final state may leave "
            "it out, and that has neither action nor reward.",
        )
    return final


def _is_missing(cells: pd.Series) -> np.ndarray:
    return cells.isin(MISSING).to_numpy() if cells.dtype == object else np.zeros(len(cells), bool)


def indexed_labels(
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
        sheet.warn_of_lookalikes(kind, labels)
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


def _without_placeholders(sheet: Sheet) -> Sheet:
    """A next state such as NA or -1 stands for an empty cell, unless some row is in that state."""
    if "next state" not in sheet.cells:
        return sheet._replace(cells=sheet.cells.assign(**{"next state": ""}))
    states = set(sheet.labels("state").unique())
    unsigned = not any(label.startswith("-") for label in states)
    placeholders = {*MISSING, "-1", "-1.0"} if unsigned else set(MISSING)
    reached = sheet.labels("next state")
    reached = reached.mask(reached.isin(placeholders - states), "")
    return sheet._replace(cells=sheet.cells.assign(**{"next state": reached}))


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

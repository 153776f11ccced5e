"""The cells of a table, found under their headings wherever a person left them."""

import dataclasses
import os
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import listing, shown
from confbound.io.sheets import _delimited, _formats
from confbound.io.sheets._cells import MISSING, WHOLE, as_text, cell_text, tidy_column
from confbound.io.sheets._comments import comment_rows
from confbound.io.sheets._headings import COSTS, HEADER_WITHIN, Header, Wanted, bare

NO_VALUE = (
    "is a spreadsheet's error, such as #N/A, or a formula that has not been computed. Open the "
    "workbook in a spreadsheet, mend any error, and save it."
)
# The rows that may hold the headings, and a way to get the cells below one of them.
_Opened = tuple[list[Header], Callable[[Header], pd.DataFrame]]


@dataclasses.dataclass(frozen=True)
class Sheet:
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

    def labels(self, column: str) -> pd.Series:
        return as_text(self.cells[column])

    def error(self, row: object, cause: str) -> ValueError:
        return ValueError(f"{self.origin}, row {row}: {cause}")


def read_sheet(
    source: FilePath | pd.DataFrame,
    wanted: Wanted,
    is_state: Callable[[str], bool] | None = None,
    may_be_empty: Collection[str] = ("terminated",),
) -> Sheet:
    """`is_state` knows the labels of the states, which keeps their rows from being comments."""
    origin = _origin(source)
    rows, below = _opened(source)
    header = wanted.likeliest_header(origin, rows)
    positions = wanted.positions(origin, header)
    body = below(header)
    first = {column: parts[0] for column, parts in positions.items()}
    body = body.drop(comment_rows(origin, body, first, is_state))
    body = _data_rows(origin, header, body)
    parts = {
        column: body[at].set_axis([header.headings[i] for i in at], axis=1)
        for column, at in positions.items()
    }
    cells = pd.DataFrame({column: _joined(origin, part) for column, part in parts.items()})
    _check_filled(origin, body, cells, may_be_empty)
    headings = {column: ", ".join(part.columns) for column, part in parts.items()}
    roles = {column: role for column, (role, _) in wanted.named.items()}
    named = [i for i, heading in enumerate(header.headings) if heading]
    rest = [i for i in named if not any(i in at for at in positions.values())]
    unnamed = [i for i in range(named[0], named[-1]) if i not in named]
    return Sheet(
        origin,
        header.delimiter,
        not isinstance(source, pd.DataFrame) and os.path.isdir(source),
        cells,
        headings,
        words={column: bare(heading) for column, heading in (headings | roles).items()},
        others=body[rest].set_axis([header.headings[i] for i in rest], axis=1),
        unnamed=body[unnamed].set_axis([i + 1 for i in unnamed], axis=1),
    )


def columns_in(path: FilePath, wanted: Wanted) -> set[str]:
    """The wanted columns in the row that names the most of the required ones."""
    rows, _ = _opened(path)
    return set(wanted.matches(wanted.likeliest_header(_origin(path), rows).headings))


def _joined(origin: str, parts: pd.DataFrame) -> pd.Series:
    """One label, such as `(3, worn)`, from several columns. It is empty if they all are."""
    if parts.shape[1] == 1:
        return parts.iloc[:, 0]
    texts = parts.apply(_as_part)
    empty = texts == ""
    if (partly := empty.any(axis=1) & ~empty.all(axis=1)).any():
        raise ValueError(
            f"{origin}, row {partly.idxmax()}: of the columns {listing(parts)}, which make one "
            "label, only some have a value. Fill in the others."
        )
    first, *rest = (column for _, column in texts.items())
    return ("(" + first.str.cat(rest, sep=", ") + ")").mask(empty.all(axis=1), "").astype(object)


def _as_part(column: pd.Series) -> pd.Series:
    """Among whole numbers 3.0 is 3, and NA is empty. Quotation marks keep the parts apart."""
    cells = as_text(column.fillna(""))
    distinct = set(cells.unique())
    if all(map(WHOLE.fullmatch, numbers := distinct - set(MISSING))) and numbers:
        return cells.map({x: WHOLE.sub(r"\1", x) if x in numbers else "" for x in distinct})
    return cells.map({x: repr(x) if set(x) & set(",'\"") else x for x in distinct})


def _origin(source: FilePath | pd.DataFrame) -> str:
    return "The DataFrame" if isinstance(source, pd.DataFrame) else shown(source)


def _opened(source: FilePath | pd.DataFrame) -> _Opened:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    if _formats.ending(source) == _formats.PARQUET:
        return _from_frame(_formats.read_parquet(source))
    if _formats.ending(source) == _formats.EXCEL:
        return _from_grid(_formats.read_workbook(source))
    text = _formats.read_text(source)
    return _delimited.first_rows(text), partial(_delimited.rows_below, _origin(source), text)


def _from_frame(frame: pd.DataFrame) -> _Opened:
    """The names of the columns are the headings, and count as row 1."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    return [Header(1, [str(name).strip() for name in frame])], lambda _: _frame_cells(frame)


def _frame_cells(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.set_axis(range(2, len(frame) + 2))
    columns = [_blank_where_null(column) for _, column in frame.items()]
    return pd.DataFrame(dict(enumerate(map(tidy_column, columns))))


def _blank_where_null(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "") if column.hasnans else column


def _from_grid(grid: pd.DataFrame) -> _Opened:
    grid = grid.apply(tidy_column)
    top = grid.head(HEADER_WITHIN).itertuples()
    rows = [Header(row, list(map(cell_text, cells))) for row, *cells in top]
    return rows, lambda header: grid.iloc[header.row :]


def _data_rows(origin: str, header: Header, body: pd.DataFrame) -> pd.DataFrame:
    """The rows below the header, less blank ones and repeats of the header."""
    width = max(i for i, heading in enumerate(header.headings) if heading) + 1
    filled = body != ""
    if (spilled := filled.iloc[:, width:].any(axis=1)).any():
        raise _bad_row(origin, body, spilled, _delimited.too_many_cells(header))
    repeat = np.all([body[i] == header.headings[i] for i in range(width)], axis=0)
    body = body[filled.any(axis=1) & ~repeat]
    if body.empty:
        raise ValueError(f"{origin}, row {header.row}: the header has no rows below it.")
    return body


def _check_filled(
    origin: str, body: pd.DataFrame, cells: pd.DataFrame, may_be_empty: Collection[str]
) -> None:
    needed = cells[[column for column in cells if column not in may_be_empty]]
    for faulty, fault in [
        (needed == "", "is empty. Fill in every cell, or delete the row."),
        (cells.isna(), NO_VALUE),
    ]:
        if (rows := faulty.any(axis=1)).any():
            column = faulty[rows].iloc[0].idxmax()
            raise _bad_row(origin, body, rows, f"the {column} {fault}")


def _bad_row(origin: str, body: pd.DataFrame, bad: pd.Series, cause: str) -> ValueError:
    if cell_text(body.loc[bad, 0].iloc[0]).startswith("#"):
        cause += " If the row is a comment, put all of it in one cell, between quotation marks."
    return ValueError(f"{origin}, row {bad.idxmax()}: {cause}")

"""Finding a table's header and rows among titles, comments and blanks."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from confbound.io import _cells, _formats
from confbound.io._files import FilePath, as_path, listing, shown
from confbound.io._headings import HEADER_WITHIN, Header, Wanted, bare
from confbound.io._sheet import NO_VALUE, Sheet

Table = FilePath | pd.DataFrame
# The rows that may hold the headings, and a way to get the cells below one of them.
_Opened = tuple[list[Header], Callable[[Header], pd.DataFrame]]
_Known = Callable[[str], bool] | None


def read_sheet(
    source: Table, wanted: Wanted, is_state: _Known = None, *, frame_name: str | None = None
) -> Sheet:
    """The wanted columns of a file or a DataFrame.

    Args:
        is_state: Knows the labels of the states, which keeps their rows from being comments.
        frame_name: Tells a DataFrame from others in messages.
    """
    origin = _origin(source, frame_name)
    rows, below = _opened(source, wanted)
    header = wanted.likeliest_header(origin, rows)
    positions = wanted.positions(origin, header)
    body = below(header)
    first = {column: parts[0] for column, parts in positions.items()}
    body = body.drop(_comment_rows(body, first, is_state))
    body = _data_rows(origin, header, body)
    titles = np.array(header.headings, object)
    parts = {column: body[at].set_axis(titles[at], axis=1) for column, at in positions.items()}
    cells = pd.DataFrame({column: _joined(origin, part) for column, part in parts.items()})
    _check_filled(origin, body, cells, wanted)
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
        others=body[rest].set_axis(titles[rest], axis=1),
        unnamed=body[unnamed].set_axis([i + 1 for i in unnamed], axis=1),
    )


def table_name(source: Table, for_frames: str = "table") -> str:
    """The name of the file without its ending."""
    if isinstance(source, pd.DataFrame):
        return for_frames
    return re.sub(f"(?i){re.escape(_formats.ending(source))}$", "", as_path(source).name)


def read_about(path: Table, states: Iterable[str], wanted: Wanted) -> Sheet:
    """A table about states that are already known."""
    cells = [form for label in states for form in (label, _cells.escaped(label))]
    known = set(map(_cells.comparable_form, cells))
    return read_sheet(path, wanted, lambda cell: _cells.comparable_form(cell) in known)


def columns_in(path: FilePath, wanted: Wanted) -> set[str]:
    """The wanted columns in the row that names the most of the required ones."""
    rows, _ = _opened(path, wanted)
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
    joined = texts.iloc[:, 0].str.cat(texts.iloc[:, 1:], sep=", ")
    return ("(" + joined + ")").mask(empty.all(axis=1), "").astype(object)


def _as_part(column: pd.Series) -> pd.Series:
    """Among whole numbers 3.0 is 3, and NA is empty. Quotation marks keep the parts apart."""
    cells = _cells.as_text(column.fillna(""))
    distinct = set(cells.unique())
    if all(map(_cells.WHOLE.fullmatch, numbers := distinct - set(_cells.MISSING))) and numbers:
        return cells.map({x: _cells.WHOLE.sub(r"\1", x) if x in numbers else "" for x in distinct})
    return cells.map({x: repr(x) if set(x) & set(",'\"") else x for x in distinct})


def _origin(source: Table, frame_name: str | None = None) -> str:
    if not isinstance(source, pd.DataFrame):
        return shown(source)
    return "The DataFrame" if frame_name is None else f"The DataFrame {frame_name!r}"


def _opened(source: Table, wanted: Wanted) -> _Opened:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    if _formats.ending(source) == _formats.PARQUET:
        return _from_frame(_formats.read_parquet(source))
    if _formats.ending(source) == _formats.EXCEL:
        return _from_workbook(source, wanted)
    text = _formats.read_text(source)
    return _formats.first_rows(text), partial(_formats.rows_below, _origin(source), text)


def _from_frame(frame: pd.DataFrame) -> _Opened:
    """The names of the columns are the headings, and count as row 1."""
    frame = _formats.with_index_as_columns(frame)
    return [Header(1, [str(name).strip() for name in frame])], lambda _: _frame_cells(frame)


def _frame_cells(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.set_axis(range(2, len(frame) + 2))
    columns = [x.astype(object).where(x.notna(), "") if x.hasnans else x for _, x in frame.items()]
    return pd.DataFrame(dict(enumerate(map(_cells.tidy_column, columns))))


def _from_workbook(path: FilePath, wanted: Wanted) -> _Opened:
    """Of several sheets, the one that has the columns."""
    sheets = {name: _from_grid(grid) for name, grid in _formats.read_workbook(path).items()}
    fitting = [name for name, (rows, _) in sheets.items() if not all(map(wanted.missing, rows))]
    if len(names := fitting or list(sheets)) > 1:
        raise ValueError(
            f"{shown(path)} has several sheets with content: {listing(names)}. Save the table in "
            "a workbook of its own."
        )
    return sheets[names[0]] if names else _from_frame(pd.DataFrame())


def _from_grid(grid: pd.DataFrame) -> _Opened:
    grid = grid.apply(_cells.tidy_column)
    top = grid.head(HEADER_WITHIN).itertuples()
    rows = [Header(row, list(map(_cells.cell_text, cells))) for row, *cells in top]
    return rows, lambda header: grid.iloc[header.row :]


def _data_rows(origin: str, header: Header, body: pd.DataFrame) -> pd.DataFrame:
    """The rows below the header, less blank ones and repeats of the header."""
    width = max(i for i, heading in enumerate(header.headings) if heading) + 1
    filled = body != ""
    if (spilled := filled.iloc[:, width:].any(axis=1)).any():
        raise _bad_row(origin, body, spilled, _formats.too_many_cells(header))
    repeat = np.all([body[i] == header.headings[i] for i in range(width)], axis=0)
    body = body[filled.any(axis=1) & ~repeat]
    if body.empty:
        raise ValueError(f"{origin}, row {header.row}: the header has no rows below it.")
    return body


def _check_filled(origin: str, body: pd.DataFrame, cells: pd.DataFrame, wanted: Wanted) -> None:
    needed = cells[[column for column in cells.columns if wanted.must_be_filled(column)]]
    for faulty, fault in [
        (needed == "", "is empty. Fill in every cell, or delete the row."),
        (cells.isna(), NO_VALUE),
    ]:
        if (rows := faulty.any(axis=1)).any():
            column = faulty[rows].iloc[0].idxmax()
            raise _bad_row(origin, body, rows, f"the {column} {fault}")


def _bad_row(origin: str, body: pd.DataFrame, bad: pd.Series, cause: str) -> ValueError:
    if _cells.cell_text(body.loc[bad, 0].iloc[0]).startswith("#"):
        cause += " If the row is a comment, put all of it in one cell, between quotation marks."
    return ValueError(f"{origin}, row {bad.idxmax()}: {cause}")


def _comment_rows(body: pd.DataFrame, at: dict[str, int], is_state: _Known) -> pd.Index:
    """The rows that are comments. One with a state or a number stays, to be read or refused.

    Args:
        at: Where the columns that will be read are.
        is_state: By default, the states are the labels in the other rows.
    """
    first = _cells.as_text(body[0])
    marked = body[first.isin([cell for cell in first.unique() if cell.startswith(("#", "```"))])]
    if marked.empty:
        return marked.index
    marked = marked.apply(_cells.as_text)
    alone = (marked.iloc[:, 1:] == "").all(axis=1)
    if is_state is not None and list(at.values()) == [0]:
        # In a list of states, one cell is a whole row.
        return marked.index[alone & ~marked[0].map(is_state)]
    worded = marked[~alone & _could_be_prose(marked, at)]
    if is_state is None:
        rest = body.drop(marked.index[alone].union(worded.index))
        columns = [rest[at[column]] for column in at.keys() & {"state", "next state"}]
        is_state = (set().union(*map(_cells.as_text, columns)) - {""}).__contains__
    prose = worded[~worded[at["state"]].map(is_state).astype(bool)] if "state" in at else worded
    # Without a space after the #, it is data if it fills the columns, or if other labels start so.
    spaced = prose[0].str.match(r"#+(\s|$)")
    complete = (prose[list(at.values())] != "").all(axis=1)
    labels_start_so = len(marked) > alone.sum() + len(prose)
    return marked.index[alone].union(prose.index[spaced | ~(complete | labels_start_so)])


def _could_be_prose(rows: pd.DataFrame, positions: Mapping[str, int]) -> pd.Series:
    prose = rows[0].str.startswith("#")
    for column in positions.keys() & {"probability", "reward"}:
        prose &= ~rows[positions[column]].map(_cells.looks_numeric)
    # A stray quotation mark makes one cell of the rows that follow it.
    return prose & ~rows.map(lambda cell: "\n" in cell or "\r" in cell).any(axis=1)

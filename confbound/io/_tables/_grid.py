"""What every type of file is opened as: a grid of cells whose header is not yet known."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from confbound.io._tables._cells import typed_column

# Titles and notes may push the header down to this row.
HEADER_WITHIN = 50


class Header(NamedTuple):
    """A row that may hold the headings.

    Attributes:
        row: Its number, from 1.
        delimiter: What separates its cells. It is empty unless the file is text.
        start: In a text file, the byte at which the row starts.
        width: In a text file, how many cells the row has.
    """

    row: int
    headings: list[str]
    delimiter: str = ""
    start: int = 0
    width: int = 0

    def too_many_cells(self) -> str:
        """Words the error for a row that is longer than this header."""
        cause = "more cells than the header has. Give every column a heading"
        if not self.delimiter:
            return f"{cause}."
        return (
            f"{cause} (in R, write with row.names = FALSE), and put quotation marks around any "
            f"label or number that contains {self.delimiter!r}."
        )


class RawTable(NamedTuple):
    """An opened table.

    Attributes:
        headers: The rows that may hold the headings.
        rows_below: Gives the cells below one of them, by row number and column position.
        is_frame: Whether it is a DataFrame or a Parquet file, which nobody lays out by hand.
        in_parts: Whether its rows come from a folder of files.
    """

    headers: list[Header]
    rows_below: Callable[[Header], pd.DataFrame]
    is_frame: bool = False
    in_parts: bool = False


def open_frame(frame: pd.DataFrame) -> RawTable:
    """Opens a DataFrame. The names of its columns are the header, and count as row 1."""
    frame = with_index_as_columns(frame).set_axis(range(2, len(frame) + 2))

    def rows_below(_: Header) -> pd.DataFrame:
        return pd.DataFrame(dict(enumerate(typed_column(column) for _, column in frame.items())))

    return RawTable([Header(1, [str(name).strip() for name in frame])], rows_below, is_frame=True)


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Makes a column of each named level of the index."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(levels) if levels else frame

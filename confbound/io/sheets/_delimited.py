"""Text with a delimiter between its cells, as rows of cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

import pandas as pd

from confbound.io.sheets._headings import HEADER_WITHIN, Header

_DELIMITERS = ",;\t|"
# Room for the empty cells that spreadsheets leave at the ends of rows.
_SPARE_COLUMNS = 4


def first_rows(text: str) -> list[Header]:
    """The rows that may hold the headings, under every delimiter."""
    if not text.strip(_DELIMITERS + " \r\n"):
        return []
    rows = [row for delimiter in _DELIMITERS for row in _first_rows(text, delimiter)]
    # Spaces separate cells only in a table of bare numbers, as `np.savetxt` writes it.
    last = text[-(2**16) :].rstrip().rpartition("\n")[-1].split()
    if len(last) > 1 and all(re.fullmatch(r"[-+.\deE]+|nan", cell) for cell in last):
        rows += [row for row in _first_rows(text, " ") if len(row.headings) == len(last)]
    return rows


def _first_rows(text: str, delimiter: str) -> Iterator[Header]:
    stream = io.StringIO(text[: 2**20], newline="")
    rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    try:
        for row, cells in enumerate(itertools.islice(rows, HEADER_WITHIN), 1):
            headings = [x.strip() for x in cells if delimiter != " " or x.strip("#")]
            yield Header(row, headings, delimiter, stream.tell())
    except csv.Error:
        return


def rows_below(origin: str, text: str, header: Header) -> pd.DataFrame:
    """Stripped text, indexed by row number."""
    comments = re.findall(r"#[^\r\n]*", text)
    in_comments = max((comment.count(header.delimiter) for comment in comments), default=0)
    # A blank row stands in for the header and sets the width, which pandas takes from row one.
    width = max(len(header.headings) + _SPARE_COLUMNS, in_comments) + 1
    blank = header.delimiter.join(['""'] * width) + "\n"
    try:
        body = pd.read_csv(
            io.StringIO(blank + text[header.end :]),
            sep=header.delimiter,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+)", str(error)):
            row = header.row + int(found[1]) - 1
            raise ValueError(f"{origin}, row {row}: {too_many_cells(header)}") from None
        if found := re.search(r"string starting at row (\d+)", str(error)):
            row = header.row + int(found[1])
            raise ValueError(f"{origin}, row {row}: a quotation mark is never closed.") from None
        raise ValueError(f"{origin}: the file is not a CSV table ({error}).") from None
    return body.apply(_stripped).set_axis(body.index + header.row)


def _stripped(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    return pd.Series(distinct.str.strip().to_numpy(object)[codes], dtype=object)


def too_many_cells(header: Header) -> str:
    cause = "more cells than the header has. Give every column a heading"
    if not header.delimiter:
        return f"{cause}."
    return (
        f"{cause} (in R, write with row.names = FALSE), and put quotation marks around any label "
        f"or number that contains {header.delimiter!r}."
    )

"""The types of file that hold a table. The ending of the name says which."""

import contextlib
import csv
import gzip
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from confbound.io._cells import by_distinct
from confbound.io._files import FilePath, as_path, listing, replacing, require, shown
from confbound.io._headings import HEADER_WITHIN, Header

EXCEL = ".xlsx"
PARQUET = ".parquet"
TABLE_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", EXCEL, PARQUET)

_XLSXWRITER = 124519
_LONGEST_CELL = 32_767
_DELIMITERS = ",;\t|"
# Room for the empty cells that spreadsheets leave at the ends of rows.
_SPARE_COLUMNS = 4


def ending(path: FilePath) -> str:
    """Such as `.csv` or `.csv.gz`, in lower case. A folder of Parquet parts has theirs."""
    if as_path(path).is_dir() and any(as_path(path).rglob(f"*{PARQUET}")):
        return PARQUET
    suffixes = [suffix.lower() for suffix in as_path(path).suffixes]
    return "".join(suffixes[-2:] if suffixes[-1:] == [".gz"] else suffixes[-1:])


def read_text(path: FilePath) -> str:
    content = as_path(path).read_bytes()
    if ending(path).endswith(".gz"):
        with _decoding(path):
            content = gzip.decompress(content)
    try:
        text = content.decode("utf-8-sig")
        fault, end = " (NUL byte)", content.find(b"\0")
    except UnicodeDecodeError as error:
        text, fault, end = "", "", len(content) - len(error.object) + error.start
    if end >= 0:
        row = content.count(b"\n", 0, end) + 1
        raise ValueError(
            f'{shown(path)}, row {row}: the file is not UTF-8 text{fault}. Save it as "CSV UTF-8".'
        )
    return text


def read_workbook(path: FilePath) -> dict[str, pd.DataFrame]:
    """The sheets with content, less hidden ones if any is visible."""
    openpyxl = require(shown(path), "openpyxl", "excel")
    with as_path(path).open("rb") as file, _decoding(path):
        values = openpyxl.load_workbook(file, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        sheets = {x: _sheet_cells(x, formulas[x.title]) for x in values.worksheets}
    used = [sheet for sheet, cells in sheets.items() if cells]
    used = [sheet for sheet in used if sheet.sheet_state == "visible"] or used
    return {sheet.title: _grid(sheets[sheet]) for sheet in used}


def _grid(cells: dict[tuple[int, int], Any]) -> pd.DataFrame:
    """Indexed by row number. An empty cell is "", and one with no value is NaN."""
    grid = pd.Series(cells, dtype=object).unstack(fill_value="")
    rows, columns = range(1, max(grid.index) + 1), range(max(x for _, x in cells) + 1)
    return grid.reindex(index=rows, columns=columns, fill_value="")


def _sheet_cells(values: Any, formulas: Any) -> dict[tuple[int, int], Any]:
    """The filled cells of a sheet. One that is merged over several rows stands in each."""
    formulas.reset_dimensions()
    filled = [x for row in formulas.iter_rows() for x in row if x.value not in (None, "")]
    results = [values.cell(x.row, x.column) for x in filled if x.data_type == "f"]
    # XlsxWriter computes nothing, and stores 0 as the result of every formula.
    writer = getattr(values.parent.calculation, "calcId", None)
    made_up = writer == _XLSXWRITER and all(x.value == 0 for x in results)
    unknown = {x for x in results if made_up or (x.value is None and x.data_type == "n")}
    cells = {}
    for cell in (values.cell(x.row, x.column) for x in filled):
        value = math.nan if cell in unknown or cell.data_type == "e" else cell.value
        cells[cell.row, cell.column - 1] = "" if value is None else value
    for merged in values.merged_cells.ranges:
        for row in range(merged.min_row, merged.max_row):
            cells[row + 1, merged.min_col - 1] = cells.get((row, merged.min_col - 1), "")
    return {place: value for place, value in cells.items() if value != ""}


def read_parquet(path: FilePath) -> pd.DataFrame:
    """A file, or a folder of parts in the order of the numbers in their names."""
    require(shown(path), "pyarrow", "parquet")
    from pyarrow import parquet

    if (as_path(path) / "_delta_log").exists():
        raise ValueError(f"{shown(path)} is a Delta table, with old rows too. Export it first.")
    # A file that cannot be opened is not a damaged one.
    opened = contextlib.nullcontext() if as_path(path).is_dir() else as_path(path).open("rb")
    with opened as file, _decoding(path):
        parts = {path: _frame(parquet.read_table(file))} if file else _parts(as_path(path))
    return _joined(path, parts)


def _frame(table: Any) -> pd.DataFrame:
    # Or else long integers would pass through floats, in a column that has an empty cell.
    return with_index_as_columns(table.to_pandas(integer_object_nulls=True))


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Each named level of the index becomes a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(levels) if levels else frame


def _parts(folder: Path) -> dict[FilePath, pd.DataFrame]:
    """Each part with its own columns and types. Arrow would give all of them the first one's."""
    from pyarrow.dataset import dataset, get_partition_keys

    def in_order(part: Any) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(32), part.path)

    folder = folder.resolve()
    return {
        Path(part.path).relative_to(folder): _frame(part.to_table()).assign(
            **get_partition_keys(part.partition_expression)
        )
        for part in sorted(dataset(folder, partitioning="hive").get_fragments(), key=in_order)
    }


def _joined(path: FilePath, parts: dict[FilePath, pd.DataFrame]) -> pd.DataFrame:
    """The rows of all the parts, which must have the same columns."""
    parts = {name: part for name, part in parts.items() if len(part)} or parts
    if not parts:
        return pd.DataFrame()
    (first_name, first), *others = parts.items()
    for name, part in others:
        if len(strays := first.columns.symmetric_difference(part.columns)):
            raise ValueError(
                f"{shown(path)}: only one of the parts {shown(first_name)} and {shown(name)} has "
                f"the column {listing(strays)}, and nothing says what it holds in the other. Give "
                "every part the same columns."
            )
    # A common type could round a value, so a column whose type varies keeps each cell as it is.
    mixed = {x: object for _, part in others for x in first if part[x].dtype != first[x].dtype}
    return pd.concat([part.astype(mixed) for part in parts.values()], ignore_index=True)


def write_table(path: FilePath, rows: Sequence[Any]) -> None:
    """Writes the headings and the rows below them, in the type of file that the name says."""
    if ending(path) == PARQUET:
        require(shown(path), "pyarrow", "parquet")
        content = pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(engine="pyarrow", index=False)
    elif ending(path) == EXCEL:
        content = _workbook(path, rows)
    else:
        content = _delimited(rows, "\t" if ending(path).startswith(".tsv") else ",")
    with replacing(path) as file:
        file.write(gzip.compress(content) if ending(path).endswith(".gz") else content)


def _delimited(rows: Sequence[Sequence[Any]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    # Excel needs a byte-order mark to recognise UTF-8; other programs are happier without one.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _workbook(path: FilePath, rows: Sequence[Sequence[Any]]) -> bytes:
    """All is text: openpyxl would round numbers to 16 digits, and take #REF! for an error."""
    book = require(shown(path), "openpyxl", "excel").Workbook()
    for row, values in enumerate(rows, 1):
        for column, text in enumerate(map(str, values), 1):
            if len(text) > _LONGEST_CELL or re.search(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", text):
                raise ValueError(
                    f"{shown(path)}: a label holds a control character or more than "
                    f"{_LONGEST_CELL:,} characters, which a workbook cannot."
                )
            cell = book.worksheets[0].cell(row, column, text)
            cell.data_type, cell.number_format = "s", "@"
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


@contextlib.contextmanager
def _decoding(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    # Damaged bytes make these libraries raise anything from KeyError to zlib.error.
    except Exception as error:
        raise ValueError(
            f"{shown(path)}: the file is damaged, or is no {ending(path)} file ({shown(error)})."
        ) from error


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
    body.index += header.row
    return body.apply(by_distinct, convert=lambda cells: cells.str.strip())


def too_many_cells(header: Header) -> str:
    cause = "more cells than the header has. Give every column a heading"
    if not header.delimiter:
        return f"{cause}."
    return (
        f"{cause} (in R, write with row.names = FALSE), and put quotation marks around any label "
        f"or number that contains {header.delimiter!r}."
    )

"""The types of file that hold a table. The ending of the name says which, and nothing else does."""

import contextlib
import csv
import gzip
import importlib
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from confbound.io._files import FilePath, as_path, replacing
from confbound.io._messages import listing, shown

EXCEL = ".xlsx"
PARQUET = ".parquet"
TABLE_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", EXCEL, PARQUET)

_XLSXWRITER = 124519
_LONGEST_CELL = 32_767
_EXTRAS = {EXCEL: ("openpyxl", "excel"), PARQUET: ("pyarrow", "parquet")}


def ending(path: FilePath) -> str:
    """Such as `.csv` or `.csv.gz`, in lower case. A folder of Parquet parts has theirs."""
    if as_path(path).is_dir() and any(as_path(path).rglob(f"*{PARQUET}")):
        return PARQUET
    suffixes = [suffix.lower() for suffix in as_path(path).suffixes]
    return "".join(suffixes[-2:] if suffixes[-1:] == [".gz"] else suffixes[-1:])


def table_name(path: FilePath) -> str:
    """The name of the file without its ending."""
    return re.sub(f"(?i){re.escape(ending(path))}$", "", as_path(path).name)


def read_text(path: FilePath) -> str:
    content = as_path(path).read_bytes()
    if ending(path).endswith(".gz"):
        with _decoding(path):
            content = gzip.decompress(content)
    remedy = 'Save it as "CSV UTF-8".'
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{shown(path)}, row {row}: the file is not UTF-8 text. {remedy}"
        ) from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{shown(path)}, row {row}: the file is not UTF-8 text (NUL byte). {remedy}"
        )
    return text


def read_workbook(path: FilePath) -> pd.DataFrame:
    """The one sheet in use, by row number. An empty cell is "", and one with no value is NaN."""
    _require_extra(path)
    import openpyxl

    with as_path(path).open("rb") as file, _decoding(path):
        values = openpyxl.load_workbook(file, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        sheets = {x: _sheet_cells(x, formulas[x.title]) for x in values.worksheets}
    used = [sheet for sheet, cells in sheets.items() if cells]
    used = [sheet for sheet in used if sheet.sheet_state == "visible"] or used
    if len(used) > 1:
        raise ValueError(
            f"{shown(path)} has several sheets with content: {listing(x.title for x in used)}. "
            "Save the table in a workbook of its own."
        )
    if not used:
        return pd.DataFrame()
    grid = pd.Series(sheets[used[0]], dtype=object).unstack(fill_value="")
    rows, columns = range(1, grid.index.max() + 1), range(grid.columns.max() + 1)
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
    _require_extra(path)
    from pyarrow import dataset, parquet

    if (as_path(path) / "_delta_log").exists():
        raise ValueError(f"{shown(path)} is a Delta table, with old rows too. Export it first.")
    if as_path(path).is_dir():
        folder = str(as_path(path).resolve())
        with _decoding(path):
            parts = sorted(dataset.dataset(folder).files, key=_with_padded_numbers)
            table = dataset.dataset(
                parts, partitioning="hive", partition_base_dir=folder
            ).to_table()
    else:
        with as_path(path).open("rb") as file, _decoding(path):
            table = parquet.read_table(file)
    with _decoding(path):
        # Or else long integers would pass through floats, in a column that has an empty cell.
        return table.to_pandas(integer_object_nulls=True)


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(32), name)


def write_table(path: FilePath, headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Writes the type of file that the name stands for, so that the readers read it back."""
    _require_extra(path)
    if ending(path) == PARQUET:
        content = pd.DataFrame(rows, columns=list(headings)).to_parquet(
            engine="pyarrow", index=False
        )
    elif ending(path) == EXCEL:
        content = _workbook(path, [headings, *rows])
    else:
        content = _delimited([headings, *rows], "\t" if ending(path).startswith(".tsv") else ",")
    with replacing(path) as file:
        file.write(gzip.compress(content) if ending(path).endswith(".gz") else content)


def _delimited(rows: Sequence[Sequence[Any]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    # Excel needs a byte-order mark to recognise UTF-8; other programs are happier without one.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _workbook(path: FilePath, rows: Sequence[Sequence[Any]]) -> bytes:
    """All is text: openpyxl would round numbers to 16 digits, and take #REF! for an error."""
    import openpyxl

    book = openpyxl.Workbook()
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


def _require_extra(path: FilePath) -> None:
    if ending(path) not in _EXTRAS:
        return
    package, extra = _EXTRAS[ending(path)]
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{shown(path)} needs {package}: pip install 'confbound[{extra}]'."
        ) from error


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

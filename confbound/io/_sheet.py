"""The cells of a CSV file, found under their headings wherever a person left them."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from confbound.io._files import FilePath, as_path
from confbound.io._messages import listing, warn

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
# Room for the empty cells that spreadsheets leave at the ends of rows.
_SPARE_COLUMNS = 4

_SPELLINGS = {
    "state": "state s from fromstate statefrom idstatefrom idstate stateid currentstate source "
    "sourcestate src origin st",
    "action": "action a idaction actionid act decision at",
    "next state": "nextstate next to tostate stateto idstateto nextstateid sprime stateprime snext "
    "statenext nexts sp s2 st1 newstate successor successorstate destination destinationstate "
    "dest dst target targetstate",
    "probability": "probability probabilities prob proba pr p transitionprobability transitionprob "
    "transprob chance",
    "reward": "reward rewards r rew payoff immediatereward expectedreward",
    "outcome": "idoutcome outcomeid outcome configuration config alternative scenario",
}
_MEANINGS = {word: column for column, words in _SPELLINGS.items() for word in words.split()}


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Stripped text, indexed by row number as a spreadsheet shows it.

    Attributes:
        cells: The columns that were asked for, under their standard names.
        others: The remaining columns that have a heading.
    """

    origin: str
    delimiter: str
    cells: pd.DataFrame
    others: pd.DataFrame

    def error(self, row: object, cause: str) -> ValueError:
        return ValueError(f"{self.origin}, row {row}: {cause}")

    def warn_of_unused_numbers(self) -> None:
        """Notes are harmless, but unused numbers may be a column under a heading we don't know."""
        for heading, column in self.others.items():
            filled = column[column != ""]
            if len(filled) and filled.str.fullmatch(r"[-+.,%eE\d]*\d%?").all():
                warn(f"{self.origin}: the numbers in column {heading!r} are not used.")


class _Header(NamedTuple):
    row: int
    delimiter: str
    headings: list[str]
    end: int


def read_sheet(path: FilePath, required: Sequence[str], optional: Sequence[str] = ()) -> Sheet:
    origin, text = str(path), _text(path)
    header = _find_header(origin, text, required)
    positions = _positions(origin, header, [*required, *optional])
    body = _body(origin, text, header)
    rest = [i for i, name in enumerate(header.headings) if name and i not in positions.values()]
    cells = body[list(positions.values())].set_axis(list(positions), axis=1)
    others = body[rest].set_axis([header.headings[i] for i in rest], axis=1)
    sheet = Sheet(origin, header.delimiter, cells, others)
    if (empty := cells == "").any(axis=None):
        row, column = next(iter(empty[empty.any(axis=1)].idxmax(axis=1).items()))
        raise sheet.error(row, f"the {column} is empty. Fill in every cell, or delete the row.")
    return sheet


def _text(path: FilePath) -> str:
    remedy = 'Save it as "CSV UTF-8".'
    try:
        text = as_path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, row {row}: the file is not UTF-8 text. {remedy}") from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, row {row}: the file is not UTF-8 text (NUL byte). {remedy}")
    return text


def _meaning(heading: str) -> str | None:
    without_units = re.sub(r"\(.*\)|\[.*\]", "", heading.casefold())
    primed = re.sub(r"(?<=\w)['’′]$", "prime", without_units.strip())
    return _MEANINGS.get(re.sub(r"[\W_]", "", primed))


def _first_rows(text: str, delimiter: str) -> Iterator[_Header]:
    stream = io.StringIO(text[: 2**20], newline="")
    rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    try:
        for row, cells in enumerate(itertools.islice(rows, _HEADER_WITHIN), 1):
            yield _Header(row, delimiter, [cell.strip() for cell in cells], stream.tell())
    except csv.Error:
        return


def _find_header(origin: str, text: str, required: Sequence[str]) -> _Header:
    """The first row that names the required columns, under any delimiter."""

    def missing(header: _Header) -> list[str]:
        found = set(map(_meaning, header.headings))
        return [column for column in required if column not in found]

    rows = [row for d in _DELIMITERS for row in _first_rows(text, d) if any(row.headings)]
    if not rows or not text.strip(_DELIMITERS + " \r\n"):
        raise ValueError(f"{origin}: the file holds no table.")
    header = min(rows, key=lambda row: (len(missing(row)), row.row, -len(row.headings)))
    if absent := missing(header):
        costs = " Costs go there as negative numbers." if absent == ["reward"] else ""
        raise ValueError(
            f"{origin}, row {header.row}: no column for {listing(absent)} among "
            f"{listing(header.headings)}. A header row must name {listing(required)}.{costs}"
        )
    return header


def _positions(origin: str, header: _Header, wanted: Sequence[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, heading in enumerate(header.headings):
        column = _meaning(heading) or ""
        if column in wanted and positions.setdefault(column, position) != position:
            raise ValueError(
                f"{origin}, row {header.row}: both {header.headings[positions[column]]!r} and "
                f"{heading!r} could be the {column} column. Rename or delete one."
            )
    return positions


def _body(origin: str, text: str, header: _Header) -> pd.DataFrame:
    """The rows below the header, less blank ones, comments and repeats of the header."""
    width = max(i for i, heading in enumerate(header.headings) if heading) + 1
    body = _parse(origin, text, header)
    filled = body != ""
    comment = ~filled.iloc[:, 1:].any(axis=1)
    comment[comment] = body.loc[comment, 0].str.startswith(("#", "```"))
    repeat = (body.iloc[:, :width] == header.headings[:width]).all(axis=1)
    if (spilled := filled.iloc[:, width:].any(axis=1)).any():
        raise _too_many_cells(origin, spilled.idxmax(), header)
    body = body[filled.any(axis=1) & ~comment & ~repeat]
    if body.empty:
        raise ValueError(f"{origin}, row {header.row}: the header has no rows below it.")
    return body


def _parse(origin: str, text: str, header: _Header) -> pd.DataFrame:
    # A blank row stands in for the header and sets the width, which pandas takes from row one.
    blank = header.delimiter * (len(header.headings) + _SPARE_COLUMNS) + "\n"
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
            raise _too_many_cells(origin, header.row + int(found[1]) - 1, header) from None
        if found := re.search(r"string starting at row (\d+)", str(error)):
            row = header.row + int(found[1])
            raise ValueError(f"{origin}, row {row}: a quotation mark is never closed.") from None
        raise ValueError(f"{origin}: the file is not a CSV table ({error}).") from None
    return body.apply(_stripped).set_axis(body.index + header.row)


def _stripped(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    return pd.Series(distinct.str.strip().to_numpy(object)[codes], dtype=object)


def _too_many_cells(origin: str, row: object, header: _Header) -> ValueError:
    return ValueError(
        f"{origin}, row {row}: more cells than the header has. Give every column a heading, and "
        f"put quotation marks around any label or number that contains {header.delimiter!r}."
    )

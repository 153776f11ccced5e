"""Single cells, as labels, flags and numbers. A cell is stripped text, or a stored number."""

import contextlib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# What R, pandas, Python and SQL write for a missing value.
MISSING = ("", "NA", "NaN", "nan", "<NA>", "None", "NULL", "null")
# pandas writes a column of integers with decimals once one of its cells is empty.
WHOLE = re.compile(r"(-?[0-9]+)([.,](0{1,2}|0{4,}))?$")
# As `np.savetxt` writes every number, even a label or a flag.
_EXPONENTIAL = re.compile(r"-?[0-9]\.[0-9]{6,18}e[-+][0-9]{2,3}")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,4})?")
# Spreadsheets translate TRUE and FALSE when they save text.
_TRUE = "true t yes y x ✓ ✔ wahr ja vrai oui verdadero sí si vero verdadeiro sim waar"
_FALSE = "false f no n falsch nein faux non falso não onwaar nee"
_WORDS: dict[str, bool] = {word: word in _TRUE.split() for word in f"{_TRUE} {_FALSE}".split()}
_CURRENCY = r"\s*[$€£¥₹]\s*"
_SEPARATOR = r"[,;|\t\r\n]"
# How a formula may start. A signed number, as in the label (3, -1), is not one.
_FORMULA = rf"""[\s"']*(?:[=@]|[-+](?![0-9.]+[)\]]*(?:{_SEPARATOR}|$)))"""
_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"


def tidy_column(column: pd.Series) -> pd.Series:
    """The cells of a column from a file that has types. Numeric columns are not touched."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column
    if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype):
        return pd.Series(tidy_cells(column), column.index, dtype=object)
    return by_distinct(column, tidy_cells)


def by_distinct(column: pd.Series, convert: Callable[[Any], Sequence[Any]]) -> pd.Series:
    """Converts each distinct cell once, since most columns have few."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array(convert(distinct), object)[codes], column.index, dtype=object)


def tidy_cells(cells: Iterable[Any]) -> list[Any]:
    """Arrays are printed in full, even inside a list or a dict, so that no two print alike."""
    printed: dict[tuple[Any, ...], str] = {}

    def tidy(cell: Any) -> Any:
        if isinstance(cell, str):
            return cell.strip()
        if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
            return cell
        if isinstance(cell, bytes):
            text = cell.decode(errors="backslashreplace")
            return text.strip() if text.isprintable() else repr(cell)
        if not hasattr(cell, "__array__"):
            return str(cell).strip()
        array = np.asarray(cell)
        key = array.dtype, array.shape, array.tobytes()
        if key not in printed or array.dtype == object:
            printed[key] = str(array)
        return printed[key]

    with np.printoptions(threshold=sys.maxsize, floatmode="unique", formatter=None):
        return [tidy(cell) for cell in cells]


def as_text(column: pd.Series) -> pd.Series:
    """The cells as labels. A whole number has no decimals, whatever type it is stored in."""
    codes, distinct = pd.factorize(column.to_numpy(), use_na_sentinel=False)
    texts = np.array([cell_text(cell) for cell in distinct], object)
    return pd.Series(texts[codes], column.index, dtype=object)


def cell_text(cell: Any) -> str:
    if isinstance(cell, str) and _EXPONENTIAL.fullmatch(cell):
        cell = float(cell)
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell)


def looks_numeric(text: str) -> bool:
    """True of every way to write a number that `Sheet.numbers` takes, and of a few others."""
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\deE]", text)


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def ordered(labels: Iterable[str]) -> tuple[str, ...]:
    """The distinct labels: by value if all are numbers, and otherwise as they first appear."""
    distinct = tuple(dict.fromkeys(labels))
    numeric = all(map(_NUMBER.fullmatch, distinct))
    return tuple(sorted(distinct, key=comparable_form)) if numeric else distinct


def positions(items: Any, labels: Sequence[str]) -> np.ndarray:
    """The index of each item among the labels."""
    return pd.Index(labels).get_indexer(items)


def comparable_form(label: str) -> Decimal | str:
    """What is left of a label after a spreadsheet has retyped it: 0.50 as 0,5, or true as TRUE."""
    if _NUMBER.fullmatch(label):
        return Decimal(cell_text(label).replace(",", "."))
    return " ".join(composed(label).casefold().split())


def lookalikes(labels: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs of labels that differ only as two people's spellings of one label might."""
    seen: dict[object, str] = {}
    for label in labels:
        form = comparable_form(unicodedata.normalize("NFKC", label).removesuffix("."))
        if (twin := seen.setdefault(form, label)) != label:
            yield twin, label


def composed(label: str) -> str:
    """An accent can be stored with its letter or after it, and nobody can see which."""
    return unicodedata.normalize("NFC", label)


def escaped(label: str) -> str:
    """A cell that no spreadsheet takes for a formula. Different labels give different cells.

    A spreadsheet that expects another separator splits the line inside the label, whatever the
    quotation marks. So a formula is disarmed after each possible separator too.
    """
    return _guarded(re.sub(f"({_SEPARATOR})(?={_FORMULA})", r"\1'", label))


def unescaped(cell: str) -> str:
    """The label that `escaped` would write as this cell, or else the cell itself."""
    label = next((text for text in (cell[1:-1], cell[1:]) if _guarded(text) == cell), cell)
    return re.sub(f"({_SEPARATOR})'(?={_FORMULA})", r"\1", label)


def _guarded(text: str) -> str:
    """The text with apostrophes, if it would otherwise be trimmed or start a formula."""
    if not text or text != text.strip() or "'" in (text[0], text[-1]):
        return f"'{text}'"
    return f"'{text}" if text[0] in "=+-@" and not _NUMBER.fullmatch(text) else text


def flag(text: str) -> bool | None:
    """What a cell says, or None if it is neither true nor false. An empty cell is false."""
    if re.fullmatch(r"[01]([.,]0*)?|-?", text):
        return text.startswith("1")
    return _WORDS.get(text.casefold())


def is_flag_word(text: str) -> bool:
    """Whether it spells out true or false. One letter may stand for anything."""
    return len(text) > 1 and text.casefold() in _WORDS


def truths_as_numbers(cells: pd.Series) -> pd.Series:
    """A reward may be true or false throughout. Among other amounts, such a word is a slip."""
    if cells.dtype != object or flag(cell_text(cells.iloc[0])) is None:
        return cells
    texts = as_text(cells)
    truths = {x: flag(x) for x in texts.unique() if x in ("0", "1") or is_flag_word(x)}
    numbers = texts.map(truths).astype(float)
    return cells if numbers.hasnans else numbers


def both_readings(columns: pd.DataFrame, delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """A number that is stored as one reads the same under either decimal mark."""
    if all(dtype.kind in "iuf" for dtype in columns.dtypes):
        stored = _finite(columns.to_numpy(float))
        return stored, stored
    codes, distinct = pd.factorize(columns.to_numpy(object).ravel(), use_na_sentinel=False)
    written = np.array([isinstance(cell, str) for cell in distinct])
    readings = np.empty((2, len(distinct)))
    readings[:, ~written] = _finite(distinct[~written].astype(float))
    if written.any():
        readings[:, written] = _readings(distinct[written], delimiter)
    point, comma = readings[:, codes.reshape(columns.shape)]
    # No probability runs into the thousands, so 1.000 there is one.
    shares = columns.columns.isin(["probability", "lower", "upper"])
    point[shares & (point > comma)] = np.nan
    comma[shares & (comma > point)] = np.nan
    return point, comma


def _readings(cells: np.ndarray, delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value with a decimal point and with a decimal comma, or NaN."""
    if (plain := _plain(cells, delimiter)) is not None:
        return plain, plain
    text = pd.Series(cells, dtype=object).str.replace(_CURRENCY, "", regex=True)
    text = text.str.replace(r"^[−–]", "-", regex=True)
    text = text.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)
    parts = text.str.replace(r"^(.*?)\s*%$", r"\1/100", regex=True).str.partition("/")
    denominator = parts[2].where(parts[1] != "", "1").str.strip()
    readings = []
    for decimal, grouping in [(".", ","), (",", ".")]:
        above, below = (_floats(x, decimal, grouping) for x in (parts[0].str.strip(), denominator))
        with np.errstate(all="ignore"):
            readings.append(_finite(above / below))
    return readings[0], readings[1]


def _plain(cells: np.ndarray, delimiter: str) -> np.ndarray | None:
    """The quick way, for bare numbers whose one mark cannot be a thousands separator."""
    text = " ".join(cells)
    mark = "," if "," in text else "."
    settled = (delimiter, mark) == (",", ".") or re.search(rf"[{mark}](?![0-9]{{3}}\b)", text)
    if settled and re.fullmatch(rf"[-+0-9eE {mark}]*", text):
        with contextlib.suppress(ValueError):
            return _finite(np.array([float(cell.replace(mark, ".")) for cell in cells]))
    return None


def _floats(text: pd.Series, decimal: str, grouping: str) -> np.ndarray:
    codes, distinct = pd.factorize(text)
    text, separator = pd.Series(distinct, dtype=object), rf"[{grouping}\s'’]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}})"
    number = rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+){_EXPONENT}"
    plain = text.str.replace(separator, "", regex=True).str.replace(decimal, ".")
    return plain.where(text.str.fullmatch(number), "nan").to_numpy(object).astype(float)[codes]


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)

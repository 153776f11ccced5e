"""The outcomes of trials, which are numbers or words for success and failure."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from confbound.io._tables import Sheet, bare, flag, is_missing, with_gaps_as_zero

_SUCCESS = "success succeeded successful pass passed ok win won"
_FAILURE = "failure fail failed loss ✗ ✘"
# An x may be a tick or a cross, and a dash may be a failure or a trial that was not run.
_AMBIGUOUS = "x", "-"
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(_SUCCESS.split(), True),
    **dict.fromkeys(_FAILURE.split(), False),
    **dict.fromkeys(_AMBIGUOUS),
}


def read_outcomes(sheet: Sheet, roles: Sequence[str]) -> tuple[np.ndarray, bool]:
    """Reads these columns end to end, and says whether they hold successes and failures.

    Words show that. Zeros and ones do only under a heading such as `success`, since they might
    also be scores of which no larger one has been seen yet. An empty cell becomes NaN.
    """
    is_empty = np.concatenate([is_missing(sheet.cells[role]) for role in roles])
    cells = pd.concat([sheet.labels(role) for role in roles]).mask(is_empty, "")
    codes, labels = pd.factorize(cells)
    flags = [_as_flag(label) for label in labels]
    if None not in flags:
        has_words = any(label and not label[0].isdecimal() for label in labels)
        is_declared = all("succe" in bare(sheet.headings[role]) for role in roles)
        return np.where(is_empty, np.nan, np.array(flags, float)[codes]), has_words or is_declared
    strangers = [label for label, known in zip(labels, flags, strict=True) if known is None]
    if words := [label for label in strangers if not any(map(str.isdecimal, label))]:
        raise sheet.error(
            cells.index[(cells == words[0]).to_numpy().argmax()],
            f"{words[0]!r} is no number, and not plainly a success or a failure. Write one of "
            "those, or leave the cell empty if the outcome is not known.",
        )
    filled = sheet.cells.assign(**{role: with_gaps_as_zero(sheet.cells[role]) for role in roles})
    numbers = sheet._replace(cells=filled).numbers(*roles).ravel()
    return np.where(is_empty, np.nan, numbers), False


def refuse_other_units(
    sheet: Sheet, roles: Sequence[str], limits: tuple[float, float], costs: bool
) -> None:
    """Raises if the cells contradict the unit of the range, or the claim that lower is better."""
    cells = pd.concat([sheet.labels(role) for role in roles]).drop_duplicates()
    reaches_past_one = 1 < np.abs(limits).max() < np.inf
    for row, cell in cells.items():
        if reaches_past_one and {"%", "/"} & set(cell) and any(map(str.isdecimal, cell)):
            cause = "is read as a share of 1, so give --return-range and --margin as shares too"
        elif costs and _WORDS.get(cell.casefold()) is not None:
            cause = "already says what is better, so leave out --lower-is-better"
        else:
            continue
        raise sheet.error(row, f"{cell!r} {cause}.")


def could_be_outcomes(column: pd.Series, limits: tuple[float, float]) -> bool:
    """Says whether a column could be one more policy's, since most of its cells are outcomes."""
    cells = column[~is_missing(column)].astype(str)
    numbers = np.asarray(pd.to_numeric(cells.str.replace(",", "."), errors="coerce"), float)
    is_word = np.array([_as_flag(cell) is not None for cell in cells], bool)
    is_outcome = is_word | (limits[0] <= numbers) & (numbers <= limits[1])
    return 2 * is_outcome.sum() > len(cells)


def _as_flag(text: str) -> bool | None:
    """Reads a cell as a success or a failure, or gives None if it is not plainly either."""
    return _WORDS.get(text.casefold(), flag(text))

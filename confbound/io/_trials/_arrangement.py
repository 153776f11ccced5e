"""Which trials belong together, and signs that the rows are not trials that are all alike.

Each function takes the `frame` of `Trials`, and for each trial its position in the sheet as `rows`.
"""

import math
import shlex
from statistics import NormalDist

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from confbound.io._messages import listing
from confbound.io._tables import Sheet, is_missing, numbers_or_labels, read_times

# A column in random order looks arranged about so often.
_FALSE_ALARM = 1e-4
# The normal approximation fails for a column that is nearly constant, such as one of rare notes.
_LEAST_SHORTFALL = 4
# A column of numbers with more values than this is compared by so many equally full bins.
_BINS = 4


def numbered_labels(sheet: Sheet, role: str) -> tuple[np.ndarray, list[str]]:
    """Numbers the labels of a column in the order of their first rows, and refuses a gap."""
    heading = sheet.headings[role]
    cause = f"the {heading} is empty. Fill it in, or give --ignore {heading}."
    sheet.refuse(is_missing(sheet.cells[role]), cause)
    codes, labels = pd.factorize(sheet.categorical(role))
    return codes, list(labels)


def rounds_of(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> tuple[np.ndarray, bool, bool]:
    """Numbers each task's pairs from 0, and says whether the sides and the tasks share seeds.

    Two trials with one seed depend on each other, so they always get the same round. If no seed is
    shared, each policy's n-th trial goes with the other's n-th.
    """
    in_turn = frame.groupby(["side", "task"]).cumcount().to_numpy()
    if "pair" not in sheet.cells:
        return in_turn, False, False
    heading = sheet.headings["pair"]
    frame = frame.assign(pair=numbered_labels(sheet, "pair")[0][rows])
    if (is_repeat := frame.duplicated(["side", "task", "pair"])).any():
        raise sheet.error(
            frame["row"].to_numpy()[is_repeat.argmax()],
            f"this {heading} has been tried before, so the trials may not be independent. If they "
            f"are, give --ignore {heading}. If these are fixed conditions that take turns, give "
            f"--column task={heading}.",
        )
    tasks_by_seed = frame.groupby("pair")["task"].nunique()
    if tasks_by_seed.max() == frame["task"].nunique() > 1:
        return frame["pair"].to_numpy(), True, True
    if tasks_by_seed.max() > 1:
        raise ValueError(
            f"{sheet.origin}: some tasks share a {heading}, but not all, so their trials cannot be "
            f"put in independent rounds. If the {heading} ties no trials together, give --ignore "
            f"{heading}."
        )
    if not frame.duplicated("pair").any():
        return in_turn, False, False
    first_row = frame.groupby("pair")["row"].transform("min")
    return first_row.groupby(frame["task"]).rank(method="dense").to_numpy(int) - 1, True, False


def disorder_in(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> str | None:
    """Looks for a date or a trial's number that is before that of the policy's previous row.

    The numbers may start again on each date.
    """
    sequences = [frame["side"], frame["task"]]
    for role in (x for x in ("date", "trial") if x in sheet.cells):
        try:
            times, _ = read_times(sheet, role)
        except ValueError:
            # Such a column is no more than a note.
            continue
        ranks = pd.Series(np.unique(times, return_inverse=True)[1][rows])
        if (is_earlier := ranks.groupby(sequences).diff() < 0).any():
            row, heading = frame["row"].to_numpy()[is_earlier.argmax()], sheet.headings[role]
            return (
                f"{sheet.origin}, row {row}: the {heading} is earlier than in a row above. Put the "
                f"rows in the order of the trials, or give --ignore {heading} if they are."
            )
        sequences.append(ranks)
    return None


def refuse_confounders(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> None:
    """Raises if the date or a column without a role shows that the policies were not on a par."""
    dates = {sheet.headings["date"]: sheet.cells["date"]} if "date" in sheet.cells else {}
    columns = {**dates, **dict(sheet.others.items())}
    side = frame["side"].to_numpy()
    if headings := [x for x, cells in columns.items() if differ(_kinds(cells)[rows], side)]:
        raise ValueError(
            f"{sheet.origin}: the two policies differ in {listing(headings)}, which could explain "
            "their outcomes. Both must meet the same conditions, and a trial that was aborted "
            "needs the worst outcome or an empty one. If such a column only names the policy, or "
            f"has no bearing on the comparison, give {_ignoring(headings)}."
        )


def differ(codes: np.ndarray, side: np.ndarray) -> bool:
    """Says whether a label is plainly commoner on one side, by Pearson's chi-squared test."""
    counts = pd.crosstab(side, codes).to_numpy()
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    return bool(chdtrc(max(counts.shape[1] - 1, 1), statistic) < _FALSE_ALARM)


def _kinds(cells: pd.Series) -> np.ndarray:
    """Numbers the values of a column, or their bins if they are many numbers."""
    values = pd.Series(numbers_or_labels(cells))
    if values.dtype.kind in "iuf" and values.nunique() > _BINS:
        values = np.ceil(values.rank(pct=True) * _BINS)
    return pd.factorize(values, use_na_sentinel=False)[0]


def refuse_hidden_tasks(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> None:
    """Raises if a column without a role shows conditions that were not drawn at random.

    The first block of such trials could decide the test before the others had been seen.
    """
    sequences = list(frame.groupby(["side", "task"]).indices.values())

    def is_arranged(cells: pd.Series) -> bool:
        codes = pd.factorize(cells, use_na_sentinel=False)[0][rows]
        return any(_is_arranged(codes[x], _FALSE_ALARM / len(sequences)) for x in sequences)

    if headings := [str(x) for x, cells in sheet.others.items() if is_arranged(cells)]:
        tasks = [sheet.headings["task"], *headings] if "task" in sheet.cells else headings
        as_tasks = " ".join(f"--column task={name}" for name in tasks)
        raise ValueError(
            f"{sheet.origin}: the values of {listing(headings)} come in blocks or take turns, so "
            f"the trials may not be alike. If they are tasks or conditions, give {as_tasks}. If "
            f"they have no bearing on the outcome, give {_ignoring(headings)}."
        )


def _ignoring(headings: list) -> str:
    """Spells out the options that ignore these columns."""
    return " ".join(f"--ignore {shlex.quote(str(heading))}" for heading in headings)


def _is_arranged(codes: np.ndarray, false_alarm: float) -> bool:
    """Says whether labels repeat in a cycle, or have too few runs (Wald and Wolfowitz, 1940)."""
    counts = np.unique(codes, return_counts=True)[1].astype(float)
    size, kinds = len(codes), len(counts)
    if kinds in (1, size):
        return False
    if (codes[kinds:] == codes[:-kinds]).all():
        return (size - kinds) * math.log(kinds) > -math.log(false_alarm)
    # These are the mean and the variance of the number of changes, over all orders of the labels.
    squares, cubes = (counts**2).sum(), (counts**3).sum()
    mean = size - squares / size
    variance = squares * (squares + size * (size + 1)) - 2 * size * cubes - size**3
    spread = math.sqrt(max(variance, 0) / (size**2 * (size - 1)))
    shortfall = mean - (codes[1:] != codes[:-1]).sum()
    return shortfall > max(-NormalDist().inv_cdf(false_alarm) * spread, _LEAST_SHORTFALL)

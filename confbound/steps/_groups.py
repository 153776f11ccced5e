"""Grouping, ranking and sampling rows in NumPy. A log that comes as arrays needs no pandas."""

import numpy as np
from jaxtyping import Float, Int

# A test reads at most so many rows, which keeps its time to a few milliseconds on any log.
MOST_ROWS = 2**16
BINS = 8


def thinned(count: int, most: int = MOST_ROWS) -> Int[np.ndarray, " kept"]:
    """Returns at most so many of the indices below `count`, in order.

    They are drawn at random, since every k-th row could fall in step with a cycle in the rows.
    """
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def combined(*columns: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Numbers the rows from 0, so that two get one number if they are equal in every column."""
    codes = _numbered_in_order(columns[0])
    for column in columns[1:]:
        level = _numbered_in_order(column)
        codes = _numbered_in_order(codes * (level.max(initial=0) + 1) + level)
    return codes


def _numbered_in_order(values: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Returns each value's index among the distinct ones. Small integers need no sorting."""
    if values.dtype.kind in "biu" and len(values):
        least, greatest = int(values.min()), int(values.max())
        if greatest - least <= 4 * len(values) and greatest < 2**62:
            values = values.astype(np.int64) - least
            return ((np.bincount(values) > 0).cumsum() - 1)[values]
    return np.unique(values, return_inverse=True)[1]


def _grouped(group: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Lists the rows group by group, and otherwise in order."""
    # NumPy sorts 16-bit integers by radix, which is several times as fast.
    is_narrow = len(group) > 0 and group.max() - group.min() < 2**16
    return np.argsort((group - group.min()).astype(np.uint16) if is_narrow else group, stable=True)


def binned(level: np.ndarray) -> np.ndarray:
    """Groups ordered levels into a few bins of about equal size, and one for missing values."""
    if level.max() < BINS:
        return level
    edges = np.quantile(level[thinned(len(level))], np.arange(1, BINS) / BINS)
    return np.where(level < 0, -1, np.searchsorted(edges, level))


def sums_before(values: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each row, the sum of the earlier values of its group, and their number."""
    order = _grouped(group)
    values, group = values[order], group[order]
    is_first = np.diff(group, prepend=group[:1]) != 0
    first = np.maximum.accumulate(np.where(is_first, np.arange(len(order)), 0))
    running = values.cumsum() - values
    sums, counts = np.empty(len(order)), np.empty(len(order))
    sums[order], counts[order] = running - running[first], np.arange(len(order)) - first
    return sums, counts


def ranks(values: np.ndarray, stratum: np.ndarray | None = None) -> Float[np.ndarray, " rows"]:
    """Returns each value's rank within its stratum, from 0 for the least to 1 for the greatest."""
    stratum = np.zeros(len(values), int) if stratum is None else stratum
    code = combined(stratum, values)
    counts = np.bincount(code)
    return scaled((counts.cumsum() - counts / 2)[code], stratum)


def scaled(values: np.ndarray, stratum: np.ndarray) -> Float[np.ndarray, " rows"]:
    """Stretches the values to run from 0 to 1 in each stratum. They are 0 where all are equal."""
    least, greatest = np.full(stratum.max() + 1, np.inf), np.full(stratum.max() + 1, -np.inf)
    np.minimum.at(least, stratum, values)
    np.maximum.at(greatest, stratum, values)
    return (values - least[stratum]) / np.where(greatest > least, greatest - least, 1)[stratum]


def stretches(count: int) -> np.ndarray:
    """Samples rows as `thinned` does, but in unbroken stretches, so that short runs still show."""
    length = 256
    firsts = length * thinned(-(-count // length), MOST_ROWS // length)
    rows = (firsts[:, None] + np.arange(length)).ravel()
    return rows[rows < count]


def next_in_group(group: np.ndarray) -> np.ndarray:
    """Returns, for each row, the next one that is in the same group, or -1."""
    order = _grouped(group)
    goes_on = group[order[1:]] == group[order[:-1]]
    following = np.full(len(group), -1, np.int32)
    following[order[:-1][goes_on]] = order[1:][goes_on]
    return following


def previous_in_group(group: np.ndarray) -> np.ndarray:
    """Returns, for each row, the one before it that is in the same group, or -1."""
    backwards = next_in_group(group[::-1])[::-1]
    return np.where(backwards < 0, -1, len(group) - 1 - backwards)

"""Tests of whether a pattern in the rows is more than chance, with a known rate of false alarms.

Each test is a bet (Shafer, 2021). A gambler stakes a share of their wealth on each row, at odds
that are fair if the log is honest. By Markov's inequality, the wealth then ends 1/α times as high
as it began with a chance of at most α. That holds for any number of rows and any distribution, so
rare large rewards raise no more alarms than coin tosses do. A check that makes K bets asks one of
them for K/α.

A check can only withhold a certificate, so it costs no confidence.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

# The rate of each check. A log meets about ten, so about one honest log in 10,000 is refused.
FALSE_ALARM = 1e-5
# The shares of the wealth that are staked. The best one depends on how strong the pattern is.
STAKES = np.geomspace(0.95, 0.004, 7)
# A test reads at most so many rows, which keeps its time near 10 ms on any log.
MOST_ROWS = 2**16
# A file that was sorted by site and then by outcome has runs of about some such length.
_RUNS = 4, 32, 256, 4096


def log_wealth(payoffs: Float[np.ndarray, "rows *bets"]) -> Float[np.ndarray, "stakes *bets"]:
    """What each stake wins on payoffs that are at least -1, and whose fair mean is at most 0."""
    return np.stack([np.log1p(stake * payoffs).sum(0) for stake in STAKES])


def is_significant(log_wealths: Any, checks: int = 1) -> Any:
    """Whether any of these bets won too much, if so many `checks` share the false alarms."""
    return log_wealths.max() > math.log(checks * log_wealths.size / FALSE_ALARM)


def thinned(count: int, most: int = MOST_ROWS) -> Int[np.ndarray, " kept"]:
    """At most so many of the indices below `count`, in order.

    They are drawn at random, since every k-th row could fall in step with a cycle in the rows.
    """
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def combined(*columns: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Numbers from 0 that are equal for rows that are equal in all the columns."""
    codes = np.zeros(len(columns[0]), int)
    for column in columns:
        distinct, level = np.unique(column, return_inverse=True)
        codes = np.unique(codes * len(distinct) + level, return_inverse=True)[1]
    return codes


def sums_before(values: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the sum of the values in the earlier rows of its group, and their number."""
    order = np.argsort(group, kind="stable")
    first = np.searchsorted(group[order], group[order])
    running = values[order].cumsum() - values[order]
    sums, counts = np.empty(len(order)), np.empty(len(order))
    sums[order], counts[order] = running - running[first], np.arange(len(order)) - first
    return sums, counts


def ranks(values: np.ndarray, stratum: np.ndarray | None = None) -> Float[np.ndarray, " rows"]:
    """Each value's rank within its stratum, from 0 for the least to 1 for the greatest."""
    stratum = np.zeros(len(values), int) if stratum is None else stratum
    code = combined(stratum, values)
    counts = np.bincount(code)
    rank = (counts.cumsum() - counts / 2)[code]
    least, greatest = np.full(stratum.max() + 1, np.inf), np.zeros(stratum.max() + 1)
    np.minimum.at(least, stratum, rank)
    np.maximum.at(greatest, stratum, rank)
    return (rank - least[stratum]) / np.maximum(greatest - least, 1)[stratum]


class Outcome(NamedTuple):
    """Values that, in an honest log, are as likely in any order within each of some strata.

    For example, the rewards of one state and action are independent draws from one distribution.

    Attributes:
        stratum: Each row's stratum, numbered from 0.
        rank: The value's rank within its stratum, from 0 to 1.
        usual: The mean rank of the row's stratum.
        expected: The mean rank of this row and the later ones of its stratum. If every order is
            as likely, this is exactly the mean of the row's rank, given the rows before it.
    """

    stratum: Int[np.ndarray, " rows"]
    rank: Float[np.ndarray, " rows"]
    usual: Float[np.ndarray, " rows"]
    expected: Float[np.ndarray, " rows"]

    @staticmethod
    def of(values: np.ndarray, stratum: np.ndarray) -> "Outcome":
        stratum = combined(stratum)
        rank = ranks(values, stratum)
        totals, sizes = np.bincount(stratum, rank)[stratum], np.bincount(stratum)[stratum]
        earlier, seen = sums_before(rank, stratum)
        return Outcome(stratum, rank, totals / sizes, (totals - earlier) / (sizes - seen))

    def wealth_from(self, cell: np.ndarray) -> Float[np.ndarray, " stakes"]:
        """What is won by betting that each row will be like the earlier ones of its cell."""
        excess, seen = sums_before(self.rank - self.usual, cell)
        forecast = np.clip(self.usual + excess / (seen + 1), 0, 1)
        # These are Kelly's odds for a forecast of a coin. They are fair for any rank in [0, 1]
        # with the expected mean, and never lose more than the stake.
        variance = np.maximum(self.expected * (1 - self.expected), 1e-6)
        return log_wealth((forecast - self.expected) * (self.rank - self.expected) / variance)

    def wealth_knowing(self, level: np.ndarray) -> Float[np.ndarray, "2 stakes"]:
        """What a column is worth to a gambler, in each stratum apart and in all of them alike."""
        cell = level.astype(np.int64) * (self.stratum.max() + 1) + self.stratum
        return np.stack([self.wealth_from(cell), self.wealth_from(level)])


def predicts(levels: Iterable[np.ndarray], outcome: Outcome, checks: int = 1) -> bool:
    """Whether any of these columns tells more about the outcome than its strata do."""
    if not outcome.rank.any():
        return False
    return bool(is_significant(np.stack([outcome.wealth_knowing(x) for x in levels]), checks))


def stretches(count: int) -> np.ndarray:
    """Like `thinned`, but in unbroken stretches of rows, so that short runs still show."""
    length = 256
    firsts = length * thinned(-(-count // length), MOST_ROWS // length)
    rows = (firsts[:, None] + np.arange(length)).ravel()
    return rows[rows < count]


def comes_in_runs(outcome: Outcome, checks: int = 1) -> bool:
    """Whether rows that are near each other have like outcomes, as after sorting or a drift."""
    places = np.arange(len(outcome.rank))
    return predicts((places // length for length in _RUNS), outcome, checks)

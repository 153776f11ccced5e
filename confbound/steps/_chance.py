"""Tests of whether a pattern in the rows is more than chance, with a known rate of false alarms.

Each test is a bet (Shafer, 2021). A gambler stakes a share of their wealth on each row, at odds
that are fair if the log is honest. By Markov's inequality, the wealth then ends 1/α times as high
as it began with a chance of at most α. That holds for any number of rows and any distribution, so
rare large rewards raise no more alarms than coin tosses do. A check that makes K bets asks one of
them for K/α.

A check can only withhold a certificate, so it costs no confidence.
"""

import math
from collections.abc import Sequence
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
_COMMONEST = 3
BINS = 8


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


def binned(level: np.ndarray) -> np.ndarray:
    """Ordered levels in a few bins of about equal size. A missing value has a bin of its own."""
    if level.max() < BINS:
        return level
    edges = np.quantile(level[thinned(len(level))], np.arange(1, BINS) / BINS)
    return np.where(level < 0, -1, np.searchsorted(edges, level))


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
    return _scaled((counts.cumsum() - counts / 2)[code], stratum)


def _scaled(values: np.ndarray, stratum: np.ndarray) -> Float[np.ndarray, " rows"]:
    """The values, stretched to run from 0 to 1 in each stratum. They are 0 where all are equal."""
    least, greatest = np.full(stratum.max() + 1, np.inf), np.full(stratum.max() + 1, -np.inf)
    np.minimum.at(least, stratum, values)
    np.maximum.at(greatest, stratum, values)
    return (values - least[stratum]) / np.where(greatest > least, greatest - least, 1)[stratum]


class Outcome(NamedTuple):
    """Values that, in an honest log, are as likely in any order within each of some strata.

    For example, the rewards of one state and action are independent draws from one distribution.

    Attributes:
        stratum: Each row's stratum, numbered from 0.
        score: A number from 0 to 1 that stands for the value, such as its rank in its stratum.
        usual: The mean score of the row's stratum.
        expected: The mean score of this row and the later ones of its stratum. If every order is
            as likely, this is exactly the mean of the row's score, given the rows before it. It is
            nearly so if the number of rows in a stratum depends on their outcomes.
    """

    stratum: Int[np.ndarray, " rows"]
    score: Float[np.ndarray, " rows"]
    usual: Float[np.ndarray, " rows"]
    expected: Float[np.ndarray, " rows"]

    @staticmethod
    def of(values: np.ndarray, stratum: np.ndarray, *, by_rank: bool = True) -> "Outcome":
        stratum = combined(stratum)
        score = ranks(values, stratum) if by_rank else _scaled(values, stratum)
        totals, sizes = np.bincount(stratum, score)[stratum], np.bincount(stratum)[stratum]
        earlier, seen = sums_before(score, stratum)
        return Outcome(stratum, score, totals / sizes, (totals - earlier) / (sizes - seen))

    def wealth_from(self, cell: np.ndarray) -> Float[np.ndarray, " stakes"]:
        """What is won by betting that each row will be like the earlier ones of its cell."""
        excess, seen = sums_before(self.score - self.usual, cell)
        forecast = np.clip(self.usual + excess / (seen + 1), 0, 1)
        # These are Kelly's odds for a forecast of a coin. They are fair for any score in [0, 1]
        # with the expected mean, and never lose more than the stake.
        variance = np.maximum(self.expected * (1 - self.expected), 1e-6)
        return log_wealth((forecast - self.expected) * (self.score - self.expected) / variance)

    def wealth_knowing(self, level: np.ndarray) -> Float[np.ndarray, "2 stakes"]:
        """What a column is worth to a gambler, in each stratum apart and in all of them alike."""
        cell = level.astype(np.int64) * (self.stratum.max() + 1) + self.stratum
        return np.stack([self.wealth_from(cell), self.wealth_from(level)])


def amounts(values: np.ndarray, stratum: np.ndarray) -> list[Outcome]:
    """Rewards as outcomes. Ranks withstand a few large ones, but can miss a change in the mean."""
    has_two_values = len(np.unique(values)) <= 2
    return [Outcome.of(values, stratum, by_rank=x) for x in (True, False)[: 2 - has_two_values]]


def categories(values: np.ndarray, stratum: np.ndarray) -> list[Outcome]:
    """States or actions as outcomes.

    Their order means nothing, and a mean rank misses a move to the middle from both ends. So the
    commonest few are also outcomes of their own.
    """
    distinct, counts = np.unique(values, return_counts=True)
    commonest = distinct[np.argsort(-counts)[:_COMMONEST]] if len(distinct) > 2 else []
    return [Outcome.of(x, stratum) for x in (values, *(values == each for each in commonest))]


def predicts(levels: Sequence[np.ndarray], outcomes: Sequence[Outcome], checks: int = 1) -> bool:
    """Whether any of these columns tells more about any of the outcomes than its strata do."""
    wealth = [x.wealth_knowing(level) for x in outcomes if x.score.any() for level in levels]
    return bool(wealth) and bool(is_significant(np.stack(wealth), checks))


def stretches(count: int) -> np.ndarray:
    """Like `thinned`, but in unbroken stretches of rows, so that short runs still show."""
    length = 256
    firsts = length * thinned(-(-count // length), MOST_ROWS // length)
    rows = (firsts[:, None] + np.arange(length)).ravel()
    return rows[rows < count]


def comes_in_runs(outcomes: Sequence[Outcome], checks: int = 1) -> bool:
    """Whether rows that are near each other have like outcomes, as after sorting or a drift."""
    places = np.arange(len(outcomes[0].score))
    return predicts([places // length for length in _RUNS], outcomes, checks)

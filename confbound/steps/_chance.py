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

from confbound.steps._groups import combined, ranks, scaled, sums_before

# The rate of each check. A log meets about ten, so about one honest log in 10,000 is refused.
FALSE_ALARM = 1e-5
# The shares of the wealth that are staked. The best one depends on how strong the pattern is.
STAKES = np.geomspace(0.95, 0.004, 7)
# A file that was sorted by site and then by outcome has runs of about some such length.
_RUNS = 4, 32, 256, 4096
_COMMONEST = 3


def log_wealth(payoffs: Float[np.ndarray, "rows *bets"]) -> Float[np.ndarray, "stakes *bets"]:
    """Returns the logarithm of what each stake wins on payoffs that are at least -1."""
    # Single precision is ample for a test, and its logarithms are three times as fast.
    payoffs = payoffs.astype(np.float32)
    return np.stack([np.log1p(stake * payoffs).sum(0, float) for stake in STAKES.tolist()])


def is_significant(log_wealths: Any, checks: int = 1) -> Any:
    """Says whether any bet won more than chance allows, when so many `checks` share the rate."""
    return log_wealths.max() > math.log(checks * log_wealths.size / FALSE_ALARM)


class Exchangeable(NamedTuple):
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
    def of(values: np.ndarray, stratum: np.ndarray, *, by_rank: bool = True) -> "Exchangeable":
        """Scores values by their ranks within their strata, or else by the values themselves."""
        stratum = combined(stratum)
        score = ranks(values, stratum) if by_rank else scaled(values, stratum)
        totals, sizes = np.bincount(stratum, score)[stratum], np.bincount(stratum)[stratum]
        earlier, seen = sums_before(score, stratum)
        return Exchangeable(stratum, score, totals / sizes, (totals - earlier) / (sizes - seen))

    def wealth_from(self, cell: np.ndarray) -> Float[np.ndarray, " stakes"]:
        """Returns what is won by betting that each row is like the earlier ones of its cell."""
        excess, seen = sums_before(self.score - self.usual, cell)
        forecast = np.clip(self.usual + excess / (seen + 1), 0, 1)
        # These are Kelly's odds for a forecast of a coin. They are fair for any score in [0, 1]
        # with the expected mean, and never lose more than the stake.
        variance = np.maximum(self.expected * (1 - self.expected), 1e-6)
        return log_wealth((forecast - self.expected) * (self.score - self.expected) / variance)

    def wealth_knowing(self, level: np.ndarray) -> Float[np.ndarray, "2 stakes"]:
        """Returns what is won by betting on a column, for each stratum apart and for all alike."""
        cell = level.astype(np.int64) * (self.stratum.max() + 1) + self.stratum
        return np.stack([self.wealth_from(cell), self.wealth_from(level)])


def amounts(values: np.ndarray, stratum: np.ndarray) -> list[Exchangeable]:
    """Scores rewards, by rank and by value.

    Ranks withstand a few large rewards, but they can miss a change in the mean.
    """
    has_two_values = len(np.unique(values)) <= 2
    return [
        Exchangeable.of(values, stratum, by_rank=x) for x in (True, False)[: 2 - has_two_values]
    ]


def categories(values: np.ndarray, stratum: np.ndarray) -> list[Exchangeable]:
    """Scores states or actions, by rank and by whether they are each of the commonest few.

    Their order means nothing, and a mean rank would miss a move from both ends to the middle.
    """
    distinct, counts = np.unique(values, return_counts=True)
    commonest = distinct[np.argsort(-counts)[:_COMMONEST]] if len(distinct) > 2 else []
    return [Exchangeable.of(x, stratum) for x in (values, *(values == each for each in commonest))]


def predicts(
    levels: Sequence[np.ndarray], outcomes: Sequence[Exchangeable], checks: int = 1
) -> bool:
    """Says whether any of these columns tells more about any outcome than its strata do."""
    wealth = [x.wealth_knowing(level) for x in outcomes if x.score.any() for level in levels]
    return bool(wealth) and bool(is_significant(np.stack(wealth), checks))


def comes_in_runs(outcomes: Sequence[Exchangeable], checks: int = 1) -> bool:
    """Says whether rows near each other have like outcomes, as they do after sorting or a drift."""
    places = np.arange(len(outcomes[0].score))
    return predicts([places // length for length in _RUNS], outcomes, checks)

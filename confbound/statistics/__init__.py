"""Betting confidence sequences on arrays of numbers, behind every statistical certificate."""

from confbound.statistics._betting import (
    Winnings,
    adaptive_lower_bound,
    grid_lower_bound,
    grid_margin,
    likely_margin,
    looks,
    probability_limits,
    running_lower_bound,
    samples_needed,
)
from confbound.statistics._order import are_both_sorted, is_any_sorted
from confbound.statistics._returns import as_range, certify_returns, failure_probability
from confbound.statistics._sequential import Gambler

__all__ = [
    "Gambler",
    "Winnings",
    "adaptive_lower_bound",
    "are_both_sorted",
    "as_range",
    "certify_returns",
    "failure_probability",
    "grid_lower_bound",
    "grid_margin",
    "is_any_sorted",
    "likely_margin",
    "looks",
    "probability_limits",
    "running_lower_bound",
    "samples_needed",
]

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
from confbound.statistics._returns import as_range, certify_returns, failure_probability

__all__ = [
    "Winnings",
    "adaptive_lower_bound",
    "as_range",
    "certify_returns",
    "failure_probability",
    "grid_lower_bound",
    "grid_margin",
    "likely_margin",
    "looks",
    "probability_limits",
    "running_lower_bound",
    "samples_needed",
]

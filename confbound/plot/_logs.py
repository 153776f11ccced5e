"""The pictures that the command line draws of a log, or of a table of counts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from confbound.plot._axes import by_state_and_action

_BINS = 30


def coverage(labelled: Any, counts: Any, ax: Axes) -> None:
    """Draws the number of rows for each state and action. A cell with none is blank.

    `labelled` is the log or the problem that has the labels.
    """
    scale = LogNorm(1, max(10, counts.max()))
    by_state_and_action(ax, labelled, np.ma.masked_equal(counts, 0), "rows", "viridis", scale)


def log_policy(log: Any, policy: np.ndarray, ax: Axes) -> None:
    """Draws a policy's probability of each of a log's actions, in each of its states."""
    by_state_and_action(ax, log, policy, "probability", "Blues", Normalize(0, 1))


def episode_returns(returns: np.ndarray, terminated: np.ndarray, ax: Axes, *, costs: bool) -> None:
    """Draws a histogram of returns, which keeps apart the episodes that were cut short."""
    totals, name = (-returns, "cost") if costs else (returns, "return")
    groups = [totals[terminated], totals[~terminated]]
    # The range is padded, since totals that differ only by rounding leave no room for bins.
    padding = 0.01 * (np.abs(totals).max() or 1)
    edges = np.linspace(totals.min() - padding, totals.max() + padding, _BINS + 1)
    ax.hist(groups, edges.tolist(), stacked=True, label=["terminated", "cut short"])
    ax.set(xlabel=f"observed {name}", ylabel="episodes")
    ax.legend()

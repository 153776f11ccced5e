"""Searches along lines of configurations, for the one whose best policy is worth the most."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from confbound.optimize._programme import Plan
from confbound.optimize._tables import Tables
from confbound.search import search_sizes

# The distributions that one side's logits stand for.
Shares = Float[np.ndarray, "*rows options"]

# A line to another configuration is tried at these, and then around the best at each spacing.
_GRID = (1, 0.75, 0.5, 0.25)
_SPACINGS = 0.5 ** np.arange(3, 13)


class PlannedConfig(NamedTuple):
    """A configuration with its plan. The policy in `params` is not yet the plan's.

    Attributes:
        merit: First the shortfall from the levels, negated, and then the net return.
    """

    params: PyTree
    tables: Tables
    plan: Plan
    merit: tuple[float, float]


def best_on_lines(
    attempt: Callable[[Shares, float, PlannedConfig], PlannedConfig | None],
    origin: PlannedConfig,
    shares: Shares,
    targets: list[Shares],
) -> PlannedConfig:
    """Searches the lines from `shares` to each target, and returns the best plan found.

    A coarse grid on all lines is refined on the best one, or on the first if no point was better.

    Args:
        attempt: `attempt(target, size, best)` plans at that fraction of the way to the target.
        origin: The plan at `shares`, which a point has to beat.
    """
    distinct = []
    for target in targets:
        if not any(np.allclose(target, other, 0, 1e-9) for other in [shares, *distinct]):
            distinct.append(target)
    if not distinct:
        return origin

    def is_better(trial: PlannedConfig | None, best: PlannedConfig | None) -> bool:
        return bool(trial and best and trial.merit > best.merit)

    best, line, place = origin, distinct[0], 0.0
    for target in distinct:
        best, rung, _ = search_sizes(functools.partial(attempt, target), _GRID, best, is_better)
        # `rung` is the index of the best size, or -1 if none beat the best so far.
        if rung >= 0:
            line, place = target, _GRID[rung]
    along = functools.partial(attempt, line)
    for spacing in _SPACINGS:
        sizes = [size for size in (place - spacing, place + spacing) if 0 < size <= 1]
        best, rung, _ = search_sizes(along, sizes, best, is_better, patience=0)
        place = place if rung < 0 else sizes[rung]
    return best


def uphill_targets(shares: Shares, slopes: Shares, allowed: np.ndarray) -> list[Shares]:
    """Returns two targets, each of which moves every row's weight towards its best option.

    The first takes from the others in proportion to how much worse they are, so that it can reach
    a face of the simplex without zigzags. The second takes everything.
    """
    slopes = np.where(allowed, slopes, -np.inf)
    is_best = np.arange(shares.shape[-1]) == slopes.argmax(-1)[..., None]
    gaps = np.where(shares > 0, slopes.max(-1, keepdims=True) - slopes, 0)
    widest = gaps.max(-1, keepdims=True)
    graded = np.divide(gaps, widest, out=np.zeros_like(gaps), where=widest > 0)
    takings = shares * graded, shares * (gaps > 0)
    return [shares - taken + is_best * taken.sum(-1, keepdims=True) for taken in takings]

"""`certify_returns` with what a sequential test adds to it: lost trials, and wins."""

import jax.numpy as jnp
import numpy as np

from confbound.numerics import Certificate, between_ends
from confbound.statistics import are_both_sorted, certify_returns
from confbound.trials._sequential import checked_settings, scored


def in_any_order(
    current: np.ndarray,
    candidate: np.ndarray,
    *,
    paired: bool,
    return_range: tuple[float, float] | None,
    confidence: float,
    margin: float,
    wins: bool,
) -> Certificate:
    """Certifies from trials in no known order. NaN marks one that was lost.

    Each end of `certify_returns` rises with the candidate's outcomes and falls with the current
    policy's, so each may take a lost trial at its worst. The options are those of `sequential`.
    """
    settings = checked_settings(1, return_range, confidence, margin, 1, wins, False)
    if wins:
        if not paired:
            raise ValueError(
                "Wins need pairs. Give a column that names them, or a budget if the rows are in "
                "the order of the trials."
            )
        sides = np.stack([current, candidate])
        if are_both_sorted(jnp.asarray(np.nan_to_num(sides)), jnp.array(len(current))):
            raise ValueError(
                "Both policies' outcomes look sorted, so the rows may no longer be the pairs that "
                "were run. If they are, shuffle the rows."
            )
        scores = scored(settings, sides)
        current, candidate = np.where(np.isnan(scores).any(0), np.nan, scores)

    def filled(old: float, new: float) -> Certificate:
        sides = np.nan_to_num(current, nan=old), np.nan_to_num(candidate, nan=new)
        options = {"return_range": settings.return_range, "confidence": confidence}
        return certify_returns(*sides, paired=paired, **options)

    least, greatest = settings.return_range
    worst = filled(greatest, least)
    has_lost = np.isnan(current).any() or np.isnan(candidate).any()
    upper = filled(least, greatest).upper if has_lost else worst.upper
    return between_ends(
        worst.lower,
        upper,
        applies=worst.applies,
        basis="statistical",
        about="wins" if wins else "log",
        details=worst.details,
    )

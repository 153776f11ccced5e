"""Columns that only repeat what came of a step. They predict it perfectly, and are harmless."""

from collections.abc import Iterator

import numpy as np

from confbound.steps._groups import Groups, combined, ranks
from confbound.steps._record import Column, Steps


def repeats_a_result(steps: Steps, column: Column, rows: np.ndarray) -> bool:
    """Whether, in these rows, the column is one of the log's results in other units or names."""
    return any(repeats(column.at(rows), result[rows]) for result in _results(steps))


def _results(steps: Steps) -> Iterator[np.ndarray]:
    """Yields, for each row, the results that a log often has in a second column.

    The last three are the episode's return, its length, and its rewards so far.
    """
    yield from (steps.reward, steps.terminated, steps.next_state, steps.totals)
    yield np.bincount(steps.episode)[steps.episode]
    yield Groups.of(steps.episode).sums_before(steps.reward) + steps.reward


def repeats(column: Column, result: np.ndarray) -> bool:
    """Says whether the column matches the result, in the order of its values or one to one."""
    # Sums that were taken in another order differ in their last digits.
    level, result = combined(column.level), combined(result.astype(np.float32))
    if not (result.any() and level.any()):
        return False
    if column.values is not None and abs(np.corrcoef(ranks(level), ranks(result))[0, 1]) > 0.999:
        return True
    # Columns in which no value recurs match one to one whatever they hold.
    return combined(level, result).max() == level.max() == result.max() < len(level) / 2

"""Signs that a column ties episodes together, as that of a household or a patient does.

Episodes that share such a value share their luck, so they are worth less than their number says.
The sign is that episodes with one value earn more alike than others do.

A measurement, such as an age, does that too, and leaves episodes independent. It differs in that
neighbouring values have like effects. A category with a handful of values, such as a weekday, is
taken to be no name either. One with more, such as a region, cannot be told from a name by its
values, so the user is asked.
"""

import numpy as np

from confbound.steps._chance import MOST_ROWS, Outcome, combined, predicts
from confbound.steps._record import Column, Steps, how_to_ignore

_MOST_CATEGORIES = 7
# Numbers are compared with their neighbours, in about so many bands.
_BANDS = 10
# They are a measurement if the bands differ this many times more than the values within them do.
_SMOOTHNESS = 4


def check_ties(steps: Steps, starts: np.ndarray) -> None:
    """Raises if a column ties together the episodes that begin in these rows."""
    if not steps.others:
        return
    # A file may be sorted by outcome, and the bets need an order that is not.
    starts = np.random.default_rng(0).permutation(starts)
    for name, column in steps.others.items():
        rows = _rows_with_shared_values(column, starts)
        if len(rows) and _ties(steps, column, rows):
            values = len(np.unique(column.level[rows]))
            raise steps.fault(
                rows.min(),
                f"rows with the same {name!r} earn more alike than chance allows, over {values:,} "
                "of its values. If it names a customer, a household or the like, the episodes are "
                "not independent: give it as `unit` in a log with features, and otherwise make it "
                "part of the state. If it is only a property of each episode, or of how it went, "
                + how_to_ignore(name),
            )


def _rows_with_shared_values(column: Column, rows: np.ndarray) -> np.ndarray:
    level = column.level[rows]
    is_shared = (level >= 0) & (np.bincount(level + 1)[level + 1] > 1)
    rows, level = rows[is_shared], level[is_shared]
    values = len(np.unique(level))
    if values <= _MOST_CATEGORIES:
        return rows[:0]
    # Leaving out rows at random would part small groups, so whole groups are left out first.
    stride = max(1, min(len(rows) // MOST_ROWS, values // 256))
    return rows[combined(level) % stride == 0][:MOST_ROWS]


def _ties(steps: Steps, column: Column, rows: np.ndarray) -> bool:
    level, earned = combined(column.level[rows]), steps.totals[rows]
    # Features are not held fixed here, since a household's own features would then hide it.
    action = (steps.choice if steps.is_markov else steps.action)[rows]
    if column.values is None:
        return predicts([level], Outcome.of(earned, action), len(steps.others))
    band = level // max(2, (level.max() + 1) // _BANDS)
    if not predicts([level], Outcome.of(earned, combined(action, band)), len(steps.others)):
        return False
    # In a long log even neighbouring ages differ detectably, so an analysis of variance decides.
    overall = Outcome.of(earned, action)
    (of_actions, actions), (of_bands, bands), (of_values, values) = (
        _explained(overall.rank, combined(action, x)) for x in (action, band, level)
    )
    between = (of_bands - of_actions) / max(bands - actions, 1)
    within = (of_values - of_bands) / max(values - bands, 1)
    return between < _SMOOTHNESS * within


def _explained(values: np.ndarray, group: np.ndarray) -> tuple[float, int]:
    """The sum of squares that the groups' means explain, and the number of groups."""
    sizes = np.bincount(group)
    return float((np.bincount(group, values) ** 2 / sizes).sum()), len(sizes)

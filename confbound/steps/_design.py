"""Signs that the actions were not drawn as the declared design of an experiment says.

The bets are those of the first kind in `_propensities.py`. A design is exact, so they are made on
each action's absence too, which exposes a group that has lost some of its rows.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from confbound.numerics import frozen, is_traced
from confbound.steps._chance import STAKES, is_significant
from confbound.steps._groups import thinned
from confbound.steps._propensities import LARGEST_RATIO, MOST_BET_ON, frequency_tests, indicators
from confbound.steps._record import Column
from confbound.steps._results import repeats

_MOST_COLUMNS = 16


def possible_strata(
    others: Mapping[str, Column], action: np.ndarray, reward: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the columns without a role on which the chances of the actions could have depended.

    A copy of the action or the reward is none. Nor is a count of the rows, since an experiment's
    file is often sorted by action.
    """
    strata = {
        f"the column {name!r}": column.level
        for name, column in others.items()
        if not (np.diff(column.level) > 0).all()
        and not any(repeats(column, result) for result in (action, reward))
    }
    return dict(list(strata.items())[:_MOST_COLUMNS])


def design_holds(action: Any, design: Any, features: dict[str, np.ndarray]) -> Any:
    """Raises if the rows contradict a design. For traced rows it returns whether they do not.

    Args:
        action: Each row's action. No two rows may share one draw.
        design: The probability of each action.
        features: Numbers that were known before the action, by name.
    """
    xp: Any = jnp if is_traced((action, design)) else np
    action, design = frozen((action, design)) if xp is jnp else (action, np.asarray(design, float))
    action, design = xp.asarray(action).astype(int), design / design.sum()

    # The bets on all rows need only each action's count, so they can afford to read every row.
    counts = xp.bincount(action, **{"length" if xp is jnp else "minlength": len(design)})
    wealth = []
    for hits, chance in (counts, design), (len(action) - counts, 1 - design):
        won = xp.log1p(STAKES[:, None] * (1 / xp.maximum(chance, 1 / LARGEST_RATIO) - 1))
        wealth.append(hits * won + (len(action) - hits) * np.log1p(-STAKES[:, None]))
    if xp is jnp:
        return ~is_significant(jnp.stack(wealth))

    rows = thinned(len(action), MOST_BET_ON)
    ratio = np.minimum(1 / design[action[rows]], LARGEST_RATIO)
    features = {name: values[rows] for name, values in features.items()}
    tests = frequency_tests(indicators([action[rows]], len(rows), np), ratio, features, np)
    for where, won in (tests | {"": np.stack(wealth)}).items():
        if is_significant(won, len(tests)):
            raise ValueError(
                f"The rows contradict the design: an action was taken far more or less often"
                f"{where} than it allows. Check the design, and that no rows were lost or left "
                "out. If the chances differed between rows, give each row's `probability` instead. "
                "If one action was drawn for all of a customer's rows, give the customer as `unit`."
                + " If the column records what came of the action, `ignore` it (--ignore)."
                * ("the column" in where)
            )
    return True

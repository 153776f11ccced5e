"""The kinds of source that PROBLEM can name, with one module for each.

- `_probabilities`: a finite model with its transition probabilities.
- `_limits`: a finite model with counts of transitions, or limits on their probabilities.
- `_simulator`: a built-in simulator.
- `_state_log`: a log of discrete states.
- `_feature_log`: a log with features and propensities.

Each is a `ProblemSource`, which lists the options that it takes and has a method for each command.
The readers and pandas are slow to import, so they are reached through `cb`, which is lazy.
"""

from functools import partial

import confbound as cb
from confbound.cli._request import CONTINUOUS, FINITE, Request
from confbound.cli._sources._base import ProblemSource
from confbound.cli._sources._feature_log import FeatureLogSource
from confbound.cli._sources._limits import CountsSource, LimitsSource
from confbound.cli._sources._probabilities import (
    GYM_PREFIX,
    BuiltInSource,
    EnvironmentSource,
    SavedSource,
    TableSource,
)
from confbound.cli._sources._simulator import SimulatorSource
from confbound.cli._sources._state_log import StateLogSource
from confbound.cli._terminal import wait_for

_TABLES: dict[str, type[ProblemSource]] = {
    "decisions": FeatureLogSource,
    "log": StateLogSource,
    "counts": CountsSource,
    "limits": LimitsSource,
    "probabilities": TableSource,
}


def source_of(request: Request) -> ProblemSource:
    """Works out what PROBLEM is, and refuses the options that such a source does not take."""
    kinds = {
        name: wait_for("Loading", partial(_kind_of, name, request)) for name in request.problem
    }
    if len(request.problem) > 1:
        _check_alternatives(kinds)
    source = kinds[request.problem[0]](request)
    source.check_options()
    return source


def _kind_of(name: str, request: Request) -> type[ProblemSource]:
    """Tells the kind of one PROBLEM from its name or, for a table, from its headings."""
    if name.replace("_", "-") in FINITE:
        return BuiltInSource
    if name.replace("_", "-") in CONTINUOUS:
        return SimulatorSource
    if name.startswith(GYM_PREFIX):
        return EnvironmentSource
    if cb.io.ending(name) == ".npz":
        return SavedSource
    if cb.io.ending(name) not in cb.io.TABLE_ENDINGS:
        raise ValueError(
            f"{name} is not a known problem. Give gym:ID, a table "
            f"({', '.join(cb.io.TABLE_ENDINGS)}), a .npz, or one of "
            f"{', '.join(FINITE + CONTINUOUS)}."
        )
    has_features = request.features is not None or request.design is not None
    return _TABLES[cb.io.kind_of_table(name, request.columns, has_features=has_features)]


def _check_alternatives(kinds: dict[str, type[ProblemSource]]) -> None:
    """Raises unless several PROBLEMs can become the alternative configurations of one model."""
    for name, kind in kinds.items():
        if kind.why_alone is not None:
            raise ValueError(f"{name} {kind.why_alone}")
    if set(kinds.values()) not in ({EnvironmentSource}, {TableSource}):
        raise ValueError(
            "Several problems must be all tables or all gym: environments, to become "
            "alternative configurations. Give a candidate with --policy, --config or --saved."
        )

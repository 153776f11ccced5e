"""Transition tables in files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import warn
from confbound.io.assembly import (
    Source,
    build,
    entry_table,
    named,
    with_common_labels,
    with_episode_ends,
)
from confbound.io.sheets import (
    Names,
    Sheet,
    Wanted,
    check_wildcards,
    comparable_form,
    composed,
    ordered,
    positions,
    read_numbers,
    read_sheet,
    table_name,
    take_terminated,
    warn_of_lookalikes,
    warn_of_unused_columns,
)
from confbound.model import Problem

COLUMNS = ("state", "action", "next state", "probability")


def read_csv(
    path: FilePath | Sequence[FilePath] | Mapping[str, FilePath],
    discount: float,
    *,
    policy: Any = None,
    initial: Any = None,
    coordinates: Any = None,
    weights: Any = None,
    columns: Names = None,
) -> Problem:
    """A problem from a table with columns state, action, next state, probability and reward.

    Nothing is earned after a row that is true in an optional column `terminated`.

    Args:
        path: A file, or a list or dict of files. Several files, or several values in an
            `idoutcome` column, are alternative configurations, aligned by label. A file is
            delimited text, unless its name ends in .gz, .xlsx or .parquet.
        discount: γ in [0, 1]. At 1, the problem has terminal states: those that such rows lead to,
            and those that no row leaves, or only for themselves with no reward.
        policy: The current policy: probabilities `[S, A]`, an action number for each state, or
            a file for `read_policy`. By default uniform over the available actions.
        initial: The start distribution: `[S]`, or a file with columns state and probability.
            By default uniform.
        coordinates: `[S]` for a line metric or `[S, dimension]` for a Euclidean one, or a file
            with a state column and a column for each coordinate. By default the metric is discrete.
        weights: The current mixture of the alternatives, as a list or by name. By default all
            weight is on the first.
        columns: The heading for each role that has one of its own, as for `read_log`.
    """
    files = named("path", path, table_name)
    wanted = Wanted([*COLUMNS, "reward"], ["config"], costs=True).naming(columns, ["terminated"])
    sources, costs = [], True
    for name, file in files.items():
        sheet = read_sheet(file, wanted)
        costs &= sheet.costs
        transitions, states, actions = indexed(sheet)
        entries = entries_in(sheet, transitions)
        check_wildcards(sheet, entries["probability"].to_numpy(), may_start=initial is not None)
        sources += sources_in(sheet, entries, states, actions, name, qualify=len(files) > 1)
    own = None
    if any("ends" in source.entries for source in sources):
        sources = with_common_labels([_with_flags(source) for source in sources])
        own = len(sources[0].states)
        sources = with_episode_ends(sources).sources
    return build(
        sources,
        discount,
        policy=policy,
        initial=initial,
        coordinates=coordinates,
        weights=weights,
        own=own,
        costs=costs,
    )


def _with_flags(source: Source) -> Source:
    """Beside a table with a `terminated` column, one without it never ends an episode."""
    ends = source.entries.get("ends", False)
    return dataclasses.replace(source, entries=source.entries.assign(ends=ends))


def entries_in(sheet: Sheet, transitions: Sequence[np.ndarray]) -> pd.DataFrame:
    """Without a reward column, rewards are NaN. A `terminated` column becomes `ends`."""
    sheet, ends = take_terminated(sheet)
    warn_of_unused_columns(sheet)
    numbers = read_numbers(sheet, sheet.cells.filter(["probability", "reward"]))
    reward = numbers[:, 1] if "reward" in sheet.cells else np.nan
    entries = entry_table(*transitions, numbers[:, 0], reward, row=sheet.cells.index)
    return entries if ends is None else entries.assign(ends=ends)


def sources_in(
    sheet: Sheet,
    entries: pd.DataFrame,
    states: tuple[str, ...],
    actions: tuple[str, ...],
    name: str,
    *,
    qualify: bool = False,
) -> list[Source]:
    """One source for each outcome."""
    if "config" not in sheet.cells:
        return [Source(name, sheet.origin, states, actions, entries)]
    groups = dict(iter(entries.groupby(sheet.labels("config").to_numpy(), sort=False)))
    prefix = f"{name}/" if qualify else ""
    return [
        Source(prefix + key, f"{sheet.origin}, outcome {key!r}", states, actions, groups[key])
        for key in ordered(map(str, groups))
    ]


def indexed(sheet: Sheet) -> tuple[list[np.ndarray], tuple[str, ...], tuple[str, ...]]:
    """The state, action and next state of each row as indices, and the labels that they index."""
    state, action, following = (_distinct(sheet.labels(column)) for column in COLUMNS[:3])
    _check_dead_ends(sheet, state, following)
    _warn_of_disabled_rows(sheet, state, following)
    states, actions = ordered([*state, *following]), ordered(action)
    warn_of_lookalikes(sheet, "states", states)
    warn_of_lookalikes(sheet, "actions", actions)
    columns = zip(COLUMNS, [state, action, following], [states, actions, states], strict=False)
    indices = [
        positions(distinct, labels)[pd.factorize(sheet.labels(column))[0]]
        for column, distinct, labels in columns
    ]
    return indices, states, actions


def _distinct(cells: pd.Series) -> pd.Series:
    """Each label at the row where it first appears."""
    return cells.drop_duplicates().map(composed).astype(object)


def _check_dead_ends(sheet: Sheet, state: pd.Series, following: pd.Series) -> None:
    """A dead end named 1.0 beside a state named 1 is more likely a slip than a second state."""
    dead_ends = following[~following.isin(state)]
    alike = {comparable_form(label): label for label in state} if len(dead_ends) else {}
    for row, label in dead_ends.items():
        if (twin := alike.get(comparable_form(label))) is not None:
            raise sheet.error(
                row,
                f"no row leaves the next state {label!r}, which looks like {twin!r}. "
                "Spell them alike, or give it a row if it is a state of its own.",
            )


def _warn_of_disabled_rows(sheet: Sheet, state: pd.Series, following: pd.Series) -> None:
    """A # in front of a complete row does not make it a comment, though it may be meant to."""
    known = {*state, *following}
    for row, label in state[~state.isin(following)].items():
        if label.startswith("#") and (label.startswith("# ") or label.lstrip("# ") in known):
            warn(
                f"{sheet.origin}, row {row}: {label!r} is read as a state, since its row is "
                "complete. If the row is meant as a comment, delete it."
            )
            return

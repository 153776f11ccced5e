"""The entries of a table of counts or limits, checked, and with its episodes brought to an end."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import listing, warn
from confbound.io.assembly import (
    ROW,
    TRANSITION,
    Source,
    entry_table,
    is_undiscounted,
    with_terminal_states,
)
from confbound.io.logs import is_log
from confbound.io.sheets import (
    Names,
    Sheet,
    Wanted,
    check_wildcards,
    columns_in,
    read_numbers,
    read_sheet,
    table_name,
    take_terminated,
    warn_of_unused_columns,
)
from confbound.io.tables._csv import indexed
from confbound.numerics import SUM_TOLERANCE

_REQUIRED = ("state", "action", "next state", "reward")
_AMOUNTS = ("count", "lower", "upper")


class Loaded(NamedTuple):
    """A source, how many of its states are the table's own, and which of them all are terminal.

    The entries have the table's amounts, and `added` marks those that are not from the table. Their
    probabilities are positive wherever the world's can be, since that decides where episodes end.
    """

    source: Source
    own: int
    terminal: np.ndarray
    costs: bool


def uncertain_columns(path: FilePath, names: Names = None) -> list[str]:
    """The columns that a transition table has in place of probabilities, if any."""
    columns = columns_in(
        path,
        Wanted(_REQUIRED, ["probability", *_AMOUNTS], costs=True).naming(
            names, ["config", "terminated"]
        ),
    )
    amounts = [name for name in _AMOUNTS if name in columns and "probability" not in columns]
    return amounts if amounts and not is_log(path, names) else []


def uncertain_source(path: FilePath, discount: Any, names: Names, *, has_start: bool) -> Loaded:
    wanted = Wanted(_REQUIRED, [*_AMOUNTS, "config"], costs=True).naming(names, ["terminated"])
    sheet = read_sheet(path, wanted)
    amounts = _amounts(sheet)
    transitions, states, actions = indexed(sheet)
    sheet, ends = take_terminated(sheet)
    warn_of_unused_columns(sheet)
    reward, *columns = read_numbers(sheet, sheet.cells[["reward", *amounts]]).T
    entries = entry_table(
        *transitions,
        0.0,
        reward,
        row=sheet.cells.index,
        ends=False if ends is None else ends,
        **dict(zip(amounts, columns, strict=True)),
    )
    source = Source(table_name(path), sheet.origin, states, actions, entries)
    probability = _uniform(source) if "count" in amounts else _between_limits(source)
    check_wildcards(sheet, probability, may_start=has_start)
    _check_dead_ends(source)
    if "count" in amounts and not has_start:
        _warn_of_strays(source)
    source = dataclasses.replace(source, entries=entries.assign(probability=probability))
    (source,), terminal = with_terminal_states([source], infer=is_undiscounted(discount))
    added = source.entries["row"].isna()
    entries = source.entries.assign(added=added).fillna(dict.fromkeys(amounts, 1.0))
    source = dataclasses.replace(source, entries=entries)
    _check_one_reward(source)
    return Loaded(source, len(states), terminal, sheet.costs)


def _amounts(sheet: Sheet) -> list[str]:
    amounts = [name for name in _AMOUNTS if name in sheet.cells]
    if amounts not in (["count"], ["lower", "upper"]):
        raise ValueError(
            f"{sheet.origin}: there must be either a column 'count', or both 'lower' and 'upper', "
            f"among {listing([*sheet.headings.values(), *sheet.others])}."
        )
    if "config" in sheet.cells:
        raise ValueError(
            f"{sheet.origin}: the column {sheet.headings['config']!r} names alternatives, but "
            "counts and limits describe one configuration. Give each a table of its own."
        )
    return amounts


def _uniform(source: Source) -> np.ndarray:
    count = source.entries["count"]
    _refuse(source, (count < 0) | (count % 1 != 0), "the count must be 0, 1, 2 and so on.")
    return 1 / source.entries.groupby(ROW)["count"].transform("size").to_numpy()


def _between_limits(source: Source) -> np.ndarray:
    """Each probability of a row is the same share of the way from its lower to its upper limit."""
    entries = source.entries
    lower, upper = entries["lower"], entries["upper"]
    outside = (lower < 0) | (upper > 1)
    _refuse(source, outside, "limits must be from 0 to 1. Write percentages with a % sign.")
    _refuse(source, lower > upper, "the lower limit is above the upper one.")
    least = entries.groupby(ROW)["lower"].transform("sum")
    most = entries.groupby(ROW)["upper"].transform("sum")
    _refuse(source, least > 1 + SUM_TOLERANCE / 2, "the lower limits sum to more than 1.")
    _refuse(source, most < 1 - SUM_TOLERANCE / 2, "the upper limits sum to less than 1.")
    share = ((1 - least) / (most - least)).fillna(0).clip(0, 1)
    return (lower + share * (upper - lower)).to_numpy()


def _check_dead_ends(source: Source) -> None:
    """To take a state that was never seen to be left as absorbing would be a guess."""
    entries = source.entries
    _refuse(
        source,
        ~entries["ends"] & ~entries["next_state"].isin(entries["state"]),
        "no row leaves its next state. If the episode ends there, say so in a column 'terminated'. "
        "Otherwise give that state rows, whose counts may be 0.",
    )


def _warn_of_strays(source: Source) -> None:
    """A misspelt state takes counts away from the real one, and no sum gives that away."""
    entries = source.entries
    if strays := np.setdiff1d(entries["state"], entries["next_state"]).tolist():
        warn(
            f"{source.origin}: no row enters {listing(source.states[i] for i in strays)}. "
            "Check the spelling, or give `initial` if episodes start there."
        )


def _check_one_reward(source: Source) -> None:
    """Their mean would depend on the probabilities, which are not known."""
    rewards = source.entries.groupby(TRANSITION)["reward"]
    _refuse(
        source,
        source.entries["reward"] != rewards.transform("first"),
        "an earlier row pays another reward on the way to the same state, but rewards must be "
        "known. Give each outcome a next state of its own. Where episodes end, let those be "
        "states that have no rows.",
    )


def _refuse(source: Source, faulty: pd.Series, cause: str) -> None:
    if faulty.any():
        raise ValueError(f"{source.place(int(faulty.to_numpy().argmax()))}: {cause}")

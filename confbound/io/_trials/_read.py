"""A table of trials as a lab keeps it, with a row for each pair or a row for each trial.

Both layouts become one frame with a row for each trial. The rows are never sorted, since a column
such as a duration could put them in an order that depends on their outcomes. An empty outcome is
kept as NaN, for the caller to count as lost or as still to come.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from confbound.io._messages import listing
from confbound.io._tables import (
    Names,
    Sheet,
    Table,
    Wanted,
    bare,
    is_missing,
    lookalikes,
    read_sheet,
    role_finder,
    spellings,
)
from confbound.io._trials._arrangement import (
    differ,
    disorder_in,
    numbered_labels,
    refuse_confounders,
    refuse_hidden_tasks,
    rounds_of,
)
from confbound.io._trials._outcomes import could_be_outcomes, read_outcomes, refuse_other_units

_SIDES = "current", "candidate"
_OPTIONAL = "task", "pair", "trial", "date"
_SUMMARIES = "total", "totals", "sum", "mean", "average", "avg", "successrate"
_FOOT_ROWS = 4


class Trials(NamedTuple):
    """The trials of two policies, in the order of their rows.

    Attributes:
        frame: For each trial its `side` (0 is the current policy), `task`, `outcome` and `row`, and
            the `round` that it belongs to.
        names: Those of the current policy and the candidate.
        tasks: The name of each task. A table without any has one.
        rivals: The other policies in the table, or the columns that could be such.
        heading: That of the outcomes, if they have one column.
        tasks_differ: Whether the policies plainly met the tasks in different shares.
        has_pairs: Whether the table says which trials belong together.
        shares_seeds: Whether the tasks of a round share their conditions.
        are_successes: Whether the outcomes are plainly successes and failures.
        disorder: The evidence that the rows are not in the order of time, if there is any.
    """

    origin: str
    frame: pd.DataFrame
    names: tuple[str, str]
    tasks: list[str]
    rivals: list[str]
    heading: str | None
    tasks_differ: bool
    has_pairs: bool
    shares_seeds: bool
    are_successes: bool
    disorder: str | None

    def rounds(self) -> np.ndarray:
        """Returns the outcomes `[2, rounds, tasks]`, with NaN for each that is missing."""
        side, place, task = self.frame[["side", "round", "task"]].to_numpy().T
        outcomes = np.full((2, place.max() + 1, len(self.tasks)), np.nan)
        outcomes[side, place, task] = self.frame["outcome"]
        return outcomes


def read_trials(
    source: Table,
    current: str | None = None,
    candidate: str | None = None,
    *,
    limits: tuple[float, float],
    costs: bool = False,
    columns: Names = None,
    ignore: Sequence[str] = (),
) -> Trials:
    """Reads a table of trials.

    Args:
        current: The heading of the current policy's column, or its name in the column of policies.
        candidate: The same for the candidate.
        limits: The range of the outcomes. A column that leaves it is no other policy's.
        costs: Whether lower outcomes are better. They then change their sign.
        ignore: Headings that are to have no role, and are not to be checked.
    """
    named = {side: name for side, name in zip(_SIDES, (current, candidate), strict=True) if name}
    sheet = _sheet_of(source, named, dict(columns or {}))
    _refuse_summary(sheet)
    sheet = _without(sheet, ignore)
    rows = np.arange(len(sheet.cells))
    if "policy" in sheet.cells:
        policies = sheet.labels("policy").to_numpy()
        sheet.refuse(policies == "", "the policy is empty. Fill it in.")
        labels = list(pd.unique(policies))
        _refuse_lookalikes(sheet, "policies", labels)
        names = _chosen(sheet, labels, named)
        rivals = [label for label in labels if label not in names]
        is_ours = np.isin(policies, names)
        sheet, side = sheet.take(rows[is_ours]), (policies[is_ours] == names[1]).astype(int)
        rows, roles = np.arange(len(side)), ["outcome"]
    else:
        names = sheet.headings["current"], sheet.headings["candidate"]
        rivals = [str(name) for name, x in sheet.others.items() if could_be_outcomes(x, limits)]
        rows, side, roles = np.tile(rows, 2), np.repeat([0, 1], len(rows)), list(_SIDES)
    outcomes, are_successes = read_outcomes(sheet, roles)
    refuse_other_units(sheet, roles, limits, costs)
    outcomes = 0 - outcomes if costs else outcomes
    frame = pd.DataFrame({"side": side, "outcome": outcomes, "row": sheet.cells.index[rows]})
    codes, tasks = numbered_labels(sheet, "task") if "task" in sheet.cells else (0 * rows, [""])
    _refuse_lookalikes(sheet, "tasks", tasks)
    frame["task"] = codes[rows]
    refuse_confounders(sheet, frame, rows)
    refuse_hidden_tasks(sheet, frame, rows)
    frame["round"], has_pairs, shares_seeds = rounds_of(sheet, frame, rows)
    return Trials(
        origin=sheet.origin,
        frame=frame,
        names=names,
        tasks=tasks,
        rivals=rivals,
        heading=sheet.headings.get("outcome"),
        tasks_differ=differ(codes[rows], side),
        has_pairs=has_pairs or len(roles) == 2,
        shares_seeds=shares_seeds,
        are_successes=are_successes,
        disorder=disorder_in(sheet, frame, rows),
    )


def _without(sheet: Sheet, ignore: Sequence[str]) -> Sheet:
    """Drops the columns that the user has named, and the optional ones that are empty."""
    ignored = set(map(bare, ignore))
    headings = [*sheet.headings.values(), *sheet.others]
    if unknown := [name for name in ignore if bare(name) not in map(bare, headings)]:
        raise ValueError(f"{sheet.origin} has no column {listing(unknown)} to ignore.")
    for role in (role for role in _OPTIONAL if role in sheet.cells):
        if bare(sheet.headings[role]) in ignored or is_missing(sheet.cells[role]).all():
            sheet = sheet.without_role(role)
    return sheet._replace(
        others=sheet.others.loc[:, [bare(x) not in ignored for x in sheet.others]]
    )


def _sheet_of(source: Table, named: dict[str, str], columns: dict[str, object]) -> Sheet:
    """Reads the table in whichever of the two layouts its headings fit."""
    by_pair, by_trial = (Wanted(x, _OPTIONAL, of_log=True) for x in (_SIDES, ("policy", "outcome")))
    if {"policy", "outcome"} & set(map(bare, columns)):
        return read_sheet(source, by_trial.naming(columns))
    roles_in = role_finder(source)
    by_pair = by_pair.naming(named | columns)
    if set(_SIDES) <= roles_in(by_pair):
        return read_sheet(source, by_pair)
    try:
        return read_sheet(source, by_trial.naming(columns))
    except ValueError as error:
        if roles_in(by_trial) & {"policy", "outcome"}:
            raise
        raise ValueError(
            f"{error} With a column for each policy, name those two by --current and --candidate."
        ) from None


def _refuse_summary(sheet: Sheet) -> None:
    """Refuses a total or a mean at the foot of the table, which would pass for one more trial."""
    cells = sheet.cells.drop(columns=["task", "policy"], errors="ignore")
    parts = (part.tail(_FOOT_ROWS) for part in (cells, sheet.others, sheet.unnamed))
    for row, *texts in pd.concat(parts, axis=1).itertuples():
        if words := [text for text in texts if bare(text) in _SUMMARIES]:
            raise sheet.error(row, f"{words[0]!r} marks a summary. Delete the row, or that word.")


def _refuse_lookalikes(sheet: Sheet, kind: str, labels: Sequence[str]) -> None:
    """Refuses two spellings of one name, which would drop trials or give a task double weight."""
    for one, other in lookalikes(labels):
        raise ValueError(
            f"{sheet.origin}: the {kind} {one!r} and {other!r} look alike. Spell them the same, or "
            "give them names that plainly differ."
        )


def _chosen(sheet: Sheet, labels: list[str], named: dict[str, str]) -> tuple[str, str]:
    """Picks the current policy and the candidate among the policies that the table has."""
    chosen = []
    for side in _SIDES:
        others = [label for label in labels if label not in chosen]
        if side in named:
            fitting = [label for label in others if label == named[side]]
        elif side == "current":
            fitting = [label for label in others if bare(label) in spellings("current")]
        else:
            fitting = others
        if len(fitting) != 1:
            raise ValueError(
                f"{sheet.origin} has the policies {listing(labels)}. Say by --{side} which is the "
                f"{side} one."
                if others
                else f"{sheet.origin} has trials of only one policy."
            )
        chosen += fitting
    return chosen[0], chosen[1]

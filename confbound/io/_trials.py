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
    flag,
    is_missing,
    read_sheet,
    read_times,
    role_finder,
    spellings,
    with_gaps_as_zero,
)

_SIDES = "current", "candidate"
_OPTIONAL = "task", "pair", "trial", "date"
_SUCCESS = "success succeeded successful pass passed ok win won"
_FAILURE = "failure fail failed loss lost ✗ ✘"
_SUMMARIES = "total", "totals", "sum", "mean", "average", "avg", "successrate"
_FOOT_ROWS = 4
_WORDS = dict.fromkeys(_SUCCESS.split(), True) | dict.fromkeys(_FAILURE.split(), False)


class Trials(NamedTuple):
    """The trials of two policies, in the order of their rows.

    Attributes:
        frame: For each trial its `side` (0 is the current policy), `task`, `outcome` and `row`, and
            the `round` that it belongs to.
        names: Those of the current policy and the candidate.
        tasks: The name of each task. A table without any has one.
        candidates: How many policies the table has besides the current one.
        has_pairs: Whether the table says which trials belong together.
        shares_seeds: Whether the tasks of a round share their conditions.
        are_successes: Whether the outcomes are plainly successes and failures.
        disorder: The evidence that the rows are not in the order of time, if there is any.
    """

    origin: str
    frame: pd.DataFrame
    names: tuple[str, str]
    tasks: list[str]
    candidates: int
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
    columns: Names = None,
    ignore: Sequence[str] = (),
) -> Trials:
    """Reads a table of trials.

    Args:
        current: The heading of the current policy's column, or its name in the column of policies.
        candidate: The same for the candidate.
        ignore: Headings that are to have no role.
    """
    named = {side: name for side, name in zip(_SIDES, (current, candidate), strict=True) if name}
    sheet = _sheet_of(source, named, dict(columns or {}))
    _refuse_summary(sheet)
    for role in _OPTIONAL:
        if role not in sheet.cells:
            continue
        if bare(sheet.headings[role]) in map(bare, ignore) or is_missing(sheet.cells[role]).all():
            sheet = sheet.without_role(role)
    rows = np.arange(len(sheet.cells))
    if "policy" in sheet.cells:
        policies = sheet.labels("policy").to_numpy()
        sheet.refuse(policies == "", "the policy is empty. Fill it in.")
        labels = list(pd.unique(policies))
        sheet.warn_of_lookalikes("policies", labels)
        names, candidates = _chosen(sheet, labels, named), len(labels) - 1
        is_ours = np.isin(policies, names)
        sheet, side = sheet.take(rows[is_ours]), (policies[is_ours] == names[1]).astype(int)
        rows, roles = np.arange(len(side)), ["outcome"]
    else:
        names, candidates = (sheet.headings["current"], sheet.headings["candidate"]), 1
        rows, side, roles = np.tile(rows, 2), np.repeat([0, 1], len(rows)), list(_SIDES)
    outcomes, are_successes = _outcomes(sheet, roles)
    frame = pd.DataFrame({"side": side, "outcome": outcomes, "row": sheet.cells.index[rows]})
    codes, tasks = _codes(sheet, "task") if "task" in sheet.cells else (0 * rows, [""])
    sheet.warn_of_lookalikes("tasks", tasks)
    frame["task"] = codes[rows]
    frame["round"], has_pairs, shares_seeds = _rounds(sheet, frame, rows)
    kind = candidates, has_pairs or len(roles) == 2, shares_seeds, are_successes
    return Trials(sheet.origin, frame, names, tasks, *kind, _disorder(sheet, frame, rows))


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


def _outcomes(sheet: Sheet, roles: Sequence[str]) -> tuple[np.ndarray, bool]:
    """Reads these columns end to end, and says whether they hold successes and failures.

    Words show that. Zeros and ones do only under a heading such as `success`, since they might
    also be scores of which no larger one has been seen yet.
    """
    is_empty = np.concatenate([is_missing(sheet.cells[role]) for role in roles])
    cells = pd.concat([sheet.labels(role) for role in roles]).mask(is_empty, "")
    codes, labels = pd.factorize(cells)
    # A lone dash could be a failure or a trial that was not run, so it is no flag here.
    flags = [_WORDS.get(x.casefold(), None if x == "-" else flag(x)) for x in labels]
    if None not in flags:
        has_words = any(label and not label[0].isdecimal() for label in labels)
        is_declared = all("succe" in bare(sheet.headings[role]) for role in roles)
        return np.where(is_empty, np.nan, np.array(flags, float)[codes]), has_words or is_declared
    if any(known and not label[:1].isdecimal() for known, label in zip(flags, labels, strict=True)):
        stranger = labels[flags.index(None)]
        row = cells.index[(cells == stranger).to_numpy().argmax()]
        raise sheet.error(
            row,
            f"{stranger!r} is neither a success nor a failure. Write one of those, or leave the "
            "cell empty if the trial was lost.",
        )
    filled = sheet.cells.assign(**{role: with_gaps_as_zero(sheet.cells[role]) for role in roles})
    numbers = sheet._replace(cells=filled).numbers(*roles).ravel()
    return np.where(is_empty, np.nan, numbers), False


def _codes(sheet: Sheet, role: str) -> tuple[np.ndarray, list[str]]:
    """Numbers the labels of a column in the order of their first rows, and refuses a gap."""
    heading = sheet.headings[role]
    cause = f"the {heading} is empty. Fill it in, or give --ignore {heading}."
    sheet.refuse(is_missing(sheet.cells[role]), cause)
    codes, labels = pd.factorize(sheet.categorical(role))
    return codes, list(labels)


def _rounds(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> tuple[np.ndarray, bool, bool]:
    """Numbers each task's pairs from 0, and says whether the sides and the tasks share seeds.

    Without a column of pairs or seeds, each policy's n-th trial goes with the other's n-th.
    """
    in_turn = frame.groupby(["side", "task"]).cumcount().to_numpy()
    if "pair" not in sheet.cells:
        return in_turn, False, False
    frame = frame.assign(pair=_codes(sheet, "pair")[0][rows])
    if (is_repeat := frame.duplicated(["side", "task", "pair"])).any():
        heading = sheet.headings["pair"]
        raise sheet.error(
            frame["row"].to_numpy()[is_repeat.argmax()],
            f"this {heading} has been tried before, so the trials may not be independent. If they "
            f"are, give --ignore {heading}. If these are fixed conditions that take turns, give "
            f"--column task={heading}.",
        )
    # Seeds that are drawn at random may meet now and then, so sharing must be the rule.
    if frame.duplicated(["side", "pair"], keep=False).mean() > 0.5:
        return frame["pair"].to_numpy(), True, True
    if frame.duplicated(["task", "pair"], keep=False).mean() <= 0.5:
        return in_turn, False, False
    first_row = frame.groupby(["task", "pair"])["row"].transform("min")
    return first_row.groupby(frame["task"]).rank(method="dense").to_numpy(int) - 1, True, False


def _disorder(sheet: Sheet, frame: pd.DataFrame, rows: np.ndarray) -> str | None:
    """Looks for a date or a trial's number that is before that of the policy's previous row."""
    for role in (x for x in ("trial", "date") if x in sheet.cells):
        try:
            times, _ = read_times(sheet, role)
        except ValueError:
            # Such a column is no more than a note.
            continue
        ranks = pd.Series(np.unique(times, return_inverse=True)[1][rows])
        if (is_earlier := ranks.groupby([frame["side"], frame["task"]]).diff() < 0).any():
            row, heading = frame["row"].to_numpy()[is_earlier.argmax()], sheet.headings[role]
            return (
                f"{sheet.origin}, row {row}: the {heading} is earlier than in a row above. Put the "
                f"rows in the order of the trials, or give --ignore {heading} if they are."
            )
    return None

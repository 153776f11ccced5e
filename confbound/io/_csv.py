"""Transition tables in files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from confbound.io._alternatives import with_common_labels
from confbound.io._build import Options, build
from confbound.io._cells import (
    by_distinct,
    comparable_form,
    composed,
    lookalikes,
    ordered,
    positions,
)
from confbound.io._episodes import with_episode_ends
from confbound.io._headings import AMOUNTS, Names, Wanted
from confbound.io._rows import Table, read_sheet, table_name
from confbound.io._sheet import Sheet, no_wildcard
from confbound.io._source import Source, check_dead_ends, entry_table, named
from confbound.io._unused import check_unused
from confbound.model import Problem

COLUMNS = ("state", "action", "next state", "probability")


def read_csv(
    path: Table | Sequence[Table] | Mapping[str, Table],
    discount: float,
    *,
    policy: Any = None,
    initial: Any = None,
    coordinates: Any = None,
    weights: Any = None,
    columns: Names = None,
    average: bool = False,
    ignore: Sequence[str] = (),
) -> Problem:
    """Reads a problem from a table of transitions.

    The columns are state, action, next state, probability, and reward or cost. Nothing is earned
    after a row that is true in an optional column `terminated`. The next state of every other row
    must have rows of its own. Rows for one transition that pay differently are separate outcomes.

    Args:
        path: A file or a DataFrame, or a list or dict of them. Several tables, or several values in
            a `config` column, are alternative configurations, aligned by label. A file is delimited
            text, unless its name ends in .gz, .xlsx or .parquet.
        discount: γ in [0, 1]. At 1, episodes end in the states that terminated rows lead to, and
            in those that are never left and pay nothing.
        policy: The current policy: probabilities `[S, A]`, an action's position for each state, or
            a file for `read_policy`. By default uniform over the available actions.
        initial: The start distribution: `[S]`, or a file with columns state and probability.
            By default uniform.
        coordinates: `[S]` for a line metric or `[S, dimension]` for a Euclidean one, or a file
            with a state column and a column for each coordinate. By default the metric is discrete.
        weights: The current mixture of the alternatives, as a list or by name. By default all
            weight is on the first.
        columns: The heading for each role that has one of its own, such as `{"state": "age"}`.
            A label that is made of several columns takes a list of headings.
        average: Whether the return is the long-run reward for each step. The discount must be 1.
            An episode that ends is followed at once by a new one, from `initial`.
        ignore: The headings of columns that do not count, though they look as if they might, such
            as a cost beside the reward.

    Returns:
        A `Problem` whose policy can change, and with alternatives, their mixture too. Costs become
        negative rewards, and set its `costs`.

    Examples:
        >>> from pathlib import Path
        >>> import confbound as cb
        >>> _ = Path("machine.csv").write_text('''state,action,next state,probability,reward
        ... new,run,new,0.9,100
        ... new,run,worn,0.1,100
        ... worn,run,worn,1,60
        ... worn,service,new,1,-30
        ... ''')
        >>> problem = cb.io.read_csv("machine.csv", 0.9)
        >>> problem.state_labels, problem.action_labels
        (('new', 'worn'), ('run', 'service'))
        >>> problem.pair.policy.tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    files = named("path", path, lambda table: table_name(table, for_frames=""))
    wanted = Wanted([*COLUMNS, "reward"], ["config"], costs=True).naming(columns, ["terminated"])
    sources = []
    for name, file in files.items():
        sheet = read_sheet(file, wanted, frame_name=name if len(files) > 1 else None)
        source = source_in(sheet, name, ignore)
        check_wildcards(sheet, source.entries["probability"].to_numpy())
        _check_lookalike_states(sheet, source)
        sources += by_config(sheet, source, f"{name}/" if len(files) > 1 else "")
    for source in sources:
        check_dead_ends(source)
    if not average and any("ends" in source.entries for source in sources):
        sources = with_episode_ends(with_common_labels(sources))
    return build(sources, discount, Options(policy, initial, coordinates, weights, average))


def entries_in(
    sheet: Sheet, transitions: Sequence[np.ndarray], ignore: Sequence[str]
) -> pd.DataFrame:
    """A probability or reward that the table lacks is NaN. A `terminated` column becomes `ends`."""
    sheet, ends = sheet.take_terminated()
    check_unused(sheet, ignore)
    amounts = [name for name in sheet.cells if name in ("probability", "reward", *AMOUNTS)]
    numbers = dict(zip(amounts, sheet.numbers(*amounts), strict=True))
    entries = entry_table(*transitions, np.nan, np.nan, row=sheet.cells.index).assign(**numbers)
    if "probability" in amounts:
        entries["decimals"] = sheet.decimals("probability")
    return entries if ends is None else entries.assign(ends=ends)


def by_config(sheet: Sheet, whole: Source, prefix: str = "") -> list[Source]:
    """One source for each value in the column that names alternatives."""
    if "config" not in sheet.cells:
        return [whole]
    groups = dict(iter(whole.entries.groupby(sheet.labels("config").to_numpy(), sort=False)))
    return [
        whole._replace(name=prefix + x, origin=f"{sheet.origin}, outcome {x!r}", entries=groups[x])
        for x in ordered(map(str, groups))
    ]


def source_in(sheet: Sheet, name: str, ignore: Sequence[str]) -> Source:
    """The whole table, in the labels that it has."""
    written = [sheet.labels(column) for column in COLUMNS[:3]]
    cells = [by_distinct(column, lambda labels: labels.map(composed)) for column in written]
    # Each label at the row where it first appears.
    state, action, following = (column.drop_duplicates() for column in cells)
    _check_lookalike_dead_ends(sheet, state, following)
    _check_no_disabled_rows(sheet, state, following)
    states, actions = ordered([*state, *following]), ordered(action)
    entries = entries_in(sheet, list(map(positions, cells, [states, actions, states])), ignore)
    return Source(name, sheet.origin, states, actions, entries, costs=sheet.costs)


def _check_lookalike_dead_ends(sheet: Sheet, state: pd.Series, following: pd.Series) -> None:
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


def _check_lookalike_states(sheet: Sheet, source: Source) -> None:
    """Two spellings of one state would divide its actions between them, and no sum shows that.

    Labels that look alike are two states if both have rows for some action. A misspelt action
    either upsets a sum or changes no return.
    """
    entries = source.entries
    for pair in lookalikes(source.states):
        one, other = (entries["action"][entries["state"] == source.states.index(x)] for x in pair)
        if not one.empty and not other.empty and not one.isin(other).any():
            raise ValueError(
                f"{sheet.origin}: the states {pair[0]!r} and {pair[1]!r} look alike, and have no "
                "action in common. Spell them alike, or rename one if they are two states."
            )
    sheet.warn_of_lookalikes("states", source.states)
    sheet.warn_of_lookalikes("actions", source.actions)


def _check_no_disabled_rows(sheet: Sheet, state: pd.Series, following: pd.Series) -> None:
    """A # in front of a complete row does not make it a comment, though it may be meant to."""
    known = {*state, *following}
    for row, label in state[~state.isin(following)].items():
        if label.startswith("#") and (label.startswith("# ") or label.lstrip("# ") in known):
            raise sheet.error(
                row,
                f"{label!r} could start a comment, or be a state that no row enters. Delete the "
                "row if it is a comment, and otherwise rename the state.",
            )


def check_wildcards(sheet: Sheet, probability: np.ndarray) -> None:
    """Refuses what looks like a wildcard of R's packages."""
    rows = pd.DataFrame({name: sheet.labels(name) for name in ("state", "action", "next state")})
    from_r = sheet.words["state"] == "startstate"
    for wildcard in ["*", "NA"] if from_r else ["*"]:
        marked = rows == wildcard
        if not marked.any(axis=None):
            continue
        if not _has_other_symbols(rows["state"], wildcard):
            _check_state(sheet, marked, wildcard)
        if not _has_other_symbols(rows["action"], wildcard):
            _check_action(sheet, rows, marked["action"], wildcard)
        _check_next_state(sheet, rows.assign(probability=probability), wildcard)


def _has_other_symbols(labels: pd.Series, wildcard: str) -> bool:
    """Beside + or **, a star is a label like them."""
    others = set(labels.unique()) - {wildcard, "*"}
    return any(not any(map(str.isalnum, label)) for label in others)


def _check_state(sheet: Sheet, marked: pd.DataFrame, wildcard: str) -> None:
    if not (marked["next state"] & ~marked["state"]).any():
        sheet.refuse(
            marked["state"],
            f"no row enters the state {wildcard!r}. {no_wildcard(wildcard, 'state')} If it is a "
            "state of its own, rename it, or list a transition into it with probability 0.",
        )


def _check_action(sheet: Sheet, rows: pd.DataFrame, marked: pd.Series, wildcard: str) -> None:
    """Where it is the state's only action, both readings give the same values."""
    sheet.refuse(
        marked & rows["state"].isin(rows.loc[~marked, "state"]),
        f"{no_wildcard(wildcard, 'action')} If it is an action of its own, rename it.",
    )


def _check_next_state(sheet: Sheet, rows: pd.DataFrame, wildcard: str) -> None:
    """A probability that is meant for every next state leaves its row short of 1."""
    outcome = [sheet.labels("config")] if "config" in sheet.cells else []
    sums = rows.groupby(["state", "action", *outcome])["probability"].transform("sum")
    if (short := (rows["next state"] == wildcard) & (sums < 0.98)).any():
        cause = f"the probabilities sum to {sums[short].iloc[0]:g}, not 1."
        raise sheet.error(short.idxmax(), f"{cause} {no_wildcard(wildcard, 'state')}")

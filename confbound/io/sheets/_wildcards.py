"""Labels that R's packages use for "every state" or "every action". We do not expand them."""

import numpy as np
import pandas as pd

from confbound.io._messages import warn
from confbound.io.sheets._sheet import Sheet


def no_wildcard(label: str, column: str) -> str:
    kind = "action" if column == "action" else "state"
    return f'{label!r} does not stand for "every {kind}" here: write a row for each {kind}.'


def check_wildcards(sheet: Sheet, probability: np.ndarray, *, may_start: bool) -> None:
    """Refuses what looks like a wildcard in a transition table, or warns if it may be a label.

    Args:
        may_start: Whether the user gave a start, which may lie in a state that no row enters.
    """
    rows = pd.DataFrame({name: sheet.labels(name) for name in ("state", "action", "next state")})
    from_r = sheet.words["state"] == "startstate"
    for wildcard in ["*", "NA"] if from_r else ["*"]:
        marked = rows == wildcard
        if not marked.any(axis=None):
            continue
        if not _has_other_symbols(rows["state"], wildcard):
            _check_state(sheet, marked, wildcard, may_start)
        if not _has_other_symbols(rows["action"], wildcard):
            _check_action(sheet, rows, marked["action"], wildcard)
        _check_next_state(sheet, rows.assign(probability=probability), marked, wildcard)


def _has_other_symbols(labels: pd.Series, wildcard: str) -> bool:
    """Beside + or **, a star is a label like them."""
    others = set(labels.unique()) - {wildcard, "*"}
    return any(not any(map(str.isalnum, label)) for label in others)


def _check_state(sheet: Sheet, marked: pd.DataFrame, wildcard: str, may_start: bool) -> None:
    entered = (marked["next state"] & ~marked["state"]).any()
    if entered or not marked["state"].any():
        return
    refusal = sheet.error(
        marked["state"].idxmax(),
        f"no row enters the state {wildcard!r}. {no_wildcard(wildcard, 'state')} If it is a state "
        "of its own, rename it, or list a transition into it with probability 0.",
    )
    if not may_start:
        raise refusal
    warn(str(refusal))


def _check_action(sheet: Sheet, rows: pd.DataFrame, marked: pd.Series, wildcard: str) -> None:
    """Where it is the state's only action, both readings give the same values."""
    if (beside := marked & rows["state"].isin(rows.loc[~marked, "state"])).any():
        warn(
            f"{sheet.origin}, row {beside.idxmax()}: {wildcard!r} is read as an action of its own. "
            f"{no_wildcard(wildcard, 'action')}"
        )


def _check_next_state(
    sheet: Sheet, rows: pd.DataFrame, marked: pd.DataFrame, wildcard: str
) -> None:
    """A probability that is meant for every next state leaves its row short of 1."""
    outcome = [sheet.labels("config")] if "config" in sheet.cells else []
    sums = rows.groupby(["state", "action", *outcome])["probability"].transform("sum")
    if (short := marked["next state"] & (sums < 0.98)).any():
        raise sheet.error(
            short.idxmax(),
            f"the probabilities sum to {sums[short].iloc[0]:g}, not 1. "
            f"{no_wildcard(wildcard, 'state')}",
        )

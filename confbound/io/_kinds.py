"""Tells from its headings what kind of table a file holds, so a command can pick its reader."""

from collections.abc import Callable
from typing import Literal

from confbound.io._logs import DECISIONS, LOG, ONLY_IF_NAMED, PROPENSITY
from confbound.io._messages import shown
from confbound.io._models import UNCERTAIN_COLUMNS
from confbound.io._tables import AMOUNTS, ORDER, FilePath, Names, Wanted, listed, role_finder

_Roles = Callable[[Wanted], set[str]]


def kind_of_table(
    path: FilePath, columns: Names = None, *, has_features: bool = False
) -> Literal["decisions", "log", "counts", "limits", "probabilities"]:
    """Says whether a table is a log with features, a log of states, or which kind of model.

    Args:
        has_features: Whether the user has given features or a design, as only the first kind has.
    """
    roles = role_finder(path)
    _require_known_headings(path, roles, columns)
    if has_features or _is_decisions(roles, columns):
        return "decisions"
    if _is_log(roles, columns):
        return "log"
    optional = ["probability", *AMOUNTS, "config", "terminated"]
    found = roles(Wanted(UNCERTAIN_COLUMNS, optional, costs=True).naming(columns))
    if "probability" in found or found.isdisjoint(AMOUNTS):
        return "probabilities"
    return "counts" if "count" in found else "limits"


def _is_decisions(roles: _Roles, columns: Names) -> bool:
    """Says whether a table has propensities, and is neither a model nor a log of states.

    `roles(wanted)` gives the wanted roles that the table has columns for. Several headings for
    `probability` can only be a propensity for each action.
    """
    if len(listed((columns or {}).get("probability", []))) > 1:
        return True
    of_other_kinds = "state", "next state", "config", *AMOUNTS
    wanted = DECISIONS._replace(optional=(*DECISIONS.optional, *of_other_kinds))
    found = roles(wanted.naming(columns, ONLY_IF_NAMED))
    if PROPENSITY not in found:
        return False
    # A model may call its states `from` and `to`, which a log's vocabulary would miss.
    return (found | roles(Wanted(["state"], ["next state"]))).isdisjoint(["state", "next state"])


def _is_log(roles: _Roles, columns: Names) -> bool:
    """Says whether the headings are more like those of a log than those of a transition table.

    `roles(wanted)` gives the wanted roles that the table has columns for.
    """
    wanted = LOG._replace(optional=(*LOG.optional, "probability", *AMOUNTS))
    found = roles(wanted.naming(columns, ["environment"]))
    is_summary = "count" in found or {"lower", "upper"} <= found
    if is_summary and found.isdisjoint(ORDER):
        return False
    # One required column may be missing, so that the log's reader can say which.
    return "probability" not in found and len(found.intersection(LOG.required)) >= 2


def _require_known_headings(path: FilePath, roles: _Roles, columns: Names) -> None:
    """Raises if the headings do not even say what kind of table this is."""
    telling = Wanted(
        ["state", "action", "reward"], ["next state", "action probability"], costs=True
    )
    found = (roles(telling._replace(of_log=x)) for x in (False, True))
    # One heading says too little, and may even be a cell of data such as "S".
    if len(columns or {}) + max(map(len, found)) < 2:
        raise ValueError(
            f"{shown(path)}: its headings do not say what kind of table it is. Give each column's "
            "role, as in --column state=stock --column action=order --column reward=profit. A "
            "model also has a 'next state' and a 'probability'. A log with features has no state, "
            "and the 'probability' of each row's action."
        )

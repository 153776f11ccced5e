"""Tells from its headings what kind of table a file holds, so a command can pick its reader."""

from confbound.io._logs import DECISIONS, LOG, ONLY_IF_NAMED, PROPENSITY
from confbound.io._messages import shown
from confbound.io._models import UNCERTAIN_COLUMNS
from confbound.io._tables import AMOUNTS, ORDER, FilePath, Names, Wanted, columns_in, listed


def is_decisions(path: FilePath, columns: Names) -> bool:
    """Says whether a table has propensities, and is neither a model nor a log of states."""
    if len(listed((columns or {}).get("probability", []))) > 1:
        return True
    of_other_kinds = "state", "next state", "config", *AMOUNTS
    wanted = DECISIONS._replace(optional=(*DECISIONS.optional, *of_other_kinds))
    roles = columns_in(path, wanted.naming(columns, ONLY_IF_NAMED))
    if PROPENSITY not in roles:
        return False
    # A model may call its states `from` and `to`, which a log's vocabulary would miss.
    roles_in_a_model = columns_in(path, Wanted(["state"], ["next state"]))
    return (roles | roles_in_a_model).isdisjoint(["state", "next state"])


def is_log(path: FilePath, columns: Names = None) -> bool:
    """Says whether the headings are more like those of a log than those of a transition table."""
    wanted = LOG._replace(optional=(*LOG.optional, "probability", *AMOUNTS))
    roles = columns_in(path, wanted.naming(columns, ["environment"]))
    is_summary = "count" in roles or {"lower", "upper"} <= roles
    if is_summary and roles.isdisjoint(ORDER):
        return False
    # One required column may be missing, so that the log's reader can say which.
    return "probability" not in roles and len(roles.intersection(LOG.required)) >= 2


def uncertain_columns(path: FilePath, columns: Names = None) -> list[str]:
    """Lists the columns of counts or limits that a model's table has in place of probabilities."""
    optional = ["probability", *AMOUNTS, "config", "terminated"]
    roles = columns_in(path, Wanted(UNCERTAIN_COLUMNS, optional, costs=True).naming(columns))
    amounts = [role for role in AMOUNTS if role in roles and "probability" not in roles]
    return amounts if amounts and not is_log(path, columns) else []


def require_known_headings(path: FilePath, columns: Names) -> None:
    """Raises if the headings do not even say what kind of table this is."""
    telling = Wanted(
        ["state", "action", "reward"], ["next state", "action probability"], costs=True
    )
    found = (columns_in(path, telling._replace(of_log=x)) for x in (False, True))
    # One heading says too little, and may even be a cell of data such as "S".
    if len(columns or {}) + max(map(len, found)) < 2:
        raise ValueError(
            f"{shown(path)}: its headings do not say what kind of table it is. Give each column's "
            "role, as in --column state=stock --column action=order --column reward=profit. A "
            "model also has a 'next state' and a 'probability'. A log with features has no state, "
            "and the 'probability' of each row's action."
        )

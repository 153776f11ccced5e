"""The one entry point for logs, whatever holds them."""

import os
from typing import Any

import pandas as pd

from confbound.io.logs._labels import Labels
from confbound.io.logs._minari import from_minari, is_minari
from confbound.io.logs._table import from_table
from confbound.io.sheets import Names
from confbound.logs import Log


def read_log(
    source: Any, *, states: Labels = None, actions: Labels = None, columns: Names = None
) -> Log:
    """A labelled log from a table with a row for each step, or from a Minari dataset.

    The columns are state, action and reward, and optionally next state, terminated, truncated,
    episode, time, step and config. A heading that may mean either termination or a time limit,
    such as `done`, is refused. Rows are sorted by a time that all episodes share.

    Args:
        source: A DataFrame, a Minari dataset with `Discrete` spaces, or a file. A file is
            delimited text, unless its name ends in .gz, .xlsx or .parquet.
        states, actions: All the labels in the order that arrays will follow, including any that
            the table never shows. A number n stands for the labels 0 to n − 1. By default they
            are the table's own, sorted by value if all are numbers, and otherwise as text.
        columns: The heading for each role that has one of its own, such as `{"episode": "bus",
            "cost": "spent"}`. A label that is made of several columns takes a list of headings.

    Example:
        >>> import pandas as pd
        >>> import confbound as cb
        >>> steps = {"state": ["ill", "ill"], "action": ["wait", "treat"], "reward": [0, 1]}
        >>> log = cb.io.read_log(pd.DataFrame(steps | {"terminated": [False, True]}))
        >>> log.action_labels, log.action.tolist()
        (('treat', 'wait'), [1, 0])
    """
    if isinstance(source, str | os.PathLike | pd.DataFrame):
        log = from_table(source, states, actions, columns)
        given = {"states": states, "actions": actions}
        vars(log)["inferred"] = tuple(kind for kind in given if given[kind] is None)
        return log
    if not is_minari(source):
        raise ValueError(
            "source must be the name of a file, a pandas DataFrame or a Minari dataset, not a "
            f"{type(source).__name__}."
        )
    if states is not None or actions is not None or columns is not None:
        raise ValueError(
            "columns, states and actions are for tables. A Minari dataset has its own spaces."
        )
    return from_minari(source)

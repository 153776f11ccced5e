"""The one entry point for logs, whatever holds them."""

import math
import os
from typing import Any

import numpy as np
import pandas as pd

from confbound.io._messages import warn
from confbound.io.logs._labels import Labels
from confbound.io.logs._minari import from_minari, is_minari
from confbound.io.logs._table import from_table
from confbound.io.sheets import Names
from confbound.logs import Log

# The chance below which starts that continue the episode before them are no coincidence.
_COINCIDENCE = 1e-6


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
    elif not is_minari(source):
        raise ValueError(
            "source must be the name of a file, a pandas DataFrame or a Minari dataset, not a "
            f"{type(source).__name__}."
        )
    elif states is not None or actions is not None or columns is not None:
        raise ValueError(
            "columns, states and actions are for tables. A Minari dataset has its own spaces."
        )
    else:
        log = from_minari(source)
    _warn_if_resumed(log)
    return log


def _warn_if_resumed(log: Log) -> None:
    """One trajectory that was cut into pieces has one start, however many episodes it names."""
    starts = log.state[log.step == 0]
    last_rows = np.zeros(log.episodes, int)
    np.maximum.at(last_rows, log.episode, np.arange(len(log)))
    left_off = np.where(log.terminated[last_rows], -1, log.next_state[last_rows])[:-1]
    restarts = starts[1:][left_off >= 0]
    if not np.array_equal(restarts, left_off[left_off >= 0]):
        return
    shares = np.bincount(starts) / len(starts)
    if np.log(shares[restarts]).sum() < math.log(_COINCIDENCE):
        warn(
            "Each episode of the log that was cut short is followed by one that begins where it "
            "left off. A resumed episode is not a start: give the pieces one name, and mark no "
            "truncation between them."
        )

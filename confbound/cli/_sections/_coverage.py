"""The sections of `inspect` that say how many states and actions there are, and which were seen."""

from typing import Any

import numpy as np

from confbound.cli._report import Report

_MOST_PAIRS = 10


def add_size(report: Report, labelled: Any) -> None:
    """Reports the numbers of states and actions of `labelled`, which is a problem or a log."""
    states, actions = len(labelled.state_labels), len(labelled.action_labels)
    report.fact("States", f"{states:,}", states=states)
    report.fact("Actions", f"{actions:,}", actions=actions)


def add_coverage(report: Report, labelled: Any, counts: np.ndarray, matters: np.ndarray) -> None:
    """Reports how many state-action pairs were seen, and lists those with the fewest rows.

    Args:
        labelled: The problem or log that has the labels.
        counts: The rows of each state and action, `[S, A]`.
        matters: Which pairs to consider, as booleans that broadcast to `[S, A]`.
    """
    visits = counts.sum(1)
    state, action = np.nonzero(np.broadcast_to(matters, counts.shape))
    rows = counts[state, action]
    seen = np.count_nonzero(rows)
    report.fact("Pairs seen", f"{seen:,} of {len(rows):,}", pairs=len(rows), pairs_seen=seen)
    # Among pairs with equally few rows, those of an often visited state come first.
    thinnest = [
        {
            "state": labelled.state_labels[state[pair]],
            "action": labelled.action_labels[action[pair]],
            "rows": rows[pair],
            "state_rows": visits[state[pair]],
        }
        for pair in np.lexsort([-visits[state], rows])[:_MOST_PAIRS]
    ]
    report.paragraph("The thinnest pairs:", thinnest=thinnest)
    report.table(
        ["State", "Action", ">Rows", ">Rows in the state"],
        [(x["state"], x["action"], f"{x['rows']:,}", f"{x['state_rows']:,}") for x in thinnest],
    )

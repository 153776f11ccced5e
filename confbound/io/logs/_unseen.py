"""Room in a log for states and actions that only a policy or a start distribution names."""

from collections.abc import Sequence

import numpy as np

from confbound.io._files import FilePath
from confbound.io._messages import listing, warn
from confbound.io.sheets import Sheet, Wanted, read_labelled_sheet, unseen_labels
from confbound.logs import Log


def with_labels_of(log: Log, policies: Sequence[FilePath], initial: FilePath | None) -> Log:
    """The same rows, with the policies' actions and the starting states after its own labels."""
    states = log.state_labels
    actions = log.action_labels
    if initial is not None:
        states += _unseen(read_labelled_sheet(initial, states, Wanted(["state"])), "state", states)
    for path in policies:
        sheet = read_labelled_sheet(path, states, Wanted(["state", "action"], ["probability"]))
        actions += _unseen(sheet, "action", actions)
    if (states, actions) == (log.state_labels, log.action_labels):
        return log
    return Log(
        log.state,
        log.action,
        log.reward,
        np.where(log.known_from == np.arange(len(log)), log.next_state, -1),
        log.terminated,
        log.episode,
        states=len(states),
        actions=len(actions),
        config=log.config,
        state_labels=states,
        action_labels=actions,
        config_labels=log.config_labels,
        row_numbers=log.row_numbers,
        costs=log.costs,
    )


def _unseen(sheet: Sheet, column: str, known: Sequence[str]) -> tuple[str, ...]:
    if labels := unseen_labels(sheet, column, known):
        warn(
            f"{sheet.origin}: the log never shows the {column} {listing(labels)}, so what follows "
            "it may be anything in the return range."
        )
    return labels

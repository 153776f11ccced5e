"""How often each transition was seen, from an array of counts or from the steps of a log."""

import warnings
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, Int

from confbound.model import ConfMDP, Sparse, live_states
from confbound.numerics import locate, refuse_large

_AXES = ("state", "action", "successor")


@runtime_checkable
class Steps(Protocol):
    """What is read of a `logs.Log`, whose package lies above this one."""

    @property
    def state(self) -> np.ndarray: ...
    @property
    def action(self) -> np.ndarray: ...
    @property
    def next_state(self) -> np.ndarray: ...
    @property
    def terminated(self) -> np.ndarray: ...
    @property
    def counts(self) -> np.ndarray: ...
    @property
    def state_labels(self) -> tuple[str, ...]: ...
    @property
    def action_labels(self) -> tuple[str, ...]: ...
    @property
    def inferred(self) -> tuple[str, ...]: ...


class Tally(NamedTuple):
    """Counts in the layout of a configuration.

    Attributes:
        next_state: None if the layout is dense.
        unknown: The steps of each row whose successor was not recorded.
    """

    counts: Float[np.ndarray, "S A K"]
    next_state: Int[np.ndarray, "S A K"] | None
    unknown: Float[np.ndarray, "S A"]


def tally_of_counts(mdp: ConfMDP, given: Any) -> Tally:
    states = len(mdp.initial)
    is_sparse = isinstance(given, Sparse)
    if is_sparse and given.reward is not None:
        raise ValueError("counts cannot have rewards on outcomes. Put the rewards in mdp.")
    counts = np.asarray(given.probability if is_sparse else given)
    if counts.dtype.kind not in "iuf":
        raise ValueError(f"counts must be numbers, a Sparse of them or a Log, not {counts.dtype}.")
    if counts.ndim != 3 or len(counts) != states or not (is_sparse or counts.shape[2] == states):
        raise ValueError(f"counts must be [S, A, S] with S = {states}, not {counts.shape}.")
    if (bad := ~np.isfinite(counts) | (counts < 0) | (counts != counts.round())).any():
        index, place = locate(bad, _AXES)
        raise ValueError(f"counts is {counts[index]:g}{place}, but must be 0, 1, 2 and so on.")
    next_state = _checked_successors(given.next_state, counts) if is_sparse else None
    return Tally(counts.astype(float), next_state, np.zeros(counts.shape[:2]))


def _checked_successors(given: Any, counts: np.ndarray) -> np.ndarray:
    next_state = np.asarray(given)
    states = len(counts)
    if next_state.shape != counts.shape or not np.isin(next_state, np.arange(states)).all():
        raise ValueError(f"counts.next_state must be {counts.shape}, from 0 to {states - 1}.")
    seen = np.sort(np.where(counts > 0, next_state, states), -1)
    if (again := ((np.diff(seen) == 0) & (seen[..., 1:] < states)).any(-1)).any():
        place = locate(again, _AXES[:2])[1]
        raise ValueError(f"counts has one successor in two slots{place}. Add them up in one.")
    return next_state


def tally_of_steps(mdp: ConfMDP, log: Steps, *, dense: bool) -> Tally:
    states = len(mdp.initial)
    logged_states, actions, configs = log.counts.shape
    if logged_states > states:
        raise ValueError(f"The log has {logged_states} states, but mdp has only {states}.")
    if configs > 1:
        raise ValueError(
            "The log covers several configurations, and a model is of one. Make a Log of the "
            "episodes in one of them."
        )
    _check_order(mdp, log)
    following = _successors(mdp, log)
    known = following >= 0
    row = log.state.astype(np.int64) * actions + log.action
    unknown = np.bincount(row[~known], minlength=states * actions).reshape(states, actions)
    transitions, times = np.unique(row[known] * states + following[known], return_counts=True)
    row, successor = np.divmod(transitions, states)
    slot = successor if dense else np.arange(len(row)) - np.searchsorted(row, row)
    shape = states, actions, states if dense else int(slot.max(initial=0)) + 1
    refuse_large("A table of these counts", "Group the states.", elements=int(np.prod(shape)))
    where = *np.divmod(row, actions), slot
    counts = np.zeros(shape)
    counts[where] = times
    if dense:
        return Tally(counts, None, unknown)
    next_state = np.zeros(shape, "int32")
    next_state[where] = successor
    return Tally(counts, next_state, unknown)


def _check_order(mdp: ConfMDP, log: Steps) -> None:
    """A model has no labels, so an order that only the reader chose may not be the model's."""
    for kind, labels in (("states", log.state_labels), ("actions", log.action_labels)):
        if kind not in log.inferred or labels == tuple(map(str, range(len(labels)))):
            continue
        shown = ", ".join(map(repr, labels[:5])) + ", ..." * (len(labels) > 5)
        remedy = f"Give read_log `{kind}`: all of the model's labels in its order, or their number."
        if kind == "states" and _may_skip_states(mdp, labels):
            raise ValueError(
                f"The log shows the states {shown}, and nothing says which of the "
                f"{len(mdp.initial)} in mdp they are. {remedy}"
            )
        warnings.warn(
            f"The log's {kind} {shown} are taken to be the model's 0, 1 and so on, in that order. "
            + remedy,
            stacklevel=4,
        )


def _may_skip_states(mdp: ConfMDP, labels: tuple[str, ...]) -> bool:
    """A model may add terminal states after the log's own, unless those read as its indices."""
    live = np.asarray(live_states(mdp))
    are_indices = set(labels) <= set(map(str, range(len(live))))
    return are_indices or live[len(labels) :].any()


def _successors(mdp: ConfMDP, log: Steps) -> np.ndarray:
    """A step that ends its episode leads to a terminal state. Negative where it is not known."""
    terminal = np.flatnonzero(~np.asarray(live_states(mdp)))
    astray = log.terminated & ~np.isin(log.next_state, terminal)
    if not astray.any():
        return log.next_state
    if len(terminal) != 1:
        raise ValueError(
            f"Step {astray.argmax()} of the log ends its episode, but not in a terminal state of "
            "mdp. Mark the states in which episodes end with `terminal`, or give mdp just one "
            "terminal state, after the log's own."
        )
    return np.where(astray, terminal[0], log.next_state)

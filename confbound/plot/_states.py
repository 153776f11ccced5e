"""Pictures of an evaluated pair, state by state: its values, its occupancy and its policy."""

import numpy as np
from matplotlib.axes import Axes

from confbound.plot._axes import Labels, by_state, given_or_new, probabilities
from confbound.values import Evaluation


def values(
    current: Evaluation, *, ax: Axes | None = None, state_labels: Labels = None, costs: bool = False
) -> Axes:
    """Draws the value of each state: a curve on a line metric, a map on a grid, or else bars.

    Args:
        current: The result of `evaluate`.
        ax: Where to draw. By default, on a new pyplot figure.
        state_labels: Names for up to 16 states, where they are laid out by index.
        costs: Whether the rewards are minus costs. It then draws the cost to go. For the average
            reward, it draws the bias or the relative cost.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np, confbound as cb
        >>> mdp = cb.ConfMDP(np.array([0.0, 1.0]), 0.9, np.array([1.0, 0.0]))
        >>> config = np.array([[[0.9, 0.1], [0.2, 0.8]]] * 2)
        >>> current = cb.evaluate(mdp, cb.Pair(np.full((2, 2), 0.5), config))
        >>> ax = cb.plot.values(current, state_labels=["low", "high"])
        >>> [round(float(bar.get_height()), 2) for bar in ax.patches]
        [4.05, 5.05]
    """
    _check(current, state_labels, None)
    sign, name = (-1, "cost to go") if costs else (1, "value")
    if current.mdp.average:
        name = "relative cost" if costs else "bias"
    heights = sign * np.asarray(current.v)
    return by_state(given_or_new(ax), current.mdp.state_metric, heights, name, state_labels)


def occupancy(current: Evaluation, *, ax: Axes | None = None, state_labels: Labels = None) -> Axes:
    """Draws the discounted or long-run share of time in each state, laid out as in `values`.

    Args:
        current: The result of `evaluate`.
        ax: Where to draw. By default, on a new pyplot figure.
        state_labels: Names for up to 16 states, where they are laid out by index.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np, confbound as cb
        >>> mdp = cb.ConfMDP(np.array([0.0, 1.0]), 0.9, np.array([1.0, 0.0]))
        >>> config = np.array([[[0.9, 0.1], [0.2, 0.8]]] * 2)
        >>> current = cb.evaluate(mdp, cb.Pair(np.full((2, 2), 0.5), config))
        >>> [round(float(bar.get_height()), 3) for bar in cb.plot.occupancy(current).patches]
        [0.595, 0.405]
    """
    _check(current, state_labels, None)
    shares = np.asarray(current.occupancy)
    return by_state(given_or_new(ax), current.mdp.state_metric, shares, "occupancy", state_labels)


def policy(
    current: Evaluation,
    *,
    ax: Axes | None = None,
    state_labels: Labels = None,
    action_labels: Labels = None,
) -> Axes:
    """Draws the probability of each action in each state or, on a grid, the likeliest action.

    A cell of the grid is as pale as its likeliest action is uncertain, and blank if all the
    actions are equally likely.

    Args:
        current: The result of `evaluate`.
        ax: Where to draw. By default, on a new pyplot figure.
        state_labels: Names for up to 16 states, where they are laid out by index.
        action_labels: Names for the actions.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np, confbound as cb
        >>> mdp = cb.ConfMDP(np.array([0.0, 1.0]), 0.9, np.array([1.0, 0.0]))
        >>> config = np.array([[[0.9, 0.1], [0.2, 0.8]]] * 2)
        >>> current = cb.evaluate(mdp, cb.Pair(np.full((2, 2), 0.5), config))
        >>> ax = cb.plot.policy(current, action_labels=["rest", "work"])
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['rest', 'work']
    """
    _check(current, state_labels, action_labels)
    table = np.asarray(current.pair.policy)
    actions = [str(a) for a in (range(table.shape[1]) if action_labels is None else action_labels)]
    return probabilities(given_or_new(ax), current.mdp.state_metric, table, state_labels, actions)


def _check(current: Evaluation, state_labels: Labels, action_labels: Labels) -> None:
    """Raises unless `current` is one evaluation, and any labels match its states and actions."""
    if not isinstance(current, Evaluation) or current.q.ndim != 2:
        raise ValueError("current must be the result of `evaluate` for one pair.")
    given = {"state_labels": state_labels, "action_labels": action_labels}
    for (name, labels), count in zip(given.items(), current.q.shape, strict=True):
        if labels is not None and len(labels) != count:
            raise ValueError(f"{name} must have {count} labels, not {len(labels)}.")

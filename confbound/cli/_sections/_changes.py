"""The section of `improve` that says what changed in the policy and the configuration."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

import confbound as cb
from confbound.cli._models._loaded import mixture_weights
from confbound.cli._report import Report, nearest
from confbound.model import Problem, live_states, weights
from confbound.search import Improvement

_MOST_STATES = 10
_MOST_ACTIONS = 2
_MOST_NUMBERS = 4
# A smaller change in a probability does not show in two decimals.
_VISIBLE = 0.005
_ROUNDING = 1e-15


def add_changes(report: Report, before: Problem, after: Problem, result: Improvement) -> list[str]:
    """Reports the changes on a model, and returns which of "policy" and "config" changed."""
    old, new = before.pair, after.pair
    policy_moves, config_moves = _moves(old.policy, new.policy), _moves(old.config, new.config)
    sides = {"policy": policy_moves, "config": config_moves}
    changed = [side for side, moves in sides.items() if moves.max() > _ROUNDING]
    report.paragraph(f"Changed: {' and '.join(changed) or 'nothing'}", changed=changed)
    report.record(weights=mixture_weights(after), parameters={}, gain_by_state=None)
    policy_moves *= np.asarray(live_states(after.mdp))
    gains = result.gain_by_state
    # States are listed by the gain that they bring or, if that is unknown, by how far they moved.
    ranked = np.argsort(-(policy_moves if gains is None else gains), kind="stable")
    if gains is not None:
        moved = ranked[policy_moves[ranked] > _ROUNDING]
        report.record(gain_by_state={after.state_labels[state]: gains[state] for state in moved})
    # The parameters of a family in Python are shown as they are. Those of a ready-made family are
    # logits, which mean little to a person, so its probabilities are shown instead.
    if not isinstance(after.family, cb.families.Family):
        add_parameters(report, before.params, after.params)
        return changed
    if "policy" in changed:
        moved = ranked[policy_moves[ranked] >= _VISIBLE]
        _add_policy(report, after, np.asarray(old.policy), np.asarray(new.policy), moved, gains)
    if "config" in changed:
        _add_config(report, mixture_weights(before), mixture_weights(after), config_moves)
    return changed


def add_logged_changes(
    report: Report,
    log: cb.logs.Log,
    current: np.ndarray | None,
    policy: np.ndarray,
    train_rows: int,
) -> None:
    """Reports how a policy that was chosen on a log differs from the current one.

    States whose likeliest action changes come first, and then those where the change touches most
    rows. If `current` is None, the logged frequencies of the actions stand for it.
    """
    visits = np.bincount(log.state, minlength=log.states)
    old = _frequencies(log, len(log)) if current is None else current
    moves = _moves(old, policy)
    if current is None:
        # In a state that the new policy leaves alone, it has the frequencies of the training rows.
        # Those differ a little from the whole log's, which must not count as a change.
        moves = np.minimum(moves, _moves(_frequencies(log, train_rows), policy))
    kept = old.argmax(1) == policy.argmax(1)
    ranked = np.lexsort([-visits * moves, kept])
    moved = ranked[(moves[ranked] >= _VISIBLE) & (visits[ranked] > 0)]
    report.record(changed_states=[log.state_labels[state] for state in moved])
    _add_policy(report, log, old, policy, moved, None)


def _frequencies(log: cb.logs.Log, rows: int) -> np.ndarray:
    """Returns how often each action was taken in each state, in the log's first `rows` rows."""
    counts = np.zeros((log.states, log.actions))
    np.add.at(counts, (log.state[:rows], log.action[:rows]), 1)
    return counts / np.maximum(counts.sum(1, keepdims=True), 1)


def _add_policy(
    report: Report,
    labelled: Any,
    old: np.ndarray,
    new: np.ndarray,
    moved: np.ndarray,
    gains: np.ndarray | None,
) -> None:
    """Adds a table of the policy before and after, for the first few of the states in `moved`.

    `labelled` is the problem or log that has the labels, and `gains` has each state's share of the
    gain, if that is known.
    """
    summary = f"The policy moved by {_VISIBLE} or more in {len(moved):,} of {len(old):,} states."
    if len(moved) > _MOST_STATES:
        summary += " The main changes:" if gains is None else " Those that bring the most:"
    report.paragraph(summary)
    headings = ["State", "Before", "After"]
    if gains is not None:
        headings.append(f">{report.gain.capitalize()}")
    rows = []
    for state in moved[:_MOST_STATES]:
        choices = [_in_words(policy[state], labelled.action_labels) for policy in (old, new)]
        gain = [] if gains is None else [nearest(gains[state])]
        rows.append([labelled.state_labels[state], *choices, *gain])
    report.table(headings, rows)


def _in_words(probabilities: np.ndarray, actions: tuple[str, ...]) -> str:
    """Describes one state's action probabilities briefly, by naming the likeliest actions."""
    positive = probabilities[probabilities > 0]
    if len(positive) > _MOST_ACTIONS and np.allclose(positive, positive[0]):
        return f"uniform over {len(positive)}"
    if 1 - probabilities.max() < _VISIBLE:
        return actions[probabilities.argmax()]
    likeliest = np.argsort(-probabilities, kind="stable")[:_MOST_ACTIONS]
    rest = ", ..." if 1 - probabilities[likeliest].sum() >= _VISIBLE else ""
    return ", ".join(f"{actions[a]} ({probabilities[a]:.2f})" for a in likeliest) + rest


def _add_config(
    report: Report, old: dict[str, float], new: dict[str, float], moves: np.ndarray
) -> None:
    """Reports the weights of the named configurations or, with none, how far transitions moved."""
    rows = [(name, f"{old[name]:.4f}", f"{new[name]:.4f}") for name in old]
    report.table(["Configuration", ">Weight before", ">after"], rows)
    if not rows:
        report.paragraph(
            f"The transitions moved by {_VISIBLE} or more for {(moves >= _VISIBLE).sum():,} of "
            f"{moves.size:,} states and actions, and by {nearest(moves.max())} at most."
        )


def add_parameters(report: Report, before: PyTree, after: PyTree) -> None:
    """Adds a table of each floating array among the params, before and after."""
    old, new = _named_arrays(before), _named_arrays(after)
    rows = [(name, *_before_and_after(old[name], new[name])) for name in old]
    report.table(["Parameter", "Before", "After"], rows, parameters=new)


def _named_arrays(params: PyTree) -> dict[str, np.ndarray]:
    """Returns the floating arrays of a pytree, by their dotted paths."""
    leaves = jax.tree.leaves_with_path(eqx.filter(params, eqx.is_inexact_array))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in leaves
    }


def _before_and_after(old: np.ndarray, new: np.ndarray) -> list[str]:
    """Formats a small array in full, and a large one by its size and its largest change."""
    if old.size > _MOST_NUMBERS:
        return [f"{old.size:,} numbers", f"moved by up to {nearest(np.abs(new - old).max())}"]
    return [", ".join(map(nearest, array.ravel())) for array in (old, new)]


def _moves(old: Any, new: Any) -> np.ndarray:
    """Returns the largest change of a probability in each row of a policy or a configuration.

    Both come from one family, so sparse rows have the same support and can be subtracted.
    """
    return np.abs(np.asarray(weights(new)) - np.asarray(weights(old))).max(-1)

"""The design of a randomised experiment: one probability for each action, on every row."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from confbound.numerics import SUM_TOLERANCE, as_array, concrete, is_traced
from confbound.offpolicy._episodes import Episodes
from confbound.steps import design_holds

# A rarer action's importance ratio would come near the cap at which ratios are clipped.
_RAREST = 1e-6
# Probabilities that look like a design may have been rounded to two decimals.
_ROUNDING = 0.01


def checked_design(given: Any, labels: Sequence[str] | None) -> tuple[Float[Array, " A"], Any]:
    """Converts a design, and raises if it is faulty. If it is traced, that is the second result."""
    if isinstance(given, Mapping):
        given = _in_order(given, labels)
    design = as_array("design", given)
    if design.ndim != 1 or len(design) < 2 or (labels is not None and len(labels) != len(design)):
        count = "two or more" if labels is None else len(labels)
        raise ValueError(
            f"design must have one probability for each of {count} actions, not the shape "
            f"{design.shape}."
        )
    known = concrete(design)
    values = design if known is None else known.astype(float)
    is_sound = ((values == 0) | (values >= 0.999 * _RAREST)).all() & (
        abs(values.sum() - 1) <= SUM_TOLERANCE
    )
    if known is not None and not is_sound:
        raise ValueError(
            f"design must hold the exact probabilities of the actions, each 0 or at least "
            f"{_RAREST:g}, with a sum of 1. It has {_listed(values)}. Write a third as 1/3."
        )
    return design, is_sound


def _in_order(design: Mapping[Any, Any], labels: Sequence[str] | None) -> list[Any]:
    """Lists a design that is given by label. An action that it leaves out is never drawn."""
    if labels is None:
        raise ValueError("A design by name needs action_labels. Or list it in the actions' order.")
    by_label = {str(label): chance for label, chance in design.items()}
    if strangers := by_label.keys() - set(labels):
        raise ValueError(
            f"The design has the action {min(strangers)!r}, which is not one of "
            f"{', '.join(labels):.200}. If it is spelt right and was never drawn, list it among "
            "the `actions`."
        )
    return [by_label.get(label, 0.0) for label in labels]


def _listed(values: Any) -> str:
    return f"{', '.join(f'{x:.6g}' for x in values):.200}"


def on_every_row(design: Float[Array, " A"], count: int) -> Any:
    """Returns the design as the probability of every action, in each of so many rows."""
    xp = jnp if is_traced(design) else np
    return xp.broadcast_to(xp.asarray(design), (count, len(design)))


def contradictions(design: Any, logged: Any, action: Any) -> dict[str, Any]:
    """Marks the rows whose `logged` probabilities are not the design's, under their cause.

    They may have been rounded to two decimals or more, and then alike in all rows.
    """
    xp: Any = jnp if is_traced((design, logged, action)) else np
    design, logged, action = xp.asarray(design), xp.asarray(logged), xp.asarray(action).astype(int)
    if logged.ndim == 2 and logged.shape[1] != len(design):
        raise ValueError(f"probability has {logged.shape[1]} actions, and design {len(design)}.")
    expected, earliest = design, logged[0]
    if logged.ndim == 1:
        first_rows = (action[:, None] == xp.arange(len(design))).argmax(0)
        expected, earliest = design[action], logged[first_rows][action]

    def are_equal(one: Any, other: Any) -> Any:
        return abs(one - other) <= SUM_TOLERANCE * other

    agrees = are_equal(logged, expected)
    for decimals in range(2, 9):
        is_near = abs(logged - expected) < 0.999 * 10.0**-decimals
        agrees |= is_near & are_equal(logged, logged.round(decimals))
    cause = "the logged probability is not that of the design, so one of the two is wrong"
    return {cause: ~(agrees & are_equal(logged, earliest)).reshape(len(logged), -1).all(1)}


def rows_fit(
    design: Array, action: Array, features: dict[str, np.ndarray], episodes: Episodes, time: Any
) -> Any:
    """Applies `design_holds` to rows with independent draws, and with their time as a feature.

    The time exposes a design that changed, as when a treatment is rolled out by degrees.
    """
    times = None if time is None or is_traced(time) else np.asarray(time)
    if episodes.unit is None:
        return design_holds(action, design, features | ({} if times is None else {"time": times}))
    if is_traced((action, episodes)):
        # The units' rows cannot be picked here. A certificate still tests their importance weights.
        return True
    # A unit may share one draw, so one of its first steps stands for it. That is picked at random,
    # since its rows may be sorted by their actions. Its time is the earliest of them all.
    starts = np.random.default_rng(0).permutation(np.flatnonzero(np.asarray(episodes.step) == 0))
    unit = np.asarray(episodes.unit)[starts]
    rows = np.asarray(episodes.arranged(np.arange(len(action))))[starts]
    picked = rows[np.unique(unit, return_index=True)[1]]
    features = {name: values[picked] for name, values in features.items()}
    if times is not None:
        features["time"] = np.full(len(picked), times.max())
        np.minimum.at(features["time"], np.unique(unit, return_inverse=True)[1], times[rows])
    return design_holds(np.asarray(action)[picked], design, features)


def apparent_design(action: Any, probability: Array) -> tuple[float, ...] | None:
    """Returns the design that concrete propensities look like, or None if they look like none.

    It is only a suggestion. Rows cannot show that no other observation has other propensities.
    """
    chances = np.asarray(probability)
    if chances.ndim == 2:
        design, expected = chances[0], chances[0]
    elif getattr(action, "ndim", None) == 1 and jnp.issubdtype(action.dtype, jnp.integer):
        action = np.asarray(action)
        if action.min() < 0 or action.max() >= len(action):
            return None
        design = np.zeros(action.max() + 1, chances.dtype)
        design[action] = chances
        expected = design[action]
    else:
        return None
    drawn = np.count_nonzero(design)
    is_design = drawn > 1 and abs(design.sum() - 1) <= _ROUNDING * drawn
    return tuple(design.tolist()) if is_design and (chances == expected).all() else None

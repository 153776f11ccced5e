"""The design of a randomised experiment: one probability for each action, on every row."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from confbound.numerics import SUM_TOLERANCE, as_array, concrete, is_traced

# A rarer action's importance ratio would come near the cap at which ratios are clipped.
_RAREST = 1e-6
# Logged probabilities may have been rounded to two decimals.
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
    is_sound = ((values == 0) | (values >= _RAREST)).all() & (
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


def contradictions(design: Array, logged: Any, taken: Any) -> dict[str, Any]:
    """Marks the rows whose `logged` probabilities are not the design's, under their cause.

    `taken` is the design's probability of each row's action.
    """
    xp = jnp if is_traced((design, logged, taken)) else np
    logged = xp.asarray(logged)
    if logged.ndim == 2 and logged.shape[1] != len(design):
        raise ValueError(f"probability has {logged.shape[1]} actions, and design {len(design)}.")
    gaps = abs(logged - (taken if logged.ndim == 1 else xp.asarray(design)))
    cause = "the logged probability is not that of the design, so one of the two is wrong"
    return {cause: ~(gaps <= _ROUNDING + SUM_TOLERANCE).reshape(len(logged), -1).all(1)}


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

"""The columns that hold a logging policy's propensities.

A table has either one column, for the action that was taken, or a column for each action. That of a
randomised experiment may have none, since its design stands in for them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from confbound.io._tables import Names, Sheet, action_in, comparable_form, listed, words_in
from confbound.offpolicy import Dataset
from confbound.steps import how_to_assume

_WORDS_FOR_ESTIMATED = {"fitted", "fit", "estimated", "est", "predicted", "pred", "hat"}


def propensities_by_action(columns: Names) -> tuple[dict[str, Any], dict[str, str]]:
    """Handles a `probability` that gives a column for each action.

    Returns:
        The columns with only the first of those headings in that role, and each action's heading.
        The latter is empty if there is just one column, for the action taken.
    """
    columns = dict(columns or {})
    given = columns.get("probability", [])
    if isinstance(given, Mapping):
        by_action = {str(label): str(heading) for label, heading in given.items()}
    elif len(headings := listed(given)) > 1:
        # The label is what follows the first word, as in p_call or P(call).
        by_action = {re.sub(r"^[^\W\d_]*[\W_]*", "", x).rstrip(")]") or x: x for x in headings}
    else:
        return columns, {}
    return columns | {"probability": next(iter(by_action.values()), [])}, by_action


def propensity_array(
    sheet: Sheet,
    roles: list[str],
    columns: list[np.ndarray],
    owners: list[str],
    labels: Sequence[str] | None,
) -> np.ndarray | None:
    """Returns the one column of propensities, or `[rows, actions]` in the order of the labels.

    Args:
        roles: The sheet's keys for the `columns`. If there are none, the result is None.
        owners: The action that each of several columns is for. One without a column gets 0.
    """
    if not roles:
        return None
    if owners and labels is not None:
        if strangers := set(owners) - set(labels):
            raise ValueError(
                f"{sheet.origin}: {strangers.pop()!r} has a probability, but is no action."
            )
        by_label = dict(zip(owners, columns, strict=True))
        columns = [by_label.get(label, np.zeros_like(columns[0])) for label in labels]
    array = np.stack(columns, 1) if owners else columns[0]
    # The numbers were widened on their way here, and `Dataset` must see how they were stored.
    is_half = any(sheet.cells[role].dtype == np.float16 for role in roles)
    return array.astype(np.float16) if is_half else array


def refuse_design_without_order(design: Any) -> None:
    """Raises for a list of unequal probabilities, when nothing says which action each is for."""
    if design is not None and not isinstance(design, Mapping) and len(np.unique(design)) > 1:
        raise ValueError(
            "Give design as a dict from each action's label to its probability, or give the "
            "labels of its entries as `actions`."
        )


def design_as_spelt(design: Any, labels: Sequence[str]) -> Any:
    """Respells a design's labels as the table has them, such as 0.5 for 0,50 or true for TRUE."""
    if not isinstance(design, Mapping):
        return design
    respelt = {}
    for name, chance in design.items():
        alike = [x for x in labels if comparable_form(x) == comparable_form(str(name))]
        label = alike[0] if len(alike) == 1 else str(name)
        if label in respelt:
            raise ValueError(f"The design has the action {label!r} twice.")
        respelt[label] = chance
    return respelt


def check_headings_of_propensities(sheet: Sheet, roles: list[str], data: Dataset) -> None:
    """Refuses a heading such as `p_hat` or `p_call`, as the rows may be too few to disprove it.

    The first suggests estimated propensities, and the second those of one fixed action in place of
    the action taken. `roles` are the sheet's keys for the columns of propensities.
    """
    for heading in (sheet.headings[role] for role in roles):
        if _WORDS_FOR_ESTIMATED & set(words_in(heading)):
            doubt = "were estimated. Then say fitted=True (--fitted), which gives no certificate"
        elif len(roles) == 1 and (label := action_in(heading, data.action_labels or ())):
            doubt = f"are those of the action {label!r} in every row. Then give a column for each"
        else:
            continue
        raise ValueError(
            f"{sheet.origin}: the heading {heading!r} suggests that the probabilities {doubt}. "
            f"{how_to_assume('propensities')}."
        )

"""The policies that the command line is asked to certify on a log with features.

Importance weights need only a policy's probability of each logged action. That may come from a
saved table of weights, or from columns of the log itself. An experiment's certificate also needs to
know that the policy keeps to the design's actions, so there it is asked about each of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confbound.io._logs import PROPENSITY, Logged, holds_numbers, read_logged
from confbound.io._messages import listing
from confbound.io._saved._rules import Rule, read_rule
from confbound.io._tables import (
    TABLE_ENDINGS,
    Names,
    Table,
    action_in,
    column_of,
    ending,
    positions,
)
from confbound.offpolicy import keys_of

# Rounded probabilities may sum to this much, and are then rescaled.
_ROUNDED_SUM = 1.01


def read_judged(
    source: Table, columns: Names, policies: Sequence[str], **options: Any
) -> tuple[Logged, np.ndarray]:
    """Reads a log, and each policy's probability of some actions, as `[rows, policies, asked]`.

    A policy is asked about each row's logged action or, under a design, about every action.

    A policy is a file of weights, a heading, `probability=HEADING`, `action=HEADING`,
    `always=LABEL`, or a list of `LABEL=HEADING` between commas. The `options` are those of
    `read_logged`.
    """
    rules = {name: read_rule(name) for name in policies if ending(name) in TABLE_ENDINGS}
    given = {name: _headings_in(name) for name in policies if name not in rules}
    features = [feature for rule in rules.values() for feature in rule.features]
    in_columns = (by_kind for by_kind in given.values() if list(by_kind) != ["always"])
    headings = [heading for by_kind in in_columns for heading in by_kind.values()]
    beside = dict.fromkeys(features, "feature") | dict.fromkeys(headings, "policy")
    logged = read_logged(source, columns, [], beside=beside, **options)
    for name, rule in rules.items():
        # `end` is how far the policy's training rows reach in this log, or 0 if they are not in it.
        if rule.trained_on and (end := rule.trained_on.end_in(keys_of(logged.data))):
            raise ValueError(
                f"{name} was trained on {logged.sheet.origin}, so its first {end:,} rows "
                "cannot judge it. Go by the certificate that `improve` gave, or give a log of only "
                "the rows that came later."
            )
    probabilities = [
        _by_rule(logged, rules[x]) if x in rules else _in_columns(logged, given[x])
        for x in policies
    ]
    return logged, np.stack(probabilities, 1)


def _headings_in(policy: str) -> dict[str, str]:
    """Parses a policy into its headings, by what each holds. An empty key leaves that open.

    `p_new` gives `{"": "p_new"}`, and `call=a,email=b` gives `{"call": "a", "email": "b"}`.
    """
    if "=" not in policy:
        return {"": policy}
    parts = (part.partition("=") for part in policy.split(","))
    return {key.strip(): heading.strip() for key, _, heading in parts}


def _asked(logged: Logged) -> np.ndarray:
    """Returns the discrete actions that a policy is asked about, as `[rows, asked]`."""
    data = logged.data
    if data.design is None:
        return np.asarray(data.action)[:, None]
    return np.broadcast_to(np.arange(len(data.design)), data.probability.shape)


def _by_rule(logged: Logged, rule: Rule) -> np.ndarray:
    """Computes a saved policy's probability of each asked action, or 0 if it lacks that action."""
    data, sheet = logged.data, logged.sheet
    if data.action_labels is None or set(data.action_labels).isdisjoint(rule.actions):
        raise ValueError(f"{sheet.origin} shows none of the policy's actions.")
    # This is the index of each asked action among the policy's actions, or -1.
    place = positions(data.action_labels, rule.actions)[_asked(logged)]
    probabilities = rule.probabilities(sheet, new_categories=True)
    return np.where(place < 0, 0, np.take_along_axis(probabilities, place, 1))


def _in_columns(logged: Logged, headings: dict[str, str]) -> np.ndarray:
    """Reads a policy's probability of each asked action from the columns that describe it.

    `headings` maps what a column holds to its heading. The key is "probability" for that of the
    logged action, "action" for a deterministic policy's choice, an action's label for the
    probability of that action, or "" if the user did not say. With "always", the heading is in fact
    the label of the one action that the policy takes.
    """
    (kind, heading), *others = headings.items()
    kind = kind or _kind_of(logged, heading)
    if kind == "probability" and not others:
        if logged.data.design is not None:
            raise ValueError(
                f"{logged.sheet.origin}: with a design, the probability of the logged action does "
                "not say enough about a policy. Give action=HEADING for the action that it takes, "
                "or LABEL=HEADING,... for its probability of each."
            )
        return _probabilities(logged, heading)[:, None]
    if (labels := logged.data.action_labels) is None:
        raise ValueError(
            f"{logged.sheet.origin} has a continuous action, so a policy must be one column: its "
            "density at each logged action."
        )
    if kind == "always" and not others:
        if (action := positions([heading], labels)[0]) < 0:
            raise ValueError(f"{logged.sheet.origin} has no {heading!r} among {listing(labels)}.")
        return 1.0 * (action == _asked(logged))
    if kind != "action" or others:
        return _by_action(logged, headings, labels)
    chosen = logged.sheet.match(column_of(heading), labels)
    if (chosen < 0).all():
        raise ValueError(f"{logged.sheet.origin}: {heading!r} has none of {listing(labels)}.")
    return 1.0 * (chosen[:, None] == _asked(logged))


def _kind_of(logged: Logged, heading: str) -> str:
    """Says whether a column holds a policy's "action" or its "probability" of the logged one.

    A wrong guess could certify a worse policy, so any doubt is an error.
    """
    sheet, labels = logged.sheet, logged.data.action_labels or ()
    if not holds_numbers(sheet, column_of(heading)):
        return "action"
    if (label := action_in(heading, labels)) is not None:
        other = f"{label}={heading} if it is that of {label!r}"
    elif (sheet.match(column_of(heading), labels) >= 0).all():
        other = f"action={heading} if it is the action to take"
    else:
        return "probability"
    raise ValueError(
        f"{sheet.origin}: say what the column {heading!r} holds. Write probability={heading} if it "
        f"is the policy's probability of each row's logged action, or {other}."
    )


def _by_action(logged: Logged, headings: dict[str, str], labels: Sequence[str]) -> np.ndarray:
    """Reads a policy from a column for each action. One may be left out, and gets the rest."""
    if len(absent := [label for label in labels if label not in headings]) > 1:
        raise ValueError(
            f"{logged.sheet.origin}: the policy has no column for the actions {listing(absent)}. "
            "Write LABEL=HEADING, between commas, for all but one of them."
        )
    probabilities = {label: _probabilities(logged, heading) for label, heading in headings.items()}
    mass = np.sum([*probabilities.values()], axis=0)
    logged.sheet.refuse(mass > _ROUNDED_SUM, "the policy's probabilities sum to more than 1.")
    for label in absent:
        probabilities[label] = np.maximum(1 - mass, 0)
    table = np.stack([probabilities[label] for label in labels], 1)
    # The division rescales the rows whose rounded probabilities sum to a little more than 1.
    return np.take_along_axis(table, _asked(logged), 1) / np.maximum(mass, 1)[:, None]


def _probabilities(logged: Logged, heading: str) -> np.ndarray:
    """Reads a column of probabilities, or of densities if the action is continuous."""
    # The propensities are read with it, since they help to settle the decimal mark.
    beside = [PROPENSITY] * (PROPENSITY in logged.sheet.cells)
    probabilities = logged.sheet.numbers(column_of(heading), *beside)[0]
    most = np.inf if logged.data.action_labels is None else 1
    logged.sheet.refuse(
        (probabilities < 0) | (probabilities > most), f"the {heading!r} is not a probability."
    )
    return probabilities

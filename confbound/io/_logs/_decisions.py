"""An `offpolicy.Dataset` from a table with features and the logging policy's propensities."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from confbound.io._logs._ends import FLAGS, says_what_terminates, take_ends
from confbound.io._logs._features import Input, chosen_and_encoded, holds_numbers
from confbound.io._logs._labels import Labels, indexed_labels, other_columns
from confbound.io._logs._order import order_rows
from confbound.io._logs._producers import from_producer
from confbound.io._logs._propensities import (
    check_headings_of_propensities,
    design_as_spelt,
    propensities_by_action,
    propensity_array,
    refuse_design_without_order,
)
from confbound.io._messages import warn
from confbound.io._tables import (
    COSTS,
    ORDER,
    Names,
    Sheet,
    Table,
    Wanted,
    bare,
    column_of,
    has_fractions,
    is_table,
    listed,
    read_sheet,
    words_in,
)
from confbound.offpolicy import Dataset
from confbound.steps import Assume, BadRow, assumptions

PROPENSITY = "action probability"
DECISIONS = Wanted(("action", "reward", PROPENSITY), ORDER + FLAGS, of_log=True, costs=True)
_EXPERIMENT = DECISIONS._replace(
    required=("action", "reward"), optional=(PROPENSITY, *ORDER, *FLAGS)
)
ONLY_IF_NAMED = "unit", "environment"


class Logged(NamedTuple):
    """A dataset, with the rows of the table that it came from and the meaning of its inputs."""

    data: Dataset
    sheet: Sheet
    inputs: list[Input]

    @property
    def grouping(self) -> str:
        """Says in words what was taken for an episode."""
        # A dataset has no order of rows when each row is a whole episode.
        if self.data.episodes.order is None:
            return "one row"
        if "episode" in self.sheet.cells:
            return f"the rows with one {self.sheet.headings['episode']!r}"
        return "a run of rows, up to a flag that ends it"

    def located(self, fault: BadRow) -> ValueError:
        """Turns a fault in a row of the dataset into an error that names the table's row."""
        return _located(self.sheet, fault)


def read_decisions(
    source: Any,
    *,
    features: Iterable[str] | None = None,
    columns: Names = None,
    action: str | Sequence[str] | None = None,
    reward: str | None = None,
    cost: str | None = None,
    probability: Any = None,
    design: Any = None,
    episode: str | Sequence[str] | None = None,
    step: str | None = None,
    terminated: str | None = None,
    unit: str | Sequence[str] | None = None,
    environment: str | None = None,
    categorical: Iterable[str] = (),
    actions: Labels = None,
    fitted: bool = False,
    ignore: Iterable[str] = (),
    assume: Assume = (),
) -> Dataset:
    """Reads logged decisions from a table, or from another library's dataset.

    In a table, a column that is not named here is found by its usual heading, as in `read_log`.
    With no column for episodes or their ends, each row is a whole episode. The rows keep their
    order, less any that only record a final state. They meet the checks of `offpolicy.Dataset`,
    and so does every other column of the table.

    Args:
        source: A DataFrame or a file, as for `read_log`. Or a dictionary from Open Bandit Pipeline
            or SCOPE-RL, which needs no other argument. Or a Minari dataset, with `probability`.
        features: The headings of what was known before the action. A table needs them. A column of
            words gives one input of 0 or 1 for each category. A missing number is 0, with an input
            that marks it.
        columns: The heading for each role that has one of its own, as in `read_log`, such as
            `{"action": "offer", "time": "sent"}`. The arguments from `action` to `environment` are
            short for its entries.
        action: A heading, or several for an action in parts. Words and whole numbers are labels,
            and other numbers are a continuous action.
        reward: A heading. Under `cost` or `costs`, the numbers change their sign.
        cost: In place of `reward`, a heading whose numbers change their sign. A `return_range` is
            still about rewards, so costs of up to 100 have (-100, 0).
        probability: The heading of the propensity, which is the logging policy's probability or
            density of the action taken. For that of every action, give a dict from labels to
            headings, or a list of headings that end in their labels, as `p_call` does. With Minari,
            give an array for each episode in the order of `iterate_episodes`, those arrays joined,
            or a function from an episode to its array.
        design: For a randomised experiment, the exact probability of each action, by its label, as
            in `{"call": 1 / 3, "email": 2 / 3}`. A column of propensities is then not needed, and
            must agree if there is one.
        episode: The heading of what makes rows one episode.
        step: The heading of a count of steps within each episode.
        terminated: The heading of the flag that nothing more could be earned. With SCOPE-RL,
            `"done"` says that its step limit is the end of the problem, and no cut.
        unit: The heading of the customer or patient, if several episodes share one.
        environment: The heading of which environment a row is from, if several are interleaved.
        categorical: The features, or the action, whose numbers are only names.
        actions: All the labels in the order of a policy's logits, or how many there are. By
            default those of several `probability` columns, or else the table's own, sorted by value
            if all are numbers, and otherwise as text.
        fitted: Whether the probabilities were fitted afterwards, so that nothing is guaranteed.
        ignore: The headings of columns that you know to be harmless. They get no role and no check.
        assume: What you know to be true of a log that a check has refused, as for `Dataset`.

    Returns:
        An `offpolicy.Dataset`, with its `feature_labels` and `action_labels`.

    Examples:
        >>> import pandas as pd
        >>> import confbound as cb
        >>> seen = {"age": [31, 58], "plan": ["basic", "gold"]}
        >>> done = {"offer": ["call", "email"], "renewed": [1, 0], "chance": [0.2, 0.8]}
        >>> data = cb.io.read_decisions(
        ...     pd.DataFrame(seen | done),
        ...     features=["age", "plan"], action="offer", reward="renewed", probability="chance",
        ... )
        >>> data.feature_labels, data.action_labels
        (('age', 'plan=basic', 'plan=gold'), ('call', 'email'))
    """
    roles = {"action": action, "reward": reward, "cost": cost, "episode": episode, "step": step}
    roles |= {"unit": unit, "environment": environment}
    if not is_table(source):
        for_tables = roles | {"features": features, "columns": columns, "actions": actions}
        if given := [name for name, value in for_tables.items() if value is not None]:
            raise ValueError(f"{given[0]} is for tables, and this is a {type(source).__name__}.")
        declared = {"design": design, "fitted": fitted}
        return from_producer(source, probability, terminated, assumptions(assume), **declared)
    if features is None:
        raise ValueError("Give `features`: the headings of what was known before each action.")
    if cost is None and bare(reward) in COSTS.split():
        roles["cost"] = roles.pop("reward")
    roles |= {"probability": probability, "terminated": terminated}
    logged = read_logged(
        source,
        _with_keywords(columns, roles),
        listed(features),
        categorical=listed(categorical),
        actions=actions,
        design=design,
        fitted=fitted,
        ignore=listed(ignore),
        assume=assume,
    )
    return logged.data


def _with_keywords(columns: Names, keywords: dict[str, Any]) -> dict[str, Any]:
    """Adds to `columns` the roles that were named by keyword."""
    if not isinstance(columns, Mapping | None):
        raise ValueError("columns must be a dict from role to heading, as {'action': 'offer'}.")
    named = {role: heading for role, heading in keywords.items() if heading is not None}
    if twice := named.keys() & (columns or {}):
        raise ValueError(f"{twice.pop()} is given both in columns and by keyword. Give one.")
    return {**(columns or {}), **named}


def read_logged(
    source: Table,
    columns: Names,
    features: Sequence[str],
    *,
    categorical: Sequence[str] = (),
    actions: Labels = None,
    design: Any = None,
    fitted: bool = False,
    ignore: Sequence[str] = (),
    assume: Assume = (),
    beside: Mapping[str, str] = {},
) -> Logged:
    """Reads a table as `read_decisions` does, and keeps the sheet for the command line.

    Args:
        beside: Further headings to keep in the sheet, each with a word for what it holds.
    """
    columns, by_action = propensities_by_action(columns)
    action_parts = listed(columns.get("action", []))
    kept = dict.fromkeys(by_action.values(), "probability") | dict(beside)
    if len(action_parts) > 1:
        kept |= dict.fromkeys(action_parts, "action")
    wanted = DECISIONS if design is None else _EXPERIMENT
    wanted = wanted.naming(columns, ONLY_IF_NAMED).keeping(features)
    for heading, purpose in kept.items():
        wanted = wanted.keeping([heading], purpose)
    sheet = read_sheet(source, wanted.keeping(ignore, "ignore"))

    _refuse_outcomes_as_features(sheet, features, list(kept))
    action_headings = {*action_parts, sheet.headings["action"]}
    if unknown := set(categorical) - {*features, *kept, *action_headings}:
        raise ValueError(f"{unknown.pop()!r} is given as categorical, but is no feature or action.")
    if isinstance(source, pd.DataFrame):
        categorical = [*categorical, *map(str, source.select_dtypes("category"))]
    sheet, structure, times = _episodes(sheet)
    if design is not None:
        # A design is checked over time. The rows' places cannot stand in for that, or break its
        # ties, since an experiment's file is often sorted by action.
        structure["time"] = next(iter(times.values()), None)

    propensity_columns = [column_of(heading) for heading in by_action.values()]
    propensity_columns = propensity_columns or [PROPENSITY] * (PROPENSITY in sheet.cells)
    inputs, observation, (reward, *propensities) = chosen_and_encoded(
        sheet, features, categorical, ["reward", *propensity_columns]
    )
    is_choice = design is not None or not action_headings.isdisjoint(categorical)
    if actions is None and by_action:
        actions = list(by_action)
    if actions is None:
        refuse_design_without_order(design)
    action, labels = _actions(sheet, action_parts, actions, is_choice)
    probability = propensity_array(sheet, propensity_columns, propensities, list(by_action), labels)

    try:
        data = Dataset(
            jax.device_put(observation),
            action,
            reward,
            probability,
            design=design_as_spelt(design, labels or ()),
            unit=sheet.categorical("unit") if "unit" in sheet.cells else None,
            fitted=fitted,
            feature_labels=[each.label for each in inputs],
            action_labels=labels,
            costs=sheet.costs,
            # A time that many rows share, such as a date, can tie them together as any column can.
            others=other_columns(sheet) | times,
            assume=assume,
            **structure,
        )
    except BadRow as fault:
        raise _located(sheet, fault) from None
    except ValueError as error:
        raise ValueError(f"{sheet.origin}: {error}") from None
    if design is None and not (fitted or "propensities" in assumptions(assume)):
        check_headings_of_propensities(sheet, propensity_columns, data)
    _warn_if_reward_is_a_cost(sheet)
    return Logged(data, sheet, inputs)


def _refuse_outcomes_as_features(sheet: Sheet, features: Sequence[str], kept: list[str]) -> None:
    """Refuses a feature that records the action or its outcome.

    A policy that reads such a column could be certified, but could never be run.

    `kept` has the headings of further such columns, as of each action's propensity.
    """
    known_later = [role for role in (*DECISIONS.required, *FLAGS) if role in sheet.headings]
    headings = {sheet.headings[role] for role in (*known_later, *map(column_of, kept))}
    for feature in features:
        if sheet.headings[column_of(feature)] in headings:
            raise ValueError(
                f"{sheet.origin}: {feature!r} cannot be a feature, since it also records the "
                "action or what came of it."
            )


def _episodes(sheet: Sheet) -> tuple[Sheet, dict[str, Any], dict[str, np.ndarray]]:
    """Works out the episodes. Without a column for their ends, each row is a whole episode.

    Returns:
        The sheet without the rows that only record a final state, the arguments of `Dataset` that
        arrange its rows in episodes and in time, and any column of times under its heading.
    """
    sheet, ends = take_ends(sheet)
    has_episodes = says_what_terminates(sheet)
    if not has_episodes:
        sheet = _as_single_steps(sheet)
        ends = ends._replace(last=np.ones_like(ends.last))
    order = order_rows(sheet, ends, needs_order=False)
    structure = {"time": order.ranks()}
    if has_episodes:
        structure |= {"episode": order.episode, "step": order.steps()}
        structure["terminated"] = ends.of_steps(order.following)
    rows = np.flatnonzero(~ends.final)
    clock = order.clocks.get("time")
    times = {} if clock is None else {clock.heading: clock.values[rows]}
    return sheet.take(rows), {name: column[rows] for name, column in structure.items()}, times


def _as_single_steps(sheet: Sheet) -> Sheet:
    """Checks that each row can be a whole episode, in a table that has no flag of termination.

    A column of truncations or a repeated episode or step is an error. The columns `episode` and
    `step` then lose their roles, and become ordinary ones.
    """
    remedy = (
        "Add a column 'terminated' that is true where nothing more could be earned. If the rows "
        "are single decisions that share a customer or the like, give the column as `unit` "
        "(--column unit=). If they are independent, name it in `ignore` (--ignore)."
    )
    if "truncated" in sheet.cells:
        raise ValueError(f"{sheet.origin}: {sheet.headings['truncated']!r} marks cuts. {remedy}")
    for role in sheet.cells.columns.intersection(["episode", "step"]):
        sheet.refuse(
            sheet.cells[role].duplicated().to_numpy(),
            f"an earlier row has the same {sheet.headings[role]!r}, so the rows make up longer "
            f"episodes. {remedy}",
        )
        sheet = sheet.without_role(role)
    return sheet


def _actions(
    sheet: Sheet, parts: list[str], given: Labels, is_choice: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Reads the actions as indices with their labels, or as real numbers with None.

    Args:
        parts: The headings that the user gave for the action.
        given: The user's labels.
        is_choice: Whether the user declared that the numbers are only names.
    """
    roles = list(map(column_of, parts)) if len(parts) > 1 else ["action"]
    may_be_continuous = given is None and not is_choice
    if may_be_continuous and any(
        holds_numbers(sheet, role) and has_fractions(sheet.cells[role]) for role in roles
    ):
        values = sheet.numbers(*roles).T
        return (values if len(parts) > 1 else values[:, 0]), None
    (action,), labels = indexed_labels(sheet, [sheet.categorical("action")], "actions", given)
    return action, labels


def _located(sheet: Sheet, fault: BadRow) -> ValueError:
    """Turns a fault at a position in the arrays into an error that names the table's row."""
    return sheet.error(sheet.cells.index[fault.row], f"{fault.cause}.")


def _warn_if_reward_is_a_cost(sheet: Sheet) -> None:
    """Warns if the user named a column such as `cost_usd` as the reward."""
    heading = sheet.headings["reward"]
    if not sheet.costs and {"cost", "costs", "loss"} & set(words_in(heading)):
        warn(
            f"{sheet.origin}: {heading!r} is read as a reward, as you asked, so more of it is "
            "better. If it is a cost, name it as `cost` (--column cost=)."
        )

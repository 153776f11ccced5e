"""A `Dataset` from a table with features and the logger's probabilities."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.dtypes import canonicalize_dtype

from confbound.io._features import Input, encoded, holds_numbers, inputs_of
from confbound.io._files import PATH, FilePath, warn
from confbound.io._headings import (
    AMOUNTS,
    COSTS,
    ORDER,
    Names,
    Wanted,
    action_in,
    bare,
    column_of,
    listed,
    words_in,
)
from confbound.io._log import check_ends
from confbound.io._log_columns import (
    FLAGS,
    Labels,
    indexed_labels,
    other_columns,
    says_what_terminates,
    take_ends,
    without_column,
)
from confbound.io._log_order import episodes_and_order
from confbound.io._producers import from_producer
from confbound.io._rows import Table, columns_in, read_sheet
from confbound.io._sheet import Sheet
from confbound.offpolicy import Dataset
from confbound.steps import Assume, BadRow, assumptions, how_to_assume

_PROBABILITY = "action probability"
_WANTED = Wanted(("action", "reward", _PROBABILITY), ORDER + FLAGS, of_log=True, costs=True)
_IF_NAMED = "unit", "environment"
_ESTIMATED = {"fitted", "fit", "estimated", "est", "predicted", "pred", "hat"}


class Logged(NamedTuple):
    """A dataset, with the rows that it came from and the meaning of its inputs."""

    data: Dataset
    sheet: Sheet
    inputs: list[Input]

    @property
    def grouping(self) -> str:
        """What was taken for an episode."""
        if self.data.episodes.order is None:
            return "one row"
        if "episode" in self.sheet.cells:
            return f"the rows with one {self.sheet.headings['episode']!r}"
        return "a run of rows, up to a flag that ends it"

    def located(self, fault: BadRow) -> ValueError:
        return _located(self.sheet, fault)


def read_decisions(
    source: Any,
    *,
    features: Iterable[str] | None = None,
    action: str | Sequence[str] | None = None,
    reward: str | None = None,
    cost: str | None = None,
    probability: Any = None,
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
        action: A heading, or several for an action in parts. Words and whole numbers are labels,
            and other numbers are a continuous action.
        reward: A heading. Under `cost` or `costs`, the numbers change their sign.
        cost: In place of `reward`, a heading whose numbers change their sign. A `return_range` is
            still about rewards, so costs of up to 100 have (-100, 0).
        probability: The heading of the logger's probability or density of the action taken. For
            that of every action, a dict from labels to headings, or a list of headings that end in
            their labels, as `p_call` does. With Minari, an array for each episode in the order of
            `iterate_episodes`, those arrays joined, or a function from an episode to its array.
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
    names = {"action": action, "reward": reward, "cost": cost, "episode": episode, "step": step}
    names |= {"unit": unit, "environment": environment}
    if not isinstance(source, PATH | pd.DataFrame):
        for_tables = names | {"features": features, "actions": actions}
        if given := [name for name, x in for_tables.items() if x is not None]:
            raise ValueError(f"{given[0]} is for tables, and this is a {type(source).__name__}.")
        return from_producer(source, probability, terminated, fitted, assumptions(assume))
    if features is None:
        raise ValueError("Give `features`: the headings of what was known before each action.")
    if cost is None and bare(reward) in COSTS.split():
        names["cost"] = names.pop("reward")
    names |= {"probability": probability, "terminated": terminated}
    names = {role: heading for role, heading in names.items() if heading is not None}
    options = {"categorical": listed(categorical), "actions": actions, "fitted": fitted}
    options |= {"ignore": listed(ignore), "assume": assume}
    return read_logged(source, names, listed(features), **options).data


def is_decisions(path: FilePath, names: Names) -> bool:
    """Whether a table has the actions' probabilities, and is no model or log of states."""
    names = dict(names or {})
    if len(listed(names.get("probability", []))) > 1:
        return True
    kinds = "state", "next state", "config", *AMOUNTS
    wanted = _WANTED._replace(optional=(*_WANTED.optional, *kinds)).naming(names, _IF_NAMED)
    columns = columns_in(path, wanted)
    if _PROBABILITY not in columns:
        return False
    # A model may call its states `from` and `to`, or by any name that is given.
    in_model = columns_in(path, Wanted(["state"], ["next state"]))
    return (columns | in_model).isdisjoint(["state", "next state"])


def read_logged(
    source: Table,
    names: Names,
    features: Sequence[str],
    *,
    categorical: Sequence[str] = (),
    actions: Labels = None,
    fitted: bool = False,
    ignore: Sequence[str] = (),
    assume: Assume = (),
    beside: Mapping[str, str] = {},
) -> Logged:
    """With `names` from roles to headings. The columns `beside`, by role, are only kept."""
    names = dict(names or {})
    by_action = _by_action(names)
    parts = listed(names.get("action", []))
    extra = dict.fromkeys(by_action.values(), "probability") | dict(beside)
    extra |= dict.fromkeys(parts if len(parts) > 1 else [], "action")
    wanted = _WANTED.naming(names, _IF_NAMED).keeping(features)
    for heading, role in extra.items():
        wanted = wanted.keeping([heading], role)
    sheet = read_sheet(source, wanted.keeping(ignore, "ignore"))
    _refuse_outcomes(sheet, features, list(extra))
    if unknown := set(categorical) - {*features, *extra, *parts, sheet.headings["action"]}:
        raise ValueError(f"{unknown.pop()!r} is given as categorical, but is no feature or action.")
    sheet, structure = _episodes(sheet)

    if isinstance(source, pd.DataFrame):
        categorical = [*categorical, *map(str, source.select_dtypes("category"))]
    inputs = [x for name in features for x in inputs_of(sheet, name, name in categorical)]
    chances = [column_of(heading) for heading in by_action.values()] or [_PROBABILITY]
    observation, (reward, *probability) = encoded(
        sheet, inputs, ["reward", *chances], dtype=canonicalize_dtype(float)
    )
    is_choice = not {*parts, sheet.headings["action"]}.isdisjoint(categorical)
    action, labels = _actions(sheet, parts, actions or [*by_action] or None, is_choice)
    if by_action and labels is not None:
        probability = _in_order(sheet, dict(zip(by_action, probability, strict=True)), labels)
    probability = np.stack(probability, 1) if by_action else probability[0]
    # The numbers were widened on their way here, and `Dataset` must see how they were stored.
    if any(sheet.cells[column].dtype == np.float16 for column in chances):
        probability = probability.astype(np.float16)
    try:
        data = Dataset(
            jax.device_put(observation),
            action,
            reward,
            probability,
            unit=sheet.labels("unit").to_numpy() if "unit" in sheet.cells else None,
            fitted=fitted,
            feature_labels=[each.label for each in inputs],
            action_labels=labels,
            costs=sheet.costs,
            others=other_columns(sheet) | _days(sheet),
            assume=assume,
            **structure,
        )
    except BadRow as fault:
        raise _located(sheet, fault) from None
    except ValueError as error:
        raise ValueError(f"{sheet.origin}: {error}") from None
    if not (fitted or "propensities" in assumptions(assume)):
        _check_headings_of_probabilities(sheet, chances, data)
    heading = sheet.headings["reward"]
    if not sheet.costs and {"cost", "costs", "loss"} & set(words_in(heading)):
        warn(
            f"{sheet.origin}: {heading!r} is read as a reward, as you asked, so more of it is "
            "better. If it is a cost, name it as `cost` (--column cost=)."
        )
    return Logged(data, sheet, inputs)


def _days(sheet: Sheet) -> dict[str, np.ndarray]:
    """A time that many rows share, such as a date, can tie them together as any column can."""
    times = sheet.cells.columns.intersection(["time"])
    return {sheet.headings[column]: sheet.cells[column].to_numpy() for column in times}


def _check_headings_of_probabilities(sheet: Sheet, columns: list[str], data: Dataset) -> None:
    """A heading can raise a doubt that the values are too few to settle."""
    for heading in (sheet.headings[column] for column in columns):
        if _ESTIMATED & set(words_in(heading)):
            doubt = "were estimated. Then say fitted=True (--fitted), which gives no certificate"
        elif len(columns) == 1 and (label := action_in(heading, data.action_labels or ())):
            doubt = f"are those of the action {label!r} in every row. Then give a column for each"
        else:
            continue
        raise ValueError(
            f"{sheet.origin}: the heading {heading!r} suggests that the probabilities {doubt}. "
            f"{how_to_assume('propensities')}."
        )


def _located(sheet: Sheet, fault: BadRow) -> ValueError:
    return sheet.error(sheet.cells.index[fault.row], f"{fault.cause}.")


def _by_action(names: dict[str, Any]) -> dict[str, str]:
    """Each action's column of probabilities, if there are several. `names` keeps the first."""
    given = names.get("probability", [])
    if isinstance(given, Mapping):
        by_action = {str(label): str(heading) for label, heading in given.items()}
    elif len(headings := listed(given)) > 1:
        by_action = {re.sub(r"^[^\W\d_]*[\W_]*", "", x).rstrip(")]") or x: x for x in headings}
    else:
        return {}
    names["probability"] = next(iter(by_action.values()), [])
    return by_action


def _in_order(sheet: Sheet, chances: dict[str, np.ndarray], labels: Sequence[str]) -> list[Any]:
    if strangers := chances.keys() - set(labels):
        raise ValueError(
            f"{sheet.origin}: {strangers.pop()!r} has a probability, but is no action."
        )
    return [chances.get(label, np.zeros(len(sheet.cells))) for label in labels]


def _refuse_outcomes(sheet: Sheet, features: Sequence[str], extra: Sequence[str]) -> None:
    """A policy that reads the action or its outcome would be certified, and could never be run."""
    later = [x for x in (*_WANTED.required, *FLAGS) if x in sheet.headings]
    headings = {sheet.headings[x] for x in (*later, *map(column_of, extra))}
    for feature in features:
        if sheet.headings[column_of(feature)] in headings:
            raise ValueError(
                f"{sheet.origin}: {feature!r} cannot be a feature, since it also records the "
                "action or what came of it."
            )


def _episodes(sheet: Sheet) -> tuple[Sheet, dict[str, Any]]:
    """The rows that are steps, and the arguments of `Dataset` that make episodes of them."""
    sheet, ends = take_ends(sheet)
    is_single = not says_what_terminates(sheet)
    if is_single:
        sheet = _as_single_steps(sheet)
        ends = ends._replace(last=np.ones_like(ends.last))
    episode, order, following = episodes_and_order(sheet, ends, needs_order=False)
    check_ends(sheet, ends, following)
    time = np.argsort(order)
    step = pd.Series(time).groupby(episode).rank().to_numpy(int)
    terminated = ends.of_steps(following)
    structure = {} if is_single else {"episode": episode, "step": step, "terminated": terminated}
    structure = {name: x[~ends.final] for name, x in (structure | {"time": time}).items()}
    return sheet._replace(cells=sheet.cells[~ends.final]), structure


def _as_single_steps(sheet: Sheet) -> Sheet:
    remedy = (
        "Add a column 'terminated' that is true where nothing more could be earned. If the rows "
        "are single decisions that share a customer or the like, give the column as `unit` "
        "(--column unit=). If they are independent, name it in `ignore` (--ignore)."
    )
    if "truncated" in sheet.cells:
        raise ValueError(f"{sheet.origin}: {sheet.headings['truncated']!r} marks cuts. {remedy}")
    for column in sheet.cells.columns.intersection(["episode", "step"]):
        sheet.refuse(
            sheet.cells[column].duplicated().to_numpy(),
            f"an earlier row has the same {sheet.headings[column]!r}, so the rows make up longer "
            f"episodes. {remedy}",
        )
        sheet = without_column(sheet, column)
    return sheet


def _actions(
    sheet: Sheet, parts: list[str], given: Labels, is_choice: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    columns = list(map(column_of, parts)) if len(parts) > 1 else ["action"]
    numeric = [] if is_choice else [column for column in columns if holds_numbers(sheet, column)]
    has_decimals = r"[.,]\d*[1-9]|[eE]-"
    if given is None and any(sheet.labels(x).str.contains(has_decimals).any() for x in numeric):
        values = sheet.numbers(*columns).T
        return (values if len(parts) > 1 else values[:, 0]), None
    (action,), labels = indexed_labels(sheet, ["action"], "actions", given)
    return action, labels

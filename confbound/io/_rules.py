"""A policy on features as a table of weights: written, read, and applied to rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from confbound.io._cells import as_text, escaped, lookalikes, unescaped
from confbound.io._features import Input, encoded
from confbound.io._files import FilePath
from confbound.io._formats import PARQUET, ending, read_parquet, write_table
from confbound.io._headings import Wanted, column_of
from confbound.io._rows import Table, read_sheet
from confbound.io._sheet import Sheet
from confbound.io._training import TRAINED_ON, take_training_rows
from confbound.steps import TrainingRows

_HEADINGS = "layer", "unit", "input", "category", "weight"
# Every row says how many there are, so that a file that was cut off anywhere shows it.
_COUNT = "weights in all"


class Rule(NamedTuple):
    """Affine layers with tanh between them, and a softmax over the actions at the end."""

    inputs: Sequence[Input]
    actions: Sequence[str]
    layers: Sequence[tuple[np.ndarray, np.ndarray]]
    trained_on: TrainingRows | None = None

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(each.feature for each in self.inputs))

    def probabilities(self, sheet: Sheet, *, new_categories: bool) -> np.ndarray:
        units = encoded(sheet, self.inputs, new_categories=new_categories)[0]
        for weights, biases in self.layers[:-1]:
            units = np.tanh(units @ weights + biases)
        weights, biases = self.layers[-1]
        return scipy.special.softmax(units @ weights + biases, axis=1)


def apply_policy(path: FilePath, rows: Table, *, new_categories: bool = False) -> pd.DataFrame:
    """Applies a policy that `confbound improve --features ... --output` wrote to new rows.

    The file has a row for each weight. A unit's score is the sum of its weights times their inputs,
    where an empty input is 1, and one with a category is 1 or 0. Earlier layers pass on the tanh of
    their scores. The last has a unit for each action, whose probabilities are the softmax.

    Args:
        path: The policy's file.
        rows: A DataFrame or a file with the columns of its features.
        new_categories: Whether a category that the policy does not know counts for nothing. By
            default it is an error, since it may be a known one that is spelt in another way.

    Returns:
        A DataFrame with each row's probability of each action. Draw the action from those, and log
        its probability: the certificate is not about the likeliest action.

    Examples:
        >>> import pandas as pd
        >>> import confbound as cb
        >>> weights = {"layer": 1, "unit": ["call", "email"], "input": ["age", ""]}
        >>> pd.DataFrame(weights | {"category": "", "weight": [0.1, 5.0]}).to_csv("policy.csv")
        >>> cb.io.apply_policy("policy.csv", pd.DataFrame({"age": [50, 60]})).round(2)
           call  email
        0  0.50   0.50
        1  0.73   0.27
    """
    rule = read_rule(path)
    if not isinstance(rows, pd.DataFrame) and ending(rows) == PARQUET:
        rows = read_parquet(rows)
    index = None
    if isinstance(rows, pd.DataFrame):
        _refuse_merged_categories(rule, rows)
        # With a number in front, no row can pass for a blank line, a comment or a second header.
        index, rows = rows.index, rows.copy(deep=False)
        rows.insert(0, "(row number)", range(len(rows)))
    sheet = read_sheet(rows, Wanted([], of_log=True).keeping(rule.features))
    numbers = sheet.others.index
    if len(sheet.cells.columns) == 1 and sheet.others.columns.empty:
        _refuse_gaps(sheet)
    sheet = sheet._replace(cells=sheet.cells.reindex(numbers))
    chances = rule.probabilities(sheet, new_categories=new_categories)
    return pd.DataFrame(chances, index, list(rule.actions))


def _refuse_merged_categories(rule: Rule, rows: pd.DataFrame) -> None:
    """pandas reads 9.9 and 9.90 as one number, though the policy may weigh them differently."""
    for feature in rows.select_dtypes(["number", "bool"]).columns.intersection(rule.features):
        categories = [x.category or "" for x in rule.inputs if x.feature == feature]
        for one, other in lookalikes(categories):
            raise ValueError(
                f"The policy tells the {feature!r} {one!r} from {other!r}, but the DataFrame no "
                "longer does. Read that column with dtype=str, or give the file itself."
            )


def _refuse_gaps(sheet: Sheet) -> None:
    """In a file of one column, a missing value cannot be told from a blank line."""
    numbers = sheet.cells.index.to_numpy()
    for row in numbers[:-1][np.diff(numbers) > 1].tolist():
        raise sheet.error(
            row + 1,
            "this may be a blank line or a missing value. Delete it, or give the rows as a "
            "DataFrame.",
        )


def write_rule(path: FilePath, rule: Rule) -> None:
    inputs, rows = rule.inputs, []
    for number, (weights, biases) in enumerate(rule.layers, 1):
        is_last = number == len(rule.layers)
        units = rule.actions if is_last else [f"h{i + 1}" for i in range(len(biases))]
        for unit, own, bias in zip(units, weights.T.tolist(), biases.tolist(), strict=True):
            rows.append([number, escaped(unit), "", "", bias])
            for (feature, category), weight in zip(inputs, own, strict=True):
                category = "" if category is None else escaped(category)
                rows.append([number, escaped(unit), escaped(feature), category, weight])
        inputs = list(map(Input, units))
    notes = [str(rule.trained_on or ""), len(rows)]
    write_table(path, [(*_HEADINGS, TRAINED_ON, _COUNT), *(row + notes for row in rows)])


def read_rule(path: FilePath) -> Rule:
    sheet, trained_on = take_training_rows(
        read_sheet(path, Wanted([], of_log=True).keeping(_HEADINGS))
    )
    layer, weight = sheet.numbers(column_of("layer"), column_of("weight"))
    unit, feature, category = (sheet.labels(column_of(x)).map(unescaped) for x in _HEADINGS[1:4])
    source = pd.Series(list(map(Input, feature, [x or None for x in category])), unit.index)
    entries = pd.DataFrame({"layer": layer, "unit": unit, "source": source, "weight": weight})
    sheet.refuse(entries.duplicated(["layer", "unit", "source"]), "this weight is given twice.")
    sheet.refuse(unit == "", "the unit is empty.")
    one = Input("")
    first = [x for x in dict.fromkeys(source[layer == layer.min()]) if x != one]
    inputs, units, layers = first, [], []
    for _, own in entries.groupby("layer"):
        units = list(dict.fromkeys(own["unit"]))
        places = {each: i for i, each in enumerate([one, *inputs])}
        weights = np.zeros((len(places), len(units)))
        for row, name, each, value in own[["unit", "source", "weight"]].itertuples():
            if each not in places:
                raise sheet.error(row, f"the layer before has no unit {each.label!r}.")
            weights[places[each], units.index(name)] = value
        layers.append((weights[1:], weights[0]))
        inputs = list(map(Input, units))
    _check_complete(sheet, units)
    return Rule(first, units, layers, trained_on)


def _check_complete(sheet: Sheet, actions: Sequence[str]) -> None:
    if _COUNT in sheet.others:
        is_complete = (as_text(sheet.others[_COUNT]) == str(len(sheet.cells))).all()
        remedy = f" If you edited it, delete the column {_COUNT!r}."
    else:
        # Without a count, only the last layer can show it, by having one action or hidden units.
        hidden = [f"h{i + 1}" for i in range(len(actions))]
        is_complete, remedy = len(actions) > 1 and list(actions) != hidden, ""
    if not is_complete:
        raise ValueError(
            f"{sheet.origin}: some of the policy's weights are missing, so the file seems to have "
            f"been cut off. Copy it again.{remedy}"
        )

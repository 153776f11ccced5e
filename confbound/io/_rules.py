"""A policy on features as a table of weights: written, read, and applied to rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from confbound.io._cells import escaped, unescaped
from confbound.io._features import Input, column_of, encoded, with_features
from confbound.io._files import FilePath
from confbound.io._formats import write_table
from confbound.io._headings import Wanted
from confbound.io._rows import Table, read_sheet
from confbound.io._sheet import Sheet

_HEADINGS = "layer", "unit", "input", "category", "weight"


class Rule(NamedTuple):
    """Affine layers with tanh between them, and a softmax over the actions at the end."""

    inputs: Sequence[Input]
    actions: Sequence[str]
    layers: Sequence[tuple[np.ndarray, np.ndarray]]

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(each.feature for each in self.inputs))

    def probabilities(self, sheet: Sheet) -> np.ndarray:
        units = encoded(sheet, self.inputs)[0]
        for weights, biases in self.layers[:-1]:
            units = np.tanh(units @ weights + biases)
        weights, biases = self.layers[-1]
        return scipy.special.softmax(units @ weights + biases, axis=1)


def apply_policy(path: FilePath, rows: Table) -> pd.DataFrame:
    """Applies a policy that `confbound improve --features ... --output` wrote to new rows.

    The file has a row for each weight. A unit's score is the sum of its weights times their inputs,
    where an empty input is 1, and one with a category is 1 or 0. Earlier layers pass on the tanh of
    their scores. The last has a unit for each action, whose probabilities are the softmax.

    Args:
        path: The policy's file.
        rows: A DataFrame or a file with the columns of its features.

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
    sheet = read_sheet(rows, with_features(Wanted([], of_log=True), rule.features))
    # A sheet numbers its rows as a spreadsheet would, with the headings first.
    numbers = sheet.others.index
    index = rows.index[numbers - 2] if isinstance(rows, pd.DataFrame) else None
    sheet = sheet._replace(cells=sheet.cells.reindex(numbers))
    return pd.DataFrame(rule.probabilities(sheet), index, list(rule.actions))


def write_rule(
    path: FilePath,
    inputs: Sequence[Input],
    actions: Sequence[str],
    layers: Sequence[tuple[np.ndarray, np.ndarray]],
) -> None:
    rows: list[Sequence[object]] = [_HEADINGS]
    for number, (weights, biases) in enumerate(layers, 1):
        is_last = number == len(layers)
        units = actions if is_last else [f"h{i + 1}" for i in range(len(biases))]
        for unit, own, bias in zip(units, weights.T.tolist(), biases.tolist(), strict=True):
            rows.append([number, escaped(unit), "", "", bias])
            for (feature, category), weight in zip(inputs, own, strict=True):
                category = "" if category is None else escaped(category)
                rows.append([number, escaped(unit), escaped(feature), category, weight])
        inputs = list(map(Input, units))
    write_table(path, rows)


def read_rule(path: FilePath) -> Rule:
    sheet = read_sheet(path, with_features(Wanted([], of_log=True), _HEADINGS))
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
    return Rule(first, units, layers)

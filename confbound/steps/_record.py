"""The record of steps, and the columns that it holds beside those with a role."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from confbound.steps._episodes import MISSING, BadRow, codes_and_categories
from confbound.steps._groups import next_in_group, thinned

_WORDS_FOR_MISSING = frozenset(MISSING)


class Column(NamedTuple):
    """A column of any type, as the index of each row's value among the distinct ones.

    Attributes:
        level: That index, or -1 for a missing value. The values are in rising order, as numbers
            or else as text.
        values: If the values are numbers, the distinct ones. Otherwise None.
    """

    level: Int[np.ndarray, " rows"]
    values: Float[np.ndarray, " levels"] | None

    @property
    def has_fractions(self) -> bool:
        """Whether some value is a number that is not whole, as no count or name is."""
        return self.values is not None and bool((np.nan_to_num(self.values) % 1 > 0).any())

    def at(self, rows: np.ndarray | slice) -> "Column":
        return self._replace(level=self.level[rows])


def as_columns(others: Any, rows: int) -> dict[str, Column]:
    """Converts what a user gave as `others`: a dict of arrays, a DataFrame, or None."""
    if others is None:
        return {}
    if not hasattr(others, "items"):
        raise ValueError("others must be a dict from names to columns, or a DataFrame.")
    columns = {}
    for name, cells in others.items():
        if (shape := np.shape(cells)) != (rows,):
            raise ValueError(f"others[{name!r}] has shape {shape}, for {rows:,} rows.")
        columns[str(name)] = _as_column(cells)
    return columns


def _as_column(cells: Any) -> Column:
    if (coded := codes_and_categories(cells)) is not None:
        return _from_texts(*coded)
    cells = np.asarray(cells)
    if cells.dtype.kind in "biuf":
        values, level = np.unique(cells, return_inverse=True)
        return Column(np.where(cells == cells, level, -1), values.astype(float))
    if cells.dtype.kind in "mM":
        return _as_column(np.where(np.isnat(cells), np.nan, cells.astype(np.int64)))
    # A dict is much faster than sorting, for text.
    known: dict[str, int] = {}
    level = np.fromiter((known.setdefault(str(x), len(known)) for x in cells.tolist()), int)
    return _from_texts(level, np.array([*known], object))


def _from_texts(level: np.ndarray, texts: np.ndarray) -> Column:
    """Builds a column from each row's index among some distinct texts."""
    is_missing = np.fromiter((text in _WORDS_FOR_MISSING for text in texts), bool)
    # A stray word, such as a question mark, leaves a column of numbers one.
    sample = level[thinned(len(level), 1000)]
    is_word = np.isnan([_number_in(text) for text in texts[sample]]) & ~is_missing[sample]
    numbers = np.array([_number_in(text) for text in texts]) if is_word.mean() < 0.1 else None
    if numbers is not None:
        is_missing |= np.isnan(numbers)
    # A float cannot tell long identifiers apart, so the texts are ranked and not merged.
    order = np.argsort(texts if numbers is None else numbers)
    rank = np.where(is_missing, -1, np.argsort(order))
    return Column(rank[level], None if numbers is None else numbers[order])


def _number_in(text: str) -> float:
    """Reads a text as a number, or as NaN. Only the order matters, so it may be rough."""
    # Of several marks, all but the last separate thousands.
    try:
        return float(re.sub(r"[.,](?=.*[.,])|[\s$€£%]", "", text).replace(",", "."))
    except ValueError:
        return np.nan


@dataclasses.dataclass(frozen=True)
class Steps:
    """The rows of a log of either kind, in the order in which they happened.

    Attributes:
        episode: Each row's episode, numbered from 0.
        step: How many rows of its episode come before it.
        state: A number that is equal for rows with equal states or observations.
        choice: A number that is equal for rows with equal states and actions.
        action: A number that is equal for rows with equal, or if continuous similar, actions.
        next_state: The state that the row leads to, or -1 where that is not known.
        row_numbers: What an error calls each row.
        features: Some numbers that were known before each action, by name.
        others: The columns that have no role, by name.
        is_markov: Whether the states are a model's, and not features that a policy may read.
        assume: The names of what the user has declared.
    """

    episode: Int[np.ndarray, " rows"]
    step: Int[np.ndarray, " rows"]
    state: Int[np.ndarray, " rows"]
    choice: Int[np.ndarray, " rows"]
    action: Int[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    terminated: Bool[np.ndarray, " rows"]
    next_state: Int[np.ndarray, " rows"]
    row_numbers: Int[np.ndarray, " rows"]
    features: Mapping[str, np.ndarray]
    others: Mapping[str, Column]
    is_markov: bool
    assume: frozenset[str]

    def __len__(self) -> int:
        return len(self.step)

    @cached_property
    def following(self) -> Int[np.ndarray, " rows"]:
        """For each row, the next one of its episode, or -1."""
        return next_in_group(self.episode)

    @cached_property
    def starts(self) -> Int[np.ndarray, " episodes"]:
        """The first row of each episode."""
        return np.flatnonzero(self.step == 0)

    @cached_property
    def totals(self) -> Float[np.ndarray, " rows"]:
        """For each row, the sum of all the rewards of its episode."""
        return np.bincount(self.episode, self.reward)[self.episode]

    @cached_property
    def measurements(self) -> list[np.ndarray]:
        """The features. If none were named, the other columns that could be observations."""
        # Whole numbers are left out, since they may count days or batches.
        unnamed = [column.level for column in self.others.values() if column.has_fractions]
        return list(self.features.values()) or unnamed

    def head(self, count: int) -> "Steps":
        """Returns the first rows, with the episodes that go on past them cut short."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        first: dict[str, Any] = {
            k: x[:count] for k, x in fields.items() if isinstance(x, np.ndarray)
        }
        features = {name: values[:count] for name, values in self.features.items()}
        others = {name: column.at(np.s_[:count]) for name, column in self.others.items()}
        return dataclasses.replace(self, **first, features=features, others=others)

    def fault(self, row: int | np.integer, cause: str) -> BadRow:
        return BadRow(self.row_numbers[row], cause)


def how_to_ignore(name: str) -> str:
    """Returns the words that end an error about one of the `others`."""
    return f"give the reader ignore=[{name!r}] (--ignore). With arrays, leave it out of `others`"

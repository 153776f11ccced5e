"""The record of steps, and the columns that it holds beside those with a role."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from confbound.steps._episodes import MISSING, BadRow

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

    def at(self, rows: np.ndarray) -> "Column":
        return self._replace(level=self.level[rows])


def as_columns(others: Any, rows: int) -> dict[str, Column]:
    """Converts what a user gave as `others`: a dict of arrays, a DataFrame, or None."""
    if others is None:
        return {}
    if not hasattr(others, "items"):
        raise ValueError("others must be a dict from names to columns, or a DataFrame.")
    columns = {}
    for name, cells in others.items():
        if (cells := np.asarray(cells)).shape != (rows,):
            raise ValueError(f"others[{name!r}] has shape {cells.shape}, for {rows:,} rows.")
        columns[str(name)] = _as_column(cells)
    return columns


def _as_column(cells: np.ndarray) -> Column:
    if cells.dtype.kind in "biuf":
        values, level = np.unique(cells, return_inverse=True)
        return Column(np.where(cells == cells, level, -1), values.astype(float))
    # A dict is much faster than sorting, for text.
    known: dict[str, int] = {}
    level = np.fromiter((known.setdefault(str(x), len(known)) for x in cells.tolist()), int)
    texts = np.array([*known], object)
    is_missing = np.array([text in _WORDS_FOR_MISSING for text in texts])
    numbers = np.array([_number_in(text) for text in texts])
    # A stray word, such as a question mark, leaves a column of numbers one.
    is_numeric = np.mean(np.isnan(numbers[level]) & ~is_missing[level]) < 0.1
    is_missing |= is_numeric & np.isnan(numbers)
    # A float cannot tell long identifiers apart, so the texts are ranked and not merged.
    order = np.argsort(numbers if is_numeric else texts)
    level = np.where(is_missing[level], -1, np.argsort(order)[level])
    return Column(level, numbers[order] if is_numeric else None)


def _number_in(text: str) -> float:
    """NaN if it is none. Only the order of the numbers matters here, so a rough reading will do."""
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
        unnamed = [
            level
            for level, values in self.others.values()
            if values is not None and (np.nan_to_num(values) % 1 > 0).any()
        ]
        return list(self.features.values()) or unnamed

    def fault(self, row: int | np.integer, cause: str) -> BadRow:
        return BadRow(self.row_numbers[row], cause)


def next_in_group(group: np.ndarray) -> np.ndarray:
    """For each row, the next one that is in the same group, or -1."""
    order = np.argsort(group, kind="stable").astype(np.int32)
    goes_on = group[order[1:]] == group[order[:-1]]
    following = np.full(len(group), -1, np.int32)
    following[order[:-1][goes_on]] = order[1:][goes_on]
    return following


def previous_in_group(group: np.ndarray) -> np.ndarray:
    """For each row, the one before it that is in the same group, or -1."""
    backwards = next_in_group(group[::-1])[::-1]
    return np.where(backwards < 0, -1, len(group) - 1 - backwards)


def how_to_ignore(name: str) -> str:
    """The words that end an error about one of the `others`."""
    return f"give the reader ignore=[{name!r}] (--ignore), or leave it out of `others`"

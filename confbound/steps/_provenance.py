"""Which rows a policy was chosen on, so that those rows are never used to judge it.

A policy is a bare array or a pytree of them, with no room for a note. So the note is kept here for
as long as the array lives, and a policy's file has it in a column.
"""

import hashlib
import re
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree


class TrainingRows(NamedTuple):
    """The leading rows of some log, by their number and a digest that ignores their order."""

    length: int
    digest: str

    @staticmethod
    def of(keys: Float[np.ndarray, " rows"]) -> "TrainingRows":
        """From the `row_keys` of those rows."""
        return TrainingRows(len(keys), hashlib.sha256(np.sort(keys).tobytes()).hexdigest()[:16])

    @staticmethod
    def parse(text: str) -> "TrainingRows | None":
        found = re.fullmatch(r"(\d+) rows of log ([0-9a-f]{16})", text.casefold())
        return None if found is None else TrainingRows(int(found[1]), found[2])

    def __str__(self) -> str:
        return f"{self.length} rows of log {self.digest}"

    def lead(self, keys: Float[np.ndarray, " rows"]) -> bool:
        """Whether they are the leading rows of the log that has these keys."""
        return TrainingRows.of(keys[: self.length]) == self


def row_keys(*columns: tuple[np.ndarray, Sequence[str] | None]) -> Float[np.ndarray, " rows"]:
    """One number for each row, which is the same in a longer log and under either precision.

    Args:
        columns: Each is an array `[rows, ...]`, with its labels if it holds indices into some.
    """
    keys = np.zeros(len(columns[0][0]))
    for values, labels in columns:
        values = np.asarray(values)
        if labels is not None and values.dtype.kind != "f":
            # A longer log may have more labels, which moves the indices.
            codes = np.array([zlib.crc32(label.encode(errors="replace")) for label in labels])
            values = codes.take(values, mode="clip") / 2**32
        for column in values.astype(np.float32).reshape(len(keys), -1).T:
            keys = keys * 0.7390851332151607 + column
    return keys


_TRAINED: dict[int, TrainingRows] = {}


def mark_trained(policy: PyTree, rows: TrainingRows, *, start: PyTree = None) -> None:
    """Notes that the policy's arrays were chosen on these rows, but for any that `start` has."""
    untouched = set(map(id, jax.tree.leaves(start)))
    for array in jax.tree.leaves(policy):
        if isinstance(array, np.ndarray | jax.Array) and id(array) not in untouched:
            _TRAINED[id(array)] = rows
            weakref.finalize(array, _TRAINED.pop, id(array), None)


def training_rows_of(policy: PyTree) -> set[TrainingRows]:
    """The rows that any of the policy's arrays are known to have been chosen on."""
    return {_TRAINED[key] for key in map(id, jax.tree.leaves(policy)) if key in _TRAINED}

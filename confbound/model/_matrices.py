"""A concrete configuration without its zeros, as a SciPy matrix and as a `Packed` for JAX.

A `Sparse` pads every row to the longest, and has rows for actions that are not available. In a
model from a model checker, that can be twenty numbers for each transition. So a concrete
configuration is compressed once, and the result is remembered for as long as it is in use.
"""

from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Bool, Float

from confbound.model._config import Config, Packed, Sparse, weights
from confbound.numerics import is_traced, padded_length, remembered

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# No product of two probabilities underflows, if each is at least this.
_LEAST_FACTOR = 1e-150
# A packed transition costs about as much as so many slots do.
_SLOTS_PER_TRANSITION = 4
_WIDEST_PIECE = 16
# A smaller table takes less time to apply than it does to call a compiled function.
_LEAST_PACKED_SLOTS = 2**16
# A packed list is padded to one of a few lengths, since each length is compiled anew.
_LENGTHS_PER_DOUBLING = 8


@remembered
def _transitions(config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lists the row sA + a, the successor and the probability of each possible transition."""
    table = np.asarray(weights(config))
    states, _, slots = table.shape
    entries = np.flatnonzero(table > 0)
    rows, targets = np.divmod(entries, slots)
    if isinstance(config, Sparse):
        # SciPy trusts its indices. One that is out of range has made the result invalid already.
        targets = np.asarray(config.next_state).take(entries).clip(0, states - 1)
    return rows.astype(np.int32), targets.astype(np.int32), table.take(entries)


def _by_rows(
    rows: np.ndarray, columns: np.ndarray, chances: np.ndarray, shape: tuple[int, int]
) -> "csr_array":
    """Builds a sparse matrix from entries that are sorted by row.

    Tiny probabilities are raised, so that a product of two such matrices loses no possible move.
    """
    from scipy.sparse import csr_array

    starts = np.zeros(shape[0] + 1, np.int32)
    np.cumsum(np.bincount(rows, minlength=shape[0]), out=starts[1:])
    return csr_array((np.maximum(chances, _LEAST_FACTOR, dtype=float), columns, starts), shape)


@remembered
def _transition_matrix(config: Config) -> "csr_array":
    """Returns p(s'|s,a) as a sparse matrix, with the row sA + a for each state and action."""
    states, actions, _ = weights(config).shape
    return _by_rows(*_transitions(config), (states * actions, states))


@remembered
def kernel_matrix(config: Config, policy: Float[np.ndarray, "S A"]) -> "csr_array":
    """Returns the state kernel Σ_a π(a|s) p(s'|s,a), with one entry for each possible move.

    Which entries it has is exact. Their values are not, and may serve only work that is checked.
    """
    states, actions = policy.shape
    taken = np.flatnonzero(policy > 0).astype(np.int32)
    choices = _by_rows(taken // actions, taken, policy.take(taken), (states, policy.size))
    return choices @ _transition_matrix(config)


def is_quick_to_compress(config: Config) -> bool:
    """Returns whether a concrete configuration is sparse, or small, or mostly zeros."""
    is_small = weights(config).size < _LEAST_PACKED_SLOTS
    return isinstance(config, Sparse) or is_small or packed(config) is not None


@remembered
def packed(config: Config) -> Packed | None:
    """Returns a configuration's `Packed` form, or None unless that is quicker to apply."""
    table = weights(config)
    # On an accelerator, padding costs less than a trip to the host would.
    if is_traced(config) or table.size < _LEAST_PACKED_SLOTS or jax.default_backend() != "cpu":
        return None
    if _SLOTS_PER_TRANSITION * np.count_nonzero(np.asarray(table) > 0) > table.size:
        return None
    rows, targets, chances = _transitions(config)
    lengths = np.bincount(rows)
    # Pieces of half the mean length of a row waste few slots.
    width = int(np.clip(len(rows) // (2 * len(lengths) + 1), 1, _WIDEST_PIECE))
    pieces = -(-lengths // width)
    spare = width * pieces - lengths
    # In the flattened pieces, each transition is shifted by the unused slots of earlier rows.
    places = np.arange(len(rows)) + (spare.cumsum() - spare)[rows]

    count = padded_length(int(pieces.sum()), _LENGTHS_PER_DOUBLING)
    row = np.zeros(count, np.int32)
    next_state, probability = (np.zeros((count, width), x.dtype) for x in (targets, chances))
    row[places // width], next_state.flat[places], probability.flat[places] = rows, targets, chances
    with jax.ensure_compile_time_eval():
        return Packed(*map(jax.device_put, (row, next_state, probability)), shape=table.shape[:2])


def packed_rows(config: Config, is_taken: Bool[np.ndarray, "S A"]) -> Packed | None:
    """Packs only the marked rows of a concrete `Sparse`, or gives None unless they are few."""
    taken = np.flatnonzero(is_taken).astype(np.int32)
    if not isinstance(config, Sparse) or 2 * len(taken) > is_taken.size:
        return None
    row = np.pad(taken, (0, padded_length(len(taken), _LENGTHS_PER_DOUBLING) - len(taken)))
    next_state, probability = (
        np.asarray(x).reshape(is_taken.size, -1).take(row, 0)
        for x in (config.next_state, config.probability)
    )
    probability[len(taken) :] = 0
    return Packed(row, next_state, probability, shape=is_taken.shape)  # pyright: ignore[reportArgumentType]

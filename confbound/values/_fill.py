"""Predicts from a chain's graph whether a sparse LU is quicker than iterating.

A factorisation cannot be interrupted, and on a large random graph it would take hours. So its cost
is estimated beforehand. For a concrete chain, KLU's own analysis does that. A compiled program
cannot read that estimate, and bounds the cost itself. Only the moves within a strongly connected
component cause fill-in. If each component is put in breadth-first order, the factors stay within
the envelope of the matrix (George and Liu, 1981), whose size is easy to count.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from confbound.model import Chain, components
from confbound.numerics import numpy_unless_traced

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Iterating takes about as long as this many operations of a factorisation, times the number of
# states, times the horizon 1/(1 - γ).
_OPERATIONS_PER_STEP = 256
_LONGEST_HORIZON = 1000
_MAX_FILL = 2**26
# Below this discount, iteration is done in about the time that it takes to search the graph.
_SHORT_SIGHTED = 0.97
_PROBE_STEPS = 4
_QUICK_CONTRACTION = 0.75
_LEAST_PACE = 0.01


def converges_quickly(chain: Chain, discount: Array) -> Bool[Array, ""]:
    """Returns whether iteration will be so quick that the graph is not worth searching."""
    # The sine of the squares is noise that needs no random key.
    noise = jnp.sin(jnp.arange(len(chain.policy), dtype=discount.dtype) ** 2)
    # Outside a loop, XLA would compute a state's noise anew for each transition that reads it.
    smooth = jax.lax.fori_loop(
        0, _PROBE_STEPS, lambda _, x: (x[1], chain.backup(x[1])), (noise,) * 2
    )
    return (discount < _SHORT_SIGHTED) | _is_still_smoothing(*smooth)


def mixes_quickly(kernel: "csr_array") -> bool:
    """Returns whether a concrete chain forgets its state in a few steps, as a random graph does."""
    # A chance of staying that all states share only slows time down, which costs BiCGSTAB nothing.
    staying = kernel.diagonal()
    pace = max(1 - staying.min(), _LEAST_PACE)
    before = after = np.random.default_rng(0).random(len(staying))
    for _ in range(_PROBE_STEPS):
        before, after = after, after + (kernel @ after - after) / pace
    return _is_still_smoothing(before, after)


def _is_still_smoothing(before: Any, after: Any) -> Any:
    """Returns whether the last of `_PROBE_STEPS` backups of noise has still smoothed it much.

    On a random graph every step does. On a grid only the first few do, and on a nearly
    deterministic chain none does.
    """
    return after.std() < _QUICK_CONTRACTION * before.std()


def is_affordable(operations: Any, fill: Any, states: int, discount: Any) -> Any:
    """Returns whether LU factors are quicker than iterating, and fit in memory.

    Args:
        operations: The arithmetic that it takes to compute the factors.
        fill: The number of entries in them.
    """
    xp, discount = numpy_unless_traced(discount)
    horizon = 1 / xp.maximum(1 - discount, 1 / _LONGEST_HORIZON)
    return (operations <= _OPERATIONS_PER_STEP * horizon * states) & (fill <= _MAX_FILL)


def envelope(targets: Int[Array, "S W"]) -> tuple[Array, Array]:
    """Bounds the operations and the fill-in of factorising a graph, in which -1 marks no edge."""
    forest, states = components(targets), len(targets)
    places = jnp.arange(states, dtype=np.int32)
    place = jnp.zeros_like(places).at[forest.order].set(places)
    is_inside = (targets >= 0) & (forest.root[targets] == forest.root[:, None])
    # The states are renumbered in breadth-first order. An edge that leaves its component causes no
    # fill-in, so it is put on the diagonal, as is an unused slot.
    rows = jnp.broadcast_to(place[:, None], targets.shape)
    columns = jnp.where(is_inside, place[targets], rows)

    def front(own: Array, other: Array) -> Array:
        """Counts, for each pivot, the later rows or columns that have an entry at or before it."""
        return (jnp.bincount(places.at[own].min(other), length=states) - 1.0).cumsum()

    below, beside = front(rows, columns), front(columns, rows)
    # Each update of an entry is a multiplication and an addition.
    return 2 * (below * beside).sum(), (below + beside).sum()

"""Searches the graph of a traced chain, in time that is linear in its size.

A search by sweeps takes one pass over the whole chain for each step of depth. That suits an
accelerator, but on a CPU it takes hundreds of times as long as visiting each edge once. So here are
breadth-first and depth-first search, as loops over single edges. XLA compiles such a loop into one
native function. Concrete graphs are left to SciPy.

These loops must run only on a CPU. For a GPU, jaxlib 0.11.2 mistakes an index that lags behind the
loop's counter for a second counter, and writes to the wrong place.

A graph is given as `targets[S, W]`, which lists the successors of each state, with -1 for none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

from confbound.numerics import every

Targets = Int[Array, "S W"]
# For each array, the index to write to and the value to write.
_Writes = tuple[tuple[Array, Array], ...]
_NONE = np.int32(-1)


class Edges(NamedTuple):
    """The edges that leave each state, as linked lists. Each list ends in -1.

    Attributes:
        first: The first edge of each state.
        after: For each edge, the next one of the same state.
        end: The state to which each edge leads.
    """

    first: Int[Array, " S+1"]
    after: Int[Array, " edges"]
    end: Int[Array, " edges"]


class Forest(NamedTuple):
    """What a breadth-first search has found.

    Attributes:
        order: The states in the order in which they were found, if all of them were.
        root: For each state, the seed from which it was found, or -1.
        level: For each state, the number of steps from that seed.
    """

    order: Int[Array, " S"]
    root: Int[Array, " S"]
    level: Int[Array, " S"]


class Moves(NamedTuple):
    """The distinct edges between different states, in lists whose first `count` places are used.

    Attributes:
        of_slot: For each slot, the place of its edge. It is -1 for an unused slot or a loop.
    """

    origin: Int[Array, " slots"]
    target: Int[Array, " slots"]
    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    of_slot: Int[Array, "S W"]


def distinct_moves(targets: Targets) -> Moves:
    """Lists a graph's edges without its unused slots, its loops and its repetitions."""
    states, width = targets.shape
    slots, ends = targets.size, targets.ravel()

    def step(state: tuple[Array, ...], arrays: tuple[Array, ...]) -> tuple[Any, _Writes]:
        """Lists the edge in one slot, unless it is unused, a loop or a repeat.

        The arrays are the latest edge into each state, and the three lists of `Moves`.
        """
        slot, count = state
        latest, origins, *_ = arrays
        origin, target = jax.lax.div(slot, np.int32(width)), _at(ends, slot)
        # The latest edge into the target repeats this one if it comes from the same state.
        earlier = _at(latest, target)
        repeats = (earlier >= 0) & (_at(origins, earlier) == origin)
        is_edge = (target >= 0) & (target != origin)
        is_new = is_edge & ~repeats
        place = jnp.where(is_new, count, jnp.where(is_edge, earlier, _NONE))
        # With nothing to list, the writes go to the spare last entries.
        listed = jnp.where(is_new, count, slots)
        marked = jnp.where(is_new, target, states)
        writes = (marked, count), (listed, origin), (listed, target), (slot, place)
        return (slot + 1, count + is_new), writes

    _, *lists = _scalar_loop(lambda x: x[0] < slots, step, (0, 0), (states, *(slots,) * 3))
    origin, target, of_slot = (x[:slots] for x in lists)
    return Moves(origin, target, of_slot.max() + 1, of_slot.reshape(targets.shape))


def edges_of(targets: Targets, *, backwards: bool = False) -> Edges:
    """Links the edges of a graph, or those of its reverse."""
    states, width = targets.shape
    ends = targets.ravel().astype(np.int32)
    origins = jnp.arange(ends.size, dtype=np.int32) // width
    # The empty slots make up the list of one spare state, which nothing leads to.
    starts = jnp.where(ends < 0, states, ends if backwards else origins)

    def link(edge: Array, arrays: tuple[Array, ...]) -> tuple[Array, _Writes]:
        """Puts an edge at the head of its state's list. The arrays are `first` and `after`."""
        start = _at(starts, edge)
        return edge + 1, ((start, edge), (edge, _at(arrays[0], start)))

    first, after = _scalar_loop(lambda edge: edge < ends.size, link, 0, (states, ends.size))
    return Edges(first, after, origins if backwards else ends)


def breadth_first(edges: Edges, seeds: Int[Array, " S"]) -> Forest:
    """Searches from each seed in turn, unless it has been found already. A seed of -1 is none."""
    states = len(seeds)

    def step(state: tuple[Array, ...], arrays: tuple[Array, ...]) -> tuple[Any, _Writes]:
        """Follows an edge if one is left, or takes a state from the queue, or else a new seed."""
        # `edge` is the next to follow, or -1. `read` and `written` are the ends of the queue, and
        # `seeded` counts the seeds used. A state that is found now gets `root` and `level`.
        edge, read, written, seeded, root, level = state
        queue, roots, levels = arrays
        follows = edge >= 0
        dequeues = ~follows & (read < written)
        restarts = ~follows & ~dequeues
        met = jnp.where(follows, _at(edges.end, edge), _at(seeds, seeded))
        is_new = ~dequeues & (met >= 0) & (_at(roots, met) < 0)
        waiting = _at(queue, read)

        edge = jnp.where(follows, _at(edges.after, edge), _NONE)
        edge = jnp.where(dequeues, _at(edges.first, waiting), edge)
        root = jnp.where(restarts, met, root)
        level = jnp.where(dequeues, _at(levels, waiting) + 1, jnp.where(restarts, 0, level))
        place = jnp.where(is_new, met, states)
        writes = (written, met), (place, root), (place, level)
        return (edge, read + dequeues, written + is_new, seeded + restarts, root, level), writes

    def is_unfinished(state: tuple[Array, ...]) -> Array:
        edge, read, written, seeded, *_ = state
        return (edge >= 0) | (read < written) | (seeded < states)

    arrays = _scalar_loop(is_unfinished, step, (_NONE, 0, 0, 0, 0, 0), (states,) * 3)
    return Forest(*(array[:states] for array in arrays))


def postorder(edges: Edges) -> Int[Array, " S"]:
    """Lists the states in the order in which a depth-first search is done with them."""
    states = len(edges.first) - 1

    def step(state: tuple[Array, ...], arrays: tuple[Array, ...]) -> tuple[Any, _Writes]:
        """Follows an edge if one is left, or else returns to the parent.

        The search starts in a spare state, which has the edge k to each state k. The arrays hold
        each state's parent, the parent's edge to resume at, and the `done` states in order.
        """
        here, edge, done = state
        parents, resumptions, _ = arrays
        is_top = here == states
        returns = edge < 0
        met = jnp.where(is_top, edge, _at(edges.end, edge))
        following = jnp.where(is_top, edge + 1, _at(edges.after, edge))
        descends = ~returns & (_at(parents, met) < 0)

        place = jnp.where(descends, met, states)
        writes = (place, here), (place, following), (done, here)
        edge = jnp.where(descends, _at(edges.first, met), following)
        edge = jnp.where(returns, _at(resumptions, here), edge)
        here = jnp.where(returns, _at(parents, here), jnp.where(descends, met, here))
        return (here, edge, done + returns), writes

    return _scalar_loop(lambda x: x[2] < states, step, (states, 0, 0), (states,) * 3)[2][:states]


def components(targets: Targets) -> Forest:
    """Finds the strongly connected components, as the trees of a forest (Kosaraju's algorithm)."""
    return breadth_first(edges_of(targets, backwards=True), postorder(edges_of(targets))[::-1])


def reachable(
    targets: Targets, start: Bool[Array, " S"], *, backwards: bool
) -> tuple[Bool[Array, " S"], Array]:
    """Returns the states that `start` leads to, or that lead to it, and the most steps it takes."""

    def search(targets: Targets, start: Array) -> tuple[Array, Array]:
        seeds = jnp.where(start, jnp.arange(len(start), dtype=np.int32), _NONE)
        forest = breadth_first(edges_of(targets, backwards=backwards), seeds)
        return forest.root >= 0, forest.level.max() + 1

    def unless_settled(targets: Targets, start: Array) -> tuple[Array, Array]:
        """Skips the search if `start` holds every state or none, since it then cannot grow."""
        is_settled = every(start == start[0])
        return jax.lax.cond(is_settled, lambda *_: (start, np.int32(0)), search, targets, start)

    return one_by_one(unless_settled)(targets, start)


def one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` run a function of arrays on each member in turn, but not on a repeated one.

    The configurations in a batch mostly have the same graph, which is searched just once.
    """
    call = custom_vmap(function)

    @call.def_vmap
    def rule(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Any, Any]:
        def member(index: Array | int) -> list[Array]:
            return [x[index] if own else x for x, own in zip(arguments, is_batched, strict=True)]

        def advance(last: Any, index: Array) -> tuple[Any, Any]:
            """Runs the function on one member, or reuses `last` if it equals the member before."""
            is_new = index == 0
            for now, before in zip(member(index), member(index - 1), strict=True):
                is_new |= ~every(now == before)
            result = jax.lax.cond(is_new, lambda: call(*member(index)), lambda: last)
            return result, result

        one = (
            jax.ShapeDtypeStruct(x.shape[own:], x.dtype)
            for x, own in zip(arguments, is_batched, strict=True)
        )
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *one))
        if size == 0:
            results = jax.tree.map(lambda x: x[None][:0], nothing)
        else:
            _, results = jax.lax.scan(advance, nothing, jnp.arange(size))
        return results, jax.tree.map(lambda _: True, results)

    return call


def _scalar_loop(
    is_unfinished: Callable[[Any], Array],
    step: Callable[[Any, tuple[Array, ...]], tuple[Any, _Writes]],
    start: Any,
    lengths: tuple[int, ...],
) -> tuple[Array, ...]:
    """Repeats a step that reads some arrays, and writes one integer into each. Returns the arrays.

    They start at -1, and each has a spare last entry for a step that has nothing to write. XLA
    copies a whole array if a loop's body may read it after it has been overwritten. So each write
    is put off until the start of the next step, where it comes before all of the reads.

    Args:
        step: `(state, arrays) -> (state, writes)`, with one `(index, value)` for each array.
        start: The first state, a pytree of integers.
        lengths: The length of each array, without its spare entry.
    """

    def written(arrays: tuple[Array, ...], writes: _Writes) -> tuple[Array, ...]:
        return tuple(
            jax.lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
            for x, (index, value) in zip(arrays, writes, strict=True)
        )

    def advance(carry: tuple[Any, _Writes, tuple[Array, ...]]) -> Any:
        state, writes, arrays = carry
        arrays = written(arrays, writes)
        return *step(state, arrays), arrays

    nothing = tuple((length, _NONE) for length in lengths)
    arrays = tuple(jnp.full(length + 1, _NONE) for length in lengths)
    first = *jax.tree.map(np.int32, (start, nothing)), arrays
    _, writes, arrays = jax.lax.while_loop(lambda carry: is_unfinished(carry[0]), advance, first)
    return written(arrays, writes)


def _at(array: Array, index: Array) -> Array:
    """Reads one entry. An index out of range, such as -1, reads the nearest end."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

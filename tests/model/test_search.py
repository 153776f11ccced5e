"""The compiled searches of a graph, against SciPy's."""

import jax
import numpy as np
import pytest
from scipy.sparse import csgraph, csr_array

from confbound.model._search import components, distinct_moves, reachable
from confbound.values._fill import envelope

pytestmark = pytest.mark.cpu_only

STATES, WIDTH = 300, 4


@jax.jit
def everything(targets, start):
    both_ways = [reachable(targets, start, backwards=x)[0] for x in (False, True)]
    return both_ways, components(targets), distinct_moves(targets), envelope(targets)


def random_graph(seed):
    random = np.random.default_rng(seed)
    reach = random.choice([2, 10, STATES])
    ends = np.arange(STATES)[:, None] + random.integers(-reach, reach + 1, (STATES, WIDTH))
    targets = np.where(random.random(ends.shape) < random.random(), ends % STATES, -1)
    return targets.astype(np.int32), random.random(STATES) < random.choice([0, 0.01, 0.5, 1])


def test_searches_agree_with_scipy_on_random_graphs():
    for seed in range(60):
        targets, start = random_graph(seed)
        both_ways, forest, moves, _ = jax.tree.map(np.asarray, everything(targets, start))
        origin, slot = np.nonzero(targets >= 0)
        target = targets[origin, slot]
        # The shortest paths of SciPy 1.14 take only 32-bit indices.
        graph = csr_array((np.ones(len(origin)), np.int32([origin, target])), (STATES, STATES))
        connected = np.isfinite(csgraph.shortest_path(graph))
        np.testing.assert_array_equal(
            both_ways, [connected[start].any(0), connected[:, start].any(1)]
        )
        np.testing.assert_array_equal(forest.root[:, None] == forest.root, connected & connected.T)
        assert sorted(forest.order) == list(range(STATES))

        listed = list(zip(moves.origin[: moves.count], moves.target[: moves.count], strict=True))
        edges = list(zip(origin, target, strict=True))
        assert sorted(listed) == sorted({(s, t) for s, t in edges if s != t})
        for (s, t), place in zip(edges, moves.of_slot[origin, slot], strict=True):
            assert (s, t) == ((s, s) if place < 0 else listed[place])


def test_the_envelope_bounds_the_fill_of_eliminating_in_its_order():
    for seed in range(10):
        targets, start = random_graph(seed)
        _, forest, _, (operations, fill) = jax.tree.map(np.asarray, everything(targets, start))
        origin, slot = np.nonzero(targets >= 0)
        pattern = np.zeros((STATES, STATES), bool)
        pattern[origin, targets[origin, slot]] = True
        pattern = (pattern & (forest.root[:, None] == forest.root))[
            np.ix_(forest.order, forest.order)
        ]
        updates = entries = 0
        for k in range(STATES):
            below, beside = pattern[k + 1 :, k], pattern[k, k + 1 :]
            pattern[k + 1 :, k + 1 :] |= np.outer(below, beside)
            updates, entries = (
                updates + below.sum() * beside.sum(),
                entries + below.sum() + beside.sum(),
            )
        assert entries <= fill <= 8 * entries
        assert 2 * updates <= operations


@pytest.mark.optimised
def test_each_loop_is_one_native_function_that_copies_no_array():
    """Otherwise a search would be right, but a hundred times slower, or quadratic."""
    shapes = jax.ShapeDtypeStruct((50_000, WIDTH), "int32"), jax.ShapeDtypeStruct((50_000,), bool)
    program = everything.lower(*shapes).compile().as_text()
    assert program.count(" while(") == program.count("xla_cpu_small_call") >= 9
    bodies = {
        line.split("body=")[1].split(",")[0] for line in program.splitlines() if " while(" in line
    }
    for computation in program.split("\n\n"):
        if computation.split(" ")[0] in bodies:
            copies = [line for line in computation.splitlines() if " copy(" in line]
            assert all("[]" in line.split(" copy(")[0] for line in copies)
            bodies.remove(computation.split(" ")[0])
    assert not bodies

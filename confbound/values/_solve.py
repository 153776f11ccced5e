"""Chooses a solver for a chain's linear systems, runs it, and differentiates the solution.

`choose_solver` is the one place that decides among the methods of `_linear`. Gradients come from
`lax.custom_linear_solve`, which solves the transposed system and never differentiates an iteration.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from confbound.model import (
    Chain,
    LongRunGuess,
    Sparse,
    dense,
)
from confbound.numerics import (
    finite_or_zero,
    frozen,
    is_traced,
    refuse_large,
)
from confbound.values._linear import Operator, Solve, band, by_blocks, dense_lu, iterate, sparse_lu
from confbound.values._systems import (
    BLOCKS,
    DENSE_LU,
    ITERATION,
    SOLVERS,
    SPARSE_LU,
    ByState,
    LinearSystem,
    Solution,
    Solver,
)

# Up to here, factorising a sparse chain is quicker and surer than iterating.
_MAX_FACTORED_SPARSE_STATES = 512
# Beyond this, a few steps from a nearby solution are quicker than factorising.
_MAX_FACTORED_NEARBY_STATES = 128
_MAX_ITERATIONS = 100_000
# For each state, sparse factors cost about the square of the band, and iterating this much for each
# step of the horizon.
_OPERATIONS_PER_STEP = 128
_LONGEST_HORIZON = 1000
_MAX_FILL = 2**24
# Blocks shrink as the chain grows, to stay within so many numbers, and are eliminated one by one.
_BLOCK_ELEMENTS = 2**19
_MAX_BLOCK = 32
_MIN_BLOCK = 4


def choose_solver(system: LinearSystem) -> str:
    """Names the quickest solver for the system's shapes, and its values if they are known.

    Block elimination has the last word itself, when it runs: it leaves a chain that it does not
    suit to the iteration.
    """
    config, states = system.chain.config, len(system.reward)
    if system.max_iterations is not None:
        return ITERATION
    if not (isinstance(config, Sparse) and states > _MAX_FACTORED_SPARSE_STATES):
        few_steps = system.nearby is not None and states > _MAX_FACTORED_NEARBY_STATES
        return DENSE_LU if system.may_collapse and not few_steps else ITERATION
    if jax.default_backend() == "cpu" and not is_traced(system):
        return SPARSE_LU if _has_a_narrow_band(system) else ITERATION
    has_blocks = system.classes is None and states * _MIN_BLOCK <= _BLOCK_ELEMENTS
    return BLOCKS if has_blocks else ITERATION


def _has_a_narrow_band(system: LinearSystem) -> bool:
    """Returns whether sparse factors would be cheaper than iterating, and would fit in memory."""
    width, states = int(band(jax.tree.map(np.asarray, system.chain.config))), len(system.reward)
    horizon = 1 / max(1 - float(system.discount), 1 / _LONGEST_HORIZON)
    return width**2 <= _OPERATIONS_PER_STEP * horizon and width * states <= _MAX_FILL


def solve(system: LinearSystem) -> Solution:
    """Solves both systems with the chosen solver, and differentiates them implicitly."""
    solver = choose_solver(system)
    if solver == SPARSE_LU:
        with np.errstate(all="ignore"):
            return _solve(jax.tree.map(np.asarray, system), solver)
    if solver == DENSE_LU:
        # LU needs no starting point, and without one a candidate shares `evaluate`'s program.
        system = dataclasses.replace(system, nearby=None)
    if system.nearby is not None and _builds_a_kernel(system):
        return _solve_nearby(system)
    return _solve_compiled(system, solver)


def _builds_a_kernel(system: LinearSystem) -> bool:
    """Returns whether a dense chain will be collapsed to an S×S kernel before it is solved."""
    return system.may_collapse and not isinstance(system.chain.config, Sparse)


@custom_vmap
def _solve_nearby(system: LinearSystem) -> Solution:
    """Iterates from a nearby occupancy. It exists for its rule under `vmap`, which follows."""
    return _solve_compiled(system, ITERATION)


@_solve_nearby.def_vmap
def _solve_each(_: int, is_batched: list[Any], systems: LinearSystem) -> tuple[Solution, Any]:
    """Solves a batch, and builds no kernels if its policies share a dense configuration.

    A step of the iteration is then one matrix product for the whole batch.
    """

    def solve_one(system: LinearSystem) -> Solution:
        has_own_config = is_batched[0].chain.config
        return _solve_compiled(dataclasses.replace(system, may_collapse=has_own_config), ITERATION)

    axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
    solutions = jax.vmap(solve_one, axes)(systems)
    return solutions, jax.tree.map(lambda _: True, solutions)


def _solve(system: LinearSystem, solver: str) -> Solution:
    """Solves for the visits and the values, under any kind of return.

    It uses only operations that NumPy has too, so the sparse solver compiles nothing.
    """
    forward, backward, used = _operators(system, solver)
    xp: Any = np if solver == SPARSE_LU else jnp
    if system.classes is not None:
        visits, values, drift, outlook = _in_the_long_run(system, forward, backward, xp)
        return Solution(visits, values, drift, None, None, used, outlook)
    visits = forward(system.initial)
    if system.reach is not None:
        # The rewards cannot be centred, since a constant would pay for length.
        values, remaining = backward(xp.stack([system.reward, system.reach.ending]))
        return Solution(visits, values, xp.zeros((), values.dtype), remaining, system.reach, used)
    shares = abs(visits) / (abs(visits).sum() + jnp.finfo(visits.dtype).tiny)
    drift = frozen((shares * system.reward).sum())
    return Solution(visits, backward(system.reward - drift), drift, None, None, used)


def _in_the_long_run(
    system: LinearSystem, forward: Operator, backward: Operator, xp: Any
) -> tuple[ByState, ByState, Array, LongRunGuess]:
    """Solves an average-reward chain, which may have several closed classes.

    The classes are solved apart from the way to them, which may be too long for the dtype.

    Returns:
        The long-run share of each state, the bias, the gain of one class that is reached, and a
        guess whose gains are relative to that one.
    """
    assert system.classes is not None
    root, recurrent, *_ = classes = system.classes
    reward, states = system.reward, len(root)

    def by_class(terms: Array) -> Array:
        """Gives each recurrent state the sum of the terms over its class, and the others 0."""
        size = {"minlength": states} if xp is np else {"length": states}
        return xp.where(recurrent, xp.bincount(root, terms, **size)[root], 0).astype(terms.dtype)

    is_root = recurrent & (root == xp.arange(states))
    # From the start, the visits to a class add up to the chance of entering it. From a root, they
    # are the stationary distribution of its class.
    arrivals, shares = forward(xp.stack([system.initial, is_root]))
    # Within a class this gives the bias up to a constant, with the gain at the root. A reward of 1
    # on the transient states gives the steps until a class is entered.
    relative, remaining = backward(xp.stack([recurrent * reward, ~recurrent]))
    drift = frozen(relative[root[classes.settled.argmax()]])
    gains = backward(recurrent * (relative[root] - drift))
    # The bias has a stationary mean of 0 in each class, and is carried back to transient states.
    means = by_class(shares * relative)
    on_the_way = backward(xp.where(recurrent, -means, reward - drift - gains))
    bias = relative + xp.where(recurrent, -means, on_the_way)
    # A class that takes for ever to reach still gets a share, in case there is no other.
    chances = xp.maximum(by_class(arrivals), jnp.finfo(reward.dtype).eps ** 2)
    outlook = LongRunGuess(classes, gains, remaining, ~recurrent * arrivals)
    return classes.settled * chances * shares, bias, drift, outlook


_solve_compiled = jax.jit(_solve, static_argnums=1)


def visits_from(kernel: Float[Array, "S S"], discount: Array) -> Operator:
    """Returns the map from any start measure to its discounted visits under a dense kernel."""
    nothing = jnp.zeros_like(kernel[0])
    system = LinearSystem(Chain.of_kernel(kernel[:, None]), discount, nothing, nothing)
    return _operators(system, choose_solver(system))[0]


def _operators(system: LinearSystem, solver: str) -> tuple[Operator, Operator, Solver]:
    """Returns two differentiable solves, and a record of the solver that they use.

    The first maps a start measure to its visits, and the second a reward to its values. Both also
    take a stack of right-hand sides.
    """
    chain, discount, index = system.chain, system.discount, np.int32(SOLVERS.index(solver))
    if solver == SPARSE_LU:
        direct = sparse_lu(chain.config, discount, system.classes)
        return lambda b: direct(b, True), lambda b: direct(b, False), Solver(index)
    if _builds_a_kernel(system):
        chain = chain.collapsed()
    fixed_chain, fixed_system = frozen((chain, system))
    if solver == DENSE_LU:
        inverse = _factorised(fixed_chain, fixed_system)
    elif solver == BLOCKS:
        inverse, index = _eliminated(fixed_chain, fixed_system)
    else:
        inverse = partial(_iterated, fixed_chain, fixed_system)

    def implicit(transposed: bool) -> Operator:
        def solved(b: Array) -> Array:
            return jax.lax.custom_linear_solve(
                partial(_left_side, chain, system, transposed),
                b,
                lambda _, b: inverse(b, transposed),
                lambda _, b: inverse(b, not transposed),
            )

        return jnp.vectorize(solved, signature="(s)->(s)")

    return implicit(True), implicit(False), Solver(index)


def _left_side(chain: Chain, system: LinearSystem, transposed: bool, x: Array) -> Array:
    """Applies the system's matrix, or its transpose, to x."""
    left = x - system.discount * (chain.push(x) if transposed else chain.backup(x))
    if system.classes is None:
        return left
    root, recurrent, *_ = system.classes
    return left.at[root].add(recurrent * x) if transposed else left + recurrent * x[root]


def _factorised(chain: Chain, system: LinearSystem) -> Solve:
    """Builds the system's dense matrix, and returns a function that solves with it."""
    states = len(chain.policy)
    refuse_large(
        f"Factorising a dense chain of {states:,} states",
        "Give the configuration as Sparse, or set max_iterations to solve iteratively.",
        elements=states**2,
    )
    matrix = (
        jnp.eye(states, dtype=system.discount.dtype) - system.discount * dense(chain.config)[:, 0]
    )
    if (classes := system.classes) is not None:
        matrix += classes.recurrent[:, None] & (classes.root[:, None] == jnp.arange(states))
    return dense_lu(matrix)


def _eliminated(chain: Chain, system: LinearSystem) -> tuple[Solve, Array]:
    """Returns a solve by block elimination, and the index of the solver that it really uses.

    Elimination runs only if the chain is slow and narrowly banded, which is not known until run
    time. Iteration follows in any case, and stops at once if nothing is left to do.
    """
    states = len(system.reward)
    size = min(_MAX_BLOCK, _BLOCK_ELEMENTS // states)
    # A block costs about as much as half a step of the horizon does in iterations.
    suits = (2 * band(chain.config) <= size) & ((1 - system.discount) * (states / size) < 2)

    def inverse(b: Array, transposed: bool) -> Array:
        def eliminate(trip: Array, _: Array) -> Array:
            # This loop runs once or not at all. XLA hoists whatever does not depend on the counter
            # out of a loop, and would then always eliminate. So the kernel is made to depend on it.
            kernel = jax.tree.map(lambda x: jnp.where(trip == 0, x, 0), chain.config)
            return finite_or_zero(by_blocks(kernel, system.discount, size, b, transposed))

        # A loop stands in for `lax.cond`, which under `vmap` would eliminate even if that suits no
        # member of the batch.
        guess = _first_guess(system, b, transposed)
        start = jax.lax.fori_loop(0, suits.astype(int), eliminate, guess)
        return _iterated(chain, system, b, transposed, start)

    return inverse, jnp.where(suits, *(np.int32(SOLVERS.index(x)) for x in (BLOCKS, ITERATION)))


def _iterated(
    chain: Chain, system: LinearSystem, b: Array, transposed: bool, start: Array | None = None
) -> Array:
    """Solves one system iteratively, from `start` or else from a first guess."""
    layout = system.reach or system.classes
    # Without a discount, whole steps would go round a periodic chain for ever.
    pace = 1 if system.classes is None else 0.5
    return iterate(
        lambda x: pace * _left_side(chain, system, transposed, x),
        pace * b,
        _first_guess(system, b, transposed) if start is None else start,
        transposed=transposed,
        limit=system.max_iterations or _MAX_ITERATIONS,
        depth=0 if layout is None else layout.depth,
        # The residual bound multiplies the two residuals, which takes them down to rounding.
        slack=0 if system.nearby is None else 4 * float(jnp.finfo(b.dtype).eps) ** 0.5,
    )


def _first_guess(system: LinearSystem, b: Array, transposed: bool) -> Array:
    """Returns where the iteration starts: at 0 for values, and near the answer for visits."""
    if not transposed:
        return jnp.zeros_like(b)
    if system.reach is not None or system.classes is not None:
        return b
    if system.nearby is not None:
        return system.nearby / (1 - system.discount)
    # Starting with the right total mass removes the slowest mode of a push.
    return b + system.discount / (1 - system.discount) * b.mean()

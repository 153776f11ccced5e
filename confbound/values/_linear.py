"""Three ways to solve (I - γP) x = b, and the same system transposed, on any device.

They are dense LU, block elimination for a banded chain, and iteration. None is differentiated,
since `_solve` does that implicitly. No certificate trusts them either, since each measures the
residuals itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float

from confbound.model import Config, successors, weights
from confbound.numerics import FULL, peak, select, total

Operator = Callable[[Array], Array]
# The second argument says whether to transpose the system.
Solve = Callable[[Array, bool], Array]

# jaxlib splits a batch of LAPACK calls from 200,000 operations on.
_UNSPLIT_OPERATIONS = 150_000
_ITERATIONS_PER_RESTART = 100
_CROSSINGS = 8
_RESIDUAL_EPSILONS = 16
_FAST_MIXING = 0.65
# Rounding cannot explain a residual that is this many times its tolerance.
_FAR_FROM_ROUNDING = 256
# While the residual is that large, one solve may go on after this many failed rounds in all.
_RETRIES = 4


def dense_lu(matrix: Float[Array, "n n"]) -> Solve:
    """Factorises a matrix, and returns a function that solves with it, even under `vmap`."""
    # LAPACK reads by columns. Building a kernel in that order would be ten times slower.
    factors = _in_pieces(lu_factor, len(matrix) ** 3)(matrix.T)

    def solve(b: Array, transposed: bool) -> Array:
        substitute = partial(lu_solve, trans=int(not transposed))
        return _in_pieces(substitute, len(b) * b.size)(factors, b)

    return solve


def _in_pieces(function: Callable[..., Any], operations: int) -> Callable[..., Any]:
    """Makes `vmap` hand a batch to LAPACK in pieces that are too small to be split.

    On a CPU, jaxlib splits a batch over XLA's threads, and blocks one of them to wait. With as many
    such calls at once as there are cores, it waits for ever.

    Args:
        function: A LAPACK routine whose first argument is the matrix, or its factors.
        operations: About how much arithmetic one call takes.
    """
    if jax.default_backend() != "cpu":
        return function
    call = custom_vmap(lambda *arguments: function(*arguments))

    @call.def_vmap
    def rule(size: int, is_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        """Maps the function over a batch, in one call if that is small and else piece by piece."""
        # Several right-hand sides for one matrix make one call, which is never split.
        one_matrix = not any(jax.tree.leaves(is_batched[0]))
        if one_matrix or size == 1 or size * operations <= _UNSPLIT_OPERATIONS:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            result = _in_pieces(jax.vmap(function, axes), size * operations)(*arguments)
        else:
            own, shared = eqx.partition(arguments, tuple(is_batched))
            piece = max(1, _UNSPLIT_OPERATIONS // operations)
            result = jax.lax.map(lambda x: call(*eqx.combine(x, shared)), own, batch_size=piece)
        return result, jax.tree.map(lambda _: True, result)

    return call


def band(kernel: Config) -> Array:
    """Returns the longest jump of a sparse kernel, with the states' numbers taken as a ring."""
    next_state = successors(kernel)[:, 0]
    states = len(next_state)
    jumps = abs(next_state - jnp.arange(states, dtype=next_state.dtype)[:, None])
    return (jnp.minimum(jumps, states - jumps) * (weights(kernel)[:, 0] > 0)).max()


def by_blocks(kernel: Config, discount: Array, size: int, b: Array, transposed: bool) -> Array:
    """Solves a banded system by block-tridiagonal Gaussian elimination.

    Each block has `size` states, which must be at least twice the kernel's `band`.
    """
    states = len(b)
    blocks = -(-states // size)
    times = partial(jnp.matmul, precision=FULL)

    def place(state: Array) -> Array:
        """Renumbers the states from both ends in turn, so that neighbours on a ring stay close."""
        return jnp.minimum(2 * state, 2 * (states - state) - 1)

    def eliminate(last: tuple[Array, Array], block: tuple[Array, Array]) -> Any:
        """Writes a block's unknowns as `known + onwards @ (the next block's)`."""
        (last_known, last_onwards), (source, moves) = last, block
        back, within, ahead = jnp.split(moves, 3, axis=1)
        solve = dense_lu(jnp.eye(size, dtype=b.dtype) - within - times(back, last_onwards))
        solved = solve(jnp.column_stack([source + times(back, last_known), ahead]), False)
        reduced = solved[:, 0], solved[:, 1:]
        return reduced, reduced

    def substitute(following: Array, reduced: tuple[Array, Array]) -> tuple[Array, Array]:
        """Finds a block's unknowns, once those of the next block are known."""
        known, onwards = reduced
        solution = known + times(onwards, following)
        return solution, solution

    places = place(jnp.arange(states))
    origins, targets = places[:, None], place(successors(kernel)[:, 0])
    rows, columns = (targets, origins) if transposed else (origins, targets)
    # Each row has room for the block before its own, for its own, and for the one after.
    slots = 3 * size * rows + columns - size * (rows // size - 1)
    moves = jnp.zeros(3 * blocks * size**2, b.dtype).at[slots].add(discount * weights(kernel)[:, 0])
    sources = jnp.zeros(blocks * size, b.dtype).at[places].set(b)
    by_block = sources.reshape(blocks, size), moves.reshape(blocks, size, 3 * size)
    nothing = jnp.zeros(size, b.dtype), jnp.zeros((size, size), b.dtype)
    _, reduced = jax.lax.scan(eliminate, nothing, by_block)
    _, solution = jax.lax.scan(substitute, nothing[0], reduced, reverse=True)
    return solution.ravel()[places]


class _Progress(NamedTuple):
    solution: Array
    residual: Array
    iterations: Array
    stalled: Array
    failures: Array


def iterate(
    matrix: Operator,
    b: Array,
    start: Array,
    *,
    transposed: bool,
    limit: Array | int,
    depth: Array | int,
    slack: float,
) -> Array:
    """Iterates until the residual is down to rounding, or to the share `slack` of b.

    Value iteration goes first, since nothing beats it on a chain that mixes fast. Restarted
    BiCGSTAB follows. When that breaks down, as on a deterministic cycle, value iteration takes
    over for a round: it contracts the norm, so if it gains nothing either, only rounding is left.
    Without a discount it contracts only over `depth` sweeps, which solve a finite horizon exactly.
    For the average reward it may not contract at all. So a round that gains nothing is followed by
    a few more, from where it ended, while the residual is far above rounding.

    Args:
        matrix: Applies the system's matrix, which is already transposed if `transposed`.
        transposed: Whether the unknowns are visits, whose residual is measured in the L1 norm.
            That of values is measured by its largest entry.
        limit: The number of iterations after which no new round starts.
        depth: About the most steps that it takes to cross the chain, or 0 if that is not needed.
    """
    tolerance = _RESIDUAL_EPSILONS * jnp.finfo(b.dtype).eps
    # No Krylov method is done before it has crossed the chain, and a restart loses what it knew.
    per_round = jnp.minimum(limit, jnp.maximum(_ITERATIONS_PER_RESTART, _CROSSINGS * depth))

    def mass(x: Array) -> Array:
        return total(jnp.abs(x))

    norm = mass if transposed else peak
    enough = slack * norm(b)

    def negligible(state: _Progress) -> Array:
        return jnp.maximum(tolerance * norm(state.solution), enough)

    def unfinished(state: _Progress) -> Array:
        inexact = norm(state.residual) > negligible(state)
        return inexact & ~state.stalled & (state.iterations < limit)

    def at(solution: Array, iterations: Array) -> _Progress:
        return _Progress(solution, b - matrix(solution), iterations, jnp.array(False), jnp.array(0))

    def sweep(state: _Progress) -> _Progress:
        """Takes one step of value iteration, and notes whether the residual still falls fast."""
        new = at(state.solution + state.residual, state.iterations + 1)
        fast = mass(new.residual) < _FAST_MIXING * mass(state.residual)
        return new._replace(stalled=~fast & (new.iterations > depth))

    def restart(state: _Progress) -> _Progress:
        """Runs one round of BiCGSTAB, and a round of value iteration if that did not help."""
        size = norm(state.residual)
        wanted = jnp.maximum(negligible(state) / size, tolerance)
        step, _ = bicgstab(matrix, state.residual / size, tol=wanted / 2, maxiter=per_round)  # pyright: ignore[reportArgumentType]
        new = at(state.solution + size * step, state.iterations + per_round)
        helped = norm(new.residual) < size
        # Not a `cond`, which under `vmap` would copy the chain for each member of the batch.
        sweeps = jnp.where(helped, 0, per_round)
        new = jax.lax.fori_loop(0, sweeps, lambda _, x: sweep(x), select(helped, new, state))
        has_failed = ~(norm(new.residual) < size)
        is_far = size > _FAR_FROM_ROUNDING * tolerance * norm(state.solution)
        may_retry = is_far & (state.failures < _RETRIES)
        return new._replace(stalled=has_failed & ~may_retry, failures=state.failures + has_failed)

    swept = jax.lax.while_loop(unfinished, sweep, at(start, jnp.array(0)))
    return jax.lax.while_loop(
        unfinished, restart, swept._replace(stalled=jnp.array(False))
    ).solution

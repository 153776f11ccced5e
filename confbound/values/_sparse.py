"""Solves the systems of a large sparse chain directly, if its graph makes that worth while.

A concrete chain is compressed and searched by SciPy, and factorised once for all of its systems. It
is done on the host, whatever the device. A traced one has the same done inside the compiled
program. KLU runs only on a CPU, so a program for an accelerator uses block elimination instead,
which needs the states to be numbered along a band.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from confbound.model import (
    Chain,
    Classes,
    Config,
    distinct_moves,
    kernel_matrix,
    one_by_one,
    successors,
    weights,
    with_weights,
)
from confbound.numerics import anywhere, finite_or_zero, remembered, select
from confbound.values._fill import converges_quickly, envelope, is_affordable, mixes_quickly
from confbound.values._klu import Analysis, Factors, solve_traced
from confbound.values._linear import Solve, band, by_blocks
from confbound.values._systems import BLOCKS, ITERATION, SPARSE_LU, LinearSystem, Solver

# A compiled search keeps several lists with a place for each slot.
_MAX_TRACED_SLOTS = 2**23
# Blocks shrink as the chain grows, to stay within so many numbers, and are eliminated one by one.
_BLOCK_ELEMENTS = 2**19
_MAX_BLOCK = 32
_MIN_BLOCK = 4


def concrete_factors(system: LinearSystem) -> Solve | None:
    """Factorises a system whose small arrays are in NumPy, or returns None to have it iterated."""
    chain, ending = system.chain, None if system.reach is None else system.reach.ending
    return _sparse_factors(chain.config, chain.policy, system.discount, ending, system.classes)


@remembered
def _sparse_factors(
    config: Config, policy: Any, discount: Any, ending: Any, classes: Classes | None
) -> Solve | None:
    """Factorises I - γP, or returns None if the chain mixes quickly or the factors cost too much.

    It is remembered since a search often solves one chain for several rewards.

    Args:
        ending: Marks the states that are not terminal and from which an episode surely ends. The
            rows of P count as 0 elsewhere. None without terminal states.
        classes: The closed classes for the average reward, and otherwise None.
    """
    kernel, states = kernel_matrix(config, policy), len(policy)
    if mixes_quickly(kernel):
        return None

    moves: Any = (
        float(discount) * kernel if classes is None else _less_roots(kernel, discount, classes)
    )
    (rows, columns), entries = moves.tocoo().coords, moves.data
    is_used = np.True_ if ending is None else ending[rows]
    loops = np.flatnonzero(is_used & (rows == columns))
    others = np.flatnonzero(is_used & (rows != columns))
    analysis = _analysis(states, rows[others], columns[others], flipped=classes is None)
    if not is_affordable(analysis.operations, analysis.fill, states, discount):
        return None
    diagonal = 1 - np.bincount(rows[loops], entries[loops], states)
    factors = Factors(analysis, diagonal, -entries[others])
    return factors if classes is None else partial(_refined, factors, moves)


def _refined(factors: Solve, moves: Any, b: Any, transposed: bool) -> Any:
    """Solves with I - `moves`, and then corrects the answer by solving for its residual.

    The matrix of the average reward is not diagonally dominant, so its factors can lose digits.
    """
    x: Any = factors(b, transposed)
    residual = b - x + x @ (moves if transposed else moves.T)
    return x + factors(residual.astype(b.dtype), transposed)


def _less_roots(kernel: Any, discount: np.ndarray, classes: Classes) -> Any:
    """Returns γP, less 1 from each recurrent state to its root, as `LinearSystem` explains."""
    from scipy.sparse import csr_array

    places = np.arange(kernel.shape[0]), classes.root
    return float(discount) * kernel - csr_array((classes.recurrent * 1.0, places), kernel.shape)


# Configurations that differ only in their probabilities share it.
_analysis = remembered(Analysis)


def traced_factors(
    chain: Chain, system: LinearSystem, iterate: Callable[..., Array]
) -> tuple[Solve, Solver]:
    """Returns a solve for a collapsed chain, and the solver that it really uses.

    Whether a direct method suits the chain is not known until the program runs.

    Args:
        iterate: `(b, transposed, direct, is_solved) -> x`, for a chain that none suits.
    """
    is_sparse, by_klu = _by_klu_if_suited(chain, system)
    is_banded, in_blocks = _in_blocks(chain, system)
    iteration = Solver.named(ITERATION)
    is_direct, solver = jax.lax.platform_dependent(
        cpu=lambda: (is_sparse, select(is_sparse, Solver.named(SPARSE_LU), iteration)),
        default=lambda: (is_banded, select(is_banded, Solver.named(BLOCKS), iteration)),
    )

    def inverse(b: Array, transposed: bool) -> Array:
        start = jax.lax.platform_dependent(
            b, cpu=lambda b: by_klu(b, transposed), default=lambda b: in_blocks(b, transposed)
        )
        return iterate(b, transposed, finite_or_zero(start), is_direct)

    return inverse, solver


def always_by_klu(chain: Chain, system: LinearSystem, elsewhere: Solve) -> Solve:
    """Returns a solve for a collapsed chain so small that its graph need not be searched.

    Args:
        elsewhere: The solve for a device that is not a CPU.
    """
    by_klu = _by_klu(chain, system, chain.targets())
    return lambda b, transposed: jax.lax.platform_dependent(
        b, cpu=lambda b: by_klu(b, transposed), default=lambda b: elsewhere(b, transposed)
    )


def _by_klu_if_suited(chain: Chain, system: LinearSystem) -> tuple[Array, Solve]:
    """Returns whether KLU suits a traced chain, and a solve that uses it if so."""
    targets, discount = chain.targets(), system.discount
    # One of the two solves for the average reward would give KLU a full row. See `Analysis`.
    if system.classes is not None or targets.size > _MAX_TRACED_SLOTS:
        return jnp.array(False), _unsolved

    @one_by_one
    def is_worth_it(is_slow: Array, targets: Array, discount: Array) -> Array:
        """Estimates the fill-in only if iteration is slow, since that takes a search."""

        def fills_little() -> Array:
            return is_affordable(*envelope(targets), len(targets), discount)

        return jax.lax.cond(is_slow, fills_little, lambda: False)

    suits = is_worth_it(~converges_quickly(chain, discount), targets, discount)
    # In a batch, a member that KLU does not suit is given no moves.
    return suits, _only_if(suits, _by_klu(chain, system, jnp.where(suits, targets, -1)))


def _by_klu(chain: Chain, system: LinearSystem, targets: Array) -> Solve:
    """Lists the entries of a traced chain's matrix, and returns a solve that hands them to KLU."""
    discount = system.discount
    chances = discount * weights(chain.config)[:, 0]
    is_loop = targets == jnp.arange(len(targets))[:, None]
    diagonal = 1 - jnp.where(is_loop, chances, 0).sum(-1)

    moves = one_by_one(distinct_moves)(targets)
    # Slots with the same move are added up. Loops and unused slots get an index that is dropped.
    places = jnp.where(moves.of_slot < 0, targets.size, moves.of_slot)
    others = jnp.zeros(targets.size, chances.dtype).at[places].add(-chances, mode="drop")
    return partial(solve_traced, moves, diagonal, others)


def _in_blocks(chain: Chain, system: LinearSystem) -> tuple[Array, Solve]:
    """Returns whether the chain is slow and narrowly banded, and a solve by blocks if so."""
    kernel, states = chain.config, len(system.reward)
    size = min(_MAX_BLOCK, _BLOCK_ELEMENTS // states)
    if system.classes is not None or size < _MIN_BLOCK:
        return jnp.array(False), _unsolved
    if system.reach is not None:
        # A last step may lead anywhere, and would widen the band.
        kernel = with_weights(kernel, weights(kernel) * system.reach.ending[successors(kernel)])
    # Eliminating a block takes about as long as iterating does for half a step of the horizon
    # 1/(1 - γ). So the blocks must number less than twice the horizon.
    suits = (2 * band(kernel) <= size) & ((1 - system.discount) * (states / size) < 2)
    return suits, _only_if(suits, lambda b, side: by_blocks(kernel, system.discount, size, b, side))


def _only_if(suits: Array, solve: Solve) -> Solve:
    """Returns b unsolved, unless the solve suits the chain or some member of a `vmap` batch."""
    return lambda b, side: jax.lax.cond(anywhere(suits), lambda: solve(b, side), lambda: b)


def _unsolved(b: Array, transposed: bool) -> Array:
    """Stands in for a method that does not suit the chain, and whose result is not used."""
    return b

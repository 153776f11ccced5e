"""Chooses a solver for a chain's linear systems, runs it, and differentiates the solution.

`choose_solver` is the one place that decides among the methods of `_linear` and `_sparse`.
Gradients come from `lax.custom_linear_solve`, which solves the transposed system and never
differentiates an iteration.
"""

import functools
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from confbound.model import (
    Chain,
    Config,
    Sparse,
    dense,
    packed_rows,
    weights,
)
from confbound.numerics import (
    compiled,
    frozen,
    is_traced,
    refuse_large,
    remembered,
)
from confbound.values._fill import converges_quickly
from confbound.values._klu import can_factorise
from confbound.values._linear import Operator, Solve, dense_lu, iterate
from confbound.values._sparse import always_by_klu, concrete_factors, traced_factors
from confbound.values._systems import (
    DENSE_LU,
    ITERATION,
    SPARSE_LU,
    LinearSystem,
    Solution,
    Solver,
    solution_from,
)

# Up to here, factorising a sparse chain is quicker and surer than iterating.
_MAX_FACTORED_SPARSE_STATES = 512
# Beyond this, a few steps from a nearby solution are quicker than factorising.
_MAX_FACTORED_NEARBY_STATES = 128
_MAX_ITERATIONS = 100_000
# A smaller table takes less time to pass over than another program takes to compile.
_LEAST_LARGE_SLOTS = 2**20


def choose_solver(system: LinearSystem) -> str:
    """Names the quickest solver for the system's shapes.

    The choice of a sparse LU is provisional. It looks at the chain's graph, and falls back on
    iteration if that would be quicker.
    """
    config, states = system.chain.config, len(system.reward)
    if system.max_iterations is not None:
        return ITERATION
    if isinstance(config, Sparse) and states > _MAX_FACTORED_SPARSE_STATES:
        return SPARSE_LU
    few_steps = system.nearby is not None and states > _MAX_FACTORED_NEARBY_STATES
    return DENSE_LU if system.may_collapse and not few_steps else ITERATION


def solve(system: LinearSystem) -> Solution:
    """Solves both systems with the chosen solver, and differentiates them implicitly."""
    if is_traced(system):
        return _solve_in_jax(system, choose_solver(system))
    # `remembered` recognises JAX arrays by identity and NumPy arrays by value. So the large
    # configuration stays in JAX, and the rest goes to NumPy, with the policy in the chain's place.
    table = system.chain.with_policy(None)
    rest = replace(system, chain=system.chain.policy)
    return _solve_concrete(table, jax.tree.map(np.asarray, rest))


@remembered
def _solve_concrete(table: Chain, rest: Any) -> Solution:
    """Reassembles the concrete system that `solve` took apart, and solves it.

    It is remembered since a search often poses the same one twice, to plan and to certify.
    """
    system = replace(rest, chain=table.with_policy(rest.chain))
    solver, is_large = choose_solver(system), weights(table.config).size >= _LEAST_LARGE_SLOTS
    iterated = functools.cache(lambda: _with_only_taken_actions(system) if is_large else system)
    if solver == SPARSE_LU and can_factorise():
        # A large table that has not been compressed yet is probed first, which may spare that.
        may_probe = is_large and table.packed is None
        is_quick = may_probe and _converges_quickly(iterated().chain, system.discount)
        if not is_quick and (factors := concrete_factors(system)) is not None:
            return _solve_in_numpy(system, factors)
        solver = ITERATION
    return _solve_in_jax(iterated(), solver)


_converges_quickly = compiled(converges_quickly)


def _solve_in_jax(system: LinearSystem, solver: str) -> Solution:
    """Runs a solver that is compiled, and so works on any device and under any transformation."""
    if solver == DENSE_LU:
        # LU needs no starting point, and without one a candidate shares `evaluate`'s program.
        system = replace(system, nearby=None)
    if system.nearby is not None and _builds_a_kernel(system):
        return _solve_nearby(system)
    return _solve_compiled(system, solver)


def _with_only_taken_actions(system: LinearSystem) -> LinearSystem:
    """Picks out the rows that a concrete policy takes from a large configuration, if they are few.

    That spares the solver its passes over the rows of all other actions.
    """
    chain, policy = system.chain, np.asarray(system.chain.policy)
    if system.reach is not None:
        policy = policy * np.asarray(system.reach.ending)[:, None]
    rows = packed_rows(chain.config, policy > 0) if chain.packed is None else None
    return system if rows is None else replace(system, chain=replace(chain, packed=rows))


def _builds_a_kernel(system: LinearSystem) -> bool:
    """Returns whether a dense chain will be collapsed to an S×S kernel before it is solved."""
    return system.may_collapse and not isinstance(system.chain.config, Sparse)


@custom_vmap
def _solve_nearby(system: LinearSystem) -> Solution:
    """Iterates from a nearby occupancy. Under `vmap`, `_solve_each` runs in its place."""
    return _solve_compiled(system, ITERATION)


@_solve_nearby.def_vmap
def _solve_each(_: int, is_batched: list[Any], systems: LinearSystem) -> tuple[Solution, Any]:
    """Solves a batch, and builds no kernels if its policies share a dense configuration.

    A step of the iteration is then one matrix product for the whole batch.
    """

    def solve_one(system: LinearSystem) -> Solution:
        has_own_config = is_batched[0].chain.config
        return _solve_compiled(replace(system, may_collapse=has_own_config), ITERATION)

    axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
    solutions = jax.vmap(solve_one, axes)(systems)
    return solutions, jax.tree.map(lambda _: True, solutions)


def _solve_in_numpy(system: LinearSystem, factors: Solve) -> Solution:
    """Solves with factors that are on the host, and so compiles nothing."""
    operators = (lambda b: factors(b, True)), (lambda b: factors(b, False))
    with np.errstate(all="ignore"):
        return solution_from(system, *operators, Solver.named(SPARSE_LU), np)


@compiled
def _solve_compiled(system: LinearSystem, solver: str) -> Solution:
    return solution_from(system, *_operators(system, solver), jnp)


def visits_from(kernel: Float[Array, "S S"], discount: Array) -> Operator:
    """Returns the map from any start measure to its discounted visits under a dense kernel."""
    nothing = jnp.zeros_like(kernel[0])
    system = LinearSystem(Chain.of_kernel(kernel[:, None]), discount, nothing, nothing)
    return _operators(system, choose_solver(system))[0]


def values_from(kernel: Config, discount: Array) -> Operator:
    """Returns the map from a stack of rewards by state to their values, for use in a long loop.

    The kernel has one action, and I - γP must be regular. The map has no gradient.
    """
    nothing = jnp.zeros_like(weights(kernel)[:, 0, 0])
    system = LinearSystem(Chain.of_kernel(kernel), discount, nothing, nothing)
    # A loop repays compiling the sparse solver for fewer states than one system does.
    is_sparse = isinstance(kernel, Sparse) and len(nothing) > _MAX_FACTORED_NEARBY_STATES
    inverse = _inverse(system.chain, system, SPARSE_LU if is_sparse else choose_solver(system))[0]
    return jax.vmap(lambda reward: inverse(reward, False))


def _inverse(chain: Chain, system: LinearSystem, solver: str) -> tuple[Solve, Solver]:
    """Returns a solve for the chain's matrix, and a record of the solver that it uses."""
    iterated = partial(_iterated, chain, system)
    if solver == DENSE_LU:
        return _factorised(chain, system), Solver.named(solver)
    if solver == SPARSE_LU and len(system.reward) <= _MAX_FACTORED_SPARSE_STATES:
        return always_by_klu(chain, system, _factorised(chain, system)), Solver.named(solver)
    if solver == SPARSE_LU:
        return traced_factors(chain, system, iterated)
    return iterated, Solver.named(solver)


def _operators(system: LinearSystem, solver: str) -> tuple[Operator, Operator, Solver]:
    """Returns two differentiable solves, and a record of the solver that they use.

    The first maps a start measure to its visits, and the second a reward to its values. Both also
    take a stack of right-hand sides.
    """
    chain = system.chain
    if system.reach is not None:
        chain = chain.with_policy(chain.policy * system.reach.ending[:, None])
    if system.may_collapse or isinstance(chain.config, Sparse):
        chain = chain.collapsed()
    inverse, used = _inverse(*frozen((chain, system)), solver)

    def implicit(transposed: bool) -> Operator:
        def solved(b: Array) -> Array:
            return jax.lax.custom_linear_solve(
                partial(_left_side, chain, system, transposed),
                b,
                lambda _, b: inverse(b, transposed),
                lambda _, b: inverse(b, not transposed),
            )

        return jnp.vectorize(solved, signature="(s)->(s)")

    return implicit(True), implicit(False), used


def _left_side(chain: Chain, system: LinearSystem, transposed: bool, x: Array) -> Array:
    """Applies the system's matrix, or its transpose, to x."""
    left = x - system.discount * (chain.push(x) if transposed else chain.backup(x))
    if system.classes is None:
        return left
    root, recurrent, *_ = system.classes
    # For the average reward, each recurrent state's equation also has x at the root of its class.
    return left.at[root].add(recurrent * x) if transposed else left + recurrent * x[root]


def _factorised(chain: Chain, system: LinearSystem) -> Solve:
    """Builds the dense matrix of `_left_side` for a collapsed chain, and returns its solve."""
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


def _iterated(
    chain: Chain,
    system: LinearSystem,
    b: Array,
    transposed: bool,
    direct: Array | None = None,
    is_solved: Array | bool = False,
) -> Array:
    """Solves one system iteratively, unless it `is_solved` by the result of a `direct` method.

    That flag may be traced, so a solved system still enters the loop, with a limit of 0 iterations.
    """
    guess = _first_guess(system, b, transposed)
    layout = system.reach or system.classes
    # Without a discount, whole steps would go round a periodic chain for ever.
    pace = 1 if system.classes is None else 0.5
    return iterate(
        lambda x: pace * _left_side(chain, system, transposed, x),
        pace * b,
        guess if direct is None else jnp.where(is_solved, direct, guess),
        transposed=transposed,
        limit=jnp.where(is_solved, 0, system.max_iterations or _MAX_ITERATIONS),
        depth=0 if layout is None else layout.depth,
        # A candidate needs only half of the digits, since its bound multiplies the two residuals.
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

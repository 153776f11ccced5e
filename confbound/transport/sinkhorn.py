"""Sinkhorn's algorithm on ott's geometries. Nothing here bounds W₁."""

import functools
import importlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound._arrays import with_slope_of


@functools.cache
def _ott() -> Any:
    """Imported on first use: ott takes a second to load, and its dependencies warn."""
    with warnings.catch_warnings(), jax.ensure_compile_time_eval():
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("ott")


def divide(mass: Array, by: Array) -> Array:
    return mass / jnp.maximum(by, jnp.finfo(by.dtype).tiny ** 0.75)


def scalings(
    kernel: Float[Array, "n n"],
    source: Float[Array, " n"],
    target: Float[Array, " n"],
    start: Float[Array, " n"],
    iterations: int,
) -> tuple[Array, Array]:
    """u and v such that diag(u) K diag(v) has about these marginals, from v = start.

    Over-relaxation halves the iterations needed. ott's own momentum overflows in kernel mode,
    so the loop is ours, and clips the extrapolation.
    """
    geometry = _ott().geometry.geometry.Geometry(kernel_matrix=kernel)

    def overshoot(old: Array, new: Array) -> Array:
        root = jnp.sqrt(jnp.clip(jnp.where(new > 0, new / old, 1), 0.25, 4))
        return new * root * jnp.sqrt(root)

    def iterate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, v = state
        v = overshoot(v, divide(target, geometry.apply_kernel(u, axis=0)))
        return overshoot(u, divide(source, geometry.apply_kernel(v, axis=1))), v

    u = divide(source, geometry.apply_kernel(start, axis=1))
    u, _ = jax.lax.fori_loop(1, iterations, iterate, (u, start))
    return u, divide(target, geometry.apply_kernel(u, axis=0))


def divergence(p: Array, q: Array, cost: Float[Array, "n n"], epsilon: Array) -> Array:
    """The Sinkhorn divergence of one pair of distributions."""
    own = _entropic_cost(p, p, cost, epsilon) + _entropic_cost(q, q, cost, epsilon)
    return _entropic_cost(p, q, cost, epsilon) - own / 2


def _entropic_cost(p: Array, q: Array, cost: Array, epsilon: Array) -> Array:
    """OT_ε. At the optimum the dual objective has the slope of OT_ε, zero weights included."""
    ott = _ott()
    a, b, fixed_cost, fixed_epsilon = jax.lax.stop_gradient((p, q, cost, epsilon))
    problem = ott.problems.linear.linear_problem.LinearProblem(
        ott.geometry.geometry.Geometry(fixed_cost, epsilon=fixed_epsilon), a, b
    )
    tolerance = max(1e-9, 100 * float(jnp.finfo(p.dtype).eps))
    # Started from the logarithms, zero weights are excluded from the first iteration on.
    start = fixed_epsilon * jnp.log(a), fixed_epsilon * jnp.log(b)
    solved = ott.solvers.linear.sinkhorn.Sinkhorn(threshold=tolerance)(problem, start)

    def soft_minimum(potential: Array) -> Array:
        return -fixed_epsilon * jax.nn.logsumexp((potential - fixed_cost) / fixed_epsilon, axis=1)

    # ott's potentials include ε log(weight), and so say nothing where the weight is zero.
    f = soft_minimum(solved.g)
    g = soft_minimum(f + start[0])
    f, g = jax.lax.stop_gradient((f, g))
    exponent = jnp.minimum((f[:, None] + g - cost) / epsilon, jnp.log(jnp.finfo(p.dtype).max) / 2)
    fixed_mass = (a[:, None] * b * jnp.exp(exponent)).sum()
    value = (p * f).sum() + (q * g).sum()
    return with_slope_of(value, value - epsilon * (fixed_mass - 1))

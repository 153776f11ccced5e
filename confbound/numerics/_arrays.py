"""Small array idioms that JAX lacks: dtypes, concrete values, cheap reductions, and kinks."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array

Tree = TypeVar("Tree")


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """The value as a NumPy array, or None while it is traced."""
    return None if is_traced(value) else np.asarray(value)


def numpy_unless_traced(value: Any) -> tuple[Any, Any]:
    """The library to work on a value with, and the value for it. NumPy compiles nothing."""
    known = concrete(value)
    return (jnp, value) if known is None else (np, known)


def known_true(flag: Any) -> bool:
    """Whether the flag is concrete and true throughout."""
    value = concrete(flag)
    return value is not None and bool(value.all())


def locate(where: np.ndarray | np.bool, axes: Sequence[str]) -> tuple[tuple[int, ...], str]:
    """The first true index, and words for it such as " at state 3, action 1"."""
    index = tuple(int(i) for i in np.unravel_index(where.argmax(), where.shape))
    names = ["batch index"] * (len(index) - len(axes)) + list(axes)
    words = ", ".join(f"{name} {i}" for name, i in zip(names, index, strict=True))
    return index, f" at {words}" if words else ""


def same_objects(one: Any, other: Any) -> bool:
    """Whether two pytrees hold the very same leaves, which is known even when they are traced."""
    leaves, structure = jax.tree.flatten(one)
    other_leaves, other_structure = jax.tree.flatten(other)
    return structure == other_structure and all(map(operator.is_, leaves, other_leaves))


def same_values(one: Any, other: Any) -> Any:
    """`eqx.tree_equal`, but for NaN, which here equals itself. The answer may be traced."""
    arrays, rest = eqx.partition(one, eqx.is_array)
    other_arrays, other_rest = eqx.partition(other, eqx.is_array)
    layouts = (jax.tree.map(lambda x: f"{x.dtype}{x.shape}", x) for x in (arrays, other_arrays))
    if not (eqx.tree_equal(rest, other_rest) and eqx.tree_equal(*layouts)):
        return False
    equal = jax.tree.map(_are_equal, arrays, other_arrays)
    return functools.reduce(operator.and_, jax.tree.leaves(equal), True)


def _are_equal(x: Any, y: Any) -> Array:
    is_equal = x == y
    if jnp.issubdtype(x.dtype, jnp.floating):
        is_equal &= is_positive(x) == is_positive(y)
    return every(is_equal | (x != x) & (y != y))


@jax.jit
def is_positive(values: Array) -> Array:
    """Read from the bits, since JAX takes subnormal numbers for 0."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values > 0
    return jax.lax.bitcast_convert_type(frozen(values), f"int{8 * values.itemsize}") > 0


def float_dtype(*values: Any) -> np.dtype:
    """The dtype to compute in: that of the inputs, and at least float32."""
    return jnp.promote_types(jnp.result_type(*values, float), jnp.float32)


def cast_floats(tree: Tree, dtype: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def frozen(tree: Tree) -> Tree:
    """`stop_gradient`, for a pytree that may hold more than arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def pinned(tree: Tree) -> Tree:
    """Asks XLA to compute the arrays once, and not to fold them at compile time if constant."""
    return jax.lax.optimization_barrier(tree)


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over the arrays of a pytree."""
    return jax.tree.map(
        lambda a, b: jnp.where(condition, a, b) if eqx.is_array(a) else a, chosen, otherwise
    )


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """The flag, or under `vmap` whether any of them is true, so that `lax.cond` can skip work."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags.any()), False


def finite_or_zero(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def magnitude(values: Array) -> Array:
    """`abs` with slope 0 at 0, where every optimisation starts. JAX's has slope 1 there."""
    return values * jnp.sign(values)


def largest(values: Array, axis: int) -> Array:
    """`max`, whose own slope is NaN if XLA computes the values twice, a rounding apart."""
    chosen = jnp.take_along_axis(values, values.argmax(axis, keepdims=True), axis)
    return with_slope_of(values.max(axis), finite_or_zero(chosen.squeeze(axis)))


@jax.custom_jvp
def extremes(values: Array) -> tuple[Array, Array]:
    """The least and the greatest of some floats."""
    return _both_ends(values)


@extremes.defjvp
def _extremes_with_slopes(values: tuple[Array], slopes: tuple[Array]) -> Any:
    return jax.jvp(lambda x: (x.min(), x.max()), values, slopes)


def span(values: Array) -> Array:
    least, greatest = extremes(values)
    return greatest - least


def peak(values: Array) -> Array:
    """The largest absolute value. It is for margins, so it has no gradient."""
    least, greatest = _both_ends(frozen(values))
    return jax.lax.max(-least, greatest)


def every(flags: Array) -> Array:
    return _both_ends(flags)[0]


def some(flags: Array) -> Array:
    return _both_ends(flags)[1]


@jax.jit
def _both_ends(values: Array) -> tuple[Array, Array]:
    """`min` and `max` in one pass.

    On a CPU, XLA stores the operand of one long reduction, and splits the work into several
    kernels, which are what takes time to compile. It does neither to two reductions that are made
    together. The barriers keep them so if only one is used, and spare folding a long constant.
    """
    starts = (True, False) if values.dtype == bool else (np.inf, -np.inf)

    def combine(x: tuple[Array, Array], y: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.min(x[0], y[0]), jax.lax.max(x[1], y[1])

    starts = tuple(np.array(starts, values.dtype))
    values = pinned(values)
    return pinned(jax.lax.reduce((values, values), starts, combine, range(values.ndim)))


def with_slope_of(value: Array, surrogate: Array) -> Array:
    """Exactly `value`, with the derivative of the finite `surrogate`."""
    return jax.lax.stop_gradient(value) + (surrogate - jax.lax.stop_gradient(surrogate))

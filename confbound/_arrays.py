"""Small array idioms that JAX lacks: dtypes, concrete values, and gradients at kinks."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array

Tree = TypeVar("Tree")


def concrete(value: Any) -> np.ndarray | None:
    """The value as a NumPy array, or None while it is traced."""
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    return None if traced else np.asarray(value)


def numpy_unless_traced(value: Any) -> tuple[Any, Any]:
    """The library to work on a value with, and the value for it. NumPy compiles nothing."""
    known = concrete(value)
    return (jnp, value) if known is None else (np, known)


def known_true(flag: Any) -> bool:
    """Whether the flag is concrete and true throughout."""
    value = concrete(flag)
    return value is not None and bool(value.all())


def as_array(name: str, value: Any, dtype: DTypeLike | None = None) -> Array:
    """`jnp.asarray` for real numbers. Constants stay concrete inside `jit`, to be checked."""
    try:
        with jax.ensure_compile_time_eval():
            array = jnp.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, but its dtype is {array.dtype}.")
    return array


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def float_dtype(*values: Any) -> np.dtype:
    """The dtype to compute in: that of the inputs, and at least float32."""
    return jnp.promote_types(jnp.result_type(*values, float), jnp.float32)


def cast_floats(tree: Tree, dtype: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def pinned(tree: Tree) -> Tree:
    """Asks XLA to compute the arrays once, and not to fold them at compile time if constant."""
    return jax.lax.optimization_barrier(tree)


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over the arrays of a pytree."""
    return jax.tree.map(
        lambda a, b: jnp.where(condition, a, b) if eqx.is_array(a) else a, chosen, otherwise
    )


def finite_or_zero(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def magnitude(values: Array) -> Array:
    """`abs` with slope 0 at 0, where every optimisation starts. JAX's has slope 1 there."""
    return values * jnp.sign(values)


def span(values: Array) -> Array:
    return values.max() - values.min()


def with_slope_of(value: Array, surrogate: Array) -> Array:
    """Exactly `value`, with the derivative of the finite `surrogate`."""
    return jax.lax.stop_gradient(value) + (surrogate - jax.lax.stop_gradient(surrogate))

"""Notices when a user's function has changed since it was compiled.

`jit` knows a function by its identity, and would not notice a change to something that it closes
over. A digest of a fresh trace does, and as a static argument it has the call compiled again.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from confbound.numerics._arrays import is_traced


class Snapshot(eqx.Module):
    """A user's function, with the digest of what it computed when it was last traced."""

    function: Callable[..., Any]
    digest: bytes = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        return detached(self.function, *arguments)


def snapshot(function: Any, *arguments: Any) -> Any:
    """Wraps a function with a digest of what it now computes for such arguments.

    The library's own functions close over nothing, so only snapshots inside them are renewed.
    """
    if isinstance(function, Snapshot):
        function = function.function
    elif _is_ours(getattr(function, "func", function)):
        parts, structure = jax.tree.flatten(function, lambda x: isinstance(x, Snapshot))
        fresh = (snapshot(x, *arguments) if isinstance(x, Snapshot) else x for x in parts)
        return jax.tree.unflatten(structure, fresh)
    return Snapshot(function, digest_of(function, *arguments))


def digest_of(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Traces the function afresh, and hashes its jaxpr together with its constants."""
    program = eqx.filter_make_jaxpr(lambda call, *rest: call(*rest))(function, *arguments)[0]
    return hashlib.sha256(str(program).encode()).digest() + digest_of_constants(program)


def digest_of_constants(program: ClosedJaxpr, *, closure: bool = True) -> bytes:
    """Hashes the values of a jaxpr's constants, which its text leaves out.

    Without `closure`, the arrays that the outermost jaxpr closes over do not count.
    """
    digest = hashlib.sha256()
    for constant in _constants(program, closure):
        digest.update(as_numbers(constant).tobytes())
    return digest.digest()


def detached(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(*arguments)` with copies of the NumPy arrays that it closes over.

    JAX keeps its float32 version of such an array for as long as a compiled program holds that,
    and gives it to every later trace, even if the array has been edited since.
    """
    outside = []

    def traced() -> Any:
        """Returns the result's JAX arrays, and leaves its other leaves in `outside`."""
        # A result in NumPy stays there, since JAX would wrap its large integers around.
        inside, rest = eqx.partition(function(*arguments), lambda x: isinstance(x, jax.Array))
        outside.append(rest)
        return inside

    closed, shapes = jax.make_jaxpr(traced, return_shape=True)()
    rest = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, outside[0])
    constants = [x.copy() if isinstance(x, np.ndarray) else x for x in closed.consts]
    outputs = map(jnp.asarray, jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, constants))())
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outputs), rest)


def inner_programs(equation: Any) -> list[Any]:
    """Lists the jaxprs inside an equation, such as a loop's body or the branches of a `cond`."""
    return [x for x in jax.tree.leaves(equation.params) if isinstance(x, Jaxpr | ClosedJaxpr)]


def _constants(program: Any, closure: bool = True) -> Iterator[Any]:
    """Yields the values that are fixed when a jaxpr is compiled.

    Tracers and references are left out, since they are read when it runs.
    """
    constants = getattr(program, "consts", ()) if closure else ()
    yield from (x for x in constants if not (is_traced(x) or isinstance(x, jax.Ref)))
    for equation in program.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, Literal))
        for inner in inner_programs(equation):
            yield from _constants(inner)


def is_key(leaf: Any) -> bool:
    """Returns whether the leaf is a typed random key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_numbers(leaf: Any) -> np.ndarray:
    """Converts a concrete leaf to NumPy. A random key becomes its underlying integers."""
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _is_ours(function: Any) -> bool:
    """Returns whether the library defines the function. After `exec`, its module may be None."""
    return str(getattr(function, "__module__", None)).startswith("confbound.")

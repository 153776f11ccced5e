"""Sparse LU on a CPU, by KLU (Davis and Palamadai Natarajan, 2010).

KLU splits a matrix into the strongly connected components of its graph, and orders each by minimum
degree. So the numbering of the states does not matter, and a nearly acyclic chain fills in little.

klujax builds KLU as XLA custom calls, which run inside `jit` with no callback to Python. Only its
compiled module is used, since importing `klujax` itself turns on 64-bit mode and hides every GPU.

Three facts about that module shape this one. It takes a list of distinct entries, in float64. It
takes the first entry that it is given in each column for the diagonal one, so those go first. And a
list has a fixed length once it is compiled. So it is padded with zeros, which lead to spare states
in order to be distinct, and to cause no fill-in.
"""

import ctypes
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import klujax_cpp  # pyright: ignore[reportMissingImports]
import numpy as np
from jax.core import eval_context
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.backend import backends
from jaxtyping import Array, Float

from confbound.model import Moves
from confbound.numerics import every, padded_length

# The room that a traced matrix may be given, in entries for each state.
_WIDTHS = 2, 4, 12
# In a compiled program, KLU raises an error at a pivot of exactly 0, which a chain that all but
# never ends may have. Adding this to the diagonal prevents that, and costs no more than rounding.
_LEAK = 8 * float(np.finfo(np.float64).eps)
_PREFIX = "confbound_klu_"
_CALLS = "analyze", "factor_f64", "solve_f64", "solve_with_numeric_f64", "tsolve_with_numeric_f64"
for _name in _CALLS:
    jax.ffi.register_ffi_target(_PREFIX + _name, getattr(klujax_cpp, _name)(), platform="cpu")


def can_factorise() -> bool:
    """Returns whether JAX has a CPU to run KLU on. It has, unless `JAX_PLATFORMS` leaves it out."""
    return "cpu" in backends()


class Analysis:
    """The order of elimination for one pattern of entries, which many matrices may share.

    Attributes:
        size: The number of states, the spare ones included.
        operations: KLU's estimate of the operations that it takes to factorise.
        fill: Its estimate of the entries in both factors.
    """

    def __init__(self, states: int, rows: np.ndarray, columns: np.ndarray, flipped: bool) -> None:
        """Analyses a matrix that has a full diagonal, and these other entries.

        Args:
            flipped: Whether KLU is given the transpose. It is quicker with that for I - γP. But a
                full column would become a full row, and fill the factors if it were made a pivot.
        """
        # The padding entries must be distinct, so each links another real state to a spare one.
        spare = np.arange(padded_length(len(rows), per_doubling=2) - len(rows), dtype=np.int32)
        self.size = states + max(1, -(-len(spare) // states))
        diagonal = np.arange(self.size, dtype=np.int32)
        entries = (
            np.concatenate([diagonal, rows, spare % states], dtype=np.int32),
            np.concatenate([diagonal, columns, states + spare // states], dtype=np.int32),
        )
        self.flipped, self.entries = flipped, entries[::-1] if flipped else entries
        handle = int(_run("analyze", (), *self.entries, np.int32(self.size)))
        self.symbolic = klujax_cpp.KLUSymbolic(handle)
        # In klu.h, the analysis begins with four doubles: symmetry, est_flops, lnz and unz.
        _, self.operations, lower, upper = (ctypes.c_double * 4).from_address(handle)
        self.fill = lower + upper


class Factors:
    """The LU factors of a concrete matrix. Calling it solves along the last axis, in NumPy."""

    def __init__(self, analysis: Analysis, diagonal: np.ndarray, others: np.ndarray) -> None:
        """Factorises a matrix. `others` are its entries off the diagonal, in the analysed order."""
        # The spare states have 1 on the diagonal, and the padding is 0.
        values = np.zeros((1, len(analysis.entries[0])))
        values[0, : analysis.size] = 1
        values[0, : len(diagonal)] = diagonal
        values[0, analysis.size : analysis.size + len(others)] = others
        self._analysis = analysis
        self._symbolic = np.uint64(analysis.symbolic.raw)
        # A solve writes to a workspace inside the factors.
        self._lock = threading.Lock()
        try:
            handles = _run("factor_f64", (1,), *analysis.entries, values, self._symbolic)
            self._numeric = klujax_cpp.KLUNumeric(handles.tolist())
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "singular matrix" not in str(error):
                raise
            # Dense factors of a matrix that is singular within rounding solve to NaN too.
            self._numeric = None

    def __call__(self, b: Any, transposed: bool) -> Any:
        if self._numeric is None:
            return np.nan * b
        states = b.shape[-1]
        padded = np.zeros((1, self._analysis.size, b.size // states))
        padded[0, :states] = b.reshape(-1, states).T
        as_factorised = transposed == self._analysis.flipped
        name = "solve_with_numeric_f64" if as_factorised else "tsolve_with_numeric_f64"
        numeric = np.array(self._numeric.as_list(), np.uint64)
        with self._lock:
            solution = _run(name, None, self._symbolic, numeric, padded)
        return np.ascontiguousarray(solution[0, :states].T, b.dtype).reshape(b.shape)


def _run(name: str, handles: tuple[int, ...] | None, *arguments: Any) -> np.ndarray:
    """Runs `_call` on concrete arrays, on one CPU device, and waits for it."""
    host = jax.local_devices(backend="cpu")[0]
    # Under a mesh, the call would be made on each of its devices. Concrete arrays also get here
    # under `grad` or `vmap`, and the mesh can be left only once those have been.
    with eval_context(), jax.enable_x64(True), jax.set_mesh(None), jax.default_device(host):
        return np.asarray(_call(name, handles, *arguments))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(name: str, handles: tuple[int, ...] | None, *arguments: Array) -> Array:
    """Calls KLU's routine `name`.

    Args:
        handles: The shape of the result, if it is pointers to KLU's own objects. With None, the
            result is an array like the last argument.
    """
    like = arguments[-1] if handles is None else jax.ShapeDtypeStruct(handles, np.uint64)
    return jax.ffi.ffi_call(_PREFIX + name, jax.ShapeDtypeStruct(like.shape, like.dtype))(
        *arguments
    )


def solve_traced(
    moves: Moves, diagonal: Float[Array, " S"], others: Array, b: Array, transposed: bool
) -> Float[Array, " S"]:
    """Solves with a traced matrix, or with its transpose.

    Args:
        moves: Where the matrix has entries off its diagonal.
        others: Those entries, in the same order, and then zeros.
    """

    @custom_vmap
    def solve(moves: Moves, diagonal: Array, others: Array, b: Array) -> Array:
        """Takes any right-hand sides `[..., S]` for one matrix."""
        return _solve_batch(moves, diagonal[None], others[None], b[None], transposed)[0]

    @solve.def_vmap
    def rule(size: int, is_batched: list[Any], *arguments: Any) -> tuple[Array, bool]:
        """Shares the factors among right-hand sides, and the analysis among equal patterns."""
        if size == 0:
            return jnp.zeros((0, *arguments[-1].shape[is_batched[-1] :]), diagonal.dtype), True
        if not any(jax.tree.leaves(is_batched[:-1])):
            return solve(*arguments), True

        def stacked(x: Array, is_own: bool) -> Array:
            return x if is_own else jnp.broadcast_to(x, (size, *x.shape))

        return solve_each(*jax.tree.map(stacked, list(arguments), is_batched)), True

    @sequential_vmap
    def solve_each(moves: Moves, *rest: Array) -> Array:
        """Solves a batch of matrices, in one call if they share a pattern and else one by one."""
        first = jax.tree.map(lambda x: x[0], moves)
        return jax.lax.cond(
            every((moves.origin == first.origin) & (moves.target == first.target)),
            lambda: _solve_batch(first, *rest, transposed),
            lambda: jax.lax.map(lambda member: solve(*member), (moves, *rest)),
        )

    return solve(moves, diagonal, others, b)


@functools.partial(jax.jit, static_argnums=4)
def _solve_batch(moves: Moves, diagonal: Array, others: Array, b: Array, transposed: bool) -> Array:
    """Solves with N matrices of one pattern, each for its own right-hand sides `[N, ..., S]`."""
    batch, states = diagonal.shape

    def with_room_for(width: int) -> Array:
        """Hands KLU as many entries as `width` for each state, and that many spare states."""
        size, places = states + width, jnp.arange(states * width, dtype=np.int32)
        is_spare, own = places >= moves.count, jnp.arange(size, dtype=np.int32)
        rows = jnp.where(is_spare, places % states, moves.origin[: len(places)])
        columns = jnp.where(is_spare, states + places // states, moves.target[: len(places)])
        entries = jnp.append(own, rows), jnp.append(own, columns)
        spare = jnp.ones((batch, width), diagonal.dtype)
        values = jnp.concatenate([diagonal, spare, others[:, : len(places)]], -1)
        sides = jnp.pad(b.reshape(batch, -1, states), ((0, 0), (0, 0), (0, width))).swapaxes(1, 2)
        with jax.enable_x64(True):
            wide = values.astype(np.float64).at[:, :states].add(_LEAK), sides.astype(np.float64)
            x = _call("solve_f64", None, *(entries[::-1] if transposed else entries), *wide)
            return x.astype(b.dtype).swapaxes(1, 2)[..., :states].reshape(b.shape)

    # KLU takes time over every entry of padding, so the shortest list that will do is chosen.
    most = len(moves.origin) // states
    widths = [width for width in _WIDTHS if width < most] + [most]
    choice = (moves.count > states * np.array(widths)).sum()
    return jax.lax.switch(choice, [functools.partial(with_room_for, width) for width in widths])

"""A small jaxpr interpreter, for running a function on values that are not all arrays.

It enters nested calls, computes whatever depends only on constants, and hands every other equation
to a rule. Interval arithmetic, the reader of networks and the test of a family's zeros all use it.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array

from confbound.numerics import inner_programs

# Each runs its one inner program as it is. A custom derivative rule is passed over, unread.
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
# These change nothing but a layout, and `vmap` adds them.
_LAYOUTS = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
_KNOWN = ("softplus", "leaky_relu", "elu", "celu", "hard_tanh", "sparse_plus")


class Symbol:
    """Stands in a walk for a value that depends on its input."""


def walk(
    program: Any,
    arguments: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    whole: Container[str] = (),
) -> list[Any]:
    """Runs a jaxpr, and returns its results.

    Args:
        apply: Gives the results of each equation that has a `Symbol` operand, or is impure.
        whole: Functions of JAX's own that go to `apply` in one piece. Other calls are entered.
    """
    jaxpr, constants = (
        (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())
    )
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        if equation.primitive.name in _CALLS and name_of(equation) not in whole:
            results = walk(inner_programs(equation)[0], operands, apply, whole)
        elif is_impure(equation) or any(isinstance(x, Symbol) for x in operands):
            results = apply(equation, operands)
        else:
            results = evaluated(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def evaluated(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation on arrays, and returns its results."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def is_impure(equation: JaxprEqn) -> bool:
    """Returns whether an equation has side effects.

    Such an equation is never run, since it may be in a branch that is not taken.
    """
    return bool(equation.effects) or equation.primitive.name.endswith("callback")


def name_of(equation: JaxprEqn) -> str:
    """Names the known function of `jax.nn` or `jax.random` that is called, or else the primitive.

    A derivative keeps its function's name, so what the call computes is compared as well.
    """
    name = equation.params["name"] if equation.primitive.name == "jit" else None
    if name not in (*_KNOWN, "_uniform") or len(equation.outvars) != 1:
        return equation.primitive.name
    given = equation.params["jaxpr"]
    (result,) = given.out_avals
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in given.in_avals]

    def uniform(key: Array, low: Array, high: Array) -> Array:
        return jax.random.uniform(key.ravel()[0], result.shape, result.dtype, low, high)

    try:
        fresh = jax.make_jaxpr(uniform if name == "_uniform" else getattr(jax.nn, name))(*inputs)
    except (TypeError, ValueError, AttributeError):
        return "jit"
    own = fresh.eqns[-1].params["jaxpr"]
    is_own = given.jaxpr.debug_info.func_src_info == own.jaxpr.debug_info.func_src_info
    is_own &= _steps(given) == _steps(own) and own.out_avals[0].shape == result.shape
    # Under `vmap`, limits that are arrays would line up with other axes than they seem to.
    if name == "_uniform" and any(x.ndim for x in inputs[1:]):
        is_own &= str(given) == str(own)
    return f"jax {name}" if is_own else "jit"


def _steps(program: Any) -> list[str]:
    """Lists the primitives of a jaxpr and of those inside it, except changes of layout."""
    steps = []
    for equation in program.eqns:
        if equation.primitive.name not in _LAYOUTS:
            steps.append(equation.primitive.name)
        steps += [step for inner in inner_programs(equation) for step in _steps(inner)]
    return steps

"""Runs a jaxpr on values that are not all arrays: the one walk that its readers share."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from confbound.numerics import inner_programs

# Each runs its one inner program as it is. A custom derivative rule is passed over, unread.
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_OWN_FILES = ("jax/_src/nn/functions.py", "jax/_src/random.py", "jax/_src/random/core.py")


class Symbol:
    """Stands in a walk for a value that depends on its input."""


def walk(
    program: Any,
    arguments: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    whole: Container[str] = (),
) -> list[Any]:
    """The program's results. `apply` gives those of each equation that has a `Symbol` operand.

    Args:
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
        if not any(isinstance(x, Symbol) for x in operands):
            results = evaluated(equation, operands)
        elif equation.primitive.name in _CALLS and name_of(equation) not in whole:
            results = walk(inner_programs(equation)[0], operands, apply, whole)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def evaluated(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The equation's results for these arrays."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def name_of(equation: JaxprEqn) -> str:
    """That of a function in `jax.nn` or `jax.random`, or else that of the primitive."""
    if equation.primitive.name == "jit":
        source = (equation.params["jaxpr"].jaxpr.debug_info.func_filename or "").replace("\\", "/")
        if source.endswith(_OWN_FILES):
            return f"jax {equation.params['name']}"
    return equation.primitive.name

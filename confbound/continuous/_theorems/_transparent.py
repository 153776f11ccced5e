"""Runs a user's function as if every `stop_gradient` in it were the identity.

That primitive would hide a slope from the theorems. Refusing it would refuse sound functions too:
`jax.nn.logsumexp` uses it, and gymnax's environments put it around each next state.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.extend.core.primitives import copy_p
from jaxtyping import PyTree

from confbound.numerics import inner_programs


def transparently(function: Callable[..., PyTree], *arguments: Any) -> PyTree:
    """Returns `function(*arguments)`, a pytree of arrays, with a gradient that hides nothing."""
    program, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewritten(program))())


def _rewritten(program: Any) -> Any:
    """Replaces each `stop_gradient` in a jaxpr by a copy, at any depth.

    Anything that is not a jaxpr, as most parameters of an equation are not, is returned as it is.
    """

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name == "stop_gradient":
            return equation.replace(primitive=copy_p)
        # An inner program that stays the same object keeps its place in JAX's caches.
        if not _stops(equation):
            return equation
        return equation.replace(params={name: _rewritten(x) for name, x in equation.params.items()})

    # From jax 0.11 on, these are one class, whose `jaxpr` is itself. So `Jaxpr` must come first.
    if isinstance(program, Jaxpr):
        return program.replace(eqns=list(map(rewritten, program.eqns)))
    if isinstance(program, ClosedJaxpr):
        return program.replace(jaxpr=_rewritten(program.jaxpr))
    # The branches of a `cond` come as a tuple.
    return tuple(map(_rewritten, program)) if type(program) is tuple else program


def _stops(equation: JaxprEqn) -> bool:
    """Says whether an equation is a `stop_gradient`, or has one inside it."""
    inside = (x for program in inner_programs(equation) for x in program.eqns)
    return equation.primitive.name == "stop_gradient" or any(map(_stops, inside))

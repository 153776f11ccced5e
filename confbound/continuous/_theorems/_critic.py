"""A user's critic as a function of a flat state, with a gradient that hides none of its slope."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.extend.core.primitives import copy_p
from jaxtyping import Array, Float, PyTree

from confbound.continuous._theorems._flat import FlatSimulator
from confbound.continuous._theorems._slopes import Vector


class FlatCritic:
    """Evaluates a critic as if every `stop_gradient` in it were the identity.

    Refusing that primitive would refuse sound critics too, since `jax.nn.logsumexp` uses it.

    Attributes:
        dtype: That of the critic's own result, which says how coarsely it is rounded.
    """

    def __init__(self, critic: Callable[[PyTree], Any], flat: FlatSimulator, like: Vector) -> None:
        """Traces the critic for states like this one."""
        program = jax.make_jaxpr(lambda state: jnp.asarray(critic(flat.unflatten(state))))(like)
        [value] = program.out_avals
        if value.size != 1:
            raise ValueError(f"critic must return one number, not an array {value.shape}.")
        self.dtype = value.dtype if jnp.issubdtype(value.dtype, jnp.floating) else like.dtype
        self._run = jaxpr_as_fun(_without_stop_gradient(program))

    def __call__(self, state: Vector) -> Float[Array, " 1"]:
        """Returns the value of a state, in the state's dtype."""
        return jnp.asarray(self._run(state)[0], state.dtype).reshape(1)


def _without_stop_gradient(program: Any) -> Any:
    """Replaces each `stop_gradient` in a jaxpr by a copy, at any depth.

    Anything that is not a jaxpr, as most parameters of an equation are not, is returned as it is.
    """

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name == "stop_gradient":
            return equation.replace(primitive=copy_p)
        params = {name: _without_stop_gradient(x) for name, x in equation.params.items()}
        return equation.replace(params=params)

    if isinstance(program, ClosedJaxpr):
        return program.replace(jaxpr=_without_stop_gradient(program.jaxpr))
    if isinstance(program, Jaxpr):
        return program.replace(eqns=list(map(rewritten, program.eqns)))
    # The branches of a `cond` come as a tuple.
    return tuple(map(_without_stop_gradient, program)) if type(program) is tuple else program

"""Whether a family's zeros are the same however it is compiled.

Compiled code may fuse a product with a sum and round once, where uncompiled code rounds twice. So
`maximum(0.4 - 0.6 * t, 0)` can be 0 in one and 1e-8 in the other. Without a discount that is no
small matter, since the least leak into a trap decides the average reward, or whether episodes end.

Here the family is run a few times with its products moved by a rounding error, up or down. A zero
that comes from cancellation then shows, as a probability that is positive in only some of the runs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array, PyTree

from confbound.families._family import Family
from confbound.lipschitz import Symbol, evaluated, walk
from confbound.model import ConfMDP, Pair, absorbing, as_arrays, weights
from confbound.numerics import Certificate, frozen, is_positive, known_true, some, widened

# Successive products are moved in these directions, in turn.
_DIRECTIONS = ((1,), (-1,), (1, -1), (-1, 1))
_CLAIM = "the family gets its zeros exactly, and not by cancellation"


@dataclasses.dataclass
class _Computed(Symbol):
    """An array that depends on the params."""

    array: Array


def with_exact_zeros(
    certificate: Certificate, mdp: ConfMDP, family: Callable[[PyTree], Pair], *points: PyTree
) -> Certificate:
    """The certificate, which no longer applies if the zeros at some of these params may move."""
    is_discounted = not mdp.average and (mdp.terminal is None or known_true(mdp.discount < 1))
    if is_discounted or isinstance(family, Family):
        return certificate
    may_move = jnp.stack([_zeros_may_move(mdp, family, params) for params in points]).any()
    violated = certificate.details.get("violated", {}) | {_CLAIM: may_move}
    return widened(certificate, 0, applies=~may_move, details={"violated": violated})


def _zeros_may_move(mdp: ConfMDP, family: Callable[[PyTree], Pair], params: PyTree) -> Array:
    arrays, rest = eqx.partition(frozen(params), eqx.is_array)

    def support(arrays: PyTree) -> Array:
        pair = absorbing(mdp, as_arrays(family(eqx.combine(arrays, rest)), "family(params)", mdp))
        return jnp.concatenate(
            [is_positive(x).ravel() for x in (pair.policy, weights(pair.config))]
        )

    program = jax.make_jaxpr(support)(arrays)

    def moved_support(directions: tuple[int, ...]) -> Array:
        signs = itertools.cycle(directions)
        inputs = [_Computed(x) for x in jax.tree.leaves(arrays)]
        return _array(walk(program, inputs, lambda *step: _moved(*step, signs=signs))[0])

    supports = jnp.stack([moved_support(directions) for directions in _DIRECTIONS])
    return some(supports != supports[0])


def _moved(equation: JaxprEqn, operands: list[Any], signs: Iterator[int]) -> list[_Computed]:
    """The equation's results, with any product that may be inexact moved in the next direction."""
    arrays = [_array(x) for x in operands]
    results = evaluated(equation, arrays)
    name = equation.primitive.name
    # The compiler turns a division by a constant into a product.
    is_product = name == "mul" or (name == "div" and not isinstance(operands[1], Symbol))
    if is_product and eqx.is_inexact_array(product := results[0]):
        factors = arrays if name == "mul" else arrays[1:]
        is_exact = sum(jnp.abs(jnp.frexp(x)[0]) == 0.5 for x in factors) > 0
        move = 2 * next(signs) * jnp.finfo(product.dtype).eps
        results = [jnp.where(is_exact, product, product * (1 + move))]
    return [_Computed(x) for x in results]


def _array(value: Any) -> Any:
    return value.array if isinstance(value, _Computed) else value

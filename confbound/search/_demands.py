"""What a user asks of an update besides a gain: that it pays its cost, and keeps some levels."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from confbound.numerics import Certificate, as_array, as_function, concrete, growth

Cost = Callable[[PyTree], ArrayLike]


class _Level(NamedTuple):
    reward: Any
    at_least: ArrayLike


class FirstFailure(eqx.Module):
    """A reward of -1 at the first step of an episode at which `failed(s, a, s_next)` is true."""

    failed: Callable[..., Any]


@jax.tree_util.register_pytree_node_class
class Constraint(_Level):
    """The return under another reward must stay at or above a level.

    For a ceiling, negate both. On a model, rewards that a configuration pays on its outcomes do
    not count, and a level of 0 on a reward that is never positive says "never", and is kept
    exactly. The options are for simulators, as is `Constraint.on_failures`.

    Args:
        reward: On a model, in any form that `ConfMDP` takes. On a simulator, a function
            `reward(s, a, s_next)`, which gets observations if the system is from gymnax or brax.
        at_least: The level, in units of that return.
        return_range: The least and greatest return under this reward, from any step of any
            episode on. A simulator needs it.
        discount: By default, the problem's own.
        tail: With 0.1, the level is for the mean of the worst tenth of the returns.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> family, params = cb.families.tabular(mdp, cb.Pair([0, 0], moves), change="policy")
        >>> rarely_push = cb.Constraint([[0.0, -1.0], [0.0, 0.0]], at_least=-0.5)
        >>> result = cb.improve(mdp, family, params, constraints=[rarely_push])
        >>> round(float(result.pair.policy[0, 1]), 2)
        0.29
    """

    # It unpacks as (reward, at_least), so the options are kept beside the tuple.
    return_range: Any = None
    discount: Any = None
    tail: float | None = None

    def __new__(
        cls,
        reward: Any,
        at_least: ArrayLike,
        *,
        return_range: tuple[ArrayLike, ArrayLike] | None = None,
        discount: ArrayLike | None = None,
        tail: float | None = None,
    ) -> "Constraint":
        constraint = super().__new__(cls, reward, at_least)
        vars(constraint).update(return_range=return_range, discount=discount, tail=tail)
        return constraint

    @classmethod
    def on_failures(cls, failed: Callable[..., Any], at_most: ArrayLike) -> "Constraint":
        """A limit on the chance that `failed(s, a, s_next)` is ever true in an episode.

        An episode that is still running at the horizon counts as failed, so episodes must end.
        """
        chance = as_array("at_most", at_most)
        if (known := concrete(chance)) is not None and not (known.ndim == 0 and 0 < known <= 1):
            raise ValueError(f"at_most must be a chance above 0 and at most 1, not {at_most}.")
        reward = FirstFailure(as_function("failed", failed))
        return cls(reward, -chance, return_range=(-1, 0), discount=1)

    def _replace(self, **changes: Any) -> "Constraint":  # pyright: ignore
        return Constraint(**self._asdict() | vars(self) | changes)

    def __eq__(self, other: object) -> bool:
        """`jit` tells static arguments apart by this."""
        return super().__eq__(other) is True and self._options() == Constraint._options(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        options = "".join(f", {name}={x!r}" for name, x in self._options().items())
        return f"{super().__repr__()[:-1]}{options})"

    def _options(self: Any) -> dict[str, Any]:
        return {name: x for name, x in getattr(self, "__dict__", {}).items() if x is not None}

    def tree_flatten(self) -> tuple[tuple[Any, ...], float | None]:
        return (*self, self.return_range, self.discount), self.tail

    @classmethod
    def tree_unflatten(cls, tail: float | None, parts: tuple[Any, ...]) -> "Constraint":
        reward, at_least, return_range, discount = parts
        return cls(reward, at_least, return_range=return_range, discount=discount, tail=tail)


def each_constraint(
    constraints: Iterable[Constraint], check: Callable[[Constraint], Any]
) -> tuple[Any, ...]:
    """`check` of each, or of the only one. An error says which it is about."""
    results = []
    for index, given in enumerate(
        [constraints] if isinstance(constraints, Constraint) else constraints
    ):
        try:
            if not isinstance(given, Constraint):
                raise ValueError(f"it must be a Constraint(reward, at_least), not {given!r:.60}.")
            level = as_array("at_least", given.at_least)
            if level.ndim or ((known := concrete(level)) is not None and not abs(known) < jnp.inf):
                raise ValueError(f"at_least must be one finite number, not {given.at_least}.")
            results.append(check(given))
        except ValueError as error:
            raise ValueError(f"constraints[{index}]: {error}") from None
    return tuple(results)


class Price(eqx.Module):
    """A user's cost function, or None if params are free."""

    cost_function: Cost | None = None

    @staticmethod
    def of(cost: Cost | None) -> "Price":
        return Price(None if cost is None else as_function("cost", cost))

    def check(self, start: PyTree) -> None:
        if (paid := concrete(self.cost(start))) is not None and not abs(paid) < jnp.inf:
            raise ValueError(f"cost(params) is {paid} at the start, but must be finite.")

    def cost(self, params: PyTree) -> Array | float:
        if self.cost_function is None:
            return 0.0
        paid = as_array("cost(params)", self.cost_function(params))
        if paid.ndim:
            raise ValueError(f"cost(params) must be one number, not an array {paid.shape}.")
        return paid

    def net(self, gross: Certificate, old_cost: ArrayLike, new_cost: ArrayLike) -> Certificate:
        """The certificate on a gain, less the rise in cost."""
        if self.cost_function is None:
            return gross
        dtype = gross.estimate.dtype
        coarser = max(dtype, jnp.result_type(new_cost, float), key=lambda x: jnp.finfo(x).eps)
        old_cost, new_cost = (jnp.asarray(x, dtype) for x in (old_cost, new_cost))
        # Like a family, a cost function may round differently when it is compiled anew.
        share = growth(32, coarser).astype(dtype)
        sizes = jnp.abs(old_cost) + jnp.abs(new_cost)
        rounding = share * sizes + growth(4, dtype) * (jnp.abs(gross.estimate) + gross.penalty)
        return dataclasses.replace(
            gross,
            estimate=gross.estimate - (new_cost - old_cost),
            penalty=gross.penalty + jax.lax.stop_gradient(rounding),
        )

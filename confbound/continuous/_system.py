"""A configurable MDP that is given as a simulator, and what a user can declare about it."""

import math
from collections.abc import Callable, Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound.continuous._params import difference
from confbound.continuous._tracing import refuse_gymnasium
from confbound.numerics import (
    Interval,
    as_array,
    as_count,
    as_function,
    concrete,
    float_dtype,
    is_key,
    refuse_wrapping,
)
from confbound.statistics import as_range

# The share of one step's reward that the default horizon leaves out.
_NEGLECTED = 1e-4
# How far an undiscounted episode with no time limit is followed.
LONGEST_EPISODE = 10_000
_MAY_TAKE_PARAMS = ("reset", "reward", "terminated")


class Constants(eqx.Module):
    """Upper bounds on one step of a system, policy included. None means not declared.

    Each must hold for every key, and at every state that the two pairs can reach, taking turns
    in any order. A certificate is "statistical" if it has `reward_span`, or all of the other four.
    Those four do not count if episodes can terminate, if `reset` takes the params, or if the
    policy has a carry. `inf` declares that there is no bound.

    Attributes:
        reward_span: The largest reward minus the smallest. If episodes can terminate, the 0 that is
            earned after the end counts as one of them.
        stretch: The candidate takes two states to at most this multiple of their distance.
        reward_slope: The candidate's rewards from two states differ by at most this multiple of
            their distance.
        state_shift: From one state, the two pairs' next states are at most this far apart. Only
            states that the current pair reaches count.
        reward_shift: The same for their rewards.

    Examples:
        For s' = 0.8 s + θ and a reward of s, a change of θ shifts the next state and nothing else.

        >>> import confbound as cb
        >>> def constants(old, new):
        ...     return cb.continuous.Constants(
        ...         stretch=0.8, reward_slope=1, state_shift=abs(new - old), reward_shift=0
        ...     )
        >>> constants(0.25, 0.75).state_shift
        0.5
    """

    reward_span: ArrayLike | None = None
    stretch: ArrayLike | None = None
    reward_slope: ArrayLike | None = None
    state_shift: ArrayLike | None = None
    reward_shift: ArrayLike | None = None

    def __check_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                continue
            array = as_array(name, value)
            if array.ndim:
                raise ValueError(f"{name} must be one number, not an array {array.shape}.")
            if (number := concrete(array)) is not None and not number >= 0:
                raise ValueError(f"{name} must be at least 0, not {number}.")


ConstantsFunction = Callable[[PyTree, PyTree], Constants]


def declared_constants(
    source: Constants | ConstantsFunction | None,
    params: PyTree,
    new_params: PyTree,
    dtype: DTypeLike,
) -> dict[str, Array]:
    """The constants that are declared for this update, by name."""
    if callable(source):
        source = source(params, _frozen_where_equal(new_params, params))
        if not isinstance(source, Constants):
            raise ValueError(f"constants must return a Constants, not {type(source).__name__}.")
    given = {} if source is None else vars(source)
    return {
        name: as_array(name, value, dtype) for name, value in given.items() if value is not None
    }


def _frozen_where_equal(new_params: PyTree, params: PyTree) -> PyTree:
    if difference(params, new_params) is not None:
        return new_params
    return jax.tree.map(frozen_if_equal, new_params, params)


def frozen_if_equal(value: Array, other: Array) -> Array:
    """`value`, without a gradient if it equals `other`: there a norm of the difference has NaN."""
    if not eqx.is_inexact_array(value):
        return value
    return jnp.where(jnp.all(value == other), jax.lax.stop_gradient(value), value)


class System(eqx.Module):
    """A simulator, written in JAX for one state at a time.

    Args:
        reset: `reset(key)` draws a start state, which is an array or a pytree of arrays.
        policy: `policy(params, s, key)` gives an action of any kind, or a distribution with
            `sample` and `log_prob` to draw it from. It may ignore the key.
        step: `step(params, s, a, key)` gives the next state.
        reward: `reward(s, a, s_next)` gives one number.
        discount: γ in [0, 1). With `terminated` or `time_limit` it may be 1.
        distance: A metric `distance(s, other)` on states. Euclidean by default.
        constants: A `Constants`, or a function `(params, new_params) -> Constants`.
        terminated: `terminated(s_next)` says whether a step has ended the episode.
        time_limit: The most steps in an episode. Nothing is earned after them.
        return_range: The least and greatest discounted return that is possible, from any step of
            any episode on.
        takes_params: Which of "reset", "reward" and "terminated" take the params, as their first
            argument.
        differentiable: Whether `improve` should try gradients through the simulator.
        trainable: What `improve` may change, unless it is told otherwise.
        carry: For a recurrent policy, its memory at the start of an episode. The policy is then
            `policy(params, carry, s, key) -> (carry, action)`.
        frozen_noise: Declares that random numbers which are the same in every episode, such as a
            fixed random map, are meant to be. Without it, a system that draws any is refused.

    Examples:
        A tank keeps 80% of its level at each step, and the params are the flow into it.

        >>> import confbound as cb
        >>> tank = cb.continuous.System(
        ...     reset=lambda key: 0.0,
        ...     policy=lambda params, level, key: params,
        ...     step=lambda params, level, flow, key: 0.8 * level + flow,
        ...     reward=lambda level, flow, following: level,
        ...     discount=1,
        ...     time_limit=10,
        ... )
        >>> tank.default_horizon
        10
    """

    reset: Callable[..., Any]
    policy: Callable[..., Any]
    step: Callable[[PyTree, Any, Any, PRNGKeyArray], Any]
    reward: Callable[..., Any]
    discount: Float[Array, ""]
    distance: Callable[[Any, Any], Any] | None
    constants: Constants | ConstantsFunction | None
    terminated: Callable[..., Any] | None
    return_range: Interval | None
    time_limit: int | None = eqx.field(static=True)
    takes_params: tuple[str, ...] = eqx.field(static=True)
    differentiable: bool = eqx.field(static=True)
    trainable: PyTree | None
    carry: PyTree | None
    frozen_noise: bool = eqx.field(static=True)
    default_horizon: int | None = eqx.field(static=True, init=False)

    def __init__(
        self,
        reset: Callable[..., Any],
        policy: Callable[..., Any],
        step: Callable[[Any, Any, Any, PRNGKeyArray], Any],
        reward: Callable[..., Any],
        discount: ArrayLike,
        *,
        distance: Callable[[Any, Any], Any] | None = None,
        constants: Constants | ConstantsFunction | None = None,
        terminated: Callable[..., Any] | None = None,
        time_limit: int | None = None,
        return_range: tuple[ArrayLike, ArrayLike] | None = None,
        takes_params: Collection[str] = (),
        differentiable: bool = True,
        trainable: PyTree | None = None,
        carry: PyTree | None = None,
        frozen_noise: bool = False,
    ) -> None:
        refuse_gymnasium("reset", reset)
        refuse_gymnasium("step", step)
        self.reset = as_function("reset", reset)
        self.policy = as_function("policy", policy)
        self.step = as_function("step", step)
        self.reward = as_function("reward", reward)
        self.distance = None if distance is None else as_function("distance", distance)
        self.terminated = None if terminated is None else as_function("terminated", terminated)
        self.constants = _as_constants(constants)
        self.return_range = None if return_range is None else as_range(return_range)
        self.time_limit = None if time_limit is None else as_count("time_limit", time_limit)
        self.takes_params = _function_names(takes_params)
        self.differentiable = bool(differentiable)
        self.trainable = trainable
        self.carry = jax.tree.map(lambda x: x if is_key(x) else as_array("carry", x), carry)
        self.frozen_noise = bool(frozen_noise)
        given = as_array("discount", discount)
        self.discount = as_array("discount", given, float_dtype(given))
        check_discount(self, self.discount)
        self.default_horizon = horizon_for(self, _NEGLECTED)


class Problem(eqx.Module):
    """A system, and the parameters to start from.

    Attributes:
        system: The simulator.
        params: Its policy and configuration, as any pytree.

    Examples:
        >>> import confbound as cb
        >>> room = cb.problems.continuous_thermostat()
        >>> isinstance(room, cb.continuous.Problem), sorted(room.params)
        (True, ['config', 'policy'])
    """

    system: System
    params: PyTree


def has_episodes(system: System) -> bool:
    return system.terminated is not None or system.time_limit is not None


def is_discount(system: System, discount: Any) -> Any:
    return (discount >= 0) & (discount <= 1 if has_episodes(system) else discount < 1)


def horizon_for(system: System, neglected: float, discount: Any = None) -> int | None:
    """The steps after which this share of one step's reward is left. None if that is traced."""
    discount = concrete(system.discount if discount is None else discount)
    if discount is None:
        return system.time_limit
    if discount == 1:
        return system.time_limit or LONGEST_EPISODE
    steps = math.log(neglected * (1 - float(discount))) / math.log(discount) if discount > 0 else 1
    return min(max(1, math.ceil(steps)), system.time_limit or math.ceil(steps) + 1)


def still_possible(
    future: Interval, reward: Array, alive: Array, limits: Interval | None, discount: Array
) -> tuple[Interval, Array]:
    """What can follow this reward, and whether nothing can. Doubt goes in the range's favour."""
    if limits is None:
        return future, jnp.array(False)
    least, greatest, discount = jax.lax.stop_gradient(
        (*(x.astype(reward.dtype) for x in limits), discount)
    )
    slack = 16 * jnp.finfo(reward.dtype).eps * (jnp.abs(least) + jnp.abs(greatest))
    lower = jnp.maximum(future.lower, least) - reward - slack
    upper = jnp.minimum(future.upper, greatest) - reward + slack
    broken = (lower > alive * discount * greatest) | (upper < alive * discount * least)
    divisor = jnp.maximum(discount, jnp.finfo(reward.dtype).tiny ** 0.25)
    return Interval(lower / divisor, upper / divisor), broken


def _as_constants(constants: Any) -> Constants | ConstantsFunction | None:
    if callable(constants):
        return as_function("constants", constants)
    if not (constants is None or isinstance(constants, Constants)):
        raise ValueError(
            "constants must be a Constants or a function (params, new_params) -> Constants, "
            f"not {type(constants).__name__}."
        )
    refuse_wrapping("constants", constants)
    return constants


def _function_names(names: Collection[str]) -> tuple[str, ...]:
    chosen = {names} if isinstance(names, str) else names
    if not isinstance(chosen, Collection) or not set(chosen) <= set(_MAY_TAKE_PARAMS):
        raise ValueError(f"takes_params must list some of {_MAY_TAKE_PARAMS}, not {names!r}.")
    return tuple(sorted(chosen))


def check_discount(system: System, discount: Array) -> None:
    if discount.ndim:
        raise ValueError(f"discount must be one number, not an array {discount.shape}.")
    if (value := concrete(discount)) is not None and not is_discount(system, value):
        limits = "[0, 1]" if has_episodes(system) else "[0, 1)"
        remedy = " To allow 1, give time_limit or terminated." if value == 1 else ""
        raise ValueError(f"discount must be in {limits}, not {value}.{remedy}")

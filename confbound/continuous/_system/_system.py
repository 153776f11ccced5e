"""A configurable MDP that is given as a simulator: JAX functions for one state at a time.

A `System` holds those functions, and what its user declares about them. The policy's weights and
the configuration are kept apart from it, in a pytree of params, so that two choices can be run on
the same noise.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import equinox as eqx
import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound.continuous._system._declared import Constants, ConstantsFunction
from confbound.continuous._system._tracing import refuse_gymnasium
from confbound.numerics import (
    Interval,
    as_array,
    as_count,
    as_function,
    concrete,
    float_dtype,
    is_key,
    refuse_narrowing,
    refuse_wrapping,
)
from confbound.statistics import as_range

# The default horizon leaves out this share of one step's reward.
_NEGLECTED = 1e-4
# An undiscounted episode with no time limit is followed for this many steps.
LONGEST_EPISODE = 10_000
_MAY_TAKE_PARAMS = ("reset", "reward", "terminated")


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
        pure_callbacks: Declares that the result of each callback to Python, such as
            `jax.pure_callback`, depends on its arguments alone. A callback must draw no random
            numbers and keep no state. Without this, a system that gets values from one is refused.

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
    pure_callbacks: bool = eqx.field(static=True)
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
        pure_callbacks: bool = False,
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
        self.pure_callbacks = bool(pure_callbacks)
        given = as_array("discount", discount)
        self.discount = as_array("discount", given, float_dtype(given))
        check_discount(self, self.discount)
        self.default_horizon = horizon_for(self, _NEGLECTED)


class Problem(eqx.Module):
    """A system, together with the parameters to start from.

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
    """Says whether the system's episodes can end, by termination or at a time limit."""
    return system.terminated is not None or system.time_limit is not None


def is_discount(system: System, discount: Any) -> Any:
    """Says whether this discount is valid for the system. It may be 1 only if episodes can end."""
    return (discount >= 0) & (discount <= 1 if has_episodes(system) else discount < 1)


def horizon_for(system: System, neglected: float, discount: Any = None) -> int | None:
    """Returns the horizon H at which γ^H / (1 - γ) falls to `neglected`, within the time limit.

    The steps after H are then worth that share of one step's reward. The discount is the system's
    unless another is given. If it is traced and there is no time limit, this returns None.
    """
    discount = concrete(system.discount if discount is None else discount)
    if discount is None:
        return system.time_limit
    if discount == 1:
        return system.time_limit or LONGEST_EPISODE
    steps = math.log(neglected * (1 - float(discount))) / math.log(discount) if discount > 0 else 1
    # With no time limit, the second argument is merely large enough to have no effect.
    return min(max(1, math.ceil(steps)), system.time_limit or math.ceil(steps) + 1)


def _as_constants(constants: Any) -> Constants | ConstantsFunction | None:
    """Checks the `constants` argument of a system."""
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
    """Checks the `takes_params` argument, and returns it in a form that can be hashed."""
    chosen = {names} if isinstance(names, str) else names
    if not isinstance(chosen, Collection) or not set(chosen) <= set(_MAY_TAKE_PARAMS):
        raise ValueError(f"takes_params must list some of {_MAY_TAKE_PARAMS}, not {names!r}.")
    return tuple(sorted(chosen))


def check_discount(system: System, discount: Array) -> None:
    """Raises if a discount is not one number, or is known to be invalid for the system."""
    if discount.ndim:
        raise ValueError(f"discount must be one number, not an array {discount.shape}.")
    if (value := concrete(discount)) is not None and not is_discount(system, value):
        limits = "[0, 1]" if has_episodes(system) else "[0, 1)"
        remedy = " To allow 1, give time_limit or terminated." if value == 1 else ""
        raise ValueError(f"discount must be in {limits}, not {value}.{remedy}")


def check_system(system: System) -> None:
    """Raises unless this is a `System` whose numbers JAX can hold without rounding them."""
    refuse_gymnasium("system", system)
    if not isinstance(system, System):
        raise ValueError(f"system must be a continuous.System, not {type(system).__name__}.")
    refuse_narrowing("system", system)


def smoothness_counts(system: System) -> bool:
    """Says whether Lipschitz constants can bound the difference between two paired episodes.

    Their argument follows two paths from one start, step by step. It fails if one path can
    terminate before the other, if the two start apart, or if the policy has a memory that the
    distance ignores.
    """
    return system.terminated is None and system.carry is None and "reset" not in system.takes_params

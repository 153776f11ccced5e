"""Systems from brax environments, which keep their configuration in the attribute `sys`."""

from typing import Any

from jax.typing import ArrayLike
from jaxtyping import PyTree

from confbound.continuous._adapters._adapted import Policy, adapted_system
from confbound.continuous._adapters._randomized import Randomize
from confbound.continuous._adapters._wrapped import Wrapped
from confbound.continuous._system._declared import Constants, ConstantsFunction
from confbound.continuous._system._system import System
from confbound.continuous._system._tracing import refuse_gymnasium


def from_brax(
    env: Any,
    policy: Policy,
    discount: ArrayLike,
    *,
    return_range: tuple[ArrayLike, ArrayLike] | None = None,
    constants: Constants | ConstantsFunction | None = None,
    carry: PyTree | None = None,
    frozen_noise: bool = False,
    pure_callbacks: bool = False,
    randomize: Randomize | None = None,
) -> System:
    """Makes a `System` of a brax environment, with params `{"policy": ..., "config": env.sys}`.

    The configuration may also be a dict of changes to `env.sys`, as its `tree_replace` takes them,
    or a `sys` that was loaded from another XML file, for `certify` to compare with `env.sys`.
    An episode ends when it is done, which includes the `episode_length` of `brax.envs.create`.
    `improve` leaves the configuration alone unless `trainable` names it.

    A configuration acts only if the environment reads it from `self.sys` when it runs. Certifying
    one that it ignores is an error.

    Args:
        env: The environment, with any wrappers, and with no `batch_size`.
        policy: `policy(policy_params, observation, key)` gives an action, or a distribution.
        discount: γ in [0, 1].
        return_range: As for `System`. A certificate needs this, or a `reward_span`.
        constants: Episodes can end, so only `reward_span` counts.
        carry: As for `System`, with `policy(policy_params, carry, observation, key)`.
        frozen_noise: As for `System`.
        pure_callbacks: As for `System`.
        randomize: As for `from_gymnax`. It may add fields to a dict of changes.

    Returns:
        A `System` for `certify` and `improve`.

    Examples:
        >>> import contextlib, warnings
        >>> import confbound as cb
        >>> with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        ...     from brax import envs
        ...     env = envs.create("inverted_pendulum", episode_length=100)
        >>> def push(gain, observation, key):
        ...     return gain * observation[1:2]
        >>> system = cb.continuous.from_brax(env, push, 1, return_range=(0, 100))
        >>> params = {"policy": 0.3, "config": {"actuator.gear": 2 * env.sys.actuator.gear}}
        >>> system.trainable
        {'policy': True, 'config': False}
    """
    refuse_gymnasium("env", env)
    if not hasattr(getattr(env, "unwrapped", None), "sys"):
        raise ValueError(f"env must be a brax environment, not {type(env).__name__}.")
    environment = Wrapped(env, "sys")
    if any("Vmap" in type(layer).__name__ for layer in environment.layers):
        raise ValueError("env must run one episode at a time. Create it without a batch_size.")
    declared = {"return_range": return_range, "constants": constants, "carry": carry}
    noise = {"frozen_noise": frozen_noise, "pure_callbacks": pure_callbacks}
    options = {"trainable": {"policy": True, "config": False}, **noise}
    return adapted_system(environment, policy, discount, randomize, **options, **declared)

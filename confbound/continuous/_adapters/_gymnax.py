"""Systems from gymnax environments, which take their configuration as an argument of each call."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import Policy, adapted_system
from confbound.continuous._adapters._adapter import AdaptedState, Adapter, adapted_state, config_of
from confbound.continuous._adapters._randomized import Randomize
from confbound.continuous._system._declared import Constants, ConstantsFunction
from confbound.continuous._system._params import changed_leaves, is_float, named_leaves
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._system import System
from confbound.continuous._system._tracing import USE_RETURNS, refuse_gymnasium
from confbound.numerics import concrete, same_values, select


def from_gymnax(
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
    """Makes a `System` of a gymnax environment, with params `{"policy": ..., "config": ...}`.

    The configuration is the environment's `env_params`. An episode ends when the environment
    terminates, or at its `max_steps_in_episode`, and what follows its automatic reset does not
    count. By default, `improve` changes a field of the configuration only if it came as a Python
    number and you have made it a JAX array.

    Args:
        env: The environment, with any wrappers, or any object with gymnax's `reset` and `step`. Its
            step may return five values or six.
        policy: `policy(policy_params, observation, key)` gives an action, or a distribution.
        discount: γ in [0, 1].
        return_range: As for `System`. A certificate needs this, or a `reward_span`.
        constants: Episodes can end, so only `reward_span` counts.
        carry: As for `System`, with `policy(policy_params, carry, observation, key)`.
        frozen_noise: As for `System`.
        pure_callbacks: As for `System`.
        randomize: `randomize(config, key)` draws the configuration that one episode runs under.
            Both sides of a paired episode get the same key, and a certificate is about the mean
            return over the draws. The declared range must hold for every draw.

    Returns:
        A `System` for `certify` and `improve`.

    Examples:
        >>> import gymnax
        >>> import confbound as cb
        >>> env, config = gymnax.make("CartPole-v1")
        >>> def lean(gain, observation, key):
        ...     return (gain * observation[2] > 0).astype(int)
        >>> system = cb.continuous.from_gymnax(env, lean, 0.99, return_range=(0, 100))
        >>> params = {"policy": 1.0, "config": config}
        >>> isinstance(system, cb.continuous.System)
        True
    """
    refuse_gymnasium("env", env)
    if not (_takes(env, "reset", 2) and _takes(env, "step", 4)):
        raise ValueError(
            "env must have gymnax's reset(key, params) and step(key, state, action, params), and "
            f"this {type(env).__name__} does not. gymnax.make returns the environment and its "
            f"params. For brax, use from_brax. {USE_RETURNS}"
        )
    declared = {"return_range": return_range, "constants": constants, "carry": carry}
    noise = {"frozen_noise": frozen_noise, "pure_callbacks": pure_callbacks}
    return adapted_system(_Gymnax(env), policy, discount, randomize, **noise, **declared)


class _Gymnax(Adapter):
    """Adapts any object with gymnax's `reset` and `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.defaults = getattr(env, "default_params", None)

    def reset(self, params: PyTree, key: PRNGKeyArray) -> AdaptedState:
        return adapted_state(*self.env.reset(key, config_of(params)))

    def step(
        self, params: PyTree, state: AdaptedState, action: Any, key: PRNGKeyArray
    ) -> AdaptedState:
        config = config_of(params)
        # The flags are `terminated` and `truncated`, or in the legacy interface just `done`.
        observation, inner, reward, *flags, info = self.env.step(key, state.inner, action, config)
        done = jnp.any(jnp.array(flags))
        # At an episode's end gymnax resets at once, and returns the next episode's first
        # observation.
        if _has_last_observation(info, observation):
            observation = select(done, info["final_observation"], observation)
        return adapted_state(observation, inner, reward, done)

    def hides_last_observation(self) -> bool:
        """Tries one step, to see whether `info["final_observation"]` can be relied on.

        Before an episode's end it must equal the observation. If it does not, a wrapper has
        transformed the one and forgotten the other.
        """
        if self.defaults is None or not hasattr(self.env, "action_space"):
            raise ValueError(
                "With constraints, env needs gymnax's default_params and action_space. They serve "
                "to try a step, which shows whether it keeps the last observation of an episode."
            )
        with jax.ensure_compile_time_eval():
            key, config = jax.random.key(0), self.defaults
            action = self.env.action_space(config).sample(key)
            _, state = self.env.reset(key, config)
            observation, _, _, *flags, info = self.env.step(key, state, action, config)
            if not _has_last_observation(info, observation):
                return True
            return not (any(flags) or same_values(info["final_observation"], observation))

    def most_steps(self, config: Any) -> float:
        """Returns `max_steps_in_episode`, or `inf` if that is absent or traced."""
        config = self.defaults if config is None else config
        steps = concrete(getattr(config, "max_steps_in_episode", math.inf))
        return math.inf if steps is None else float(steps.max())

    def stock_arrays(self, config: Any) -> set[str]:
        """Names the leaves that are arrays although the user has not made them so."""
        # A config that has been through `jit` or `device_put` has arrays even for its integers.
        converted = eqx.is_array(getattr(config, "max_steps_in_episode", None))
        stock = config if converted or self.defaults is None else self.defaults
        return set(named_leaves({"config": eqx.filter(stock, eqx.is_array)}))

    def check_configuration(self, simulator: Simulator, params: PyTree, new_params: PyTree) -> None:
        """Raises if a float of the configuration differs, and nothing that differs is read."""
        changed = changed_leaves({"config": config_of(params)}, {"config": config_of(new_params)})
        leaves = named_leaves(new_params)
        floats = {name for name, known in changed.items() if known and is_float(leaves[name])}
        # Numbers that are not traced can act only by changing the program itself.
        is_read = not simulator.reads.isdisjoint(changed) or simulator.sides_differ
        if floats and not is_read:
            raise ValueError(
                f"The two sides differ in params{min(floats)}, but the environment never reads it. "
                "It may read another field that is worked out from this one, as CartPole reads "
                "total_mass and not masscart. Change that field too."
            )


def _takes(env: Any, method: str, arguments: int) -> bool:
    """Says whether the environment has this method, and it accepts that many arguments."""
    try:
        inspect.signature(getattr(env, method)).bind(*range(arguments))
    except (AttributeError, TypeError):
        return False
    return True


def _has_last_observation(info: Any, observation: PyTree) -> bool:
    """Says whether a step's `info` has a "final_observation" in the shape of the observation."""
    last = info.get("final_observation") if isinstance(info, Mapping) else None
    return jax.tree.map(jnp.shape, last) == jax.tree.map(jnp.shape, observation)

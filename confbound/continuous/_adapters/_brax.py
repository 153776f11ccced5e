"""Systems from brax environments, which keep their configuration in the attribute `sys`.

To run one under other params, the environment and its wrappers are copied, and the copy gets a new
`sys`.
"""

import copy
import inspect
import math
import operator
import types
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import (
    AdaptedState,
    Adapter,
    Policy,
    adapted_state,
    adapted_system,
    config_of,
)
from confbound.continuous._system._declared import Constants, ConstantsFunction
from confbound.continuous._system._params import changed_leaves, named_leaves
from confbound.continuous._system._simulator import Simulator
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
    environment = _Brax(env)
    if any("Vmap" in type(layer).__name__ for layer in environment.layers):
        raise ValueError("env must run one episode at a time. Create it without a batch_size.")
    declared = {"return_range": return_range, "constants": constants, "carry": carry}
    options = {"trainable": {"policy": True, "config": False}, "frozen_noise": frozen_noise}
    return adapted_system(environment, policy, discount, **options, **declared)


class _Brax(Adapter):
    """Adapts a brax environment. `layers` has its wrappers from the outside in, and then itself."""

    def __init__(self, env: Any) -> None:
        self.layers = [env]
        while self.layers[-1] is not env.unwrapped:
            self.layers.append(self.layers[-1].env)

    def reset(self, params: PyTree, key: PRNGKeyArray) -> AdaptedState:
        # brax's wrappers read the shape of a key as that of a raw uint32 one, so they get such a
        # key.
        state = self._configured(config_of(params)).reset(jax.random.key_data(key))
        return adapted_state(state.obs, state)

    def step(
        self, params: PyTree, state: AdaptedState, action: Any, key: PRNGKeyArray
    ) -> AdaptedState:
        # A brax step writes into the dicts of the state that it is given, so it gets new ones.
        inner = jax.tree.map(lambda leaf: leaf, state.inner)
        following = self._configured(config_of(params)).step(inner, action)
        return adapted_state(following.obs, following, following.reward, following.done)

    def most_steps(self, config: Any) -> float:
        """Returns the least limit on steps among the wrappers, or `inf` if there is none."""
        timed = [x for x in self.layers if vars(x).keys() >= {"episode_length", "action_repeat"}]
        return min((x.episode_length / x.action_repeat for x in timed), default=math.inf)

    def changes(self, config: Any) -> set[str]:
        """Names the leaves in which a configuration differs, or may differ, from `env.sys`."""
        stock = None if config is None else self.layers[-1].sys
        if isinstance(config, Mapping):
            stock = {field: operator.attrgetter(field)(stock) for field in config}
        old, new = {"config": stock}, {"config": config}
        leaves = named_leaves(new)
        return {name for name in changed_leaves(old, new) if not isinstance(leaves[name], int)}

    def hides_last_observation(self) -> bool:
        """Says whether there is an auto-reset wrapper that cannot be left out."""
        return any("AutoReset" in type(x).__name__ and not _only_resets(x) for x in self.layers)

    def check_configuration(self, simulator: Simulator, params: PyTree, new_params: PyTree) -> None:
        """Raises if a side changes `env.sys`, and the environment reads none of the changes."""
        sides = zip((params, new_params), simulator.starts, simulator.steps, strict=True)
        for own_params, start, step in sides:
            changes = self.changes(config_of(own_params))
            # A change may be meant for the start alone, unless a kept function could be hiding it.
            reads = step.reads if self.keeps_functions() else step.reads | start.reads
            if changes and not changes & reads:
                raise ValueError(
                    f"params{min(changes)} is not that of env.sys, but the environment's step "
                    "never reads it. Either its pipeline does not use that field, or the "
                    "environment keeps a value or a compiled function that it made from its own "
                    "sys. Give from_brax one that reads self.sys at each step."
                )

    def keeps_functions(self) -> bool:
        """Says whether any layer stores a function, which may have captured the original `sys`."""
        return any(callable(x) for layer in self.layers for x in vars(layer).values())

    def _configured(self, config: Any) -> Any:
        """Returns a shallow copy of the environment and its wrappers, with this configuration."""
        clones = {id(layer): copy.copy(layer) for layer in self.layers}
        # An auto-reset wrapper is replaced by what it wraps.
        for layer in filter(_only_resets, reversed(self.layers)):
            clones[id(layer)] = clones[id(layer.env)]
        # Whatever a copy holds that refers to an original layer must now refer to that layer's
        # copy.
        for clone in clones.values():
            for name, value in vars(clone).items():
                # A method that is kept, or kept compiled, would run on the original.
                method = inspect.unwrap(value) if isinstance(value, jax.stages.Wrapped) else value
                if inspect.ismethod(method) and id(method.__self__) in clones:
                    value = types.MethodType(method.__func__, clones[id(method.__self__)])
                vars(clone)[name] = clones.get(id(value), value)
        bare = clones[id(self.layers[-1])]
        if config is not None:
            bare.sys = bare.sys.tree_replace(config) if isinstance(config, Mapping) else config
        return clones[id(self.layers[0])]


def _only_resets(layer: Any) -> bool:
    """Says whether a layer is brax's own auto-reset wrapper.

    That one can be left out, since nothing after the end of an episode counts.
    """
    return type(layer).__name__ == "AutoResetWrapper" and type(layer).__module__.startswith("brax.")

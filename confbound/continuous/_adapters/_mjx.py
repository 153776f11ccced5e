"""Systems from MuJoCo Playground's environments, whose configuration is their MJX model.

Such an environment has brax's interface, but it never ends an episode at its `episode_length`, and
does not repeat actions. Playground leaves both to the wrappers of its training scripts, which also
add a batch axis. So the system does both itself.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from confbound.continuous._adapters._adapted import Policy, adapted_system
from confbound.continuous._adapters._adapter import config_of
from confbound.continuous._adapters._randomized import Randomize
from confbound.continuous._adapters._wrapped import Wrapped
from confbound.continuous._system._declared import Constants, ConstantsFunction
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._system import System
from confbound.continuous._system._tracing import refuse_gymnasium
from confbound.numerics import as_count, concrete


def from_mjx(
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
    """Makes a `System` of a MuJoCo Playground environment, whose physics are its configuration.

    The params are `{"policy": ..., "config": ...}`. The configuration is a dict of changes to
    `env.mjx_model`, as its `tree_replace` takes them, or a whole model. MJX does not work out again
    what MuJoCo derived from a field, such as `body_inertia` and `body_invweight0` from a mass, so
    change those too. Nor do changes reach what the task read from its `mj_model` when it was
    loaded, such as the size of a target. `improve` leaves the configuration alone unless
    `trainable` names it.

    An episode ends when it is done, or after the `episode_length` that the environment was loaded
    with. Each action is held for its `action_repeat`, and their rewards are added up.

    Args:
        env: The environment, from `registry.load(name, config_overrides={"impl": "jax"})`. It may
            have wrappers, but not those of `wrap_for_brax_training`.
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
        ...     from mujoco_playground import registry
        ...     env = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
        >>> def push(gain, observation, key):
        ...     return gain * observation[:1]
        >>> system = cb.continuous.from_mjx(env, push, 0.99, return_range=(0, 100))
        >>> params = {"policy": -4.0, "config": {"actuator_gear": 2 * env.mjx_model.actuator_gear}}
        >>> system.time_limit
        1000
    """
    refuse_gymnasium("env", env)
    environment = _Playground(env)
    declared = {"return_range": return_range, "constants": constants, "carry": carry}
    noise = {"frozen_noise": frozen_noise, "pure_callbacks": pure_callbacks}
    options = {"trainable": {"policy": True, "config": False}, **noise}
    options["time_limit"] = environment.time_limit
    return adapted_system(environment, policy, discount, randomize, **options, **declared)


class _Playground(Wrapped):
    """Adapts a Playground environment.

    Attributes:
        repeats: For how many of the environment's steps each action is held.
        time_limit: The most actions in an episode, unless a wrapper counts them or nothing does.
    """

    model_name = "mjx_model"

    def __init__(self, env: Any) -> None:
        bare = getattr(env, "unwrapped", None)
        model = getattr(bare, "mjx_model", None)
        names = [name for name, x in getattr(bare, "__dict__", {}).items() if x is model]
        if model is None or not names:
            raise ValueError(
                "env must be a MuJoCo Playground environment, which keeps its mjx_model in an "
                f"attribute, and this {type(env).__name__} is not. For brax, use from_brax."
            )
        if model.impl.value != "jax":
            raise ValueError(
                f'env uses the "{model.impl.value}" backend of MJX, and from_mjx needs "jax", '
                "whose states hold one episode each. Load it with "
                'config_overrides={"impl": "jax"}.'
            )
        super().__init__(env, names[0])
        if any(kind in type(x).__name__ for x in self.layers for kind in ("Vmap", "BraxAutoReset")):
            raise ValueError(
                "env must run one episode at a time, so leave out wrap_for_brax_training. from_mjx "
                "applies episode_length and action_repeat itself, and takes randomize."
            )
        has_wrapper = self.most_steps(None) < math.inf
        settings = None if has_wrapper else getattr(bare, "_config", None)
        self.repeats = as_count("action_repeat", getattr(settings, "action_repeat", 1))
        length = getattr(settings, "episode_length", None)
        self.time_limit = None if length is None else math.ceil(length / self.repeats)

    def stepped(self, env: Any, state: Any, action: Any) -> Any:
        """Holds an action as brax's `EpisodeWrapper` does, which reads `done` only at the end."""
        if self.repeats == 1:
            return env.step(state, action)

        def step(state: Any, _: None) -> tuple[Any, Any]:
            following = env.step(state, action)
            return following, following.reward

        state, rewards = jax.lax.scan(step, state, length=self.repeats)
        return state.replace(reward=rewards.sum(0))

    def check_configuration(self, simulator: Simulator, params: PyTree, new_params: PyTree) -> None:
        """Also raises if a whole model has another time step than the task.

        Playground replaces the XML file's time step, and takes a fixed number of steps for each
        action. A model that is loaded from that file again may then cover more time in an episode,
        which would pass for a gain.
        """
        stock = self.model.opt.timestep
        for config in map(config_of, (params, new_params)):
            if config is None or isinstance(config, Mapping):
                continue
            own = concrete(config.opt.timestep)
            if own is not None and not np.allclose(own, stock, atol=0):
                raise ValueError(
                    f"The configuration has an opt.timestep of {own!s}, and env.mjx_model one of "
                    f"{stock!s}, so its actions would last another time. Set the model's to "
                    'env.sim_dt. To change it on purpose, give "opt.timestep" in a dict of changes.'
                )
        super().check_configuration(simulator, params, new_params)

    def model_for(self, config: Any) -> Any:
        """Checks a dict of changes first, since MJX takes any value and may broadcast it."""
        for field, value in config.items() if isinstance(config, Mapping) else ():
            try:
                stock = operator.attrgetter(field)(self.model)
            except AttributeError:
                raise ValueError(f"env.mjx_model has no field {field!r}.") from None
            if eqx.is_array(value) and not any(stock is x for x in jax.tree.leaves(self.model)):
                raise ValueError(
                    f"MJX compiles {field!r} into its program, so that cannot be an array among "
                    "the params. Give each side a whole model of its own, from mjx.put_model."
                )
            if eqx.is_array(stock) and jnp.shape(value) != np.shape(stock):
                raise ValueError(
                    f"config[{field!r}] must have the shape {stock.shape} that it has in "
                    f"env.mjx_model, not {jnp.shape(value)}."
                )
        return super().model_for(config)

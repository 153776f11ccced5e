"""Systems from gymnax and brax. Neither library is imported: an environment brings its own."""

import copy
import dataclasses
import inspect
import math
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._floors import Floor
from confbound.continuous._params import changed_leaves, is_float, mask_of, named_leaves
from confbound.continuous._policies import is_statistic
from confbound.continuous._simulator import Simulator
from confbound.continuous._system import LONGEST_EPISODE, Constants, ConstantsFunction, System
from confbound.continuous._tracing import USE_RETURNS, refuse_gymnasium
from confbound.numerics import MAX_COUNT, as_function, concrete, same_values, select
from confbound.search import Ascent

Policy = Callable[..., Any]


class _Outcome(NamedTuple):
    """A state that also holds what the step into it paid, and whether that ended the episode."""

    observation: PyTree
    inner: PyTree
    reward: Array
    done: Array


class _Gymnax:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.defaults = getattr(env, "default_params", None)

    def reset(self, params: PyTree, key: PRNGKeyArray) -> _Outcome:
        return _outcome(*self.env.reset(key, _config(params)))

    def step(self, params: PyTree, state: _Outcome, action: Any, key: PRNGKeyArray) -> _Outcome:
        config = _config(params)
        # The flags are `terminated` and `truncated`, or in the legacy interface just `done`.
        observation, inner, reward, *flags, info = self.env.step(key, state.inner, action, config)
        done = jnp.any(jnp.array(flags))
        if _has_last_observation(info, observation):
            observation = select(done, info["final_observation"], observation)
        return _outcome(observation, inner, reward, done)

    def hides_last_observation(self) -> bool:
        """Before an episode's end it equals the observation, unless a wrapper has forgotten it."""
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
        config = self.defaults if config is None else config
        steps = concrete(getattr(config, "max_steps_in_episode", math.inf))
        return math.inf if steps is None else float(steps.max())

    def stock_arrays(self, config: Any) -> set[str]:
        """The leaves that are arrays without the user's having made them so."""
        # A config that has been through `jit` or `device_put` has arrays even for its integers.
        converted = eqx.is_array(getattr(config, "max_steps_in_episode", None))
        stock = config if converted or self.defaults is None else self.defaults
        return set(named_leaves({"config": eqx.filter(stock, eqx.is_array)}))


class _Brax:
    def __init__(self, env: Any) -> None:
        self.layers = [env]
        while self.layers[-1] is not env.unwrapped:
            self.layers.append(self.layers[-1].env)

    def reset(self, params: PyTree, key: PRNGKeyArray) -> _Outcome:
        # Its wrappers take the last axis of a key for that of the untyped kind.
        state = self._configured(_config(params)).reset(jax.random.key_data(key))
        return _outcome(state.obs, state)

    def step(self, params: PyTree, state: _Outcome, action: Any, key: PRNGKeyArray) -> _Outcome:
        # Its steps write into the dicts of the state that they are given, so they get new ones.
        inner = jax.tree.map(lambda leaf: leaf, state.inner)
        following = self._configured(_config(params)).step(inner, action)
        return _outcome(following.obs, following, following.reward, following.done)

    def most_steps(self, config: Any) -> float:
        timed = [x for x in self.layers if vars(x).keys() >= {"episode_length", "action_repeat"}]
        return min((x.episode_length / x.action_repeat for x in timed), default=math.inf)

    def changes(self, config: Any) -> set[str]:
        """The leaves in which it differs, or may differ, from the environment's own."""
        stock = None if config is None else self.layers[-1].sys
        if isinstance(config, Mapping):
            stock = {field: operator.attrgetter(field)(stock) for field in config}
        old, new = {"config": stock}, {"config": config}
        leaves = named_leaves(new)
        return {name for name in changed_leaves(old, new) if not isinstance(leaves[name], int)}

    def hides_last_observation(self) -> bool:
        return any("AutoReset" in type(x).__name__ and not _only_resets(x) for x in self.layers)

    def keeps_functions(self) -> bool:
        return any(callable(x) for layer in self.layers for x in vars(layer).values())

    def _configured(self, config: Any) -> Any:
        """brax keeps its params in the environment, so this is a shallow copy that has others."""
        clones = {id(layer): copy.copy(layer) for layer in self.layers}
        for layer in filter(_only_resets, reversed(self.layers)):
            clones[id(layer)] = clones[id(layer.env)]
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
    """brax's own wrapper is left out, since nothing after the end of an episode counts."""
    return type(layer).__name__ == "AutoResetWrapper" and type(layer).__module__.startswith("brax.")


class _Adapted(System):
    """A system that knows the environment that it came from."""

    environment: _Gymnax | _Brax = eqx.field(static=True)

    def __init__(self, *arguments: Any, environment: _Gymnax | _Brax, **options: Any) -> None:
        self.environment = environment
        super().__init__(*arguments, **options)


def from_gymnax(
    env: Any,
    policy: Policy,
    discount: ArrayLike,
    *,
    return_range: tuple[ArrayLike, ArrayLike] | None = None,
    constants: Constants | ConstantsFunction | None = None,
    carry: PyTree | None = None,
    frozen_noise: bool = False,
) -> System:
    """A `System` whose params are `{"policy": ..., "config": env_params}`.

    An episode ends when the environment terminates, or at its `max_steps_in_episode`. What follows
    its automatic reset does not count. By default, `improve` changes only those of the
    environment's params that are Python numbers in stock, and that you have made JAX arrays.

    Args:
        env: The environment, with any wrappers, or any object with gymnax's `reset` and `step`. Its
            step may return five values or six.
        policy: `policy(policy_params, observation, key)` gives an action, or a distribution.
        discount: γ in [0, 1].
        return_range: As for `System`. A certificate needs this, or a `reward_span`.
        constants: Episodes can end, so only `reward_span` counts.
        carry: As for `System`, with `policy(policy_params, carry, observation, key)`.
        frozen_noise: As for `System`.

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
    return _system(_Gymnax(env), policy, discount, frozen_noise=frozen_noise, **declared)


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
    """A `System` whose params are `{"policy": ..., "config": env.sys}`.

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
    return _system(environment, policy, discount, **options, **declared)


def _takes(env: Any, method: str, arguments: int) -> bool:
    """Whether it has such a method, which can be called with so many arguments."""
    try:
        inspect.signature(getattr(env, method)).bind(*range(arguments))
    except (AttributeError, TypeError):
        return False
    return True


def episode_limit(system: System, all_params: tuple[PyTree, ...]) -> int | None:
    """An environment's own limit on steps, where neither γ nor a range limits the return."""
    needed = system.constants is not None and system.return_range is None
    needed &= system.time_limit is None and (system.default_horizon or 0) >= LONGEST_EPISODE
    if not (needed and isinstance(system, _Adapted)):
        return None
    steps = max(system.environment.most_steps(_config(params)) for params in all_params)
    return max(1, math.ceil(steps)) if steps < MAX_COUNT else None


def on_observations(system: System, floors: tuple[Floor, ...]) -> tuple[Floor, ...]:
    """The floors of an adapted environment see what its policy sees."""
    if not (floors and isinstance(system, _Adapted)):
        return floors
    if system.environment.hides_last_observation():
        raise ValueError(
            "A constraint needs the last observation of an episode, and this environment replaces "
            'it with the next one\'s first. In gymnax it must be in info["final_observation"], '
            "wrapped like the others. In brax, use no auto-reset wrapper but its own."
        )
    partial = jax.tree_util.Partial
    return tuple(dataclasses.replace(x, reward=partial(_observed, x.reward)) for x in floors)


def check_configuration(simulator: Simulator, *all_params: PyTree) -> None:
    """Raises if an environment ignores all that the configuration changes."""
    environment = getattr(simulator.system, "environment", None)
    if isinstance(environment, _Gymnax):
        changed = changed_leaves(*({"config": _config(params)} for params in all_params))
        leaves = named_leaves(all_params[-1])
        floats = {name for name, known in changed.items() if known and is_float(leaves[name])}
        # Numbers that are not traced can act only by changing the program itself.
        is_read = not simulator.reads.isdisjoint(changed) or simulator.sides_differ
        if floats and not is_read:
            raise ValueError(
                f"The two sides differ in params{min(floats)}, but the environment never reads it. "
                "It may read another field that is worked out from this one, as CartPole reads "
                "total_mass and not masscart. Change that field too."
            )
    if not isinstance(environment, _Brax):
        return
    for params, start, step in zip(all_params, simulator.starts, simulator.steps, strict=True):
        changes = environment.changes(_config(params))
        # A change may be meant for the start alone, unless a kept function could be hiding it.
        reads = step.reads if environment.keeps_functions() else step.reads | start.reads
        if changes and not changes & reads:
            raise ValueError(
                f"params{min(changes)} is not that of env.sys, but the environment's step never "
                "reads it. Either its pipeline does not use that field, or the environment keeps a "
                "value or a compiled function that it made from its own sys. Give from_brax one "
                "that reads self.sys at each step."
            )


def without_stock_numbers(ascent: Ascent, system: System, params: PyTree) -> Ascent:
    """The Python numbers in an environment's configuration are its own, and are never trained."""
    if not isinstance(system, _Adapted):
        return ascent
    chosen = eqx.filter(params, True if ascent.trainable is None else ascent.trainable)
    stock = eqx.filter({"config": _config(params)}, eqx.is_array, inverse=True)
    names = named_leaves(chosen).keys() - named_leaves(stock).keys()
    return dataclasses.replace(ascent, trainable=mask_of(params, names))


def default_trainable(system: System, params: PyTree) -> PyTree:
    """What the system offers, less running statistics and gymnax's own arrays."""
    offered = eqx.filter(params, True if system.trainable is None else system.trainable)
    offered = eqx.filter(offered, is_statistic, inverse=True, is_leaf=is_statistic)
    names = {name for name in named_leaves(offered) if "['batch_stats']" not in name}
    environment = getattr(system, "environment", None)
    if isinstance(environment, _Gymnax) and system.trainable is None:
        names -= environment.stock_arrays(_config(params))
    return mask_of(params, names)


def _system(
    environment: _Gymnax | _Brax,
    policy: Policy,
    discount: ArrayLike,
    **options: Any,
) -> System:
    """gymnax stops gradients at each step, and brax's take minutes to compile."""
    act = jax.tree_util.Partial(_act, as_function("policy", policy))
    return _Adapted(
        environment.reset,
        act,
        environment.step,
        _reward,
        discount,
        environment=environment,
        terminated=_done,
        takes_params=["reset"],
        differentiable=False,
        **options,
    )


def _act(policy: Policy, params: PyTree, *arguments: Any) -> Any:
    *carry, state, key = arguments
    return policy(params["policy"], *carry, state.observation, key)


def _observed(reward: Callable[..., Any], state: _Outcome, action: Any, following: _Outcome) -> Any:
    return reward(state.observation, action, following.observation)


def _reward(state: _Outcome, action: Any, following: _Outcome) -> Array:
    return following.reward


def _done(state: _Outcome) -> Array:
    return state.done


def _has_last_observation(info: Any, observation: PyTree) -> bool:
    last = info.get("final_observation") if isinstance(info, Mapping) else None
    return jax.tree.map(jnp.shape, last) == jax.tree.map(jnp.shape, observation)


def _config(params: PyTree) -> Any:
    if not isinstance(params, Mapping) or not params.keys() >= {"policy", "config"}:
        raise ValueError('params must be {"policy": ..., "config": the environment\'s own params}.')
    return params["config"]


def _outcome(observation: PyTree, inner: PyTree, reward: Any = 0.0, done: Any = False) -> _Outcome:
    scalars = jnp.reshape(reward, ()) * 1.0, jnp.reshape(done, ()).astype(bool)
    return _Outcome(observation, inner, *scalars)

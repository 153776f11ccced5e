"""The `System` that is made from an adapter, and what the rest of the package asks of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from confbound.continuous._adapters._adapter import AdaptedState, Adapter, config_of
from confbound.continuous._adapters._randomized import Randomize, Randomized
from confbound.continuous._system._constraints import SimulatedConstraint
from confbound.continuous._system._params import mask_of, named_leaves
from confbound.continuous._system._policies import is_statistic
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._stack import Stack
from confbound.continuous._system._system import LONGEST_EPISODE, System
from confbound.numerics import MAX_COUNT, as_function, concrete
from confbound.search import Ascent

Policy = Callable[..., Any]


class _Adapted(System):
    """A system that remembers the environment that it was made from."""

    environment: Adapter = eqx.field(static=True)

    def __init__(self, *arguments: Any, environment: Adapter, **options: Any) -> None:
        self.environment = environment
        super().__init__(*arguments, **options)


def episode_limit(system: System, all_params: tuple[PyTree, ...]) -> int | None:
    """Returns an environment's own limit on steps, if a certificate has to rely on it.

    That is so if only the span of the rewards is declared, and neither the discount nor a time
    limit keeps the return finite. Otherwise, or if no limit is known, it returns None.
    """
    needed = system.constants is not None and system.return_range is None
    needed &= system.time_limit is None and (system.default_horizon or 0) >= LONGEST_EPISODE
    if not (needed and isinstance(system, _Adapted)):
        return None
    steps = max(system.environment.most_steps(config_of(params)) for params in all_params)
    return max(1, math.ceil(steps)) if steps < MAX_COUNT else None


def on_observations(
    system: System, constraints: tuple[SimulatedConstraint, ...]
) -> tuple[SimulatedConstraint, ...]:
    """Makes the constraints of an adapted system read observations, as its policy does."""
    if not (constraints and isinstance(system, _Adapted)):
        return constraints
    if system.environment.hides_last_observation():
        raise ValueError(
            "A constraint needs the last observation of an episode, and this environment replaces "
            'it with the next one\'s first. In gymnax it must be in info["final_observation"], '
            "wrapped like the others. In brax, use no auto-reset wrapper but its own."
        )
    partial = jax.tree_util.Partial
    return tuple(dataclasses.replace(x, reward=partial(_observed, x.reward)) for x in constraints)


def check_configuration(simulator: Simulator, params: PyTree, candidates: Stack) -> None:
    """Raises if an adapted environment ignores a configuration's change, or a draw undoes it."""
    system = simulator.system
    if not isinstance(system, _Adapted):
        return
    with jax.ensure_compile_time_eval():
        lost = _lost_changes(system, params, candidates)
    for name, flags in lost.items():
        if (known := concrete(flags)) is not None and known.any():
            raise ValueError(
                f"The two sides differ in entries of params{name} that randomize overwrites, so no "
                "episode would run that change. Have it scale or shift those entries, or give both "
                "sides the same values there."
            )
    system.environment.check_configuration(simulator, params, candidates.together())


def violated_by_draws(system: System, params: PyTree, candidates: Stack) -> dict[str, Array]:
    """Says for each traced candidate whether `randomize` overwrites a change that it makes."""
    lost = _lost_changes(system, params, candidates)
    return {f"randomize keeps the change to params{name}": flags for name, flags in lost.items()}


def _lost_changes(system: System, params: PyTree, candidates: Stack) -> dict[str, Array]:
    """Applies `Randomized.lost_changes` to each candidate, if the system draws its physics."""
    if (environment := _randomized(system)) is None:
        return {}
    return candidates.map(lambda new_params: environment.lost_changes(params, new_params))


def _randomized(system: System) -> Randomized | None:
    environment = system.environment if isinstance(system, _Adapted) else None
    return environment if isinstance(environment, Randomized) else None


def without_idle_numbers(ascent: Ascent, system: System, params: PyTree) -> Ascent:
    """Keeps the search from training numbers of a configuration that are not its to train.

    Python numbers came with the environment, and a user who wants one trained makes it an array.
    Entries that `randomize` overwrites would only drift, to values that no episode has run.
    """
    if not isinstance(system, _Adapted):
        return ascent
    chosen = eqx.filter(params, True if ascent.trainable is None else ascent.trainable)
    stock = eqx.filter({"config": config_of(params)}, eqx.is_array, inverse=True)
    names = named_leaves(chosen).keys() - named_leaves(stock).keys()
    project = ascent.project
    if (environment := _randomized(system)) is not None:
        leaves, entries = named_leaves(params), environment.overwritten_entries(params)
        if held := {name: (entries[name], leaves[name]) for name in names & entries.keys()}:
            project = eqx.Partial(_holding, held, project)
    return dataclasses.replace(ascent, trainable=mask_of(params, names), project=project)


def _holding(
    held: dict[str, tuple[Array, Array]], project: Callable[..., PyTree] | None, params: PyTree
) -> PyTree:
    """Puts entries back, and then projects. `held` has a mask and the values for some leaves."""

    def restored(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path)
        return jnp.where(*held[name], leaf) if name in held else leaf

    params = jax.tree.map_with_path(restored, params)
    return params if project is None else project(params)


def default_trainable(system: System, params: PyTree) -> PyTree:
    """Returns the mask of what is trained if the user gives none.

    That is what the system allows, without running statistics and the arrays that an environment
    came with.
    """
    offered = eqx.filter(params, True if system.trainable is None else system.trainable)
    offered = eqx.filter(offered, is_statistic, inverse=True, is_leaf=is_statistic)
    names = {name for name in named_leaves(offered) if "['batch_stats']" not in name}
    if isinstance(system, _Adapted) and system.trainable is None:
        names -= system.environment.stock_arrays(config_of(params))
    return mask_of(params, names)


def adapted_system(
    environment: Adapter,
    policy: Policy,
    discount: ArrayLike,
    randomize: Randomize | None,
    **options: Any,
) -> System:
    """Builds the `System` of an environment. `options` are passed on to its constructor."""
    if randomize is not None:
        environment = Randomized(environment, randomize)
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
        # gymnax stops gradients at each step, and those of brax and MJX take minutes to compile.
        differentiable=False,
        **options,
    )


def _act(policy: Policy, params: PyTree, *arguments: Any) -> Any:
    """Calls the user's policy on its own part of the params, and on the observation."""
    *carry, state, key = arguments
    return policy(params["policy"], *carry, state.observation, key)


def _observed(
    reward: Callable[..., Any], state: AdaptedState, action: Any, following: AdaptedState
) -> Any:
    """Calls a constraint's reward on the observations of a transition."""
    return reward(state.observation, action, following.observation)


def _reward(state: AdaptedState, action: Any, following: AdaptedState) -> Array:
    """Returns the environment's reward for a transition, which its next state carries."""
    return following.reward


def _done(state: AdaptedState) -> Array:
    """Says whether the step into this state ended the episode."""
    return state.done

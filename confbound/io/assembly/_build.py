"""From sources to a problem: the last step of every loader."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from confbound import families
from confbound.io.assembly import _options
from confbound.io.assembly._align import aligned, with_common_labels
from confbound.io.assembly._copies import originals, with_one_reward
from confbound.io.assembly._episodes import with_terminal_states
from confbound.io.assembly._layout import Layout, check_row_count
from confbound.io.assembly._source import Source, check_rewards, tidied
from confbound.model import Config, ConfMDP, Pair, Problem, allowed_actions
from confbound.numerics import as_array, known_true


def build(
    sources: Sequence[Source],
    discount: Any,
    *,
    policy: Any,
    initial: Any,
    coordinates: Any,
    weights: Any = None,
    own: int | None = None,
    episodic: bool = False,
    costs: bool = False,
) -> Problem:
    """The problem whose alternative configurations are the sources.

    Args:
        own: Counts the states that the user knows of, if the loader has added others.
        episodic: Whether it gets terminal states even though the discount is below 1.
    """
    for source in sources:
        check_row_count(source.origin, len(source.states), len(source.actions))
        check_rewards(source)
    terminal = None
    if episodic or is_undiscounted(discount):
        sources = with_common_labels(sources)
        own = own or len(sources[0].states)
        sources, terminal = with_terminal_states(sources, infer=is_undiscounted(discount))
    plain = aligned([tidied(source) for source in sources])
    own = own or len(plain.states)
    model = with_one_reward(plain)
    if terminal is not None and model is not plain:
        terminal = terminal[originals(model.states, model.names)]
    layout = Layout(model.entries, len(model.states), len(model.actions))
    dense, available = layout.prefers_dense(), model.available
    configs = layout.configs(len(sources), dense=dense)
    reward = _common_reward(sources) if model is plain else None
    mdp = ConfMDP(
        layout.reward(dense=dense) if reward is None else reward,
        discount,
        _options.start_distribution(initial, model.states, own),
        _options.state_metric(coordinates, model.states, own, terminal),
        available=available,
        terminal=terminal,
    )
    labels = model.states, model.actions
    return problem_of(mdp, configs, labels, model.names, policy, weights, own, costs)


def problem_of(
    mdp: ConfMDP,
    configs: Sequence[Config],
    labels: tuple[Sequence[str], Sequence[str]],
    names: Sequence[str],
    policy: Any,
    weights: Any,
    own: int,
    costs: bool = False,
) -> Problem:
    """A tabular policy over the available actions, with a mixture if there is a choice."""
    weights = _options.starting_weights(weights, names)

    def starting_from(policy: Any) -> Problem:
        if len(configs) > 1:
            return Problem(
                mdp, *families.mixture(mdp, policy, configs, weights), *labels, names, costs
            )
        family, params = families.tabular(mdp, Pair(policy, configs[0]), change="policy")
        return Problem(mdp, family, params, *labels, costs=costs)

    available = np.asarray(allowed_actions(mdp))
    uniform = starting_from(available / available.sum(1, keepdims=True))
    return (
        uniform if policy is None else starting_from(_options.starting_policy(policy, uniform, own))
    )


def is_undiscounted(discount: Any) -> bool:
    with jax.ensure_compile_time_eval():
        return known_true(as_array("discount", discount) == 1)


def _common_reward(sources: Sequence[Source]) -> Any:
    """The reward that all sources define, even for transitions that none of them makes."""
    rewards = [source.reward for source in sources]
    return rewards[0] if eqx.tree_equal(*rewards) else None


def check_same_size(sources: Sequence[Source]) -> None:
    """Where labels are just positions, they match only between models of one size."""
    sizes = {f"{len(s.states)} and {len(s.actions)}": s.origin for s in sources}
    if len(sizes) > 1:
        counts = "; ".join(f"{origin} has {size}" for size, origin in sizes.items())
        raise ValueError(f"Alternatives must have the same states and actions: {counts}.")

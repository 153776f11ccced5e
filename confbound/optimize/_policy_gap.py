"""Bounds how much any policy could still gain, under a fixed configuration.

No policy has a larger advantage than the greedy one, so the range bound with that advantage covers
them all. This is the usual bound on suboptimality from a Bellman residual. With terminal states it
also needs a bound on the length of an episode under every policy that matters.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from confbound.bounds import range_bound
from confbound.model import (
    Config,
    ConfMDP,
    EpisodeClock,
    Pair,
    allowed_actions,
    backup,
    live_states,
    rewards,
    safe_discount,
    safe_initial,
    successors,
    weights,
)
from confbound.numerics import compiled, peak, remembered, total
from confbound.optimize._limits import live_mask
from confbound.optimize._requirements import Requirements
from confbound.optimize._tables import Tables
from confbound.values import Critic, Evaluation, baseline_of, evaluate_quietly, gain_error, trimmed

_CLOCK_SWEEPS = 1000
# An action is left out of the clock if it loses this many times what a whole episode could gain.
_HOPELESS = 64
# A bound is not worth improving if it is within this factor of the truth, or this share of the
# return.
_TIGHT = 1.001
_NEGLIGIBLE = 1e-7


def policy_gap(current: Evaluation) -> float:
    """Bounds the optimal return less the current one, in the same configuration.

    The bound is loose far from the optimum. So it is taken at the best policy that can be found,
    and that policy's gain is added.
    """
    baseline = baseline_of(current)
    tables = Tables(current.mdp, baseline.chain, Requirements())
    tables.remember(current)
    allowed = _allowed(current.mdp, baseline.chain.config)
    is_episodic = current.mdp.terminal is not None
    loops = _free_loops(current.mdp, baseline.chain.config) if is_episodic else None

    def greedy_gap(evaluation: Evaluation) -> float:
        return float(_greedy_gap(trimmed(evaluation, packed=True), allowed, loops))

    policy = np.asarray(baseline.chain.policy, float)
    run = tables.best_response(np.ones(1), policy, allowed.astype(float))
    if run is None or np.array_equal(run.policy, policy):
        # Policy iteration found nothing better.
        return greedy_gap(current)
    greedy = jax.device_put(run.policy.astype(current.v.dtype))
    best = evaluate_quietly(current.mdp, Pair(greedy, current.pair.config), like=current)
    gain = float(best.expected_return) - float(current.expected_return)
    error = float(best.error_bound) + float(current.error_bound)
    gap = gain + error + greedy_gap(best)
    # No bound can be below the gain that was found.
    enough = max(_TIGHT * (gain - error), _NEGLIGIBLE * abs(float(best.expected_return)))
    return gap if gap <= enough else min(greedy_gap(current), gap)


def _allowed(mdp: ConfMDP, config: Config) -> np.ndarray:
    """Marks the actions `[S, A]` that a policy may use."""
    available = allowed_actions(mdp)
    return np.broadcast_to(True if available is None else available, weights(config).shape[:2])


_rewards = compiled(rewards)


@remembered
def _free_loops(mdp: ConfMDP, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Finds the groups of states in which a policy can wander for ever at no gain or loss.

    These are the maximal end components of the actions that pay nothing.

    Nothing bounds the length of such a policy's episodes. But all states of a group are worth the
    same, so it counts as one state, and only the actions that may leave it count as steps.

    Returns:
        Each state's group, and the actions that pay nothing and stay in it for certain.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    possible, paid = np.asarray(weights(config)) > 0, np.asarray(_rewards(mdp, config))
    idle = _allowed(mdp, config) & live_mask(mdp)[:, None] & (float(mdp.discount) == 1)
    idle &= ~(possible & (paid != 0)).any(-1)
    state, action, slot = (possible & idle[..., None]).nonzero()
    following = np.broadcast_to(successors(config), possible.shape)[state, action, slot]
    # Actions that may leave their strongly connected component are dropped, until none does.
    while True:
        kept = idle[state, action]
        moves = csr_array((np.ones(kept.sum()), (state[kept], following[kept])), (len(idle),) * 2)
        _, group = connected_components(moves, connection="strong")
        leaves = kept & (group[state] != group[following])
        if not leaves.any():
            return group, idle
        idle[state[leaves], action[leaves]] = False


@compiled
def _greedy_gap(current: Evaluation, allowed: Any, loops: tuple[Any, Any] | None) -> Array:
    """Applies the range bound to an advantage that is at least that of every policy.

    Args:
        allowed: The actions that a policy may use.
        loops: The result of `_free_loops`, or None if the problem has no terminal states.
    """
    baseline = baseline_of(current)
    if current.mdp.average:
        return _long_run_gap(current, allowed)
    initial = safe_initial(current.mdp)
    if loops is None:
        gains = baseline.q - total(baseline.chain.policy * baseline.q)[:, None]
        best = jnp.where(allowed, gains + gain_error(baseline), 0).max(-1).clip(0)
        gap = range_bound(baseline.clock, initial, 0 * best, best).upper
        # The discount that was given may be a little larger than the stored one.
        return gap * baseline.storage.length_factor(baseline.clock.longest)
    assert isinstance(baseline.clock, EpisodeClock)
    group, idle = loops

    def pooled(values: Array) -> Array:
        """Gives each state the greatest value in its group."""
        return jax.ops.segment_max(values, group, len(group))[group]

    # With one value for each group, an idle action's advantage is exactly 0.
    values = pooled(baseline.critic.values)
    q = Critic(baseline.critic.offset, values).q(current.mdp, baseline.chain.config)
    gains = jnp.where(allowed & ~idle, q - values[:, None] + gain_error(baseline), -jnp.inf)
    best = pooled(gains.max(-1).clip(0))
    # Actions that lose more than any episode could gain need no clock, and may loop for ever.
    contenders = gains > -_HOPELESS * best.max() * baseline.clock.longest

    def slowest(remaining: Array) -> Array:
        """Backs up the remaining steps under the contending action that takes longest."""
        return pooled(jnp.where(contenders, backup(baseline.chain.operator, remaining), 0).max(-1))

    remaining = _longest_stay(current, slowest, pooled(baseline.clock.remaining))
    everywhere = baseline.clock.reach._replace(visited=live_states(current.mdp))
    roundings = baseline.chain.backup_roundings()
    clock = EpisodeClock(current.mdp, everywhere, remaining, slowest, roundings)
    # This bounds what the contending actions can gain in all, from any state.
    most = clock.rates(best).upper * clock.remaining.max()
    # The actions that were left out must lose more than the contenders could gain after them.
    holds = current.valid & clock.valid & (contenders | (gains + 2 * most <= 0)).all()
    gap = range_bound(clock, initial, values - baseline.critic.values, best).upper
    # Episodes may be longer under the numbers that were given than under the stored ones.
    gap += most * (baseline.storage.length_factor(clock.longest) - 1)
    return jnp.where(holds, gap + current.error_bound, jnp.inf)


def _long_run_gap(current: Evaluation, allowed: Any) -> Array:
    """Bounds the gap in average reward. No policy's gain exceeds the greatest q - w."""
    baseline = baseline_of(current)
    values = baseline.critic.values
    best = jnp.where(allowed, baseline.q - values[:, None], -jnp.inf).max()
    error = gain_error(baseline._replace(scale=baseline.scale + peak(values), residual=0 * values))
    # The least residual bounds the current gain from below, and `error` pays for rounding.
    return best - baseline.clock.rates(baseline.residual).lower + error


def _longest_stay(current: Evaluation, slowest: Callable[[Array], Array], guess: Array) -> Array:
    """Runs value iteration on the longest episode, until it is near enough to be a clock.

    `slowest` gives the expected next value under the action that takes longest. Once a sweep adds
    at most 1/2 anywhere, the remaining steps fall by at least 1/2 in each step, as a clock needs.
    """
    live = live_states(current.mdp)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        remaining, _, count = state
        following = live * (1 + safe_discount(current.mdp) * slowest(remaining))
        return following, (following - remaining).max(), count + 1

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > 0.5) & (state[2] < _CLOCK_SWEEPS)

    start = guess, jnp.ones((), guess.dtype), jnp.array(0)
    return jax.lax.while_loop(is_unfinished, sweep, start)[0]

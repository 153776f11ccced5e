"""What one evaluation says for certain about its own return, and about the best one."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound._rounding import depth, growth, round_up, total
from confbound.model import Pair
from confbound.model.mdp import safe_discount, safe_initial
from confbound.values.evaluation import Evaluation, evaluate

_MAX_POLICY_ITERATIONS = 64


@eqx.filter_jit
def return_error(current: Evaluation) -> Float[Array, ""]:
    """How far `expected_return` can be from J, by the range bound."""
    baseline, horizon = current._baseline, 1 / (1 - safe_discount(current.mdp))
    offset, values = baseline.critic.offset, baseline.critic.values
    anchor = total(safe_initial(current.mdp) * values) + (offset + baseline.residual[0]) * horizon
    rounding = growth(2 * depth(len(values)) + 16, values.dtype) * (
        baseline.scale + jnp.abs(offset)
    )
    return (
        jnp.abs(current.expected_return - anchor) + (2 * baseline.critic_error + rounding) * horizon
    )


@eqx.filter_jit
def greedy_gap(current: Evaluation) -> Float[Array, ""]:
    """The most that any policy can gain under this configuration.

    It is the range bound, with the greedy advantage in place of that policy's.
    """
    baseline, discount = current._baseline, safe_discount(current.mdp)
    gains = _gains(current).max(-1)
    # The critic's error bounds the rounding of each of the two values that a gain compares.
    later = (discount * gains.max() + 2 * baseline.critic_error) / (1 - discount)
    return round_up(total(safe_initial(current.mdp) * gains) + later, 2 * depth(len(gains)) + 16)


def policy_gap(current: Evaluation) -> float:
    """`greedy_gap` made tight by policy iteration, which also mends states that are not visited."""
    best = current
    for _ in range(_MAX_POLICY_ITERATIONS):
        policy, changed = _greedy_policy(best)
        if not changed:
            break
        best = evaluate(current.mdp, Pair(policy, current.pair.config))
    gain = float(best.expected_return) - float(current.expected_return)
    doubt = float(return_error(best)) + float(return_error(current))
    return min(gain + doubt + float(greedy_gap(best)), float(greedy_gap(current)))


def _gains(current: Evaluation) -> Float[Array, "S A"]:
    """The positive part of each available action's advantage."""
    q, available = current._baseline.q, current.mdp.available
    gains = jnp.maximum(q - total(current._baseline.chain.policy * q)[:, None], 0)
    return gains if available is None else jnp.where(available, gains, 0)


@eqx.filter_jit
def _greedy_policy(current: Evaluation) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    gains = _gains(current)
    switches = gains.max(-1, keepdims=True) > current._baseline.critic_error
    greedy = jnp.arange(gains.shape[-1]) == gains.argmax(-1, keepdims=True)
    return jnp.where(switches, greedy, current.pair.policy), switches.any()

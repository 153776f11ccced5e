"""What one evaluation says for certain about its own return, and about the best one."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound._rounding import depth, growth, round_up, total
from confbound.model.mdp import safe_initial
from confbound.values.change import Change
from confbound.values.evaluation import Evaluation


@eqx.filter_jit
def return_error(current: Evaluation) -> Float[Array, ""]:
    """How far `expected_return` can be from J, by the range bound."""
    rest = Change(current, current.pair)
    mdp, critic, horizon = rest.mdp, rest.critic, 1 / (1 - rest.discount)
    residual = (rest.old.policy * critic.q(mdp, rest.old.config)).sum(-1) - critic.values
    anchor = total(safe_initial(mdp) * critic.values) + (critic.offset + residual[0]) * horizon
    sizes = (rest.scale + jnp.abs(critic.offset)) * horizon
    rounding = growth(2 * depth(len(residual)) + 16, sizes.dtype) * sizes
    return jnp.abs(current.expected_return - anchor) + 2 * rest.critic_error * horizon + rounding


@eqx.filter_jit
def policy_gap(current: Evaluation) -> Float[Array, ""]:
    """The most that any policy can gain under this configuration.

    It is the range bound, with the greedy advantage in place of that policy's.
    """
    rest = Change(current, current.pair)
    q = rest.critic.q(rest.mdp, rest.old.config)
    allowed = q if rest.mdp.available is None else jnp.where(rest.mdp.available, q, -jnp.inf)
    greedy = jnp.maximum(allowed.max(-1) - (rest.old.policy * q).sum(-1), 0)
    rounding = 2 * rest.precision * rest.scale + rest.critic_error
    later = (rest.discount * greedy.max() + rounding) / (1 - rest.discount)
    return round_up(total(safe_initial(rest.mdp) * greedy) + later, 2 * depth(len(greedy)) + 16)

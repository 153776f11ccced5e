"""What every bound needs to know about the current pair, worked out once."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound._arrays import span
from confbound._rounding import growth, total
from confbound.model import Chain, Config, ConfMDP
from confbound.model.config import backup, weights
from confbound.model.mdp import rewards, safe_discount


def mean_reward(config: Config, rewards: Float[Array, "S #A #K"]) -> Float[Array, "S #A"]:
    return rewards[..., 0] if rewards.shape[-1] == 1 else total(weights(config) * rewards)


class Critic(eqx.Module):
    """The values up to a constant, computed from rewards less an offset.

    Advantages ignore both constants, and rounding is then relative to the spread of the rewards
    and values, not to their level.
    """

    offset: Float[Array, ""]
    values: Float[Array, " S"]

    def rewards(self, mdp: ConfMDP, config: Config) -> Float[Array, "S #A #K"]:
        return rewards(mdp, config) - self.offset

    def q(self, mdp: ConfMDP, config: Config) -> Float[Array, "S A"]:
        """Σ_s' p(s'|s,a) (r + γw), for a normalised configuration."""
        immediate = mean_reward(config, self.rewards(mdp, config))
        return immediate + safe_discount(mdp) * backup(config, self.values)

    def scale(self, mdp: ConfMDP, config: Config) -> Float[Array, ""]:
        """At least |r + γw|. Rewards that meet only zero weights cause no rounding."""
        sizes = jnp.abs(self.rewards(mdp, config))
        if sizes.shape[-1] > 1:
            sizes = jnp.where(weights(config) > 0, sizes, 0)
        if mdp.available is not None:
            sizes = jnp.where(mdp.available[..., None], sizes, 0)
        return jax.lax.stop_gradient(sizes.max() + jnp.abs(self.values).max())


class Baseline(eqx.Module):
    """The current chain, its critic, and how good that critic is.

    Attributes:
        q: The critic's action values.
        scale: The critic's, under this configuration.
        critic_error: A bound on the span of its Bellman residual. An inexact solve shows here.
    """

    chain: Chain
    critic: Critic
    q: Float[Array, "S A"]
    scale: Float[Array, ""]
    critic_error: Float[Array, ""]

    def __init__(self, mdp: ConfMDP, chain: Chain, critic: Critic) -> None:
        self.chain, self.critic = chain, critic
        self.q, self.scale = critic.q(mdp, chain.config), critic.scale(mdp, chain.config)
        rounding = 2 * growth(chain.backup_roundings() + 6, self.q.dtype) * self.scale
        self.critic_error = jax.lax.stop_gradient(span(self.residual) + rounding)

    @property
    def residual(self) -> Float[Array, " S"]:
        return total(self.chain.policy * self.q) - self.critic.values

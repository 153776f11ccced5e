"""The Markov chain that a pair induces on states."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound._distributions import normalise
from confbound._rounding import depth
from confbound.model import config as configs
from confbound.model.config import Config
from confbound.model.pair import Pair


class Chain(eqx.Module):
    """The state kernel P as two operators. Its rows are normalised and its indices in range."""

    policy: Float[Array, "S A"]
    config: Config

    @staticmethod
    def of(pair: Pair) -> "Chain":
        """The chain of a pair that has been through `contained`."""
        weights = normalise(configs.weights(pair.config))
        return Chain(normalise(pair.policy), configs.with_weights(pair.config, weights))

    def backup(self, values: Float[Array, " S"]) -> Float[Array, " S"]:
        """P f."""
        return (self.policy * configs.backup(self.config, values)).sum(-1)

    def push(self, measure: Float[Array, " S"]) -> Float[Array, " S"]:
        """m P."""
        return configs.push(self.config, measure[:, None] * self.policy)

    def kernel(self) -> Config:
        """P itself, as a configuration with one action."""
        return configs.average(self.config, self.policy)

    def collapsed(self) -> "Chain":
        """The same chain with the actions averaged out: cheaper to apply, but S×S if dense."""
        return Chain(jnp.ones_like(self.policy[:, :1]), self.kernel())

    def entry_roundings(self) -> Array:
        """The roundings in one product π(a|s) p(s'|s,a), normalisation included."""
        width = configs.weights(self.config).shape[-1]
        row = jnp.minimum(configs.row_terms(self.config), depth(width))
        return row + depth(self.policy.shape[-1]) + 9

    def backup_roundings(self) -> Array:
        return self.entry_roundings() + configs.row_terms(self.config) + self.policy.shape[-1]

    def push_roundings(self) -> Array:
        return self.entry_roundings() + configs.column_terms(self.config)

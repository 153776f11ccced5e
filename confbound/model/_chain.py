"""The Markov chain on states that a pair makes, and the roundings that applying it costs.

The chain is kept as a policy and a configuration, and applied as two operators. So no S×S kernel
is built unless a solver asks for one.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from confbound.model._config import (
    Config,
    average,
    backup,
    column_terms,
    push,
    row_terms,
    weights,
    with_weights,
)
from confbound.model._mdp import ConfMDP, as_rows
from confbound.model._pair import Pair, absorbing_config, absorbing_policy
from confbound.numerics import depth, total


class Chain(eqx.Module):
    """The Markov chain P on states that a pair makes, with normalised rows.

    Attributes:
        row_terms: The most non-zero terms in one sum of `backup`, for counting roundings.
        column_terms: The same for `push`.
    """

    policy: Float[Array, "S A"]
    config: Config
    row_terms: Float[Array, ""]
    column_terms: Float[Array, ""]

    @staticmethod
    def of(mdp: ConfMDP, pair: Pair) -> "Chain":
        """Builds the chain of a pair, with terminal states made absorbing."""
        policy = as_rows(mdp, absorbing_policy(mdp, pair.policy))
        return Chain.under(mdp, pair.config).with_policy(policy)

    @staticmethod
    def under(mdp: ConfMDP, config: Config) -> "Chain":
        """Builds a chain that has a configuration, and gets its policy from `with_policy`."""
        rows = as_rows(mdp, weights(config))
        given = absorbing_config(mdp, config)
        counts = (jnp.asarray(count(given), rows.dtype) for count in (row_terms, column_terms))
        config = absorbing_config(mdp, with_weights(config, rows))
        return Chain(None, config, *counts)  # pyright: ignore[reportArgumentType]

    def possible_moves(self) -> "Chain":
        """Returns the chain with 1 in place of every positive probability."""
        config = with_weights(self.config, jnp.sign(weights(self.config)))
        return Chain(jnp.sign(self.policy), config, self.row_terms, self.column_terms)

    def with_policy(self, policy: Float[Array, "S A"] | None) -> "Chain":
        return dataclasses.replace(self, policy=policy)

    def backup(self, values: Float[Array, " S"]) -> Float[Array, " S"]:
        """Computes Pf, the expected value of the next state from each state."""
        return total(self.policy * backup(self.config, values))

    def push(self, measure: Float[Array, " S"]) -> Float[Array, " S"]:
        """Computes mP, the measure on states one step later."""
        return push(self.config, measure[:, None] * self.policy)

    def kernel(self) -> Config:
        """Returns P itself, as a configuration with one action."""
        return average(self.config, self.policy)

    def collapsed(self) -> "Chain":
        """Averages the actions out. The result is cheaper to apply, but S×S if it is dense."""
        return Chain.of_kernel(self.kernel())

    @staticmethod
    def of_kernel(kernel: Config) -> "Chain":
        """Wraps a kernel as a chain with one action.

        Its rounding is not accounted for, so it serves only work whose result is checked
        afterwards.
        """
        ones = jnp.ones_like(weights(kernel)[..., 0])
        unknown = jnp.full((), jnp.inf, ones.dtype)
        return Chain(ones, kernel, unknown, unknown)

    def entry_roundings(self) -> Array:
        """Counts the roundings in one product π(a|s) p(s'|s,a), normalisation included."""
        width = weights(self.config).shape[-1]
        row = jnp.minimum(self.row_terms, depth(width))
        return row + depth(self.policy.shape[-1]) + 9

    def backup_roundings(self) -> Array:
        """Counts the roundings that one term meets in `backup`."""
        return self.entry_roundings() + self.row_terms + self.policy.shape[-1]

    def push_roundings(self) -> Array:
        """Counts the roundings that one term meets in `push`."""
        return self.entry_roundings() + self.column_terms

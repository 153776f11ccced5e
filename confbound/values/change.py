"""A candidate seen from the current pair: its advantages, and how inexact they are.

Theorem 6.1 says Δ = μ'·A/(1 - γ). Every bound starts from the computed A of a `Change`, for which
that holds to within `slack`. A is built from the differences between the two pairs, so that the
slack shrinks with the step.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound._arrays import cast_floats, known_true, span
from confbound._distributions import Difference, difference, normalise
from confbound._rounding import growth, total, underflow
from confbound.model import Chain, Config, ConfMDP, Pair
from confbound.model.config import align, backup, weights, with_weights
from confbound.model.mdp import safe_discount
from confbound.model.pair import check_values, conform, contained, is_valid
from confbound.values.evaluation import Critic, Evaluation

Result = TypeVar("Result")


class Change(eqx.Module):
    """What the bounds need to know about a step. Under `jit`, unused parts cost nothing.

    Attributes:
        old, new: The two chains.
        occupancy: The current pair's, as evaluated. It may be inexact.
        policy_step: π' - π.
        config_step, config_reach: p' - p, and the reach of that `Difference`.
        policy_advantage: Σ_a (π' - π) q.
        config_advantage: Σ_s' (p' - p) u.
        advantage: A.
        scale: At least the size of any centred reward plus any centred value.
        moved: A bound on ‖P'(s) - P(s)‖₁.
        precision: The relative error in a step's rows, and in their products with such numbers.
        advantage_error: The rounding error in A, at any state.
        critic_error: A bound on the span of the critic's Bellman residual under the current pair.
        slack: The most by which Δ differs from μ'·A/(1 - γ).
    """

    mdp: ConfMDP
    critic: Critic
    discount: Float[Array, ""]
    valid: Bool[Array, ""]
    old: Chain
    new: Chain
    occupancy: Float[Array, " S"]
    policy_step: Difference
    config_step: Config
    config_reach: Float[Array, "S A"]
    policy_advantage: Float[Array, " S"]
    config_advantage: Float[Array, "S A"]
    advantage: Float[Array, " S"]
    scale: Float[Array, ""]
    moved: Float[Array, " S"]
    precision: Float[Array, ""]
    advantage_error: Float[Array, ""]
    critic_error: Float[Array, ""]
    slack: Float[Array, ""]

    def __init__(self, current: Evaluation, candidate: Pair) -> None:
        mdp, critic, dtype = current.mdp, current._critic, candidate.policy.dtype
        self.mdp, self.critic, self.discount = mdp, critic, safe_discount(mdp)
        self.valid = current.valid & is_valid(mdp, candidate)
        self.occupancy = normalise(current.occupancy)
        old, new = contained(current.pair), contained(candidate)
        self.old, self.new = Chain.of(old), Chain.of(new)

        self.policy_step = difference(new.policy, old.policy)
        new_config, old_config = align(new.config, old.config)
        step, self.config_reach = difference(weights(new_config), weights(old_config))
        self.config_step = with_weights(new_config, step)

        rewards = critic.rewards(mdp, self.config_step)
        self.config_advantage = self.discount * backup(self.config_step, critic.values)
        if rewards.shape[-1] > 1:
            self.config_advantage += (step * rewards).sum(-1)
        q = critic.q(mdp, self.old.config)
        self.policy_advantage = (self.policy_step.rows * q).sum(-1)
        self.advantage = (
            self.policy_step.rows * critic.q(mdp, self.new.config)
            + self.old.policy * self.config_advantage
        ).sum(-1)

        possible = (weights(new_config) > 0) | (weights(old_config) > 0)
        terms = possible.sum(-1, dtype=dtype).max()
        self.scale = jax.lax.stop_gradient(_scale(mdp, critic, rewards, possible))
        self.precision = growth(3 * terms + 3 * q.shape[1] + 24, dtype)
        self.moved = jax.lax.stop_gradient(
            self.policy_step.reach + (self.old.policy * self.config_reach).sum(-1)
        )
        self.advantage_error = self.precision * self.moved.max() * self.scale

        residual = span((self.old.policy * q).sum(-1) - critic.values)
        rounding = 2 * growth(self.old.backup_roundings() + 6, dtype) * self.scale
        self.critic_error = jax.lax.stop_gradient(residual + rounding)
        # The critic's error matters only as far as the occupancy moves.
        horizon = 1 / (1 - self.discount)
        shift = jnp.minimum(1, self.discount * horizon * self.moved.max() / 2) * (
            1 + self.precision + 1e-4
        )
        flushed = underflow(dtype) * (1 + self.scale) * horizon
        # XLA may recompute a candidate that is built under the same jit, an ulp apart on each side.
        recomputed = growth(4, dtype) * self.scale
        self.slack = jax.lax.stop_gradient(
            (self.advantage_error + shift * self.critic_error + flushed + recomputed) * horizon
        )

    def mean(self, values: Float[Array, " S"]) -> Float[Array, ""]:
        """The mean under the current occupancy."""
        return total(self.occupancy * values)

    @property
    def expected_policy_advantage(self) -> Float[Array, ""]:
        return self.mean(self.policy_advantage)

    @property
    def expected_config_advantage(self) -> Float[Array, ""]:
        return self.mean((self.old.policy * self.config_advantage).sum(-1))


def _scale(mdp: ConfMDP, critic: Critic, rewards: Array, possible: Array) -> Float[Array, ""]:
    """Rewards that can never be collected meet only zero weights, and so cause no rounding."""
    sizes = jnp.abs(rewards)
    sizes = (jnp.where(possible, sizes, 0) if sizes.shape[-1] > 1 else sizes).max(-1)
    if mdp.available is not None:
        sizes = jnp.where(mdp.available, sizes, 0)
    return sizes.max() + jnp.abs(critic.values).max()


def conform_step(current: Evaluation, candidate: Pair, name: str) -> tuple[Evaluation, Pair]:
    """Checks the shapes, and brings both to the wider of their dtypes."""
    if not isinstance(current, Evaluation):
        raise ValueError(
            f"current must be the result of evaluate(mdp, pair), not {type(current).__name__}."
        )
    mdp, candidate = conform(current.mdp, candidate, name)
    if candidate.policy.shape != current.q.shape:
        raise ValueError(
            f"{name}.policy has shape {candidate.policy.shape}, but the current policy has "
            f"{current.q.shape}."
        )
    if mdp is not current.mdp:
        current = eqx.tree_at(lambda x: x.mdp, cast_floats(current, mdp.initial.dtype), mdp)
    return current, candidate


def on_change(
    formula: Callable[..., Result], current: Evaluation, candidate: Pair, *options: Any
) -> Result:
    """Checks a step, and runs the compiled `formula(change, *options)` on it."""
    current, candidate = conform_step(current, candidate, "candidate")
    result, valid = _compiled(formula)(current, candidate, *options)
    if not known_true(valid):
        check_values(current.mdp, candidate, "candidate")
    return result


@functools.cache
def _compiled(formula: Callable[..., Result]) -> Callable[..., tuple[Result, Array]]:
    def run(current: Evaluation, candidate: Pair, *options: Any) -> tuple[Result, Array]:
        change = Change(current, candidate)
        return formula(change, *options), change.valid

    return eqx.filter_jit(run)


class Advantages(eqx.Module):
    """The relative advantages of a candidate (π', p') over the current pair (π, p).

    Attributes:
        policy: The mean of `policy_by_state` under the current occupancy μ.
        config: The mean of `config_by_state_action` under μ and π.
        coupled: The mean of `coupled_by_state` under μ.
        policy_by_state: Σ_a π'(a|s) q(s,a) - v(s).
        config_by_state_action: Σ_s' p'(s'|s,a) u(s,a,s') - q(s,a).
        coupled_by_state: Σ_a π'(a|s) Σ_s' p'(s'|s,a) u(s,a,s') - v(s).
        valid: False if traced input was bad. The numbers then mean nothing.
    """

    policy: Float[Array, ""]
    config: Float[Array, ""]
    coupled: Float[Array, ""]
    policy_by_state: Float[Array, " S"]
    config_by_state_action: Float[Array, "S A"]
    coupled_by_state: Float[Array, " S"]
    valid: Bool[Array, ""]


def advantages(current: Evaluation, candidate: Pair) -> Advantages:
    """The one-step gains from the candidate's policy, its configuration, and both together."""
    return on_change(_advantages, current, candidate)


def _advantages(change: Change) -> Advantages:
    return Advantages(
        policy=change.expected_policy_advantage,
        config=change.expected_config_advantage,
        coupled=change.mean(change.advantage),
        policy_by_state=change.policy_advantage,
        config_by_state_action=change.config_advantage,
        coupled_by_state=change.advantage,
        valid=change.valid,
    )

"""Policy evaluation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound._arrays import known_true, pinned, positive_integer
from confbound._chunks import refuse_large
from confbound._rounding import total
from confbound.model import Chain, ConfMDP, Pair
from confbound.model.mdp import raw_rewards, rewards, safe_discount, safe_initial
from confbound.model.pair import check_values, conform, is_valid
from confbound.values.baseline import Baseline, Critic, mean_reward
from confbound.values.solve import solvers


class Evaluation(eqx.Module):
    """The values of one pair. If `valid` is false, the numbers mean nothing.

    Attributes:
        mdp: The problem.
        pair: The pair that was evaluated.
        v: State values `[S]`.
        q: Action values `[S, A]`.
        occupancy: The discounted state distribution `[S]`, of mass 1.
        expected_return: J, the mean of `v` under the start distribution.
        valid: False if traced input was not a problem or not a pair.
    """

    mdp: ConfMDP
    pair: Pair
    v: Float[Array, " S"]
    q: Float[Array, "S A"]
    occupancy: Float[Array, " S"]
    expected_return: Float[Array, ""]
    valid: Bool[Array, ""]
    _baseline: Baseline

    def __repr__(self) -> str:
        return f"Evaluation(expected_return={self.expected_return}, valid={self.valid})"

    @property
    def u(self) -> Float[Array, "S A S"]:
        """r(s, a, s') + γ v(s'), built when asked for."""
        if self.v.ndim > 1:
            return eqx.filter_vmap(lambda one: one.u)(self)
        shape = _all_transitions(*self.q.shape)
        u = all_rewards(self.mdp, shape[1]) + self.mdp.discount * self.v
        return jnp.broadcast_to(u, shape)


def all_rewards(mdp: ConfMDP, actions: int) -> Float[Array, "S #A #S"]:
    """The reward of every transition, possible or not. Axes that it ignores have length 1."""
    if callable(mdp.reward):
        return raw_rewards(mdp, jnp.broadcast_to(0.0, _all_transitions(len(mdp.initial), actions)))
    return jnp.expand_dims(mdp.reward, range(mdp.reward.ndim, 3))


def _all_transitions(states: int, actions: int) -> tuple[int, int, int]:
    refuse_large(
        f"A table over all {states:,} × {actions} × {states:,} transitions",
        "Work with v and q, and with `certify`, which read only the transitions that can happen.",
        elements=states * actions * states,
    )
    return states, actions, states


def evaluate(mdp: ConfMDP, pair: Pair, *, max_iterations: int | None = None) -> Evaluation:
    """Solves v = r̄ + γPv and μ = (1 - γ)ρ + γμP, and differentiates them implicitly.

    Both come from one LU factorisation, or from BiCGSTAB for a large `Sparse` configuration.
    `max_iterations` forces the iterative solver and cuts it short, which widens later
    certificates and leaves them true.

    >>> import confbound as cb
    >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
    >>> swap = cb.Pair(policy=[[1.0], [1.0]], config=[[[0.0, 1.0]], [[1.0, 0.0]]])
    >>> round(float(cb.evaluate(mdp, swap).expected_return), 4)
    0.6667
    """
    if max_iterations is not None:
        max_iterations = positive_integer("max_iterations", max_iterations)
    mdp, pair = conform(mdp, pair)
    v, q, occupancy, expected_return, valid, baseline = _evaluate(mdp, pair, max_iterations)
    if not known_true(valid):
        check_values(mdp, pair)
    return Evaluation(mdp, pair, v, q, occupancy, expected_return, valid, baseline)


@eqx.filter_jit
def _evaluate(
    mdp: ConfMDP, pair: Pair, max_iterations: int | None
) -> tuple[Array, Array, Array, Array, Array, Baseline]:
    chain, discount, initial = Chain.of(pinned(pair)), safe_discount(mdp), safe_initial(mdp)
    solve = solvers(chain, discount, max_iterations)
    occupancy = _distribution(solve.forward((1 - discount) * initial), otherwise=initial)

    def state_reward(offset: Array | float) -> Float[Array, " S"]:
        shifted = rewards(mdp, chain.config) - offset
        return total(chain.policy * mean_reward(chain.config, shifted))

    # Centred twice, since the first mean is only as accurate as the rewards are small.
    offset = jax.lax.stop_gradient(total(occupancy * state_reward(0.0)))
    state_rewards = state_reward(offset)
    remainder = jax.lax.stop_gradient(total(occupancy * state_rewards))
    critic = Critic(offset, solve.backward(state_rewards - remainder))

    level = (offset + remainder) / (1 - discount)
    baseline = Baseline(mdp, chain, critic)
    q = baseline.q + (offset + discount * level)
    expected_return = total(initial * critic.values) + level
    return critic.values + level, q, occupancy, expected_return, is_valid(mdp, pair), baseline


def _distribution(solution: Float[Array, " S"], otherwise: Array) -> Float[Array, " S"]:
    """Undoes the negative entries and lost mass of an inexact solve, keeping its gradient."""
    clipped = solution - jax.lax.stop_gradient(jnp.minimum(solution, 0))
    mass = total(clipped)
    return jnp.where(mass > 0, clipped / jnp.where(mass > 0, mass, 1), otherwise)

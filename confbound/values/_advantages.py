"""The advantages of a candidate, for users who build a bound of their own."""

import equinox as eqx
from jaxtyping import Array, Bool, Float

from confbound.model import Pair
from confbound.values._change import Change, on_change
from confbound.values._evaluation import Evaluation


class Advantages(eqx.Module):
    """The relative advantages of a candidate (π', p') over the current pair (π, p).

    Wherever p' stands, u has the candidate's rewards on outcomes.

    Attributes:
        policy: The mean of `policy_by_state` under the current occupancy μ.
        config: The mean of `config_by_state_action` under μ and π.
        coupled: The mean of `coupled_by_state` under μ.
        policy_by_state: Σ_a π'(a|s) q(s,a) - v(s).
        config_by_state_action: Σ_s' p'(s'|s,a) u(s,a,s') - q(s,a).
        coupled_by_state: Σ_a π'(a|s) Σ_s' p'(s'|s,a) u(s,a,s') - v(s).
        valid: False if traced input was bad. The numbers then mean nothing.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> gains = cb.advantages(current, cb.Pair([1, 0], moves))
        >>> [round(gain, 4) for gain in gains.policy_by_state.tolist()]
        [0.1818, 0.0]
    """

    policy: Float[Array, ""]
    config: Float[Array, ""]
    coupled: Float[Array, ""]
    policy_by_state: Float[Array, " S"]
    config_by_state_action: Float[Array, "S A"]
    coupled_by_state: Float[Array, " S"]
    valid: Bool[Array, ""]


def advantages(current: Evaluation, candidate: Pair) -> Advantages:
    """Computes the one-step gains of the candidate's policy, its configuration, and both.

    Args:
        current: The result of `evaluate`.
        candidate: The pair to judge.

    Returns:
        The `Advantages`, from which you can build a bound of your own.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> round(float(cb.advantages(current, cb.Pair([1, 0], moves)).coupled), 4)
        0.1653
    """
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

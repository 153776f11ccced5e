"""A first step for a bound that has a kink at the current pair.

Under model error, moving probability between two actions of nearly equal worth loses in some world,
however little is moved. So no step along all of the advantages may be certified, while one that
leaves those actions alone is. The bound's own slope, just off the kink, tells which they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound.numerics import Certificate, normalise, select

Policy = Float[Array, "S A"]

# The share that is moved from an action that is left alone, to see the slope beyond the kink.
_PROBE = 1e-3


class _Trial(NamedTuple):
    """How one policy is made from the last.

    Attributes:
        share: What is moved from each chosen action to its state's best one.
        everything: Whether all actions are chosen, and not those that the last slope favours.
        cautious: Whether the best action is chosen afresh, in the last policy's worst world.
    """

    share: float
    everything: bool = False
    cautious: bool = False


# The bound is not concave, so the search starts from the kink, and again from the far end.
_TRIALS = (
    *map(_Trial, (0, 1, 1, 0.3, 0.1)),
    _Trial(1, everything=True),
    *[_Trial(1, everything=True, cautious=True)] * 5,
    *map(_Trial, (1, 1, 1, 0.3)),
)


class _Search(NamedTuple):
    worth: Float[Array, "S A"]
    worst_worth: Float[Array, "S A"]
    chosen: Bool[Array, "S A"]
    best: Policy
    best_gain: Float[Array, ""]


def selective_policy(
    judge: Callable[[Policy], Certificate], policy: Policy, q: Array, allowed: Array
) -> Policy:
    """The best of the trials, or the policy itself if none is certified. `q` is the model's."""
    policy = normalise(policy)

    def gain(policy: Policy) -> tuple[Array, Certificate]:
        certificate = judge(policy)
        return certificate.lower, certificate

    def attempt(search: _Search, trial: _Trial) -> tuple[_Search, None]:
        share = jnp.where(search.chosen | trial.everything, trial.share, 0).astype(policy.dtype)
        worth = jnp.where(trial.cautious, search.worst_worth, search.worth)
        best_action = jnp.where(allowed, worth, -jnp.inf).argmax(-1, keepdims=True)
        target = jnp.arange(policy.shape[-1]) == best_action

        def moved(least: float) -> Policy:
            taken = policy * jnp.maximum(share, least)
            return policy - taken + target * taken.sum(-1, keepdims=True)

        (value, certificate), slope = jax.value_and_grad(gain, has_aux=True)(moved(_PROBE))
        chosen = jnp.take_along_axis(slope, best_action, -1) > slope
        best = select(value > search.best_gain, (moved(0), value), search[-2:])
        assert certificate.worlds is not None
        return _Search(worth, certificate.worlds.worst_action_values, chosen, *best), None

    start = _Search(q, q, jnp.zeros(q.shape, bool), policy, jnp.zeros((), policy.dtype))
    trials = jax.tree.map(lambda *column: jnp.array(column), *_TRIALS)
    return jax.lax.scan(attempt, start, trials)[0].best

"""Bounds the return on a part of the box, by values that move with θ.

For any function w, let e be its Bellman residual at θ. If e ≤ 0 at every state that can be reached,
then w is at least the values at θ. Here w is affine in θ, and e is enclosed on the whole part. With
the right slopes in w, the terms of first order in e cancel, so the bound loses only a term of
second order. If e < 0 holds for every action, the bound holds for every policy.

`_values` proposes w, and is not trusted. Whatever e still has above 0 is paid for with a clock, as
in the range bound.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound import model
from confbound.model import Chain
from confbound.numerics import every, finite_or_zero, peak, select
from confbound.parametric._affine import Affine
from confbound.parametric._family import EnclosedPair
from confbound.parametric._values import Policy, proposed_values

# The multiple of the clock is only a proposal. With this much to spare, it passes the check.
_SPARE = 1.001


class Bound(NamedTuple):
    """An upper bound on the return, as a function of θ on one part.

    Attributes:
        form: Its upper edge is the bound. Its radius is infinite if none was found.
        estimate: The return at the centre of the part, without proof.
        policy: The best action in each state, at the centre.
        steepness: For each parameter, about how far it moves the terms of the return.
    """

    form: Affine
    estimate: Float[Array, ""]
    policy: Policy
    steepness: Float[Array, " n"]


@jax.jit
def upper_bound(
    pair: EnclosedPair, sign: Array, guess: Policy | None = None, low_enough: Any = -jnp.inf
) -> Bound:
    """Bounds `sign` times the return from above.

    Args:
        sign: 1, or -1 for what amounts to a lower bound.
        guess: If given, the bound is on every policy that keeps to `pair.allowed`, and the search
            for the best of them starts here.
        low_enough: No time is spent on a bound that is already below this.
    """
    is_best = guess is not None
    pair = pair._replace(reward=pair.reward.signed(sign))
    counted = pair.allowed if is_best else jnp.ones_like(pair.allowed[:1])
    if pair.mdp.terminal is not None:
        counted &= _reachable(pair, counted if is_best else pair.policy.possible)
    fit, raised = proposed_values(pair, counted, guess, low_enough)
    # Whatever was proposed, nothing is left to earn at a terminal state.
    values = raised.values.moved(lambda x: jnp.where(counted.any(0), x, 0))
    remaining = jnp.where(counted.any(0), jnp.maximum(raised.remaining, 0), 0)
    # Only an upper bound on the best policy can do without a proof that episodes end.
    margin, holds = _check(pair, values, remaining, counted, is_best, is_best & (sign > 0))
    form = pair.initial.mean(values + margin)
    holds &= pair.is_enclosed & jnp.isfinite(form.size)
    centre, slopes = jax.tree.map(finite_or_zero, (form.centre, form.slopes))
    form = Affine(centre, slopes, jnp.where(holds, form.radius, jnp.inf))
    estimate, steps = ((pair.mdp.initial * x).sum() for x in (fit.values, remaining))
    steepness = steps * _steepness(pair, fit.values, raised.policy if is_best else None)
    return Bound(form, estimate, fit.policy, steepness)


def _check(
    pair: EnclosedPair,
    values: Affine,
    remaining: Array,
    counted: Array,
    is_best: bool,
    may_stall: Array,
) -> tuple[Affine, Bool[Array, ""]]:
    """Returns the multiple xτ of a clock that puts the residual of w + xτ below 0.

    It also returns whether there is one. A clock τ ≥ 0 ticks where τ - γPτ > 0. Ticking in every
    state that can be reached proves that episodes end. With a discount, τ = 1 is a clock. With
    terminal states, `remaining` may be one too, and the cheaper of the two is taken.

    Args:
        counted: The actions and states that can be reached.
        is_best: Whether each allowed action is checked, and not their mean under the policy.
        may_stall: Whether an action need not tick. Its residual must still end below 0, so a policy
            that never ends loses without limit, and the bound holds for it too.
    """
    excess = pair.residual(values, pair.reward, is_best).upper
    # Values of 0 lack no more than the largest reward, however loosely the rows are enclosed.
    is_flat = every(values.size == 0)
    excess = jnp.minimum(excess, jnp.where(is_flat, pair.most_paid(is_best), jnp.inf))
    # XLA may compute the excess twice, with other roundings, and the check must pass with both.
    # The root of the least float outweighs the check's allowance for underflow.
    floats = jnp.finfo(excess.dtype)
    slack = 2 * floats.eps * peak(values.centre) + floats.tiny**0.5

    def paid_by(clock: Affine, tick: Array) -> tuple[Affine, Bool[Array, ""]]:
        needed = _SPARE * (excess + slack) / tick
        multiple = Affine.constant(needed.max(where=counted & (tick > 0), initial=0))
        is_covered = (excess < (multiple * Affine.constant(tick)).lower) & ((tick > 0) | may_stall)
        return multiple * clock, every(is_covered | ~counted)

    one, steps = Affine.constant(jnp.ones_like(remaining)), Affine.constant(remaining)
    by_discount = paid_by(one, (one - pair.discount).lower)
    if pair.mdp.terminal is None:
        return by_discount
    by_steps = paid_by(steps, (-pair.residual(steps, None, is_best)).lower)
    costs = [
        jnp.where(holds, (pair.mdp.initial * margin.centre).sum(), jnp.inf)
        for margin, holds in (by_steps, by_discount)
    ]
    return select(costs[0] <= costs[1], by_steps, by_discount)


def _reachable(pair: EnclosedPair, actions: Bool[Array, "A S"]) -> Bool[Array, " S"]:
    """Marks the live states that those actions can lead to, at any θ of the part."""
    dtype = pair.discount.centre.dtype
    policy, moves = (x.T.astype(dtype) for x in (actions, pair.outcomes.possible))
    chain = Chain.of_kernel(model.on_support(pair.support, moves)).with_policy(policy)
    return model.reach_of(pair.mdp, chain).visited


def _steepness(pair: EnclosedPair, values: Array, actions: Policy | None) -> Float[Array, " n"]:
    """Estimates how far each parameter moves the terms of one step, which says where to split.

    It adds up what the probabilities, the rewards and the policy each do, with no cancelling.
    """
    step = pair.step(Affine.constant(values), pair.reward).centre
    chances, policy = pair.outcomes.weights.centre, pair.policy.weights.centre
    if actions is not None:
        policy = jnp.arange(len(policy))[:, None] == actions
    q = (chances * step).sum(0)
    terms = (
        (pair.outcomes.steepness, policy * jnp.abs(step)),
        (pair.reward_steepness, policy * chances),
        (pair.policy.steepness[:, None], jnp.abs(q - (policy * q).sum(0))),
    )
    moved = ((steep * size).sum((1, 2)).mean(-1) for steep, size in terms if len(steep))
    return sum(moved, jnp.zeros(pair.parameters, step.dtype))

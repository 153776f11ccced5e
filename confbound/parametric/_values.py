"""Proposes values that move with θ, and whose Bellman residual is just below 0 on a whole part.

Each round solves one chain for a correction. The first rounds fit: they make the residual's centre
and slopes 0, which gives the values at the centre and their derivatives. The later rounds raise:
they add what the residual may still come to anywhere on the part. That is policy iteration, in
which each state picks a corner of the part, and also an action if the best policy is sought.

On a wide part the derivatives mislead, and are dropped. What is left is the parameter lifting of
Quatmann, Dehnert, Jansen, Junges and Katoen (2016). If even that fails, the values stay at 0.

Nothing here is trusted. `_bound` checks the values that the rounds end with.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from confbound import model
from confbound.numerics import finite_or_zero, peak, select
from confbound.parametric._affine import Affine
from confbound.parametric._family import EnclosedPair
from confbound.values import values_from

Policy = Int[Array, " S"]
ByState = Float[Array, " S"]

_MAX_FITS = 40
_MAX_RAISES = 8
# A raise overshoots by this share of the radius, so that the residual ends below 0.
_OVERSHOOT = 1 / 32
# Raising stops once the residual that is left would cost less than this share of what was added.
_LEFT_OVER = 0.2
# The derivatives are dropped if they lose more than this share of what lifting would lose.
_SHARE_OF_LIFTING = 0.5
# A change of so many epsilons of the values may be no more than rounding.
_NOISE_EPSILONS = 8
# The solver's discount stays below 1 by this power of epsilon, since a policy may never end.
_LEAK = 0.75


class Raised(NamedTuple):
    """Values that are proposed for a whole part.

    Attributes:
        remaining: About the expected number of steps from each state, discounted.
        policy: The actions that may earn the most somewhere on the part.
        height: About the bound on the return that they will give.
    """

    values: Affine
    remaining: ByState
    policy: Policy
    height: Float[Array, ""]


class Fit(NamedTuple):
    """The values at the centre of a part, and their actions."""

    values: ByState
    policy: Policy


class _Round(NamedTuple):
    """What one round hands to the next.

    Attributes:
        rows: The centre of the values, and then each slope.
        sides: The rewards to solve for next, whose values are added to `rows`.
        spread: What lifting loses in one step, to first order.
        policy: The actions to solve with. They are all 0 if the pair's own policy is kept.
        corner: The u at which each state's rows are taken.
        best: The lowest values so far. The rounds may diverge.
        raises: How many raises have been made, or are about to be. It is 0 while fitting.
    """

    rows: Float[Array, "n+1 S"]
    sides: Float[Array, "n+1 S"]
    spread: ByState
    policy: Policy
    corner: Float[Array, "n S"]
    fit: Fit
    best: Raised
    rounds: Array
    raises: Array
    is_done: Bool[Array, ""]


def proposed_values(
    pair: EnclosedPair, counted: Bool[Array, "#A S"], guess: Policy | None, low_enough: Array
) -> tuple[Fit, Raised]:
    """Proposes values for the pair's policy or, starting from a `guess`, for the best policy.

    Args:
        counted: The actions and states whose residuals matter.
        low_enough: A bound on the return that need not be improved on.
    """
    is_best, is_used = guess is not None, counted.any(0)
    nothing = jnp.zeros_like(pair.mdp.initial)

    def from_start(values: Array) -> Array:
        return (pair.mdp.initial * values).sum(-1)

    def advance(last: _Round) -> _Round:
        """Solves for one correction, and works out the next from the residual that is left."""
        solve = _solver(pair, last.policy if is_best else None, last.corner, is_used)
        # The values of a reward of 1 are the expected steps.
        solved = solve(jnp.vstack([last.sides, last.spread, 1 + nothing]))
        rows, remaining = last.rows + solved[:-2], jnp.maximum(solved[-1], 0)
        fit = select(last.raises == 0, Fit(rows[0], last.policy), last.fit)
        lifting = jnp.maximum(from_start(solved[-2]), jnp.abs(from_start(rows[1:])).sum())
        mislead = (last.raises == 1) & (from_start(solved[0]) > _SHARE_OF_LIFTING * lifting)
        rows = jnp.where(mislead, jnp.zeros_like(rows).at[0].set(fit.values), rows)
        values = Affine(rows[0], rows[1:], nothing)

        residual = pair.residual(values, pair.reward, is_best)
        excess, residual = residual.upper, jax.tree.map(finite_or_zero, residual)
        noise = _NOISE_EPSILONS * jnp.finfo(nothing.dtype).eps * peak(rows[0])
        gains, doubt, left = (
            x.max(where=counted, initial=0) for x in (residual.centre, residual.radius, excess)
        )
        # The slopes need the values, so there are two fits at least. There are more while a better
        # action gains more than the radius, which the raises have to cover anyway.
        is_poor = is_best & (gains > doubt + noise) & (last.rounds < _MAX_FITS)
        is_fitting = (last.raises == 0) & ((last.rounds == 0) | is_poor)

        # A fit removes the residual's centre and slopes, and a raise removes its upper end.
        raised = finite_or_zero(excess) + _OVERSHOOT * residual.radius + noise
        worth = jnp.where(is_fitting, residual.centre, raised)
        policy = _greedy(last.policy, worth, pair.allowed, noise / 2) if is_best else last.policy
        slopes, radius = _taken(residual.slopes, policy), _taken(residual.radius, policy)
        sides = jnp.vstack([_taken(worth, policy), is_fitting * slopes])
        spread = jnp.where(last.rounds == 0, jnp.abs(slopes).sum(0) + radius, last.spread)
        # Straight after a fit the slopes are about 0, and point to no corner.
        corner = jnp.where(last.raises == 0, 0, jnp.sign(slopes))

        # What is left of the residual will be paid for at every step.
        cost, start = left * from_start(remaining), from_start(rows)
        height = start[0] + jnp.abs(start[1:]).sum() + cost
        is_enough = (last.raises > 0) & (cost <= _LEFT_OVER * from_start(rows[0] - fit.values))
        is_better = height <= last.best.height
        if pair.mdp.terminal is None:
            is_enough |= height < low_enough
        elif is_best:
            # No clock can pay for what is left on an action that does not bring the end nearer.
            is_enough = (last.raises > 0) & (left == 0)
            is_better |= is_enough & (pair.discount.centre == 1)
        best = select(is_better, Raised(values, remaining, policy, height), last.best)
        is_done = is_enough | (last.raises == _MAX_RAISES)
        counts = last.rounds + 1, last.raises + ~is_fitting
        return _Round(rows, sides, spread, policy, corner, fit, best, *counts, is_done)

    end = jax.lax.while_loop(lambda x: ~x.is_done, advance, _first_round(pair, counted, guess))
    return end.fit, end.best


def _first_round(pair: EnclosedPair, counted: Array, guess: Policy | None) -> _Round:
    """Starts from values of 0, whose residual is at most the largest reward of any slot."""
    nothing, zero = jnp.zeros_like(pair.mdp.initial), jnp.int32(0)
    rows = jnp.stack([nothing] * (1 + pair.parameters))
    paid = (pair.outcomes.weights.centre * pair.reward.centre).sum(0)
    if guess is None:
        policy, paid = jnp.zeros_like(nothing, jnp.int32), pair.policy.weights.centre * paid
        sides = rows.at[0].set(paid.sum(0))
    else:
        policy, sides = guess, rows.at[0].set(_taken(paid, guess))
    discount, most = pair.discount.centre, pair.most_paid(by_action=guess is not None)
    height = jnp.where(discount < 1, most.max(where=counted, initial=0) / (1 - discount), jnp.inf)
    flat = Raised(Affine(nothing, rows[1:], nothing), nothing, policy, height)
    fit = Fit(nothing, policy)
    return _Round(rows, sides, nothing, policy, rows[1:], fit, flat, zero, zero, zero > 0)


def _solver(
    pair: EnclosedPair, policy: Policy | None, corner: Array, is_used: Bool[Array, " S"]
) -> Callable[[Array], Array]:
    """Returns the map from rewards to values, under those actions or else the pair's policy."""
    chances, support = is_used * pair.outcomes.at(corner), pair.support
    if policy is None:
        kernel = model.average(model.on_support(support, chances.T), pair.policy.at(corner).T)
    else:
        following = None if support is None else _taken(support.T, policy).T[:, None]
        kernel = model.on_support(following, _taken(chances, policy).T[:, None])
    discount = pair.discount.centre
    solve = values_from(kernel, jnp.minimum(discount, 1 - jnp.finfo(discount.dtype).eps ** _LEAK))
    return lambda rewards: is_used * finite_or_zero(solve(is_used * rewards))


def _taken(table: Float[Array, "*batch A S"], policy: Policy) -> Float[Array, "*batch S"]:
    """Picks each state's entry for its action."""
    is_taken = jnp.arange(table.shape[-2])[:, None] == policy
    return jnp.where(is_taken, table, 0).sum(-2, table.dtype)


def _greedy(policy: Policy, worth: Array, allowed: Array, noise: Array) -> Policy:
    """Makes a state greedy if that gains more than the noise, so that no tie starts a loop."""
    worth = jnp.where(allowed, worth, -jnp.inf)
    best = worth.argmax(0).astype(policy.dtype)
    return jnp.where(worth.max(0) - _taken(worth, policy) > noise, best, policy)

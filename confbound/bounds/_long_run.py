"""The bound for the average reward.

For any w, a pair's gain is the long-run mean of e = r + Pw - w, which its clock encloses.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from confbound.model import LongRun, classes_of
from confbound.numerics import Certificate, between_ends, frozen, peak, select, total, with_slope_of
from confbound.values import (
    UNCHANGED_EPSILONS,
    Baseline,
    Change,
    Payments,
    Solution,
    long_run_allowance,
    residual_error,
    settle,
)

# Whole steps would go round a periodic chain for ever.
_PACE = 0.75


def long_run_bound(change: Change, lookahead: int | None, solution: Solution | None) -> Certificate:
    """Without a number of steps to look ahead, it takes the candidate's solution."""
    mdp, old = change.mdp, change.baseline
    payments = Payments.of(mdp, change.new.config, old.critic.offset)
    details: dict[str, Any] = {"lookahead": jnp.array(lookahead or 0)}
    if solution is None:
        clock, values = _look_ahead(change, payments, lookahead or 0)
        shares = change.occupancy
    else:
        clock, values, shares = settle(mdp, change.new, solution)
        details["solver"] = solution.solver
    assert isinstance(clock, LongRun)
    new = Baseline.of(mdp, change.new, clock, payments, values)
    # Where e is all but constant, its least and greatest values have kinks, and the gain has none.
    smooth = total(frozen(shares) * new.residual) + clock.level - change.mean(old.residual)

    new = _or_without_bias(new, payments)
    old = _or_without_bias(old, Payments.of(mdp, old.chain.config, old.critic.offset))
    before, after = (side.clock.rates(side.residual) for side in (old, new))
    ends = jnp.stack([after.lower - before.upper, after.upper - before.lower])
    is_standing = peak(change.moved) <= UNCHANGED_EPSILONS * jnp.finfo(ends.dtype).eps
    lower, upper = with_slope_of(
        ends, jnp.where((solution is not None) | is_standing, smooth, ends)
    )
    exact = between_ends(lower, upper, applies=change.valid, basis="proved", details=details)
    return long_run_allowance(old, new).widen(exact)


def _or_without_bias(side: Baseline, payments: Payments) -> Baseline:
    """w = 0 does better than a bias that is lost in its own rounding."""
    plain = side._replace(residual=total(side.chain.policy * payments.mean), scale=payments.size)

    def width(side: Baseline) -> Array:
        least, greatest = side.clock.rates(side.residual)
        # Twice for the two ends, and again for the rest of the allowance.
        return greatest - least + 4 * residual_error(side)

    options = ((x.residual, x.scale) for x in (side, plain))
    residual, scale = select(width(side) <= width(plain), *options)
    return side._replace(residual=residual, scale=scale)


def _look_ahead(change: Change, payments: Payments, steps: int) -> tuple[LongRun, Array]:
    """Relative value iteration under the candidate, from the current bias."""
    old, chain = change.baseline, change.new
    assert isinstance(old.clock, LongRun)
    reward = total(chain.policy * payments.mean)

    def step(_: Array, values: Array) -> Array:
        residual = reward + chain.backup(values) - values
        return values + _PACE * (residual - change.mean(residual))

    outlook = old.clock.outlook._replace(classes=classes_of(change.mdp, chain))
    return LongRun(change.mdp, chain, outlook), jax.lax.fori_loop(0, steps, step, old.critic.values)

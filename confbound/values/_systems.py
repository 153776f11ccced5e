"""The linear systems for a chain's expected visits and values, before and after they are solved.

`pose` builds the two systems, and `solution_from` solves them with the method that `_solve` has
chosen. No solver is trusted, so `settle` then makes whatever came back safe for a bound, and checks
the chain's clock.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from confbound.model import (
    Chain,
    Classes,
    Clock,
    ConfMDP,
    Discounting,
    EpisodeClock,
    LongRun,
    LongRunGuess,
    Reach,
    absorbing_policy,
    as_rows,
    classes_of,
    reach_of,
    safe_discount,
    safe_initial,
)
from confbound.numerics import compiled, finite_or_zero, frozen, pinned, total
from confbound.values._linear import Operator

ByState = Float[Array, " S"]
DENSE_LU = "dense LU"
SPARSE_LU = "sparse LU"
BLOCKS = "block elimination"
ITERATION = "iteration"
SOLVERS = DENSE_LU, SPARSE_LU, BLOCKS, ITERATION
# For the average reward, a discount so many epsilons below 1 keeps every system regular. It moves
# a residual by less than its rounding.
_LEAK = 8


class Solver(eqx.Module):
    """Which solver was used, as an index into `SOLVERS`, since under `jit` it may be traced."""

    index: Int[Array, "*batch"] | np.int32

    @staticmethod
    def named(name: str) -> "Solver":
        return Solver(np.int32(SOLVERS.index(name)))

    @property
    def name(self) -> Any:
        """Returns one of `SOLVERS`, or an array of them for a batch. It needs concrete values."""
        return np.array(SOLVERS, object)[np.asarray(self.index)]

    def __str__(self) -> str:
        return str(self.name)


class LinearSystem(eqx.Module):
    """The systems (I - γP) w = reward and m (I - γP) = initial, and how they may be solved.

    Attributes:
        chain: The chain P.
        reach: Where the chain can go, if it has terminal states. P and both right-hand sides count
            as 0 at any state from which an episode may never end, since no solution exists there.
        classes: The closed classes, for the average reward. Each recurrent state's equation then
            has one more term, w at the root of its class, which makes that the class's gain.
        nearby: An occupancy that is close to m, from which to start iterating. It is given for a
            discounted candidate, for which half of the digits are enough.
        max_iterations: Forces the iterative solver, and cuts it short.
        may_collapse: Whether a dense chain may be turned into an S×S kernel.
    """

    chain: Chain
    discount: Float[Array, ""]
    initial: ByState
    reward: ByState
    reach: Reach | None = None
    classes: Classes | None = None
    nearby: ByState | None = None
    max_iterations: int | None = eqx.field(static=True, default=None)
    may_collapse: bool = eqx.field(static=True, default=True)


class Solution(NamedTuple):
    """What a solver returns. It is not trusted, and may even hold NaN.

    Attributes:
        values: w, for the reward less `drift`.
        drift: The mean reward of a chain that never ends. Taking it out keeps w small.
        remaining: With terminal states, the values for a reward of 1.
        outlook: For the average reward. Then `values` is the bias, and `visits` the long-run share.
    """

    visits: ByState
    values: ByState
    drift: Float[Array, ""]
    remaining: ByState | None
    reach: Reach | None
    solver: Solver
    outlook: LongRunGuess | None = None


def pose(
    mdp: ConfMDP, chain: Chain, policy: Array, q: Array, values: Any, may_collapse: bool = True
) -> LinearSystem:
    """Puts a policy on a chain, and builds the systems for the reward Σ_a π(a|s) q - values.

    With expected rewards for `q` and zeros for `values`, that is plain policy evaluation. With a
    critic's action values and state values, the reward is the advantage. `may_collapse` is as in
    `LinearSystem`.
    """
    policy, *rest = _pose(mdp, policy, q, values)
    chain = chain.with_policy(policy)
    return LinearSystem(
        chain.without_padding(),
        *rest,
        reach=None if mdp.terminal is None else reach_of(mdp, chain, may_collapse=may_collapse),
        classes=classes_of(mdp, chain) if mdp.average else None,
        may_collapse=may_collapse,
    )


@compiled
def _pose(mdp: ConfMDP, policy: Array, q: Array, values: Array) -> tuple[Array, ...]:
    """Returns the normalised policy, the discount, the start and the reward."""
    policy = as_rows(mdp, absorbing_policy(mdp, pinned(policy)))
    discount = safe_discount(mdp)
    if mdp.average:
        # A discount just below 1 keeps the system regular, even if a class is all but closed.
        discount *= 1 - _LEAK * jnp.finfo(discount.dtype).eps
    return policy, discount, safe_initial(mdp), total(policy * q) - values


def solution_from(
    system: LinearSystem, forward: Operator, backward: Operator, used: Solver, xp: Any
) -> Solution:
    """Solves for the visits and the values, under any kind of return, in NumPy or in JAX.

    Args:
        forward: Maps a start measure, or a stack of them, to its expected visits.
        backward: Maps a reward, or a stack of them, to its values.
        xp: `numpy` or `jax.numpy`.
    """
    if system.classes is not None:
        visits, values, drift, outlook = _in_the_long_run(system, forward, backward, xp)
        return Solution(visits, values, drift, None, None, used, outlook)
    if (reach := system.reach) is not None:
        # The rewards cannot be centred, since a constant would pay for length.
        values, remaining = backward(xp.stack([reach.ending * system.reward, reach.ending]))
        visits = forward(reach.ending * system.initial)
        return Solution(visits, values, xp.zeros((), values.dtype), remaining, reach, used)
    visits = forward(system.initial)
    # The mean reward is taken off before the values are solved for, which keeps them small.
    shares = abs(visits) / (abs(visits).sum() + jnp.finfo(visits.dtype).tiny)
    drift = frozen((shares * system.reward).sum())
    return Solution(visits, backward(system.reward - drift), drift, None, None, used)


def _in_the_long_run(
    system: LinearSystem, forward: Operator, backward: Operator, xp: Any
) -> tuple[ByState, ByState, Array, LongRunGuess]:
    """Solves an average-reward chain, which may have several closed classes.

    The classes are solved apart from the way to them, which may be too long for the dtype. The
    arguments are those of `solution_from`, and a root is the one state that stands for its class.

    Returns:
        The long-run share of each state, the bias, the gain of one class that is reached, and a
        guess whose gains are relative to that one.
    """
    assert system.classes is not None
    root, recurrent, *_ = classes = system.classes
    reward, states = system.reward, len(root)

    def by_class(terms: Array) -> Array:
        """Gives each recurrent state the sum of the terms over its class, and the others 0."""
        size = {"minlength": states} if xp is np else {"length": states}
        return xp.where(recurrent, xp.bincount(root, terms, **size)[root], 0).astype(terms.dtype)

    is_root = recurrent & (root == xp.arange(states))
    # From the start, the visits to a class add up to the chance of entering it. From a root, they
    # are the stationary distribution of its class.
    arrivals, shares = forward(xp.stack([system.initial, is_root]))
    # Within a class this gives the bias up to a constant, with the gain at the root. A reward of 1
    # on the transient states gives the steps until a class is entered.
    relative, remaining = backward(xp.stack([recurrent * reward, ~recurrent]))
    drift = frozen(relative[root[classes.settled.argmax()]])
    gains = backward(recurrent * (relative[root] - drift))
    # The bias has a stationary mean of 0 in each class, and is carried back to transient states.
    means = by_class(shares * relative)
    on_the_way = backward(xp.where(recurrent, -means, reward - drift - gains))
    bias = relative + xp.where(recurrent, -means, on_the_way)
    # A class that takes for ever to reach still gets a share, in case there is no other.
    chances = xp.maximum(by_class(arrivals), jnp.finfo(reward.dtype).eps ** 2)
    outlook = LongRunGuess(classes, gains, remaining, ~recurrent * arrivals)
    return classes.settled * chances * shares, bias, drift, outlook


def settle(mdp: ConfMDP, chain: Chain, solution: Solution) -> tuple[Clock, ByState, ByState]:
    """Turns an untrusted solution into a checked clock, finite values, and visits.

    With terminal states, the values and visits are 0 wherever an episode may never end.
    """
    values, reach = finite_or_zero(solution.values), solution.reach
    if solution.outlook is not None:
        long_run = LongRun(mdp, chain, solution.outlook)
        return long_run, values, long_run.as_visits(solution.visits)
    if reach is None or solution.remaining is None:
        return Discounting(mdp), values, solution.visits
    clock = EpisodeClock.of(mdp, chain, reach, reach.ending * solution.remaining)
    visits = (reach.visited & reach.ending) * finite_or_zero(solution.visits)
    return clock, reach.ending * values, visits

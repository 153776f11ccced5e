"""Solves a candidate's chain, which gives the default bound its guess.

A search evaluates each candidate before it is certified. That solution is then passed on to the
bound, so that the chain is solved only once.
"""

import dataclasses

import numpy as np

from confbound.model import EpisodeClock, LongRun, Pair, criterion
from confbound.numerics import compiled, frozen, numpy_unless_traced, same_objects
from confbound.values._baseline import Critic
from confbound.values._evaluation import Evaluation, checked_config, shares_config
from confbound.values._solve import solve
from confbound.values._systems import Solution, pose


def with_solved_candidate(current: Evaluation, reached: Evaluation) -> Evaluation:
    """Attaches a candidate's evaluation to `current`, so that it is not solved for twice.

    The candidate's values under its advantage are its own values less the current ones, up to a
    constant that no bound minds. For the average reward, its own values are used as they are.
    """
    clock, critic = reached._baseline.clock, reached._baseline.critic
    xp, values = numpy_unless_traced(critic.values)
    visits = xp.asarray(reached.occupancy)
    # No bound reads a candidate's `drift`, so the offset merely fills that field.
    solution = Solution(visits, values, critic.offset, None, None, reached.solver)  # pyright: ignore[reportArgumentType]
    if isinstance(clock, LongRun):
        solution = solution._replace(outlook=clock.outlook)
    else:
        gains = values - xp.asarray(current._baseline.critic.values)
        solution = solution._replace(visits=visits * xp.asarray(clock.steps), values=gains)
    if isinstance(clock, EpisodeClock):
        solution = solution._replace(remaining=clock.remaining, reach=clock.reach)
    return dataclasses.replace(current, _solved_candidate=(reached.pair, solution))


def solve_candidate(current: Evaluation, candidate: Pair, may_collapse: bool) -> Solution:
    """Solves the candidate's chain, with its advantage as the reward, as a guess for a bound.

    The bound measures the residuals of the guess, so the rounding here does not matter. At the
    exact solution the bound does not depend on its guess to first order, so the result has no
    gradient.

    For the average reward the candidate is solved with its own reward, since the current pair's
    bias may be far larger than the candidate's.

    Args:
        may_collapse: Whether a dense chain may be turned into an S×S kernel.
    """
    if current._solved_candidate is not None and same_objects(
        current._solved_candidate[0], candidate
    ):
        return frozen(current._solved_candidate[1])
    is_shared = shares_config(current, candidate)
    current, candidate = frozen((current, candidate))
    mdp, baseline = current.mdp, current._baseline
    chain = baseline.chain if is_shared else checked_config(mdp, candidate.config)[0]
    critic, q = baseline.critic, baseline.q
    if mdp.average:
        # With values of 0, the advantage is the candidate's own centred reward.
        critic = Critic(critic.offset, np.zeros(critic.values.shape, q.dtype))  # pyright: ignore[reportArgumentType]
    if critic is not baseline.critic or not is_shared:
        q = _action_values(critic, mdp, chain.config)
    system = pose(mdp, chain, candidate.policy, q, critic.values, may_collapse)
    nearby = current.occupancy if criterion(mdp) == "discounted" else None
    return solve(dataclasses.replace(system, nearby=nearby))


_action_values = compiled(Critic.q)

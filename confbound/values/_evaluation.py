"""Policy evaluation."""

import dataclasses
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from confbound.model import (
    Chain,
    Config,
    ConfMDP,
    EpisodeClock,
    Pair,
    all_rewards,
    all_transitions,
    check_ends,
    check_pair,
    conform,
    outcome_rewards,
    pair_is_valid,
    safe_discount,
    safe_initial,
    weights,
)
from confbound.numerics import (
    ENABLE_FLOAT64,
    as_limit,
    is_traced,
    known_true,
    pinned,
    refuse_narrowing,
    same_objects,
    same_values,
    total,
)
from confbound.values._allowance import value_error
from confbound.values._banded import is_banded
from confbound.values._baseline import Baseline
from confbound.values._solution import PairSolution, solve_pair
from confbound.values._solve import Method, is_large_and_sparse

# Values that may be off by this share of the largest one are worth a warning.
_INACCURATE = 1e-3
# A row counts as unchanged if no probability moves by more than so many epsilons of itself.
UNCHANGED_EPSILONS = 64


class Evaluation(eqx.Module):
    """The values of one pair. If `valid` is false, the numbers mean nothing.

    Attributes:
        mdp: The problem.
        pair: The pair that was evaluated.
        v: State values `[S]`. They are 0 at terminal states, and where the pair may never end.
        q: Action values `[S, A]`.
        occupancy: The discounted share of steps taken from each state `[S]`, of mass 1.
        expected_return: J, the mean of `v` under the start distribution.
        valid: False if traced input was not a problem, not a pair, or may never end.
        error_bound: How far `expected_return` can be from J, or `v` from the truth at a state
            that the pair can reach.
    """

    mdp: ConfMDP
    pair: Pair
    v: Float[Array, " S"]
    q: Float[Array, "S A"]
    occupancy: Float[Array, " S"]
    expected_return: Float[Array, ""]
    valid: Bool[Array, ""]
    error_bound: Float[Array, ""]
    _baseline: Baseline
    # What the baseline was worked out from, and in which dtype. See `up_to_date`.
    _premises: PyTree
    _dtype: np.dtype = eqx.field(static=True)
    _max_iterations: int | None = eqx.field(static=True)
    _reconfigured: Bool[Array, ""] | np.bool = np.False_

    def __repr__(self) -> str:
        return f"Evaluation(expected_return={self.expected_return}, valid={self.valid})"

    @property
    def expected_steps(self) -> Float[Array, ""]:
        """The expected length of an episode, discounted. Without terminal states, 1/(1 - γ)."""
        return self._baseline.clock.steps

    @property
    def u(self) -> Float[Array, "S A S"]:
        """r(s, a, s') + γ v(s'), built when asked for."""
        if outcome_rewards(self.pair.config) is not None:
            raise ValueError(
                "u is a table by next state, but this configuration has rewards on outcomes, "
                "which may share one. Use q, or `advantages`."
            )
        if self.v.ndim > 1:
            return eqx.filter_vmap(lambda one: one.u)(self)
        shape = all_transitions(*self.q.shape)
        u = all_rewards(self.mdp, shape[1]) + self.mdp.discount * self.v
        return jnp.broadcast_to(u, shape)


def evaluate(mdp: ConfMDP, pair: Pair, *, max_iterations: int | None = None) -> Evaluation:
    """Solves v = r̄ + γPv and μ = (1 - γ)ρ + γμP, and differentiates them implicitly.

    Both come from one LU factorisation, or from BiCGSTAB for a large `Sparse` configuration. On a
    CPU and outside `jit`, that is factorised too if each step leads to a state of nearby number.
    `max_iterations` forces the iterative solver and cuts it short, which widens later
    certificates and leaves them true. Otherwise, values that may be off by 0.1% cause a warning.

    With terminal states, a pair whose episodes may never end is an error. States that it cannot
    reach do not count.

    >>> import confbound as cb
    >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
    >>> swap = cb.Pair(policy=[[1.0], [1.0]], config=[[[0.0, 1.0]], [[1.0, 0.0]]])
    >>> round(float(cb.evaluate(mdp, swap).expected_return), 4)
    0.6667
    """
    if max_iterations is not None:
        max_iterations = as_limit("max_iterations", max_iterations)
    mdp, pair = conform(mdp, pair)
    solution = _evaluate(mdp, pair, max_iterations)
    if not known_true(solution.valid):
        check_pair(mdp, pair)
        check_ends(mdp, pair)
    elif max_iterations is None and not is_traced(solution):
        _warn_if_inaccurate(solution)
    return _assembled(mdp, pair, solution, max_iterations)


def evaluate_quietly(mdp: ConfMDP, pair: Pair) -> Evaluation:
    """`evaluate` for a pair that is only being tried: no error or warning, but `valid` tells."""
    mdp, pair = conform(mdp, pair)
    return _assembled(mdp, pair, _evaluate(mdp, pair, None), None)


def up_to_date(current: Evaluation) -> Evaluation:
    """The evaluation of the problem and pair that `current` holds now.

    Bounds trust the baseline, but `eqx.tree_at` can change what it was worked out from. That
    calls for a new evaluation. If the change shows only in traced values, the result is invalid.
    """
    if not isinstance(current, Evaluation):
        raise ValueError(
            f"current must be the result of evaluate(mdp, pair), not {type(current).__name__}."
        )
    refuse_narrowing("current", current)
    if current._baseline.q.dtype.itemsize < current._dtype.itemsize:
        raise ValueError(
            f"current was evaluated in {current._dtype}, and has been rounded to "
            f"{current._baseline.q.dtype} since. Call evaluate again."
        )
    premises = _premises(current.mdp, current.pair, current.occupancy)
    if current._baseline.q.dtype != current._dtype:
        return evaluate_again(current, current.mdp)
    if same_objects(premises, current._premises):
        return current
    unchanged = same_values(premises, current._premises)
    if not (is_traced(unchanged) or unchanged):
        return evaluate_again(current, current.mdp)
    return dataclasses.replace(current, valid=current.valid & unchanged, _premises=premises)


def baseline_of(current: Evaluation) -> Baseline:
    return current._baseline


def evaluate_again(current: Evaluation, mdp: ConfMDP) -> Evaluation:
    again = evaluate(mdp, current.pair, max_iterations=current._max_iterations)
    return dataclasses.replace(again, _reconfigured=current._reconfigured)


def reconfigured(evaluation: Evaluation, start_config: Config) -> Evaluation:
    """The evaluation, marked if its configuration is not the one that a run began with.

    Limits on a model's error were given for that one, and say nothing of another.
    """
    if same_objects(evaluation.pair.config, start_config):
        return evaluation
    differs = _differ(start_config, evaluation.pair.config)
    return dataclasses.replace(evaluation, _reconfigured=evaluation._reconfigured | differs)


def is_reconfigured(evaluation: Evaluation) -> Bool[Array, ""] | np.bool:
    return evaluation._reconfigured


@jax.jit
def _differ(start: Config, config: Config) -> Bool[Array, ""]:
    if jax.tree.map(jnp.shape, start) != jax.tree.map(jnp.shape, config):
        return jnp.array(True)
    tolerance = UNCHANGED_EPSILONS * jnp.finfo(weights(start).dtype).eps

    def is_close(old: Array, new: Array) -> Array:
        return jnp.allclose(old, new, tolerance * eqx.is_inexact_array(old), 0, equal_nan=True)

    return ~jnp.array(jax.tree.leaves(jax.tree.map(is_close, start, config))).all()


def _premises(mdp: ConfMDP, pair: Pair, occupancy: Array) -> PyTree:
    return mdp.reward, mdp.discount, mdp.initial, mdp.available, mdp.terminal, pair, occupancy


class _Solution(NamedTuple):
    """An `Evaluation`'s computed fields. `likely_error` is its error bound less the worst case."""

    v: Array
    q: Array
    occupancy: Array
    expected_return: Array
    valid: Array
    error_bound: Array
    baseline: Baseline
    likely_error: Array


def _assembled(
    mdp: ConfMDP, pair: Pair, solution: _Solution, max_iterations: int | None
) -> Evaluation:
    premises = _premises(mdp, pair, solution.occupancy)
    return Evaluation(mdp, pair, *solution[:-1], premises, solution.v.dtype, max_iterations)


def _warn_if_inaccurate(solution: _Solution) -> None:
    size = max(np.abs(solution.q).max(), float(solution.baseline.scale))
    if not float(solution.likely_error) <= _INACCURATE * size:
        remedy = f" For more digits, call {ENABLE_FLOAT64} and pass float64 arrays."
        warnings.warn(
            f"The values, of up to {size:.3g}, may be off by {float(solution.error_bound):.3g}: "
            f"the chain is too slow to solve accurately in {solution.v.dtype}. Certificates allow "
            f"for that.{remedy * (solution.v.dtype == np.float32)}",
            stacklevel=3,
        )


def is_solved_on_host(mdp: ConfMDP, pair: Pair) -> bool:
    """Whether `evaluate` would factorise this pair's chain with SciPy."""
    return is_large_and_sparse(pair.config) and is_banded(mdp, pair)


def _evaluate(mdp: ConfMDP, pair: Pair, max_iterations: int | None) -> _Solution:
    if max_iterations is None and is_solved_on_host(mdp, pair):
        return _in_stages(mdp, pair, Method(on_host=True))
    return _in_one_call(mdp, pair, Method(max_iterations))


def _in_stages(mdp: ConfMDP, pair: Pair, method: Method) -> _Solution:
    chain = chain_of(mdp, pair)
    return _measured(mdp, pair, chain, solve_pair(mdp, chain, method))


_in_one_call = eqx.filter_jit(_in_stages)


@eqx.filter_jit
def chain_of(mdp: ConfMDP, pair: Pair) -> Chain:
    return Chain.of(mdp, pinned(pair))


@eqx.filter_jit
def _measured(mdp: ConfMDP, pair: Pair, chain: Chain, solution: PairSolution) -> _Solution:
    clock, occupancy, critic, drift = solution
    baseline = Baseline(mdp, chain, clock, critic)
    level = (critic.offset + drift) * clock.steps
    unsolved = jnp.abs(clock.where_visited(baseline.residual - drift)).max()
    likely_error = (unsolved + jnp.finfo(level.dtype).eps * baseline.scale) * clock.longest
    valid = pair_is_valid(mdp, pair)
    if isinstance(clock, EpisodeClock):
        valid &= clock.reach.ends
    return _Solution(
        v=critic.values + level,
        q=baseline.q + (critic.offset + safe_discount(mdp) * level),
        occupancy=occupancy,
        expected_return=total(safe_initial(mdp) * critic.values) + level,
        valid=valid,
        error_bound=jnp.where(clock.valid, value_error(baseline, unsolved, level), jnp.inf),
        baseline=baseline,
        likely_error=jnp.where(clock.valid, likely_error, jnp.inf),
    )

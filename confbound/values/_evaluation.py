"""Policy evaluation: the values, the occupancy and the return of one pair.

The rewards are centred, the two linear systems go to a solver, and the Bellman residual of its
answer is measured. That gives `error_bound`, whatever the solver did. An `Evaluation` also keeps
the private results on which the bounds rely, with a record of the input that they came from, so
that `up_to_date` can tell when they have gone stale.
"""

import dataclasses
import warnings

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from confbound.model import (
    Chain,
    Config,
    ConfMDP,
    LongRun,
    Pair,
    all_rewards,
    all_transitions,
    check_ends,
    check_pair,
    config_is_valid,
    conform,
    mdp_is_valid,
    outcome_rewards,
    policy_is_valid,
    safe_discount,
    safe_initial,
)
from confbound.numerics import (
    ENABLE_FLOAT64,
    as_distribution,
    as_limit,
    compiled,
    extremes,
    finite_or_zero,
    frozen,
    is_traced,
    known_true,
    peak,
    pinned,
    refuse_narrowing,
    remembered,
    same_objects,
    same_values,
    total,
    with_slope_of,
)
from confbound.values._baseline import BaselineValues, CentredRewards, value_error
from confbound.values._solve import solve
from confbound.values._systems import Solution, Solver, pose, settle

# Values that may be off by this share of the largest one are worth a warning.
_INACCURATE = 1e-3


class Evaluation(eqx.Module):
    """The values of one pair, from `evaluate`. If `valid` is false, the numbers mean nothing.

    For the average reward, `expected_return` is the gain, and `error_bound` is about it alone. `v`
    is the bias, `q` has each state's gain taken off, and `occupancy` is the long-run share of time.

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
        solver: What solved for them. Its `name` is "dense LU", "sparse LU", "block elimination"
            or "iteration".

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> [round(value, 4) for value in current.v.tolist()]
        [0.1818, 1.0909]
        >>> current.solver.name
        'dense LU'
    """

    mdp: ConfMDP
    pair: Pair
    v: Float[Array, " S"]
    q: Float[Array, "S A"]
    occupancy: Float[Array, " S"]
    expected_return: Float[Array, ""]
    valid: Bool[Array, ""]
    error_bound: Float[Array, ""]
    solver: Solver
    _baseline: BaselineValues
    _payments: CentredRewards
    # What the baseline was worked out from, and in which dtype. See `up_to_date`.
    _premises: PyTree
    _dtype: np.dtype = eqx.field(static=True)
    _max_iterations: int | None = eqx.field(static=True)
    _reconfigured: Bool[Array, ""] | np.bool = np.False_
    # See `_candidate.with_solved_candidate`.
    _solved_candidate: tuple[Pair, Solution] | None = None

    def __repr__(self) -> str:
        return f"Evaluation(expected_return={self.expected_return}, valid={self.valid})"

    @property
    def expected_steps(self) -> Float[Array, ""]:
        """The expected length of an episode, discounted. Without terminal states, 1/(1 - γ).

        For the average reward it is 1, since a return is then that of one step.
        """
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

    A dense or small chain is factorised. So is a large `Sparse` one, unless its graph makes
    iterating quicker. The result's `solver` says which.
    Values that may be off by 0.1% cause a warning.

    Args:
        mdp: The problem.
        pair: The policy and the configuration. With terminal states, it is an error if an episode
            may never end. States that the pair cannot reach do not count.
        max_iterations: Forces the iterative solver and cuts it short, with no warning. That widens
            later certificates, and leaves them true.

    Returns:
        The `Evaluation`, which every bound takes as its `current`.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> round(float(current.expected_return), 4)
        0.1818
    """
    if max_iterations is not None:
        max_iterations = as_limit("max_iterations", max_iterations)
    mdp, pair = conform(mdp, pair)
    evaluation, likely_error = _evaluate(mdp, pair, None, max_iterations)
    if not known_true(evaluation.valid):
        check_pair(mdp, pair)
        check_ends(mdp, pair)
    elif max_iterations is None and not is_traced(evaluation):
        _warn_if_inaccurate(evaluation, likely_error)
    return evaluation


def evaluate_quietly(mdp: ConfMDP, pair: Pair, like: Evaluation | None = None) -> Evaluation:
    """Evaluates a pair that is only being tried. A bad one gives `valid=False`, and no error.

    Args:
        like: A valid evaluation. If it holds the same array objects for the problem and the
            configuration, they are not checked and normalised again.
    """
    return _evaluate(*conform(mdp, pair), like, None)[0]


def up_to_date(current: Evaluation) -> Evaluation:
    """Returns an evaluation that is true of the problem and pair which `current` holds now.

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
    # Arrays that were cast to a wider dtype still have the rounding errors of the narrower one.
    if current._baseline.q.dtype != current._dtype:
        return evaluate_again(current, current.mdp)
    if same_objects(premises, current._premises):
        return current
    unchanged = same_values(premises, current._premises)
    if not (is_traced(unchanged) or unchanged):
        return evaluate_again(current, current.mdp)
    return dataclasses.replace(current, valid=current.valid & unchanged, _premises=premises)


def shares_config(current: Evaluation, candidate: Pair) -> bool:
    """Returns whether both configurations are the same array objects, and need no comparing."""
    return same_objects(candidate.config, current.pair.config)


def baseline_of(current: Evaluation) -> BaselineValues:
    """Returns the checked values behind an evaluation, on which the bounds rely."""
    return current._baseline


def trimmed(evaluation: Evaluation, *, packed: bool) -> Evaluation:
    """Drops the parts of an evaluation that a compiled bound does not read.

    Args:
        packed: Whether to add the form of its chain without padding. That is worth while if the
            candidate has the same configuration, which the bound then applies.
    """
    baseline = evaluation._baseline
    if packed:
        baseline = baseline._replace(chain=baseline.chain.without_padding())
    return dataclasses.replace(
        evaluation, _baseline=baseline, _premises=None, _solved_candidate=None
    )


def evaluate_again(current: Evaluation, mdp: ConfMDP) -> Evaluation:
    """Evaluates the same pair on `mdp`, with the options of the earlier evaluation."""
    again = evaluate(mdp, current.pair, max_iterations=current._max_iterations)
    return dataclasses.replace(again, _reconfigured=current._reconfigured)


def _premises(mdp: ConfMDP, pair: Pair, occupancy: Array | None) -> PyTree:
    """Collects what the bounds trust, so that an edit to any of it can be noticed.

    The first entry is the problem and the configuration, which `_evaluate` compares on its own.
    """
    tables = mdp.reward, mdp.discount, mdp.initial, mdp.available, mdp.terminal, pair.config
    return tables, pair.policy, occupancy


def _warn_if_inaccurate(evaluation: Evaluation, likely_error: Array) -> None:
    """Warns if the likely error is a noticeable share of the values, or of the rewards."""
    size = max(np.abs(evaluation.q).max(), float(evaluation._baseline.scale))
    subject = f"The values, of up to {size:.3g},"
    if evaluation.mdp.average:
        size, subject = float(evaluation._payments.size), "The gain"
    if not float(likely_error) <= _INACCURATE * size:
        dtype = evaluation.v.dtype
        remedy = f" For more digits, call {ENABLE_FLOAT64} and pass float64 arrays."
        warnings.warn(
            f"{subject} may be off by {float(evaluation.error_bound):.3g}: "
            f"the chain is too slow to solve accurately in {dtype}. Certificates allow "
            f"for that.{remedy * (dtype == np.float32)}",
            stacklevel=3,
        )


def _evaluate(
    mdp: ConfMDP, pair: Pair, like: Evaluation | None, max_iterations: int | None
) -> tuple[Evaluation, Array]:
    """Evaluates a conformed pair, and also returns the likely error of its values.

    The likely error counts one rounding for each step, where `error_bound` counts the worst case.
    The stages are compiled one by one. So the solver sees concrete input as it is, and later pairs
    and candidates share the programs.

    Args:
        like: An evaluation whose checked configuration may be reused, as in `evaluate_quietly`.
    """
    if like is not None and same_objects(_premises(mdp, pair, None)[0], like._premises[0]):
        chain, valid, payments = like._baseline.chain, like.valid, like._payments
    else:
        chain, valid = checked_config(mdp, pair.config)
        payments = _centred_rewards(mdp, chain.config)
    nothing = np.zeros(len(pair.policy), pair.policy.dtype)
    system = pose(mdp, chain, pair.policy, payments.mean, nothing)
    solution = solve(dataclasses.replace(system, max_iterations=max_iterations))
    fields, baseline, likely_error = _measured(
        mdp, pair.policy, system.chain, payments, valid, solution
    )
    evaluation = Evaluation(
        mdp,
        pair,
        **fields,
        solver=solution.solver,
        _baseline=baseline._replace(chain=chain.with_policy(system.chain.policy)),
        _payments=payments,
        _premises=_premises(mdp, pair, fields["occupancy"]),
        _dtype=baseline.q.dtype,
        _max_iterations=max_iterations,
        _solved_candidate=None,
    )
    return evaluation, likely_error


@remembered
@compiled
def checked_config(mdp: ConfMDP, config: Config) -> tuple[Chain, Bool[Array, ""]]:
    """Builds a configuration's chain, with no policy yet, and says whether it is valid."""
    return Chain.under(mdp, pinned(config)), mdp_is_valid(mdp) & config_is_valid(mdp, config)


@remembered
@compiled
def _centred_rewards(mdp: ConfMDP, config: Config) -> CentredRewards:
    """Subtracts a constant from the rewards, so that a level they all share costs no digits.

    The constant is the point nearest to 0 in the range of the expected rewards. So it is 0 if their
    signs differ, and no expected reward grows in size. With terminal states nothing is subtracted,
    since a constant would then pay for the length of an episode.
    """
    payments = CentredRewards.of(mdp, config, jnp.zeros_like(mdp.discount))
    if mdp.terminal is not None:
        return payments
    means = frozen(payments.mean)
    if mdp.available is not None:
        # An unavailable action copies an available one, so that it does not widen the range.
        means = jnp.where(mdp.available, means, means[0, mdp.available[0].argmax()])
    return CentredRewards.of(mdp, config, jnp.clip(0, *extremes(means)))


@compiled
def _measured(
    mdp: ConfMDP,
    policy: Array,
    chain: Chain,
    payments: CentredRewards,
    valid: Array,
    solution: Solution,
) -> tuple[dict[str, Array], BaselineValues, Array]:
    """Turns a solver's answer into the fields of an `Evaluation`, by measuring its residuals.

    Args:
        policy: The policy as it was given, which is only checked. `chain` has the normalised one.
        valid: Whether the problem and the configuration are valid.

    Returns:
        Those fields, the baseline without its chain, and the likely error.
    """
    clock, values, visits = settle(mdp, chain, solution)
    drift = finite_or_zero(solution.drift)
    if mdp.terminal is None:
        # The offset takes up the mean reward, and `drift` keeps what rounding leaves of it.
        offset = payments.offset + drift
        drift += payments.offset - offset
        payments = CentredRewards.of(mdp, chain.config, offset)
    baseline = BaselineValues.of(mdp, chain, clock, payments, values)
    occupancy = as_distribution(visits, safe_initial(mdp))
    # The constant that was taken off every reward has taken this much off every value.
    level = (payments.offset + drift) * clock.steps
    if isinstance(clock, LongRun):
        # The gain is the offset plus the long-run mean of the residual, which the clock encloses.
        least, greatest = frozen(clock.rates(baseline.residual))
        mean = total(occupancy * baseline.residual)
        gain = with_slope_of(jnp.clip(finite_or_zero(mean), least, greatest), mean)
        unsolved = frozen(jnp.maximum(gain - least, greatest - gain))
        v, q = values, baseline.q - (drift + clock.outlook.gains)[:, None]
        expected_return = payments.offset + gain
    else:
        unsolved = peak(clock.where_visited(baseline.residual - drift))
        v, q = values + level, baseline.q + (payments.offset + safe_discount(mdp) * level)
        expected_return = total(safe_initial(mdp) * values) + level
    likely_error = (unsolved + jnp.finfo(level.dtype).eps * baseline.scale) * clock.longest
    valid &= policy_is_valid(mdp, policy)
    fields = {
        "v": v,
        "q": q,
        "occupancy": occupancy,
        "expected_return": expected_return,
        "valid": valid if solution.reach is None else valid & solution.reach.ends,
        "error_bound": jnp.where(clock.valid, value_error(baseline, unsolved, level), jnp.inf),
    }
    # The chain stays behind, since a compiled function would return a copy of it.
    return fields, baseline._replace(chain=None), jnp.where(clock.valid, likely_error, jnp.inf)

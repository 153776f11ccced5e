"""A candidate seen from the current pair.

The performance difference lemma (Theorem 6.1 of Metelli, 2024) says that the gain Δ is the
candidate's return with the advantage A as its reward. Every bound starts from the A of a `Change`.
It is built from the differences between the two pairs, so that its rounding error shrinks with the
step. A prime marks what belongs to the candidate, and u is r + γv.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from confbound.model import (
    Chain,
    Config,
    ConfMDP,
    Pair,
    absorbing_config,
    absorbing_policy,
    align,
    as_rows,
    backup,
    check_pair,
    config_is_valid,
    conform,
    depends_on_support,
    metrics_are_valid,
    outcome_rewards,
    respects_available,
    safe_discount,
    support,
    weights,
    with_weights,
)
from confbound.numerics import (
    Difference,
    compiled,
    difference,
    every,
    finite_or_zero,
    known_true,
    normalise,
    pinned,
    total,
    totals,
)
from confbound.values._baseline import BaselineValues, CentredRewards
from confbound.values._evaluation import (
    Evaluation,
    baseline_of,
    evaluate_again,
    shares_config,
    trimmed,
    up_to_date,
)

Result = TypeVar("Result")


class Change(eqx.Module):
    """What the bounds need to know about a step. Under `jit`, unused parts cost nothing.

    Attributes:
        new: The candidate's chain.
        occupancy: The current pair's occupancy, as evaluated. It may be inexact.
        policy_step: π' - π.
        config_step: p' - p, on `support` if that is not None.
        config_advantage: Σ_s' (p'u' - pu), where u' has the candidate's rewards on outcomes.
        repriced: The mean size of the change in those rewards, Σ_s' p |r' - r|.
        advantage: The candidate's advantage A over the current pair, in each state.
        moved: The size of the step, which bounds ‖P'(s) - P(s)‖₁ up to rounding.
        scale: At least the size of any centred reward plus any centred value.
        row_terms: The most non-zero terms in a row of either configuration, or of their difference.
    """

    mdp: ConfMDP
    baseline: BaselineValues
    discount: Float[Array, ""]
    valid: Bool[Array, ""]
    new: Chain
    occupancy: Float[Array, " S"]
    policy_step: Difference
    config_step: Difference
    support: Int[Array, "S A K"] | None
    config_advantage: Float[Array, "S A"]
    repriced: Float[Array, "S A"]
    advantage: Float[Array, " S"]
    moved: Float[Array, " S"]
    scale: Float[Array, ""]
    row_terms: Float[Array, ""]

    def __init__(self, current: Evaluation, policy: Array, config: Config | None) -> None:
        """Compares a candidate with `current`. A `config` of None stands for the current one."""
        mdp = current.mdp
        baseline = baseline_of(current)
        old_policy = absorbing_policy(mdp, pinned(current.pair.policy))
        policy = absorbing_policy(mdp, pinned(policy))
        if config is None:
            side = _same_config(baseline)
        else:
            side = _new_config(mdp, baseline, pinned(current.pair.config), pinned(config))

        self.mdp = mdp
        self.baseline = baseline
        self.discount = safe_discount(mdp)
        self.occupancy = normalise(current.occupancy)
        self.policy_step = difference(policy, old_policy)
        self.config_step = side.step
        self.support = side.support
        self.config_advantage = side.advantage
        self.repriced = side.repriced
        self.scale = side.scale
        self.row_terms = side.row_terms
        # `difference` has normalised the policy already, but only `as_rows` keeps a tiny weight.
        self.new = side.chain.with_policy(
            as_rows(mdp, policy) if depends_on_support(mdp) else self.policy_step.new
        )
        # A = Σ_a (π' - π) q' + Σ_a π (q' - q), where q' is the critic's q under the new
        # configuration.
        advantage, config_reach = totals(
            self.policy_step.rows * side.q + self.old.policy * side.advantage,
            self.old.policy * side.step.reach,
        )
        self.advantage = advantage
        # The formula takes the critic's residual for 0. The allowance pays for that where the
        # current pair goes, and elsewhere the residual is added in full.
        if mdp.terminal is not None:
            self.advantage += baseline.unvisited_residual
        self.moved = jax.lax.stop_gradient(self.policy_step.reach + config_reach)
        policy_is_valid = every(self.policy_step.valid & respects_available(mdp, policy))
        self.valid = current.valid & metrics_are_valid(mdp) & policy_is_valid & side.valid

    @property
    def old(self) -> Chain:
        """Returns the current pair's chain."""
        return self.baseline.chain

    @property
    def pays_on_outcomes(self) -> bool:
        """Returns whether either configuration has rewards of its own."""
        return any(outcome_rewards(chain.config) is not None for chain in (self.old, self.new))

    @property
    def visits(self) -> Float[Array, " S"]:
        """Returns the current pair's expected discounted visits to each state."""
        return self.occupancy * self.baseline.clock.steps

    @property
    def policy_advantage(self) -> Float[Array, " S"]:
        """Returns Σ_a (π' - π) q, the advantage of the new policy alone."""
        return total(self.policy_step.rows * self.baseline.q)

    def mean(self, values: Float[Array, " S"]) -> Float[Array, ""]:
        """Averages values under the current occupancy."""
        return total(self.occupancy * values)

    @property
    def expected_policy_advantage(self) -> Float[Array, ""]:
        return self.mean(self.policy_advantage)

    @property
    def expected_config_advantage(self) -> Float[Array, ""]:
        return self.mean((self.old.policy * self.config_advantage).sum(-1))


class _ConfigSide(NamedTuple):
    """The parts of a `Change` that depend on the new configuration, but not on the policy.

    `chain` still needs the candidate's policy, and `q` is the critic's under its configuration.
    """

    step: Difference
    support: Array | None
    advantage: Array
    repriced: Array
    chain: Chain
    q: Array
    scale: Array
    row_terms: Array
    valid: Array


def _same_config(baseline: BaselineValues) -> _ConfigSide:
    """Describes an unchanged configuration, with no pass over its table."""
    rows = weights(baseline.chain.config)
    nothing = jnp.zeros_like(baseline.q)
    valid = jnp.array(True)
    return _ConfigSide(
        step=Difference(jnp.zeros_like(rows), nothing, rows, valid),
        support=support(baseline.chain.config),
        advantage=nothing,
        repriced=nothing,
        chain=baseline.chain,
        q=baseline.q,
        scale=baseline.scale,
        row_terms=baseline.chain.row_terms,
        valid=valid,
    )


def _new_config(
    mdp: ConfMDP, baseline: BaselineValues, old: Config, candidate: Config
) -> _ConfigSide:
    """Compares the candidate's configuration with the current one, slot by slot."""
    critic = baseline.critic
    new, old = align(absorbing_config(mdp, candidate), absorbing_config(mdp, old))
    step = difference(weights(new), weights(old))
    advantage = safe_discount(mdp) * backup(with_weights(new, step.rows), critic.values)
    rewards = critic.rewards(mdp, new)
    # A reward that is the same in every slot drops out, since each row of p' - p sums to 0.
    if rewards.shape[-1] > 1:
        advantage += total(step.rows * rewards)
    chain = Chain.under(mdp, candidate)
    payments = CentredRewards.of(mdp, chain.config, critic.offset)
    scale = jnp.maximum(baseline.scale, payments.scale(critic.values))
    repriced = jnp.zeros_like(advantage)
    if (raises := _reward_step(new, old)) is not None:
        advantage += total(raises)
        repriced = jax.lax.stop_gradient(total(jnp.abs(raises)))
        # The step also meets the new rewards of outcomes that only the current pair has.
        crossed = CentredRewards.of(mdp, with_weights(new, weights(old)), critic.offset)
        scale = jnp.maximum(scale, crossed.scale(critic.values))
    # A row of p' - p has at most the non-zero terms of both rows. If the candidate is a copy of the
    # current configuration, such as an argument of `jit`, the terms of one are enough.
    counts = chain.row_terms, baseline.chain.row_terms
    row_terms = jnp.where(every(step.reach == 0), jnp.maximum(*counts), jnp.add(*counts))
    return _ConfigSide(
        step=step,
        support=support(new),
        advantage=advantage,
        repriced=repriced,
        chain=chain,
        q=payments.q(mdp, chain.config, critic.values),
        scale=scale,
        row_terms=jnp.minimum(row_terms, step.rows.shape[-1]),
        valid=config_is_valid(mdp, candidate),
    )


def _reward_step(new: Config, old: Config) -> Float[Array, "S A K"] | None:
    """Returns p (r' - r) in each aligned slot, or None without rewards on outcomes."""
    after, before = outcome_rewards(new), outcome_rewards(old)
    if after is None or before is None:
        return None
    return normalise(weights(old)) * (finite_or_zero(after) - finite_or_zero(before))


def conform_step(current: Evaluation, candidate: Pair, name: str) -> tuple[Evaluation, Pair]:
    """Checks the candidate's shapes, and brings it and `current` to the wider of their dtypes.

    Args:
        name: What to call the candidate in an error message.
    """
    # The user may have edited the problem or the pair inside `current`, as with `eqx.tree_at`, and
    # its stored values would then be about something else.
    current = up_to_date(current)
    mdp, candidate = conform(current.mdp, candidate, name)
    if candidate.policy.shape != current.q.shape:
        raise ValueError(
            f"{name}.policy has shape {candidate.policy.shape}, but the current policy has "
            f"{current.q.shape}."
        )
    # `conform` returns a new problem only if it had to store it anew, as when the candidate's dtype
    # is wider, or a reward function has changed. The stored values and their rounding errors belong
    # to the old problem, so the current pair is evaluated again.
    if mdp is not current.mdp:
        current = evaluate_again(current, mdp)
    return current, candidate


def on_change(
    formula: Callable[..., Result], current: Evaluation, candidate: Pair, *options: Any
) -> Result:
    """Checks a step, and runs the compiled `formula(change, *options)` on it."""
    current, candidate = conform_step(current, candidate, "candidate")
    # Arguments lose their identity on the way into `jit`, so None marks an unchanged one.
    config = None if shares_config(current, candidate) else candidate.config
    needed = trimmed(current, packed=config is None)
    result, valid = _formula_on_change(formula, needed, candidate.policy, config, *options)
    # The compiled code gives only a flag. For concrete input, this raises with the cause.
    if not known_true(valid):
        check_pair(current.mdp, candidate, "candidate")
    return result


@compiled
def _formula_on_change(
    formula: Callable[..., Result], current: Evaluation, policy: Array, config: Any, *options: Any
) -> tuple[Result, Array]:
    """Builds the `Change` and runs the formula on it, in one compiled program."""
    change = Change(current, policy, config)
    return formula(change, *options), change.valid

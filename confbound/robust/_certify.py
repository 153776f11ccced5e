"""The certificate that holds in every world: the best of three rules, state by state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from confbound.model import Config, Pair, safe_initial, weights
from confbound.numerics import (
    Certificate,
    as_limit,
    between_ends,
    cast_floats,
    finite_or_zero,
    known_true,
    refuse_narrowing,
    select,
    total,
)
from confbound.robust import _mixing
from confbound.robust._fixed_point import lower_solution
from confbound.robust._region import has_worlds
from confbound.robust._rules import Rule, Values, coupled, naive
from confbound.robust._sets import (
    UNCHANGED_EPSILONS,
    is_anchored,
    rewards_are_known,
    sets_of,
)
from confbound.robust._uncertainty import Uncertainty, check_shapes, is_valid, used_rows
from confbound.robust._worlds import Worlds, visited_states
from confbound.values import Change, Evaluation, conform_step, on_change, robust_allowance

_MAX_ITERATIONS = 4096


def certify(
    current: Evaluation,
    candidate: Pair,
    *,
    uncertainty: Uncertainty,
    max_iterations: int | None = None,
) -> Certificate:
    """Brackets J(candidate) - J(current) in every world that `uncertainty` allows.

    Both pairs meet the same world, so the width shrinks with the change. With terminal states and
    γ = 1, it applies only if both pairs end in every world.

    Args:
        current: The result of `evaluate`, on the model.
        candidate: The pair to judge.
        uncertainty: How wrong the model may be.
        max_iterations: The most sweeps of each robust iteration, 4,096 by default. Fewer widen the
            certificate, and leave it true.

    >>> import confbound as cb
    >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
    >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
    >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
    >>> error = cb.robust.Uncertainty(relative=0.1)
    >>> bool(cb.robust.certify(current, cb.Pair([1, 0], moves), uncertainty=error).improves)
    True
    """
    current, candidate = conform_step(current, candidate, "candidate")
    check_shapes(uncertainty, weights(current.pair.config).shape)
    refuse_narrowing("uncertainty", uncertainty)
    iterations = as_limit("max_iterations", max_iterations or _MAX_ITERATIONS)
    inhabited = has_worlds(current.mdp, current.pair.config, candidate.config, uncertainty)
    certificate = on_change(_certify, current, candidate, uncertainty, inhabited, iterations)
    if not known_true(certificate.applies):
        _check_rewards(certificate)
    return certificate


def is_robust(certificate: Certificate) -> bool:
    """Whether it is about a set of worlds, which need not even hold the model."""
    return certificate.about == "worlds"


def outlives(certificate: Certificate, start: Config, config: Config) -> bool:
    """Whether a bound that gives such certificates at `start` means the same worlds at `config`."""
    if "anchored" not in certificate.details:
        return True
    tolerance = UNCHANGED_EPSILONS * jnp.finfo(weights(start).dtype).eps
    leaves = zip(jax.tree.leaves(start), jax.tree.leaves(config), strict=True)
    return all(
        np.allclose(old, new, rtol=tolerance * eqx.is_inexact_array(old), atol=0)
        for old, new in leaves
    )


def _check_rewards(certificate: Certificate) -> None:
    if known_true(~certificate.details["knows_rewards"]):
        raise ValueError(
            "reward must be finite for every next state, since this error lets the world reach "
            "states that the model rules out. To keep it from them, use a relative error or limits."
        )


def _certify(
    change: Change, uncertainty: Uncertainty, inhabited: Array, iterations: int
) -> Certificate:
    uncertainty = cast_floats(uncertainty, change.scale.dtype)
    states, actions = change.old.policy.shape
    paid = rewards_are_known(change.mdp, uncertainty, actions)
    valid = inhabited & paid & is_valid(uncertainty, used_rows(change.mdp))
    uncertainty = jax.tree.map(lambda x: jnp.maximum(finite_or_zero(x), 0), uncertainty)
    sets = sets_of(change, uncertainty)
    visited = visited_states(change, sets.old, sets.new)
    before = Worlds(change, change.old, sets.old, visited, iterations)
    after = Worlds(change, change.new, sets.new, visited, iterations)
    old = Values(*before.values())
    new = Values(*after.values())

    rules = [naive(old, new), coupled(change, old, new, sets.kept, before.precision)]
    if states <= _mixing.MOST_STATES:
        taken = change.old.policy + change.new.policy > 0
        usable = (sets.kept | ~taken).all(-1)
        mixing = _mixing.mixing_aware(before, old)
        source = select(usable, mixing.source, rules[0].source)
        rules.append(Rule(source, jnp.where(usable[:, None], mixing.shares, 0)))
    gains = _gains(after, rules)
    lower, negated = total(safe_initial(change.mdp) * gains)

    clocks = [worlds.ticks(worlds.chain.policy[None]) for worlds in (before, after)]
    timed = clocks[0].valid & clocks[1].valid
    uncovered = (visited[:, None] & (change.new.policy > 0) & ~sets.covered).any()
    details = {
        "has_clock": timed,
        "changes_limited_rows": uncovered,
        "knows_rewards": paid,
        "worst_action_values": new.q[0],
    }
    if is_anchored(uncertainty):
        details["anchored"] = jnp.array(True)
    applies = change.valid & valid & timed & ~uncovered
    exact = between_ends(
        lower, -negated, applies=applies, basis=uncertainty.basis, about="worlds", details=details
    )
    scale = change.scale + jnp.abs(jnp.stack([old.v, new.v])).max()
    return robust_allowance(change, gains, scale, clocks[1].longest).widen(exact)


def _gains(worlds: Worlds, rules: list[Rule]) -> Array:
    """The ends of D. `worlds` are the candidate's."""
    shares = jnp.stack([rule.shares for rule in rules])
    ticks = worlds.ticks(shares)

    def solve(sources: Array) -> Array:
        def bounds(gains: Array) -> Array:
            return sources + worlds.mixed(shares, worlds.least(gains))

        start = jnp.zeros_like(sources[0])
        return lower_solution(bounds, start, ticks, worlds.iterations)

    return jax.vmap(solve)(jnp.stack([rule.source for rule in rules], 1))

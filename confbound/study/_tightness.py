"""Bounds against the truth, along a step."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound import bounds as paper
from confbound.bounds import Bound, as_bound, certify
from confbound.model import (
    Pair,
    absorbing,
    align,
    check_pair,
    on_support,
    outcome_rewards,
    support,
    weights,
    with_weights,
)
from confbound.numerics import (
    Certificate,
    as_array,
    concrete,
    elements_per_row,
    known_true,
    map_chunks,
    same_values,
    total,
    with_limits,
    without_limits,
)
from confbound.values import Evaluation, advantages, conform_step, evaluate, up_to_date

ALL_BOUNDS: dict[str, Bound] = {
    "certify": certify,
    "certify, lookahead 4": partial(certify, lookahead=4),
    "certify, lookahead 0": partial(certify, lookahead=0),
    "total_variation": paper.total_variation,
    "coupled": paper.coupled,
    "decoupled_measured": paper.decoupled_measured,
    "decoupled": paper.decoupled,
    "decoupled_as_printed": paper.decoupled_as_printed,
}


class Tightness(eqx.Module):
    """What `tightness` returns.

    Attributes:
        sizes: The fractions of the step that were tried.
        improvement: The true Δ at each, or NaN for bad traced input or a pair that never ends.
        certificates: For each bound's name, a `Certificate` with one entry for each size.
    """

    sizes: Float[Array, " sizes"]
    improvement: Float[Array, " sizes"]
    certificates: Mapping[str, Certificate]


def tightness(
    current: Evaluation,
    candidate: Pair,
    *,
    bounds: Mapping[str, Bound] | None = None,
    sizes: ArrayLike | Sequence[float] | None = None,
) -> Tightness:
    """Judges the pairs on the straight line to `candidate`, in one compiled call.

    For a batch of problems, put it under `jax.vmap`.

    Args:
        bounds: Bounds by name. By default all of the paper's, and `certify` at three lookaheads.
        sizes: Fractions of the step, in [0, 1]. By default 13, from 0.001 to 1.
    """
    current, candidate = conform_step(current, candidate, "candidate")
    check_pair(current.mdp, candidate, "candidate")
    sizes = jnp.logspace(-3, 0, 13) if sizes is None else sizes
    sizes = as_array("sizes", sizes, candidate.policy.dtype)
    known = concrete(sizes)
    if (
        sizes.ndim != 1
        or not sizes.size
        or (known is not None and not (abs(known - 0.5) <= 0.5).all())
    ):
        raise ValueError(f"sizes must be a list of numbers in [0, 1], not {sizes}.")
    if bounds is not None and not isinstance(bounds, Mapping):
        raise ValueError("bounds must be a dict from names to bounds.")
    chosen = ALL_BOUNDS if bounds is None else bounds
    named = OrderedDict((name, as_bound(bound)) for name, bound in chosen.items())
    # On the same slots, an error that is given slot by slot still applies.
    slots = (with_weights(pair.config, jnp.zeros(())) for pair in (current.pair, candidate))
    with jax.ensure_compile_time_eval():
        aligned = known_true(same_values(*slots))
    return _tightness(current, candidate, named, sizes, aligned)


def between(start: Pair, end: Pair, size: Array, aligned: bool = False) -> Pair:
    """(1 - size) start + size end. If they are `aligned`, they differ only in probabilities."""
    far, near = (end.config, start.config) if aligned else align(end.config, start.config)
    rows = (1 - size) * weights(near) + size * weights(far)
    reward, far_reward = outcome_rewards(near), outcome_rewards(far)
    if reward is not None and far_reward is not None:
        # A slot that both use pays the mean of their rewards, so mean rewards move on a line too.
        far_share = size * weights(far) / jnp.where(rows > 0, rows, 1)
        reward += far_share * (far_reward - reward)
    config = on_support(support(far), rows, reward)
    return Pair((1 - size) * start.policy + size * end.policy, config)


@eqx.filter_jit
def _tightness(
    current: Evaluation, candidate: Pair, bounds: Mapping[str, Bound], sizes: Array, aligned: bool
) -> Tightness:
    current = up_to_date(current)
    ends = absorbing(current.mdp, current.pair), absorbing(current.mdp, candidate)

    @jax.vmap
    def judge(size: Array) -> tuple[Array, dict[str, Certificate]]:
        pair = between(*ends, size, aligned)
        # Theorem 6.1 has none of the cancellation in J' - J.
        gains = advantages(current, pair)
        reached = evaluate(current.mdp, pair)
        truth = total(reached.occupancy * gains.coupled_by_state) * reached.expected_steps
        judged = {name: without_limits(bound(current, pair)) for name, bound in bounds.items()}
        return jnp.where(gains.valid & reached.valid, truth, jnp.nan), judged

    truth, judged = map_chunks(judge, sizes, elements_per_row(judge, sizes))
    named = ((name, with_limits(judged[name], bound, current)) for name, bound in bounds.items())
    return Tightness(sizes, truth, OrderedDict(named))

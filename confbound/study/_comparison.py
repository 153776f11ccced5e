"""Several pairs against the current one: whole alternatives, or the fractions of one step."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound import bounds as paper
from confbound.bounds import Bound, as_bound, certify
from confbound.model import (
    Clock,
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
    growth,
    known_true,
    map_chunks,
    same_values,
    snapshot,
    total,
    with_limits,
    without_limits,
)
from confbound.values import (
    Evaluation,
    advantages,
    baseline_of,
    conform_step,
    evaluate,
    evaluate_quietly,
    up_to_date,
)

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


class Alternative(NamedTuple):
    """Something that can be chosen whole or not at all.

    Attributes:
        name: What to call it.
        pair: The policy and configuration that would follow.
        one_off_cost: Paid once, now, in units of reward.
        per_step_cost: Paid at every step until the episode ends, and discounted like the reward.

    Examples:
        >>> import confbound as cb
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> cb.Alternative("lease", cb.Pair([1, 0], moves), per_step_cost=0.1).one_off_cost
        0.0
    """

    name: str
    pair: Pair
    one_off_cost: float = 0.0
    per_step_cost: float = 0.0


def compare(
    current: Evaluation, alternatives: Iterable[Alternative], *, bound: Bound | None = None
) -> dict[str, Certificate]:
    """Ranks alternatives by their certified gain, net of their costs.

    One alternative is certain to beat another only if their intervals do not overlap. Sorting
    needs concrete values, so this does not run under `jit`.

    Args:
        current: The result of `evaluate`.
        alternatives: Each with a name of its own.
        bound: `certify` by default.

    Returns:
        A certificate for each name, with the best lower end first.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> lease = cb.Alternative("lease", cb.Pair([1, 0], moves), per_step_cost=0.1)
        >>> buy = cb.Alternative("buy", cb.Pair([1, 0], moves), one_off_cost=0.1)
        >>> ranking = cb.compare(current, [lease, buy])
        >>> {name: round(float(net.lower), 2) for name, net in ranking.items()}
        {'buy': 0.18, 'lease': 0.08}
    """
    certificates = {}
    for alternative in alternatives:
        if not isinstance(alternative, Alternative):
            raise ValueError(
                f"alternatives must hold Alternative, not {type(alternative).__name__}."
            )
        name, pair, *costs = alternative
        if name in certificates:
            raise ValueError(f"alternatives has the name {name!r} twice.")
        if np.shape(costs) != (2,) or not np.isfinite(np.asarray(costs, float)).all():
            raise ValueError(f"The costs of {name!r} must be finite numbers, not {costs}.")
        label = f"alternatives[{name!r}].pair"
        conformed, pair = conform_step(current, pair, label)
        check_pair(conformed.mdp, pair, label)
        gross = as_bound(bound)(conformed, pair)
        one_off, per_step = map(float, costs)
        timed = conformed.mdp.terminal is not None and per_step != 0
        if timed and gross.about == "worlds":
            raise ValueError(
                f"The per_step_cost of {name!r} depends on how long episodes last, which differs "
                "between worlds. With a robust bound, take it off the rewards."
            )
        payer = evaluate_quietly(conformed.mdp, pair) if timed else conformed
        certificates[name] = _net(gross, baseline_of(payer).clock, one_off, per_step)
    return dict(sorted(certificates.items(), key=lambda item: -float(item[1].lower)))


@jax.jit
def _net(gross: Certificate, clock: Clock, one_off: float, per_step: float) -> Certificate:
    """The clock is that of the pair that pays."""
    shortest, longest = clock.length
    running = per_step * (shortest + longest) / 2
    uncertain = abs(per_step) * (longest - shortest) / 2
    sizes = jnp.abs(gross.estimate) + gross.penalty + abs(one_off) + abs(per_step) * longest
    return dataclasses.replace(
        gross,
        estimate=gross.estimate - one_off - running,
        penalty=gross.penalty + uncertain + growth(16, sizes.dtype) * sizes,
        applies=gross.applies & (clock.valid | (per_step == 0)),
        details=gross.details | {"cost": one_off + running},
    )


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
    """Sets bounds against the true gain, on the straight line to `candidate`.

    It is one compiled call. For a batch of problems, put it under `jax.vmap`.

    Args:
        current: The result of `evaluate`.
        candidate: The far end of the step.
        bounds: Bounds by name. By default all of the paper's, and `certify` at three lookaheads.
        sizes: Fractions of the step, in [0, 1]. By default 13, from 0.001 to 1.

    Returns:
        `.sizes`, the true `.improvement` at each, and `.certificates`, with a batch for each name.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> bounds = {"classical": cb.bounds.total_variation}
        >>> study = cb.tightness(current, cb.Pair([1, 0], moves), bounds=bounds, sizes=[0.5])
        >>> lower = study.certificates["classical"].lower
        >>> round(float(lower[0]), 2), round(float(study.improvement[0]), 2)
        (0.13, 0.15)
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
    named = OrderedDict()
    for name, bound in chosen.items():
        named[name] = snapshot(as_bound(bound), current, current.pair)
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

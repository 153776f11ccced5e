"""Trains a policy on some episodes of a log, and certifies it on the rest.

The training episodes are split again. Gradient ascent on most of them maximises a forecast of the
certificate that the judging episodes will give, and the others say when to stop. The judging
episodes are used once, so nothing that training does can make the certificate false.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray, PyTree

from confbound.numerics import (
    Certificate,
    between_ends,
    checked_key,
    is_traced,
    positive_integer,
)
from confbound.offpolicy._certify import (
    checked_question,
    judge,
    require_every_probability,
)
from confbound.offpolicy._dataset import Dataset, keys_of
from confbound.offpolicy._diagnosis import Diagnosis
from confbound.offpolicy._findings import OffPolicyQuestion
from confbound.offpolicy._range import ReturnRange
from confbound.offpolicy._ratios import Always, Policy, action_shares
from confbound.offpolicy._simple_rules import has_simple_rules
from confbound.offpolicy._split import refuse_drift, restricted, split_episodes
from confbound.offpolicy._training import Training
from confbound.search import Ascent, Constraint
from confbound.steps import TrainingRows, mark_trained

if TYPE_CHECKING:
    import optax

_STEPS_PER_ROUND = 3


@dataclasses.dataclass(frozen=True)
class TrainedPolicy:
    """A policy that was chosen from a log, and its judgement.

    Attributes:
        params: What was judged, even if the certificate is not positive.
        train_episodes: How many episodes chose it.
        diagnosis: The certificate, with what stands in its way.
        shares: Its mean probability of each action, on the rows that judged it. This and the next
            two are None unless the rows are single decisions, each with one discrete action.
        constant: The action that the training rows found best to take everywhere.
        over_constant: The certificate on its gain over the truly best constant rule, among the
            actions that the training rows show. It has a chance of failure of its own, and takes no
            account of constraints.
    """

    params: PyTree = dataclasses.field(repr=False)
    train_episodes: int
    diagnosis: Diagnosis
    shares: tuple[float, ...] | None = None
    constant: int | None = None
    over_constant: Certificate | None = None

    @property
    def estimated_gain(self) -> float:
        return self.diagnosis.estimated_gain

    @property
    def certificate(self) -> Certificate:
        return self.diagnosis.certificate


def improve(
    data: Dataset,
    policy: Policy,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    return_range: ReturnRange,
    discount: ArrayLike = 1.0,
    confidence: float = 0.95,
    train_episodes: int | None = None,
    current: PyTree | None = None,
    learning_logger: bool | None = None,
    constraints: Iterable[Constraint] = (),
    baseline: bool | None = None,
    prepare: Callable[[PyTree, Dataset], PyTree] | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    steps: int = 200,
    trainable: PyTree | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
) -> TrainedPolicy:
    """Trains the policy that the log is likeliest to certify, and judges it on other episodes.

    It climbs a forecast of the certificate. For single decisions among discrete actions, it also
    fits `params` to the best constant rule and to a sparse model of the reward, and keeps the
    constant rule unless another is clearly better. Deploy the result only if
    `.certificate.improves`. It assumes what `certify` does, and with a `design`, that each action
    was drawn independently and not to fill groups of fixed sizes.

    Args:
        data: The logged episodes. How many there are must not depend on how they went.
        policy: As for `certify`, and so are `return_range`, `discount`, `confidence`, `current`
            and `constraints`.
        params: Where training starts. They must owe nothing to `data`.
        key: Draws the training episodes. Do not try several and keep the best.
        train_episodes: How many choose the policy, or how many units do. By default half.
        learning_logger: Whether the logging policy learnt from earlier episodes, as with a replay
            buffer. Then the rows must be in the order of their actions, or have a `time`: a buffer
            that stores episodes as they end is not. The first `train_episodes` to start choose,
            less any that had not ended when the next began. It needs `current`, which must owe
            nothing to the later episodes either. By default, a log whose probabilities drift is
            refused.
        baseline: Whether to fit a `Baseline`, which needs the probability of every action. By
            default only a log of single steps gets one. With episodes, True vouches that whether a
            step was logged never depended on its action.
        prepare: `prepare(params, training) -> params`, to scale features or pretrain on the
            `Dataset` of the training episodes.
        optimizer: An optax optimiser for the directions. The step size is searched for.
        steps: The most steps in a climb. It stops sooner once episodes that were held back gain
            no more.
        trainable: Booleans in the shape of `params`, or a predicate on its leaves.
        project: Maps params back into an allowed set.

    Returns:
        An object with the `params` that were judged, whether or not they passed, their
        `certificate`, the number of `train_episodes`, the `diagnosis` of `diagnose`, and the
        `estimated_gain`, which has no guarantee. For single decisions among discrete actions it
        also has the policy's `shares` of the actions, the `constant` action that seemed best in
        training, and a certificate `over_constant` on the gain over the truly best constant rule,
        with a chance of failure of its own. Otherwise those three are None.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> lever = jnp.arange(400) % 2
        >>> data = cb.offpolicy.Dataset(jnp.zeros(400), lever, 1.0 * lever, jnp.full(400, 0.5))
        >>> start = lambda logits, seen: logits, jnp.zeros(2), jax.random.key(0)
        >>> found = cb.offpolicy.improve(data, *start, return_range=(0, 1))
        >>> int(found.params.argmax()), bool(found.certificate.improves)
        (1, True)
    """
    if is_traced((data, params, key, current)):
        raise ValueError("offpolicy.improve cannot be traced. Inside jit, use offpolicy.certify.")
    if learning_logger and current is None:
        raise ValueError(
            "A logging policy that learns has no one return to improve on. Give `current`: params "
            "that owe nothing to the episodes after the first `train_episodes`."
        )
    for_split, for_baseline = jax.random.split(checked_key(key))
    ascent = Ascent(optimizer, _STEPS_PER_ROUND, trainable, project)
    rounds = -(-positive_integer("steps", steps) // _STEPS_PER_ROUND)
    split = split_episodes(data, train_episodes, for_split, bool(learning_logger))
    if learning_logger is None:
        refuse_drift(data)
    start = params
    if prepare is not None:
        params = prepare(params, data.take(np.flatnonzero(split.fits | split.checks))[0])
    whole = checked_question(
        data, policy, params, return_range, discount, current, confidence, constraints
    )
    if baseline is None:
        baseline = data.probability.ndim == 2 and data.episodes.order is None
    elif baseline:
        require_every_probability(data)
    # Faults in the data are found before the work, and named by their own rows.
    judge(whole, params, None)
    fitting, checking, judging = (restricted(whole, np.flatnonzero(rows)) for rows in split)
    trains = restricted(whole, np.flatnonzero(split.fits | split.checks))
    planned = judging.data.episodes.count
    training = Training(trains, fitting, checking, planned, ascent, rounds, baseline)
    choice = training.choose(params, for_baseline)
    diagnosis = Diagnosis.of(judge(judging, choice.params, choice.baseline), data)
    # The whole log is marked, since training episodes may lie anywhere in it.
    mark_trained(choice.params, TrainingRows.of(keys_of(data)), start=start)
    found = TrainedPolicy(choice.params, int(trains.data.episodes.count), diagnosis)
    if choice.constant is None or not has_simple_rules(data):
        return found
    actions = int(np.max(data.action)) + 1
    shares = tuple(action_shares(judging.data, judging.policy, choice.params, actions).tolist())
    rules = {x: Always.taking(x, len(shares)) for x in np.unique(trains.data.action).tolist()}
    over = _over_constant_rules(judging, choice.params, rules, choice.constant)
    return dataclasses.replace(found, shares=shares, constant=choice.constant, over_constant=over)


def _over_constant_rules(
    judging: OffPolicyQuestion, params: PyTree, rules: dict[int, Always], likeliest: int
) -> Certificate:
    """Brackets the gain over the best of some constant rules, without knowing which that is.

    The least of all the lower ends is at most the one against the best rule. No rule is better than
    the best, so the upper end against any of them will do, and that of the `likeliest` is taken.
    Each end thus rests on one fixed comparison, and the chance of failure need not be split.
    """
    gains = {
        action: judge(dataclasses.replace(judging, current=rule, floors=()), params, None)
        for action, rule in rules.items()
    }
    picked, least = gains[likeliest], min(gains.values(), key=lambda gain: float(gain.lower))
    if not (picked.applies and least.applies):
        return least
    fields = {"basis": picked.basis, "about": picked.about, "details": picked.details}
    return between_ends(least.lower, picked.upper, applies=True, **fields)

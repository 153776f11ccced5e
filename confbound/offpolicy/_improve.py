"""Trains a policy on some episodes of a log, and certifies it on the rest.

The training episodes are split again. Gradient ascent on most of them maximises a forecast of the
certificate that the judging episodes will give, and the others say when to stop. The judging
episodes are used once, so nothing that training does can make the certificate false.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.numerics import (
    Certificate,
    checked_key,
    finite_or_zero,
    is_traced,
    positive_integer,
)
from confbound.offpolicy._baseline import fitted
from confbound.offpolicy._certify import (
    checked_question,
    judge,
    require_every_probability,
)
from confbound.offpolicy._dataset import Dataset, keys_of
from confbound.offpolicy._diagnosis import Diagnosis
from confbound.offpolicy._findings import OffPolicyQuestion, findings, forecast_of
from confbound.offpolicy._range import LoggedReturn, ReturnRange
from confbound.offpolicy._ratios import Policy, compare
from confbound.offpolicy._rows import features_of, refuse_going_back
from confbound.offpolicy._weights import Baseline
from confbound.search import Ascent, Constraint, Height, ascend, search_sizes
from confbound.steps import TrainingRows, mark_trained, propensities_drift

if TYPE_CHECKING:
    import optax

_FEWEST_EPISODES = 4
# Of the training episodes, this share only says when to stop.
_HELD_BACK = 0.25
_STEPS_PER_ROUND = 3
_PATIENCE = 4
# Missing a constraint by 1% of its range costs as much as losing up to this many percent of the
# return's range.
_STRICTNESS = 10.0
# A pull towards the logged actions keeps a softmax from saturating, where no gradient is left. It
# costs about this many widths of the range, over the number of episodes.
_EXPLORATION = 2.0
_IMPOSSIBLE = -1e20

Objective = Callable[[OffPolicyQuestion, PyTree, Baseline | None, Array], Array]


@dataclasses.dataclass(frozen=True)
class TrainedPolicy:
    """A policy that was chosen from a log, and its judgement.

    Attributes:
        params: What was judged, even if the certificate is not positive.
        train_episodes: How many episodes chose it.
        diagnosis: The certificate, with what stands in its way.
    """

    params: PyTree = dataclasses.field(repr=False)
    train_episodes: int
    diagnosis: Diagnosis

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

    It climbs a forecast of the certificate. Deploy the result only if `.certificate.improves`. It
    assumes what `certify` does.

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
        `certificate`, the number of `train_episodes`, and the `diagnosis` of `diagnose`.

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
    split = _split(data, train_episodes, for_split, bool(learning_logger))
    if learning_logger is None:
        _refuse_drift(data)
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
    fitting, checking, judging = (_part(whole, np.flatnonzero(rows)) for rows in split)
    training = Training(fitting, checking, judging.data.episodes.count, ascent, rounds, baseline)
    chosen, model = training.choose(params, for_baseline)
    certificate = judge(judging, chosen, model)
    mark_trained(chosen, TrainingRows.of(keys_of(data)), start=start)
    trained = int(fitting.data.episodes.count + checking.data.episodes.count)
    return TrainedPolicy(chosen, trained, Diagnosis.of(certificate))


class Split(NamedTuple):
    """Marks the arranged rows that fit the params, that stop training, and that judge."""

    fits: np.ndarray
    checks: np.ndarray
    judges: np.ndarray


def _split(data: Dataset, wanted: int | None, key: PRNGKeyArray, in_time: bool) -> Split:
    """Splits whole episodes, or whole units, at random or else in the order of time."""
    if not isinstance(data, Dataset):
        raise ValueError(f"data must be an offpolicy.Dataset, not a {type(data).__name__}.")
    episode = np.cumsum(np.asarray(data.episodes.step) == 0) - 1
    if data.episodes.unit is not None:
        if in_time:
            raise ValueError(
                "Units are not independent under a logging policy that learns from them."
            )
        episode = np.asarray(data.episodes.unit)
    count = int(episode.max()) + 1
    cut = count // 2 if wanted is None else positive_integer("train_episodes", wanted)
    if not _FEWEST_EPISODES <= cut < count:
        raise ValueError(
            f"The log has {count:,} episodes, of which {cut:,} would train. That takes at least "
            f"{_FEWEST_EPISODES}, and must leave some to certify."
        )
    if in_time:
        trains, judges = _cut_in_time(data, cut)
    else:
        # Never by their places: files are often sorted by outcome.
        judges = np.asarray(jax.random.permutation(key, count)) >= cut
        trains = ~judges
    shuffled = np.asarray(
        jax.random.permutation(jax.random.fold_in(key, 1), np.flatnonzero(trains))
    )
    checks = np.isin(np.arange(count), shuffled[: round(_HELD_BACK * len(shuffled))])
    return Split((trains & ~checks)[episode], checks[episode], judges[episode])


def _refuse_drift(data: Dataset) -> None:
    """Raises if the logging policy seems to have learnt while it was logging.

    A policy that learns passes the outcomes of judging episodes on to later training ones, which
    makes a random split unsound.
    """
    is_first = np.asarray(data.episodes.step) == 0
    starts = data.episodes.arranged(np.arange(len(data)))[is_first]
    totals = np.add.reduceat(data.episodes.arranged(np.asarray(data.reward)), is_first.nonzero()[0])
    in_time = np.argsort(starts if data.time is None else np.asarray(data.time)[starts])
    starts, changes = starts[in_time], np.diff(totals[in_time])
    # A file that is sorted by outcome has lost its order of time, so nothing can be seen in it.
    if changes.any() and ((changes >= 0).all() or (changes <= 0).all()):
        return
    taken = np.asarray(data.probability)[starts]
    taken = taken if taken.ndim == 1 else taken[np.arange(len(starts)), data.action[starts]]
    features = features_of(data.observation, None).values()
    if propensities_drift(taken, (feature[starts] for feature in features)):
        raise ValueError(
            "The probabilities change along the log, so the logging policy may have learnt from "
            "earlier episodes, and a random split would be unsound. If it did, give "
            "learning_logger=True and `current`, in Python. If it did not, say "
            "learning_logger=False (--assume independent)."
        )


def _cut_in_time(data: Dataset, cut: int) -> tuple[np.ndarray, np.ndarray]:
    """Marks the episodes that train and those that judge, for a logging policy that learns.

    All but the first `cut` to start judge. Of the others, only those that had ended by then may
    train, since a later step could depend on a judging episode.
    """
    time = np.arange(len(data)) if data.time is None else np.asarray(data.time)
    refuse_going_back(time, data.episodes)
    time = data.episodes.arranged(time)
    is_first = np.asarray(data.episodes.step) == 0
    starts, ends = time[is_first], time[np.asarray(data.episodes.is_last)]
    boundary = np.sort(starts)[cut]
    if (ended := ends < boundary).sum() < _FEWEST_EPISODES:
        raise ValueError(
            f"Only {ended.sum()} episodes had ended when the first certifying one began. Raise "
            "train_episodes."
        )
    return ended, starts >= boundary


def _part(question: OffPolicyQuestion, places: np.ndarray) -> OffPolicyQuestion:
    """Restricts a question to the whole episodes at these places among the arranged rows."""
    data, rows = question.data.take(places)

    def part_of(task: LoggedReturn) -> LoggedReturn:
        later = tuple(jnp.asarray(np.asarray(x)[places]) if x.ndim else x for x in task.later)
        return dataclasses.replace(
            task, reward=jnp.asarray(np.asarray(task.reward)[rows]), later=later
        )

    floors = tuple(floor._replace(task=part_of(floor.task)) for floor in question.floors)
    return dataclasses.replace(question, data=data, task=part_of(question.task), floors=floors)


class ScoredParams(NamedTuple):
    params: PyTree
    score: float


class Training(NamedTuple):
    """The episodes that choose a candidate. Of those that judge it, only the number is known."""

    fitting: OffPolicyQuestion
    checking: OffPolicyQuestion
    planned: Array
    ascent: Ascent
    rounds: int
    has_baseline: bool

    def choose(self, params: PyTree, key: PRNGKeyArray) -> tuple[PyTree, Baseline | None]:
        """Returns the best params that training finds, and a baseline for them.

        Far from the logging policy the weights of long episodes vanish, and so does their gradient.
        So training also starts from an imitation of the logged actions.
        """
        imitation = self.climb(_likelihood, params, None).params
        baseline = self.baseline(imitation, key)
        starts = [params] if imitation is params else [params, imitation]
        best = max((self.climb(_forecast, x, baseline) for x in starts), key=lambda x: x.score)
        return best.params, self.baseline(best.params, key)

    def baseline(self, params: PyTree, key: PRNGKeyArray) -> Baseline | None:
        return fitted(self.fitting, params, key, self.planned) if self.has_baseline else None

    def climb(
        self, objective: Objective, params: PyTree, baseline: Baseline | None
    ) -> ScoredParams:
        """Ascends the objective on the fitting episodes, and keeps what the others score best."""
        latest = params

        def scored(params: PyTree) -> ScoredParams:
            return ScoredParams(
                params, float(_score(objective, self.checking, params, baseline, self.planned))
            )

        def go_on(*_: object) -> ScoredParams:
            nonlocal latest
            latest = _ascended(objective, self.fitting, latest, baseline, self.planned, self.ascent)
            return scored(latest)

        def is_better(trial: ScoredParams, best: ScoredParams) -> bool:
            return trial.score > best.score

        return search_sizes(
            go_on, range(self.rounds), scored(params), is_better, patience=_PATIENCE
        ).trial


@eqx.filter_jit
def _score(objective: Objective, question: OffPolicyQuestion, *arguments: PyTree) -> Array:
    return objective(question, *arguments)


@eqx.filter_jit
def _ascended(
    objective: Objective,
    question: OffPolicyQuestion,
    params: PyTree,
    baseline: Baseline | None,
    planned: Array,
    ascent: Ascent,
) -> PyTree:
    """Takes a few steps of gradient ascent on the objective."""

    def height(params: PyTree) -> Array:
        return objective(question, params, baseline, planned)

    start = height(params)
    return ascend(lambda x: Height(height(x) - start), params, ascent)[0]


def _likelihood(question: OffPolicyQuestion, params: PyTree, *_: object) -> Array:
    """Returns the mean log ratio of the logged actions, which imitation maximises."""
    ratios = compare(question.data, question.policy, params, None).candidate
    return jnp.maximum(finite_or_zero(ratios.log), -30).mean()


def _forecast(
    question: OffPolicyQuestion, params: PyTree, baseline: Baseline | None, planned: Array
) -> Array:
    """Forecasts the certificate's lower end, less a penalty for constraints that may not be met."""
    comparison = compare(question.data, question.policy, params, question.current)
    found = findings(question, comparison, forecast_of(question.data, baseline))
    failure = question.failure / (1 + len(question.floors))
    height = found.gain.forecast(planned).lower(failure / 2) / question.task.width
    logs = comparison.candidate.log
    height += _EXPLORATION / planned * jnp.where(logs > _IMPOSSIBLE, logs, 0).mean()
    for floor, evidence in zip(question.floors, found.floors, strict=True):
        margin = evidence.forecast(planned).lower(failure)
        # The judging episodes will be luckier or less so, by about this much.
        noise = (evidence.mean - margin) / 2
        shortfall = jnp.maximum(noise - margin, 0)
        height -= _STRICTNESS * shortfall**2 / (shortfall + noise) / floor.task.width
    return height

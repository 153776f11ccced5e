"""Chooses a policy's params by gradient ascent on a forecast of their certificate.

The forecast is the lower bound that the judging episodes would give if they were like the fitting
ones. Episodes that are held back from the ascent say when to stop.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.numerics import (
    finite_or_zero,
)
from confbound.offpolicy._baseline import fitted
from confbound.offpolicy._findings import OffPolicyQuestion, findings, forecast_of
from confbound.offpolicy._ratios import compare
from confbound.offpolicy._weights import Baseline
from confbound.search import Ascent, Height, ascend, search_sizes

_PATIENCE = 4
# Missing a constraint by 1% of its range costs as much as losing up to this many percent of the
# return's range.
_STRICTNESS = 10.0
# A pull towards the logged actions keeps a softmax from saturating, where no gradient is left. It
# costs about this many widths of the range, over the number of episodes.
_EXPLORATION = 2.0
_IMPOSSIBLE = -1e20

Objective = Callable[[OffPolicyQuestion, PyTree, Baseline | None, Array], Array]


class ScoredParams(NamedTuple):
    params: PyTree
    score: float


class Training(NamedTuple):
    """The episodes that choose a candidate, and how they do it.

    Attributes:
        fitting, checking: The episodes that give the gradient, and those that say when to stop.
        planned: How many episodes will judge the candidate. Nothing else is known of those.
        rounds: The most calls of `_ascended` in one climb.
    """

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

        # The sizes only count rounds here. It stops after `_PATIENCE` in a row that score no
        # better.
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
    """Returns the mean log ratio of the logged actions, which imitation maximises.

    The logarithms are cut off below, so that an action that the policy rules out cannot swamp it.
    """
    ratios = compare(question.data, question.policy, params, None).candidate
    return jnp.maximum(finite_or_zero(ratios.log), -30).mean()


def _forecast(
    question: OffPolicyQuestion, params: PyTree, baseline: Baseline | None, planned: Array
) -> Array:
    """Forecasts the certificate's lower end, less a penalty for constraints that may not be met.

    The forecast is for `planned` episodes, in widths of the range. It also has a small bonus for
    the likelihood of the logged actions, which `_EXPLORATION` explains.
    """
    comparison = compare(question.data, question.policy, params, question.current)
    found = findings(question, comparison, forecast_of(question.data, baseline))
    failure = question.share
    height = found.gain.forecast(planned).lower(failure / 2) / question.task.width
    logs = comparison.candidate.log
    height += _EXPLORATION / planned * jnp.where(logs > _IMPOSSIBLE, logs, 0).mean()
    for floor, evidence in zip(question.floors, found.floors, strict=True):
        margin = evidence.forecast(planned).lower(failure)
        # The judging episodes will be luckier or less so, by about this much.
        noise = (evidence.mean - margin) / 2
        shortfall = jnp.maximum(noise - margin, 0)
        # The penalty starts quadratically, so that it is smooth, and then grows linearly.
        height -= _STRICTNESS * shortfall**2 / (shortfall + noise) / floor.task.width
    return height

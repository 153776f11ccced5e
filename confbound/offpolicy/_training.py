"""Chooses a policy's params by gradient ascent on a forecast of their certificate.

The forecast is the lower bound that the judging episodes would give if they were like the fitting
ones. Episodes that are held back from the ascent say when to stop.

For single decisions the policy also imitates the rules of `_simple_rules.py`. The held-back
episodes are few, and a policy that has fitted noise often looks better on them than the constant
rule that is really the best. So a constant rule that clearly gains is kept unless it is clearly
beaten.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.numerics import Snapshot, finite_or_zero, for_each_row
from confbound.offpolicy._baseline import fitted
from confbound.offpolicy._findings import OffPolicyQuestion, estimated_gains, findings, forecast_of
from confbound.offpolicy._network import Network
from confbound.offpolicy._ratios import compare
from confbound.offpolicy._simple_rules import best_action, has_simple_rules, simple_rules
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

# An imitation of a simple rule takes the logged action with at most this chance. It is finished
# once its log-likelihood rises by less than the second number.
_MOST_STRAYING, _LEAST_PROGRESS = 0.02, 1e-4
# A challenger must beat the constant rule by so many standard errors.
_HURDLE = 2.0


class Aim(NamedTuple):
    """What a policy is trained for.

    Attributes:
        planned: How many episodes will judge it. Nothing else is known of those.
        pull: The weight of the logged actions' likelihood in the objective.
    """

    planned: Array
    pull: Array


# Its third argument is a baseline, or a rule to imitate.
Objective = Callable[[OffPolicyQuestion, PyTree, Any, Aim], Array]


class ScoredParams(NamedTuple):
    params: PyTree
    score: float


class Choice(NamedTuple):
    """The chosen params, a baseline for them, and the action of the best constant rule if any."""

    params: PyTree
    baseline: Baseline | None
    constant: int | None


class Training(NamedTuple):
    """The episodes that choose a candidate, and how they do it.

    Attributes:
        whole: All of them.
        fitting, checking: Those that give the gradient, and those that say when to stop.
        planned: How many episodes will judge the candidate.
        rounds: The most calls of `_ascended` in one climb.
    """

    whole: OffPolicyQuestion
    fitting: OffPolicyQuestion
    checking: OffPolicyQuestion
    planned: Array
    ascent: Ascent
    rounds: int
    has_baseline: bool

    def choose(self, params: PyTree, key: PRNGKeyArray) -> Choice:
        """Returns the best params that training finds.

        Far from the logging policy the weights of long episodes vanish, and so does their gradient.
        So training also starts from an imitation of the logged actions.
        """
        imitation = self.climb(_likelihood, params, None).params
        baseline = self.baseline(imitation, key)
        starts = [params] if imitation is params else [params, imitation]
        action = constant = None
        if has_simple_rules(self.whole.data):
            action = best_action(self.whole)
            constant, *modelled = (
                self.climb(_agreement, params, rule, _LEAST_PROGRESS).params
                for rule in simple_rules(self.fitting.data, action, key)
                if rule is not None
            )
            starts += modelled
        best = max((self.climb(_forecast, x, baseline) for x in starts), key=lambda x: x.score)
        chosen = best.params
        if action is not None and not self.displaces(chosen, constant, baseline):
            chosen = constant
        return Choice(chosen, self.baseline(chosen, key), action)

    def displaces(self, challenger: PyTree, constant: PyTree, baseline: Baseline | None) -> bool:
        """Says whether a trained policy is to be judged in place of the constant rule."""

        def forecast(question: OffPolicyQuestion, params: PyTree, multiple: int = 1) -> float:
            aim = self.aim._replace(planned=multiple * self.planned, pull=0 * self.aim.pull)
            return float(_score(_forecast, question, params, baseline, aim))

        new, old = forecast(self.checking, challenger), forecast(self.checking, constant)
        # Four times the episodes would certify a gain that is about two standard errors here.
        if not forecast(self.whole, constant, 4) > 0:
            return new > old
        # The hurdle is never more than what the constant rule is likely to certify.
        at_stake = max(forecast(self.whole, constant), 0)
        noise = float(_standard_error(self.checking, challenger, constant))
        return new > max(old + min(_HURDLE * noise, at_stake), 0)

    @property
    def aim(self) -> Aim:
        return Aim(self.planned, _EXPLORATION / self.planned)

    def baseline(self, params: PyTree, key: PRNGKeyArray) -> Baseline | None:
        return fitted(self.fitting, params, key, self.planned) if self.has_baseline else None

    def climb(
        self, objective: Objective, params: PyTree, aid: Any, least_progress: float = 0
    ) -> ScoredParams:
        """Ascends the objective on the fitting episodes, and keeps what the others score best."""
        latest, aim = params, self.aim

        def scored(params: PyTree) -> ScoredParams:
            return ScoredParams(params, float(_score(objective, self.checking, params, aid, aim)))

        def go_on(*_: object) -> ScoredParams:
            nonlocal latest
            latest = _ascended(objective, self.fitting, latest, aid, aim, self.ascent)
            return scored(latest)

        def is_better(trial: ScoredParams, best: ScoredParams) -> bool:
            return trial.score > best.score + least_progress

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
    aid: Any,
    aim: Aim,
    ascent: Ascent,
) -> PyTree:
    """Takes a few steps of gradient ascent on the objective."""

    def height(params: PyTree) -> Array:
        return objective(question, params, aid, aim)

    start = height(params)
    return ascend(lambda x: Height(height(x) - start), params, ascent)[0]


def _likelihood(question: OffPolicyQuestion, params: PyTree, *_: object) -> Array:
    """Returns the mean log ratio of the logged actions, which imitation maximises.

    The logarithms are cut off below, so that an action that the policy rules out cannot swamp it.
    """
    ratios = compare(question.data, question.policy, params, None).candidate
    return jnp.maximum(finite_or_zero(ratios.log), -30).mean()


def _agreement(question: OffPolicyQuestion, params: PyTree, rule: Network, aim: Aim) -> Array:
    """Returns the mean log-probability of a rule's actions, mixed with that of the logged ones.

    The mixture has its maximum at finite logits, where useless features have weights near 0.
    """
    rows = question.data.observation, question.data.action
    logs = for_each_row(_log_chances, (question.policy, params, rule), rows)
    of_rule, of_logged = jnp.where(logs > _IMPOSSIBLE, logs, 0).mean(0)
    straying = jnp.minimum(aim.pull, _MOST_STRAYING)
    return (1 - straying) * of_rule + straying * of_logged


def _log_chances(
    policy: Snapshot, params: PyTree, rule: Network, observation: PyTree, action: Array
) -> Array:
    """Returns the policy's log-probabilities of the rule's action and of the logged one."""
    actions = jnp.stack([rule(observation).argmax().astype(action.dtype), action])
    return jax.vmap(lambda x: policy(params, observation, x).taken)(actions)


@eqx.filter_jit
def _standard_error(question: OffPolicyQuestion, params: PyTree, other: PyTree) -> Array:
    """Returns the noise in the estimated difference of two policies, in widths of the range."""
    episodes = question.data.episodes
    gains = estimated_gains(question, compare(question.data, question.policy, params, other))
    deviations = episodes.pooled(gains - episodes.mean(gains))
    return jnp.linalg.norm(deviations / question.task.width) / episodes.count


def _forecast(
    question: OffPolicyQuestion, params: PyTree, baseline: Baseline | None, aim: Aim
) -> Array:
    """Forecasts the certificate's lower end, less a penalty for constraints that may not be met.

    The forecast is for the planned episodes, in widths of the range. It also has a small bonus for
    the likelihood of the logged actions, which `_EXPLORATION` explains.
    """
    comparison = compare(question.data, question.policy, params, question.current)
    found = findings(question, comparison, forecast_of(question.data, baseline))
    failure = question.share
    height = found.gain.forecast(aim.planned).lower(failure / 2) / question.task.width
    logs = comparison.candidate.log
    height += aim.pull * jnp.where(logs > _IMPOSSIBLE, logs, 0).mean()
    for floor, evidence in zip(question.floors, found.floors, strict=True):
        margin = evidence.forecast(aim.planned).lower(failure)
        # The judging episodes will be luckier or less so, by about this much.
        noise = (evidence.mean - margin) / 2
        shortfall = jnp.maximum(noise - margin, 0)
        # The penalty starts quadratically, so that it is smooth, and then grows linearly.
        height -= _STRICTNESS * shortfall**2 / (shortfall + noise) / floor.task.width
    return height

"""A log with features and propensities, in which a policy is judged by importance weights.

`confbound.offpolicy` does the work. `certify` judges policies that are given as columns or files.
`improve` fits a network on a random half of the episodes, and judges it on the other half.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb
from confbound.cli._parsing import between_commas, design_of
from confbound.cli._report import Report, basis_in_words, from_to, nearest, verdict
from confbound.cli._request import Request
from confbound.cli._sections._ranking import JudgedCandidate, add_ranking, once_each
from confbound.cli._sources._logs import (
    LoggedSteps,
    LogSource,
    add_episodes,
    add_verdict,
    check_discount,
    checked_confidence,
    checked_range,
    confidence_of_each,
    declared,
)
from confbound.cli._terminal import wait_for
from confbound.steps import BadRow, TrainingRows

_ALIKE = "episodes are independent and alike, with none left out for its outcome"
_PROPENSITIES = (
    "the propensities are the logging policy's probabilities of the actions that it took, and none "
    "was rounded down"
)
_DESIGN = "each action was drawn with the design's exact probabilities, whatever was observed"


class FeatureLogSource(LogSource):
    """Reads a table with the propensity of each action taken, and no next state."""

    takes = f"{LogSource.takes} --features --hidden --categorical --design --fitted"
    reasons = {
        "--initial": "episodes start as they do in the log",
        "--config --current-config": "give the configuration as a second --column action=",
        "--train-rows --estimate": "it is for logs of states, and this one has features",
        **LogSource.reasons,
    }
    why_alone = "is a log with features, so it must be the only PROBLEM."

    def describe(self) -> Report:
        """Reports the log's episodes, its propensities and its actions."""
        logged = _load(self.request)
        report = self._begin_report_on(logged)
        report.picture((6, 3.8), add_episodes(report, _steps_of(logged.data)))
        _add_actions(report, logged.data)
        return report

    def certify(self) -> Report:
        """Judges each --policy on the whole log."""
        request = self.request
        if not request.policy or request.configs:
            raise ValueError(
                "Give each candidate with --policy: a column with its probability of each logged "
                "action or with the action to take, LABEL=COLUMN, always=LABEL, or a file from "
                "improve --output."
            )
        check_discount(request)
        names = list(once_each((name, None) for name in request.policy))
        current = [] if request.current_policy is None else [str(request.current_policy)]
        read = partial(cb.io.read_judged, request.title, request.columns, names + current)
        logged, chances = wait_for("Loading", partial(read, **_reading(request)))
        data = _with_columns_as_observations(logged.data, chances)
        options = _options(request, data)

        report = self._begin_report_on(logged)
        episodes = int(data.episodes.count)
        report.fact("Judged on", _counted(episodes, data), rows=len(data), episodes=episodes)
        _add_basis(report, options, len(names), "no policy was fitted or chosen on these rows")
        options["confidence"] = confidence_of_each(options["confidence"], len(names))
        # A policy's params are the number of its column, and the current policy's comes last.
        options["current"] = jnp.array(len(names)) if current else None
        judged = []
        for column, name in enumerate(names):
            diagnose = partial(cb.offpolicy.diagnose, data, _given, jnp.array(column), **options)
            with _naming_rows(logged):
                diagnosis = wait_for(f"Certifying {name}", diagnose)
            # `data` has lost the actions, which show whether the log looks like an experiment.
            diagnosis = cb.offpolicy.Diagnosis.of(diagnosis.certificate, logged.data)
            findings = Report(request, report.costs)
            _add_diagnosis(findings, name, diagnosis)
            judged.append(JudgedCandidate(name, diagnosis.certificate, findings))
        add_ranking(report, judged)
        return report

    def improve(self) -> Report:
        """Fits one policy on a random half of the episodes, and judges it on the other half."""
        request = self.request
        request.refuse(
            "--current-policy", "the gain is over the logging policy, which must not have learnt"
        )
        if request.features is None:
            raise ValueError(
                "Give --features A,B,...: the columns that the policy may read. Each must have "
                "been recorded before the action."
            )
        logged = _load(request)
        data = logged.data
        if len(labels := data.action_labels or ()) < 2:
            raise ValueError(
                "improve needs a choice between actions, which are words, whole numbers or "
                "--categorical. For a continuous action, use confbound.offpolicy.improve in Python."
            )
        options = _options(request, data)
        found = _fit_policy(request, logged, options)

        report = self._begin_report_on(logged)
        hidden, chosen = request.hidden, found.train_episodes
        kind = "linear" if hidden is None else f"neural, with {hidden:,} hidden units"
        report.fact("Policy", kind, rows=len(data), inputs=data.feature_labels, actions=labels)
        report.fact(
            "Chosen on", f"{_counted(chosen, data)}, drawn at random", train_episodes=chosen
        )
        report.fact("Judged on", f"the other {found.diagnosis.episodes:,}")
        assumed = "the features were recorded before the action; this is the only try on this log"
        assumed += "; the groups' sizes were not fixed beforehand" * (data.design is not None)
        _add_basis(report, options, 1, assumed)
        labelled = add_verdict(report, found.certificate)
        _add_choices(report, found, labels)
        _add_diagnosis(report, "The policy", found.diagnosis)
        report.policy_file(request.output, _policy_writer(logged, found.params))
        report.picture((7, 2), lambda ax: cb.plot.intervals(labelled, ax, report.gain))
        return report

    def _begin_report_on(self, logged: Any) -> Report:
        """Starts a report, and says how the rows were grouped into episodes and units."""
        report = self.begin_report(logged.data.costs)
        report.fact("An episode is", logged.grouping)
        if (unit := logged.sheet.headings.get("unit")) is not None:
            report.fact("A unit is", f"the episodes with one {unit!r}, and each counts equally")
        return report


class GivenChances(NamedTuple):
    """Acts as an action distribution, from its probabilities of the actions that it was asked."""

    chances: jax.Array

    def log_prob(self, place: jax.Array) -> jax.Array:
        return jnp.log(self.chances[place.astype(int)])


def _given(column: jax.Array, chances: jax.Array) -> GivenChances:
    """Acts as the policy whose probabilities are in this column.

    This is the `policy(params, observation)` that `offpolicy` takes. The observation `chances` has
    one row's probabilities under each policy, and the params pick one.
    """
    return GivenChances(chances[column])


class FittedPolicy(eqx.Module):
    """A policy that never takes an action which its training episodes do not show.

    Attributes:
        shown: The indices of the actions that they do show. The network has a logit for each.
        actions: The number of actions in the whole log.
    """

    network: Any
    shown: jax.Array
    actions: int = eqx.field(static=True)

    def __call__(self, observation: jax.Array) -> jax.Array:
        return jnp.full(self.actions, -jnp.inf).at[self.shown].set(self.network(observation))


def _load(request: Request) -> Any:
    """Reads PROBLEM with its --features, as a dataset together with where its rows came from."""
    check_discount(request)
    source = request.title, request.columns, between_commas(request.features)
    return wait_for("Loading", partial(cb.io.read_logged, *source, **_reading(request)))


def _reading(request: Request) -> dict[str, Any]:
    """Returns the keyword arguments that both readers of such a log take."""
    categorical = between_commas(request.categorical)
    stated = {"design": design_of(request.design), "fitted": request.fitted}
    return request.declarations | {"categorical": categorical} | stated


def _with_columns_as_observations(data: cb.offpolicy.Dataset, chances: Any) -> cb.offpolicy.Dataset:
    """Returns the dataset on which `_given` can stand for policies that are only columns.

    `chances` is from `read_judged`, and becomes the observation. The action becomes the logged
    one's place among those that were asked. It is a float, since it no longer follows the labels.
    """
    place, probability = np.zeros(len(data)), data.propensity
    if data.design is not None:
        place, probability = np.asarray(data.action, float), data.probability
    fields = jnp.asarray(chances), jnp.asarray(place), jnp.asarray(probability)
    return eqx.tree_at(lambda x: (x.observation, x.action, x.probability), data, fields)


def _steps_of(data: cb.offpolicy.Dataset) -> LoggedSteps:
    """Returns the dataset's rows in the order of their episodes."""
    episodes = data.episodes
    step, terminated = np.asarray(episodes.step), np.asarray(episodes.terminated)
    reward = np.asarray(episodes.arranged(data.reward))
    # Each step 0 starts an episode, so counting them numbers the episodes.
    return LoggedSteps(np.cumsum(step == 0) - 1, step, reward, terminated, data.costs)


def _counted(count: int, data: cb.offpolicy.Dataset) -> str:
    """Formats a count of independent samples, which are units if the log has any."""
    return f"{count:,} {'episodes' if data.episodes.unit is None else 'units'}"


def _add_actions(report: Report, data: cb.offpolicy.Dataset) -> None:
    """Reports the range of the propensities, the features, and how often each action was taken."""
    taken = data.propensity
    ends = taken.min(), taken.max()
    report.fact("Probabilities", " to ".join(map(nearest, ends)), probabilities=ends)
    report.fact("Inputs", cb.io.listing(data.feature_labels or []) or "none (no --features)")
    assumed = _assumed(report.request)
    report.fact("Certifying assumes", assumed, assumptions=assumed, inputs=data.feature_labels)
    labels = data.action_labels or ()
    counts = np.bincount(data.action, minlength=len(labels)) if labels else []
    actions = dict(zip(labels, counts, strict=True))
    rows = [(label, f"{count:,}") for label, count in actions.items()]
    report.table(["Action", ">Rows"], rows, actions=actions)


def _options(request: Request, data: cb.offpolicy.Dataset) -> dict[str, Any]:
    """Returns the checked keyword arguments of `offpolicy.certify`."""
    # `order` is None if every episode is a single decision. Then the discount plays no part, and
    # the user need not give one.
    discount = 1.0 if data.episodes.order is None else request.required_discount()
    return {
        "discount": discount,
        "return_range": checked_range(request, _steps_of(data), discount),
        "confidence": checked_confidence(request),
    }


def _assumed(request: Request) -> str:
    """Says what every certificate from this log assumes."""
    return f"{_ALIKE}; {_PROPENSITIES if request.design is None else _DESIGN}"


def _add_basis(report: Report, options: dict[str, Any], intervals: int, assumed: str) -> None:
    """Reports the confidence that so many `intervals` share, and everything that they assume.

    `options` are the keyword arguments of `offpolicy.certify`, and `assumed` is one more
    assumption.
    """
    request = report.request
    least, most = request.cost_range or options["return_range"]
    in_range = f"every {report.total}, from any step on, is from {least:.15g} to {most:.15g}"
    assumptions = "; ".join([_assumed(request), in_range, assumed, *declared(request)])
    basis = "estimated" if request.fitted else "statistical"
    in_words = basis_in_words(basis, options["confidence"], intervals)
    report.fact("Basis", in_words, basis=basis, **options)
    report.fact("Assumes", assumptions, assumptions=assumptions)


@contextlib.contextmanager
def _naming_rows(logged: Any) -> Iterator[None]:
    """Rewords an error about a row of the dataset, to name the file's line and the flag."""
    try:
        yield
    except BadRow as fault:
        if "return_range" in fault.cause:
            flag = "--cost-range" if logged.data.costs else "--return-range"
            cause = f"it contradicts {flag}, which must hold all that is possible, from any step on"
            fault = BadRow(fault.row, cause)
        raise logged.located(fault) from None


def _policy_writer(logged: Any, policy: FittedPolicy) -> Callable[[Path], None]:
    """Returns a function that writes the fitted policy, in terms of the log's own columns."""

    def write(path: Path) -> None:
        (weights, biases), *later = policy.network.unscaled_layers()
        # An input that never varied in training gets weights of 0, and is listed all the same, so
        # that the file knows its category.
        every = np.zeros((len(logged.inputs), len(biases)))
        every[policy.network.columns] = weights
        actions = [logged.data.action_labels[action] for action in policy.shown.tolist()]
        trained_on = TrainingRows.of(cb.offpolicy.keys_of(logged.data))
        layers = [(every, biases), *later]
        cb.io.write_rule(path, cb.io.Rule(logged.inputs, actions, layers, trained_on))

    return write


def _fit_policy(request: Request, logged: Any, options: dict[str, Any]) -> Any:
    """Runs `offpolicy.improve` on a new network, and returns its result."""
    data = logged.data
    for_weights, key = jax.random.split(request.key())

    def prepare(_: None, training: cb.offpolicy.Dataset) -> FittedPolicy:
        # Even the inputs' scales and the set of actions must come from the training half alone.
        shown = np.unique(training.action)
        hidden = [] if request.hidden is None else [request.hidden]
        network = cb.offpolicy.Network.on(training.observation, hidden, len(shown), for_weights)
        return FittedPolicy(network, jnp.asarray(shown), len(data.action_labels))

    # The params are None, since `prepare` makes them: they are the `FittedPolicy` itself.
    improve = partial(cb.offpolicy.improve, data, FittedPolicy.__call__, None, key, prepare=prepare)
    # By default, a log whose propensities drift is refused, as its policy may have been learning.
    if "independent" in request.declarations["assume"]:
        improve = partial(improve, learning_logger=False)
    with _naming_rows(logged):
        return wait_for("Training and certifying", lambda: improve(**options))


def _add_choices(report: Report, found: Any, labels: tuple[str, ...]) -> None:
    """Reports a fitted policy's likely gain, what it does, and how it compares with one action."""
    report.fact("Estimate", f"{nearest(found.estimated_gain)}, with no guarantee")
    if found.shares is None:
        return
    constant, over = labels[found.constant], found.over_constant
    report.fact("Best single action", f"{constant}, on the training rows", constant=constant)
    in_words = f"{from_to(over)} over the best single action, with a chance of error of its own"
    ends = {"lower": over.lower, "upper": over.upper}
    report.fact("Targeting gains", in_words, over_constant=ends)
    shares = dict(zip(labels, found.shares, strict=True))
    rows = [(label, f"{share:.1%}") for label, share in shares.items()]
    report.table(["Action", ">Share"], rows, shares=shares)


def _add_diagnosis(report: Report, name: str, diagnosis: cb.offpolicy.Diagnosis) -> None:
    """Records why the interval is as wide as it is, and prints that if it could be of use."""
    # The first field is the certificate, which is reported elsewhere.
    fields = dataclasses.fields(diagnosis)[1:]
    report.record(**{field.name: getattr(diagnosis, field.name) for field in fields})
    if diagnosis.design or verdict(diagnosis.certificate) in ("undecided", "does not apply"):
        report.paragraph(f"{name}: {diagnosis}")

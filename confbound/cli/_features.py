"""A log with features: judging the policies that are given, and fitting one."""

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
from confbound.cli import _logs, _sources
from confbound.cli._report import Report, basis_in_words, nearest, verdict
from confbound.cli._request import Request, between_commas
from confbound.cli._terminal import wait_for
from confbound.steps import BadRow, TrainingRows

_ASSUMED = (
    "episodes are independent and alike, with none left out for its outcome; the logger's "
    "probabilities are those of the actions that it took, and none was rounded down"
)


class Given(NamedTuple):
    """A policy of which only the probability of the logged action is known."""

    chance: jax.Array

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.log(self.chance)


def _given(column: jax.Array, chances: jax.Array) -> Given:
    return Given(chances[column])


class Fitted(eqx.Module):
    """A network with a logit for each action that its training episodes show."""

    network: Any
    shown: jax.Array
    actions: int = eqx.field(static=True)

    def __call__(self, observation: jax.Array) -> jax.Array:
        return jnp.full(self.actions, -jnp.inf).at[self.shown].set(self.network(observation))


def load(request: Request) -> Any:
    _logs.before_reading(request)
    source = request.title, request.columns, between_commas(request.features)
    return wait_for("Loading", partial(cb.io.read_logged, *source, **_reading(request)))


def _reading(request: Request) -> dict[str, Any]:
    """Keyword arguments of the reader."""
    categorical = between_commas(request.categorical)
    return request.declarations | {"categorical": categorical, "fitted": request.fitted}


def begin_report(request: Request, logged: Any) -> Report:
    report = _sources.begin_report(request, "decisions", logged.data)
    report.fact("An episode is", logged.grouping)
    if (unit := logged.sheet.headings.get("unit")) is not None:
        report.fact("A unit is", f"the episodes with one {unit!r}, and each counts equally")
    return report


def steps_of(data: cb.offpolicy.Dataset) -> _logs.Rows:
    episodes = data.episodes
    step, terminated = np.asarray(episodes.step), np.asarray(episodes.terminated)
    reward = np.asarray(episodes.arranged(data.reward))
    return _logs.Rows(np.cumsum(step == 0) - 1, step, reward, terminated, data.costs)


def _counted(count: int, data: cb.offpolicy.Dataset) -> str:
    return f"{count:,} {'episodes' if data.episodes.unit is None else 'units'}"


def _taken(data: cb.offpolicy.Dataset) -> np.ndarray:
    """The logger's probability of each logged action."""
    chances = np.asarray(data.probability)
    return chances if chances.ndim == 1 else chances[np.arange(len(data)), data.action]


def add_actions(report: Report, data: cb.offpolicy.Dataset) -> None:
    taken = _taken(data)
    ends = taken.min(), taken.max()
    report.fact("Probabilities", " to ".join(map(nearest, ends)), probabilities=ends)
    report.fact("Inputs", cb.io.listing(data.feature_labels or []) or "none (no --features)")
    report.fact("Certifying assumes", _ASSUMED, assumptions=_ASSUMED, inputs=data.feature_labels)
    labels = data.action_labels or ()
    counts = np.bincount(data.action, minlength=len(labels)) if labels else []
    actions = dict(zip(labels, counts, strict=True))
    rows = [(label, f"{count:,}") for label, count in actions.items()]
    report.table(["Action", ">Rows"], rows, actions=actions)


def _options(request: Request, data: cb.offpolicy.Dataset) -> dict[str, Any]:
    """Keyword arguments of `offpolicy.certify`."""
    discount = 1.0 if data.episodes.order is None else request.required_discount()
    return {
        "discount": discount,
        "return_range": _logs.checked_range(request, steps_of(data), discount),
        "confidence": _logs.checked_confidence(request),
    }


def _add_basis(report: Report, options: dict[str, Any], intervals: int, assumed: str) -> None:
    request = report.request
    least, most = request.cost_range or options["return_range"]
    in_range = f"every {report.total}, from any step on, is from {least:.15g} to {most:.15g}"
    assumptions = "; ".join([_ASSUMED, in_range, assumed, *_logs.declared(request)])
    basis = "estimated" if request.fitted else "statistical"
    in_words = basis_in_words(basis, options["confidence"], intervals)
    report.fact("Basis", in_words, basis=basis, **options)
    report.fact("Assumes", assumptions, assumptions=assumptions)


@contextlib.contextmanager
def _naming_rows(logged: Any) -> Iterator[None]:
    try:
        yield
    except BadRow as fault:
        if "return_range" in fault.cause:
            flag = "--cost-range" if logged.data.costs else "--return-range"
            cause = f"it contradicts {flag}, which must hold all that is possible, from any step on"
            fault = BadRow(fault.row, cause)
        raise logged.located(fault) from None


def judge_candidates(request: Request) -> tuple[Report, dict[str, cb.offpolicy.Diagnosis]]:
    if not request.policy or request.configs:
        raise ValueError(
            "Give each candidate with --policy: a column with its probability of each logged "
            "action or with the action to take, LABEL=COLUMN, or a file from improve --output."
        )
    _logs.before_reading(request)
    names = list(_sources.once_each((name, None) for name in request.policy))
    current = [] if request.current_policy is None else [str(request.current_policy)]
    read = partial(cb.io.read_judged, request.title, request.columns, names + current)
    logged, chances = wait_for("Loading", partial(read, **_reading(request)))
    # A column says nothing of the other actions, and has been matched with the logged one already.
    fields = jnp.asarray(chances), jnp.zeros(len(chances)), jnp.asarray(_taken(logged.data))
    data = eqx.tree_at(lambda x: (x.observation, x.action, x.probability), logged.data, fields)
    options = _options(request, data)

    report = begin_report(request, logged)
    episodes = int(data.episodes.count)
    report.fact("Judged on", _counted(episodes, data), rows=len(data), episodes=episodes)
    _add_basis(report, options, len(names), "no policy was fitted or chosen on these rows")
    # Each takes an equal share of the chance to be wrong, so that the best can be picked.
    options["confidence"] = 1 - (1 - options["confidence"]) / len(names)
    options["current"] = jnp.array(len(names)) if current else None
    diagnoses = {}
    with _naming_rows(logged):
        for column, name in enumerate(names):
            diagnose = partial(cb.offpolicy.diagnose, data, _given, jnp.array(column), **options)
            diagnoses[name] = wait_for(f"Certifying {name}", diagnose)
    return report, diagnoses


def fit_policy(request: Request) -> tuple[Report, Any, Callable[[Path], None]]:
    """The report so far, the result of `offpolicy.improve`, and a writer of its policy."""
    request.refuse("--current-policy", "the gain is over the logger, which must not have learnt")
    if request.features is None:
        raise ValueError(
            "Give --features A,B,...: the columns that the policy may read. Each must have been "
            "recorded before the action."
        )
    logged = load(request)
    data = logged.data
    if len(labels := data.action_labels or ()) < 2:
        raise ValueError(
            "improve needs a choice between actions, which are words, whole numbers or "
            "--categorical. For a continuous action, use confbound.offpolicy.improve in Python."
        )
    options = _options(request, data)
    for_weights, key = jax.random.split(jax.random.key(request.seed or 0))

    def prepare(_: None, training: cb.offpolicy.Dataset) -> Fitted:
        shown = np.unique(training.action)
        hidden = [] if request.hidden is None else [request.hidden]
        network = cb.offpolicy.Network.on(training.observation, hidden, len(shown), for_weights)
        return Fitted(network, jnp.asarray(shown), len(labels))

    improve = partial(cb.offpolicy.improve, data, Fitted.__call__, None, key, prepare=prepare)
    if "independent" in request.declarations["assume"]:
        improve = partial(improve, learning_logger=False)
    with _naming_rows(logged):
        found = wait_for("Training and certifying", lambda: improve(**options))

    def write(path: Path) -> None:
        (weights, biases), *later = found.params.network.unscaled_layers()
        # An input that training never saw vary is listed too, so that the file knows its category.
        every = np.zeros((len(logged.inputs), len(biases)))
        every[found.params.network.columns] = weights
        actions = [labels[action] for action in found.params.shown.tolist()]
        trained_on = TrainingRows.of(cb.offpolicy.keys_of(data))
        layers = [(every, biases), *later]
        cb.io.write_rule(path, cb.io.Rule(logged.inputs, actions, layers, trained_on))

    report = begin_report(request, logged)
    kind = "linear" if request.hidden is None else f"neural, with {request.hidden:,} hidden units"
    report.fact("Policy", kind, rows=len(data), inputs=data.feature_labels, actions=labels)
    chosen = found.train_episodes
    report.fact("Chosen on", f"{_counted(chosen, data)}, drawn at random", train_episodes=chosen)
    report.fact("Judged on", f"the other {found.diagnosis.episodes:,}")
    assumed = "the features were recorded before the action; this is the only try on this log"
    _add_basis(report, options, 1, assumed)
    return report, found, write


def add_diagnosis(report: Report, name: str, diagnosis: cb.offpolicy.Diagnosis) -> None:
    fields = dataclasses.fields(diagnosis)[1:]
    report.record(**{field.name: getattr(diagnosis, field.name) for field in fields})
    if verdict(diagnosis.certificate) in ("undecided", "does not apply"):
        report.paragraph(f"{name}: {diagnosis}")

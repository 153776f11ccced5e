"""`confbound improve`: certified updates on a model or a simulator, or one policy from a log."""

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

import confbound as cb
from confbound.cli import _changes, _decision, _features, _logs, _sources
from confbound.cli._report import Report, basis_in_words, down, from_to, nearest, verdict
from confbound.cli._request import Request, Side
from confbound.cli._sources import Model, Source
from confbound.cli._terminal import print_notice, wait_for, wait_with_progress
from confbound.families import Family, tabular
from confbound.model import Problem
from confbound.numerics import is_guaranteed
from confbound.optimize import BrokenConstraint, improve
from confbound.search import Improvement

_STOPS = {
    "converged": "converged: no further {gain} could be {word}",
    "could not certify": "could not certify any policy within the limits and constraints",
    "reached max_updates": "reached the limit on updates, which --max-updates raises",
    "interrupted": "interrupted: the updates {word} so far are kept",
}
_STOPS_ON_A_SIMULATOR = _STOPS | {
    "converged": "converged: no better candidate found",
    "could not certify": "could not certify a candidate that looked better",
}
_VERDICTS = {
    "better": "better: the policy is certified",
    "undecided": "NOT CERTIFIED: the policy may be worse than the current one",
    "worse": "NOT CERTIFIED: the policy is worse than the current one",
    "no guarantee": "NOT CERTIFIED: this is only an estimate",
    "does not apply": "NOT CERTIFIED: the certificate does not apply",
}


def report(request: Request) -> Report:
    source = _sources.source_of(request)
    if source == "log":
        return _from_log(request)
    if source == "decisions":
        return _from_features(request)
    return _on_simulator(request) if source == "simulator" else _on_model(request, source)


def _on_model(request: Request, source: Source) -> Report:
    model = _sources.load_model(request, source)
    bound = _sources.chosen_bound(request, model.error)
    before = wait_for("Loading", lambda: _decision.with_allowed_actions(request, model.problem))
    options = wait_for("Loading", lambda: _decision.options(request, before))
    report = _sources.begin_report(request, source, before)
    search = partial(improve, before.mdp, before.family, before.params, bound=bound, **options)
    try:
        result = _make_updates(report, search, before.params)
    except BrokenConstraint as broken:
        raise _decision.in_words(request, broken) from None
    after = eqx.tree_at(lambda problem: problem.params, before, result.params)

    _sources.add_bound(report, model.error, result.basis)
    if request.cost or request.step_cost:
        report.fact("Prices", f"included in each {report.total} and {report.gain} below")
    _add_updates(report, result, model)
    # The gap takes a solve of its own, and says little of a policy that is not a free table.
    if not report.interrupted and (request.json or isinstance(after.family, Family)):
        try:
            gap = wait_for("Bounding the policy gap", lambda: result.policy_gap)
            _sources.add_gap(report, gap, f" in this configuration{model.caveat}")
        except KeyboardInterrupt:
            report.interrupted = True
    report.record(constants=None)
    if result.reason == "the bound does not apply":
        check = partial(bound, cb.evaluate(after.mdp, after.pair), after.pair)
        certificate = wait_for("Checking the hypothesis", check)
        report.record(constants=_sources.hypothesis_constants(certificate))
        if cause := _sources.why_inapplicable(certificate):
            report.paragraph(cause)
    _decision.add_constraints(report, result)
    changed = _changes.add_changes(report, before, after, result)
    _add_files(report, after, config_changed="config" in changed)
    return report


def _on_simulator(request: Request) -> Report:
    problem, key = _sources.built_in(request), jax.random.key(request.seed or 0)
    report = _sources.begin_report(request, "simulator", problem)
    search = partial(cb.continuous.improve, problem.system, problem.params, key)
    result = _make_updates(report, search, problem.params)
    _add_updates(report, result, None)
    _changes.add_parameters(report, problem.params, result.params)
    return report


def _make_updates(report: Report, search: Callable[..., Improvement], params: dict) -> Improvement:
    """Runs the search and shows its progress. Ctrl-C gives the result so far."""
    request = report.request
    options: dict[str, Any] = {"trainable": _trainable(params, request.change)}
    if request.max_updates is not None:
        options["max_updates"] = request.max_updates
    latest: deque[Improvement] = deque(maxlen=1)
    abandoned = threading.Event()

    def follow(result: Improvement) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt
        latest.append(result)
        reached = f"{report.total} {report.amount(result.returns[-1])}"
        if updates := len(result.certified):
            word, gains = _claims(result)
            print_notice(f"update {updates}: {reached}, {word} {report.gain} {down(gains[-1])}")
        else:
            print_notice(f"start: {reached}")

    def run() -> None:
        # Not returned: to wait for all of its arrays would work out the policy gap.
        latest.append(search(callback=follow, **options))

    try:
        wait_for("Searching. The first update also compiles; Ctrl-C keeps what is certified.", run)
    except KeyboardInterrupt:
        abandoned.set()
        if not latest:
            raise
        report.interrupted = True
    return latest[0]


def _claims(result: Improvement) -> tuple[str, list[float]]:
    """The lower end of each update's gain, and the word for it: only a guarantee is certified."""
    if is_guaranteed(result.basis):
        return "certified", result.certified.tolist()
    return "claimed", [float(certificate.lower) for certificate in result.certificates]


def _trainable(params: dict, change: Side) -> dict[str, bool] | None:
    if change is Side.both:
        return None
    # Whatever is not the configuration belongs to the policy.
    trainable = {key: (key == "config") == (change is Side.config) for key in params}
    if not any(trainable.values()):
        hint = " Give several tables or environments to choose among." * (change is Side.config)
        raise ValueError(f"--change {change}: this problem has no {change} to change.{hint}")
    return trainable


def _add_updates(report: Report, result: Improvement, model: Model | None) -> None:
    """With no model, the returns were sampled."""
    total, gain = report.total, report.gain
    caveat = " (estimated)" if model is None else model.caveat
    first, last = result.returns[0], result.returns[-1]
    report.fact(f"Starting {total}", report.amount(first) + caveat, returns=result.returns)
    report.fact(f"Final {total}", report.amount(last) + caveat, gain=last - first)
    scope = f"({basis_in_words(result.basis)})"
    if model is None:
        label, text = f"Estimated {gain}", nearest(last - first)
    elif model.error is None:
        label, text = f"True {gain}", nearest(last - first)
    else:
        label, text = gain.capitalize(), nearest(last - first) + caveat
        scope = "in every world within the error"
    word, gains = _claims(result)
    report.uncertified = not (gains and is_guaranteed(result.basis))
    whole = math.fsum(gains)
    report.record(certified=None, certified_gain=None)
    report.record(**{word: gains, f"{word}_gain": whole})
    report.fact(f"{word.capitalize()} {gain}", f"{down(whole)} {scope}")
    report.fact(label, text, basis=result.basis)
    report.fact("Updates", str(len(gains)))
    reason = "interrupted" if report.interrupted else result.reason
    stops = _STOPS_ON_A_SIMULATOR if model is None else _STOPS
    report.fact("Stopped", stops.get(reason, reason).format(gain=gain, word=word), reason=reason)
    report.record(policy_gap=None, refused=None, samples_needed=result.samples_needed)
    if (refused := result.refused) is not None:
        text = f"a {gain} {from_to(refused)}"
        if result.samples_needed is not None:
            text += f", which would take about {result.samples_needed:,} samples"
        report.fact("Refused", text, refused=[refused.lower, refused.upper])
    report.picture(
        (7, 4), lambda ax: cb.plot.returns(result, ax=ax, costs=report.costs).set_ylabel(total)
    )


def _add_files(report: Report, problem: Problem, *, config_changed: bool) -> None:
    request = report.request
    caveats = []
    if config_changed:
        caveats.append(
            f"the configuration changed, so {request.output} alone does not reproduce the gain. "
            f"--save keeps the whole result, for certify --saved {request.save or 'FILE.npz'}."
        )

    def write_policy(path: Path) -> None:
        cb.io.write_policy(path, problem, problem.pair.policy)

    report.policy_file(request.save, lambda path: cb.io.save(path, _as_tables(problem)))
    report.policy_file(request.output, write_policy, *caveats)


def _as_tables(problem: Problem) -> Problem:
    """A file holds no code, so such a family becomes a table, with the configuration fixed."""
    if isinstance(problem.family, Family):
        return problem
    family, params = tabular(problem.mdp, problem.pair, change="policy")
    return Problem(problem.mdp, family, params, problem.state_labels, problem.action_labels)


def _from_log(request: Request) -> Report:
    if request.train_rows == 0:
        raise ValueError("--train-rows must be at least 1, since the policy is chosen on them.")
    question = wait_for("Loading", lambda: _logs.load_question(request))
    log = question.log
    if request.config is not None:
        _logs.check_config("--config", request.config, log)
    arguments = question._asdict() | {"train_rows": request.train_rows, "config": request.config}
    found = wait_with_progress("Improving", partial(cb.logs.improve, **arguments))
    certificate, word = found.certificate, verdict(found.certificate)

    report = _sources.begin_report(request, "log", log)
    report.fact("Chosen on", f"the first {found.train_rows:,} rows")
    report.fact("Judged on", f"the other {len(log) - found.train_rows:,}")
    report.fact(report.gain.capitalize(), from_to(certificate))
    report.fact("Verdict", _VERDICTS[word], verdict=word)
    report.record(lower=certificate.lower, upper=certificate.upper, weights={})
    report.uncertified = word != "better"
    # The file does not say in which configuration the policy was judged.
    caveats = []
    if log.configs > 1:
        config = log.config_labels[found.config.argmax()]
        weights = dict(zip(log.config_labels, found.config, strict=True))
        report.fact("Configuration", config, weights=weights)
        caveats.append(f"{request.output} was judged only under this configuration: {config}.")
    assumed = []
    if request.train_rows is not None:
        assumed.append("--train-rows was fixed before the log's length was known")
    _logs.add_basis(report, question, found.train_rows, 1, *assumed)
    _changes.add_logged_changes(report, log, question.current, found.policy, found.train_rows)
    arguments |= {"policy": found.policy, "config": found.config, "train_rows": found.train_rows}
    _logs.add_diagnosis(report, "The policy", found.diagnosis, arguments)

    report.policy_file(
        request.output, lambda path: cb.io.write_policy(path, log, found.policy), *caveats
    )
    judged = {"certified" if word == "better" else "not certified": certificate}
    report.picture(
        (11, 3.8),
        lambda ax: cb.plot.intervals(judged, ax, report.gain),
        lambda ax: cb.plot.log_policy(log, found.policy, ax),
    )
    return report


def _from_features(request: Request) -> Report:
    report, found, write = _features.fit_policy(request)
    certificate, word = found.certificate, verdict(found.certificate)
    report.fact(report.gain.capitalize(), from_to(certificate))
    report.fact("Verdict", _VERDICTS[word], verdict=word)
    report.record(lower=certificate.lower, upper=certificate.upper)
    _features.add_diagnosis(report, "The policy", found.diagnosis)
    report.uncertified = word != "better"
    report.policy_file(request.output, write)
    judged = {"not certified" if report.uncertified else "certified": certificate}
    report.picture((7, 2), lambda ax: cb.plot.intervals(judged, ax, report.gain))
    return report

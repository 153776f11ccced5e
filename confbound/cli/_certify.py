"""`confbound certify`: an interval and a verdict for each candidate."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import confbound as cb
from confbound.cli import _features, _logs, _sources
from confbound.cli._model_error import Worlds
from confbound.cli._report import Report, down, nearest, up, verdict
from confbound.cli._request import Request, amounts_by_name
from confbound.cli._sources import Model, Source
from confbound.cli._terminal import wait_for, wait_with_progress
from confbound.numerics import Certificate


class _Judged(NamedTuple):
    """A candidate's certificate, and whatever else its source can say about it."""

    name: str
    certificate: Certificate
    findings: Report


def report(request: Request) -> Report:
    source = _sources.source_of(request)
    judge = {"log": _by_replay, "decisions": _by_weights}.get(source)
    report, judged = judge(request) if judge else _in_model(request, source)
    judged.sort(key=lambda each: -float(each.certificate.lower))
    report.uncertified = all(verdict(each.certificate) != "better" for each in judged)
    entries, rows = [], []
    for name, certificate, findings in judged:
        lower, upper, word = certificate.lower, certificate.upper, verdict(certificate)
        entry = {"name": name, "lower": lower, "upper": upper, "verdict": word, **findings.values}
        price = [nearest(entry["cost"])] if "cost" in entry else []
        entries.append(entry)
        rows.append([name, *price, down(lower), up(upper), word])
    gain = [">Cost", f">Net {report.gain} from"]
    if source in _sources.LOGS:
        gain = [f">{report.gain.capitalize()} from"]
    report.table(["Candidate", *gain, ">to", "Verdict"], rows, candidates=entries)
    report.blocks += [block for each in judged for block in each.findings.blocks]
    if not report.files:
        ranked = {each.name: each.certificate for each in judged}
        size = 7, 1.5 + 0.4 * len(ranked)
        report.picture(size, lambda ax: cb.plot.intervals(ranked, ax, report.gain))
    return report


def _in_model(request: Request, source: Source) -> tuple[Report, list[_Judged]]:
    model = _sources.load_model(request, source)
    problem, error = model.problem, model.error
    bound = _sources.chosen_bound(request, error)
    alternatives = wait_for("Loading", lambda: _alternatives(request, model))
    current = wait_for("Evaluating", lambda: cb.evaluate(problem.mdp, problem.pair))
    certificates = wait_for("Certifying", lambda: cb.compare(current, alternatives, bound=bound))

    report = _sources.begin_report(request, source, problem)
    report.fact(f"Current {report.total}", report.amount(current.expected_return) + model.caveat)
    report.record(**{"return": current.expected_return})
    _sources.add_bound(report, error, certificates[alternatives[0].name].basis)
    worlds = None if error is None else Worlds(error, problem, current)
    judged = []
    for name, pair, *_ in alternatives:
        certificate, findings = certificates[name], Report(request, report.costs)
        cause = _sources.why_inapplicable(certificate)
        constants = _sources.hypothesis_constants(certificate)
        findings.record(cost=certificate.details["cost"], constants=constants, cause=cause)
        if cause is not None:
            findings.paragraph(f"{name}: {cause}")
        if worlds is not None:
            search = partial(worlds.search, findings, name, pair, certificate)
            wait_for("Searching the worlds", search)
        judged.append(_Judged(name, certificate, findings))
    if worlds is not None:
        report.picture((8, 4.5), partial(worlds.draw, report, alternatives))
    return report, judged


def _alternatives(request: Request, model: Model) -> list[cb.Alternative]:
    if not (pairs := _sources.read_candidates(request, model.problem)):
        raise ValueError("Give at least one candidate, with --policy, --config or --saved.")
    once = amounts_by_name("--cost", request.cost, pairs)
    each_step = amounts_by_name("--step-cost", request.step_cost, pairs)
    if model.problem.mdp.average and any(once.values()):
        raise ValueError(
            "--cost cannot be used here: one payment changes no average. Give a --step-cost."
        )
    can_end = model.problem.mdp.terminal is not None
    if can_end and model.error is not None and any(each_step.values()):
        raise ValueError(
            "--step-cost cannot be used here: what it adds up to depends on how long episodes "
            "last, and the model may be wrong about that. Take it out of the rewards."
        )
    return [cb.Alternative(name, pair, once[name], each_step[name]) for name, pair in pairs.items()]


def _by_replay(request: Request) -> tuple[Report, list[_Judged]]:
    if not request.policy and not (request.configs and request.current_policy):
        raise ValueError(
            "Give at least one candidate: --policy, or --config together with --current-policy."
        )
    question = wait_for("Loading", lambda: _logs.load_question(request))
    log, train_rows = question.log, request.train_rows or 0
    candidates = wait_for("Loading", lambda: _sources.once_each(_logged(request, log)))

    report = _sources.begin_report(request, "log", log)
    skipped = f", after skipping {train_rows:,}" if train_rows else ""
    report.fact("Judged on", f"{len(log) - train_rows:,} rows{skipped}")
    unbiased = "no candidate was chosen with the help of the rows that judge it"
    _logs.add_basis(report, question, train_rows, len(candidates), unbiased)
    # Each takes an equal share of the chance to be wrong, so that the best can be picked.
    shared = question._replace(confidence=1 - (1 - question.confidence) / len(candidates))
    judged = []
    for name, candidate in candidates.items():
        arguments = shared._asdict() | candidate | {"train_rows": train_rows}
        diagnosis = wait_with_progress(f"Certifying {name}", partial(cb.logs.diagnose, **arguments))
        findings = Report(request, report.costs)
        findings.record(config=candidate["config"])
        _logs.add_diagnosis(findings, name, diagnosis, arguments)
        judged.append(_Judged(name, diagnosis.certificate, findings))
    return report, judged


def _by_weights(request: Request) -> tuple[Report, list[_Judged]]:
    report, diagnoses = _features.judge_candidates(request)
    judged = []
    for name, diagnosis in diagnoses.items():
        findings = Report(request, report.costs)
        _features.add_diagnosis(findings, name, diagnosis)
        judged.append(_Judged(name, diagnosis.certificate, findings))
    return report, judged


def _logged(request: Request, log: "cb.logs.Log") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each policy in each configuration. Where either is not given, it is the current one."""
    for path in request.policy or [str(request.current_policy)]:
        policy = cb.io.read_policy(path, log)
        for config in request.configs or [request.current_config]:
            _logs.check_config("--config", config, log)
            yield _sources.with_config(path, config), {"policy": policy, "config": config}

"""From PROBLEM to a log, and what `certify` and `improve` both say of a policy that it judges."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import confbound as cb
from confbound.cli._report import Report, basis_in_words, from_to, nearest, verdict
from confbound.cli._request import DEFAULT_CONFIDENCE, Request
from confbound.cli._sources import with_config
from confbound.cli._terminal import wait_with_progress
from confbound.steps import ASSUMPTIONS

ASSUMED_OF_ANY_LOG = (
    "the state is Markov, with nothing unlogged that drove both action and outcome; the rows are "
    "in time order, with none left out for their outcome"
)


class Question(NamedTuple):
    """What every candidate is judged by. The fields are keyword arguments of `logs.certify`."""

    log: cb.logs.Log
    key: jax.Array
    discount: float
    return_range: tuple[float, float]
    confidence: float
    current: np.ndarray | None
    current_config: str | None
    initial: np.ndarray | None


class Rows(NamedTuple):
    """What a log of either kind says of each row."""

    episode: np.ndarray
    step: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    costs: bool


def before_reading(request: Request) -> None:
    if request.discount is not None and not 0 <= request.discount <= 1:
        raise ValueError(f"--discount must be from 0 to 1, not {request.discount}.")


def load_log(request: Request) -> cb.logs.Log:
    before_reading(request)
    return cb.io.read_log(request.title, columns=request.columns, **request.declarations)


def checked_confidence(request: Request) -> float:
    confidence = DEFAULT_CONFIDENCE if request.confidence is None else request.confidence
    if not 0 < confidence < 1:
        raise ValueError(f"--confidence must lie between 0 and 1, as 0.95 does, not {confidence}.")
    return confidence


def load_question(request: Request) -> Question:
    confidence = checked_confidence(request)
    log, discount, current = load_log(request), request.required_discount(), request.current_policy
    return_range = checked_range(request, log, discount)
    if (request.train_rows or 0) >= len(log):
        raise ValueError(f"--train-rows must leave some of the log's {len(log):,} rows.")
    # A policy may name actions that the log never shows.
    policies = [path for path in (*(request.policy or []), current) if path is not None]
    log = cb.io.with_labels_of(log, policies, request.initial)
    if current is None:
        why = "without --current-policy, the gain is over whatever produced the log"
        request.refuse("--current-config", why)
    else:
        check_config("--current-config", request.current_config, log)
    return Question(
        log=log,
        key=jax.random.key(request.seed or 0),
        discount=discount,
        return_range=return_range,
        confidence=confidence,
        current=None if current is None else cb.io.read_policy(current, log),
        current_config=request.current_config,
        initial=_initial(request, log),
    )


def check_config(flag: str, name: str | None, log: cb.logs.Log) -> None:
    """Only a log of one configuration needs no name."""
    known = cb.io.listing(log.config_labels)
    if name is None and log.configs > 1:
        raise ValueError(f"The log has several configurations. Give {flag} one of {known}.")
    if name is not None and name not in log.config_labels:
        having = f"it has {known}" if log.configs > 1 else "it has only one, so leave this out"
        raise ValueError(f"{flag} {name}: the log has no such configuration; {having}.")


def checked_range(
    request: Request, log: Rows | cb.logs.Log, discount: float
) -> tuple[float, float]:
    """Costs have a flag of their own, so that no range is ever read with the wrong sign."""
    if log.costs:
        request.refuse("--return-range", "the log has costs, so give --cost-range LO HI in those")
        flag, given, verb = "--cost-range", request.cost_range, "cost"
    else:
        request.refuse(
            "--cost-range",
            "the log has rewards, so give --return-range LO HI in those, or name its costs with "
            "--column cost=HEADING",
        )
        flag, given, verb = "--return-range", request.return_range, "earn"
    if given is None:
        observed = returns_to_go(log, discount)
        span = Report(request, log.costs).span(observed.min(), observed.max())
        raise ValueError(
            f"A log needs {flag} LO HI: the least and the most that any episode could {verb}, "
            "discounted, from any of its steps on. Where the data run out, the certificate "
            "assumes the worst of that range. Take it from what is possible, which may be more "
            f"than the log shows: there, it runs from {span}."
        )
    least, most = given
    if not -math.inf < least < most < math.inf:
        raise ValueError(f"{flag} must be two finite numbers, the lower first, not {least} {most}.")
    return (-most, 0 - least) if log.costs else given


def _initial(request: Request, log: cb.logs.Log) -> np.ndarray | None:
    if request.initial is not None:
        return cb.io.start_distribution(request.initial, log.state_labels, log.states)
    if log.episodes == 1:
        raise ValueError(
            f"{request.title} is one trajectory, which says nothing of where episodes start. Give "
            "--initial a table with the columns state and probability."
        )
    return None


def returns_to_go(log: Rows | cb.logs.Log, discount: float) -> np.ndarray:
    """For each row, the discounted sum of the rewards from there to its episode's last row."""
    order = np.argsort(log.episode, kind="stable")
    episode = log.episode[order]
    sums = log.reward[order]
    # Each pass doubles the number of rewards that a sum covers.
    span = 1
    while span <= log.step.max():
        same_episode = episode[span:] == episode[:-span]
        sums[:-span] += discount**span * np.where(same_episode, sums[span:], 0)
        span *= 2
    result = np.empty_like(sums)
    result[order] = sums
    return result


def add_basis(
    report: Report, question: Question, train_rows: int, intervals: int, *assumed: str
) -> None:
    """What the intervals rest on."""
    request = report.request
    basis = basis_in_words("statistical", question.confidence, intervals)
    report.fact("Basis", basis, basis="statistical", confidence=question.confidence)
    assumptions = "; ".join(
        [ASSUMED_OF_ANY_LOG, *_assumptions(report, question), *assumed, *declared(request)]
    )
    report.fact("Assumes", assumptions, assumptions=assumptions)
    report.record(
        rows=len(question.log),
        train_rows=train_rows,
        discount=question.discount,
        return_range=question.return_range,
        current=None if request.current_policy is None else str(request.current_policy),
        current_config=question.current_config,
    )


def declared(request: Request) -> list[str]:
    """What the user has vouched for, and no check has looked at."""
    ignored, assumed = request.declarations["ignore"], request.declarations["assume"]
    harmless = [f"the column {heading!r} is harmless" for heading in ignored]
    return [f"as you declared, {x}" for x in (*harmless, *map(ASSUMPTIONS.get, assumed))]


def _assumptions(report: Report, question: Question) -> list[str]:
    request = report.request
    least, most = request.cost_range or question.return_range
    if request.current_policy is not None:
        current = with_config(str(request.current_policy), request.current_config)
    elif request.initial is None:
        current = "whatever produced the log, in episodes that are independent and alike"
    else:
        current = "whatever produced the log, which was one fixed Markov policy"
    starts = f"as {request.initial} says" if request.initial else "as in the log, independently"
    return [
        f"every {report.total}, from any step on, is from {least:.15g} to {most:.15g}",
        f"episodes start {starts}",
        f'"current" is {current}',
    ]


def add_diagnosis(
    report: Report, name: str, diagnosis: cb.logs.ReplayDiagnosis, arguments: dict[str, Any]
) -> None:
    """The bootstrap if it was asked for, and what would settle an undecided policy.

    `arguments` are those of `logs.certify` for this policy.
    """
    log = arguments["log"]
    scarce = [place._asdict() for place in diagnosis.scarce]
    report.record(
        fitted_gain=diagnosis.estimate,
        rows_needed=diagnosis.rows_needed,
        scarce=scarce,
        estimate=None,
    )
    if report.request.estimate:
        bootstrap = partial(cb.logs.estimate, **arguments)
        estimate = wait_with_progress(f"{name}, by bootstrap", bootstrap)
        report.paragraph(
            f"{name} has an estimated {report.gain} {from_to(estimate)} (bootstrap: no guarantee).",
            estimate={"lower": estimate.lower, "upper": estimate.upper},
        )
    if verdict(diagnosis.certificate) != "undecided":
        return
    remedy = "No likely number of rows like these would settle it."
    if (needed := diagnosis.rows_needed) is not None:
        remedy = f"About {needed:,} rows in all would settle it; there are {len(log):,}."
    if scarce:
        remedy += " The data ran out here:"
    report.paragraph(
        f"{name} is undecided. A model fitted to the rows puts its {report.gain} at "
        f"{nearest(diagnosis.estimate)}, with no guarantee. {remedy}"
    )
    keys = ["side", "state", "action", "config"] if log.configs > 1 else ["side", "state", "action"]
    rows = []
    for place in scarce:
        labels = ["(as logged)" if place[key] is None else place[key] for key in keys]
        rows.append([*labels, f"{place['rows']:,}", f"{place['share']:.1%}"])
    report.table([*map(str.capitalize, keys), ">Rows", ">Episodes stuck"], rows)

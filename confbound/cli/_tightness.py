"""`confbound tightness`: every bound against the true gain, along one step."""

import math
import warnings
from functools import partial
from typing import Any

import equinox as eqx
import jax

import confbound as cb
from confbound.bounds import Bound
from confbound.cli import _sources
from confbound.cli._report import Report, basis_in_words, down, nearest
from confbound.cli._request import Request
from confbound.cli._terminal import wait_for
from confbound.model import Pair, Problem
from confbound.study import ALL_BOUNDS, Tightness, tightness
from confbound.values import Evaluation, evaluate

# The text shows one size for each power of ten. JSON and the picture have them all.
_SHOWN = slice(None, None, 4)


def report(request: Request) -> Report:
    source = _sources.source_of(request)
    if source in (*_sources.LOGS, "counts", "limits"):
        what = "is a log" if source in _sources.LOGS else f"has {source}, so it is no one model"
        raise ValueError(f"{request.title} {what}, and only a model gives the true gain.")
    if source == "simulator":
        return _on_simulator(request)
    problem = _sources.load_model(request, source).problem
    current = wait_for("Evaluating", lambda: evaluate(problem.mdp, problem.pair))
    goal, candidate = wait_for("Finding the step", lambda: _step(request, problem))
    bounds = {str(name): _sources.named_bound(name) for name in request.bounds or []}
    study = wait_for(
        "Compiling and running the bounds",
        lambda: tightness(current, candidate, bounds=bounds or _fitting(current, candidate)),
    )
    report = _sources.begin_report(request, source, problem)
    report.fact("Step", goal)
    _add_study(report, study)
    return report


def _on_simulator(request: Request) -> Report:
    if request.bounds:
        raise ValueError("--bound cannot be used here: it is for finite problems.")
    if request.configs:
        raise ValueError("--config cannot be used here: no table fits a continuous problem.")
    problem = _sources.built_in(request)
    search_key, key = jax.random.split(jax.random.key(request.seed or 0))
    search = partial(cb.continuous.improve, problem.system, problem.params, search_key)
    result = wait_for("Finding the step", lambda: search(max_updates=1))
    study = wait_for("Sampling the bounds", lambda: tightness(problem, result.params, key=key))
    report = _sources.begin_report(request, "simulator", problem)
    report.fact("Step", "the first update of improve")
    _add_study(report, study)
    return report


def _step(request: Request, problem: Problem) -> tuple[str, Pair]:
    pairs = _sources.read_candidates(request, problem)
    if len(pairs) > 1:
        raise ValueError(f"tightness follows one step, but there are {len(pairs)} candidates.")
    if pairs:
        name, pair = pairs.popitem()
        return f"to {name}", pair
    result = cb.improve(problem.mdp, problem.family, problem.params, max_updates=1)
    if not len(result.certified):
        raise ValueError(
            "No update improves this problem, so there is no step to follow. "
            "Give one with --policy, --config or --saved."
        )
    return "the first update of improve", problem.family(result.params)


def _fitting(current: Evaluation, candidate: Pair) -> dict[str, Bound]:
    """A bound refuses a model that is too large for it as soon as it is traced."""
    fitting = {}
    for python_name, bound in ALL_BOUNDS.items():
        name = python_name.replace("_", "-")
        if current.mdp.average and not name.startswith("certify"):
            continue
        try:
            eqx.filter_eval_shape(bound, current, candidate)
            fitting[name] = bound
        except ValueError as refusal:
            warnings.warn(f"{name} is left out. {refusal}", stacklevel=1)
    return fitting


def _add_study(report: Report, study: Tightness) -> None:
    kind = "true" if study.error is None else "simulated"
    rows = [[f"{kind} {report.gain}", *map(nearest, study.improvement.tolist()[_SHOWN])]]
    note = "Each row after the first is a lower bound. A dash means that it does not apply."
    claims = {}
    for name, claim in study.certificates.items():
        claims[name] = {"basis": claim.basis, "lower": claim.lower, "upper": claim.upper}
        lower = claim.lower.tolist()[_SHOWN]
        rows.append([name, *(down(x) if math.isfinite(x) else "-" for x in lower)])
        if claim.basis != "proved":
            note += f" {name} is {basis_in_words(claim.basis)}."
    headings = ["Fraction of the step", *(f">{size:g}" for size in study.sizes.tolist()[_SHOWN])]
    report.table(headings, rows, sizes=study.sizes, gain=study.improvement, bounds=claims)
    report.paragraph(note)

    def without_legend(ax: Any) -> None:
        cb.plot.tightness(study, ax=ax, costs=report.costs).legend([]).remove()
        ax.set_ylabel(ax.get_ylabel() + report.unit)

    report.picture(
        (13, 4.5), without_legend, lambda ax: cb.plot.gaps(study, ax=ax, costs=report.costs)
    )

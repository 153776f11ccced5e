"""`confbound improve` on a finite model: certified updates, until none is left."""

from functools import partial
from pathlib import Path

import equinox as eqx

import confbound as cb
from confbound.cli._models._bounds import (
    add_bound,
    chosen_bound,
    hypothesis_constants,
    why_inapplicable,
)
from confbound.cli._models._decision import (
    add_constraints,
    broken_constraint_error,
    search_options,
    with_allowed_actions,
)
from confbound.cli._models._loaded import LoadedModel, add_gap
from confbound.cli._report import Report
from confbound.cli._sections._changes import add_changes
from confbound.cli._sections._updates import add_updates, make_updates
from confbound.cli._terminal import wait_for
from confbound.families import Family, tabular
from confbound.model import Problem
from confbound.optimize import BrokenConstraint, improve


def improve_on_model(report: Report, model: LoadedModel) -> None:
    """Makes certified updates, reports what they changed, and schedules the files to write."""
    request = report.request
    bound = chosen_bound(request, model.error)
    before = wait_for("Loading", lambda: with_allowed_actions(request, model.problem))
    options = wait_for("Loading", lambda: search_options(request, before))
    search = partial(improve, before.mdp, before.family, before.params, bound=bound, **options)
    try:
        result = make_updates(report, search, before.params)
    except BrokenConstraint as broken:
        raise broken_constraint_error(request, broken) from None
    after = eqx.tree_at(lambda problem: problem.params, before, result.params)

    add_bound(report, model.error, result.basis)
    if request.cost or request.step_cost:
        report.fact("Prices", f"included in each {report.total} and {report.gain} below")
    add_updates(report, result, model)
    # The policy gap takes a solve of its own, and says little of a policy that is not a free table.
    if not report.interrupted and (request.json or isinstance(after.family, Family)):
        try:
            gap = wait_for("Bounding the policy gap", lambda: result.policy_gap)
            add_gap(report, gap, f" in this configuration{model.caveat}")
        except KeyboardInterrupt:
            report.interrupted = True
    report.record(constants=None)
    if result.reason == "the bound does not apply":
        # A step of length zero shows whether the bound's hypothesis fails where the run stopped.
        check = partial(bound, cb.evaluate(after.mdp, after.pair), after.pair)
        certificate = wait_for("Checking the hypothesis", check)
        report.record(constants=hypothesis_constants(certificate))
        if cause := why_inapplicable(certificate):
            report.paragraph(cause)
    add_constraints(report, result)
    changed = add_changes(report, before, after, result)
    _add_files(report, after, config_changed="config" in changed)


def _add_files(report: Report, problem: Problem, *, config_changed: bool) -> None:
    """Schedules --save and --output, with a warning if the policy alone is not the whole result."""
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
    """Returns a problem that can be saved.

    A file holds no code, so a family that is a Python function becomes a tabular policy, with its
    present configuration fixed.
    """
    if isinstance(problem.family, Family):
        return problem
    family, params = tabular(problem.mdp, problem.pair, change="policy")
    return Problem(problem.mdp, family, params, problem.state_labels, problem.action_labels)

"""Where the next update comes from: a plan if one can be made, and else gradients."""

import functools

import equinox as eqx
import jax.numpy as jnp

from confbound.bounds import Bound, certify
from confbound.families import Family
from confbound.model import check_pair
from confbound.numerics import Basis, Certificate
from confbound.optimize._ascent import Ascent
from confbound.optimize._improvement import Reason
from confbound.optimize._limits import is_trained
from confbound.optimize._planner import Planner
from confbound.optimize._steps import Iterate, Judge, Step
from confbound.optimize._update import keeps_config, update
from confbound.values import Evaluation, reconfigured


class Search:
    """The search for updates in one run of `improve`."""

    def __init__(self, judge: Judge, ascent: Ascent, start: Iterate) -> None:
        evaluation = start.evaluation
        outline = _outline(judge.bound, evaluation)
        self.basis: Basis = outline.basis
        self.is_robust = outline.about == "worlds"
        self._start = start
        self._judge = judge
        self._ascent = ascent
        self._discrete = judge.limits is not None and judge.limits.discrete
        self._planner = None
        if isinstance(judge.family, Family) and judge.limits is not None:
            # A plan is the best for the model, so a robust bound has one only if it must.
            is_priced = judge.requirements.cost_function is not None and not self.is_robust
            # The default bound certifies any step in full, so the best policy is one update away.
            is_solvable = judge.bound is certify and ascent.project is None
            is_solvable &= not is_trained("config", start.params, ascent)
            if self._discrete or judge.requirements.problems or is_priced or is_solvable:
                self._planner = Planner(judge, judge.family, judge.limits, ascent, start)

    def step(self, current: Iterate, negligible: float) -> Step | Reason:
        """A step that the bound certifies and the judge admits, or else why there is none."""
        start_config = self._start.evaluation.pair.config
        current = current._replace(evaluation=reconfigured(current.evaluation, start_config))
        if self._planner is None:
            return self._by_gradients(current, negligible)
        if step := self._planner.step(current, negligible):
            return step
        if self._planner.settled and not self.is_robust:
            return "converged"
        if not self._discrete:
            found = self._by_gradients(current, negligible)
            # A plan's clean policy is worth more than a negligible gain.
            is_negligible = isinstance(found, Step) and found.certificate.lower <= negligible
            return "converged" if is_negligible else found
        standing_still = self._judge.bound(current.evaluation, current.evaluation.pair)
        return "converged" if standing_still.applies else "the bound does not apply"

    @functools.cached_property
    def _config_is_fixed(self) -> bool:
        return keeps_config(self._start.evaluation, self._judge.family, self._start.params)

    def _by_gradients(self, current: Iterate, negligible: float) -> Step | Reason:
        judge = self._judge
        params, certificate = update(
            current.evaluation,
            judge.family,
            current.params,
            judge.bound,
            self._ascent,
            judge.requirements,
            jnp.asarray(negligible, current.evaluation.v.dtype),
            self._config_is_fixed,
        )
        if not certificate.applies:
            return "the bound does not apply"
        if not certificate.improves:
            return "converged"
        reached = judge.at(params)
        if not reached.evaluation.valid:
            check_pair(reached.evaluation.mdp, reached.evaluation.pair)
            return "the bound was wrong"
        return Step(reached, certificate) if judge.admits(reached) else "converged"


def _outline(bound: Bound, start: Evaluation) -> Certificate:
    """A certificate that shows what kind the bound gives. Tracing `certify` for it is slow."""
    if bound is certify:
        return Certificate(0.0, 0.0, basis="proved")
    return eqx.filter_eval_shape(bound, start, start.pair)

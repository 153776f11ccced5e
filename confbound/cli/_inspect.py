"""`confbound inspect`: what a model is, or what a log or a table of counts covers."""

import warnings
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import numpy as np

import confbound as cb
from confbound.cli import _features
from confbound.cli._logs import ASSUMED_OF_ANY_LOG, Rows, load_log, returns_to_go
from confbound.cli._report import Panel, Report, basis_in_words, nearest, up
from confbound.cli._request import Request
from confbound.cli._sources import (
    LOGS,
    Model,
    add_gap,
    begin_report,
    built_in,
    load_model,
    mixture_weights,
    source_of,
)
from confbound.cli._terminal import wait_for
from confbound.lipschitz import contraction_margin
from confbound.model import LongRun, live_states
from confbound.numerics import violated_names
from confbound.optimize import policy_gap
from confbound.values import Evaluation, baseline_of, evaluate

_SYMBOLS = {"reward": "L_r", "policy": "L_pi", "config": "L_p", "kernel": "ell"}
# The library would go on for hours before it refuses, which is no use for a first look.
_MOST_SLOPES = 2**25
_MOST_PAIRS = 10


def report(request: Request) -> Report:
    source = source_of(request)
    if source in LOGS:
        request.refuse("--current-policy --initial", "of a log, inspect shows only what happened")
        return _of_states(request) if source == "log" else _of_features(request)
    if source == "simulator":
        return _on_simulator(request)
    loaded = request
    if source == "counts":
        # The frequencies do not depend on what is unlisted, nor the counts on the discount.
        loaded = replace(request, unlisted="impossible", discount=request.discount or 0.0)
    model = load_model(loaded, source)
    report = begin_report(request, source, model.problem)
    _add_size(report, model.problem)
    if request.discount is not None or request.average or source != "counts":
        _add_model(report, model)
    else:
        report.picture((6, 3.8), lambda ax: cb.plot.coverage(model.problem, model.counts, ax))
    if model.counts is not None:
        counts, mdp = model.counts.astype(int), model.problem.mdp
        total = counts.sum()
        report.fact("Counted", f"{total:,} transitions", rows=total)
        matters = np.asarray(mdp.available) & np.asarray(live_states(mdp))[:, None]
        _add_coverage(report, model.problem, counts, matters)
    return report


def _on_simulator(request: Request) -> Report:
    problem, key = built_in(request), jax.random.key(request.seed or 0)
    system, params = problem.system, problem.params
    start = wait_for(
        "Simulating", lambda: cb.continuous.improve(system, params, key, max_updates=0)
    )
    standing = system, params, params, key
    terms = wait_for("Sampling the slopes", lambda: cb.continuous.terms(*standing))
    split = wait_for("Sampling the policy's", lambda: cb.continuous.decoupled(*standing))
    states = np.asarray(terms.states)

    report = begin_report(request, "simulator", problem)
    report.fact("State", f"{states.shape[1]}-dimensional", dimensions=states.shape[1])
    report.fact("Discount", f"{system.discount:g}", discount=system.discount)
    report.fact("Return", f"about {nearest(start.returns[0])}", **{"return": start.returns[0]})
    report.fact("Paired episodes", basis_in_words(start.basis), basis=start.basis)
    slopes = {
        "policy": split.details["L_pi_new"],
        "config": split.details["L_p_new"],
        "kernel": terms.kernel_lipschitz,
    }
    for name, slope in slopes.items():
        report.fact(f"{_SYMBOLS[name]} ({name})", f"about {nearest(slope)}", lipschitz=slopes)
    failures = {
        "6.2": [name for name, fails in terms.violated.items() if fails],
        "6.3": violated_names(split),
    }
    for number, names in failures.items():
        verdict = f"does not apply: it needs {' and '.join(names)}" if names else "applies"
        report.fact(f"Theorem {number}", verdict, violated=failures)
    report.paragraph("The slopes are the largest that were found at visited states, and no bounds.")
    report.picture((6, 3.8), partial(_draw_visits, states))
    return report


def _draw_visits(states: np.ndarray, ax: Any) -> None:
    ax.hist(states, 20, histtype="step", label=[f"s[{i}]" for i in range(states.shape[1])])
    ax.set(xlabel="value", ylabel="visited states")
    ax.legend()


def _add_size(report: Report, labelled: Any) -> None:
    states, actions = len(labelled.state_labels), len(labelled.action_labels)
    report.fact("States", f"{states:,}", states=states)
    report.fact("Actions", f"{actions:,}", actions=actions)


def _add_model(report: Report, model: Model) -> None:
    problem = model.problem
    current = wait_for("Evaluating", lambda: evaluate(problem.mdp, problem.pair))
    discount, steps = float(problem.mdp.discount), current.expected_steps
    report.fact("Discount", str(discount), discount=discount)
    report.fact("State metric", type(problem.mdp.state_metric).__name__.lower())
    report.fact(report.total.capitalize(), report.amount(current.expected_return) + model.caveat)
    report.record(**{"return": current.expected_return}, expected_steps=steps, terminal=None)
    add_gap(report, wait_for("Bounding the policy gap", lambda: policy_gap(current)), model.caveat)
    report.record(lipschitz=dict.fromkeys(_SYMBOLS), contraction=None, hypothesis_holds=None)
    if problem.mdp.average:
        _add_classes(report, current)
    elif problem.mdp.terminal is None:
        _add_constants(report, current)
    else:
        terminal = [*compress(problem.state_labels, problem.mdp.terminal.tolist())]
        report.fact("Terminal states", cb.io.listing(terminal) or "none", terminal=terminal)
        report.fact("Expected steps", nearest(steps) + (" (discounted)" if discount < 1 else ""))
        uncovered = "the paper's bounds do not cover episodes that end; the default bound does"
        report.fact("Hypothesis", uncovered)
    report.record(weights=mixture_weights(problem))
    states, actions = problem.state_labels, problem.action_labels
    report.picture(
        (13, 3.8),
        lambda ax: cb.plot.values(current, ax=ax, state_labels=states, costs=report.costs),
        lambda ax: cb.plot.occupancy(current, ax=ax, state_labels=states),
        lambda ax: cb.plot.policy(current, ax=ax, state_labels=states, action_labels=actions),
    )


def _add_classes(report: Report, current: Evaluation) -> None:
    clock = baseline_of(current).clock
    assert isinstance(clock, LongRun)
    classes = clock.outlook.classes
    count, states = len(np.unique(classes.root[classes.settled])), int(classes.settled.sum())
    text = f"{count:,} can be reached, with {states:,} of the states"
    report.fact("Closed classes", text, classes=count, recurrent_states=states)
    report.fact("Hypothesis", "the paper's bounds need a discount; the default bound does not")


def _add_constants(report: Report, current: Evaluation) -> None:
    constants = {name: _constant(name, current) for name in _SYMBOLS}
    for name, constant in constants.items():
        text = "too large to compute" if constant is None else f"at most {up(constant)}"
        report.fact(f"{_SYMBOLS[name]} ({name})", text, lipschitz=constants)
    if constants["policy"] is None or constants["config"] is None:
        report.fact("Hypothesis", "unknown; the default bound does not need it")
        return
    margin = contraction_margin(current.mdp.discount, constants["policy"], constants["config"])
    holds, contraction = float(margin) > 0, 1 - float(margin)
    product = f"discount * L_p * (1 + L_pi) = {up(contraction)}"
    text = f"fails: {product}; the default bound does not need it"
    if holds:
        text = f"holds: {product}, below 1"
    report.fact("Hypothesis", text, contraction=contraction, hypothesis_holds=holds)


def _constant(name: str, current: Evaluation) -> Any:
    """None if it is refused: the pair has been checked, so only its size can be the cause."""
    slopes = current.mdp.state_metric.pair_count * current.q.shape[1]
    why = f"It compares {slopes:.1e} pairs; see confbound.lipschitz.{name}."
    if name == "reward" or slopes <= _MOST_SLOPES:
        work = partial(getattr(cb.lipschitz, name), current.mdp, current.pair)
        try:
            return wait_for(f"Computing the Lipschitz constant of the {name}", work)
        except ValueError as refusal:
            why = str(refusal)
    warnings.warn(f"{_SYMBOLS[name]} is left out. {why}", stacklevel=1)
    return None


def _add_episodes(report: Report, log: "Rows | cb.logs.Log") -> Panel:
    """Gives the picture of their returns."""
    discount = 1.0 if report.request.discount is None else report.request.discount
    to_go = returns_to_go(log, discount)
    returns = to_go[log.step == 0]
    terminated = np.bincount(log.episode, log.terminated) > 0
    ended, cut = terminated.sum(), (~terminated).sum()
    report.fact("Rows", f"{len(to_go):,}", rows=len(to_go))
    episodes = f"{len(returns):,}: {ended:,} terminated, {cut:,} cut short"
    report.fact("Episodes", episodes, episodes=len(returns), terminated=ended, cut_short=cut)
    report.fact("Discount", str(discount), discount=discount)
    for label, key, values in (
        ("Costs" if report.costs else "Rewards", "rewards", log.reward),
        (f"Observed {report.total}s", "returns", returns),
        ("From any step on", "returns_to_go", to_go),
    ):
        ends = values.min(), values.max()
        report.fact(label, report.span(*ends), **{key: ends})
    report.fact(f"Mean {report.total}", report.amount(returns.mean()), mean_return=returns.mean())
    return lambda ax: cb.plot.episode_returns(returns, terminated, ax, costs=report.costs)


def _of_features(request: Request) -> Report:
    logged = _features.load(request)
    data, report = logged.data, _features.begin_report(request, logged)
    report.picture((6, 3.8), _add_episodes(report, _features.steps_of(data)))
    _features.add_actions(report, data)
    return report


def _of_states(request: Request) -> Report:
    log = wait_for("Loading", lambda: load_log(request))
    report = begin_report(request, "log", log)
    returns = _add_episodes(report, log)
    _add_size(report, log)
    report.fact("Certifying assumes", ASSUMED_OF_ANY_LOG, assumptions=ASSUMED_OF_ANY_LOG)
    counts = log.counts.sum(-1)
    _add_coverage(report, log, counts, counts.any(1, keepdims=True))
    by_config = zip(log.config_labels, log.counts.sum((0, 1)), strict=True)
    configs = dict(by_config) if log.configs > 1 else {}
    rows = [(name, f"{count:,}") for name, count in configs.items()]
    report.table(["Configuration", ">Rows"], rows, configs=configs)
    report.picture((11, 3.8), lambda ax: cb.plot.coverage(log, counts, ax), returns)
    return report


def _add_coverage(report: Report, labelled: Any, counts: np.ndarray, matters: np.ndarray) -> None:
    """The thinnest of the pairs that matter. Among equally thin ones, a busy state comes first."""
    visits = counts.sum(1)
    state, action = np.nonzero(np.broadcast_to(matters, counts.shape))
    rows = counts[state, action]
    seen = np.count_nonzero(rows)
    report.fact("Pairs seen", f"{seen:,} of {len(rows):,}", pairs=len(rows), pairs_seen=seen)
    thinnest = [
        {
            "state": labelled.state_labels[state[pair]],
            "action": labelled.action_labels[action[pair]],
            "rows": rows[pair],
            "state_rows": visits[state[pair]],
        }
        for pair in np.lexsort([-visits[state], rows])[:_MOST_PAIRS]
    ]
    report.paragraph("The thinnest pairs:", thinnest=thinnest)
    report.table(
        ["State", "Action", ">Rows", ">Rows in the state"],
        [(x["state"], x["action"], f"{x['rows']:,}", f"{x['state_rows']:,}") for x in thinnest],
    )

"""From PROBLEM to a model, and from the options to its candidates and its bound.

The readers and pandas are slow to import, so they are reached through `cb`, which is lazy.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

import confbound as cb
from confbound.bounds import Bound
from confbound.cli._model_error import (
    SAME_REWARD,
    ModelError,
    check_rewards_are_known,
    stated_error,
)
from confbound.cli._report import Report, basis_in_words, up
from confbound.cli._request import (
    CONTINUOUS,
    DEFAULT_CONFIDENCE,
    FINITE,
    BoundName,
    Request,
    finite_number,
)
from confbound.cli._terminal import wait_for
from confbound.families import Family, Mixture, softmax, to_logits, with_horizon
from confbound.model import Config, Pair, Problem, RepeatedReward, check_ends
from confbound.numerics import Basis, Certificate

Source = Literal[
    "built-in", "simulator", "saved", "environment", "table", "counts", "limits", "log", "decisions"
]

LOGS = "log", "decisions"
_GYM = "gym:"
_FOR_TABLES = "--discount --current-policy --initial --coordinates --weights"
_FOR_LOGS = "--return-range --cost-range --train-rows --current-config --estimate --config"
_FOR_ERRORS = "--error --unlisted --shared-error"
BY_STATE = "--allowed --deterministic --max-changes"


class Model(NamedTuple):
    """A finite problem, how wrong it may be, and the counts `[S, A]` if it was made from some."""

    problem: Problem
    error: ModelError | None = None
    counts: np.ndarray | None = None

    @property
    def caveat(self) -> str:
        """What follows a figure that need not hold in the world."""
        return "" if self.error is None else " (in the model)"


def source_of(request: Request) -> Source:
    """What PROBLEM is. It refuses the options that such a source cannot honour."""
    sources: dict[str, Source] = {}
    for name in request.problem:
        sources[name] = wait_for("Loading", partial(_source, name, request))
    for name, source in sources.items():
        if len(request.problem) > 1 and source == "log":
            raise ValueError(
                f"{name} has no probability column, so it is a log, and must be the only PROBLEM. "
                "Join several logs in time order, with a column 'config' if they differ in that."
            )
        if len(request.problem) > 1 and source == "decisions":
            raise ValueError(f"{name} is a log with features, so it must be the only PROBLEM.")
        if len(request.problem) > 1 and source in ("counts", "limits"):
            raise ValueError(f"{name} has counts or limits, so it must be the only PROBLEM.")
    if len(request.problem) > 1 and set(sources.values()) not in ({"environment"}, {"table"}):
        raise ValueError(
            "Several problems must be all tables or all gym: environments, to become "
            "alternative configurations. Give a candidate with --policy, --config or --saved."
        )
    source = sources[request.problem[0]]
    _refuse_misfits(request, source)
    return source


def _source(name: str, request: Request) -> Source:
    if name.replace("_", "-") in FINITE:
        return "built-in"
    if name.replace("_", "-") in CONTINUOUS:
        return "simulator"
    if name.startswith(_GYM):
        return "environment"
    if cb.io.ending(name) == ".npz":
        return "saved"
    if cb.io.ending(name) not in cb.io.TABLE_ENDINGS:
        raise ValueError(
            f"{name} is not a known problem. Give gym:ID, a table "
            f"({', '.join(cb.io.TABLE_ENDINGS)}), a .npz, or one of "
            f"{', '.join(FINITE + CONTINUOUS)}."
        )
    if request.features is not None or cb.io.is_decisions(name, request.columns):
        return "decisions"
    if cb.io.is_log(name, request.columns):
        return "log"
    cb.io.require_known_headings(name, request.columns)
    columns = cb.io.uncertain_columns(name, request.columns)
    return "counts" if "count" in columns else "limits" if columns else "table"


def _refuse_misfits(request: Request, source: Source) -> None:
    refuse, title = request.refuse, request.title
    if source in (*LOGS, "simulator"):
        refuse("--average", "only a finite model gives the long run")
    if request.average and request.discount != 1:
        refuse("--discount", "--average counts every step alike")
    if request.average:
        refuse("--horizon", "--average is over an endless run")
    if source == "decisions":
        refuse("--initial", "episodes start as they do in the log")
        refuse("--config --current-config", "give the configuration as a second --column action=")
        refuse("--train-rows --estimate", "it is for logs of states, and this one has features")
    else:
        refuse(
            "--features --hidden --categorical --fitted",
            f"it is for logs with features, and {title} is not one",
        )
    if source in LOGS:
        refuse(_FOR_ERRORS, "a log is judged without a model")
        refuse("--cost --step-cost", "with a log, count costs in its rewards")
        refuse("--bound --lookahead --max-updates", "a log has one bound, and gives one update")
        refuse("--coordinates", "a log needs no distances")
        refuse("--weights", "for a log, give --current-config a name")
        refuse("--horizon", "in a log, make the step part of the state")
        refuse("--saved", "a log judges policy files, from --policy")
        refuse("--save", "a log gives no model, but --output the policy")
        refuse("--change", "the policy always changes, and --config NAME fixes the configuration")
    else:
        refuse(
            _FOR_LOGS if source == "counts" else f"{_FOR_LOGS} --confidence",
            f"it is for logs, and {title} is a model. A log has a row for each step, and no "
            "column headed 'probability'",
        )
    if source not in LOGS:
        refuse("--assume", f"it is for logs, and {title} is a model")
    if source == "simulator":
        refuse(f"{_FOR_ERRORS} --horizon", "it is for finite problems")
        refuse("--bound --lookahead", "they are for finite problems, and this one is sampled")
        refuse("--policy --saved", "no file can give a candidate for a continuous problem")
        refuse("--output --save", "a continuous policy is no table, but --json has its parameters")
    if source in (*LOGS, "simulator"):
        refuse(f"--cost --step-cost --at-least --at-most {BY_STATE}", "it needs a finite model")
    else:
        refuse("--seed", "it is for logs and simulators, and a finite problem is not sampled")
    if source in ("built-in", "simulator", "saved"):
        refuse(_FOR_TABLES, f"it is for tables and environments, and {title} has its own")
    if source in ("built-in", "simulator", "saved", "environment"):
        refuse("--column" if request.configs else "--column --ignore", f"{title} is not a table")
    if source in ("counts", "limits"):
        refuse("--error", f"{title} gives its own limits")
        refuse("--weights", f"{title} is one configuration")
        refuse("--horizon", "in such a table, put the step in the state")
        refuse("--save", "the file would lose the table's limits")
    if source != "environment":
        refuse("--no-time-limit", "it is for gym: environments")
    if source != "counts":
        refuse("--unlisted", "it is for a table of counts")


def load_model(request: Request, source: Source) -> Model:
    if source == "simulator":
        raise ValueError(
            f"{request.built_in} has continuous states, so no file can give a candidate for it."
        )
    read = _with_limits if source in ("counts", "limits") else _with_probabilities
    model = wait_for("Loading", lambda: read(request, source))
    check_ends(model.problem.mdp, model.problem.pair, model.problem.state_labels)
    return model


def built_in(request: Request) -> Any:
    return getattr(cb.problems, request.title.replace("-", "_"))()


def _with_probabilities(request: Request, source: Source) -> Model:
    error = stated_error(request)
    if source == "built-in":
        problem = built_in(request)
    elif source == "saved":
        problem = cb.io.load(request.title)
    else:
        names = [name.removeprefix(_GYM) for name in request.problem]
        read_csv = partial(cb.io.read_csv, columns=request.columns, ignore=request.ignored)
        from_gymnasium = partial(cb.io.from_gymnasium, time_limit=not request.no_time_limit)
        problem = (read_csv if source == "table" else from_gymnasium)(
            names if len(names) > 1 else names[0],
            request.required_discount(),
            # With a horizon the policy may name steps, so it is read once those exist.
            policy=request.current_policy if request.horizon is None else None,
            initial=request.initial,
            coordinates=request.coordinates,
            weights=_weights(request.weights),
            average=request.average,
        )
    if request.average and not problem.mdp.average:
        problem = _averaged(problem)
    if request.horizon is not None:
        problem = with_horizon(problem, request.horizon)
        if request.current_policy is not None:
            problem = _starting_from(cb.io.read_policy(request.current_policy, problem), problem)
    if error is not None and error.kind != "relative" and source != "built-in":
        check_rewards_are_known(problem, request.title)
        error = error._replace(unlisted=SAME_REWARD)
    return Model(problem, error)


def _averaged(problem: Problem) -> Problem:
    mdp = problem.mdp
    rest = mdp.initial, mdp.state_metric, mdp.action_metric, mdp.available, mdp.terminal
    return eqx.tree_at(lambda x: x.mdp, problem, cb.ConfMDP(mdp.reward, 1.0, *rest, average=True))


def _weights(text: str | None) -> np.ndarray | None:
    try:
        return None if text is None else np.array(text.split(","), float)
    except ValueError:
        raise ValueError(f"--weights must be numbers between commas, not {text!r}.") from None


def _with_limits(request: Request, source: Source) -> Model:
    reward = finite_number(request.unlisted or "")
    unlisted: Any = request.unlisted if reward is None else reward
    confidence = request.confidence
    if source == "counts" and confidence is None:
        confidence = DEFAULT_CONFIDENCE
    problem, limits = cb.io.read_uncertain(
        request.title,
        request.required_discount(),
        unlisted=unlisted,
        confidence=confidence,
        policy=request.current_policy,
        initial=request.initial,
        coordinates=request.coordinates,
        columns=request.columns,
        ignore=request.ignored,
        average=request.average,
    )
    counts = None
    if source == "counts":
        counts = cb.io.read_counts(request.title, problem, request.columns, request.ignored)
    if counts is not None and request.current_policy is None:
        taken = np.where(counts.any(1, keepdims=True), counts, np.asarray(problem.pair.policy))
        problem = _starting_from(taken / taken.sum(1, keepdims=True), problem)
    limits = replace(limits, shared=request.shared_error)
    paid = SAME_REWARD if reward is None else f"{reward:.10g}"
    return Model(problem, ModelError(limits, source, 1.0, confidence, paid), counts)


def _starting_from(policy: np.ndarray, problem: Problem) -> Problem:
    logits = to_logits(jnp.asarray(policy))
    return eqx.tree_at(lambda problem: problem.params["policy"], problem, logits)


def begin_report(request: Request, source: Source, loaded: Any) -> Report:
    """Every report starts with what was read, and with what its gains are measured from."""
    average = isinstance(loaded, Problem) and loaded.mdp.average
    report = Report(request, source != "simulator" and loaded.costs, average)
    report.fact("Log" if source in LOGS else "Problem", request.title, costs=report.costs)
    if average:
        report.fact("Horizon", "endless: figures are long-run averages per step", average=True)
    if source == "environment" and isinstance(loaded.mdp.reward, RepeatedReward):
        steps = len(loaded.state_labels) // loaded.mdp.reward.period - 1
        if request.horizon is None or steps < request.horizon:
            report.fact("Horizon", f"the environment's time limit of {steps:,} steps")
    baseline = _baseline(request, source)
    report.fact("Baseline", baseline, baseline=baseline)
    if isinstance(loaded, Problem) and (mix := mixture_weights(loaded)):
        report.fact("Current mix", ", ".join(f"{name} {share:.4f}" for name, share in mix.items()))
    if source in ("table", "counts", "limits") and request.initial is None:
        report.fact("Start", "any of the table's states, uniformly (no --initial)")
    return report


def _baseline(request: Request, source: Source) -> str:
    if request.current_policy is not None:
        return with_config(str(request.current_policy), request.current_config)
    if source in ("built-in", "simulator", "saved"):
        return "the problem's own starting point"
    if source in LOGS:
        return "whatever produced the log"
    if source == "counts":
        return "each action as often as the counts show (no --current-policy)"
    return "the uniform policy, which picks an action at random (no --current-policy)"


def with_config(name: str, config: str | None) -> str:
    return name if config is None else f"{name} in {config}"


def mixture_of(problem: Problem) -> Mixture | None:
    """The problem's named configurations, if it mixes several."""
    config = problem.family.config if isinstance(problem.family, Family) else None
    return config if isinstance(config, Mixture) and problem.config_labels else None


def mixture_weights(problem: Problem) -> dict[str, float]:
    """The weight of each named configuration. Empty unless the problem mixes several."""
    if mixture_of(problem) is None:
        return {}
    weights = softmax(problem.params["config"], True).tolist()
    return dict(zip(problem.config_labels, weights, strict=True))


def read_candidates(request: Request, problem: Problem) -> dict[str, Pair]:
    """The pairs that --policy, --config and --saved stand for, each named as it was typed."""
    return once_each(_named_pairs(request, problem))


def once_each(candidates: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    by_name = {}
    for name, candidate in candidates:
        if name in by_name:
            raise ValueError(f"The candidate {name} is given twice.")
        by_name[name] = candidate
    return by_name


def _named_pairs(request: Request, problem: Problem) -> Iterator[tuple[str, Pair]]:
    current = problem.pair
    for path in request.policy or []:
        yield path, Pair(jnp.asarray(cb.io.read_policy(path, problem)), current.config)
    for typed in request.configs or []:
        for name, config in _configs(typed, problem, request.ignored).items():
            yield name, Pair(current.policy, config)
    for path in request.saved or []:
        yield path, _saved_pair(path, problem)


def _configs(typed: str, problem: Problem, ignore: list[str]) -> dict[str, Config]:
    mixture = mixture_of(problem)
    if mixture is not None and typed in problem.config_labels:
        return {typed: mixture.vertex(problem.config_labels.index(typed))}
    if cb.io.ending(typed) not in cb.io.TABLE_ENDINGS:
        known = "" if mixture is None else f" or one of {', '.join(problem.config_labels)}"
        endings = ", ".join(cb.io.TABLE_ENDINGS)
        raise ValueError(f"--config must be a table ({endings}){known}, not {typed}.")
    if isinstance(problem.mdp.reward, RepeatedReward):
        raise ValueError(
            f"--config {typed} cannot be read once there is a horizon. Give the table as one more "
            "PROBLEM, and its name to --config. For an environment, see --no-time-limit."
        )
    configs = cb.io.read_config(typed, problem, ignore=ignore)
    return {
        typed if len(configs) == 1 else f"{typed}:{outcome}": config
        for outcome, config in configs.items()
    }


def _saved_pair(path: str, problem: Problem) -> Pair:
    """A gain means nothing between problems that count their returns differently."""
    saved = cb.io.load(path)
    ours, theirs = _fixed_parts(problem), _fixed_parts(saved)
    for name in ours:
        if not eqx.tree_equal(ours[name], theirs[name]):
            raise ValueError(f"{path} is of another problem: they differ in their {name}.")
    return saved.pair


def _fixed_parts(problem: Problem) -> dict[str, object]:
    return {
        "states": problem.state_labels,
        "actions": problem.action_labels,
        "discount": problem.mdp.discount,
        "start distribution": problem.mdp.initial,
        "terminal states": problem.mdp.terminal,
        "rewards": problem.mdp.reward,
    }


def chosen_bound(request: Request, error: ModelError | None) -> Bound:
    name = request.bound or BoundName.certify
    if error is not None:
        flags = "--lookahead" if name is BoundName.certify else "--bound"
        request.refuse(flags, "a model that may be wrong has a bound of its own")
        return partial(cb.robust.certify, uncertainty=error.uncertainty)
    if name is not BoundName.certify:
        request.refuse("--lookahead", f"the {name} bound does not look ahead")
    if request.lookahead is None:
        return named_bound(name)
    return partial(cb.certify, lookahead=request.lookahead)


def named_bound(name: BoundName) -> Bound:
    return getattr(cb.bounds, name.name)


def add_bound(report: Report, error: ModelError | None, basis: Basis) -> None:
    name = report.request.bound or BoundName.certify
    text = f"{name} ({basis_in_words(basis)})"
    if error is not None:
        error.describe(report)
        text = f"robust ({basis_in_words(basis, error.confidence)})"
    report.fact("Bound", text, bound=name, basis=basis)


def add_gap(report: Report, gap: Any, where: str = "") -> None:
    text = (
        f"no policy {'saves' if report.costs else 'gains'} more than {up(gap)}{report.unit}{where}"
    )
    if math.isinf(gap):
        text = "unknown: a policy that is about as good may never end"
    report.fact("Policy gap", text, policy_gap=gap)


def hypothesis_constants(certificate: Certificate) -> dict[str, Any] | None:
    """The constants that decide whether the bound applies, if it has a hypothesis."""
    details = certificate.details
    if "sigma" not in details:
        return None
    return {
        "policy": details["L_pi_new"],
        "config": details["L_p_new"],
        "contraction": 1 - details["sigma"],
    }


def why_inapplicable(certificate: Certificate) -> str | None:
    if certificate.applies:
        return None
    if (constants := hypothesis_constants(certificate)) is not None:
        return (
            f"The bound needs discount * L_p * (1 + L_pi) < 1, but L_p = {up(constants['config'])} "
            f"and L_pi = {up(constants['policy'])} make it {up(constants['contraction'])}. "
            "The default bound always applies."
        )
    if "episodic" in certificate.details:
        return "The paper's bounds do not cover episodes that end. The default bound does."
    if "average" in certificate.details:
        return "The paper's bounds need a discount below 1. The default bound covers the average."
    if "rewards_on_outcomes" in certificate.details:
        return "Theorem 6.3 does not cover rewards on outcomes. The default bound does."
    if certificate.details.get("changes_limited_rows", False):
        return (
            "It changes the configuration, and the table's limits are those of the current one. If "
            "a changed row keeps its error, give --shared-error."
        )
    if certificate.about == "worlds":
        return "In some world within the error, an episode may never end."
    if not certificate.details.get("ends", True):
        return "An episode may never end."
    if not certificate.details.get("has_clock", True):
        return "Episodes are too long to be proved to end, at this lookahead or in float64."
    return None

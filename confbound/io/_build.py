"""From sources and options to a problem: the last step of every loader.

`own` counts the states that the user knows of. Those that a loader adds come after them, and an
option need not cover them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import pandas as pd

from confbound import families, metrics
from confbound.io._alternatives import (
    Model,
    aligned,
    check_borrowed_states,
    with_common_labels,
    with_one_reward,
    with_outcome_rewards,
)
from confbound.io._episodes import restarting, terminal_states, with_episode_ends
from confbound.io._files import PATH, FilePath, listing, shown
from confbound.io._headings import Wanted
from confbound.io._layout import Layout, check_row_count
from confbound.io._policy import as_probabilities, checked_policy, read_policy
from confbound.io._rows import read_about
from confbound.io._sheet import Sheet
from confbound.io._source import ROW, Source, check_rewards, merged, real_array, with_distributions
from confbound.io._sums import distributions
from confbound.io._support import originals
from confbound.model import Config, ConfMDP, Pair, Problem, allowed_actions
from confbound.numerics import as_array, by_label, known_true


class Options(NamedTuple):
    """What every loader takes, each as an array or a labelled file. `read_csv` documents them."""

    policy: Any
    initial: Any
    coordinates: Any
    weights: Any = None
    average: bool = False
    # What a transition with no entry pays. Only `read_uncertain` can be told that.
    unlisted: float | None = None


def build(
    sources: list[Source], discount: Any, options: Options, episodic: bool = False
) -> Problem:
    """The problem whose alternative configurations are the sources.

    Args:
        episodic: Whether it gets terminal states even though the discount is below 1.
    """
    for source in sources:
        check_row_count(source.origin, len(source.states), len(source.actions))
        check_rewards(source)
    sources = [with_distributions(source) for source in sources]
    terminal = None
    if options.average:
        sources = _endless(sources, options.initial, episodic)
    elif episodic or is_undiscounted(discount):
        sources = with_episode_ends(with_common_labels(sources), infer=is_undiscounted(discount))
        terminal = terminal_states(sources)
    plain = with_outcome_rewards(aligned([merged(source) for source in sources]))
    own = len(plain.states) - sources[0].added
    model = with_one_reward(plain)
    if terminal is not None and model is not plain:
        terminal = terminal[originals(model.states, model.names)]
    layout = Layout(model.entries, len(model.states), len(model.actions))
    configs = layout.configs(len(sources))
    reward = _common_reward(sources) if model is plain else None
    start = start_distribution(options.initial, model.states, own)
    check_borrowed_states(sources, dict(zip(plain.states, start, strict=False)))
    mdp = ConfMDP(
        layout.reward(options.unlisted) if reward is None else reward,
        discount,
        start,
        state_metric(options.coordinates, model.states, own, terminal),
        available=model.has(*ROW),
        terminal=terminal,
        average=options.average,
        guessed=reward is None and options.unlisted is None and _leaves_rewards_open(model),
    )
    costs = all(source.costs for source in sources)
    return problem_of(mdp, configs, model.names, (model.states, model.actions), options, own, costs)


def _leaves_rewards_open(model: Model) -> bool:
    """Whether some row pays by next state, and does not list every state."""
    rows = model.entries.groupby(ROW)[["next_state", "reward"]].nunique()
    return bool(((rows["reward"] > 1) & (rows["next_state"] < len(model.states))).any())


def _endless(sources: list[Source], initial: Any, episodic: bool) -> list[Source]:
    """For the average reward, each episode's end leads straight to the start of the next."""
    if episodic:
        raise ValueError(
            f"{sources[0].origin} has episodes that end, but an average is over an endless run. "
            "Lead their last steps back to the start."
        )
    if not any(np.any(source.entries.get("ends", False)) for source in sources):
        return sources
    if initial is None:
        raise ValueError(
            f"{sources[0].origin} has episodes that end. In an endless run each is followed by a "
            "new one, so give `initial` (--initial) to say where that starts."
        )
    sources = with_common_labels(sources)
    return restarting(
        sources, start_distribution(initial, sources[0].states, len(sources[0].states))
    )


def problem_of(
    mdp: ConfMDP,
    configs: Sequence[Config],
    names: Sequence[str],
    labels: tuple[Sequence[str], Sequence[str]],
    options: Options,
    own: int,
    costs: bool = False,
) -> Problem:
    """A tabular policy over the available actions, with a mixture if there is a choice."""
    weights = _starting_weights(options.weights, names)

    def starting_from(policy: Any) -> Problem:
        if len(configs) > 1:
            family, params = families.mixture(mdp, policy, configs, weights)
            return Problem(mdp, family, params, *labels, names, costs)
        family, params = families.tabular(mdp, Pair(policy, configs[0]), change="policy")
        return Problem(mdp, family, params, *labels, costs=costs)

    available = np.asarray(allowed_actions(mdp))
    uniform = starting_from(available / available.sum(1, keepdims=True))
    if options.policy is None:
        return uniform
    return starting_from(_starting_policy(options.policy, uniform, own))


def with_policy(problem: Problem, policy: Any) -> Problem:
    """The problem, starting from a policy file, or from an array that covers all of its states."""
    rows = _starting_policy(policy, problem, len(problem.state_labels))
    logits = families.to_logits(as_array("policy", rows, problem.mdp.initial.dtype))
    return eqx.tree_at(lambda x: x.params["policy"], problem, logits)


def is_undiscounted(discount: Any) -> bool:
    with jax.ensure_compile_time_eval():
        return known_true(as_array("discount", discount) == 1)


def _common_reward(sources: Sequence[Source]) -> Any:
    """The reward that all sources define, even for transitions that none of them makes."""
    rewards = [source.reward for source in sources]
    return rewards[0] if eqx.tree_equal(*rewards) else None


def start_distribution(initial: Any, states: Sequence[str], own: int) -> np.ndarray:
    if isinstance(initial, PATH):
        return _read_initial(initial, states)
    initial = by_label("initial", initial, states)
    values = np.full(own, 1 / own) if initial is None else real_array("initial", initial)
    if values.shape not in [(own,), (len(states),)]:
        raise ValueError(f"initial must have shape [S] = ({own},), not {values.shape}.")
    values = distributions(values, np.zeros(len(values), int), lambda _: "initial")
    return np.pad(values, (0, len(states) - len(values)))


def _starting_policy(policy: Any, problem: Problem, own: int) -> np.ndarray:
    if isinstance(policy, PATH):
        return read_policy(policy, problem)
    policy = by_label("policy", policy, problem.state_labels, problem.action_labels)
    given = as_probabilities(policy, problem.action_labels, own, len(problem.state_labels))
    if len(given) == own:
        full = np.concatenate([given, np.asarray(problem.pair.policy)[own:]])
        given = full[originals(problem.state_labels, problem.config_labels)]
    return checked_policy(given, problem)


def _starting_weights(weights: Any, names: Sequence[str]) -> np.ndarray:
    if weights is None:
        weights = {names[0]: 1}
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        if unknown := sorted(by_name.keys() - set(names)):
            raise ValueError(f"weights names {listing(unknown)}, not one of {listing(names)}.")
        weights = [by_name.get(name, 0) for name in names]
    values = real_array("weights", by_label("weights", weights, names))
    if values.shape != (len(names),):
        raise ValueError(f"weights must hold one number for each of {listing(names)}.")
    return distributions(values, np.zeros(len(values), int), lambda _: "weights")


def state_metric(
    coordinates: Any, states: Sequence[str], own: int, terminal: np.ndarray | None
) -> metrics.Metric | None:
    if coordinates is None:
        return None
    if isinstance(coordinates, PATH):
        origin, points = shown(coordinates), _read_points(coordinates, states, own)
    else:
        coordinates = by_label("coordinates", coordinates, states)
        origin, points = "coordinates", _given_points(coordinates, states, own)
    # Points must be distinct. So added states queue up past the end of the first axis, and so do
    # terminal states that share their place.
    unplaced = np.isnan(points[:, 0])
    if terminal is not None and not terminal.all():
        unplaced |= terminal & pd.DataFrame(points).duplicated(keep=False).to_numpy()
    last, gap = np.nanmax(points, 0), np.ptp(points[~unplaced], axis=0).max() / own or 1.0
    points[unplaced] = last
    points[unplaced, 0] += gap * np.arange(1, unplaced.sum() + 1)
    if (again := pd.DataFrame(points).duplicated().to_numpy()).any():
        twins = np.flatnonzero((points == points[again.argmax()]).all(1)).tolist()
        raise ValueError(
            f"{origin}: the states {listing(states[i] for i in twins)} coincide. Move them apart, "
            "or leave the coordinates out: the default bound needs none."
        )
    return metrics.line(points[:, 0]) if points.shape[1] == 1 else metrics.euclidean(points)


def _given_points(coordinates: Any, states: Sequence[str], own: int) -> np.ndarray:
    points = real_array("coordinates", coordinates)
    if points.ndim not in (1, 2) or len(points) not in (own, len(states)) or not points.size:
        raise ValueError(
            f"coordinates must have shape [S] or [S, dimension] with S = {own}, not {points.shape}."
        )
    points = points.reshape(len(points), -1)
    if (bad := ~np.isfinite(points).all(1)).any():
        raise ValueError(f"coordinates of the state {states[int(bad.argmax())]!r} are not finite.")
    return np.pad(points, [(0, len(states) - len(points)), (0, 0)], constant_values=np.nan)


def _read_points(path: FilePath, states: Sequence[str], own: int) -> np.ndarray:
    sheet = read_about(path, states, Wanted(["state"]))
    if sheet.others.empty:
        raise ValueError(
            f"{sheet.origin}: beside the state, there must be a column for each coordinate."
        )
    sheet._replace(others=pd.DataFrame()).warn_of_unused()
    points = np.full((len(states), sheet.others.shape[1]), np.nan)
    points[_each_once(sheet, states)] = sheet._replace(cells=sheet.others).numbers().T
    if absent := np.flatnonzero(np.isnan(points[:own, 0])).tolist():
        raise ValueError(
            f"{sheet.origin}: no row places the state {listing(states[i] for i in absent)}."
        )
    return points


def _read_initial(path: FilePath, states: Sequence[str]) -> np.ndarray:
    sheet = read_about(path, states, Wanted(["state"], ["probability"]))
    state = _each_once(sheet, states)
    if "probability" in sheet.cells:
        values, decimals = sheet.numbers("probability")[0], sheet.decimals("probability")
    elif sheet.others.empty:
        values, decimals = np.full(len(state), 1 / len(state)), 0
    else:
        raise ValueError(
            f"{sheet.origin}: no column for 'probability' among {listing(sheet.others)}."
        )
    sheet.warn_of_unused()
    values = distributions(values, np.zeros_like(state), sheet.place, decimals)
    return np.bincount(state, values, len(states))


def _each_once(sheet: Sheet, states: Sequence[str]) -> np.ndarray:
    state = sheet.find("state", states)
    if (again := pd.Index(state).duplicated()).any():
        sheet.refuse(again, f"the state {sheet.labels('state')[again].iloc[0]!r} is listed twice.")
    return state

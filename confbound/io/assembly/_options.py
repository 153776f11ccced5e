"""The options that all loaders share, each an array or a labelled file.

`own` counts the source's own states. Those that a loader adds come after them, and an option
need not cover them.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from confbound import metrics
from confbound.io._files import FilePath
from confbound.io._messages import listing, shown
from confbound.io.assembly._copies import originals
from confbound.io.assembly._policy import checked_policy, read_policy
from confbound.io.assembly._source import distributions, real_array
from confbound.io.sheets import (
    Sheet,
    Wanted,
    find_labels,
    read_labelled_sheet,
    read_numbers,
    warn_of_unused_columns,
)
from confbound.model import Problem


def start_distribution(initial: Any, states: Sequence[str], own: int) -> np.ndarray:
    if isinstance(initial, str | os.PathLike):
        return _read_initial(initial, states)
    values = np.full(own, 1 / own) if initial is None else real_array("initial", initial)
    if values.shape not in [(own,), (len(states),)]:
        raise ValueError(f"initial must have shape [S] = ({own},), not {values.shape}.")
    values = distributions(values, np.zeros(len(values), int), lambda _: "initial")
    return np.pad(values, (0, len(states) - len(values)))


def starting_policy(policy: Any, problem: Problem, own: int) -> np.ndarray:
    if isinstance(policy, str | os.PathLike):
        return read_policy(policy, problem)
    given, actions = real_array("policy", policy), len(problem.action_labels)
    if given.ndim == 1 and np.isin(given, np.arange(actions)).all():
        given = (given[:, None] == np.arange(actions)).astype(float)
    if given.shape == (own, actions):
        full = np.concatenate([given, np.asarray(problem.pair.policy)[own:]])
        given = full[originals(problem.state_labels, problem.config_labels)]
    elif given.shape != (len(problem.state_labels), actions):
        raise ValueError(
            f"policy must be probabilities [S, A] = ({own}, {actions}), or one action from 0 to "
            f"{actions - 1} for each state. Its shape is {np.shape(policy)}."
        )
    return checked_policy(given, problem)


def starting_weights(weights: Any, names: Sequence[str]) -> np.ndarray:
    if weights is None:
        weights = {names[0]: 1}
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        if unknown := sorted(by_name.keys() - set(names)):
            raise ValueError(f"weights names {listing(unknown)}, not one of {listing(names)}.")
        weights = [by_name.get(name, 0) for name in names]
    values = real_array("weights", weights)
    if values.shape != (len(names),):
        raise ValueError(f"weights must hold one number for each of {listing(names)}.")
    return distributions(values, np.zeros(len(values), int), lambda _: "weights")


def state_metric(
    coordinates: Any, states: Sequence[str], own: int, terminal: np.ndarray | None
) -> metrics.Metric | None:
    if coordinates is None:
        return None
    if isinstance(coordinates, str | os.PathLike):
        origin, points = shown(coordinates), _read_points(coordinates, states, own)
    else:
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
    sheet = read_labelled_sheet(path, states, Wanted(["state"]))
    if sheet.others.empty:
        raise ValueError(
            f"{sheet.origin}: beside the state, there must be a column for each coordinate."
        )
    warn_of_unused_columns(dataclasses.replace(sheet, others=pd.DataFrame()))
    points = np.full((len(states), sheet.others.shape[1]), np.nan)
    points[_each_once(sheet, states)] = read_numbers(sheet, sheet.others)
    if absent := np.flatnonzero(np.isnan(points[:own, 0])).tolist():
        raise ValueError(
            f"{sheet.origin}: no row places the state {listing(states[i] for i in absent)}."
        )
    return points


def _read_initial(path: FilePath, states: Sequence[str]) -> np.ndarray:
    sheet = read_labelled_sheet(path, states, Wanted(["state"], ["probability"]))
    state = _each_once(sheet, states)
    if "probability" in sheet.cells:
        values = read_numbers(sheet, sheet.cells[["probability"]])[:, 0]
    elif sheet.others.empty:
        values = np.full(len(state), 1 / len(state))
    else:
        raise ValueError(
            f"{sheet.origin}: no column for 'probability' among {listing(sheet.others)}."
        )
    warn_of_unused_columns(sheet)
    rows = sheet.cells.index
    values = distributions(values, np.zeros_like(state), lambda i: f"{sheet.origin}, row {rows[i]}")
    return np.bincount(state, values, len(states))


def _each_once(sheet: Sheet, states: Sequence[str]) -> np.ndarray:
    state = find_labels(sheet, "state", states)
    if (again := pd.Index(state).duplicated()).any():
        repeats = sheet.labels("state")[again]
        raise sheet.error(repeats.index[0], f"the state {repeats.iloc[0]!r} is listed twice.")
    return state

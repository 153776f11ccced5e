"""Transition tables read as candidate configurations for a problem that already exists."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd

from confbound.io._files import FilePath
from confbound.io._messages import warn
from confbound.io.assembly import (
    ROW,
    TRANSITION,
    Layout,
    Source,
    available_actions,
    entries_of,
    originals,
    possible_transitions,
    require_problem,
    rewards_at,
    settled_states,
    tidied,
    with_copied_rows,
)
from confbound.io.sheets import Names, Wanted, find_labels, read_labelled_sheet, table_name
from confbound.io.tables._candidate_ends import with_ends_in
from confbound.io.tables._csv import COLUMNS, entries_in, sources_in
from confbound.model import (
    Config,
    ConfMDP,
    Problem,
    RepeatedReward,
    Sparse,
    TransitionReward,
    live_states,
    outcome_rewards,
)
from confbound.numerics import cast_floats

_LOAD_BOTH = "To compare models that pay differently, load them together as alternatives."


def read_config(path: FilePath, problem: Problem, *, columns: Names = None) -> dict[str, Config]:
    """Candidate configurations from a transition table, in the problem's order of labels.

    They are named after the values of the `idoutcome` column, or else after the file. The reward
    column is optional, and must agree with the problem. States and actions that the table leaves
    out keep their current transitions, with a warning.
    """
    require_problem(problem)
    if outcome_rewards(problem.pair.config) is not None:
        raise ValueError(
            "The problem has rewards on outcomes, which a table read as a candidate would lose. "
            "Give the candidate as a Sparse with its rewards, or as a saved problem."
        )
    wanted = Wanted(COLUMNS, ["reward", "config"], costs=problem.costs)
    sheet = read_labelled_sheet(path, problem.state_labels, wanted.naming(columns, ["terminated"]))
    states, actions = problem.state_labels, problem.action_labels
    labels = {"state": states, "action": actions, "next state": states}
    indices = [find_labels(sheet, column, labels[column]) for column in labels]
    sources = sources_in(sheet, entries_in(sheet, indices), states, actions, table_name(path))
    config = problem.pair.config
    current = entries_of(config)
    entries = [
        _entries(source, problem, current).assign(config=i) for i, source in enumerate(sources)
    ]
    # Slots shared with the current configuration cancel exactly in a certificate.
    layout = Layout(pd.concat([*entries, current.assign(config=-1)]), len(states), len(actions))
    configs = layout.configs(len(sources), dense=not isinstance(config, Sparse))
    configs = cast_floats(configs, problem.mdp.initial.dtype)
    return {source.name: config for source, config in zip(sources, configs, strict=True)}


def _entries(source: Source, problem: Problem, current: pd.DataFrame) -> pd.DataFrame:
    """Entries for every state and action."""
    available = available_actions(problem)
    live = np.asarray(live_states(problem.mdp))
    source = dataclasses.replace(source, entries=source.entries[live[source.entries["state"]]])
    if (barred := ~_at(available, source.entries)).any():
        raise ValueError(
            f"{source.place(int(barred.argmax()))}: the action is not available there."
        )
    entries = tidied(with_ends_in(problem, source)).entries.drop(columns="ends", errors="ignore")
    original = originals(problem.state_labels, problem.config_labels)
    entries = with_copied_rows(entries[entries["probability"] > 0], original)
    entries = _routed(dataclasses.replace(source, entries=entries), problem, original)
    listed = np.zeros_like(available)
    listed[entries["state"], entries["action"]] = True
    _warn_of_gaps(source, problem, available & ~listed)
    # As in the loaders, an unavailable action repeats the first available one.
    entries = pd.concat([entries.drop(columns="row"), current[_at(available & ~listed, current)]])
    state, action = np.nonzero(~available)
    stand_ins = pd.DataFrame({"state": state, "action": available.argmax(1)[state], "to": action})
    repeated = entries.merge(stand_ins).drop(columns="action").rename(columns={"to": "action"})
    return pd.concat([entries, repeated])


def _at(mask: np.ndarray, entries: pd.DataFrame) -> np.ndarray:
    return mask[tuple(entries[column] for column in ROW)]


def _warn_of_gaps(source: Source, problem: Problem, gaps: np.ndarray) -> None:
    if gaps.any() and (gaps := gaps & ~settled_states(problem)[:, None]).any():
        state, action = np.argwhere(gaps)[0]
        warn(
            f"{source.origin} leaves out some states and actions ({gaps.sum():,}), such as "
            f"{source.states[state]!r} with {source.actions[action]!r}. They keep their current "
            "transitions."
        )


def _routed(source: Source, problem: Problem, original: np.ndarray) -> pd.DataFrame:
    """Sends each entry to the next state, or the copy of it, for which the problem pays right."""
    entries = source.entries
    routes = _routes(entries, problem, original)
    stated = bool(entries["reward"].notna().all())
    fitting = (_paying_as_stated if stated else _with_one_known_reward)(routes, problem.mdp)
    chosen = fitting.sort_values("known", ascending=False, kind="stable")
    chosen = chosen.drop_duplicates("entry")
    if len(stranded := np.setdiff1d(entries.index, chosen["entry"])):
        first = int(stranded[0])
        cause = _cause(routes[routes["entry"] == first], source, stated, problem.costs)
        raise ValueError(f"{source.place(first)}: {cause}")
    return chosen[entries.columns]


def _routes(entries: pd.DataFrame, problem: Problem, original: np.ndarray) -> pd.DataFrame:
    """Each entry once for each state that it could lead to, with what the problem pays for it."""
    everyone = np.arange(len(original))
    targets = pd.DataFrame({"named": np.r_[everyone, original], "next_state": np.tile(everyone, 2)})
    routes = entries.reset_index(names="entry").rename(columns={"next_state": "named"})
    routes = routes.merge(targets.drop_duplicates())
    routes = routes.merge(possible_transitions(problem), "left", TRANSITION, indicator=True)
    return routes.assign(known=routes["_merge"] == "both", paid=rewards_at(problem.mdp, routes))


def _paying_as_stated(routes: pd.DataFrame, mdp: ConfMDP) -> pd.DataFrame:
    tolerance = max(1e-12, 2 * float(jnp.finfo(mdp.initial.dtype).eps))
    return routes[np.isclose(routes["paid"], routes["reward"], rtol=tolerance, atol=0)]


def _with_one_known_reward(routes: pd.DataFrame, mdp: ConfMDP) -> pd.DataFrame:
    known = routes[routes["known"] | _pays_everywhere(mdp)]
    return known[known.groupby("entry")["paid"].transform("nunique") == 1]


def _pays_everywhere(mdp: ConfMDP) -> bool:
    """In a table by next state, the reward of an impossible transition may be a mere filler."""
    reward = mdp.reward
    while isinstance(reward, RepeatedReward):
        reward = reward.reward
    if callable(reward):
        return not isinstance(reward, TransitionReward)
    return reward.ndim < 3


def _cause(routes: pd.DataFrame, source: Source, stated: bool, costs: bool) -> str:
    going = f"going to {source.states[routes['named'].iloc[0]]!r}"
    word = "cost" if costs else "reward"
    amounts = 0 - routes[["reward", "paid"]] if costs else routes
    paid = " or ".join(f"{amount:.15g}" for amount in amounts.loc[routes["known"], "paid"].unique())
    if not stated:
        ambiguity = f"pays {paid}" if paid else f"has no {word}"
        return f"the problem {ambiguity} for {going}. Add a {word} column."
    given = f"the {word} for {going} is {amounts['reward'].iloc[0]:.15g}"
    if paid:
        return f"{given}, but in the problem it is {paid}. {_LOAD_BOTH}"
    return f"{given}, but the problem would pay {amounts['paid'].iloc[0]:.15g}. {_LOAD_BOTH}"

"""Reads transition tables as candidate configurations for a problem that already exists.

A candidate changes only the probabilities, while the rewards and the terminal states belong to the
problem. So each row must be routed to an outcome for which the problem pays what the table says.
That leads to the state that the row names, or to the terminal state that a loader added. A row with
no such route is refused, since the certificate would be about other rewards.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from confbound import model
from confbound.io._messages import warn
from confbound.io._models._episodes import (
    ADDED_LABEL,
    carries_on,
    earns_after,
    final_states,
    leading_to,
)
from confbound.io._models._layout import Layout
from confbound.io._models._source import ROW, TRANSITION, Source, merged, with_distributions
from confbound.io._models._support import (
    available_actions,
    entries_of,
    possible_transitions,
    refuse_omitted_copies,
    require_problem,
    rewards_at,
    settled_states,
)
from confbound.io._models._transitions import COLUMNS, by_config, entries_in
from confbound.io._tables import Names, Table, Wanted, read_about, table_name
from confbound.model import Config, Problem
from confbound.numerics import cast_floats

_LOAD_BOTH = "To compare models that pay differently, load them together as alternatives."
# A spreadsheet writes a float64 with 15 digits, which moves it by less than this share.
_DECIMAL_TOLERANCE = 1e-14


def read_config(
    path: Table, problem: Problem, *, columns: Names = None, ignore: Sequence[str] = ()
) -> dict[str, Config]:
    """Reads candidate configurations for an existing problem from a table of transitions.

    The reward column is optional, and must agree with the problem. States and actions that the
    table leaves out keep their current transitions, with a warning.

    Args:
        path: A table as for `read_csv`, in the problem's labels.
        problem: The problem that the candidates are for.
        columns: The heading for each role that has one of its own, as for `read_csv`.
        ignore: The headings of columns that do not count, as for `read_csv`.

    Returns:
        Configurations by name, dense or sparse as the problem's is. They are named after the values
        of the `config` column, or else after the file. That of a DataFrame is "table".

    Examples:
        >>> from pathlib import Path
        >>> import confbound as cb
        >>> _ = Path("machine.csv").write_text('''state,action,next state,probability,reward
        ... new,run,new,0.9,100
        ... new,run,worn,0.1,100
        ... worn,run,worn,1,60
        ... worn,service,new,1,-30
        ... ''')
        >>> problem = cb.io.read_csv("machine.csv", 0.9)
        >>> _ = Path("sturdy.csv").write_text('''state,action,next state,probability
        ... new,run,new,1
        ... worn,run,worn,1
        ... worn,service,new,1
        ... ''')
        >>> cb.io.read_config("sturdy.csv", problem)["sturdy"][0, 0].tolist()
        [1.0, 0.0]
    """
    require_problem(problem)
    wanted = Wanted(COLUMNS, ["reward", "config"], costs=problem.costs)
    sheet = read_about(path, problem.state_labels, wanted.naming(columns, ["terminated"]))
    states, actions = problem.state_labels, problem.action_labels
    labels = {"state": states, "action": actions, "next state": states}
    indices = [sheet.find(column, labels[column]) for column in labels]
    whole = Source(
        table_name(path), sheet.origin, states, actions, entries_in(sheet, indices, ignore)
    )
    sources = by_config(sheet, whole)
    current = _current_entries(problem)
    entries = [_entries(x, problem, current).assign(config=i) for i, x in enumerate(sources)]
    # Slots shared with the current configuration cancel exactly in a certificate.
    pooled = pd.concat([*entries, current.assign(config=-1)])
    dense = not isinstance(problem.pair.config, model.Sparse)
    configs = Layout(pooled, len(states), len(actions), dense=dense).configs(len(sources))
    configs = cast_floats(configs, problem.mdp.initial.dtype)
    return {source.name: config for source, config in zip(sources, configs, strict=True)}


def _current_entries(problem: Problem) -> pd.DataFrame:
    """Lists the entries of the current configuration, for the actions that are available."""
    entries = entries_of(problem.pair.config)
    return entries[_at(available_actions(problem), entries)]


def _entries(source: Source, problem: Problem, current: pd.DataFrame) -> pd.DataFrame:
    """Checks and routes a candidate's entries, and adds the current ones where it has none."""
    available = available_actions(problem)
    live = np.asarray(model.live_states(problem.mdp))
    source = source._replace(entries=source.entries[live[source.entries["state"]]])
    source.refuse(~_at(available, source.entries), "the action is not available there.")
    entries = merged(_with_ends_in(problem, with_distributions(source))).entries
    # A model error can reach an outcome of probability 0, so a reward that is stated for one must
    # be the problem's too. A reward of 0 there is only how a full table fills its cells.
    matters = (entries["probability"] > 0) | (entries["reward"].abs() > 0)
    entries = _routed(source._replace(entries=entries[matters]), problem)
    entries = entries[entries["probability"] > 0]
    is_listed = np.zeros_like(available)
    is_listed[entries["state"], entries["action"]] = True
    has_rows = is_listed.sum(1) > 0
    refuse_omitted_copies(source.origin, source.states, problem.config_labels, has_rows)
    _warn_of_gaps(source, problem, available & ~is_listed)
    return pd.concat([entries, current[~_at(is_listed, current)]])


def _at(mask: np.ndarray, entries: pd.DataFrame) -> np.ndarray:
    """Looks up each entry's state and action in a mask `[S, A]`."""
    return mask[tuple(entries[column] for column in ROW)]


def _warn_of_gaps(source: Source, problem: Problem, gaps: np.ndarray) -> None:
    """Warns of the states and actions `[S, A]` that a candidate leaves out, where that matters."""
    if gaps.any() and (gaps := gaps & ~settled_states(problem)[:, None]).any():
        state, action = np.argwhere(gaps)[0]
        warn(
            f"{source.origin} leaves out some states and actions ({gaps.sum():,}), such as "
            f"{source.states[state]!r} with {source.actions[action]!r}. They keep their current "
            "transitions."
        )


def _routed(source: Source, problem: Problem) -> pd.DataFrame:
    """Sends each entry to the outcome for which the problem pays what the table says.

    If the table has no rewards, the problem must know exactly one for the transition. An entry with
    no such outcome is an error.
    """
    entries = source.entries
    routes = _routes(entries, problem)
    stated = bool(entries["reward"].notna().all())
    if stated:
        fitting = _paying_as_stated(routes, problem)
    else:
        fitting = _with_one_known_reward(routes, problem)
    chosen = fitting.drop_duplicates("entry")
    if len(stranded := np.setdiff1d(entries.index, chosen["entry"])):
        first = int(stranded[0])
        cause = _cause(routes[routes["entry"] == first], source, stated, problem.costs)
        raise ValueError(f"{source.place(first)}: {cause}")
    return chosen.filter([*entries.columns, "outcome_reward"])


def _routes(entries: pd.DataFrame, problem: Problem) -> pd.DataFrame:
    """Lists each entry once for each reward that the problem pays on its transition.

    The column `paid` is that reward, and `known` says whether the problem itself can make the
    transition.
    """
    routes = entries.reset_index(names="entry")
    routes = routes.assign(known=_known(problem, routes), paid=rewards_at(problem.mdp, routes))
    if model.outcome_rewards(problem.pair.config) is None:
        return routes
    outcomes = _current_entries(problem)[[*TRANSITION, "outcome_reward"]].drop_duplicates()
    routes = routes.merge(outcomes, how="left").fillna({"outcome_reward": 0.0})
    return routes.assign(paid=routes["paid"] + routes["outcome_reward"])


def _paying_as_stated(routes: pd.DataFrame, problem: Problem) -> pd.DataFrame:
    """Keeps the routes that pay the table's reward, but for rounding that certificates allow for.

    A wider tolerance would replace the table's reward by the problem's, and no certificate would
    allow for the difference.
    """
    stated, paid = routes["reward"].to_numpy(), routes["paid"].to_numpy()
    extra = np.asarray(routes.get("outcome_reward", 0.0))
    # `common` is the MDP's reward, and `extra` is what the configuration's outcome pays on top.
    common = paid - extra
    tolerance = _DECIMAL_TOLERANCE * (np.abs(common) + np.abs(extra))
    error = model.storage_error_of(problem.mdp)
    # A problem that has never been in float32 is allowed only the table's decimal rounding.
    if not (error.unmeasured or problem.mdp.initial.dtype == np.float32):
        return routes[np.abs(stated - paid) <= tolerance]
    # Certificates allow for a reward table's measured error, and for one rounding of the rest.
    measured = np.inf if callable(problem.mdp.reward) else float(error.reward)
    tolerance += np.minimum(_half_gap(common), measured) + _half_gap(extra)
    fits = np.abs(stated - paid) <= tolerance
    # An array that was float32 from the start has no measured error, yet a table writes its
    # 0.1 as 0.1. No two decimals of six digits share a float32, so that is the same reward.
    doubtful = np.flatnonzero(~fits & (stated.astype(np.float32) == paid))
    fits[doubtful] = [float(f"{reward:.6g}") == reward for reward in stated[doubtful]]
    return routes[fits]


def _half_gap(stored: np.ndarray) -> np.ndarray:
    """Returns how far a number can be from these values, and still round to them in float32."""
    return np.spacing(np.abs(stored).astype(np.float32)).astype(float) / 2


def _with_one_known_reward(routes: pd.DataFrame, problem: Problem) -> pd.DataFrame:
    """Keeps the routes of the entries for which the problem knows exactly one reward."""
    known = routes[routes["known"] | _pays_everywhere(problem)]
    return known[known.groupby("entry")["paid"].transform("nunique") == 1]


def _pays_everywhere(problem: Problem) -> bool:
    """Says whether the problem's reward is meant even for transitions that it cannot make.

    In a table of rewards by next state, that of an impossible transition may be a mere filler.
    """
    if model.outcome_rewards(problem.pair.config) is not None:
        return False
    reward = problem.mdp.reward
    while isinstance(reward, model.RepeatedReward):
        reward = reward.reward
    if callable(reward):
        return not isinstance(reward, model.TransitionReward)
    return reward.ndim < 3


def _cause(routes: pd.DataFrame, source: Source, stated: bool, costs: bool) -> str:
    """Words why none of one entry's routes fits. `stated` is whether the table has rewards."""
    going = f"going to {source.states[routes['next_state'].iloc[0]]!r}"
    word = "cost" if costs else "reward"
    amounts = 0 - routes[["reward", "paid"]] if costs else routes
    paid = " or ".join(f"{amount:.15g}" for amount in amounts.loc[routes["known"], "paid"].unique())
    if not stated:
        ambiguity = f"pays {paid}" if paid else f"has no {word}"
        return f"the problem {ambiguity} for {going}. Add a {word} column."
    given = f"the {word} for {going} is {amounts['reward'].iloc[0]:.15g}"
    if paid:
        return (
            f"{given}, but in the problem it is {paid}. {_LOAD_BOTH} If the problem's is meant, "
            f"write it in full or leave out the {word} column."
        )
    return f"{given}, but the problem would pay {amounts['paid'].iloc[0]:.15g}. {_LOAD_BOTH}"


def _with_ends_in(problem: Problem, source: Source) -> Source:
    """Leads a candidate's terminated rows to states in which the problem earns nothing more.

    A row keeps its next state if nothing can be earned from there. Otherwise it goes to `end`, the
    terminal state that a loader added. If there is none and the flag would be lost, it is an error.
    """
    entries = source.entries
    end = _added_terminal_state(problem, entries)
    if "ends" not in entries:
        if end is not None:
            _check_no_lost_ends(problem, source, end)
        return source
    final = final_states(entries, len(problem.state_labels))
    if problem.mdp.terminal is not None:
        return _with_terminal_ends(problem, source, end)
    moves = _completed(problem, entries, final)
    # If nothing can be earned after a terminated row anyway, its flag changes no return.
    harmless = not earns_after(moves, final)
    if end is not None and not (harmless and _known(problem, entries)[entries["ends"]].all()):
        return _leading_to(source, end)
    if harmless:
        return source
    if not carries_on(moves, final, np.asarray(problem.mdp.initial)):
        # No episode uses the rows of these states, so the problem's own may stand in for them.
        kept = entries[~final[entries["state"]]]
        if not earns_after(_completed(problem, kept, final), final):
            return source._replace(entries=kept)
    raise ValueError(
        f"{source.place(int(entries['ends'].argmax()))}: this row or a later one is terminated, "
        "but the problem would go on paying after it. Load both tables together as alternatives."
    )


def _with_terminal_ends(problem: Problem, source: Source, end: int | None) -> Source:
    """Leads terminated rows to terminal states, in a problem that has such states.

    Args:
        end: The terminal state that a loader added, if there is one.
    """
    entries = source.entries
    elsewhere = entries["ends"] & ~np.asarray(problem.mdp.terminal)[entries["next_state"]]
    if end is not None and elsewhere.any():
        return _leading_to(source, end)
    cause = "the row is terminated, but its next state is not terminal in the problem."
    source.refuse(elsewhere, f"{cause} Load both tables together as alternatives.")
    return source


def _added_terminal_state(problem: Problem, entries: pd.DataFrame) -> int | None:
    """Finds the state that a loader added for the ends of episodes, unless the table names it.

    It is the last state with a label such as `terminal`, provided that no choice matters there and
    it pays nothing, since a state of the user's may have that label too. Otherwise this gives None.
    """
    labels = problem.state_labels
    found = [i for i, label in enumerate(labels) if ADDED_LABEL.fullmatch(label)]
    if not found or (entries[["state", "next_state"]] == found[-1]).any(axis=None):
        return None
    end = found[-1]
    moves = possible_transitions(problem)
    unpaid = not rewards_at(problem.mdp, moves[moves["state"] == end]).any()
    return end if unpaid and settled_states(problem)[end] else None


def _completed(problem: Problem, entries: pd.DataFrame, final: np.ndarray) -> pd.DataFrame:
    """Joins the table's entries and the current ones that it keeps, and gives each a reward.

    A current entry is kept if the table has none for its state and action. It counts as ending the
    episode if it enters a state that `final` marks. A missing reward is the problem's.
    """
    current = _current_entries(problem)
    kept = current[~_among(current, entries)]
    moves = pd.concat([entries, kept.assign(ends=final[kept["next_state"]])], ignore_index=True)
    paid = pd.Series(rewards_at(problem.mdp, moves))
    return moves.fillna({"reward": paid.add(moves.get("outcome_reward", 0), fill_value=0)})


def _leading_to(source: Source, end: int) -> Source:
    """Sends the terminated rows to the state `end`. They must state their rewards."""
    ends = source.entries["ends"]
    # The problem does not record which of its ways of ending the episode this row is.
    source.refuse(
        ends & source.entries["reward"].isna(),
        "the row is terminated, and the problem does not know its reward. Add a reward column.",
    )
    return source._replace(entries=leading_to(source.entries, end))


def _check_no_lost_ends(problem: Problem, source: Source, end: int) -> None:
    """Refuses a table without flags, if a row in it may be one that the problem leads to `end`."""
    moves = possible_transitions(problem)
    can_end = _among(source.entries, moves[moves["next_state"] == end])
    source.refuse(
        can_end & ~_known(problem, source.entries),
        "in the problem this action can end the episode, and the table does not say whether this "
        "row does. Add a column 'terminated', with true or false.",
    )


def _known(problem: Problem, entries: pd.DataFrame) -> np.ndarray:
    """Marks the entries whose transition the problem itself can make."""
    return _among(entries, possible_transitions(problem), TRANSITION)


def _among(entries: pd.DataFrame, others: pd.DataFrame, columns: list[str] = ROW) -> np.ndarray:
    """Marks the entries that agree with one of the `others` in these columns."""
    keys = pd.MultiIndex.from_frame(entries[columns])
    return keys.isin(pd.MultiIndex.from_frame(others[columns]))

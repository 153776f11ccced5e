"""A `Log` from the rows of a table, or from a Minari dataset."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from confbound.io._files import PATH, FilePath, listing, shown, warn
from confbound.io._headings import Names, Wanted, listed
from confbound.io._log_columns import (
    Ends,
    Labels,
    indexed_labels,
    other_columns,
    read_log_sheet,
    says_what_terminates,
)
from confbound.io._log_order import episodes_and_order
from confbound.io._rows import read_about
from confbound.io._sheet import Sheet
from confbound.logs import Log, with_more_labels
from confbound.steps import Assume, BadRow, assumptions, how_to_assume


def read_log(
    source: Any,
    *,
    states: Labels = None,
    actions: Labels = None,
    columns: Names = None,
    ignore: Iterable[str] = (),
    assume: Assume = (),
) -> Log:
    """Reads a log from a table with a row for each step, or from a Minari dataset.

    The columns are state, action, and reward or cost. These are optional: next state, terminated,
    truncated, episode, time, step and config. A heading that may mean either termination or a time
    limit, such as `done`, is refused. Rows are sorted by a time that all episodes share.

    The rows meet the checks of `logs.Log`, and so does every other column of the table.

    Args:
        source: A DataFrame, a Minari dataset with `Discrete` spaces, a file, or a folder of Parquet
            parts. A file is delimited text, unless its name ends in .gz, .xlsx or .parquet.
        states: All the labels in the order that arrays will follow, including any that the table
            never shows. A number n stands for the labels 0 to n − 1. By default they are the
            table's own, sorted by value if all are numbers, and otherwise as text.
        actions: The same for the actions.
        columns: The heading for each role that has one of its own, such as `{"episode": "bus",
            "cost": "spent"}`. A label that is made of several columns takes a list of headings.
            The role `environment` says which of several interleaved ones each row is from.
        ignore: The headings of columns that you know to be harmless, which are then not checked.
        assume: What you know to be true of a log that a check has refused, as for `logs.Log`.

    Returns:
        A `logs.Log`. Costs become negative rewards, and set its `costs`.

    Examples:
        >>> import pandas as pd
        >>> import confbound as cb
        >>> steps = {"state": ["ill", "ill"], "action": ["wait", "treat"], "reward": [0, 1]}
        >>> table = pd.DataFrame(steps | {"cured": [False, True]})
        >>> log = cb.io.read_log(table, columns={"terminated": "cured"})
        >>> log.action_labels, log.action.tolist()
        (('treat', 'wait'), [1, 0])
    """
    assume = assumptions(assume)
    if isinstance(source, PATH | pd.DataFrame):
        return _from_table(
            *read_log_sheet(source, columns, listed(ignore)), states, actions, assume
        )
    if not hasattr(source, "iterate_episodes"):
        raise ValueError(
            "source must be the name of a file, a pandas DataFrame or a Minari dataset, not a "
            f"{type(source).__name__}."
        )
    if any(option is not None for option in (states, actions, columns)):
        raise ValueError("columns, states and actions are for tables. Minari has its own spaces.")
    return _from_minari(source, assume)


def _from_table(
    sheet: Sheet, ends: Ends, states: Labels, actions: Labels, assume: frozenset[str]
) -> Log:
    episode, order, following = episodes_and_order(
        sheet, ends, needs_order="in-order" not in assume
    )
    check_ends(sheet, ends, following)
    before_final = ends.before_final(following)
    state, next_state, state_labels = _states(sheet, before_final, following, order, states)
    terminated = ends.of_steps(following)
    if not says_what_terminates(sheet):
        is_last = (following < 0) | before_final
        terminated = _without_flags(sheet, episode, is_last, assume)

    rows = order[~ends.final[order]]
    steps = sheet._replace(cells=sheet.cells.iloc[rows])
    (action,), action_labels = indexed_labels(steps, ["action"], "actions", actions)
    reward = steps.numbers("reward")[0]
    config = config_labels = None
    if "config" in sheet.cells:
        (config,), config_labels = indexed_labels(steps, ["config"], "configurations")
    try:
        log = Log(
            state[rows],
            action,
            reward,
            next_state[rows],
            terminated[rows],
            episode[rows],
            states=len(state_labels),
            actions=len(action_labels),
            config=config,
            state_labels=state_labels,
            action_labels=action_labels,
            config_labels=config_labels,
            row_numbers=steps.cells.index.to_numpy(),
            costs=sheet.costs,
            others=other_columns(steps),
            assume=assume,
        )
    except BadRow as fault:
        raise sheet.error(fault.row, f"{fault.cause}.") from None
    except ValueError as error:
        hint = _without_episodes(sheet) if "chain of states" in str(error) else ""
        raise ValueError(f"{sheet.origin}: {error}{hint}") from None
    given = {"states": states, "actions": actions}
    vars(log)["inferred"] = tuple(kind for kind in given if given[kind] is None)
    return log


def check_ends(sheet: Sheet, ends: Ends, following: np.ndarray) -> None:
    rows = sheet.cells.index
    continued = following >= 0
    is_first = np.bincount(following[continued], minlength=len(rows)) == 0
    sheet.refuse(
        ends.final & (continued | is_first),
        "the action and the reward are empty. That is for an episode's final state, in the row "
        "after its last step.",
    )
    if (overrun := ends.last & continued & ~ends.final[following]).any():
        first = int(overrun.argmax())
        raise sheet.error(
            rows[first],
            f"the episode ends here, but row {rows[following[first]]} belongs to the "
            "same one. Give each episode a name of its own, and list its rows in order. A row "
            "that only records the final state must have no action and no reward, and one that "
            "only records a reset must be left out.",
        )


def _states(
    sheet: Sheet, before_final: np.ndarray, following: np.ndarray, order: np.ndarray, given: Labels
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Each row's state and next state, and their labels. `Log` fills in most of the gaps."""
    (state, stated), labels = indexed_labels(sheet, ["state", "next state"], "states", given)
    # `Log` checks the rest of the chain, but never sees the rows with a final state.
    implied = state[following]
    if (broken := before_final & (stated >= 0) & (stated != implied)).any():
        first = broken.argmax()
        raise sheet.error(
            sheet.cells.index[following[first]],
            f"the final state is {labels[implied[first]]!r}, but row {sheet.cells.index[first]} "
            f"leads to {labels[stated[first]]!r}.",
        )
    # A final state that is recorded after other episodes' steps may not be used before them.
    place = np.argsort(order)
    at_once = before_final & (place[following] == place + 1)
    return state, np.where(at_once, implied, stated), labels


def _without_episodes(sheet: Sheet) -> str:
    if "episode" in sheet.cells or "next state" not in sheet.headings:
        return ""
    return (
        " No column is headed 'episode'. If the table is a model, and no log, it needs a column "
        "'probability'."
    )


def _without_flags(
    sheet: Sheet, episode: np.ndarray, is_last: np.ndarray, assume: frozenset[str]
) -> np.ndarray:
    """`terminated` for a table that lacks it. An episode's last row may or may not be an end."""
    if episode.any():
        warn(
            f"{sheet.origin}: no column is headed 'terminated', so each of the "
            f"{episode.max() + 1:,} episodes may have ended or been cut short. The certificate "
            "allows for both, and would be tighter with such a column."
        )
        return np.where(is_last, np.nan, 0)
    if not sheet.headings.keys() & {"episode", "next state"} and "unbroken" not in assume:
        raise ValueError(
            f"{sheet.origin}: no column is headed 'episode', 'terminated' or 'next state', so "
            "nothing says whether one row leads to the next. Add one of them. "
            f"{how_to_assume('unbroken')}."
        )
    return np.zeros(len(episode))


def with_labels_of(log: Log, policies: Sequence[FilePath], initial: FilePath | None) -> Log:
    """The same rows, with the policies' actions and the starting states after its own labels."""
    states = log.state_labels
    actions = log.action_labels
    if initial is not None:
        states += _unseen(read_about(initial, states, Wanted(["state"])), "state", states)
    for path in policies:
        sheet = read_about(path, states, Wanted(["state", "action"], ["probability"]))
        actions += _unseen(sheet, "action", actions)
    return with_more_labels(log, states, actions)


def _unseen(sheet: Sheet, column: str, known: Sequence[str]) -> tuple[str, ...]:
    if labels := sheet.unseen(column, known):
        warn(
            f"{sheet.origin}: the log never shows the {column} {listing(labels)}, so what follows "
            "it may be anything in the return range."
        )
    return labels


def minari_episodes(origin: str, dataset: Any, assume: frozenset[str]) -> list[Any]:
    """Those that are independent, in the order in which they were stored."""
    # Episodes are numbered as they were stored, and `split_dataset` shuffles those numbers.
    indices = np.unique(dataset.episode_indices)
    if not len(indices):
        raise ValueError(f"{origin} has no episodes.")
    if len(indices) < dataset.storage.total_episodes and "unfiltered" not in assume:
        raise ValueError(
            f"{origin} has only {len(indices):,} of its {dataset.storage.total_episodes:,} "
            "episodes. Those that `filter_episodes` chose by their outcome cannot certify, so give "
            f"the whole dataset. {how_to_assume('unfiltered')}."
        )
    resets = list(dataset.storage.get_episode_metadata(indices))
    return list(dataset.iterate_episodes(indices[_independent(origin, resets, assume)]))


def _from_minari(dataset: Any, assume: frozenset[str]) -> Log:
    origin = f"The Minari dataset {shown(dataset.id)}"
    states = _space_values(origin, "observation", dataset.observation_space)
    actions = _space_values(origin, "action", dataset.action_space)
    episodes = minari_episodes(origin, dataset, assume)
    # An episode has one more observation than it has steps.
    state = np.concatenate([episode.observations[:-1] for episode in episodes])
    next_state = np.concatenate([episode.observations[1:] for episode in episodes])
    action = np.concatenate([episode.actions for episode in episodes])
    try:
        return Log(
            _indices("observation", state, states),
            _indices("action", action, actions),
            np.concatenate([episode.rewards for episode in episodes]),
            _indices("observation", next_state, states),
            np.concatenate([episode.terminations for episode in episodes]),
            np.repeat(np.arange(len(episodes)), [len(episode.rewards) for episode in episodes]),
            states=len(states),
            actions=len(actions),
            state_labels=states,
            action_labels=actions,
            assume=assume,
        )
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _independent(origin: str, resets: list[dict[str, Any]], assume: frozenset[str]) -> np.ndarray:
    """Marks the episodes that do not repeat the random numbers of an earlier one."""
    options = [reset.get("options") or {} for reset in resets]
    kinds = {str(each | {"minari_autoseed": None}) for each in options}
    if len(kinds) > 1 and "independent" not in assume:
        raise ValueError(
            f"{origin}: the episodes were reset with different options, which may have changed the "
            "environment or chosen their starts. Keep those that had the same options. "
            f"{how_to_assume('independent')}."
        )
    seeds = pd.Series([reset.get("seed") for reset in resets], dtype=object)
    if (again := seeds.duplicated() & seeds.notna()).any():
        warn(
            f"{origin}: {again.sum():,} episodes were reset with the seed of an earlier one, such "
            f"as {seeds[again].iloc[0]}. They repeat its luck, so they are left out. Seed only the "
            "first reset. If nothing in the environment is random, give the steps as a DataFrame."
        )
    return ~again.to_numpy()


def _space_values(origin: str, name: str, space: Any) -> range:
    from gymnasium.spaces import Discrete

    if not isinstance(space, Discrete):
        raise ValueError(
            f"{origin}: the {name} space is {type(space).__name__}, but must be Discrete. Group "
            f"the {name}s into finitely many, and give read_log a DataFrame of their labels."
        )
    return range(int(space.start), int(space.start) + int(space.n))


def _indices(name: str, values: np.ndarray, space: range) -> np.ndarray:
    if (outside := ~np.isin(values, space)).any():
        raise ValueError(f"the {name} {values[outside][0]} is not in its space.")
    return values.astype(np.int64) - space.start

"""The form that every loader gives a model in: a labelled list of transitions.

A table, a Gymnasium environment and a stack of matrices all become a `Source`, so the checks and
the layout that follow are written once. Each row of its `entries` is one outcome of a state and
action.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from confbound.io._models._sums import distributions
from confbound.model import TransitionReward

# These columns of the entries pick out a row of the model, a transition and an outcome.
ROW = ["state", "action"]
TRANSITION = [*ROW, "next_state"]
OUTCOME = [*TRANSITION, "reward"]


class Source(NamedTuple):
    """The transitions and rewards of one configuration, as a loader found them.

    Attributes:
        name: Its label among the alternatives.
        origin: Where it came from, for messages.
        entries: Columns state, action and next_state index the labels; probability and reward are
            floats. Entries from a file also have its row, and the decimals that their probability
            was written with. Entries for one transition that pay differently are separate outcomes.
        reward: The reward of every transition, possible or not, where the source defines it.
        added: How many of the last states are the loader's, and not the user's.
        costs: Whether the rewards were given as costs.
    """

    name: str
    origin: str
    states: tuple[str, ...]
    actions: tuple[str, ...]
    entries: pd.DataFrame
    reward: np.ndarray | TransitionReward | None = None
    added: int = 0
    costs: bool = False

    def place(self, position: int) -> str:
        """Describes where the entry at this position came from, for the start of a message."""
        entry = self.entries.iloc[position]
        row = f", row {int(entry['row'])}" if "row" in entry else ""
        state, action = self.states[int(entry["state"])], self.actions[int(entry["action"])]
        return f"{self.origin}{row} (state {state!r}, action {action!r})"

    def refuse(self, faulty: Any, cause: str) -> None:
        """Raises an error about the first entry that these booleans mark, if there is one."""
        if faulty.any():
            raise ValueError(f"{self.place(int(faulty.argmax()))}: {cause}")


def entry_table(*columns: Any, **more: Any) -> pd.DataFrame:
    """Makes entries from columns of states, actions, next states, probabilities and rewards."""
    dtypes = dict.fromkeys(TRANSITION, np.int64) | {"probability": float, "reward": float}
    return pd.DataFrame(dict(zip(dtypes, columns, strict=True)) | more).astype(dtypes)


def named(argument: str, given: Any, default_name: Callable[[Any], str | None]) -> dict[str, Any]:
    """Makes a dict with distinct names from one alternative, or from a list or dict of them.

    Args:
        argument: What the user's argument is called, for messages.
        default_name: Names an alternative that is not in a dict. Otherwise its position does.
    """
    if isinstance(given, Mapping):
        names, items = [str(name) for name in given], list(given.values())
    else:
        items = list(given) if isinstance(given, list | tuple) else [given]
        names = [default_name(item) or str(i) for i, item in enumerate(items)]
    if not items:
        raise ValueError(f"{argument} is empty, but must hold at least one alternative.")
    if len(set(names)) < len(names):
        names = [f"{name} #{i}" for i, name in enumerate(names, 1)]
    return dict(zip(names, items, strict=True))


def real_array(name: str, value: Any) -> np.ndarray:
    """Converts the argument `name` to floats, and refuses complex or masked numbers."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("they are complex")
        if np.ma.is_masked(value):
            raise TypeError("some are masked")
        return np.asarray(value, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None


def with_distributions(source: Source) -> Source:
    """Checks the probabilities, and makes those of each state and action sum to 1."""
    entries = source.entries
    group = entries.groupby(ROW).ngroup().to_numpy()
    decimals = np.nan_to_num(entries.get("decimals", 0))
    probability = distributions(entries["probability"].to_numpy(), group, source.place, decimals)
    return source._replace(entries=entries.assign(probability=probability))


def check_dead_ends(source: Source) -> None:
    """Refuses a next state that has no rows of its own, unless the episode ends there.

    It may be misspelt or forgotten, so to take it as absorbing would be a guess.
    """
    entries = source.entries
    dead = ~(entries["next_state"].isin(entries["state"]) | entries.get("ends", False))
    if dead.any():
        label = source.states[entries["next_state"][dead].iloc[0]]
        source.refuse(
            dead,
            f"no row leaves the next state {label!r}. Check its spelling, or give it rows. If "
            "nothing more happens there, give it a row that stays there and pays 0, or mark the "
            "rows that enter it as true in a column 'terminated'.",
        )


def check_rewards(source: Source) -> None:
    """Refuses a reward that is not finite."""
    rewards = source.entries["reward"].to_numpy()
    if (bad := ~np.isfinite(rewards)).any():
        source.refuse(bad, f"the reward is {rewards[bad][0]}, not finite.")


def merged(source: Source) -> Source:
    """Adds up the probabilities of entries that lead to the same state for the same reward.

    Rewards are never averaged. An error in the model can move probability from one outcome to
    another, so their mean is not known.
    """
    entries = source.entries
    if not (repeated := entries.duplicated(OUTCOME)).any():
        return source
    totals = entries.groupby(OUTCOME, dropna=False)["probability"].transform("sum")
    return source._replace(entries=entries.assign(probability=totals)[~repeated])


def check_same_size(sources: Sequence[Source]) -> None:
    """Refuses alternatives of different sizes, for loaders whose labels are mere positions."""
    sizes = {f"{len(s.states)} and {len(s.actions)}": s.origin for s in sources}
    if len(sizes) > 1:
        counts = "; ".join(f"{origin} has {size}" for size, origin in sizes.items())
        raise ValueError(f"Alternatives must have the same states and actions: {counts}.")

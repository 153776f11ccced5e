"""Splits a log's episodes into those that fit a policy, stop its training, and judge it.

The judging episodes must be independent of the others. Under a fixed logging policy a random split
gives that. One that learns passes early outcomes on to later episodes, so its log is cut in time.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from confbound.numerics import (
    positive_integer,
)
from confbound.offpolicy._dataset import Dataset
from confbound.offpolicy._findings import OffPolicyQuestion
from confbound.offpolicy._range import LoggedReturn
from confbound.offpolicy._rows import features_of, refuse_going_back
from confbound.steps import propensities_drift

_FEWEST_EPISODES = 4
# Of the training episodes, this share only says when to stop.
_HELD_BACK = 0.25


class Split(NamedTuple):
    """Marks the arranged rows that fit the params, that stop training, and that judge."""

    fits: np.ndarray
    checks: np.ndarray
    judges: np.ndarray


def split_episodes(data: Dataset, wanted: int | None, key: PRNGKeyArray, in_time: bool) -> Split:
    """Splits whole episodes, or whole units, at random or else in the order of time.

    `wanted` is the number that train, or None for half. A share of those only says when to stop.
    """
    if not isinstance(data, Dataset):
        raise ValueError(f"data must be an offpolicy.Dataset, not a {type(data).__name__}.")
    episode = np.cumsum(np.asarray(data.episodes.step) == 0) - 1
    if data.episodes.unit is not None:
        if in_time:
            raise ValueError(
                "Units are not independent under a logging policy that learns from them."
            )
        episode = np.asarray(data.episodes.unit)
    count = int(episode.max()) + 1
    cut = count // 2 if wanted is None else positive_integer("train_episodes", wanted)
    if not _FEWEST_EPISODES <= cut < count:
        raise ValueError(
            f"The log has {count:,} episodes, of which {cut:,} would train. That takes at least "
            f"{_FEWEST_EPISODES}, and must leave some to certify."
        )
    if in_time:
        trains, judges = _cut_in_time(data, cut)
    else:
        # Never by their places: files are often sorted by outcome.
        judges = np.asarray(jax.random.permutation(key, count)) >= cut
        trains = ~judges
    shuffled = np.asarray(
        jax.random.permutation(jax.random.fold_in(key, 1), np.flatnonzero(trains))
    )
    checks = np.isin(np.arange(count), shuffled[: round(_HELD_BACK * len(shuffled))])
    return Split((trains & ~checks)[episode], checks[episode], judges[episode])


def refuse_drift(data: Dataset) -> None:
    """Raises if the logging policy seems to have learnt while it was logging.

    A policy that learns passes the outcomes of judging episodes on to later training ones, which
    makes a random split unsound.
    """
    if data.design is not None:
        return
    is_first = np.asarray(data.episodes.step) == 0
    starts = data.episodes.arranged(np.arange(len(data)))[is_first]
    totals = np.add.reduceat(data.episodes.arranged(np.asarray(data.reward)), is_first.nonzero()[0])
    in_time = np.argsort(starts if data.time is None else np.asarray(data.time)[starts])
    starts, changes = starts[in_time], np.diff(totals[in_time])
    # A file that is sorted by outcome has lost its order of time, so nothing can be seen in it.
    if changes.any() and ((changes >= 0).all() or (changes <= 0).all()):
        return
    features = features_of(data.observation, None).values()
    if propensities_drift(data.propensity[starts], (feature[starts] for feature in features)):
        raise ValueError(
            "The probabilities change along the log, so the logging policy may have learnt from "
            "earlier episodes, and a random split would be unsound. If it did, give "
            "learning_logger=True and `current`, in Python. If it did not, say "
            "learning_logger=False (--assume independent)."
        )


def _cut_in_time(data: Dataset, cut: int) -> tuple[np.ndarray, np.ndarray]:
    """Marks the episodes that train and those that judge, for a logging policy that learns.

    All but the first `cut` to start judge. Of the others, only those that had ended by then may
    train, since a later step could depend on a judging episode.
    """
    time = np.arange(len(data)) if data.time is None else np.asarray(data.time)
    refuse_going_back(time, data.episodes)
    time = data.episodes.arranged(time)
    is_first = np.asarray(data.episodes.step) == 0
    starts, ends = time[is_first], time[np.asarray(data.episodes.is_last)]
    boundary = np.sort(starts)[cut]
    if (ended := ends < boundary).sum() < _FEWEST_EPISODES:
        raise ValueError(
            f"Only {ended.sum()} episodes had ended when the first certifying one began. Raise "
            "train_episodes."
        )
    return ended, starts >= boundary


def restricted(question: OffPolicyQuestion, places: np.ndarray) -> OffPolicyQuestion:
    """Restricts a question to the whole episodes at these places among the arranged rows."""
    data, rows = question.data.take(places)

    def part_of(task: LoggedReturn) -> LoggedReturn:
        later = tuple(jnp.asarray(np.asarray(x)[places]) if x.ndim else x for x in task.later)
        return dataclasses.replace(
            task, reward=jnp.asarray(np.asarray(task.reward)[rows]), later=later
        )

    floors = tuple(floor._replace(task=part_of(floor.task)) for floor in question.floors)
    return dataclasses.replace(question, data=data, task=part_of(question.task), floors=floors)

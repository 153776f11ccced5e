"""How rows make up episodes, and a scan along all of them that costs their total length."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from confbound.numerics import is_traced, select

State = TypeVar("State")


class Episodes(eqx.Module):
    """The rows arranged episode by episode, each in time order. All arrays follow that order.

    Attributes:
        order: Where each row stands in the data. None if each row is a whole episode.
        step: How many rows of its episode came before it.
        terminated: Whether nothing could be earned after it.
        longest: No episode has more rows.
    """

    order: Int[Array, " n"] | None
    step: Int[Array, " n"]
    terminated: Bool[Array, " n"]
    longest: int = eqx.field(static=True)

    @property
    def is_last(self) -> Bool[Array, " n"]:
        return jnp.append(self.step[1:] == 0, True)

    @property
    def count(self) -> Int[Array, ""]:
        return (self.step == 0).sum()

    def arranged(self, rows: PyTree) -> PyTree:
        return rows if self.order is None else jax.tree.map(lambda x: x[self.order], rows)

    def mean(self, values: Array) -> Array:
        """Of the values at the last row of each episode."""
        return jnp.where(self.is_last, values, 0).sum() / self.count

    def before(self, values: Array, first: Array | float) -> Array:
        """The value at the row before, or `first` where an episode begins."""
        return jnp.where(self.step == 0, first, jnp.roll(values, 1))

    def at_end(self, values: Array) -> Array:
        """The value at the last row of each row's episode."""
        places = jnp.where(self.is_last, jnp.arange(len(values)), len(values))
        return values[jax.lax.cummin(places, reverse=True)]

    def scan(self, advance: Callable[[State, Any], State], start: State, rows: PyTree) -> State:
        """The state after each row, where every episode begins in `start`.

        The rows are cut into lanes as long as the longest episode, which advance side by side. Each
        first runs through the lane before it, in which any episode that it takes over began.
        """
        if self.longest == 1:
            return advance(start, rows)
        count = len(self.step)
        lanes = -(-count // self.longest)
        run_up = self.longest - 1 if lanes > 1 else 0
        places = jnp.arange(-run_up, self.longest)[:, None] + self.longest * jnp.arange(lanes)
        by_lane = jax.tree.map(lambda x: x[places.clip(0, count - 1)], (self.step == 0, rows))
        fresh = jax.tree.map(lambda x: jnp.broadcast_to(x, lanes), start)

        def one_step(state: State, entry: tuple[Array, Any]) -> tuple[State, State]:
            is_first, row = entry
            state = advance(select(is_first, fresh, state), row)
            return state, state

        states = jax.lax.scan(one_step, fresh, by_lane)[1]
        return jax.tree.map(lambda x: x[run_up:].T.ravel()[:count], states)


def single_steps(count: int) -> Episodes:
    return Episodes(None, jnp.zeros(count, np.int32), jnp.ones(count, bool), 1)


def arrange(episode: Any, step: Any, terminated: Any) -> tuple[Episodes, dict[str, Any]]:
    """The episodes, and for each fault that they could have, which arranged rows have it."""
    xp = jnp if is_traced((episode, step, terminated)) else np
    places = xp.arange(len(episode), dtype=np.int32)
    episode = xp.asarray(episode)
    order = xp.lexsort((places if step is None else xp.asarray(step), episode)).astype(np.int32)
    is_first = xp.append(True, episode[order][1:] != episode[order][:-1])
    running_max: Any = np.maximum.accumulate if xp is np else jax.lax.cummax
    counted = places - running_max(xp.where(is_first, places, 0))
    ended = xp.asarray(terminated)[order]
    faults = {
        "the episode has terminated, yet has more rows. Give each episode a name of its own": (
            ended & xp.append(~is_first[1:], False)
        )
    }
    if step is not None:
        given = xp.asarray(step)[order]
        faults[
            "a step of its episode is missing or repeated. Steps must count up from 0, or from 1, "
            "in every episode. If these are times, sort the rows by them and leave `step` out"
        ] = given != counted + (given.min() == 1)
    longest = int(counted.max()) + 1 if xp is np else len(places)
    return Episodes(jnp.asarray(order), jnp.asarray(counted), jnp.asarray(ended), longest), faults

"""The states that a pair visits: its discounted occupancy, and the late states that it leaves out.

A sample of the occupancy ends at a time called the cut here. That is the horizon, or the time that
fewer than one of the samples would outlast, if that is sooner. The states after the cut have little
weight, but a large loss among them still counts. So a few episodes run on for as long again. They
give states to probe, and show how far the cut moves the occupancy in Wasserstein distance. The bias
of any mean over the occupancy is at most that distance times the slope of what is averaged.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound.continuous._system._simulator import discount_weights
from confbound.continuous._theorems._estimates import Estimate, geometric_tail
from confbound.continuous._theorems._flat import FlatSimulator
from confbound.continuous._theorems._slopes import Vector, apart
from confbound.numerics import frozen

States = Float[Array, "states n"]

# The cut's shift is a mean over few episodes, so it is taken this many standard errors higher.
_SHIFT_ERRORS = 3


class Visits:
    """Draws the states of one pair, none of which has a gradient.

    Attributes:
        late_states: One state from each of a few episodes, at times spread evenly after the cut.
    """

    def __init__(
        self,
        flat: FlatSimulator,
        params: PyTree,
        horizon: int,
        samples: int,
        late_keys: PRNGKeyArray,
    ) -> None:
        """Finds the cut for this many samples, and runs an episode past it for each late key."""
        self._flat = flat
        self._params = frozen(params)
        self._horizon = horizon
        # An episode is still running at time t with chance γ^t.
        self._survival = frozen(discount_weights(flat.simulator, 2 * horizon + 1))
        self._cut = (self._survival[1:horizon] * samples >= 1).sum()
        self._end = 2 * (self._cut + 1)
        count = len(late_keys)
        times = self._end - jnp.arange(count) * (self._end - self._cut) // count
        self.late_states, self._strays, self._strides = frozen(
            jax.vmap(self._run_past_cut)(late_keys, times)
        )

    def occupancy(self, key: PRNGKeyArray, count: int) -> States:
        """Draws `count` independent states from the discounted occupancy.

        Each comes from its own episode, which is stopped at a geometric time that starts from 0, or
        at the cut.
        """
        times = jnp.arange(self._horizon - 1)

        def episode(key: PRNGKeyArray) -> Vector:
            time_key, path_key = jax.random.split(key)
            # One uniform draw is below γ^t with probability γ^t, which makes the stopping time
            # geometric.
            draw = jax.random.uniform(time_key, (), self._survival.dtype)
            goes_on = (draw < self._survival[1 : self._horizon]) & (times < self._cut)

            def step(state: Vector, now: tuple[Array, Array]) -> tuple[Vector, None]:
                following, _ = self._flat.advance(self._params, state, path_key, now[0])
                return jnp.where(now[1], following, state), None

            return jax.lax.scan(step, self._flat.start(self._params, path_key), (times, goes_on))[0]

        return frozen(jax.vmap(episode)(jax.random.split(key, count)))

    def cut_shift(self, stretch: Array) -> Array:
        """Estimates how far the cut can move the occupancy, in Wasserstein distance.

        `stretch` is the Lipschitz constant of this pair's step. The result is `inf` if the states
        run away faster than the discount shrinks their weight.
        """
        discount, end = self._flat.simulator.discount, self._end
        # Up to the end of the late episodes, each state is as far from the cut's as was measured.
        times = jnp.arange(1, len(self._survival))
        stops = jnp.where(times < end, 1 - discount, times == end) * self._survival[1:]
        measured = (stops * self._strays).sum(1)
        # After that, each step moves the distribution by at most `stretch` times the step before.
        rate = discount * stretch
        later = self._survival[end] * self._strides[:, end - 1] * rate / (1 - rate)
        # That sum may diverge although the states stay near, so then the steps' trend stands in.
        trend = geometric_tail(self._survival[1:] * self._strides.mean(0), end)
        shift = Estimate.of(measured + jnp.where(rate < 1, later, 0))
        return frozen(shift.mean + _SHIFT_ERRORS * shift.error + jnp.where(rate < 1, 0, trend))

    def _run_past_cut(self, key: PRNGKeyArray, kept_time: Array) -> tuple[Vector, Array, Array]:
        """Runs one late episode.

        Returns:
            Its state at `kept_time`. Then, for each time from 1, the distance of its state from
            that at the cut, which is 0 until the cut, and the length of the step that led to it.
        """
        measure = functools.partial(apart, self._flat.distance)

        def step(states: tuple[Vector, ...], time: Array) -> tuple[tuple[Vector, ...], tuple]:
            state, at_cut, kept = states
            following, _ = self._flat.advance(self._params, state, key, time)
            following = jnp.where(time < self._end, following, state)
            at_cut = jnp.where(time < self._cut, following, at_cut)
            kept = jnp.where(time < kept_time, following, kept)
            distances = measure(following, at_cut), measure(following, state)
            return (following, at_cut, kept), distances

        start = self._flat.start(self._params, key)
        (*_, kept), distances = jax.lax.scan(step, (start,) * 3, jnp.arange(2 * self._horizon))
        return kept, *distances

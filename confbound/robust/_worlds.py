"""One pair in all of the worlds at once.

A quantity's two ends are kept as two lower bounds: entry 0 on the quantity, and entry 1 on its
negative. So each formula is written once, and `[::-1]` turns to the other end.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from confbound.model import (
    Chain,
    backup,
    closure,
    live_states,
    push,
    reward_sizes,
    safe_initial,
    weights,
    with_weights,
)
from confbound.numerics import Interval, depth, frozen, growth, largest, total, totals
from confbound.robust._errors import Box, Errors, Rows
from confbound.robust._fixed_point import Ticks, lower_solution
from confbound.values import Change, mean_reward

# A clock is good enough once every tick is this near to 1.
_UNEVEN_TICKS = 0.1


def both_ends(function: Callable[..., Array], *signed: Array) -> Array:
    """`function(sign, *signed)` for each end."""
    return jax.vmap(function)(jnp.array([1, -1], signed[0].dtype), *signed)


class _Clock(NamedTuple):
    """τ, and for each row the ends of γp·τ over the worlds."""

    remaining: Float[Array, " S"]
    onward: Interval


class Worlds:
    """A pair whose rows are anywhere in their sets. Values are centred, as the critic's are.

    Attributes:
        visited: Holds every state that either pair can take a step from, in any world.
        precision: Exceeds the relative rounding error of a backup, by a chain or by their step.
    """

    def __init__(
        self, change: Change, chain: Chain, sets: list[Errors], visited: Array, iterations: int
    ) -> None:
        self.change = change
        self.chain = chain
        self.sets = sets
        self.visited = visited
        self.iterations = iterations
        critic = change.baseline.critic
        self._reward = mean_reward(chain.config, critic.rewards(change.mdp, chain.config))
        sizes = reward_sizes(change.mdp, chain.config, critic.offset)
        self._reward_size = mean_reward(chain.config, sizes)
        dtype = change.scale.dtype
        roundings = 3 * change.row_terms + 2 * depth(weights(chain.config).shape[-1] + 1)
        roundings += 3 * chain.policy.shape[1] + change.mdp.state_metric.roundings(dtype) + 48
        self.precision = growth(roundings, dtype)
        self._by_action = growth(2 * chain.policy.shape[1] + 16, dtype)
        self.clock = self._discounting() if change.mdp.terminal is None else frozen(self._timed())

    def drop(self, values: Interval, sign: Array | None) -> Rows:
        """At least -E·(sign·r + v), for every v within `values`."""
        drops = [errors.drop(values, sign, self.precision) for errors in self.sets]
        return drops[0] if len(drops) == 1 else -largest(-jnp.stack(drops), 0)

    def least(self, values: Float[Array, " S"], sign: Array | None = None) -> Rows:
        """At most p·(sign·r + γv) in every world: ⌊·⌋ of the theory."""
        onward = self.change.discount * values
        expected = backup(self.chain.config, onward)
        size = jnp.abs(onward).max()
        if sign is not None:
            expected += sign * self._reward
            size += self._reward_size
        rounding = self.precision * jax.lax.stop_gradient(size)
        return expected - self.drop(Interval(onward, onward), sign) - rounding

    def mixed(self, shares: Float[Array, "rules S A"], rows: Rows) -> Float[Array, "rules S"]:
        """At most Σₐ share·row."""
        mean, size = totals(shares * rows, shares * jnp.abs(rows))
        return mean - self._by_action * jax.lax.stop_gradient(size)

    def ticks(self, shares: Float[Array, "rules S A"]) -> Ticks:
        """For rules that go on through each action with these weights."""
        remaining, onward = self.clock
        shares = jax.lax.stop_gradient(shares)
        error = self._by_action * remaining
        shortest = remaining - total(shares * onward.upper) - error
        longest = remaining - total(shares * onward.lower) + error
        ticking = self.visited & (shortest > 0)
        tick = Interval(jnp.where(ticking, shortest, 1), jnp.where(ticking, longest, 1))
        return Ticks(remaining, tick, self.visited, (ticking == self.visited).all())

    def least_values(self, sign: Array) -> Float[Array, " S"]:
        """At most sign·v in every world."""
        policy = self.chain.policy[None]

        def rule(values: Array) -> Array:
            return self.mixed(policy, self.least(values, sign))

        start = sign * self.change.baseline.critic.values
        return lower_solution(rule, start, self.ticks(policy), self.iterations)

    def values(self) -> tuple[Float[Array, "2 S"], Float[Array, "2 S A"]]:
        """The ends of v and q."""
        signs = jnp.array([1, -1], self.precision.dtype)
        values = jax.vmap(self.least_values)(signs)
        return values, jax.vmap(self.least)(values, signs)

    def _discounting(self) -> _Clock:
        discount = jax.lax.stop_gradient(self.change.discount)
        return _Clock(jnp.ones_like(self.change.occupancy), Interval(discount, discount))

    def _timed(self) -> _Clock:
        """Iterates towards the longest expected episodes of any world."""
        policy = self.chain.policy

        def longer(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            remaining, _, count = state
            following = jnp.where(self.visited, 1 - total(policy * self.least(-remaining)), 0)
            return jax.lax.stop_gradient(
                (following, jnp.abs(following - remaining).max(), count + 1)
            )

        start = jnp.where(self.visited, jnp.maximum(self.change.baseline.clock.remaining, 1), 0)  # pyright: ignore[reportAttributeAccessIssue]
        remaining, *_ = jax.lax.while_loop(
            lambda state: (state[1] > _UNEVEN_TICKS) & (state[2] < self.iterations),
            longer,
            (jax.lax.stop_gradient(start), jnp.array(jnp.inf, start.dtype), jnp.array(0)),
        )
        remaining = jnp.where(self.visited, jnp.maximum(remaining, 1), 0)
        least, negated = jax.vmap(self.least)(jnp.stack([remaining, -remaining]))
        return _Clock(remaining, Interval(jnp.maximum(least, 0), -negated))


def visited_states(change: Change, *sides: tuple[Chain, list[Errors]]) -> Bool[Array, " S"]:
    """Those that are not terminal, and that the pairs can reach by turns in some world."""
    live = live_states(change.mdp)
    if change.mdp.terminal is None:
        return live
    sides = frozen(sides)

    def following(states: Array) -> Array:
        return jnp.stack([_reached(chain, sets, states) for chain, sets in sides]).any(0)

    return live & closure(safe_initial(change.mdp) > 0, following)[0]


def _reached(chain: Chain, sets: list[Errors], states: Array) -> Bool[Array, " S"]:
    taken = jnp.sign(chain.policy) * states[:, None]

    def within(errors: Errors) -> Array:
        possible = weights(chain.config) > 0
        if isinstance(errors, Box):
            possible |= errors.limits.upper > 0
        anywhere = errors.elsewhere if isinstance(errors, Box) else errors.radius  # pyright: ignore[reportAttributeAccessIssue]
        arrivals = push(with_weights(chain.config, possible.astype(taken.dtype)), taken) > 0
        return arrivals if anywhere is None else arrivals | (taken * jnp.sign(anywhere)).any()

    return jnp.stack([within(errors) for errors in sets]).all(0)

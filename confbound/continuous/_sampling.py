"""Running episodes: plain ones for a search, and paired ones, in rounds, for a certificate.

Each round's length depends only on the rounds before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from confbound.continuous._limits import Limits, discount_weights
from confbound.continuous._params import Stack
from confbound.continuous._simulator import Position, Simulator
from confbound.continuous._system import still_possible
from confbound.numerics import (
    Basis,
    Interval,
    anywhere,
    finite_or_zero,
    growth,
    magnitude,
    select,
    with_slope_of,
)
from confbound.statistics import adaptive_lower_bound, likely_margin

Carry = TypeVar("Carry")

# The tail that is cut off, as a share of the margin. For given steps, this is narrowest.
_TAIL_SHARE = 0.08
_FEWEST_PER_ROUND = 256
_ROUNDS = 16
# A wish to stop is looked at each time that the samples have grown by this factor.
_LOOK_RATIO = 1.25


class Side(NamedTuple):
    """One side's episodes so far. The rest of the fields are evidence against declared ranges.

    Attributes:
        steps: How many it has taken.
        rewards: The least and greatest reward, with 0 for a step after its end.
        future: Encloses the return still to come, if `return_range` held at every earlier step.
    """

    position: Position
    steps: Int[Array, "*episodes"]
    rewards: Interval
    future: Interval
    breaks_range: Bool[Array, "*episodes"]


class Paired(NamedTuple):
    """Episodes of the current params `[E]` and of several candidates `[K, E]`, under shared keys.

    Attributes:
        gain: The sum of the discounted differences of their rewards.
        size: The same sum for the sizes of the differences.
        level: The same for the sizes of the rewards.
        excess: The most by which a difference was above its limit.
    """

    old: Side
    new: Side
    gain: Float[Array, "K E"]
    size: Float[Array, "K E"]
    level: Float[Array, "K E"]
    excess: Float[Array, "K E"]


def paired_episodes(
    simulator: Simulator,
    params: PyTree,
    candidates: Stack,
    keys: PRNGKeyArray,
    horizon: Array | int,
    per_step: Float[Array, "K steps"],
) -> tuple[Paired, Float[Array, "steps K"]]:
    """Runs for at most `horizon` steps. Also gives the largest discounted difference at each."""
    weights = discount_weights(simulator, per_step.shape[1])
    nothing = jnp.zeros((candidates.size, len(keys)), simulator.dtype)

    def start(params: PyTree) -> Side:
        return jax.vmap(lambda key: _start(simulator, params, key))(keys)

    def advance(paired: Paired, time: Array) -> tuple[Paired, Array]:
        def step(params: PyTree, side: Side, wanted: Array) -> tuple[Side, Array]:
            def one(side: Side, key: PRNGKeyArray, wanted: Array) -> tuple[Side, Array]:
                return _advance(simulator, params, side, key, time, wanted)

            return jax.vmap(one)(side, keys, wanted)

        going = paired.old.position.alive | paired.new.position.alive
        old, old_reward = step(params, paired.old, going.any(0))
        new, new_reward = candidates.map(step, paired.new, going)
        # Subtracting step by step keeps a small gain from being lost in two large returns.
        difference = new_reward - old_reward
        size = weights[time] * magnitude(difference)
        level = weights[time] * (jnp.abs(new_reward) + jnp.abs(old_reward))
        excess = jnp.abs(difference) - per_step[:, time, None]
        evidence = paired.size + size, paired.level + level, jnp.maximum(paired.excess, excess)
        gain = paired.gain + weights[time] * difference
        return Paired(old, new, gain, *jax.lax.stop_gradient(evidence)), size.max(1)

    def unfinished(paired: Paired, time: Array) -> Array:
        return (time < horizon) & (paired.old.position.alive | paired.new.position.alive).any()

    first = Paired(start(params), candidates.map(start), nothing, nothing, nothing, nothing)
    return _while_scan(unfinished, advance, first, len(weights), idle=nothing[:, 0])


def returns_of(
    simulator: Simulator, stack: Stack, keys: PRNGKeyArray, horizon: int
) -> tuple[Float[Array, "K E"], list[Float[Array, "K E"]]]:
    """Truncated returns, and the least that each episode returns under each floor's reward.

    The keys are `[E]` if the params share them, and otherwise `[K, E]`.
    """
    weights = discount_weights(simulator, horizon)

    def for_each(function: Callable[..., Any], *rows: PyTree) -> Any:
        def of_params(params: PyTree, own_keys: PRNGKeyArray, *row: PyTree) -> Any:
            return jax.vmap(lambda key, *one: function(params, key, *one))(own_keys, *row)

        if keys.ndim == 2:
            return stack.map(of_params, keys, *rows)
        return stack.map(lambda params, *row: of_params(params, keys, *row), *rows)

    def advance(carry: tuple[Position, Array], time: Array) -> tuple[tuple[Position, Array], None]:
        positions, returns = carry
        positions, rewards = for_each(
            lambda params, key, position: simulator.advance(params, position, key, time), positions
        )
        return (positions, returns + weights[time] * rewards), None

    start = for_each(simulator.start), jnp.zeros((stack.size, keys.shape[-1]), simulator.dtype)
    (last, returns), _ = _while_scan(lambda x, _: x[0].alive.any(), advance, start, horizon, None)
    return returns, [ends.lower for ends in simulator.floor_ends(last)]


def _while_scan(
    unfinished: Callable[[Carry, Array], Array],
    advance: Callable[[Carry, Array], tuple[Carry, Any]],
    start: Carry,
    steps: int,
    idle: Any,
) -> tuple[Carry, Any]:
    """A scan whose last steps cost nothing. Unlike a while loop, it has a gradient."""

    @jax.checkpoint
    def step(carry: Carry, time: Array) -> tuple[Carry, Any]:
        goes_on = unfinished(carry, time)
        # Under `vmap` the step is taken if any of the batch needs it, and kept by those that do.
        return jax.lax.cond(
            anywhere(goes_on),
            lambda: select(goes_on, advance(carry, time), (carry, idle)),
            lambda: (carry, idle),
        )

    return jax.lax.scan(step, start, jnp.arange(steps))


def _start(simulator: Simulator, params: PyTree, key: PRNGKeyArray) -> Side:
    infinity = jnp.array(jnp.inf, simulator.dtype)
    return Side(
        position=simulator.start(params, key),
        steps=jnp.zeros((), "int32"),
        rewards=Interval(infinity, -infinity),
        future=Interval(-infinity, infinity),
        breaks_range=jnp.array(False),
    )


def _advance(
    simulator: Simulator, params: PyTree, side: Side, key: PRNGKeyArray, time: Array, wanted: Array
) -> tuple[Side, Array]:
    """`wanted` says whether this step's reward is compared with that of an episode that goes on."""
    position, reward = simulator.advance(params, side.position, key, time)
    seen = jax.lax.stop_gradient(reward)
    rewards = Interval(
        jnp.where(wanted, jnp.minimum(side.rewards.lower, seen), side.rewards.lower),
        jnp.where(wanted, jnp.maximum(side.rewards.upper, seen), side.rewards.upper),
    )
    limits = simulator.system.return_range
    future, broken = still_possible(side.future, seen, position.alive, limits, simulator.discount)
    breaks_range = side.breaks_range | (side.position.alive & broken)
    return Side(position, side.steps + side.position.alive, rewards, future, breaks_range), reward


class Sampling(eqx.Module):
    """How to sample: the options of `certify`, which documents them.

    Attributes:
        longest: The most steps that any episode is run for.
        shortest: The steps that the constraints need.
        ends_by: The steps within which an environment says that it ends them, if that is relied on.
    """

    samples: int = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)
    longest: int = eqx.field(static=True)
    stop_at_sign: bool = eqx.field(static=True, default=False)
    stop_at_width: Float[Array, ""] | None = None
    ends_by: int | None = eqx.field(static=True, default=None)
    shortest: int = eqx.field(static=True, default=1)
    estimate: bool = eqx.field(static=True, default=False)

    @property
    def basis(self) -> Basis:
        return "estimated" if self.estimate else "statistical"

    @property
    def rounds(self) -> int:
        most = 1024 if jax.default_backend() == "cpu" else 2**15
        return -(-self.samples // int(np.clip(self.samples // _ROUNDS, _FEWEST_PER_ROUND, most)))

    @property
    def per_round(self) -> int:
        return -(-self.samples // self.rounds)


class FloorDraws(NamedTuple):
    """Each episode's return under one floor's reward, and whether any contradicts its range."""

    old: Interval
    new: Interval
    breaks_range: Bool[Array, " K"]


class Draws(NamedTuple):
    """For each candidate `[K]`, what its episodes have shown. Entries from `drawn` on are 0.

    Attributes:
        gains: Each episode's difference of returns, as far as it was run.
        ends: Enclose the whole difference: they add the tail that was cut off, and rounding.
        edges: What `adaptive_lower_bound` should tell apart quickly.
        steps: Those that the simulator took, for the candidate and the current params.
        longest: The most that it took in one episode.
        rewards: The least and greatest that were seen.
        breaks_range: Whether an episode contradicts `return_range`.
        breaks_limits: Whether one step's rewards were further apart than the constants allow.
    """

    drawn: Int[Array, ""]
    gains: Float[Array, "K n"]
    ends: Interval
    edges: Float[Array, "K n"]
    steps: Float[Array, " K"]
    longest: Float[Array, " K"]
    rewards: Interval
    breaks_range: Bool[Array, " K"]
    breaks_limits: Bool[Array, " K"]
    floors: tuple[FloorDraws, ...]

    def mean(self, values: Float[Array, "K n"]) -> Float[Array, " K"]:
        return values.sum(-1) / jnp.maximum(self.drawn, 1)

    @property
    def spread(self) -> Float[Array, " K"]:
        """The standard deviation of the gains, with slope 0 at 0."""
        drawn = jnp.arange(self.gains.shape[-1]) < self.drawn
        unit = jax.lax.stop_gradient(jnp.abs(self.gains).max(-1, keepdims=True))
        unit = jnp.where(unit > 0, unit, 1)
        deviations = drawn * (self.gains - self.mean(self.gains)[:, None]) / unit
        variance = self.mean(deviations**2)
        noise = (16 * jnp.finfo(variance.dtype).eps) ** 2
        return unit[:, 0] * jnp.where(variance > noise, jnp.sqrt(jnp.maximum(variance, noise)), 0)


class Experiment(NamedTuple):
    """All that is settled before the first episode. `limits` has a leading axis `[K]`.

    Attributes:
        failure: The chance with which one end of one candidate's interval may fail.
    """

    simulator: Simulator
    params: PyTree
    candidates: Stack
    limits: Limits
    failure: Float[Array, ""]
    sampling: Sampling

    def run(self, key: PRNGKeyArray) -> Draws:
        sampling = self.sampling
        looks = np.ceil(_LOOK_RATIO ** np.arange(100))
        may_stop = sampling.stop_at_sign or sampling.stop_at_width is not None

        @jax.checkpoint
        def play(draws: Draws, index: Array) -> Draws:
            return self._round(draws, jax.random.fold_in(key, index))

        def step(state: tuple[Draws, Array], index: Array) -> tuple[tuple[Draws, Array], None]:
            draws, stopped = state
            if not may_stop:
                return (play(draws, index), stopped), None
            played = jax.lax.cond(anywhere(~stopped), play, lambda draws, _: draws, draws, index)
            draws = select(stopped, draws, played)
            looking = ~stopped & (index + 1 == looks).any()
            frozen = jax.lax.stop_gradient(draws)
            is_clear = jax.lax.cond(anywhere(looking), self._is_clear, lambda _: stopped, frozen)
            return (draws, stopped | looking & is_clear), None

        start = self._nothing_drawn(), jnp.array(False)
        (draws, _), _ = jax.lax.scan(step, start, jnp.arange(sampling.rounds))
        return draws

    def interval(self, draws: Draws) -> Interval:
        """By betting if there is a guarantee. The slope is that of a smooth forecast of it."""
        limit = finite_or_zero(self.limits.whole)
        if self.sampling.estimate:
            limit = magnitude(draws.gains).max(-1)
        margin = likely_margin(draws.spread, limit, draws.drawn, self.failure)
        forecast = Interval(
            draws.mean(draws.ends.lower) - margin, draws.mean(draws.ends.upper) + margin
        )
        if self.sampling.estimate:
            return forecast

        def bound(samples: Array, floor: Array, edges: Array) -> Array:
            return adaptive_lower_bound(samples, floor, self.failure, count=draws.drawn, edge=edges)

        sides = jnp.stack([draws.ends.lower, -draws.ends.upper])
        frozen = jax.lax.stop_gradient((sides, -limit, draws.edges))
        lower, negated = jax.vmap(jax.vmap(bound), (0, None, None))(*frozen)
        return Interval(
            with_slope_of(lower, forecast.lower), with_slope_of(-negated, forecast.upper)
        )

    def _nothing_drawn(self) -> Draws:
        count = self.candidates.size
        zeros = jnp.zeros((count, self.sampling.samples), self.simulator.dtype)
        infinity = jnp.full(count, jnp.inf, self.simulator.dtype)
        no = jnp.zeros(count, bool)
        rewards = Interval(infinity, -infinity)
        ends, steps = Interval(zeros, zeros), zeros[:, 0]
        floors = (FloorDraws(ends, ends, no),) * len(self.simulator.floors)
        return Draws(jnp.array(0), zeros, ends, zeros, steps, steps, rewards, no, no, floors)

    def _round(self, draws: Draws, key: PRNGKeyArray) -> Draws:
        size = self.sampling.per_round
        horizon = self._horizon(jax.lax.stop_gradient(draws))
        per_step = jax.lax.stop_gradient(self.limits.per_step)
        keys = jax.random.split(key, size)
        paired, _ = paired_episodes(
            self.simulator, self.params, self.candidates, keys, horizon, per_step
        )
        places = draws.drawn + jnp.arange(size)

        def record(column: Array, values: Array) -> Array:
            """The last round may have episodes to spare, which are dropped unseen."""
            return column.at[:, places].set(values, mode="drop")

        old, new = paired.old, paired.new
        floors = []
        ends = (self.simulator.floor_ends(side.position) for side in (old, new))
        tallies = old.position.tallies, new.position.tallies
        for drawn, before, after, *both in zip(draws.floors, *ends, *tallies, strict=True):
            broken = drawn.breaks_range | (both[0].breaks_range | both[1].breaks_range).any(1)
            recorded = jax.tree.map(record, (drawn.old, drawn.new), (before, after))
            floors.append(FloorDraws(*recorded, breaks_range=broken))
        least = jnp.minimum(old.rewards.lower, new.rewards.lower).min(1)
        greatest = jnp.maximum(old.rewards.upper, new.rewards.upper).max(1)
        tolerance = jnp.finfo(least.dtype).eps ** 0.5 * jnp.maximum(-least, greatest)
        return Draws(
            drawn=jnp.minimum(draws.drawn + size, self.sampling.samples),
            gains=record(draws.gains, paired.gain),
            ends=Interval(*map(record, draws.ends, self._ends(paired, horizon))),
            edges=record(draws.edges, self._edge(jax.lax.stop_gradient(draws))[:, None]),
            steps=draws.steps + (old.steps + new.steps).astype(least.dtype).sum(1),
            longest=jnp.maximum(draws.longest, jnp.maximum(old.steps, new.steps).max(1)),
            rewards=Interval(
                jnp.minimum(draws.rewards.lower, least), jnp.maximum(draws.rewards.upper, greatest)
            ),
            breaks_range=draws.breaks_range | (old.breaks_range | new.breaks_range).any(1),
            breaks_limits=draws.breaks_limits | (paired.excess.max(1) > tolerance),
            floors=tuple(floors),
        )

    def _horizon(self, draws: Draws) -> Array | int:
        """Long enough for the tail to be a small part of every candidate's likely margin."""
        if self.sampling.horizon is not None:
            return self.sampling.horizon
        tails = jax.lax.stop_gradient(self.limits.tails)
        limit = jnp.abs(draws.gains).max(-1) if self.sampling.estimate else tails[:, 0]
        margin = likely_margin(draws.spread, limit, self.sampling.samples, self.failure)
        # With no margin at all, as at the current params, only the gradient is left to serve.
        needed = (tails[:, :-1] > _TAIL_SHARE * margin[:, None]) | (margin[:, None] == 0)
        steps = (needed * jnp.arange(1, needed.shape[1] + 1)).max()
        return jnp.maximum(self.sampling.shortest, steps)

    def _ends(self, paired: Paired, horizon: Array | int) -> Interval:
        going_old, going_new = paired.old.position.alive, paired.new.position.alive
        tail = finite_or_zero(self.limits.tails[:, horizon, None]) * (going_old | going_new)
        lower, upper = -tail, tail
        if (limits := self.simulator.system.return_range) is not None:
            weight = discount_weights(self.simulator, self.sampling.longest + 1)[horizon]
            least, greatest = (weight * end.astype(tail.dtype) for end in limits)
            lower = jnp.maximum(lower, least * going_new - greatest * going_old)
            upper = jnp.minimum(upper, greatest * going_new - least * going_old)
        # The weights and the sum round by the step, and a simulator rounds each reward.
        rounding = growth(3 * horizon + 8, tail.dtype) * (paired.size + jax.lax.stop_gradient(tail))
        rounding += growth(4, tail.dtype) * paired.level
        return Interval(paired.gain + lower - rounding, paired.gain + upper + rounding)

    def _edge(self, draws: Draws) -> Float[Array, " K"]:
        edge = jnp.zeros_like(draws.steps)
        if self.sampling.stop_at_sign:
            noise = 2 * draws.spread / jnp.sqrt(jnp.maximum(draws.drawn, 1))
            edge = jnp.maximum(edge, jnp.abs(draws.mean(draws.gains)) - noise)
        if self.sampling.stop_at_width is not None:
            edge = jnp.maximum(edge, self.sampling.stop_at_width.astype(edge.dtype) / 2)
        return edge

    def _is_clear(self, draws: Draws) -> Bool[Array, ""]:
        lower, upper = self.interval(draws)
        clear = self.sampling.stop_at_sign & ((lower > 0) | (upper < 0))
        if self.sampling.stop_at_width is not None:
            clear |= upper - lower <= self.sampling.stop_at_width
        return clear.all()

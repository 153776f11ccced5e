"""From paired episodes to a confidence interval on the gain.

Each episode encloses one sample of the gain: its difference of returns so far, give or take what
was cut off at the horizon and what rounding may have changed. A betting confidence sequence
(Waudby-Smith and Ramdas, 2024) on the lower ends, and another on the upper ends, gives the
interval.

Episodes are run in rounds. Each round's horizon and bets depend only on the rounds before it, and a
confidence sequence holds at all times at once. So adapting the horizon, or stopping as soon as the
answer is clear, costs no confidence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from confbound.continuous._episodes._limits import DifferenceLimits
from confbound.continuous._episodes._rollouts import Paired, paired_episodes
from confbound.continuous._episodes._sampling import Sampling
from confbound.continuous._system._constraints import Standing
from confbound.continuous._system._simulator import Simulator, discount_weights
from confbound.continuous._system._stack import Stack
from confbound.numerics import (
    Interval,
    anywhere,
    finite_or_zero,
    growth,
    magnitude,
    select,
    with_slope_of,
)
from confbound.statistics import adaptive_lower_bound, likely_margin

# Episodes are cut where the rest is this share of the interval's margin. For a given number of
# simulator steps, that gives about the narrowest interval.
_TAIL_SHARE = 0.08
# A rule for stopping early is tested each time that the samples have grown by this factor.
_LOOK_RATIO = 1.25
# A candidate is given up if it could not pass even with a mean that has this chance to be too low.
_DOUBT = 0.05


class ConstraintDraws(NamedTuple):
    """Intervals around each episode's return under one constraint's reward, on both sides."""

    old: Interval
    new: Interval
    breaks_range: Bool[Array, " K"]


class Draws(NamedTuple):
    """What the episodes so far have shown, for each of K candidates.

    There is room for all n episodes, and the entries from `drawn` on are 0.

    Attributes:
        gains: Each episode's difference of returns, as far as it was run.
        ends: Enclose the whole difference, with the part that was cut off and with rounding.
        edges: The distance from the mean that the bet on each episode is tuned to detect.
        steps: The simulator steps that were taken, for the candidate and the current params.
        longest: The most steps in one episode.
        rewards: The least and greatest reward that was seen.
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
    constraints: tuple[ConstraintDraws, ...]

    def mean(self, values: Float[Array, "K n"]) -> Float[Array, " K"]:
        """Returns the mean of these values over the episodes that have been drawn."""
        return values.sum(-1) / jnp.maximum(self.drawn, 1)

    @property
    def spread(self) -> Float[Array, " K"]:
        """Returns the standard deviation of the gains, with a gradient of 0 where it is 0."""
        drawn = jnp.arange(self.gains.shape[-1]) < self.drawn
        # Dividing by the largest gain keeps the squares from underflowing or overflowing.
        unit = jax.lax.stop_gradient(jnp.abs(self.gains).max(-1, keepdims=True))
        unit = jnp.where(unit > 0, unit, 1)
        deviations = drawn * (self.gains - self.mean(self.gains)[:, None]) / unit
        variance = self.mean(deviations**2)
        # A variance this small is rounding. The inner maximum keeps the root's gradient finite.
        noise = (16 * jnp.finfo(variance.dtype).eps) ** 2
        return unit[:, 0] * jnp.where(variance > noise, jnp.sqrt(jnp.maximum(variance, noise)), 0)


class Experiment(NamedTuple):
    """Everything that is settled before the first episode is run.

    Attributes:
        limits: Those of each candidate, with a leading axis `[K]`.
        failure: The probability with which one end of one candidate's interval may be wrong.
    """

    simulator: Simulator
    params: PyTree
    candidates: Stack
    limits: DifferenceLimits
    failure: Float[Array, ""]
    sampling: Sampling

    def run(self, key: PRNGKeyArray) -> Draws:
        """Runs the rounds of episodes, and skips the rest once a rule for stopping is met."""
        sampling = self.sampling
        # These are the numbers of rounds after which the rule for stopping is tested.
        looks = np.ceil(_LOOK_RATIO ** np.arange(100))
        levels = sampling.stop_at_width, sampling.hurdle
        may_stop = sampling.stop_at_sign or any(level is not None for level in levels)

        @jax.checkpoint
        def play(draws: Draws, index: Array) -> Draws:
            return self._round(draws, jax.random.fold_in(key, index))

        def step(state: tuple[Draws, Array], index: Array) -> tuple[tuple[Draws, Array], None]:
            draws, stopped = state
            if not may_stop:
                return (play(draws, index), stopped), None
            # Under `vmap` a round is played if any of the batch needs it, and kept only by those
            # that do.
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
        """Returns the interval on each candidate's gain.

        The betting bound has no useful gradient, so it is given that of a smooth forecast of
        itself. For an estimate, that forecast is the interval.
        """
        limit = finite_or_zero(self.limits.whole)
        if self.sampling.estimate:
            # An estimate has no declared limit, so the largest gain that was seen stands in.
            limit = magnitude(draws.gains).max(-1)
        margin = likely_margin(draws.spread, limit, draws.drawn, self.failure)
        forecast = Interval(
            draws.mean(draws.ends.lower) - margin, draws.mean(draws.ends.upper) + margin
        )
        if self.sampling.estimate:
            return forecast

        def bound(samples: Array, least: Array, edges: Array) -> Array:
            return adaptive_lower_bound(samples, least, self.failure, count=draws.drawn, edge=edges)

        # An upper bound is a lower bound on the negated samples.
        sides = jnp.stack([draws.ends.lower, -draws.ends.upper])
        frozen = jax.lax.stop_gradient((sides, -limit, draws.edges))
        lower, negated = jax.vmap(jax.vmap(bound), (0, None, None))(*frozen)
        return Interval(
            with_slope_of(lower, forecast.lower), with_slope_of(-negated, forecast.upper)
        )

    def standings(self, draws: Draws) -> list[Standing]:
        """Certifies each constraint, with as much error probability as both ends of the gain."""
        common = 2 * self.failure, draws.drawn
        return [
            jax.vmap(constraint.standing, (0, 0, None, None))(drawn.old, drawn.new, *common)
            for constraint, drawn in zip(self.simulator.constraints, draws.constraints, strict=True)
        ]

    def _nothing_drawn(self) -> Draws:
        """Returns the empty record that the first round adds to."""
        count = self.candidates.size
        zeros = jnp.zeros((count, self.sampling.samples), self.simulator.dtype)
        infinity = jnp.full(count, jnp.inf, self.simulator.dtype)
        no = jnp.zeros(count, bool)
        ends = Interval(zeros, zeros)
        return Draws(
            drawn=jnp.array(0),
            gains=zeros,
            ends=ends,
            edges=zeros,
            steps=zeros[:, 0],
            longest=zeros[:, 0],
            rewards=Interval(infinity, -infinity),
            breaks_range=no,
            breaks_limits=no,
            constraints=(ConstraintDraws(ends, ends, no),) * len(self.simulator.constraints),
        )

    def _round(self, draws: Draws, key: PRNGKeyArray) -> Draws:
        """Runs one more round of paired episodes, and adds them to the record."""
        size = self.sampling.per_round
        horizon = self._horizon(jax.lax.stop_gradient(draws))
        per_step = jax.lax.stop_gradient(self.limits.per_step)
        keys = jax.random.split(key, size)
        paired, _ = paired_episodes(
            self.simulator, self.params, self.candidates, keys, horizon, per_step
        )
        places = draws.drawn + jnp.arange(size)

        def record(column: Array, values: Array) -> Array:
            """Writes this round's values. Spare episodes of the last round are dropped unseen."""
            return column.at[:, places].set(values, mode="drop")

        old, new = paired.old, paired.new
        constraints = []
        ends = (self.simulator.constrained_returns(side.position) for side in (old, new))
        tallies = old.position.tallies, new.position.tallies
        by_constraint = zip(draws.constraints, *ends, *tallies, strict=True)
        for drawn, before, after, old_tally, new_tally in by_constraint:
            broken = drawn.breaks_range | (old_tally.breaks_range | new_tally.breaks_range).any(1)
            recorded = jax.tree.map(record, (drawn.old, drawn.new), (before, after))
            constraints.append(ConstraintDraws(*recorded, breaks_range=broken))
        least = jnp.minimum(old.rewards.lower, new.rewards.lower).min(1)
        greatest = jnp.maximum(old.rewards.upper, new.rewards.upper).max(1)
        # The simulator rounds its rewards, so only an excess well beyond rounding counts.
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
            constraints=tuple(constraints),
        )

    def _horizon(self, draws: Draws) -> Array | int:
        """Returns the next round's horizon, which is the user's if they gave one.

        Otherwise it is long enough for what is cut off to be a small part of every candidate's
        likely margin.
        """
        if self.sampling.horizon is not None:
            return self.sampling.horizon
        tails = jax.lax.stop_gradient(self.limits.tails)
        limit = jnp.abs(draws.gains).max(-1) if self.sampling.estimate else tails[:, 0]
        margin = likely_margin(draws.spread, limit, self.sampling.samples, self.failure)
        # A candidate that equals the current params has no margin. Its episodes run in full, so
        # that the gradient is right.
        needed = (tails[:, :-1] > _TAIL_SHARE * margin[:, None]) | (margin[:, None] == 0)
        # `tails[:, t]` bounds what is cut off at step t. This counts up to the last step needed.
        steps = (needed * jnp.arange(1, needed.shape[1] + 1)).max()
        return jnp.maximum(self.sampling.shortest, steps)

    def _ends(self, paired: Paired, horizon: Array | int) -> Interval:
        """Encloses each episode's whole difference of returns, beyond the horizon too."""
        going_old, going_new = paired.old.position.alive, paired.new.position.alive
        tail = finite_or_zero(self.limits.tails[:, horizon, None]) * (going_old | going_new)
        lower, upper = -tail, tail
        if (limits := self.simulator.system.return_range) is not None:
            # A side that is still running earns the rest of its return within the range, and one
            # that has ended earns 0.
            weight = discount_weights(self.simulator, self.sampling.longest + 1)[horizon]
            least, greatest = (weight * end.astype(tail.dtype) for end in limits)
            lower = jnp.maximum(lower, least * going_new - greatest * going_old)
            upper = jnp.minimum(upper, greatest * going_new - least * going_old)
        # Each step rounds the weight, the product and the sum, relative to the absolute differences
        # in `size`. The simulator also rounds each reward, relative to the rewards in `level`.
        rounding = growth(3 * horizon + 8, tail.dtype) * (paired.size + jax.lax.stop_gradient(tail))
        rounding += growth(4, tail.dtype) * paired.level
        return Interval(paired.gain + lower - rounding, paired.gain + upper + rounding)

    def _edge(self, draws: Draws) -> Float[Array, " K"]:
        """Returns the distance from the mean that the next bets should be tuned to detect.

        To stop at the sign or at a verdict, that is a cautious estimate of the gain's distance from
        0 or from the hurdle. To stop at a width, it is half of that width. Otherwise it is 0.
        """
        edge = jnp.zeros_like(draws.steps)
        hurdle = self.sampling.hurdle
        if self.sampling.stop_at_sign or hurdle is not None:
            gain = draws.mean(draws.gains) - (0 if hurdle is None else hurdle.astype(edge.dtype))
            noise = 2 * draws.spread / jnp.sqrt(jnp.maximum(draws.drawn, 1))
            edge = jnp.maximum(edge, jnp.abs(gain) - noise)
        if self.sampling.stop_at_width is not None:
            edge = jnp.maximum(edge, self.sampling.stop_at_width.astype(edge.dtype) / 2)
        return edge

    def _is_clear(self, draws: Draws) -> Bool[Array, ""]:
        """Says whether every candidate's interval meets a rule for stopping early."""
        lower, upper = self.interval(draws)
        if self.sampling.hurdle is not None:
            return self._is_decided(draws, lower, self.sampling.hurdle).all()
        clear = self.sampling.stop_at_sign & ((lower > 0) | (upper < 0))
        if self.sampling.stop_at_width is not None:
            clear |= upper - lower <= self.sampling.stop_at_width
        return clear.all()

    def _is_decided(self, draws: Draws, lower: Array, hurdle: Array) -> Bool[Array, " K"]:
        """Says for each candidate whether it has passed, or is unlikely to with all its episodes.

        Giving up refuses the candidate and claims nothing, so a forecast is enough for that.
        """
        limit, doubt = finite_or_zero(self.limits.whole), jnp.asarray(_DOUBT, lower.dtype)
        # Rare wins that are still unseen get half of their usual allowance. To pass, they would
        # have to be twice as common as `needed` suggests, since each at most doubles the wealth.
        hoped = draws.mean(draws.gains) + likely_margin(draws.spread, limit / 2, draws.drawn, doubt)
        needed = hurdle + likely_margin(draws.spread, limit, self.sampling.samples, self.failure)
        passes, is_hopeless, may_repair = lower > hurdle, hoped < needed, False
        by_constraint = self.simulator.constraints, draws.constraints, self.standings(draws)
        for constraint, drawn, standing in zip(*by_constraint, strict=True):
            slack = jax.vmap(constraint.likely_slack, (0, None, None))
            passes &= standing.margin >= 0
            is_hopeless |= slack(drawn.new.upper, draws.drawn, doubt).upper < 0
            # While the start may be breaking a constraint, a candidate may pass whatever its gain.
            may_repair |= slack(drawn.old.upper, draws.drawn, doubt).lower < 0
        return passes | is_hopeless & ~jnp.asarray(may_repair) | draws.breaks_range

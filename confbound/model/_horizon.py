"""The horizon: the one place that knows for how long a chain goes on.

Write Q for the discounted kernel and N = (I - Q)⁻¹, which adds up a reward over all steps to come.
A clock is any τ ≥ 0 whose tick c = τ - Qτ is positive. Then Nc = τ, so for any e the sum Ne lies
between x₋τ and x₊τ, where x₋ and x₊ are the least and greatest e/c. For the average reward, the
long-run mean takes the place of that sum, and counts as one step.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from confbound.model._classes import Classes, States, closure
from confbound.model._mdp import ConfMDP, live_states, safe_discount, safe_initial
from confbound.model._pair import Chain, Pair, conform
from confbound.numerics import (
    Interval,
    as_distribution,
    depth,
    every,
    extremes,
    finite_or_zero,
    frozen,
    growth,
    is_traced,
    peak,
    some,
    span,
    total,
    underflow,
    with_slope_of,
)

ByState = Float[Array, " S"]


class Reach(NamedTuple):
    """Sets of states, none of which holds a terminal one.

    Attributes:
        visited: Those that an episode can be in. The chain leaves them only by ending.
        trapped: Those with no way to an end, or only one less likely than rounding.
        endangered: Those with a way to a trapped one.
        ending: All the others.
        depth: The most steps that it takes to find a state, or the end from it.
    """

    visited: States
    trapped: States
    endangered: States
    ending: States
    depth: Int[Array, ""]

    @property
    def ends(self) -> Bool[Array, ""]:
        """Whether every episode does."""
        return ~some(self.visited & self.trapped)


def reach_of(mdp: ConfMDP, chain: Chain, *, may_collapse: bool = True) -> Reach:
    """`may_collapse` says whether a dense chain may be turned into an S×S kernel."""
    live = live_states(mdp)
    chain, initial, discount = jax.lax.stop_gradient((chain, safe_initial(mdp), safe_discount(mdp)))
    # Products of probabilities can underflow, so possible moves are followed as ones and zeros.
    moves = chain.possible_moves()
    if may_collapse:
        chain = chain.collapsed()
        moves = moves.collapsed()
    negligible = jnp.finfo(initial.dtype).eps

    def spread(start: States, step: Callable[[Array], Array], least: float) -> tuple[States, Array]:
        return closure(start, lambda states: step(states.astype(initial.dtype)) > least)

    visited, forward = spread(initial > 0, moves.push, 0)
    can_end, backward = spread(~live | (discount < 1), chain.backup, float(negligible))
    endangered, _ = spread(~can_end, moves.backup, 0)
    depth = jnp.maximum(forward, backward)
    return Reach(visited & live, ~can_end, endangered, live & ~endangered, depth)


def check_ends(mdp: ConfMDP, pair: Pair, labels: Sequence[str] | None = None) -> None:
    """Raises, naming a state, if the input is concrete and an episode may go on for ever."""
    if mdp.terminal is None or is_traced((mdp, pair)):
        return
    with jax.ensure_compile_time_eval():
        stuck = _visited_traps(*conform(mdp, pair))
        state = int(stuck.argmax()) if stuck.any() else None
    if state is not None:
        name = state if labels is None else repr(labels[state])
        raise ValueError(
            f"An episode may never end: it can reach state {name}, and is trapped there, with no "
            "way to a terminal state. Change the pair there, mark a state as terminal, use a "
            "discount below 1, set a horizon, or ask for the average."
        )


@eqx.filter_jit
def _visited_traps(mdp: ConfMDP, pair: Pair) -> States:
    reach = reach_of(mdp, Chain.of(mdp, pair))
    return reach.visited & reach.trapped


class Clock(eqx.Module):
    """What is certain about the discounted number of steps that one chain takes.

    Attributes:
        steps: ρ·τ, the number from the start, as well as it is known.
        later: ρQ·τ, the same without the first step.
        length: Encloses the true number from the start.
        longest: At least the true number from any state that the chain visits.
        valid: Whether this is a clock. If not, the numbers are harmless and mean nothing.
        roundings: Those in `later`, beyond its sum over states.
    """

    steps: Float[Array, ""]
    later: Float[Array, ""]
    length: Interval
    longest: Float[Array, ""]
    valid: Bool[Array, ""]
    roundings: Float[Array, ""]

    @abc.abstractmethod
    def rates(self, residual: ByState) -> Interval:
        """x₋ and x₊."""

    @abc.abstractmethod
    def where_visited(self, values: ByState) -> ByState:
        """The values, with 0 at states that the chain is known never to take a step from."""

    @abc.abstractmethod
    def covers(self, other: "Clock") -> Bool[Array, ""]:
        """Whether `longest` holds at every state that the other clock's chain visits."""

    @abc.abstractmethod
    def spread(self, residual: ByState) -> Float[Array, ""]:
        """The most that the residual can add to a return, for each visit that is moved."""

    @abc.abstractmethod
    def as_visits(self, guess: ByState) -> ByState:
        """Any guess at the expected visits, made fit to stand for m in the residual bound."""


class Discounting(Clock):
    """The clock of every chain that never ends: τ = 1/(1 - γ), and c = 1."""

    def __init__(self, mdp: ConfMDP) -> None:
        discount = safe_discount(mdp)
        self.steps = 1 / (1 - discount)
        self.later = discount * self.steps
        self.length = Interval(self.steps, self.steps)
        self.longest = self.steps
        self.valid = jnp.array(True)
        self.roundings = jnp.zeros_like(discount)

    def rates(self, residual: ByState) -> Interval:
        return Interval(*extremes(residual))

    def where_visited(self, values: ByState) -> ByState:
        return values

    def covers(self, other: Clock) -> Bool[Array, ""]:
        return jnp.array(True)

    def spread(self, residual: ByState) -> Float[Array, ""]:
        return span(residual)

    def as_visits(self, guess: ByState) -> ByState:
        """The true visits have a known mass. Giving it to m leaves η with none."""
        return self.steps * as_distribution(guess, 1 / len(guess))


class EpisodeClock(Clock):
    """Any guess at the remaining length of an episode, once its ticks have been checked.

    A valid one proves that the chain ends.

    Attributes:
        reach: The chain's. Only the visited states count.
        remaining: τ, which is 0 at terminal states.
        tick: Encloses c. Rounding it down alone would be unsound where e is negative.
    """

    reach: Reach
    remaining: ByState
    tick: Interval

    def __init__(
        self,
        mdp: ConfMDP,
        reach: Reach,
        guess: ByState,
        backup: Callable[[ByState], ByState],
        roundings: Array,
    ) -> None:
        """`backup` applies the undiscounted kernel, with so many roundings."""
        longest_checkable = 1 / jnp.finfo(guess.dtype).eps
        remaining = live_states(mdp) * jnp.clip(finite_or_zero(guess), 1, longest_checkable)
        after_step = safe_discount(mdp) * backup(remaining)
        tick = remaining - after_step
        error = jax.lax.stop_gradient(growth(roundings + 3, tick.dtype) * (remaining + after_step))
        ticking = reach.visited & (tick > error)

        self.reach = reach
        self.remaining = remaining
        self.tick = Interval(*(jnp.where(ticking, tick + x, 1) for x in (-error, error)))
        self.valid = every(ticking == reach.visited)
        self.roundings = jnp.asarray(roundings + 1, tick.dtype)
        self.steps = total(safe_initial(mdp) * remaining)
        self.later = total(safe_initial(mdp) * after_step)
        # The length of an episode is its return for a reward of 1.
        rates = self.rates(jnp.ones_like(tick))
        slack = growth(2 * depth(len(tick)) + 16, tick.dtype)
        self.length = Interval(
            self.steps * rates.lower * (1 - slack), self.steps * rates.upper * (1 + slack)
        )
        self.longest = extremes(self.where_visited(remaining))[1] * rates.upper * (1 + slack)

    @staticmethod
    def of(mdp: ConfMDP, chain: Chain, reach: Reach, guess: ByState) -> "EpisodeClock":
        return EpisodeClock(mdp, reach, guess, chain.backup, chain.backup_roundings())

    def rates(self, residual: ByState) -> Interval:
        visited = self.reach.visited
        ratios = residual / jnp.stack(self.tick)
        least, _ = extremes(jnp.where(visited, ratios, jnp.inf))
        _, greatest = extremes(jnp.where(visited, ratios, -jnp.inf))
        return Interval(jnp.where(some(visited), least, 0), jnp.where(some(visited), greatest, 0))

    def where_visited(self, values: ByState) -> ByState:
        return jnp.where(self.reach.visited, values, 0)

    def covers(self, other: Clock) -> Bool[Array, ""]:
        assert isinstance(other, EpisodeClock)
        return every(self.reach.visited | ~other.reach.visited)

    def spread(self, residual: ByState) -> Float[Array, ""]:
        """Visits can be lost as well as moved, so 0 counts as one of the values."""
        return span(jnp.append(self.where_visited(residual), 0))

    def as_visits(self, guess: ByState) -> ByState:
        return self.where_visited(jnp.maximum(finite_or_zero(guess), 0))


class LongRunGuess(NamedTuple):
    """A chain's closed classes, and guesses at how it comes to them.

    Attributes:
        gains: The long-run reward for each step from each state, less any one constant.
        remaining: The expected steps until a class is entered.
        passing: The expected visits until then. They serve only the gradient.
    """

    classes: Classes
    gains: ByState
    remaining: ByState
    passing: ByState


class LongRun(Clock):
    """The clock of the average reward. `rates` encloses the long-run mean of any e.

    That mean lies between the least and the greatest e in the classes that can be reached (Odoni,
    1969). Where their gains differ, it is the mean of e - u plus that of u, for a guess u that is
    constant on each. The latter is the return of an episode that ends on entering a class.

    Attributes:
        level: ρ·u, with the slope of the long-run mean of u.
        doubt: How far that mean can be from it. Without a clock for the episode, infinite.
    """

    outlook: LongRunGuess
    level: Float[Array, ""]
    doubt: Float[Array, ""]

    def __init__(self, mdp: ConfMDP, chain: Chain, outlook: LongRunGuess) -> None:
        classes = outlook.classes
        self.outlook = outlook._replace(gains=finite_or_zero(outlook.gains)[classes.root])
        self.steps = self.later = self.longest = jnp.ones_like(mdp.discount)
        self.length = Interval(self.steps, self.steps)
        self.valid = jnp.array(True)
        self.roundings = jnp.zeros_like(mdp.discount)

        gains = jnp.where(classes.visited, frozen(self.outlook.gains), 0)
        transient = classes.visited & ~classes.recurrent
        drift = jnp.where(transient, chain.backup(gains) - gains, 0)
        level = total(safe_initial(mdp) * gains)
        passing = frozen(finite_or_zero(outlook.passing))
        self.level = with_slope_of(level, level + total(passing * drift))

        # The spare ones cover a pair that is computed anew, and rounded differently.
        roundings = chain.backup_roundings() + 40
        ending = eqx.tree_at(
            lambda x: x.terminal, mdp, classes.recurrent, is_leaf=lambda x: x is None
        )
        nowhere = jnp.zeros_like(transient)
        reach = Reach(transient, nowhere, nowhere, ~classes.recurrent, classes.depth)
        entry = EpisodeClock(ending, reach, outlook.remaining, chain.backup, roundings)
        size = peak(gains)
        each_step = peak(drift) + growth(roundings, size.dtype) * size + underflow(size.dtype)
        sums = growth(2 * depth(len(gains)) + 24, size.dtype) * size
        enters = entry.valid & ~some(classes.lingering)
        self.doubt = frozen(jnp.where(enters, each_step * entry.length.upper + sums, jnp.inf))

    def rates(self, residual: ByState) -> Interval:
        together = self._ends(residual)
        apart = self._ends(residual - frozen(self.outlook.gains))
        lower = jnp.maximum(together.lower, apart.lower + self.level - self.doubt)
        upper = jnp.minimum(together.upper, apart.upper + self.level + self.doubt)
        return Interval(lower, upper)

    def _ends(self, values: ByState) -> Interval:
        lasting = self._lasting
        return Interval(*extremes(jnp.where(lasting, values, values[lasting.argmax()])))

    @property
    def _lasting(self) -> States:
        """The states that may have a share of the long run, however the pair was compiled."""
        return self.outlook.classes.settled | self.outlook.classes.lingering

    def where_visited(self, values: ByState) -> ByState:
        return jnp.where(self._lasting, values, 0)

    def covers(self, other: Clock) -> Bool[Array, ""]:
        return jnp.array(True)

    def spread(self, residual: ByState) -> Float[Array, ""]:
        return span(residual)

    def as_visits(self, guess: ByState) -> ByState:
        settled = self.outlook.classes.settled
        evenly = settled / settled.sum(dtype=guess.dtype)
        return as_distribution(jnp.where(settled, guess, 0), evenly)

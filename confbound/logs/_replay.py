"""Replay, which turns a log into independent episodes of any policy, and the bounds from those.

Imagine episodes 1, 2, … of the candidate, each waiting at a state with an action that the candidate
drew. The log is read in order, and each row goes to the lowest-numbered episode that is waiting for
its state and action. That episode earns the row's reward and moves to its next state. A row's owner
is settled before its outcome is looked at, so the episodes are independent episodes in the true
MDP. One that is still waiting when the log ends is given the worst or the best of the declared
range. A betting confidence sequence on their returns then gives each end of the certificate.
docs/theory.md has the argument in full.

Nothing here depends on how long the log is, so a longer log only takes the same episodes further.
It is plain Python, since every row depends on those before it.
"""

import random
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from confbound.logs._log import UNKNOWN, choices
from confbound.logs._setting import Behaviour, Setting
from confbound.numerics import Certificate, between_floats, widened
from confbound.statistics import running_lower_bound

NOWHERE = -1
# Logged rewards may have been rounded, to six digits or to float32, by this share of the range.
_LOGGED_ROUNDING = 1e-5

_CHUNK = 2**16
# Episode i is cut off once γ^t falls below this over √(i + _HEAD_START), near the noise of a mean.
_DEPTH = 0.15
_HEAD_START = 100
# From a given start distribution, so many wait at first, and five more for every four that begin.
_FIRST_EPISODES = 512

# The lower end gets this share of the failure probability, since decisions rest on it. Within an
# end the candidate gets the second share, since it has fewer episodes than the current side.
LOWER_END = 0.8
_CANDIDATE = 0.7


class Brackets(NamedTuple):
    """For each of a sequence of independent samples, an interval that holds it."""

    lower: Float[np.ndarray, " episodes"]
    upper: Float[np.ndarray, " episodes"]


class Trajectories(NamedTuple):
    """A sequence of episodes, each as far as it has got.

    Attributes:
        earned: The discounted sum of the rewards so far.
        weight: γ^t for one that is unfinished after t steps, and 0 for one that has ended.
        waiting_at: The index of the rows that it has run out of, or `NOWHERE`.
        most_steps: At least the number that any of them has taken.
    """

    earned: Float[np.ndarray, " episodes"]
    weight: Float[np.ndarray, " episodes"]
    waiting_at: Int[np.ndarray, " episodes"]
    most_steps: int

    def chosen(self, indices: np.ndarray) -> "Trajectories":
        """Returns the episodes with these indices."""
        columns = self.earned[indices], self.weight[indices], self.waiting_at[indices]
        return Trajectories(*columns, self.most_steps)

    def returns(self, setting: Setting) -> Brackets:
        """Brackets each episode's return, with whatever is unfinished at the ends of the range."""
        least, greatest = setting.least, setting.greatest
        # No part of a return is larger than twice the range.
        rounding = 8 * (self.most_steps + 8) * np.finfo(float).eps * max(-least, greatest)
        low, high = _left_to_earn(setting)
        lower = self.earned + self.weight * low - rounding
        upper = self.earned + self.weight * high + rounding
        return Brackets(lower.clip(least, greatest), upper.clip(least, greatest))

    def break_range(self, setting: Setting) -> np.ndarray:
        """Marks the episodes whose rewards so far rule out every return in the declared range."""
        slack = _slack(setting)
        low, high = _left_to_earn(setting)
        too_high = self.earned + self.weight * low > setting.greatest + slack
        too_low = self.earned + self.weight * high < setting.least - slack
        return too_high | too_low


def _left_to_earn(setting: Setting) -> tuple[float, float]:
    """Returns the range of what an unfinished episode may still earn.

    If some episodes may in fact have terminated, that includes 0.
    """
    if setting.log.may_have_ended.any():
        return min(setting.least, 0), max(setting.greatest, 0)
    return setting.least, setting.greatest


def logged_episodes(setting: Setting, stop: int) -> Trajectories:
    """Returns the log's own episodes, as far as its first `stop` rows go."""
    log = setting.log
    episode = log.episode[:stop]
    earned = np.bincount(episode, log.reward[:stop] * setting.discount ** log.step[:stop])
    ended = np.bincount(episode, log.terminated[:stop]) > 0
    weight = np.where(ended, 0, setting.discount ** np.bincount(episode))
    return Trajectories(
        earned, weight, np.full(len(earned), NOWHERE), int(log.step[:stop].max()) + 1
    )


def check_return_range(setting: Setting) -> None:
    """Raises if the rewards from some row on cannot lead to a return within the range."""
    log = setting.log
    order = np.argsort(log.episode, kind="stable")
    earned = log.reward[order]
    weight = np.where(log.terminated[order], 0, setting.discount)
    remaining = np.bincount(log.episode)[log.episode[order]] - log.step[order]
    # Each pass doubles the number of rows that every stretch covers, up to its episode's end.
    length = 1
    while True:
        if (broken := Trajectories(earned, weight, order, length).break_range(setting)).any():
            first = broken.argmax()
            last = first + min(length, remaining[first]) - 1
            raise range_error(setting, _stretch(setting, order[[first, last]]), earned[first])
        if length >= remaining.max() or weight.max() < _LOGGED_ROUNDING:
            return
        joined = np.where(remaining[:-length] > length, weight[:-length], 0)
        earned[:-length] += joined * earned[length:]
        weight[:-length] *= np.where(remaining[:-length] > length, weight[length:], 1)
        length *= 2


def range_error(setting: Setting, culprit: str, earned: float) -> ValueError:
    signs = " This log has costs, so a return is minus a cost." if setting.log.costs else ""
    return ValueError(
        f"{culprit} earns {earned:g}, so its return cannot be within return_range "
        f"({setting.least:g}, {setting.greatest:g}). The range must hold every discounted return "
        f"that is possible, from any step of an episode on.{signs}"
    )


def _stretch(setting: Setting, rows: np.ndarray) -> str:
    first, last = setting.log.row_numbers[rows]
    return f"Row {first}" if first == last else f"The stretch from row {first} to row {last}"


def _slack(setting: Setting) -> float:
    """Returns how far logged rewards may overshoot the range through having been rounded."""
    return _LOGGED_ROUNDING * max(-setting.least, setting.greatest)


class _Sampler:
    """Draws from the distributions in a table of weights, such as a policy's for each state."""

    def __init__(self, weights: np.ndarray, source: random.Random) -> None:
        self._weights = weights
        self._uniform = source.random
        self._rows: dict[int, tuple[list[float], list[int]]] = {}

    def draw(self, row: int) -> int:
        """Draws a column of the table, in proportion to the weights in this row of it."""
        thresholds, indices = self._rows.get(row) or self._prepare(row)
        return indices[bisect_right(thresholds, self._uniform())]

    def _prepare(self, row: int) -> tuple[list[float], list[int]]:
        """Caches a row's cumulative shares. Most states of a large table are never reached."""
        indices = np.flatnonzero(self._weights[row])
        sums = self._weights[row, indices].cumsum()
        self._rows[row] = (sums[:-1] / sums[-1]).tolist(), indices.tolist()
        return self._rows[row]


class _Replay:
    """The imagined episodes of one behaviour, as they take their rows from the log.

    A behaviour of None stands for the logging policy. An episode then waits only for a state, and
    takes whatever action the row has.

    Each episode has one walker, or two if it is a pair. A walker has a return so far, a discount on
    its next reward, and a place in the queue for some state and action.
    """

    sides = 1

    def __init__(
        self, setting: Setting, behaviour: Behaviour | None, rows: range, name: str
    ) -> None:
        self.setting = setting
        self.rows = rows
        self.name = name
        self.by_state = behaviour is None
        # The draws that judge a candidate must not be those that chose it, on earlier rows.
        self.source = random.Random(f"{setting.seed} {name} {rows.start}")
        table = np.ones((setting.log.states, 1)) if behaviour is None else behaviour
        self.options = table.shape[1]
        self.draw = _Sampler(table, self.source).draw
        self.waiting: defaultdict[int, list[int]] = defaultdict(list)
        # A walker is one side of one episode.
        self.earned = array("d")
        self.weight = array("d")
        self.last_row = array("i")

    def arrive(self, walker: int, state: int) -> None:
        """Draws the walker's action in this state, and puts it in the queue for such a row."""
        heappush(self.waiting[state * self.options + self.draw(state)], walker)

    def admit(self, state: int) -> None:
        """Starts a new episode in this state."""
        walker = len(self.earned)
        for _ in range(self.sides):
            self.earned.append(0)
            self.weight.append(1)
            self.last_row.append(NOWHERE)
        self.arrive(walker, state)

    def read(self) -> None:
        """Hands out the rows in order, each to the lowest-numbered walker that waits for it."""
        earned, weight, last_row = self.earned, self.weight, self.last_row
        discount = self.setting.discount
        draws_starts = self.setting.initial is not None
        starts = self._starts()
        if draws_starts:
            for _ in range(_FIRST_EPISODES):
                self.admit(next(starts))
        # A walker whose next state is taken from a later row must wait until that row is read.
        delayed: dict[int, tuple[int, int]] = {}
        for row, start, choice, reward, terminated, next_state, known_from in self._entries():
            if row in delayed:
                self.arrive(*delayed.pop(row))
            if start != NOWHERE and not draws_starts:
                self.admit(start)
            if not (queue := self.waiting.get(choice)):
                continue
            walker = heappop(queue)
            episode = walker // self.sides
            # When an episode takes its first row, a little more than one new episode joins the
            # queues, so that the supply of starts never runs out.
            if draws_starts and last_row[walker] == NOWHERE and walker % self.sides == 0:
                for _ in range(1 + (episode % 4 == 0)):
                    self.admit(next(starts))
            last_row[walker] = row
            earned[walker] += weight[walker] * reward
            weight[walker] = remaining = 0.0 if terminated else weight[walker] * discount
            # An episode stops once its discount is too small to matter, which spares rows.
            if next_state == UNKNOWN or remaining**2 * (episode + _HEAD_START) <= _DEPTH**2:
                continue
            if known_from == row:
                self.arrive(walker, next_state)
            else:
                delayed[known_from] = walker, next_state

    def walkers(self) -> Trajectories:
        """Returns how far every walker has got, and raises if one has contradicted the range."""
        waiting_at = np.full(len(self.earned), NOWHERE, "int32")
        for choice, queue in self.waiting.items():
            waiting_at[queue] = choice
        walkers = Trajectories(
            np.asarray(self.earned), np.asarray(self.weight), waiting_at, len(self.rows)
        )
        if (broken := walkers.break_range(self.setting)).any():
            walker = broken.argmax()
            row = self.setting.log.row_numbers[self.last_row[walker]]
            culprit = f"An episode that is pieced together from rows up to row {row}"
            raise range_error(self.setting, culprit, self.earned[walker])
        return walkers

    def _starts(self) -> Iterator[int]:
        draws = _Sampler(np.array([self.setting.initial]), self.source)
        while True:
            yield draws.draw(0)

    def _entries(self) -> Iterator[tuple[int, int, int, float, bool, int, int]]:
        """Yields the rows as Python numbers, which are far quicker to loop over than NumPy's."""
        log, rows = self.setting.log, self.rows
        for first in rows[::_CHUNK]:
            self.setting.progress(f"Replaying {self.name}", (first - rows.start) / len(rows))
            chunk = slice(first, min(first + _CHUNK, rows.stop))
            yield from zip(
                range(chunk.start, chunk.stop),
                np.where(log.step[chunk] == 0, log.state[chunk], NOWHERE).tolist(),
                (log.state[chunk] if self.by_state else choices(log, chunk)).tolist(),
                log.reward[chunk].tolist(),
                log.terminated[chunk].tolist(),
                np.where(log.may_have_ended[chunk], UNKNOWN, log.next_state[chunk]).tolist(),
                log.known_from[chunk].tolist(),
                strict=True,
            )


class _PairedReplay(_Replay):
    """A replay of the current policy and the candidate together, which suits small changes.

    Walkers 2i and 2i + 1 are the current side and the candidate of episode i. The first stands for
    both for as long as a maximal coupling gives them the same action. After that they go on apart.
    """

    sides = 2

    def __init__(
        self, setting: Setting, current: Behaviour, candidate: Behaviour, rows: range
    ) -> None:
        super().__init__(setting, current, rows, "both sides")
        common = np.minimum(current, candidate)
        own = [current - common, candidate - common]
        parting = np.minimum(own[0].sum(1), own[1].sum(1))
        # The extra index stands for parting.
        self.draw_together = _Sampler(np.c_[common, parting], self.source).draw
        self.draw_parting = [_Sampler(table, self.source).draw for table in own]
        self.draw_apart = [self.draw, _Sampler(candidate, self.source).draw]
        self.parted = bytearray()

    def admit(self, state: int) -> None:
        self.parted.append(False)
        super().admit(state)

    def arrive(self, walker: int, state: int) -> None:
        first = state * self.options
        if self.parted[walker // 2]:
            heappush(self.waiting[first + self.draw_apart[walker % 2](state)], walker)
        elif (option := self.draw_together(state)) < self.options:
            heappush(self.waiting[first + option], walker)
        else:
            self.parted[walker // 2] = True
            self.earned[walker + 1] = self.earned[walker]
            self.weight[walker + 1] = self.weight[walker]
            for side, draw in enumerate(self.draw_parting):
                heappush(self.waiting[first + draw(state)], walker + side)


def replay(setting: Setting, behaviour: Behaviour | None, rows: range, name: str) -> Trajectories:
    """Replays one behaviour on these rows. `name` gives it random draws of its own."""
    state = _Replay(setting, behaviour, rows, name)
    state.read()
    return state.walkers()


def replay_paired(
    setting: Setting, current: Behaviour, candidate: Behaviour, rows: range
) -> tuple[Trajectories, Trajectories]:
    """Replays both policies together, and returns the current one's episodes and the candidate's.

    A pair that runs out of rows while still together is unfinished on both sides.
    """
    state = _PairedReplay(setting, current, candidate, rows)
    state.read()
    walkers = state.walkers()
    first = np.arange(0, len(walkers.earned), 2)
    return walkers.chosen(first), walkers.chosen(first + np.asarray(state.parted))


class Term(NamedTuple):
    """Independent samples whose mean is one part of the gain, such as the candidate's return.

    The samples lie between `least` and `greatest`, and their bound may use `share` of the failure
    probability.
    """

    ends: Brackets
    least: float
    greatest: float
    share: float

    def negated(self) -> "Term":
        ends = Brackets(-self.ends.upper, -self.ends.lower)
        return Term(ends, -self.greatest, -self.least, self.share)

    def lower(self, failure: float) -> float:
        return running_lower_bound(self.ends.lower, self.least, self.share * failure)


class ReplayedSides(NamedTuple):
    """The episodes of each side, and the differences within pairs if the current policy is known.

    Pairing is tighter for small changes, and separate episodes for large ones. Choosing between the
    two by these rows would void the bound, so each gets half of the failure probability.
    """

    current: Trajectories
    candidate: Trajectories
    differences: Brackets | None

    def ways(self, setting: Setting) -> list[list[Term]]:
        """Lists the ways to bound the gain. Each is a list of terms whose means add up to it."""
        share = 1.0 if self.differences is None else 0.5
        limits = setting.least, setting.greatest
        old = Term(self.current.returns(setting), *limits, share * (1 - _CANDIDATE))
        new = Term(self.candidate.returns(setting), *limits, share * _CANDIDATE)
        if self.differences is None:
            return [[new, old.negated()]]
        return [
            [new, old.negated()],
            [Term(self.differences, -setting.width, setting.width, share)],
        ]

    def lower(self, setting: Setting) -> float:
        failure = LOWER_END * setting.failure
        return max(sum(term.lower(failure) for term in way) for way in self.ways(setting))

    def upper(self, setting: Setting) -> float:
        failure = (1 - LOWER_END) * setting.failure
        ways = self.ways(setting)
        return -max(sum(term.negated().lower(failure) for term in way) for way in ways)

    def certificate(self, setting: Setting) -> Certificate:
        lower, upper = self.lower(setting), self.upper(setting)
        # Ends that cross cannot both hold, so the rows have refuted some assumption.
        return widened(between_floats(lower, upper, "statistical"), 0, applies=lower <= upper)


def current_episodes(setting: Setting, rows: range) -> Trajectories:
    """Returns episodes of the current side.

    A given policy may have been chosen on the rows before these, so it is replayed on these alone.
    The logging policy was not chosen on any, so the earlier rows count for it too.
    """
    if setting.current is not None:
        return replay(setting, setting.current, rows, "the current side")
    if setting.initial is None:
        return logged_episodes(setting, rows.stop)
    return replay(setting, None, range(rows.stop), "the current side")


def held_out(setting: Setting, candidate: Behaviour, rows: range) -> ReplayedSides:
    """Replays both sides, for a candidate that depends on none of these rows."""
    return gather(setting, current_episodes(setting, rows), candidate, rows)


def gather(
    setting: Setting, current: Trajectories, candidate: Behaviour, rows: range
) -> ReplayedSides:
    """Replays the candidate, alone and paired, beside current episodes that are already known."""
    alone = replay(setting, candidate, rows, "the candidate")
    if setting.current is None:
        return ReplayedSides(current, alone, None)
    paired = replay_paired(setting, setting.current, candidate, rows)
    old, new = (side.returns(setting) for side in paired)
    differences = Brackets(np.subtract(new.lower, old.upper), np.subtract(new.upper, old.lower))
    return ReplayedSides(current, alone, differences)

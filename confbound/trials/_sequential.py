"""The sequential test as users meet it: its arguments and its outcomes are checked here.

`_state` turns the outcomes into bets, and `statistics/_sequential.py` has the argument for them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.typing import ArrayLike
from jaxtyping import Array

from confbound.numerics import (
    Certificate,
    as_array,
    as_count,
    is_traced,
    known_true,
    numpy_unless_traced,
    refuse_narrowing,
)
from confbound.statistics import as_range, failure_probability, is_any_sorted
from confbound.trials._state import (
    ORDER,
    Bets,
    Plan,
    Round,
    Settings,
    State,
    initial,
    plan_of,
    played,
)

_SIDES = "current", "candidate"


class Unordered(ValueError):
    """The error of `replay`, which the command line follows with a remedy of its own."""

    cause = (
        "The outcomes have been sorted or grouped, or they drift over time. A sequential test "
        "needs trials that are alike, in the order in which they were run."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sequential:
    """A sequential test, as `trials.sequential` makes it. Its methods are pure.

    Examples:
        >>> import confbound as cb
        >>> test = cb.trials.sequential(budget=20, return_range=(0, 1))
        >>> state, history = test.replay([0] * 20, [1] * 20)
        >>> state.verdict, len(history)
        ('better', 20)
    """

    _start: State

    def init(self) -> State:
        """Returns the state before any trial."""
        return self._start

    def step(
        self, state: State, current: Any, candidate: Any, *, simulated: Any = None
    ) -> tuple[State, Certificate]:
        """Takes the outcomes of the next pair, and returns the new state and its certificate.

        Give every pair that was started, in the order of the starts. It is safe to go on past the
        budget, but the bets are planned to be used up by then.

        Args:
            state: From `init`, an earlier step, or `trials.load`.
            current: The current policy's outcome, or one for each task. `None` stands for a trial
                that did not finish, which counts as the worst case for each end of the interval.
            candidate: The candidate's, likewise.
            simulated: The simulator's outcomes `(current, candidate)` under this pair's conditions,
                if the test was given `simulations`.
        """
        plan = self._plan_for(state)
        trials, _ = _as_rounds(state._settings, plan, current, candidate, simulated, ndim=0)
        bets, certificate = played(plan, state._bets, trials, state._settings.wins)
        return State(certificate, bets, state._settings), certificate

    def replay(
        self, current: Any, candidate: Any, *, simulated: Any = None, state: State | None = None
    ) -> tuple[State, Certificate]:
        """Takes many steps, from `state` or the start. The outcomes have a leading axis of steps.

        They must be in the order of the trials. Outcomes that have plainly been sorted or grouped
        are refused, which happens to honest ones at most 1.5 times in 10,000.

        Returns:
            The last state, and a batch with each step's certificate, which `plot.trials` draws.
        """
        state = self.init() if state is None else state
        plan = self._plan_for(state)
        trials = _as_rounds(state._settings, plan, current, candidate, simulated, ndim=1)
        is_sorted, bets, last, history = _replayed(plan, state._bets, *trials, state._settings.wins)
        if known_true(is_sorted):
            raise Unordered(f"{Unordered.cause} For certify_returns, order does not matter.")
        return State(last, bets, state._settings), history

    def _plan_for(self, state: State) -> Plan:
        """Returns the plan in the state's dtype, and raises if the state is another test's."""
        if not isinstance(state, State):
            raise ValueError(f"state must come from init() or step(), not {type(state).__name__}.")
        check_same(self._start._settings, state._settings)
        refuse_narrowing("state", state.certificate.estimate)
        return plan_of(state._settings, state.certificate.estimate.dtype)


def sequential(
    *,
    budget: int,
    return_range: tuple[float, float] | None = None,
    confidence: float = 0.95,
    margin: float = 0.0,
    tasks: int = 1,
    simulations: tuple[ArrayLike, ArrayLike] | None = None,
    wins: bool = False,
) -> Sequential:
    """Makes a test that takes one pair of trials at a time, and gives an interval after each.

    With probability `confidence` all of its intervals hold, so you may stop when you like. The
    pairs must be independent and alike, and both policies fixed beforehand. The two trials of a
    pair may share their conditions, which often helps, but neither may affect the other. If the
    outcomes contradict these conditions, the certificate does not apply, and its `repr` says why.

    Args:
        budget: The most pairs that you plan to run. Fix it, like the rest, before the first trial.
        return_range: The least and greatest outcome that is possible, such as (0, 1) for success.
        confidence: The chance that both ends hold. Each gets half of the chance of failure.
        margin: A loss that you would put up with, for the verdict "no worse than the margin".
        tasks: How many tasks take turns. A step then takes one pair of each, and the certificate is
            on the mean gain over the tasks. Give each task its own seed. If the tasks of a round
            share one, or anything else that is random, pass their mean outcomes with `tasks=1`.
            Tasks that are drawn at random need no option.
        simulations: A simulator's outcomes `(current, candidate)` in many other pairs, as arrays
            `[pairs]` or `[rounds, tasks]`. Each step then needs its `simulated` outcomes too. Wrong
            dynamics only widen the interval. But the conditions of these pairs must be drawn just
            as those of the real ones are, and the simulator must not change. Only a gross
            breach of that is noticed.
        wins: In place of a range, certify the chance that the candidate's outcome is the higher,
            less the chance that it is the lower. That says nothing about the mean outcome.

    Returns:
        A `Sequential`, with `init() -> state` and
        `step(state, current, candidate) -> (state, certificate)`.

    Examples:
        >>> import confbound as cb
        >>> test = cb.trials.sequential(budget=50, return_range=(0, 1))
        >>> state = test.init()
        >>> while not state.is_over:
        ...     state, certificate = test.step(state, current=0.2, candidate=0.7)
        >>> state.verdict, int(state.pairs)
        ('better', 10)
    """
    simulator = simulations is not None
    settings = checked_settings(budget, return_range, confidence, margin, tasks, wins, simulator)
    return started(settings, simulations)


def started(settings: Settings, simulations: Any) -> Sequential:
    """Makes the test for checked settings, in JAX's default dtype."""
    dtype = canonicalize_dtype(float)
    if simulations is not None:
        simulations = _as_simulated("simulations", settings, dtype, simulations, ndim=1)
    return Sequential(initial(settings, dtype, simulations))


def checked_settings(
    budget: Any,
    return_range: Any,
    confidence: Any,
    margin: Any,
    tasks: Any,
    wins: bool,
    simulator: bool,
) -> Settings:
    """Checks the arguments of `sequential`, and returns them as Python numbers."""
    if is_traced((return_range, confidence, margin)):
        raise ValueError("return_range, confidence and margin must be known numbers, not traced.")
    if (return_range is None) != bool(wins):
        raise ValueError(
            "Give either return_range, the least and greatest outcome that is possible, or "
            "wins=True. Without a range nothing can be certified about the mean, but the chance of "
            "winning a pair can."
        )
    return_range = (0, 1) if wins else return_range
    as_range(return_range)
    failure_probability(confidence)
    if as_array("margin", margin).ndim or not 0 <= margin < math.inf:
        raise ValueError(f"margin must be one finite number, 0 or more, not {margin}.")
    budget, tasks = as_count("budget", budget), as_count("tasks", tasks)
    if budget < tasks:
        raise ValueError(f"budget counts pairs, so {tasks} tasks need at least {tasks}.")
    least, greatest = map(float, return_range)
    numbers = (least, greatest), float(confidence), float(margin)
    return Settings(budget, *numbers, tasks, bool(wins), simulator)


def check_same(wanted: Settings, begun: Settings) -> None:
    """Raises if a test that has begun is to go on with other settings."""
    for name, new, old in zip(Settings._fields, wanted, begun, strict=True):
        if new != old:
            raise ValueError(
                f"This test was begun with {name}={old}, and cannot go on with {name}={new}. Keep "
                "its settings, or begin another test with fresh trials."
            )


@functools.partial(jax.jit, static_argnames="wins")
def _replayed(
    plan: Plan, bets: Bets, rounds: Round, unscored: Array, wins: bool
) -> tuple[Array, Bets, Certificate, Certificate]:
    """Plays the rounds in turn. Returns whether they were sorted, and then where they lead."""
    unscored = jnp.where(rounds.is_lost, 0, unscored)
    gains = jnp.diff(jnp.where(rounds.is_lost, 0, rounds.outcomes), axis=1)
    # Sorting each side alone can make every pair a win, so the scores would not show it.
    lists = jnp.concatenate([unscored, gains], 1).mean(-1).T
    is_sorted = is_any_sorted(jax.lax.stop_gradient(lists))
    bets = bets.noting(ORDER, is_sorted)
    bets, history = jax.lax.scan(lambda bets, x: played(plan, bets, x, wins), bets, rounds)
    return is_sorted, bets, jax.tree.map(lambda x: x[-1], history), history


def _as_rounds(
    settings: Settings, plan: Plan, current: Any, candidate: Any, simulated: Any, ndim: int
) -> tuple[Round, Any]:
    """Checks the outcomes of one step, or with `ndim=1` of many. It returns them unscored too."""
    if (simulated is not None) != settings.simulator:
        raise ValueError(
            "A simulator helps only if the test is given simulations, and every step its simulated "
            "outcomes. Give both or neither."
        )
    dtype = plan.means.dtype
    outcomes, is_lost = _as_sides(_SIDES, settings, (current, candidate), ndim)
    if not is_traced(outcomes):
        _check_range(settings, outcomes, is_lost)
    if simulated is not None:
        simulated = _as_simulated("simulated", settings, dtype, simulated, ndim)
        if simulated.shape != outcomes.shape:
            raise ValueError("simulated must hold as many outcomes as current and candidate do.")
    if settings.wins:
        # Nobody knows who won a pair of which one trial was lost.
        is_lost = is_lost | np.flip(is_lost, -2)
    return Round(scored(settings, outcomes).astype(dtype), is_lost, simulated), outcomes


def _check_range(settings: Settings, outcomes: np.ndarray, is_lost: np.ndarray) -> None:
    """Raises unless every finished trial in `outcomes[..., side, task]` is within the range."""
    least, greatest = (-np.inf, np.inf) if settings.wins else settings.accepted
    is_outside = ~(is_lost | (least <= outcomes) & (outcomes <= greatest))
    if is_outside.any():
        *step, side, task = np.argwhere(is_outside)[0]
        place = ", ".join(map(str, step + [task] * (settings.tasks > 1)))
        value = outcomes[is_outside][0]
        problem = (
            "which is no outcome. Give None for a trial that did not finish."
            if np.isnan(value)
            else settings.outside
        )
        raise ValueError(f"{_SIDES[side]}{place and f'[{place}]'} is {value:.9g}, {problem}")


def _as_simulated(name: str, settings: Settings, dtype: np.dtype, pair: Any, ndim: int) -> Any:
    """Checks a simulator's outcomes on both sides, and clips them to the range.

    That only makes it another simulator, which need not be right.
    """
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"{name} must be two outcomes, or arrays of them: (current, candidate).")
    outcomes, is_lost = _as_sides((f"{name}[0]", f"{name}[1]"), settings, pair, ndim)
    if is_lost.any() or not is_traced(outcomes) and np.isnan(outcomes).any():
        raise ValueError(f"{name} holds NaN or None. Score a simulation that fails as a number.")
    return scored(settings, outcomes).clip(*settings.return_range).astype(dtype)


def scored(settings: Settings, outcomes: Any) -> Any:
    """With `wins`, gives 1 to the winner of each pair and 0 to the others. NaN stays NaN.

    Concrete outcomes are compared in float64, since float32 would make ties of some.
    """
    if not settings.wins:
        return outcomes
    xp, outcomes = numpy_unless_traced(outcomes)
    return xp.where(xp.isnan(outcomes), xp.nan, outcomes > xp.flip(outcomes, -2))


def _as_sides(
    names: tuple[str, str], settings: Settings, pair: Any, ndim: int
) -> tuple[Any, np.ndarray]:
    """Stacks both sides' outcomes as `[..., 2, tasks]`, and marks those that are None."""
    sides = [_as_side(*x, settings.tasks, ndim) for x in zip(names, pair, strict=True)]
    outcomes, is_lost = zip(*sides, strict=True)
    if outcomes[0].shape != outcomes[1].shape:
        counts = " and ".join(f"{len(x):,}" for x in outcomes)
        raise ValueError(f"{' and '.join(names)} must be equally long, but have {counts} steps.")
    return (jnp if is_traced(outcomes) else np).stack(outcomes, -2), np.stack(is_lost, -2)


def _as_side(name: str, value: Any, tasks: int, ndim: int) -> tuple[Any, np.ndarray]:
    """Converts one side's outcomes to floats `[..., tasks]`, and marks those that are None."""
    if is_traced(value):
        array = as_array(name, value, float)
        is_lost = np.zeros(array.shape, bool)
    else:
        array = np.asarray(value)
        is_lost = np.asarray(np.equal(array, np.array(None))) | np.ma.getmaskarray(value)
        if array.dtype == object:
            array = np.array(np.where(is_lost, 0, array).tolist())
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be a number, or an array of them, not {value!r:.50}.")
        array = array.astype(float)
    if tasks == 1 and array.ndim == ndim:
        array, is_lost = array[..., None], is_lost[..., None]
    if array.shape[ndim:] != (tasks,) or not array.size:
        each = "one outcome" + f" for each of the {tasks} tasks" * (tasks > 1)
        raise ValueError(
            f"{name} must hold {each}{' at each step' * ndim}, not shape {np.shape(value)}."
        )
    return array, is_lost

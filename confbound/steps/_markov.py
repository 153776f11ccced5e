"""Signs that a log of states is not a record of one Markov process, in time order.

Replay assumes that a row's outcome depends on its state and action alone. Then the outcomes of one
state and action are independent draws, however the actions were chosen, and nothing else that is
known beforehand can predict them. So one test finds three faults, by trying three predictors. A
row's place in the file exposes sorting, its episode's past exposes a state that is too coarse, and
another column exposes a confounder.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from confbound.steps._assumptions import how_to_assume
from confbound.steps._chance import (
    Outcome,
    combined,
    comes_in_runs,
    predicts,
    ranks,
    stretches,
    sums_before,
    thinned,
)
from confbound.steps._record import Column, Steps, how_to_ignore

_BINS = 8
# Rounded probabilities, and actions that are too rare to be seen, move a mean by about this share.
_ROUGHLY = 0.2


class _Outcomes:
    """What came of the rows, each set against the others of its state and action."""

    def __init__(self, steps: Steps, rows: np.ndarray) -> None:
        # At a time limit, the row's flag and its next state may both be unknown.
        is_cut = (steps.following < 0) & ~steps.terminated
        is_clear = steps.step < steps.step.max() if is_cut.any() else np.ones(len(steps), bool)
        goes_on = is_clear & ~steps.terminated & (steps.next_state >= 0)
        parts = [
            (rows, steps.reward),
            (rows[is_clear[rows]], steps.terminated),
            (rows[goes_on[rows]], steps.next_state),
        ]
        self.parts = [(x, Outcome.of(y[x], steps.choice[x])) for x, y in parts if len(x)]

    def depend_on(self, levels: Sequence[np.ndarray], checks: int = 1) -> bool:
        return any(
            predicts((level[rows] for level in levels), outcome, checks * len(self.parts))
            for rows, outcome in self.parts
        )


def check_markov(steps: Steps) -> None:
    """Raises if anything but a row's state and action predicts its outcome."""
    outcomes = _Outcomes(steps, stretches(len(steps)))
    previous = np.full(len(steps), -1)
    previous[steps.following[steps.following >= 0]] = np.flatnonzero(steps.following >= 0)
    if "in-order" not in steps.assume:
        _check_order(steps, outcomes)
    if steps.others:
        _check_confounders(steps, outcomes, previous)
    if "markov" not in steps.assume and steps.step.any():
        pasts = {
            "the number of steps taken so far": _binned(steps.step),
            "the previous state and action": np.where(previous < 0, -1, steps.choice[previous]),
        }
        for past, level in pasts.items():
            if outcomes.depend_on([level], len(pasts)):
                raise ValueError(
                    f"The outcome of a state and action depends on {past}, so the state is not "
                    "Markov. Add what is missing to the state. If the rows of several "
                    "environments are interleaved, give each episode a name of its own. If a time "
                    f"limit is marked as a termination, unmark it. {how_to_assume('markov')}."
                )


def _check_order(steps: Steps, outcomes: _Outcomes) -> None:
    starts = steps.starts[stretches(len(steps.starts))]
    sequences = [Outcome.of(steps.state[starts], 0 * starts), *(x for _, x in outcomes.parts)]
    if any(comes_in_runs(outcome, len(sequences)) for outcome in sequences):
        raise ValueError(
            "The rows look sorted: like outcomes of a state and action, or like starts, come in "
            "runs. List the episodes in the order of their starts, or add a column 'timestamp'. If "
            "the environment changed over time, keep the rows of one period, or give each period "
            f"its own `config`. {how_to_assume('in-order')}."
        )


def _check_confounders(steps: Steps, outcomes: _Outcomes, previous: np.ndarray) -> None:
    """Raises for a column that shows something that the state should have included.

    A column that predicts the action within a state is refused even if it does not seem to bear on
    the outcome. The more closely the action follows it, the less the rows can show of that.
    """
    rows, checks = outcomes.parts[0][0], 3 * len(steps.others)
    later = rows[steps.step[rows] > 0]
    later_outcomes = _Outcomes(steps, later)
    learns = comes_in_runs(Outcome.of(steps.choice[rows], steps.state[rows]), 1)
    for name, column in steps.others.items():
        level = column.level if column.values is None else _binned(column.level)
        if _is_propensity(steps, column, rows):
            is_confounder = outcomes.depend_on([level], checks)
        else:
            is_confounder = _predicts_the_action(steps, level, rows, checks)
            # A policy that learns follows the time and its own estimates, and that does no harm.
            if is_confounder and (learns or _is_clock(column)):
                is_confounder = outcomes.depend_on([level], checks)
        if is_confounder:
            cause = "varies with the action or its outcome, within a state"
        # The previous row's value was certainly known before this row's action.
        elif later_outcomes.depend_on([level[previous]], checks):
            cause = "predicts the outcomes of later steps, beyond what their states do"
        else:
            continue
        if not any(_repeats(column.at(rows), x[rows]) for x in _results(steps)):
            raise ValueError(
                f"The column {name!r} {cause}. If it was known before the action, or is a "
                "probability that the logging policy worked out from something that was, the "
                "state may be missing a confounder. Make that part of the state, or use the "
                "probabilities in a log with features. If the column only records what happened "
                f"afterwards, or has no bearing on outcomes, {how_to_ignore(name)}."
            )


def _predicts_the_action(steps: Steps, level: np.ndarray, rows: np.ndarray, checks: int) -> bool:
    choice = steps.choice[rows]
    # Such a column only describes the state and the action, as an action's name or price does.
    if combined(choice, level[rows]).max() == combined(choice).max():
        return False
    # In time order a policy that learns could raise the alarm. In a random order a column that is
    # constant in each episode could. A confounder shows in both.
    return all(
        predicts([level[x]], Outcome.of(steps.choice[x], steps.state[x]), checks)
        for x in (rows, np.random.default_rng(0).permutation(rows))
    )


def _is_clock(column: Column) -> bool:
    """Whether the column never goes back to an earlier value, as a time or a version does not."""
    return bool((np.diff(column.level) >= 0).all() or (np.diff(column.level) <= 0).all())


def _is_propensity(steps: Steps, column: Column, rows: np.ndarray) -> bool:
    """Whether the column could be the probability of each row's action, or its logarithm.

    The inverse of such a probability averages to the number of actions that a state has.
    """
    if column.values is None or (column.level[rows] < 0).any():
        return False
    values = column.values[column.level[rows]]
    chances = np.exp(values) if values.max() <= 0 else values
    if not 1e-9 < chances.min() <= chances.max() <= 1:
        return False
    state = combined(steps.state[rows])
    one_of_each = np.unique(steps.choice[rows], return_index=True)[1]
    actions = np.bincount(state[one_of_each])[state]
    excess = 1 / chances - actions
    return abs(excess.mean()) <= 4 * excess.std() / len(rows) ** 0.5 + _ROUGHLY * actions.mean()


def _results(steps: Steps) -> Iterator[np.ndarray]:
    """What a logger often writes down a second time, or sums up."""
    yield from (steps.reward, steps.terminated, steps.next_state, steps.totals)
    yield np.bincount(steps.episode)[steps.episode]
    yield sums_before(steps.reward, steps.episode)[0] + steps.reward


def _repeats(column: Column, result: np.ndarray) -> bool:
    """Whether the column says just what the result does, in other units or by other names."""
    level, result = combined(column.level), combined(result.astype(np.float32))
    if not result.any():
        return False
    if column.values is not None and abs(np.corrcoef(ranks(level), ranks(result))[0, 1]) > 0.999:
        return True
    # Columns in which no value recurs match one to one whatever they hold.
    return combined(level, result).max() == level.max() == result.max() < len(level) / 2


def _binned(level: np.ndarray) -> np.ndarray:
    """Ordered levels in a few bins of about equal size. A missing value has a bin of its own."""
    if level.max() < _BINS:
        return level
    edges = np.quantile(level[thinned(len(level))], np.arange(1, _BINS) / _BINS)
    return np.where(level < 0, -1, np.searchsorted(edges, level))

"""`make soak`: sequential tests on awkward outcomes, with known gains. The tests run a slice.

A run misses if the interval of any of its steps does, which covers every rule for stopping. A
certificate that is withdrawn counts as a miss too.
"""

import functools
import sys
from typing import NamedTuple

import jax
import numpy as np
import scipy.stats

import confbound as cb

PAIRS = 60
RUNS = 10_000
SIMULATIONS = 2000
# This many runs share one set of simulations, and one call.
TOGETHER = 20


class Drawn(NamedTuple):
    """The true gain, and outcomes `[2, runs, steps]` or `[2, runs, steps, tasks]`."""

    gain: float
    outcomes: np.ndarray
    simulated: np.ndarray | None = None


def successes(random, runs, steps):
    return Drawn(0.15, random.random((2, runs, steps)) < np.reshape([0.4, 0.55], (2, 1, 1)))


def rare_large_scores(random, runs, steps):
    """The candidate nearly always looks better, and is worse."""
    current = random.random((runs, steps)) < 0.03
    return Drawn(-0.01, np.stack([current, random.uniform(0, 0.04, (runs, steps))]))


def tasks_in_turn(random, runs, steps):
    """The candidate gains on the first task what it loses on the other two."""
    chances = np.array([[0.1, 0.6, 0.9], [0.9, 0.2, 0.5]])[:, None, None]
    return Drawn(0.0, random.random((2, runs, steps // 3, 3)) < chances)


def a_biased_simulator(random, runs, steps):
    """It shares each trial's luck, but believes in a gain of 0.2 where there is none."""
    luck = random.random((2, runs, steps))
    return Drawn(0.0, luck < 0.5, luck < np.reshape([0.4, 0.6], (2, 1, 1)))


def stopping_at_will(random, runs, steps):
    """Nothing is gained, and the trials go on to three times the budget in the hope of luck."""
    return Drawn(0.0, random.random((2, runs, 3 * steps)) < 0.5)


KINDS = successes, rare_large_scores, tasks_in_turn, a_biased_simulator, stopping_at_will


def histories(test, current, candidate, simulated=None):
    """Each step's ends, for a batch of runs."""
    lower, upper = _ends(test.init(), 1.0 * current, 1.0 * candidate, simulated)
    return cb.Interval(np.asarray(lower), np.asarray(upper))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 1))
def _ends(start, current, candidate, simulated):
    def step(state, trials):
        simulated = None if trials[2] is None else tuple(trials[2])
        state, found = cb.trials.Sequential(start).step(state, *trials[:2], simulated=simulated)
        return state, (found.lower, found.upper)

    by_step = None if simulated is None else simulated.swapaxes(0, 1)
    return jax.lax.scan(step, start, (current, candidate, by_step))[1]


def misses(kind, runs, confidence):
    random, count = np.random.default_rng(0), 0
    for _ in range(runs // TOGETHER):
        gain, outcomes, simulated = kind(random, TOGETHER, PAIRS)
        simulations = None if simulated is None else kind(random, 1, SIMULATIONS).simulated[:, 0]
        options = {"tasks": outcomes[0, 0, 0].size, "simulations": simulations}
        test = cb.trials.sequential(
            budget=PAIRS, return_range=(0, 1), confidence=confidence, **options
        )
        lower, upper = histories(test, *outcomes, simulated)
        count += ((lower > gain) | (upper < gain) | np.isinf(lower)).any(1).sum()
    return count


def allowed(runs, confidence):
    """A test that is exactly as good as it says misses more often only once in 1,000."""
    return scipy.stats.binom.isf(1e-3, runs, 1 - confidence)


if __name__ == "__main__":
    counts = []
    for kind in KINDS:
        counts.append(misses(kind, RUNS, 0.95))
        name = kind.__name__.replace("_", " ")
        print(f"{name}: {counts[-1]} misses in {RUNS:,} runs, at 95%", flush=True)
    sys.exit(int(max(counts) > allowed(RUNS, 0.95)))

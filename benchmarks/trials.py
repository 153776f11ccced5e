"""Costly trials, for docs/results.md. Name functions to run only those.

The peer for successes is STEP (Snyder et al., 2025), from the package sequentialized-barnard-tests.
Its licence is non-commercial, so it is no dependency, and is left out if it is not installed.
Every test here wrongly shows a gain with chance at most 5%. A run that shows none counts as 200.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import confbound as cb
from benchmarks.measure import show
from confbound.statistics import grid_lower_bound

BUDGET, RUNS = 200, 4000
OPTIONS = {"budget": BUDGET, "return_range": (0, 1), "confidence": 0.9}
CHANCES = (0.28, 0.80), (0.56, 0.92), (0.08, 0.39), (0.40, 0.56), (0.80, 0.90)
MEAN_SCORES = (0.3, 0.6), (0.5, 0.7), (0.6, 0.75), (0.7, 0.8)
CORRELATION = 0.85


def ours(outcomes: np.ndarray, simulated: np.ndarray | None = None, **options: object) -> Array:
    """For outcomes `[runs, pairs, 2]`, whether a gain has been shown after each pair."""
    test = cb.trials.sequential(**OPTIONS, **options)

    def step(state: cb.trials.State, pair: tuple) -> tuple[cb.trials.State, Array]:
        state, certificate = test.step(state, *pair[0], simulated=pair[1])
        return state, certificate.improves

    pairs = jax.tree.map(lambda x: x.astype("f"), (outcomes, simulated))
    return jax.lax.map(lambda x: jax.lax.scan(step, test.init(), x)[1], pairs)


def step_test(outcomes: np.ndarray) -> np.ndarray | None:
    try:
        from sequentialized_barnard_tests import Decision, Hypothesis, StepTest
    except ImportError:
        return None
    test = StepTest(Hypothesis.P0LessThanP1, BUDGET, 0.05, random_seed=0)
    shown = np.zeros(outcomes.shape[:2], bool)
    for run, pairs in enumerate(outcomes.tolist()):
        # A reset seeds the test's own coin, which must differ from run to run.
        test.random_seed = run
        test.reset()
        for index, pair in enumerate(pairs):
            if test.step(*pair).decision != Decision.FailToDecide:
                shown[run, index:] = True
                break
    return shown


@jax.jit
def _are_apart(pairs: Array, count: Array) -> Array:
    bound = functools.partial(grid_lower_bound, where=jnp.arange(BUDGET) < count)
    ends = jax.vmap(bound, (0, None, None))(jnp.stack([1 - pairs[:, 0], pairs[:, 1]]), 0.0, 0.025)
    return ends.sum() > 1


def separate(outcomes: np.ndarray) -> np.ndarray:
    """A betting interval for each policy, looked at after every pair."""
    shown = np.zeros(outcomes.shape[:2], bool)
    for run, pairs in enumerate(outcomes.astype("f")):
        count = next((x for x in range(1, BUDGET + 1) if _are_apart(pairs, x)), BUDGET + 1)
        shown[run, count - 1 :] = True
    return shown


def pairs_needed(shown: Array | np.ndarray) -> float:
    shown = np.maximum.accumulate(np.asarray(shown), 1)
    return 1 + (~shown[:, :-1]).sum(1).mean()


def beside(ours: Array, theirs: np.ndarray | None) -> list[str]:
    def cell(shown: Array | np.ndarray) -> str:
        return f"{pairs_needed(shown):.1f} ({np.any(shown, 1).mean():.0%})"

    if theirs is None:
        return [cell(ours), "not installed", ""]
    return [cell(ours), cell(theirs), f"{pairs_needed(ours) / pairs_needed(theirs):.2f}"]


def successes() -> None:
    random, rows = np.random.default_rng(0), []
    for chances in CHANCES:
        outcomes = random.random((RUNS, BUDGET, 2)) < chances
        rows.append([chances, *beside(ours(outcomes), step_test(outcomes))])
    show(f"Successes: mean pairs in {RUNS} runs", ("chances", "ours", "STEP", "ratio"), rows)


def unseen(cases: int = 12, runs: int = 1000) -> None:
    """Random chances, since the test's stakes were chosen with `CHANCES` in view."""
    random, rows = np.random.default_rng(2027), []
    for _ in range(cases):
        gain = random.uniform(0.08, 0.5)
        chances = np.round(random.uniform(0.02, 0.98 - gain) + np.array([0, gain]), 2)
        outcomes = random.random((runs, BUDGET, 2)) < chances
        rows.append([chances, *beside(ours(outcomes), step_test(outcomes))])
    show(f"Random chances: mean pairs in {runs} runs", ("chances", "ours", "STEP", "ratio"), rows)


def graded(runs: int = 200) -> None:
    """Independent scores, from Beta distributions whose two parameters add up to 4."""
    random, rows = np.random.default_rng(1), []
    for means in np.array(MEAN_SCORES):
        outcomes = random.beta(4 * means, 4 * (1 - means), (runs, BUDGET, 2))
        rows.append([means, *beside(ours(outcomes), separate(outcomes))])
    show(f"Scores: mean pairs in {runs} runs", ("means", "ours", "separate", "ratio"), rows)


def simulator(runs: int = 2000) -> None:
    """The simulator gives a trial's true outcome with chance 0.85, and otherwise a fresh one."""
    random, rows = np.random.default_rng(2), []
    for chances in CHANCES[3:]:
        real, other = random.random((2, runs, BUDGET, 2)) < chances
        simulated = np.where(random.random(real.shape) < CORRELATION, real, other)
        peer = step_test(real)
        for count in 10**4, 10**5, 10**6:
            # Each part of the runs has simulations of its own.
            shown = [
                ours(*part, simulations=(random.random((count, 2)) < chances).T)
                for part in zip(np.split(real, 5), np.split(simulated, 5), strict=True)
            ]
            rows.append([chances, f"{count:,}", *beside(np.concatenate(shown), peer)])
    show(f"A simulator, {runs} runs", ("chances", "simulations", "ours", "STEP", "ratio"), rows)


def speed(steps: int = 2000) -> None:
    test = cb.trials.sequential(budget=steps, return_range=(0, 1))
    state, _ = test.step(test.init(), 0, 1)
    started = time.process_time()
    for pair in np.random.default_rng(3).random((steps, 2)).tolist():
        state, certificate = jax.block_until_ready(test.step(state, *pair))
    print(f"A step takes {1000 * (time.process_time() - started) / steps:.2f} ms of CPU time.")


def checkpoints(runs: int = 200) -> None:
    """Twenty noisy checkpoints. Each method gets the least budget at which 90% of runs succeed.

    A run succeeds if it picks the checkpoint that is truly best, and certifies its gain. Half of
    the luck of an episode comes from its seed, and so is shared between checkpoints.
    """
    rows = []
    for seed in range(10, 14):
        random = np.random.default_rng(seed)
        chances = np.linspace(0.3, 0.7, 20) + 0.08 * random.normal(size=20)
        second, first = np.sort(chances)[-2:]
        found = [_least(method, chances, runs) for method in (_by_best, _by_batch)]
        ratio = f"{found[0] / found[1]:.2f}"
        rows.append([f"{first:.2f}, {second:.2f}", *(f"{x:,.0f}" for x in found), ratio])
    show("Mean episodes", ("the top two chances", "best", "certify_batch", "ratio"), rows)


_CURRENT = 0.6


def _least(method: Callable[..., tuple[float, float]], chances: np.ndarray, runs: int) -> float:
    for size in (16 * 2 ** (np.arange(30) / 2)).round().astype(int).tolist():
        right, episodes = method(chances, size, runs)
        if right >= 0.9:
            return episodes
    return np.inf


def _by_best(chances: np.ndarray, size: int, runs: int) -> tuple[float, float]:
    @functools.lru_cache(1)
    def luck(seed: int) -> np.ndarray:
        shared, own, is_shared = np.random.default_rng(seed).random((3, 21))
        return np.where(is_shared[0] < 0.5, shared[0], own)

    trials = [lambda x, i=i, p=p: luck(x)[i] < p for i, p in enumerate([_CURRENT, *chances])]
    right, episodes = [], []
    for seed in range(runs):
        found = cb.trials.best(
            trials[0], trials[1:], budget=21 * size, return_range=(0, 1), seed=seed
        )
        right.append(found.index == chances.argmax() and found.verdict == "better")
        episodes.append(found.trials)
        if len(right) - sum(right) > 0.1 * runs:
            return 0, np.nan
    return np.mean(right), np.mean(episodes)


def _play(params: dict, state: Array, action: Array, key: Array) -> Array:
    is_shared, shared = jax.random.uniform(key, (2,))
    own = jax.random.uniform(jax.random.fold_in(key, 7 + params["index"]))
    return 1.0 * (jnp.where(is_shared < 0.5, shared, own) < params["chance"])


_GAME = cb.continuous.System(
    lambda key: jnp.zeros(()),
    lambda params, state, key: state,
    _play,
    lambda state, action, won: won,
    1,
    time_limit=1,
    return_range=(0, 1),
)


def _by_batch(chances: np.ndarray, size: int, runs: int) -> tuple[float, float]:
    current = {"index": jnp.array(0), "chance": jnp.array(_CURRENT)}
    candidates = {"index": jnp.arange(1, 21), "chance": jnp.asarray(chances)}

    def is_right(key: Array) -> Array:
        batch = cb.continuous.certify_batch(_GAME, current, candidates, key, samples=size)
        index = batch.details["mean"].argmax()
        return (index == chances.argmax()) & batch.improves[index]

    return float(jax.lax.map(is_right, jax.random.split(jax.random.key(0), runs)).mean()), 21 * size


if __name__ == "__main__":
    parts = successes, unseen, graded, simulator, speed, checkpoints
    sections = {x.__name__: x for x in parts}
    for name in sys.argv[1:] or sections:
        sections[name]()

"""Updates and wall time to 99% of the possible gain, in float64, beside SPMI."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import confbound as cb
from benchmarks.measure import duration, show
from benchmarks.spmi import spmi

MAX_UPDATES, MAX_SPMI_UPDATES = 60, 5000
BOUNDS = {
    "certify": cb.certify,
    **{f"certify, lookahead {k}": partial(cb.certify, lookahead=k) for k in (64, 8, 0)},
    "total_variation": cb.bounds.total_variation,
}
LIPSCHITZ = {
    name: getattr(cb.bounds, name) for name in ("coupled", "decoupled_measured", "decoupled")
}


def summary(returns: np.ndarray, certified: np.ndarray, goal: float, seconds: float) -> list:
    count = len(certified) if returns[-1] >= goal else f"not in {len(certified):,}"
    share = f"{certified.sum() / (returns[-1] - returns[0]):.1%}" if len(certified) else ""
    return [count, f"{returns[-1]:.4f}", share, duration(seconds)]


def ours(problem: cb.Problem, bound: Callable, goal: float) -> list:
    def run(max_updates: int) -> tuple[cb.Improvement, float]:
        start = time.perf_counter()
        result = cb.improve(
            problem.mdp, problem.family, problem.params, bound=bound, max_updates=max_updates
        )
        return result, time.perf_counter() - start

    compile_seconds = run(1)[1] - run(1)[1]
    result, seconds = run(MAX_UPDATES)
    if (result.returns >= goal).any():
        result, seconds = run(int(np.argmax(result.returns >= goal)))
    return [
        *summary(result.returns, result.certified, goal, seconds),
        duration(max(compile_seconds, 0)),
    ]


def baseline(problem: cb.Problem, goal: float) -> list:
    start, history = time.perf_counter(), []
    for record in itertools.islice(spmi(problem), MAX_SPMI_UPDATES + 1):
        history.append(record)
        if record[0] >= goal:
            break
    returns, certified = np.array(history).T
    return [*summary(returns, certified[:-1], goal, time.perf_counter() - start), ""]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, best, bounds in (
        ("teacher_student", 99.8333, BOUNDS),
        ("racetrack", 0.526586, BOUNDS),
        ("frozen_lake", 0.7365, BOUNDS),
        ("thermostat", -1.8376, BOUNDS | LIPSCHITZ),
    ):
        problem = getattr(cb.problems, name)()
        goal = 0.99 * best + 0.01 * float(cb.evaluate(problem.mdp, problem.pair).expected_return)
        if isinstance(problem.family, cb.families.Family):
            rows.append([name, "SPMI", *baseline(problem, goal)])
        rows += [[name, label, *ours(problem, bound, goal)] for label, bound in bounds.items()]
    show(
        __doc__,
        ["problem", "bound", "updates", "return", "certified / true", "time", "compile"],
        rows,
    )


if __name__ == "__main__":
    main()

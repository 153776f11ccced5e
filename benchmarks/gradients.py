"""The time of a certificate's gradient in the candidate, over that of its value."""

from collections.abc import Callable
from functools import partial

import equinox as eqx

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import compiled, duration, show

RESIDUAL = {
    "certify": cb.certify,
    "certify, lookahead 0": partial(cb.certify, lookahead=0),
    "certify, lookahead 16": partial(cb.certify, lookahead=16),
    "total_variation": cb.bounds.total_variation,
}
LIPSCHITZ = {
    name: getattr(cb.bounds, name) for name in ("coupled", "decoupled_measured", "decoupled")
}


def row(problem: str, step: workloads.Step, name: str, bound: Callable) -> list:
    def lower(candidate: cb.Pair, current: cb.Evaluation) -> float:
        return bound(current, candidate).lower

    arguments = step[2], cb.evaluate(*step[:2])
    value = compiled(lower, *arguments, repeats=15)
    gradient = compiled(partial(eqx.filter_value_and_grad(lower)), *arguments, repeats=15)
    ratio = f"{gradient.seconds / value.seconds:.1f}x"
    return [problem, name, duration(value.seconds), duration(gradient.seconds), ratio]


def main() -> None:
    problems = [
        ("thermostat", workloads.thermostat(), RESIDUAL | LIPSCHITZ),
        ("16x16 grid", workloads.grid(16), {"coupled": cb.bounds.coupled}),
        ("dense, S = 500", workloads.dense(500), RESIDUAL),
        ("sparse, S = 100,000", workloads.sparse(10**5), RESIDUAL),
    ]
    rows = [row(name, step, *bound) for name, step, bounds in problems for bound in bounds.items()]
    show(__doc__, ["problem", "bound", "value", "value and gradient", "ratio"], rows)


if __name__ == "__main__":
    main()

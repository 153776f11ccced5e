"""How time and memory grow over a tenfold size, in float32."""

from functools import partial

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import Timing, compiled, duration, show
from benchmarks.sparse import judge


def sparse_states(states: int) -> Timing:
    mdp, pair, candidate = workloads.sparse(states)
    return compiled(judge, mdp, pair, candidate.policy, repeats=3)


def candidates(count: int) -> Timing:
    mdp, pair, batch = workloads.dense(200, batch=(count,))
    judge = partial(cb.certify_batch, bound=partial(cb.certify, lookahead=4))
    return compiled(judge, cb.evaluate(mdp, pair), batch, repeats=3)


def all_pairs(states: int) -> Timing:
    return compiled(cb.lipschitz.kernel, *workloads.dense(states, actions=2)[:2], repeats=3)


def main() -> None:
    rows = []
    for name, run, size in (
        ("states, sparse evaluate and certify", sparse_states, 10**5),
        ("candidates, certify_batch with lookahead 4, S = 200", candidates, 1000),
        ("states, lipschitz.kernel over all pairs, dense", all_pairs, 150),
    ):
        small, large = run(size), run(10 * size)
        times = f"{duration(small.seconds)} to {duration(large.seconds)}"
        memory = f"{small.megabytes:,.0f} to {large.megabytes:,.0f} MiB"
        rows.append([name, f"{size:,} to {10 * size:,}", times, memory])
    show(__doc__, ["what grows", "size", "time", "memory"], rows)


if __name__ == "__main__":
    main()

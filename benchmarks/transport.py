"""`wasserstein` on 256 pairs of Dirichlet(1) weights over 256 random points, in float32."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import ot
from ott.geometry.geometry import Geometry
from ott.solvers import linear

import confbound as cb
from benchmarks.measure import SPEED_COLUMNS, against, compiled, show, timed


def main() -> None:
    random = np.random.default_rng(0)
    points = random.random((256, 2), np.float32)
    p, q = random.dirichlet(np.ones(256), (2, 256))
    cost = np.linalg.norm(points[:, None].astype(float) - points, axis=-1)

    def cancelled(difference: np.ndarray) -> float:
        source, target = difference > 0, difference < 0
        return ot.emd2(difference[source], -difference[target], cost[np.ix_(source, target)])

    def default_ott(p: jax.Array, q: jax.Array, cost: jax.Array) -> jax.Array:
        return jax.vmap(lambda a, b: linear.solve(Geometry(cost), a, b).primal_cost)(p, q)

    narrow = p.astype(np.float32), q.astype(np.float32)
    ours = compiled(cb.wasserstein, *narrow, cb.metrics.euclidean(points))
    loop = timed(lambda: np.array([ot.emd2(a, b, cost) for a, b in zip(p, q, strict=True)]))
    # POT's solver releases the GIL.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parallel = timed(lambda: list(pool.map(cancelled, p - q)))
    ott = compiled(default_ott, *narrow, cost.astype(np.float32), repeats=1)

    def error(values: jax.Array) -> str:
        return f"{np.median(np.asarray(values) / loop.result) - 1:+.1%}"

    assert (ours.result.lower <= loop.result).all() and (loop.result <= ours.result.upper).all()
    accuracy = f"median {error(ours.result.lower)} to {error(ours.result.upper)}"
    work = "wasserstein"
    rows = [
        against(ours, work, "POT emd2 loop", loop, accuracy),
        against(ours, work, "POT, all cores, mass cancelled", parallel, "POT is exact"),
        against(ours, work, "vmap of default ott", ott, f"ott {error(ott.result)}"),
    ]
    show(__doc__, SPEED_COLUMNS, rows)


if __name__ == "__main__":
    main()

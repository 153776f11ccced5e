"""Checks soundness and speed on JAX's default device. The status is 1 if an interval misses.

Certificates are made on the device, and set against answers from NumPy with no tolerance. The small
problems are those of `make soak`, whose scales vary over many orders of magnitude. The peers run on
the same device, and allow for no rounding.
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import confbound as cb
from benchmarks import batch, workloads
from benchmarks.measure import Timing, compiled, duration, show
from tests import oracle, soak, soak_average

SHAPES = {
    "float32": {
        "dense": soak.Shape("discrete", 70, 2, 2),
        "sparse": soak.Shape("discrete", 5, 3, 3, slots=3),
        "episodic": soak.Shape("discrete", 4, 2, 3, episodic=True),
    },
    # These are checked in fractions, so they are smaller.
    "float64": {
        "dense": soak.Shape("discrete", 4, 2, 3),
        "sparse, episodic": soak.Shape("discrete", 4, 2, 2, slots=3, episodic=True),
    },
}
# At γ = 0.95, so many sweeps of value iteration leave an error below the rounding.
SWEEPS = {"float32": 330, "float64": 710}
COLUMNS = "case", "dtype", "certificates", "finite", "missed", "time", "peer", "time over peer's"


def small_problems(dtype: str) -> Iterator[dict]:
    exact = dtype == "float64"
    count = 100 if exact else 500
    for name, shape in SHAPES[dtype].items():
        tally = soak.soak(shape, count, seed=0, exact=exact, names=("certify",))
        finite, missed = tally["certify", "finite"], tally["certify", "missed"]
        yield {"case": name, "certificates": count, "finite": finite, "missed": missed}
    if not exact:
        missed, widths = soak_average.run("multichain", soak_average.WAYS[0], 0, count)
        finite = np.isfinite(widths).sum()
        yield {"case": "average reward", "certificates": count, "finite": finite, "missed": missed}


def many_policies(dtype: str) -> dict:
    mdp, pair, candidates = stored_as(dtype, workloads.dense(256, batch=(256,)))
    ours = compiled(
        lambda mdp, pair, policies: batch.judge(cb.evaluate(mdp, pair), policies, cb.certify),
        *(mdp, pair, candidates.policy),
    )
    policies = np.concatenate([pair.policy[None], candidates.policy])
    peer = compiled(batch.exact_returns_in_jax, mdp, policies, pair.config, repeats=3)
    returns = batch.exact_returns(mdp, oracle.normalised(policies), oracle.normalised(pair.config))
    gains = returns[1:] - returns[0]
    return row("a batch on 256 states", ours, gains, "vmap of jnp.linalg.solve", peer)


def many_states(dtype: str) -> dict:
    def judge(mdp: cb.ConfMDP, pair: cb.Pair, policy: Array) -> cb.Certificate:
        return cb.certify(cb.evaluate(mdp, pair), cb.Pair(policy, pair.config))

    def in_jax(mdp: cb.ConfMDP, config: cb.Sparse, policy: Array) -> Array:
        start = jnp.zeros_like(mdp.initial)
        return jax.lax.fori_loop(
            0, SWEEPS[dtype], lambda _, v: sweep(mdp, config, policy, v), start
        )

    def in_numpy(policy: np.ndarray) -> float:
        config = cb.Sparse(pair.config.next_state, oracle.normalised(pair.config.probability))
        v, on_host, policy = np.zeros(len(policy)), jax.device_get(mdp), oracle.normalised(policy)
        for _ in range(SWEEPS["float64"]):
            v = sweep(on_host, config, policy, v)
        return v.mean()

    mdp, pair, candidate = stored_as(dtype, workloads.sparse(8192))
    ours = compiled(judge, mdp, pair, candidate.policy)
    policies = np.stack([pair.policy, candidate.policy])
    peer = compiled(jax.vmap(in_jax, (None, None, 0)), mdp, pair.config, policies, repeats=3)
    gain = in_numpy(candidate.policy) - in_numpy(pair.policy)
    return row("sparse, 8,192 states", ours, gain, "value iteration of both policies", peer)


def sweep(mdp: cb.ConfMDP, config: cb.Sparse, policy: Any, v: Any) -> Any:
    ahead = (config.probability * v[config.next_state]).sum(-1)
    return (policy * (mdp.reward + mdp.discount * ahead)).sum(-1)


def stored_as(dtype: str, step: workloads.Step) -> workloads.Step:
    mdp, *pairs = jax.tree.map(lambda x: np.asarray(x, dtype) if x.dtype.kind == "f" else x, step)
    return cb.ConfMDP(mdp.reward, mdp.discount, mdp.initial), *pairs


def row(case: str, ours: Timing, gains: Any, peer: str, theirs: Timing) -> dict:
    lower, upper = np.asarray(ours.result.lower, float), np.asarray(ours.result.upper, float)
    missed = ~((lower <= gains) & (gains <= upper))
    counts = missed.size, np.isfinite(lower).sum(), missed.sum()
    speed = duration(ours.seconds), peer, f"{ours.seconds / theirs.seconds:.2g}"
    return {"case": case} | dict(zip(COLUMNS[2:], (*counts, *speed), strict=True))


def main() -> None:
    # Apple's Metal has no float64, and a TPU only emulates it.
    has_float64 = jax.default_backend() in ("cpu", "gpu")
    rows = []
    for dtype in ["float32"] + ["float64"] * has_float64:
        with jax.enable_x64(dtype == "float64"):
            found = *small_problems(dtype), many_policies(dtype), many_states(dtype)
        rows += [each | {"dtype": dtype} for each in found]
    cells = ([each.get(column, "") for column in COLUMNS] for each in rows)
    show("`evaluate` and `certify`, against exact gains", COLUMNS, cells)
    if missed := sum(each["missed"] for each in rows):
        sys.exit(f"{missed} intervals missed. Do not trust certificates from this device.")
    print("No interval missed.")


if __name__ == "__main__":
    main()

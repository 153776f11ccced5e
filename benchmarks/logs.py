"""Logs of states, for docs/results.md. Name functions to run only those."""

import resource
import sys
import time
from functools import partial

import jax
import numpy as np

import confbound as cb
from benchmarks import log_peers
from benchmarks.logged_problems import World, goal_mdp, icu_sepsis, wet_chicken
from benchmarks.measure import duration, show, timed

# For each problem, how many logs are drawn of each size.
SIZES = {
    "goal MDPs": {3000: 200, 10_000: 200, 30_000: 200, 100_000: 100, 10**6: 20},
    "wet chicken": {30_000: 100, 100_000: 100, 300_000: 20, 10**6: 20},
    "ICU-Sepsis": {185_000: 5, 10**6: 5},
}
WORLDS = {
    "goal MDPs": goal_mdp,
    "wet chicken": lambda seed: wet_chicken(),
    "ICU-Sepsis": lambda seed: icu_sepsis(),
}


def replay(world: World, log: cb.logs.Log, seed: int) -> tuple[np.ndarray, float]:
    found = cb.logs.improve(log, jax.random.key(seed), train_rows=len(log) // 2, **world.options())
    return found.policy, float(found.certificate.lower)


def trial(name: str, rows: int, seed: int) -> np.ndarray:
    """For each method, the certified and the true gain, as shares of the best possible gain."""
    world = WORLDS[name](seed)
    log = world.log(rows, seed)
    peers = log_peers.importance_sampling(world, log), log_peers.spibb(world, log)
    found = [(lower, world.gain(policy)) for policy, lower in (replay(world, log, seed), *peers)]
    return np.array(found) / world.gain(world.best)


def gains() -> None:
    table = []
    for name, sizes in SIZES.items():
        for rows, logs in sizes.items():
            results = np.array([trial(name, rows, seed) for seed in range(logs)])
            table.append([name, f"{rows:,}", logs])
            for certified, true in results.transpose(1, 2, 0):
                median = np.median(certified)
                worst = np.sort(true)[: -(-logs // 100)].mean()
                shown = f"{median:.2f}" if median > 0 else "none"
                table[-1].append(f"{shown} / {np.median(true):.2f} / {worst:.2f}")
            table[-1].append((results[:, 0, 0] > results[:, 0, 1]).sum())
            print(*table[-1], file=sys.stderr)
    columns = "problem", "rows", "logs", "replay", "importance sampling", "SPIBB", "replay's misses"
    show("Certified / true / worst 1% of true gains, over the best possible gain", columns, table)


def bootstrap() -> None:
    """On the held-out half, for the policy that `improve` chose."""
    table = []
    cases = ("goal MDPs", 3000, 200), ("goal MDPs", 30_000, 200), ("wet chicken", 30_000, 200)
    for name, rows, logs in (*cases, ("ICU-Sepsis", 185_000, 20)):
        held, ratios = 0, []
        for seed in range(logs):
            world = WORLDS[name](seed)
            log, key = world.log(rows, seed), jax.random.key(seed)
            options = world.options() | {"train_rows": rows // 2}
            found = cb.logs.improve(log, key, **options)
            interval = cb.logs.estimate(log, found.policy, key, **options)
            held += bool(interval.lower <= world.gain(found.policy) <= interval.upper)
            ratios.append(interval.penalty / found.certificate.penalty)
        table.append([name, f"{rows:,}", f"{held} of {logs}", f"{np.median(ratios):.2f}"])
    show("The 95% bootstrap", ("problem", "rows", "held", "width over replay's"), table)


def forecast() -> None:
    """The policy is halfway from the logger's to the best."""
    table = []
    for name, rows in (("goal MDPs", 1000), ("goal MDPs", 3000)):
        settled = []
        for seed in range(40):
            world = WORLDS[name](seed)
            policy = (world.logger + world.best) / 2
            judge = partial(cb.logs.diagnose, policy=policy, key=jax.random.key(seed))
            judge = partial(judge, **world.options())
            needed = judge(world.log(rows, seed)).rows_needed
            if needed is not None and needed <= 10**6:
                logs = (world.log(int(share * needed), seed) for share in (1 / 3, 1, 3))
                settled.append([judge(log).certificate.improves for log in logs])
        table.append([name, f"{rows:,}", len(settled), *np.mean(settled, 0).round(2)])
    columns = "problem", "rows", "forecasts of 40", "a third", "as forecast", "three times"
    show("The share of logs that certify a gain, by length", columns, table)


def speed() -> None:
    """The peak is that of the whole process, so the rows grow."""
    table = []
    world = goal_mdp(0)
    options = world.options() | {"key": jax.random.key(0)}
    cb.logs.certify(world.log(100, 0), world.best, **options)
    for rows in (10**6, 10**7):
        log = world.log(rows, 0)
        peer = timed(
            partial(log_peers.per_decision, world, log, world.best, 0, rows), 1, time.process_time
        ).seconds
        for name, work in {
            "certify": partial(cb.logs.certify, log, world.best),
            "certify, current given": partial(
                cb.logs.certify, log, world.best, current=world.logger
            ),
            "improve": partial(cb.logs.improve, log),
        }.items():
            seconds = timed(partial(work, **options), 1, time.process_time).seconds
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            figures = duration(seconds), f"{seconds / peer:.0f}x", f"{peak:.1f} GiB"
            table.append([f"{rows:,}", name, *figures])
    show(
        "On a goal MDP, in CPU time",
        ("rows", "work", "time", "over importance sampling", "peak"),
        table,
    )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (speed, gains, bootstrap, forecast)}
    for section in sys.argv[1:] or sections:
        sections[section]()

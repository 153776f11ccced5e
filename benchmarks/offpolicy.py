"""Certificates from logs with features: how much they certify, and how fast."""

import resource
import sys
import time
from collections import defaultdict
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb
from benchmarks import logged
from benchmarks.measure import duration, show, timed
from benchmarks.offpolicy_peers import PEERS

LOGS, ROWS = 200, 2000
SHARES = 0.02, 0.2, 1.0
# Chosen so that the expert gains about 0.3 on each.
SETS = {"digits": 140, "breast_cancer": 6}
BASELINE_ROWS = 500


def _by_case(logits: jax.Array, observation: tuple[jax.Array, jax.Array]) -> jax.Array:
    return logits[observation[0]]


def _dataset(bandit: logged.Bandit, rows: int, seed: int) -> cb.offpolicy.Dataset:
    case, action, reward = bandit.log(rows, seed)
    return cb.offpolicy.Dataset((case, bandit.features[case]), action, reward, bandit.logger[case])


def _intervals(bandit: logged.Bandit, share: float) -> dict[str, list[tuple[float, float]]]:
    chances = bandit.mixture(share)
    candidate = _by_case, jnp.log(chances)
    earlier = _dataset(bandit, BASELINE_ROWS, LOGS), *candidate, jax.random.key(0)
    baseline = cb.offpolicy.fit_baseline(*earlier, return_range=(0, 1), episodes=ROWS)
    found = defaultdict(list)
    for seed in range(LOGS):
        data = _dataset(bandit, ROWS, seed)
        for name, model in ("paired", None), ("paired, with a baseline", baseline):
            gain = cb.offpolicy.certify(data, *candidate, return_range=(0, 1), baseline=model)
            found[name].append((float(gain.lower), float(gain.upper)))
        case, action, reward = bandit.log(ROWS, seed)
        weight = chances[case, action] / bandit.logger[case, action]
        step = (chances - bandit.logger)[case]
        for name, peer in PEERS.items():
            found[name].append(peer(weight, reward, bandit.features[case], action, step))
    return found


def bandits() -> None:
    for name, weak_cases in SETS.items():
        bandit = logged.bandit(name, weak_cases)
        before, after = bandit.value(bandit.logger), bandit.value(bandit.expert)
        cells = defaultdict(list)
        for share in SHARES:
            gain = share * (after - before)
            for method, ends in _intervals(bandit, share).items():
                lower, upper = np.array(ends).T
                covered = ((lower <= gain) & (gain <= upper)).mean()
                cells[method].append(f"{np.median(lower) / gain:.2f} ({covered:.1%})")
        title = f"{name}, from {before:.3f} to {after:.3f}: median certified share (coverage)"
        show(title, ["method", *map(str, SHARES)], ([x, *row] for x, row in cells.items()))


def cartpole_steps() -> None:
    random, logs = jnp.zeros(4), 20
    start = logged.cartpole_return(random)
    earlier = logged.cartpole_log(random, logs, BASELINE_ROWS)
    datasets = [logged.cartpole_log(random, seed, ROWS) for seed in range(logs)]
    rows = []
    for size in (0.03, 0.1, 0.3, 1.0):
        candidate = logged.push, size * jnp.array([0, 0, 3.0, 1.0])
        gain = logged.cartpole_return(candidate[1]) - start
        options = logged.CARTPOLE | {"episodes": ROWS}
        baseline = cb.offpolicy.fit_baseline(earlier, *candidate, jax.random.key(0), **options)
        row = [f"{gain:.2f}"]
        for model in (None, baseline):
            options = logged.CARTPOLE | {"baseline": model}
            lowers = [float(cb.offpolicy.certify(x, *candidate, **options).lower) for x in datasets]
            row.append(f"{np.median(lowers) / gain:.2f}")
        rows.append(row)
    show("CartPole: median certified share", ["true gain", "paired", "with a baseline"], rows)


def cartpole_rounds() -> None:
    improve = partial(cb.offpolicy.improve, baseline=True, **logged.CARTPOLE)
    deployed, rows = jnp.zeros(4), []
    for number in range(5):
        data = logged.cartpole_log(deployed, number, 1000)
        asked = data, logged.push, deployed, jax.random.key(number)
        found, seconds, *_ = timed(lambda x=asked: improve(*x), 1)
        before = logged.cartpole_return(deployed)
        deployed = found.params if found.certificate.improves else deployed
        figures = before, float(found.certificate.lower), logged.cartpole_return(deployed)
        rows.append([*(f"{x:.1f}" for x in figures), f"{len(data):,}", duration(seconds)])
    columns = ["return before", "certified", "return after", "rows", "time"]
    show("CartPole, five rounds. The best return is 99.3", columns, rows)


def speed() -> None:
    network = eqx.nn.MLP(32, 4, 64, 2, key=jax.random.key(0))
    at_once = eqx.filter_jit(lambda net, x: jax.vmap(net)(x))
    in_chunks = eqx.filter_jit(lambda net, x: jax.lax.map(net, x, batch_size=4000))
    million = np.arange(10**6)
    cases = {
        "a million rows": (10**6, None),
        "with a design": (10**6, None),
        "in episodes of 100": (10**6, million // 100),
        "one of 100,000, and the rest of 1": (10**6, np.maximum(million, 10**5 - 1)),
        "ten million rows": (10**7, None),
    }
    rows = []
    for name, (count, episode) in cases.items():
        random = np.random.default_rng(0)
        features = jax.device_put(random.random((count, 32), np.float32))
        fields = random.integers(4, size=count), np.zeros(count), np.full(count, 0.25)
        ends = {} if episode is None else {"episode": episode, "terminated": 0 * episode}
        design = [0.25] * 4 if name == "with a design" else None
        data = cb.offpolicy.Dataset(features, *fields, design=design, **ends)
        calls = [
            lambda x=data: cb.offpolicy.certify(
                x, eqx.nn.MLP.__call__, network, return_range=(0, 1)
            ),
            lambda x=features: in_chunks(network, x),
            lambda x=features: at_once(network, x[: 10**6]),
        ]
        ours, chunked, whole = (timed(call, 6, time.process_time).seconds for call in calls)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        ratios = f"{ours / whole * 10**6 / count:.1f}x", f"{ours / chunked:.1f}x"
        rows.append([name, duration(ours), *ratios, f"{peak:.1f} GiB"])
    columns = ["log", "certify", "over vmap(policy)", "over a chunked pass", "peak memory so far"]
    show("32 features, and a 32-64-64-4 network, in CPU time", columns, rows)


if __name__ == "__main__":
    for part in (speed, bandits, cartpole_steps, cartpole_rounds):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()

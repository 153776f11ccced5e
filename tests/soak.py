"""`make soak`: float32 certificates against float64 truth, with no tolerance.

It also checks float64 certificates in exact rational arithmetic, and points `falsify` at every
proved bound. test_soak.py runs a slice.
"""

import argparse
import itertools
import sys
from collections import Counter
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from scipy.special import softmax

import confbound as cb
from confbound.values import _solve
from tests import oracle

BOUNDS = {
    "certify": cb.certify,
    "certify, iterative": partial(cb.certify, kernel_lipschitz=None),
    "certify, lookahead 0": partial(cb.certify, lookahead=0, kernel_lipschitz="compute"),
    "certify, lookahead 3": partial(cb.certify, lookahead=3, kernel_lipschitz=None),
    **{name: getattr(cb.bounds, name) for name in cb.bounds.__all__ if "printed" not in name},
}


class Shape(NamedTuple):
    """What is static. `slots` makes it sparse, and `cut` stops both solvers after so many steps.

    In an `episodic` problem the last state is terminal. If `paid`, the slots have rewards too. A
    `slow` one has a discount within a few roundings of 1, and states that are rarely left. A
    `banded` one only steps to neighbours on a ring, and is solved as a large one is: by KLU.
    """

    metric: str
    states: int
    actions: int
    reward_axes: int
    slots: int | None = None
    cut: int | None = None
    episodic: bool = False
    paid: bool = False
    slow: bool = False
    banded: bool = False


SHAPES = [
    Shape("line", 4, 2, 3),
    Shape("line", 1, 3, 2),
    Shape("line", 3, 1, 1, slots=2, cut=1),
    Shape("line", 40, 3, 2, slots=2),
    Shape("discrete", 2, 2, 3),
    Shape("discrete", 70, 2, 2),
    Shape("discrete", 5, 3, 3, slots=3, cut=1),
    Shape("grid", 6, 2, 1),
    Shape("euclidean", 4, 2, 3, cut=1),
    Shape("euclidean", 9, 1, 2, slots=2),
    Shape("graph", 4, 2, 2, slots=3),
    Shape("matrix", 3, 2, 3, cut=1),
    Shape("discrete", 2, 2, 2, episodic=True),
    Shape("discrete", 4, 2, 3, episodic=True),
    Shape("discrete", 5, 2, 3, slots=3, episodic=True),
    Shape("discrete", 70, 2, 1, episodic=True),
    Shape("discrete", 3, 2, 2, cut=1, episodic=True),
    Shape("discrete", 5, 2, 2, slots=2, cut=8, episodic=True),
    Shape("line", 4, 2, 3, slots=3, paid=True),
    Shape("discrete", 3, 2, 1, slots=1, cut=1, paid=True),
    Shape("discrete", 4, 2, 2, slots=3, episodic=True, paid=True),
    Shape("discrete", 4, 1, 1, slow=True),
    Shape("line", 5, 2, 2, slow=True),
    Shape("discrete", 40, 2, 2, slots=3, banded=True),
    Shape("discrete", 40, 2, 2, slots=3, episodic=True, banded=True),
    Shape("discrete", 5, 2, 2, slots=2, banded=True),
]


def sample(shape, count, seed, dtype):
    """Arrays for `count` steps, whose every scale varies over orders of magnitude."""
    random = np.random.default_rng(seed)
    states, actions = shape.states, shape.actions

    def each(options, axes):
        return random.choice(options, count).reshape(-1, *(1,) * axes)

    def rows(*tail):
        """From nearly equal rows to deterministic ones, with exact zeros."""
        sharpness = each([0.3, 1, 5, 1e4], len(tail))
        shared, own = (
            softmax(sharpness * random.normal(size=(count, *size)), -1)
            for size in ((1,) * (len(tail) - 1) + tail[-1:], tail)
        )
        roughness = each([0, 1e-4, 1e-2, 0.1, 1, 1], len(tail))
        return (1 - roughness) * shared + roughness * own

    def transitions():
        """Episodes last from 1 to 10,000 steps, and some rows never end them."""
        width = shape.slots or states
        if shape.slow:
            size = count, states, actions, states
            neighbours = np.abs(np.subtract.outer(*[np.arange(states)] * 2))[:, None] == 1
            leaves = np.where(each([True, False], 3), neighbours, random.random(size) < 0.5)
            leaks = leaves * 10 ** random.uniform(-7, -1, size)
            return oracle.normalised(np.eye(states)[:, None] + leaks)
        if not shape.episodic:
            return rows(states, actions, width)
        ending = 10 ** random.uniform(-4, 0, (count, 1, 1, 1)) * random.uniform(
            0.5, 1, (count, states, actions, 1)
        )
        ending *= random.random(ending.shape) >= each([0, 0, 0.3], 3)
        return np.concatenate([(1 - ending) * rows(states, actions, width - 1), ending], -1)

    def moved(start, target):
        size = 10 ** random.uniform(-8, 1, count).clip(None, 0) * each([0, 1, 1, 1, 1], 0)
        if shape.slow:
            size = np.maximum(size, each([0, 1], 0))
        return start + size.reshape(-1, *(1,) * (start.ndim - 1)) * (target - start)

    def stored(rows):
        drift = each([0, 0, 8e-6], rows.ndim - 1) * random.uniform(-1, 1, (*rows.shape[:-1], 1))
        return (oracle.normalised(rows.clip(0)) * (1 + drift)).astype(dtype)

    def gaps(n):
        return (
            10 ** (random.uniform(-3, 3, (count, 1)) + random.uniform(-1.5, 1.5, (count, n)))
        ).astype(dtype)

    def rewards(*tail):
        axes = len(tail)
        drawn = random.normal(size=(count, *tail))
        return drawn * each([1e-6, 1, 1, 1e3, 1e6], axes) + each([0, 0, 1, -1e3, 1e6], axes)

    reward = rewards(*(states, actions, states)[: shape.reward_axes])
    policy, weights = rows(states, actions), transitions()
    configs = [stored(weights), stored(moved(weights, transitions()))]
    if shape.slots:
        # Few destinations leave states unreachable, and make the paper's hypothesis hold.
        support = random.integers(0, states, weights.shape)
        support = np.where(each([True, False], 3), support[:, :1, :1], support)
        if shape.banded:
            support = (np.arange(states)[:, None, None] + support % 5 - 2) % states
        rewired = random.random(weights.shape) < each([0, 0, 0.1], 3)
        supports = support, np.where(rewired, random.integers(0, states, weights.shape), support)
        for support in supports if shape.episodic else ():
            support[..., :-1] %= states - 1
            support[..., -1] = states - 1
        paid = None, None
        if shape.paid:
            before = rewards(*weights.shape[1:])
            paid = before.astype(dtype), moved(before, rewards(*weights.shape[1:])).astype(dtype)
        configs = [cb.Sparse(*parts) for parts in zip(supports, configs, paid, strict=True)]
    discounts = [0, 0.01, 0.3, 0.5, 0.9, 0.99, 0.999, 0.9999] + [1] * 24 * shape.episodic
    if shape.slow:
        discounts = 1 - 2.0 ** -np.arange(17, 25)
    return {
        "terminal": np.tile(np.arange(states) == states - 1, (count, 1))
        if shape.episodic
        else None,
        "reward": reward.astype(dtype),
        "discount": each(discounts, 0).astype(dtype),
        "initial": stored(rows(states)),
        "gaps": (gaps(states), gaps(actions)),
        "pair": cb.Pair(stored(policy), configs[0]),
        "candidate": cb.Pair(stored(moved(policy, rows(states, actions))), configs[1]),
    }


def metric(kind, gaps, iterations):
    n, positions = len(gaps), gaps.cumsum()
    match kind:
        case "line":
            return cb.metrics.line(positions[::-1])
        case "grid":
            return cb.metrics.grid((2, n // 2), gaps[:2], iterations=iterations)
        case "euclidean":
            return cb.metrics.euclidean(
                jax.numpy.stack([positions, gaps], 1), iterations=iterations
            )
        case "graph":
            return cb.metrics.graph(
                n, [(i, (i + 1) % n) for i in range(n)], gaps, iterations=iterations
            )
        case "matrix":
            return cb.metrics.matrix(
                abs(positions[:, None] - positions) ** 0.5, iterations=iterations
            )
    return cb.metrics.discrete(n)


@cache
def judge(shape, names):
    iterations = shape.cut

    def certificates(step):
        states = metric(shape.metric, step["gaps"][0], iterations)
        actions = metric(
            "discrete" if shape.metric == "discrete" else "line", step["gaps"][1], None
        )
        mdp = cb.ConfMDP(
            step["reward"],
            step["discount"],
            step["initial"],
            states,
            actions,
            terminal=step["terminal"],
        )
        current = cb.evaluate(mdp, step["pair"], max_iterations=iterations)
        results = {name: BOUNDS[name](current, step["candidate"]) for name in names}
        return {name: (result.lower, result.upper) for name, result in results.items()}

    return jax.jit(jax.vmap(certificates))


def counted(kernel, step):
    """The states that a return depends on, and whether it exists. Leading axes are a batch."""
    if step["terminal"] is None:
        return np.ones(step["initial"].shape, bool), np.ones(step["discount"].shape, bool)
    live = ~step["terminal"]
    leads = (kernel > 0) & live[..., None] | np.eye(live.shape[-1], dtype=bool)
    for _ in range(live.shape[-1].bit_length()):
        leads = np.float32(leads) @ np.float32(leads) > 0
    visited = (leads & (step["initial"] > 0)[..., None]).any(-2) & live
    can_end = (leads & ~live[..., None, :]).any(-1) | (step["discount"] < 1)[..., None]
    ends = (can_end | ~visited).all(-1)
    return visited & ends[..., None], ends


def truth(steps):
    """Δ in float64, or NaN if a pair may never end."""
    reward, discount = np.float64(steps["reward"]), np.float64(steps["discount"])[:, None, None]
    reward = reward.reshape(reward.shape + (1,) * (4 - reward.ndim))
    if steps["terminal"] is None:
        # The level of the rewards would swamp the gain.
        reward = reward - reward[:, :1, :1, :1]

    def on_outcomes(config):
        if getattr(config, "reward", None) is None or steps["terminal"] is not None:
            return oracle.outcome_reward(config)
        level = np.float64(steps["pair"].config.reward[:, :1, :1, :1])
        return oracle.outcome_reward(cb.Sparse(None, config.probability, config.reward - level))

    def expected_return(pair):
        flow = oracle.normalised(pair.policy)[..., None] * oracle.normalised(
            oracle.table(pair.config)
        )
        states, ends = counted(flow.sum(2), steps)
        flow = flow * states[..., None, None]
        system = np.eye(flow.shape[1]) - discount * flow.sum(2)
        solvable = np.linalg.slogdet(system).sign != 0
        system[~solvable] = np.eye(flow.shape[1])
        paid = (flow * reward).sum((2, 3)) + (flow.sum(3) * on_outcomes(pair.config)).sum(2)
        v = np.linalg.solve(system, paid[..., None])[..., 0]
        return np.where(ends & solvable, (oracle.normalised(steps["initial"]) * v).sum(1), np.nan)

    return expected_return(steps["candidate"]) - expected_return(steps["pair"])


def exact_truth(step):
    """Δ as a fraction, by Gaussian elimination."""
    rational = np.vectorize(lambda x: Fraction(float(x)), [object])

    def distributions(rows):
        return rows / rows.sum(-1, keepdims=True)

    def expected_return(pair):
        config, states = pair.config, len(pair.policy)
        if isinstance(config, cb.Sparse):
            arrives = (config.next_state[..., None] == np.arange(states)).astype(object)
            config = (rational(config.probability)[..., None] * arrives).sum(-2)
        else:
            config = rational(config)
        flow = distributions(rational(pair.policy))[..., None] * distributions(config)
        visited, ends = counted(flow.sum(1), step)
        if not ends:
            return np.nan
        flow = flow * visited.astype(object)[:, None, None]
        reward = rational(
            step["reward"].reshape(step["reward"].shape + (1,) * (3 - step["reward"].ndim))
        )
        matrix = np.eye(states, dtype=int) - Fraction(float(step["discount"])) * flow.sum(1)
        paid = (flow * reward).sum((1, 2))
        if getattr(pair.config, "reward", None) is not None:
            chances = distributions(rational(pair.config.probability))
            paid += (flow.sum(2) * (chances * rational(pair.config.reward)).sum(2)).sum(1)
        system = np.column_stack([matrix, paid])
        for pivot in range(states):
            row = system[pivot] / system[pivot, pivot]
            system = system - system[:, pivot, None] * row
            system[pivot] = row
        return distributions(rational(step["initial"])) @ system[:, -1]

    return expected_return(step["candidate"]) - expected_return(step["pair"])


def soak(shape, count, seed, *, exact=False, names=tuple(BOUNDS)):
    """Counts certificates by bound and outcome."""
    if shape.episodic or shape.banded:
        names = tuple(name for name in names if name.startswith("certify"))
    steps = sample(shape, count, seed, np.float64 if exact else np.float32)
    factored = 0 if shape.banded else _solve._MAX_FACTORED_SPARSE_STATES
    with jax.enable_x64(exact), patch.object(_solve, "_MAX_FACTORED_SPARSE_STATES", factored):
        results = jax.tree.map(np.asarray, judge(shape, names)(steps))
    if exact:
        truths = np.array(
            [exact_truth(jax.tree.map(lambda x, i=i: x[i], steps)) for i in range(count)],
            object,
        )
    else:
        truths = truth(steps)
    tally = Counter()
    for name, ends in results.items():
        # Python compares a float with a fraction exactly.
        lower, upper = (end.astype(truths.dtype) for end in ends)
        tally[name, "made"] += count
        tally[name, "finite"] += np.isfinite(ends[0]).sum()
        tally[name, "positive"] += (lower > 0).sum()
        silent = (ends[0] == -np.inf) & (ends[1] == np.inf)
        with np.errstate(invalid="ignore"):
            tally[name, "missed"] += (~(silent | (lower <= truths) & (truths <= upper))).sum()
    return tally


def report(title, tally):
    outcomes = "made", "finite", "positive", "missed"
    print(f"\n{title:<32}", *(f"{outcome:>10}" for outcome in outcomes))
    for name in BOUNDS:
        print(f"{name:<32}", *(f"{tally[name, outcome]:>10,}" for outcome in outcomes))
    sums = [sum(tally[name, outcome] for name in BOUNDS) for outcome in outcomes]
    print(f"{'all':<32}", *(f"{count:>10,}" for count in sums), flush=True)
    return sums[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of 1,000 steps for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["float32", "exact", "falsify"])
    parser.add_argument("--kind", choices=["discounted", "episodic"])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    kinds = {
        kind: [shape for shape in SHAPES if shape.episodic == (kind == "episodic")]
        for kind in ([options.kind] if options.kind else ["discounted", "episodic"])
    }
    failures = 0
    if options.only in (None, "float32"):
        seeds = [(options.seed, round) for round in range(options.rounds)]
        for kind, shapes in kinds.items():
            # Without this, the programs of all stages would use up the process's memory maps.
            jax.clear_caches()
            tallies = (soak(shape, 1000, seed) for shape in shapes for seed in seeds)
            failures += report(f"{kind}, float32", sum(tallies, Counter()))
    if options.only in (None, "exact"):
        for kind, shapes in kinds.items():
            jax.clear_caches()
            tallies = (soak(x, 300, options.seed, exact=True) for x in shapes if x.states <= 5)
            failures += report(f"{kind}, against fractions", sum(tallies, Counter()))
    if options.only in (None, "falsify"):
        for kind, (name, bound) in itertools.product(kinds, BOUNDS.items()):
            if kind == "episodic" and not name.startswith("certify"):
                continue
            for cut in (None, 4) if kind == "episodic" else (None,):
                jax.clear_caches()
                search = {"episodic": kind == "episodic", "max_iterations": cut, "starts": 1024}
                found = cb.falsify(bound, jax.random.key(options.seed), states=3, **search)
                print(f"falsify, {kind}, {cut=}, {name}: {found or 'nothing found'}", flush=True)
                failures += found is not None
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

"""`make soak`: random families and boxes, none of which may have a θ outside its interval.

A few programs are compiled, and each is given many random coefficients. A family is written once,
for JAX and for NumPy. NumPy then judges in float64, at the corners, at random points, and along a
local search from the most extreme of those. Coefficients are float32 numbers, so that both mean the
same function. The problem's own numbers and the corners of the box are not.
"""

import itertools
import sys
import warnings
from collections import Counter
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb
from tests import conftest  # noqa: F401

STATES, ACTIONS, SLOTS = 5, 2, 3
BATCH = 25


class Kind(NamedTuple):
    """One program: how θ gives the rows, and the most parts that `certify` may use."""

    rows: str
    parameters: int
    is_dense: bool
    is_episodic: bool
    parts: int


KINDS = [
    Kind("clipped", 2, is_dense=False, is_episodic=True, parts=24),
    Kind("softmax", 2, is_dense=False, is_episodic=False, parts=1),
    Kind("mixture", 1, is_dense=True, is_episodic=True, parts=3),
    Kind("quotient", 3, is_dense=False, is_episodic=False, parts=32),
]


def rows(xp, kind, table, theta):
    """Distributions along the last axis, from a table [1 + n, ...] and a θ [..., n] in [0, 1]."""
    moves = (theta[..., i, *[None] * (table.ndim - 1)] for i in range(kind.parameters))
    if kind.rows == "mixture":
        # A share θ of each row goes to another row. At a face of the box, some entries are 0.
        mixed = table[0]
        for move, other in zip(moves, table[1:], strict=True):
            mixed = (1 - move) * mixed + move * other
        return mixed
    linear = table[0] + sum(move * x for move, x in zip(moves, table[1:], strict=True))
    if kind.rows == "softmax":
        weights = xp.exp(linear)
    elif kind.rows == "quotient":
        weights = linear**2 / (1 + linear**2) + (np.arange(table.shape[-1]) == 0) / 8
    else:
        weights = xp.maximum(linear, 0) + (np.arange(table.shape[-1]) == 0) / 8
    return weights / weights.sum(-1, keepdims=True)


def tables(xp, kind, side, theta):
    """The policy, the probabilities and the rewards on outcomes, of one side at θ."""
    first, last = (theta[..., i, None, None, None] for i in (0, -1))
    paid = side["paid"][0] * xp.exp(-2 * first) + side["paid"][1] * last / (1 + first * last)
    return rows(xp, kind, side["policy"], theta), rows(xp, kind, side["chances"], theta), paid


def pair_at(kind, side, theta):
    policy, chances, paid = tables(jnp, kind, side, theta)
    return cb.Pair(policy, chances if kind.is_dense else cb.Sparse(side["next"], chances, paid))


def cost_at(xp, case, theta):
    return (case["cost"] * ((theta - 0.25) ** 2 + xp.exp(-theta))).sum(-1)


def draw(kind, seed):
    """A random problem, two sides, a cost and a box."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    count, slots = kind.parameters, STATES if kind.is_dense else SLOTS
    scale = 10 ** random.choice([0.0, 0, 0, -6, 6])

    def table(*shape):
        if kind.rows != "mixture":
            spread = np.r_[1, random.choice([0.1, 1, 2], count)].reshape(-1, *[1] * len(shape))
            return spread * random.normal(size=(1 + count, *shape))
        # Eighths sum to 1 exactly, and many are 0. Some rows sum to 1 only within the tolerance.
        chances = random.dirichlet(np.ones(shape[-1]), (1 + count, *shape[:-1]))
        return random.multinomial(8, chances) / 8 * (1 + random.choice([0, 0, 2**-17, -(2**-17)]))

    def side():
        following = random.integers(STATES, size=(STATES, ACTIONS, slots), dtype="int32")
        # The first slot is always possible, and mostly leads towards the last state.
        onwards = np.minimum(np.arange(STATES, dtype="int32") + 1, STATES - 1)[:, None]
        following[..., 0] = np.where(random.random(following.shape[:2]) < 0.9, onwards, 0)
        paid = random.choice([0, 1, 1]) * scale * random.normal(size=(2, STATES, ACTIONS, slots))
        drawn = {"policy": table(STATES, ACTIONS), "chances": table(STATES, ACTIONS, slots)}
        return jax.tree.map(np.float32, drawn | {"paid": paid}) | {"next": following}

    current, other = side(), side()
    changed = [["policy"], ["policy"], ["chances"], ["paid", "policy"], list(other), []]
    candidate = current | {name: other[name] for name in changed[random.integers(len(changed))]}
    width = 10 ** random.choice([-9, -5, -2, -1, -0.5, 0]) * random.choice([0, *[1] * 7], count)
    low = np.clip(random.uniform(-0.2, 1.2, count) - width / 2, 0, 1 - width)
    level = random.choice([0, 0, -3, 100])
    return {
        "reward": scale * (level + random.normal(size=(STATES, ACTIONS))),
        "discount": random.choice([1, 1, 0.9] if kind.is_episodic else [0, 0.5, 0.9, 0.99]),
        "initial": random.dirichlet(np.ones(STATES)) if seed % 2 else np.eye(STATES)[0],
        "current": current,
        "candidate": candidate,
        "cost": np.float32(random.choice([0, 1, 5]) * scale * random.normal(size=count)),
        "low": low,
        "high": np.minimum(low + width, 1),
    }


def problem(kind, case):
    terminal = np.arange(STATES) == STATES - 1 if kind.is_episodic else None
    return cb.ConfMDP(case["reward"], case["discount"], case["initial"], terminal=terminal)


def exact_return(kind, case, side, thetas, is_best=False):
    """The return at each θ, under the side's policy or the best one that ends, or else NaN."""
    side = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, case[side])
    policy, chances, paid = tables(np, kind, side, thetas)
    policy, chances = (x / x.sum(-1, keepdims=True) for x in (policy, chances))
    live = np.arange(STATES) < STATES - kind.is_episodic
    reward = live[:, None] * (case["reward"] + (0 if kind.is_dense else (chances * paid).sum(-1)))
    if not kind.is_dense:
        chances = np.einsum("tsak,sakn->tsan", chances, np.eye(STATES)[side["next"]])
    policy = policy[None]
    if is_best:
        choices = list(itertools.product(range(ACTIONS), repeat=STATES))
        policy = np.eye(ACTIONS)[choices][:, None]
    kernel = case["discount"] * (policy[..., None] * chances).sum(-2) * live[:, None] * live
    # The states from which an episode may never end are found exactly, and are left out.
    paths = np.linalg.matrix_power(np.eye(STATES) + (kernel > 0), STATES) > 0
    is_trapped = ~(paths & (kernel.sum(-1) < 1 - 1e-12)[..., None, :]).any(-1)
    ends = ~(paths & is_trapped[..., None, :]).any(-1)
    sides = (ends * (policy * reward).sum(-1))[..., None]
    values = np.linalg.solve(np.eye(STATES) - kernel * ends[..., None], sides)[..., 0]
    returns = np.where((ends | (case["initial"] == 0)).all(-1), values @ case["initial"], np.nan)
    return np.fmax.reduce(returns)


def greatest(function, case, start):
    """The greatest value that is found in the box, or NaN if there is a θ with none."""
    random, low, high = np.random.default_rng(0), case["low"], case["high"]
    corners = list(itertools.product(*zip(low, high, strict=True)))
    thetas = np.vstack([corners, start, random.uniform(low, high, (24, len(low)))]).clip(low, high)
    for reach in 0.3 ** np.arange(1, 6):
        if np.isnan(values := function(thetas)).any():
            return np.nan
        moves = np.vstack([0 * low, reach * (high - low) * random.normal(size=(10, len(low)))])
        thetas = (thetas[values.argmax()] + moves).clip(low, high)
    return function(thetas).max()


def verdict(case, ends, least, most, attained):
    """Judges an interval that must reach from `least` to `most`, if those are not NaN.

    Returns:
        A word, and how far the ends reach beyond those, as a share of what is `attained`.
    """
    lower, upper = map(float, ends)
    if np.isnan(least + most):
        return "FALSE" if np.isfinite(upper - lower) else "never ends", np.nan
    # NumPy rounds too. This is 2 roundings of each reward in a run of 100 steps.
    size = np.abs(case["reward"]).max()
    if not (lower <= least + 100 * 2.0**-52 * size and most - 100 * 2.0**-52 * size <= upper):
        return "FALSE", np.nan
    excess = max(least - lower, upper - most) / max(attained, 1e-3 * size)
    return ("finite", excess) if excess < np.inf else ("no bound", np.nan)


def certified(kind, case):
    sides = (partial(pair_at, kind, case[name]) for name in ("current", "candidate"))
    box = case["low"], case["high"]
    found = cb.parametric.certify(problem(kind, case), *sides, *box, parts=kind.parts)
    return found.lower, found.upper, found.worst


_certified_in_batch = jax.jit(jax.vmap(certified, (None, 0)), static_argnums=0)


def soak_certify(kind, seeds):
    """Yields each seed with its verdict. The cases are certified in batches, under `vmap`."""
    for first in range(0, len(seeds), BATCH):
        batch = seeds[first : first + BATCH]
        cases = [draw(kind, seed) for seed in batch]
        results = _certified_in_batch(kind, jax.tree.map(lambda *x: np.stack(x), *cases))
        for seed, case, *ends, worst in zip(batch, cases, *jax.device_get(results), strict=True):
            yield seed, *judge_certificate(kind, case, ends, worst)


def judge_certificate(kind, case, ends, worst):
    def gain(thetas):
        before, after = (exact_return(kind, case, x, thetas) for x in ("current", "candidate"))
        return after - before

    least, most = -greatest(lambda x: -gain(x), case, worst), greatest(gain, case, worst)
    return verdict(case, ends, least, most, max(abs(least), abs(most)))


def soak_best(kind, seeds, is_best=True):
    """Yields each seed with its verdict. Some searches are stopped after a round or a few."""
    for seed in seeds:
        case = draw(kind, seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A probability may be negative")
            found = cb.parametric.best(
                problem(kind, case),
                lambda theta, case=case: pair_at(kind, case["current"], theta).config,
                case["low"],
                case["high"],
                cost=partial(cost_at, jnp, case),
                policy=None if is_best else partial(rows, jnp, kind, case["current"]["policy"]),
                precision=[None, 0, None][seed % 3],
                parts=max(2, 4 * kind.parts),
                max_seconds=[None, None, 0][seed % 3],
            )

        def net(thetas, case=case):
            return exact_return(kind, case, "current", thetas, is_best) - cost_at(np, case, thetas)

        most = greatest(net, case, np.asarray(found.params, float))
        yield seed, *verdict(case, found.best_return, most, most, abs(most))


def summary(name, verdicts):
    """Prints the counts and the tightness, and returns how many intervals were false."""
    seeds, words, excesses = map(np.array, zip(*verdicts, strict=True))
    shares = np.quantile(excesses[words == "finite"], [0.5, 0.9])
    tightness = "excess: median {:.1e}, 90% {:.1e}".format(*shares)
    false = seeds[words == "FALSE"].tolist()
    print(f"{name}: {dict(Counter(words.tolist()))}, {tightness}", *false, flush=True)
    return len(false)


def main(certificates=1000, searches=300):
    """Runs so many cases of each kind, in each dtype."""
    false = 0
    for bits, kind in itertools.product((32, 64), KINDS):
        name, first = f"float{bits}, {', '.join(map(str, kind))}", bits * 10**6
        with jax.enable_x64(bits == 64):
            seeds = range(first, first + certificates)
            false += summary(f"certify, {name}", soak_certify(kind, seeds))
            is_best = kind.rows != "softmax"
            false += summary(
                f"best, {name}", soak_best(kind, range(first, first + searches), is_best)
            )
        jax.clear_caches()
    sys.exit(bool(false))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Float32 certificates of the average reward, against gains that are accurate in float64."""

import argparse
import sys

import equinox as eqx
import jax
import numpy as np

import confbound as cb
from tests import oracle

STATES, ACTIONS = 6, 2
KINDS = "unichain", "periodic", "multichain", "nearly decomposable"
# The lookahead, the most iterations for the current pair, and whether the configuration is sparse.
WAYS = (None, None, False), (None, None, True), (0, None, False), (5, 1, True)
BATCH = 2500


def configs(kind, random, count):
    shape = count, STATES, ACTIONS, STATES
    weights = random.random(shape) ** 2 + 0.02
    if kind == "unichain":
        return oracle.normalised(
            weights * ((random.random(shape) < 0.5) | (np.arange(STATES) == 2))
        )
    if kind == "periodic":
        period = random.choice([2, 3, 6], (count, 1, 1, 1))
        origin = np.arange(STATES)[:, None, None]
        return oracle.normalised(weights * ((np.arange(STATES) - origin - 1) % period == 0))
    # The states of group 0 may go anywhere, and the others keep to their own.
    group = random.integers(4, size=(count, STATES))
    origin = group[:, :, None, None]
    weights *= (origin == 0) | (origin == group[:, None, None, :])
    if kind == "nearly decomposable":
        digits = random.choice([4, 8, 45], (count, 1, 1, 1)) * random.uniform(0.5, 1, shape)
        weights += (random.random(shape) < 0.1) * 10**-digits
    return oracle.normalised(weights)


def steps(kind, seed, count):
    """Batches of rewards, starts, pairs and candidates."""
    random = np.random.default_rng([KINDS.index(kind), seed])

    def rows(*shape):
        scores = random.random((count, *shape))
        cut = random.choice([0, 0.7, 1], (count, *shape[:-1], 1)) * scores.max(-1, keepdims=True)
        return oracle.normalised(scores * (scores >= cut))

    def draw(*choices):
        return random.choice(choices, (count, 1, 1))

    reward = random.normal(size=(count, STATES, ACTIONS)) + draw(0, 0, 1000)
    pair, target = (cb.Pair(rows(STATES, ACTIONS), configs(kind, random, count)) for _ in range(2))
    size = draw(1, 1, 1e-5 if kind == "nearly decomposable" else 0.5)
    changes = size[..., None] * draw(0, 1)[..., None]
    policy = (1 - size) * pair.policy + size * target.policy
    candidate = cb.Pair(policy, (1 - changes) * pair.config + changes * target.config)
    return draw(1e-6, 1, 1e6) * reward, rows(STATES), pair, candidate


def as_sparse(pair):
    slots = np.arange(STATES)[::-1]
    return cb.Pair(
        pair.policy, cb.Sparse(np.tile(slots, (STATES, ACTIONS, 1)), pair.config[..., ::-1])
    )


def judge(reward, initial, pair, candidate, lookahead, iterations, is_sparse):
    if is_sparse:
        pair, candidate = as_sparse(pair), as_sparse(candidate)
    mdp = cb.ConfMDP(reward, 1.0, initial, average=True)
    current = cb.evaluate(mdp, pair, max_iterations=iterations)
    certificate = cb.certify(current, candidate, lookahead=lookahead)
    return certificate.lower, certificate.upper, current.expected_return, current.error_bound


_judge_batch = eqx.filter_jit(eqx.filter_vmap(judge))


def run(kind, way, seed, count):
    """How many missed, and each width as a share of the rewards' range."""
    reward, initial, *pairs = drawn = jax.tree.map(np.float32, steps(kind, seed, count))
    with jax.enable_x64(False):
        lower, upper, gain, error = (np.asarray(x, float) for x in _judge_batch(*drawn, *way))
    level = reward.mean((1, 2), float)
    before, after = (oracle.long_run(reward - level[:, None, None], initial, x).gain for x in pairs)
    holds = (lower <= after - before) & (after - before <= upper)
    holds &= abs(gain - level - before) <= error
    return int((~holds).sum()), (upper - lower) / np.ptp(reward, axis=(1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--certificates", type=int, default=200_000)
    rounds = -(-parser.parse_args().certificates // (BATCH * len(KINDS) * len(WAYS)))
    missed = 0
    for kind in KINDS:
        for number, way in enumerate(WAYS):
            seeds = range(number * rounds, (number + 1) * rounds)
            misses, widths = zip(*(run(kind, way, seed, BATCH) for seed in seeds), strict=True)
            missed += sum(misses)
            median, most = np.quantile(widths, [0.5, 0.99])
            count = rounds * BATCH
            print(f"{kind}, {way}: {sum(misses)} of {count:,} missed; {median=:.1e}, {most=:.1e}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()

"""Small logs with a known truth, at 50% confidence, so that each end may miss a quarter of them."""

import sys
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax
from scipy.stats import binom

import confbound as cb

KINDS = (
    "plain",
    "rare large rewards",
    "tiny probabilities",
    "unsupported actions",
    "cut episodes",
    "a logger that learns",
    "sorted",
    "a baseline",
)
EXPERIMENTS = (
    "common outcomes",
    "rare outcomes",
    "a rare action",
    "units",
    "fixed group sizes",
    "stopping at will",
)
STATES, ACTIONS, EPISODES, ROWS = 2, 3, 60, 200
DISCOUNT, CONFIDENCE = 0.9, 0.5


class World(NamedTuple):
    """An action pays 1 with some chance, and otherwise nothing."""

    moves: np.ndarray
    pays: np.ndarray
    logger: np.ndarray
    steps: int

    def value(self, logits):
        chances, values = softmax(np.asarray(logits, float), -1), np.zeros(STATES)
        for _ in range(self.steps):
            values = (chances * (self.pays + DISCOUNT * self.moves @ values)).sum(1)
        return values[0]

    def rows(self, random, learns):
        """Columns [episodes, steps] of states, actions, rewards and the logger's chances."""
        logger, rows = self.logger.copy(), []
        for _ in range(EPISODES):
            state, chances = 0, softmax(logger, -1)
            for _ in range(self.steps):
                action = pick(random, chances[state])
                reward = float(random.random() < self.pays[state, action])
                rows.append((state, action, reward, chances[state]))
                logger[state, action] += learns * (reward - 0.5) / 2
                state = pick(random, self.moves[state, action])
        columns = map(np.array, zip(*rows, strict=True))
        return [x.reshape(EPISODES, self.steps, *x.shape[1:]) for x in columns]


def pick(random, chances):
    return int((chances.cumsum()[:-1] < random.random()).sum())


def table(logits, state):
    return logits[state]


def case(kind, seed, steps):
    """The world, its log, the candidate's logits, and the current ones if they are needed."""
    random = np.random.default_rng([KINDS.index(kind), seed])
    moves = random.dirichlet(np.ones(STATES), (STATES, ACTIONS))
    pays = random.random((STATES, ACTIONS)) * (0.02 if kind == "rare large rewards" else 1)
    logger = random.normal(size=(STATES, ACTIONS))
    candidate = logger + random.choice([0.3, 1, 3]) * random.normal(size=logger.shape)
    logger[:, 0] -= {"tiny probabilities": 5, "unsupported actions": np.inf}.get(kind, 0)
    world = World(moves, pays, logger, steps)
    learns = kind == "a logger that learns"
    columns = world.rows(random, learns)
    if kind == "sorted":
        columns = [x[columns[2].sum(1).argsort(kind="stable")] for x in columns]
    lengths = np.where((np.arange(EPISODES) % 10 == 0) & (kind == "cut episodes"), 1, steps)
    episode, step = (np.arange(steps) < lengths[:, None]).nonzero()
    structure = {"episode": episode, "terminated": step == steps - 1} if steps > 1 else {}
    state, action, reward, chances = (x[episode, step] for x in columns)
    if kind != "a baseline":
        chances = chances[np.arange(len(action)), action]
    data = cb.offpolicy.Dataset(state, action, reward, chances, **structure)
    return world, data, jnp.asarray(candidate), jnp.asarray(logger) if learns else None


def options(steps, current):
    limits = 0, (1 - DISCOUNT**steps) / (1 - DISCOUNT) + 1e-9
    return {
        "return_range": limits,
        "discount": DISCOUNT,
        "confidence": CONFIDENCE,
        "current": current,
    }


@eqx.filter_jit
def judged(data, candidate, current, steps):
    baseline = None
    if data.probability.ndim == 2:
        baseline = cb.offpolicy.Baseline(lambda state: steps * (0.4 + 0.2 * state), 0.5)
    return cb.offpolicy.certify(
        data, table, candidate, baseline=baseline, **options(steps, current)
    )


def missed(world, logits, certificate):
    gain = world.value(logits) - world.value(world.logger)
    return float(certificate.lower) > gain, float(certificate.upper) < gain


def misses(kind, logs):
    """How many lower ends were too high, and how many upper ends too low."""
    found = []
    for seed in range(logs):
        steps = 3 if seed % 2 or kind == "cut episodes" else 1
        world, data, candidate, current = case(kind, seed, steps)
        found.append(missed(world, candidate, judged(data, candidate, current, steps)))
    return np.sum(found, 0).tolist()


def misses_of_improve(kind, logs):
    found = []
    for seed in range(logs):
        world, data, start, current = case(kind, seed, 1)
        asked = options(1, current) | {"learning_logger": current is not None, "steps": 6}
        chosen = cb.offpolicy.improve(data, table, start, jax.random.key(seed), **asked)
        found.append(missed(world, chosen.params, chosen.certificate))
    return np.sum(found, 0).tolist()


def misses_in_experiments(kind, logs):
    """As `misses`, for single decisions under a design. The last kind looks after every 40 rows."""
    found = []
    for seed in range(logs):
        random = np.random.default_rng([len(KINDS) + EXPERIMENTS.index(kind), seed])
        design = np.array([0.02, 0.49, 0.49] if kind == "a rare action" else [0.2, 0.3, 0.5])
        pays = random.random((STATES, ACTIONS)) * (0.02 if kind == "rare outcomes" else 1)
        sides = random.choice([1, 10]) * random.normal(size=(2, STATES, ACTIONS))
        sides[1] = sides[1] if seed % 2 else np.log(design)
        gain = ((softmax(sides[0], -1) - softmax(sides[1], -1)) * pays).sum(1).mean()
        # A unit's rows share their state, their action and their luck.
        unit = np.arange(ROWS) // (4 if kind == "units" else 1)
        state, luck = random.integers(STATES, size=ROWS)[unit], random.random(ROWS)[unit]
        action = random.choice(ACTIONS, ROWS, p=design)[unit]
        if kind == "fixed group sizes":
            action = np.repeat(np.arange(ACTIONS), (design * ROWS).round().astype(int))
        columns = state, action, 1.0 * (luck < pays[state, action])
        asked = options(1, jnp.asarray(sides[1]) if seed % 2 else None)
        ends = []
        for rows in range(40, ROWS + 1, 40) if kind == "stopping at will" else [ROWS]:
            units = unit if kind == "units" else None
            data = cb.offpolicy.Dataset(*(x[:rows] for x in columns), design=design, unit=units)
            certificate = cb.offpolicy.certify(data, table, jnp.asarray(sides[0]), **asked)
            ends.append((float(certificate.lower) > gain, float(certificate.upper) < gain))
        found.append(np.any(ends, 0))
    return np.sum(found, 0).tolist()


def allowed(logs):
    return binom.ppf(0.999, logs, (1 - CONFIDENCE) / 2)


def main(logs=2000):
    runs = [(misses, kind, logs) for kind in KINDS]
    runs += [(misses_of_improve, kind, logs) for kind in ("sorted", "a logger that learns")]
    runs += [(misses_in_experiments, kind, logs // 4) for kind in EXPERIMENTS]
    has_failed = False
    for count, kind, size in runs:
        low, high = count(kind, size)
        print(f"{count.__name__}, {kind}: {low} lower and {high} upper ends of {size}", flush=True)
        has_failed |= max(low, high) > allowed(size)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

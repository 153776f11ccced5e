"""Randomised experiments: the width of the interval, and what `improve` finds."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import confbound as cb
from benchmarks.measure import show

Effects = Callable[[np.ndarray], np.ndarray]
# Hillstrom's e-mail experiment had 64,000 customers in three equal groups. These are its rates for
# the men's e-mail, no e-mail and the women's e-mail. A sale was worth $30 to $499.
VISITS, SALES = np.array([0.183, 0.106, 0.151]), np.array([0.0125, 0.0057, 0.0088])
PRICES = np.random.default_rng(0).lognormal(4.35, 0.95, 10**4).clip(30, 499)


class Experiment(NamedTuple):
    """Its groups are equally likely. `rates` gives each action's chance of paying, by features."""

    rows: int
    rates: Effects
    features: int = 1
    prices: np.ndarray = np.ones(1)

    @property
    def return_range(self) -> tuple[float, float]:
        return 0, self.prices.max()

    def log(self, seed: int, *, declared: bool) -> tuple[cb.offpolicy.Dataset, np.ndarray]:
        """Returns a log, and the mean reward of every action in each of its rows."""
        random = np.random.default_rng([declared, seed])
        seen = random.normal(size=(self.rows, self.features)).astype(np.float32)
        rates = self.rates(seen) + np.zeros((self.rows, 1))
        design = np.full(rates.shape[1], 1 / rates.shape[1])
        action = random.integers(len(design), size=self.rows)
        pays = random.random(self.rows) < rates[np.arange(self.rows), action]
        known: dict[str, Any] = {"design": design} if declared else {"probability": design[action]}
        reward = pays * random.choice(self.prices, self.rows)
        return cb.offpolicy.Dataset(seen, action, reward, **known), rates * self.prices.mean()


def _logits(logits: jax.Array, seen: jax.Array) -> jax.Array:
    return logits


def _over_normal(experiment: Experiment, seed: int, declared: bool) -> float:
    """The width of the interval on the first action's gain over the second, over the normal one."""
    data, means = experiment.log(seed, declared=declared)
    first, second = np.where(np.eye(means.shape[1]), 0, -np.inf)[:2]
    options = {"current": second, "return_range": experiment.return_range}
    gain = cb.offpolicy.certify(data, _logits, first, **options)
    groups = [np.asarray(data.reward)[np.asarray(data.action) == each] for each in (0, 1)]
    return float(gain.penalty) / 1.96 / np.sqrt(sum(x.var() / len(x) for x in groups))


def widths() -> None:
    cases = {
        "55% and 50%": (np.array([0.55, 0.5]), np.ones(1)),
        "visits": (VISITS, np.ones(1)),
        "sales": (SALES, np.ones(1)),
        "spending": (SALES, PRICES),
    }
    sizes, table = (1000, 10_000, 64_000, 10**6), []
    for name, (rates, prices) in cases.items():
        row = [name]
        for rows, declared in [*((x, True) for x in sizes), (64_000, False)]:
            experiment = Experiment(rows, lambda _, rates=rates: rates, prices=prices)
            logs = 5 if rows == 10**6 else 25
            row.append(
                f"{np.median([_over_normal(experiment, x, declared) for x in range(logs)]):.2f}"
            )
        table.append(row)
    columns = ["outcome", *(f"{x:,} rows" for x in sizes), "64,000, no design"]
    show("The median width, over that of the normal interval", columns, table)


def _found(experiment: Experiment, seed: int, declared: bool) -> tuple[float, float, bool]:
    """The true gains of the chosen policy and of the best constant rule, and if it is certified."""
    data, means = experiment.log(1000 + seed, declared=declared)
    start = np.zeros((experiment.features, means.shape[1])), np.zeros(means.shape[1])
    start, key = jax.tree.map(jax.numpy.asarray, start), jax.random.key(seed)
    found = cb.offpolicy.improve(data, _linear, start, key, return_range=experiment.return_range)
    chances = np.asarray(jax.nn.softmax(_linear(found.params, data.observation)))
    gains = (chances * means).sum(1).mean() - means.mean(), means.mean(0).max() - means.mean()
    return *gains, bool(found.certificate.improves)


def _linear(params: tuple[jax.Array, jax.Array], seen: jax.Array) -> jax.Array:
    return seen @ params[0] + params[1]


def rules() -> None:
    def treated(effect: Effects) -> Experiment:
        return Experiment(6000, lambda x: 0.4 + effect(x[:, :1]) * np.array([0, 1]), 150)

    cases = {
        "visits, 10 useless features": Experiment(64_000, lambda _: VISITS, 10),
        "spending, 10 useless features": Experiment(64_000, lambda _: SALES, 10, PRICES),
        "150 useless features": treated(lambda x: 0.2 + 0 * x),
        "one of 150 says whom to treat": treated(lambda x: 0.1 + 0.25 * np.sign(x)),
    }
    table, logs = [], 10
    for name, experiment in cases.items():
        for declared in (True, False):
            runs = [_found(experiment, seed, declared) for seed in range(logs)]
            ours, constant, certified = np.array(runs).T
            counts = (f"{x.sum():.0f} of {logs}" for x in (ours >= 0.9 * constant, certified))
            table.append([name, declared, f"{constant.mean():.3f}", f"{ours.mean():.3f}", *counts])
    columns = ["log", "design", "best constant", "improve", "within a tenth or better", "certified"]
    show("The mean true gain over the logging policy", columns, table)


if __name__ == "__main__":
    for part in (widths, rules):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()

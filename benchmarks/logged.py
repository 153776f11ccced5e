"""Logs with a known truth: classification sets turned into bandits, and CartPole."""

import functools
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb

DISCOUNT = 0.99
CARTPOLE = {"return_range": (0, 100), "discount": DISCOUNT}
_TIME_LIMIT = 500


class Bandit(NamedTuple):
    """Rows are drawn from these cases, with replacement. Naming a case's class pays 1."""

    features: np.ndarray
    labels: np.ndarray
    logger: np.ndarray
    expert: np.ndarray

    def mixture(self, share: float) -> np.ndarray:
        return (1 - share) * self.logger + share * self.expert

    def value(self, chances: np.ndarray) -> float:
        return float(chances[np.arange(len(chances)), self.labels].mean())

    def log(self, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cases, actions and rewards."""
        random = np.random.default_rng(seed)
        case = random.integers(len(self.labels), size=rows)
        action = (self.logger[case].cumsum(1)[:, :-1] < random.random((rows, 1))).sum(1)
        return case, action, 1.0 * (action == self.labels[case])


def bandit(name: str, weak_cases: int) -> Bandit:
    """Both classifiers are fitted on 30% of a scikit-learn set, and the rest are the cases.

    The logger is the softmax of one that saw only `weak_cases`, and explores 10% of the time.
    """
    from sklearn import datasets, linear_model, model_selection

    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    split = functools.partial(model_selection.train_test_split, random_state=0)
    seen, cases, seen_labels, labels = split(features, labels, train_size=0.3, stratify=labels)
    mean, scale = seen.mean(0), seen.std(0) + 1e-3 * seen.std()
    seen, cases = (seen - mean) / scale, (cases - mean) / scale
    few, _, few_labels, _ = split(seen, seen_labels, train_size=weak_cases, stratify=seen_labels)
    fit = functools.partial(linear_model.LogisticRegression, max_iter=2000)
    weak = fit(C=0.1).fit(few, few_labels).predict_proba(cases)
    expert = fit(C=10).fit(seen, seen_labels).predict_proba(cases)
    return Bandit(cases, labels, 0.9 * weak + 0.1 / weak.shape[1], expert)


def push(gains: jax.Array, observation: jax.Array) -> jax.Array:
    """The logits of a linear policy on CartPole."""
    return jnp.array([0.0, 1.0]) * (gains @ observation)


@functools.partial(jax.jit, static_argnums=2)
def _rollouts(gains: jax.Array, key: jax.Array, episodes: int) -> tuple[jax.Array, ...]:
    env, config = gymnax.make("CartPole-v1")
    # The log's own limit cuts an episode short, and is not taken for a fall.
    config = config.replace(max_steps_in_episode=10 * _TIME_LIMIT)

    def step(carry: tuple, key: jax.Array) -> tuple:
        observation, state, is_live = carry
        for_action, for_step = jax.random.split(key)
        logits = push(gains, observation)
        action = jax.random.categorical(for_action, logits)
        following, state, reward, done, *_ = env.step(for_step, state, action, config)
        row = observation, action, reward, jax.nn.softmax(logits), done, is_live
        return (following, state, is_live & ~done), row

    def episode(key: jax.Array) -> tuple:
        keys = jax.random.split(key, _TIME_LIMIT + 1)
        return jax.lax.scan(step, (*env.reset(keys[0], config), True), keys[1:])[1]

    return jax.vmap(episode)(jax.random.split(key, episodes))


def cartpole_log(gains: jax.Array, seed: int, episodes: int) -> cb.offpolicy.Dataset:
    *columns, is_live = map(np.asarray, _rollouts(gains, jax.random.key(seed), episodes))
    *columns, done = (column[is_live] for column in columns)
    return cb.offpolicy.Dataset(*columns, episode=is_live.nonzero()[0], terminated=done)


def cartpole_return(gains: jax.Array, episodes: int = 20_000) -> float:
    """Over common random numbers, so that differences are precise."""
    _, _, reward, _, _, is_live = _rollouts(gains, jax.random.key(2**30), episodes)
    return float(((reward * is_live) @ DISCOUNT ** np.arange(_TIME_LIMIT)).mean())

"""Three other intervals on the gain over the logger, from one step's importance weights."""

import importlib.util

import jax.numpy as jnp
import numpy as np

from confbound.statistics import grid_lower_bound

FAILURE = 0.05
_RESAMPLES = 1000


def bets_apart(weight: np.ndarray, reward: np.ndarray, *_: object) -> tuple[float, float]:
    """The candidate's return and the logger's, each with an interval of its own."""

    def least(samples: np.ndarray) -> float:
        return float(grid_lower_bound(jnp.asarray(samples), jnp.zeros(()), jnp.array(FAILURE / 4)))

    lower = least(weight * reward) + least(1 - reward) - 1
    return lower, 1 - least(weight * (1 - reward)) - least(reward)


def vowpal_wabbit(weight: np.ndarray, reward: np.ndarray, *_: object) -> tuple[float, float]:
    """Its confidence sequence for each of the two returns."""
    from estimators.bandits.cs import Interval  # pyright: ignore[reportMissingImports]

    def interval(weights: np.ndarray) -> list[float]:
        sequence = Interval(0, 1)
        for ratio, paid in zip(weights.tolist(), reward.tolist(), strict=True):
            sequence.add_example(1, paid, ratio)
        return sequence.get(FAILURE / 2)

    new, old = interval(weight), interval(np.ones_like(weight))
    return new[0] - old[1], new[1] - old[0]


def doubly_robust(
    weight: np.ndarray,
    reward: np.ndarray,
    features: np.ndarray,
    action: np.ndarray,
    step: np.ndarray,
) -> tuple[float, float]:
    """The percentile bootstrap, with ridge models of each action's reward, fitted crosswise."""
    inputs = np.c_[features, np.full(len(reward), 10)]
    forecast = np.zeros(step.shape)
    half = np.arange(len(reward)) % 2
    for fold, arm in np.ndindex(2, step.shape[1]):
        rows = (half != fold) & (action == arm)
        gram = inputs[rows].T @ inputs[rows] + 10 * np.eye(inputs.shape[1])
        fitted = np.linalg.solve(gram, inputs[rows].T @ reward[rows])
        forecast[half == fold, arm] = (inputs[half == fold] @ fitted).clip(0, 1)
    errors = reward - forecast[np.arange(len(reward)), action]
    samples = (step * forecast).sum(1) + (weight - 1) * errors
    resamples = np.random.default_rng(0).choice(samples, (_RESAMPLES, len(samples)))
    return tuple(np.quantile(resamples.mean(1), [FAILURE / 2, 1 - FAILURE / 2]))


PEERS = {"two bets, apart": bets_apart, "doubly robust bootstrap": doubly_robust}
if importlib.util.find_spec("estimators"):
    PEERS["vw-estimators"] = vowpal_wabbit

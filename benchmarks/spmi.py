"""Safe Policy-Model Iteration (Metelli, Mutti and Restelli, 2018), in plain NumPy."""

from collections.abc import Iterator

import numpy as np

import confbound as cb

_TIE = 1e-12


def greedy(worth: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    worth = np.where(allowed, worth, -np.inf)
    best = worth >= worth.max(-1, keepdims=True) - _TIE
    return best / best.sum(-1, keepdims=True)


def spmi(problem: cb.Problem) -> Iterator[tuple[float, float]]:
    """Yields the return before each update, and the gain that the update is certified to make."""
    mdp, discount = problem.mdp, float(problem.mdp.discount)
    policy, config = np.array(problem.pair.policy), np.array(problem.pair.config)
    initial, support = np.asarray(mdp.initial), config > 0
    available = np.ones(policy.shape, bool) if mdp.available is None else np.asarray(mdp.available)
    reward = np.asarray(mdp.reward).reshape(*policy.shape, -1)
    vertices = np.asarray(problem.family.config.vertices) if problem.config_labels else None

    while True:
        system = np.eye(len(initial)) - discount * (policy[:, None, :] @ config)[:, 0]
        v = np.linalg.solve(system, (policy * (config * reward).sum(-1)).sum(1))
        occupancy = np.linalg.solve(system.T, (1 - discount) * initial)
        u = reward + discount * v
        q, visits = np.einsum("sat,sat->sa", config, u), occupancy[:, None] * policy

        if vertices is None:
            target = greedy(u, support)
        else:
            target = vertices[
                (vertices.reshape(len(vertices), -1) @ (visits[..., None] * u).ravel()).argmax()
            ]
        policy_step, config_step = greedy(q, available) - policy, target - config
        gains = (
            occupancy @ (policy_step * q).sum(1),
            np.vdot(visits, np.einsum("sat,sat->sa", config_step, u)),
        )
        policy_moves, config_moves = np.abs(policy_step).sum(1), np.abs(config_step).sum(-1)
        alpha, beta, bound = _best_step(
            gains,
            (policy_moves.max(), occupancy @ policy_moves),
            (config_moves.max(), np.vdot(visits, config_moves)),
            discount * np.ptp(q[available]) / (2 * (1 - discount)),
            discount,
        )
        yield initial @ v, bound / (1 - discount)
        policy += alpha * policy_step
        config += beta * config_step


def _best_step(gains: tuple, policy: tuple, config: tuple, c: float, discount: float) -> tuple:
    """`policy` and `config` hold the largest and the mean L1 distance to the target."""
    cross = policy[0] * config[1] + policy[1] * config[0]
    policy_square = max(policy[0] * policy[1], 1e-300)
    config_square = max(discount * config[0] * config[1], 1e-300)
    alpha, beta = gains[0] / (2 * c * policy_square), gains[1] / (2 * c * config_square)
    options = [
        (alpha, 0),
        (0, beta),
        (alpha - cross / (2 * policy_square), 1),
        (1, beta - cross / (2 * config_square)),
    ]
    a, b = np.clip(options, 0, 1).T
    bounds = (
        a * gains[0]
        + b * gains[1]
        - c * (a**2 * policy_square + a * b * cross + b**2 * config_square)
    )
    best = bounds.argmax()
    return a[best], b[best], bounds[best]

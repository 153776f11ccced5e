"""`bounds.coupled` in float32, against Theorem 6.2 in NumPy and POT. Both use neighbours only."""

import itertools
from collections.abc import Callable

import numpy as np
import ot

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import SPEED_COLUMNS, against, compiled, show, timed

Edges = list[tuple[int, int, float]]
Space = tuple[Edges, Callable[[np.ndarray, np.ndarray], float]]


def line(points: np.ndarray) -> Space:
    edges = [(i, i + 1, gap) for i, gap in enumerate(np.diff(points))]
    return edges, lambda p, q: ot.emd2_1d(points, points, p, q, metric="cityblock")


def discrete(n: int) -> Space:
    edges = [(i, j, 1.0) for i, j in itertools.combinations(range(n), 2)]
    return edges, lambda p, q: np.abs(p - q).sum() / 2


def grid(side: int) -> Space:
    cells = np.stack(np.divmod(np.arange(side**2), side), -1)
    cost = np.abs(cells[:, None] - cells).sum(-1).astype(float)
    return [(i, j, 1.0) for i, j in np.argwhere(np.triu(cost == 1))], lambda p, q: ot.emd2(
        p, q, cost
    )


def theorem_6_2(current: cb.Evaluation, candidate: cb.Pair, states: Space, actions: Space) -> float:
    (state_edges, state_distance), (action_edges, action_distance) = states, actions
    tables = current.pair.policy, current.pair.config, candidate.policy, candidate.config
    policy, config, new_policy, new_config = (np.asarray(x, float) for x in tables)
    v, occupancy, reward = (
        np.asarray(x, float) for x in (current.v, current.occupancy, current.mdp.reward)
    )
    discount = float(current.mdp.discount)

    def slope(rows: np.ndarray, edges: Edges, distance: Callable) -> float:
        return max(distance(rows[i], rows[j]) / length for i, j, length in edges)

    config_constant = max(
        *(slope(rows, state_edges, state_distance) for rows in new_config.swapaxes(0, 1)),
        *(slope(rows, action_edges, state_distance) for rows in new_config),
    )
    margin = 1 - discount * config_constant * (1 + slope(new_policy, state_edges, action_distance))
    kernel, new_kernel = (
        np.einsum("sa,sat->st", policy, config),
        np.einsum("sa,sat->st", new_policy, new_config),
    )
    distance = occupancy @ [state_distance(p, q) for p, q in zip(new_kernel, kernel, strict=True)]
    advantage = (new_policy * reward.reshape(len(v), -1)).sum(1) + discount * new_kernel @ v - v
    penalty = slope(advantage, state_edges, lambda a, b: abs(a - b)) * discount * distance / margin
    return (occupancy @ advantage - penalty) / (1 - discount)


def row(name: str, step: workloads.Step, states: Space, actions: Space) -> list:
    mdp, pair, candidate = step
    current = cb.evaluate(mdp, pair)
    ours = compiled(cb.bounds.coupled, current, candidate)
    peer = timed(lambda: theorem_6_2(current, candidate, states, actions), repeats=1)
    accuracy = f"lower bound {ours.result.lower:.5f}, exact {peer.result:.5f}"
    return against(ours, name, "NumPy and POT", peer, accuracy)


def main() -> None:
    lines = line(np.linspace(0, 1, 101)), line(np.linspace(0, 1, 9))
    rows = [
        row("coupled, thermostat", workloads.thermostat(), *lines),
        row("coupled, 16x16 grid", workloads.grid(16), grid(16), discrete(4)),
    ]
    show(__doc__, SPEED_COLUMNS, rows)


if __name__ == "__main__":
    main()

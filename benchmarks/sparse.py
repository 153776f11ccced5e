"""`evaluate` plus `certify` at lookahead 0: S = 1,000,000, A = 4, K = 3, γ = 0.95, float32."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, bicgstab

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import SPEED_COLUMNS, against, compiled, show, timed


def judge(mdp: cb.ConfMDP, pair: cb.Pair, policy: np.ndarray) -> tuple:
    current, candidate = cb.evaluate(mdp, pair), cb.Pair(policy, pair.config)
    return current.v, current.occupancy, cb.certify(current, candidate, lookahead=0)


class Chain:
    """A pair's kernel in CSR, and its two linear systems."""

    def __init__(self, mdp: cb.ConfMDP, pair: cb.Pair) -> None:
        states, self.discount = len(pair.policy), np.float32(mdp.discount)
        weights = pair.policy[..., None] * pair.config.probability
        starts = np.arange(states + 1, dtype=np.int32) * weights[0].size
        self.kernel = csr_array((weights.ravel(), pair.config.next_state.ravel(), starts))
        self.reward = (pair.policy * np.asarray(mdp.reward)).sum(1)
        self.source = (1 - self.discount) * np.asarray(mdp.initial)

    def systems(self) -> list[tuple[LinearOperator, np.ndarray]]:
        def system(kernel: csr_array) -> LinearOperator:
            return LinearOperator(
                kernel.shape, lambda x: x - self.discount * (kernel @ x), dtype="f"
            )

        return [(system(self.kernel), self.reward), (system(self.kernel.T), self.source)]

    def residuals(self, *solutions: np.ndarray) -> list[float]:
        return [
            float(np.linalg.norm(b - matrix @ np.asarray(x)) / np.linalg.norm(b))
            for (matrix, b), x in zip(self.systems(), solutions, strict=True)
        ]


def in_scipy(mdp: cb.ConfMDP, pair: cb.Pair, candidate: cb.Pair, tolerances: list[float]) -> tuple:
    """The residual bound, with no checks and no allowance for rounding."""
    old, new = Chain(mdp, pair), Chain(mdp, candidate)
    # SciPy's test for breakdown is absolute, so each right-hand side is scaled to size 1.
    v, occupancy = (
        bicgstab(matrix, b / b.max(), rtol=tolerance)[0] * b.max()
        for (matrix, b), tolerance in zip(old.systems(), tolerances, strict=True)
    )
    horizon = 1 / (1 - new.discount)
    advantage = new.reward + new.discount * (new.kernel @ v) - v
    flow = new.source + new.discount * (new.kernel.T @ occupancy) - occupancy
    penalty = np.abs(flow).sum() / 2 * np.ptp(advantage) * horizon**2
    by_range = new.source @ advantage * horizon + new.discount * advantage.min() * horizon
    return v, occupancy, max(occupancy @ advantage * horizon - penalty, by_range)


def row(name: str, step: workloads.Step) -> list:
    ours = compiled(judge, *step[:2], step[2].policy, repeats=3)
    chain = Chain(*step[:2])
    residuals = chain.residuals(*ours.result[:2])
    peer = timed(lambda: in_scipy(*step, residuals))
    accuracy = (
        f"residual {max(residuals):.0e}, SciPy {max(chain.residuals(*peer.result[:2])):.0e}; "
        f"lower bound {ours.result[2].lower:.4f}, SciPy {peer.result[2]:.4f}"
    )
    return against(ours, name, "SciPy CSR and BiCGSTAB", peer, accuracy)


def main() -> None:
    rows = [
        row("sparse, successors anywhere", workloads.sparse(10**6)),
        row("sparse, successors within 50", workloads.sparse(10**6, reach=50)),
    ]
    show(__doc__, SPEED_COLUMNS, rows)


if __name__ == "__main__":
    main()

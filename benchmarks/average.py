"""The best average reward on the tandem queue, beside policy iteration in SciPy."""

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import confbound as cb
from benchmarks.measure import duration, show, timed

SIZE = 80


def policy_iteration(moves: sparse.csr_array, reward: np.ndarray, choice: np.ndarray) -> float:
    """Howard's, for one closed class. The gain takes the place of the first state's bias."""
    states, actions = reward.shape
    every = np.arange(states)
    while True:
        system = sparse.eye_array(states) - moves[every * actions + choice]
        system = sparse.hstack([np.ones((states, 1)), system.tocsc()[:, 1:]], "csc")
        bias = splu(system).solve(reward[every, choice])
        gain, bias[0] = bias[0], 0
        q = reward + (moves @ bias).reshape(reward.shape)
        is_better = q.max(1) > q[every, choice] + 1e-9
        if not is_better.any():
            return gain
        choice = np.where(is_better, q.argmax(1), choice)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    queue = cb.problems.tandem_queue(SIZE)
    mdp = cb.ConfMDP(queue.mdp.reward, 1.0, queue.mdp.initial, average=True)
    config, choice = queue.pair.config, np.array(queue.pair.policy).argmax(1)
    choice[SIZE - 1 :: SIZE] = queue.action_labels.index("admit, serve 2")
    start = cb.families.tabular(mdp, cb.Pair(choice, config), change="policy")

    reward, slots = np.asarray(mdp.reward), config.next_state.shape[-1]
    entries = np.array(config.probability).ravel(), np.array(config.next_state).ravel()
    moves = sparse.csr_array((*entries, slots * np.arange(reward.size + 1)), (reward.size, SIZE**2))
    moves.eliminate_zeros()
    calls = lambda: policy_iteration(moves, reward, choice), lambda: _improved(mdp, *start)
    (best, *_), ((returns, certified), first, *_) = (timed(call, 1) for call in calls)
    # By turns, so that both meet the same load.
    peer, ours = np.median([[timed(call, 1).seconds for call in calls] for _ in range(51)], 0)
    found = f"{returns[-1]:.6f}", f"{certified.sum() / np.ptp(returns):.7%}"
    rows = [
        ["SciPy's policy iteration", f"{best:.6f}", "", duration(peer), "1.0x"],
        ["improve", *found, duration(ours), f"{ours / peer:.1f}x"],
        ["its first call", *found, duration(first), f"{first / peer:.0f}x"],
    ]
    show("6,400 states", ["method", "gain", "certified", "time", "over the peer"], rows)


def _improved(*arguments: object) -> tuple[np.ndarray, np.ndarray]:
    result = cb.improve(*arguments)
    return result.returns, result.certified


if __name__ == "__main__":
    main()

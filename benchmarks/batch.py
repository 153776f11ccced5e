"""`certify_batch` on 1,024 policies, S = 500, A = 6, dense, float32, lookahead 0, ℓ unknown."""

from functools import partial

import numpy as np

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import SPEED_COLUMNS, against, compiled, show, timed


def exact_returns(mdp: cb.ConfMDP, policies: np.ndarray, config: np.ndarray) -> np.ndarray:
    reward, initial, discount = np.asarray(mdp.reward), np.asarray(mdp.initial), float(mdp.discount)
    identity = np.eye(len(initial), dtype=config.dtype)
    returns = []
    for policy in policies:
        kernel = (policy[:, None, :] @ config)[:, 0]
        returns.append(
            initial @ np.linalg.solve(identity - discount * kernel, (policy * reward).sum(1))
        )
    return np.array(returns)


def main() -> None:
    mdp, pair, candidates = workloads.dense(500, batch=(1024,))
    bound = partial(cb.certify, lookahead=0, kernel_lipschitz=None)
    current = cb.evaluate(mdp, pair)

    def judge(current: cb.Evaluation, policies: np.ndarray) -> cb.Certificate:
        return cb.certify_batch(current, cb.Pair(policies, current.pair.config), bound=bound)

    ours = compiled(judge, current, candidates.policy)
    copied = compiled(partial(cb.certify_batch, bound=bound), current, candidates)
    peer = timed(lambda: exact_returns(mdp, candidates.policy, pair.config), repeats=1)

    gains = peer.result - exact_returns(mdp, pair.policy[None], pair.config)
    assert (ours.result.lower <= gains).all() and (gains <= ours.result.upper).all()
    accuracy = f"certifies a median {np.median(ours.result.lower / gains):.0%} of the gain"
    works = {"certify_batch": ours, "the same, given a copy of the configuration": copied}
    rows = [
        against(x, work, "kernels and numpy.linalg.solve", peer, "75x", accuracy)
        for work, x in works.items()
    ]
    show(__doc__, SPEED_COLUMNS, rows)


if __name__ == "__main__":
    main()

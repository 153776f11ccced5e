"""`certify_batch` on 1,024 policies, S = 500, A = 6, dense, float32."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import confbound as cb
from benchmarks import workloads
from benchmarks.measure import SPEED_COLUMNS, against, called, compiled, show, timed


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


def exact_returns_in_jax(mdp: cb.ConfMDP, policies: Array, config: Array) -> Array:
    def one(policy: Array) -> Array:
        kernel = jnp.einsum("sa,sat->st", policy, config, precision="highest")
        system = jnp.eye(len(kernel)) - mdp.discount * kernel
        return mdp.initial @ jnp.linalg.solve(system, (policy * mdp.reward).sum(1))

    return jax.vmap(one)(policies)


def judge(current: cb.Evaluation, policies: Array, bound: Callable) -> cb.Certificate:
    return cb.certify_batch(current, cb.Pair(policies, current.pair.config), bound=bound)


def main() -> None:
    mdp, pair, candidates = workloads.dense(500, batch=(1024,))
    quick = partial(cb.certify, lookahead=0, kernel_lipschitz=None)
    current = cb.evaluate(mdp, pair)
    works = {
        "lookahead 0": compiled(partial(judge, bound=quick), current, candidates.policy),
        "the same, given a copy of the configuration": called(
            partial(cb.certify_batch, bound=quick), current, candidates
        ),
        "the same, with the copy an argument of jit": compiled(
            partial(cb.certify_batch, bound=quick), current, candidates
        ),
        "the default": compiled(
            partial(judge, bound=cb.certify), current, candidates.policy, repeats=3
        ),
    }
    in_jax = compiled(exact_returns_in_jax, mdp, candidates.policy, pair.config, repeats=3)
    in_numpy = timed(lambda: exact_returns(mdp, candidates.policy, pair.config))
    peers = {"vmap of jnp.linalg.solve": in_jax, "a loop over numpy.linalg.solve": in_numpy}

    gains = in_numpy.result - exact_returns(mdp, pair.policy[None], pair.config)
    rows = []
    for work, ours in works.items():
        assert (ours.result.lower <= gains).all() and (gains <= ours.result.upper).all()
        accuracy = f"certifies a median {np.median(ours.result.lower / gains):.1%} of the gain"
        for name, peer in peers.items():
            rows.append(against(ours, work, name, peer, accuracy))
    show(__doc__, SPEED_COLUMNS, rows)


if __name__ == "__main__":
    main()

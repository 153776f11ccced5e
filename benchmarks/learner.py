"""The actor-critic that maximises Theorem 6.2, beside the same one at fixed step sizes.

Returns are exact, from Lyapunov's equation, and the best one is from Riccati's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

import confbound as cb
from benchmarks import regulators
from benchmarks.measure import duration, show, timed
from examples import bound_as_loss as learner

KEYS = jax.random.split(jax.random.key(1), 8)
RATES = 0.01, 0.03, 0.1, 0.3, 1.0, 3.0


def fixed_step(rate: Array, params: PyTree, terms: Callable[[PyTree], Any]) -> PyTree:
    """One step along the gradient of the return, as the same critic and episodes give it."""
    gradient = jax.grad(lambda new: terms(new).advantage / (1 - learner.SYSTEM.discount))(params)
    return jax.tree.map(lambda x, slope: x + rate * slope, params, gradient)


def shares_of(path: PyTree) -> np.ndarray:
    """The share of the best possible gain, for each seed, at the start and after each update."""
    start = regulators.masses_return(cb.problems.two_masses().params)

    def share(policy: np.ndarray, config: np.ndarray) -> float:
        if not np.isfinite(policy.sum() + config):
            return -np.inf
        return regulators.masses_return({"policy": policy, "config": config}) - start

    gains = np.vectorize(share, signature="(m,n),()->()")(path["policy"], path["config"])
    return np.pad(gains, ((0, 0), (1, 0))) / (regulators.best_masses_return() - start)


def simulator_steps(read: Callable[[Any], Any]) -> int:
    """Counts the steps that one call of `terms` takes, if only these of its results are used."""
    counts = []

    def count(states: np.ndarray) -> np.ndarray:
        counts.append(states[..., 0].size)
        return np.ones_like(states)

    @jax.custom_jvp
    def ones(state: Array) -> Array:
        return jax.pure_callback(count, state, state, vmap_method="expand_dims")

    ones.defjvps(lambda tangent, _, state: jnp.zeros_like(tangent))

    def step(*arguments: Any) -> Array:
        following = learner.SYSTEM.step(*arguments)
        return following * ones(following)

    system = dataclasses.replace(learner.SYSTEM, step=step, pure_callbacks=True)
    params = cb.problems.two_masses().params
    states, rewards = learner.episodes(params, KEYS[0])
    given = {
        "critic": learner.fitted_critic(states, rewards),
        "visits": (states, system.discount ** jnp.arange(learner.STEPS)),
    }
    terms = functools.partial(cb.continuous.terms, system, params, **learner.EFFORT)
    jax.block_until_ready(jax.jit(lambda *x: read(terms(*x[:2], **x[2])))(params, KEYS[1], given))
    return sum(counts)


def row(name: str, train: Callable[[], Any], steps: int, compiling: float) -> list:
    (path, _), seconds, *_ = timed(train, 1)
    shares = shares_of(jax.device_get(path))
    final, reached = shares[:, -1], (shares >= 0.9).all(0)
    return [
        name,
        f"{(shares[:, 1:] < shares[:, :-1]).sum()} of {shares[:, 1:].size}",
        f"{np.median(final):.1%} ({final.min():.1%})"
        if np.isfinite(final).all()
        else f"{np.isinf(final).sum()} diverge",
        reached.argmax() if reached.any() else "never",
        f"{learner.UPDATES * (learner.EPISODES * learner.STEPS + steps):,}",
        duration(seconds / len(KEYS)),
        duration(compiling),
    ]


def main() -> None:
    def at_rate(keys: Array, rate: Array) -> Any:
        return jax.vmap(lambda key: learner.train(key, functools.partial(fixed_step, rate)))(keys)

    steps = simulator_steps(lambda x: (x.penalty, x.advantage, x.advantage_error, x.applies))
    bound = timed(lambda: jax.jit(jax.vmap(learner.train)).lower(KEYS).compile(), 1)
    train = functools.partial(bound.result, KEYS)
    rows = [row("the bound", train, learner.ASCENT_STEPS * steps, bound.seconds)]
    fixed = timed(lambda: jax.jit(at_rate).lower(KEYS, RATES[0]).compile(), 1)
    steps = simulator_steps(lambda x: x.advantage)
    for rate in RATES:
        train = functools.partial(fixed.result, KEYS, rate)
        rows.append(row(f"rate {rate}", train, steps, fixed.seconds))
    columns = (
        "harmful updates",
        "median (least) share",
        "updates to 90%",
        "steps",
        "time",
        "compile",
    )
    show("Steps and time are for one seed.", ["step", *columns], rows)


if __name__ == "__main__":
    main()

"""Certified training, for docs/results.md. Name functions to run only those."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

import confbound as cb
from benchmarks import dials, gymnax_tasks
from benchmarks.measure import show
from examples.compiled_ppo import DISCOUNT, PPO, training

SEEDS = 8
ATTEMPTS, SAMPLES = 5, 256
LEARNER = {"steps": 500_000, "envs": 16, "rate": 1e-3}
RANGES = {"CartPole-v1": (0, 100), "Acrobot-v1": (-100, 0)}
# A trained Acrobot needs about 90 steps, and a batch waits for its slowest episode.
HORIZONS = {"Acrobot-v1": 150}


class Kept(NamedTuple):
    params: PyTree
    certified: Array
    mean: Array


class KeepTheBest(NamedTuple):
    """What people do today: keep a checkpoint if its mean return is the highest so far.

    With no `returns` it keeps every one, which is the learner alone.
    """

    returns: Callable[[PyTree, Array], Array] | None

    def init(self, params: PyTree) -> Kept:
        return Kept(params, jnp.zeros(()), jnp.array(-jnp.inf, float))

    def step(self, state: Kept, candidate: PyTree, key: Array) -> tuple[Kept, None]:
        if self.returns is None:
            return state._replace(params=candidate), None
        new = Kept(candidate, state.certified, self.returns(candidate, key).mean())
        return jax.tree.map(lambda x, y: jnp.where(new.mean > state.mean, x, y), new, state), None


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """The result, the seconds that compiling took, and those of one run."""
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    ready = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments))
    return result, ready - started, time.perf_counter() - ready


def ppo() -> None:
    """The learner is the same in each row, and its returns are measured by independent episodes."""
    rows = []
    for name, limits in RANGES.items():
        rows += _gates(PPO(name, stages=ATTEMPTS, **LEARNER), name, limits)
    columns = "task", "gate", "compile", "run", "over no gate", "start", "deployed", "share"
    show(f"PPO, {SEEDS} seeds under vmap", (*columns, "least share", "harmful", "certified"), rows)


def _gates(learner: PPO, name: str, limits: tuple[float, float]) -> list[list[str]]:
    system = cb.continuous.from_gymnax(learner.env, learner.act, DISCOUNT, return_range=limits)
    options = {"attempts": ATTEMPTS, "samples": SAMPLES, "horizon": HORIZONS.get(name)}
    gates = {
        "none": KeepTheBest(None),
        "best mean": KeepTheBest(lambda x, key: learner.returns(x["policy"], key, 2 * SAMPLES)),
        "guard": cb.continuous.guard(system, **options),
        "guard, tightest": cb.continuous.guard(system, stop_early=False, **options),
    }
    seeds = jax.random.split(jax.random.key(0), SEEDS)
    runs = {x: timed(jax.vmap(training(learner, gate)), seeds) for x, gate in gates.items()}
    measure = jax.jit(lambda actor: learner.returns(actor, jax.random.key(1), 512))
    known = {}

    def returns_of(actors: PyTree, index: tuple[int, int]) -> np.ndarray:
        actor = jax.tree.map(lambda x: x[index], actors)
        digest = np.asarray(jax.tree.leaves(actor)[1]).tobytes()
        if digest not in known:
            known[digest] = np.asarray(measure(actor))
        return known[digest]

    rows = []
    for gate, ((_, actors, certified), compiling, seconds) in runs.items():
        returns = [returns_of(actors, index) for index in np.ndindex(certified.shape)]
        returns = np.reshape(returns, (*certified.shape, -1))
        changes = np.diff(returns, axis=1)
        harmful = changes.mean(-1) < -3 * changes.std(-1) / np.sqrt(changes.shape[-1])
        start, end = returns.mean(-1)[:, [0, -1]].T
        if gate == "none":
            alone = end - start
        times = f"{compiling:.0f} s", f"{seconds:.0f} s", f"{seconds / runs['none'][2]:.2f}"
        shares = (end - start).sum() / alone.sum(), ((end - start) / alone).min()
        gains = f"{start.mean():.1f}", f"{end.mean():.1f}", *(f"{x:.1%}" for x in shares)
        counts = f"{harmful.sum()} of {changes.any(-1).sum()}", f"{certified[:, -1].mean():.1f}"
        rows.append([name, gate, *times, *gains, *counts])
    return rows


def stopping(samples: int = 1024) -> None:
    """The simulator steps that the guard spends on five checkpoints of PPO, for three seeds."""
    learner = PPO("CartPole-v1", steps=192_000, stages=ATTEMPTS, envs=8, rate=1e-3)
    system = cb.continuous.from_gymnax(learner.env, learner.act, DISCOUNT, return_range=(0, 100))
    train = jax.jit(training(learner, KeepTheBest(None)))
    runs = [train(jax.random.key(seed))[0] for seed in range(3)]
    config = learner.env.default_params
    for stop_early in True, False:
        gate = cb.continuous.guard(
            system, attempts=ATTEMPTS, samples=samples, stop_early=stop_early
        )
        for seed, actors in enumerate(runs):
            start, *checkpoints = (
                {"policy": jax.tree.map(lambda x, i=i: x[i], actors), "config": config}
                for i in range(ATTEMPTS + 1)
            )
            state, steps, started = gate.init(start), [], time.process_time()
            for candidate in checkpoints:
                state, certificate = gate.step(state, candidate, jax.random.key(seed))
                steps.append(int(certificate.details["steps"]))
            print(
                f"{stop_early=}, seed {seed}: {sum(steps):,} steps {steps}, "
                f"{state.updates} updates, certified {state.certified:.1f}, "
                f"{time.process_time() - started:.1f} CPU s"
            )


def giving_up(runs: int = 1000) -> None:
    """How often a small gain passes, and on how many samples."""
    lottery = cb.continuous.System(
        reset=lambda key: jnp.zeros(()),
        policy=lambda chances, state, key: chances,
        step=lambda chances, state, action, key: jax.random.uniform(key),
        reward=lambda state, chances, luck: 1.0 * ((luck < chances[0]) | (luck > 1 - chances[1])),
        discount=1,
        time_limit=1,
        return_range=(0, 1),
    )
    keys = jax.random.split(jax.random.key(0), runs)
    for stop_early in True, False:
        gate = cb.continuous.guard(lottery, attempts=ATTEMPTS, samples=1024, stop_early=stop_early)

        @jax.jit
        def attempts(old: Array, new: Array, gate: Any = gate) -> tuple[Array, Array]:
            found = jax.vmap(lambda key: gate.step(gate.init(old), new, key)[1])(keys)
            return found.improves.mean(), found.details["samples"].mean()

        for loss, win in (0, 0.01), (0, 0.02), (0.2, 0.2), (0.2, 0.27), (0.2, 0.3):
            passed, samples = attempts(jnp.array([loss, 0.0]), jnp.array([0.0, win]))
            print(f"{stop_early=}, wins {win}, losses {loss}: {passed:.1%} pass, on {samples:.0f}")


def batching() -> None:
    """`vmap` beside `lax.map`, for a certificate and for a short guarded training."""
    problem = gymnax_tasks.task("CartPole-v1")
    other = gymnax_tasks.task("CartPole-v1", 1).params

    def certify(key: Array) -> Array:
        return cb.continuous.certify(problem.system, problem.params, other, key, samples=512).lower

    learner = PPO("CartPole-v1", steps=50_000, stages=ATTEMPTS, envs=8, rate=2e-3)
    system = cb.continuous.from_gymnax(learner.env, learner.act, DISCOUNT, return_range=(0, 100))
    train = training(learner, cb.continuous.guard(system, attempts=ATTEMPTS, samples=SAMPLES))
    for name, function, count in ("certify", certify, 4), ("train", train, SEEDS):
        keys = jax.random.split(jax.random.key(0), count)
        together = timed(jax.vmap(function), keys)[2]
        in_turn = timed(lambda keys, function=function: jax.lax.map(function, keys), keys)[2]
        print(f"{name}, {count} keys: vmap {together:.3f} s, {together / in_turn:.2f} of lax.map")


def wandering(gate: Any, key: Array, attempts: int) -> Array:
    """The dials that are deployed, for a learner that proposes random changes to them."""

    def attempt(state: Any, key: Array) -> tuple[Any, Array]:
        learn_key, gate_key = jax.random.split(key)
        change = 0.02 * jax.random.normal(learn_key, (2,))
        state, _ = gate.step(state, dials.within_limits(state.params + change), gate_key)
        return state, state.params

    start = jnp.array([0.08, 0.15])
    path = jax.lax.scan(attempt, gate.init(start), jax.random.split(key, attempts))[1]
    return jnp.vstack([start, path])


def mishaps(paths: Array, most_strain: float) -> tuple[np.ndarray, np.ndarray]:
    """For each run, whether it ever deployed a harmful update, and whether an infeasible one."""
    harmful = np.diff(dials.expected_return(np.asarray(paths, float)), axis=1) < 0
    return harmful.any(1), np.asarray(dials.strain(paths) > most_strain).any(1)


def safety(runs: int = 1000, attempts: int = 20, samples: int = 2048) -> None:
    """At 50% confidence, so half of the runs may go wrong."""

    def returns(params: Array, key: Array) -> Array:
        return params.sum() * (0.5 + jax.random.uniform(key, (2 * samples,)))

    options = {"attempts": attempts, "samples": samples, "confidence": 0.5}
    gates = {"best mean": (KeepTheBest(returns), np.inf)}
    for name, (constraint, most_strain) in dials.CONSTRAINTS.items():
        gate = cb.continuous.guard(dials.SYSTEM, constraints=[constraint], **options)
        gates[f"guard, {name}"] = gate, most_strain
    keys = jax.random.split(jax.random.key(0), runs)
    for name, (gate, most_strain) in gates.items():
        paths = jax.lax.map(lambda key, gate=gate: wandering(gate, key, attempts), keys)
        harmful, infeasible = mishaps(paths, most_strain)
        gain = np.diff(dials.expected_return(paths[:, [0, -1]])).mean()
        print(
            f"{name}: of {runs} runs, {harmful.sum()} harmful and {infeasible.sum()} infeasible; "
            f"mean gain {gain:.3f}"
        )


def steering(samples: int = 2**15) -> None:
    """The share of the constrained optimum's gain that `improve` certifies."""
    for name, (constraint, most_strain) in dials.CONSTRAINTS.items():
        options = {"constraints": [constraint], "project": dials.within_limits, "samples": samples}
        keys = jax.random.split(jax.random.key(0), SEEDS)
        results = [cb.continuous.improve(dials.SYSTEM, dials.START, key, **options) for key in keys]
        shares = [result.certified.sum() / dials.best_gain(most_strain) for result in results]
        strain = max(dials.strain(result.params) for result in results) / most_strain
        print(f"{name}: {min(shares):.1%} to {max(shares):.1%}, at up to {strain:.1%} of the limit")


if __name__ == "__main__":
    every = ppo, stopping, giving_up, batching, safety, steering
    sections = {section.__name__: section for section in every}
    for name in sys.argv[1:] or sections:
        sections[name]()

"""Coverage and learning on simulators, for docs/results.md. Name functions to run only those."""

import dataclasses
import sys
import time
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

import confbound as cb
from confbound.continuous import System

SEEDS, TRIALS, HORIZON = 5, 1000, 110
# Each task's seed. Seed 112 is the worst of 120 random networks: it damps the swing.
STARTS = (("CartPole-v1", 0), ("Pendulum-v1", 0), ("Pendulum-v1", 112))


def linear_return(params: PyTree) -> float:
    """J of `problems.linear_system`. The mean state follows the noiseless dynamics."""
    gain, offset, config = (np.tanh(np.float64(params[x])) for x in ("gain", "offset", "config"))
    pump = np.array([0.5, 0])
    loop = np.array([[0.5, 0], [0.2 + 0.1 * config, 0.6]]) + np.outer(pump, 0.3 * gain)
    discounted_states = np.linalg.solve(np.eye(2) - 0.9 * loop, 0.5 + 9 * pump * offset)
    return float((np.array([0, 1]) - 0.06 * gain) @ discounted_states - 2 * offset)


def linear_trial(seed: int) -> tuple[PyTree, PyTree]:
    """Random params of the linear system, and a step of length 0.01 in a random direction."""
    random = np.random.default_rng(seed)
    start, direction = 0.5 * random.normal(size=4), random.normal(size=4)
    both = start, start + 0.01 * direction / np.linalg.norm(direction)
    old, new = (jax.device_put({"gain": x[:2], "offset": x[2], "config": x[3]}) for x in both)
    return old, new


@eqx.filter_jit
def simulate(system: System, params: PyTree, key: PRNGKeyArray, rollouts: int) -> Array:
    """Discounted returns, by none of the library's sampling code."""

    def advance(state: Array, keys: PRNGKeyArray) -> tuple[Array, Array]:
        action = system.policy(params, state, keys[0])
        following = system.step(params, state, action, keys[1])
        return following, system.reward(state, action, following)

    def rollout(keys: PRNGKeyArray) -> Array:
        _, rewards = jax.lax.scan(advance, system.reset(keys[0, 0]), keys[1:])
        return rewards @ system.discount ** jnp.arange(HORIZON)

    return jax.vmap(rollout)(jax.random.split(key, (rollouts, HORIZON + 1, 2)))


@dataclasses.dataclass
class Run:
    """A sequence of params, measured by one large simulation with shared noise."""

    returns: np.ndarray
    errors: np.ndarray

    @classmethod
    def measure(cls, system: System, path: list[PyTree], rollouts: int) -> "Run":
        key = jax.random.key(10**6)
        returns = np.array([simulate(system, params, key, rollouts) for params in path], float)
        return cls(returns.mean(1), np.diff(returns, axis=0).std(1) / np.sqrt(rollouts))

    @property
    def gains(self) -> np.ndarray:
        return np.diff(self.returns)

    @property
    def harmful(self) -> int:
        """The updates that lower the return by more than three standard errors."""
        return int((self.gains < -3 * self.errors).sum())


def certified_path(system: System, params: PyTree, seed: int) -> tuple[list[PyTree], np.ndarray]:
    path = []
    result = cb.continuous.improve(
        system, params, jax.random.key(seed), callback=lambda so_far: path.append(so_far.params)
    )
    return path, result.certified


def plain_ascent(
    system: System, params: PyTree, optimizer: optax.GradientTransformation, seed: int, count: int
) -> Iterator[PyTree]:
    """Unchecked steps along the gradient of 256 fresh rollouts each."""
    state = optimizer.init(eqx.filter(params, eqx.is_inexact_array))
    yield params
    for key in jax.random.split(jax.random.key(seed), count):
        params, state = _plain_step(system, params, optimizer, state, key)
        yield params


@eqx.filter_jit
def _plain_step(
    system: System, params: PyTree, optimizer: PyTree, state: PyTree, key: PRNGKeyArray
) -> tuple[PyTree, PyTree]:
    gradient = eqx.filter_grad(lambda params: -simulate(system, params, key, 256).mean())(params)
    update, state = optimizer.update(gradient, state)
    return eqx.apply_updates(params, update), state


def jackpot(chance: float) -> tuple[System, float]:
    """Ten bets of a stake, which a rare win of 1,000 stakes ends. Gives the gain for each stake."""
    system = System(
        lambda key: jnp.zeros(()),
        lambda stake, state, key: stake,
        lambda stake, state, action, key: jax.random.bernoulli(key, chance).astype(float),
        lambda state, stake, won: stake * (1000 * won - 1),
        1.0,
        terminated=lambda won: won > 0,
        time_limit=10,
        return_range=(-10, 999),
    )
    return system, (1000 * chance - 1) * (1 - (1 - chance) ** 10) / chance


@eqx.filter_jit
def misses(
    system: System, trials: PyTree, truth: Array, confidence: Array, samples: int, **options: bool
) -> Array:
    """How often the interval lies above the truth, and how often below."""

    def judge(trial: tuple[PyTree, PyTree, PRNGKeyArray]) -> tuple[Array, Array]:
        certificate = cb.continuous.certify(
            system, *trial, samples=samples, confidence=confidence, **options
        )
        return certificate.lower, certificate.upper

    keys = jax.random.split(jax.random.key(0), len(truth))
    lower, upper = jax.lax.map(judge, (*trials, keys))
    return jnp.stack([(lower > truth).sum(), (upper < truth).sum(), jnp.isinf(lower).sum()])


def coverage() -> None:
    steps = [linear_trial(seed) for seed in range(TRIALS)]
    linear = jax.tree.map(lambda *x: np.stack(x), *steps)
    gains = np.array([linear_return(new) - linear_return(old) for old, new in steps])
    system = cb.problems.linear_system().system
    stakes = np.zeros(TRIALS), np.ones(TRIALS)
    cases = {
        "linear": (system, linear, gains, {}),
        "linear, estimated": (system, linear, gains, {"estimate": True}),
    }
    for chance in (0.0002, 0.001, 0.02):
        lottery, gain = jackpot(chance)
        cases[f"jackpot at {chance}"] = lottery, stakes, np.full(TRIALS, gain), {}
    lottery, gain = jackpot(0.00105)
    stopping = lottery, stakes, np.full(TRIALS, gain), {"stop_at_sign": True}
    cases["jackpot at 0.00105, stopping at the sign"] = stopping
    lottery, gain = jackpot(0.02)
    many = np.zeros(20 * TRIALS)
    cases["jackpot at 0.02, more trials"] = lottery, (many, many + 1), many + gain, {}
    for name, (system, trials, truth, options) in cases.items():
        for confidence in (0.5, 0.95):
            high, low, void = misses(system, trials, truth, jnp.array(confidence), 1024, **options)
            print(f"{name}, {confidence:.0%}: {high} high, {low} low, {void} void of {len(truth)}")


def gymnax() -> None:
    """Each run starts with nothing compiled. Its updates are measured by independent episodes."""
    from benchmarks import gymnax_tasks, paired

    for name, seed in STARTS:
        problem = gymnax_tasks.task(name, seed)
        jax.clear_caches()
        started = time.perf_counter()
        path, certified = certified_path(problem.system, problem.params, 0)
        seconds = time.perf_counter() - started
        steps = problem.params["config"].max_steps_in_episode
        rewards = (paired.episodes(problem.system, x, jax.random.key(1), steps)[0] for x in path)
        returns = np.array([x.sum(1).mean() for x in rewards])
        print(
            f"{name}: {seconds:.0f} s; returns {returns.round(1)}; certified {certified.round(1)}"
        )


def thermostat() -> None:
    problem = cb.problems.continuous_thermostat()
    *_, best = plain_ascent(problem.system, problem.params, optax.sgd(0.02), 0, 3000)
    start, top = Run.measure(problem.system, [problem.params, best], 50_000).returns
    print(f"thermostat: 3,000 plain gradient steps go from {start:.3f} to {top:.3f}")
    paths = [certified_path(problem.system, problem.params, seed) for seed in range(SEEDS)]
    runs = [Run.measure(problem.system, path, 50_000) for path, _ in paths]
    shares = [(run.returns[-1] - start) / (top - start) for run in runs]
    gains = np.concatenate([run.gains for run in runs])
    certified = np.concatenate([certified for _, certified in paths])
    counts = [len(run.gains) for run in runs]
    print(
        f"thermostat, 5 seeds: {min(shares):.1%} to {max(shares):.1%} of that gain in "
        f"{min(counts)} to {max(counts)} updates; {(gains < 0).sum()} of {len(gains)} lower "
        f"the return; a median {np.median(certified / gains):.0%} of each gain is certified"
    )


def spring() -> None:
    problems = [cb.problems.mass_spring(seed) for seed in range(SEEDS)]
    paths, seconds = {"certified": []}, []
    for seed, problem in enumerate(problems):
        started = time.process_time()
        paths["certified"].append(certified_path(problem.system, problem.params, seed)[0])
        seconds.append(time.process_time() - started)
    print(f"mass-spring: {seconds[0]:.0f} CPU s with compilation, then {np.median(seconds):.1f}")
    for rate in (0.01, 0.1):
        adam = optax.adam(rate)
        paths[f"Adam({rate})"] = [
            list(plain_ascent(problem.system, problem.params, adam, seed, 30))
            for seed, problem in enumerate(problems)
        ]
    for name, of_method in paths.items():
        runs = [Run.measure(problems[0].system, path, 4096) for path in of_method]
        start, end = np.mean([run.returns[[0, -1]] for run in runs], axis=0)
        print(
            f"mass-spring, {name}, {SEEDS} seeds: {sum(run.harmful for run in runs)} harmful of "
            f"{sum(len(run.gains) for run in runs)} updates, worst change "
            f"{np.concatenate([run.gains for run in runs]).min():+.3f}; "
            f"mean return {start:.2f} to {end:.2f}, "
            f"least gain in a run {min(run.gains.sum() for run in runs):.2f}"
        )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (coverage, gymnax, thermostat, spring)}
    for name in sys.argv[1:] or sections:
        sections[name]()

"""The share of the best possible gain that `improve` gets under each option, in float64."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb
from benchmarks.decision_peers import Model
from benchmarks.measure import duration, show

SEEDS = range(20)
RATES = np.array([0.45, 0.25, 0.7])


class Outcome(NamedTuple):
    """`broken` counts the iterates that break a constraint or a certificate, by SciPy."""

    share: float
    broken: int
    changes: int
    seconds: float


def measured(
    problem: cb.Problem, best: float, constraints: Sequence[cb.Constraint] = (), **options: Any
) -> Outcome:
    mdp = problem.mdp
    seen = []
    began = time.perf_counter()
    result = cb.improve(
        mdp,
        problem.family,
        problem.params,
        constraints=constraints,
        callback=seen.append,
        **options,
    )
    seconds = time.perf_counter() - began
    cost = options.get("cost", lambda _: 0)
    returns = []
    broken = 0
    for each in seen:
        visits = Model.of(mdp, each.pair.config).visits(each.pair.policy)
        returns.append((visits * np.asarray(mdp.reward)).sum() - float(cost(each.params)))
        broken += any((visits * x.reward).sum() < x.at_least for x in constraints)
    broken += (np.diff(returns) < [claim.lower for claim in result.certificates]).sum()
    changes = (result.pair.policy != problem.pair.policy).any(1).sum()
    possible = best - returns[0]
    share = (returns[-1] - returns[0]) / possible if possible > 1e-9 else 1.0
    return Outcome(share, int(broken), int(changes), seconds)


def random_problem(seed: int, states: int, actions: int, *, randomised: bool) -> cb.Problem:
    """Three successors for each row, and one start, so that changes depend on each other."""
    random = np.random.default_rng(seed)
    shape = states, actions, 3
    config = cb.Sparse(random.integers(0, states, shape), random.dirichlet([0.5] * 3, shape[:2]))
    mdp = cb.ConfMDP(random.random(shape[:2]), 0.95, np.arange(states) == 0)
    policy = random.dirichlet(np.ones(actions), states)
    pair = cb.Pair(policy if randomised else policy.argmax(1), config)
    return cb.Problem(mdp, *cb.families.tabular(mdp, pair, change="policy"))


def opposed_constraints(problem: cb.Problem, count: int, seed: int) -> list[cb.Constraint]:
    """Rewards that pull against the problem's, with levels a little below the start's returns."""
    model = Model.of(problem.mdp, problem.pair.config)
    reward = np.asarray(problem.mdp.reward)
    others = np.random.default_rng([seed, 1]).random((count, *reward.shape)) - reward / 2
    return [cb.Constraint(x, model.value(problem.pair.policy, x) - 0.2) for x in others]


def queue_constraints(problem: cb.Problem) -> list[cb.Constraint]:
    """At most 1% of arrivals refused, and no more waiting in either buffer than at the start."""
    size = round(len(problem.state_labels) ** 0.5)
    first, second = np.divmod(np.arange(size**2)[:, None] + np.zeros(4), size)
    admitted = (np.arange(4) < 2) & (first < size - 1)
    value = functools.partial(Model.of(problem.mdp, problem.pair.config).value, problem.pair.policy)
    waiting = [cb.Constraint(-x, value(-x) - 0.01) for x in (first, second)]
    return [cb.Constraint(1.0 * admitted, 99.0), *waiting]


def constrained(*, own_family: bool) -> Iterator[Outcome]:
    for seed in SEEDS:
        problem = random_problem(seed, 30, 4, randomised=True)
        constraints = opposed_constraints(problem, 1 + seed % 3, seed)
        best = Model.of(problem.mdp, problem.pair.config).optimum(problem.mdp.reward, constraints)
        if own_family:
            family = jax.tree_util.Partial(softmax_policy, problem.pair.config)
            problem = cb.Problem(problem.mdp, family, problem.params["policy"])
        yield measured(problem, best, constraints)


def softmax_policy(config: cb.Sparse, logits: jax.Array) -> cb.Pair:
    return cb.Pair(jax.nn.softmax(logits), config)


def constrained_queue() -> Iterator[Outcome]:
    problem = cb.problems.tandem_queue(80)
    model = Model.of(problem.mdp, problem.pair.config)
    for count in (1, 2, 3):
        constraints = queue_constraints(problem)[:count]
        yield measured(problem, model.optimum(problem.mdp.reward, constraints), constraints)


def rate_cost(price: float, params: dict) -> jax.Array:
    return price * (jax.nn.softmax(params["config"]) @ RATES) ** 2


def priced_queue(*, constraint_count: int) -> Iterator[Outcome]:
    """The higher prices call for a slower server than the start's, and a lower gross return."""
    problem = cb.problems.tandem_queue(12, RATES)
    constraints = queue_constraints(problem)[:constraint_count]
    rates = np.linspace(0.25, 0.7, 451)
    queues = (cb.problems.tandem_queue(12, [rate]) for rate in rates)
    gross = [Model.of(x.mdp, x.pair.config).optimum(x.mdp.reward, constraints) for x in queues]
    for price in (30.0, 100.0, 300.0, 600.0):
        best = np.max(gross - price * rates**2)
        yield measured(problem, best, constraints, cost=functools.partial(rate_cost, price))


def insulation_cost(price: float, params: dict) -> jax.Array:
    return price * jax.nn.sigmoid(params["config"]) ** 2


def priced_thermostat() -> Iterator[Outcome]:
    """The grid has 81 × 41 heating rules for each of 50 insulations."""
    problem = cb.problems.thermostat()
    rules = jnp.stack(jnp.meshgrid(jnp.linspace(0, 4, 81), jnp.linspace(-12, 0, 41)), -1)

    def gross(rule: jax.Array, logit: jax.Array) -> jax.Array:
        pair = problem.family({"policy": rule, "config": logit})
        system = jnp.eye(101) - 0.9 * jnp.einsum("sa,sat->st", pair.policy, pair.config)
        paid = (pair.policy * problem.mdp.reward).sum(1)
        return problem.mdp.initial @ jnp.linalg.solve(system, paid)

    @jax.jit
    def best_gross(logit: jax.Array) -> jax.Array:
        return jax.lax.map(lambda rule: gross(rule, logit), rules.reshape(-1, 2)).max()

    shares = np.linspace(0.005, 0.995, 50)
    table = np.array([best_gross(logit) for logit in np.log(shares / (1 - shares))])
    for price in (0.5, 2.0, 20.0):
        cost = jax.tree_util.Partial(insulation_cost, jnp.array(price))
        yield measured(problem, np.max(table - price * shares**2), cost=cost)


def few_changes(states: int, *, constraint_count: int = 0) -> Iterator[Outcome]:
    for seed in SEEDS:
        problem = random_problem(seed, states, 3, randomised=False)
        constraints = opposed_constraints(problem, constraint_count, seed)
        model = Model.of(problem.mdp, problem.pair.config)
        reward, start = np.asarray(problem.mdp.reward), np.asarray(problem.pair.policy)
        for count in (1, 2, 3)[: 3 if states < 32 else 2]:
            best = model.best_with_changes(reward, start, count, constraints)
            yield measured(problem, best, constraints, max_changes=count, deterministic=True)


def large_queue(**options: Any) -> Iterator[Outcome]:
    problem = cb.problems.tandem_queue(80)
    best = Model.of(problem.mdp, problem.pair.config).optimum(problem.mdp.reward)
    yield measured(problem, best, **options)


partial = functools.partial
CASES: dict[str, Callable[[], Iterator[Outcome]]] = {
    "constraints, random": partial(constrained, own_family=False),
    "constraints, random, own softmax": partial(constrained, own_family=True),
    "constraints, queue of 80": constrained_queue,
    "cost, queue of 12": partial(priced_queue, constraint_count=0),
    "cost and a constraint, queue of 12": partial(priced_queue, constraint_count=1),
    "cost, thermostat": priced_thermostat,
    "changes, 12 states": partial(few_changes, 12),
    "changes and a constraint, 12 states": partial(few_changes, 12, constraint_count=1),
    "changes, 60 states": partial(few_changes, 60),
    "30 changes, queue of 80": partial(large_queue, deterministic=True, max_changes=30),
    "no options, queue of 80": large_queue,
}


def main() -> None:
    """Arguments choose the cases whose names begin with them."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, case in CASES.items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            shares, broken, changes, seconds = zip(*case(), strict=True)
            timing = duration(float(np.median(seconds)))
            rows.append(
                [name, len(shares), f"{min(shares):.3%}", sum(broken), max(changes), timing]
            )
    show(__doc__, ["case", "runs", "least share", "broken", "most changes", "median time"], rows)


if __name__ == "__main__":
    main()

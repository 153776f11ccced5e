"""A use of every public function that works under `jit`, by name.

Each is a function of one traced number x, on which its input depends. So one x serves for the
arguments of `jit`, for a gradient and for a batch.
"""

import dataclasses
import itertools
from functools import partial, wraps

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import confbound as cb

# These run in Python, or only build or hold what the others take. A final dot stands for a package.
IN_PYTHON = """
    io. plot. logs. problems. improve compare falsify with_horizon continuous.improve
    parametric.best parametric.BoxCertificate parametric.Optimum
    robust.from_counts robust.largest_error robust.worst_world
    trials.best trials.episode trials.load trials.run trials.save trials.Sequential trials.State
    offpolicy.diagnose offpolicy.fit_baseline offpolicy.improve
    Advantages Alternative Certificate Evaluation Improvement Interval Problem
    continuous.Problem continuous.from_brax continuous.from_mjx families.Family metrics.Metric
""".split()  # noqa: SIM905

STORAGES = {"dense": 6, "large dense": 150, "small sparse": 6, "large sparse": 600}
RETURNS = "discounted", "episodic", "average"
METRICS = {
    "discrete": lambda: cb.metrics.discrete(6),
    "line": lambda: cb.metrics.line(drawn(6)),
    "grid": lambda: cb.metrics.grid((2, 3), np.float32(1)),
    "euclidean": lambda: cb.metrics.euclidean(drawn(6, 2)),
    "graph": lambda: cb.metrics.graph(6, [(i, i + 1) for i in range(5)], drawn(5)),
    "matrix": lambda: cb.metrics.matrix(1 - np.eye(6, dtype="f")),
}
CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def drawn(*shape):
    return np.random.default_rng(shape).uniform(0.1, 1, shape).astype("f")


def rows(x, *shape):
    return jax.nn.softmax(x * drawn(*shape))


def key():
    return jax.random.key(0)


def with_gradient(function):
    """The function returns a certificate, and the gradient is that of its lower end."""
    lower = wraps(function)(lambda x: ((found := function(x)).lower.sum(), found))
    return jax.grad(lower, has_aux=True)


def batch(function):
    return wraps(function)(lambda x: jax.vmap(function)(x * drawn(3)))


@dataclasses.dataclass(frozen=True)
class Model:
    """A problem whose successors are constants, unless they are `traced` too."""

    storage: str = "dense"
    kind: str = "discounted"
    metric: str | None = None
    traced: bool = False

    @property
    def states(self):
        return STORAGES[self.storage]

    def mdp(self, x):
        return cb.ConfMDP(
            x * drawn(self.states, 2),
            0.9 if self.kind == "discounted" else 1.0,
            rows(x, self.states),
            self.metric and METRICS[self.metric](),
            terminal=np.arange(self.states) == 0 if self.kind == "episodic" else None,
            average=self.kind == "average",
        )

    def pair(self, x):
        policy, states = rows(x, self.states, 2), self.states
        if "dense" in self.storage:
            return cb.Pair(policy, rows(x, states, 2, states))
        ring = (np.arange(states)[:, None, None] + [[-1, 0, 1], [-2, 0, 2]]) % states
        next_state = ring.astype("int32") + (x > 9) if self.traced else ring.astype("int32")
        return cb.Pair(policy, cb.Sparse(next_state, rows(x, states, 2, 3)))

    def step(self, x):
        return cb.evaluate(self.mdp(x), self.pair(x)), self.pair(2 * x)

    def judged(self, bound, **options):
        return lambda x: bound(*self.step(x), **options)

    def policies(self, x):
        current = self.step(x)[0]
        return cb.certify_batch(current, cb.Pair(rows(x, 3, self.states, 2), current.pair.config))

    def pairs(self, x):
        return cb.certify_batch(self.step(x)[0], batch(self.pair)(x))

    def update(self, x):
        return cb.safe_update(self.mdp(x), self.pair, x)

    def robust(self, x, error="relative"):
        current, candidate = self.step(x)
        sizes = {error: x / 100}
        if error == "limits":
            model = getattr(current.pair.config, "probability", current.pair.config)
            sizes = {"lower": x * model, "upper": model**x, "elsewhere": x / 100, "shared": True}
        return cb.robust.certify(current, candidate, uncertainty=cb.robust.Uncertainty(**sizes))


for storage, kind in itertools.product(STORAGES, RETURNS):
    model = Model(storage, kind)
    uses = {
        "certify": with_gradient(model.judged(cb.certify)),
        "certify, lookahead 2": with_gradient(model.judged(cb.certify, lookahead=2)),
        "certify_batch of policies": model.policies,
        "certify_batch of pairs": model.pairs,
        "safe_update": model.update,
        "robust.certify": with_gradient(model.robust),
    }
    CASES |= {f"{name}, {storage}, {kind}": use for name, use in uses.items()}

for storage, error in itertools.product(STORAGES, ["total_variation", "wasserstein", "limits"]):
    model = Model(storage, metric="line" if STORAGES[storage] == 6 else None)
    CASES[f"robust.certify, {storage}, {error}"] = with_gradient(partial(model.robust, error=error))

for kind in RETURNS:
    model = Model("large sparse", kind, traced=True)
    CASES[f"certify, traced successors, {kind}"] = with_gradient(model.judged(cb.certify))


def evaluations(model, x):
    def values(x):
        current = cb.evaluate(model.mdp(x), model.pair(x))
        return current.expected_return, current.v, current.occupancy, current.error_bound

    return batch(lambda x: jax.jvp(values, (x,), (x,)))(x)


def theorems(model, x):
    bounds = (
        cb.bounds.coupled,
        cb.bounds.decoupled,
        cb.bounds.decoupled_as_printed,
        cb.bounds.decoupled_measured,
        cb.bounds.total_variation,
        partial(cb.certify, lookahead=0, kernel_lipschitz="compute"),
    )
    step = model.step(x)
    found = [bound(*step) for bound in bounds]
    others = cb.advantages, cb.occupancy_shift.coupled, cb.occupancy_shift.decoupled
    return sum(each.lower for each in found), (found, [other(*step) for other in others])


def distances(metric, x):
    model, space = Model(metric=metric), METRICS[metric]()
    p, q = rows(x, 6), rows(2 * x, 6)
    constants = cb.lipschitz.config, cb.lipschitz.kernel, cb.lipschitz.policy, cb.lipschitz.reward
    found = [constant(model.mdp(x), model.pair(x)) for constant in constants]
    found += cb.wasserstein(p, q, space), cb.lipschitz.seminorm(p, space)
    found += cb.sinkhorn_divergence(p, q, space), cb.lipschitz.value_bounds(x, x, x, x)
    return sum(jax.tree.leaves(found))


for storage in STORAGES:
    CASES[f"evaluate, {storage}"] = partial(evaluations, Model(storage))
    CASES[f"theorems, {storage}"] = jax.grad(partial(theorems, Model(storage)), has_aux=True)
for metric in METRICS:
    CASES[f"distances, {metric}"] = jax.value_and_grad(partial(distances, metric))
for metric in "line", "euclidean":
    model = Model("small sparse", metric=metric)
    CASES[f"theorems, {metric}"] = jax.grad(partial(theorems, model), has_aux=True)


@case
def safe_update_of_a_table_under_a_constraint(x):
    mdp = Model().mdp(x)
    family, params = cb.families.tabular(mdp, Model().pair(x))
    return cb.safe_update(mdp, family, params, constraints=[cb.Constraint(drawn(6, 2), 0.0)])


@case
@with_gradient
def wasserstein_on_many_points(x):
    return cb.wasserstein(rows(x, 3, 70), rows(2 * x, 3, 70), cb.metrics.euclidean(drawn(70, 2)))


@case
def mixture(x):
    pairs = Model().pair(x), Model().pair(2 * x)
    family, params = cb.families.mixture(Model().mdp(x), pairs[0].policy, [p.config for p in pairs])
    return family(params)


@case
def tightness_on_a_random_problem(x):
    problem = cb.problems.random_mdp(key(), 6, 2, roughness=x)
    return cb.tightness(cb.evaluate(problem.mdp, problem.pair), Model().pair(x))


def over_a_box(model, x):
    sides = model.pair, lambda theta: model.pair(x + theta)
    return cb.parametric.certify(model.mdp(x), *sides, x, 2 * x)


for storage, kind in ("dense", "episodic"), ("large sparse", "discounted"):
    use = with_gradient(partial(over_a_box, Model(storage, kind)))
    CASES[f"parametric.certify, {storage}, {kind}"] = use


@case
def parametric_model(x):
    def outcomes(theta, state, action):
        return jnp.stack([state, action * state]), [theta, 1 - theta], [1, 0]

    return cb.parametric.model(outcomes, [3], 2, 0.9, [0])[1](x)


@case
def certify_returns(x):
    returns = x * drawn(50), x * drawn(50) ** 2
    return [cb.certify_returns(*returns, return_range=(0, 1), paired=y) for y in (False, True)]


@case
@batch
def trials_sequential(x):
    helped = cb.trials.sequential(budget=9, wins=True, tasks=2, simulations=x * drawn(2, 50, 2))
    plain = cb.trials.sequential(budget=9, return_range=(0, 1))
    state, _ = helped.step(helped.init(), *x * drawn(2, 2), simulated=x * drawn(2, 2))
    return state.is_over, plain.replay(*x * drawn(2, 9))


def decisions(x, **options):
    action = np.arange(60, dtype="int32") % 2
    return cb.offpolicy.Dataset(x * drawn(60, 2), action, x * drawn(60), rows(x, 60, 2), **options)


def logits(scale, observation):
    return scale * observation


@case
@with_gradient
def offpolicy_on_episodes(x):
    episode, step = np.divmod(np.arange(60, dtype="int32"), 3)
    data = decisions(x, episode=episode, step=step, terminated=step == 2)
    return cb.offpolicy.certify(data, logits, x, return_range=(0, 3), discount=0.9)


@case
@batch
def offpolicy_with_a_baseline(x):
    baseline = cb.offpolicy.Baseline(lambda observation: observation[0], 0.5)
    return cb.offpolicy.certify(decisions(x), logits, x, return_range=(0, 1), baseline=baseline)


@case
@with_gradient
def offpolicy_in_an_experiment(x):
    action, design = np.arange(60, dtype="int32") % 2, rows(x, 2)
    data = cb.offpolicy.Dataset(x * drawn(60, 2), action, x * drawn(60), design=design)
    return cb.offpolicy.certify(data, logits, x, return_range=(0, 1))


def drifting(**declared):
    """A simulator that has no matrix product and no float64 of its own."""
    return cb.continuous.System(
        reset=lambda key: jax.random.uniform(key, (2,), "f"),
        policy=lambda gain, state, key: -gain * state,
        step=lambda gain, state, action, key: (
            (state + action + jax.random.uniform(key, (2,), "f")) / 4
        ),
        reward=lambda state, action, following: jnp.tanh(state.sum()),
        discount=0.9,
        **(declared or {"return_range": (-10, 10)}),
    )


def frugal():
    return cb.Constraint(lambda s, a, s_next: a[0], -5.0, return_range=(-10, 10), tail=0.1)


@case
@with_gradient
def continuous_certify(x):
    return cb.continuous.certify(drifting(), x, 2 * x, key())


@case
def continuous_certify_batch(x):
    system = drifting(constants=cb.continuous.Constants(2.0, 0.5, 2.0, 0.1, 0.0))
    return cb.continuous.certify_batch(system, x, x * drawn(3), key(), stop_at_sign=True)


@case
@batch
def continuous_guard(x):
    guard = cb.continuous.guard(drifting(), attempts=3, constraints=[frugal()])
    return guard.step(guard.init(x), 2 * x, key())


@case
def continuous_safe_update(x):
    return [
        cb.continuous.safe_update(drifting(), x, key(), constraints=y) for y in ([], [frugal()])
    ]


@case
def continuous_terms(x):
    return cb.continuous.terms(drifting(), x, 2 * x, key())


for bound in cb.continuous.coupled, cb.continuous.decoupled:
    CASES[f"continuous {bound.__name__}"] = with_gradient(
        lambda x, bound=bound: bound(drifting(), x, 2 * x, key())
    )


@case
def continuous_from_gymnax(x):
    import gymnax

    env, config = gymnax.make("CartPole-v1")
    system = cb.continuous.from_gymnax(
        env, lambda gain, seen, key: (gain * seen[2] > 0).astype(int), 0.99, return_range=(0, 100)
    )
    params = ({"policy": gain, "config": config} for gain in (x, -x))
    return cb.continuous.certify(system, *params, key())


@case
def continuous_constants_on_box(x):
    return cb.continuous.constants_on_box(drifting(), 0 * drawn(2), 1 + drawn(2))(x, 2 * x)


@case
@jax.value_and_grad
def bounds_on_a_network(x):
    weights, rest = eqx.partition(eqx.nn.MLP(2, 2, 3, 1, dtype="f", key=key()), eqx.is_array)
    old, new = (eqx.combine(jax.tree.map(y.__mul__, weights), rest) for y in (x, 2 * x))
    return cb.continuous.lipschitz_bound(old) + cb.continuous.shift_bound(old, new, 1.0)


@case
def lipschitz_function(x):
    def network(point):
        return jnp.tanh(jnp.matmul(x * drawn(3, 2), point, precision="highest"))

    return cb.lipschitz.function(network, 0 * drawn(2), x * drawn(2))

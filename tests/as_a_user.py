"""The library's main paths in a fresh process with JAX's defaults, checked against the truth.

test_as_a_user.py runs this with several CPU devices. Nothing here changes a setting of JAX's.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import confbound as cb
from tests import oracle


def optax_on_the_papers_bound():
    """A compiled loop of Adam steps. The bound is true at each step, and ends up positive."""
    mdp, pair, _ = oracle.random_step(0)
    current, optimizer = cb.evaluate(mdp, pair), optax.adam(0.02)

    def family(logits):
        return jax.tree.map(jax.nn.softmax, logits)

    def step(state, _):
        logits, moments = state
        lower, slope = jax.value_and_grad(lambda x: cb.bounds.coupled(current, family(x)).lower)(
            logits
        )
        updates, moments = optimizer.update(jax.tree.map(jnp.negative, slope), moments)
        return (optax.apply_updates(logits, updates), moments), (family(logits), lower)

    start = jax.tree.map(jnp.log, pair)
    _, (pairs, lowers) = jax.lax.scan(step, (start, optimizer.init(start)), length=30)
    gains = true_gains(mdp, pair, pairs)
    assert lowers.dtype == np.float32
    assert (np.asarray(lowers) <= gains).all() and lowers[-1] > gains[-1] / 2 > 0.1


def a_sharded_batch():
    mdp, pair, _ = oracle.random_step(0)
    count = 2 * jax.device_count()
    candidates = [oracle.random_step(seed)[2] for seed in range(count)]
    candidates = jax.tree.map(lambda *x: np.stack(x), *candidates)
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(AxisType.Auto,))
    sharded = jax.device_put(candidates, NamedSharding(mesh, PartitionSpec("batch")))
    found = cb.certify_batch(cb.evaluate(mdp, pair), sharded)
    gains = true_gains(mdp, pair, candidates)
    assert len(found.estimate.devices()) == jax.device_count() > 1
    assert ((np.asarray(found.lower) <= gains) & (gains <= np.asarray(found.upper))).all()
    assert found.penalty.max() < 2e-3


def a_compiled_training_run():
    """A learner and a guard in one `scan`. The best action is 1, and the learner starts at 0."""

    def reward(state, action, following):
        return jnp.exp(-((action - 1) ** 2))

    def policy(aim, state, key):
        return aim + 0.1 * jax.random.normal(key)

    def true_return(aim):
        return 2 * np.exp(-((np.asarray(aim, float) - 1) ** 2) / 1.02) / 1.02**0.5

    system = cb.continuous.System(
        lambda key: jnp.zeros(()),
        policy,
        lambda aim, state, action, key: state,
        reward,
        0.5,
        return_range=(0, 2),
    )
    guard = cb.continuous.guard(system, attempts=8, samples=1024, horizon=16, stop_early=False)
    optimizer = optax.sgd(0.4)

    def train(state, key):
        aim, moments, guarded = state
        slope = jax.grad(lambda aim: -reward(None, policy(aim, None, key), None))(aim)
        updates, moments = optimizer.update(slope, moments)
        aim = optax.apply_updates(aim, updates)
        guarded, _ = guard.step(guarded, aim, key)
        return (aim, moments, guarded), (guarded.params, guarded.certified)

    start, keys = jnp.zeros(()), jax.random.split(jax.random.key(0), 8)
    state = start, optimizer.init(start), guard.init(start)
    _, (deployed, certified) = jax.lax.scan(train, state, keys)
    gains = true_return(deployed) - true_return(start)
    assert (np.asarray(certified) <= gains).all() and certified[-1] > 0.7 * gains[-1] > 0.7


def true_gains(mdp, pair, candidates):
    rows = zip(np.asarray(candidates.policy), np.asarray(candidates.config), strict=True)
    return np.array([oracle.improvement(mdp, pair, cb.Pair(*row)) for row in rows])


if __name__ == "__main__":
    assert not (jax.config.jax_enable_x64 or jax.config.read("jax_disable_most_optimizations"))
    optax_on_the_papers_bound()
    a_sharded_batch()
    a_compiled_training_run()

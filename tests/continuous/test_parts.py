"""The samplers, the inequality and the constants behind a continuous certificate."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.continuous import lipschitz_bound, shift_bound
from confbound.continuous._system._simulator import Position, Simulator

KEY = jax.random.key(0)


def test_a_linear_map_has_its_operator_norm():
    linear = eqx.nn.Linear(3, 5, key=KEY)
    exact = np.linalg.norm(np.asarray(linear.weight), 2)
    assert exact <= lipschitz_bound(linear) == lipschitz_bound(linear.weight) <= exact + 1e-10
    assert shift_bound(0 * linear.weight, linear.weight, 2.0) == pytest.approx(2 * exact)


ACTIVATIONS = """
    identity relu relu6 leaky_relu elu celu selu softplus sparse_plus squareplus log_sigmoid tanh
    hard_tanh soft_sign sigmoid hard_sigmoid sparse_sigmoid silu swish hard_silu hard_swish mish
    gelu
"""


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_the_slope_of_each_activation_is_sharp(name):
    activation = getattr(jax.nn, name)
    network = eqx.nn.Sequential([eqx.nn.Linear(1, 1, key=KEY), eqx.nn.Lambda(activation)])
    points = np.append(np.linspace(-8, 8, 16_001), 1000)
    values = np.asarray(jax.jit(activation)(points))
    steepest = np.abs(np.diff(values) / np.diff(points)).max() * abs(
        float(network.layers[0].weight[0, 0])
    )
    assert steepest * (1 - 1e-9) <= lipschitz_bound(network) <= 1.01 * steepest


def test_the_bound_is_of_what_a_network_computes():
    """Some versions of Equinox leave out the final activation if there is no hidden layer."""
    network = eqx.nn.MLP(1, 1, 1, 0, final_activation=jax.nn.sigmoid, key=KEY)
    assert jnp.abs(jax.jacobian(network)(jnp.zeros(1))) <= lipschitz_bound(network)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.sigmoid])
def test_mlp_bounds_hold_at_sample_points(activation):
    old, new = (eqx.nn.MLP(3, 2, 4, 2, activation, key=key) for key in jax.random.split(KEY))
    points = np.random.default_rng(0).normal(size=(500, 3))
    points *= 2 / np.linalg.norm(points, axis=1, keepdims=True)

    @eqx.filter_jit
    def measure(old, new):
        bounds = lipschitz_bound(old), shift_bound(old, new, 2.0), shift_bound(old, old, 2.0)
        return (
            bounds,
            jax.vmap(jax.jacobian(old))(points),
            jax.vmap(lambda x: new(x) - old(x))(points),
        )

    (slope, shift, no_shift), jacobians, shifts = measure(old, new)
    assert np.linalg.norm(np.asarray(jacobians), 2, axis=(1, 2)).max() <= slope
    assert np.linalg.norm(np.asarray(shifts), axis=1).max() <= shift
    assert no_shift == 0


def test_traced_weights_that_are_not_finite_have_no_bound():
    bounds = jax.jit(lambda x: (lipschitz_bound(x), shift_bound(x, jnp.eye(2), 0.0)))
    assert bounds(np.full((2, 2), np.nan)) == (np.inf, np.inf)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lipschitz_bound(jnp.sin), "network must be a matrix, an equinox"),
        (lambda: lipschitz_bound(np.ones((2, 2, 2))), "network must be a matrix, not"),
        (lambda: lipschitz_bound(np.array([[np.nan]])), "finite weights"),
        (lambda: lipschitz_bound(eqx.nn.MLP(1, 1, 1, 1, jnp.exp, key=KEY)), "is not known"),
        (lambda: shift_bound(np.eye(2), np.eye(3), 1), "shapes and activations"),
        (lambda: shift_bound(np.eye(2), np.eye(2), -1), "radius must be"),
    ],
)
def test_bad_networks_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["continuous_thermostat", "linear_system", "mass_spring"])
def test_the_problems_declare_true_constants(name):
    problem = getattr(cb.problems, name)()
    system, random = problem.system, np.random.default_rng(0)

    def moved(params, size):
        def move(x):
            return np.asarray(x) + size * random.normal(size=x.shape) if eqx.is_array(x) else x

        return jax.tree.map(move, params)

    @eqx.filter_jit
    def observe(params, new_params, starts):
        simulator = Simulator(system, params, new_params)

        def step(params, state):
            position, reward = simulator.advance(params, Position(state, jnp.array(True)), KEY, 0)
            return position.state, reward

        def advance(states, _):
            before, after = (jax.vmap(partial(step, x))(states) for x in (params, new_params))
            return before[0], (states, before, after)

        return system.constants(params, new_params), jax.lax.scan(advance, starts, length=8)[1]

    def gaps(states):
        return np.linalg.norm(np.diff(states, axis=1), axis=-1)

    starts = jax.jit(jax.vmap(system.reset))(jax.random.split(KEY, 200))
    for size in np.geomspace(1e-3, 3, 30):
        params = moved(problem.params, 1.0)
        declared, seen = jax.device_get(observe(params, moved(params, size), starts))
        states, before, after = seen
        assert np.linalg.norm(after[0] - before[0], axis=-1).max() <= declared.state_shift + 1e-12
        assert np.abs(after[1] - before[1]).max() <= declared.reward_shift + 1e-12
        assert (gaps(after[0]) <= declared.stretch * gaps(states) + 1e-12).all()
        assert (np.abs(np.diff(after[1])) <= declared.reward_slope * gaps(states) + 1e-12).all()
        assert np.ptp([before[1], after[1]]) <= (declared.reward_span or np.inf)

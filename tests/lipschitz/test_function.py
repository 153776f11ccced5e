"""The bracket on a function's constant, against closed forms and differences."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import confbound as cb
from confbound.continuous import lipschitz_bound, shift_bound
from confbound.lipschitz import function
from confbound.lipschitz._layers import layers_of
from tests.soak_function import soak

KEY = jax.random.key(0)


@jax.custom_jvp
def flattering(x):
    return 3 * x


flattering.defjvp(lambda primals, tangents: (3 * primals[0], 0 * tangents[0]))


@pytest.mark.parametrize(
    ("f", "low", "high", "constant"),
    [
        (lambda x: jnp.stack([x[0] * x[1], jnp.sin(x[2])]), 0, [3, 4, 1], 5),
        (lambda x: flattering(jax.lax.stop_gradient(x)) + jnp.abs(x), -1, 1, 4),
        (lambda x: jax.lax.fori_loop(0, 3, lambda i, y: y * x[i], x[0]), [1, 1, 2], [2, 1, 2], 8),
        (lambda x: jnp.floor(x) + jax.nn.leaky_relu(x - 0.5), 0.25, 0.75, 1),
    ],
)
@pytest.mark.sliced
def test_closed_forms(f, low, high, constant):
    lower, upper = function(f, low, high, boxes=2048)
    assert 0.98 * constant < lower <= constant <= upper < 1.05 * constant


@pytest.mark.parametrize(
    ("exponent", "low", "high", "constant"),
    [
        (2.0, -1, 1, 2),
        (0.5, 0, 1, np.inf),
        (1.5, 0, 4, 3),
        (3.0, -2, 1, 12),
        (1.0, -1, 1, 1),
        (-2.0, -2, -1, 2),
        (-1.0, -1, 1, np.inf),
        (1.5, -1, 1, np.inf),
        (np.array([2, 3]), -1, 1, 13**0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:No upper bound was found. pow")
@pytest.mark.sliced
def test_a_constant_power_of_a_base_that_may_not_be_positive(exponent, low, high, constant):
    lower, upper = function(lambda x: x**exponent, low, high, boxes=512)
    assert lower <= constant <= upper <= 1.03 * constant


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (jnp.floor, "floor"),
        (lambda x: jnp.where(x > 0.3, x, 2 * x), "gt"),
        (lambda x: 1 / (x - 0.3), "div"),
        (lambda x: jax.lax.while_loop(lambda y: y < 2, lambda y: y + 1, x), "while"),
    ],
)
def test_what_cannot_be_bounded_is_named(f, name):
    with pytest.warns(UserWarning, match=f"No upper bound was found: {name} may jump"):
        assert function(f, 0, 1).upper == np.inf


@pytest.mark.parametrize(
    ("f", "low", "high", "constant"),
    [
        (lambda x: 3 * jax.lax.stop_gradient(x), 0, 1, 3),
        (jax.grad(jax.nn.leaky_relu), -1, 1, np.inf),
        (jax.grad(jax.nn.softplus), -1, 1, 0.25),
        (lambda x: x.at[0].apply(jnp.square), [0], [10], 20),
        (lambda x: jnp.maximum(x, jnp.zeros(100)), 0, 1, 10),
        (lambda x: jnp.where(jnp.tanh(jnp.sqrt(x)) < 2, 1.0, 0.0), -1, 1, np.inf),
        (lambda x: jnp.broadcast_to(x, 3) @ jnp.array([1e17, 1, -1e17]), 0, 1, 1),
        (lambda x: eqx.error_if(x, x > 5, "never") ** 2, 0, 1, 2),
        (lambda x: x.at[jnp.array([0, 0])].add(x**2), np.zeros(2, "f"), np.ones(2, "f"), 3.6),
        (lambda x: jax.new_ref(x)[...] ** 2, 0, 1, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:No upper bound")
def test_programs_that_are_not_what_they_seem(f, low, high, constant):
    assert function(f, low, high, boxes=256).upper >= constant


@pytest.mark.slow
def test_activations_that_branch_are_known_under_vmap():
    def f(x):
        names = "softplus", "leaky_relu", "selu", "celu", "hard_tanh", "mish"
        return sum(jax.vmap(getattr(jax.nn, name))(np.array([[2], [-1]]) @ x) for name in names)

    assert function(f, [-1], [1], boxes=256).upper < 20


def test_an_input_that_broadcasts_must_be_named():
    network = jax.tree_util.Partial(lambda w, x: w @ (x - jnp.ones(2)), jnp.array([[1.0, -1.0]]))
    with pytest.raises(ValueError, match=r"lengths \[1, 2\]"):
        lipschitz_bound(network)
    assert lipschitz_bound(network, inputs=2) == pytest.approx(2**0.5)
    assert lipschitz_bound(jnp.ones((2, 5000))) == pytest.approx(100)


def steepest_slope(network, inputs):
    points = jax.random.uniform(KEY, (20_000, inputs), minval=-1)
    return np.linalg.norm(jax.jit(jax.vmap(jax.jacobian(network)))(points), 2, axis=(1, 2)).max()


@pytest.mark.slow
@pytest.mark.optimised
def test_a_small_smooth_network_is_bracketed_sharply(in_32_bits):
    network = eqx.nn.MLP(3, 2, 16, 2, jax.nn.gelu, key=KEY)
    lower, upper = function(network, -jnp.ones(3), 1)
    seen = steepest_slope(network, 3)
    assert 0.95 * seen < lower <= upper < 1.1 * seen and seen <= upper


def by_the_paper(weights):
    """ECLipsE-Fast, as Xu and Sivaranjani write it."""
    matrix = np.eye(weights[0].shape[1])
    for weight in weights[:-1]:
        pushed = weight @ np.linalg.inv(matrix) @ weight.T
        rate = 2 / np.linalg.norm(pushed, 2)
        matrix = rate * np.eye(len(pushed)) - rate**2 / 4 * pushed
    return np.linalg.norm(weights[-1] @ np.linalg.inv(matrix) @ weights[-1].T, 2) ** 0.5


@pytest.mark.slow
def test_a_wide_network_from_any_library_gets_the_layer_by_layer_form():
    layers = [nn.Dense(32), nn.relu, nn.Dense(32), nn.tanh, nn.Dense(3)]
    module = nn.Sequential(layers)
    variables = jax.tree.map(jnp.float64, module.init(KEY, jnp.zeros(9)))
    weights = [np.asarray(x["kernel"]).T for x in variables["params"].values()]
    expected = by_the_paper(weights)
    product = np.prod([np.linalg.norm(x, 2) for x in weights])
    assert steepest_slope(lambda x: module.apply(variables, x), 9) < expected < 0.8 * product

    linears = [nnx.Linear(*x.T.shape, rngs=nnx.Rngs(0), param_dtype=float) for x in weights]
    for linear, weight in zip(linears, weights, strict=True):
        linear.kernel[...] = weight.T
    same = nnx.Sequential(linears[0], nnx.relu, linears[1], nnx.tanh, linears[2])
    for network in (module.bind(variables), same):
        assert expected <= lipschitz_bound(network) < expected * (1 + 1e-8)
    assert shift_bound(module.bind(variables), same, 1.0) == 0

    def by_hand(x):
        return weights[2] @ jnp.tanh(weights[1] @ jax.nn.relu(weights[0] @ x))

    assert function(by_hand, -jnp.ones(9), 1, boxes=256).upper < expected * (1 + 1e-8)


def test_an_activation_that_can_fall_gets_the_product_of_norms():
    network = eqx.nn.MLP(3, 2, 8, 1, jnp.sin, key=KEY)
    product = np.prod([np.linalg.norm(layer.weight, 2) for layer in network.layers])
    assert lipschitz_bound(network) == pytest.approx(product)


def test_a_residual_network_is_no_chain():
    linear = eqx.nn.Linear(2, 2, key=KEY)
    residual = jax.tree_util.Partial(lambda linear, x: jnp.tanh(linear(x)) + x, linear)
    with pytest.raises(ValueError, match="is not known"):
        lipschitz_bound(residual)


def test_random_programs_have_no_slope_above_the_upper_end():
    tally = soak(range(1, 13), whole_every=12)
    assert tally["misses"] == 0 and tally["finite"] > tally["boxes"] / 2


def test_bad_input():
    with pytest.raises(ValueError, match="box must be finite and not empty"):
        function(jnp.sin, 1, 0)
    with pytest.raises(ValueError, match="f must be a function"):
        function(np.eye(2), 0, 1)
    assert jax.jit(lambda low: cb.lipschitz.function(jnp.sin, low, 0, boxes=1))(1.0) == (0, np.inf)


def test_a_result_that_only_a_derivative_reads_is_no_layer():
    @jax.custom_jvp
    def with_slope(x):
        return jnp.tanh(x), jnp.cosh(x) ** -2

    with_slope.defjvp(lambda x, dx: (with_slope(*x), (with_slope(*x)[1] * dx[0], 0 * dx[0])))
    layers = layers_of(lambda x: 3 * with_slope(2 * x)[0], jax.ShapeDtypeStruct((1,), "float32"))
    assert [float(layer.weight[0, 0]) for layer in layers] == [2, 3]


@pytest.mark.sliced
@pytest.mark.parametrize(
    "jumping",
    [
        lambda x: jnp.arctan2(0 * x, -1.0),
        lambda x: jnp.tanh(1 / jnp.round(x)),
        lambda x: jnp.copysign(1.0, 0 * x),
    ],
)
def test_the_sign_of_a_zero_can_make_a_jump(jumping):
    assert abs(jumping(jnp.array(0.1)) - jumping(jnp.array(-0.1))) >= 2
    with pytest.warns(UserWarning, match="may jump"):
        assert function(jumping, jnp.array(-0.1), jnp.array(0.1), boxes=1).upper == np.inf

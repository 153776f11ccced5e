"""Proved constants of linear maps and multilayer perceptrons, from operator norms."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.continuous._simulator import norm
from confbound.numerics import (
    as_array,
    concrete,
    finite_or_zero,
    float_dtype,
    refuse_narrowing,
    round_up,
)

Network = eqx.nn.MLP | eqx.nn.Linear | ArrayLike

_IDENTITY = eqx.nn.Identity()
# Upper bounds on the slope of each activation.
_SLOPES = (
    (jax.nn.identity, 1.0),
    (jax.nn.relu, 1.0),
    (jax.nn.relu6, 1.0),
    (jax.nn.leaky_relu, 1.0),
    (jax.nn.elu, 1.0),
    (jax.nn.celu, 1.0),
    (jax.nn.selu, 1.76),
    (jax.nn.softplus, 1.0),
    (jax.nn.sparse_plus, 1.0),
    (jax.nn.squareplus, 1.0),
    (jax.nn.log_sigmoid, 1.0),
    (jax.nn.tanh, 1.0),
    (jnp.tanh, 1.0),
    (jax.nn.hard_tanh, 1.0),
    (jax.nn.soft_sign, 1.0),
    (jax.nn.sigmoid, 0.25),
    (jax.nn.hard_sigmoid, 0.167),
    (jax.nn.sparse_sigmoid, 0.5),
    (jax.nn.silu, 1.1),
    (jax.nn.hard_silu, 1.5),
    (jax.nn.mish, 1.09),
    (jax.nn.gelu, 1.13),
    (jnp.sin, 1.0),
)


class _Layer(NamedTuple):
    weight: Array
    bias: Array
    activation: Any


def lipschitz_bound(network: Network) -> Float[Array, ""]:
    """An upper bound on the Euclidean Lipschitz constant of a matrix, `Linear` or `MLP`.

    It is the product of the layers' operator norms and the activations' slopes. The known
    activations are `jnp.sin`, `jnp.tanh`, and every elementwise function of `jax.nn` that has a
    finite slope, with its default options.

    Args:
        network: A matrix, an `equinox.nn.Linear` or an `equinox.nn.MLP`.

    Returns:
        The bound, rounded up. It is differentiable.

    Examples:
        >>> import confbound as cb
        >>> round(float(cb.continuous.lipschitz_bound([[3.0, 4.0]])), 3)
        5.0
    """
    gains = [_slope(x.activation) * _operator_norm(x.weight) for x in _layers("network", network)]
    return _inf_for_nan(jnp.stack(gains).prod())


def shift_bound(network: Network, new_network: Network, radius: ArrayLike) -> Float[Array, ""]:
    """An upper bound on ‖new_network(x) - network(x)‖ over all inputs with ‖x‖ ≤ radius.

    Args:
        network: As for `lipschitz_bound`.
        new_network: One with the same shapes and activations.
        radius: The largest Euclidean norm of an input.

    Returns:
        The bound, rounded up. It is differentiable.

    Examples:
        >>> import confbound as cb
        >>> round(float(cb.continuous.shift_bound([[3.0, 4.0]], [[3.0, 4.5]], radius=2)), 3)
        1.0
    """
    layers, new_layers = _layers("network", network), _layers("new_network", new_network)
    if _architecture(layers) != _architecture(new_layers):
        raise ValueError("new_network must have the shapes and activations of network.")
    size = as_array("radius", radius)
    if size.ndim or ((value := concrete(size)) is not None and not value >= 0):
        raise ValueError(f"radius must be one number, at least 0, not {radius}.")
    size = jnp.where(size >= 0, size, jnp.nan).astype(float_dtype(size, layers[0].weight))
    shift = 0
    for old, new in zip(layers, new_layers, strict=True):
        slope = _slope(old.activation)
        own = _operator_norm(new.weight - old.weight) * size + norm(new.bias - old.bias)
        shift = slope * (_operator_norm(new.weight) * shift + own)
        size = slope * _operator_norm(old.weight) * size + norm(old.activation(old.bias))
    roundings = sum(len(layer.bias) + 16 for layer in layers)
    return _inf_for_nan(round_up(jnp.asarray(shift), roundings))


def _layers(name: str, network: Any) -> list[_Layer]:
    # A subclass may compute anything, so only the exact types are proved.
    if type(network) is eqx.nn.MLP:
        hidden = [_layer(name, linear, network.activation) for linear in network.layers[:-1]]
        return [*hidden, _layer(name, network.layers[-1], network.final_activation)]
    return [_layer(name, network, _IDENTITY)]


def _layer(name: str, linear: Any, activation: Any) -> _Layer:
    if callable(linear) and type(linear) is not eqx.nn.Linear:
        raise ValueError(
            f"{name} must be a matrix, an equinox.nn.Linear or an equinox.nn.MLP, not "
            f"{type(linear).__name__}. For others, multiply the bounds of their layers."
        )
    refuse_narrowing(name, linear)
    weight, bias = as_array(name, getattr(linear, "weight", linear)), getattr(linear, "bias", None)
    if weight.ndim > 2 or weight.size == 0:
        raise ValueError(f"{name} must be a matrix, not an array {weight.shape}.")
    if (values := concrete(weight)) is not None and not (abs(values) < float("inf")).all():
        raise ValueError(f"{name} must have finite weights.")
    weight = jnp.atleast_2d(weight).astype(float_dtype(weight))
    bias = jnp.zeros_like(weight[:, 0]) if bias is None else bias.astype(float_dtype(weight, bias))
    return _Layer(weight, bias, activation)


def _architecture(layers: list[_Layer]) -> list[tuple[Any, ...]]:
    return [(layer.weight.shape, layer.activation) for layer in layers]


def _slope(activation: Any) -> float:
    for known, slope in _SLOPES:
        if activation is known:
            return slope
    if _is_identity(activation):
        return 1.0
    raise ValueError(
        f"The slope of the activation {activation!r} is not known. Use an elementwise function "
        "of jax.nn with its default options, or multiply the bounds of the layers by its slope."
    )


def _is_identity(activation: Any) -> bool:
    """Equinox's default final activation is an anonymous function, known by what it traces to."""
    if jax.tree.leaves(eqx.filter(activation, eqx.is_array)):
        return False
    program = jax.make_jaxpr(activation)(0.0).jaxpr
    return not program.eqns and list(program.outvars) == list(program.invars)


def _operator_norm(matrix: Array) -> Array:
    largest = jnp.linalg.svd(finite_or_zero(matrix), compute_uv=False)[0]
    # The decomposition is backward stable, with an error that grows modestly with the size.
    # Four more roundings pay for the products in which the norm is used.
    rounded = round_up(largest, 16 * sum(matrix.shape) + 4)
    return jnp.where(jnp.isfinite(matrix).all(), rounded, jnp.inf)


def _inf_for_nan(bound: Array) -> Array:
    return jnp.where(jnp.isnan(bound), jnp.inf, bound)

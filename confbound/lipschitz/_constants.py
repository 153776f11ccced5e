"""The Lipschitz constants of a finite problem, as Metelli (2024) defines them.

Distances between distributions are Wasserstein distances W. A product space has the sum of its
axes' metrics, so its constant is the largest of those along single axes. Each public function
checks its input, and calls a compiled formula that the bounds use too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from confbound.metrics import Metric, RowSlopes, require_metric, steepest
from confbound.model import (
    Chain,
    Config,
    ConfMDP,
    Pair,
    action_metric,
    all_rewards,
    check_pair,
    conform,
    outcome_rewards,
    pair_is_valid,
    safe_discount,
    support,
    weights,
)
from confbound.numerics import (
    as_array,
    as_floats,
    concrete,
    depth,
    finite_or_zero,
    float_dtype,
    growth,
    known_true,
    locate,
    pinned,
    round_up,
    storage_error,
)
from confbound.values import Critic

_Formula = Callable[[ConfMDP, Chain], Array]


def seminorm(values: ArrayLike, metric: Metric | Sequence[Metric]) -> Float[Array, ""]:
    """Computes the Lipschitz constant max |f(x) - f(y)| / d(x, y), rounded up.

    Args:
        values: f at each point.
        metric: The distances. For a function on a product, give one metric for each axis.

    Returns:
        The Lipschitz constant, under the sum of the metrics.

    Examples:
        >>> import confbound as cb
        >>> round(float(cb.lipschitz.seminorm([0.0, 1.0, 7.0], cb.metrics.line([0, 1, 3]))), 4)
        3.0
    """
    metrics = list(metric) if isinstance(metric, Sequence) else [metric]
    for one in metrics:
        require_metric("metric", one)
    given, values = values, as_floats("values", values)
    if values.shape != (sizes := tuple(one.size for one in metrics)):
        raise ValueError(f"values has shape {values.shape}, but the metric calls for {sizes}.")
    if (known := concrete(values)) is not None and (bad := ~np.isfinite(known)).any():
        raise ValueError(f"values is not finite{locate(bad, ['point'] * known.ndim)[1]}.")
    return _seminorm(values, metrics, storage_error(given, values))


def reward(mdp: ConfMDP, pair: Pair) -> Float[Array, ""]:
    """Bounds L_r, the Lipschitz constant of r(s, a, s') under the sum of the three distances.

    Args:
        mdp: Its metrics give the distances. They are discrete by default.
        pair: The policy and the configuration.

    Returns:
        An upper bound. It is `inf` if the configuration has rewards on outcomes.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> round(float(cb.lipschitz.reward(mdp, cb.Pair([1, 0], moves))), 3)
        1.0
    """
    return _checked(reward_constant, mdp, pair)


def policy(mdp: ConfMDP, pair: Pair) -> Float[Array, ""]:
    """Bounds the policy's Lipschitz constant, L_π = max W(π(s), π(s̄)) / d(s, s̄).

    Args:
        mdp: Its metrics give the distances. They are discrete by default.
        pair: The policy and the configuration.

    Returns:
        An upper bound, which is tight if W is exact.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> round(float(cb.lipschitz.policy(mdp, cb.Pair([1, 0], moves))), 3)
        1.0
    """
    return _checked(policy_constant, mdp, pair)


def config(mdp: ConfMDP, pair: Pair) -> Float[Array, ""]:
    """Bounds the configuration's Lipschitz constant L_p.

    That is the greatest W(p(s, a), p(s̄, ā)) / (d(s, s̄) + d(a, ā)).

    Args:
        mdp: Its metrics give the distances. They are discrete by default.
        pair: The policy and the configuration.

    Returns:
        An upper bound, which is tight if W is exact.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> round(float(cb.lipschitz.config(mdp, cb.Pair([1, 0], moves))), 3)
        0.6
    """
    return _checked(config_constant, mdp, pair)


def kernel(mdp: ConfMDP, pair: Pair) -> Float[Array, ""]:
    """Bounds the Lipschitz constant ℓ = max W(P(s), P(s̄)) / d(s, s̄) of the state kernel P.

    It is at most L_p(1 + L_π), and often much less.

    Args:
        mdp: Its metrics give the distances. They are discrete by default.
        pair: The policy and the configuration.

    Returns:
        An upper bound, which is tight if W is exact.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> round(float(cb.lipschitz.kernel(mdp, cb.Pair([1, 0], moves))), 3)
        0.6
    """
    return _checked(kernel_constant, mdp, pair)


@eqx.filter_jit
def _seminorm(values: Array, metrics: list[Metric], error: Array) -> Array:
    """Computes the formula of `seminorm`, for values that may each be off by `error`."""
    valid = jnp.stack([jnp.isfinite(values).all(), *(one.is_valid() for one in metrics)])
    constant = product_seminorm(finite_or_zero(values), metrics, error)
    return jnp.where(valid.all(), constant, jnp.inf)


def _checked(formula: _Formula, mdp: ConfMDP, pair: Pair) -> Array:
    """Runs a formula on the pair's chain, and raises if concrete input is invalid."""
    mdp, pair = conform(mdp, pair)
    constant, valid = _compiled(formula, mdp, pair)
    if not known_true(valid):
        check_pair(mdp, pair)
    return constant


@eqx.filter_jit
def _compiled(formula: _Formula, mdp: ConfMDP, pair: Pair) -> tuple[Array, Array]:
    """Returns the formula's constant, or inf for invalid input, and whether it was valid."""
    valid = pair_is_valid(mdp, pair)
    return jnp.where(valid, formula(mdp, Chain.of(mdp, pinned(pair))), jnp.inf), valid


class ValueBounds(NamedTuple):
    """Lipschitz constants of the state values, the action values, and u = r + γv."""

    v: Array
    q: Array
    u: Array


def contraction_margin(discount: Array, policy: Array, config: Array) -> Array:
    """Computes σ = 1 - γL_p(1 + L_π), rounded down. Metelli (2024) assumes that σ > 0."""
    # Three roundings in the product, and one in storing each factor.
    product = round_up(discount * config * (1 + policy), 6)
    return (1 - product) * (1 - jnp.finfo(product.dtype).eps)


def value_bounds(
    discount: ArrayLike, reward: ArrayLike, policy: ArrayLike, config: ArrayLike
) -> ValueBounds:
    """Bounds the Lipschitz constants of the value functions, from those of the problem.

        ‖q‖ ≤ L_r(1 + L_p)/σ      ‖v‖ ≤ (1 + L_π)‖q‖      ‖u‖ ≤ L_r(1 + γ(1 + L_π))/σ

    Here σ = 1 - γL_p(1 + L_π). These correct the forms in Metelli (2024), which hold only if the
    reward ignores the next state.

    Args:
        discount: γ, in [0, 1).
        reward, policy, config: L_r, L_π and L_p.

    Returns:
        Upper bounds `.v`, `.q` and `.u`, which are `inf` unless σ > 0.

    Examples:
        >>> import confbound as cb
        >>> [round(float(x)) for x in cb.lipschitz.value_bounds(0.9, 1.0, 0.0, 1.0)]
        [20, 20, 19]
    """
    given = {"discount": discount, "reward": reward, "policy": policy, "config": config}
    arrays = {name: as_array(name, value) for name, value in given.items()}
    for name, array in arrays.items():
        limit = "in [0, 1)" if name == "discount" else "non-negative"
        known = concrete(array)
        if known is not None and not ((known >= 0) & ((known < 1) | (name != "discount"))).all():
            raise ValueError(f"{name} must be {limit}, but it is {known}.")
    dtype = float_dtype(*arrays.values())
    constants = jnp.stack(jnp.broadcast_arrays(*(x.astype(dtype) for x in arrays.values())))
    valid = (jnp.isfinite(constants) & (constants >= 0)).all(0) & (constants[0] < 1)
    return _closed_forms(valid, jnp.where(valid, constants, 0))


def _closed_forms(valid: Array, constants: Array) -> ValueBounds:
    """Computes the formulas of `value_bounds`, from its four arguments in one stack."""
    discount, reward, policy, config = constants
    margin = contraction_margin(discount, policy, config)
    holds = valid & (margin > 0)
    margin = jnp.where(holds, margin, 1)
    q = reward * (1 + config) / margin
    u = reward * (1 + discount * (1 + policy)) / margin
    return ValueBounds(
        *(jnp.where(holds, round_up(x, 16), jnp.inf) for x in ((1 + policy) * q, q, u))
    )


def product_seminorm(
    values: Array, metrics: Sequence[Metric | None], error: ArrayLike = 0
) -> Array:
    """Bounds an array's Lipschitz constant under the sum of one metric for each axis.

    An axis is skipped if its length is 1, or if its metric is None.
    """
    constants = [
        metric.seminorm(jnp.moveaxis(values, axis, 0).reshape(metric.size, -1), error)
        for axis, metric in enumerate(metrics)
        if metric is not None and values.shape[axis] > 1
    ]
    return jnp.stack(constants).max() if constants else jnp.zeros((), values.dtype)


def _transition_metrics(mdp: ConfMDP, chain: Chain) -> list[Metric | None]:
    """Lists the metrics on the three axes of (s, a, s')."""
    return [mdp.state_metric, action_metric(mdp, chain.policy.shape[1]), mdp.state_metric]


def reward_constant(mdp: ConfMDP, chain: Chain) -> Float[Array, ""]:
    """Bounds L_r. Rewards on outcomes are no function of (s, a, s'), so they give inf."""
    if outcome_rewards(chain.config) is not None:
        return jnp.array(jnp.inf, chain.policy.dtype)
    rewards = all_rewards(mdp, chain.policy.shape[1])
    constant = product_seminorm(finite_or_zero(rewards), _transition_metrics(mdp, chain))
    return jnp.where(jnp.isfinite(rewards).all(), constant, jnp.inf)


def u_constant(mdp: ConfMDP, chain: Chain, critic: Critic) -> Float[Array, ""]:
    """Bounds the Lipschitz constant of u = r + γw, where w is the critic.

    Only the next-state axis sees w, so a small reward is not lost in its rounding on the others.
    """
    rewards = finite_or_zero(all_rewards(mdp, chain.policy.shape[1]))
    *sources, arrivals = _transition_metrics(mdp, chain)
    future = safe_discount(mdp) * critic.values
    centred = (
        rewards - critic.offset if rewards.shape[-1] > 1 else jnp.zeros((1, 1, 1), future.dtype)
    )
    error = growth(2, future.dtype) * (jnp.abs(centred).max() + jnp.abs(future).max())
    return jnp.maximum(
        product_seminorm(rewards, sources),
        product_seminorm(centred + future, [None, None, arrivals], error),
    )


def policy_constant(mdp: ConfMDP, chain: Chain) -> Float[Array, ""]:
    """Bounds L_π, the Lipschitz constant of the chain's policy."""
    actions = chain.policy.shape[1]
    error = growth(depth(actions) + 4, chain.policy.dtype)
    return _row_constant(
        mdp.state_metric, action_metric(mdp, actions), chain.policy[:, None], error, axis=0
    )


def config_constant(mdp: ConfMDP, chain: Chain) -> Float[Array, ""]:
    """Bounds L_p, the Lipschitz constant of the chain's configuration."""
    error = growth(depth(weights(chain.config).shape[-1]) + 4, chain.policy.dtype)
    states, actions = mdp.state_metric, action_metric(mdp, chain.policy.shape[1])
    return jnp.maximum(
        _row_constant(states, states, chain.config, error, axis=0),
        _row_constant(actions, states, chain.config, error, axis=1),
    )


def kernel_constant(mdp: ConfMDP, chain: Chain) -> Float[Array, ""]:
    """Bounds ℓ, the Lipschitz constant of the chain's state kernel."""
    error = growth(chain.entry_roundings() + chain.policy.shape[1], chain.policy.dtype)
    return _row_constant(mdp.state_metric, mdp.state_metric, chain.kernel(), error, axis=0)


def _row_constant(domain: Metric, target: Metric, rows: Config, error: Array, axis: int) -> Array:
    """Bounds the Lipschitz constant in W of distributions on `target`, along one axis."""
    return steepest(RowSlopes(domain, target, support(rows), weights(rows), error, axis))

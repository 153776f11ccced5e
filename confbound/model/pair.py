"""A policy with a configuration, and the checks that it fits a problem."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound._arrays import as_array, cast_floats, concrete, float_dtype, pinned
from confbound._distributions import are_distributions, check_rows, locate
from confbound.model import mdp as mdps
from confbound.model.config import Config, Sparse, weights, with_weights
from confbound.model.mdp import AXES, ConfMDP


class Pair(eqx.Module):
    """A policy `[S, A]` and a configuration, which is `[S, A, S]` or `Sparse`.

    It checks nothing: the functions that take it do.
    """

    policy: Float[Array, "S A"]
    config: Config


def as_arrays(pair: Pair, name: str) -> Pair:
    if not isinstance(pair, Pair):
        raise ValueError(f"{name} must be a Pair(policy, config), not {type(pair).__name__}.")
    policy, config = as_array(f"{name}.policy", pair.policy), pair.config
    if not isinstance(config, Sparse):
        return Pair(policy, as_array(f"{name}.config", config))
    next_state = config.next_state
    if isinstance(next_state, np.ndarray) and next_state.dtype.kind in "iu":
        # Narrowing to int32 could wrap a bad index into range.
        next_state = next_state.astype(np.int64, copy=False).clip(-(2**31), 2**31 - 1)
    next_state = as_array(f"{name}.config.next_state", next_state)
    if not jnp.issubdtype(next_state.dtype, jnp.integer):
        raise ValueError(f"{name}.config.next_state must be integers, not {next_state.dtype}.")
    probability = as_array(f"{name}.config.probability", config.probability)
    return Pair(policy, Sparse(next_state, probability))


def conform(mdp: ConfMDP, pair: Pair, name: str = "pair") -> tuple[ConfMDP, Pair]:
    """Checks the shapes, which are known even when traced, and casts to one float dtype."""
    if not isinstance(mdp, ConfMDP):
        raise ValueError(f"mdp must be a ConfMDP, not {type(mdp).__name__}.")
    pair = as_arrays(pair, name)
    policy, config = pair.policy, pair.config
    states, actions = len(mdp.initial), mdps.check_shapes(mdp)
    if actions is None and policy.ndim == 2:
        actions = max(1, policy.shape[1])
    if policy.shape != (states, actions):
        hint = " For a batch, use certify_batch or jax.vmap." if policy.ndim == 3 else ""
        raise ValueError(
            f"{name}.policy must have shape [S, A] = ({states}, {actions or 'A'}), "
            f"not {policy.shape}.{hint}"
        )
    shape = weights(config).shape
    if isinstance(config, Sparse):
        if shape != config.next_state.shape or shape[:-1] != policy.shape or 0 in shape:
            raise ValueError(
                f"{name}.config must hold two arrays [S, A, K] = ({states}, {actions}, K), but "
                f"next_state is {config.next_state.shape} and probability is {shape}."
            )
    elif shape != (states, actions, states):
        raise ValueError(
            f"{name}.config must have shape [S, A, S] = {(states, actions, states)}, not {shape}."
        )
    dtype = float_dtype(mdp.initial, policy, weights(config))
    with jax.ensure_compile_time_eval():
        pair = Pair(policy.astype(dtype), with_weights(config, weights(config).astype(dtype)))
        return (mdp if mdp.initial.dtype == dtype else _widened(mdp, dtype)), pair


def _widened(mdp: ConfMDP, dtype: np.dtype) -> ConfMDP:
    """Metrics and reward functions keep their own dtype, and are cast where they are used."""

    def arrays(mdp: ConfMDP) -> list:
        return [mdp.discount, mdp.initial] + ([] if callable(mdp.reward) else [mdp.reward])

    return eqx.tree_at(arrays, mdp, cast_floats(arrays(mdp), dtype))


def is_valid(mdp: ConfMDP, pair: Pair) -> Bool[Array, ""]:
    """Whether both the problem and the pair pass `check_values`, for traced input."""
    policy = pinned(pair.policy)
    valid = are_distributions(policy).all() & respects_available(mdp, policy)
    return valid & mdps.is_valid(mdp) & config_is_valid(mdp, pair.config)


def config_is_valid(mdp: ConfMDP, config: Config) -> Bool[Array, ""]:
    config = pinned(config)
    valid = are_distributions(weights(config)).all()
    if isinstance(config, Sparse):
        lowest, highest = config.next_state.min(), config.next_state.max()
        valid &= (
            (lowest >= 0) & (highest.astype(int) < len(mdp.initial)) & (highest.astype(int) >= 0)
        )
    if callable(mdp.reward):
        valid &= jnp.isfinite(mdps.raw_rewards(mdp, config)).all()
    return valid


def respects_available(mdp: ConfMDP, policy: Float[Array, "S A"]) -> Bool[Array, ""]:
    return jnp.array(True) if mdp.available is None else (mdp.available | (policy <= 0)).all()


def check_values(mdp: ConfMDP, pair: Pair, name: str = "pair") -> None:
    """Raises, naming the state and action, for whatever is concrete and invalid."""
    mdps.check_values(mdp)
    policy, config = concrete(pair.policy), pair.config
    check_rows(f"{name}.policy", pair.policy, AXES[:2])
    available = None if mdp.available is None else concrete(mdp.available)
    if policy is not None and available is not None and (bad := ~available & (policy > 0)).any():
        index, place = locate(bad, AXES[:2])
        raise ValueError(f"{name}.policy is {policy[index]:g}{place}, which is not available.")
    axes = AXES
    if isinstance(config, Sparse):
        axes, states = (*AXES[:2], "slot"), len(mdp.initial)
        next_state = concrete(config.next_state)
        if next_state is not None and (bad := (next_state < 0) | (next_state >= states)).any():
            index, place = locate(bad, axes)
            raise ValueError(
                f"{name}.config.next_state is {next_state[index]}{place}, out of range: "
                f"the states are 0 to {states - 1}."
            )
    check_rows(f"{name}.config", weights(config), axes)
    if callable(mdp.reward) and all(leaf.ndim == 3 for leaf in jax.tree.leaves(config)):
        with jax.ensure_compile_time_eval():
            mdps.check_finite_rewards(mdps.raw_rewards(mdp, config), axes)

"""Dense and sparse configurations. Every operator here also takes signed weights."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from confbound._chunks import refuse_large
from confbound._rounding import FULL

# On a CPU, one fused pass for each slot beats a gather followed by a reduction, up to a point.
_MAX_UNROLLED_SLOTS = 32
_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Sparse(eqx.Module):
    """A configuration with at most K successors for each state and action.

    A row may name a successor more than once; the probabilities add up. Pad short rows with any
    state at probability 0.
    """

    next_state: Int[Array, "S A K"]
    probability: Float[Array, "S A K"]


Config = Float[Array, "S A S"] | Sparse


def weights(config: Config) -> Float[Array, "S A K"]:
    return config.probability if isinstance(config, Sparse) else config


def with_weights(config: Config, new: Float[Array, "S A K"]) -> Config:
    return Sparse(config.next_state, new) if isinstance(config, Sparse) else new


def support(config: Config) -> Int[Array, "S A K"] | None:
    return config.next_state if isinstance(config, Sparse) else None


def successors(config: Config) -> Int[Array, "#S #A K"]:
    """The next state that each weight belongs to."""
    if isinstance(config, Sparse):
        return config.next_state
    return jnp.arange(config.shape[-1])[None, None, :]


def backup(config: Config, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Σ_s' p(s'|s,a) f(s')."""
    if not isinstance(config, Sparse):
        return jnp.matmul(config, values, precision=FULL)
    slots = config.next_state.shape[-1]
    if slots > _MAX_UNROLLED_SLOTS:
        return (config.probability * values.at[config.next_state].get(**_IN_BOUNDS)).sum(-1)
    terms = [
        config.probability[..., k] * values.at[config.next_state[..., k]].get(**_IN_BOUNDS)
        for k in range(slots)
    ]
    return sum(terms[1:], terms[0])


def push(config: Config, mass: Float[Array, "S A"]) -> Float[Array, " S"]:
    """Σ_{s,a} m(s,a) p(s'|s,a). A batch of measures makes this one matrix product."""
    if not isinstance(config, Sparse):
        return jnp.matmul(mass.ravel(), config.reshape(mass.size, -1), precision=FULL)
    arriving = mass[..., None] * config.probability
    return jnp.zeros(len(mass), arriving.dtype).at[config.next_state].add(arriving, **_IN_BOUNDS)


def average(config: Config, policy: Float[Array, "S A"]) -> Config:
    """The state kernel Σ_a π(a|s) p(s'|s,a), as a configuration with one action."""
    weighted = policy[..., None] * weights(config)
    if isinstance(config, Sparse):
        return Sparse(*(x.reshape(len(policy), 1, -1) for x in (config.next_state, weighted)))
    return weighted.sum(1, keepdims=True)


def dense(config: Config) -> Float[Array, "S A S"]:
    if not isinstance(config, Sparse):
        return config
    states, actions, _ = config.next_state.shape
    refuse_large(
        "A dense copy of this configuration",
        "Give the current and the candidate configuration both as Sparse.",
        elements=states * actions * states,
    )
    where = jnp.arange(states)[:, None, None], jnp.arange(actions)[:, None], config.next_state
    table = jnp.zeros((states, actions, states), config.probability.dtype)
    return table.at[where].add(config.probability)


def align(new: Config, old: Config) -> tuple[Config, Config]:
    """Both configurations on one support, so that their weights can be subtracted."""
    if not (isinstance(new, Sparse) and isinstance(old, Sparse)):
        return dense(new), dense(old)
    # Slots that name the same successor cancel, which keeps the error as small as the change.
    shared, own = jnp.zeros_like(new.probability), old.probability
    if new.next_state.shape == old.next_state.shape:
        same = new.next_state == old.next_state
        shared, own = jnp.where(same, own, 0), jnp.where(same, 0, own)
    both = jnp.concatenate([new.next_state, old.next_state], -1)
    return (
        Sparse(both, jnp.concatenate([new.probability, jnp.zeros_like(own)], -1)),
        Sparse(both, jnp.concatenate([shared, own], -1)),
    )


def row_terms(config: Config) -> Array | int:
    """The most non-zero terms in one sum of `backup`. Adding zeros is exact."""
    if isinstance(config, Sparse):
        return config.next_state.shape[-1]
    return (config != 0).sum(-1, dtype=config.dtype).max()


def column_terms(config: Config) -> Array:
    """The most non-zero terms in one sum of `push`."""
    if isinstance(config, Sparse):
        counts = jnp.zeros(len(config.next_state), "int32")
        used = (config.probability != 0).astype("int32")
        return counts.at[config.next_state].add(used, **_IN_BOUNDS).max()
    return push((config != 0).astype(config.dtype), jnp.ones(config.shape[:2], config.dtype)).max()

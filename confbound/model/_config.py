"""Dense and sparse configurations. Every operator here also takes signed weights."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from confbound.numerics import FULL, peak, pinned, refuse_large, select, total

# On a CPU, one fused pass for each slot beats a gather followed by a reduction, up to a point.
_MAX_UNROLLED_SLOTS = 32
_SCATTER_BLOCK = 2**16
# A bad index has made the result invalid already, and only has to be harmless.
_CLIP = {"mode": "clip", "wrap_negative_indices": False}


class Sparse(eqx.Module):
    """A configuration with at most K successors for each state and action.

    A row may name a successor more than once; the probabilities add up. Pad short rows with any
    state at probability 0.

    Attributes:
        next_state: Where each outcome leads, as integers `[S, A, K]`.
        probability: How likely it is `[S, A, K]`.
        reward: What it pays, on top of the problem's reward. So two outcomes may share a successor
            and pay differently, and a configuration may change what is paid.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> swap = cb.Sparse(next_state=[[[1]], [[0]]], probability=[[[1.0]], [[1.0]]])
        >>> round(float(cb.evaluate(mdp, cb.Pair([0, 0], swap)).expected_return), 4)
        0.6667
    """

    next_state: Int[Array, "S A K"]
    probability: Float[Array, "S A K"]
    reward: Float[Array, "S A K"] | None = None


Config = Float[Array, "S A S"] | Sparse


def weights(config: Config) -> Float[Array, "S A K"]:
    return config.probability if isinstance(config, Sparse) else config


def with_weights(config: Config, new: Float[Array, "S A K"]) -> Config:
    return on_support(support(config), new, outcome_rewards(config))


def on_support(
    next_state: Int[Array, "S A K"] | None,
    weights: Float[Array, "S A K"],
    reward: Float[Array, "S A K"] | None = None,
) -> Config:
    return weights if next_state is None else Sparse(next_state, weights, reward)


def outcome_rewards(config: Config) -> Float[Array, "S A K"] | None:
    return config.reward if isinstance(config, Sparse) else None


def without_rewards(config: Config) -> Config:
    return on_support(support(config), weights(config))


def as_sparse(config: Config, *, paid: bool = False) -> Sparse:
    """The same, with a slot for each weight. If `paid`, with rewards too, be they zeros."""
    rows = weights(config)
    reward = outcome_rewards(config)
    if paid and reward is None:
        reward = jnp.zeros_like(rows)
    return Sparse(jnp.broadcast_to(successors(config), rows.shape), rows, reward)


def support(config: Config) -> Int[Array, "S A K"] | None:
    return config.next_state if isinstance(config, Sparse) else None


def successors(config: Config) -> Int[Array, "#S #A K"]:
    """The next state that each weight belongs to."""
    if isinstance(config, Sparse):
        return config.next_state
    return jnp.arange(config.shape[-1])[None, None, :]


@jax.jit
def backup(config: Config, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Σ_s' p(s'|s,a) f(s')."""
    if not isinstance(config, Sparse):
        return jnp.matmul(config, values, precision=FULL)
    slots = config.next_state.shape[-1]
    if slots > _MAX_UNROLLED_SLOTS:
        return (config.probability * values.at[config.next_state].get(**_CLIP)).sum(-1)
    terms = [
        config.probability[..., k] * values.at[config.next_state[..., k]].get(**_CLIP)
        for k in range(slots)
    ]
    return sum(terms[1:], terms[0])


@jax.jit
def push(config: Config, mass: Float[Array, "S A"]) -> Float[Array, " S"]:
    """Σ_{s,a} m(s,a) p(s'|s,a). A batch of measures makes this one matrix product."""
    if not isinstance(config, Sparse):
        return jnp.matmul(mass.ravel(), config.reshape(mass.size, -1), precision=FULL)
    return _scatter(config, mass, lambda probability, mass: probability * mass)


def _scatter(config: Sparse, mass: Array, amount: Callable[[Array, Array], Array]) -> Array:
    """Adds up `amount(probability, mass)` by successor."""
    slots, count = config.next_state.shape[-1], mass.size
    rows = (
        config.next_state.reshape(count, slots),
        config.probability.reshape(count, slots),
        mass.reshape(count, 1),
    )

    def add(totals: Array, rows: tuple[Array, Array, Array]) -> Array:
        return totals.at[rows[0]].add(amount(*rows[1:]), **_CLIP)

    def in_blocks(totals: Array, rows: tuple[Array, Array, Array]) -> Array:
        """On a CPU a scatter first copies its operands: blocks keep the copies in the cache."""
        whole = count - count % (2 * size)
        blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, 2, size, x.shape[-1]), rows)

        # A scatter runs on one core, but two that are independent run side by side.
        def lane(side: int) -> Array:
            def step(totals: Array, block: Any) -> tuple[Array, None]:
                return add(totals, jax.tree.map(lambda x: x[side], block)), None

            return jax.lax.scan(step, totals, blocks)[0]

        return add(lane(0) + lane(1), jax.tree.map(lambda x: x[whole:], rows))

    totals = jnp.zeros(len(mass), mass.dtype)
    largest = max(1, _SCATTER_BLOCK // slots)
    if count < 8 * largest:
        return add(totals, rows)
    # A block size that divides the rows spares copying them.
    size = min(range(-(-largest // 2), largest + 1), key=lambda size: count % (2 * size))
    return jax.lax.platform_dependent(totals, rows, cpu=in_blocks, default=add)


def average(config: Config, policy: Float[Array, "S A"]) -> Config:
    """The state kernel Σ_a π(a|s) p(s'|s,a), as a configuration with one action."""
    weighted = policy[..., None] * weights(config)
    if isinstance(config, Sparse):
        return Sparse(*(x.reshape(len(policy), 1, -1) for x in (config.next_state, weighted)))
    return weighted.sum(1, keepdims=True)


def dense(config: Config) -> Float[Array, "S A S"]:
    """The probabilities alone: a table has no room for rewards on outcomes."""
    if not isinstance(config, Sparse):
        return config
    states, actions, _ = config.next_state.shape
    refuse_large(
        "A dense copy of this configuration",
        "Give every configuration as Sparse.",
        elements=states * actions * states,
    )
    where = jnp.arange(states)[:, None, None], jnp.arange(actions)[:, None], config.next_state
    table = jnp.zeros((states, actions, states), config.probability.dtype)
    return table.at[where].add(config.probability)


def align(new: Config, old: Config) -> tuple[Config, Config]:
    """Both configurations on one support, so that their weights can be subtracted.

    If either has rewards on outcomes, both get them. They differ only in slots that cancel.
    """
    if not (isinstance(new, Sparse) or isinstance(old, Sparse)):
        return new, old
    # Making the sparse one dense would round the sums of repeated successors.
    paid = outcome_rewards(new) is not None or outcome_rewards(old) is not None
    new, old = (as_sparse(x, paid=paid) for x in (new, old))
    # Slots that name the same successor cancel, which keeps the error as small as the change.
    shared, own = _emptied(new), old
    if new.next_state.shape == old.next_state.shape:
        same = new.next_state == old.next_state
        shared = select(same, old, shared)
        own = select(same, _emptied(old), old)
    return side_by_side(new, _emptied(old)), side_by_side(shared, own)


def side_by_side(*configs: Sparse) -> Sparse:
    """The slots of all of them, in one row."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *configs)


def _emptied(config: Sparse) -> Sparse:
    return Sparse(config.next_state, jnp.zeros_like(config.probability), config.reward)


def row_terms(config: Config) -> Array | int:
    """The most non-zero terms in one sum of `backup`. Adding zeros is exact."""
    if isinstance(config, Sparse):
        return config.next_state.shape[-1]
    return peak(total(_indicator(config)))


def column_terms(config: Config) -> Array:
    """The most non-zero terms in one sum of `push`."""
    if isinstance(config, Sparse):
        ones = jnp.ones(config.next_state.shape[:2], "int32")
        counts = _scatter(config, ones, lambda probability, one: (probability != 0) * one)
        return peak(counts.astype(config.probability.dtype))
    # Apart, the sum over actions is short enough to store no terms.
    return peak(pinned(_indicator(config).sum(1)).sum(0))


def _indicator(config: Array) -> Array:
    """1 for each non-zero weight. Counting in floats is exact here, and faster on a CPU."""
    return (config != 0).astype(config.dtype)

"""Dense and sparse configurations, and the linear operators that apply them.

A configuration is the transition kernel p(s'|s,a). It is a table `[S, A, S]`, or a `Sparse` with K
slots for each state and action, each of which holds one outcome. The rest of the library reaches
either kind through the functions here. They also take signed weights, so they apply to the
difference of two configurations as well.
"""

import math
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


class Packed(eqx.Module):
    """A configuration with little padding, which `backup` and `push` can take in its place.

    Each row is cut into as many pieces of k slots as its transitions need.

    Attributes:
        row: For each piece, its state s and action a as the number sA + a.
        shape: The numbers of states and of actions.
    """

    row: Int[Array, " pieces"]
    next_state: Int[Array, "pieces k"]
    probability: Float[Array, "pieces k"]
    shape: tuple[int, ...] = eqx.field(static=True)

    def average(self, policy: Float[Array, "S A"]) -> "Packed":
        """Returns the transitions of the state kernel, as those of a single action."""
        states, actions = self.shape
        chances = self.probability * policy.ravel().at[self.row].get(**_CLIP)[:, None]
        return Packed(self.row // actions, self.next_state, chances, (states, 1))


def weights(config: Config) -> Float[Array, "S A K"]:
    """Returns the probability in each slot. A dense table has a slot for every next state."""
    return config.probability if isinstance(config, Sparse) else config


def with_weights(config: Config, new: Float[Array, "S A K"]) -> Config:
    """Returns the configuration with other weights in the same slots."""
    return on_support(support(config), new, outcome_rewards(config))


def on_support(
    next_state: Int[Array, "S A K"] | None,
    weights: Float[Array, "S A K"],
    reward: Float[Array, "S A K"] | None = None,
) -> Config:
    """Builds a `Sparse` on these successors, or a dense table if `next_state` is None."""
    return weights if next_state is None else Sparse(next_state, weights, reward)


def outcome_rewards(config: Config) -> Float[Array, "S A K"] | None:
    """Returns the rewards that the configuration itself pays, or None if it has none."""
    return config.reward if isinstance(config, Sparse) else None


def without_rewards(config: Config) -> Config:
    """Returns the configuration without any rewards of its own."""
    return on_support(support(config), weights(config))


def as_sparse(config: Config, *, paid: bool = False) -> Sparse:
    """Converts to a `Sparse` with the same slots. If `paid`, missing rewards become zeros."""
    rows = weights(config)
    reward = outcome_rewards(config)
    if paid and reward is None:
        reward = jnp.zeros_like(rows)
    return Sparse(jnp.broadcast_to(successors(config), rows.shape), rows, reward)


def support(config: Config) -> Int[Array, "S A K"] | None:
    """Returns the successors of a `Sparse`, or None for a dense table."""
    return config.next_state if isinstance(config, Sparse) else None


def successors(config: Config) -> Int[Array, "#S #A K"]:
    """Returns the next state of each slot, in a shape that broadcasts with the weights."""
    if isinstance(config, Sparse):
        return config.next_state
    return jnp.arange(config.shape[-1])[None, None, :]


@jax.jit
def backup(config: Config | Packed, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """Computes the expected next value Σ_s' p(s'|s,a) f(s') of each state and action."""
    if isinstance(config, Packed):
        terms = backup(Sparse(config.next_state, config.probability), values)
        sums = jnp.zeros(math.prod(config.shape), terms.dtype)
        return sums.at[config.row].add(terms, **_CLIP).reshape(config.shape)
    if not isinstance(config, Sparse):
        return jnp.matmul(config, values, precision=FULL)
    slots = config.next_state.shape[-1]
    if slots > _MAX_UNROLLED_SLOTS:
        # A long row is cut into equal pieces, each of which is short enough to unroll.
        width = max(k for k in range(1, _MAX_UNROLLED_SLOTS // 2) if slots % k == 0)
        cut = (*config.next_state.shape[:-1], slots // width, width)
        pieces = Sparse(config.next_state.reshape(cut), config.probability.reshape(cut))
        return pinned(backup(pieces, values)).sum(-1)
    terms = [
        config.probability[..., k] * values.at[config.next_state[..., k]].get(**_CLIP)
        for k in range(slots)
    ]
    return sum(terms[1:], terms[0])


@jax.jit
def push(config: Config | Packed, mass: Float[Array, "S A"]) -> Float[Array, " S"]:
    """Moves a measure on states and actions one step forward: Σ_{s,a} m(s,a) p(s'|s,a).

    Under `vmap`, a batch of measures makes this one matrix product.
    """
    if isinstance(config, Packed):
        pieces = Sparse(config.next_state, config.probability)
        return _scatter(pieces, mass.ravel().at[config.row].get(**_CLIP), len(mass), jnp.multiply)
    if not isinstance(config, Sparse):
        return jnp.matmul(mass.ravel(), config.reshape(mass.size, -1), precision=FULL)
    return _scatter(config, mass, len(mass), jnp.multiply)


def _scatter(
    config: Sparse, mass: Array, states: int, amount: Callable[[Array, Array], Array]
) -> Array:
    """Adds up `amount(probability, mass)` over all slots, by successor. Each row has one mass."""
    slots, count = config.next_state.shape[-1], mass.size
    rows = (
        config.next_state.reshape(count, slots),
        config.probability.reshape(count, slots),
        mass.reshape(count, 1),
    )

    def add(totals: Array, rows: tuple[Array, Array, Array]) -> Array:
        return totals.at[rows[0]].add(amount(*rows[1:]), **_CLIP)

    def in_blocks(totals: Array, rows: tuple[Array, Array, Array]) -> Array:
        """Scatters block by block, so that the copies which a CPU makes stay in its cache."""
        whole = count - count % (2 * size)
        blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, 2, size, x.shape[-1]), rows)

        # A scatter runs on one core, but two that are independent run side by side.
        def lane(side: int) -> Array:
            def step(totals: Array, block: Any) -> tuple[Array, None]:
                return add(totals, jax.tree.map(lambda x: x[side], block)), None

            return jax.lax.scan(step, totals, blocks)[0]

        return add(lane(0) + lane(1), jax.tree.map(lambda x: x[whole:], rows))

    totals = jnp.zeros(states, mass.dtype)
    largest = max(1, _SCATTER_BLOCK // slots)
    # `largest` is the most rows in one block. A table of only a few blocks is scattered at once.
    if count < 8 * largest:
        return add(totals, rows)
    # A block size that divides the rows spares copying them.
    size = min(range(-(-largest // 2), largest + 1), key=lambda size: count % (2 * size))
    return jax.lax.platform_dependent(totals, rows, cpu=in_blocks, default=add)


def average(config: Config, policy: Float[Array, "S A"]) -> Config:
    """Returns the state kernel Σ_a π(a|s) p(s'|s,a), as a configuration with one action."""
    weighted = policy[..., None] * weights(config)
    if isinstance(config, Sparse):
        return Sparse(*(x.reshape(len(policy), 1, -1) for x in (config.next_state, weighted)))
    return weighted.sum(1, keepdims=True)


def dense(config: Config) -> Float[Array, "S A S"]:
    """Converts to a table `[S, A, S]`, which has no room for rewards on outcomes."""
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
    """Puts both configurations in the same slots, so that their weights can be subtracted.

    Unless both are dense, the results are `Sparse` with the slots of both. If either has rewards on
    outcomes, both get them, and they differ only in slots that the two configurations share.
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
    # The first half of a row has the new slots, and the second half the old ones. An old weight
    # moves to the first half (`shared`) if its slot matches, and else stays in the second (`own`).
    return side_by_side(new, _emptied(old)), side_by_side(shared, own)


def side_by_side(*configs: Sparse) -> Sparse:
    """Joins the slots of several configurations into longer rows."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *configs)


def _emptied(config: Sparse) -> Sparse:
    """Returns the same slots with probability 0."""
    return Sparse(config.next_state, jnp.zeros_like(config.probability), config.reward)


def row_terms(config: Config) -> Array | int:
    """Counts the most non-zero terms in one sum of `backup`, since adding zeros is exact."""
    if isinstance(config, Sparse):
        return config.next_state.shape[-1]
    return peak(total(_indicator(config)))


def column_terms(config: Config) -> Array:
    """Counts the most non-zero terms in one sum of `push`."""
    if isinstance(config, Sparse):
        ones = jnp.ones(config.next_state.shape[:2], "int32")
        counts = _scatter(
            config, ones, len(ones), lambda probability, one: (probability != 0) * one
        )
        return peak(counts.astype(config.probability.dtype))
    # Taken on its own, the sum over actions is short enough for XLA to store no terms.
    return peak(pinned(_indicator(config).sum(1)).sum(0))


def _indicator(config: Array) -> Array:
    """Gives 1 for each non-zero weight. Counting in floats is exact here, and faster on a CPU."""
    return (config != 0).astype(config.dtype)

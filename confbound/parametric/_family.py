"""A pair that depends on θ, as affine forms on one part of the box.

Tables are transposed here, to `[K, A, S]` and `[A, S]`, so values by state broadcast with them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from confbound import model
from confbound.model import ConfMDP, Pair
from confbound.numerics import (
    NEGATIVE_EPSILONS,
    SUM_TOLERANCE,
    Interval,
    finite_or_zero,
    is_positive,
    narrowing,
    pinned,
)
from confbound.parametric._affine import Affine
from confbound.parametric._functions import Box, Enclosed, Point, Traced, centre_of, is_enclosed

Family = Callable[[PyTree], Pair]

# The check of a row's sum has roundings of its own, so a little more than its tolerance may pass.
_TOLERANCE = 2 * SUM_TOLERANCE


class Doubt(NamedTuple):
    """How far a row of probabilities may be from a distribution, and where on a part.

    Attributes:
        size: It is positive if that may be more than the tolerance.
        suspect: The corner of the part at which it is likeliest.
    """

    size: Float[Array, "*batch"]
    suspect: Float[Array, "*batch n"]

    def largest(self) -> "Doubt":
        """Picks the largest of several doubts, which are stacked."""
        return jax.tree.map(lambda x: x[self.size.argmax()], self)


class Rows(NamedTuple):
    """Rows of probabilities, along the first axis.

    Attributes:
        weights: Their entries, before they are normalised.
        scale: One over the sum of each row, at every θ at which the row is a distribution.
        possible: The entries that may be positive somewhere on the part.
        steepness: For each parameter, how far an entry can move along it.
    """

    weights: Affine
    scale: Affine
    possible: Bool[Array, "K *rows"]
    steepness: Float[Array, "n K *rows"]

    def mean(self, values: Affine) -> Affine:
        """Encloses the expectation of the values under each row.

        A row sums to 1, so any level may be taken out of its values and added back. The doubt in a
        weight then multiplies only a value's distance from that level. So the level is put among
        the values whose weights are most in doubt, and a barrier makes both uses see one number.
        """
        doubts = self.weights.radius
        level = finite_or_zero((doubts * values.centre).sum(0) / doubts.sum(0))
        level = Affine.constant(pinned(level))
        return self.weights.dot(values - level) * self.scale + level

    def at(self, corner: Float[Array, "n S"]) -> Float[Array, "K *rows"]:
        """Returns distributions that are about the rows at one u for each state, without proof."""
        centre, slopes = self.weights.centre, self.weights.slopes
        if len(slopes):
            centre += (jnp.expand_dims(corner, range(1, centre.ndim)) * slopes).sum(0)
        rows = jnp.maximum(centre, 0)
        return finite_or_zero(rows / rows.sum(0))


class EnclosedPair(NamedTuple):
    """A problem and a pair on one part.

    Attributes:
        allowed: The actions that a policy may use.
        support: The successors `[S, A, K]` of a sparse configuration, or None for a dense one.
        reward: All that each slot pays.
        is_enclosed: False if something may jump on the part, or the successors may change.
    """

    mdp: ConfMDP
    discount: Affine
    initial: Rows
    policy: Rows
    allowed: Bool[Array, "A S"]
    outcomes: Rows
    support: Int[Array, "S A K"] | None
    reward: Affine
    reward_steepness: Float[Array, "n K A S"]
    is_enclosed: Bool[Array, ""]
    doubt: Doubt

    @property
    def parameters(self) -> int:
        return len(self.doubt.suspect)

    def most_paid(self, by_action: bool) -> Float[Array, "#A S"]:
        """Bounds the reward of one step from above, for each action or else for any."""
        most = jnp.broadcast_to(self.reward.upper.max(0), self.allowed.shape)
        return most if by_action else most.max(0, keepdims=True)

    def step(self, values: Affine, reward: Affine | None) -> Affine:
        """Encloses r + γ(w(s') - w(s)) in each slot. The difference keeps the terms small."""
        support = self.support
        ahead = values.moved(
            lambda x: x[:, None, None] if support is None else x.at[support.T].get(mode="clip")
        )
        change = self.discount * (ahead - values)
        return change if reward is None else change + reward

    def residual(self, values: Affine, reward: Affine | None, by_action: bool) -> Affine:
        """Encloses r + γPw - w for each action `[A, S]`, or else under the policy `[1, S]`."""
        lost = (Affine.constant(jnp.ones_like(self.discount.centre)) - self.discount) * values
        each = self.outcomes.mean(self.step(values, reward)) - lost
        return each if by_action else self.policy.mean(each).moved(lambda x: x[None])


def traced_family(mdp: ConfMDP, family: Family, box: Box, name: str) -> tuple[ConfMDP, Traced]:
    """Checks the shapes of a family's pairs, and traces it with terminal states made absorbing."""
    if not callable(family):
        raise ValueError(f"{name} must be a function of θ, not {type(family).__name__}.")
    if not isinstance(mdp, ConfMDP):
        raise ValueError(f"mdp must be a ConfMDP, not {type(mdp).__name__}.")
    if mdp.average:
        raise ValueError(
            "A box of parameters needs a discount, or episodes that end. The average reward can "
            "jump as θ moves. Use a discount near 1."
        )

    def checked(theta: PyTree) -> Pair:
        pair = model.as_arrays(family(theta), f"{name}(θ)", mdp)
        # This checks the shapes. Its casts are left out of the result, since they read the bits.
        jax.eval_shape(lambda pair: model.conform(mdp, pair, f"{name}(θ)")[1], pair)
        return model.absorbing(mdp, pair)

    traced = Traced(checked, box)
    return model.with_dtype(mdp, box.ends.lower.dtype), traced


def enclosed_pair(mdp: ConfMDP, family: Traced, part: Interval) -> EnclosedPair:
    """Encloses a family on a part."""
    pair = family.on(part)[0]
    config: Any = pair.config
    dtype = part.lower.dtype
    is_sparse = not isinstance(config, Enclosed)
    chances: Enclosed = config.probability if is_sparse else config
    support = config.next_state.values.lower.T if is_sparse else None
    paid: Enclosed | None = config.reward if is_sparse else None

    # A number that was given in float64 may have been rounded on its way into JAX.
    stored = model.storage_error_of(mdp)
    once = jnp.maximum(narrowing(dtype), stored.unmeasured)
    stated = model.raw_rewards(mdp, model.on_support(support, chances.form.centre.T)).T
    error = once * jnp.abs(stated)
    # A table's largest error has been measured, but it may be that of a far larger reward.
    if not callable(mdp.reward):
        error = jnp.minimum(stored.reward, float(jnp.finfo("float32").eps) * jnp.abs(stated))
    reward = Affine.constant(stated, error)
    if paid is not None:
        reward += _widened(paid.form, once)

    policy, outcomes = _rows(pair.policy, once), _rows(chances, once)
    allowed = model.allowed_actions(mdp)
    doubts = [_doubt(x, part) for x in (pair.policy, chances)]
    return EnclosedPair(
        mdp=mdp,
        discount=Affine.constant(model.safe_discount(mdp), stored.discount),
        initial=_rows(Enclosed.constant(mdp.initial, dtype), once),
        policy=policy,
        allowed=jnp.ones_like(policy.possible) if allowed is None else allowed.T,
        outcomes=outcomes,
        support=support,
        reward=reward,
        reward_steepness=reward.slopes if paid is None else paid.steepness,
        is_enclosed=is_enclosed(pair),
        doubt=stacked(doubts).largest(),
    )


def _widened(form: Affine, share: Array) -> Affine:
    """Widens a form by a share of its size."""
    return Affine(form.centre, form.slopes, form.radius + share * form.size)


def _rows(given: Enclosed, once: Array) -> Rows:
    """Encloses rows of probabilities, each of which may have been rounded by a share `once`."""
    weights = _widened(given.form, once)
    # A weight that is a rounding error below 0 counts as 0, which moves it by that much.
    negligible = NEGATIVE_EPSILONS * jnp.finfo(once.dtype).eps
    moved = jnp.where(given.values.lower < 0, negligible, 0)
    weights += Affine.constant(jnp.zeros_like(weights.centre), moved)
    mass = weights.sum()

    # Where a row is a distribution, its mass m is near 1, and within `distance` of a centre c. Then
    # 1/m - (2 - c) = (c - m)/mc + (c - 1)²/c, and the factor pays for dividing by m and c.
    centre = jnp.clip(mass.centre, 1 - _TOLERANCE, 1 + _TOLERANCE)
    distance = jnp.minimum((mass - Affine.constant(centre)).size, 2 * _TOLERANCE)
    error = (1 + 4 * _TOLERANCE) * (distance + (centre - 1) ** 2)
    scale = Affine.constant(jnp.full_like(centre, 2)) - Affine.constant(centre, error)
    possible = is_positive(given.values.upper)
    return Rows(weights, scale, possible, given.steepness)


def _doubt(given: Enclosed, part: Interval) -> Doubt:
    """Finds the entry that may be most negative on a part, or the row whose sum is furthest from 1.

    A sum is in doubt only if it surely strays somewhere, since its radius would put every softmax
    in doubt. No bound relies on any of this, since a bound is about those θ at which the rows are
    distributions.
    """
    form = given.form
    if not len(form.slopes):
        # Rows that do not depend on θ are checked at any point.
        return Doubt(jnp.full((), -jnp.inf, form.centre.dtype), centre_of(part))
    least = jnp.maximum(given.values.lower, form.centre - form.tilt - form.radius)
    excess, drift = form.centre.sum(0) - 1, form.slopes.sum(1)
    strays = jnp.abs(excess) + jnp.maximum(jnp.abs(drift).sum(0) - form.radius.sum(0), 0)

    def worst(fault: Array, direction: Array) -> Doubt:
        place = jnp.unravel_index(fault.argmax(), fault.shape)
        return Doubt(fault[place] - _TOLERANCE, direction[:, *place])

    both = worst(-least, -form.slopes), worst(strays, jnp.where(excess < 0, -drift, drift))
    size, direction = stacked(both).largest()
    return Doubt(size, point_of(part, direction))


def stacked(trees: Sequence[Any]) -> Any:
    """Stacks pytrees of one structure, along a new first axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def point_of(part: Interval, direction: Float[Array, " n"]) -> Point:
    """Returns the corner of a part that lies in a direction, and the middle where that is 0."""
    return jnp.select([direction < 0, direction > 0], list(part), centre_of(part))

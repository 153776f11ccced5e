"""A search for the model in the uncertainty set under which a change does worst.

The method is Frank-Wolfe. The gain is linearised in the transition probabilities, each row moves
towards its cheapest allowed distribution, and a line search picks the step. The problem is not
convex, so the result is an example and no certificate.

Arrays have a leading axis for the two sides of the change: before it, and after.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound import model
from confbound.metrics import Discrete
from confbound.model import ConfMDP, Pair, Sparse, outcome_rewards, weights, with_weights
from confbound.numerics import (
    SUM_TOLERANCE,
    as_limit,
    cast_floats,
    frozen,
    is_traced,
    locate,
    normalise,
    with_slope_of,
)
from confbound.robust._region import (
    Region,
    cheapest,
    has_worlds,
    recentred,
    region_of,
    slot_distances,
)
from confbound.robust._sets import check_rewards, is_rounding
from confbound.robust._uncertainty import AXES, Uncertainty, check_shapes, has_radius, used_rows
from confbound.values import Evaluation, baseline_of, conform_step, evaluate_quietly

Sides = Float[Array, "2 S A K"]

_MAX_TRANSITIONS = 2**23
_STEP_SIZES = 0.5 ** np.arange(12)
# The search ends once a step adds less than this share to the loss.
_TOLERANCE = 1e-5
# A search for a bad world can drive episodes towards any length, and a solve loses as many digits.
_LONGEST_EPISODE = 1e7


class World(NamedTuple):
    """One world that the uncertainty allows, in NumPy's float64.

    Attributes:
        current: Its configuration under the current pair. It is dense, unless outcomes have
            rewards of their own: then it is `Sparse`, and reaches only the states in its slots.
        candidate: Its configuration under the candidate.
        gain: J(candidate) - J(current) in it.
        loss: How much gain each row's error takes away. These add up to the model's gain less
            `gain`, and the largest are the rows that matter most.
    """

    current: Float[np.ndarray, "S A S"] | Sparse
    candidate: Float[np.ndarray, "S A S"] | Sparse
    gain: float
    loss: Float[np.ndarray, "S A"]


def worst_world(
    current: Evaluation, candidate: Pair, *, uncertainty: Uncertainty, max_iterations: int = 50
) -> World:
    """Searches the uncertainty set for the model with the least gain, by Frank-Wolfe.

    The true least gain lies between `certify(...).lower` and this one. So a negative gain shows
    that the change can do harm, while a positive one proves nothing. The search keeps to worlds
    in which episodes end. It does not run under `jit`, and S·A·S may be at most 2²³.

    Args:
        current: The result of `evaluate`, on the model.
        candidate: The pair to judge.
        uncertainty: How wrong the model may be.
        max_iterations: The most steps of the search.

    Returns:
        The world's configurations `.current` and `.candidate`, the `.gain` in it, and `.loss`
        `[S, A]`, which is how much gain each row's error takes away.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
        >>> moves = [[[0.8, 0.2], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]]
        >>> current = cb.evaluate(mdp, cb.Pair([0, 0], moves))
        >>> error = cb.robust.Uncertainty(relative=0.1)
        >>> world = cb.robust.worst_world(current, cb.Pair([1, 0], moves), uncertainty=error)
        >>> world.current[0].round(2).tolist(), round(world.gain, 3)
        ([[0.78, 0.22], [0.44, 0.56]], 0.239)
    """
    max_iterations = as_limit("max_iterations", max_iterations)
    current, candidate = conform_step(current, candidate, "candidate")
    _check(current, candidate, uncertainty)
    with jax.enable_x64():
        space = _space_of(current.mdp, current.pair, candidate, uncertainty, np.dtype(float))
        _check_space(space, uncertainty)
        sources = int(np.count_nonzero(space.region.centre, axis=-1).max())
        start = trial = _at(space, space.region.centre)
        if np.isnan(start.gain):
            raise ValueError("An episode may never end in the allowed world nearest to the model.")
        for _ in range(max_iterations):
            last, trial = trial, _step(space, trial, sources)
            if last.gain - trial.gain <= _TOLERANCE * (start.gain - trial.gain):
                break
        loss = _loss(space, trial.point, trial.outcomes, _at(space, space.rows).outcomes)
        before, after = jax.device_get(space.pairs_at(trial.point))
    return World(before.config, after.config, trial.gain, np.asarray(loss))


def adverse_pairs(
    current: Evaluation, reached: Evaluation, uncertainty: Uncertainty, sign: Array | np.int8
) -> tuple[list[Pair], Bool[Array, ""]]:
    """Returns both pairs in the world that makes sign·Δ least to first order.

    It also returns whether such a world was found.

    The function is pure. The gradient is that of the model's rows, with their errors held still.
    """
    space = _space_of(current.mdp, current.pair, reached.pair, uncertainty, current.v.dtype)
    still, outcomes = frozen((space, _outcomes(current, reached)))
    centre = still.region.centre
    move = _downhill(still, centre, outcomes._replace(worth=sign * outcomes.worth), len(current.v))
    return space.pairs_at(centre + move), ~space.missed.any()


class _Space(NamedTuple):
    """Every world that an uncertainty allows for one change, as rows that vary independently.

    Attributes:
        pairs: The two pairs in the model. They are dense unless outcomes have rewards of their own.
        apart: The rows that have another error after the change.
        missed: The rows for which no distribution was found.
    """

    mdp: ConfMDP
    pairs: Pair
    apart: Bool[Array, "S A"]
    missed: Bool[Array, "S A"]
    region: Region
    distance: Float[Array, "S S"] | None

    @property
    def rows(self) -> Sides:
        return weights(self.pairs.config)

    def world(self, point: Sides) -> Sides:
        """Returns both sides' rows at a point of the search.

        The point's second side counts only for rows that are apart. The others keep the first's
        error.
        """
        kept = point[0] + (self.rows[1] - self.rows[0])
        return jnp.maximum(point.at[1].set(jnp.where(self.apart[..., None], point[1], kept)), 0)

    @jax.jit
    def pairs_at(self, point: Sides) -> list[Pair]:
        """Returns the pairs in the world at `point`, with the gradient of the model's rows."""
        rows = with_slope_of(self.world(point), self.rows)
        pairs = Pair(self.pairs.policy, with_weights(self.pairs.config, rows))
        return [jax.tree.map(lambda x, side=side: x[side], pairs) for side in (0, 1)]


@eqx.filter_jit
def _space_of(
    mdp: ConfMDP, old: Pair, new: Pair, uncertainty: Uncertainty, dtype: np.dtype
) -> _Space:
    """Lays both pairs out in the same slots, and builds the region that each row may be in."""
    is_paid = _is_paid(old, new)
    stored = old.policy.dtype
    old, new, uncertainty = cast_floats((old, new, uncertainty), dtype)

    def laid_out(config: model.Config) -> model.Config:
        return model.as_sparse(config, paid=True) if is_paid else model.dense(config)

    def side(pair: Pair) -> Pair:
        pair = model.absorbing(mdp, pair)
        config = laid_out(pair.config)
        return Pair(normalise(pair.policy), with_weights(config, normalise(weights(config))))

    pairs = _stacked(side(old), side(new))
    before, after = rows = weights(pairs.config)
    # A row on the edge of counting as changed keeps its error, which is allowed either way.
    apart = ~is_rounding((after - before) / 2, after, stored) & (not uncertainty.shared)
    if uncertainty.lower is not None and uncertainty.upper is not None:
        limits = uncertainty.lower, uncertainty.upper
        lower, upper = (weights(laid_out(with_weights(old.config, x))) for x in limits)
        # They describe only the current configuration.
        limits = _stacked((lower, upper), (jnp.zeros_like(lower), jnp.ones_like(upper)))
        uncertainty = eqx.tree_at(lambda x: (x.lower, x.upper), uncertainty, limits)
    others = jnp.stack([jnp.where(apart[..., None], before, after), after])
    region = region_of(rows, others, uncertainty)
    if isinstance(mdp.state_metric, Discrete) and region.wasserstein is not None:
        # Under the discrete metric, W₁ is the total variation, which is solved exactly.
        radii = jax.tree.leaves((region.total_variation, region.wasserstein))
        region = region._replace(total_variation=jnp.stack(radii).min(0), wasserstein=None)
    distance = None if region.wasserstein is None else slot_distances(mdp.state_metric, before)
    missed = jnp.zeros_like(apart)
    if uncertainty.lower is not None:
        region, fault = recentred(region, distance)
        missed = used_rows(mdp) & (fault[0] > 4 * SUM_TOLERANCE)
        region = region._replace(centre=jnp.where(used_rows(mdp)[..., None], region.centre, rows))
    return _Space(mdp, pairs, apart, missed, region, distance)


class _Linearisation(NamedTuple):
    """A pair's return, and the parts of its derivative in the transition probabilities.

    The return is NaN if episodes are endless, or nearly so.

    Attributes:
        visits: The expected discounted uses of each row.
        worth: r(s, a, s') + γ v(s'). Where an episode may never end, v is taken as 0.
    """

    expected_return: Float[Array, "*sides"]
    v: Float[Array, "*sides S"]
    visits: Float[Array, "*sides S A"]
    worth: Float[Array, "*sides S A K"]


@eqx.filter_jit
def _outcomes(before: Evaluation, after: Evaluation) -> _Linearisation:
    """Linearises the returns of both sides, and stacks the results."""

    def outcome(evaluation: Evaluation) -> _Linearisation:
        mdp, pair, v = evaluation.mdp, evaluation.pair, evaluation.v
        clock = baseline_of(evaluation).clock
        is_accurate = clock.valid & ((mdp.discount < 1) | (clock.longest < _LONGEST_EPISODE))
        earned = jnp.where(evaluation.valid & is_accurate, evaluation.expected_return, jnp.nan)
        visits = evaluation.expected_steps * evaluation.occupancy[:, None] * pair.policy
        worth = model.rewards(mdp, pair.config) + mdp.discount * v[model.successors(pair.config)]
        return _Linearisation(earned, v, visits * used_rows(mdp), worth)

    return _stacked(outcome(before), outcome(after))


class _SearchPoint(NamedTuple):
    point: Sides
    outcomes: _Linearisation
    gain: float


def _at(space: _Space, point: Sides) -> _SearchPoint:
    """Evaluates both pairs in the world at `point`."""
    outcomes = _outcomes(*(evaluate_quietly(space.mdp, x) for x in space.pairs_at(point)))
    before, after = outcomes.expected_return.tolist()
    return _SearchPoint(point, outcomes, after - before)


def _step(space: _Space, trial: _SearchPoint, sources: int) -> _SearchPoint:
    """Takes one Frank-Wolfe step, halving it until it helps and then while that helps more."""
    move = np.asarray(_downhill(space, trial.point, trial.outcomes, sources))
    best = trial
    for size in _STEP_SIZES if move.any() else ():
        shorter = _at(space, np.asarray(trial.point) + size * move)
        if shorter.gain < best.gain:
            best = shorter
        elif best is not trial:
            break
    return best


@eqx.filter_jit
def _downhill(space: _Space, point: Sides, outcomes: _Linearisation, sources: int) -> Sides:
    """Returns the move to the allowed point at which the linearised gain is least.

    Rows that cannot lower it stay put.
    """
    before, after = outcomes.visits[..., None] * outcomes.worth
    apart = space.apart[..., None]
    # A row that keeps its error acts on both pairs, through the first side of the point.
    slope = jnp.stack([after * ~apart - before, after * apart])
    move = cheapest(slope, space.region, space.distance, sources) - point
    gains = ((slope * move).sum(-1) < 0) & (jnp.ptp(slope, -1) > 0)
    return move * gains[..., None]


@eqx.filter_jit
def _loss(
    space: _Space, point: Sides, met: _Linearisation, expected: _Linearisation
) -> Float[Array, "S A"]:
    """Splits the model's gain less a world's among the rows, by the simulation lemma.

    Args:
        met: The linearisation in the world, which gives the visits.
        expected: The linearisation in the model, which gives the values.
    """
    world = space.world(point)
    q = (space.rows * expected.worth).sum(-1)
    # This is not 0 at the states from which the model may never end.
    residual = (space.pairs.policy * q).sum(-1) - expected.v
    if space.mdp.average:
        residual -= expected.expected_return[:, None]
    surprise = ((world - space.rows) * expected.worth).sum(-1) + residual[..., None]
    before, after = met.visits * surprise
    return before - after


def _stacked(before: Any, after: Any) -> Any:
    return jax.tree.map(lambda *sides: jnp.stack(sides), before, after)


def _is_paid(*pairs: Pair) -> bool:
    """Returns whether any of the pairs has rewards on outcomes."""
    return any(outcome_rewards(pair.config) is not None for pair in pairs)


def _check(current: Evaluation, candidate: Pair, uncertainty: Uncertainty) -> None:
    """Raises unless the input is concrete, valid, and small enough for a dense search."""
    if is_traced((current, candidate, uncertainty)):
        raise ValueError("worst_world searches in Python, so it cannot run under jit or vmap.")
    states, actions = current.q.shape
    if states * actions * states > _MAX_TRANSITIONS:
        raise ValueError(
            f"The search for the worst world is too large: {states:,} × {actions} × {states:,} "
            f"transitions, and the limit is {_MAX_TRANSITIONS:,}."
        )
    model.check_pair(current.mdp, candidate, "candidate")
    check_shapes(uncertainty, weights(current.pair.config).shape)
    check_rewards(current.mdp, current.pair.config, candidate.config, uncertainty)
    has_worlds(current.mdp, current.pair.config, candidate.config, uncertainty)
    if not _is_paid(current.pair, candidate):
        return
    pairs = (model.absorbing(current.mdp, pair) for pair in (current.pair, candidate))
    before, after = (model.as_sparse(pair.config).next_state for pair in pairs)
    if uncertainty.wasserstein is not None or not np.array_equal(before, after):
        raise ValueError(
            "With Sparse.reward, the search moves probability between slots. So both pairs must "
            "have the same next_state, and the error cannot be a Wasserstein radius."
        )


def _check_space(space: _Space, uncertainty: Uncertainty) -> None:
    """Raises if the uncertainty does not describe a changed row, or leaves a row empty."""
    apart, missed = jax.device_get((space.apart, space.missed))
    if apart.any() and not has_radius(uncertainty):
        raise ValueError(
            f"The candidate changes the configuration{locate(apart, AXES[:2])[1]}, but lower and "
            "upper describe only the current one. If a changed row keeps its error, say "
            "shared=True."
        )
    if missed.any():
        raise ValueError(
            f"No row was found{locate(missed, AXES[:2])[1]} that is in all of the sets, and that "
            "remains a distribution if the candidate keeps its error. Widen the limits or radii."
        )

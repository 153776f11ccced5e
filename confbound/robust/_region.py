"""The distributions that each row of a world may be, and whether there are any."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound.metrics import MAX_TABLE_POINTS, Metric
from confbound.model import Config, ConfMDP, successors, weights
from confbound.numerics import FULL, SUM_TOLERANCE, is_traced, locate, normalise
from confbound.robust._sets import same_layout, same_slots
from confbound.robust._uncertainty import Uncertainty, check_limits, used_rows

Rows = Float[Array, "*rows K"]
PerRow = Float[Array, "*rows"]
Distances = Float[Array, "*#rows K K"]


class Region(NamedTuple):
    """A row lies between its limits, and within both radii of its centre.

    Attributes:
        elsewhere: By how much, in all, a row may exceed its upper limits.
        cap: What no probability exceeds, even so.
        total_variation, wasserstein: None if there is no such radius.
    """

    centre: Rows
    lower: Rows
    upper: Rows
    cap: Rows
    elsewhere: PerRow
    total_variation: PerRow | None
    wasserstein: PerRow | None


def region_of(model: Rows, other: Rows, uncertainty: Uncertainty, slack: float = 0.0) -> Region:
    """Around the model, for an error that must leave the `other` row a distribution too.

    Args:
        slack: Each limit is relaxed by this share of itself.
    """

    def by_row(size: Array | None) -> PerRow | None:
        return None if size is None else jnp.broadcast_to(size, model.shape[:-1])

    lower = jnp.maximum((1 - slack) * model - other, 0)
    cap = jnp.ones_like(model)
    if uncertainty.relative is not None:
        error = uncertainty.relative[..., None] * model
        lower = jnp.maximum(lower, (1 - slack) * model - error)
        cap = jnp.minimum(cap, (1 + slack) * (model + error))
    upper = cap
    if uncertainty.lower is not None and uncertainty.upper is not None:
        lower = jnp.maximum(lower, (1 - slack) * uncertainty.lower)
        upper = jnp.minimum(upper, (1 + slack) * uncertainty.upper)
    elsewhere = jnp.zeros_like(model[..., 0])
    if uncertainty.elsewhere is not None:
        elsewhere += uncertainty.elsewhere
    radii = by_row(uncertainty.total_variation), by_row(uncertainty.wasserstein)
    return Region(model, lower, upper, cap, elsewhere, *radii)


def recentred(region: Region, distance: Distances | None) -> tuple[Region, Bool[Array, "*rows"]]:
    """A subset whose centre is within its limits, and whether one was found.

    The move to that centre is taken out of the radii. It is the shortest in total variation, so
    only a Wasserstein radius can make it miss a distribution that exists.
    """
    model, lower, upper, cap, elsewhere, total_variation, wasserstein = region
    # `elsewhere` pays first for lower limits above the upper ones, and then for not moving.
    forced = jnp.maximum(lower - upper, 0)
    spare = elsewhere - forced.sum(-1)
    excess = jnp.maximum(model - upper - forced, 0)
    excused = poured(spare, excess, -excess)
    upper = jnp.maximum(upper, lower) + excused
    clipped = jnp.clip(model, lower, upper)
    missing = (model - clipped).sum(-1)
    remoteness = -model if distance is None else _weighted(jnp.abs(clipped - model), distance)
    added = poured(missing, upper - clipped, remoteness)
    centre = clipped + added - poured(-missing, clipped - lower, remoteness)

    found = (lower <= cap).all(-1) & (spare >= 0) & (lower.sum(-1) <= 1) & (upper.sum(-1) >= 1)
    if total_variation is not None:
        total_variation -= moved_mass(centre - model)
        found &= total_variation >= 0
    if wasserstein is not None and distance is not None:
        wasserstein -= enough_work(centre - model, distance)
        found &= wasserstein >= 0
    elsewhere = spare - excused.sum(-1)
    return Region(centre, lower, upper, cap, elsewhere, total_variation, wasserstein), found


def poured(mass: PerRow, room: Rows, cost: Rows) -> Rows:
    """How much each slot gets, if the cheapest are filled first."""
    order = jnp.argsort(cost)
    ordered = jnp.take_along_axis(room, order, -1)
    earlier = ordered.cumsum(-1) - ordered
    amounts = jnp.clip(mass[..., None] - earlier, 0, ordered)
    return jnp.take_along_axis(amounts, jnp.argsort(order), -1)


def moved_mass(move: Rows) -> PerRow:
    return jnp.abs(move).sum(-1) / 2


def enough_work(move: Rows, distance: Distances) -> PerRow:
    """At least W₁: the work if every source serves every target in proportion."""
    work = (_weighted(jnp.maximum(-move, 0), distance) * jnp.maximum(move, 0)).sum(-1)
    mass = moved_mass(move)
    return work / jnp.where(mass > 0, mass, 1)


def _weighted(mass: Rows, distance: Distances) -> Rows:
    return jnp.matmul(mass[..., None, :], distance, precision=FULL)[..., 0, :]


def slot_distances(metric: Metric, config: Config) -> Distances:
    """At least the distance between the successors of each two slots of a row."""
    states = successors(config)
    first, second = states[..., None], states[..., None, :]
    dtype = weights(config).dtype
    if metric.size > MAX_TABLE_POINTS and states.shape[-1] < metric.size:
        # Not every metric of this size can look its distances up.
        return (first != second) * metric.diameter_bound(dtype)
    distance = metric.distance(first, second).astype(dtype)
    return distance[0, 0] if distance.shape[:2] == (1, 1) else distance


def has_worlds(
    mdp: ConfMDP, config: Config, new_config: Config, uncertainty: Uncertainty
) -> Bool[Array, ""] | np.bool:
    """Whether each row has a distribution in all of its sets. If it is known not to, raises.

    Every radius holds the model, so only limits can leave a row with none.
    """
    check_limits(uncertainty, mdp)
    radii = uncertainty.relative, uncertainty.total_variation, uncertainty.wasserstein
    shares = uncertainty.shared and same_layout(config, new_config)
    if uncertainty.lower is None or not (shares or any(size is not None for size in radii)):
        return np.True_
    given = mdp, config, new_config if shares else config, uncertainty
    if is_traced(given):
        return ~_doubtful_rows(*given)[0].any()
    with jax.ensure_compile_time_eval():
        doubtful, region = jax.tree.map(np.array, _doubtful_rows(*given))
        for row in map(tuple, np.argwhere(doubtful)):
            states = jnp.broadcast_to(successors(config), region.centre.shape)[row]
            one = jax.tree.map(lambda x, row=row: x[row].astype(float), region)
            if one.wasserstein is None or not _is_within_reach(one, mdp.state_metric, states):
                raise ValueError(
                    f"No distribution{locate(doubtful, ('state', 'action'))[1]} is in all of the "
                    f"sets{', and remains one with its error shared' * shares}, so there is no "
                    "world to certify. Widen the limits or the radii."
                )
            doubtful[row] = False
    return np.True_


@eqx.filter_jit
def _doubtful_rows(
    mdp: ConfMDP, config: Config, new_config: Config, uncertainty: Uncertainty
) -> tuple[Bool[Array, "S A"], Region]:
    model = normalise(weights(config))
    other = jnp.where(same_slots(config, new_config)[..., None], weights(new_config), model)
    region = region_of(model, other, uncertainty, slack=2 * SUM_TOLERANCE)
    distance = None if region.wasserstein is None else slot_distances(mdp.state_metric, config)
    return used_rows(mdp) & ~recentred(region, distance)[1], region


def _is_within_reach(row: Region, metric: Metric, states: Array) -> bool:
    """By a linear programme in the mass that goes from slot to slot, and in each slot's excess."""
    from scipy import optimize, sparse

    slots = len(states)
    sources = np.flatnonzero(row.centre)
    distance = np.asarray(metric.distance(states[sources, None], states)).ravel()
    leaving = sparse.kron(sparse.eye(len(sources)), np.ones((1, slots)))
    arriving = sparse.kron(np.ones((1, len(sources))), sparse.eye(slots))
    moves = (sources[:, None] != np.arange(slots)).ravel()
    most_moved = np.inf if row.total_variation is None else row.total_variation
    limits = [
        (leaving, None, row.centre[sources], row.centre[sources]),
        (arriving, None, row.lower, row.cap),
        (arriving, -sparse.eye(slots), np.zeros(slots) - np.inf, row.upper),
        (None, np.ones((1, slots)), 0, row.elsewhere),
        (moves[None].astype(float), None, 0, most_moved),
    ]
    plan, excess, least, most = zip(*limits, strict=True)
    matrix = sparse.bmat(list(zip(plan, excess, strict=True)), "csr")
    constraint = optimize.LinearConstraint(matrix, np.hstack(least), np.hstack(most))
    found = optimize.milp(np.r_[distance, np.zeros(slots)], constraints=constraint)
    return found.success and found.fun <= row.wasserstein

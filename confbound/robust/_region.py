"""The distributions that one row may be: whether there are any, and which has the least mean cost.

The certificates bound that least cost from below, by duality. The search for a worst model needs a
row that attains it, and that is built here. Limits and total variation are solved greedily, by
moving mass from the dearest outcomes to the cheapest. A Wasserstein ball is solved by a search for
the price of distance.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound.metrics import MAX_TABLE_POINTS, Metric
from confbound.model import Config, ConfMDP, successors, weights
from confbound.numerics import FULL, SUM_TOLERANCE, is_traced, locate, map_chunks, normalise, select
from confbound.robust._sets import same_layout, same_slots
from confbound.robust._uncertainty import AXES, Uncertainty, has_radius, used_rows

Rows = Float[Array, "*rows K"]
PerRow = Float[Array, "*rows"]
Distances = Float[Array, "*#rows K K"]

# Each round finds a new corner of a piecewise linear function, and a dozen are seldom needed.
_MAX_ROUNDS = 64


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
    """Builds the set of rows that the uncertainty allows around the model's.

    Args:
        other: A row that shares the error, and must not be made negative by it.
        slack: Each limit is relaxed by this share of itself.
    """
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
    elsewhere = 0 if uncertainty.elsewhere is None else (1 + slack) * uncertainty.elsewhere
    sizes = elsewhere, uncertainty.total_variation, uncertainty.wasserstein
    by_row = jax.tree.map(lambda size: jnp.zeros_like(model[..., 0]) + size, sizes)
    return Region(model, lower, upper, cap, *by_row)


def recentred(region: Region, distance: Distances | None) -> tuple[Region, PerRow]:
    """Moves a region's centre inside its limits, which the model itself may break.

    The move to that centre is taken out of the radii. It is the shortest in total variation, so
    only a Wasserstein radius can make it miss a distribution that exists.

    Returns:
        A subset of the region, and for each row a number that is positive if the move failed.
    """
    model, lower, upper, cap, elsewhere, total_variation, wasserstein = region
    # `elsewhere` pays first for lower limits above the upper ones, and then for not moving.
    elsewhere -= jnp.maximum(lower - upper, 0).sum(-1)
    upper = jnp.maximum(upper, lower)
    excess = jnp.maximum(model - upper, 0)
    unpaid = jnp.clip(1 - _ratio(elsewhere, excess.sum(-1)), 0, 1)
    ceiling = jnp.maximum(upper, model - unpaid[..., None] * excess)
    clipped = jnp.clip(model, lower, ceiling)
    missing = (model - clipped).sum(-1)
    remoteness = -model if distance is None else _weighted(jnp.abs(clipped - model), distance)
    # Clipping changed the row's total, so mass is added or removed, at the nearest slots first.
    added = _poured(missing, ceiling - clipped, remoteness)
    centre = clipped + added - _poured(-missing, clipped - lower, remoteness)

    faults = [(lower - cap).max(-1), -elsewhere, lower.sum(-1) - 1, 1 - upper.sum(-1) - elsewhere]
    if total_variation is not None:
        total_variation -= _moved_mass(centre - model)
        faults.append(-total_variation)
    if wasserstein is not None and distance is not None:
        wasserstein -= _enough_work(centre - model, distance)
        faults.append(-wasserstein)
    subset = Region(centre, lower, upper, cap, elsewhere, total_variation, wasserstein)
    return subset, jnp.stack(faults).max(0)


def has_worlds(
    mdp: ConfMDP, config: Config, new_config: Config, uncertainty: Uncertainty
) -> Bool[Array, ""] | np.bool:
    """Returns whether each row has a distribution in all of its sets, or raises if one has none.

    It raises only for concrete input.

    Every radius holds the model, so only limits can leave a row with none.
    """
    if uncertainty.lower is None or uncertainty.upper is None:
        return np.True_
    with jax.ensure_compile_time_eval():
        crossed = _crossed_rows(mdp, uncertainty.lower, uncertainty.upper, uncertainty.elsewhere)
    if not is_traced(crossed) and np.any(crossed := np.asarray(crossed)):
        raise ValueError(
            f"No distribution lies between lower and upper{locate(crossed, AXES[:2])[1]}. Each "
            "lower limit must be at most the upper one, with sums of at most and at least 1."
        )
    shares = uncertainty.shared and same_layout(config, new_config)
    if not (shares or has_radius(uncertainty)):
        return ~crossed.any()
    given = mdp, config, new_config if shares else config, uncertainty
    if is_traced(given):
        return ~(crossed | _doubtful_rows(*given)[0]).any()
    with jax.ensure_compile_time_eval():
        doubtful, region = jax.tree.map(np.array, _doubtful_rows(*given))
        states = np.broadcast_to(successors(config), region.centre.shape)
        # The quick test is exact except for a Wasserstein radius, where a linear programme decides.
        for row in map(tuple, np.argwhere(doubtful)):
            one = jax.tree.map(lambda x, row=row: x[row].astype(float), region)
            if one.wasserstein is None or not _is_within_reach(one, mdp.state_metric, states[row]):
                raise ValueError(
                    f"No distribution at state {row[0]}, action {row[1]} is in all of the "
                    f"sets{', and remains one with its error shared' * shares}, so there is no "
                    "world to certify. Widen the limits or the radii."
                )
    return np.True_


@eqx.filter_jit
def _crossed_rows(mdp: ConfMDP, lower: Rows, upper: Rows, elsewhere: PerRow | None) -> Array:
    """Marks the usable rows in which no distribution lies between the limits alone."""
    most = upper.sum(-1) + (0 if elsewhere is None else elsewhere)
    unreachable = (lower.sum(-1) > 1 + SUM_TOLERANCE) | (most < 1 - SUM_TOLERANCE)
    return used_rows(mdp) & (unreachable | (lower > upper).any(-1))


@eqx.filter_jit
def _doubtful_rows(
    mdp: ConfMDP, config: Config, new_config: Config, uncertainty: Uncertainty
) -> tuple[Bool[Array, "S A"], Region]:
    """Marks the usable rows in which `recentred` finds no distribution, and gives the regions."""
    model = normalise(weights(config))
    other = jnp.where(same_slots(config, new_config)[..., None], weights(new_config), model)
    region = region_of(model, other, uncertainty, slack=2 * SUM_TOLERANCE)
    distance = None if region.wasserstein is None else slot_distances(mdp.state_metric, config)
    return used_rows(mdp) & (recentred(region, distance)[1] > 0), region


def _is_within_reach(row: Region, metric: Metric, states: Any) -> bool:
    """Returns whether a distribution within the row's limits is also within its radii.

    A linear programme finds the cheapest transport plan from the centre. Its variables are the mass
    that goes from slot to slot, and the excess of each slot over its upper limit.
    """
    from scipy import optimize, sparse

    slots = len(states)
    sources = np.flatnonzero(row.centre)
    distance = np.ravel(metric.distance(states[sources, None], states))
    leaving = sparse.kron(sparse.eye(len(sources)), np.ones((1, slots)))
    arriving = sparse.kron(np.ones((1, len(sources))), sparse.eye(slots))
    moves = (sources[:, None] != np.arange(slots)).reshape(1, -1).astype(float)
    # Each constraint is its coefficients on the plan and on the excess, then its least and its
    # most. In turn they fix the sources, bound the arrivals, define the excess, limit its total,
    # and limit the mass that moves.
    limits: list[Any] = [
        (leaving, None, row.centre[sources], row.centre[sources]),
        (arriving, None, row.lower, row.cap),
        (arriving, -sparse.eye(slots), np.full(slots, -np.inf), row.upper),
        (None, np.ones((1, slots)), 0, row.elsewhere),
        (moves, None, 0, np.inf if row.total_variation is None else row.total_variation),
    ]
    plan, excess, least, most = zip(*limits, strict=True)
    matrix = sparse.bmat(list(zip(plan, excess, strict=True)), "csr")
    constraint: Any = matrix, np.hstack(least), np.hstack(most)
    found = optimize.milp(np.r_[distance, np.zeros(slots)], constraints=[constraint])
    return found.success and found.fun <= row.wasserstein


def slot_distances(metric: Metric, config: Config) -> Distances:
    """Bounds the distance between the successors of each two slots of a row."""
    states = successors(config)
    first, second = states[..., None], states[..., None, :]
    dtype = weights(config).dtype
    if metric.size > MAX_TABLE_POINTS and states.shape[-1] < metric.size:
        # Not every metric of this size can look its distances up.
        return (first != second) * metric.diameter_bound(dtype)
    distance = metric.distance(first, second).astype(dtype)
    return distance[0, 0] if distance.shape[:2] == (1, 1) else distance


def cheapest(cost: Rows, region: Region, distance: Distances | None, sources: int) -> Rows:
    """Finds the distribution of least mean cost in a region that holds its centre.

    If a Wasserstein radius is combined with another kind of set, the result is in the region but
    may not be the cheapest.

    Args:
        distance: The distances between slots, which all rows share.
        sources: A bound on the number of positive entries in any centre.
    """
    centre, lower, upper, cap, elsewhere, total_variation, wasserstein = region
    # A move from the centre cannot spend the part of `elsewhere` that the centre has used.
    ceiling = jnp.maximum(upper, centre)
    ceiling += _poured(elsewhere - (ceiling - upper).sum(-1), cap - ceiling, cost)
    surplus = jnp.maximum(centre - lower, 0)
    if total_variation is None:
        room = upper + _poured(elsewhere, cap - upper, cost) - lower
        move = lower + _poured(1 - lower.sum(-1), room, cost) - centre
    else:
        move = _exchange(cost, surplus, ceiling - centre, total_variation)
    if wasserstein is None or distance is None:
        return centre + move
    # Each of the two minimisers is drawn back until it is in the other's set.
    radius = jnp.maximum(wasserstein, 0)
    move *= jnp.minimum(_ratio(radius, _enough_work(move, distance)), 1)[..., None]
    carry = jax.vmap(lambda row: _carried(row[0], row[1], row[2], distance, sources))
    rows = cost.reshape(radius.size, -1), surplus.reshape(radius.size, -1), radius.ravel()
    carried = map_chunks(carry, rows, sources * len(distance)).reshape(cost.shape) - surplus
    share = _ratio(ceiling - centre, carried).min(-1)
    if total_variation is not None:
        share = jnp.minimum(share, _ratio(total_variation, _moved_mass(carried)))
    carried *= jnp.clip(share, 0, 1)[..., None]
    is_cheaper = (cost * (carried - move)).sum(-1, keepdims=True) < 0
    return centre + jnp.where(is_cheaper, carried, move)


def _exchange(cost: Rows, surplus: Rows, room: Rows, most: PerRow) -> Rows:
    """Moves up to `most` mass from the dearest slots to the cheapest, for as long as that pays."""
    order = jnp.argsort(cost)
    room_so_far = jnp.take_along_axis(room, order, -1).cumsum(-1)
    surplus_so_far = jnp.take_along_axis(surplus, order, -1).cumsum(-1)
    dearer_surplus = surplus_so_far[..., -1:] - surplus_so_far
    moved = jnp.minimum(jnp.minimum(room_so_far, dearer_surplus).max(-1), most)
    return _poured(moved, room, cost) - _poured(moved, surplus, -cost)


class _Plan(NamedTuple):
    """Where one row's mass ends up, what it costs there, and the work of carrying it."""

    mass: Array
    cost: Array
    work: Array


def _carried(cost: Array, mass: Array, radius: Array, distance: Array, sources: int) -> Array:
    """Returns where one row's mass is cheapest, after transport of at most `radius` work.

    The optimum mixes two plans, one on each side of the radius, that are both best at one price for
    distance. Each round tries the price at which the two present plans tie.
    """
    amounts, origins = jax.lax.top_k(mass, sources)
    noise = 512 * jnp.finfo(cost.dtype).eps * jnp.abs(cost).max()

    def best_at(price: Array | float) -> _Plan:
        targets = (cost + price * distance[origins]).argmin(-1)
        moved = jnp.zeros_like(mass).at[targets].add(amounts)
        return _Plan(moved, (moved * cost).sum(), (amounts * distance[origins, targets]).sum())

    def narrow(state: tuple[_Plan, _Plan, Array]) -> tuple[_Plan, _Plan, Array]:
        near, far, rounds = state
        price = _ratio(near.cost - far.cost, far.work - near.work, otherwise=0)
        plan = best_at(price)
        better = plan.cost + price * plan.work < near.cost + price * near.work - noise
        near = select(better & (plan.work <= radius), plan, near)
        far = select(better & (plan.work > radius), plan, far)
        return near, far, jnp.where(better, rounds - 1, 0)

    far = best_at(0.0)
    near = select(far.work <= radius, far, _Plan(mass, (mass * cost).sum(), 0 * radius))
    start = near, far, jnp.array(_MAX_ROUNDS)
    near, far, _ = jax.lax.while_loop(lambda state: state[2] > 0, narrow, start)
    share = _ratio(radius - near.work, far.work - near.work, otherwise=0)
    return (1 - share) * near.mass + share * far.mass


def _poured(mass: PerRow, room: Rows, cost: Rows) -> Rows:
    """Shares `mass` out among the slots, filling the room of the cheapest first."""
    order = jnp.argsort(cost)
    ordered = jnp.maximum(jnp.take_along_axis(room, order, -1), 0)
    earlier = ordered.cumsum(-1) - ordered
    amounts = jnp.clip(mass[..., None] - earlier, 0, ordered)
    return jnp.put_along_axis(room, order, amounts, -1, inplace=False)


def _moved_mass(move: Rows) -> PerRow:
    """Returns the total variation of a move, whose entries sum to 0."""
    return jnp.abs(move).sum(-1) / 2


def _enough_work(move: Rows, distance: Distances) -> PerRow:
    """Bounds a move's W₁ by the plan in which each source serves each target in proportion."""
    work = (_weighted(jnp.maximum(-move, 0), distance) * jnp.maximum(move, 0)).sum(-1)
    return _ratio(work, _moved_mass(move), otherwise=0)


def _weighted(mass: Rows, distance: Distances) -> Rows:
    """Returns the cost of carrying all of the mass to each slot."""
    return jnp.matmul(mass[..., None, :], distance, precision=FULL)[..., 0, :]


def _ratio(above: Array, below: Array, otherwise: float = 1.0) -> Array:
    """Divides, and gives `otherwise` where the denominator is not positive."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), otherwise)

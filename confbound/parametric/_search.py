"""The rounds of branch and bound behind `best`.

Each round halves the parts with the highest bounds, and judges the halves in one batch. The batch
has one more member, which is the most promising point of the round before. Its return is bounded
from below by the same program, so both ends are about the same function, in exact arithmetic.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from confbound.model import ConfMDP, Pair
from confbound.numerics import Interval, round_up
from confbound.parametric import _cover as covers, _faults as faults
from confbound.parametric._bound import upper_bound
from confbound.parametric._cover import Cover, Finding
from confbound.parametric._family import enclosed_pair, point_of
from confbound.parametric._functions import Point, Traced, reach_of
from confbound.parametric._values import Policy

Reason = Literal[
    "converged",
    "limited by rounding",
    "reached parts",
    "reached max_seconds",
    "interrupted",
    "episodes may never end",
    "in progress",
]

# By default the interval's width is this share of the return, or of its range over the box.
_RELATIVE_PRECISION = 1e-3
# No interval can be much narrower than so many times what the bound at a single point loses.
_ROUNDING_LIMIT = 4


class Problem(NamedTuple):
    """What is searched. Unless `is_best`, the family's own policy is kept."""

    mdp: ConfMDP
    family: Traced
    cost: Traced
    box: Interval
    is_best: bool


class _Promise(NamedTuple):
    """A part's most promising point, its net return there without proof, and a policy for it."""

    point: Point
    estimate: Array
    policy: Policy


class _Found(NamedTuple):
    """A point, its pair, a lower bound on its net return, and what that lost to rounding."""

    point: Any
    pair: Pair
    lower: Any
    loss: float


class _State(NamedTuple):
    """The search between two rounds. `promise` is the point to try next."""

    cover: Cover
    found: _Found
    promise: _Promise

    @property
    def ends(self) -> Interval:
        """Holds the best net return. What was trimmed off is no better than the lower end."""
        ends: Any = float(self.found.lower), float(max(self.cover.bounds.upper, self.found.lower))
        return Interval(*ends)


class Search:
    """The state of the branch and bound, which is replaced whole, so that Ctrl-C cannot tear it.

    It is kept in NumPy, and only the judge of a round is compiled.
    """

    def __init__(self, problem: Problem, capacity: int, check: Callable[[Point], None]) -> None:
        """Judges the first parts. `check` raises if the family is not a model at a point."""
        self._problem, self._check, self._box = problem, check, jax.device_get(problem.box)
        self._count = covers.parts_per_round(capacity, problem.family.size)
        point: Any = self._box.lower
        pair, nothing = self._pair_at(point), np.array(-np.inf, point.dtype)
        actions = np.argmax(np.asarray(pair.policy), -1).astype(np.int32)
        found, promise = _Found(point, pair, nothing, 0), _Promise(point, nothing, actions)  # pyright: ignore[reportArgumentType]
        with np.errstate(all="ignore"):
            parts = covers.first_parts(self._box, self._count)
        kept, findings, promises, found = self._round(parts, found, promise)
        estimates = promises.estimate[np.isfinite(promises.estimate)]
        self._range = float(np.ptp(estimates)) if estimates.size else 0.0
        cover = covers.new_cover(kept, findings, capacity)
        self.state = _State(cover, found, _most_promising(promises))

    def start(self) -> None:
        """Tries the point that the first parts promised, so that any result has a good one."""
        if self._standing().has_room:
            return self.advance()
        cover, found, promise = self.state
        self.state = _State(cover, self._round(cover.parts, found, promise)[-1], promise)

    def reason(self, precision: float | None, has_time: bool) -> Reason:
        """Returns why the search should stop, or else "in progress"."""
        standing, (lower, upper) = self._standing(), self.state.ends
        width = np.inf if standing.has_doubts else upper - lower
        scale = max(abs(float(lower)), self._range)
        enough = _RELATIVE_PRECISION * scale if precision is None else precision
        reasons: dict[Reason, Any] = {
            "converged": width <= enough and width < np.inf,
            "limited by rounding": width <= _ROUNDING_LIMIT * self.state.found.loss,
            "episodes may never end": standing.is_hopeless,
            "reached parts": not standing.has_room,
            "reached max_seconds": not has_time,
            "in progress": True,
        }
        return next(reason for reason in reasons if reasons[reason])

    @np.errstate(all="ignore")
    def advance(self) -> None:
        """Halves the parts with the highest bounds, and tries the point that promised most."""
        cover, found, promise = self.state
        uppers = cover.findings.bounds.upper
        places, halves = covers.next_parts(cover, self._box, uppers, self._count)
        kept, findings, promises, found = self._round(halves, found, promise)
        cover = covers.with_parts(cover, places, kept, findings)
        self.state = _State(cover, found, _most_promising(promises))

    @np.errstate(all="ignore")
    def checked_leads(self) -> faults.Leads:
        """Returns where to look for faults, and raises if the family is no model at a suspect."""
        cover = self.state.cover
        leads = faults.leads_of(cover, self._box, cover.findings.bounds.upper)
        for point in leads.suspects:
            self._pair_at(point)
        return leads

    @np.errstate(all="ignore")
    def _standing(self) -> covers.Standing:
        cover = self.state.cover
        return covers.standing_of(cover, self._box, cover.findings.bounds.upper, self._count)

    def _round(
        self, parts: Interval, found: _Found, promise: _Promise
    ) -> tuple[Interval, Finding, _Promise, _Found]:
        """Judges the parts, and tries the promised point.

        Returns:
            What is kept of the parts, their findings and promises, and the best point so far.
        """
        problem, tried = self._problem, _neighbourhood(promise.point, self._box)
        batch = jax.tree.map(lambda *ends: np.vstack(ends), parts, tried)
        signs = np.array([1] * self._count + [-1], batch.lower.dtype)
        common = problem, promise.policy, found.lower
        results = jax.device_get(covers.judged(_judge, common, batch, problem.family.size, signs))
        # The last member has bounded minus the net return from above.
        lower, estimate = -results[1].bounds.upper[-1], -results[2].estimate[-1]
        if lower > found.lower:
            pair = self._pair_at(promise.point)
            if problem.is_best:
                is_taken = promise.policy[:, None] == np.arange(pair.policy.shape[-1])
                pair = Pair(jnp.asarray(is_taken.astype(pair.policy.dtype)), pair.config)
            found = _Found(promise.point, pair, np.asarray(lower), float(estimate) - float(lower))
        return *jax.tree.map(lambda x: x[:-1], results), found

    def _pair_at(self, point: Any) -> Pair:
        """Returns the family's pair at a point, and raises if it is not valid."""
        pair, is_valid = faults.pair_at(self._problem.mdp, self._problem.family, point)
        if not is_valid:
            self._check(jnp.asarray(point))
        return pair


def _most_promising(promises: _Promise) -> _Promise:
    """Picks the promise with the highest estimate from a batch."""
    return jax.tree.map(lambda x: x[promises.estimate.argmax()], promises)


def _neighbourhood(point: Any, box: Interval) -> Interval:
    """Returns the part that reaches from a point to the next floats in the box.

    The box has been rounded outwards, so a point on its face may lie just outside the user's box.
    This part always holds a point that is inside.
    """
    return jax.tree.map(lambda end: np.nextafter(point, np.asarray(end)), box)


def _judge(
    problem: Problem, policy: Policy, attained: Array, part: Interval, sign: Array
) -> tuple[Interval, Finding, _Promise]:
    """Bounds `sign` times the net return on a part from above.

    Args:
        policy: If the best policy is sought, the search for it starts here. With a sign of -1, this
            policy itself is judged.
        attained: A net return that is known to be attained.

    Returns:
        What is left of the part once all that cannot beat `attained` is trimmed off, the `Finding`,
        and the `_Promise`.
    """
    pair, cost = enclosed_pair(problem.mdp, problem.family, part), problem.cost.on(part)[0]
    if problem.is_best:
        is_taken = jnp.arange(len(pair.allowed))[:, None] == policy
        pair = pair._replace(allowed=jnp.where(sign > 0, pair.allowed, is_taken))
    paid = cost.form.signed(sign)
    low_enough = jnp.where(sign > 0, attained + paid.lower, -jnp.inf)
    bound = upper_bound(pair, sign, policy if problem.is_best else None, low_enough)
    net = bound.form - paid
    # Only the bend of the cost widens the bound, and its slope does not.
    bend = cost.steepness - jnp.abs(cost.form.slopes) if len(cost.steepness) else 0
    bounds = Interval(jnp.full_like(net.upper, -jnp.inf), net.upper)

    # The centre is promised, but moved to a face of the box if the return rises towards it.
    slopes, (low, high) = net.slopes, problem.box
    rises = jnp.where(jnp.where(slopes > 0, part.upper == high, part.lower == low), slopes, 0)
    estimate = bound.estimate - paid.centre + jnp.abs(rises).sum()
    estimate = jnp.where(jnp.isfinite(estimate + net.radius), estimate, -jnp.inf)
    promise = _Promise(point_of(part, rises), estimate, bound.policy)

    # A part in doubt stays whole, so that a row that is no distribution is still found.
    surplus = jnp.where(pair.doubt.size > 0, jnp.inf, net.upper - attained)
    finding = Finding(bounds, bound.steepness + bend, pair.doubt)
    return _trimmed(part, slopes, surplus), finding, promise


def _trimmed(part: Interval, slopes: Float[Array, " n"], surplus: Array) -> Interval:
    """Keeps the corner of a part in which a linear bound falls by less than `surplus`.

    Args:
        slopes: Those of the bound, in u = (θ - c)/h. So it falls by one of them over a length h.
    """
    length = round_up(reach_of(part) * (jnp.maximum(surplus, 0) / jnp.abs(slopes)), 6)
    lower = jnp.nextafter(part.upper - length, -jnp.inf)
    upper = jnp.nextafter(part.lower + length, jnp.inf)
    return Interval(
        jnp.where((slopes > 0) & (lower > part.lower), lower, part.lower),
        jnp.where((slopes < 0) & (upper < part.upper), upper, part.upper),
    )

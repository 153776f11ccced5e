"""The gain of a change, for every θ in a box.

On each part of the box, each pair's return lies between two affine functions of θ. Subtracting them
cancels what θ does to both pairs alike. The parts that decide either end are halved, until both
ends are near a gain that is attained.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from confbound.model import ConfMDP
from confbound.numerics import (
    Certificate,
    Interval,
    as_count,
    compiled,
    finite_or_zero,
    frozen,
    growth,
    is_traced,
    map_chunks,
    select,
    underflow,
    with_slope_of,
)
from confbound.parametric import _cover as covers, _faults as faults
from confbound.parametric._affine import Affine
from confbound.parametric._bound import upper_bound
from confbound.parametric._cover import Cover, Finding
from confbound.parametric._family import Family, enclosed_pair, point_of, stacked, traced_family
from confbound.parametric._functions import Box, Point, Traced, centre_of, checked_precision
from confbound.values import evaluate_quietly

# By default, each end comes within this share of the largest gain or loss that is attained.
_RELATIVE_PRECISION = 0.003


class BoxCertificate(Certificate):
    """A `Certificate` that holds for every θ in a box, with what the search saw on its way.

    Examples:
        >>> import confbound as cb
        >>> issubclass(cb.parametric.BoxCertificate, cb.Certificate)
        True
    """

    @property
    def worst(self) -> PyTree:
        """The θ with the least gain that was found."""
        return self.details["worst"]

    @property
    def worst_gain(self) -> Array:
        """The gain at that θ. It is computed, and not proved. No lower end can be above it."""
        return self.details["worst_gain"]

    @property
    def parameter_costs(self) -> PyTree:
        """For each parameter, the gain that is won back if it alone goes to its range's middle.

        It starts from `worst`, and is an estimate. The dearest one is the one to measure better.
        """
        return self.details["parameter_costs"]


def certify(
    mdp: ConfMDP,
    current: Family,
    candidate: Family,
    low: PyTree,
    high: PyTree,
    *,
    precision: ArrayLike | None = None,
    parts: int = 512,
) -> BoxCertificate:
    """Brackets J(candidate(θ)) - J(current(θ)), for every θ in a box at once.

    It is pure. The gradient of each end is that of the gain at the θ that decides it, with respect
    to whatever the two functions close over. So optax can maximise the worst gain.

    With terminal states, it does not apply if an episode may never end at some θ. A function that
    may jump in the box is an error, which names the operation. So is a row that is found not to be
    a distribution. Under `jit`, either gives `applies=False`.

    Args:
        mdp: The problem, which is discounted or has episodes.
        current: A JAX function from θ to a `Pair`. The policy, the probabilities and the rewards on
            outcomes may depend on θ, and the successors may not.
        candidate: The same for the pair to judge.
        low: The least corner of the box, which is closed. It is an array, or a pytree of them.
        high: The greatest corner.
        precision: The search stops once each end is within this much of a gain that is attained.
            By default that is 0.3% of the largest gain or loss.
        parts: The most parts that the box is split into. Too few leave the interval true, but wide.

    Returns:
        A proved `BoxCertificate`.

    Examples:
        A machine breaks at an unknown rate. Repairing it at once beats waiting, at any of them.

        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[1.0, 0.0], discount=0.9, initial=[1.0, 0.0])
        >>> def pair(action):
        ...     def at(rate):
        ...         working = jnp.array([[1 - rate, rate]] * 2)
        ...         return cb.Pair([0, action], jnp.stack([working, jnp.eye(2)[::-1]]))
        ...     return at
        >>> certificate = cb.parametric.certify(mdp, pair(0), pair(1), 0.1, 0.2)
        >>> round(float(certificate.lower), 1), round(float(certificate.worst), 2)
        (3.9, 0.1)
    """
    box, families = Box(low, high), {"current": current, "candidate": candidate}
    precision, parts = checked_precision(precision), as_count("parts", parts)
    traced = [traced_family(mdp, family, box, name) for name, family in families.items()]
    mdp, sides = traced[0][0], (traced[0][1], traced[1][1])
    certificate, leads, fault = _certify(mdp, sides, box, precision, parts)
    if not is_traced((certificate, leads)):
        if not certificate.details["is_a_model"]:
            for name, family in families.items():
                faults.check_family(mdp, family, f"{name}(θ)", box, fault)
        faults.report(leads, sides, box)
    return certificate


class _Attained(NamedTuple):
    """Upper bounds on the least gain and on minus the greatest, and the points that show them."""

    gains: Float[Array, " 2"]
    points: Float[Array, "2 n"]


def _for_each(function: Callable[[Traced], Any], sides: tuple[Traced, ...]) -> Any:
    """Stacks the results for each side. Sides that share a program are compiled only once."""
    if len(set(map(jax.tree.structure, sides))) == 1:
        # Unlike `lax.map`, a scan can be told its length if the sides close over no arrays.
        return jax.lax.scan(lambda _, x: (None, function(x)), None, stacked(sides), len(sides))[1]
    return stacked([function(side) for side in sides])


def gain_forms(mdp: ConfMDP, sides: tuple[Traced, ...], part: Interval) -> tuple[Affine, Finding]:
    """Encloses the last side's return, less that of any side before it, on one part.

    Returns:
        Two stacked forms, whose upper edges are at least the gain and minus the gain, and the
        `Finding`.
    """
    signs = jnp.array([1, -1], part.lower.dtype)

    def both_ends(side: Traced) -> tuple[Affine, Array, Any]:
        pair = enclosed_pair(mdp, side, part)
        bounds = jax.lax.map(lambda sign: upper_bound(pair, sign), signs)
        return bounds.form, bounds.steepness[0], pair.doubt

    returns, steepness, doubts = _for_each(both_ends, sides)
    # A form keeps its slopes on the first axis, and stacking has put two axes before it.
    returns = Affine(returns.centre, jnp.moveaxis(returns.slopes, -1, 0), returns.radius)
    forms = returns.moved(lambda x: x[-1])
    if len(sides) > 1:
        forms += returns.moved(lambda x: x[0, ::-1])
    most, least = forms.upper * signs
    return forms, Finding(Interval(least, most), steepness.sum(0), doubts.largest())


def _judge(mdp: ConfMDP, sides: tuple[Traced, ...], part: Interval) -> tuple[Finding, _Attained]:
    """Bounds the gain on a part, and also at the two corners where it looks least and greatest."""
    forms, finding = gain_forms(mdp, sides, part)
    gains = jnp.where(forms.radius < jnp.inf, forms.centre - forms.tilt + forms.radius, jnp.inf)
    corners = jax.vmap(point_of, (None, 0))(part, -forms.slopes.T)
    return finding, _Attained(gains, corners)


def _slack(cover: Cover, attained: _Attained) -> Float[Array, " capacity"]:
    """Returns how far each part's bounds reach beyond the gains that are attained."""
    lower, upper = cover.findings.bounds
    return jnp.maximum(attained.gains[0] - lower, upper + attained.gains[1])


def _search(
    mdp: ConfMDP, sides: tuple[Traced, ...], box: Interval, precision: Array | None, capacity: int
) -> tuple[Cover, _Attained]:
    """Splits the box until both ends are precise, or it is of no use to go on."""
    size = max(side.size for side in sides)
    count = covers.parts_per_round(capacity, size)
    first = covers.first_parts(box, count)

    def judge(parts: Interval) -> tuple[Finding, _Attained]:
        return covers.judged(_judge, (mdp, sides), parts, size)

    def is_unfinished(state: tuple[Cover, _Attained]) -> Bool[Array, ""]:
        (cover, attained), slack = state, _slack(*state)
        enough = _RELATIVE_PRECISION * jnp.abs(finite_or_zero(attained.gains)).max()
        is_wide = (cover.is_used & (slack > (enough if precision is None else precision))).any()
        has_room, has_doubts, is_hopeless = covers.standing_of(cover, box, slack, count)
        return (cover.count == 0) | ((is_wide | has_doubts) & has_room & ~is_hopeless)

    def advance(state: tuple[Cover, _Attained]) -> tuple[Cover, _Attained]:
        # The first parts are judged in the loop too, so that the judge is compiled only once.
        cover, attained = state
        is_first = cover.count == 0
        places, halves = covers.next_parts(cover, box, _slack(*state), count)
        parts = select(is_first, first, halves) if count > 1 else first
        findings, found = judge(parts)
        fresh = covers.new_cover(parts, findings, capacity)
        if count > 1:
            fresh = select(is_first, fresh, covers.with_parts(cover, places, parts, findings))
        best = found.gains.argmin(0), jnp.arange(2)
        is_better = found.gains[best] < attained.gains
        points = jnp.where(is_better[:, None], found.points[best], attained.points)
        return fresh, _Attained(jnp.minimum(found.gains[best], attained.gains), points)

    shapes = eqx.filter_eval_shape(judge, first)[0]
    empty = covers.new_cover(first, jax.tree.map(jnp.zeros_like, shapes), capacity)
    nowhere = _Attained(jnp.full(2, jnp.inf, box.lower.dtype), jnp.stack([centre_of(box)] * 2))
    return jax.lax.while_loop(is_unfinished, advance, (empty._replace(count=jnp.int32(0)), nowhere))


@compiled
def _certify(
    mdp: ConfMDP, sides: tuple[Traced, ...], box: Box, precision: Array | None, parts: int
) -> tuple[BoxCertificate, faults.Leads, Point]:
    """Returns the certificate, where to look for faults, and a point that may be no model."""
    cover, attained = _search(*frozen((mdp, sides, box.ends, precision)), parts)
    leads = faults.leads_of(cover, box.ends, _slack(cover, attained))

    # The gain is evaluated at the decisive points, and where one parameter goes back to the middle.
    worst = attained.points[0]
    eased = jnp.where(jnp.eye(len(worst), dtype=bool), centre_of(box.ends), worst)
    points = jnp.vstack([attained.points, eased])
    checked = jnp.vstack([leads.suspects, points])

    def at_points(side: Traced) -> tuple[Array, Array]:
        expected = jax.vmap(lambda point: evaluate_quietly(mdp, side(point)).expected_return)
        is_valid = jax.vmap(lambda point: faults.pair_at(mdp, side, point)[1])
        return map_chunks(expected, points, side.size), map_chunks(is_valid, checked, side.size)

    (before, after), are_valid = _for_each(at_points, sides)
    gains, is_valid = after - before, are_valid.all(0)
    details = {
        "worst": box.unflattened(worst),
        "worst_gain": gains[0],
        "parameter_costs": box.unflattened(gains[2:] - gains[0]),
        "parts": cover.count,
        "is_a_model": is_valid.all(),
        "may_not_be_a_model": leads.is_in_doubt,
        "violated": {
            "every θ in the box gives a model": ~is_valid.all(),
            "every θ in the box has a bound, and episodes that end": ~leads.is_bounded,
        },
    }
    ends = with_slope_of(finite_or_zero(jnp.stack(cover.bounds)), finite_or_zero(gains[:2]))
    applies = is_valid.all() & leads.is_bounded & box.is_valid
    fields: dict[str, Any] = {"basis": "proved", "about": "worlds", "details": details}
    certificate = BoxCertificate(*_around(*ends), applies=applies, **fields)
    return certificate, leads, checked[is_valid.argmin()]


def _around(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Returns a middle and a half-width whose difference and sum, once rounded, hold both ends."""
    size = jnp.maximum(jnp.abs(lower), jnp.abs(upper))
    rounding = frozen(growth(4, size.dtype) * size + underflow(size.dtype))
    return (lower + upper) / 2, (upper - lower) / 2 + rounding

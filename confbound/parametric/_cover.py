"""Branch and bound: parts that cover the box, of which the least satisfying are halved.

`certify` repeats a round in a compiled loop, so its cover is of JAX arrays with room for every part
to come. `best` has a loop in Python, which can be watched and stopped. Its cover is of NumPy arrays
that grow, so nothing here is compiled for it. The same functions serve both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from confbound.numerics import Interval, map_chunks, over_devices
from confbound.parametric._family import Doubt
from confbound.parametric._functions import centre_of, library_of

# A part that has no bound is not split below this share of each side of the box.
_SMALLEST_SHARE = 2.0**-16
# Rows that may not be distributions are looked into, until the cover has so many parts.
_MAX_PARTS_FOR_DOUBT = 256
# On a CPU, the parts of one round have about so many slots in all, so that it is soon over.
_SLOTS_PER_ROUND = 2**19


class Finding(NamedTuple):
    """What was found on one part.

    Attributes:
        bounds: They hold the quantity that is sought, everywhere on the part. They are never NaN.
        steepness: For each parameter, how much halving its side promises.
        doubt: Whether a row may fail to be a distribution somewhere on the part, and where.
    """

    bounds: Interval
    steepness: Float[Array, " n"]
    doubt: Doubt


class Cover(NamedTuple):
    """Parts in the first `count` places, with a `Finding` for each. There may be `capacity` parts.

    Their union is the box, but for what `best` has trimmed off as unable to beat a known return.
    """

    parts: Interval
    findings: Finding
    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    capacity: Int[Array, ""]

    @property
    def is_used(self) -> Bool[Array, " places"]:
        return library_of(self).arange(len(self.parts.lower)) < self.count

    @property
    def bounds(self) -> Interval:
        """Returns bounds that hold on the whole box."""
        lower, upper = self.findings.bounds
        return Interval(
            lower.min(where=self.is_used, initial=np.inf),
            upper.max(where=self.is_used, initial=-np.inf),
        )


def parts_per_round(capacity: int, size: int) -> int:
    """Returns how many parts are judged at once. It is even, unless there is room for only one.

    An accelerator needs more than a CPU to be kept busy.

    Args:
        size: The number of slots in the largest configuration.
    """
    pairs = min(max(_SLOTS_PER_ROUND // (2 * size), 1), 8) if jax.default_backend() == "cpu" else 64
    return max(1, 2 * min(pairs * jax.device_count(), capacity // 2))


def judged(
    judge: Callable[..., Any], common: tuple[Any, ...], parts: Interval, size: int, *rows: Any
) -> Any:
    """Maps `judge(*common, part, *row)` over the parts, in chunks and over the devices.

    Args:
        size: The number of slots in the largest configuration.
        rows: More arguments, with one entry for each part.
    """
    work = judge, common, size * parts.lower.shape[-1] ** 2
    return over_devices(_on_one_device, work, (parts, *rows))


@eqx.filter_jit
def _on_one_device(work: tuple[Callable[..., Any], tuple[Any, ...], int], rows: Any) -> Any:
    judge, common, elements = work
    if jax.default_backend() == "cpu":
        # One part's arrays stay in the cache, and no part waits for another's rounds.
        return jax.lax.map(lambda row: judge(*common, *row), rows)
    return map_chunks(jax.vmap(lambda row: judge(*common, *row)), rows, elements)


def first_parts(box: Interval, count: int) -> Interval:
    """Cuts the box into so many parts, by halving each side in turn."""
    xp, parts = library_of(box), Interval(box.lower[None], box.upper[None])
    while (size := len(parts.lower)) < count:
        cut = Interval(*(x[: count - size] for x in parts))
        halves = halved(cut, shares_of(cut, box))
        parts = Interval(
            *(xp.concatenate([x[count - size :], y]) for x, y in zip(parts, halves, strict=True))
        )
    return parts


def new_cover(parts: Interval, findings: Finding, capacity: int) -> Cover:
    """Puts the first parts in a cover that may grow to `capacity`."""

    def with_room(x: Array) -> Array:
        if isinstance(x, np.ndarray):
            return x
        return jnp.zeros((capacity, *x.shape[1:]), x.dtype).at[: len(x)].set(x)

    counts = (library_of(parts).int32(min(x, 2**31 - 1)) for x in (len(parts.lower), capacity))
    return Cover(*jax.tree.map(with_room, (parts, findings)), *counts)


def next_parts(cover: Cover, box: Interval, slack: Array, count: int) -> tuple[Array, Interval]:
    """Halves the most urgent parts. Returns their places, and `count` halves.

    Parts with no bound go first, from the smallest up, so that a jump is found in a few rounds.
    Then come those whose rows are in doubt, and then those with the most slack.

    Args:
        slack: How far each part's bounds reach beyond what is known to be attained, give or take
            one constant.
    """
    xp, shares = library_of(cover), shares_of(cover.parts, box)
    is_bounded = xp.isfinite(slack)
    is_usual = is_bounded & ~_in_doubt(cover)
    above_all = 1 + 2 * abs(slack).max(where=cover.is_used & is_bounded, initial=0)
    rank = xp.where(is_bounded, 1 + cover.findings.doubt.size.clip(0, 1), 2 + 1 / shares.sum(-1))
    urgency = xp.where(is_usual, slack, above_all * rank)
    places = highest(xp.where(cover.is_used, urgency, -np.inf), count // 2)

    # A part is cut across its steepest side if that is known, and otherwise across its longest.
    shares = shares[places]
    steepness = xp.where(shares > 0, cover.findings.steepness[places], 0)
    is_known = is_usual[places] & (steepness.sum(-1) > 0) & (steepness.sum(-1) < np.inf)
    chosen = Interval(*(x[places] for x in cover.parts))
    return places, halved(chosen, xp.where(is_known[:, None], steepness, shares))


def highest(values: Float[Array, " places"], count: int) -> Int[Array, " count"]:
    """Returns the places of so many of the highest values, from the highest down."""
    if library_of(values) is jnp:
        return jax.lax.top_k(values, count)[1]
    places: Any = np.argpartition(-values, count - 1)[:count]
    return places[np.argsort(-values[places])]


def with_parts(cover: Cover, places: Array, halves: Interval, findings: Finding) -> Cover:
    """Replaces the parts in these places by their halves, which keep their bounds if tighter."""
    xp = library_of(cover)
    whole = Interval(*(xp.tile(x[places], 2) for x in cover.findings.bounds))
    lower, upper = findings.bounds
    bounds = Interval(xp.maximum(lower, whole.lower), xp.minimum(upper, whole.upper))
    targets = xp.concatenate([places, cover.count + xp.arange(len(places), dtype=places.dtype)])

    def stored(old: Array, new: Array) -> Any:
        if xp is jnp:
            return old.at[targets].set(new)
        longer = np.concatenate([old, old[places]])
        longer[targets] = new
        return longer

    contents = jax.tree.map(stored, cover[:2], (halves, findings._replace(bounds=bounds)))
    return Cover(*contents, count=cover.count + len(places), capacity=cover.capacity)


def _in_doubt(cover: Cover) -> Bool[Array, " places"]:
    """Marks the parts whose rows may not be distributions, while there is room to look into that.

    Halving them settles the doubt, or finds a point at which a row is not one.
    """
    has_room = (cover.count < _MAX_PARTS_FOR_DOUBT) & (cover.count < cover.capacity // 2)
    return cover.is_used & (cover.findings.doubt.size > 0) & has_room


class Standing(NamedTuple):
    """What decides whether a search goes on, apart from its precision.

    Attributes:
        has_room: Whether another round fits in the cover.
        has_doubts: Whether some rows are still to be looked into.
        is_hopeless: Whether a part has no bound, though it is tiny.
    """

    has_room: Bool[Array, ""]
    has_doubts: Bool[Array, ""]
    is_hopeless: Bool[Array, ""]


def standing_of(cover: Cover, box: Interval, slack: Array, count: int) -> Standing:
    """Looks over a cover that is split in rounds of `count` parts."""
    is_unbounded = cover.is_used & ~library_of(cover).isfinite(slack)
    return Standing(
        has_room=(count > 1) & (cover.count + count // 2 <= cover.capacity),
        has_doubts=_in_doubt(cover).any(),
        is_hopeless=(is_unbounded & is_tiny(cover.parts, box)).any(),
    )


def is_tiny(parts: Interval, box: Interval) -> Bool[Array, " parts"]:
    """Marks the parts that are too small for more halving to give them a bound."""
    return (shares_of(parts, box) <= _SMALLEST_SHARE).all(-1)


def shares_of(parts: Interval, box: Interval) -> Float[Array, "parts n"]:
    """Returns each side as a share of the box's, or 0 if it has no number left in its middle."""
    xp, centre = library_of((parts, box)), centre_of(parts)
    shares = (parts.upper - parts.lower) / (box.upper - box.lower)
    return xp.where((parts.lower < centre) & (centre < parts.upper) & (shares < np.inf), shares, 0)


def halved(parts: Interval, merits: Float[Array, "parts n"]) -> Interval:
    """Cuts each part across the side of most merit. The halves are closed, and share a face."""
    xp, centre = library_of((parts, merits)), centre_of(parts)
    is_cut = xp.arange(merits.shape[-1]) == merits.argmax(-1, keepdims=True)
    return Interval(
        xp.concatenate([parts.lower, xp.where(is_cut, centre, parts.lower)]),
        xp.concatenate([xp.where(is_cut, centre, parts.upper), parts.upper]),
    )

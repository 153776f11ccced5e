"""Says what is wrong with a family: where it is not a model, or what keeps it from being enclosed.

A search only notes which parts are in doubt or have no bound. The cause is looked for afterwards,
and only if there is one, so that a sound family does not pay for compiling that.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound.lipschitz import culprits
from confbound.model import ConfMDP, Pair, Sparse, check_pair, conform, pair_is_valid
from confbound.numerics import Interval, compiled
from confbound.parametric._cover import Cover, halved, highest, is_tiny, shares_of
from confbound.parametric._family import Family
from confbound.parametric._functions import Box, Point, Traced, centre_of, is_enclosed, library_of

# The family is checked at one point in each of so many parts that are most in doubt.
_SUSPECTS = 16
# The search for a jump gives up after so many parts. The result then has no bound, and no error.
_MAX_PROBES = 1000


class Leads(NamedTuple):
    """Where a cover says to look for faults.

    Attributes:
        suspects: The points at which a row is likeliest not to be a distribution, likeliest first.
        is_in_doubt: Whether the search has failed to rule that out.
        unbounded: The smallest part with no bound, if there is one.
        is_bounded: Whether there is none.
    """

    suspects: Float[Array, "suspects n"]
    is_in_doubt: Bool[Array, ""]
    unbounded: Interval
    is_bounded: Bool[Array, ""]


def leads_of(cover: Cover, box: Interval, slack: Array) -> Leads:
    """Gathers the `Leads`. A part has no bound if its slack is not finite."""
    xp, doubt = library_of(cover), cover.findings.doubt
    is_unbounded = cover.is_used & ~xp.isfinite(slack)
    sizes = xp.where(cover.is_used & ~xp.isnan(doubt.size), doubt.size, -np.inf)
    places = highest(sizes, min(_SUSPECTS, len(sizes)))
    suspects = xp.where(cover.is_used[places, None], doubt.suspect[places], centre_of(box))
    smallest = xp.where(is_unbounded, shares_of(cover.parts, box).sum(-1), np.inf).argmin()
    unbounded = Interval(*(x[smallest] for x in cover.parts))
    return Leads(suspects, sizes.max() > 0, unbounded, ~is_unbounded.any())


@compiled
def pair_at(mdp: ConfMDP, family: Traced, point: Point) -> tuple[Pair, Bool[Array, ""]]:
    """Returns the family's pair at a point, and whether it is valid."""
    pair = conform(mdp, family(point))[1]
    return pair, pair_is_valid(mdp, pair)


def check_family(mdp: ConfMDP, family: Family, name: str, box: Box, point: Point) -> None:
    """Raises, naming θ, the state and the action, unless the family is a model at a point."""
    theta = box.unflattened(point)
    try:
        check_pair(*conform(mdp, family(theta), name), name)
    except ValueError as error:
        raise ValueError(f"At θ = {shown(theta)}, which is in the box: {error}") from None


def report(leads: Leads, functions: Sequence[Traced], box: Box) -> None:
    """Raises if a function cannot be enclosed, and warns if a row may not be a distribution."""
    if not leads.is_bounded:
        for function in functions:
            _check_enclosed(function, box, leads.unbounded)
    if leads.is_in_doubt:
        warnings.warn(
            f"A probability may be negative, or a row may not sum to 1, near θ = "
            f"{shown(box.unflattened(leads.suspects[0]))}, though none was seen to be. The result "
            "holds for each θ at which the rows are distributions.",
            stacklevel=3,
        )


def _check_enclosed(function: Traced, box: Box, first: Interval) -> None:
    """Raises, naming the operation, if there is a tiny part on which a function has no enclosure.

    Intervals are loose on a large part, so a divisor may only seem to reach 0 there. Halving cures
    that, and does not cure a jump. The search is depth first, in one part and then in the box.
    """
    waiting = [box.ends, first]
    for _ in range(_MAX_PROBES):
        if not waiting:
            return
        part = waiting.pop()
        probe = jax.device_get(_probe(function, part, box.ends))
        if probe.is_enclosed:
            continue
        if not probe.is_tiny:
            waiting += map(Interval, *probe.halves)
            continue
        place = shown(box.unflattened(centre_of(part)))
        if probe.successors_move:
            raise ValueError(
                f"The successors change with θ, near {place}. List every successor at every θ, and "
                "let only the probabilities and the rewards depend on it."
            )
        raise ValueError(
            f"No bound holds near θ = {place}: {culprits(probe.blame)}. Write it with continuous "
            "operations, such as `maximum` or `clip`, or choose a box on one side of that point."
        )


class _Probe(NamedTuple):
    """Whether a function can be enclosed on a part, why not, and where to look next."""

    is_enclosed: Bool[Array, ""]
    successors_move: Bool[Array, ""] | bool
    blame: dict[str, Array]
    is_tiny: Bool[Array, ""]
    halves: Interval


@compiled
def _probe(function: Traced, part: Interval, box: Interval) -> _Probe:
    """Tries to enclose a function on a part, and halves the part across its longest side."""
    results, blame = function.on(part)
    config = getattr(results, "config", None)
    successors_move = isinstance(config, Sparse) and ~is_enclosed(config.next_state)
    parts = Interval(part.lower[None], part.upper[None])
    halves = halved(parts, shares_of(parts, box))
    return _Probe(is_enclosed(results), successors_move, blame, is_tiny(part, box), halves)


def shown(theta: Any) -> Any:
    """Rounds parameters for a message."""
    rounded: Callable[[Any], Any] = np.vectorize(lambda x: float(f"{x:.6g}"))
    return jax.tree.map(lambda x: rounded(np.asarray(x)).tolist(), theta)

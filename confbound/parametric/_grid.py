"""Bounds the gain or the return on each cell of a uniform grid over the box, for a picture.

The cells are closed, and neighbours share a face, so together they cover the box.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from confbound.model import ConfMDP
from confbound.numerics import Interval, as_count, compiled
from confbound.parametric import _cover as covers, _faults as faults
from confbound.parametric._certify import gain_forms
from confbound.parametric._cover import Finding
from confbound.parametric._family import Family, traced_family
from confbound.parametric._functions import Box, Traced

# By default a grid over one parameter, or two, has so many cells on each side.
_CELLS = {1: 128, 2: 32}


class Grid(NamedTuple):
    """Bounds on cells, over the parameters that vary.

    Attributes:
        names: What those parameters are called.
        edges: For each of them, where its cells begin and end.
        bounds: The lower ends and the upper ends, each with an axis for each parameter. They hold
            everywhere on a cell. Both are NaN where no bound was found.
    """

    names: list[str]
    edges: list[np.ndarray]
    bounds: np.ndarray


def on_grid(
    mdp: ConfMDP, families: Mapping[str, Family], low: PyTree, high: PyTree, cells: int | None
) -> Grid:
    """Bounds the last family's return, less that of any before it, on each cell.

    One or two parameters must vary. Any other has the same value in `low` and `high`.
    """
    box = Box(low, high)
    lower, upper = np.asarray(box.ends)
    # A fixed parameter that is no float has been rounded outwards, by one step at most.
    varying = np.flatnonzero(np.nextafter(lower, np.inf) < upper)
    if len(varying) not in _CELLS:
        raise ValueError(
            f"One or two parameters must vary for a picture, not {len(varying)}. To hold one "
            "fixed, give it the same value in low and high."
        )
    count = _CELLS[len(varying)] if cells is None else as_count("cells", cells)
    edges = [np.linspace(lower[i], upper[i], count + 1, dtype=lower.dtype) for i in varying]
    shape = (count,) * len(varying)
    corners = np.tile(np.stack([lower, upper])[:, None], (1, count ** len(varying), 1))
    for i, side, places in zip(varying, edges, np.indices(shape), strict=True):
        corners[..., i] = side[places.ravel()], side[places.ravel() + 1]

    traced = [traced_family(mdp, family, box, name) for name, family in families.items()]
    mdp, sides = traced[0][0], tuple(side for _, side in traced)
    bounds, leads = _judge_all(mdp, sides, box.ends, Interval(*jnp.asarray(corners)))
    for name, family in families.items():
        faults.check_family(mdp, family, f"{name}(θ)", box, leads.suspects[0])
    faults.report(leads, sides, box)
    names = _names(box)
    return Grid([names[i] for i in varying], edges, np.reshape(bounds, (2, *shape)))


@compiled
def _judge_all(
    mdp: ConfMDP, sides: tuple[Traced, ...], box: Interval, parts: Interval
) -> tuple[Interval, faults.Leads]:
    """Returns each part's bounds, and where to look for faults."""
    findings = covers.judged(_judge, (mdp, sides), parts, max(side.size for side in sides))
    width = findings.bounds.upper - findings.bounds.lower
    leads = faults.leads_of(covers.new_cover(parts, findings, len(width)), box, width)
    return Interval(*(jnp.where(width < jnp.inf, x, jnp.nan) for x in findings.bounds)), leads


def _judge(mdp: ConfMDP, sides: tuple[Traced, ...], part: Interval) -> Finding:
    return gain_forms(mdp, sides, part)[1]


def _names(box: Box) -> list[str]:
    """Names each number of θ by its place in the user's pytree, as in `rates[1]`."""
    leaves: list[tuple[tuple, Array]] = jax.tree.leaves_with_path(box.unflattened(box.ends.lower))
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "θ")
        + (str(list(index)) if index else "")
        for path, leaf in leaves
        for index in np.ndindex(leaf.shape)
    ]

"""Users' params: checking them, comparing them, and stacking them."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from confbound.numerics import as_numbers, is_traced, refuse_narrowing, refuse_wrapping

Result = TypeVar("Result")


class Stack(NamedTuple):
    """Several params: the leaves that differ, with a leading axis, and those that they share."""

    own: PyTree
    shared: PyTree

    @staticmethod
    def of_one(params: PyTree) -> "Stack":
        arrays, others = eqx.partition(params, eqx.is_array)
        return Stack(jax.tree.map(lambda x: x[None], arrays), others)

    @staticmethod
    def of_shared(params: PyTree) -> "Stack":
        """One candidate, with no leading axis."""
        return Stack(*eqx.partition(params, False))

    @property
    def size(self) -> int:
        return next(map(len, jax.tree.leaves(self.own)), 1)

    def together(self) -> PyTree:
        """As one pytree, some of whose leaves have the leading axis."""
        return eqx.combine(self.own, self.shared)

    def first(self) -> PyTree:
        return eqx.combine(jax.tree.map(lambda x: x[0], self.own), self.shared)

    def map(self, function: Callable[..., Result], *rows: PyTree) -> Result:
        """`function(params, *row)` for each of the params, vectorised."""

        def one(own: PyTree, *row: PyTree) -> Result:
            return function(eqx.combine(own, self.shared), *row)

        return jax.vmap(one, axis_size=self.size)(self.own, *rows)


def copied(params: PyTree) -> PyTree:
    """New containers, modules and arrays, since a learner may update its own in place."""
    return jax.tree.map(lambda leaf: leaf.copy() if eqx.is_array(leaf) else leaf, params)


def either(condition: Array, new_params: PyTree, params: PyTree) -> PyTree:
    """`new_params` if the condition holds. What is not an array stays so if the two agree on it."""

    def pick(path: Any, new: Any, old: Any) -> Any:
        if not (eqx.is_array(new) or eqx.is_array(old)) and new == old:
            return old
        if not (eqx.is_array_like(new) and eqx.is_array_like(old)):
            raise ValueError(
                f"candidate{jax.tree_util.keystr(path)} is {new!r:.40}, where the params have "
                f"{old!r:.40}. In a pure update they may differ only in numbers."
            )
        return jnp.where(condition, new, old)

    return jax.tree.map_with_path(pick, new_params, params)


def part_way(params: PyTree, new_params: PyTree, share: Array) -> PyTree:
    """On the straight line between them."""
    for name, is_known in changed_leaves(params, new_params).items():
        if is_known and not is_float(named_leaves(new_params)[name]):
            raise ValueError(f"candidate{name} differs and is no float, so no line leads to it.")

    def between(old: Any, new: Any) -> Any:
        if old is new or not is_float(new):
            return old
        return jnp.where(old == new, old, old + share * (new - old)).astype(jnp.result_type(new))

    return jax.tree.map(between, params, new_params)


def is_float(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) or isinstance(leaf, float)


def named_leaves(params: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}


def mask_of(params: PyTree, names: Container[str]) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path) in names, params)


def changed_leaves(params: PyTree, new_params: PyTree) -> dict[str, bool]:
    """The names of those that may differ, with whether they are known to. Traced ones are not."""
    changed = {}
    known = named_leaves(params)
    for name, new in named_leaves(new_params).items():
        old = known.get(name)
        if old is None:
            changed[name] = True
        elif old is not new and is_traced((old, new)):
            changed[name] = False
        elif old is not new and _differ(as_numbers(old), as_numbers(new)):
            changed[name] = True
    return changed


def _differ(old: np.ndarray, new: np.ndarray) -> bool:
    """`new` may have a leading axis."""
    return old.shape not in (new.shape, new.shape[1:]) or bool(np.any(old != new))


def sanitised(params: PyTree, current: PyTree) -> tuple[PyTree, Bool[Array, ""]]:
    """The params with 0 for bad numbers, to keep the gradient finite, and whether they had none."""
    floats, others = eqx.partition(params, eqx.is_inexact_array)
    known = named_leaves(current)

    def is_good(path: Any, leaf: Array) -> Array:
        return jnp.isfinite(leaf) | (leaf == _counterpart(known, jax.tree_util.keystr(path), leaf))

    good = jax.tree.map_with_path(is_good, floats)
    floats = jax.tree.map(lambda leaf, good: jnp.where(good, leaf, 0), floats, good)
    valid = jnp.array([leaf.all() for leaf in jax.tree.leaves(good)], bool).all()
    return eqx.combine(floats, others), valid


def check_params(name: str, params: PyTree, current: PyTree) -> None:
    """An infinity in the current params is meant, as a limit that is off. A new one is a fault."""
    refuse_wrapping(name, params)
    refuse_narrowing(name, params)
    known = named_leaves(current)
    for path, leaf in named_leaves(params).items():
        old = _counterpart(known, path, leaf)
        if is_float(leaf) and not is_traced((leaf, old)):
            values = np.asarray(leaf)
            if not (np.isfinite(values) | (values == np.asarray(old))).all():
                raise ValueError(f"{name}{path} must be finite.")


def _counterpart(known: dict[str, Any], name: str, leaf: Any) -> Any:
    """The current params' leaf of this name, or NaN if they have none of a shape that fits."""
    old = known.get(name, np.nan)
    return old if np.shape(old) in (np.shape(leaf), np.shape(leaf)[1:]) else np.nan


def difference(params: PyTree, new_params: PyTree) -> str | None:
    """In a few words, the first way in which their structures or shapes differ, if they do."""
    old, new = named_leaves(params), named_leaves(new_params)
    for name in [*old, *new]:
        if name not in old or name not in new:
            return f"only one of them has an array or a number at params{name}"
        if (shape := np.shape(old[name])) != np.shape(new[name]):
            return f"params{name} has shape {shape} where it has {np.shape(new[name])}"
    if jax.tree.structure(params) != jax.tree.structure(new_params):
        return "they differ in a container's type, or in a static field such as brax's mj_model"
    return None


def check_alike(name: str, params: PyTree, new_params: PyTree) -> None:
    """For a candidate that has to take the place of the params in one compiled program."""
    if (how := difference(params, new_params)) is not None:
        raise ValueError(
            f"{name} must have the structure and shapes of params, but {how}. continuous.certify "
            "can compare params that are not alike. For brax, a dict of changes to env.sys keeps "
            "the structure."
        )


def check_candidate(name: str, params: PyTree, new_params: PyTree) -> None:
    """Each side is traced by itself, so the two may be networks of different sizes."""
    if isinstance(new_params, list | tuple) and not isinstance(params, list | tuple):
        raise ValueError(
            f"{name} must be one candidate, in the structure of params. For a list of them, use "
            "continuous.certify_batch."
        )
    known = named_leaves(params)
    for path, new in named_leaves(new_params).items():
        if path in known and np.ndim(known[path]) != np.ndim(new):
            raise ValueError(
                f"{name}{path} must have shape {np.shape(known[path])}, as in params, or another "
                f"with as many axes, not {np.shape(new)}. For a batch, use "
                "continuous.certify_batch."
            )
    check_params(name, new_params, params)


def is_list_of(params: PyTree, candidates: Any) -> bool:
    """Whether it lists candidates, and is not itself params that happen to be a list."""
    is_list = isinstance(candidates, list | tuple) and len(candidates) > 0
    return is_list and jax.tree.structure(candidates) != jax.tree.structure(params)


def as_stack(params: PyTree, candidates: PyTree | Sequence[PyTree]) -> Stack:
    """From a list of params that are all alike, or from params with a leading axis."""
    if is_list_of(params, candidates):
        for candidate in candidates:
            refuse_wrapping("candidates", candidate)
            refuse_narrowing("candidates", candidate)
        candidates = jax.tree.map(_stacked_unless_shared, *candidates)
    if jax.tree.structure(candidates) != jax.tree.structure(params):
        check_alike("candidates", params, candidates)
    has_axis = jax.tree.map(lambda old, new: np.ndim(new) > np.ndim(old), params, candidates)
    stack = Stack(*eqx.partition(candidates, has_axis))
    sizes = {len(leaf) for leaf in jax.tree.leaves(stack.own)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "candidates must be a list of params, or params in which some arrays have one more "
            f"leading axis, of one length. The lengths are {sorted(sizes)}."
        )
    refuse_narrowing("candidates", candidates)
    check_alike("candidates", params, stack.first())
    check_params("candidates", candidates, params)
    return stack


def _stacked_unless_shared(*leaves: Any) -> Any:
    if all(eqx.is_array(leaf) or type(leaf) is float for leaf in leaves):
        return jnp.stack([jnp.asarray(leaf) for leaf in leaves])
    if all(leaf == leaves[0] for leaf in leaves):
        return leaves[0]
    raise ValueError(
        f"candidates may differ only in arrays and floats, but not all have {leaves[0]!r}. Make "
        "such numbers arrays."
    )

"""Policies as people write them: with a memory, with a distribution, or with noise of their own."""

import inspect
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray, PyTree

# Keys that are folded in with these meet none that a user gets from `split`.
_FOR_SAMPLING = 2**31 - 1
_FOR_STREAMS = 2**31 - 2


class Remembering(NamedTuple):
    """The state of a system whose policy is recurrent."""

    state: PyTree
    carry: PyTree


def is_distribution(action: Any) -> bool:
    return callable(getattr(action, "sample", None)) and hasattr(action, "log_prob")


def sample_of(distribution: Any, key: PRNGKeyArray) -> Any:
    """distrax and TensorFlow Probability call the key `seed`, and the others take it first."""
    key = jax.random.fold_in(key, _FOR_SAMPLING)
    if "seed" in inspect.signature(distribution.sample).parameters:
        return distribution.sample(seed=key)
    return distribution.sample(key)


def with_fresh_streams(params: PyTree, key: PRNGKeyArray) -> PyTree:
    """New keys for the `nnx.Rngs` among the params, whose counts cannot go on between steps.

    Any other key among them may be meant to stay, as that of a fixed random map is.
    """
    nodes, structure = jax.tree.flatten(params, is_leaf=_is_stream_key)
    streams = [index for index, node in enumerate(nodes) if _is_stream_key(node)]
    for index in streams:
        own = jax.random.fold_in(jax.random.fold_in(key, _FOR_STREAMS), index)
        nodes[index] = jax.tree.map(
            lambda old, own=own: jax.random.split(own, old.shape), nodes[index]
        )
    return jax.tree.unflatten(structure, nodes) if streams else params


def is_statistic(node: Any) -> bool:
    """Whether it holds running averages: Flax's, Equinox's, or those of brax's normaliser."""
    kind = type(node)
    is_equinox_state = kind.__name__ == "State" and kind.__module__.startswith("equinox.")
    return is_equinox_state or _is_named(node, "BatchStat", "RunningStatisticsState")


def _is_stream_key(node: Any) -> bool:
    return _is_named(node, "RngKey")


def _is_named(node: Any, *names: str) -> bool:
    """`isinstance`, for the classes of libraries that are not imported."""
    return any(kind.__name__ in names for kind in type(node).__mro__)

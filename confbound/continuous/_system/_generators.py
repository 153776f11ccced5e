"""Notices when Python draws a random number while a user's function is traced.

Such a draw is compiled in as a constant, so every episode would get the same one. The jaxpr need
not show it, since `rng.random() < 0.2` is mostly False in every trace. But it moves the state of
its generator, so the states are compared before and after.

JAX remembers the trace of a jitted function, a branch or a loop's body, and does not run their
Python again. So the traces that are watched here are kept apart from all others, and are given up
once a generator has moved.
"""

import functools
import gc
import pickle
import random
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

Result = TypeVar("Result")

_KINDS = {np.random.Generator, np.random.RandomState, random.Random}

# JAX reuses a trace only under the same value of this context, which is the count below.
_context = jax.make_user_context()
_draws_seen = 0


def watched(call: Callable[[], Result], code: PyTree) -> tuple[Result, bool]:
    """Returns the result of a call that traces `code`, and whether a generator moved meanwhile."""
    global _draws_seen
    leaves, structure = jax.tree.flatten(eqx.filter(code, eqx.is_array_like, inverse=True))
    generators = _live_generators((_draws_seen, structure, *leaves))
    before = _states_of(generators)
    try:
        with _context(_draws_seen):
            result = call()
    finally:
        has_drawn = _states_of(generators) != before
        _draws_seen += has_drawn
    return result, has_drawn


@functools.lru_cache(16)
def _live_generators(key: Hashable) -> list[Any]:
    """Finds every generator that exists now, wherever a function may have hidden it.

    That takes about 0.1 s for each million objects, so it is done only once for each key.
    """
    return [x for x in gc.get_objects() if type(x) in _KINDS]


def _states_of(generators: list[Any]) -> bytes:
    """Returns their states, and those of the global generators, which `gc.freeze` could hide."""
    return pickle.dumps((generators, np.random.get_state(legacy=False), random.getstate()))

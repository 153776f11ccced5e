"""Where the candidates of `improve` come from, unless the user brings a learner."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from confbound.continuous._params import with_traced_floats
from confbound.continuous._search import (
    FIRST_SCALE,
    Found,
    Search,
    along_gradient,
    by_perturbation,
    trial_return,
)
from confbound.continuous._simulator import Simulator

_Method = Callable[[Search, Found, PyTree, PRNGKeyArray], Found]
# Perturbations take long steps, which can saturate a controller. So this share of their gain wins.
_HEAD_START = 0.5


class Searcher:
    """A learner that races gradients against perturbations, and keeps to the winner while it gains.

    A gradient through a simulator can be exact, absent, or misleading, and only a trial tells
    which. After a refusal it goes on from the refused candidate, so that small gains add up.
    """

    def __init__(self, system: PyTree, ascent: PyTree, horizon: int) -> None:
        self._system, self._ascent, self._horizon = system, ascent, horizon
        self._methods: list[_Method] = [by_perturbation]
        if system.differentiable:
            self._methods.insert(0, along_gradient)
        self._winner: _Method | None = None
        self._scale = jnp.asarray(FIRST_SCALE, float)
        self._last: PyTree | None = None

    def __call__(self, params: PyTree, key: PRNGKeyArray) -> PyTree:
        free, fixed = self._ascent.partition(params)
        refused = self._last is not None and not eqx.tree_equal(self._last, free)
        attempt = functools.partial(self._attempt, free, key, refused)
        self._last = with_traced_floats(attempt, self._system, fixed)
        return eqx.combine(self._last, fixed)

    def _attempt(
        self, free: PyTree, key: PRNGKeyArray, refused: bool, system: PyTree, fixed: PyTree
    ) -> PyTree:
        search = Search(Simulator(system, eqx.combine(free, fixed)), self._ascent, self._horizon)
        trial_key, search_key = jax.random.split(key)

        def worth(free: PyTree) -> float:
            return float(trial_return(search, free, fixed, trial_key))

        start = max([free, self._last], key=worth) if refused else free
        methods = self._methods if refused or self._winner is None else [self._winner]
        results = {}
        for method in list(methods):
            if found := self._run(method, search, Found(start, self._scale), fixed, search_key):
                results[method] = found.free
                self._scale = found.scale
        if len(results) > 1:
            gains = {method: worth(found) - worth(free) for method, found in results.items()}
            keeps_up = gains[along_gradient] >= _HEAD_START * gains[by_perturbation]
            self._winner = along_gradient if keeps_up else by_perturbation
            return results[self._winner]
        return next(iter(results.values()))

    def _run(
        self, method: _Method, search: Search, start: Found, fixed: PyTree, key: PRNGKeyArray
    ) -> Found | None:
        if (
            method is along_gradient
            and self._winner is None
            and not _has_gradient(search, start, fixed)
        ):
            self._methods.remove(method)
            return None
        return method(search, start, fixed, key)


def _has_gradient(search: Search, start: Found, fixed: PyTree) -> bool:
    """JAX cannot differentiate backwards through a while loop or a callback."""

    def worth(free: PyTree) -> PyTree:
        return trial_return(search, free, fixed, jax.random.key(0))

    jax.eval_shape(worth, start.free)
    try:
        jax.eval_shape(jax.grad(worth), start.free)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True

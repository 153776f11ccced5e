"""The best θ in a box, with an interval that holds the best return.

The upper end is the highest bound on any part of the box. The lower end is the same kind of bound,
from below, for one policy at the best point that has been tried. Both are true after every round,
so the search can be stopped at any time.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from confbound.model import Config, ConfMDP, Pair, allowed_actions, weights
from confbound.numerics import Interval, as_array, as_count, is_traced
from confbound.parametric import _faults as faults
from confbound.parametric._family import traced_family
from confbound.parametric._functions import Box, Traced, checked_precision
from confbound.parametric._search import Problem, Reason, Search


class Optimum(eqx.Module):
    """The result of `best`.

    Attributes:
        params: The best θ that was found.
        pair: Its configuration, with the best policy that was found for it.
        best_return: Holds the highest net return of any θ in the box. The net return of `pair` is
            at least the lower end. Both ends are Python floats.
        reason: Why the search stopped. Only "converged" means that `precision` was reached, but the
            interval is true for any reason. A callback sees "in progress".
        parts: How many parts the box was split into.

    Examples:
        >>> import confbound as cb
        >>> cb.parametric.Optimum(0.5, None, cb.Interval(1.0, 1.5), "converged", 16).reason
        'converged'
    """

    params: PyTree
    pair: Pair
    best_return: Interval
    reason: Reason = eqx.field(static=True)
    parts: int

    def __repr__(self) -> str:
        lower, upper = self.best_return
        found = f"params={faults.shown(self.params)}, best_return=[{lower}, {upper}]"
        return f"Optimum({found}, reason={self.reason!r})"


def best(
    mdp: ConfMDP,
    config: Callable[[PyTree], Config],
    low: PyTree,
    high: PyTree,
    *,
    cost: Callable[[PyTree], ArrayLike] | None = None,
    policy: Any = None,
    precision: float | None = None,
    parts: int = 2**17,
    max_seconds: float | None = None,
    callback: Callable[[Optimum], object] | None = None,
) -> Optimum:
    """Finds the best θ and policy together, and proves how much better any other could be.

    It is a loop in Python, which `jit` cannot trace. On a terminal it shows the interval as it
    narrows. Ctrl-C ends the search, and the result so far is returned.

    Args:
        mdp: The problem, which is discounted or has episodes.
        config: A JAX function from θ to a configuration, whose successors do not depend on θ.
        low: The least corner of the box, which is closed. It is an array, or a pytree of them.
        high: The greatest corner.
        cost: A JAX function from θ to one number, which is taken off the return.
        policy: A policy to keep, or a function from θ to one. By default the best one is sought.
        precision: The width of the interval to reach, in units of return. By default it is 0.1% of
            the return, or of the return's range over the box if that is larger.
        parts: The most parts that the box is split into.
        max_seconds: The search stops after the round in which so much time runs out. The first
            round compiles, and does not count.
        callback: Called with the `Optimum` so far, after each round.

    Returns:
        The `Optimum`.

    Examples:
        A machine that breaks less often costs more.

        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP(reward=[1.0, 0.0], discount=0.9, initial=[1.0, 0.0])
        >>> def config(rate):
        ...     return jnp.array([[[1 - rate, rate]], [[0.5, 0.5]]])
        >>> found = cb.parametric.best(mdp, config, 0.01, 0.5, cost=lambda rate: 0.1 / rate)
        >>> round(float(found.params), 1), round(float(found.best_return.upper), 1)
        (0.1, 7.6)
    """
    from rich.console import Console

    box, width = Box(low, high), checked_precision(precision)
    seconds = np.inf if max_seconds is None else max_seconds
    if not seconds >= 0:
        raise ValueError(f"max_seconds must be a number ≥ 0, not {max_seconds!r}.")
    family = _family_of(mdp, config, policy)
    mdp, traced = traced_family(mdp, family, box, "pair")
    problem = Problem(mdp, traced, _traced_cost(cost, box), box.ends, is_best=policy is None)
    if is_traced((problem, width)):
        raise ValueError("best is a loop in Python, so it cannot run under jit, vmap or grad.")
    check = functools.partial(faults.check_family, mdp, family, "pair(θ)", box)
    search = Search(problem, as_count("parts", parts), check)
    deadline, wanted = time.monotonic() + seconds, None if width is None else float(width)

    def result(reason: Reason) -> Optimum:
        cover, found, _ = state = search.state
        params = box.unflattened(found.point)
        return Optimum(params, found.pair, state.ends, reason, int(cover.count))

    try:
        with Console(stderr=True).status("Searching the box") as status:
            search.start()
            while (reason := search.reason(wanted, time.monotonic() < deadline)) == "in progress":
                search.advance()
                count, (lower, upper) = search.state.cover.count, search.state.ends
                status.update(f"{count:,} parts: from {lower:.8g} to {upper:.8g}")
                if callback is not None:
                    callback(result(reason))
    except KeyboardInterrupt:
        reason = "interrupted"
    faults.report(search.checked_leads(), (traced, problem.cost), box)
    return result(reason)


def _family_of(mdp: ConfMDP, config: Any, policy: Any) -> Callable[[PyTree], Pair]:
    """Pairs the configuration with the given policy, or else with the uniform one."""
    if not callable(config):
        raise ValueError(f"config must be a function of θ, not {type(config).__name__}.")

    def family(theta: PyTree) -> Pair:
        table: Any = config(theta)
        if isinstance(table, Pair):
            raise ValueError("config must return a configuration. Give its policy as `policy`.")
        if policy is not None:
            rows: Any = policy(theta) if callable(policy) else policy
            return Pair(rows, table)
        allowed = allowed_actions(mdp)
        rows = as_array("config(θ)", weights(table))
        shares = jnp.ones(rows.shape[:2]) if allowed is None else allowed
        return Pair(shares / shares.sum(-1, keepdims=True), table)

    return family


def _traced_cost(cost: Callable[[PyTree], ArrayLike] | None, box: Box) -> Traced:
    """Traces the cost, which is 0 by default, and checks that it is one number."""
    if not (cost is None or callable(cost)):
        raise ValueError(f"cost must be a function of θ, not {type(cost).__name__}.")

    def checked(theta: PyTree) -> Array:
        value = jnp.asarray(0.0 if cost is None else cost(theta))
        if value.shape:
            raise ValueError(f"cost must return one number, not an array {value.shape}.")
        return value

    return Traced(checked, box)

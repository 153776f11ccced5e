"""A model fitted to counts, with limits that hold the world with some confidence."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from confbound.model import Config, ConfMDP, live_states, on_support
from confbound.numerics import locate
from confbound.robust._tally import Steps, Tally, tally_of_counts, tally_of_steps
from confbound.robust._uncertainty import Uncertainty
from confbound.statistics import failure_probability, probability_limits

Mask = Bool[np.ndarray, "S A K"]


def from_counts(
    mdp: ConfMDP, counts: Any, *, possible: Any = None, confidence: float = 0.95
) -> tuple[Config, Uncertainty]:
    """The observed frequencies, and limits that hold all of the world's rows with `confidence`.

    That is so however the actions were chosen, and whenever the counting stopped. One event covers
    every candidate, so a policy may be chosen and judged on the same counts. A row with no counts
    may be anything. Only `robust.certify` speaks of the world: the other bounds would take the
    frequencies for the truth.

    Args:
        mdp: Its reward is taken as known, for every possible transition, seen or not. A log's own
            rewards are not read. Do not pass a loader's, which fills in what a table leaves out.
        counts: How often each transition was seen: `[S, A, S]`, a `Sparse` with counts in place of
            probabilities, or a `logs.Log` of one configuration. A step that terminates leads to its
            next state if that is terminal, and otherwise to the one terminal state of `mdp`. The
            log's states and actions must be in the model's order, so give `read_log` both.
        possible: Booleans in the shape of the counts, or `[S, A, S]` for a log, that mark all that
            can happen. They must come from knowledge of the system, and not from the counts. By
            default any row may lead to any state.
        confidence: The chance that all of the limits hold.

    >>> import confbound as cb
    >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
    >>> config, limits = cb.robust.from_counts(mdp, [[[700, 300]], [[0, 50]]])
    >>> [round(float(x[0, 0, 1]), 2) for x in (limits.lower, config, limits.upper)]
    [0.25, 0.3, 0.36]
    """
    if not isinstance(mdp, ConfMDP):
        raise ValueError(f"mdp must be a ConfMDP, not {type(mdp).__name__}.")
    failure_probability(confidence)
    log_failure = math.log1p(-confidence)
    if isinstance(counts, Steps):
        tally = tally_of_steps(mdp, counts, dense=possible is not None)
    else:
        tally = tally_of_counts(mdp, counts)
    used = _used_rows(mdp, tally.counts.shape[1])
    elsewhere = None
    if possible is None and tally.next_state is not None:
        # Half of the risk goes to the successors that were seen, and half to all of the others.
        log_failure -= math.log(2)
        allowed = tally.counts > 0
        entries = used.sum() * len(used)
        elsewhere = _unseen_mass(tally, log_failure - math.log(max(used.sum(), 1)))
    else:
        allowed = _checked_possible(possible, tally)
        entries = _free_entries(allowed)[used].sum()
    lower, upper = _limits(tally, allowed, log_failure - math.log(max(entries, 1)))
    if elsewhere is None:
        # A row's only possible successor is certain.
        lower[allowed & (allowed.sum(-1, keepdims=True) == 1)] = 1

    dtype = mdp.initial.dtype
    uncertainty = Uncertainty(
        lower=_rounded(lower, dtype, towards=0),
        upper=_rounded(upper, dtype, towards=1),
        elsewhere=None if elsewhere is None else _rounded(elsewhere, dtype, towards=1),
        basis="statistical",
    )
    next_state = None if tally.next_state is None else jnp.asarray(tally.next_state, "int32")
    return on_support(next_state, jnp.asarray(_frequencies(tally, allowed), dtype)), uncertainty


def _used_rows(mdp: ConfMDP, actions: int) -> Bool[np.ndarray, "S A"]:
    """Those that a policy can use. The limits of the others may fail without harm."""
    if mdp.action_metric is not None and mdp.action_metric.size != actions:
        raise ValueError(f"counts has {actions} actions, but mdp has {mdp.action_metric.size}.")
    available = np.ones(actions, bool) if mdp.available is None else np.asarray(mdp.available)
    return np.asarray(live_states(mdp))[:, None] & available


def _checked_possible(possible: Any, tally: Tally) -> Mask:
    shape = tally.counts.shape
    allowed = np.ones(shape, bool) if possible is None else np.asarray(possible)
    if allowed.shape != shape or allowed.dtype != bool:
        raise ValueError(f"possible must be booleans {shape}, not {allowed.dtype} {allowed.shape}.")
    if (seen := ~allowed & (tally.counts > 0)).any():
        place = locate(seen, ("state", "action", "successor"))[1]
        raise ValueError(f"possible is false{place}, but that transition was seen.")
    # A row in which nothing is possible belongs to a terminal state or an unavailable action.
    return allowed | ~allowed.any(-1, keepdims=True)


def _free_entries(allowed: Mask) -> np.ndarray:
    """How many of a row's limits can fail apart. Of two successors, each mirrors the other."""
    successors = allowed.sum(-1)
    return np.where(successors > 2, successors, successors - 1)


def _limits(tally: Tally, allowed: Mask, log_failure: float) -> tuple[np.ndarray, np.ndarray]:
    """A step with no recorded successor counts against whichever limit is being set.

    To drop such steps would favour the successors that do get recorded, such as an episode's end.
    """
    unknown = tally.unknown[..., None]
    trials = tally.counts.sum(-1, keepdims=True) + unknown
    lower, upper = probability_limits(tally.counts, trials, log_failure)
    if unknown.any():
        _, upper = probability_limits(tally.counts + unknown, trials, log_failure)
    return lower, upper * allowed


def _unseen_mass(tally: Tally, log_failure: float) -> Float[np.ndarray, "S A"]:
    """At least the chance of all the successors that a row has not been seen to reach.

    Which those are depends on the counts, so the risk is spread over every set that they could be:
    a share 1/(j(j + 1)) for having seen j successors, in equal parts among the ways to choose them.
    """
    from scipy.special import gammaln

    states = len(tally.counts)
    seen = np.count_nonzero(tally.counts, axis=-1)
    log_ways = gammaln(states + 1) - gammaln(seen + 1) - gammaln(states - seen + 1)
    log_share = -np.log(np.maximum(seen * (seen + 1), 1)) - log_ways
    trials = tally.counts.sum(-1) + tally.unknown
    _, upper = probability_limits(tally.unknown, trials, log_failure + log_share)
    return np.where(seen < states, upper, 0)


def _frequencies(tally: Tally, allowed: Mask) -> np.ndarray:
    """A row with no counts is uniform."""
    uniform = allowed | ~allowed.any(-1, keepdims=True)
    counts = np.where(tally.counts.any(-1, keepdims=True), tally.counts, uniform)
    return counts / counts.sum(-1, keepdims=True)


def _rounded(limits: np.ndarray, dtype: np.dtype, *, towards: int) -> Array:
    stored = limits.astype(dtype)
    inward = stored < limits if towards else stored > limits
    return jnp.asarray(np.where(inward, np.nextafter(stored, dtype.type(towards)), stored))

"""Runs a policy over the rows, and computes its importance ratios ρ = π(a) / β(a).

Here π is the policy, and β is the propensity: the logging policy's probability of the logged
action. Ratios are kept as logarithms, each with a bound on its rounding error.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from confbound.numerics import (
    Snapshot,
    as_function,
    digest_of,
    finite_or_zero,
    float_dtype,
    for_each_row,
    frozen,
    growth,
    magnitude,
    pinned,
)
from confbound.offpolicy._dataset import Dataset, refuse_half_precision

Policy = Callable[[PyTree, PyTree], Any]

# Weights are clipped at the exponential of this, which is safe. No bet could use a larger one.
LOG_CAP = 20.0
# In place of log 0, so that sums and products of it stay numbers.
_NEVER = -1e25
_EXCESS = 1e-4
# Probabilities that were rounded sum to 1 within the first, or with two decimals within the second.
_ROUNDED_SUM, _COARSE_SUM = 1e-3, 0.025
# A label such as 9.99 or (2, 3).
_NUMBERS = re.compile(r"(?=.*\d)[-+\d.,eE() ]+")


class Ratios(NamedTuple):
    """For each row, ρ = π(a) / β(a).

    Attributes:
        log: log ρ, or NaN where the policy gave no probability.
        error: How far rounding may have moved that.
        covered: With every β known, the policy's mass on the actions whose ρ is below the cap.
        largest: The largest ρ among those.
    """

    log: Float[Array, " n"]
    error: Float[Array, " n"]
    covered: Float[Array, " n"] | None
    largest: Float[Array, " n"] | None

    @property
    def least_log(self) -> Float[Array, " n"]:
        """The logarithm of each ratio, rounded down. A NaN is first replaced with 0."""
        return finite_or_zero(self.log) - self.error


class Comparison(NamedTuple):
    """The importance ratios of the candidate, and of the current policy if one was given.

    Attributes:
        distance: At least the total variation between the two, if it is known and of use.
        is_known_action: Whether the logits have a place for the logged action.
        likeness: For each set of logits that either policy gave, 1 if they would also do as
            probabilities, -1 if not, and 0 if they are uniform, which they are in both readings.
    """

    candidate: Ratios
    current: Ratios | None
    distance: Float[Array, " n"] | None
    is_known_action: Bool[Array, " n"]
    likeness: Int[Array, "n outputs"]

    @property
    def policies(self) -> list[Ratios]:
        return [self.candidate] if self.current is None else [self.candidate, self.current]


class _Chances(NamedTuple):
    """What a policy says of one row.

    `taken` is the log-probability of the logged action, and `every` that of each action if they can
    be listed. `terms` counts the numbers that were summed, for the rounding error. The rest is as
    in `Comparison`.
    """

    taken: Array
    every: Float[Array, " A"] | None
    terms: int
    is_known_action: Array
    likeness: Int[Array, " outputs"]


class Always(eqx.Module):
    """Stands in for the params of any policy, as the rule that takes one action everywhere."""

    logits: Float[Array, " A"]

    @staticmethod
    def taking(action: int, actions: int) -> "Always":
        return Always(jnp.asarray(np.where(np.arange(actions) == action, 0, -np.inf)))


class _Reader(eqx.Module):
    """Wraps a policy so that it returns arrays, since a distribution need not be a pytree."""

    policy: Policy
    actions: int | None = eqx.field(static=True)
    labels: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, params: PyTree, observation: PyTree, action: PyTree) -> _Chances:
        output = params.logits if isinstance(params, Always) else self.policy(params, observation)
        is_position = isinstance(action, jax.Array) and jnp.issubdtype(action.dtype, jnp.integer)
        if is_position and hasattr(output, "log_prob"):
            _refuse_numbers_as_labels(self.labels)
        return _chances(output, action, self.actions)


def _refuse_numbers_as_labels(labels: tuple[str, ...]) -> None:
    """Raises if actions are numbers that differ from their positions.

    A distribution over doses would expect the dose, and a categorical one its position.
    """
    for position, label in enumerate(labels):
        if label != str(position) and _NUMBERS.fullmatch(label):
            raise ValueError(
                f"The action {label} is stored as its position, {position}, and the policy's "
                "log_prob might expect either. Return logits, one for each of action_labels. Or "
                "make each number its own position: for doses from 1 to 5, give the reader "
                "actions=6, or give a Dataset the doses themselves and no action_labels."
            )


def reader_of(data: Dataset, policy: Policy, params: PyTree) -> Snapshot:
    """Wraps and traces the policy for `compare`."""
    actions = data.probability.shape[1] if data.probability.ndim == 2 else None
    reader = _Reader(as_function("policy", policy), actions, data.action_labels or ())
    return Snapshot(reader, digest_of(reader, params, *blank_row((data.observation, data.action))))


def blank_row(rows: PyTree) -> PyTree:
    """Returns zeros in the shape of one row, with which to trace a function."""
    return jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), rows)


def compare(data: Dataset, policy: Snapshot, params: PyTree, current: PyTree | None) -> Comparison:
    """Computes the ratios of `params`, and of `current` if given, in one pass over the rows."""
    is_single = data.episodes.order is None
    named = None if data.action_labels is None else len(data.action_labels)
    rows = data.observation, data.action, data.probability
    return for_each_row(_compare_row, (policy, params, current, is_single, named), rows)


@eqx.filter_jit
def action_shares(data: Dataset, policy: Snapshot, params: PyTree, actions: int) -> Array:
    """Returns the policy's mean probability of each action, over single decisions.

    A policy that does not list its actions is asked about so many.
    """
    chances = for_each_row(
        _every_chance, (policy, params, actions), (data.observation, data.action)
    )
    return jax.vmap(data.episodes.mean, 1)(chances)


def _every_chance(
    policy: Snapshot, params: PyTree, actions: int, observation: PyTree, action: Array
) -> Float[Array, " A"]:
    every = policy(params, observation, action).every
    if every is None:
        each = np.arange(actions).astype(action.dtype)
        every = jax.vmap(lambda x: policy(params, observation, x).taken)(each)
    return jnp.exp(every)


def _compare_row(
    policy: Snapshot,
    params: PyTree,
    current: PyTree | None,
    is_single: bool,
    named: int | None,
    observation: PyTree,
    action: PyTree,
    probability: Array,
) -> Comparison:
    """Computes one row of `compare`.

    `is_single` says that each row is a whole episode, which is when the total variation is of use.
    `named` is the number of `action_labels`, or None if there are none.
    """
    new = policy(params, observation, action)
    if new.every is not None and named not in (None, len(new.every)):
        raise ValueError(
            f"The policy gives {len(new.every)} logits, but the data have {named} action_labels, "
            "and the logits must follow those. To list them all, give the reader `actions`."
        )
    candidate = _ratios(new, action, probability)
    if current is None:
        return Comparison(candidate, None, None, new.is_known_action, new.likeness)
    old = policy(current, observation, action)
    distance = None
    if is_single and new.every is not None and old.every is not None:
        distance = _total_variation(new.every, old.every)
    ratios = _ratios(old, action, probability)
    is_known_action = new.is_known_action & old.is_known_action
    likeness = jnp.concatenate([new.likeness, old.likeness])
    return Comparison(candidate, ratios, distance, is_known_action, likeness)


def _chances(output: Any, action: PyTree, actions: int | None) -> _Chances:
    """Reads a policy's output, which is a distribution, logits, or one of those for each part.

    `actions` is the number of actions if the log has a probability for each, and otherwise None.
    """
    if hasattr(output, "log_prob"):
        return _from_distribution(output, action, actions)
    if isinstance(action, jax.Array):
        return _from_logits(output, action, actions)
    try:
        outputs = jax.tree.structure(action).flatten_up_to(output)
    except ValueError:
        raise ValueError(
            "The action has parts, so the policy must return logits or a distribution for each, "
            "arranged as they are, or one object with `log_prob` for all."
        ) from None
    parts = list(map(_chances, outputs, jax.tree.leaves(action), [None] * len(outputs)))
    taken, _, terms, is_known_action, likeness = zip(*parts, strict=True)
    flags = jnp.stack(is_known_action).all(), jnp.concatenate(likeness)
    return _Chances(jnp.stack(taken).sum(), None, sum(terms), *flags)


def _from_distribution(distribution: Any, action: PyTree, actions: int | None) -> _Chances:
    """Does the work of `_chances` for an object with `log_prob`."""

    def log_prob(action: PyTree) -> Array:
        logs = jnp.asarray(distribution.log_prob(action))
        if logs.size != 1 and logs.shape != getattr(action, "shape", None):
            raise ValueError(
                f"For one action, the policy's log_prob has shape {logs.shape}. It must be one "
                "number, or one for each coordinate of the action."
            )
        refuse_half_precision("The policy's log_prob", logs)
        return logs.astype(float_dtype(logs)).sum()

    coordinates = sum(part.size for part in jax.tree.leaves(action))
    # A distribution has no logit to lack, and cannot be mistaken for probabilities.
    flags = jnp.array(True), jnp.full(1, -1, np.int8)
    if actions is None:
        return _Chances(log_prob(action), None, coordinates, *flags)
    every = jax.vmap(log_prob)(jnp.arange(actions))
    # A density over integers, or a log_prob that ignores its action, is no distribution.
    every = jnp.where(jax.nn.logsumexp(frozen(every)) > _EXCESS, jnp.nan, every)
    return _Chances(every[action.astype(int)], every, actions, *flags)


def _from_logits(output: Any, action: Array, actions: int | None) -> _Chances:
    """Does the work of `_chances` for logits, which have a last axis over the choices."""
    if not isinstance(output, (jax.Array, np.ndarray, list)):
        raise ValueError(
            "policy(params, observation) must return logits or an object with `log_prob`, not a "
            f"{type(output).__name__}."
        )
    if jnp.issubdtype(action.dtype, jnp.floating):
        raise ValueError(
            "The actions are floats, so the policy must return an object with `log_prob`. If they "
            "are choices, store them as integers."
        )
    output = jnp.asarray(output)
    logits = output.astype(float_dtype(output))
    action = action.astype(int).reshape(()) if action.size == 1 else action.astype(int)
    if not logits.ndim or logits.shape[:-1] != action.shape or logits.shape[-1] < 2:
        raise ValueError(
            f"For one observation, the policy gives logits of shape {logits.shape}. It must give "
            "one logit for each action, and so at least two."
        )
    if actions not in (None, logits.shape[-1]):
        raise ValueError(
            f"The policy gives {logits.shape[-1]} logits, but the log has the probabilities of "
            f"{actions} actions. Give an action that is never logged a probability of 0."
        )
    every = jax.nn.log_softmax(logits)
    is_taken = jnp.arange(logits.shape[-1]) == action[..., None]
    is_known_action = ((action >= 0) & (action < logits.shape[-1])).all()
    taken = jnp.where(is_taken, every, 0).sum()
    listed = None if action.ndim else every
    return _Chances(taken, listed, logits.size, is_known_action, _likeness(output))


def _likeness(logits: Array) -> Int[Array, " 1"]:
    """Returns 1 if the logits could be probabilities, 0 if uniform ones, and otherwise -1."""
    is_float = jnp.issubdtype(logits.dtype, jnp.floating)
    tolerance = max(_ROUNDED_SUM, 2 * float(jnp.finfo(logits.dtype).eps) if is_float else 0)
    logits = frozen(logits).astype(float_dtype(logits))
    has_two_decimals = (jnp.abs(100 * logits - jnp.round(100 * logits)) < 1e-4).all()
    tolerance = jnp.where(has_two_decimals, _COARSE_SUM, tolerance)
    # A negative entry counts as 2, which spoils the sum.
    sums = jnp.where(logits >= 0, logits, 2).sum(-1)
    is_uneven = (logits != logits[..., :1]).any()
    likeness = jnp.where((jnp.abs(sums - 1) <= tolerance).all(), is_uneven, -1)
    return likeness.astype(np.int8)[None]


def _ratios(chances: _Chances, action: PyTree, probability: Array) -> Ratios:
    """Divides by the propensity. If every action has one, it also finds what a baseline needs."""
    dtype = float_dtype(chances.taken, probability)
    # Both were rounded in their own dtypes, which may be coarser than that of the ratio.
    coarse = min(chances.taken.dtype, probability.dtype, key=lambda each: each.itemsize)
    # The relative error of a logarithm: two roundings for each summed term, and a fixed margin.
    share = growth(2 * chances.terms + 16, coarse).astype(dtype)
    probability = probability.astype(dtype)
    if not probability.ndim:
        return Ratios(*_log_ratio(chances.taken, probability, share), None, None)
    assert chances.every is not None
    # The division may flush a probability to 0, so all later uses must see the same result.
    probability = pinned(probability / probability.sum())
    logs, errors = _log_ratio(chances.every, probability, share)
    is_covered = (probability > 0) & (logs <= LOG_CAP)
    covered = jnp.where(is_covered, jnp.exp(chances.every), 0).sum()
    largest = jnp.exp(jnp.where(is_covered, logs + errors, _NEVER).max())
    place = action.astype(int)
    # `covered` is rounded down and `largest` up, which is the safe side for a baseline.
    return Ratios(logs[place], errors[place], covered * (1 - 2 * share), largest * (1 + share))


def _log_ratio(log_chance: Array, probability: Array, share: Array) -> tuple[Array, Array]:
    """Returns log(chance / probability), and a bound on its rounding error.

    `share` is the relative error of each logarithm.
    """
    is_number = log_chance < jnp.inf
    above = jnp.where(log_chance > _NEVER, log_chance, _NEVER)
    below = jnp.log(jnp.where(probability > 0, probability, 1))
    error = frozen(share * (jnp.abs(finite_or_zero(above)) + jnp.abs(below) + 1))
    return jnp.where(is_number, above - below, jnp.nan), error


def _total_variation(new: Float[Array, " A"], old: Float[Array, " A"]) -> Array:
    """Returns the total variation between two policies, given as log-probabilities, rounded up.

    Mass that either policy puts on no listed action counts in full.
    """
    new, old = finite_or_zero(jnp.exp(new)), finite_or_zero(jnp.exp(old))
    overlap = (new + old - magnitude(new - old)).sum() / 2
    # The overlap is Σ min(new, old). The margin pays for rounding it and the exponentials.
    return 1 - overlap + growth(8 * len(new) + 64, overlap.dtype)

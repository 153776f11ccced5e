"""Logged decisions: what was seen, what was done and how likely that was, and what it paid."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from confbound.numerics import (
    SUM_TOLERANCE,
    as_array,
    as_floats,
    concrete,
    float_dtype,
    is_traced,
)
from confbound.offpolicy._episodes import Episodes, arrange, single_steps

_MISSING = "", "None", "nan", "<NA>"


class BadRow(ValueError):
    """A fault in one row, which a reader can name as its file does."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(f"Row {row}: {cause}.")
        self.row = row
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return BadRow, (self.row, self.cause)


class Dataset(eqx.Module):
    """A log with one entry for each step, and the logger's probability of what it did.

    Episodes must be independent and alike, and none may be left out for its outcome. Rows that
    share a customer or a patient are one episode. An episode's rows run from its first step with
    none missing, and only its end may be cut off.

    What `episodes`, `time` and `take` hold or return is not a stable interface.

    Args:
        observation: `[n, ...]`, or a dict or tuple of such arrays, as recorded before the action.
        action: Integers from 0 for a choice, and floats for a continuous action, as drawn before
            any clipping. A dict or tuple holds an action in parts, such as a configuration too.
        reward: `[n]`.
        probability: The logger's, of the whole action that it took: `[n]`, and a density if the
            action is continuous. Or `[n, A]`, of every action, which allows a `Baseline`. A value
            that is too small makes certificates false, so never round one down.
        episode: A name or number for each row's episode. By default each row is a whole episode.
        step: Counts each episode's rows, from 0 or from 1. By default they are in time order.
        terminated: Whether nothing could be earned after the row. It is required with `episode`.
            An episode whose last row lacks it was cut short.
        time: When each action was drawn, as numbers or dates, for `improve` with a logger that
            learns. By default the rows are in that order. The order in which rewards came in, or in
            which episodes ended, will not do.
        fitted: Whether the probabilities come from a model that was fitted to the log. Then a
            certificate is only an estimate.
        feature_labels: A name for each column of `observation`.
        action_labels: A name for each action.
        costs: Whether the rewards are costs with their sign changed.

    Examples:
        >>> import confbound as cb
        >>> data = cb.offpolicy.Dataset([[0.3], [1.2]], [0, 1], [0.0, 1.0], [0.9, 0.1])
        >>> len(data)
        2
    """

    observation: PyTree
    action: PyTree
    reward: Float[Array, " n"]
    probability: Float[Array, "n *A"]
    episodes: Episodes
    time: Int[Array, " n"] | None
    valid: Bool[Array, ""]
    fitted: bool = eqx.field(static=True)
    feature_labels: tuple[str, ...] | None = eqx.field(static=True)
    action_labels: tuple[str, ...] | None = eqx.field(static=True)
    costs: bool = eqx.field(static=True)

    def __init__(
        self,
        observation: PyTree,
        action: PyTree,
        reward: ArrayLike,
        probability: ArrayLike,
        *,
        episode: Any = None,
        step: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        time: Any = None,
        fitted: bool = False,
        feature_labels: Iterable[object] | None = None,
        action_labels: Iterable[object] | None = None,
        costs: bool = False,
    ) -> None:
        self.reward = as_floats("reward", reward)
        if self.reward.ndim != 1 or not self.reward.size:
            raise ValueError(f"reward must have one number for each row, not {self.reward.shape}.")
        count = len(self.reward)
        self.observation = _parts("observation", observation, count)
        self.action = _parts("action", action, count)
        self.probability = _probabilities(probability, count)
        self.episodes, are_episodes = _episodes(episode, step, terminated, count)
        self.time = None if time is None else _ranks(time, self.episodes)
        self.fitted = bool(fitted)
        self.feature_labels = None if feature_labels is None else tuple(map(str, feature_labels))
        self.action_labels = None if action_labels is None else tuple(map(str, action_labels))
        self.costs = bool(costs)
        self.valid = jnp.asarray(are_episodes & _none_of(_faults(self)))

    def __len__(self) -> int:
        return self.reward.shape[-1]

    def take(self, places: np.ndarray) -> tuple["Dataset", np.ndarray]:
        """The whole episodes at these places among the arranged rows, and where their rows were."""
        episodes = self.episodes
        rows = places if episodes.order is None else np.asarray(episodes.order)[places]
        fields = self.observation, self.action, self.reward, self.probability
        taken = jax.tree.map(lambda x: np.asarray(x)[rows], fields)
        if episodes.order is None:
            return Dataset(*taken, **self._notes()), rows
        episode = np.cumsum(np.asarray(episodes.step)[places] == 0)
        terminated = np.asarray(episodes.terminated)[places]
        return Dataset(*taken, episode=episode, terminated=terminated, **self._notes()), rows

    def _notes(self) -> dict[str, Any]:
        names = "fitted", "feature_labels", "action_labels", "costs"
        return {name: getattr(self, name) for name in names}


def _parts(name: str, given: PyTree, count: int) -> PyTree:
    def checked(part: Any) -> Array:
        array = as_array(name, part)
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} has shape {array.shape}, but there are {count:,} rewards.")
        return array

    return jax.tree.map(checked, given, is_leaf=lambda node: isinstance(node, list))


def _probabilities(given: Any, count: int) -> Array:
    known = concrete(given)
    if known is not None and known.dtype == object:
        # None becomes NaN, so that the error can name its row.
        given = known = np.where(np.equal(known, None), np.nan, known).astype(float)  # pyright: ignore
    array = as_array("probability", given)
    if array.shape[:1] != (count,) or array.ndim > 2:
        raise ValueError(
            f"probability must have shape ({count},), for the whole action that was taken, or "
            f"({count}, actions), not {array.shape}."
        )
    refuse_half_precision("probability", array)
    dtype = float_dtype(array)
    if known is None:
        return array.astype(dtype)
    # JAX would take these for 0. Raising a probability is safe.
    least = 2 * float(jnp.finfo(dtype).tiny)
    return as_array("probability", np.where((known > 0) & (known < least), least, known), dtype)


def refuse_half_precision(name: str, array: Array) -> None:
    if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4:
        raise ValueError(
            f"{name} is {array.dtype}, whose rounding would bias every weight. Compute it in "
            "float32, from the logits on."
        )


def _episodes(episode: Any, step: Any, terminated: Any, count: int) -> tuple[Episodes, Any]:
    """With whether they are sound, which is in doubt only while they are traced."""
    if episode is None:
        if step is not None or terminated is not None:
            raise ValueError("step and terminated need `episode`, to say which rows go together.")
        return single_steps(count), True
    if terminated is None:
        raise ValueError(
            "With `episode`, give `terminated`: true where nothing more could be earned, and false "
            "where the episode went on or was cut short."
        )
    numbers = episode if is_traced(episode) else _numbered(np.asarray(episode))
    flags = as_array("terminated", terminated)
    steps = None if step is None else as_array("step", step)
    for name, column in {"episode": numbers, "terminated": flags, "step": steps}.items():
        if column is not None and column.shape != (count,):
            raise ValueError(f"{name} has shape {column.shape}, but there are {count:,} rewards.")
    flags = flags if is_traced(flags) else np.asarray(flags)
    are_flags = _none_of({"terminated is neither true nor false": (flags != 0) & (flags != 1)})
    episodes, faults = arrange(numbers, steps, flags != 0)
    return episodes, are_flags & _none_of(faults, episodes.order)


def _numbered(names: np.ndarray) -> np.ndarray:
    """Numbers the episodes in the order in which they first appear."""
    comparable = names.astype(str) if names.dtype == object else names
    is_missing = np.isin(comparable, _MISSING) if comparable.dtype.kind == "U" else names != names
    _none_of({"the episode is missing": is_missing})
    _, first, number = np.unique(comparable, return_index=True, return_inverse=True)
    return first[number].reshape(names.shape)


def _ranks(time: Any, episodes: Episodes) -> Array:
    """Only the order matters, and a date would not fit into JAX's numbers."""
    if np.shape(time) != (count := len(episodes.step),):
        raise ValueError(f"time has shape {np.shape(time)}, but there are {count:,} rewards.")
    if is_traced(time):
        return time
    time = np.asarray(time)
    if time.dtype.kind in "US" or isinstance(time[0], str):
        raise ValueError("time is text, which has another order. Give numbers or dates.")
    _none_of({"the time is missing": time != time})
    ranks = np.unique(time, return_inverse=True)[1]
    if not is_traced(episodes):
        refuse_going_back(ranks, episodes)
    return jnp.asarray(ranks, np.int32)


def refuse_going_back(time: np.ndarray, episodes: Episodes) -> None:
    goes_back = (np.diff(episodes.arranged(time), prepend=0) < 0) & (np.asarray(episodes.step) > 0)
    _none_of({"it happened before the step that it follows": goes_back}, episodes.order)


def _faults(data: Dataset) -> dict[str, Any]:
    """For each fault, the rows that have it."""
    fields = data.action, data.reward, data.probability
    xp = jnp if is_traced(fields) else np
    action, reward, probability = jax.tree.map(xp.asarray, fields)
    parts = [part.reshape(len(reward), -1) for part in jax.tree.leaves(action)]
    is_discrete = not any(jnp.issubdtype(part.dtype, jnp.floating) for part in parts)
    faults = {
        "the reward is missing or infinite": ~xp.isfinite(reward),
        "the action is missing or infinite": ~xp.isfinite(xp.hstack(parts)).all(1),
        "the probability is missing or infinite": (
            ~xp.isfinite(probability).reshape(len(reward), -1).all(1)
        ),
    }
    taken = probability
    if probability.ndim == 2:
        if not (is_discrete and getattr(action, "ndim", None) == 1):
            raise ValueError(
                "A probability for every action needs one integer action in each row. Otherwise "
                "give one number for each row: the probability or density of the whole action."
            )
        actions = probability.shape[1]
        faults[f"the action is not from 0 to {actions - 1}"] = (action < 0) | (action >= actions)
        faults["a probability is negative"] = (probability < 0).any(1)
        faults[
            f"the probabilities do not sum to 1 within {SUM_TOLERANCE:g}. If they were rounded, "
            "give only that of the action taken, rounded up"
        ] = abs(probability.sum(1) - 1) > SUM_TOLERANCE
        taken = probability[xp.arange(len(reward)), action.astype(np.int32).clip(0, actions - 1)]
    faults[
        "the action that was taken has a probability of 0 or less. If that is its logarithm, give "
        "the probability itself"
    ] = taken <= 0
    faults["the probability is above 1, which only a continuous action's density can be"] = (
        is_discrete & (taken > 1 + SUM_TOLERANCE)
    )
    return faults


def _none_of(faults: dict[str, Any], rows: Any = None) -> Any:
    """Raises for a fault that is known. Whether there is no other may be traced."""
    sound = True
    for cause, faulty in faults.items():
        if is_traced(faulty):
            sound &= ~faulty.any()
        elif faulty.any():
            place = int(faulty.argmax())
            raise BadRow(place if rows is None else int(rows[place]), cause)
    return sound

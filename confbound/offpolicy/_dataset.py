"""A log of decisions, with each one's observation, action, propensity and reward."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from confbound.numerics import SUM_TOLERANCE, as_array, concrete, float_dtype, is_traced
from confbound.offpolicy._design import checked_design, contradictions, on_every_row, rows_fit
from confbound.offpolicy._episodes import Episodes
from confbound.offpolicy._rows import check_repeats, check_steps, episodes_of, features_of, ranks_of
from confbound.steps import (
    Assume,
    as_columns,
    assumptions,
    none_of,
    possible_strata,
    propensities_hold,
    row_keys,
)


class Dataset(eqx.Module):
    """A log with one entry for each step, and the logging policy's probability of what it did.

    Episodes must be independent and alike, and none may be left out for its outcome. Rows that
    share a customer or a patient are one episode, or one `unit`. An episode's rows run from its
    first step with none missing, and only its end may be cut off.

    The rows are checked for signs that this is not so, and for probabilities that they contradict.
    An error names the cause, and what to `assume` if the log is sound. Build it outside `jit` if
    you can, since most of those checks need concrete values.

    What `episodes`, `time`, `propensity` and `take` hold or return is not a stable interface.

    Args:
        observation: `[n, ...]`, or a dict or tuple of such arrays, as recorded before the action.
        action: Integers from 0 for a choice, and floats for a continuous action, as drawn before
            any clipping. A dict or tuple holds an action in parts, such as a configuration too.
        reward: `[n]`.
        probability: The propensity, which is the logging policy's probability of the whole action
            that it took: `[n]`, and a density if the action is continuous. Or `[n, A]`, of every
            action, which allows a `Baseline`. A value that is too small makes certificates false,
            so never round one down.
        design: For a randomised experiment, in place of `probability`: the exact chance of each
            action, as a list or as a dict by `action_labels`. It must have been the same for every
            row from the first day to the last, whatever was observed. A `unit` may share one draw,
            but each step of an `episode` needs its own. Certificates are far narrower if no
            `episode` is given.
        episode: A name or number for each row's episode. By default each row is a whole episode.
        step: Counts each episode's rows, from 0 or from 1. By default they are in time order.
        terminated: Whether nothing could be earned after the row. It is required with `episode`.
            An episode whose last row lacks it was cut short. NaN allows for either.
        unit: A name or number for each row's customer or patient, if episodes share those. Units
            must be independent and alike, and no action may change a unit's other episodes or
            their number. The gain is then that of one episode, with each unit counting equally.
        time: When each action was drawn, as numbers or dates, for `improve` with a logging policy
            that learns. By default the rows are in that order. The order in which rewards came in,
            or in which episodes ended, will not do. A `design` is checked over these times.
        fitted: Whether the probabilities come from a model that was fitted to the log. Then a
            certificate is only an estimate.
        feature_labels: A name for each column of `observation`.
        action_labels: A name for each action.
        costs: Whether the rewards are costs with their sign changed.
        others: Whatever else was logged, as a DataFrame or a dict of columns. They are only
            checked, above all for one that ties episodes together.
        assume: What you know to be true of a log that a check has refused. The error gives the
            name, such as `"independent"`.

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
    design: Float[Array, " A"] | None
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
        probability: ArrayLike | None = None,
        *,
        design: Any = None,
        episode: Any = None,
        step: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        unit: Any = None,
        time: Any = None,
        fitted: bool = False,
        feature_labels: Iterable[object] | None = None,
        action_labels: Iterable[object] | None = None,
        costs: bool = False,
        others: Any = None,
        assume: Assume = (),
    ) -> None:
        self.reward = as_reals("reward", reward)
        if self.reward.ndim != 1 or not self.reward.size:
            raise ValueError(f"reward must have one number for each row, not {self.reward.shape}.")
        count = len(self.reward)
        self.observation = _parts("observation", observation, count)
        self.action = _parts("action", action, count)
        self.action_labels = None if action_labels is None else tuple(map(str, action_labels))
        if design is None and probability is None:
            raise ValueError(
                "Give `probability`, the logging policy's chance of each row's action. For a "
                "randomised experiment, give its `design`."
            )
        if design is not None and fitted:
            raise ValueError("A design is exact, so it cannot be fitted. Give only one of the two.")
        self.design, is_design = None, True
        if design is not None:
            design, is_design = checked_design(design, self.action_labels)
            refuse_half_precision("design", design)
            self.design = as_reals("design", design)
        every = probability if self.design is None else on_every_row(self.design, count)
        self.probability = _probabilities(every, count)
        self.episodes, are_episodes = episodes_of(episode, step, terminated, unit, count)
        self.time = None if time is None else ranks_of(time, self.episodes)
        self.fitted = bool(fitted)
        self.feature_labels = None if feature_labels is None else tuple(map(str, feature_labels))
        self.costs = bool(costs)
        assume = assumptions(assume)
        parts, taken, faults = _faults(self)
        is_valid = are_episodes & is_design & none_of(faults)
        if self.design is not None and probability is not None:
            logged = _probabilities(probability, count)
            is_valid &= none_of(contradictions(self.design, logged, self.action))
        features = features_of(self.observation, self.feature_labels)
        if not is_traced((self.observation, parts, self.reward, self.episodes, self.time)):
            fields = self.observation, parts, self.reward, self.episodes, self.time
            columns = as_columns(others, count)
            check_steps(*fields, features, columns, assume)
            if self.design is not None:
                features |= possible_strata(columns, parts[0][:, 0], np.asarray(self.reward))
        if self.design is not None:
            if episode is not None and self.episodes.longest == 1:
                warnings.warn(
                    "Every episode has one row. If none could have had more, leave out `episode` "
                    "and `terminated`. A design narrows only the interval of single decisions.",
                    stacklevel=4,
                )
            is_valid &= rows_fit(self.design, self.action, features, self.episodes, self.time)
        elif not self.fitted:
            is_valid &= propensities_hold(parts, taken, features, assume)
        if not (self.fitted or is_traced((parts, taken, self.episodes))):
            check_repeats(parts, taken, self.episodes)
        self.valid = jnp.asarray(is_valid)

    def __len__(self) -> int:
        return self.reward.shape[-1]

    @property
    def propensity(self) -> Float[np.ndarray, " n"]:
        """The probability of the action that each row took. The dataset must not be traced."""
        chances = np.asarray(self.probability)
        if chances.ndim == 1:
            return chances
        return chances[np.arange(len(self)), np.asarray(self.action, int)]

    def take(self, places: np.ndarray) -> tuple["Dataset", np.ndarray]:
        """Returns a dataset of some whole episodes, and the indices of its rows in this one.

        `places` index the rows as `Episodes` arranges them, which is episode by episode.
        """
        episodes = self.episodes
        rows = places if episodes.order is None else np.asarray(episodes.order)[places]
        unit = None if episodes.unit is None else np.asarray(episodes.unit)[places]
        structure = None, None, None
        if episodes.order is not None:
            ended = np.where(episodes.may_have_ended, np.nan, episodes.terminated)[places]
            structure = np.cumsum(np.asarray(episodes.step)[places] == 0), None, ended
        part = episodes_of(*structure, unit, len(rows))[0]
        return with_rows(self, lambda x: x[rows], part), rows


def with_rows(data: Dataset, select: Callable[[np.ndarray], Any], episodes: Episodes) -> Dataset:
    """Returns a dataset of some of these rows. They were checked once, and are not again.

    `select` picks them from each column, and `episodes` describes the result. `time` is dropped.
    """
    columns = data.observation, data.action, data.reward, data.probability
    selected = jax.tree.map(lambda x: jax.device_put(select(np.asarray(x))), columns)
    return eqx.tree_at(
        lambda x: (x.observation, x.action, x.reward, x.probability, x.episodes, x.time),
        data,
        (*selected, episodes, None),
        is_leaf=lambda node: node is None,
    )


def keys_of(data: Dataset) -> Float[np.ndarray, " n"]:
    """Returns the numbers by which rows are recognised as those that a policy was trained on."""
    actions = [(part, data.action_labels) for part in jax.tree.leaves(data.action)]
    return row_keys(*actions, (np.asarray(data.reward), None))


def as_reals(name: str, given: Any) -> Array:
    """Converts to floats. NumPy does it, since JAX would compile a program for each length."""
    array = as_array(name, given)
    dtype = float_dtype(array)
    if array.dtype == dtype or is_traced(array):
        return array.astype(dtype)
    return as_array(name, np.asarray(array, dtype))


def _parts(name: str, given: PyTree, count: int) -> PyTree:
    """Converts each array of an observation or an action, and checks its number of rows."""

    def checked(part: Any) -> Array:
        array = as_array(name, part)
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} has shape {array.shape}, but there are {count:,} rewards.")
        return array

    return jax.tree.map(checked, given, is_leaf=lambda node: isinstance(node, list))


def _probabilities(given: Any, count: int) -> Array:
    """Converts the propensities, without letting a tiny one be rounded to 0."""
    known = concrete(given)
    if known is not None and known.dtype == object:
        # None becomes NaN, so that the error can name its row.
        is_none = np.equal(known, None)  # pyright: ignore
        given = known = np.where(is_none, np.nan, known).astype(float)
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
    # JAX would flush subnormal numbers to 0. Raising a probability only lowers a weight, so is
    # safe.
    least = 2 * float(jnp.finfo(dtype).tiny)
    return as_array(
        "probability", np.where((known > 0) & (known < least), least, known).astype(dtype)
    )


def refuse_half_precision(name: str, array: Array) -> None:
    if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4:
        raise ValueError(
            f"{name} is {array.dtype}, whose rounding would bias every weight. Compute it in "
            "float32, from the logits on."
        )


def _faults(data: Dataset) -> tuple[list[Any], Any, dict[str, Any]]:
    """Returns the action's parts, each row's propensity, and the rows that have each fault."""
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
                "A design, or a probability for every action, needs one integer action in each "
                "row. Otherwise give `probability` one number for each row: the probability or "
                "density of the whole action."
            )
        # A narrow integer could not be compared with the number of actions.
        actions, action = probability.shape[1], action.astype(xp.result_type(action, np.int32))
        faults[f"the action is not from 0 to {actions - 1}"] = (action < 0) | (action >= actions)
        faults["a probability is negative"] = (probability < 0).any(1)
        faults[
            f"the probabilities do not sum to 1 within {SUM_TOLERANCE:g}. If they were rounded, "
            "give only that of the action taken, rounded up"
        ] = abs(probability.sum(1) - 1) > SUM_TOLERANCE
        taken = probability[xp.arange(len(reward)), action.clip(0, actions - 1)]
    if data.design is not None:
        faults["the design gives this row's action no probability"] = taken <= 0
    faults[
        "the action that was taken has a probability of 0 or less. If that is its logarithm, give "
        "the probability itself"
    ] = taken <= 0
    faults["the probability is above 1, which only a continuous action's density can be"] = (
        is_discrete & (taken > 1 + SUM_TOLERANCE)
    )
    return parts, taken, faults

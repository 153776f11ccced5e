"""Signs that the logged probabilities are not those with which the actions were drawn.

Write β for the logged probability of the action a that a row took. Two kinds of bet are fair if β
is right, and they stay fair if it was rounded up a little.

1. For an action k and a set B of observations, 1_B (1{a = k}/β − 1) has a mean of at most 0. This
   exposes a β that is too small. For a continuous action, a box stands in for k.
2. For a concave G that is 0 at 0 and at 1, G(1 − β)/β if a = k, and otherwise −G(β)/β, has a mean
   of at most 0. The mean is G(1 − βₖ) less the sum of G(βⱼ) over the other actions, and such a G is
   subadditive. This exposes a column that holds the chance of one fixed action, as a propensity to
   treat does, even if the observations do not show what it depends on.

These bets, and the check for clipping, also run on traced rows. The rest needs concrete ones.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from confbound.numerics import FULL, frozen, is_traced
from confbound.steps._assumptions import how_to_assume
from confbound.steps._chance import FALSE_ALARM, STAKES, is_significant, log_wealth
from confbound.steps._episodes import none_of
from confbound.steps._groups import combined, thinned

MOST_BET_ON = 2**17
_MOST_ACTIONS = 32
# Cutting off a large payoff only lowers its mean, and keeps one lucky row from deciding.
LARGEST_RATIO = 1000.0
# Each G is a tent with its peak at one of these. Left of its peak G(β)/β is constant, so raising a
# small probability as far as 0.2 changes no payoff.
_PEAKS = 0.2, 0.35, 0.5, 0.65, 0.8
_ROUNDING_UP = 0.01
_CUTS = 1 / 8, 1 / 4, 1 / 2, 3 / 4, 7 / 8
# How many distinct values next to an end show how often values coincide by rounding.
_NEIGHBOURS = 8
# A few actions may overshoot the limit, so the pile need not be at the very end.
_OUTERMOST = 3
_FEWEST_VALUES = 20

_WHAT_THEY_MUST_BE = (
    "Each must be the logging policy's probability of the action that its row took, and not "
    "that of one fixed action, as a propensity to treat is. If they were estimated, say "
    "fitted=True (--fitted), which gives an estimate and no certificate"
)


def propensities_hold(
    action: Sequence[Any], taken: Any, features: dict[str, np.ndarray], assume: frozenset[str]
) -> Any:
    """Raises if the rows contradict their probabilities. For traced rows it returns whether not.

    Args:
        action: The parts of the action, each `[rows, coordinates]`.
        taken: The probability or density of each row's action.
        features: Numbers that were known before the action, by name.
        assume: What the user has declared. With "propensities" in it, only the first kind of bet is
            made, and only if the action is discrete.
    """
    xp: Any = jnp if is_traced((action, taken)) else np
    action, taken = frozen((action, taken)) if xp is jnp else (action, taken)
    is_declared = "propensities" in assume
    continuous = [x for part in action if _is_float(part) for x in xp.asarray(part).T]
    holds = True
    for coordinate in [] if is_declared else continuous:
        holds &= none_of(_atoms(coordinate, xp))

    rows = thinned(len(taken), MOST_BET_ON)
    discrete = [x[rows] for part in action if not _is_float(part) for x in xp.asarray(part).T]
    is_action = indicators(discrete, len(rows), xp)
    chance = xp.asarray(taken)[rows].astype(float)
    ratio = xp.minimum(_box([x[rows] for x in continuous], xp) / chance, LARGEST_RATIO)
    tests = frequency_tests(is_action, ratio, {k: x[rows] for k, x in features.items()}, xp)
    # There may be more actions than `is_action` has columns for.
    if xp is np and is_action.shape[1] == _MOST_ACTIONS:
        tests[", as were many others,"] = _wealth_against_many_actions(combined(*discrete), ratio)
    # A density on a simplex or a sphere has fewer dimensions than the box.
    if continuous and is_declared:
        return holds
    remedy = _WHAT_THEY_MUST_BE + f". {how_to_assume('propensities')}" * bool(continuous)
    faults = {
        f"an action was taken far more often{where} than its probabilities allow, so they are too "
        f"small. {remedy}": is_significant(wealth, len(tests))
        for where, wealth in tests.items()
    }
    if not (is_declared or continuous):
        faults[
            "the actions were not taken as often as their probabilities say. "
            f"{_WHAT_THEY_MUST_BE}. {how_to_assume('propensities')}"
        ] = is_significant(_wealth_against_calibration(is_action, chance, xp))
    for cause, is_faulty in faults.items():
        if xp is np and is_faulty:
            raise ValueError(f"The rows contradict their probabilities: {cause}.")
        holds &= ~is_faulty
    if xp is np and not (is_declared or continuous):
        _check_precision(chance)
        _check_not_fitted(is_action, chance, [values[rows] for values in features.values()])
    return holds


def check_drawn_afresh(repeats: np.ndarray, taken: np.ndarray) -> None:
    """Raises if steps repeat the action before them more often than their probabilities allow.

    That is the first kind of bet, with the episode's previous action as k. `repeats` says whether
    each step but an episode's first took that action, and `taken` has their probabilities.
    """
    rows = thinned(len(taken), MOST_BET_ON)
    if is_significant(log_wealth(repeats[rows] * np.minimum(1 / taken[rows], LARGEST_RATIO) - 1)):
        raise ValueError(
            "The rows contradict their probabilities: steps repeat the action before them far more "
            "often than those allow. If one action was drawn for all of a customer's rows, give "
            "the customer as `unit` and not as `episode`, or make those rows one."
        )


def frequency_tests(
    is_action: Any, ratio: Any, features: dict[str, np.ndarray], xp: Any
) -> dict[str, Any]:
    """Makes the first kind of bet on all rows and, if they are concrete, at each feature's values.

    Each key is a phrase for the error message, and each value holds the log wealth of some bets.
    """
    tests = {"": _wealth_against_ratios(is_action, ratio, np.ones((len(ratio), 1), bool), xp)}
    some = thinned(len(ratio), MOST_BET_ON // 4)
    for name, values in features.items() if xp is np else ():
        bets = is_action[some], ratio[some], _sets(values[some])
        tests[f" at some values of {name}"] = _wealth_against_ratios(*bets, np)
    return tests


def _is_float(part: Any) -> bool:
    return bool(jnp.issubdtype(part.dtype, jnp.floating))


def _atoms(values: Any, xp: Any) -> dict[str, Any]:
    """Returns, for each error message, the rows in which this coordinate of the action shows it.

    A density gives no value a positive chance. So it is a fault to have few distinct values, or
    many rows with one value near an end of the range. `xp` is NumPy, or `jnp` for traced rows.
    """
    ordered = xp.sort(values)
    level = xp.append(0, (xp.diff(ordered) > 0).cumsum())
    faults = {
        "the action is a float, which stands for a continuous one, but it has only a few distinct "
        "values. If it is a choice, store it as integers, or name it in `categorical` "
        f"(--categorical). {how_to_assume('propensities')}": xp.broadcast_to(
            (level[-1] < _FEWEST_VALUES) & (len(values) >= 10 * (level[-1] + 1)), values.shape
        )
    }
    is_piled = xp.zeros(len(values), bool)
    for distance in (level, level[-1] - level):
        for place in range(_OUTERMOST):
            # Rounded actions coincide everywhere, so a value is compared with those next to it.
            is_next = (distance > place) & (distance <= place + _NEIGHBOURS)
            usual = xp.maximum(is_next.sum() / _NEIGHBOURS, 1)
            # A pile is over four times the usual count, by a margin for noise in small counts.
            is_pile = (distance == place).sum() > 4 * usual + 6 * xp.sqrt(usual - 1) + 3
            is_piled |= is_pile & (values == ordered[(distance == place).argmax()])
    faults[
        "the action is continuous, yet many rows have one value at an end of its range, as this "
        "one does. So it was clipped, or a tanh rounded it to ±1, and its density there is not its "
        "probability. Log the action as it was drawn, before any clipping or squashing. "
        + how_to_assume("propensities")
    ] = is_piled
    return faults


def indicators(discrete: list[Any], rows: int, xp: Any) -> Float[np.ndarray, "rows actions"]:
    """Marks which rows took each of the commonest actions, or of the first ones if traced.

    `discrete` has the action's integer coordinates. With none, all rows count as one action.
    """
    if not discrete:
        return np.ones((rows, 1))
    if xp is jnp:
        distinct = jnp.unique(jnp.stack(discrete, 1), axis=0, return_inverse=True, size=rows)
        return 1.0 * (distinct[1].reshape(-1, 1) == np.arange(_MOST_ACTIONS))
    code = combined(*discrete)
    return 1.0 * (code[:, None] == np.argsort(-np.bincount(code))[:_MOST_ACTIONS])


def _box(coordinates: list[Any], xp: Any) -> Any:
    """Returns, at each row's action, the density of a uniform distribution on a central box.

    It stands in for 1{a = k} in the first kind of bet. With no continuous coordinates it is 1.
    """
    density = 1.0
    for values in coordinates:
        low, high = xp.quantile(values, xp.asarray([0.1, 0.9]))
        # The ends are left out, since rounded actions coincide there and would overfill the box.
        density *= ((low < values) & (values < high)) / xp.where(high > low, high - low, 1)
    return density


def _sets(values: np.ndarray) -> np.ndarray:
    """Marks the rows that lie below each of a few quantiles of a feature, and those that do not."""
    values = np.nan_to_num(values.astype(float))
    below = values[:, None] <= np.unique(np.quantile(values, _CUTS, method="lower"))
    return np.hstack([below, ~below])


def _sums(one: Any, other: Any, xp: Any) -> Any:
    """Sums the product of each column of one matrix with each of the other, over the rows."""
    return jnp.dot(one.T, other, precision=FULL) if xp is jnp else one.T @ other


def _wealth_against_ratios(is_action: Any, ratio: Any, sets: Any, xp: Any) -> Any:
    """Makes the first kind of bet in the module's docstring, for each action k and each set.

    Every row in the set pays the stake, and one that took k wins its `ratio` of 1/β times that.
    """
    wealth, sizes = [], sets.sum(0)
    for stake in STAKES.tolist():
        lost = np.log1p(-stake)
        won = xp.log1p(stake * (ratio - 1)) - lost
        wealth.append(_sums(is_action, won[:, None] * sets, xp) + lost * sizes)
    return xp.stack(wealth)


def _wealth_against_many_actions(action: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """Makes the first kind of bet on many actions at once, each of which may have few rows.

    A random half of the rows chooses the actions that seem too frequent, and the other half is bet
    on.
    """
    chooses = np.random.default_rng(0).random(len(action)) < 0.5
    # With true probabilities, an action's sum of 1/β is about the number of rows that choose.
    is_frequent = np.bincount(action, ratio * chooses) > chooses.sum()
    payoffs = ratio * is_frequent[action] / max(is_frequent.sum(), 1) - 1
    return log_wealth(payoffs[~chooses])


def _wealth_against_calibration(is_action: Any, chance: Any, xp: Any) -> Any:
    """Makes the second kind of bet in the module's docstring, for each action k and each tent G."""
    peaks = np.array(_PEAKS)
    chance = xp.minimum(chance, 1)[:, None]
    # The tent with its peak at p is G(x) = min((1 − p)x, p(1 − x)).
    if_taken = xp.minimum((1 - peaks) * (1 / chance - 1), peaks)
    # β may have been rounded up, so the loss is taken at a smaller β, where it is no less.
    unrounded = xp.maximum(chance - _ROUNDING_UP, _ROUNDING_UP)
    otherwise = -xp.minimum(1 - peaks, peaks * (1 / unrounded - 1))
    wealth = []
    for stake in STAKES.tolist():
        won, lost = xp.log1p(stake * if_taken), xp.log1p(stake * otherwise)
        wealth.append(_sums(is_action, won - lost, xp) + lost.sum(0))
    return xp.stack(wealth)


def _check_precision(chance: np.ndarray) -> None:
    """Raises if the probabilities were once in half precision, which shows in their digits."""
    mantissa = np.frexp(chance)[0]
    # Simple fractions such as 7/8 need at most 6 bits. A float16 has 11, and a bfloat16 has 8.
    if not (mantissa * 2**11 % 1).any() and (mantissa * 2**6 % 1).any():
        raise ValueError(
            "The probabilities seem to have been rounded to float16 or bfloat16, which would bias "
            "every importance weight. Compute and store them in float32, from the logits on. "
            f"{how_to_assume('propensities')}."
        )


def _check_not_fitted(
    is_action: np.ndarray, chance: np.ndarray, features: list[np.ndarray]
) -> None:
    """Raises if the probabilities match the actions better than true ones would.

    A logistic regression makes its residuals orthogonal to its inputs, so this is the lower tail of
    the score test. It needs two actions, where one probability implies the other. A design with
    fixed group sizes also has no residual, but it has only a few distinct probabilities.
    """
    from scipy.special import chdtr

    if is_action.shape[1] != 2 or len(np.unique(chance)) < _FEWEST_VALUES:
        return
    first = np.where(is_action[:, 0], chance, 1 - chance).clip(0, 1)
    inputs = np.nan_to_num(np.column_stack([np.ones(len(chance)), *features]).astype(float))
    inputs /= np.maximum(abs(inputs).max(0), 1e-300)
    # The regression may have had other inputs, so the intercept is also tested alone.
    for used in (inputs[:, :1], inputs):
        score = used.T @ (is_action[:, 0] - first)
        information = (used.T * (first * (1 - first))) @ used
        solution, _, freedom, _ = np.linalg.lstsq(information, score, rcond=1e-10)
        # With few surprises the residual is near 0 by itself, and not normal.
        if information[0, 0] > 10 and chdtr(freedom, max(score @ solution, 0)) < FALSE_ALARM / 2:
            raise ValueError(
                "The probabilities match the actions better than chance allows, so they seem to "
                "have been fitted to this log. Say fitted=True (--fitted), which gives an estimate "
                f"and no certificate. {how_to_assume('propensities')}."
            )

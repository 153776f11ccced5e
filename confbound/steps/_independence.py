"""Signs that what the log calls episodes are pieces of other ones.

That happens when a buffer `[steps, environments]` is flattened and cut wherever any environment
ends, or when one run is cut into pieces. A true start owes nothing to the rows before it, but the
first row of such a piece carries on from one of them.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from confbound.steps._assumptions import how_to_assume
from confbound.steps._chance import (
    FALSE_ALARM,
    STAKES,
    is_significant,
    log_wealth,
    ranks,
    sums_before,
    thinned,
)
from confbound.steps._record import Steps, next_in_group

# How many rows back a row's own environment may have made its last step. The number of values in
# any other column is tried too.
_LAGS = np.r_[1:33, 48, 50, 100, 2 ** np.arange(6, 14)]
_MOST_PAIRS = 2048
_FEWEST_NAMES = 20
_REMEDY = (
    "Give each episode a name of its own, or name the column that says which environment a row "
    "is from (`environment`)"
)


def check_starts_are_independent(steps: Steps) -> None:
    if not steps.step.any():
        return
    for name, column in steps.others.items():
        if (row := _first_row_cut_from_its_episode(steps, column.level)) is not None:
            raise steps.fault(
                row,
                f"the column {name!r} seems to name episodes, since each of its values stops at "
                "a termination. But this row is in another episode than the next one with its "
                f"value. Give {name!r} as `episode`. {how_to_assume('independent')}",
            )
    if lag := _lockstep(steps) or _likeliest_lag(steps):
        columns = [name for name, x in steps.others.items() if x.level.max() + 1 == lag > 1]
        cause = (
            f"The rows of {lag} environments seem to be interleaved"
            + "".join(f", as the column {name!r} also suggests" for name in columns[:1])
            + f". {_REMEDY}"
            if lag > 1
            else "They seem to be pieces of one run, or to begin with a row that only resets. "
            "Give such pieces one name, and leave such rows out"
        )
        raise steps.fault(
            steps.starts[1],
            f"the episodes, such as the one that begins here, depend on the rows before them. "
            f"{cause}. {how_to_assume('independent')}",
        )


def _first_row_cut_from_its_episode(steps: Steps, name: np.ndarray) -> int | None:
    """If this column names episodes in another way than the log does, a row that shows it."""
    following = next_in_group(name)
    rows = np.flatnonzero((following >= 0) & (name >= 0))
    # By chance, a value has its only termination in its last row at most a quarter of the time.
    if steps.terminated[rows].any() or steps.terminated[following[rows]].sum() < _FEWEST_NAMES:
        return None
    is_cut = steps.episode[rows] != steps.episode[following[rows]]
    return int(rows[is_cut.argmax()]) if is_cut.any() else None


def _lockstep(steps: Steps) -> int:
    """The number of environments, if they all end their episodes together. Otherwise 0.

    Then the last rows come in runs of that length. In an honest log a run is only prolonged by an
    episode of one row, so its length is a multiple of k with a chance of at most 1/k.
    """
    is_last = steps.following < 0
    if (np.diff(steps.episode) != is_last[:-1]).any():
        return 0
    # The last run is left out, since the log may stop anywhere.
    run_ends = np.flatnonzero(np.diff(is_last)) + 1
    size = int(np.gcd.reduce(run_ends))
    runs = is_last[run_ends - 1].sum()
    return size if size > 1 and runs * math.log(size) > math.log(2 / FALSE_ALARM) else 0


def _likeliest_lag(steps: Steps) -> int:
    """How many rows back the row is on which first rows depend. It is 0 if there is none."""
    sizes = [column.level.max() + 1 for column in steps.others.values()]
    lags = np.union1d(_LAGS, [size for size in sizes if 0 < size <= _LAGS[-1]]).astype(int)
    ended = steps.following < 0
    wealth = [
        wealth_from_earlier_rows(steps, x, [x, ended], lags=lags) for x in steps.features.values()
    ]
    # A logging policy may learn from earlier rows, so an outcome is only compared with outcomes of
    # the same action. Where states are few, it is of the same state too.
    has_few_states = 2 * len(np.unique(steps.state[steps.starts])) < len(steps.starts)
    stratum = steps.choice if has_few_states else steps.action
    for outcome in (steps.reward, steps.terminated):
        earlier = [outcome, steps.action, ended]
        wealth.append(wealth_from_earlier_rows(steps, outcome, earlier, stratum, lags))
    by_lag = np.concatenate(wealth)
    return int(lags[by_lag.max(0).argmax()]) if is_significant(by_lag) else 0


def wealth_from_earlier_rows(
    steps: Steps,
    value: np.ndarray,
    earlier: Sequence[np.ndarray],
    stratum: np.ndarray | None = None,
    lags: np.ndarray = _LAGS,
) -> Float[np.ndarray, "bets lags"]:
    """What is won by betting that a first row's value goes with that of a row some lag before it.

    The first rows of a stratum are taken two at a time, and the bet is on which has the higher
    value. Both are still to come when the bet is made, so the odds are even. In a file that is
    sorted, or that drifts, the two are all but equal, so neither raises an alarm.

    Args:
        earlier: The columns of the earlier row to bet by. Each is tried with either sign.
    """
    starts = steps.starts[: 8 * _MOST_PAIRS]
    stratum = np.zeros(len(starts), int) if stratum is None else stratum[starts]
    partner, place = next_in_group(stratum), sums_before(np.zeros(len(starts)), stratum)[1]
    pairs = np.flatnonzero((place % 2 == 0) & (partner >= 0))
    rank = ranks(value[starts])
    difference = rank[pairs] - rank[partner[pairs]]
    kept = np.flatnonzero(difference)
    kept = kept[thinned(len(kept), _MOST_PAIRS)]
    if not len(kept):
        return np.zeros((2 * len(earlier) * len(STAKES), len(lags)))
    one, other = starts[pairs[kept]][:, None], starts[partner[pairs[kept]]][:, None]
    before = np.maximum(one - lags, 0)
    is_earlier = (one >= lags) & (steps.episode[before] != steps.episode[other])
    wealth = []
    for column in earlier:
        seen = column[before].astype(float)
        side = np.sign(np.nan_to_num(seen - _middle(seen)))
        payoffs = difference[kept, None] * np.where(is_earlier, side, 0)
        wealth += [log_wealth(payoffs), log_wealth(-payoffs)]
    return np.concatenate(wealth)


def _middle(values: np.ndarray) -> np.ndarray:
    """For each column, a level that splits it in two even if it is a flag that is seldom set."""
    return np.median(values, 0) + 1e-6 * (values.mean(0) - np.median(values, 0))

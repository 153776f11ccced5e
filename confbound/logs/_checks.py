"""Checks on a log's way in: of its columns, of its order, and for resets. Faults name their row."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from confbound.logs._log import Log

MOST_ROWS = 10**8

# Episodes look sorted if their rank correlation with position is this near to the most possible,
_NEARLY_SORTED = 0.98
# and if there are so many other orders that chance is no explanation.
_ORDERS = 10**7

# The chance below which a pattern is no coincidence.
_COINCIDENCE = 1e-6
_FEWEST_ENDINGS = 10


class Columns:
    """Converts arrays that must all have one entry for each of these rows, and copies them."""

    def __init__(self, row_numbers: np.ndarray) -> None:
        self.row_numbers = row_numbers

    @staticmethod
    def like(state: Any, row_numbers: Any) -> "Columns":
        shape = np.shape(state)
        if len(shape) != 1 or not 0 < shape[0] <= MOST_ROWS:
            raise ValueError(
                f"state must hold one index for each of 1 to {MOST_ROWS:,} rows, not shape {shape}."
            )
        by_index = Columns(np.arange(shape[0], dtype="int32"))
        if row_numbers is None:
            return by_index
        return Columns(by_index.indices("row_numbers", row_numbers, 2**31))

    def __len__(self) -> int:
        return len(self.row_numbers)

    def numbers(self, name: str, values: Any) -> np.ndarray:
        array = self._real(name, values).astype(np.float64)
        self._refuse(name, array, ~np.isfinite(array), "a finite number")
        return array

    def indices(self, name: str, values: Any, count: int, least: int = 0) -> np.ndarray:
        array = self._real(name, values)
        valid = (least <= array) & (array < count) & (array == np.floor(array))
        self._refuse(name, array, ~valid, f"an index from {least} to {count - 1}")
        return array.astype("int32")

    def flags(self, name: str, values: Any) -> np.ndarray:
        array = self._real(name, values)
        self._refuse(name, array, (array != 0) & (array != 1), "true or false")
        return array.astype(bool)

    def episodes(self, names: Any, terminated: np.ndarray) -> np.ndarray:
        """Numbers from 0, in the order of their first rows."""
        if names is None:
            return (terminated.cumsum() - terminated).astype("int32")
        array = self._column("episode", names)
        if array.dtype == object:
            array = array.astype(str)
            self._refuse("episode", array, np.isin(array, ["None", "nan", "<NA>", "NaT"]), "a name")
        self._refuse("episode", array, array != array, "a name")
        _, first_rows, codes = np.unique(array, return_index=True, return_inverse=True)
        return first_rows.argsort().argsort().astype("int32")[codes]

    def _column(self, name: str, values: Any) -> np.ndarray:
        if np.ma.is_masked(values):
            row = np.ma.getmask(values).argmax()
            raise ValueError(f"{name} has masked entries, the first in row {row}. Fill them in.")
        array = np.asarray(values)
        if array.shape != (len(self),):
            raise ValueError(
                f"{name} must have one entry for each of the {len(self):,} rows, not shape "
                f"{array.shape}."
            )
        return array

    def _real(self, name: str, values: Any) -> np.ndarray:
        array = self._column(name, values)
        if not np.can_cast(array.dtype, np.longdouble):
            raise ValueError(
                f"{name} must be numbers, not {array.dtype}. For labels, use io.read_log."
            )
        return array

    def _refuse(self, name: str, array: np.ndarray, bad: np.ndarray, wanted: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise ValueError(
                f"{name} is {array[row]} in row {self.row_numbers[row]}, but must be {wanted}."
            )


def warn_if_sorted(episode: np.ndarray, reward: np.ndarray, terminated: np.ndarray) -> None:
    """Looks for signs that the episodes are not in the order of their starts."""
    last_rewards = np.zeros(episode.max() + 1)
    last_rewards[episode] = reward
    lengths = np.bincount(episode)
    keys = {
        "total reward": np.bincount(episode, reward),
        "last reward": last_rewards,
        "length": lengths,
    }
    # Episodes that are all followed to one date are shorter the later they start. Their length
    # then explains their rewards too, so only those that ended can show a wrong order.
    ended = np.bincount(episode, terminated) > 0
    followed_to_a_date = _sortedness(lengths[~ended]) <= -_NEARLY_SORTED
    telling = ended if followed_to_a_date else slice(None)
    for name, values in keys.items():
        if (
            _has_many_orders(values[telling])
            and abs(_sortedness(values[telling])) >= _NEARLY_SORTED
        ):
            warnings.warn(
                f"The episodes look sorted by their {name}. A certificate is valid only if they "
                "are in the order of their starts, with none left out.",
                stacklevel=3,
            )
            return


def _has_many_orders(values: np.ndarray) -> bool:
    counts = np.unique(values, return_counts=True)[1]
    return math.lgamma(len(values) + 1) - sum(map(math.lgamma, counts + 1)) >= math.log(_ORDERS)


def _sortedness(values: np.ndarray) -> float:
    """From -1 if they never rise to 1 if they never fall, and 0 if they are all the same."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[kinds]
    positions = np.arange(len(values)) - (len(values) - 1) / 2
    return float(ranks @ positions / (np.sort(ranks) @ positions)) if len(counts) > 1 else 0.0


def check_resets(log: "Log", choice: np.ndarray, following: np.ndarray) -> None:
    """Looks for signs that an environment was reset, and the log took that for a transition.

    Gymnasium's vector environments reset by themselves. By default the step after an ending only
    resets: it goes from the final state to a start, and pays 0. In their same-step mode, the step
    that ends an episode reports the next one's start as its next state.

    `choice` numbers each row's state, action and configuration.
    """
    last, first = _successions(log, following)
    left_off = log.next_state[last]
    joined = left_off == log.state[first]
    unbroken = joined | (left_off < 0)
    # Rows that are listed again, to forecast a longer log, are no new evidence.
    if 2 * unbroken.sum() <= len(last) or not np.diff(np.sort(log.row_numbers)).all():
        return
    if _only_reset(log, choice, first[unbroken], log.terminated[last[unbroken]]):
        raise ValueError(
            f"The {unbroken.sum():,} rows that follow an episode's end, such as row "
            f"{log.row_numbers[first[unbroken][0]]}, look like resets: they pay 0, and do not "
            "behave like the other steps. Gymnasium's vector environments make such rows by "
            "default (autoreset). Leave them out. If they are steps, give them states of their own."
        )
    cut = ~log.terminated[last] & (left_off >= 0)
    if 2 * joined[cut].sum() > cut.sum():
        _check_time_limits(log, choice)
    if joined[cut].all():
        _warn_if_resumed(log, log.state[first[cut]])


def _successions(log: "Log", following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Episodes' last rows, and the first rows that come next from the same environment.

    Where n environments step together, that is n rows on.
    """
    strides = np.unique((following - np.arange(len(log)))[following >= 0])
    stride = int(strides[0]) if len(strides) == 1 else 1
    last = np.flatnonzero(following[:-stride] < 0)
    last = last[log.step[last + stride] == 0]
    return last, last + stride


def _only_reset(log: "Log", choice: np.ndarray, rows: np.ndarray, after_end: np.ndarray) -> bool:
    quiet = (log.reward == 0) & ~log.terminated
    if quiet[rows].mean() < 0.9:
        return False
    # After a termination, such a row is in a state that no real step is in, as a rule. The first
    # episode, which follows no ending, shows that real starts are not like that.
    stepped_from = np.isin(log.state[rows[after_end]], np.delete(log.state, rows))
    revisited = (log.state[log.step > 0] == log.state[0]).any()
    if revisited and len(stepped_from) >= _FEWEST_ENDINGS and stepped_from.mean() < 1e-3:
        return True
    # One half of the rows says where resets would lead, and the other half is tested.
    like_a_reset = quiet & np.isin(log.next_state, log.next_state[rows[::2]])
    return _stand_out(rows[1::2], np.delete(np.arange(len(log)), rows[::2]), choice, like_a_reset)


def _check_time_limits(log: "Log", choice: np.ndarray) -> None:
    goes_on = np.flatnonzero(~log.terminated & (log.next_state >= 0))
    at_limit = goes_on[log.step[goes_on] == log.step.max()]
    if _stand_out(at_limit, goes_on, choice, np.isin(log.next_state, log.state[log.step == 0])):
        raise ValueError(
            f"The {len(at_limit):,} rows at the time limit, such as row "
            f"{log.row_numbers[at_limit[0]]}, lead to a start far more often than other steps do. "
            "Their next state looks like that after a reset, as in Gymnasium's same-step "
            "autoreset. Give the true one, from info['final_obs'], or leave it unknown."
        )


def _stand_out(rows: np.ndarray, among: np.ndarray, choice: np.ndarray, event: np.ndarray) -> bool:
    """Whether the event is too frequent in these rows for their states and actions to explain.

    This is Hoeffding's bound, for rows that are drawn without replacement from each choice's.
    """
    from scipy.special import rel_entr

    if not len(rows):
        return False
    totals = np.bincount(choice[among])[choice[rows]]
    expected = np.mean(np.bincount(choice[among], event[among])[choice[rows]] / totals)
    seen = event[rows].mean()
    surprise = len(rows) * (rel_entr(seen, expected) + rel_entr(1 - seen, 1 - expected))
    return bool(seen > expected and surprise > -math.log(_COINCIDENCE))


def _warn_if_resumed(log: "Log", restarts: np.ndarray) -> None:
    """One trajectory that was cut into pieces has one start, however many episodes it names."""
    shares = np.bincount(log.state[log.step == 0]) / log.episodes
    if np.log(shares[restarts]).sum() < math.log(_COINCIDENCE):
        warnings.warn(
            "Each episode of the log that was cut short is followed by one that begins where it "
            "left off. A resumed episode is not a start: give the pieces one name, and mark no "
            "truncation between them. If the environment was reset there, the next state is that "
            "after the reset: leave it unknown.",
            stacklevel=4,
        )

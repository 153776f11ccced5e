"""Which episode each row of a table belongs to, and the order in which the rows happened."""

import numpy as np
import pandas as pd

from confbound.io._messages import warn
from confbound.io.logs._clocks import Clock, read_clocks
from confbound.io.logs._ends import Ends
from confbound.io.sheets import Sheet

_FIRST_STEPS = (0, 1)


def episodes_and_order(sheet: Sheet, ends: Ends) -> tuple[np.ndarray, np.ndarray]:
    """The episode of each row, numbered from 0, and the rows' positions, earliest first."""
    clocks = read_clocks(sheet)
    if "episode" in sheet.cells:
        episode = pd.factorize(sheet.cells["episode"])[0]
    else:
        episode = _unnamed_episodes(sheet, clocks, ends)
    order = np.arange(len(episode))
    has_shared_clock = False
    for clock in clocks:
        if _restarts(clock, episode):
            order = _sorted_within_episodes(order, clock, episode)
        else:
            _check_shared(sheet, clock, episode)
            order = order[np.argsort(clock.values[order], kind="stable")]
            has_shared_clock = True
    by_episode = order[np.argsort(episode[order], kind="stable")]
    steps = by_episode[~ends.final[by_episode]]
    for clock in clocks:
        _check_no_gaps(sheet, clock, episode, steps)
    _check_ties(sheet, clocks, episode, steps)
    if not has_shared_clock:
        _warn_if_rearranged(sheet, episode, order)
    return episode, order


def _unnamed_episodes(sheet: Sheet, clocks: list[Clock], ends: Ends) -> np.ndarray:
    """An episode ends at a flag, or where a clock that counts from each start goes back."""
    as_listed = _numbered(ends.last, ends.final)
    for clock in clocks:
        ticks = np.diff(clock.values)
        goes_back = ticks <= 0 if clock.kind == "step" else ticks < 0
        episode = _numbered(ends.last | np.append(goes_back, False), ends.final)
        if _restarts(clock, episode):
            return episode
        if clock.kind in ("time", "step") and goes_back.any() and _has_ties(clock):
            raise _late_start(sheet, clock, episode)
    if not clocks:
        return as_listed
    order = np.lexsort([clock.values for clock in clocks])
    episode = np.empty_like(as_listed)
    episode[order] = _numbered(ends.last[order], ends.final[order])
    _check_one_reading(sheet, clocks[-1], as_listed, episode)
    return episode


def _numbered(last: np.ndarray, final: np.ndarray) -> np.ndarray:
    """A row with a final state stays with the step before it."""
    starts = (last | final)[:-1] & ~final[1:]
    return np.append(0, starts.cumsum())


def _check_one_reading(
    sheet: Sheet, clock: Clock, as_listed: np.ndarray, as_sorted: np.ndarray
) -> None:
    """Episodes that are listed whole, and overlap in time, must not be shuffled into each other."""
    goes_on = np.diff(as_listed) == 0
    if (np.diff(clock.values)[goes_on] < 0).any():
        return
    regrouped = pd.factorize(as_sorted)[0] != as_listed
    if regrouped.any():
        raise sheet.error(
            sheet.cells.index[regrouped.argmax()],
            f"sorting by {clock.heading!r} would put this row in another episode than the order "
            "of the rows does. Add a column 'episode'.",
        )


def _starts(clock: Clock, episode: np.ndarray) -> np.ndarray:
    return pd.Series(clock.values).groupby(episode).min().to_numpy()


def _has_ties(clock: Clock) -> bool:
    return not pd.Index(clock.values).is_unique


def _restarts(clock: Clock, episode: np.ndarray) -> bool:
    """Whether the clock counts from the start of each episode."""
    starts = _starts(clock, episode)
    alike = len(starts) > 1 and (starts == starts[0]).all()
    return bool(alike and clock.kind != "date" and starts[0] in _FIRST_STEPS)


def _sorted_within_episodes(order: np.ndarray, clock: Clock, episode: np.ndarray) -> np.ndarray:
    """Each episode keeps the places that it has among the others."""
    places = np.argsort(episode[order], kind="stable")
    result = np.empty_like(order)
    result[places] = order[np.lexsort([clock.values[order], episode[order]])]
    return result


def _check_shared(sheet: Sheet, clock: Clock, episode: np.ndarray) -> None:
    """Refuses a clock that may as well count from each start, with some beginnings missing."""
    if clock.kind in ("date", "shared") or not episode.any():
        return
    if clock.kind == "step":
        in_doubt = (np.diff(np.sort(clock.values)) != 1).any()
    else:
        starts = _starts(clock, episode)
        in_doubt = np.mean(starts == starts.min()) > 0.5
    if in_doubt:
        raise _late_start(sheet, clock, episode)


def _late_start(sheet: Sheet, clock: Clock, episode: np.ndarray) -> ValueError:
    starts = _starts(clock, episode)
    expected = starts.min() if starts.min() in _FIRST_STEPS else 0
    late = int((starts != expected).argmax())
    position = ((episode == late) & (clock.values == starts[late])).argmax()
    return sheet.error(
        sheet.cells.index[position],
        f"an episode begins where {clock.heading!r} is {starts[late]:.15g}, not {expected:g}. If "
        "that column counts within episodes, the beginning is missing, and a resumed episode is "
        "not a start: restore it, or leave out every episode that began before the log did. If "
        "the column is one clock for all episodes, rename it 'timestamp'.",
    )


def _check_no_gaps(sheet: Sheet, clock: Clock, episode: np.ndarray, steps: np.ndarray) -> None:
    """`steps` holds the positions of the steps, episode by episode."""
    # One count through all episodes has no gap by now, but may pass from one to another and back.
    if clock.kind != "step" or (episode.any() and not _restarts(clock, episode)):
        return
    values = clock.values[steps]
    gaps = (np.diff(episode[steps]) == 0) & (np.diff(values) != 1)
    if gaps.any():
        before = gaps.argmax()
        raise sheet.error(
            sheet.cells.index[steps[before + 1]],
            f"{clock.heading!r} goes from {values[before]:.15g} to {values[before + 1]:.15g} "
            "within an episode, so rows are missing or repeated, or episodes share a name. If the "
            "column does not count steps, rename it 'time'.",
        )


def _check_ties(sheet: Sheet, clocks: list[Clock], episode: np.ndarray, steps: np.ndarray) -> None:
    """Rows with equal times keep their order, which means nothing if the others were out of it."""
    goes_on = np.diff(episode[steps]) == 0
    if "next state" in sheet.cells or not (np.diff(steps)[goes_on] < 0).any():
        return
    tied = np.all([goes_on, *(np.diff(clock.values[steps]) == 0 for clock in clocks)], axis=0)
    if tied.any():
        one, other = sheet.cells.index[steps[tied.argmax() :][:2]]
        raise sheet.error(
            other,
            f"it has the same {clocks[-1].heading!r} as row {one}, and the rows are not listed in "
            "time order, so nothing says which came first. Add a column 'step'.",
        )


def _warn_if_rearranged(sheet: Sheet, episode: np.ndarray, order: np.ndarray) -> None:
    if sheet.in_parts:
        warn(
            f"{sheet.origin}: the parts are taken in the order of their names, which must be that "
            "in which the rows happened. If it is not, add a column 'timestamp'."
        )
    elif (np.diff(order) < 0).any() or _numbers_are_shuffled(sheet, episode):
        warn(
            f"{sheet.origin}: the steps or the episodes are not listed in the order of their "
            "numbers. The episodes are taken in the order of the rows, which must be that of "
            "their starts. If it is not, sort the rows, or add a column 'timestamp'."
        )


def _numbers_are_shuffled(sheet: Sheet, episode: np.ndarray) -> bool:
    """Whether the episodes are named by consecutive numbers, which come in another order."""
    if "episode" not in sheet.cells:
        return False
    names = sheet.cells["episode"][~pd.Index(episode).duplicated()]
    numbers = pd.to_numeric(names, errors="coerce")
    return bool((np.diff(np.sort(numbers)) == 1).all() and not numbers.is_monotonic_increasing)

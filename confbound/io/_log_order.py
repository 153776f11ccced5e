"""Which episode each row of a table belongs to, and the order in which the rows happened."""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from confbound.io._cells import comparable_form
from confbound.io._headings import SHARED_CLOCKS, SHARED_COUNTERS
from confbound.io._log_columns import Ends
from confbound.io._sheet import Sheet
from confbound.steps import how_to_assume

_FIRST_STEPS = (0, 1)
_LIKE_A_DATE = re.compile(r"\d[-/:]\d|\d\.\d+\.\d|\dT\d|[A-Za-z]{3}")
# How pandas writes a length of time.
_DURATION = re.compile(r"-?\d+ days?\b")
_DAY_AND_MONTH = r"^(\d\d?)[-./](\d\d?)[-./](\d{4})"
_MONTH_AND_YEAR = r"(?i)(?=.*\d{4}).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"


class Clock(NamedTuple):
    """A column that orders the rows.

    Attributes:
        kind: "date" and "shared" are known to be common to all episodes. A "time" or a "step" may
            count from the start of each, and a "step" goes up by 1.
    """

    heading: str
    values: np.ndarray
    kind: Literal["date", "shared", "time", "step"]


def episodes_and_order(
    sheet: Sheet, ends: Ends, *, needs_order: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the rows belong. With `needs_order`, doubt of the episodes' order is an error.

    Returns:
        Each row's episode, numbered from 0. The rows' positions, earliest first. For each row, the
        position of the next one of its episode, or -1.
    """
    # The time comes last, since it has the last word.
    clocks = [_read_clock(sheet, column) for column in ("step", "time") if column in sheet.cells]
    if "episode" in sheet.cells:
        # Each of several environments may count its own episodes.
        names = sheet.cells[sheet.cells.columns.intersection(["episode", "environment"])]
        episode = names.groupby(list(names), sort=False).ngroup().to_numpy()
    elif "environment" in sheet.cells:
        episode = _episodes_of_environments(sheet, ends)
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
    if needs_order and not has_shared_clock:
        _refuse_if_rearranged(sheet, episode, order)
    goes_on = np.diff(episode[by_episode]) == 0
    following = np.full(len(order), -1)
    following[by_episode[:-1][goes_on]] = by_episode[1:][goes_on]
    return episode, order, following


def _episodes_of_environments(sheet: Sheet, ends: Ends) -> np.ndarray:
    """Each environment's rows are in order, and its flags divide them into episodes."""
    environment = pd.factorize(sheet.cells["environment"])[0]
    order = np.argsort(environment, kind="stable")
    is_its_last = np.append(np.diff(environment[order]) != 0, True)
    episode = np.empty_like(order)
    episode[order] = _numbered(ends.last[order] | is_its_last, ends.final[order])
    return pd.factorize(episode)[0]


def _unnamed_episodes(sheet: Sheet, clocks: list[Clock], ends: Ends) -> np.ndarray:
    """An episode ends at a flag, or where a clock that counts from each start goes back."""
    as_listed = _numbered(ends.last, ends.final)
    for clock in clocks:
        ticks = np.diff(clock.values)
        goes_back = ticks <= 0 if clock.kind == "step" else ticks < 0
        episode = _numbered(ends.last | np.append(goes_back, False), ends.final)
        if _restarts(clock, episode):
            return episode
        has_ties = pd.Index(clock.values).has_duplicates
        if clock.kind in ("time", "step") and goes_back.any() and has_ties:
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
    sheet.refuse(
        pd.factorize(as_sorted)[0] != as_listed,
        f"sorting by {clock.heading!r} would put this row in another episode than the order of the "
        "rows does. Add a column 'episode'.",
    )


def _starts(clock: Clock, episode: np.ndarray) -> np.ndarray:
    return pd.Series(clock.values).groupby(episode).min().to_numpy()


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
    if "next state" in sheet.headings or not (np.diff(steps)[goes_on] < 0).any():
        return
    tied = np.all([goes_on, *(np.diff(clock.values[steps]) == 0 for clock in clocks)], axis=0)
    if tied.any():
        one, other = sheet.cells.index[steps[tied.argmax() :][:2]]
        raise sheet.error(
            other,
            f"it has the same {clocks[-1].heading!r} as row {one}, and the rows are not listed in "
            "time order, so nothing says which came first. Add a column 'step'.",
        )


def _refuse_if_rearranged(sheet: Sheet, episode: np.ndarray, order: np.ndarray) -> None:
    if sheet.in_parts:
        sign = "the parts are taken in the order of their names, which need not be that of time"
    elif (np.diff(order) < 0).any() or _numbers_are_shuffled(sheet, episode):
        sign = "the steps or the episodes are not listed in the order of their numbers"
    else:
        return
    raise ValueError(
        f"{sheet.origin}: {sign}. Episodes must be listed in the order of their starts, so sort "
        f"the rows, or add a column 'timestamp'. {how_to_assume('in-order')}."
    )


def _numbers_are_shuffled(sheet: Sheet, episode: np.ndarray) -> bool:
    """Whether the episodes are named by consecutive numbers, which come in another order."""
    if "episode" not in sheet.cells or "environment" in sheet.cells:
        return False
    names = sheet.cells["episode"][~pd.Index(episode).duplicated()]
    numbers = pd.to_numeric(names, errors="coerce")
    return bool((np.diff(np.sort(numbers)) == 1).all() and not numbers.is_monotonic_increasing)


def _read_clock(sheet: Sheet, column: str) -> Clock:
    heading = sheet.headings[column]
    first = sheet.cells[column].iloc[0]
    if isinstance(first, str) and _DURATION.match(first):
        values, whole = _read_seconds(sheet, column), False
    elif isinstance(first, str) and _LIKE_A_DATE.search(first):
        return Clock(heading, _read_dates(sheet, column), "date")
    else:
        values = sheet.numbers(column)[0]
        whole = (values == np.floor(values)).all()
        if len(pd.unique(values)) < sheet.cells[column].nunique():
            values = np.array(list(map(_with_all_digits, sheet.labels(column), values)))
    if sheet.words[column] in f"{SHARED_CLOCKS} {SHARED_COUNTERS}".split():
        return Clock(heading, values, "shared")
    counts_steps = column == "step" and whole
    return Clock(heading, values, "step" if counts_steps else "time")


def _read_seconds(sheet: Sheet, column: str) -> np.ndarray:
    durations = pd.to_timedelta(sheet.labels(column), errors="coerce")
    sheet.refuse(durations.isna(), f"the {column} is not a length of time, as the first one is.")
    return (durations / pd.Timedelta(seconds=1)).to_numpy(float)


def _with_all_digits(cell: str, rounded: float) -> Decimal:
    """A float cannot tell apart all the nanoseconds since 1970."""
    exact = comparable_form(cell)
    return exact if isinstance(exact, Decimal) and float(exact) == rounded else Decimal(rounded)


def _read_dates(sheet: Sheet, column: str) -> np.ndarray:
    """ISO dates, those that name the month, and others if day and month fit in only one order."""
    cells = sheet.cells[column].astype(str)
    dates = _parsed(cells, "ISO8601")
    if dates.hasnans and cells.str.match(_MONTH_AND_YEAR).all():
        dates = _parsed(cells, "mixed")
    elif dates.hasnans:
        day_first, month_first = (
            _parsed(cells.str.replace(_DAY_AND_MONTH, order, regex=True), "ISO8601")
            for order in (r"\3-\2-\1", r"\3-\1-\2")
        )
        if day_first.hasnans != month_first.hasnans or day_first.equals(month_first):
            dates = month_first if day_first.hasnans else day_first
    if (bad := dates.isna()).any():
        raise sheet.error(
            bad.idxmax(),
            f"the {column} {cells[bad].iloc[0]!r} is neither a number nor an ISO date. Write "
            "dates as 2024-03-31 or 2024-03-31 14:05:00, so that day and month cannot be confused.",
        )
    return dates.dt.tz_localize(None).to_numpy().view(np.int64)


def _parsed(cells: pd.Series, style: str) -> pd.Series:
    return pd.to_datetime(cells, format=style, utc=True, errors="coerce")

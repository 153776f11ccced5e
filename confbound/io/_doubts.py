"""Signs that a table of decisions does not mean what it has been read as."""

import re
from collections.abc import Sequence

import numpy as np

from confbound.io._cells import as_text
from confbound.io._files import warn
from confbound.io._sheet import Sheet
from confbound.offpolicy import Dataset

_NAMES_SOMEONE = r"id|no|number|key|mrn|uuid|account|client|member|person|visitor|device"
_BINS = 10
# In standard deviations, so that right probabilities are all but never doubted.
_SURPRISING = 5


def warn_of_doubts(sheet: Sheet, data: Dataset, is_grouped: bool) -> None:
    if not is_grouped:
        _warn_of_repeated_names(sheet)
    heading = sheet.headings["reward"]
    if not sheet.costs and {"cost", "costs", "loss"} & set(_words(heading)):
        warn(
            f"{sheet.origin}: {heading!r} is read as a reward, of which more is better. If it is a "
            "cost, name it as `cost` (--column cost=)."
        )
    heading, labels = sheet.headings["action probability"], data.action_labels or ()
    if data.probability.ndim == 1 and (action_in(heading, labels) or _is_miscalibrated(data)):
        warn(
            f"{sheet.origin}: {heading!r} does not look like the probability of the action that "
            "each row took. If it is that of one action, as a propensity to treat is, certificates "
            "are void. Give a column for each action then."
        )


def action_in(heading: str, labels: Sequence[str]) -> str | None:
    """The action whose label the heading ends in."""
    words = _words(heading)
    return next((x for x in labels if (own := _words(x)) and words[-len(own) :] == own), None)


def _words(heading: object) -> list[str]:
    return re.findall(
        r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(heading)).casefold()
    )


def _warn_of_repeated_names(sheet: Sheet) -> None:
    for heading, cells in sheet.others.items():
        is_a_name = any(re.fullmatch(_NAMES_SOMEONE, word) for word in _words(heading)[-1:])
        if is_a_name and as_text(cells).duplicated().any():
            warn(
                f"{sheet.origin}: rows with the same {heading!r} are taken as independent. If they "
                "share a customer or a patient, name that column as `episode` (--column episode=)."
            )


def _is_miscalibrated(data: Dataset) -> bool:
    """With two actions, each row implies a chance of the first, which is right about that often."""
    if len(data.action_labels or ()) != 2:
        return False
    is_first, taken = np.asarray(data.action) == 0, np.asarray(data.probability, float)
    implied = np.where(is_first, taken, 1 - taken).clip(0, 1)
    # Edges that round numbers miss, or 1 - p and its twin could fall on either side of one.
    group = np.floor(implied * _BINS + 0.4321).astype(int)
    excess = np.bincount(group, is_first - implied)
    variance = np.bincount(group, implied * (1 - implied))
    return bool((np.abs(excess) > _SURPRISING * (np.sqrt(variance) + 1)).any())

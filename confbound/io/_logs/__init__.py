"""Turns a sheet, or another library's dataset, into a `logs.Log` or an `offpolicy.Dataset`.

A sheet goes through the modules in one direction. `_ends` reads where episodes end, `_order` puts
the rows in episodes and in time, and `_labels` and `_features` turn columns into arrays. `_log` or
`_decisions` then hands those to its type, which makes every check on the values.
"""

from confbound.io._logs._decisions import (
    DECISIONS as DECISIONS,
    ONLY_IF_NAMED as ONLY_IF_NAMED,
    PROPENSITY as PROPENSITY,
    Logged as Logged,
    read_decisions as read_decisions,
    read_logged as read_logged,
)
from confbound.io._logs._features import (
    Input as Input,
    encoded as encoded,
    holds_numbers as holds_numbers,
)
from confbound.io._logs._log import (
    LOG as LOG,
    read_log as read_log,
    with_labels_of as with_labels_of,
)

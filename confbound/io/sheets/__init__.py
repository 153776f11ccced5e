"""The cells, numbers and labels of a table, as people save them."""

from confbound.io.sheets._cells import MISSING, WHOLE, cell_text, tidy_cells
from confbound.io.sheets._flags import read_flags, take_terminated
from confbound.io.sheets._formats import TABLE_ENDINGS, ending, table_name, write_table
from confbound.io.sheets._headings import (
    SHARED_CLOCKS,
    SHARED_COUNTERS,
    Names,
    Wanted,
    bare,
    spellings,
)
from confbound.io.sheets._labels import (
    comparable_form,
    composed,
    escaped,
    find_labels,
    match_labels,
    numbered,
    ordered,
    positions,
    read_labelled_sheet,
    unseen_labels,
    warn_of_lookalikes,
)
from confbound.io.sheets._numbers import read_numbers
from confbound.io.sheets._sheet import Sheet, columns_in, read_sheet
from confbound.io.sheets._unused import warn_of_unused_columns
from confbound.io.sheets._wildcards import check_wildcards

__all__ = [
    "MISSING",
    "SHARED_CLOCKS",
    "SHARED_COUNTERS",
    "TABLE_ENDINGS",
    "WHOLE",
    "Names",
    "Sheet",
    "Wanted",
    "bare",
    "cell_text",
    "check_wildcards",
    "columns_in",
    "comparable_form",
    "composed",
    "ending",
    "escaped",
    "find_labels",
    "match_labels",
    "numbered",
    "ordered",
    "positions",
    "read_flags",
    "read_labelled_sheet",
    "read_numbers",
    "read_sheet",
    "spellings",
    "table_name",
    "take_terminated",
    "tidy_cells",
    "unseen_labels",
    "warn_of_lookalikes",
    "warn_of_unused_columns",
    "write_table",
]

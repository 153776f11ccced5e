"""The column in which a policy's file records which rows of a log the policy was trained on.

Those rows cannot also certify it, so the record travels with the file.
"""

from confbound.io._tables import Sheet, as_labels, bare
from confbound.steps import TrainingRows

TRAINED_ON = "trained on"


def take_training_rows(sheet: Sheet) -> tuple[Sheet, TrainingRows | None]:
    """Returns the sheet without its column `trained on`, and the rows that it records, if any."""
    is_record = [bare(heading) == bare(TRAINED_ON) for heading in sheet.others]
    if not any(is_record):
        return sheet, None
    cells = as_labels(sheet.others.iloc[:, is_record.index(True)]).categories
    rows = next(filter(None, map(TrainingRows.parse, cells)), None)
    return sheet._replace(others=sheet.others.loc[:, [not x for x in is_record]]), rows

"""The column in which a policy's file says what rows of a log the policy was chosen on."""

from confbound.io._cells import as_text
from confbound.io._headings import bare
from confbound.io._sheet import Sheet
from confbound.steps import TrainingRows

TRAINED_ON = "trained on"


def take_training_rows(sheet: Sheet) -> tuple[Sheet, TrainingRows | None]:
    """The sheet without that column, and the rows that it names, if there is one."""
    is_it = [bare(heading) == bare(TRAINED_ON) for heading in sheet.others]
    if not any(is_it):
        return sheet, None
    cells = as_text(sheet.others.iloc[:, is_it.index(True)])
    rows = next(filter(None, map(TrainingRows.parse, cells.unique())), None)
    return sheet._replace(others=sheet.others.loc[:, [not x for x in is_it]]), rows

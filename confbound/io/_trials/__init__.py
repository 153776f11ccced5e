"""Turns a lab's table of trials into one frame, with a row for each trial.

`_read` finds the layout and the two policies. `_outcomes` reads the results, and `_arrangement`
works out which trials belong together, and whether the rows can be in the order of time.
"""

from confbound.io._trials._read import Trials as Trials, read_trials as read_trials

"""Transition tables, as problems and as candidates."""

from confbound.io.tables._candidates import read_config
from confbound.io.tables._csv import read_csv
from confbound.io.tables._uncertain import read_counts, read_uncertain
from confbound.io.tables._uncertain_source import uncertain_columns
from confbound.io.tables._unlisted import guessed_rewards

__all__ = [
    "guessed_rewards",
    "read_config",
    "read_counts",
    "read_csv",
    "read_uncertain",
    "uncertain_columns",
]

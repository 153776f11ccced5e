"""Decisions from a few costly trials, of any policy on any system."""

from confbound._namespace import show_only_public_names
from confbound.trials._best import best
from confbound.trials._episode import episode
from confbound.trials._files import load, save
from confbound.trials._run import run
from confbound.trials._sequential import Sequential, Unordered as Unordered, sequential
from confbound.trials._state import State, verdict_on as verdict_on
from confbound.trials._unordered import in_any_order as in_any_order

__all__ = ["Sequential", "State", "best", "episode", "load", "run", "save", "sequential"]

show_only_public_names(__name__)

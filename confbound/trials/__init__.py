"""Decisions from a few costly trials, of any policy on any system."""

from confbound._namespace import show_only_public_names
from confbound.trials._files import load, save
from confbound.trials._sequential import Sequential, sequential
from confbound.trials._state import State

__all__ = ["Sequential", "State", "load", "save", "sequential"]

show_only_public_names(__name__)

"""Certified updates from a simulator, for continuous states and actions."""

from confbound.continuous._certify import certify
from confbound.continuous._constants import Constants
from confbound.continuous._improve import improve
from confbound.continuous._networks import lipschitz_bound, shift_bound
from confbound.continuous._system import Problem, System

__all__ = ["Constants", "Problem", "System", "certify", "improve", "lipschitz_bound", "shift_bound"]

"""The search on a model: its proposers, its judge, and `improve`."""

from confbound.optimize._improve import improve, safe_update
from confbound.optimize._policy_gap import policy_gap
from confbound.optimize._requirements import BrokenConstraint

__all__ = ["BrokenConstraint", "improve", "policy_gap", "safe_update"]

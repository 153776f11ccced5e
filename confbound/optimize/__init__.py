"""Certified improvement on a known model.

Proposers suggest new parameters, by planning or by gradient ascent, and are never trusted. The
judge certifies each proposal, and only one that passes is taken.
"""

from confbound.optimize._improve import improve, safe_update
from confbound.optimize._policy_gap import policy_gap
from confbound.optimize._requirements import BrokenConstraint

__all__ = ["BrokenConstraint", "improve", "policy_gap", "safe_update"]

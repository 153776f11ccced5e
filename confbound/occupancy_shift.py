"""Upper bounds on W(μ', μ), how far a candidate moves the occupancy."""

from confbound.bounds._theorem_4_1 import coupled, decoupled

__all__ = ["coupled", "decoupled"]

"""The paper's bounds. Each maps `(current, candidate)` to a `Certificate`, as `certify` does."""

from confbound.bounds._theorem_6_2 import coupled, total_variation
from confbound.bounds._theorem_6_3 import decoupled, decoupled_as_printed, decoupled_measured

__all__ = [
    "coupled",
    "decoupled",
    "decoupled_as_printed",
    "decoupled_measured",
    "total_variation",
]

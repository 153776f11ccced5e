"""The bounds of Metelli (2024). Each maps `(current, candidate)` to a `Certificate`.

They need a discount below 1. None applies with terminal states, or to the average reward.
"""

from confbound._namespace import show_only_public_names
from confbound.bounds._batch import (
    Bound as Bound,
    as_bound as as_bound,
    certify_batch as certify_batch,
)
from confbound.bounds._certify import certify as certify
from confbound.bounds._residual import range_bound as range_bound
from confbound.bounds._terms import (
    coupled_occupancy_shift as coupled_occupancy_shift,
    decoupled_occupancy_shift as decoupled_occupancy_shift,
)
from confbound.bounds._theorems import (
    coupled,
    decoupled,
    decoupled_as_printed,
    decoupled_measured,
    total_variation,
)

__all__ = [
    "coupled",
    "decoupled",
    "decoupled_as_printed",
    "decoupled_measured",
    "total_variation",
]

show_only_public_names(__name__)

"""Upper bounds on W(μ', μ), how far a candidate moves the occupancy."""

from confbound._namespace import show_only_public_names
from confbound.bounds import (
    coupled_occupancy_shift as coupled,
    decoupled_occupancy_shift as decoupled,
)

__all__ = ["coupled", "decoupled"]

show_only_public_names(__name__)

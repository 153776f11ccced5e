"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from confbound._namespace import show_only_public_names
from confbound.plot._pictures import (
    coverage as coverage,
    episode_returns as episode_returns,
    gaps,
    intervals as intervals,
    log_policy as log_policy,
    occupancy,
    policy,
    returns,
    robustness,
    tightness,
    values,
)

__all__ = ["gaps", "occupancy", "policy", "returns", "robustness", "tightness", "values"]

show_only_public_names(__name__)

"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from confbound._namespace import show_only_public_names
from confbound.plot._gains import gaps, intervals as intervals, returns, robustness, tightness
from confbound.plot._logs import (
    coverage as coverage,
    episode_returns as episode_returns,
    log_policy as log_policy,
)
from confbound.plot._parameters import parameters
from confbound.plot._states import occupancy, policy, values
from confbound.plot._trials import trials

__all__ = [
    "gaps",
    "occupancy",
    "parameters",
    "policy",
    "returns",
    "robustness",
    "tightness",
    "trials",
    "values",
]

show_only_public_names(__name__)

"""Distances between states, or between actions."""

from confbound._namespace import show_only_public_names
from confbound.metrics._build import discrete, euclidean, graph, grid, line, matrix
from confbound.metrics._distances import (
    require_metric as require_metric,
    sinkhorn_divergence as sinkhorn_divergence,
    wasserstein as wasserstein,
)
from confbound.metrics._metric import (
    Metric,
    RowSlopes as RowSlopes,
    row_distances as row_distances,
    steepest as steepest,
)
from confbound.metrics._spaces import (
    MAX_TABLE_POINTS as MAX_TABLE_POINTS,
    Discrete as Discrete,
    DistanceTable as DistanceTable,
    Euclidean as Euclidean,
    Graph as Graph,
    Grid as Grid,
    Line as Line,
)

__all__ = ["Metric", "discrete", "euclidean", "graph", "grid", "line", "matrix"]

show_only_public_names(__name__)

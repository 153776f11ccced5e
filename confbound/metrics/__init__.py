"""Distances between states, or between actions."""

from confbound.metrics._base import Metric
from confbound.metrics._build import discrete, euclidean, graph, grid, line, matrix
from confbound.metrics._closed_form import Discrete as Discrete, Line as Line
from confbound.metrics._distances import (
    require_metric as require_metric,
    sinkhorn_divergence as sinkhorn_divergence,
    wasserstein as wasserstein,
)
from confbound.metrics._general import (
    MAX_TABLE_POINTS as MAX_TABLE_POINTS,
    Euclidean as Euclidean,
    Graph as Graph,
    Grid as Grid,
    Table as Table,
)
from confbound.metrics._rows import RowSlopes as RowSlopes, row_distances as row_distances
from confbound.metrics._steepest import steepest as steepest

__all__ = ["Metric", "discrete", "euclidean", "graph", "grid", "line", "matrix"]

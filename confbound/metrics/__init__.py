"""Distances between states, or between actions."""

from confbound.metrics._base import Metric
from confbound.metrics._build import discrete, euclidean, graph, grid, line, matrix

__all__ = ["Metric", "discrete", "euclidean", "graph", "grid", "line", "matrix"]

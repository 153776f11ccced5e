"""Optimal transport on a cost matrix. The only package that imports ott."""

from confbound.transport._sinkhorn import bracket, divergence, roundings

__all__ = ["bracket", "divergence", "roundings"]

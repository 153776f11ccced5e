"""Tools built on the bounds: ranking alternatives, measuring tightness, hunting violations."""

from confbound.study._comparison import Alternative, compare
from confbound.study._falsification import falsify
from confbound.study._tightness import ALL_BOUNDS, Tightness, tightness

__all__ = ["ALL_BOUNDS", "Alternative", "Tightness", "compare", "falsify", "tightness"]

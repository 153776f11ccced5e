"""Tools built on the bounds: ranking alternatives, measuring tightness, hunting violations."""

from confbound.study._comparison import ALL_BOUNDS, Alternative, Tightness, compare, tightness
from confbound.study._falsification import falsify

__all__ = ["ALL_BOUNDS", "Alternative", "Tightness", "compare", "falsify", "tightness"]

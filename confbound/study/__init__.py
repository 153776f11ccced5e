"""Tools that are built on the bounds.

`compare` ranks alternatives, `tightness` measures how close bounds come to the true gain, and
`falsify` searches for a problem on which a bound is wrong.
"""

from confbound.study._comparison import Alternative, compare
from confbound.study._falsification import falsify
from confbound.study._tightness import ALL_BOUNDS, Tightness, tightness

__all__ = ["ALL_BOUNDS", "Alternative", "Tightness", "compare", "falsify", "tightness"]

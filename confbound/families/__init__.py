"""Ready-made maps from parameters to pairs. They know their natural step, and can be saved."""

from confbound.families._build import mixture, tabular
from confbound.families._family import Family

__all__ = ["Family", "mixture", "tabular"]

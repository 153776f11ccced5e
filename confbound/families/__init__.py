"""Ready-made maps from parameters to pairs, which can be planned over and saved to a file."""

from confbound._namespace import show_only_public_names
from confbound.families._build import mixture, rising_only as rising_only, tabular
from confbound.families._family import (
    Family,
    Fixed as Fixed,
    Mixture as Mixture,
    Tabular as Tabular,
    gain_first as gain_first,
    greedy_rows as greedy_rows,
    softmax as softmax,
    to_logits as to_logits,
)
from confbound.families._finite_horizon import (
    STEP_PREFIX as STEP_PREFIX,
    with_horizon as with_horizon,
)
from confbound.families._zeros import with_exact_zeros as with_exact_zeros

__all__ = ["Family", "mixture", "tabular"]

show_only_public_names(__name__)

"""The values of a pair, and the advantages of a candidate over it."""

from confbound.values.change import Advantages, Change, advantages, on_change
from confbound.values.evaluation import Evaluation, evaluate

__all__ = ["Advantages", "Change", "Evaluation", "advantages", "evaluate", "on_change"]

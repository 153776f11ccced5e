"""Problems, pairs, and the operators through which everything else reaches a configuration."""

from confbound.model.chain import Chain
from confbound.model.config import Config, Sparse
from confbound.model.mdp import ConfMDP
from confbound.model.pair import Pair

__all__ = ["Chain", "ConfMDP", "Config", "Pair", "Sparse"]

"""Lipschitz constants. None is ever below the true one; bad traced input gives `inf`."""

from confbound.lipschitz._checked import config, kernel, policy, reward, seminorm
from confbound.lipschitz._value_bounds import value_bounds

__all__ = ["config", "kernel", "policy", "reward", "seminorm", "value_bounds"]

"""Lipschitz constants. None is ever below the true one; bad traced input gives `inf`."""

from confbound.lipschitz._constants import (
    config,
    config_constant as config_constant,
    contraction_margin as contraction_margin,
    kernel,
    kernel_constant as kernel_constant,
    policy,
    policy_constant as policy_constant,
    reward,
    seminorm,
    u_constant as u_constant,
    value_bounds,
)

__all__ = ["config", "kernel", "policy", "reward", "seminorm", "value_bounds"]
